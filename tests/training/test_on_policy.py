"""PPO and TRPO, against Stable-Baselines3, sb3-contrib and hand calculation."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from support import (
    compute_relative_error,
    create_trainer,
    flatten_tensors,
    ppo,
    train,
    trpo,
)

from benchmarks.peers import convert_settings


def get_peer_params(policy):
    """Stable-Baselines3's parameters of the actor and of the critic, in the script's order."""
    actor = [policy.log_std, *policy.mlp_extractor.policy_net.parameters(), *policy.action_net.parameters()]
    return {"actor": actor, "critic": [*policy.mlp_extractor.value_net.parameters(), *policy.value_net.parameters()]}


def build_peer(trainer, peer, monkeypatch):
    """The peer with the run's settings, weights, data, noise and minibatches."""
    args, rng = trainer.args, copy.deepcopy(trainer.rng)
    envs = [gym.make(args.env_id) for _ in trainer.envs]
    for index, env in enumerate(envs):
        env.reset(seed=(args.seed + index * 2654435769) % 2**32)
    env = VecNormalize(DummyVecEnv([lambda env=env: env for env in envs]), gamma=args.gamma)
    model = peer("MlpPolicy", env, device="cpu", **convert_settings(args, torch.nn))
    for part, params in get_peer_params(model.policy).items():
        torch.nn.utils.vector_to_parameters(flatten_tensors(getattr(trainer.agent, part).parameters()), params)

    def sample_noise(shape, **_):
        return torch.from_numpy(rng.standard_normal(tuple(shape), np.float32))

    def permute(count):
        if unshuffled:
            return unshuffled.pop()
        time_index, env_index = np.divmod(rng.permutation(count), args.num_envs)
        return env_index * args.num_steps + time_index  # the peer flattens [env, time]

    unshuffled = [np.arange(args.num_steps * args.num_envs)] if peer is TRPO else []  # its step on the whole rollout
    monkeypatch.setattr("torch.distributions.normal._standard_normal", sample_noise)
    monkeypatch.setattr("numpy.random.permutation", permute)
    return model


def assert_same_change(trainer, model, before, record_property):
    for part, params in get_peer_params(model.policy).items():
        actual = flatten_tensors(getattr(trainer.agent, part).parameters())
        record_property(
            f"later {part}", compute_relative_error(actual - before[part], flatten_tensors(params) - before[part])
        )
        assert compute_relative_error(actual - before[part], flatten_tensors(params) - before[part]) < 1e-2, part


@pytest.mark.parametrize("preset", ["Ant", "Hopper"])  # the two kinds of network
@pytest.mark.parametrize("num_envs", [1, 4])
def test_ppo_matches_stable_baselines3(monkeypatch, record_property, preset, num_envs):
    settings = ppo.PRESETS[preset] | {"num_envs": num_envs, "total_timesteps": 1, "compile": False}
    settings["num_steps"] = settings.get("num_steps", 2048) // num_envs  # more updates would amplify rounding errors
    trainer = create_trainer(ppo, args=ppo.Args("toy_tasks:Tape-v0", **settings))
    model, critic = build_peer(trainer, PPO, monkeypatch), copy.deepcopy(trainer.agent.critic)
    before = {part: flatten_tensors(params) for part, params in get_peer_params(model.policy).items()}
    actual_grads, expected_grads, step = [], [], ppo.Adam.step
    monkeypatch.setattr(
        ppo.Adam, "step", lambda adam, grads: (actual_grads.append(flatten_tensors(grads)), step(adam, grads))
    )
    model.policy.optimizer.register_step_pre_hook(
        lambda *_: expected_grads.extend(
            flatten_tensors(p.grad for p in get_peer_params(model.policy)[part]) for part in ("critic", "actor")
        )
    )
    *_, last = train(trainer)
    model.learn(1)

    batch, rollout = last.critic_inputs[0], model.rollout_buffer
    assert 0 < batch.terminated.sum() < batch.done.sum()
    for actual, reference in [
        (trainer.obs_normalizer, model.env.obs_rms),
        (trainer.return_normalizer, model.env.ret_rms),
    ]:
        np.testing.assert_allclose([actual.mean, actual.var], [reference.mean, reference.var], rtol=1e-6)
    np.testing.assert_allclose(batch.obs.transpose(0, 1).flatten(0, 1), rollout.observations, atol=1e-6)
    for actual, reference in zip(critic.estimate_advantage(batch), (rollout.advantages, rollout.returns), strict=True):
        np.testing.assert_allclose(actual.T.flatten(), reference.flatten(), rtol=1e-5, atol=1e-5)
    errors = [compute_relative_error(*pair) for pair in zip(actual_grads[:2], expected_grads[:2], strict=True)]
    record_property("first", errors)
    assert max(errors) < 1e-5
    assert_same_change(trainer, model, before, record_property)


@pytest.mark.parametrize(("seed", "num_envs"), [(0, 1), (1, 1), (2, 1), (0, 4)])
def test_trpo_matches_sb3_contrib(monkeypatch, record_property, seed, num_envs):
    settings = {"seed": seed, "num_envs": num_envs, "num_steps": 2048 // num_envs, "compile": False}
    trainer = create_trainer(trpo, args=trpo.Args("toy_tasks:Tape-v0", total_timesteps=1, **settings))
    model = build_peer(trainer, TRPO, monkeypatch)
    before = {part: flatten_tensors(params) for part, params in get_peer_params(model.policy).items()}
    train(trainer)
    model.learn(1)
    assert_same_change(trainer, model, before, record_property)


@pytest.mark.parametrize("advantage", [torch.linspace(-1, 1, 64), torch.zeros(64)], ids=["overshoot", "no gradient"])
def test_a_failed_line_search_leaves_the_policy_unchanged(advantage):
    agent = create_trainer(trpo, "--target-kl", 1e4, "--line-search-steps", 1).agent
    before = flatten_tensors(agent.actor.parameters())
    metrics = agent.update(torch.randn(64, 3), torch.randn(64, 2), advantage, agent.multiply_fisher)
    assert torch.equal(flatten_tensors(agent.actor.parameters()), before)
    assert metrics["losses/approx_kl"] == 0


def build_hand_case(script, **options):
    """Five steps, of which the second terminates and the fourth is truncated. V(s) = s, and γ = λ = ½."""
    critic = script.Critic(script.Args(gamma=0.5, gae_lambda=0.5, **options), 1)
    critic.net = torch.nn.Identity()
    obs, next_obs = torch.tensor([[1.0, 2, 3, 4, 2], [2, 100, 4, 6, 8]]).unsqueeze(-1)
    reward, terminated, done = torch.tensor([[1.0, 4, 2, 5, 1], [0, 1, 0, 0, 0], [0, 1, 0, 1, 0]])
    return critic, script.Batch(obs, obs, next_obs, reward, terminated, done)


def test_gae_by_hand(on_policy):
    critic, batch = build_hand_case(on_policy)
    advantage, target = critic.estimate_advantage(batch)  # the TD errors are 1, 2, 1, 4, 3
    assert advantage.tolist() == [1.5, 2, 2, 4, 3]
    assert target.tolist() == [2.5, 4, 5, 8, 5]


def test_corrected_gae_by_hand(on_policy):
    critic, batch = build_hand_case(on_policy, alpha=0, correction=True)
    advantage, target = critic.estimate_advantage(
        batch
    )  # δ = 2.5 takes δ from the terminal TD error, and δ/2 from the others
    assert critic.correction == 2.5
    assert advantage.tolist() == [-0.375, -0.5, 0.4375, 2.75, 1.75]
    assert target.tolist() == [3.125, 4, 5.9375, 9.25, 6.25]


def test_an_advantage_does_not_leak_across_episodes(on_policy):
    critic, batch = build_hand_case(on_policy)
    for start in (2, 4):
        changed = batch._replace(reward=batch.reward + 7 * (torch.arange(5) >= start))
        assert torch.equal(critic.estimate_advantage(changed)[0][:start], critic.estimate_advantage(batch)[0][:start])


@pytest.mark.parametrize(("num_steps", "sizes"), [(65, [64]), (66, [64, 2])])
def test_a_remainder_of_one_sample_is_dropped(on_policy, num_steps, sizes):
    trainer = create_trainer(on_policy, "--num-steps", num_steps, "--minibatch-size", 64, "--update-epochs", 1)
    *_, last = train(trainer)
    assert [len(indices) for indices in last.critic_inputs[1]] == sizes
    assert flatten_tensors(trainer.agent.parameters()).isfinite().all()
