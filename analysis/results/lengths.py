"""Estimate how long a run trained, and decide whether runs have equal lengths."""

from collections.abc import Iterable

import numpy as np

from ..readers.run import Run

LengthRange = tuple[int, int]  # the least and the most steps that a run's requested or actual length can be

TOLERANCE = 0.005  # of the length, where the source does not record it
USUAL_TIME_LIMIT = 1000
MAX_EPISODE_SHARE = 0.03  # of the run, in a curve without episode lengths
MIN_ROLLOUT_SIZE = 512
MIN_ROLLOUT_COUNT = 10


def estimate_unlogged_steps(run: Run) -> int:
    """The end of a run truncates one episode of each environment, and the log has no row for those."""
    steps = run.episodes["step"].to_numpy()
    gaps = np.diff(steps)
    if "length" in run.episodes and (lengths := run.episodes["length"].dropna().to_numpy()).size:
        episode_length = lengths.max() + np.ptp(lengths)  # it may be longer than any before it
    elif len(gaps) and np.ptp(gaps):  # irregular steps are the ends of episodes
        episode_length = min(gaps.max() + np.ptp(gaps), max(USUAL_TIME_LIMIT, MAX_EPISODE_SHARE * steps[-1]))
    else:  # regular steps may be a logging interval, which says nothing about the end of the run
        episode_length = min(gaps.max(initial=1), USUAL_TIME_LIMIT)
    return max(int(run.env_count * episode_length) - 1, 0)


def estimate_length_range(last_step: int, unlogged_steps: int) -> LengthRange:
    """For a source that records no length."""
    # A length that is a multiple of a power of two may have been rounded up to a rollout of that size.
    shortest, rollout_size = last_step, MIN_ROLLOUT_SIZE
    while rollout_size * MIN_ROLLOUT_COUNT <= last_step:
        if (remainder := -last_step % rollout_size) <= unlogged_steps:
            shortest = min(last_step, last_step + remainder - rollout_size + 1)
        rollout_size *= 2
    return shortest, last_step + max(unlogged_steps, int(TOLERANCE * last_step))


def have_equal_length(ranges: Iterable[LengthRange]) -> bool:
    """Whether one length lies in all the ranges."""
    lower_bounds, upper_bounds = zip(*ranges, strict=True)
    return max(lower_bounds) <= min(upper_bounds)
