"""The sensitivity figure: score against α, with one line per value of the other settings."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import TICKDOWN
from matplotlib.transforms import offset_copy

from ..results.methods import MSE_ALPHA, Method, format_value
from .plotting import GREY, add_legend, create_panels, escape_text, format_title

MARKERS = "osD^vPX"
DODGE_POINTS = 3.0  # between the lines' markers at one α, so that their bars do not hide each other
MAX_DECADE_TICKS = 7
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")

Series = dict[Method, list[Method]]  # from a method without its α to the methods that have one, by α


def group_series(methods: Iterable[Method]) -> Series:
    """In the order of `methods`. Empty if no variant has two values of α. A schedule has no single α to draw."""
    series = defaultdict(list)
    for method in methods:
        if method.alpha is not None and not method.has_schedule:
            series[replace(method, alpha=None)].append(method)
    return series if any(len(members) > 1 for members in series.values()) else {}


def create_series_styles(variants: list[Method]) -> dict[Method, dict[str, Any]]:
    """Colours run from dark to light in the order of the settings. The correction is a dashed line."""
    settings = list(dict.fromkeys((variant.suffix, variant.settings) for variant in variants))
    colors = matplotlib.colormaps["viridis"](np.linspace(0, 0.8, len(settings)))
    styles = dict(zip(settings, zip(colors, itertools.cycle(MARKERS)), strict=True))
    return {
        variant: {
            "color": color,
            "marker": marker,
            "markersize": 5,
            "markerfacecolor": "white" if variant.correction else color,
            "linestyle": "--" if variant.correction else "-",
        }
        for variant in variants
        for color, marker in [styles[variant.suffix, variant.settings]]
    }


def set_alpha_axis(ax: Axes, alphas: set[float]) -> None:
    """A logarithmic axis, with 0 a decade to the left of it, behind a break."""
    first_exponent = min(math.floor(math.log10(min(alphas - {0}))), -1)
    threshold = 10.0**first_exponent
    exponents = range(0, first_exponent - 1, -math.ceil((1 - first_exponent) / MAX_DECADE_TICKS))
    ticks = {10.0**exponent: "10" + str(exponent).translate(SUPERSCRIPTS) for exponent in exponents if exponent < 0}
    minor_ticks = [digit * 10.0**exponent for exponent in range(first_exponent, 0) for digit in range(1, 10)]
    ticks[MSE_ALPHA] = "0.5\n(MSE)"
    right_limit = max(MSE_ALPHA, *alphas) * 10 ** (0.06 * (1 - first_exponent))
    on_axis: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False, "linestyle": ""}
    on_axis |= {"color": "black", "markeredgewidth": 0.7}
    if 0 in alphas:
        ax.set_xscale("symlog", linthresh=threshold, linscale=max(0.9, -first_exponent / 7))
        ticks[0] = "0"
        ax.set_xlim(-0.35 * threshold, right_limit)
        breaks = [0.46 * threshold, 0.54 * threshold]
        ax.plot(breaks, [0, 0], marker=[(-1, -2.5), (1, 2.5)], markersize=9, **on_axis)
    else:
        ax.set(xscale="log", xlim=(threshold / 1.8, right_limit))
    ax.set_xticks(sorted(ticks), [ticks[value] for value in sorted(ticks)])
    # As the markers of one line, which draw much faster than as many Tick objects.
    minor_ticks = [value for value in minor_ticks if value < right_limit]
    ax.minorticks_off()
    ax.plot(minor_ticks, [0] * len(minor_ticks), marker=TICKDOWN, markersize=2, **on_axis)
    ax.set_xlabel("α, the weight of the squared bias")


def plot_series(ax: Axes, cells: pd.DataFrame, offset: float, style: dict[str, Any]) -> None:
    """`cells` has the columns alpha, mean, mean_low and mean_high, and is sorted by α."""
    alphas, means = cells["alpha"].to_numpy(), cells["mean"].to_numpy()
    ax.update_datalim([(alphas[0], y) for y in cells[["mean", "mean_low", "mean_high"]].stack().dropna()])
    transform = offset_copy(ax.transData, ax.get_figure(root=True), x=offset, units="points")
    shared: dict[str, Any] = {"color": style["color"], "transform": transform}
    ax.vlines(alphas, cells["mean_low"], cells["mean_high"], linewidth=1.1, alpha=0.75, **shared)
    is_positive = alphas > 0
    ax.plot(alphas[is_positive], means[is_positive], linestyle=style["linestyle"], linewidth=1.6, **shared)
    if alphas[0] == 0:  # dotted across the break in the axis
        ax.plot(alphas[:2], means[:2], linestyle=":", linewidth=1.2, **shared)
    marker_style: dict[str, Any] = style | shared | {"linestyle": ""}
    ax.plot(alphas, means, **marker_style)


def label_series(variants: list[Method]) -> tuple[list[str], str | None]:
    """The legend's entries, and its title if one setting tells all the lines apart."""
    shared = set.intersection(*(set(variant.settings) for variant in variants))
    variants = [replace(v, settings=tuple(item for item in v.settings if item not in shared)) for v in variants]
    keys = {tuple(dict(variant.settings)) for variant in variants}
    if len(keys) == 1 and len(key := keys.pop()) == 1 and not any(variant.suffix for variant in variants):
        return [format_value(v.settings[0][1]) + ", corrected" * v.correction for v in variants], key[0]
    is_correction_only = not any(variant.settings or variant.suffix for variant in variants)
    return [variant.variant or ("uncorrected" if is_correction_only else "other runs") for variant in variants], None


def draw_sensitivity(series: Series, scores: pd.DataFrame, cells: pd.DataFrame, ylabel: str) -> Figure:
    alphas = {method.label: method.alpha or 0.0 for members in series.values() for method in members}
    cells = cells[cells["method"].isin(alphas)].assign(alpha=lambda frame: frame["method"].map(alphas))
    styles = create_series_styles(list(series))
    figure, axes = create_panels(cells["env"].nunique())
    for ax, (env, env_cells) in zip(axes, cells.groupby("env"), strict=True):
        set_alpha_axis(ax, set(alphas.values()))
        ax.axvline(MSE_ALPHA, color=GREY, linewidth=14, alpha=0.13, zorder=0)
        lines = {v: env_cells[env_cells["method"].isin([m.label for m in members])] for v, members in series.items()}
        lines = {variant: line for variant, line in lines.items() if len(line)}
        for index, (variant, line) in enumerate(lines.items()):
            offset = (index - (len(lines) - 1) / 2) * min(DODGE_POINTS, 6 * DODGE_POINTS / len(lines))
            plot_series(ax, line.sort_values("alpha"), offset, styles[variant])
        ax.autoscale_view(scalex=False)
        env_scores = scores[(scores["env"] == env) & scores["method"].isin(alphas)]
        ax.set(title=format_title(str(env), env_scores), ylabel=ylabel)
    if len(series) > 1:
        labels, title = label_series(list(series))
        handles = {
            escape_text(label): Line2D([], [], **style) for label, style in zip(labels, styles.values(), strict=True)
        }
        add_legend(figure, handles, title and escape_text(title))
    return figure
