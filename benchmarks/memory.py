"""Memory over a long run, and memory and checkpoint time with a full replay buffer (needs 10 GB of disk).

python benchmarks/memory.py flat
python benchmarks/memory.py full [ENV_ID ...]
"""

import contextlib
import io
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from peers import build_model, import_script
from speed import ENV_IDS

sac = import_script("sac")


def read_megabytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1000


class MemoryProbe(sac.Callback):
    """Records the resident memory at every tenth of the run, and the duration of one checkpoint at its end."""

    def on_start(self, directory, logger):
        self.directory, self.trainer, self.megabytes = directory, directory.trainer, []

    def on_step(self, result):
        if self.trainer.global_step % (self.trainer.args.total_timesteps // 10) == 0:
            self.megabytes.append(read_megabytes("VmRSS"))
        if self.trainer.is_finished:
            start = time.perf_counter()
            self.directory.save()
            self.save_seconds = time.perf_counter() - start


def measure_long_run(algorithm, directory):
    """A checkpoint every second, and a replay buffer that is full."""
    script, probe, total = import_script(algorithm), MemoryProbe(), 100_000 if algorithm == "sac" else 400_000
    flags = f"--env-id Pendulum-v1 --total-timesteps {total} --checkpoint-seconds 1 --device cpu"
    if algorithm == "sac":
        flags += " --buffer-size 1000 --learning-starts 1000 --hidden-size 32 --batch-size 32"
    with script.open_trainer(script.parse_args([*flags.split(), "--run-dir", directory])) as trainer:
        script.run_training_loop(trainer, [probe])
    return f"{algorithm}, MB at each tenth of {total:,} steps: " + " ".join(f"{size:.0f}" for size in probe.megabytes)


def measure_full_buffer(env_id, directory):
    """Fill the buffer in place of a million steps, then train and save."""
    flags, probe = ["--env-id", env_id, "--device", "cpu", "--total-timesteps", "1000200"], MemoryProbe()
    with sac.open_trainer(sac.parse_args([*flags, "--run-dir", directory])) as trainer:
        trainer.buffer.rows.fill(0.5)
        trainer.global_step = trainer.buffer.added_count = 1_000_000
        gigabytes = (sac.run_training_loop(trainer, [probe]) / "checkpoint.pt").stat().st_size / 1e9
    return f"{env_id}: peak {read_megabytes('VmHWM'):.0f} MB; checkpoint {gigabytes:.2f} GB, {probe.save_seconds:.1f} s"


def measure_resume(_, directory):
    sac.main(["--total-timesteps", "1000400", "--run-dir", directory])
    return f"  resuming, training and saving: peak {read_megabytes('VmHWM'):.0f} MB"


def measure_peer(env_id, _):
    model = build_model("sb3", "sac", sac.parse_args(["--env-id", env_id, "--device", "cpu", "--learning-starts", "0"]))
    for array in vars(model.replay_buffer).values():
        if isinstance(array, np.ndarray):
            array.fill(0.5)
    model.replay_buffer.full = True
    model.learn(50)
    return f"  Stable-Baselines3, training with the same buffer: peak {read_megabytes('VmHWM'):.0f} MB"


def print_measurement(function, *arguments):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
        line = function(*arguments)
    print(line, flush=True)


def main(mode, *env_ids):
    if mode == "flat":
        jobs = [(measure_long_run, algorithm) for algorithm in ("sac", "ppo", "trpo")]
    else:
        functions = measure_full_buffer, measure_resume, measure_peer
        jobs = [(function, env_id) for env_id in env_ids or ENV_IDS for function in functions]
    with tempfile.TemporaryDirectory() as directory:
        for function, name in jobs:  # each in a new process, since the peak cannot be reset
            arguments = function, name, f"{directory}/{name}"
            process = multiprocessing.get_context("spawn").Process(target=print_measurement, args=arguments)
            process.start()
            process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
