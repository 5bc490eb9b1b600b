"""The representation of a training run that every reader returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..results.methods import Method

UNKNOWN_ENV = "unknown environment"


@dataclass
class Run:
    source: str  # the path that it was read from
    method: Method
    env: str
    seed: str
    episodes: pd.DataFrame  # step, return and optionally length, sorted by step
    finished: bool | None = None  # None if the source does not record it
    total_timesteps: int | None = None
    # The training length as (requested, actual) steps, in ascending order. They differ by the rounding to a rollout.
    length_range: tuple[int, int] | None = None
    unlogged_steps: int | None = None  # if the length is not recorded: the most steps that can follow a logged one
    rollout_size: int = 1  # transitions per rollout, or per vector step
    env_count: int = 1  # parallel environments, each of which has an unlogged episode at the end
    settings: dict[str, Any] = field(default_factory=dict)  # empty if the source records none
    versions: dict[str, str] = field(default_factory=dict)
    evaluations: pd.DataFrame | None = None  # step, return, length
    critics: pd.DataFrame | None = None
    gradients: pd.DataFrame | None = None
    notes: list[str] = field(default_factory=list)  # reported if the run counts
    is_csv: bool = False  # read from a CSV of curves, not from the run's own log
    averaged_until: int | None = None  # in an export, the last step of the episodes that were replaced by means
    omitted_until: int | None = None  # in an export, the length of the longest unfinished run that it left out


def has_reached(episodes: pd.DataFrame, total_timesteps: int) -> bool:
    """Whether the steps after the last logged episode fit into one more episode, truncated by the end of the run."""
    if episodes.empty:
        return False
    steps = episodes["step"].to_numpy()
    gaps = np.diff(steps, prepend=0)
    # Where lengths vary, that episode may be longer than any before it.
    return bool(total_timesteps - steps[-1] < gaps.max() + np.ptp(gaps))
