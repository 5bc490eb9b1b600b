"""The runs that count, as tidy tables."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ..readers import read_runs
from ..readers.run import UNKNOWN_ENV, Run
from .lengths import LengthRange, have_equal_length
from .methods import Method, Value
from .scores import ScoredRun, ScoreOptions, create_no_runs_error, score_runs
from .selection import group_by_cell, select_runs
from .stats import MIN_SEEDS

CELL_COLUMNS = ["method", "env"]
RUN_COLUMNS = [*CELL_COLUMNS, "seed"]


@dataclass
class Results:
    """Every table has RUN_COLUMNS, in which a method appears as its label."""

    options: ScoreOptions
    methods: dict[str, Method]  # by label, in display order
    scores: pd.DataFrame  # a row per run: steps, score, source
    curves: pd.DataFrame  # step, return, length
    critics: pd.DataFrame  # the columns of critics.csv
    gradients: pd.DataFrame  # the columns of gradients.csv
    length_ranges: dict[tuple[str, str], list[LengthRange]]  # of the runs of each cell
    varied_settings: list[dict[str, Value]]  # of each row of `scores`
    notes: list[str]


def collect_warnings(runs: list[ScoredRun], options: ScoreOptions) -> list[str]:
    """What a reader should know about the runs that count."""
    warnings = list(dict.fromkeys(note for scored in runs for note in scored.run.notes))
    for source in dict.fromkeys(scored.run.source for scored in runs if scored.run.env == UNKNOWN_ENV):
        warnings.append(f"{source} records no environment; put its id, such as Hopper-v4, in the directory's name.")

    small_cells = []
    for (label, env), cell in group_by_cell(runs).items():
        if len(cell) < MIN_SEEDS:
            small_cells.append(f"{label} on {env} ({len(cell)})")
        longest = max(scored.steps for scored in cell)
        for scored in cell:
            if scored.run.finished is None and scored.steps < 0.9 * longest:
                warnings.append(
                    f"Included, but perhaps unfinished: {scored.describe()} ends at step {scored.steps:,}, and the "
                    f"longest run of its method at {longest:,}."
                )
        versions = pd.DataFrame([scored.run.versions for scored in cell])
        if mixed := [name for name in versions if versions[name].nunique() > 1]:
            warnings.append(f"The runs of {label} on {env} used different versions of {', '.join(mixed)}.")
    if small_cells:
        warnings.append(f"Too few seeds, under {MIN_SEEDS}, for a verdict: {'; '.join(small_cells)}.")

    for env in sorted({scored.run.env for scored in runs}):
        peers = [scored for scored in runs if scored.run.env == env]
        if not have_equal_length(scored.length_range for scored in peers):
            lengths = [max(scored.steps, scored.length_range[0]) for scored in peers]
            advice = (
                f"--at-step {min(lengths)} scores them up to the end of the shortest."
                if options.at_step is None
                else f"Some have no row near --at-step {options.at_step}; pass a step that every run logged."
            )
            warnings.append(
                f"The runs on {env} have unequal lengths, {min(lengths):,} to {max(lengths):,} steps, and such runs "
                f"get no verdict. {advice}"
            )
    if run_count := sum(scored.steps <= options.window for scored in runs):
        warnings.append(
            f"The window of {options.window:,} steps covers the whole of {run_count} run(s); --window shortens it."
        )
    return warnings


def concatenate_logs(runs: Iterable[ScoredRun], attribute: str) -> pd.DataFrame:
    """One log of each run, in one table with RUN_COLUMNS."""
    logs = {(scored.method.label, scored.run.env, scored.run.seed): getattr(scored.run, attribute) for scored in runs}
    logs = {key: log for key, log in logs.items() if log is not None and not log.empty}
    return pd.concat(logs, names=RUN_COLUMNS).reset_index(RUN_COLUMNS) if logs else pd.DataFrame(columns=RUN_COLUMNS)


def build_results(runs: Iterable[Run], options: ScoreOptions, notes: list[str]) -> Results:
    selected = []
    for scored in select_runs(score_runs(runs, options, notes), options, notes):
        if math.isfinite(scored.score):
            selected.append(scored)
        else:
            notes.append(f"Left out, its returns are not finite: {scored.describe()}.")
    if not selected:
        raise create_no_runs_error(notes)
    rows = [
        (scored.method.label, scored.run.env, scored.run.seed, scored.steps, scored.score, scored.run.source)
        for scored in selected
    ]
    return Results(
        options=options,
        methods={scored.method.label: scored.method for scored in selected},
        scores=pd.DataFrame(rows, columns=[*RUN_COLUMNS, "steps", "score", "source"]),
        curves=concatenate_logs(selected, "episodes"),
        critics=concatenate_logs(selected, "critics"),
        gradients=concatenate_logs(selected, "gradients"),
        length_ranges={key: [scored.length_range for scored in cell] for key, cell in group_by_cell(selected).items()},
        varied_settings=[scored.varied_settings for scored in selected],
        notes=notes + collect_warnings(selected, options),
    )


def load_results(paths: Sequence[Path], options: ScoreOptions, decimal: str | None = None) -> Results:
    notes: list[str] = []
    return build_results(read_runs(paths, notes, decimal), options, notes)
