"""Unequal training lengths, --at-step and --score."""

import json

import numpy as np
import pandas as pd
import pytest
from analysis_helpers import load_notes, load_scores, load_summary, read_results, write_monitor, write_run

from analysis.results import stats
from analysis.results.summary import summarize_results

SEEDS = range(5)


def write_curves(path, lengths, interval=1000, env="Toy-v0"):
    """Every run follows return = step / 1000 + seed / 100. `lengths` maps α to the last step of each seed."""
    rows = [
        (f"ppo alpha={alpha}", env, seed, step, step / 1000 + seed / 100)
        for alpha, last_steps in lengths.items()
        for seed, last_step in enumerate(np.broadcast_to(last_steps, len(SEEDS)))
        for step in range(last_step, 0, -interval)[::-1]
    ]
    pd.DataFrame(rows, columns=["method", "env", "seed", "step", "return"]).to_csv(path, index=False)
    return path


def write_linear_runs(directory, alpha, episode_count, **config):
    for seed in SEEDS:
        returns = np.arange(1, episode_count + 1) + seed / 100
        write_run(directory / f"{alpha}_{seed}", returns, alpha=alpha, seed=seed, **config)


def load_verdict(path, **options):
    (verdict,) = load_summary(path, **options)["verdict"].dropna()
    return verdict


def write_evaluations(directory, returns_by_step):
    rows = "".join(f"{step},{value},50\n" for step, returns in returns_by_step.items() for value in returns)
    (directory / "evaluations.csv").write_text(f"step,return,length\n{rows}")


@pytest.mark.parametrize(
    ("lengths", "interval"),
    [
        ({0.5: 455_000, 0.1: 500_000}, 1000),
        ({0.5: 500_000, 0.1: 490_000}, 1000),
        ({0.5: 900_000, 0.1: 1_000_000}, 100_000),
        ({0.5: 910_000, 0.1: 1_000_000}, 1_000_000),
        ({0.5: [200_000, 150_000, 150_000, 150_000, 150_000], 0.1: 200_000}, 1000),
    ],
)
def test_curves_of_unequal_length_get_no_verdict(tmp_path, lengths, interval):
    path = write_curves(tmp_path / "curves.csv", lengths, interval)
    assert load_verdict(path) == stats.UNEQUAL_LENGTHS
    assert f"--at-step {min(np.min(steps) for steps in lengths.values())} " in load_notes(path)


@pytest.mark.parametrize("steps", [(30_000, 30_720), (100_000, 106_496), (499_200, 500_000), (200_000, 212_992)])
def test_rounding_to_a_rollout_is_equal_length_in_a_csv(tmp_path, steps):
    path = write_curves(tmp_path / "curves.csv", dict(zip((0.5, 0.1), steps, strict=True)))
    assert load_verdict(path) == stats.BETTER
    assert "unequal" not in load_notes(path)


def test_rounding_to_a_rollout_is_equal_length_in_a_run_directory(tmp_path):
    write_linear_runs(tmp_path, 0.5, 50, total_timesteps=5000, num_steps=100)
    write_linear_runs(tmp_path, 0.1, 90, total_timesteps=5000, num_steps=4500)
    assert load_verdict(tmp_path) == stats.BETTER


def test_one_unequal_environment_voids_the_aggregate_verdict(tmp_path):
    write_curves(tmp_path / "a.csv", {0.5: 50_000, 0.1: 50_000}, env="A-v0")
    write_curves(tmp_path / "b.csv", {0.5: 40_000, 0.1: 50_000}, env="B-v0")
    summary = summarize_results(read_results(tmp_path))
    assert list(summary.cells["verdict"].dropna()) == [stats.NOISE, stats.UNEQUAL_LENGTHS]
    assert list(summary.aggregate["verdict"].dropna()) == [stats.UNEQUAL_LENGTHS]


def test_at_step_compares_run_directories_of_unequal_length(tmp_path):
    write_linear_runs(tmp_path, 0.5, 99)
    write_linear_runs(tmp_path, 0.1, 100)
    assert load_verdict(tmp_path, window=500) == stats.UNEQUAL_LENGTHS
    row = load_summary(tmp_path, window=500, at_step=9900).loc["sac alpha=0.1", "Env-v0"]
    assert (row["mean"], row["difference"], row["verdict"]) == (pytest.approx(97.02), 0, stats.NOISE)


def test_at_step_counts_exactly_the_runs_that_reached_it(tmp_path):
    write_run(tmp_path / "stopped", [1, 2, 3, 40], seed=1, total_timesteps=10_000, finished=False)
    write_run(tmp_path / "short", [1, 2], seed=2)
    write_run(tmp_path / "mid_episode", [1, 8], seed=3, total_timesteps=299)
    (tmp_path / "mid_episode/progress.json").write_text(json.dumps({"step": 299, "finished": True}))
    write_monitor(tmp_path / "td3/seed4/monitor.csv", [5, 6, 7, 8], length=100, env="Env-v0")
    scores = load_scores(tmp_path, at_step=250, window=100)
    assert {seed: score for (_, _, seed), score in scores.items()} == {"1": 2, "3": 8, "4": 6}
    assert "before --at-step 250: sac alpha=0.5 on Env-v0, seed 2" in load_notes(tmp_path, at_step=250)


def test_at_step_keeps_annealed_runs_of_different_length_apart(tmp_path):
    for seed, episode_count in enumerate([2, 4]):
        write_run(tmp_path / str(seed), [1] * episode_count, seed=seed, algorithm="ppo", anneal_lr=True)
    assert list(read_results(tmp_path, at_step=200).methods) == [
        f"ppo alpha=0.5 total_timesteps={n}" for n in (200, 400)
    ]


def test_evaluation_score_uses_the_evaluations_in_the_window(tmp_path):
    write_evaluations(write_run(tmp_path / "a", [1, 1, 1]), {100: [0, 0], 200: [10, 20], 300: [30, 60]})
    write_run(tmp_path / "not_evaluated", [1, 1, 1], seed=2)
    assert list(load_scores(tmp_path, score="evaluation", window=200).values()) == [30]
    assert list(load_scores(tmp_path, score="evaluation", window=1, at_step=250).values()) == [15]
    assert "no evaluation: sac alpha=0.5 on Env-v0, seed 2" in load_notes(tmp_path, score="evaluation")
    assert list(read_results(tmp_path, score="evaluation").curves["return"]) == [0, 15, 45]
    assert list(load_scores(tmp_path).values()) == [1, 1]


@pytest.mark.parametrize(("last_step", "expected"), [(200, stats.UNEQUAL_LENGTHS), (301, stats.NOISE)])
def test_evaluations_must_end_at_the_same_snapshot(tmp_path, last_step, expected):
    for alpha, step, env_count in [(0.5, 300, 1), (0.1, last_step, 7)]:
        write_linear_runs(tmp_path, alpha, 4, num_envs=env_count)
        for seed in SEEDS:
            write_evaluations(tmp_path / f"{alpha}_{seed}", {100: [0], step: [seed]})
    assert load_verdict(tmp_path, score="evaluation") == expected
    assert load_verdict(tmp_path, score="evaluation", at_step=300) == expected


def test_at_step_between_the_rows_of_a_sparse_curve_gets_no_verdict(tmp_path):
    write_curves(tmp_path / "sparse.csv", {0.5: 100_000}, interval=20_000)
    write_curves(tmp_path / "dense.csv", {0.1: 100_000})
    assert load_verdict(tmp_path, window=1, at_step=95_000) == stats.UNEQUAL_LENGTHS
    notes = load_notes(tmp_path, window=1, at_step=95_000)
    assert "80,000 to 95,000 steps" in notes
    assert "no row near --at-step 95000" in notes
    assert load_verdict(tmp_path, window=1, at_step=80_000) == stats.NOISE


@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize("at_step", [None, 150_000])
def test_long_episodes_of_varying_length_are_equal_length(tmp_path, has_lengths, at_step):
    rng, frames = np.random.default_rng(0), []
    for alpha in (0.5, 0.1):
        for seed in SEEDS:
            lengths = rng.integers(500, 4000, 200)
            columns = {
                "method": f"ppo alpha={alpha}",
                "env": "e",
                "seed": seed,
                "step": lengths.cumsum(),
                "return": seed,
            }
            frames.append(pd.DataFrame(columns | ({"length": lengths} if has_lengths else {})).query("step <= 200_000"))
    pd.concat(frames).to_csv(tmp_path / "curves.csv", index=False)
    assert load_verdict(tmp_path, at_step=at_step) == stats.NOISE
