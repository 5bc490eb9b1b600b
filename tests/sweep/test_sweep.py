"""Whole sweeps on this machine."""

import fcntl
import json
import os
import shutil
import signal
import threading
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from command_support import SILU_EDIT, launch_command, run_command, write_edited_script
from support import ROOT, TIMEOUT, assert_same_run, read_files, read_json, read_state, run_script, sac, wait_until
from sweep_support import build_command, count_throttled_runs, plan_sac, read_saved_steps, train_in_process
from sweep_support import throttle_file as throttle_file
from toy_tasks import NeedsClose

from analysis.scripts import load_script
from analysis.sweep.local import compute_worker_count, execute_run
from analysis.sweep.spec import RunSpec, drop_buffer, estimate_disk_bytes


@pytest.mark.slow
def test_interrupted_and_killed_sweep_matches_uninterrupted_run(tmp_path, throttle_file):
    (expected,) = train_in_process(plan_sac(tmp_path / "expected"))
    out = tmp_path / "out"
    throttle_file.touch()
    process = launch_command(*build_command(out, seeds=[1]))
    process.stdout.close()  # as `| head` does: every message of the sweep now fails
    wait_until(lambda: count_throttled_runs(out), process)
    assert read_saved_steps(out) == [0]
    process.send_signal(signal.SIGHUP)  # to the sweep alone, which has to pass it on
    assert process.wait(TIMEOUT) == 128 + signal.SIGHUP
    (stopped_step,) = read_saved_steps(out)
    assert 30 <= stopped_step < 100

    process = launch_command(*build_command(out, seeds=[1], flags=["--checkpoint-seconds", 0]))
    wait_until(lambda: read_saved_steps(out)[0] > stopped_step, process)
    (orphan,) = (child for child in psutil.Process(process.pid).children() if "--run-dir" in child.cmdline())
    process.kill()
    with (out / "logs" / expected.log_path.name).open("a") as log:
        process.wait(TIMEOUT)
        with pytest.raises(BlockingIOError):  # the orphan holds the lock that the next sweep waits for
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    orphan.kill()
    throttle_file.unlink()
    assert run_command(*build_command(out, seeds=[1])) == 0
    assert_same_run(out / expected.name, expected.directory)


def test_run_waits_for_lock_of_earlier_process(tmp_path):
    (spec,) = plan_sac(tmp_path)
    spec = replace(spec, program=replace(spec.program, command=("true",)))
    spec.log_path.parent.mkdir()
    thread = threading.Thread(target=execute_run, args=(spec, threading.Event(), False))
    with spec.log_path.open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        thread.start()
        thread.join(1)
        assert thread.is_alive() and not spec.log_path.read_text()
    thread.join(TIMEOUT)
    assert spec.log_path.read_text().startswith("$ true")


@pytest.mark.slow
def test_failed_run_does_not_stop_edited_script_sweep(tmp_path, throttle_file, capsys):
    out, path = tmp_path / "out", write_edited_script(sac, tmp_path / "silu.py", SILU_EDIT)
    env_ids = ["toy_tasks:Raising-v0", "toy_tasks:NeedsClose-v0"]
    options = ["--script", path, "--drop-buffers", "--workers", 1]
    assert run_command(*build_command(out, *options, env_ids=env_ids, seeds=[1])) == 1
    errors = capsys.readouterr().err
    assert "1 of 2 runs failed" in errors and "the simulator disconnected" in errors
    log_path = out / "logs" / "toy_tasks_Raising-v0__sac__alpha0.5__seed1.log"
    assert str(log_path) in errors and "Traceback" in log_path.read_text()
    directory = out / "toy_tasks_NeedsClose-v0__sac__alpha0.5__seed1"
    assert read_json(directory / "config.json")["script_sha256"] == load_script("sac", path).SCRIPT_SHA256
    assert read_state(directory)["buffer"] is None
    assert NeedsClose.open_count == 0


@pytest.mark.slow
def test_study_sweep_finishes_and_rejects_other_settings(tmp_path, capsys):
    command = ["sweep", "ppo", "--env-ids", "Pendulum-v1", "--alphas", 0.5, "--seeds", 1, "--out", tmp_path]
    flags = "-- --no-compile --total-timesteps 64 --num-steps 32 --update-epochs 1 --measurements 2 --states 2"
    flags += " --rollouts 2 --horizon 5"
    assert run_command(*command, "--shadow-alphas", 0, *flags.split()) == 0
    assert (tmp_path / "Pendulum-v1__ppo__alpha0.5__study__seed1" / "critics.csv").read_text().count("shadow") == 2
    assert run_command(*command, "--study", "--seeds", 1, 2, "--dry-run") == 0
    output = capsys.readouterr().out
    assert "1 finished, 1 to do" in output and "--shadow-alphas 0.0 --measurements=2" in output
    assert run_command(*command, "--shadow-alphas", 0.1, *flags.split()) == 2
    assert "--shadow-alphas mismatch" in capsys.readouterr().err


def test_finished_runs_are_not_touched(tmp_path, capsys):
    train_in_process(plan_sac(tmp_path, seeds=[1, 2]))
    files = read_files(tmp_path)
    assert run_command(*build_command(tmp_path)) == 0
    assert run_command(*build_command(tmp_path, "--dry-run", "--drop-buffers", flags=["--total-timesteps", 101])) == 0
    output = capsys.readouterr().out
    assert "2 finished, 0 to do" in output and "0 finished, 2 to do" in output
    assert read_files(tmp_path) == files


def test_run_does_not_start_after_its_script_is_edited(tmp_path):
    path = write_edited_script(sac, tmp_path / "copy.py")
    (spec,) = plan_sac(tmp_path, script_path=path)
    spec.log_path.parent.mkdir()
    write_edited_script(sac, path, ("# Polyak averaging", "# A new comment"))
    spec.program.validate_source()
    write_edited_script(sac, path, SILU_EDIT)
    with pytest.raises(RuntimeError, match="edited after the sweep began"):
        execute_run(spec, threading.Event(), drop_buffers=False)


@pytest.mark.parametrize("version", [1, 2])
def test_drop_buffer_keeps_finished_run_loadable(tmp_path, capsys, version):
    directory = tmp_path / "run"
    if version == 1:
        shutil.copytree(ROOT / "tests/data/format1/sac", directory)
    else:
        assert run_script(sac, "--run-dir", directory) == 0
    step = read_state(directory)["step"]
    drop_buffer(RunSpec(directory, None, (), step + 1, buffer_bytes=1))  # still to be extended
    assert read_state(directory)["buffer"] is not None
    drop_buffer(RunSpec(directory, None, (), step, buffer_bytes=1))
    assert read_state(directory)["buffer"] is None
    sac.main(["--run-dir", str(directory)])
    assert "already finished" in capsys.readouterr().out


@pytest.mark.parametrize(("step", "finished", "expected"), [(128, True, True), (110, False, False), (64, True, False)])
def test_run_is_finished_only_after_last_rollout(tmp_path, step, finished, expected):
    (tmp_path / "progress.json").write_text(json.dumps({"step": step, "finished": finished}))
    assert RunSpec(tmp_path, None, (), 100).is_finished is expected


def test_dry_run_lists_table_1_with_paper_preset(tmp_path, capsys):
    assert run_command("sweep", "ppo", "--grid", "table1", "--out", tmp_path / "out", "--dry-run") == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("to do")]
    assert len(set(lines)) == 300
    assert sum("--preset paper --env-id Hopper-v4 --alpha 0.0001 " in line for line in lines) == 20
    assert not os.listdir(tmp_path)


def create_specs(directory, *buffer_gigabytes):
    return [RunSpec(directory, None, (), 0, buffer_bytes=size * 10**9) for size in buffer_gigabytes]


@pytest.mark.parametrize(("cores", "gigabytes", "expected"), [(2, 100, 2), (8, 100, 4), (8, 7.5, 2), (8, 1, 1)])
def test_worker_count_fits_cores_and_memory(tmp_path, cores, gigabytes, expected):
    assert compute_worker_count(create_specs(tmp_path, 0, 3, 0, 3), cores, gigabytes * 10**9) == expected


@pytest.mark.parametrize(("drop_buffers", "gigabytes"), [(False, 1 + 2 + 3 + 3), (True, 3 + 3)])
def test_disk_estimate(tmp_path, drop_buffers, gigabytes):
    actual = estimate_disk_bytes(create_specs(tmp_path, 1, 3, 2), 1, drop_buffers)
    assert actual == pytest.approx(gigabytes * 10**9, rel=0.01)


def test_grid_that_would_fill_disk_is_rejected(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert run_command(*build_command(tmp_path)) == 2
    assert "--drop-buffers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "flags", "cause"),
    [
        (["--alphas", 0, 1], [], "--alpha must be in [0, 1)"),
        (["--seeds", 1, -1], [], "--seed must be"),
        (["--env-ids", "Nowhere-v0"], [], "Nowhere"),
        (["--env-ids", "CartPole-v1"], [], "Discrete"),
        (["--env-ids", "toy_tasks:OldReset-v0"], [], "Gymnasium API"),
        (["--env-ids", "toy_tasks:OldStep-v0"], [], "Gymnasium API"),
        (["--env-ids", "toy_tasks:SeedlessReset-v0"], [], "Gymnasium API"),
        (["--env-ids", "toy_tasks:WrongShape-v0"], [], "(3,), but declares (5,)"),
        (["--workers", 0], [], "--workers"),
        (["--out", __file__], [], "is a file"),
        (["--partition", "p", "--slurm-options", "account"], [], "name=value"),
        (["--partition", "p", "--slurm-options", "ntasks=2"], [], "one task"),
        (["--vary", "gamma=0.9,2"], [], "--gamma must be"),
        (["--vary", "gamma"], [], "FLAG=VALUE"),
        (["--vary", "gamma=0.9,"], [], "empty"),
        (["--vary", "gama=0.9"], [], "no setting gama"),
        (["--vary", "alpha=0,0.1"], [], "--alphas"),
        (["--vary", "autotune=yes"], [], "true and false"),
        (["--vary", "gamma=0.9", "--vary", "gamma=0.8"], [], "twice"),
        (["--vary", "autotune=true,false"], ["--no-autotune"], "twice"),
        (["--vary", 'env-kwargs={"scale":1'], [], "invalid JSON"),
        (["--vary", 'env-kwargs={"scale":1},{"size":1}'], [], "size"),
        (["--script", "missing.py"], [], "cannot load --script"),
        (["--script", __file__], [], "not a copy"),
        (["--script", ROOT / "bivwac_ppo_continuous.py"], [], "implements ppo, not sac"),
        (["--script", sac.__file__, "--study"], [], "--study"),
        ([], ["--seed=3"], "use --seeds"),
        ([], ["--gamma", 2], "--gamma"),
    ],
)
def test_invalid_input_is_rejected_before_any_run(tmp_path, capsys, options, flags, cause):
    assert run_command(*build_command(tmp_path / "out", *options, flags=flags)) == 2
    assert cause in capsys.readouterr().err
    assert not os.listdir(tmp_path)
    assert NeedsClose.open_count == 0
