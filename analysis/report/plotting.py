"""What all figures share: one colour per α, panels, bands over seeds, legends and rendering."""

import functools
import io
import itertools
import math
from collections.abc import Collection, Iterable
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..results.methods import Method
from ..results.scores import CURVE_POINTS
from ..results.stats import estimate_mean
from .formatting import format_seed_count
from .markup import format_code_point
from .output import REPORT_DPI

# Okabe and Ito's colours, then some of Paul Tol's: both sets are made for colour-blind readers.
RESERVED_COLORS = {0.5: "#000000", 0.0: "#D55E00", 1e-4: "#0072B2"}
OTHER_COLORS = ("#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#882255", "#999933", "#332288")
GREY = "#888888"
LINE_STYLES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 3)))
MAX_MARKED_POINTS = 12
SLANTED_TICKS: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}

Palette = dict[Any, Any]


def create_palette(keys: Iterable[float | str]) -> Palette:
    """A colour for each α, or label of a method without one. α = 0, 1e-4 and 0.5 always have the same."""
    others = sorted(set(keys) - set(RESERVED_COLORS), key=lambda key: (isinstance(key, str), key))
    colors: Any = OTHER_COLORS
    if len(others) > len(OTHER_COLORS):
        colors = matplotlib.colormaps["viridis"](np.linspace(0, 0.95, len(others)))
    return {**RESERVED_COLORS, **dict(zip(others, colors, strict=False))}


def get_color_key(method: Method) -> float | str:
    return method.label if method.alpha is None else method.alpha


def create_line_styles(methods: Collection[Method], palette: Palette) -> dict[str, dict[str, Any]]:
    """By label: the colour of the method's α, and a line style for its variant."""
    variants = dict.fromkeys(method.variant for method in methods if method.alpha is not None)
    line_styles = dict(zip(variants, itertools.cycle(LINE_STYLES)))
    return {
        method.label: {"color": palette[get_color_key(method)], "linestyle": line_styles.get(method.variant, "-")}
        for method in methods
    }


@functools.cache
def load_font_code_points() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(font_manager.FontProperties())).get_charmap())


def escape_text(text: str) -> str:
    """Keep matplotlib from reading dollar signs as mathematics, and from drawing boxes for missing glyphs."""
    characters = (c if c == "\n" or ord(c) in load_font_code_points() else format_code_point(c) for c in text)
    return "".join(characters).replace("$", r"\$")


def format_title(subject: str, rows: pd.DataFrame) -> str:
    return escape_text(f"{subject}, {format_seed_count(rows.groupby('method')['seed'].nunique())}")


def create_panels(count: int, column_count: int = 3, width: float = 4.2) -> tuple[Figure, list[Axes]]:
    row_count = math.ceil(count / column_count)
    column_count = math.ceil(count / row_count)  # four panels make a 2 × 2 grid, not 3 + 1
    figure = Figure(figsize=(max(width * column_count, 6.4), 3.1 * row_count + 0.9), layout="constrained")
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for ax in axes:
        ax.grid(alpha=0.25)
        ax.locator_params(nbins=7, steps=[1, 2, 5, 10])
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plot_band(ax: Axes, rows: pd.DataFrame, column: str, label: str, **style: Any) -> None:
    """The mean of `column` over the seeds against the step, with Student's interval, where every seed has data."""
    runs = [run for _, run in rows[["seed", "step", column]].dropna().groupby("seed")]
    if not runs:
        return
    start, end = max(run["step"].min() for run in runs), min(run["step"].max() for run in runs)
    steps = np.unique(rows["step"][rows["step"].between(min(start, end), end)])
    if len(steps) > CURVE_POINTS:
        steps = np.linspace(start, end, CURVE_POINTS)
    mean, low, high = estimate_mean(np.stack([np.interp(steps, run["step"], run[column]) for run in runs], axis=-1))
    marker = "." if len(steps) <= MAX_MARKED_POINTS else None
    ax.plot(steps, mean, label=f" {escape_text(label)}", marker=marker, **style)  # a leading _ would hide the label
    ax.fill_between(steps, low, high, color=style["color"], alpha=0.15, linewidth=0)
    ax.set_xlabel("Environment steps")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def plot_interval(ax: Axes, x: float, estimate: float, low: float, high: float, **style: Any) -> None:
    ax.vlines(x, low, high, color=style["color"], linewidth=1.5)
    ax.plot(x, estimate, linestyle="", **{"marker": "o", **style})


def add_legend(figure: Figure, handles: dict[str, Any] | None = None, title: str | None = None) -> None:
    """One legend below all panels, by default with an entry for each label that they use."""
    if handles is None:
        handles = {}
        for ax in figure.axes:
            lines, labels = ax.get_legend_handles_labels()
            handles |= dict(zip(labels, lines, strict=True))
    entry_inches = 0.7 + 0.075 * max(map(len, handles), default=0)
    column_count = max(1, min(len(handles), int(figure.get_figwidth() / entry_inches)))
    row_count = math.ceil(len(handles) / column_count) + bool(title)
    figure.set_size_inches(max(figure.get_figwidth(), entry_inches), figure.get_figheight() + 0.22 * row_count)
    figure.legend(
        list(handles.values()),
        list(handles),
        title=title,
        loc="outside lower center",
        ncols=column_count,
        frameon=False,
    )


def render_png(figure: Figure, dpi: int) -> bytes:
    if layout_engine := figure.get_layout_engine():
        # With an engine set, savefig lays the figure out and draws it twice, for each format.
        figure.set_dpi(dpi)
        layout_engine.execute(figure)
        figure.set_layout_engine(None)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def render_figure(figure: Figure) -> tuple[bytes, bytes]:
    """A PNG for the report, and a PDF for a paper, with the TrueType fonts that publishers require."""
    png, pdf = render_png(figure, REPORT_DPI), io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return png, pdf.getvalue()
