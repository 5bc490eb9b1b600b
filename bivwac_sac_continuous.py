# /// script
# requires-python = ">=3.15"
# dependencies = [
#     "torch>=2.16", "gymnasium[mujoco]>=1.4", "numpy>=2.6", "tyro>=1.0", "tensorboard>=2.22", "tqdm>=4.70",
# ]
# ///
"""BiVWAC-SAC: Soft Actor-Critic whose critics weigh the bias of their residuals against the variance.

With residuals e = prediction - target over a minibatch, each critic minimises

    L = α · mean(e)² + (1 - α) · Var(e)

α = 0.5 is half the mean squared error, which is plain SAC. α = 0 is AVEC. Try:

    python bivwac_sac_continuous.py --env-id Ant-v4 --alpha 1e-4
    python bivwac_sac_continuous.py --env-id Hopper-v4 --alpha 0 --correction
    python bivwac_sac_continuous.py --env-id Pendulum-v1 --alpha 0.5 --learning-starts 1000 --total-timesteps 10000

The file, from the top:

    bivwac_loss, bivwac_correction   all that differs from plain SAC
    Args, PRESETS, RULES             the settings
    Actor, Critic, ReplayBuffer      the networks and their data
    Agent.update, Trainer.step       one gradient step; one environment step
    the runtime                      compilation, environments, checkpoints, the command line
"""

import ast
import contextlib
import copy
import ctypes
import errno
import fcntl
import hashlib
import importlib.util
import json
import math
import os
import random
import re
import signal
import statistics
import sys
import threading
import time
import uuid
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, TextIO

import gymnasium as gym
import numpy as np
import torch
import tyro
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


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
    """a Gymnasium environment with bounded continuous actions"""
    alpha: float = 1e-4
    """the weight of the squared bias in the critics' loss, in [0, 1): 0.5 is plain SAC, 0 is AVEC"""
    correction: bool = False
    """add the correction δ to the critics' values"""
    final_alpha: float | None = None
    """move α geometrically from --alpha to this value"""
    alpha_schedule_steps: int | None = None
    """the steps that this takes, after which α is constant (None: --total-timesteps)"""
    seed: int = 1
    """seeds the weights, the environments and all sampling"""
    total_timesteps: int = 1_000_000
    """transitions to train for, over all environments"""
    num_envs: int = 1
    """environments that step together"""
    learning_starts: int = 10_000
    """uniformly random transitions before the first update"""
    gradient_steps: int = 1
    """updates after each step of all environments"""
    buffer_size: int = 1_000_000
    """transitions that the replay buffer holds"""
    batch_size: int = 256
    """transitions per update"""
    gamma: float = 0.99
    """the discount factor"""
    tau: float = 0.005
    """how far the target critics move towards the critics in each update"""
    policy_lr: float = 3e-4
    """the actor's learning rate"""
    q_lr: float = 3e-4
    """the learning rate of the critics and of the temperature"""
    ent_coef: float = 1.0
    """the temperature T, which weighs entropy against reward; with --autotune, its initial value"""
    autotune: bool = True
    """learn the temperature"""
    hidden_size: int = 256
    """units in each of the two hidden layers"""
    preset: Literal["auto", "paper", "none"] = "auto"
    """paper: the paper's settings for the environment; none: the defaults shown here; auto: paper, unless much worse"""
    env_kwargs: str = "{}"
    """a JSON object of keyword arguments for gymnasium.make"""
    exp_name: str | None = None
    """names a variant, in the default directory name and in reports"""
    run_dir: str | None = None
    """where the run is stored; a directory with a checkpoint is resumed (None: a new directory under runs/)"""
    device: str = "auto"
    """a torch device such as cpu or cuda; auto takes a working CUDA GPU if there is one"""
    threads: int = 1
    """CPU threads for the updates"""
    compile: bool = True
    """compile the update into one graph"""
    checkpoint_seconds: float = 600.0
    """time between checkpoints, and so the most work that a crash can cost"""
    snapshot_frequency: int | None = None
    """keep the policy as snapshots/STEP.pt every this many steps"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "bivwac"
    """the project there"""
    wandb_entity: str | None = None
    """the team there (None: your default)"""


ALGORITHM = "sac"
PRESETS: dict[str, dict[str, Any]] = {"Humanoid": {"total_timesteps": 2_000_000}}
# Each rule is (fields, what they must be, the test). A field that is None is not tested.
RULES: list[tuple[str, str, Callable[[Any], object]]] = [
    ("gamma tau", "in [0, 1]", lambda x: 0 <= x <= 1),
    ("policy_lr q_lr", "positive and finite", lambda x: 0 < x < math.inf),
    ("ent_coef learning_starts checkpoint_seconds", "finite and not negative", lambda x: 0 <= x < math.inf),
    ("batch_size buffer_size", "in [2, 1e9] (one sample has no variance)", lambda x: 2 <= x <= 1e9),
    ("gradient_steps", "in [1, 10000]", lambda x: 1 <= x <= 10_000),
    ("alpha final_alpha", "in [0, 1)", lambda x: 0 <= x <= 1 - 2**-24),  # the last float32 below 1
    ("total_timesteps alpha_schedule_steps snapshot_frequency", "at least 1", lambda x: x >= 1),
    ("hidden_size", "in [1, 16384]", lambda x: 1 <= x <= 16384),
    ("num_envs", "in [1, 1024]", lambda x: 1 <= x <= 1024),
    ("threads", "in [1, 256]", lambda x: 1 <= x <= 256),
    ("seed", "in [0, 2**63)", lambda x: 0 <= x < 2**63),
    ("env_id", "Name-v0 or module:Name-v0", lambda x: re.fullmatch(r"(\w[\w.]*:)?[^:]+", x)),
    ("exp_name", "1 to 100 bytes of printable text", lambda x: x.isprintable() and 1 <= len(x.encode()) <= 100),
]


def get_preset(env_id: str, preset: str) -> dict[str, Any]:
    name = re.sub(r"^.*:|-v\d+$", "", env_id)
    return {} if preset == "none" else PRESETS.get(name, {})


def compute_alpha(args: Args, step: int) -> float:
    """The geometric schedule from `alpha` to `final_alpha`."""
    assert args.final_alpha and args.alpha_schedule_steps
    return args.alpha * (args.final_alpha / args.alpha) ** min(1, step / args.alpha_schedule_steps)


def build_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    """`Linear` computes what nn.Linear does, a few percent faster. Any module can replace it."""
    return nn.Sequential(
        Linear(input_size, hidden_size),
        nn.ReLU(),
        Linear(hidden_size, hidden_size),
        nn.ReLU(),
        Linear(hidden_size, output_size),
    )


class Adam(nn.Module):
    """Adam (Kingma and Ba, 2015). It is written out because torch.optim.Adam would break the compiled graph."""

    def __init__(self, params: Iterable[Tensor], lr: float, eps: float) -> None:
        super().__init__()
        self.params, self.eps = list(params), eps
        self.learning_rate = nn.Buffer(torch.tensor(lr))
        self.bias_correction1 = nn.Buffer(torch.zeros(()))  # 1 - β₁ᵗ
        self.bias_correction2 = nn.Buffer(torch.zeros(()))  # 1 - β₂ᵗ
        for index, param in enumerate(self.params):
            self.register_buffer(f"exp_avg{index}", torch.zeros_like(param))
            self.register_buffer(f"exp_avg_sq{index}", torch.zeros_like(param))

    @property
    def lr(self) -> float:
        return self.learning_rate.item()

    @lr.setter
    def lr(self, value: float) -> None:
        self.learning_rate.fill_(value)  # a tensor, so a new value needs no new graph

    @torch.no_grad()
    def step(self, grads: Sequence[Tensor]) -> None:
        self.bias_correction1.add_(0.1 * (1 - self.bias_correction1))  # β₁ = 0.9
        self.bias_correction2.add_(0.001 * (1 - self.bias_correction2))  # β₂ = 0.999
        step_size = self.learning_rate / self.bias_correction1
        std_scale = self.bias_correction2.rsqrt()
        for index, (param, grad) in enumerate(zip(self.params, grads, strict=True)):
            exp_avg = getattr(self, f"exp_avg{index}").lerp_(grad, 0.1)
            exp_avg_sq = getattr(self, f"exp_avg_sq{index}").lerp_(grad * grad, 0.001)
            param.addcdiv_(exp_avg * step_size, exp_avg_sq.sqrt().mul_(std_scale).add_(self.eps), value=-1)

    def minimize(self, loss: Tensor) -> None:
        self.step(torch.autograd.grad(loss, self.params))


class Actor(nn.Module):
    """A Gaussian policy, squashed into [-1, 1] by tanh."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.args = args
        self.net = build_mlp(obs_dim, args.hidden_size, 2 * action_dim)

    def forward(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Turn standard normal noise [n, action_dim] into actions, and return their log-probabilities [n] too."""
        mean, log_std = self.net(obs).chunk(2, dim=-1)
        log_std = log_std.clamp(-20, 2)
        action = (mean + log_std.exp() * noise).tanh()  # reparameterised: the gradient flows through the sample
        log_prob = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        log_prob = log_prob - (1 - action**2 + 1e-6).log()  # the change of variables through tanh
        return action, log_prob.sum(-1)


def convert_action(action: Any, low: Any, high: Any, args: Args) -> Any:
    """Rescale an action to the environment's bounds. Everywhere else it lies in [-1, 1]."""
    return (low + (action + 1) / 2 * (high - low)).clip(low, high)


class Policy(nn.Module):
    """The actor as policy.pt deploys it: from raw observations to the environment's actions."""

    def __init__(self, args: Args, actor: Actor, state: dict[str, Tensor]) -> None:
        super().__init__()
        self.args, self.actor = args, actor
        self.action_low, self.action_high = nn.Buffer(state.pop("action_low")), nn.Buffer(state.pop("action_high"))
        actor.load_state_dict(state, assign=True)

    def forward(self, obs: Tensor, noise: Tensor) -> Tensor:
        action, _ = self.actor(obs.float(), noise)
        return convert_action(action, self.action_low, self.action_high, self.args)


class Batch(NamedTuple):
    obs: Tensor  # [n, obs_dim]
    action: Tensor  # [n, action_dim]
    next_obs: Tensor  # after a truncation, the episode's true last observation
    reward: Tensor  # [n]
    terminated: Tensor  # 1 after a termination; 0 after a truncation, which therefore bootstraps


class Critic(nn.Module):
    """Twin Q-networks, with their target networks, their optimiser, their α and their corrections."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.args = args
        self.nets = nn.ModuleList(build_mlp(obs_dim + action_dim, args.hidden_size, 1) for _ in range(2))
        self.target_nets = copy.deepcopy(self.nets).requires_grad_(False)
        self.optimizer = Adam(self.nets.parameters(), args.q_lr, eps=1e-8)
        self.alpha = nn.Buffer(torch.tensor(args.alpha, dtype=torch.float32))  # a tensor: a new α needs no new graph
        self.is_corrected = nn.Buffer(torch.tensor(args.correction), persistent=False)  # likewise
        self.correction = nn.Buffer(torch.zeros(2, 1))  # δ of each twin; it stays 0 without --correction
        self.target_correction = nn.Buffer(torch.zeros(2, 1))

    @staticmethod
    def compute_q(nets: nn.ModuleList, obs: Tensor, action: Tensor) -> Tensor:
        return torch.stack([call_on_concatenation(net, obs, action).squeeze(-1) for net in nets])  # [2, n]

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """The value that the actor maximises: the lower twin, which limits overestimation."""
        q1, q2 = self.compute_q(self.nets, obs, action) + self.correction
        return torch.minimum(q1, q2)

    @torch.no_grad()
    def compute_td_target(self, batch: Batch, next_action: Tensor, next_bonus: Tensor) -> Tensor:
        """r + γ·(Q(s', a') + bonus), where the entropy bonus is -T·log π(a' | s')."""
        q1, q2 = self.compute_q(self.target_nets, batch.next_obs, next_action) + self.target_correction
        next_q = torch.minimum(q1, q2)
        return batch.reward + self.args.gamma * (1 - batch.terminated) * (next_q + next_bonus)

    def update(self, batch: Batch, next_action: Tensor, next_bonus: Tensor) -> dict[str, Tensor]:
        q = self.compute_q(self.nets, batch.obs, batch.action)
        td_target = self.compute_td_target(batch, next_action, next_bonus).expand_as(q)
        loss = bivwac_loss(q, td_target, self.alpha)  # plain SAC has half the MSE here, and is otherwise the same
        self.optimizer.minimize(loss.sum())

        with torch.no_grad():
            correction = bivwac_correction(q, td_target, self.alpha).unsqueeze(-1)
            self.correction.copy_(torch.where(self.is_corrected, correction, 0))
            # Polyak averaging, of δ too: the target is a slow copy of the corrected critic.
            self.target_correction.lerp_(self.correction, self.args.tau)
            for target, param in zip(self.target_nets.parameters(), self.nets.parameters(), strict=True):
                target.lerp_(param, self.args.tau)
            return {
                "losses/qf_loss": loss.sum(),
                "losses/qf1_loss": loss[0].clone(),
                "losses/qf2_loss": loss[1].clone(),
                "losses/qf1_values": q[0].mean(),
                "losses/qf2_values": q[1].mean(),
                "critic/residual_mean": (q - td_target).mean(),
                "critic/residual_variance": (q - td_target).var(-1, correction=0).mean(),
                "critic/correction": self.correction.mean(),
            }


class ReplayBuffer:
    """A ring buffer with one transition in each row."""

    def __init__(self, capacity: int, obs_dim: int, action_dim: int) -> None:
        self.widths = [obs_dim, action_dim, obs_dim, 2]
        self.rows = np.empty((capacity, sum(self.widths)), np.float32)
        self.added_count = 0

    def __len__(self) -> int:
        return min(self.added_count, len(self.rows))

    def add(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray, reward: float, terminated: bool) -> None:
        self.rows[self.added_count % len(self.rows)] = np.concatenate([obs, action, next_obs, [reward, terminated]])
        self.added_count += 1

    def get_batch(self, indices: np.ndarray, device: str) -> Batch:
        rows = torch.from_numpy(self.rows).index_select(0, torch.as_tensor(indices)).to(device)
        obs, action, next_obs, scalars = rows.split_with_sizes(self.widths, dim=1)
        return Batch(obs, action, next_obs, *scalars.unbind(1))

    def state_dict(self) -> dict[str, Any]:
        return {"chunks": np.array_split(self.rows[: len(self)], 64), "added_count": self.added_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added_count, start = state["added_count"], 0
        while state["chunks"]:  # each chunk is freed once copied, so the buffer is never in memory twice
            chunk = np.asarray(state["chunks"].pop(0))
            self.rows[start : start + len(chunk)] = chunk
            start += len(chunk)


class Agent(nn.Module):
    """Soft Actor-Critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.args = args
        self.actor = Actor(args, obs_dim, action_dim)
        self.critic = Critic(args, obs_dim, action_dim)
        log_ent_coef = math.log(args.ent_coef) if args.ent_coef else -1e3  # finite, yet its exponential is 0
        self.log_ent_coef = nn.Parameter(torch.tensor(log_ent_coef))
        self.target_entropy = -action_dim
        self.actor_optimizer = Adam(self.actor.parameters(), args.policy_lr, eps=1e-8)
        self.ent_coef_optimizer = Adam([self.log_ent_coef], args.q_lr, eps=1e-8)

    def update(self, batch: Batch, noise: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """One gradient step of every network. The noise [2, n, action_dim] is an input, so nothing here is random."""
        action, log_prob = self.actor(batch.obs, noise[0])
        ent_coef = self.log_ent_coef.detach().exp()
        metrics = {"losses/ent_coef": ent_coef}

        # Temperature: raise it while the policy's entropy is below the target.
        if self.args.autotune:
            ent_coef_loss = -self.log_ent_coef * (log_prob.detach() + self.target_entropy).mean()
            self.ent_coef_optimizer.minimize(ent_coef_loss)
            metrics["losses/ent_coef_loss"] = ent_coef_loss.detach()

        # Critics: move towards the soft Bellman target.
        with torch.no_grad():
            next_action, next_log_prob = self.actor(batch.next_obs, noise[1])
            next_bonus = -ent_coef * next_log_prob
        metrics |= self.critic.update(batch, next_action, next_bonus)

        # Actor: maximise the updated critics' value plus entropy.
        actor_loss = (ent_coef * log_prob - self.critic(batch.obs, action)).mean()
        self.actor_optimizer.minimize(actor_loss)
        metrics["losses/actor_loss"] = actor_loss.detach()
        return metrics, next_action, next_bonus


class StepResult(NamedTuple):
    episodes: Sequence[tuple[float, int] | None]  # for each environment, the return and length of a finished episode
    metrics: dict[str, Tensor]  # of the last update, if there was one
    critic_inputs: list[tuple[Batch, Tensor, Tensor]]  # the arguments of each `Critic.update`, for the critic study


class Trainer:
    """All the state that training changes, and so all that a checkpoint holds."""

    def __init__(self, args: Args, envs: list["ReplayableEnv"]) -> None:
        obs_dim, self.action_dim = envs[0].obs_dim, envs[0].action_dim
        self.args, self.envs, self.global_step = args, envs, 0
        self.rng = np.random.default_rng([args.seed, 1])  # independent of the environment's, which has the bare seed
        self.agent = Agent(args, obs_dim, self.action_dim).to(args.device)
        self.update_agent = compile_function(self.agent.update, args)
        self.run_actor = ActorRunner(args.device, uses_numpy=args.num_envs == 1)  # calls `Actor.forward` on arrays
        capacity = min(args.buffer_size, args.total_timesteps + args.num_envs - 1)
        self.buffer = ReplayBuffer(capacity, obs_dim, self.action_dim)

    @property
    def is_finished(self) -> bool:
        return self.global_step >= self.args.total_timesteps

    def step(self) -> StepResult:
        """Act, store the transitions, and update."""
        obs = stack_obs(self.envs)
        episodes = self.step_and_store(obs, self.select_action(obs))
        if self.global_step <= self.args.learning_starts:
            return StepResult(episodes, {}, [])

        if self.args.final_alpha:
            self.agent.critic.alpha.fill_(compute_alpha(self.args, self.global_step))
        critic_inputs = []
        for _ in range(self.args.gradient_steps):
            batch, noise = self.sample_batch()
            metrics, next_action, next_bonus = self.update_agent(batch, noise)
            critic_inputs.append((batch, next_action, next_bonus))
        return StepResult(episodes, metrics, critic_inputs)

    def select_action(self, obs: np.ndarray) -> np.ndarray:
        if self.global_step < self.args.learning_starts:
            return self.rng.uniform(-1, 1, (len(obs), self.action_dim)).astype(np.float32)
        action, _ = self.run_actor(self.agent.actor, obs.astype(np.float32), self.sample_noise(len(obs)))
        return np.asarray(action)

    def step_and_store(self, obs: np.ndarray, action: np.ndarray) -> Sequence[tuple[float, int] | None]:
        next_obs, rewards, terminated, episodes = step_envs(self.envs, action)
        for transition in zip(obs, action, next_obs, rewards, terminated, strict=True):
            self.buffer.add(*transition)
        self.global_step += len(self.envs)
        return episodes

    def sample_batch(self) -> tuple[Batch, Tensor]:
        indices = self.rng.integers(len(self.buffer), size=self.args.batch_size)
        noise = torch.as_tensor(self.sample_noise(2, self.args.batch_size), device=self.args.device)
        return self.buffer.get_batch(indices, self.args.device), noise

    def sample_noise(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal((*shape, self.action_dim), np.float32)

    def state_dict(self) -> dict[str, Any]:
        """The step, and the state of every attribute that is a module, optimiser, generator, buffer or environment."""
        return {"step": self.global_step} | save_components(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.global_step = state["step"]
        if state["buffer"] is None and not self.is_finished:
            raise ConfigurationError("the run's replay buffer was dropped, so it cannot be extended")
        load_components(self, state)

    def export_policy(self) -> dict[str, Any]:
        """The state of a `Policy`."""
        return self.agent.actor.state_dict() | {"action_low": self.envs[0].low, "action_high": self.envs[0].high}


# ======================================================================================================================
# The algorithm ends here. The runtime follows: first what depends on the algorithm, then what all scripts share.
# ======================================================================================================================

AUTO_DEVICE = "cuda"  # what --device auto takes where there is a GPU
LOG_INTERVAL = 100  # steps between two logged updates


def get_matmul_size(args: Args) -> int:
    return args.batch_size * args.hidden_size**2


class Linear(nn.Linear):
    """nn.Linear, arranged for speed: the compiler fuses its bias, and all of a one-output layer, into other loops."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)
        if out_features >= in_features:  # a matmul is fastest with the weight's longer side contiguous in memory
            self.weight.data = self.weight.data.T.contiguous().T

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return super().forward(x)
        if self.out_features == 1:
            return (x * self.weight[0]).sum(-1, keepdim=True) + self.bias
        return x @ self.weight.T + self.bias


def call_on_concatenation(net: Any, obs: Tensor, action: Tensor) -> Tensor:
    """net(cat(obs, action)). A plain first layer is applied in halves, which saves the unused gradient for `obs`."""
    is_plain = type(net) is nn.Sequential and type(net[0]) is Linear and net[0].bias is not None and not has_hooks(net)
    if is_plain and action.requires_grad:
        obs_weight, action_weight = net[0].weight.split([obs.shape[-1], action.shape[-1]], dim=1)
        return net[1:](obs @ obs_weight.T + action @ action_weight.T + net[0].bias)
    return net(torch.cat([obs, action], dim=-1))


def resolve_args(args: Args, action_space: Any) -> Args:
    if max(-action_space.low.min(), action_space.high.max()) > 1e30:
        raise ConfigurationError(f"{args.env_id} has unbounded actions, which tanh cannot span. Bound them, or use PPO")
    if args.autotune and args.ent_coef == 0:
        raise ConfigurationError("--ent-coef 0 needs --no-autotune: the temperature is learned as a logarithm")
    return args


class NumpyTensor(np.ndarray):
    """An array with the tensor methods that the unedited `Actor.forward` calls."""

    clamp = np.ndarray.clip

    def chunk(self, count: int, dim: int) -> list[np.ndarray]:
        return np.split(self, count, dim)

    def exp(self) -> np.ndarray:
        return np.exp(self)

    def log(self) -> np.ndarray:
        return np.log(self)

    def tanh(self) -> np.ndarray:
        return np.tanh(self)


class NumpyActor(NamedTuple):
    """The `self` with which `ActorRunner` calls `Actor.forward` on arrays. Using any other attribute raises."""

    net: Callable[[np.ndarray], np.ndarray]


def build_numpy_actor(actor: Actor) -> NumpyActor:
    net = convert_to_numpy(actor.net)
    return NumpyActor(lambda obs: net(obs).view(NumpyTensor))


# From here on, the SAC, PPO and TRPO scripts are identical.

FORMAT = 2  # of the run directory
FORMAT_1_EVENTS = "events.out.tfevents.bivwac"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class ConfigurationError(Exception):
    """Invalid input. The command prints the message and exits with status 2."""


class TrainingError(Exception):
    """A non-finite value or a failed write. The command prints the message and exits with status 1."""


def summarize_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def hash_source(source: bytes) -> str:
    """The SHA-256 of Python source without its comments, docstrings and formatting."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value = ast.Name("")  # the docstring becomes an empty line
    return hashlib.sha256("\n".join(filter(str.strip, ast.unparse(tree).splitlines())).encode()).hexdigest()


SCRIPT_SHA256 = hash_source(Path(__file__).read_bytes())


def has_hooks(module: nn.Module) -> bool:
    return any(part._forward_pre_hooks or part._forward_hooks or part._backward_hooks for part in module.modules())


def convert_to_numpy(net: nn.Sequential) -> Callable[[np.ndarray], np.ndarray]:
    """A network as a NumPy function that shares its parameters' memory. An unknown layer raises KeyError."""

    def convert_layer(layer: Any) -> Any:
        if type(layer) in (Linear, nn.Linear):
            weight, bias = layer.weight.detach().numpy().T, layer.bias.detach().numpy()[None]
            return lambda x: x.dot(weight) + bias
        return {nn.Tanh: np.tanh, nn.ReLU: lambda x: np.maximum(x, 0)}[type(layer)]

    def apply_layers(x: np.ndarray) -> np.ndarray:
        for layer in layers:
            x = layer(x)
        return x

    layers = [convert_layer(layer) for layer in net]
    return apply_layers


class ActorRunner:
    """Calls an actor on arrays. For one observation, NumPy runs `Actor.forward` several times as fast as torch.

    It switches to torch permanently if `forward` raises on arrays, or differs from torch in a periodic comparison.
    """

    def __init__(self, device: str, uses_numpy: bool) -> None:
        self.device, self.uses_numpy = device, uses_numpy and device == "cpu"
        self.signature: list[object] = []
        self.call_count = 0

    def __call__(self, actor: Any, obs: np.ndarray, noise: np.ndarray, is_unchanged: bool = False) -> Any:
        """`is_unchanged` promises that the actor has the same layers as in the previous call."""
        if self.uses_numpy:
            try:
                signature = self.signature if is_unchanged and self.signature else self.get_signature(actor)
                if signature != self.signature or self.call_count % 1000 == 0:
                    self.signature, self.numpy_actor = signature, build_numpy_actor(actor)
                    self.validate(actor, obs, noise)
                self.call_count += 1
                return type(actor).forward(self.numpy_actor, obs, noise)
            except Exception:
                self.uses_numpy = False
        return self.run_torch(actor, obs, noise)

    @staticmethod
    def get_signature(actor: Any) -> list[object]:
        """Changes when a layer or a parameter's memory is replaced. `parameters()` would take longer than acting."""
        modules = actor, *actor._modules["net"]._modules.values()
        return [modules, [param.data_ptr() for module in modules for param in module._parameters.values()]]

    def validate(self, actor: Any, obs: np.ndarray, noise: np.ndarray) -> None:
        if has_hooks(actor) or type(actor.net) is not nn.Sequential:
            raise NotImplementedError(actor)
        with isolate_global_rngs():
            actual, expected = type(actor).forward(self.numpy_actor, obs, noise), self.run_torch(actor, obs, noise)
        np.testing.assert_allclose(tree_leaves(actual)[0], tree_leaves(expected)[0], rtol=1e-3, atol=1e-3)

    @torch.no_grad()
    def run_torch(self, actor: Actor, obs: np.ndarray, noise: np.ndarray) -> Any:
        outputs = actor(torch.as_tensor(obs, device=self.device), torch.as_tensor(noise, device=self.device))
        return tree_map_only(Tensor, lambda output: output.numpy(force=True), outputs)


def compile_function(function: Callable[..., Any], args: Args) -> Callable[..., Any]:
    return CompiledFunction(function, args.device.startswith("cuda")) if args.compile else function


class CompiledFunction:
    """torch.compile as one graph, whose guards detect changed Python state, or the eager function once that fails."""

    def __init__(self, function: Callable[..., Any], on_cuda: bool) -> None:
        options: dict[str, Any] = {"triton.cudagraphs": True} if on_cuda else {"cpp_wrapper": True}
        options |= {"fallback_random": True, "deterministic": True}  # eager mode's random numbers; exact resumes
        options |= {"pattern_matcher": False, "size_asserts": False, "compile_threads": 1}  # faster on small graphs
        self.compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
        torch._dynamo.config.trace_autograd_ops = True  # lets torch.autograd.grad into the graph
        torch._dynamo.config.trace_numpy = False  # traced, np.random would draw from torch's generator
        torch._dynamo.config.recompile_limit = 4
        self.function, self.on_cuda, self.is_first_call = function, on_cuda, True
        self.eager_reason, self.retries_on_resume = "", False

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        if self.is_first_call:
            self.is_first_call = False
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # inherited, so Ctrl-C cannot kill the C++ compiler
            try:
                return self(*inputs, **keywords)
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if not self.eager_reason:
            try:
                outputs = self.compiled(*inputs, **keywords)
                return tree_map_only(Tensor, torch.clone, outputs) if self.on_cuda else outputs  # a replay reuses them
            except torch._dynamo.exc.FailOnRecompileLimitHit:
                self.switch_to_eager("it reads a Python value that keeps changing; keep that value in a tensor")
            except Exception as error:  # compilation fails before the graph changes any state
                self.switch_to_eager(summarize_error(error))
                self.retries_on_resume = isinstance(error, torch._dynamo.exc.BackendCompilerFailed)
        return self.function(*inputs, **keywords)

    def switch_to_eager(self, reason: str) -> None:
        self.eager_reason = reason
        print(f"Cannot compile {self.function.__qualname__}, so it runs in eager mode: {reason}", file=sys.stderr)

    def state_dict(self) -> dict[str, str]:
        return {} if self.retries_on_resume else {SCRIPT_SHA256: self.eager_reason}

    def load_state_dict(self, state: dict[str, str]) -> None:
        if reason := state.get(SCRIPT_SHA256):  # the two modes round differently, so an exact resume stays eager
            self.switch_to_eager(reason)


def configure_torch(args: Args) -> None:
    torch.set_flush_denormal(True)  # Adam's moments of dead units decay into denormals, which are slow
    torch.set_num_threads(args.threads)
    # On AMD with AVX-512, oneDNN's large matmuls are twice as fast as MKL's. Torch calls it only if allowed to round
    # to bfloat16, which oneDNN does on AMX units alone. The probe withdraws the permission if any bit is lost.
    if get_matmul_size(args) >= 2**21 and "AMD" in torch.cpu.get_capabilities()["cpu_name"]:
        matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        matmul.fp32_precision = "bf16"
        probe = torch.full((256, 256), 1 + 2**-23)
        if not torch.equal(probe @ torch.eye(256), probe):
            matmul.fp32_precision = "ieee"


def select_device(name: str) -> str:
    device = name if name != "auto" else AUTO_DEVICE if torch.cuda.is_available() else "cpu"
    try:
        torch.ones(2, device=device).sum().item()  # a visible GPU may be unable to run this build's kernels
    except Exception as error:
        if name != "auto":
            raise ConfigurationError(f"--device {name} is not available: {summarize_error(error)}") from error
        print(f"Using the CPU, because {device} cannot run a kernel: {summarize_error(error)}", file=sys.stderr)
        return "cpu"
    return device


def get_state(component: Any) -> Any:
    """The state of a random generator, or of an object that has `state_dict`."""
    if isinstance(component, np.random.Generator):
        return component.bit_generator.state
    if isinstance(component, np.random.RandomState | torch.Generator):
        return component.get_state()
    return component.getstate() if isinstance(component, random.Random) else component.state_dict()


def set_state(component: Any, state: Any) -> None:
    if isinstance(component, np.random.Generator):
        component.bit_generator.state = state
    elif isinstance(component, np.random.RandomState | torch.Generator):
        component.set_state(state)
    elif isinstance(component, random.Random):
        component.setstate(state)
    else:
        component.load_state_dict(state)


def find_components(owner: object) -> dict[str, Any]:
    """The attributes of `owner` that have state, and the optimisers and generators that its modules hold."""
    generator_types = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
    components = {}
    for name, attribute in vars(owner).items():
        for index, value in enumerate(tree_leaves(attribute)):  # looks into lists and dicts
            key = name if value is attribute else f"{name}.{index}"
            if name != "_modules" and (isinstance(value, generator_types) or hasattr(value, "load_state_dict")):
                components[key] = value  # a submodule is left out, because its parent's state includes it
            if isinstance(value, nn.Module):
                components |= {f"{key}.{path}": nested for path, nested in find_components(value).items()}
    return components


def save_components(owner: object) -> dict[str, Any]:
    return {name: get_state(component) for name, component in find_components(owner).items()}


def load_components(owner: object, state: dict[str, Any]) -> None:
    for name, component in find_components(owner).items():
        if state.get(name) is not None:
            set_state(component, state[name])


def get_global_rng_states() -> list[Any]:
    torch_states = [rng.get_state() for rng in (torch.default_generator, *torch.cuda.default_generators)]
    return [random.getstate(), np.random.get_state(), *torch_states]


def set_global_rng_states(states: list[Any]) -> None:
    torch_setters = [rng.set_state for rng in (torch.default_generator, *torch.cuda.default_generators)]
    setters: list[Any] = [random.setstate, np.random.set_state, *torch_setters]
    for setter, state in zip(setters, states, strict=False):
        setter(state)


def seed_global_rngs(seed: int) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    for rng in (torch.default_generator, *torch.cuda.default_generators):
        rng.manual_seed(seed)


@contextlib.contextmanager
def isolate_global_rngs() -> Iterator[None]:
    """The block gets fixed random numbers, and training's streams do not advance."""
    with contextlib.ExitStack() as stack:
        stack.callback(set_global_rng_states, get_global_rng_states())
        seed_global_rngs(0)
        yield


def make_env(args: Args, **options: Any) -> gym.Env:
    if "mujoco" in sys.modules or "mujoco" in str(gym.registry.get(args.env_id)):
        import mujoco  # by default it writes a log file, if only to say that HalfCheetah's model is dated

        mujoco.set_mju_user_warning(lambda text: "settotalmass" in text or print("MuJoCo:", text, file=sys.stderr))
    try:
        with warnings.catch_warnings(record=True):  # drops the advice to leave v4, which the paper uses
            env = gym.make(args.env_id, **{"disable_env_checker": True} | json.loads(args.env_kwargs) | options)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and " argument" not in str(error):  # not caused by --env-kwargs
            raise
        raise ConfigurationError(f"cannot make the environment {args.env_id}: {summarize_error(error)}") from error
    # MuJoCo's profiler takes up to a fifth of the simulator's time, and only this private symbol turns it off.
    with contextlib.suppress(KeyError, AttributeError, OSError, ValueError):
        ctypes.c_void_p.in_dll(ctypes.CDLL(sys.modules["mujoco"]._functions.__file__), "mjcb_time").value = None
    return env


def has_image(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return any(map(has_image, space.values() if isinstance(space, gym.spaces.Dict) else space))
    return len(space.shape or ()) >= (2 if space.dtype == np.uint8 else 3)


def validate_env(args: Args) -> gym.Space:
    """Reject unsupported spaces and the old Gym API, on an instance of its own. Return the action space."""
    old_api = f"{args.env_id} must follow the Gymnasium API: reset(seed, options) returns 2 values, and step returns 5"
    with make_env(args) as env:
        actions, space = env.action_space, env.observation_space
        if not isinstance(actions, gym.spaces.Box) or actions.low.dtype.kind != "f":
            raise ConfigurationError(f"{args.env_id} has actions in {actions}; Discrete actions are not supported")
        if has_image(space) or not space.is_np_flattenable:
            raise ConfigurationError(f"{args.env_id} has image or variable-size observations, not vectors")
        try:
            result = env.reset(seed=args.seed)
            next_obs, _, _, _, _ = env.step(np.zeros_like(actions.low).clip(actions.low, actions.high))
        except (TypeError, ValueError) as error:
            if re.search(r"expected 5, got 4|keyword argument '(seed|options)'", str(error)):
                raise ConfigurationError(old_api) from error
            raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise ConfigurationError(old_api)
    for obs in (result[0], next_obs):
        if (size := len(gym.spaces.flatten(space, obs))) != gym.spaces.flatdim(space):
            actual, expected = np.shape(obs) or (size,), space.shape or (gym.spaces.flatdim(space),)
            raise ConfigurationError(f"{args.env_id} returns observations of shape {actual}, but declares {expected}")
    return actions


class ReplayableEnv:
    """An environment with flat arrays that resets itself, and that a resume returns to the middle of an episode."""

    def __init__(self, env: gym.Env, args: Args, seed: int) -> None:
        self.env, self.args, self.space = env, args, env.observation_space
        self.is_box = isinstance(self.space, gym.spaces.Box)
        box: Any = env.action_space
        self.low, self.high, self.action_shape = box.low.flatten(), box.high.flatten(), box.shape
        self.obs_dim, self.action_dim = gym.spaces.flatdim(self.space), len(self.low)
        env.reset(seed=seed)
        self.reset()

    def reset(self) -> None:
        # On a deterministic simulator, these generator states and the actions since determine the whole episode.
        self.reset_state = {"rng": get_state(self.env.np_random), "global_rngs": get_global_rng_states()}
        self.actions, self.episode_return, self.episode_length = bytearray(), 0.0, 0
        self.obs = self.validate_transition(self.env.reset()[0], reward=0.0)

    def validate_transition(self, obs: Any, reward: float) -> np.ndarray:
        """Return a flat copy of `obs`, since some environments reuse their array."""
        obs = np.array(obs if self.is_box else gym.spaces.flatten(self.space, obs), np.float64).ravel()
        if not (obs.dot(obs) < 3e38**2 and abs(reward) < 3e38):  # false for NaN, and past float32's range
            quantity = "observation" if abs(reward) < 3e38 else "reward"
            raise TrainingError(f"the environment returned a non-finite {quantity}")
        return obs

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, tuple[float, int] | None]:
        """Return the next observation, the reward, `terminated`, and the return and length of a finished episode."""
        action = np.asarray(action, np.float32)
        self.actions += action.tobytes()
        env_action = convert_action(action, self.low, self.high, self.args).astype(self.low.dtype, copy=False)
        obs, raw_reward, terminated, truncated, _ = self.env.step(env_action.reshape(self.action_shape))
        reward = float(raw_reward if isinstance(raw_reward, float) else np.asarray(raw_reward).item())
        self.obs = next_obs = self.validate_transition(obs, reward)
        self.episode_return += reward
        self.episode_length += 1
        episode = (self.episode_return, self.episode_length) if terminated or truncated else None
        if episode:
            self.reset()
        return next_obs, reward, bool(terminated), episode

    def state_dict(self) -> dict[str, Any]:
        outcome = [self.episode_return, self.episode_length, *self.obs.tolist()]
        return self.reset_state | {"actions": np.frombuffer(self.actions, np.float32).copy(), "outcome": outcome}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state(self.env.np_random, state["rng"])
        set_global_rng_states(state["global_rngs"])
        self.reset()
        for action in np.asarray(state["actions"]).reshape(-1, self.action_dim):
            self.step(action)
        if self.state_dict()["outcome"] != state["outcome"]:
            print(f"{self.args.env_id} does not replay exactly, so the run continues from a fresh episode")
            self.reset()


def stack_obs(envs: list[ReplayableEnv]) -> np.ndarray:
    """The observations to act on, [env, obs_dim]. After an episode's end, that is the next episode's first."""
    return np.array([env.obs for env in envs])


def step_envs(envs: list[ReplayableEnv], actions: np.ndarray) -> tuple[np.ndarray, Any, Any, Any]:
    """Return the results of `ReplayableEnv.step`, each with one entry per environment."""
    results = [env.step(actions[index]) for index, env in enumerate(envs)]
    next_obs, rewards, terminated, episodes = zip(*results, strict=True)
    return np.array(next_obs), rewards, terminated, episodes


@contextlib.contextmanager
def open_trainer(args: Args) -> Iterator[Trainer]:
    """Configure the process and build a trainer. Its environments are closed when the block ends."""
    args = replace(args, device=select_device(args.device))
    configure_torch(args)
    args = resolve_args(args, validate_env(args))
    seed_global_rngs(args.seed)
    # The stride is 2³² over the golden ratio: runs whose seeds differ by less than 1e6 share no environment's seed.
    seeds = [args.seed, *((args.seed + index * 2654435769) % 2**32 for index in range(1, args.num_envs))]
    with contextlib.ExitStack() as stack:
        envs = [ReplayableEnv(stack.enter_context(make_env(args)), args, seed) for seed in seeds]
        try:
            trainer = Trainer(args, envs)
        except MemoryError as error:
            raise ConfigurationError(f"reduce --buffer-size, --num-steps or --num-envs: {error}") from error
        yield trainer


def write_file(path: Path, content: bytes | dict[str, Any]) -> None:
    """Write bytes, or a dictionary through torch.save. The replacement is atomic, so a crash keeps the old file."""
    temporary_path = path.with_name(f"{path.name}.tmp")
    try:
        with temporary_path.open("wb") as file:
            if isinstance(content, bytes):
                file.write(content)
            else:  # weights_only=True cannot load NumPy's types
                torch.save(tree_map_only((np.ndarray, np.generic), torch.as_tensor, content), file)
            file.flush()
            os.fsync(file.fileno())
        if isinstance(content, dict) and (types := get_unsafe_globals_in_checkpoint(temporary_path)):
            raise RuntimeError(f"a resume could not load its {types[0]}; use tensors, numbers, lists and dicts")
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps a failed write in a RuntimeError
        temporary_path.unlink(missing_ok=True)
        raise TrainingError(f"cannot write {path}: {error.__context__ or error}") from error


def read_file(path: Path, key: str, mmap: bool = False) -> dict[str, Any]:
    """Load a checkpoint or a policy of this algorithm that has `key`. Loading runs no code."""
    try:
        with zipfile.ZipFile(path) as archive:
            if not mmap and archive.testzip():  # torch.load skips the checksums
                raise zipfile.BadZipFile("wrong checksum")
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        algorithm, version, _ = saved["config"]["algorithm"], saved["config"]["format"], saved[key]
    except Exception as error:
        raise ConfigurationError(f"cannot load {path}: {summarize_error(error)}") from error
    if algorithm != ALGORITHM or version not in (1, FORMAT):
        raise ConfigurationError(f"{path} has algorithm {algorithm}, format {version}, not {ALGORITHM}, 1 to {FORMAT}")
    return saved


def migrate_format_1(state: dict[str, Any], config: dict[str, Any]) -> None:
    """Convert the state in a format-1 checkpoint, in place."""
    names = {"mean": "exp_avg", "square": "exp_avg_sq"}
    names |= {"mean_of_one": "bias_correction1", "square_of_one": "bias_correction2"}
    for module in (state["agent"], state.get("shadows", {})):
        for match in filter(None, [re.fullmatch(r"(.*optimizer\.)(\D+)(\d*)", key) for key in module]):
            prefix, name, index = match.groups()
            module[prefix + names[name] + index] = module.pop(match.string)
            lr = config.get("learning_rate") or config["policy_lr" if prefix == "actor_optimizer." else "q_lr"]
            module[f"{prefix}learning_rate"] = torch.tensor(lr)
    state["envs.0"], state["global_rngs"] = state["task"] | {"global_rngs": []}, []
    if state.get("buffer") is not None:
        state["buffer"] = {"chunks": state["buffer"], "added_count": state["step"]}
    if "rollout" in state:
        obs_dim, rows = len(state["task"]["outcome"]) - 2, state["rollout"].unsqueeze(1)
        state["rollout"] = [*rows[..., :-3].tensor_split([obs_dim, -obs_dim], dim=-1), *rows[..., -3:].unbind(-1)]
        state["obs_normalizer"], state["return_normalizer"] = state["stats"]
        state["discounted_returns"] = [state["discounted_return"]]


def build_policy(config: dict[str, Any], state: dict[str, Tensor], obs_dim: int) -> Policy:
    args = replace(load_args(config), device="cpu")
    actor = Agent(args, obs_dim, len(state["action_low"])).actor  # built as in training, whatever an edit adds
    return Policy(args, actor, dict(state)).eval().requires_grad_(False)


@isolate_global_rngs()
def compute_reference_action(policy: Policy, inputs: list[Tensor]) -> Tensor:
    return policy(*inputs)


@isolate_global_rngs()
def save_policy(trainer: Trainer, config: dict[str, Any], path: Path) -> None:
    """Save the policy with a reference input and its action, by which `load_policy` detects another `Actor`."""
    env = trainer.envs[0]
    state = {name: torch.as_tensor(value).cpu().contiguous() for name, value in trainer.export_policy().items()}
    policy = build_policy(config, state, env.obs_dim)
    inputs = [torch.randn(32, env.obs_dim), 0.1 * torch.randn(32, env.action_dim)]
    reference = {"inputs": inputs, "action": compute_reference_action(policy, inputs)}
    is_flat = env.is_box and len(env.space.shape or ()) == len(env.action_shape) == 1
    saved = {"format": FORMAT, "algorithm": ALGORITHM, "config": config, "actor": state}
    write_file(path, saved | {"reference": reference, "is_flat": is_flat})


@isolate_global_rngs()
def load_policy_module(path: str | Path) -> tuple[Policy, gym.Space, Any]:
    """Return the policy in a policy.pt or a snapshot, its observation space, and the shape of its actions."""
    saved = read_file(Path(path), "actor")
    if saved.get("is_flat"):
        space: gym.Space = gym.spaces.Box(-np.inf, np.inf, saved["reference"]["inputs"][0].shape[1:], np.float64)
        action_shape = saved["actor"]["action_low"].shape
    else:
        with make_env(load_args(saved["config"])) as env:
            space, action_shape = env.observation_space, env.action_space.shape
    try:
        policy = build_policy(saved["config"], saved["actor"], gym.spaces.flatdim(space))
        if reference := saved.get("reference"):  # format 1 has none
            tolerance = 1e-3 * reference["action"].abs().max().item()
            action = compute_reference_action(policy, reference["inputs"])
            torch.testing.assert_close(action, reference["action"], rtol=0, atol=tolerance)
    except (RuntimeError, AssertionError) as error:
        raise ConfigurationError(f"{path} was trained with another Actor than the one in {__file__}") from error
    return policy, space, action_shape


def load_policy(path: str | Path, deterministic: bool = True) -> Callable[[Any], np.ndarray]:
    """Return a function from a raw observation to an environment action. Sampling uses torch's global generator."""
    policy, space, action_shape = load_policy_module(path)

    def select_action(obs: Any) -> np.ndarray:
        noise = (torch.zeros if deterministic else torch.randn)(1, len(policy.action_low))
        return policy(torch.tensor(gym.spaces.flatten(space, obs)).unsqueeze(0), noise).numpy().reshape(action_shape)

    return select_action


class Callback:
    """Observes a run. Its logs, configuration and state are part of the run's checkpoints."""

    log_headers: Mapping[str, bytes] = {}  # the files that it appends to, which a resume rewinds
    config: Mapping[str, Any] = {}
    is_finished = True  # false while it has work left, even if training has ended

    def on_start(self, directory: "RunDirectory", logger: "Logger") -> None: ...

    def on_step(self, result: StepResult) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class RunDirectory(contextlib.ExitStack):
    """A run's lock, configuration, checkpoint and logs. Closing it releases the lock."""

    def __init__(self, trainer: Trainer, callbacks: Sequence[Callback] = ()) -> None:
        super().__init__()
        args, run_id = trainer.args, uuid.uuid4().hex[:12]
        parts = [args.env_id, ALGORITHM, args.exp_name, f"alpha{args.alpha:g}", f"seed{args.seed}"]
        name = re.sub(r"[^\w.+-]", "_", "__".join(filter(None, parts)))
        self.path = Path(args.run_dir or f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}-{run_id[:6]}")
        self.trainer, self.callbacks = trainer, callbacks
        self.stop_signal, self.has_unsaved_config, self.saved_at = 0, False, time.monotonic()
        libraries = filter(None, map(sys.modules.get, ("torch", "gymnasium", "mujoco", "numpy")))
        self.config = asdict(args) | {"run_dir": str(self.path), "algorithm": ALGORITHM, "format": FORMAT}
        self.config |= {"versions": {library.__name__: str(library.__version__) for library in libraries}}
        self.config |= {"script_sha256": SCRIPT_SHA256, "run_id": run_id}
        self.logs = {"episodes.csv": b"step,return,length\n"}  # as of the checkpoint that the run starts from
        self.log_files: dict[str, BinaryIO] = {}
        for callback in callbacks:
            self.config |= callback.config
            self.logs |= callback.log_headers

    @property
    def is_finished(self) -> bool:
        return self.trainer.is_finished and all(callback.is_finished for callback in self.callbacks)

    def open(self) -> None:
        """Claim the directory, and start or resume the run. A rejected directory is left unchanged."""
        if is_resume := os.path.exists(self.path / "checkpoint.pt"):
            self.load_checkpoint()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for file in () if is_resume else self.path.iterdir():
                if file.name != "checkpoint.pt.tmp" and (file.name not in self.logs or file.stat().st_size):
                    raise ConfigurationError(f"{self.path} holds other files ({file.name}) and no checkpoint.pt")
            fcntl.flock(self.enter_context((self.path / "episodes.csv").open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            cause = "a live run is using it" if isinstance(error, BlockingIOError) else error.strerror
            raise ConfigurationError(f"cannot use --run-dir {self.path}: {cause}") from error
        if not is_resume:
            self.write_checkpoint(self.logs)  # first, because a checkpoint is what identifies a run directory
        for name, content in self.logs.items():
            if self.read_bytes(name) != content:
                (self.path / name).write_bytes(content)
        if not self.has_unsaved_config and self.read_bytes("progress.json") != self.format_progress():
            self.write_artifacts()
        self.logs.pop(FORMAT_1_EVENTS, None)

    def load_checkpoint(self) -> None:
        checkpoint = read_file(self.path / "checkpoint.pt", "run")
        saved, state = checkpoint["config"], checkpoint["run"]
        validate_resume(self.trainer.args, saved)
        if names := sorted((checkpoint["logs"].keys() ^ self.logs.keys()) - {FORMAT_1_EVENTS}):
            raise ConfigurationError(f"{self.path} was written by another command: only one of them logs {names[0]}")
        self.logs = {name: content.numpy().tobytes() for name, content in checkpoint["logs"].items()}
        if saved["format"] == 1:
            migrate_format_1(state, saved)
        try:
            self.trainer.load_state_dict(state)
            for callback in self.callbacks:
                callback.load_state_dict(state)
        except RuntimeError as error:
            if "state_dict" not in str(error):  # the environment raised it during its replay
                raise
            raise ConfigurationError(f"the checkpoint in {self.path} does not fit this script: {error}") from error
        set_global_rng_states(state["global_rngs"])
        self.config["run_id"] = saved.get("run_id", self.config["run_id"])
        keys = "device", "threads", "compile", "versions", "script_sha256"
        if self.is_finished:
            self.config = saved
        elif changed := [key for key in keys if self.config[key] != saved.get(key)]:
            print(f"Changed since the checkpoint: {', '.join(changed)}. The rest of the run is not bit-identical")
        self.has_unsaved_config = self.config != saved

    def write_checkpoint(self, logs: Mapping[str, bytes]) -> None:
        for name, parameter in self.trainer.agent.named_parameters():
            if not parameter.isfinite().all():
                raise TrainingError(f"{name} is not finite")
        state = self.trainer.state_dict() | {"global_rngs": get_global_rng_states()}
        for callback in self.callbacks:
            state |= callback.state_dict()
        arrays = {name: np.frombuffer(content, np.uint8).copy() for name, content in logs.items()}
        write_file(self.path / "checkpoint.pt", {"config": self.config, "run": state, "logs": arrays})

    def write_artifacts(self) -> None:
        save_policy(self.trainer, self.config, self.path / "policy.pt")
        write_file(self.path / "config.json", json.dumps(self.config, indent=2).encode())
        write_file(self.path / "progress.json", self.format_progress())

    def format_progress(self) -> bytes:
        return json.dumps({"step": self.trainer.global_step, "finished": self.is_finished}).encode()

    def read_bytes(self, name: str) -> bytes:
        return (self.path / name).read_bytes() if (self.path / name).exists() else b""

    def append_log(self, name: str, content: bytes) -> None:
        if name not in self.log_files:
            self.log_files[name] = self.enter_context((self.path / name).open("ab", buffering=0))
        if self.log_files[name].write(content) < len(content):
            raise TrainingError(f"cannot write all of {self.path / name}; is the disk full?")

    def open_events(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # TensorBoard reads event files in the order of their names
            (self.path / FORMAT_1_EVENTS).replace(self.path / "events.out.tfevents.0000000000.bivwac")
        self.writer = self.enter_context(SummaryWriter(self.path, purge_step=self.trainer.global_step + 1))

    def save(self) -> None:
        self.has_unsaved_config = False
        self.writer.flush()
        self.write_checkpoint({name: self.read_bytes(name) for name in self.logs})
        self.write_artifacts()
        self.saved_at = time.monotonic()

    def save_if_due(self) -> None:
        if self.has_unsaved_config or time.monotonic() - self.saved_at >= self.trainer.args.checkpoint_seconds:
            self.save()

    def request_stop(self, signal_number: int) -> None:
        if self.has_unsaved_config:  # before an extension's first step, so the run stays finished
            sys.exit(128 + signal_number)
        self.stop_signal = signal_number


class Logger:
    """Records episodes, metrics and snapshots, and shows progress."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory, self.trainer, args = directory, directory.trainer, directory.trainer.args
        self.logged_step, self.logged_at = self.trainer.global_step, time.monotonic()
        self.recent_returns: deque[float] = deque(maxlen=10)
        directory.open_events()
        self.tracker = directory.enter_context(start_wandb(directory)) if args.track else None
        tqdm.set_lock(threading.RLock())  # the default lock starts a helper process
        interval = 0.5 if sys.stdout.isatty() else 60
        options: dict[str, Any] = {"mininterval": interval, "maxinterval": interval, "delay": interval, "miniters": 1}
        self.bar = tqdm(total=args.total_timesteps, initial=self.logged_step, unit="step", file=sys.stdout, **options)
        directory.enter_context(self.bar)

    def log_scalars(self, scalars: dict[str, float]) -> None:
        summary = Summary(value=[{"tag": tag, "simple_value": value} for tag, value in scalars.items()])
        file_writer: Any = self.directory.writer.file_writer
        file_writer.add_summary(summary, self.trainer.global_step)  # one event; `add_scalar` writes one per tag
        if self.tracker:
            self.tracker.log(scalars | {"global_step": self.trainer.global_step})

    def log_step(self, result: StepResult) -> None:
        directory, args, step = self.directory, self.trainer.args, self.trainer.global_step
        if result.metrics:
            metrics = {tag: float(value) for tag, value in result.metrics.items()}
            if invalid := [f"{tag} is {value}" for tag, value in metrics.items() if not math.isfinite(value)]:
                raise TrainingError(f"the loss is not finite ({', '.join(invalid[:3])})")
            if step % LOG_INTERVAL < args.num_envs:
                metrics["charts/SPS"] = (step - self.logged_step) / (time.monotonic() - self.logged_at)
                self.log_scalars(metrics | {"charts/alpha": self.trainer.agent.critic.alpha.item()})
                self.logged_step, self.logged_at = step, time.monotonic()
        for episode_return, length in filter(None, result.episodes):
            directory.append_log("episodes.csv", f"{step},{episode_return!r},{length}\n".encode())
            self.log_scalars({"charts/episodic_return": episode_return, "charts/episodic_length": length})
            self.recent_returns.append(episode_return)
            self.bar.set_postfix_str(f"return {statistics.fmean(self.recent_returns):,.1f}", refresh=False)
        if args.snapshot_frequency and step % args.snapshot_frequency < args.num_envs:
            (directory.path / "snapshots").mkdir(exist_ok=True)
            save_policy(self.trainer, directory.config, directory.path / "snapshots" / f"{step}.pt")
        if result.metrics or step % 64 < args.num_envs:  # on every step it would cost 1% of PPO's time
            self.bar.update(min(step, args.total_timesteps) - self.bar.n)


@isolate_global_rngs()
def start_wandb(directory: RunDirectory) -> Any:
    import wandb

    args, path, run_id = directory.trainer.args, directory.path, str(directory.config["run_id"])
    run = wandb.init(args.wandb_entity, args.wandb_project_name, path, id=run_id, name=path.name, resume="allow")
    run.config.update(directory.config, allow_val_change=True)
    run.define_metric("*", step_metric="global_step")
    return run


@contextlib.contextmanager
def handle_stop_signals(handler: Callable[[int], object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                stack.callback(signal.signal, number, signal.signal(number, lambda number, _: handler(number)))
        yield


def run_training_loop(trainer: Trainer, callbacks: Sequence[Callback] = ()) -> Path:
    """Train to the end and return the run directory. On a stop signal, save a checkpoint and exit."""
    args = trainer.args
    with RunDirectory(trainer, callbacks) as directory:
        directory.open()
        step = trainer.global_step
        if directory.is_finished:
            print(f"The run in {directory.path} is already finished, at step {step:,}")
            return directory.path
        directory.enter_context(handle_stop_signals(directory.request_stop))
        print(f"Run directory: {directory.path}" + (f" (resuming at step {step:,})" if step else ""))
        print(f"{args.env_id}, alpha {args.alpha:g}{' corrected' * args.correction}, on {args.device}")
        if args.compile:
            print("The first update compiles: about a minute the first time, seconds after that")
        logger = Logger(directory)
        try:
            for callback in callbacks:
                callback.on_start(directory, logger)
            while not (trainer.is_finished or directory.stop_signal):
                step += args.num_envs
                result = trainer.step()
                logger.log_step(result)
                for callback in callbacks:
                    callback.on_step(result)
                directory.save_if_due()
            directory.save()
        except (TrainingError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise  # from the environment, so it keeps its traceback
            raise TrainingError(f"at step {step}: {error}. The last good checkpoint is in {directory.path}") from error
    if not directory.is_finished:
        print(f"Stopped and saved. To resume, repeat the command with --run-dir {directory.path}", file=sys.stderr)
        sys.exit(128 + directory.stop_signal)
    print(f"Finished. The run is in {directory.path}")
    return directory.path


def load_args(config: Mapping[str, Any]) -> Args:
    """The settings of a saved run. A field that it lacks takes its default."""
    if config["format"] == 1:
        config = {"preset": "paper", "rescale_actions": False, **config}
    return Args(**{field.name: config[field.name] for field in fields(Args) if field.name in config})


def validate_resume(args: Args, config: Mapping[str, Any]) -> None:
    """Reject settings that differ from a saved run's, except those that a resume may change."""
    saved = load_args(config)
    mutable = {"run_dir", "device", "threads", "compile", "checkpoint_seconds"}
    mutable |= {"track", "wandb_project_name", "wandb_entity"}
    if get_preset(args.env_id, args.preset) == get_preset(args.env_id, saved.preset):
        mutable.add("preset")
    if args.total_timesteps > saved.total_timesteps:
        if config.get("anneal_lr"):
            raise ConfigurationError("a run with --anneal-lr cannot be extended: --total-timesteps defines its decay")
        mutable.add("total_timesteps")
    for name, value in asdict(args).items():
        if name not in mutable and value != (expected := getattr(saved, name)):
            flag = f"--{name.replace('_', '-')}"
            raise ConfigurationError(f"{flag} mismatch: checkpoint has {expected}, command line has {value}")


def validate_ranges(settings: object, rules: Sequence[tuple[str, str, Callable[[Any], object]]]) -> None:
    for names, description, is_valid in rules:
        for name in names.split():
            for value in tree_leaves(getattr(settings, name)):
                if value is not None and not is_valid(value):
                    raise ConfigurationError(f"--{name.replace('_', '-')} must be {description}, not {value!r}")


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """The flags, over the saved settings of a resumed run or else over the environment's preset."""
    args = tyro.cli(Args, args=argv, description=__doc__)
    if args.run_dir and os.path.exists(checkpoint_path := Path(args.run_dir, "checkpoint.pt")):
        default = load_args(read_file(checkpoint_path, "run", mmap=True)["config"])
    else:
        default = Args(**get_preset(args.env_id, args.preset))
    args = tyro.cli(Args, args=argv, default=default)

    validate_ranges(args, RULES)
    try:
        args = replace(args, env_kwargs=json.dumps({**json.loads(args.env_kwargs)}, sort_keys=True))
    except (ValueError, TypeError) as error:
        raise ConfigurationError(f"--env-kwargs must be a JSON object, not {args.env_kwargs}: {error}") from error
    if args.final_alpha is not None:
        if 0 in (args.alpha, args.final_alpha):
            raise ConfigurationError("--alpha and --final-alpha must be above 0: a geometric schedule cannot reach 0")
        args = replace(args, alpha_schedule_steps=args.alpha_schedule_steps or args.total_timesteps)
    elif args.alpha_schedule_steps:
        raise ConfigurationError("--alpha-schedule-steps needs --final-alpha")
    if args.snapshot_frequency and args.snapshot_frequency < args.num_envs:
        raise ConfigurationError(f"--snapshot-frequency must be at least --num-envs, which is {args.num_envs}")
    if args.track and not importlib.util.find_spec("wandb"):
        raise ConfigurationError("--track needs the package wandb: pip install wandb")
    return args


class TolerantStream:
    """Standard output or error that discards text once it cannot be written, as after a closed pipe or terminal."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream or open(os.devnull, "w")  # noqa: SIM115

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        encoding = self.stream.encoding or "utf-8"
        try:
            self.stream.write(text.encode(encoding, "replace").decode(encoding))
            self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)


@contextlib.contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Turn expected errors and signals into a message and an exit status. Other exceptions keep their traceback."""
    stdout, stderr = TolerantStream(sys.stdout), TolerantStream(sys.stderr)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            with handle_stop_signals(lambda number: sys.exit(128 + number)):
                yield
        except (ConfigurationError, TrainingError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, ConfigurationError) else 1)


def main(argv: Sequence[str] | None = None) -> None:
    with handle_cli_errors(), open_trainer(parse_args(argv)) as trainer:
        run_training_loop(trainer)


if __name__ == "__main__":
    main()
