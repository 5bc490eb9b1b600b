"""`evaluate --snapshots`."""

import csv
import multiprocessing
import shutil
import signal
import statistics

import numpy as np
import pytest
from command_support import LOSS_EDIT, SILU_EDIT, run_command, write_edited_script
from support import ppo, read_files, read_scalars, run_script, sac
from toy_tasks import NeedsClose

from analysis.evaluate import lockstep, workers
from analysis.scripts import load_script


def train_run(directory, script=sac, *flags):
    flags = ["--env-id", "toy_tasks:NeedsClose-v0", "--total-timesteps", 60, "--snapshot-frequency", 20, *flags]
    assert run_script(script, "--run-dir", directory, *flags) == 0
    return directory


def evaluate_snapshots(*arguments):
    return run_command("evaluate", *arguments, "--snapshots")


def read_returns(directory):
    returns = {}
    with open(directory / "evaluations.csv") as file:
        for row in csv.DictReader(file):
            assert list(row) == ["step", "return", "length"]
            returns.setdefault(int(row["step"]), []).append(float(row["return"]))
    return returns


def assert_curve_matches_table(directory):
    rows = [row for row in read_scalars(directory / "evaluation") if row[0] == "eval/episodic_return"]
    expected = read_returns(directory)
    assert [step for _, step, _ in rows] == list(expected)
    assert [value for *_, value in rows] == pytest.approx([*map(statistics.fmean, expected.values())])


@pytest.fixture
def played_steps(monkeypatch):
    """The steps of the snapshots that this process plays."""
    steps, play_snapshot = [], workers.play_snapshot
    monkeypatch.setattr(workers, "POOL_THRESHOLD_SECONDS", float("inf"))
    monkeypatch.setattr(workers, "play_snapshot", lambda job: steps.append(int(job.path.stem)) or play_snapshot(job))
    return steps


def test_table_matches_single_policy_evaluation(tmp_path, capsys, played_steps):
    first, second = train_run(tmp_path / "a" / "[run]"), train_run(tmp_path / "b", ppo)
    assert evaluate_snapshots(tmp_path, first, "--episodes", 3) == 0
    assert played_steps == [20, 40, 60] * 2
    for directory in (first, second):
        returns = read_returns(directory)
        assert {step: len(values) for step, values in returns.items()} == {20: 3, 40: 3, 60: 3}
        assert run_command("evaluate", directory / "snapshots/60.pt", "--deterministic", "--episodes", 3) == 0
        assert f"{statistics.fmean(returns[60]):.2f} ± {statistics.stdev(returns[60]):.2f}" in capsys.readouterr().out
    assert NeedsClose.open_count == 0


def test_lockstep_matches_sequential_episodes(tmp_path, monkeypatch, script):
    train_run(tmp_path, script, "--env-id", "Hopper-v5", "--total-timesteps", 20)
    job = workers.SnapshotJob(tmp_path / "snapshots/20.pt", script.ALGORITHM, None, episode_count=4, seed=3)
    monkeypatch.setattr(lockstep, "MAX_ENV_COUNT", 3)
    with monkeypatch.context() as patch:
        patch.delattr(workers, "play_episode")
        actual = workers.play_snapshot(job)
    monkeypatch.setattr(workers, "supports_lockstep", lambda env: False)
    expected = workers.play_snapshot(job)
    assert not actual.error and len(set(expected.episodes)) > 1
    np.testing.assert_allclose(actual.episodes, expected.episodes, rtol=1e-4)


def test_only_new_or_changed_snapshots_are_played(tmp_path, played_steps):
    train_run(tmp_path)
    assert evaluate_snapshots(tmp_path, "--episodes", 2) == 0
    files = read_files(tmp_path)
    (tmp_path / "evaluations.csv").unlink()
    assert evaluate_snapshots(tmp_path) == 0
    assert (played_steps, read_files(tmp_path)) == ([20, 40, 60], files)

    shutil.copy(tmp_path / "snapshots/60.pt", tmp_path / "snapshots/40.pt")
    assert evaluate_snapshots(tmp_path) == 0
    assert played_steps[3:] == [40]
    assert read_returns(tmp_path)[40] == read_returns(tmp_path)[60]
    assert evaluate_snapshots(tmp_path, "--episodes", 1) == 0
    assert [len(values) for values in read_returns(tmp_path).values()] == [1, 1, 1]
    assert_curve_matches_table(tmp_path)


def test_curves_survive_resume_and_leave_training_curves_alone(tmp_path, played_steps):
    train_run(tmp_path)
    shutil.copy(tmp_path / "snapshots/60.pt", tmp_path / "snapshots/90.pt")  # past the checkpoint, as after a kill
    training_scalars = read_scalars(tmp_path)
    assert evaluate_snapshots(tmp_path, "--episodes", 2) == 0
    assert read_scalars(tmp_path) == training_scalars
    train_run(tmp_path, sac, "--total-timesteps", 80)
    assert_curve_matches_table(tmp_path)
    assert evaluate_snapshots(tmp_path) == 0
    assert played_steps == [20, 40, 60, 90, 80]
    assert_curve_matches_table(tmp_path)


def test_interrupted_evaluation_keeps_results_and_continues(tmp_path, monkeypatch, played_steps):
    directory = train_run(tmp_path / "run")
    expected = shutil.copytree(directory, tmp_path / "expected")
    with monkeypatch.context() as patch:
        play_episode = workers.play_episode

        def play_or_interrupt(*arguments):
            if len(played_steps) == 3:
                signal.raise_signal(signal.SIGTERM)
            return play_episode(*arguments)

        patch.setattr(workers, "play_episode", play_or_interrupt)
        assert evaluate_snapshots(directory) == 128 + signal.SIGTERM
    assert (list(read_returns(directory)), NeedsClose.open_count) == ([20, 40], 0)
    assert evaluate_snapshots(directory) == 0
    assert played_steps == [20, 40, 60, 60]
    assert evaluate_snapshots(expected) == 0
    assert read_returns(directory) == read_returns(expected)


@pytest.mark.slow
def test_worker_pool_matches_one_process(tmp_path, monkeypatch):
    path = write_edited_script(sac, tmp_path / "silu.py", SILU_EDIT)
    directory = train_run(tmp_path / "run", load_script("sac", path), "--env-id", "toy_tasks:GlobalRng-v0")
    expected = shutil.copytree(directory, tmp_path / "expected")
    assert evaluate_snapshots(expected, "--script", path, "--workers", 1) == 0
    pool_sizes, play_in_pool = [], workers.play_in_pool
    monkeypatch.setattr(workers, "play_in_pool", lambda jobs, size: pool_sizes.append(size) or play_in_pool(jobs, size))
    monkeypatch.setattr(workers, "POOL_THRESHOLD_SECONDS", 0)
    assert evaluate_snapshots(directory, "--script", path, "--workers", 2) == 0
    assert pool_sizes
    assert read_returns(directory) == read_returns(expected)
    for child in multiprocessing.active_children():
        child.join(60)
    assert not multiprocessing.active_children()


def test_each_run_is_played_by_its_own_source(tmp_path, capsys, played_steps):
    path = write_edited_script(sac, tmp_path / "silu.py", SILU_EDIT)
    train_run(tmp_path / "a"), train_run(tmp_path / "b", load_script("sac", path))
    assert evaluate_snapshots(tmp_path) == 2
    assert "--script" in capsys.readouterr().err
    assert not played_steps
    assert evaluate_snapshots(tmp_path, "--script", path, "--episodes", 1) == 0
    assert evaluate_snapshots(tmp_path) == 0
    assert len(played_steps) == 6


def test_own_source_supersedes_results_of_another(tmp_path, capsys, played_steps):
    path = write_edited_script(sac, tmp_path / "loss.py", LOSS_EDIT)
    directory = train_run(tmp_path / "run", load_script("sac", path))
    assert evaluate_snapshots(directory, "--episodes", 1) == 0
    assert "another source" in capsys.readouterr().err
    for _ in range(2):
        assert evaluate_snapshots(directory, "--script", path) == 0
    assert played_steps == [20, 40, 60] * 2


def test_damaged_snapshot_fails_alone(tmp_path, capsys, played_steps):
    train_run(tmp_path)
    (tmp_path / "snapshots/60.pt").write_bytes(b"damaged")
    assert evaluate_snapshots(tmp_path, "--episodes", 1) == 1
    assert "60.pt" in capsys.readouterr().err
    assert list(read_returns(tmp_path)) == [20, 40]


@pytest.mark.parametrize("name", ["evaluations.csv", "evaluations.json"])
def test_users_file_is_not_overwritten(tmp_path, capsys, name):
    (train_run(tmp_path) / name).write_text('{"mine": 1}')
    files = read_files(tmp_path)
    assert evaluate_snapshots(tmp_path) == 2
    assert name in capsys.readouterr().err
    assert read_files(tmp_path) == files
