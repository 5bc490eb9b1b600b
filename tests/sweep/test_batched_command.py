"""`sweep --batched` as a command: its input checks, its signals, and Slurm."""

import signal

import pytest
from command_support import launch_command, run_command, write_edited_script
from slurm_cluster import poll_until, run_slurm, start_cluster
from support import TIMEOUT, assert_same_run, read_json, read_state, sac, wait_until
from sweep_support import build_command, count_throttled_runs, plan_sac, read_saved_steps
from sweep_support import throttle_file as throttle_file
from test_slurm import submitted_path as submitted_path

from analysis.sweep.batched.job import JobOptions
from analysis.sweep.batched.runner import BatchedSlurmRunner

SEEDS = (1, 2, 3)


def build_batched_command(out, *options, flags=()):
    flags = ["--learning-starts", 24, "--total-timesteps", 90, *flags]  # the throttle begins after the first updates
    return build_command(out, "--batched", "--workers", 3, *options, seeds=SEEDS, flags=flags)


def assert_same_sweep(actual_directory, expected_directory):
    names = [path.parent.name for path in expected_directory.glob("*/config.json")]
    assert len(names) == len(SEEDS)
    for name in names:
        assert_same_run(actual_directory / name, expected_directory / name)
        assert read_json(actual_directory / name / "config.json")["batched"] is True


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        (["--study"], [], "no critic study"),
        ([], ["--track"], "--track"),
        (["--tf32"], [], "--tf32 needs a CUDA device"),
        (["--gpus", 2], [], "--partition"),
        ([], ["--device", "cuda:99"], "--device cuda:99 is not available"),
    ],
)
def test_invalid_input_starts_no_run(tmp_path, capsys, options, flags, message):
    assert run_command(*build_batched_command(tmp_path, *options, flags=flags)) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("*/checkpoint.pt"))


def test_unsupported_edit_starts_no_run(tmp_path, capsys):
    path = write_edited_script(sac, tmp_path / "edited.py", ("self.rng.uniform(-1, 1,", "self.rng.uniform(0, 1,"))
    assert run_command(*build_batched_command(tmp_path / "out", "--script", path)) == 2
    assert "Trainer.select_action" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_terminated_and_killed_sweep_resumes_to_the_uninterrupted_result(tmp_path, throttle_file):
    out = tmp_path / "out"
    assert run_command(*build_batched_command(tmp_path / "expected")) == 0

    throttle_file.touch()
    process = launch_command(*build_batched_command(out))
    wait_until(lambda: count_throttled_runs(out) == len(SEEDS), process)
    process.terminate()
    assert process.wait(TIMEOUT) == 128 + signal.SIGTERM
    assert all(30 <= step < 90 for step in read_saved_steps(out))

    process = launch_command(*build_batched_command(out, flags=["--checkpoint-seconds", 0.5]))
    stopped_step = max(read_saved_steps(out))
    wait_until(lambda: min(read_saved_steps(out)) > stopped_step + 1, process)
    process.kill()  # the workers end by themselves, which closes the output pipe
    process.communicate(timeout=TIMEOUT)
    assert min(read_saved_steps(out)) < 90

    throttle_file.unlink()
    assert run_command(*build_batched_command(out, "--drop-buffers")) == 0
    assert_same_sweep(out, tmp_path / "expected")
    assert all(read_state(path.parent)["buffer"] is None for path in out.glob("*/checkpoint.pt"))


@pytest.mark.parametrize(("options", "expected"), [({}, "--gres=gpu:1"), ({"gpus": "h100:1"}, "--gpus=h100:1")])
def test_slurm_gets_one_job_for_each_gpu(tmp_path, submitted_path, options, expected):
    runner = BatchedSlurmRunner(plan_sac(tmp_path, seeds=range(5)), JobOptions(), 2, options, 60)
    runner.start()
    directives = [line.removeprefix("#SBATCH ") for line in submitted_path.read_text().splitlines()]
    assert [directive for directive in directives if directive.startswith("--g")] == [expected]
    assert {"--array=0-1%2", "--cpus-per-task=4"} <= set(directives)
    assert list(runner.job_ids.values()) == ["7_0", "7_0", "7_1", "7_1", "7_1"]


@pytest.mark.slurm
def test_slurm_job_is_requeued_before_its_time_limit(tmp_path, tmp_path_factory, monkeypatch, throttle_file):
    out, options = tmp_path / "out", ["--partition", "debug", "--slurm-options", "gres=none"]
    assert run_command(*build_batched_command(tmp_path / "expected")) == 0
    with start_cluster(tmp_path_factory.mktemp("slurm"), monkeypatch):
        throttle_file.touch()
        process = launch_command(*build_batched_command(out, *options))
        poll_until(lambda: count_throttled_runs(out) == len(SEEDS))
        (job_id,) = run_slurm("squeue", "--noheader", "--array", "--format=%i").split()
        run_slurm("scancel", "--signal=USR2", job_id)
        poll_until(lambda: min(read_saved_steps(out)) >= 30)
        throttle_file.unlink()
        output = process.communicate(timeout=TIMEOUT)[0]
        assert process.returncode == 0, output
        assert "Restarts=1" in run_slurm("scontrol", "show", "job", job_id)
    assert_same_sweep(out, tmp_path / "expected")
