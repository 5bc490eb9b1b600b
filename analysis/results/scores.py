"""Reduce one run to its score and a short curve."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from .. import InputError
from ..readers.export_format import COUNT_COLUMN
from ..readers.run import Run
from .lengths import LengthRange, estimate_length_range, estimate_unlogged_steps
from .methods import Method, Value

CURVE_POINTS = 100
DEFAULT_WINDOW = 100_000


@dataclass(frozen=True)
class ScoreOptions:
    """The flags of `report` that decide the scores."""

    window: int = DEFAULT_WINDOW
    at_step: int | None = None
    score: Literal["training", "evaluation"] = "training"
    include_unfinished: bool = False
    ignore_settings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for flag, value in (("--window", self.window), ("--at-step", self.at_step)):
            if value is not None and not 1 <= value < 2**53:
                raise InputError(f"{flag} must be at least 1 step and below 2^53, not {value}")


@dataclass
class ScoredRun:
    run: Run  # with downsampled episodes
    method: Method
    score: float
    steps: int  # of the last scored episode
    last_episode: tuple[int, float]  # its step and return, whatever is scored
    length_range: LengthRange
    error: str | None = None  # why an export cannot give this score; fatal if the run counts
    varied_settings: dict[str, Value] = field(default_factory=dict)

    def describe(self) -> str:
        return describe_run(replace(self.run, method=self.method))


def describe_run(run: Run) -> str:
    return f"{run.method.label} on {run.env}, seed {run.seed} ({run.source})"


def is_in_window(steps: pd.Series, window: int) -> pd.Series:
    return steps > steps.max() - window


def downsample_episodes(episodes: pd.DataFrame, exact_window: int = 0) -> pd.DataFrame:
    """The means over CURVE_POINTS equal ranges of steps. The episodes of the last `exact_window` steps are kept."""
    steps = episodes["step"].to_numpy()
    bins = np.ceil(steps * CURVE_POINTS / max(steps[-1], 1))
    bins = np.where(steps > steps[-1] - exact_window, CURVE_POINTS + 1 + np.arange(len(steps)), bins)
    starts = np.flatnonzero(np.diff(bins, prepend=-1))
    weights = episodes[COUNT_COLUMN].fillna(1).to_numpy() if COUNT_COLUMN in episodes else np.ones(len(steps))
    counts = np.add.reduceat(weights, starts)
    columns = {
        name: np.add.reduceat(episodes[name].to_numpy() * weights, starts) / counts if name in episodes else math.nan
        for name in ("step", "return", "length")
    }
    return pd.DataFrame({**columns, COUNT_COLUMN: counts})


def truncate_log(log: pd.DataFrame | None, step: int | None) -> pd.DataFrame | None:
    return log if log is None or step is None else log[log["step"] <= step]


def check_export(run: Run, last_step: int, options: ScoreOptions) -> str | None:
    """Why the export that holds `run` would give another result than its source, if it would."""
    remedy = "report on the runs themselves, or export them again"
    if run.omitted_until is not None and (
        options.include_unfinished or (options.at_step or math.inf) <= run.omitted_until
    ):
        flag = "--include-unfinished" if options.include_unfinished else f"--at-step {options.at_step}"
        return f"{run.source} omits unfinished runs that {flag} would count; report on the runs themselves"
    if options.score == "evaluation" or run.averaged_until is None or last_step - options.window >= run.averaged_until:
        return None
    problem = f"{run.source} has only means of episodes up to step {run.averaged_until:,}"
    if last_step <= run.averaged_until:
        return f"{problem}, so it cannot be scored with --at-step {options.at_step}; {remedy} with a longer --window"
    return f"{problem}, so it cannot be scored with --window {options.window}; use a shorter --window, {remedy}"


def truncate_scored_log(run: Run, log: pd.DataFrame, options: ScoreOptions) -> pd.DataFrame:
    if options.at_step is None:
        return log
    # The snapshot of a step that is no multiple of --num-envs is taken at the next multiple.
    return log[log["step"] <= options.at_step + (-options.at_step % run.env_count) * (options.score == "evaluation")]


def find_scored_length(run: Run, last_step: int, options: ScoreOptions) -> LengthRange:
    """The length that a run's score stands for. `last_step` is that of its last scored row."""
    if options.score == "evaluation":  # the snapshots may end before the run does
        return last_step - run.rollout_size + 1, last_step
    length_range = run.length_range or estimate_length_range(last_step, run.unlogged_steps or 0)
    # A sparsely logged curve may have no row near --at-step.
    return (
        (options.at_step, options.at_step) if options.at_step and options.at_step <= length_range[1] else length_range
    )


def describe_shortfall(run: Run, last_logged_step: int, at_step: int | None) -> str | None:
    """None if the run finished, or reached `at_step` if that is given."""
    if at_step is None:
        return f"unfinished at step {last_logged_step:,} of {run.total_timesteps:,}" if run.finished is False else None
    length = last_logged_step
    if run.finished is not False:
        _, length = run.length_range or estimate_length_range(last_logged_step, run.unlogged_steps or 0)
    return f"its last episode is at step {last_logged_step:,}, before --at-step {at_step}" if length < at_step else None


def score_run(run: Run, options: ScoreOptions, notes: list[str], exact_window: int = 0) -> ScoredRun | None:
    """None, with the reason in `notes`, if the run has no score under `options`."""
    is_evaluation = options.score == "evaluation"
    episodes = run.evaluations if is_evaluation else run.episodes
    if episodes is None or episodes.empty:
        notes.append(f"Left out, no {'evaluation' if is_evaluation else 'finished episode'}: {describe_run(run)}.")
        return None
    if run.length_range is None and run.unlogged_steps is None and len(run.episodes):
        run = replace(run, unlogged_steps=estimate_unlogged_steps(run))

    log = episodes if run.episodes.empty else run.episodes
    last_episode = int(log["step"].iloc[-1]), log["return"].iloc[-1]
    if shortfall := describe_shortfall(run, last_episode[0], options.at_step):
        verb = "Included, though" if options.include_unfinished else "Left out,"
        notes.append(f"{verb} {shortfall}: {describe_run(run)}.")
    elif options.at_step is not None:
        run = replace(run, finished=True)

    episodes = truncate_scored_log(run, episodes, options)
    last_step = int(episodes["step"].iloc[-1]) if len(episodes) else 0
    length_range = find_scored_length(run, last_step, options)
    if shortfall and not options.include_unfinished:
        return None
    if error := check_export(run, last_step, options):
        return ScoredRun(run, run.method, math.nan, last_step, last_episode, length_range, error)
    if episodes.empty:
        notes.append(f"Left out, no episode up to --at-step {options.at_step}: {describe_run(run)}.")
        return None

    steps, returns = episodes["step"].to_numpy(), episodes["return"].to_numpy()
    if run.is_csv and not run.settings and not is_evaluation and not np.diff(steps).all():
        note = f"Steps repeat in {describe_run(run)}. All rows count; if they are two runs, give each a seed."
        run = replace(run, notes=[*run.notes, note])
    with np.errstate(invalid="ignore", over="ignore"):  # non-finite scores are reported later
        score = returns[steps > last_step - options.window].mean()
        curve = downsample_episodes(episodes, exact_window)
    reduced = replace(
        run,
        episodes=curve,
        evaluations=run.evaluations if exact_window else None,
        critics=truncate_log(run.critics, options.at_step),
        gradients=truncate_log(run.gradients, options.at_step),
    )
    if exact_window and (curve[COUNT_COLUMN] > 1).any():
        reduced.averaged_until = max(int(steps[steps <= last_step - exact_window][-1]), run.averaged_until or 0)
    return ScoredRun(reduced, run.method, score, last_step, last_episode, length_range)


def score_runs(runs: Iterable[Run], options: ScoreOptions, notes: list[str], exact_window: int = 0) -> list[ScoredRun]:
    """Holds one whole run in memory at a time. Raises InputError if none has a score."""
    scored_runs = [scored for run in runs if (scored := score_run(run, options, notes, exact_window))]
    if not scored_runs:
        raise create_no_runs_error(notes)
    return scored_runs


def create_no_runs_error(notes: list[str]) -> InputError:
    hints = {
        "Left out, no evaluation": "`evaluate --snapshots` writes the evaluations.csv that --score evaluation reads.",
        "Left out, unfinished": "Pass --include-unfinished to score unfinished runs as they stand.",
        "Left out, its last episode": "Pass a smaller --at-step.",
        "Left out": "",
    }
    default = "Expected run directories, CleanRL's event files, monitor files or a CSV of curves."
    hint = next((hint for prefix, hint in hints.items() if any(note.startswith(prefix) for note in notes)), default)
    return InputError("\n".join(["found no run to report.", *notes[:5], hint]).rstrip())
