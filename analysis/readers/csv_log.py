"""Read the CSV logs that a run appends to."""

import io
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from .. import InputError


def parse_log(content: bytes, path: Path, numeric_columns: Sequence[str], is_live: bool = False) -> pd.DataFrame:
    """A last line without a newline is dropped if it lacks a field, or if the run may still be writing it."""
    terminated, _, last_line = content.rpartition(b"\n")
    field_count = content.count(b",", 0, content.find(b"\n")) + 1
    if is_live or last_line.rstrip(b"\r,").count(b",") + 1 < field_count:
        content = terminated
    if not content.strip():
        return pd.DataFrame(columns=numeric_columns, dtype=float)
    try:
        log = pd.read_csv(io.BytesIO(content), dtype=dict.fromkeys(numeric_columns, float), index_col=False)
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if missing := [column for column in numeric_columns if column not in log]:
        raise InputError(f"{path} has no column {', '.join(missing)}")
    return log
