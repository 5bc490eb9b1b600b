"""Helpers that run the critic study and read what it wrote."""

import csv
import importlib
import signal
import uuid
from pathlib import Path

import numpy as np
import torch
from support import assert_same_run, build_flags, read_state, run_main, run_script, sac

import critic_compare

TRAINING_FLAGS = ["--env-id", "critic_tasks:Terminating-v0", "--alpha", 0.1, "--gamma", 0.8]
STUDY_FLAGS = ["--measurements", 2, "--states", 6, "--rollouts", 3, "--workers", 1]
GRADIENT_FLAGS = ["--gradients", "--gradient-batches", 3, "--gradient-batch-sizes", 20, 40]


def build_study_flags(script, *extra_flags):
    return build_flags(script, *TRAINING_FLAGS, *STUDY_FLAGS, *extra_flags)


def get_gradient_flags(script):
    return [] if script.ALGORITHM == sac.ALGORITHM else GRADIENT_FLAGS


def run_study(script, *extra_flags):
    return run_main(lambda argv: critic_compare.run_study(script, argv), build_study_flags(script, *extra_flags))


def run_plain(script, *extra_flags):
    return run_script(script, *TRAINING_FLAGS, *extra_flags)


def run_until(monkeypatch, method_name, step, script, *extra_flags):
    """Run the study, with Ctrl-C just before `method_name` is called at `step`."""
    method = getattr(critic_compare.CriticStudy, method_name)

    def interrupt(study, *inputs):
        if study.trainer.global_step == step:
            signal.raise_signal(signal.SIGINT)
        return method(study, *inputs)

    with monkeypatch.context() as patch:
        patch.setattr(critic_compare.CriticStudy, method_name, interrupt)
        assert run_study(script, *extra_flags) == 130


def import_edited_script(monkeypatch, directory, script, replacements):
    source = Path(script.__file__).read_text()
    for old, new in replacements:
        assert old in source, old
        source = source.replace(old, new)
    name = f"edited_{uuid.uuid4().hex}"
    (directory / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(directory)
    return importlib.import_module(name)


def read_rows(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def get_column(rows, name, **conditions):
    return np.array([float(row[name]) for row in rows if conditions.items() <= row.items()])


def assert_same_training(actual_directory, expected_directory):
    actual, expected = (read_rows(directory / "episodes.csv") for directory in (actual_directory, expected_directory))
    assert actual == expected
    assert len(actual) > 2
    actual, expected = (read_state(directory)["agent"] for directory in (actual_directory, expected_directory))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_study(actual_directory, expected_directory):
    directories = actual_directory, expected_directory
    actual, expected = ({path.name: path.read_bytes() for path in directory.glob("*.csv")} for directory in directories)
    assert actual == expected
    assert actual["critics.csv"].count(b"\n") > 1
    torch.testing.assert_close(*(read_state(directory)["shadows"] for directory in directories), rtol=0, atol=0)
    assert_same_run(*directories)
