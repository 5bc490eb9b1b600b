"""The sparse-reward study: its record of states, its numbers and its command."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bivwac_trpo_continuous as trpo
from analysis import InputError
from analysis.studies import visits
from analysis.studies.visits_table import (
    STATES,
    compute_frequencies,
    compute_goal_metrics,
    extract_last_episode,
    read_states,
)

SMALL_FLAGS = ["--no-compile", "--num-steps", "500", "--update-epochs", "1", "--cg-steps", "2"]


def create_flags(directory, steps):
    return [*SMALL_FLAGS, "--env-id", visits.ENV_ID, "--total-timesteps", str(steps), "--run-dir", str(directory)]


@pytest.fixture(scope="module")
def recorded_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recorded_run")
    handler = signal.getsignal(signal.SIGINT)
    visits.record(create_flags(directory, 1500))
    assert signal.getsignal(signal.SIGINT) is handler
    return directory


def test_states_follow_the_dynamics(recorded_run):
    states = read_states(recorded_run)
    assert len(states) == 1500
    assert list(pd.read_csv(recorded_run / "episodes.csv")["step"]) == [999]
    for position, velocity in (states[:999].T, states[999:].T):
        assert -0.6 <= position[0] <= -0.4 and velocity[0] == 0  # an episode starts at rest in the valley
        is_clear_of_wall = position[1:] > -1.199  # the wall stops the car
        assert np.diff(position)[is_clear_of_wall] == pytest.approx(velocity[1:][is_clear_of_wall], abs=1e-6)


def test_recording_does_not_change_training(recorded_run, tmp_path):
    with trpo.open_trainer(trpo.parse_args(create_flags(tmp_path, 1500))) as trainer:
        trpo.run_training_loop(trainer, [])
    assert (tmp_path / "episodes.csv").read_bytes() == (recorded_run / "episodes.csv").read_bytes()


def test_resume_truncates_the_states(recorded_run, tmp_path):
    visits.record(create_flags(tmp_path, 500))
    with (tmp_path / STATES).open("ab") as file:
        file.write(bytes(13))  # what a run that is killed between checkpoints leaves
    with pytest.raises(InputError, match="501 states for 500 steps"):
        read_states(tmp_path)
    visits.record(create_flags(tmp_path, 1500))
    assert (tmp_path / STATES).read_bytes() == (recorded_run / STATES).read_bytes()


def test_frequencies_include_the_bounds():
    states = np.array([[-1.2, -0.07], [-1.0, 0.01], [-0.5, 0.07], [0.6, 0.02]], np.float32)
    assert compute_frequencies(states, bins=2).tolist() == [[0.25, 0.5], [0, 0.25]]


def test_goals_and_the_last_episode():
    episodes = pd.DataFrame({"step": [10, 14, 24, 27], "return": [-5, 90, -1, 95], "length": [10, 4, 10, 3]})
    assert compute_goal_metrics(episodes, window=10) == {"first_goal_step": 14, "goal_episodes": 2, "goal_rate": 0.5}
    assert np.isnan(compute_goal_metrics(episodes[:1], window=10)["first_goal_step"])
    assert list(extract_last_episode(np.arange(30), episodes)) == [24, 25, 26]


def test_study_trains_three_methods_and_draws(tmp_path):
    argv = [
        "--runs",
        str(tmp_path),
        "--out",
        str(tmp_path),
        "--seeds",
        "3",
        "--total-timesteps",
        "2000",
        "--",
        *SMALL_FLAGS,
    ]
    assert visits.main(argv, "visits") == 0
    runs = pd.read_csv(tmp_path / "results/sparse_runs.csv", index_col="method")
    assert list(runs.index) == ["trpo alpha=0", "trpo alpha=0.5", "trpo alpha=0 corrected"]
    (directory,) = tmp_path.glob("*corrected*")
    assert runs["score"].iloc[2] == pytest.approx(pd.read_csv(directory / "episodes.csv")["return"].mean(), abs=1e-3)
    assert {path.stem for path in tmp_path.glob("figures/*")} == {"sparse_curves", "sparse_visits", "sparse_phase"}

    (directory / STATES).unlink()
    with pytest.raises(InputError, match="states were not recorded"):
        visits.main(argv, "visits")


@pytest.mark.parametrize("flags", ["--seeds", "--total-timesteps 10", "-- --correction", "-- --gamma 2"])
def test_invalid_flags_are_rejected_before_training(flags, tmp_path):
    with pytest.raises(InputError, match=flags.removeprefix("-- ").split()[0]):
        visits.main(["--runs", str(tmp_path), *flags.split()], "visits")
    assert not list(tmp_path.iterdir())


def test_input_error_is_one_line_and_status_2():
    command = [sys.executable, "-m", "analysis", "visits", "--out", __file__]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "is a file" in result.stderr
