"""Table 1 of the BiVWAC paper: SAC without the correction, scored over the last 100,000 steps."""

from .methods import Method

ALPHAS = (0.5, 0.0, 1e-4)
SEEDS = 20
TABLE_1 = {  # environment: steps, and the (mean, standard deviation) at each of ALPHAS
    "Ant-v4": (1_000_000, [(3722, 902), (4918, 1027), (5411, 577)]),
    "HalfCheetah-v4": (1_000_000, [(9980, 836), (10788, 667), (10401, 860)]),
    "Hopper-v4": (1_000_000, [(2673, 529), (5, 11), (2412, 696)]),
    "Humanoid-v4": (2_000_000, [(5137, 447), (7513, 1369), (6593, 720)]),
    "Walker2d-v4": (1_000_000, [(4134, 811), (119, 488), (4107, 1040)]),
}
MEAN_IMPROVEMENT: dict[float | None, float] = {0.0: -22.09, 1e-4: 13.5}  # percent over α = 0.5


def find_published_score(method: Method, env: str, steps: float) -> tuple[int, int] | None:
    """The paper's mean and standard deviation, if it ran this method on this environment for as many steps."""
    is_paper_method = method.algorithm.lower() == "sac" and not method.correction and not method.has_schedule
    if not is_paper_method or method.alpha not in ALPHAS or env not in TABLE_1:
        return None
    length, scores = TABLE_1[env]
    has_same_length = abs(steps - length) <= 0.01 * length  # the last episode ends a little before the run does
    return scores[ALPHAS.index(method.alpha)] if has_same_length else None
