"""Helpers that train a grid as a batched job or as separate runs, with the script or an edited copy."""

import threading
from pathlib import Path

import pytest
import torch
from support import TIMEOUT, build_flags, read_episodes, read_scalars, read_state, run_main, sac

from analysis.scripts import load_edited_script
from analysis.sweep.batched.job import BatchedJob, JobOptions
from analysis.sweep.grid import plan_runs

SHORT_RUN = [*build_flags(sac)[2:], "--total-timesteps", "60"]  # 20 updates


def write_edited_script(directory, *edits):
    """Each edit is a pair of a text that occurs once in the SAC script, and its replacement."""
    source = Path(sac.__file__).read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (directory / "edited.py").write_text(source)
    return directory / "edited.py"


def plan_grid(output_directory, flags="", env_ids=("Drift",), alphas=(0.5,), seeds=(1, 2), script_path=None):
    (output_directory / "logs").mkdir(parents=True, exist_ok=True)
    env_ids = [env_id if ":" in env_id else f"toy_tasks:{env_id}-v0" for env_id in env_ids]
    flags = [*SHORT_RUN, *flags.split()]
    return plan_runs("sac", env_ids, alphas, seeds, flags, output_directory, script_path=script_path)


def train_batched(specs, **options):
    stop_event = threading.Event()
    timer = threading.Timer(TIMEOUT, stop_event.set)
    timer.start()
    try:
        BatchedJob(specs, JobOptions(**options), stop_event).execute()
    finally:
        timer.cancel()
    return specs


def train_separately(specs):
    for spec in specs:
        assert run_main(load_edited_script(spec.program.script_path).main, spec.flags) == 0
    return specs


def assert_similar_runs(actual_specs, expected_specs, tolerance=1e-4):
    """The same episodes, curves, weights, optimiser state and random streams, up to rounding."""
    for specs in zip(actual_specs, expected_specs, strict=True):
        assert specs[0].is_finished, specs[0].log_path.read_text()
        directories = [spec.directory for spec in specs]
        actual, expected = map(read_episodes, directories)
        assert actual == [pytest.approx(episode, rel=tolerance) for episode in expected]
        actual, expected = ([row for row in read_scalars(path) if row[0] != "charts/SPS"] for path in directories)
        assert [row[:2] for row in actual] == [row[:2] for row in expected]
        assert [row[2] for row in actual] == pytest.approx([row[2] for row in expected], rel=tolerance, abs=tolerance)
        actual, expected = map(read_state, directories)
        assert (actual["step"], actual["rng"]) == (expected["step"], expected["rng"])
        torch.testing.assert_close(actual["agent"], expected["agent"], rtol=tolerance, atol=tolerance / 10)
