"""Run directories of the first release. The fixtures stand for users' runs: migrate them, never rewrite them."""

import shutil

import numpy as np
import pytest
import torch
from support import ROOT, create_trainer, read_episodes, read_files, read_json, read_scalars, run_main, run_script

DATA = ROOT / "tests/data"
UNFINISHED_FLAGS = "--hidden-size 4 --alpha 0.1 --correction --total-timesteps 192 --env-id toy_tasks:Offset-v0"


def test_finished_run_opens_unchanged_and_extends(script, tmp_path, capsys):
    fixture = DATA / "format1" / script.ALGORITHM
    directory = shutil.copytree(fixture, tmp_path / "run")
    trainer = create_trainer(script, "--hidden-size", 4, "--total-timesteps", 64, "--run-dir", directory)
    script.run_training_loop(trainer)
    assert read_files(directory) == read_files(fixture)
    actual = {name: torch.as_tensor(value) for name, value in trainer.export_policy().items()}
    torch.testing.assert_close(actual, torch.load(fixture / "policy.pt")["actor"], rtol=0, atol=0)

    assert run_script(script, "--hidden-size", 4, "--run-dir", directory) == 0
    assert "resuming at step 64" in capsys.readouterr().out
    assert (directory / "episodes.csv").read_text().startswith((fixture / "episodes.csv").read_text())


@pytest.mark.parametrize("variant", ["same command", "no flags", "checkpoint alone"])
def test_unfinished_run_continues_as_the_first_release_did(script, tmp_path, capsys, variant):
    """The action bounds are off-centre, so PPO and TRPO must also keep their unscaled actions."""
    fixture = DATA / "format1_unfinished" / script.ALGORITHM
    ignore = shutil.ignore_patterns("[!c]*", "config.json") if variant == "checkpoint alone" else None
    directory = shutil.copytree(fixture, tmp_path / "run", ignore=ignore)
    if variant == "same command":
        assert run_script(script, *UNFINISHED_FLAGS.split(), "--run-dir", directory) == 0
    else:
        assert run_main(script.main, ["--run-dir", directory]) == 0
    assert "fresh episode" not in capsys.readouterr().out

    expected = np.loadtxt(f"{fixture}_final_episodes.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(read_episodes(directory), expected, rtol=1e-3 if script.ALGORITHM == "trpo" else 1e-5)
    assert [step for tag, step, _ in read_scalars(directory) if tag == "charts/episodic_return"] == [*expected[:, 0]]
    assert read_json(directory / "config.json")["format"] == 2
    assert run_main(script.main, ["--run-dir", directory, "--total-timesteps", 256]) == 0


def test_policy_loads(script):
    policy = script.load_policy(DATA / "format1_unfinished" / script.ALGORITHM / "policy.pt")
    low, high = np.array([[2, -10], [5, 0]])
    action = policy(np.zeros(3))
    assert ((low <= action) & (action <= high)).all()
    assert script.ALGORITHM == "sac" or action[0] == 2  # a mean near 0, clipped and not rescaled
