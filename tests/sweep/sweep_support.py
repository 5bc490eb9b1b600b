"""Fixtures and helpers for small SAC sweeps."""

import os

import pytest
from command_support import ECHO
from support import ROOT, read_json, run_main

from analysis.scripts import load_script
from analysis.sweep.grid import plan_runs

SMALL_FLAGS = ["--no-compile", "--device", "cpu", "--hidden-size", "8", "--batch-size", "8", "--learning-starts", "40"]
SMALL_FLAGS += ["--total-timesteps", "100"]


def build_command(out, *options, env_ids=(ECHO,), seeds=(1, 2), flags=()):
    axes = ["--env-ids", *env_ids, "--alphas", 0.5, "--seeds", *seeds]
    return ["sweep", "sac", *axes, "--out", out, "--workers", 2, *options, "--", *SMALL_FLAGS, *flags]


def plan_sac(out, *flags, env_ids=(ECHO,), alphas=(0.5,), seeds=(1,), **options):
    return plan_runs("sac", env_ids, alphas, seeds, [*SMALL_FLAGS, *map(str, flags)], out, **options)


def train_in_process(specs, algorithm="sac", script_path=None):
    """Train the runs without the start-up time of a process each."""
    for spec in specs:
        assert run_main(load_script(algorithm, script_path).main, spec.flags) == 0
    return specs


def read_saved_steps(out):
    return [read_json(path)["step"] for path in sorted(out.glob("*/progress.json"))]


def count_throttled_runs(out):
    """The runs that have logged their third episode, after which the throttle slows them."""
    return sum(path.read_text().count("\n") > 3 for path in out.glob("*/episodes.csv"))


@pytest.fixture
def throttle_file(tmp_path, monkeypatch):
    """Lets child processes import the test environments, and slows Echo-v0 down while the returned file exists."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.setenv("THROTTLE_FILE", str(tmp_path / "throttle"))
    return tmp_path / "throttle"
