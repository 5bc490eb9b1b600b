"""The figures of a report."""

import itertools
import re
import textwrap
import zlib
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..results.methods import Method, format_value, group_by_algorithm
from ..results.summary import Summary
from ..results.table import CELL_COLUMNS, Results
from . import critic_figures
from .formatting import describe_return, describe_window
from .plotting import (
    GREY,
    SLANTED_TICKS,
    Palette,
    add_legend,
    create_line_styles,
    create_palette,
    create_panels,
    escape_text,
    format_title,
    get_color_key,
    plot_band,
    plot_interval,
)
from .sensitivity import draw_sensitivity, group_series

CENTRE_MARKERS = {"mean": ("Mean", "o"), "median": ("Median", "s"), "iqm": ("Interquartile mean", "D")}
BAND_CAPTION = "Lines are means over seeds, and bands Student's 95% intervals."
BAR_CAPTION = "Points are means over seeds, and bars Student's 95% intervals."
MAX_NAME_LENGTH = 120
MAX_FIGURE_WIDTH = 15  # inches
MAX_PANEL_LINES = 8

NamedFigure = tuple[tuple[str, ...], Figure, str]  # the parts of its file name, the figure, and its caption


def set_method_ticks(ax: Axes, methods: list[Method]) -> None:
    """α under each method, and each variant once under its values of α."""
    ticks = [textwrap.fill(m.label, 24) if m.alpha is None else format_value(m.alpha) for m in methods]
    is_slanted = max(map(len, ticks)) > 7
    ax.set_xticks(range(len(ticks)), list(map(escape_text, ticks)), **(SLANTED_TICKS if is_slanted else {}))
    ax.set(xlim=(-0.6, len(ticks) - 0.4), xlabel="Method" if methods[0].alpha is None else "α")
    centres, variants = [], []
    for (variant, _), group in itertools.groupby(enumerate(methods), lambda item: get_variant_key(item[1])):
        positions = [x for x, _ in group]
        if positions[0]:
            ax.axvline(positions[0] - 0.5, color=GREY, linewidth=0.8)
        if variant:
            centres.append(np.mean(positions))
            variants.append(escape_text(textwrap.fill(variant, max(9, 7 * len(positions)))))
    if variants:
        header = ax.secondary_xaxis("top")
        header.set_xticks(centres, variants, fontsize="small")
        header.tick_params(length=0)
        header.spines["top"].set_visible(False)


def get_variant_key(method: Method) -> tuple[str, bool]:
    return ("", True) if method.alpha is None else (method.variant, False)


def draw_scores(
    methods: dict[str, Method], scores: pd.DataFrame, cells: pd.DataFrame, palette: Palette, ylabel: str
) -> Figure:
    width = max(4.2, 0.65 * cells["env"].value_counts().max() + 0.8)
    figure, axes = create_panels(cells["env"].nunique(), max(1, int(MAX_FIGURE_WIDTH / width)), width)
    for ax, (env, env_cells) in zip(axes, cells.groupby("env"), strict=True):
        env_scores = scores[scores["env"] == env]
        env_methods = [methods[label] for label in env_cells["method"]]
        for x, (method, (_, cell)) in enumerate(zip(env_methods, env_cells.iterrows(), strict=True)):
            color = palette[get_color_key(method)]
            sample = env_scores.loc[env_scores["method"] == method.label, "score"]
            ax.plot(np.full(len(sample), x - 0.3), sample, ".", color=color, alpha=0.35, markeredgewidth=0)
            for offset, (name, (_, marker)) in zip((-0.1, 0.1, 0.3), CENTRE_MARKERS.items(), strict=True):
                interval = cell[[name, f"{name}_low", f"{name}_high"]]
                plot_interval(ax, x + offset, *interval, color=color, marker=marker, markersize=4.5)
        for baseline in env_cells["baseline"].dropna().unique():
            is_baseline = env_cells["method"] == baseline
            positions = np.flatnonzero(is_baseline | (env_cells["baseline"] == baseline))
            x_range = positions[0] - 0.5, positions[-1] + 0.5
            ax.hlines(env_cells.loc[is_baseline, "mean"], *x_range, color=GREY, linestyle="--", linewidth=1, zorder=0)
        set_method_ticks(ax, env_methods)
        ax.set(title=format_title(str(env), env_scores), ylabel=ylabel)
    handles = {"One seed": Line2D([], [], color=GREY, marker=".", linestyle="")}
    handles |= {
        name: Line2D([], [], color=GREY, marker=marker, linestyle="") for name, marker in CENTRE_MARKERS.values()
    }
    if cells["baseline"].isin(methods).any():
        handles["Baseline's mean"] = Line2D([], [], color=GREY, linestyle="--")
    add_legend(figure, handles)
    return figure


def draw_curves(methods: list[Method], curves: pd.DataFrame, column: str, ylabel: str, palette: Palette) -> Figure:
    """A panel per environment. A grid of many methods gets a panel per environment and variant."""
    variants = dict.fromkeys(method.variant for method in methods if method.alpha is not None)
    is_faceted = len(methods) > MAX_PANEL_LINES and 1 < len(variants) <= len(methods) / 2
    groups = {"": {method.label: method for method in methods}}
    if is_faceted:  # the panel's title names the variant, so the legend does not
        groups = {
            variant: {m.label: Method(m.algorithm, m.alpha) if m.alpha is not None else m for m in members}
            for variant in variants
            for members in [[m for m in methods if m.variant == variant or m.alpha is None]]
        }
    styles = create_line_styles([method for group in groups.values() for method in group.values()], palette)
    panels = [
        (str(env), variant, rows)
        for env, env_curves in curves.groupby("env")
        for variant, group in groups.items()
        if len(rows := env_curves[env_curves["method"].isin(group)])
    ]
    figure, axes = create_panels(len(panels), min(len(groups), 4) if is_faceted else 3)
    first_axes: dict[str, Axes] = {}
    for ax, (env, variant, panel_rows) in zip(axes, panels, strict=True):
        if first_axes.setdefault(env, ax) is not ax:
            ax.sharey(first_axes[env])
        for label, rows in panel_rows.groupby("method", sort=False):
            legend_label = groups[variant][str(label)].label
            plot_band(ax, rows, column, legend_label, **styles[legend_label])
        subtitle = escape_text(textwrap.fill(variant, 36))
        ax.set(title=f"{format_title(env, panel_rows)}\n{subtitle}".rstrip(), ylabel=ylabel)
    add_legend(figure)
    return figure


def draw_algorithm_figures(results: Results, summary: Summary, palette: Palette) -> Iterator[NamedFigure]:
    options = results.options
    is_default = options.score == "training" and options.at_step is None
    score_label = (", " if is_default else ",\n").join([describe_return(options), describe_window(options)])
    return_label = "Episode return" if options.score == "training" else describe_return(options)
    for algorithm, methods in group_by_algorithm(results.methods.values()).items():
        labels = [method.label for method in methods]
        frames = results.scores, summary.cells, results.curves
        scores, cells, curves = (frame[frame["method"].isin(labels)] for frame in frames)
        if series := group_series(methods):
            figure = draw_sensitivity(series, scores, cells, score_label)
            yield ("sensitivity", algorithm), figure, f"Score of {algorithm.upper()} against α. {BAR_CAPTION}"
        figure = draw_scores(results.methods, scores, cells, palette, score_label)
        figure.suptitle(escape_text(algorithm.upper()))
        caption = "Scores. The means have Student's, and the others the bootstrap's, 95% intervals."
        yield ("scores", algorithm), figure, caption
        figure = draw_curves(methods, curves, "return", return_label, palette)
        yield ("learning_curves", algorithm), figure, f"Learning curves. {BAND_CAPTION}"
        if len(lengths := curves.dropna(subset="length")):
            figure = draw_curves(methods, lengths, "length", "Episode length (steps)", palette)
            yield ("episode_lengths", algorithm), figure, f"Episode lengths. {BAND_CAPTION}"


def draw_study_figures(results: Results, palette: Palette) -> Iterator[NamedFigure]:
    for (label, env), critics in results.critics.groupby(CELL_COLUMNS, sort=False):
        caption = f"The critics' errors during training. {BAND_CAPTION}"
        figures = {"critic_errors": (critic_figures.draw_errors(critics, palette), caption)}
        if set(critic_figures.DELTAS) <= set(critics.dropna(axis="columns", how="all")):
            caption = f"Scaled Δ against true values, over the {describe_window(results.options)}. {BAR_CAPTION}"
            figures["critic_delta"] = critic_figures.draw_deltas(critics, palette, results.options.window), caption
        gradients = results.gradients[(results.gradients["method"] == label) & (results.gradients["env"] == env)]
        if len(gradients):
            caption = f"Cosine similarity of policy gradients, with each critic as the baseline. {BAND_CAPTION}"
            figures["gradient_cosine"] = critic_figures.draw_cosines(gradients, palette), caption
        for kind, (figure, caption) in figures.items():
            figure.suptitle(format_title(f"{label} on {env}", gradients if kind == "gradient_cosine" else critics))
            yield (kind, str(label), str(env)), figure, caption


def draw_figures(results: Results, summary: Summary) -> Iterator[tuple[str, Figure, str]]:
    """Yield (file name without suffix, figure, caption) for every figure that the results allow."""
    shadow_alphas = results.critics["alpha"].unique() if len(results.critics) else []
    palette = create_palette([*map(get_color_key, results.methods.values()), *shadow_alphas])
    used_names = set()
    for figures in (draw_algorithm_figures(results, summary, palette), draw_study_figures(results, palette)):
        for parts, figure, caption in figures:
            text = " ".join(filter(None, parts))
            name = re.sub(r"[^A-Za-z0-9.-]+", "_", text)
            if len(name) > MAX_NAME_LENGTH or name.lower() in used_names:  # some file systems ignore case
                name = f"{name[: MAX_NAME_LENGTH - 10]}_{zlib.crc32(text.encode()):08x}"
            used_names.add(name.lower())
            yield name, figure, caption
