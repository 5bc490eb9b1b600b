"""Sweeps on Slurm: the submission against stand-ins for its commands, and whole sweeps on a private cluster."""

import os
import signal

import pytest
from command_support import launch_command, run_command
from slurm_cluster import poll_until, run_slurm, start_cluster
from support import TIMEOUT, assert_same_run, read_state
from sweep_support import build_command, count_throttled_runs, plan_sac, read_saved_steps, train_in_process
from sweep_support import throttle_file as throttle_file

from analysis.sweep.slurm import SlurmRunner, parse_slurm_options

MOCK_COMMANDS = {
    "sbatch": 'cat "$1" >> "$(dirname "$0")/submitted"; echo "Submitted batch job 7"',
    # Job 7 is in a hidden partition.
    "squeue": 'case "$*" in *--all*) [ -e "$(dirname "$0")/submitted" ] && [ -z "$SQUEUE_STATES" ] && echo 7;; esac; :',
    "srun": "exit 1",
}


@pytest.fixture
def submitted_path(tmp_path, monkeypatch):
    """The file that collects every batch script given to the mock sbatch."""
    (tmp_path / "bin").mkdir()
    for name, body in MOCK_COMMANDS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return tmp_path / "bin" / "submitted"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["--mem=2G"]),
        (["mem=8G"], ["--mem=8G"]),
        (["mem-per-cpu=3G"], ["--mem-per-cpu=3G"]),
        (["mem_per_gpu=3G"], ["--mem-per-gpu=3G"]),
    ],
)
def test_job_has_one_task_and_one_memory_option(tmp_path, submitted_path, options, expected):
    SlurmRunner(plan_sac(tmp_path, "--threads", 2), None, False, parse_slurm_options(options), 60).start()
    lines = submitted_path.read_text().splitlines()
    directives = [line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")]
    assert [directive for directive in directives if directive.startswith("--mem")] == expected
    assert [directive for directive in directives if directive.startswith("--time")] == ["--time=60"]
    assert {"--ntasks=1", "--cpus-per-task=2"} <= set(directives)
    assert any(line.startswith("srun") and "--ntasks=1 --cpus-per-task=2" in line for line in lines)


def test_job_in_hidden_partition_is_active_and_submitted_once(tmp_path, submitted_path, monkeypatch):
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")
    specs = plan_sac(tmp_path)
    for _ in range(2):
        runner = SlurmRunner(specs, None, False, {"job-name": "mine"}, 60)
        runner.start()
        assert runner.get_active_names() == {specs[0].name}
    assert submitted_path.read_text().count("#!/bin/bash") == 1


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    with start_cluster(tmp_path_factory.mktemp("slurm"), monkeypatch):
        yield


@pytest.mark.slurm
def test_requeued_jobs_match_uninterrupted_runs(tmp_path, throttle_file, cluster, capsys):
    expected_specs, out = train_in_process(plan_sac(tmp_path / "expected", seeds=[1, 2])), tmp_path / "out"
    assert run_command(*build_command(out, "--partition", "nowhere")) == 2
    assert "nowhere" in capsys.readouterr().err

    throttle_file.touch()
    command = build_command(out, "--partition", "hidden", "--drop-buffers", "--slurm-options", "mem-per-cpu=1G")
    process = launch_command(*command)
    poll_until(lambda: count_throttled_runs(out) == 2)
    job_ids = sorted(run_slurm("squeue", "--all", "--noheader", "--array", "--format=%i").split())
    assert run_slurm("squeue", "--all", "--noheader", "--array", "--format=%C").split() == ["2", "2"]
    run_slurm("scontrol", "requeue", job_ids[0])  # as a pre-emption does
    run_slurm("scancel", "--signal=USR2", job_ids[1])  # the warning before the time limit
    os.killpg(process.pid, signal.SIGHUP)  # a lost login: the jobs go on, and the same command finds them again
    assert process.wait(TIMEOUT) == 128 + signal.SIGHUP
    process = launch_command(*command)
    poll_until(lambda: min(read_saved_steps(out)) >= 30)
    throttle_file.unlink()
    output = process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 0, output

    assert sorted(path.read_text() for path in out.glob("logs/slurm/*.job")) == job_ids
    assert all("Restarts=1" in run_slurm("scontrol", "--all", "show", "job", job_id) for job_id in job_ids)
    for spec in expected_specs:
        log = (out / "logs" / spec.log_path.name).read_text()
        assert (log.count("$ "), log.count("resuming at step")) == (2, 1)  # one task for each start of the job
        assert_same_run(out / spec.name, spec.directory)
        assert read_state(out / spec.name)["buffer"] is None


@pytest.mark.slurm
def test_sigint_checkpoints_and_cancels_jobs(tmp_path, throttle_file, cluster):
    throttle_file.touch()
    process = launch_command(*build_command(tmp_path / "out", "--partition", "debug", seeds=[1]))
    poll_until(lambda: count_throttled_runs(tmp_path / "out"))
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(TIMEOUT) == 128 + signal.SIGINT
    assert not run_slurm("squeue", "--noheader")
    assert 30 <= read_saved_steps(tmp_path / "out")[0] < 100
