"""A run that was stopped, killed or extended equals an uninterrupted one, and no signal loses work."""

import os
import pty
import random
import signal
import subprocess
import time

import psutil
import pytest
from support import (
    TIMEOUT,
    assert_same_run,
    create_trainer,
    launch_script,
    read_files,
    read_json,
    run_main,
    run_script,
    sac,
    wait_until,
)


class SignalAtStep(sac.Callback):
    def __init__(self, trainer, step, number=signal.SIGINT):
        self.trainer, self.step, self.number = trainer, step, number

    def on_step(self, result):
        if self.trainer.global_step == self.step:
            signal.raise_signal(self.number)


def stop_at_step(script, step, flags, number=signal.SIGINT):
    trainer = create_trainer(script, *flags)
    with pytest.raises(SystemExit, match=str(128 + number)):
        script.run_training_loop(trainer, [SignalAtStep(trainer, step, number)])


@pytest.mark.parametrize(
    ("env_id", "num_envs"), [("toy_tasks:Drift-v0", 1), ("toy_tasks:Drift-v0", 4), ("Ant-v4", 4), ("Humanoid-v5", 1)]
)
def test_mid_episode_stops_and_extensions_are_exact(script, tmp_path, capsys, env_id, num_envs):
    flags = ["--env-id", env_id, "--alpha", 0.1, "--correction", "--num-envs", num_envs]
    flags += ["--buffer-size", 90] if script is sac else ["--num-steps", 64 // num_envs]
    assert run_script(script, *flags, "--total-timesteps", 192, "--run-dir", tmp_path / "whole") == 0
    directory = tmp_path / "resumed"
    for step, number in [(4, signal.SIGINT), (36, signal.SIGTERM), (64, signal.SIGHUP), (72, signal.SIGINT)]:
        stop_at_step(script, step, [*flags, "--total-timesteps", 81, "--run-dir", directory], number)
        assert read_json(directory / "progress.json") == {"step": step, "finished": False}
    for flags in ([], ["--total-timesteps", 128], ["--total-timesteps", 192]):  # the other flags are the saved ones
        assert run_main(script.main, ["--run-dir", directory, *flags]) == 0
    assert "fresh episode" not in capsys.readouterr().out
    assert_same_run(directory, tmp_path / "whole")


def test_schedules_and_snapshots_resume_exactly(script, tmp_path):
    flags = ["--alpha", 0.01, "--final-alpha", 0.4, "--snapshot-frequency", 50, "--total-timesteps", 256]
    flags += {"sac": ["--gradient-steps", 2], "ppo": ["--anneal-lr"], "trpo": []}[script.ALGORITHM]
    assert run_script(script, *flags, "--run-dir", tmp_path / "whole") == 0
    stop_at_step(script, 100, [*flags, "--run-dir", tmp_path / "resumed"])
    assert run_main(script.main, ["--run-dir", tmp_path / "resumed"]) == 0
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_sighup_stays_ignored_under_nohup(tmp_path):
    trainer = create_trainer(sac, "--run-dir", tmp_path)
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        sac.run_training_loop(trainer, [SignalAtStep(trainer, 5, signal.SIGHUP)])
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert read_json(tmp_path / "progress.json")["finished"]


def test_extension_interrupted_before_its_first_step_stays_finished(script, tmp_path, monkeypatch):
    assert run_script(script, "--run-dir", tmp_path) == 0
    expected = read_files(tmp_path)
    monkeypatch.setattr(script.Trainer, "step", lambda _: signal.raise_signal(signal.SIGTERM))
    assert run_script(script, "--run-dir", tmp_path, "--total-timesteps", 256) == 143
    assert expected.items() <= read_files(tmp_path).items()  # and one more event file


@pytest.mark.parametrize("output", ["closed pipe", "full disk"])
@pytest.mark.slow
def test_unwritable_output_does_not_stop_training(tmp_path, output):
    with open("/dev/full", "w") as full_disk:
        stdout = subprocess.PIPE if output == "closed pipe" else full_disk
        process = launch_script(sac, "--env-id", "toy_tasks:Verbose-v0", "--run-dir", tmp_path, stdout=stdout)
    if process.stdout:
        process.stdout.close()
    assert process.wait(TIMEOUT) == 0
    assert read_json(tmp_path / "progress.json")["finished"]


def test_closed_terminal_saves_a_checkpoint(tmp_path):
    controller, terminal = pty.openpty()
    flags = "--env-id", "toy_tasks:NeedsClose-v0", "--total-timesteps", 10**6, "--run-dir", tmp_path
    process = launch_script(sac, *flags, stdout=terminal, preexec_fn=lambda: os.login_tty(terminal))
    os.close(terminal)
    episodes = tmp_path / "episodes.csv"
    wait_until(lambda: episodes.exists() and episodes.read_text().count("\n") > 2, process)
    os.close(controller)
    assert process.wait(TIMEOUT) == 128 + signal.SIGHUP
    assert read_json(tmp_path / "progress.json")["step"] > 0


def interrupt_and_compare(script, tmp_path, signals, *flags):
    """Return how many signals arrived during a checkpoint's write."""
    total = (len(signals) + 1) * (400 if script is sac else 1600)
    flags = [*flags, "--env-id", "Hopper-v4", "--alpha", 0.1, "--total-timesteps", total, "--snapshot-frequency", 160]
    process = launch_script(script, *flags, "--run-dir", tmp_path / "whole")
    assert "Cannot compile" not in process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 0
    directory, rng, torn_write_count = tmp_path / "resumed", random.Random(0), 0
    flags += ["--run-dir", directory, "--checkpoint-seconds", 0.02]
    progress_path, temporary_path = directory / "progress.json", directory / "checkpoint.pt.tmp"

    def read_step():
        return read_json(progress_path)["step"] if progress_path.exists() else 0

    for index, number in enumerate(signals):
        target_step = max(read_step(), total * (index + rng.uniform(0.5, 1)) / (len(signals) + 2))
        process = launch_script(script, *flags)
        wait_until(lambda target_step=target_step: read_step() > target_step, process)
        if index % 2:
            wait_until(temporary_path.exists, process)
        else:
            time.sleep(rng.uniform(0, 0.02))
        process.send_signal(number)
        output = process.communicate(timeout=TIMEOUT)[0]
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number), output
        torn_write_count += temporary_path.exists()

    process = launch_script(script, *flags)
    assert "resuming at step" in process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 0
    assert_same_run(directory, tmp_path / "whole")
    assert read_files(directory / "snapshots").keys() == {f"{step}.pt" for step in range(160, total + 1, 160)}
    return torn_write_count


@pytest.mark.slow
def test_one_kill(script, tmp_path):
    interrupt_and_compare(script, tmp_path, [signal.SIGKILL])


@pytest.mark.kills
@pytest.mark.parametrize("mode", ["--compile", "--no-compile"])
@pytest.mark.parametrize("correction", ["--correction", "--no-correction"])
def test_one_stop_and_ten_kills(script, tmp_path, mode, correction):
    assert interrupt_and_compare(script, tmp_path, [signal.SIGTERM] + 10 * [signal.SIGKILL], mode, correction) > 0


@pytest.mark.kills
def test_ctrl_c_during_compilation_keeps_the_compiled_path(tmp_path):
    """A terminal sends the signal to the C++ compiler too."""
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    process = launch_script(sac, "--compile", "--run-dir", tmp_path / "run", env=env, start_new_session=True)
    wait_until(lambda: len(psutil.Process(process.pid).children(recursive=True)) > 1, process)
    os.killpg(process.pid, signal.SIGINT)
    assert "Cannot compile" not in process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 130
    assert read_json(tmp_path / "run/progress.json")["step"] == 41


@pytest.mark.cuda
def test_one_stop_and_one_kill_on_cuda(script, tmp_path):
    interrupt_and_compare(script, tmp_path, [signal.SIGTERM, signal.SIGKILL], "--compile", "--device", "cuda")
