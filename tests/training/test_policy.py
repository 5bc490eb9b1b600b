"""`load_policy`, and the documented export through torch.export."""

import re

import numpy as np
import pytest
import torch
from support import ROOT, create_trainer, run_script, sac


def test_policy_matches_the_documented_formula(script, tmp_path):
    assert run_script(script, "--env-id", "toy_tasks:Offset-v0", "--run-dir", tmp_path) == 0
    weights = torch.load(tmp_path / "policy.pt", weights_only=True)["actor"]
    obs = np.array([0.3, -20, 1])
    x = torch.tensor(obs)
    if script is not sac:
        x = ((x - weights["obs_mean"]) / (weights["obs_var"] + 1e-8).sqrt()).clamp(-10, 10)
    for layer in (0, 2, 4):
        x = weights[f"net.{layer}.weight"] @ x.float() + weights[f"net.{layer}.bias"]
        x = x if layer == 4 else x.relu() if script is sac else x.tanh()
    expected = [3.5, -5] + (x[:2].tanh() if script is sac else x).numpy() * [1.5, 5]
    np.testing.assert_allclose(script.load_policy(tmp_path / "policy.pt")(obs), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["Nested", "Matrix", "Offset"])
def test_policy_takes_raw_observations_and_returns_valid_actions(script, tmp_path, name):
    trainer = create_trainer(script, "--env-id", f"toy_tasks:{name}-v0", "--run-dir", tmp_path)
    script.run_training_loop(trainer)
    env = trainer.envs[0].env
    obs, _ = env.reset()
    mean, sample = (script.load_policy(tmp_path / "policy.pt", deterministic) for deterministic in (True, False))
    assert env.action_space.contains(mean(obs))
    assert env.action_space.contains(sample(obs))
    assert np.array_equal(mean(obs), mean(obs))
    assert len({sample(obs).tobytes() for _ in range(5)}) > 1


def test_policy_with_vector_spaces_needs_no_environment(tmp_path, monkeypatch):
    assert run_script(sac, "--run-dir", tmp_path) == 0
    monkeypatch.setattr("gymnasium.make", None)
    assert sac.load_policy(tmp_path / "policy.pt")([0, 0, 0]).shape == (2,)


def test_documented_export_includes_the_normalizer_and_the_bounds(script, tmp_path, monkeypatch):
    page = (ROOT / "docs/copying.md").read_text(encoding="utf-8")
    headings = "Loading a policy", "Exporting a policy"
    blocks = [re.search(f"## {heading}.*?```python\n(.*?)```", page, re.DOTALL)[1] for heading in headings]
    monkeypatch.chdir(tmp_path)
    assert run_script(script, "--env-id", "Hopper-v4", "--run-dir", "runs/hopper") == 0
    names = {}
    exec("\n".join(blocks).replace("bivwac_sac_continuous", script.__name__), names)
    exported = torch.export.load("policy.pt2").module()
    for obs in np.random.default_rng(0).normal(0, 30, (5, 11)):
        actual = exported(torch.tensor(obs).unsqueeze(0), torch.zeros(1, 3))
        np.testing.assert_allclose(actual[0], names["policy"](obs), atol=1e-6)
