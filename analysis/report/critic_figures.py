"""The figures of a critic study."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ..results.methods import format_value
from ..results.scores import is_in_window
from ..results.stats import estimate_mean
from .plotting import GREY, SLANTED_TICKS, Palette, add_legend, create_panels, plot_band, plot_interval

DELTAS = {"delta_mse": "MSE", "delta_bias": "Absolute bias", "delta_variance": "Variance"}
ERRORS = {"target_mse": "Estimation error: to its own targets", "mse": "Approximation error: to true values"}
COSINES = {"cosine": "Cosine between batches", "pooled_cosine": "Cosine to pooled gradient"}


def iterate_critics(rows: pd.DataFrame, palette: Palette) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    """Each critic's rows, and its line style."""
    for (role, alpha), critic_rows in rows.groupby(["role", "alpha"], dropna=False):
        if role == "none":
            yield critic_rows, {"label": "no baseline", "color": GREY, "linestyle": ":"}
        else:
            label = f"α = {format_value(alpha)}, {role}"
            yield critic_rows, {"label": label, "color": palette[alpha], "linestyle": "--" if role == "main" else "-"}


def draw_deltas(critics: pd.DataFrame, palette: Palette, window: int) -> Figure:
    recent = critics[is_in_window(critics["step"], window)]
    alphas = sorted(recent["alpha"].unique())
    figure, axes = create_panels(len(DELTAS))
    for ax, (column, title) in zip(axes, DELTAS.items(), strict=True):
        per_seed = recent.groupby(["alpha", "seed"])[column].mean()
        for x, alpha in enumerate(alphas):
            plot_interval(ax, x, *estimate_mean(per_seed[alpha].to_numpy()), color=palette[alpha])
        ax.axhline(0, color=GREY, linestyle="--", linewidth=1, zorder=0)
        ax.set_xticks(range(len(alphas)), list(map(format_value, alphas)), **(SLANTED_TICKS if len(alphas) > 6 else {}))
        ax.set(title=title, xlabel="α", ylabel="Scaled Δ (above 0 beats α = 0.5)", xlim=(-0.5, len(alphas) - 0.5))
    return figure


def draw_errors(critics: pd.DataFrame, palette: Palette) -> Figure:
    errors = {column: title for column, title in ERRORS.items() if column in critics}
    figure, axes = create_panels(len(errors), width=5)
    for ax, (column, title) in zip(axes, errors.items(), strict=True):
        for rows, style in iterate_critics(critics, palette):
            plot_band(ax, rows, column, **style)
        ax.set(title=title, ylabel="Mean squared error (return²)", yscale="log")
    add_legend(figure)
    return figure


def draw_cosines(gradients: pd.DataFrame, palette: Palette) -> Figure:
    batches = list(gradients.groupby("batch_size"))
    figure, axes = create_panels(len(COSINES) * len(batches), column_count=len(batches))
    for index, (column, ylabel) in enumerate(COSINES.items()):
        row_axes = axes[index * len(batches) :]
        for ax, (batch_size, batch) in zip(row_axes, batches, strict=False):
            for rows, style in iterate_critics(batch, palette):
                plot_band(ax, rows, column, **style)
            ax.set(title=f"Batches of {batch_size:,} steps", ylabel=ylabel)
            if ax is not row_axes[0]:
                ax.sharey(row_axes[0])
                ax.autoscale(axis="y")
    add_legend(figure)
    return figure
