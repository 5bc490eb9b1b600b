"""The rows of an export."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from ..readers.export_format import COUNT_COLUMN, EVALUATION, KIND_COLUMN, METADATA_COLUMN, encode_metadata
from ..readers.labels import normalize_text, parse_label
from ..readers.run import Run
from ..results.scores import ScoredRun, ScoreOptions, score_runs
from ..results.selection import select_runs
from ..results.table import RUN_COLUMNS

COLUMNS = [*RUN_COLUMNS, "step", "return", "length", COUNT_COLUMN, KIND_COLUMN, METADATA_COLUMN]


def format_numbers(values: pd.Series, is_mean: np.ndarray) -> list[object]:
    """Single episodes keep every digit, so that scores are exact. Means are only drawn, and keep seven."""
    rounded = (float(f"{value:.7g}") if flag else value for value, flag in zip(values, is_mean, strict=True))
    return [int(value) if value.is_integer() and abs(value) < 2**53 else value for value in rounded]


def create_run_rows(scored: ScoredRun, omitted_until: int | None) -> pd.DataFrame:
    run, label = scored.run, scored.method.label
    logs = [run.episodes]
    if run.evaluations is not None and len(run.evaluations):
        logs.append(run.evaluations.assign(**{KIND_COLUMN: EVALUATION}))
    rows = pd.concat(logs, ignore_index=True).reindex(columns=COLUMNS)
    is_mean = (rows[COUNT_COLUMN] > 1).to_numpy()
    returns = ["nan" if value != value else value for value in format_numbers(rows["return"], is_mean)]
    run = replace(run, omitted_until=omitted_until)
    metadata = encode_metadata(run, parse_label(normalize_text(label)).label)
    columns = {
        "method": label,
        "env": run.env,
        "seed": run.seed,
        "step": rows["step"].round().astype(int),
        "return": pd.Series(returns, dtype=object),
        "length": pd.Series(format_numbers(rows["length"], is_mean), dtype=object),
        COUNT_COLUMN: rows[COUNT_COLUMN].where(is_mean).astype("Int64"),
        METADATA_COLUMN: pd.Series([metadata]),
    }
    return rows.assign(**columns)


def create_export_table(runs: Iterable[Run], window: int, notes: list[str]) -> tuple[pd.DataFrame, int]:
    """The rows of the runs that count, and the number of those runs."""
    omitted_lengths = []

    def record_unfinished(runs: Iterable[Run]) -> Iterator[Run]:
        for run in runs:
            if run.finished is False and len(run.episodes):
                omitted_lengths.append(int(run.episodes["step"].iloc[-1]))
            if run.omitted_until is not None:
                omitted_lengths.append(run.omitted_until)
            yield run

    options = ScoreOptions(window)
    scored_runs = score_runs(record_unfinished(runs), options, notes, exact_window=window)
    selected = select_runs(scored_runs, options, notes)
    selected_keys = {(scored.method.label, scored.run.env, scored.run.seed) for scored in selected}
    omitted_lengths += [
        scored.length_range[1]
        for scored in scored_runs
        if scored.run.finished is None and (scored.method.label, scored.run.env, scored.run.seed) not in selected_keys
    ]
    omitted_until = max(omitted_lengths, default=None)
    notes += dict.fromkeys(note for scored in selected for note in scored.run.notes)
    return pd.concat([create_run_rows(scored, omitted_until) for scored in selected]), len(selected)
