"""Measure a saved policy's return and record a video of it, or evaluate all snapshots of many runs."""

import contextlib
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro
from tqdm import trange

from .. import InputError
from ..scripts import load_script, open_script
from . import video
from .episodes import (
    DEFAULT_EPISODE_COUNT,
    DEFAULT_SEED,
    DEFAULT_TIME_LIMIT,
    load_policy,
    open_env,
    play_episode,
    read_policy_config,
    validate_policy,
    validate_spaces,
)
from .snapshots import evaluate_snapshots, find_snapshots, plan_evaluations


@dataclass(frozen=True)
class Args:
    paths: tyro.conf.Positional[tuple[Path, ...]]
    """a run directory or a policy file; with --snapshots, any directories that hold runs"""
    episodes: int | None = None
    """episodes to play (None: 10, or with --snapshots the number that a run was last evaluated with)"""
    deterministic: bool = False
    """take the policy's mean action, instead of sampling as training does"""
    seed: int | None = None
    """seeds the environment and the sampling (None: 0, or with --snapshots a run's last evaluation seed)"""
    video: bool = False
    """record the first episode"""
    video_path: Path | None = None
    """the .mp4 file to record to (None: video.mp4 beside the policy)"""
    script: Path | None = None
    """the edited copy of a script that trained the policy"""
    snapshots: bool = False
    """play every snapshot with the mean action, and write each run's evaluations.csv"""
    workers: int | None = None
    """the most processes for --snapshots (None: one for each core)"""


def validate_args(args: Args) -> None:
    for flag, value in {"--episodes": args.episodes, "--workers": args.workers}.items():
        if value is not None and value < 1:
            raise InputError(f"{flag} must be at least 1, not {value}")
    if not 0 <= (args.seed or 0) < 2**63:
        raise InputError(f"--seed must be in [0, 2**63), not {args.seed}")
    if not args.paths or (len(args.paths) > 1 and not args.snapshots):
        raise InputError(f"expected one path, or several with --snapshots, not {len(args.paths)}")
    if args.snapshots and (args.video or args.video_path):
        raise InputError("--snapshots records no video; pass one snapshots/STEP.pt with --video instead")


def evaluate_policy(args: Args, path: Path, video_path: Path | None) -> None:
    config = read_policy_config(path)
    with open_script(config["algorithm"], args.script) as script:
        if note := validate_policy(script, path, config):
            print(note, file=sys.stderr)
        settings = script.load_args(config)
        validate_spaces(script, settings, path)
        policy = load_policy(script, path, args.deterministic)
        options = {"render_mode": "rgb_array"} if video_path else {}
        with open_env(script, settings, args.seed or DEFAULT_SEED, **options) as env:
            with video.open_recorder(env, video_path) if video_path else contextlib.nullcontext() as record_frame:
                episodes = [play_episode(env, policy, record_frame)]
            remaining_count = (args.episodes or DEFAULT_EPISODE_COUNT) - 1
            episodes += [play_episode(env, policy) for _ in trange(remaining_count, disable=None, leave=False)]

    returns, lengths = zip(*episodes, strict=True)
    spread = f" ± {statistics.stdev(returns):.2f}" if len(returns) > 1 else ""
    print(f"{settings.env_id}, {config['algorithm']}, {'mean' if args.deterministic else 'sampled'} actions")
    print(f"Mean return {statistics.fmean(returns):.2f}{spread} over {len(returns)} episode{'s' * (len(returns) > 1)}")
    print(f"Lowest {min(returns):.2f}, highest {max(returns):.2f}, mean length {statistics.fmean(lengths):.0f} steps")
    if DEFAULT_TIME_LIMIT in lengths:
        print(f"Episodes were truncated at the time limit of {DEFAULT_TIME_LIMIT:,} steps.")
    if video_path:
        print(f"Video of the first episode: {video_path}")


def main(argv: list[str], prog: str) -> int:
    args = tyro.cli(Args, args=argv, prog=prog, description=__doc__)
    validate_args(args)
    # Any script's handle_cli_errors turns a signal into SystemExit, which closes environments and saves results.
    if args.snapshots:
        import joblib

        runs = find_snapshots(args.paths)
        with load_script("sac").handle_cli_errors():
            evaluations = plan_evaluations(runs, args.script, args.episodes, args.seed)
            return evaluate_snapshots(evaluations, args.workers or joblib.cpu_count())

    path = args.paths[0] / "policy.pt" if args.paths[0].is_dir() else args.paths[0]
    video_path = args.video_path or (path.with_name(video.DEFAULT_NAME) if args.video else None)
    if video_path:
        video.validate_video_path(video_path, path)
        video.configure_renderer()
    with load_script("sac").handle_cli_errors():
        evaluate_policy(args, path, video_path)
    return 0
