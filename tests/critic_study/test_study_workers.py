"""The critic study's worker processes: faults, signals, lazy jobs, and closing environments."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from study_support import assert_same_study, build_study_flags, run_study
from support import CLEANUP, ROOT, TIMEOUT, ppo, read_json, read_state, wait_until

import critic_compare


def build_monitored_flags(directory, fault=None):
    env_kwargs = json.dumps({"directory": str(directory), "fault": fault})
    return ["--env-id", "critic_tasks:Monitored-v0", "--env-kwargs", env_kwargs]


def launch_study(*flags):
    command = [sys.executable, critic_compare.__file__, "ppo", *build_study_flags(ppo, *flags)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}, **options)
    CLEANUP.callback(process.kill)
    return process


@pytest.mark.parametrize(
    ("fault", "step", "messages"),
    [
        ("reward", 64, ["non-finite return"]),
        ("exception", 64, ["Traceback", "in step", "ConnectionError: the simulator disconnected"]),
        ("construction", 0, ["Traceback", "no free licence"]),
    ],
)
def test_worker_fault_keeps_training_and_closes_environments(fault, step, messages, tmp_path, capsys):
    assert run_study(ppo, *build_monitored_flags(tmp_path, fault), "--workers", 2, "--run-dir", tmp_path / "run") == 1
    error = capsys.readouterr().err
    assert all(message in error for message in messages)
    assert read_state(tmp_path / "run")["step"] == step
    assert not list((tmp_path / "open").iterdir())


@pytest.mark.parametrize(
    ("target", "signal_number", "exit_status"),
    [
        ("group", signal.SIGHUP, 129),
        pytest.param("parent", signal.SIGKILL, -9, marks=pytest.mark.learning),
        pytest.param("group", signal.SIGINT, 130, marks=pytest.mark.kills),
        pytest.param("group", signal.SIGTERM, 143, marks=pytest.mark.kills),
        pytest.param("worker", signal.SIGKILL, 1, marks=pytest.mark.kills),
    ],
)
def test_signal_during_a_measurement_keeps_finished_jobs(target, signal_number, exit_status, tmp_path):
    directory, slow_directory = tmp_path / "actual", tmp_path / "slow"
    flags = [*build_monitored_flags(tmp_path, "output"), "--horizon", 10, "--rollouts", 16, "--workers", 2]
    flags += ["--checkpoint-seconds", 0.1 if target == "parent" else 600]
    assert run_study(ppo, *flags, "--run-dir", tmp_path / "expected") == 0
    assert not list((tmp_path / "open").iterdir())

    def count_saved_jobs():
        progress = read_state(directory)["measurement"]["progress"].get("true values")
        return progress and progress["merged_count"] + len(progress["results"])

    slow_directory.mkdir()
    process = launch_study(*flags, "--run-dir", directory)
    process.stdout.close()  # as after a closed terminal
    wait_until(lambda: time.sleep(0.02) or len(list(slow_directory.iterdir())) == 2, process)  # each in its second job
    if target == "group":
        os.killpg(process.pid, signal_number)
    elif target == "worker":
        worker_id = int(next(slow_directory.iterdir()).name)
        os.kill(worker_id, signal_number)
    else:
        wait_until(lambda: time.sleep(0.02) or count_saved_jobs() == 2, process)
        process.send_signal(signal_number)
    error = process.communicate(timeout=TIMEOUT)[1]  # the pipe closes only when the workers have exited too
    slow_directory.rename(tmp_path / "fast")

    assert process.returncode == exit_status, error
    assert "Traceback" not in error
    assert ("a worker process died" in error) == (target == "worker")
    killed_id = {"group": None, "parent": process.pid}.get(target) or (worker_id if target == "worker" else None)
    assert {int(path.name.split("-")[0]) for path in (tmp_path / "open").iterdir()} <= {killed_id}
    assert (read_state(directory)["step"], count_saved_jobs()) == (64, 2)
    assert run_study(ppo, *flags, "--workers", 1, "--run-dir", directory) == 0
    assert_same_study(directory, tmp_path / "expected")


def test_largest_budget_creates_jobs_lazily_without_forking(tmp_path, monkeypatch):
    job_indices, create_rng = [], critic_compare.create_rng

    def record_job(trainer, purpose, index=0):
        if purpose == "true values":
            job_indices.append(index)
            assert index < 60, "jobs are created before a worker is idle"
            if index == 50:
                signal.raise_signal(signal.SIGINT)
        return create_rng(trainer, purpose, index)

    monkeypatch.setattr(critic_compare, "create_rng", record_job)
    monkeypatch.delattr(os, "fork")
    assert run_study(ppo, "--states", 10_000, "--rollouts", 1_000_000, "--horizon", 2, "--run-dir", tmp_path) == 130
    progress = read_state(tmp_path)["measurement"]["progress"]["true values"]
    assert job_indices == list(range(51))
    assert progress["merged_count"] in (50, 51)
    assert progress["results"] == {}
    assert not read_json(tmp_path / "progress.json")["finished"]
