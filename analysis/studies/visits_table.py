"""The numbers of the sparse-reward study: what each run scored, when it reached the goal, and its states."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from .. import InputError
from ..config import read_json
from ..readers.run_directory import read_run_directory
from ..report.formatting import format_interval, format_number
from ..report.markup import Grid
from ..results.scores import ScoreOptions, is_in_window
from ..results.summary import summarize_results
from ..results.table import build_results
from .visits_record import STATES

POSITIONS, VELOCITIES = (-1.2, 0.6), (-0.07, 0.07)  # the environment's bounds
GOAL = 0.45  # the position at which it pays 100 and ends


def read_states(directory: Path) -> np.ndarray:
    states, steps = np.fromfile(directory / STATES, "<f4"), read_json(directory / "progress.json")["step"]
    if len(states) != 2 * steps:
        raise InputError(f"{directory / STATES} holds {len(states) // 2:,} states for {steps:,} steps; remove that run")
    return states.reshape(-1, 2)


def compute_frequencies(states: np.ndarray, bins: int = 45) -> np.ndarray:
    """The share of the steps in each cell of a [position, velocity] grid."""
    bounds = np.array([POSITIONS, VELOCITIES])
    inside = states.astype(float).clip(*bounds.T)  # in float32, the left wall lies just outside its bound
    return np.histogramdd(inside, bins, range=bounds.tolist())[0] / len(states)


def compute_goal_metrics(episodes: pd.DataFrame, window: int) -> dict[str, float]:
    """An episode's effort costs 99.9 at most, so its return is positive if and only if it reached the goal."""
    reached_goal = episodes["return"] > 0
    return {
        "first_goal_step": episodes["step"][reached_goal].min(),
        "goal_episodes": reached_goal.sum(),
        "goal_rate": reached_goal[is_in_window(episodes["step"], window)].mean(),
    }


def extract_last_episode(states: np.ndarray, episodes: pd.DataFrame) -> np.ndarray:
    end, length = episodes[["step", "length"]].iloc[-1].astype(int)
    return states[end - length : end]


class Study:
    """Finished runs, a row each in `runs`. The two lists are in the order of those rows."""

    def __init__(self, directories: Sequence[Path], window: int) -> None:
        runs = {run.source: run for run in map(read_run_directory, directories)}
        self.results = build_results(runs.values(), ScoreOptions(window), [])
        self.frequencies, self.last_episodes, rows = [], [], []
        for source in self.results.scores["source"]:
            states, episodes = read_states(Path(source)), runs[source].episodes
            self.frequencies.append(compute_frequencies(states))
            self.last_episodes.append(extract_last_episode(states, episodes))
            rows.append(compute_goal_metrics(episodes, window) | {"cells_visited": (self.frequencies[-1] > 0).mean()})
        self.runs = self.results.scores[["method", "env", "seed", "score"]].join(pd.DataFrame(rows))

    def group_rows(self) -> dict[str, list[int]]:
        """The rows of each method."""
        return {str(label): list(rows.index) for label, rows in self.runs.groupby("method", sort=False)}

    def create_table(self) -> Grid:
        header = ["Method", "Seeds", "Met the goal", "Solved", "Score", "Against α = 0.5", "Cells visited (%)"]
        grid = [header]
        for row in summarize_results(self.results).cells.itertuples():
            method_runs = self.runs[self.runs["method"] == row.method]
            counts = row.seeds, (method_runs["goal_episodes"] > 0).sum(), (method_runs["goal_rate"] > 0.5).sum()
            difference = f"{format_interval(row, 'difference')}, {row.verdict}" if pd.notna(row.baseline) else ""
            visited = 100 * method_runs["cells_visited"]
            cells = f"{format_number(visited.mean())} ± {format_number(visited.std())}"
            grid.append(
                [
                    row.method,
                    *map(str, counts),
                    f"{format_number(row.mean)} ± {format_number(row.std)}",
                    difference,
                    cells,
                ]
            )
        return grid
