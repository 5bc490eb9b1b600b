"""Format the numbers of a report."""

import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from ..results.scores import ScoreOptions


def format_number(value: float) -> str:
    """An integer from 100 up, and three significant digits below."""
    return "n/a" if math.isnan(value) else f"{value:.0f}" if abs(value) >= 100 else f"{value:z.3g}"


def format_percent(value: float, decimals: int = 1) -> str:
    return "n/a" if math.isnan(value) else f"{value:+.{decimals}f}%"


def format_interval(row: Any, name: str, formatter: Callable[[float], str] = format_number) -> str:
    value, low, high = (getattr(row, name + suffix) for suffix in ("", "_low", "_high"))
    return formatter(value) + ("" if math.isnan(low) else f" [{formatter(low)}, {formatter(high)}]")


def format_seed_count(counts: pd.Series) -> str:
    low, high = counts.min(), counts.max()
    return f"{low} to {high} seeds" if low != high else f"{low} seed{'s' if low != 1 else ''}"


def describe_window(options: ScoreOptions) -> str:
    return f"last {options.window:,} steps" + (f" up to step {options.at_step:,}" if options.at_step else "")


def describe_return(options: ScoreOptions) -> str:
    return "Evaluation return" if options.score == "evaluation" else "Return"
