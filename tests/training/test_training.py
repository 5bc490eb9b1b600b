"""Faults that RL code is known for, each held to its right behaviour."""

from itertools import accumulate

import numpy as np
import pytest
import torch
from support import (
    assert_same_run,
    create_trainer,
    flatten_tensors,
    ppo,
    read_episodes,
    read_scalars,
    run_script,
    sac,
    train,
)


def train_small_run(script, *flags):
    trainer = create_trainer(script, *flags)
    train(trainer)
    return trainer


def get_transitions(trainer):
    """The replay buffer, or the last rollout, with one axis of transitions."""
    if isinstance(trainer, sac.Trainer):
        return trainer.buffer.get_batch(np.arange(trainer.global_step), "cpu")
    return ppo.Batch(*(torch.tensor(column).flatten(0, 1) for column in trainer.rollout.columns))


def test_truncation_bootstraps_value(script):
    """With reward 1 and γ = 0.9 the value is 10. Taking truncations for terminations would give 3.6 or less."""
    options = "--env-id toy_tasks:Constant-v0 --alpha 0.5 --gamma 0.9"
    if script is sac:
        options += " --ent-coef 0 --no-autotune --q-lr 0.01 --tau 0.5 --total-timesteps 400"
    else:
        options += " --no-norm-reward --learning-rate 0.03 --total-timesteps 2500"
    critic, zero = train_small_run(script, *options.split()).agent.critic, torch.zeros(1, 1)
    assert (critic(zero, zero) if script is sac else critic(zero)).item() == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize(("env_name", "ends"), [("Clock", 0), ("EndsOnTime", 12)])
def test_no_transition_joins_two_episodes(script, env_name, ends):
    batch = get_transitions(train_small_run(script, "--env-id", f"toy_tasks:{env_name}-v0", "--total-timesteps", 64))
    assert (batch.next_obs > batch.obs).all()
    assert batch.terminated.sum() == ends  # termination wins where the time limit falls on the same step


def test_a_reused_observation_array_is_copied(script):
    batch = get_transitions(train_small_run(script))
    assert (batch.next_obs != batch.obs).all()


def test_action_bounds_are_respected_and_reached(script):
    wide = ["--learning-starts", 300] if script is sac else ["--log-std-init", 1]
    trainer = train_small_run(script, "--env-id", "toy_tasks:Offset-v0", "--total-timesteps", 320, *wide)
    received = np.array(trainer.envs[0].env.unwrapped.received)  # the environment itself asserts the bounds
    np.testing.assert_allclose([received.min(0), received.max(0)], [[2, -10], [5, 0]], atol=0.2)
    stored = get_transitions(trainer).action
    assert stored.abs().max() <= 1 if script is sac else stored.max() > 1


def test_unbounded_actions(script, tmp_path, capsys):
    status = run_script(script, "--env-id", "toy_tasks:Unbounded-v0", "--run-dir", tmp_path)
    assert (status, "unbounded" in capsys.readouterr().err) == ((2, True) if script is sac else (0, False))


@pytest.mark.parametrize(("env_name", "sizes"), [("Nested", (4, 2)), ("Matrix", (3, 4))])
def test_other_spaces_are_flattened(script, env_name, sizes):
    batch = get_transitions(train_small_run(script, "--env-id", f"toy_tasks:{env_name}-v0"))
    assert (batch.obs.shape[1], batch.action.shape[1]) == sizes
    assert (batch.obs.std(0) > 0).all()


def test_logged_returns_are_raw(script, tmp_path):
    assert run_script(script, "--env-id", "toy_tasks:Clock-v0", "--run-dir", tmp_path) == 0
    assert read_episodes(tmp_path) == [(step, 5.0, 5) for step in range(5, 128, 5)]
    assert {value for tag, _, value in read_scalars(tmp_path) if tag == "charts/episodic_return"} == {5}


def test_episode_lengths_add_up_to_the_step(script, tmp_path):
    assert run_script(script, "--run-dir", tmp_path) == 0
    steps, _, lengths = zip(*read_episodes(tmp_path), strict=True)
    assert len(set(lengths)) > 2
    assert list(steps) == list(accumulate(lengths))


def test_the_seed_fixes_the_run(script, tmp_path):
    for name, seed in [("first", 0), ("second", 0), ("other", 1)]:
        assert run_script(script, "--seed", seed, "--run-dir", tmp_path / name) == 0
    assert_same_run(tmp_path / "first", tmp_path / "second")
    assert read_episodes(tmp_path / "first") != read_episodes(tmp_path / "other")


def test_alpha_and_the_correction_matter_but_not_at_one_half(script):
    plain, corrected, avec, corrected_avec = (
        flatten_tensors(train_small_run(script, "--alpha", alpha, flag).agent.parameters())
        for alpha in (0.5, 0)
        for flag in ("--no-correction", "--correction")
    )
    assert torch.equal(plain, corrected)
    assert not torch.equal(plain, avec)
    assert not torch.equal(avec, corrected_avec)


def test_only_float32_goes_to_the_device(script, monkeypatch):
    """Apple's GPUs have no float64, and the environment's observations are float64."""
    moved, to = set(), torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *a, **k: (moved.add(tensor.dtype), to(tensor, *a, **k))[1])
    trainer = create_trainer(script)
    *_, last = train(trainer)
    tensors = [
        *trainer.agent.state_dict().values(),
        *(last.critic_inputs[0][0] if script is sac else last.critic_inputs[0]),
        *last.metrics.values(),
    ]
    assert moved | {tensor.dtype for tensor in tensors} <= {torch.float32, torch.bool}


def test_episodes_of_all_environments_are_logged_in_transitions(script, tmp_path):
    flags = "--env-id", "toy_tasks:Clock-v0", "--num-envs", 2, "--run-dir", tmp_path
    assert run_script(script, *flags) == 0
    assert read_episodes(tmp_path) == [(step, 5.0, 5) for step in range(10, 128, 10) for _ in range(2)]
