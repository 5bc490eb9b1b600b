"""The CSV files of a report."""

import pandas as pd

from ..results.summary import Summary
from ..results.table import CELL_COLUMNS, Results


def create_method_columns(results: Results, reserved_names: set[str]) -> pd.DataFrame:
    """For each row of `results.scores`: its algorithm, α, and every setting that varies."""
    methods = [results.methods[label] for label in results.scores["method"]]
    names = ["algorithm", "alpha"]
    if any(method.correction for method in methods):
        names.append("correction")
    columns = pd.DataFrame({name: [getattr(method, name) for method in methods] for name in names}, dtype=object)
    for key in sorted(set().union(*results.varied_settings)):
        name = f"setting_{key}" if key in reserved_names or key in names else key
        # As objects, so that a missing value does not turn a column of integers into floats.
        columns[name] = pd.Series([settings.get(key) for settings in results.varied_settings], dtype=object)
    return columns


def create_csv_tables(results: Results, summary: Summary) -> dict[str, pd.DataFrame]:
    method_columns = create_method_columns(results, {*results.scores, *summary.cells})
    cell_columns = results.scores[CELL_COLUMNS].join(method_columns).groupby(CELL_COLUMNS).first()
    return {
        "summary.csv": summary.cells.join(cell_columns, on=CELL_COLUMNS),
        "aggregate.csv": summary.aggregate,
        "scores.csv": results.scores.join(method_columns),
    }
