"""Synthetic runs in each format that `report` reads, and helpers that score them."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd

from analysis.results.scores import ScoreOptions
from analysis.results.summary import summarize_results
from analysis.results.table import load_results

ROOT = Path(__file__).resolve().parents[1]


def write_run(directory, returns=(1.0, 2.0), length=100, finished=True, **settings):
    """A run directory whose episodes all have one length. With `finished=None` it has no progress.json."""
    directory.mkdir(parents=True)
    steps = length * np.arange(1, len(returns) + 1)
    config = {"algorithm": "sac", "format": 1, "env_id": "Env-v0", "alpha": 0.5, "correction": False, "seed": 1}
    config |= {"total_timesteps": length * len(returns), "gamma": 0.99, "run_dir": str(directory), **settings}
    (directory / "config.json").write_text(json.dumps(config))
    pd.DataFrame({"step": steps, "return": returns, "length": length}).to_csv(directory / "episodes.csv", index=False)
    if finished is not None:
        (directory / "progress.json").write_text(json.dumps({"step": length * len(returns), "finished": finished}))
    return directory


def write_study(directory, steps, alphas, rng):
    """Add a critic study's files to a run directory. Each critic's Δ is 0.5 − α, plus noise unless α is 0.5."""
    critics, gradients = [], []
    for step in steps:
        for role, alpha in [("main", 0.5), *(("shadow", alpha) for alpha in alphas)]:
            row = {"step": step, "role": role, "alpha": alpha}
            errors = {name: (1 + alpha) * step * rng.uniform(0.5, 1.5) for name in ("mse", "target_mse", "variance")}
            deltas = {f"delta_{name}": (0.5 - alpha) * rng.uniform(0.8, 1.2) for name in ("mse", "bias", "variance")}
            critics.append({**row, **errors, "bias": rng.normal(), **deltas})
        for role, alpha in [("main", 0.5), ("none", None), *(("shadow", alpha) for alpha in alphas)]:
            for size in (3000, 6000):
                cosines = {name: rng.uniform(0, size / 10_000) for name in ("cosine", "pooled_cosine")}
                gradients.append({"step": step, "batch_size": size, "role": role, "alpha": alpha, **cosines})
    pd.DataFrame(critics).to_csv(directory / "critics.csv", index=False)
    pd.DataFrame(gradients).to_csv(directory / "gradients.csv", index=False)


def write_scores(path, cells, step=1_000_000):
    """A plain CSV with one row for each score in {(method, env): scores}."""
    rows = [(*cell, seed, step, score) for cell, scores in cells.items() for seed, score in enumerate(scores)]
    pd.DataFrame(rows, columns=["method", "env", "seed", "step", "return"]).to_csv(path, index=False)
    return path


def write_monitor(path, returns, start_time=0.0, env="Toy-v0", length=10, times=None):
    """A monitor file as Stable-Baselines3 writes it, by default with an episode every second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = (f"{value},{length},{time}\r\n" for value, time in zip(returns, times or itertools.count(1), strict=False))
    path.write_text(f'#{{"t_start": {start_time}, "env_id": "{env}"}}\nr,l,t\r\n{"".join(rows)}', newline="")
    return path


def read_results(*paths, decimal=None, **options):
    return load_results(paths, ScoreOptions(**options), decimal)


def load_scores(*paths, **options):
    return {(row.method, row.env, row.seed): row.score for row in read_results(*paths, **options).scores.itertuples()}


def load_notes(*paths, **options):
    return "\n".join(read_results(*paths, **options).notes)


def load_summary(*paths, **options):
    """summary.csv, indexed by method and environment."""
    return summarize_results(read_results(*paths, **options)).cells.set_index(["method", "env"])
