"""Environments as users write them: other generators, the old API, resources, and unusual action bounds."""

import json
import sys

import numpy as np
import pytest
import toy_tasks
from support import (
    TIMEOUT,
    assert_same_run,
    create_trainer,
    launch_script,
    read_episodes,
    read_json,
    run_script,
    sac,
    train,
)


@pytest.mark.parametrize(("name", "num_envs"), [("LegacyRng", 1), ("LegacyRng", 2), ("GlobalRng", 1)])
def test_other_generators_are_seeded_and_resume_exactly(script, tmp_path, capsys, name, num_envs):
    flags = "--env-id", f"toy_tasks:{name}-v0", "--num-envs", num_envs
    assert run_script(script, *flags, "--total-timesteps", 256, "--run-dir", tmp_path / "whole") == 0
    for total in (128, 256):
        assert run_script(script, *flags, "--total-timesteps", total, "--run-dir", tmp_path / "resumed") == 0
    assert "fresh episode" not in capsys.readouterr().out
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--env-id toy_tasks:NeedsClose-v0 --num-envs 3", 0, ""),
        ("--env-id toy_tasks:OldReset-v0", 2, "Gymnasium API"),
        ("--env-id toy_tasks:SeedlessReset-v0", 2, "Gymnasium API"),
        ("--env-id toy_tasks:OldStep-v0", 2, "Gymnasium API"),
        ("--env-id toy_tasks:WrongShape-v0", 2, "shape (3,), but declares (5,)"),
        ("--env-id toy_tasks:NeedsClose-v0 --run-dir /dev/null/run", 2, "--run-dir"),
    ],
)
def test_environments_are_validated_and_closed(script, tmp_path, capsys, flags, status, message):
    assert run_script(script, "--run-dir", tmp_path / "run", *flags.split()) == status
    assert message in capsys.readouterr().err
    assert (tmp_path / "run").exists() == (status == 0)
    assert toy_tasks.NeedsClose.open_count == 0


def test_environment_exception_keeps_its_traceback(script, tmp_path):
    with pytest.raises(ConnectionError, match="disconnected"):
        run_script(script, "--env-id", "toy_tasks:Raising-v0", "--run-dir", tmp_path)
    assert toy_tasks.NeedsClose.open_count == 0


def test_unusual_bounds_are_learned_like_the_unit_box(on_policy, tmp_path):
    for name, bounds in {"unit": {}, "wide": {"low": [0, -500], "high": [200, 500]}}.items():
        flags = "--env-id", "toy_tasks:Target-v0", "--env-kwargs", json.dumps(bounds), "--run-dir", tmp_path / name
        assert run_script(on_policy, *flags, "--total-timesteps", 256) == 0
        assert read_json(tmp_path / name / "config.json")["rescale_actions"] == (name == "wide")
    np.testing.assert_allclose(read_episodes(tmp_path / "wide"), read_episodes(tmp_path / "unit"), rtol=1e-3)


def test_only_unusual_finite_dimensions_are_rescaled(on_policy):
    low = np.float32([-3, -0.4, -4, 0, -np.inf, 0, np.finfo("f4").min])
    high = np.float32([3, 0.4, 4, 200, np.inf, np.inf, np.finfo("f4").max])
    actual = on_policy.convert_action(np.full(7, 0.5, "f4"), low, high, on_policy.Args())
    np.testing.assert_allclose(actual, [0.5, 0.4, 2, 150, 0.5, 0.5, 0.5])


def test_environment_seeds_are_distinct_across_runs():
    first_observations = {
        (seed, num_envs): [tuple(env.obs) for env in create_trainer(sac, "--seed", seed, "--num-envs", num_envs).envs]
        for seed in range(8)
        for num_envs in (1, 8)
    }
    assert len({obs for observations in first_observations.values() for obs in observations}) == 64
    assert all(first_observations[seed, 8][0] == first_observations[seed, 1][0] for seed in range(8))


def test_missing_mujoco_symbol_is_harmless(monkeypatch):
    monkeypatch.delattr("mujoco._functions")
    assert len(train(create_trainer(sac, "--env-id", "Hopper-v5"), 3)) == 3


def test_mujoco_is_needed_only_for_its_environments(tmp_path):
    (tmp_path / "mujoco.py").write_text("raise ImportError('no mujoco')")
    flags = "--env-id", "Pendulum-v1", "--run-dir", tmp_path / "run"
    process = launch_script(sac, *flags, env={"PYTHONPATH": ":".join([str(tmp_path), *sys.path])})
    output = process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 0, output
