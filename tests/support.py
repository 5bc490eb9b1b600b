"""Helpers that run a training script and read what it wrote."""

import contextlib
import csv
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

ROOT = Path(__file__).parent.parent
ALGORITHMS = ["sac", "ppo", "trpo"]
sac, ppo, trpo = SCRIPTS = [importlib.import_module(f"bivwac_{name}_continuous") for name in ALGORITHMS]
TIMEOUT = 600  # seconds for any process or condition; compilation on a busy machine takes minutes
CLEANUP = contextlib.ExitStack()  # closed after each test

SMALL_SETTINGS = {
    "sac": "--learning-starts 40 --batch-size 16 --hidden-size 16",
    "ppo": "--num-steps 64 --minibatch-size 16 --update-epochs 2 --hidden-size 16",
    "trpo": "--num-steps 64 --minibatch-size 16 --update-epochs 2 --hidden-size 16",
}


def build_flags(script, *extra_flags):
    """The flags of a run of 128 steps. Later flags override earlier ones."""
    base = "--env-id toy_tasks:Drift-v0 --total-timesteps 128 --no-compile --device cpu"
    return [*base.split(), *SMALL_SETTINGS[script.ALGORITHM].split(), *map(str, extra_flags)]


def create_trainer(script, *extra_flags, args=None):
    args = args or script.parse_args(build_flags(script, *extra_flags))
    return CLEANUP.enter_context(script.open_trainer(args))


def train(trainer, step_count=None):
    """Take `step_count` steps, or all remaining ones, and return their results."""
    results = []
    while not trainer.is_finished and len(results) != step_count:
        results.append(trainer.step())
    return results


def run_main(main, argv):
    """Run a command in this process and return its exit status."""
    try:
        main([*map(str, argv)])
    except SystemExit as stop:
        return stop.code
    return 0


def run_script(script, *extra_flags):
    return run_main(script.main, build_flags(script, *extra_flags))


def launch_script(script, *extra_flags, env=None, **options):
    """Start the script as a process, which is killed after the test."""
    python_path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, script.__file__, *build_flags(script, *extra_flags)]
    options = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": python_path} | (env or {}), **options)
    CLEANUP.callback(process.kill)
    return process


def wait_until(condition, process):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process.poll() is None, process.communicate(timeout=TIMEOUT)
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.0002)


def read_json(path):
    return json.loads(path.read_text())


def read_episodes(directory):
    with open(directory / "episodes.csv") as file:
        return [(int(row["step"]), float(row["return"]), int(row["length"])) for row in csv.DictReader(file)]


def read_scalars(directory):
    """Every (tag, step, value) that TensorBoard shows."""
    events = EventAccumulator(str(directory), size_guidance={"tensors": 0}).Reload()
    tags = sorted(events.Tags()["tensors"])
    return [(tag, event.step, make_ndarray(event.tensor_proto).item()) for tag in tags for event in events.Tensors(tag)]


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_state(directory):
    return torch.load(directory / "checkpoint.pt", weights_only=True)["run"]


def assert_same_run(actual_directory, expected_directory):
    """The same episodes, curves, weights and optimiser state, bit for bit."""
    directories = actual_directory, expected_directory
    actual, expected = ((directory / "episodes.csv").read_bytes() for directory in directories)
    assert actual == expected
    actual, expected = map(read_state, directories)
    assert actual["step"] == expected["step"]
    torch.testing.assert_close(actual["agent"], expected["agent"], rtol=0, atol=0)
    actual, expected = ([row for row in read_scalars(directory) if row[0] != "charts/SPS"] for directory in directories)
    assert actual == expected


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
