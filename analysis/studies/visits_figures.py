"""The figures of the sparse-reward study."""

from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from ..report.plotting import (
    GREY,
    add_legend,
    create_line_styles,
    create_palette,
    create_panels,
    format_title,
    plot_band,
)
from ..results.stats import estimate_mean
from .visits_table import GOAL, POSITIONS, VELOCITIES, Study

AXES = {"Position (track units)": POSITIONS, "Velocity (track units per step)": VELOCITIES}


def create_styles(study: Study) -> dict[str, dict[str, Any]]:
    return create_line_styles(study.results.methods.values(), create_palette([]))


def create_titled_panels(study: Study, count: int, **options: Any) -> tuple[Figure, list[Any]]:
    figure, axes = create_panels(count, **options)
    figure.suptitle(format_title(study.runs["env"].iloc[0], study.runs))
    return figure, axes


def draw_curves(study: Study) -> Figure:
    """A panel for each method. A run either solves the environment or not, which a mean alone would hide."""
    figure, axes = create_titled_panels(study, len(study.results.methods), width=3.6)
    for ax, (label, style) in zip(axes, create_styles(study).items(), strict=True):
        curves = study.results.curves[study.results.curves["method"] == label]
        for _, run in curves.groupby("seed"):
            ax.plot(run["step"], run["return"], color=GREY, linewidth=0.6, label="One seed")
        plot_band(ax, curves, "return", f"{label}: mean, 95% interval", linewidth=2, **style)
        ax.set(title=label, ylabel="Episode return", ylim=(-105, 105))  # the environment's returns lie within ±100
    add_legend(figure)
    return figure


def draw_visits(study: Study) -> Figure:
    """How often each position and each velocity was visited in the whole of training."""
    figure, axes = create_titled_panels(study, len(AXES), width=5)
    for label, rows in study.group_rows().items():
        grids, style = np.stack([study.frequencies[row] for row in rows], axis=-1), create_styles(study)[label]
        for other_axis, ax, bounds in zip((1, 0), axes, AXES.values(), strict=True):
            mean, low, high = 100 * estimate_mean(grids.sum(other_axis))
            centres = np.linspace(*bounds, 2 * len(mean) + 1)[1::2]
            ax.plot(centres, np.where(mean > 0, mean, np.nan), label=label, **style)
            ax.fill_between(centres, low, high, where=mean > 0, color=style["color"], alpha=0.15, linewidth=0)
    for ax, name in zip(axes, AXES, strict=True):
        ax.set(xlabel=name, ylabel="Share of the steps (%)", yscale="log", ylim=(0.01, 100))
    axes[0].axvline(GOAL, color=GREY, linestyle=":", label="Goal")
    add_legend(figure)
    return figure


def draw_phase_portraits(study: Study) -> Figure:
    """The states of all seeds as shades of grey, under each seed's last whole episode."""
    figure, axes = create_titled_panels(study, len(study.results.methods), width=3.8)
    for ax, (label, rows) in zip(axes, study.group_rows().items(), strict=True):
        share = 100 * np.mean([study.frequencies[row] for row in rows], axis=0)
        extent = (*POSITIONS, *VELOCITIES)
        image = ax.imshow(share.T, "Greys", LogNorm(1e-3, 100), aspect="auto", origin="lower", extent=extent)
        for row in rows:
            ax.plot(*study.last_episodes[row].T, color=create_styles(study)[label]["color"], linewidth=0.7)
        ax.axvline(GOAL, color=GREY, linestyle=":")
        ax.grid(False)
        ax.set(title=label, **dict(zip(("xlabel", "ylabel"), AXES, strict=True)))
    figure.colorbar(image, ax=axes, label="Share of the steps (%)")
    return figure
