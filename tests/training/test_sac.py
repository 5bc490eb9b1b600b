"""SAC's update, against Stable-Baselines3 and against hand calculation."""

import pytest
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from support import (
    compute_relative_error,
    create_trainer,
    flatten_tensors,
    sac,
    train,
)


def collect_peer_tensors(model, view=lambda param: param):
    """Stable-Baselines3's tensors by part. Its actor has two heads where the script's has one."""
    *body, mean_w, mean_b, std_w, std_b = map(view, model.actor.parameters())
    return {
        "actor": flatten_tensors([*body, mean_w, std_w, mean_b, std_b]),
        "critic": flatten_tensors(map(view, model.critic.parameters())),
        "temperature": flatten_tensors([view(model.log_ent_coef)]),
    }


@pytest.mark.parametrize(("dtype", "first", "later"), [(torch.float32, 1e-5, 1e-2), (torch.float64, 1e-12, 1e-9)])
def test_matches_stable_baselines3(monkeypatch, record_property, dtype, first, later):
    trainer = create_trainer(sac, args=sac.Args("Hopper-v4", 0.5, total_timesteps=1000, device="cpu", compile=False))
    train(trainer)  # random steps only
    agent = trainer.agent.to(dtype)
    model = SAC("MlpPolicy", trainer.envs[0].env, buffer_size=1, device="cpu")
    model.set_logger(Logger(None, []))
    model.policy.to(dtype)
    model.log_ent_coef.data = model.log_ent_coef.data.to(dtype)
    monkeypatch.setattr("stable_baselines3.common.policies.preprocess_obs", lambda obs, *_, **__: obs)  # no .float()
    *body, weight, bias = agent.actor.parameters()
    (mean_w, std_w), (mean_b, std_b) = weight.chunk(2), bias.chunk(2)
    torch.nn.utils.vector_to_parameters(
        flatten_tensors([*body, mean_w, mean_b, std_w, std_b]), model.actor.parameters()
    )
    for critic in (model.critic, model.critic_target):
        torch.nn.utils.vector_to_parameters(flatten_tensors(agent.critic.nets.parameters()), critic.parameters())
    before = collect_peer_tensors(model) | {"target": flatten_tensors(model.critic_target.parameters())}
    optimizers = {"actor": agent.actor_optimizer, "critic": agent.critic.optimizer}
    optimizers["temperature"] = agent.ent_coef_optimizer
    for optimizer in optimizers.values():
        optimizer.lr = 3e-4  # again, at the precision of dtype

    for update in range(20):
        batch = sac.Batch(*(column.to(dtype) for column in trainer.sample_batch()[0]))
        noise = torch.randn(2, 256, 3, dtype=dtype)
        samples = ReplayBufferSamples(*batch[:3], batch.terminated[:, None], batch.reward[:, None])
        monkeypatch.setattr(model.replay_buffer, "sample", lambda *_, samples=samples, **__: samples)
        draws = iter(noise)
        monkeypatch.setattr("torch.distributions.normal._standard_normal", lambda *_, d=draws, **__: next(d))
        agent.update(batch, noise)
        model.train(gradient_steps=1, batch_size=256)
        if update == 0:  # after one step, Adam's first moment is a tenth of the gradient
            assert batch.terminated.any()
            state = model.actor.optimizer.state | model.critic.optimizer.state | model.ent_coef_optimizer.state
            for part, moment in collect_peer_tensors(model, lambda param, state=state: state[param]["exp_avg"]).items():
                actual = flatten_tensors(
                    getattr(optimizers[part], f"exp_avg{i}") for i in range(len(optimizers[part].params))
                )
                record_property(f"first {part}", compute_relative_error(actual, moment))
                assert compute_relative_error(actual, moment) < first, part

    actual = {part: flatten_tensors(adam.params) for part, adam in optimizers.items()}
    actual["target"] = flatten_tensors(agent.critic.target_nets.parameters())
    for part, after in (
        collect_peer_tensors(model) | {"target": flatten_tensors(model.critic_target.parameters())}
    ).items():
        record_property(f"later {part}", compute_relative_error(actual[part] - before[part], after - before[part]))
        assert compute_relative_error(actual[part] - before[part], after - before[part]) < later, part


def test_the_correction_reaches_the_target_slowly_and_the_actor_at_once():
    critic = sac.Critic(sac.Args(alpha=0.25, correction=True, gamma=0.5, tau=0.1, q_lr=1e-30), 1, 1)
    with torch.no_grad():
        for param in critic.parameters():
            param.zero_()
        for nets in (critic.nets, critic.target_nets):
            nets[0][-1].bias.fill_(1), nets[1][-1].bias.fill_(4)  # Q₁ = 1 and Q₂ = 4 everywhere
    zeros = torch.zeros(2, 1)
    batch = sac.Batch(zeros, zeros, zeros, reward=torch.tensor([2.0, 5.0]), terminated=torch.tensor([0.0, 1.0]))
    inputs = batch, zeros, torch.tensor([3.0, 3.0])

    critic.update(*inputs)  # y = (2 + 0.5·(1 + 3), 5), with mean 4.5; δ = 2/3 · (4.5 - Q)
    assert critic.correction.flatten().tolist() == pytest.approx([7 / 3, 1 / 3])
    assert critic(zeros, zeros).tolist() == pytest.approx([1 + 7 / 3] * 2)
    assert critic.compute_td_target(*inputs).tolist() == pytest.approx([2 + 0.5 * (1 + 0.1 * 7 / 3 + 3), 5])


def test_the_buffer_overwrites_its_oldest_rows():
    trainer = create_trainer(sac, "--env-id", "toy_tasks:Clock-v0", "--buffer-size", 3, "--total-timesteps", 4)
    train(trainer)
    assert len(trainer.buffer) == 3
    assert trainer.buffer.get_batch([0, 1, 2], "cpu").obs.flatten().tolist() == [3, 1, 2]


@pytest.mark.parametrize("wrap", [lambda layer: layer, torch.nn.utils.spectral_norm], ids=["plain", "hooked"])
def test_split_first_layer_equals_the_concatenation(wrap):
    net = sac.build_mlp(5, 8, 1).eval()
    net[0] = wrap(net[0])
    obs, action = torch.randn(4, 3), torch.randn(4, 2, requires_grad=True)
    actual, expected = sac.call_on_concatenation(net, obs, action), net(torch.cat([obs, action], -1))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(q.sum(), action) for q in (actual, expected)))
