# /// script
# requires-python = ">=3.14"
# dependencies = [
#     "torch>=2.13,<2.17", "gymnasium[mujoco]>=1.4,<2", "numpy>=2,<3", "tyro>=1,<2", "tensorboard>=2.20,<3",
# ]
# ///
"""BiVWAC-TRPO: Trust Region Policy Optimization whose critic weighs the bias of its residuals against the variance.

With residuals e = prediction - target over a minibatch, the critic minimises

    L = α · mean(e)² + (1 - α) · Var(e)

α = 0.5 is half the mean squared error, which is plain TRPO. α = 0 is AVEC. Try:

    python bivwac_trpo_continuous.py --env-id Hopper-v4 --alpha 0.01
    python bivwac_trpo_continuous.py --env-id Hopper-v4 --alpha 0 --correction
    python bivwac_trpo_continuous.py --env-id MountainCarContinuous-v0 --alpha 0 --total-timesteps 200000
"""

import contextlib
import copy
import ctypes
import fcntl
import json
import math
import os
import re
import signal
import sys
import time
import uuid
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np
import torch
import tyro
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn


def bivwac_loss(prediction: torch.Tensor, target: torch.Tensor, alpha: float | torch.Tensor) -> torch.Tensor:
    """α·bias² + (1 - α)·variance of the residuals, [..., n] -> [...]. At α = 0.5 this is half the MSE."""
    if prediction.shape != target.shape or prediction.ndim == 0 or prediction.shape[-1] < 2:
        raise ValueError(f"need equal shapes [..., n] with n >= 2, got {[*prediction.shape]} and {[*target.shape]}")
    residual = prediction - target.detach()
    bias = residual.mean(-1)
    variance = (residual - bias.unsqueeze(-1)).square().mean(-1)
    return alpha * bias.square() + (1 - alpha) * variance


def bivwac_correction(prediction: torch.Tensor, target: torch.Tensor, alpha: float | torch.Tensor) -> torch.Tensor:
    """The constant δ to add to a critic, [..., n] -> [...]. It cancels all the bias at α = 0, and is 0 at α = 0.5."""
    if prediction.shape != target.shape or prediction.ndim == 0 or prediction.shape[-1] < 2:
        raise ValueError(f"need equal shapes [..., n] with n >= 2, got {[*prediction.shape]} and {[*target.shape]}")
    return (1 - 2 * alpha) / (1 - alpha) * (target.detach() - prediction).mean(-1)


@dataclass(frozen=True)
class Args:
    env_id: str = "Ant-v4"
    """a Gymnasium task with continuous actions"""
    alpha: float = 0.5
    """the weight of the squared bias in the critic's loss, in [0, 1): 0.5 is plain TRPO, 0 is AVEC"""
    correction: bool = False
    """add the correction δ to the critic's values"""
    seed: int = 1
    """seeds the weights, the task and all sampling"""
    total_timesteps: int = 1_000_000
    """environment steps to train for; the last rollout is finished"""
    num_steps: int = 2048
    """steps in a rollout"""
    minibatch_size: int = 128
    """steps in a minibatch of the critic; a remainder of one step is dropped"""
    update_epochs: int = 10
    """passes of the critic over each rollout"""
    gamma: float = 0.99
    """the discount factor"""
    gae_lambda: float = 0.95
    """λ of the generalised advantage estimate"""
    learning_rate: float = 1.4e-3
    """the critic's learning rate"""
    target_kl: float = 0.01
    """the size of the trust region: the largest mean KL divergence from the old policy, per action dimension"""
    cg_steps: int = 20
    """conjugate-gradient steps"""
    cg_damping: float = 0.00086
    """added to the diagonal of the Fisher matrix"""
    line_search_steps: int = 10
    """step sizes to try, each 0.8 of the one before"""
    norm_reward: bool = True
    """divide rewards by the deviation of the running discounted return"""
    hidden_size: int = 64
    """units in each of the two hidden layers"""
    activation: Literal["tanh", "relu"] = "tanh"
    """the hidden layers' activation"""
    ortho_init: bool = True
    """start from orthogonal weights, not from PyTorch's default ones"""
    log_std_init: float = 0.0
    """the policy's first log standard deviation"""
    run_dir: str | None = None
    """where the run is stored; a folder that holds a checkpoint is resumed (None: a new folder under runs/)"""
    device: str = "auto"
    """a torch device such as cpu or cuda; auto takes the CPU"""
    threads: int = 1
    """CPU threads for the updates"""
    compile: bool = True
    """compile the update into one graph"""
    checkpoint_seconds: float = 600.0
    """time between checkpoints, and so the most work that a crash can cost"""


PRESETS: dict[str, dict[str, Any]] = {}  # AVEC's authors use the defaults above on every task


def mlp(args: Args, inputs: int, outputs: int, output_gain: float) -> nn.Sequential:
    hidden, activation = args.hidden_size, {"tanh": nn.Tanh, "relu": nn.ReLU}[args.activation]
    layers = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)
    if args.ortho_init:
        for layer, gain in zip(layers, (math.sqrt(2), math.sqrt(2), output_gain), strict=True):
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], activation(), layers[1], activation(), layers[2])


class Adam(nn.Module):
    """Adam (Kingma and Ba, 2015) with all its state in tensors, so that its step compiles with the rest."""

    def __init__(self, params: Iterable[Tensor], lr: float, eps: float) -> None:
        super().__init__()
        self.params, self.lr, self.eps = list(params), lr, eps
        self.mean_of_one, self.square_of_one = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))
        for i, param in enumerate(self.params):
            self.register_buffer(f"mean{i}", torch.zeros_like(param))
            self.register_buffer(f"square{i}", torch.zeros_like(param))

    @torch.no_grad()
    def step(self, grads: Sequence[Tensor]) -> None:
        # Both averages start at 0, so they are divided by 1 - βᵗ, which is the same average of the constant 1.
        step_size = self.lr / self.mean_of_one.add_(0.1 * (1 - self.mean_of_one))
        square_scale = self.square_of_one.add_(0.001 * (1 - self.square_of_one)).rsqrt()
        for i, (param, grad) in enumerate(zip(self.params, grads, strict=True)):
            mean = getattr(self, f"mean{i}").lerp_(grad, 0.1)  # β₁ = 0.9
            square = getattr(self, f"square{i}").lerp_(grad * grad, 0.001)  # β₂ = 0.999
            param.addcdiv_(mean * step_size, square.sqrt().mul_(square_scale).add_(self.eps), value=-1)

    def minimize(self, loss: Tensor) -> None:
        self.step(torch.autograd.grad(loss, self.params))


class Actor(nn.Module):
    """A Gaussian policy whose standard deviation does not depend on the state."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.net = mlp(args, obs_dim, action_dim, output_gain=0.01)  # the mean
        self.log_std = nn.Parameter(torch.full((action_dim,), float(args.log_std_init)))

    def forward(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Turn standard normal noise [n, action_dim] into actions."""
        return self.net(obs) + self.log_std.exp() * noise

    def log_prob(self, obs: Tensor, action: Tensor) -> Tensor:
        noise = (action - self.net(obs)) / self.log_std.exp()
        return (-0.5 * noise.square() - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)  # [n]

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()


def to_env(action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Only the environment gets a clipped action. The rollout keeps the sample, whose probability we know."""
    return np.minimum(np.maximum(action, low), high)


class Critic(nn.Module):
    """A value network, with its optimiser, its α and its correction."""

    def __init__(self, args: Args, obs_dim: int) -> None:
        super().__init__()
        self.args = args
        self.net = mlp(args, obs_dim, 1, output_gain=1.0)
        self.optimizer = Adam(self.net.parameters(), args.learning_rate, eps=1e-5)
        self.alpha = nn.Buffer(torch.tensor(args.alpha, dtype=torch.float32))  # a tensor: a new α needs no new graph
        self.correction = nn.Buffer(torch.zeros(()))  # δ; it stays 0 without --correction

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs).squeeze(-1) + self.correction  # [n]

    @torch.no_grad()
    def estimate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A rollout's advantages, and the λ-returns that are this critic's targets."""
        value, next_value = self.net(batch.obs).squeeze(-1), self.net(batch.next_obs).squeeze(-1)
        advantage = gae(batch, value, next_value, self.args.gamma, self.args.gae_lambda)
        if self.args.correction:
            # The targets depend on the values that δ shifts, so they are worked out a second time.
            self.correction.copy_(bivwac_correction(value, value + advantage, self.alpha))
            value, next_value = value + self.correction, next_value + self.correction
            advantage = gae(batch, value, next_value, self.args.gamma, self.args.gae_lambda)
        return advantage, value + advantage

    def update(self, obs: Tensor, target: Tensor) -> Tensor:
        """One step on a minibatch. Gives the loss."""
        loss = 2 * bivwac_loss(self.net(obs).squeeze(-1), target, self.alpha)  # plain TRPO has the MSE here
        self.optimizer.minimize(loss)
        return loss.detach()


class Normalizer:
    """A running mean and variance (Welford's method), in float64."""

    def __init__(self) -> None:
        self.mean: Any = 0.0  # both take the shape of the samples
        self.var: Any = 1.0
        self.count = 1e-4

    def update(self, sample: np.ndarray | float) -> None:
        self.count += 1
        delta, weight = sample - self.mean, 1 / self.count
        self.mean = self.mean + weight * delta
        self.var = (1 - weight) * (self.var + weight * delta * delta)

    def scale(self, sample: np.ndarray | float) -> Any:
        return np.minimum(np.maximum(sample / np.sqrt(self.var + 1e-8), -10.0), 10.0)

    def normalize(self, sample: np.ndarray) -> np.ndarray:
        return self.scale(sample - self.mean).astype(np.float32)


class Batch(NamedTuple):
    obs: Tensor  # [n, obs_dim], normalised
    action: Tensor  # [n, action_dim]
    next_obs: Tensor  # after a time-out, the episode's true last observation
    reward: Tensor  # [n]
    terminated: Tensor  # 1 where the task really ended; a time-out is 0, so that it bootstraps
    done: Tensor  # 1 where the episode ended either way


class Rollout:
    """Consecutive transitions, one to a row."""

    def __init__(self, num_steps: int, obs_dim: int, action_dim: int) -> None:
        self.widths = [obs_dim, action_dim, obs_dim, 3]
        self.rows = np.zeros((num_steps, sum(self.widths)), np.float32)

    def put(self, t: int, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray, *scalars: float) -> None:
        np.concatenate([obs, action, next_obs, scalars], out=self.rows[t])

    def batch(self, device: str) -> Batch:
        obs, action, next_obs, scalars = torch.tensor(self.rows, device=device).split_with_sizes(self.widths, dim=1)
        return Batch(obs.contiguous(), action.contiguous(), next_obs.contiguous(), *scalars.unbind(1))


def gae(batch: Batch, value: Tensor, next_value: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2016): discounted sums of TD errors, within each episode."""
    td_error = batch.reward + gamma * (1 - batch.terminated) * next_value - value
    advantages = [0.0]
    for error, done in zip(td_error.flip(0).tolist(), batch.done.flip(0).tolist(), strict=True):
        advantages.append(error + gamma * gae_lambda * (1 - done) * advantages[-1])
    return value.new_tensor(advantages[:0:-1])


def draw_minibatches(args: Args, rng: np.random.Generator) -> list[Tensor]:
    """The indices of all the epochs' minibatches. One sample has no variance, so such a remainder is left out."""
    orders = [torch.as_tensor(rng.permutation(args.num_steps), device=args.device) for _ in range(args.update_epochs)]
    return [indices for order in orders for indices in order.split(args.minibatch_size) if len(indices) > 1]


def critic_health(critic: Critic, advantage: Tensor, target: Tensor) -> dict[str, Tensor]:
    """How well the critic fitted a rollout before it learned from it. Its residuals are minus the advantages."""
    variance = advantage.var(correction=0)
    return {
        "critic/residual_mean": -advantage.mean(),
        "critic/residual_variance": variance,
        "critic/correction": critic.correction.clone(),
        "losses/explained_variance": 1 - variance / (target.var(correction=0) + 1e-12),
    }


def conjugate_gradient(product: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> Tensor:
    """Approximately solve A·x = b for a positive definite A, of which only the products A·v are known."""
    x, residual, direction, squared = torch.zeros_like(b), b, b, b @ b
    for _ in range(steps):
        if squared < 1e-10:
            break
        image = product(direction)
        size = squared / (direction @ image)
        x, residual = x + size * direction, residual - size * image
        squared, previous = residual @ residual, squared
        direction = residual + squared / previous * direction
    return x


class Agent(nn.Module):
    """Trust Region Policy Optimization (Schulman et al., 2015, arXiv:1502.05477, appendix C)."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.args = args
        self.actor = Actor(args, obs_dim, action_dim)
        self.critic = Critic(args, obs_dim)

    def learn(self, batch: Batch, minibatches: list[Tensor]) -> dict[str, Tensor]:
        """Learn from a rollout: one step of the actor, many of the critic."""
        advantage, target = self.critic.estimate(batch)
        metrics = self.update(batch.obs, batch.action, advantage)
        losses = [self.critic.update(batch.obs[indices], target[indices]) for indices in minibatches]
        metrics["losses/value_loss"] = torch.stack(losses).mean()
        return metrics | critic_health(self.critic, advantage, target)

    def update(self, obs: Tensor, action: Tensor, advantage: Tensor) -> dict[str, Tensor]:
        """The natural-gradient step of the actor, as long as the trust region allows."""
        args, actor = self.args, self.actor
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        with torch.no_grad():  # the policy has not changed since it acted
            old_log_prob, old_mean, old_log_std = actor.log_prob(obs, action), actor.net(obs), actor.log_std.clone()

        def surrogate() -> Tensor:
            return ((actor.log_prob(obs, action) - old_log_prob).exp() * advantage).mean()

        # Direction: F⁻¹·g, where the Fisher matrix F is the curvature of the KL divergence.
        old_surrogate = surrogate()
        gradient = self.flat_grad(old_surrogate)
        direction = conjugate_gradient(lambda vector: self.fisher_product(obs, vector), gradient, args.cg_steps)

        # Length: where the quadratic model of the KL divergence, ½·stepᵀ·F·step, reaches the limit.
        step = direction * (2 * args.target_kl / (direction @ self.fisher_product(obs, direction) + 1e-30)).sqrt()

        # Line search: the model is only local, so shrink the step until it really helps and keeps the limit.
        with torch.no_grad():
            old_params = torch.cat([param.flatten() for param in actor.parameters()])
            for shrinks in range(args.line_search_steps):
                self.set_params(old_params + 0.8**shrinks * step)
                kl = self.kl(actor.net(obs), old_mean, old_log_std)
                if kl < args.target_kl and surrogate() > old_surrogate:
                    break
            else:
                self.set_params(old_params)
                kl = torch.zeros_like(kl)
            return {"losses/policy_loss": -surrogate(), "losses/approx_kl": kl, "losses/entropy": actor.entropy()}

    def kl(self, mean: Tensor, old_mean: Tensor, old_log_std: Tensor) -> Tensor:
        """KL(policy ‖ old policy) of two Gaussians. As in sb3-contrib, a mean over states and action dimensions."""
        log_ratio, shift = self.actor.log_std - old_log_std, (mean - old_mean) / old_log_std.exp()
        return (0.5 * (torch.expm1(2 * log_ratio) + shift.square()) - log_ratio).mean()

    def fisher_product(self, obs: Tensor, vector: Tensor) -> Tensor:
        """F·vector, damped. It is the gradient of (∇KL · vector), so F itself is never built."""
        mean = self.actor.net(obs)
        kl_gradient = self.flat_grad(self.kl(mean, mean.detach(), self.actor.log_std.detach()), create_graph=True)
        return self.flat_grad(kl_gradient @ vector) + self.args.cg_damping * vector

    def flat_grad(self, loss: Tensor, create_graph: bool = False) -> Tensor:
        grads = torch.autograd.grad(loss, list(self.actor.parameters()), create_graph=create_graph)
        return torch.cat([grad.flatten() for grad in grads])

    def set_params(self, flat: Tensor) -> None:
        params = list(self.actor.parameters())
        for param, values in zip(params, flat.split([param.numel() for param in params]), strict=True):
            param.copy_(values.view_as(param))


class Run:
    """All that changes in training, and so all that a checkpoint holds."""

    def __init__(self, args: Args) -> None:
        self.args = args = replace(args, device=pick_device(args.device))
        self.step = 0
        self.task = Task(args.env_id, args.seed)
        self.rng = np.random.default_rng([args.seed, 1])  # a stream apart from the task's, which has the bare seed
        sizes = self.task.obs_dim, self.task.action_dim
        torch.manual_seed(args.seed)
        self.agent = Agent(args, *sizes).to(args.device)
        self.rollout = Rollout(args.num_steps, *sizes)
        self.obs_stats, self.return_stats = Normalizer(), Normalizer()
        self.obs_stats.update(self.task.obs)
        self.discounted_return = 0.0  # of the episode so far; its deviation is the unit of the rewards

    @property
    def finished(self) -> bool:
        return self.step >= self.args.total_timesteps and self.step % self.args.num_steps == 0


class Step(NamedTuple):
    """What one environment step brought."""

    episode: tuple[float, int] | None  # the return and length of an episode that it ended
    metrics: dict[str, Tensor]  # of the update that followed it, if one did
    critic_inputs: tuple[Batch, list[Tensor]] | None  # its rollout and minibatches


def train(run: Run) -> Iterator[Step]:
    """Act until the rollout is full, then learn from it. Between any two steps, `run` can be saved or looked at."""
    args, task, agent, rng = run.args, run.task, run.agent, run.rng
    act, obs = numpy_policy(agent.actor), run.obs_stats.normalize(task.obs)

    while not run.finished:
        action = act(obs, rng.standard_normal(task.action_dim, np.float32))
        raw_next_obs, reward, terminated, episode = task.step(action)

        run.obs_stats.update(task.obs)  # only what the policy acts on counts, so no episode's last observation
        next_obs = run.obs_stats.normalize(raw_next_obs)
        if args.norm_reward:
            run.discounted_return = args.gamma * run.discounted_return + reward
            run.return_stats.update(run.discounted_return)
            reward = run.return_stats.scale(reward)

        run.rollout.put(run.step % args.num_steps, obs, action, next_obs, reward, terminated, episode is not None)
        run.step += 1
        obs = next_obs
        if episode:
            obs, run.discounted_return = run.obs_stats.normalize(task.obs), 0.0

        if run.step % args.num_steps:
            yield Step(episode, {}, None)
        else:
            batch, minibatches = run.rollout.batch(args.device), draw_minibatches(args, rng)
            metrics = agent.learn(batch, minibatches)
            act = numpy_policy(agent.actor)
            yield Step(episode, metrics, (batch, minibatches))


# ======================================================================================================================
# That was the whole algorithm. The rest is plumbing: speed, the resumable task, the run folder, the command line.
# ======================================================================================================================

ALGORITHM = "trpo"
AUTO_DEVICE = "cpu"  # what --device auto takes where there is a GPU
LOG_EVERY = 1  # updates are rare enough to log them all
RULES: list[tuple[str, str, Callable[[float], bool]]] = [
    ("alpha", "in [0, 1)", lambda x: 0 <= x <= 1 - 2**-24),  # the last float32 below 1
    ("gamma gae_lambda", "in [0, 1]", lambda x: 0 <= x <= 1),
    ("learning_rate target_kl", "positive and finite", lambda x: 0 < x < math.inf),
    ("cg_damping checkpoint_seconds", "finite and not negative", lambda x: 0 <= x < math.inf),
    ("total_timesteps update_epochs cg_steps line_search_steps", "at least 1", lambda x: x >= 1),
    ("num_steps minibatch_size", "in [2, 1e7] (one sample has no variance)", lambda x: 2 <= x <= 1e7),
    ("log_std_init", "in [-20, 20]", lambda x: -20 <= x <= 20),
    ("hidden_size", "in [1, 16384]", lambda x: 1 <= x <= 16384),
    ("threads", "in [1, 256]", lambda x: 1 <= x <= 256),
    ("seed", "in [0, 2**63)", lambda x: 0 <= x < 2**63),
]


def start(args: Args) -> Run:
    """Set the process up and build a run."""
    configure(args.threads, product_size=args.num_steps * args.hidden_size**2)
    return Run(args)


def numpy_policy(actor: Actor) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """`actor`, until its next update, as a NumPy function. On one observation that is five times as fast."""
    w1, b1, w2, b2, w3, b3 = (param.detach().cpu().numpy().T for param in actor.net.parameters())
    std = actor.log_std.detach().exp().cpu().numpy()
    activation: Any = np.tanh if isinstance(actor.net[1], nn.Tanh) else lambda x: np.maximum(x, 0)
    return lambda obs, noise: activation(activation(obs @ w1 + b1) @ w2 + b2) @ w3 + b3 + std * noise


def speed_up(run: Run) -> None:
    """Swap the two things that an update repeats for their compiled graphs."""
    agent, obs = run.agent, run.rollout.batch(run.args.device).obs
    minibatch = obs[: run.args.minibatch_size].clone()
    vector = obs.new_zeros(sum(param.numel() for param in agent.actor.parameters()))
    vars(agent).update(fisher_product=accelerate(agent.fisher_product, agent.actor, obs, vector))
    vars(agent.critic).update(update=accelerate(agent.critic.update, agent.critic, minibatch, minibatch.sum(1)))


def snapshot(run: Run) -> dict[str, Any]:
    stats = [[np.asarray(x).tolist() for x in (s.mean, s.var, s.count)] for s in (run.obs_stats, run.return_stats)]
    rollout = torch.from_numpy(run.rollout.rows[: run.step % run.args.num_steps])
    return {"rollout": rollout, "stats": stats, "discounted_return": run.discounted_return}


def restore(run: Run, state: dict[str, Any], same_episode: bool) -> None:
    for stats, (mean, var, count) in zip((run.obs_stats, run.return_stats), state["stats"], strict=True):
        stats.mean, stats.var, stats.count = np.float64(mean), np.float64(var), count
    filled = len(state["rollout"])
    run.rollout.rows[:filled], run.discounted_return = state["rollout"].numpy(), state["discounted_return"]
    if not same_episode:  # the broken-off episode counts as timed out
        run.rollout.rows[filled - 1, -1], run.discounted_return = True, 0.0


def policy_state(run: Run) -> dict[str, Tensor]:
    arrays = {"action_low": run.task.low, "action_high": run.task.high}
    arrays |= {"obs_mean": run.obs_stats.mean, "obs_var": run.obs_stats.var}
    return run.agent.actor.state_dict() | {name: torch.tensor(array) for name, array in arrays.items()}


# From here on, the SAC, PPO and TRPO scripts are the same.

FORMAT = 1  # of the run folder
EVENTS = "events.out.tfevents.bivwac"


class Refusal(Exception):
    """Input that a run cannot start from. The message is all that the user sees."""


class BadStep(FloatingPointError):
    """The task gave a number that training cannot use."""


def pick_device(name: str) -> str:
    if name == "auto":
        return AUTO_DEVICE if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=name).item()
    except Exception as error:
        raise Refusal(f"--device {name} is not available: {first_line(error)}") from error
    return name


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0][:300]


def configure(threads: int, product_size: int) -> None:
    """Settings of the whole process. `product_size` counts the multiplications in a typical matrix product."""
    torch.set_flush_denormal(True)  # Adam's averages of dead units decay into denormals, which are slow
    torch.set_num_threads(threads)
    # On AMD with AVX-512, oneDNN multiplies large matrices twice as fast as MKL. Torch calls it only if allowed to
    # round to bfloat16, which oneDNN does on AMX units alone. The probe takes the permission back if any bit is lost.
    if product_size >= 2**21 and "AMD" in torch.cpu.get_capabilities()["cpu_name"]:
        matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        matmul.fp32_precision = "bf16"
        probe = torch.full((256, 256), 1 + 2**-23)
        if not torch.equal(probe @ torch.eye(256), probe):
            matmul.fp32_precision = "ieee"


def accelerate(function: Callable[..., Any], module: nn.Module, *example: Tensor) -> Callable[..., Any]:
    """Compile `function`, from tensors shaped like `example` to one or several. All its state must lie in `module`.

    One call is recorded, gradients and optimiser steps included, and handed to the compiler behind torch.compile.
    That spares each later call the checks that torch.compile makes, which cost as much as a small update.
    """
    state = [*module.parameters(), *module.buffers()]
    for tensor in state:  # products are fastest with a matrix's longer side adjacent in memory
        if tensor.ndim == 2 and tensor.shape[0] >= tensor.shape[1]:
            tensor.data = tensor.data.T.contiguous().T
    before = copy.deepcopy(module.state_dict())
    single = isinstance(function(*example), Tensor)
    try:
        graph = compile_graph(lambda *_: [function(*example)] if single else function(*example), state, [*example])
    except Exception as error:  # as a rule, a missing C++ compiler
        warnings.warn(f"Cannot compile, so training in eager mode: {first_line(error)}", stacklevel=1)
        return function
    finally:
        module.load_state_dict(before)  # the trial calls must not count as training
    shapes = [(tensor.shape, tensor.stride()) for tensor in example]

    def fast(*inputs: Tensor) -> Any:
        if [(tensor.shape, tensor.stride()) for tensor in inputs] != shapes:
            return function(*inputs)
        return graph(*inputs)[0] if single else graph(*inputs)

    return fast


def compile_graph(function: Callable[..., Any], state: list[Tensor], inputs: list[Tensor]) -> Callable[..., Any]:
    from torch._inductor import standalone_compile  # seconds to import, so --help and --no-compile go without
    from torch.fx.experimental.proxy_tensor import make_fx

    def thin(a: Tensor, b: Tensor) -> bool:
        (m, k), n = a.shape, b.shape[1]
        return 1 in (m, k, n) or (m * k * n <= 2**21 and (k <= 24 or min(m, n) <= 8))

    # Written this way, biases and thin products fuse into their neighbours' loops, which spares a library call.
    aten, device = torch.ops.aten, state[0].device
    rewrites: dict[Any, Callable[..., Any]] = {
        aten.addmm.default: lambda bias, a, b: a @ b + bias,
        aten.mm.default: lambda a, b: (a[:, :, None] * b).sum(1) if thin(a, b) else NotImplemented,
    }
    recording = make_fx(function, rewrites)(*state, *inputs)
    for node in recording.graph.nodes:
        node.meta.clear()
        # (a @ b)[:, columns] is a @ b[:, columns]. So no gradient is computed for the observations in Q(s, a).
        if node.target is aten.slice.Tensor and node.args[0].target is aten.mm.default and node.args[1] == 1:
            (a, b), columns = node.args[0].args, node.args[1:]
            with recording.graph.inserting_before(node):
                node.target, node.args = aten.mm.default, (a, recording.graph.call_function(node.target, (b, *columns)))
    recording.recompile()

    state = [tensor.detach() for tensor in state]
    options: dict[str, Any] = {"cpp_wrapper": device.type == "cpu", "pattern_matcher": False, "size_asserts": False}
    options |= {"compile_threads": 1, "deterministic": True}
    compiled: Any = standalone_compile(
        recording, [*state, *inputs], dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )
    if device.type != "cuda":
        kernels = compiled._compiled_fn.current_callable  # without the wrappers, which only keep autograd's books
        return lambda *tensors: kernels([*state, *tensors])

    # A CUDA graph launches all the kernels at once, always on the same memory: inputs are copied in, outputs out.
    torch.cuda.set_device(device)
    compiled(*state, *inputs)
    with torch.cuda.graph(cuda_graph := torch.cuda.CUDAGraph()):
        outputs = compiled(*state, *inputs)

    def replay(*tensors: Tensor) -> list[Tensor]:
        torch._foreach_copy_(inputs, tensors)
        cuda_graph.replay()
        return list(torch._foreach_mul(outputs, 1))

    return replay


def make_env(env_id: str, **options: Any) -> gym.Env:
    """The task with flat observations, or a refusal that says why it does not fit."""
    # Left alone, MuJoCo writes a log into the working folder, if only to say that HalfCheetah's model is dated.
    mujoco.set_mju_user_warning(lambda text: "settotalmass" in text or print("MuJoCo:", text, file=sys.stderr))
    try:
        with warnings.catch_warnings(record=True):  # drops the advice to leave v4, which the paper uses
            env = gym.make(env_id, disable_env_checker=True, **options)
    except Exception as error:
        raise Refusal(f"cannot make the task {env_id}: {first_line(error)}") from error
    # MuJoCo's bindings turn its profiler on, with no switch. Its clock takes up to a fifth of the simulator's time.
    ctypes.c_void_p.in_dll(ctypes.CDLL(mujoco._functions.__file__), "mjcb_time").value = None

    def has_image(space: gym.Space) -> bool:
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            return any(map(has_image, space.values() if isinstance(space, gym.spaces.Dict) else space))
        return len(space.shape or ()) >= (2 if space.dtype == np.uint8 else 3)

    actions, observations = env.action_space, env.observation_space
    if not isinstance(actions, gym.spaces.Box) or actions.low.dtype.kind != "f":
        raise Refusal(f"{env_id} has the action space {actions}. Discrete actions do not fit: it must be a float Box")
    if has_image(observations) or not observations.is_np_flattenable:
        raise Refusal(f"{env_id} has image or variable-size observations, and these networks take vectors")
    is_flat = isinstance(observations, gym.spaces.Box) and len(observations.shape) == 1
    return env if is_flat else gym.wrappers.FlattenObservation(env)


class Task:
    """An environment that resets itself, counts returns, and can be put back into the middle of an episode."""

    def __init__(self, env_id: str, seed: int) -> None:
        self.env = make_env(env_id)
        box: Any = self.env.action_space
        self.low, self.high, self.action_shape = box.low.flatten(), box.high.flatten(), box.shape
        self.obs_dim, self.action_dim = gym.spaces.flatdim(self.env.observation_space), len(self.low)
        self.env.reset(seed=seed)
        self.reset()

    def reset(self) -> None:
        # On a deterministic simulator, this generator state and the actions since then fix the whole episode.
        self.reset_rng, self.actions = self.env.np_random.bit_generator.state, bytearray()
        self.episode_return, self.episode_length = 0.0, 0
        self.obs = self.checked(self.env.reset()[0])

    @staticmethod
    def checked(obs: np.ndarray, reward: float = 0.0) -> np.ndarray:
        obs = np.array(obs, np.float64)  # a copy, since some tasks reuse their array
        if not (obs.dot(obs) < 3e38**2 and abs(reward) < 3e38):  # false for NaN, and for what float32 cannot hold
            raise BadStep(f"the task gave a non-finite {'observation' if abs(reward) < 3e38 else 'reward'}")
        return obs

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, tuple[float, int] | None]:
        """Give the next observation, the reward, whether the task terminated, and a finished episode's totals.

        After an episode's end, the result holds its last observation and `self.obs` the next episode's first.
        """
        self.actions += action.astype(np.float32, copy=False).data
        sent = to_env(action, self.low, self.high).astype(self.low.dtype, copy=False).reshape(self.action_shape)
        obs, raw_reward, terminated, truncated, _ = self.env.step(sent)
        reward = float(np.asarray(raw_reward).item())
        self.obs = next_obs = self.checked(obs, reward)
        self.episode_return += reward
        self.episode_length += 1
        episode = (self.episode_return, self.episode_length) if terminated or truncated else None
        if episode:
            self.reset()
        return next_obs, reward, bool(terminated), episode

    def state_dict(self) -> dict[str, Any]:
        outcome = [self.episode_return, self.episode_length, *self.obs.tolist()]
        return {"rng": self.reset_rng, "actions": torch.tensor(np.frombuffer(self.actions, "f4")), "outcome": outcome}

    def replay(self, state: dict[str, Any]) -> bool:
        """Play the saved episode again. If it turns out otherwise, start a fresh one and give False."""
        self.env.np_random.bit_generator.state = state["rng"]
        self.reset()
        for action in state["actions"].numpy().reshape(-1, self.action_dim):
            self.step(action)
        exact = self.state_dict()["outcome"] == state["outcome"]
        if not exact:
            self.reset()
        return exact


class RunFolder:
    """Claims a folder for a run, resumes the run from it, and keeps it up to date."""

    logs = ("episodes.csv", EVENTS)  # they only grow, so a checkpoint holds them whole and a resume winds them back
    tuning = ("device", "threads", "compile", "versions")  # may change on a resume, which then differs by rounding

    def __init__(self, run: Run) -> None:
        args = run.args
        name = re.sub(r"[^\w.+-]", "_", f"{args.env_id}__{ALGORITHM}__alpha{args.alpha:g}__seed{args.seed}")
        self.path = Path(args.run_dir or f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
        self.run, self.stop_signal, self.cleanup = run, 0, contextlib.ExitStack()
        self.config = self.describe()
        try:
            logs = self.resume()  # before anything is written: a folder that is refused stays as it was
            self.path.mkdir(parents=True, exist_ok=True)
            self.files = {name: self.cleanup.enter_context((self.path / name).open("ab")) for name in self.logs}
            fcntl.flock(self.files["episodes.csv"], fcntl.LOCK_EX | fcntl.LOCK_NB)  # freed however the process ends
        except BlockingIOError as error:
            raise Refusal(f"{self.path} is in use by a live run") from error
        except OSError as error:
            raise Refusal(f"cannot use --run-dir {self.path}: {error.strerror}") from error
        if not logs:
            self.save()  # at once, so that a checkpoint is what marks a folder as ours
        for name, saved in logs.items():
            if (self.path / name).read_bytes() != saved:
                self.files[name].truncate(0)
                self.append(name, saved)
        if not logs.get("episodes.csv"):
            self.append("episodes.csv", b"step,return,length\n")
        progress = self.path / "progress.json"
        if not (run.finished and progress.exists() and progress.read_bytes() == self.progress()):
            self.publish()

    def describe(self) -> dict[str, Any]:
        versions = {library.__name__: str(library.__version__) for library in (torch, gym, mujoco, np)}
        about = {"run_dir": str(self.path), "algorithm": ALGORITHM, "format": FORMAT, "versions": versions}
        return asdict(self.run.args) | about

    def state_dict(self) -> dict[str, Any]:
        run = self.run
        state = {"step": run.step, "rng": run.rng.bit_generator.state, "task": run.task.state_dict()}
        return state | {"agent": run.agent.state_dict()} | snapshot(run)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        run = self.run
        run.step, run.rng.bit_generator.state = state["step"], state["rng"]
        run.agent.load_state_dict(state["agent"])
        same_episode = run.finished or run.task.replay(state["task"])
        if not same_episode:
            print(f"{run.args.env_id} does not replay exactly, so the run goes on from a fresh episode")
        restore(run, state, same_episode)

    def resume(self) -> dict[str, bytes]:
        """Load the folder's checkpoint into the run, and give the logs as they were then. No checkpoint, no logs."""
        path = self.path / "checkpoint.pt"
        if not path.exists():
            for file in self.path.iterdir() if self.path.exists() else ():
                if file.name != "checkpoint.pt.tmp" and (file.name not in self.logs or file.stat().st_size):
                    raise Refusal(f"{self.path} holds other files ({file.name}) and no checkpoint.pt to resume from")
            return {}
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load skips the checksums
                    raise Refusal("it is damaged")
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            saved = checkpoint["config"]
            free = {"run_dir", "checkpoint_seconds", *self.tuning}
            free |= {"total_timesteps"} if self.config["total_timesteps"] > saved["total_timesteps"] else set()
            changed = [key for key in self.config | saved if self.config.get(key) != saved.get(key)]
            if refused := [key for key in ("format", "algorithm") if key in changed] or sorted({*changed} - free):
                raise Refusal("; ".join(f"its {k} is {saved.get(k)}, not {self.config.get(k)}" for k in refused))
            self.load_state_dict(checkpoint["run"])
            logs = {name: checkpoint["logs"][name].numpy().tobytes() for name in self.logs}
        except Refusal as refusal:
            raise Refusal(f"cannot resume from {path}: {refusal}") from refusal
        except Exception as error:
            raise Refusal(f"{path} is cut off, or is no checkpoint of ours ({type(error).__name__})") from error
        if self.run.finished:
            self.config = saved
        elif tuned := [key for key in self.tuning if key in changed]:
            print(f"With other {' and '.join(tuned)}, the rest of the run is not the same bit for bit")
        return logs

    def write(self, name: str, dump: Callable[[BinaryIO], object]) -> None:
        """Replace a file in one move, so that a crash leaves either the old one or the new one."""
        temporary = self.path / f"{name}.tmp"
        try:
            with temporary.open("wb") as file:
                dump(file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path / name)
        except (OSError, RuntimeError) as error:  # torch.save wraps a failed write in a RuntimeError
            temporary.unlink(missing_ok=True)
            raise OSError(f"cannot write {self.path / name}: {first_line(error.__context__ or error)}") from error

    def append(self, name: str, data: bytes) -> None:
        self.files[name].write(data)
        self.files[name].flush()

    def save(self) -> None:
        for name, tensor in self.run.agent.state_dict().items():
            if not tensor.isfinite().all():
                raise FloatingPointError(f"{name} is not finite")
        logs = {name: torch.from_numpy(np.fromfile(self.path / name, np.uint8)) for name in self.logs}
        checkpoint = {"config": self.config, "run": self.state_dict(), "logs": logs}
        self.write("checkpoint.pt", lambda file: torch.save(checkpoint, file))

    def publish(self) -> None:
        """Write the files that other programs read."""
        actor = {name: tensor.cpu().contiguous() for name, tensor in policy_state(self.run).items()}
        policy = {"format": FORMAT, "algorithm": ALGORITHM, "config": self.config, "actor": actor}
        self.write("policy.pt", lambda file: torch.save(policy, file))
        self.write("config.json", lambda file: file.write(json.dumps(self.config, indent=2).encode()))
        self.write("progress.json", lambda file: file.write(self.progress()))

    def progress(self) -> bytes:
        return json.dumps({"step": self.run.step, "finished": self.run.finished}).encode()

    def log(self, scalars: dict[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        event = Event(wall_time=time.time(), step=self.run.step, summary={"value": values})
        RecordWriter(self.files[EVENTS]).write(event.SerializeToString())
        self.files[EVENTS].flush()

    def follow(self, steps: Iterable[Step]) -> None:
        """Record every step, show the status, and save on time, at the end and on SIGINT or SIGTERM."""
        run, total, terminal = self.run, self.run.args.total_timesteps, sys.stdout.isatty()
        for number in (signal.SIGINT, signal.SIGTERM):
            previous = signal.signal(number, lambda number, _: setattr(self, "stop_signal", number))
            self.cleanup.callback(signal.signal, number, previous)
        returns: deque[float] = deque(maxlen=10)
        marks = deque([(time.monotonic(), run.step)], maxlen=10)  # the speed is that of the last ten seconds or so
        saved_at = shown_at = marks[0][0]

        def speed() -> float:
            return (run.step - marks[0][1]) / (time.monotonic() - marks[0][0])

        def show(end: str) -> None:
            recent = f"{sum(returns) / len(returns):,.1f}" if returns else "-"
            left = round(max(0, total - run.step) / max(speed(), 1e-3))
            status = f"step {run.step:,}/{total:,} | return {recent} | {speed():,.0f} steps/s"
            status += f" | {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
            print(f"\r{status}\033[K" if terminal else status, end=end, flush=True)

        for step in steps:
            if step.metrics:
                metrics = {tag: float(value) for tag, value in step.metrics.items()}
                if bad := [f"{tag} is {value}" for tag, value in metrics.items() if not math.isfinite(value)]:
                    raise FloatingPointError(f"the loss is not finite ({', '.join(bad[:3])})")
                if run.step % LOG_EVERY == 0:
                    self.log(metrics | {"charts/SPS": speed()})
            if step.episode:
                returns.append(step.episode[0])
                self.append("episodes.csv", f"{run.step},{step.episode[0]!r},{step.episode[1]}\n".encode())
                self.log({"charts/episodic_return": step.episode[0], "charts/episodic_length": step.episode[1]})
            if self.stop_signal or run.finished:
                break
            now = time.monotonic()
            if now - marks[-1][0] >= 1:
                marks.append((now, run.step))
            if now - shown_at >= (0.5 if terminal else 60):
                show(end="" if terminal else "\n")
                shown_at = now
            if now - saved_at >= run.args.checkpoint_seconds:
                self.save()
                self.publish()
                saved_at = time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # Ctrl-C also ends a `| tee`, and that must not cost the checkpoint
            show(end="\n")
        self.save()
        self.publish()


def preset_name(env_id: str) -> str | None:
    name = re.sub(r"^.*:|-v\d+$", "", env_id)
    return name if name in PRESETS else None


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """The flags over the task's preset over the defaults."""
    env_id = tyro.cli(Args, args=argv, description=__doc__).env_id
    args = tyro.cli(Args, args=argv, default=Args(**PRESETS.get(preset_name(env_id) or "", {})))
    for names, rule, holds in RULES:
        for name in names.split():
            if not holds(getattr(args, name)):
                raise Refusal(f"--{name.replace('_', '-')} must be {rule}, not {getattr(args, name)}")
    return args


def execute(folder: RunFolder, steps: Iterable[Step]) -> None:
    """Take a run to its end, or to a checkpoint and an exit."""
    run, args = folder.run, folder.run.args
    if run.finished:
        folder.cleanup.close()
        print(f"The run in {folder.path} is already finished, at step {run.step:,}")
        return
    print(f"Run folder: {folder.path}" + (f" (resuming at step {run.step:,})" if run.step else ""))
    method = f"alpha {args.alpha:g}" + " corrected" * args.correction
    print(f"{args.env_id}, {method}, preset {preset_name(args.env_id) or 'default'}, on {args.device}")
    if args.compile:
        print("Compiling the update: up to a minute the first time, seconds after that", flush=True)
        speed_up(run)
    sys.stdout.flush()
    try:
        with folder.cleanup:
            folder.follow(steps)
    except (FloatingPointError, OSError) as error:
        step = run.step + isinstance(error, BadStep)  # a step in which the task failed has not been counted
        sys.exit(f"\nerror: at step {step}: {error}. The last good checkpoint stays in {folder.path}")
    if not run.finished:
        print(f"Stopped and saved. To go on, repeat the command with --run-dir {folder.path}", file=sys.stderr)
        sys.exit(128 + folder.stop_signal)
    print(f"Finished. The run is in {folder.path}")


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn what the user can mend into a message and an exit status."""
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    try:
        yield
    except (Refusal, FloatingPointError, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refusal) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def main(argv: Sequence[str] | None = None) -> None:
    with plain_errors():
        run = start(parse_args(argv))
        execute(RunFolder(run), train(run))


if __name__ == "__main__":
    main()
