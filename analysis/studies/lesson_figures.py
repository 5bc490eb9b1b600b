"""The figures of the lesson. Each function returns a figure and its table of numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from bivwac_sac_continuous import bivwac_correction

from ..report.formatting import format_number
from ..report.markup import Grid
from ..report.plotting import (
    GREY,
    add_legend,
    create_line_styles,
    create_palette,
    create_panels,
    format_title,
    get_color_key,
    plot_band,
)
from ..results.methods import format_value
from . import lesson_hopper
from .lesson_models import (
    ACTIONS,
    FALL,
    STEP,
    compute_true_q,
    create_toy_features,
    create_toy_target,
    fit_linear_model,
    learn_chain,
)

TRUE_VALUE_STYLE: dict[str, Any] = {"color": GREY, "linewidth": 5, "alpha": 0.45}


def draw_fit(alphas: Sequence[float], level: float, intercept: bool) -> tuple[Figure, Grid]:
    target, palette = create_toy_target(level), create_palette(alphas)
    figure, axes = create_panels(2, width=4.8)
    for ax, title in zip(axes, ("The best parabola under each loss", "The same, plus the correction δ"), strict=True):
        ax.plot(ACTIONS, target, label="Target", **TRUE_VALUE_STYLE)
        ax.set(title=title, xlabel="Action", ylabel="Value (return)")
    grid = [["α", "Bias", "Variance", "MSE", "Best action", "Bias with δ"]]
    for alpha in alphas:
        raw = fit_linear_model(create_toy_features(intercept), target, alpha)
        corrected = raw + bivwac_correction(torch.tensor(raw), torch.tensor(target), alpha).item()
        for ax, curve in zip(axes, (raw, corrected), strict=True):
            ax.plot(
                ACTIONS,
                curve,
                "-o",
                markevery=[curve.argmax()],
                color=palette[alpha],
                label=f"α = {format_value(alpha)}",
            )
        error = raw - target
        row = error.mean(), error.var(), np.mean(error**2), ACTIONS[raw.argmax()], np.mean(corrected - target)
        grid.append([format_value(alpha), *(f"{value:z.3f}" for value in row)])
    add_legend(figure)
    return figure, grid


def draw_chain(
    alphas: Sequence[float], updates: int, gamma: float, terminate: bool, first_value: float
) -> tuple[Figure, Grid]:
    critics = [*((alpha, False) for alpha in alphas), (min(alphas), True)]
    history, palette = learn_chain(critics, updates, gamma, terminate, first_value), create_palette(alphas)
    true_q = compute_true_q(gamma, terminate)
    lines = [("True values", np.broadcast_to(true_q, (updates, *true_q.shape)), TRUE_VALUE_STYLE)]
    for index, (alpha, corrected) in enumerate(critics):
        style = {"color": palette[alpha], "linestyle": "--" if corrected else "-"}
        lines.append((f"α = {format_value(alpha)}{', corrected' * corrected}", history[:, index], style))

    figure, (level, choice) = create_panels(2, width=4.8)
    grid = [["Critic", "Mean value", "Q(first, step)", "Q(first, fall)", "Choice"]]
    for label, q, style in lines:
        gain = q[:, 0, STEP] - q[:, 0, FALL]
        level.plot(np.arange(1, updates + 1), q.mean((1, 2)), label=label, **style)
        choice.plot(np.arange(1, updates + 1), gain, **style)
        values = (f"{value:z.2f}" for value in (q[-1].mean(), *q[-1, 0]))
        grid.append([label, *values, "step" if gain[-1] > 0 else "fall" if gain[-1] < 0 else "either"])
    level.set(title="The level", xlabel="Updates", ylabel="Mean of Q (return)", xscale="log")
    choice.set(title="The first state: below 0, the agent falls", xlabel="Updates", xscale="log")
    choice.set(ylabel="Q(step) − Q(fall) (return)")
    choice.axhline(0, color=GREY, linewidth=1, zorder=0)
    add_legend(figure)
    return figure, grid


def draw_hopper(results_directory: Path) -> tuple[Figure, Grid]:
    results, values = lesson_hopper.load_tables(results_directory)
    methods = results.methods.values()
    styles = create_line_styles(methods, create_palette(map(get_color_key, methods)))
    figure, (returns, level) = create_panels(2, width=4.8)
    grid = [["Method", f"Return in the last {results.options.window:,} steps, by seed", "Last mean Q, by seed"]]
    for label in results.methods:
        scores, curves, levels = (rows[rows["method"] == label] for rows in (results.scores, results.curves, values))
        plot_band(returns, curves, "return", label, **styles[label])
        plot_band(level, levels, "value", label, **styles[label])
        last = levels.groupby("seed")["value"].last()
        grid.append([label, *(", ".join(map(format_number, column)) for column in (scores["score"], last))])
    returns.set(title="The agent", ylabel="Episode return")
    level.set(title="The critic's level", ylabel="Mean of Q + δ over a minibatch (return)")
    figure.suptitle(format_title(", ".join(results.scores["env"].unique()), results.scores))
    add_legend(figure)
    return figure, grid
