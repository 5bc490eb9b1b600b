"""Decide which scored runs count, and record why the others do not."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from .. import InputError
from ..readers.monitor import DIRECTORY_KEY
from .lengths import have_equal_length
from .methods import format_value
from .scores import ScoredRun, ScoreOptions
from .settings import identify_methods, resolve_ignored_keys

EXPORT_PRECISION = 1e-6  # format 1 of `export` rounded returns to seven digits


def group_by_cell(runs: Iterable[ScoredRun]) -> dict[tuple[str, str], list[ScoredRun]]:
    """The runs of each (method label, environment)."""
    cells = defaultdict(list)
    for scored in runs:
        cells[scored.method.label, scored.run.env].append(scored)
    return cells


def has_same_ending(first: ScoredRun, second: ScoredRun) -> bool:
    (step, episode_return), (other_step, other_return) = first.last_episode, second.last_episode
    return step == other_step and math.isclose(episode_return, other_return, rel_tol=EXPORT_PRECISION)


def has_same_data(first: ScoredRun, second: ScoredRun) -> bool:
    if not np.isclose(first.score, second.score, rtol=EXPORT_PRECISION, equal_nan=True) or first.steps != second.steps:
        return False
    returns, other_returns = (scored.run.episodes["return"].to_numpy() for scored in (first, second))
    if len(returns) != len(other_returns):
        return False
    # Exports with different windows average the range of steps in which a window starts differently.
    mismatch_count = np.sum(~np.isclose(returns, other_returns, rtol=EXPORT_PRECISION, equal_nan=True))
    return bool(mismatch_count <= len(returns) // 50)


def is_copy(exported: ScoredRun, original: ScoredRun) -> bool:
    """Whether a CSV's run was exported from `original`, as far as the CSV records."""
    recorded = dict(exported.run.method.settings) | exported.run.settings
    recorded.pop(DIRECTORY_KEY, None)  # it is relative to the working directory
    has_same_settings = all(
        format_value(original.run.settings.get(key)) == format_value(value) for key, value in recorded.items()
    )
    return has_same_settings and has_same_ending(exported, original)


def drop_exported_copies(runs: list[ScoredRun], notes: list[str]) -> list[ScoredRun]:
    """An export among the runs that it was made from adds nothing, whatever label it gave them."""

    def create_key(scored: ScoredRun) -> tuple[object, ...]:
        method = scored.method
        return method.algorithm, method.alpha, method.correction, method.suffix, scored.run.env, scored.run.seed

    originals = defaultdict(list)
    for scored in runs:
        if not scored.run.is_csv:
            originals[create_key(scored)].append(scored)
    kept = []
    copy_counts: dict[str, int] = defaultdict(int)
    for scored in runs:
        if scored.run.is_csv and any(is_copy(scored, original) for original in originals[create_key(scored)]):
            copy_counts[scored.run.source] += 1
        else:
            kept.append(scored)
    notes += [f"Left out, {count} run(s) in {path}: their own logs count." for path, count in copy_counts.items()]
    return kept


def check_conflict(kept: ScoredRun, duplicate: ScoredRun, counted_sources: set[str]) -> None:
    """Without settings, different data under one seed is the only sign that two files hold different experiments."""
    sources = kept.run.source, duplicate.run.source
    if not duplicate.run.is_csv or (kept.run.settings and duplicate.run.settings) or sources[0] == sources[1]:
        return
    if kept.run.is_csv:
        is_conflict = not duplicate.error and not has_same_data(kept, duplicate)
    else:  # the log may have been extended since the export, and a CSV that adds no seed is not pooled with it
        is_conflict = sources[1] in counted_sources and have_equal_length([kept.length_range, duplicate.length_range])
    if is_conflict:
        raise InputError(
            f"{sources[0]} and {sources[1]} hold different data for {kept.method.label} on {kept.run.env}, seed "
            f"{kept.run.seed}, and no settings tell them apart. Report them separately, or rename the method in one"
        )


def drop_duplicate_seeds(cell: list[ScoredRun], notes: list[str]) -> list[ScoredRun]:
    """Keep one run of each seed."""

    def compute_rank(scored: ScoredRun) -> tuple[object, ...]:
        run = scored.run
        is_valid = math.isfinite(scored.score)
        return run.finished is False, run.is_csv, not is_valid, -scored.steps, not run.settings, run.critics is None

    by_seed: dict[str, ScoredRun] = {}
    duplicates = []
    for scored in sorted(cell, key=compute_rank):
        if by_seed.setdefault(scored.run.seed, scored) is not scored:
            duplicates.append(scored)
    counted_sources = {scored.run.source for scored in by_seed.values()}
    for duplicate in duplicates:
        kept = by_seed[duplicate.run.seed]
        check_conflict(kept, duplicate, counted_sources)
        notes.append(f"Left out, a duplicate seed: {duplicate.describe()}. The one that counts is {kept.run.source}.")
    return list(by_seed.values())


def drop_short_runs(cell: list[ScoredRun], notes: list[str]) -> list[ScoredRun]:
    """Where a source does not record whether a run finished, infer it from the other runs of its cell."""
    median = statistics.median(scored.steps for scored in cell)
    kept = []
    for scored in cell:
        if scored.run.finished is None and scored.steps < median / 2:
            notes.append(
                f"Left out, unfinished at step {scored.steps:,} where most reach {median:,.0f}: {scored.describe()}."
            )
        else:
            kept.append(scored)
    return kept if len(kept) == len(cell) else drop_short_runs(kept, notes)


def select_runs(runs: list[ScoredRun], options: ScoreOptions, notes: list[str]) -> list[ScoredRun]:
    """Assign each run its method, and return one run per method, environment and seed, in that order."""
    runs = drop_exported_copies(runs, notes)
    originals = [scored.run for scored in runs]
    ignored_keys = resolve_ignored_keys(options.ignore_settings, originals)
    methods, varied_settings = identify_methods(originals, ignored_keys, options.at_step is not None, notes)
    for scored, method, settings in zip(runs, methods, varied_settings, strict=True):
        scored.method, scored.varied_settings = method, settings

    selected = []
    for cell in group_by_cell(runs).values():
        cell = drop_duplicate_seeds(cell, notes)
        if error := next((scored.error for scored in cell if scored.error), None):
            raise InputError(error)
        selected += cell if options.include_unfinished else drop_short_runs(cell, notes)
    # One Method per label: a CSV's label gives `true` as text, and a config.json as a boolean.
    methods_by_label = {scored.method.label: scored.method for scored in selected}
    for scored in selected:
        scored.method = methods_by_label[scored.method.label]
    return sorted(selected, key=lambda scored: (scored.method.sort_key, scored.run.env, scored.run.seed.zfill(20)))
