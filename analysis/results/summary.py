"""Summarise the scores of each method, and compare it with its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from . import stats
from .lengths import have_equal_length
from .methods import find_default_baseline
from .table import CELL_COLUMNS, Results

CENTRES = ("mean", "median", "iqm")
CONTRASTS = ("difference", "improvement", "probability")


@dataclass
class Summary:
    cells: pd.DataFrame  # a row per method and environment
    aggregate: pd.DataFrame  # a row per method, over its environments


def list_interval_columns(names: Sequence[str]) -> list[str]:
    return [*names, *(f"{name}_{end}" for name in names for end in ("low", "high"))]


def flatten_intervals(**intervals: np.ndarray) -> dict[str, Any]:
    return {
        name + suffix: value
        for name, interval in intervals.items()
        for suffix, value in zip(("", "_low", "_high"), interval, strict=True)
    }


def estimate_centres(samples: Sequence[np.ndarray]) -> dict[str, Any]:
    median, iqm = stats.bootstrap(samples, stats.compute_median_and_iqm).T
    return flatten_intervals(mean=stats.estimate_mean(*samples), median=median, iqm=iqm)


def compare_samples(pairs: Sequence[stats.Pair], is_comparable: bool) -> dict[str, Any]:
    probability = stats.estimate_win_probability(pairs)
    row = flatten_intervals(improvement=stats.estimate_improvement(pairs), probability=probability)
    if len(pairs) == 1:
        row |= flatten_intervals(difference=stats.estimate_difference(*pairs[0]))
    return row | {"verdict": str(stats.decide_verdict(pairs)) if is_comparable else stats.UNEQUAL_LENGTHS}


def summarize_results(results: Results, baseline_label: str | None = None) -> Summary:
    """Without `baseline_label`, each method is compared with its default baseline."""
    scores, ranges = results.scores, results.length_ranges
    # Sorted, so that the rounding does not depend on the order of the runs.
    cells = {key: np.sort(cell) for key, cell in scores.groupby(CELL_COLUMNS, sort=False)["score"]}
    worst, best = (scores.groupby("env")["score"].agg(name) for name in ("min", "max"))
    cell_rows, aggregate_rows = [], []
    for label, method in results.methods.items():
        default_baseline = find_default_baseline(method, results.methods.values())
        baseline = baseline_label or (default_baseline.label if default_baseline else "")
        samples = {env: sample for (cell_label, env), sample in cells.items() if cell_label == label}
        shared_envs = [env for env in samples if baseline != label and (baseline, env) in cells]
        pairs = {env: (samples[env], cells[baseline, env]) for env in shared_envs}
        is_comparable = {env: have_equal_length(ranges[label, env] + ranges[baseline, env]) for env in shared_envs}
        for env, sample in samples.items():
            row = {"method": label, "env": env, "seeds": len(sample), "std": pd.Series(sample).std()}
            row |= estimate_centres([sample])
            if env in pairs:
                row |= {"baseline": baseline, **compare_samples([pairs[env]], is_comparable[env])}
            cell_rows.append(row)

        scaled = [(sample - worst[env]) / (best[env] - worst[env] or 1) for env, sample in samples.items()]
        row = {"method": label, "tasks": len(samples), **estimate_centres(scaled)}
        if pairs:
            row |= {"baseline": baseline, "compared_tasks": len(pairs)}
            row |= compare_samples(list(pairs.values()), all(is_comparable.values()))
        aggregate_rows.append(row)

    centre_columns = list_interval_columns(CENTRES)
    cell_columns = [*CELL_COLUMNS, "seeds", "mean", "std", *centre_columns[1:], "baseline"]
    aggregate_columns = ["method", "tasks", *centre_columns, "baseline", "compared_tasks"]
    return Summary(
        pd.DataFrame(cell_rows, columns=[*cell_columns, *list_interval_columns(CONTRASTS), "verdict"]),
        pd.DataFrame(aggregate_rows, columns=[*aggregate_columns, *list_interval_columns(CONTRASTS[1:]), "verdict"]),
    )
