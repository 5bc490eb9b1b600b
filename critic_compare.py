"""Which critic is closer to the true values? Train critics of several α on the same data, and measure them all.

One run of SAC, PPO or TRPO trains as usual. Shadow critics start from its critic's weights and learn from the same
minibatches, but never affect the actor. At every tenth of training, all critics are compared on recent states with
their own targets (estimation error) and with Monte-Carlo true values (approximation error). Try:

    python critic_compare.py sac --env-id Hopper-v4 --total-timesteps 100000 --shadow-alphas 0 0.01 0.5
    python critic_compare.py ppo --env-id Ant-v4 --total-timesteps 100000 --gradients
    python critic_compare.py trpo --env-id InvertedPendulum-v5 --total-timesteps 20000
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import csv
import importlib
import math
import multiprocessing
import os
import pickle
import random
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, Protocol, cast

import gymnasium as gym
import numpy as np
import torch
import tyro
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

if TYPE_CHECKING:  # TRPO's classes have the interfaces of PPO's
    import bivwac_ppo_continuous as ppo
    import bivwac_sac_continuous as sac

    ScriptArgs = sac.Args | ppo.Args
    Trainer = sac.Trainer | ppo.Trainer

ALGORITHMS = "sac", "ppo", "trpo"
ROLLOUT_ENV_COUNT = 16  # the rollouts of one job, which step together and share each call of the actor
Probe = dict[str, Any]  # a state to measure: its "step", "simulator" and "obs"; in SAC also "action" and "transition"
Row = dict[str, Any]
Job = Callable[..., np.ndarray]  # a method of `Simulator`, with all arguments bound except `self` and `rng`


@dataclass(frozen=True)
class Settings:
    shadow_alphas: tuple[float, ...] | None = None
    """the shadow critics' α; 0.5 is added if no critic has it (None: 0, 1e-4, 0.01 and 0.5, except --alpha)"""
    measurements: int = 10
    """the number of measurements, at equal intervals"""
    states: int = 50
    """recent states in each measurement"""
    rollouts: int = 8
    """Monte-Carlo rollouts from each state"""
    steps_per_state: int = 0
    """raise --rollouts until each state gets about this many steps; the paper uses 500000"""
    horizon: int | None = None
    """the maximum length of a Monte-Carlo rollout (None: until the discount has fallen to 0.001)"""
    gradients: bool = False
    """PPO and TRPO: also measure the cosines between the policy gradients of independent batches"""
    gradient_batches: int = 10
    """the number of independent batches"""
    gradient_batch_sizes: tuple[int, ...] = (3000, 6000, 9000)
    """steps in a batch"""
    workers: int | None = None
    """cores for the Monte-Carlo rollouts and SAC's shadows; no result depends on it (None: all available cores)"""


RULES: list[tuple[str, str, Callable[[Any], object]]] = [
    ("shadow_alphas", "in [0, 1)", lambda x: 0 <= x <= 1 - 2**-24),
    ("measurements horizon", "at least 1", lambda x: x >= 1),
    ("states", "in [2, 10000] (one state has no variance)", lambda x: 2 <= x <= 1e4),
    ("rollouts", "in [2, 1e6] (one rollout has no standard error)", lambda x: 2 <= x <= 1e6),
    ("steps_per_state", "in [0, 1e8]", lambda x: 0 <= x <= 1e8),
    ("gradient_batches", "in [2, 1000] (a cosine needs a pair)", lambda x: 2 <= x <= 1000),
    ("gradient_batch_sizes", "in [2, 1e7]", lambda x: 2 <= x <= 1e7),
    ("workers", "in [1, 1024]", lambda x: 1 <= x <= 1024),
]
CSV_HEADERS = {
    "critics.csv": "step,role,alpha,mse,bias,variance,target_mse,target_bias,target_variance,prediction_variance,"
    "delta_mse,delta_bias,delta_variance,true_value_se,mse_denoised,variance_denoised,"
    "mse_se,bias_se,variance_se,delta_mse_se,delta_bias_se,delta_variance_se,rollouts,rollout_length",
    "values.csv": "step,role,alpha,state_step,prediction,target,true_value,true_value_se",
    "gradients.csv": "step,batch_size,role,alpha,cosine,pooled_cosine,held_out_cosine",
}


class Script(Protocol):
    """What the study uses of every training script."""

    __name__: str
    ALGORITHM: str
    STOP_SIGNALS: tuple[signal.Signals, ...]
    Args: type[ScriptArgs]
    Agent: Callable[[ScriptArgs, int, int], sac.Agent | ppo.Agent]
    Batch: Callable[..., Any]
    ReplayableEnv: Callable[[gym.Env, ScriptArgs, int], ppo.ReplayableEnv]
    ActorRunner: type[ppo.ActorRunner]
    CompiledFunction: type[ppo.CompiledFunction]
    ConfigurationError: type[Exception]
    TrainingError: type[Exception]

    def parse_args(self, argv: Sequence[str]) -> ScriptArgs: ...
    def resolve_args(self, args: ScriptArgs, action_space: gym.Space) -> ScriptArgs: ...
    def validate_ranges(self, settings: object, rules: Sequence[tuple[str, str, Callable]]) -> None: ...
    def validate_env(self, args: ScriptArgs) -> gym.Space: ...
    def make_env(self, args: ScriptArgs, **options: Any) -> gym.Env: ...
    def convert_action(self, action: np.ndarray, low: np.ndarray, high: np.ndarray, args: ScriptArgs) -> np.ndarray: ...
    def compile_function(self, function: Callable[..., None], args: ScriptArgs) -> Callable[..., None]: ...
    def open_trainer(self, args: ScriptArgs) -> contextlib.AbstractContextManager[Trainer]: ...
    def run_training_loop(self, trainer: Trainer, callbacks: Sequence[CriticStudy]) -> Path: ...
    def read_file(self, path: Path, key: str, mmap: bool) -> dict[str, Any]: ...
    def save_components(self, owner: object) -> dict[str, Any]: ...
    def load_components(self, owner: object, state: dict[str, Any]) -> None: ...
    def seed_global_rngs(self, seed: int) -> None: ...
    def get_global_rng_states(self) -> list[Any]: ...
    def set_global_rng_states(self, states: list[Any]) -> None: ...
    def isolate_global_rngs(self) -> contextlib.AbstractContextManager[None]: ...
    def handle_cli_errors(self) -> contextlib.AbstractContextManager[None]: ...
    def handle_stop_signals(self, handler: Callable[[int], None]) -> contextlib.AbstractContextManager[None]: ...


class OnPolicyScript(Script, Protocol):
    """What it also uses of PPO and TRPO."""

    Rollout: type[ppo.Rollout]

    def standardize(self, values: Any, mean: float, var: float) -> Any: ...
    def compute_gae(
        self, batch: ppo.Batch, value: Tensor, next_value: Tensor, gamma: float, decay: float
    ) -> Tensor: ...


def compute_errors(residual: np.ndarray) -> dict[str, np.ndarray]:
    """[..., states] -> [...], with mse = bias² + variance."""
    return {"mse": np.square(residual).mean(-1), "bias": residual.mean(-1), "variance": residual.var(-1)}


def compute_scaled_delta(error: np.ndarray, reference_index: int) -> np.ndarray:
    """(|X_mse| - |X_α|) / (|X_mse| + |X_α|) for each critic, in [-1, 1]. Above 0, the critic beats plain MSE."""
    magnitude, reference = abs(error), abs(error[reference_index])
    return (reference - magnitude) / np.maximum(reference + magnitude, np.finfo(float).tiny)


def compare_critics(
    prediction: np.ndarray, target: np.ndarray, true_value: np.ndarray, true_value_se: np.ndarray, reference_index: int
) -> dict[str, np.ndarray]:
    """The columns of critics.csv, from predictions and targets [critics, states] and true values [states]."""
    residual, state_count = prediction - true_value, len(true_value)
    errors = compute_errors(residual)
    columns = errors | {f"target_{name}": error for name, error in compute_errors(prediction - target).items()}
    columns |= {f"delta_{name}": compute_scaled_delta(error, reference_index) for name, error in errors.items()}
    columns["prediction_variance"] = prediction.var(-1)

    # The true values' noise is independent of the critics, so on average it adds its variance to the squared errors.
    # Its mean over the states, with 1 / state_count of that variance, is part of the bias.
    noise_variance = np.square(true_value_se).mean()
    columns["true_value_se"] = np.full(len(prediction), np.sqrt(noise_variance))
    columns["mse_denoised"] = errors["mse"] - noise_variance
    columns["variance_denoised"] = errors["variance"] - noise_variance * (state_count - 1) / state_count

    # Standard errors, by a bootstrap over the states that is paired between critics. Its chunks bound the memory.
    rng = np.random.default_rng(0)
    resamples = [compute_errors(residual[:, rng.integers(state_count, size=(25, state_count))]) for _ in range(20)]
    for name in errors:
        error = np.concatenate([resample[name] for resample in resamples], axis=-1)
        columns[f"{name}_se"] = error.std(-1)
        columns[f"delta_{name}_se"] = compute_scaled_delta(error, reference_index).std(-1)
    return columns


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.finfo(float).tiny)


def compute_gradient_cosines(gradients: np.ndarray, references: np.ndarray) -> dict[str, float]:
    """The mean cosines, from each batch's gradient and its term of the pooled gradient, both [batches, parameters]."""
    directions, pooled, count = normalize_vectors(gradients), references.sum(0), len(gradients)
    sum_over_pairs = np.square(directions.sum(0)).sum() - np.square(directions).sum()
    return {
        "cosine": sum_over_pairs / (count * (count - 1)),
        "pooled_cosine": (directions * normalize_vectors(pooled)).sum(-1).mean(),  # biased: the pool has this batch
        "held_out_cosine": (directions * normalize_vectors(pooled - references)).sum(-1).mean(),
    }


def merge_rollouts(progress: dict[str, Any], rollout_count: int) -> None:
    """Fold finished jobs into each state's moments (Welford's method), in job order, so the rounding is fixed."""
    while progress["merged_count"] in progress["results"]:
        result = progress["results"].pop(progress["merged_count"])
        for index, (value, length) in enumerate(result.T.tolist(), progress["merged_count"] * ROLLOUT_ENV_COUNT):
            state_index, previous_count = divmod(index, rollout_count)
            mean, squared_deviations, step_count = progress["moments"][state_index].tolist()
            new_mean = mean + (value - mean) / (previous_count + 1)
            squared_deviations += (value - mean) * (value - new_mean)
            progress["moments"][state_index] = new_mean, squared_deviations, step_count + length
        progress["merged_count"] += 1


def create_rng(trainer: Trainer, purpose: str, index: int = 0) -> np.random.Generator:
    """A stream that is independent of training's, and the same in any worker, before or after a resume."""
    return np.random.default_rng([trainer.args.seed, 2, trainer.global_step, index, *purpose.encode()])


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class PolicySnapshot:
    """A policy's weights, and the units in which its critic estimates values."""

    actor: dict[str, Tensor]
    ent_coef: float = 0.0  # SAC's temperature
    obs_normalizer: ppo.Normalizer | None = None
    return_var: float | None = None  # with --norm-reward
    critics: Sequence[dict[str, Tensor]] = ()  # for the policy gradients


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    return tree_map_only(Tensor, Tensor.cpu, module.state_dict())


class OffPolicyAdapter:
    """The parts of the study that are specific to SAC, whose critic is Q(s, a)."""

    def __init__(self, script: Script, trainer: sac.Trainer) -> None:
        self.script, self.trainer = script, trainer
        self.update = script.compile_function(self.update_shadow, trainer.args)

    @staticmethod
    def update_shadow(shadow: sac.Critic, batch: sac.Batch, next_action: Tensor, next_bonus: Tensor) -> None:
        shadow.update(batch, next_action, next_bonus)  # the metrics are unused, so the graph omits them

    def train_shadow(self, shadow: Any, critic_inputs: list[Any]) -> None:
        for inputs in critic_inputs:
            self.update(shadow, *inputs)

    def get_candidate_steps(self, step: int) -> range:
        """The steps to sample states from, for a measurement at or after `step`. It runs where they end."""
        return range(self.trainer.global_step, round_up(step, self.trainer.args.num_envs))

    def complete_probe(self, probe: Probe) -> Probe:
        batch = self.trainer.buffer.get_batch(np.array([probe["step"] % len(self.trainer.buffer)]), "cpu")
        return probe | {"transition": [column[0].numpy() for column in batch], "action": batch.action[0].numpy()}

    def evaluate(self, critics: list[Any], previous: list[Any], probes: list[Probe], _: list[Any]) -> list[Tensor]:
        """Each critic's predictions, then the targets of each critic as it was before the last step."""
        columns = zip(*(probe["transition"] for probe in probes), strict=True)
        batch = self.script.Batch(*(torch.tensor(np.array(x), device=self.trainer.args.device) for x in columns))
        noise = batch.action.new_tensor(create_rng(self.trainer, "targets").standard_normal(batch.action.shape))
        next_action, log_prob = copy.deepcopy(self.trainer.agent.actor)(batch.next_obs, noise)
        next_bonus = -self.trainer.agent.log_ent_coef.exp() * log_prob
        targets = [critic.compute_td_target(batch, next_action, next_bonus) for critic in previous]
        return [critic(batch.obs, batch.action) for critic in critics] + targets

    def snapshot_policy(self) -> PolicySnapshot:
        agent = self.trainer.agent
        return PolicySnapshot(copy_weights(agent.actor), ent_coef=agent.log_ent_coef.exp().item())


class OnPolicyAdapter:
    """The same for PPO and TRPO, whose critic is V(s)."""

    def __init__(self, script: Script, trainer: ppo.Trainer) -> None:
        self.trainer, self.rollout_size = trainer, trainer.args.num_steps * trainer.args.num_envs
        self.update = script.compile_function(self.update_shadow, trainer.args)

    @staticmethod
    def update_shadow(shadow: ppo.Critic, obs: Tensor, target: Tensor, indices: Tensor, *grad_norm: Tensor) -> None:
        shadow.update(obs[indices], target[indices], *grad_norm)  # PPO clips with the actor's gradient norm

    def train_shadow(self, shadow: Any, critic_inputs: list[Any]) -> None:
        batch, *minibatch_inputs = critic_inputs
        obs, target = batch.obs.flatten(0, 1), shadow.estimate_advantage(batch)[1].flatten()
        for inputs in zip(*minibatch_inputs, strict=True):
            self.update(shadow, obs, target, *inputs)

    def get_candidate_steps(self, step: int) -> range:
        stop = round_up(step, self.rollout_size)
        return range(stop - self.rollout_size, stop)

    def complete_probe(self, probe: Probe) -> Probe:
        return probe

    def evaluate(self, critics: list[Any], previous: list[Any], probes: list[Probe], inputs: list[Any]) -> list[Tensor]:
        batch, indices = inputs[0], [probe["step"] % self.rollout_size for probe in probes]
        obs = batch.obs.new_tensor(self.trainer.obs_normalizer.normalize(np.array([probe["obs"] for probe in probes])))
        targets = [critic.estimate_advantage(batch)[1].flatten()[indices] for critic in previous]
        return [critic(obs) + critic.correction for critic in critics] + targets

    def snapshot_policy(self) -> PolicySnapshot:
        trainer = self.trainer
        return_var = trainer.return_normalizer.var if trainer.args.norm_reward else None
        return PolicySnapshot(copy_weights(trainer.agent.actor), 0.0, trainer.obs_normalizer, return_var)


class ShadowTrainer:
    """Trains the shadow critics, without advancing training's random generators."""

    WARMUP_UPDATES = 10  # more than the recompile limit, so an update that reads changing Python state is eager by then

    def __init__(
        self, script: Script, trainer: Trainer, adapter: OffPolicyAdapter | OnPolicyAdapter, alphas: Sequence[float]
    ) -> None:
        self.script, self.trainer, self.adapter = script, trainer, adapter
        self.shadows: list[Any] = [copy.deepcopy(trainer.agent.critic) for _ in alphas]
        for shadow, alpha in zip(self.shadows, alphas, strict=True):
            shadow.alpha.fill_(alpha)
            shadow.args = replace(shadow.args, alpha=alpha, final_alpha=None)
        self.components = SimpleNamespace(shadows=nn.ModuleList(self.shadows), update_shadow=adapter.update)
        self.executor: ThreadPoolExecutor | None = None
        self.futures: list[Future[None]] = []
        self.deterministic_update_count = 0  # consecutive updates of SAC that were one graph with no random draw

    def train(self, critic_inputs: list[Any]) -> None:
        self.join()
        for shadow in self.shadows:
            copy_learning_rate(self.trainer.agent.critic.optimizer, shadow.optimizer)
        if self.deterministic_update_count < self.WARMUP_UPDATES:
            self.train_isolated(critic_inputs)
            return
        for shadow in self.shadows:  # isolation is unnecessary now, and would rule out threads
            if self.executor:
                run = contextvars.copy_context().run  # the compiler's configuration is held in context variables
                self.futures.append(self.executor.submit(run, self.adapter.train_shadow, shadow, critic_inputs))
            else:
                self.adapter.train_shadow(shadow, critic_inputs)

    def train_isolated(self, critic_inputs: list[Any]) -> None:
        """An edited critic may use the global generators, as dropout does, so they are rewound after each shadow."""
        rng_states, update = self.script.get_global_rng_states(), self.adapter.update
        next_numbers, is_deterministic = self.sample_global_rngs(), self.script.ALGORITHM == "sac"
        for shadow in self.shadows:
            self.script.set_global_rng_states(rng_states)
            self.adapter.train_shadow(shadow, critic_inputs)
            is_deterministic &= self.sample_global_rngs() == next_numbers
        self.script.set_global_rng_states(rng_states)
        is_compiled = isinstance(update, self.script.CompiledFunction) and not update.eager_reason
        self.deterministic_update_count = self.deterministic_update_count + 1 if is_compiled and is_deterministic else 0

    def sample_global_rngs(self) -> list[object]:
        return [random.random(), np.random.rand(), torch.rand(()), torch.rand((), device=self.trainer.args.device)]

    def join(self) -> None:
        while self.futures:
            self.futures.pop().result()


def copy_learning_rate(source: Any, destination: Any) -> None:
    if isinstance(source, torch.optim.Optimizer):
        for source_group, group in zip(source.param_groups, destination.param_groups, strict=True):
            group["lr"] = source_group["lr"]
    else:
        destination.lr = source.lr


def configure_thread(thread_count: int) -> None:
    torch.set_flush_denormal(True)  # as in the scripts; both settings are per thread
    torch.set_num_threads(thread_count)


class MeasurementInterrupted(Exception):
    """A stop signal arrived during a measurement."""


class CriticStudy:
    """A `Callback` of the scripts' training loop, which trains the shadows and measures all critics."""

    def __init__(self, script: Script, trainer: Trainer, settings: Settings) -> None:
        self.script, self.trainer, self.settings = script, trainer, settings
        self.adapter: OffPolicyAdapter | OnPolicyAdapter
        if script.ALGORITHM == "sac":
            self.adapter = OffPolicyAdapter(script, cast("sac.Trainer", trainer))
        else:
            self.adapter = OnPolicyAdapter(script, cast("ppo.Trainer", trainer))
        alphas = settings.shadow_alphas or ()
        self.shadow_trainer = ShadowTrainer(script, trainer, self.adapter, alphas)
        self.labels: list[Row] = [{"role": "main", "alpha": trainer.args.alpha}]
        self.labels += [{"role": "shadow", "alpha": alpha} for alpha in alphas]
        self.reference_index = [get_constant_alpha(trainer.args), *alphas].index(0.5)

        self.config = {"study": get_fixed_settings(settings)}
        names = [name for name in CSV_HEADERS if name != "gradients.csv" or settings.gradients]
        self.log_headers = {name: f"{CSV_HEADERS[name]}\n".encode() for name in names}
        self.plan_measurement()

    @property
    def is_finished(self) -> bool:
        return self.measurement.get("step") != self.trainer.global_step

    def plan_measurement(self) -> None:
        """Choose the next measurement's states before they occur, so that only these need to be saved."""
        step, total, count = self.trainer.global_step, self.trainer.args.total_timesteps, self.settings.measurements
        self.measurement: dict[str, Any] = {}
        if step < total:
            number = step * count // total + 1
            steps = self.adapter.get_candidate_steps(round_up(number * total, count) // count)
            rng = create_rng(self.trainer, "states")
            chosen = steps.start + rng.choice(len(steps), min(self.settings.states, len(steps)), replace=False)
            self.measurement = {"step": steps.stop, "chosen": chosen.tolist(), "probes": [], "progress": {}}
        self.chosen_steps = set(self.measurement.get("chosen", ()))

    def on_start(self, directory: ppo.RunDirectory, logger: ppo.Logger) -> None:
        self.directory, self.logger, args = directory, logger, self.trainer.args
        worker_count = self.settings.workers or count_cores()
        self.pool = directory.enter_context(WorkerPool(self.script))
        self.pool.start(args, worker_count)
        # SAC's compiled update is long and releases the GIL, so spare cores can run it while training continues.
        if self.script.ALGORITHM == "sac" and args.device == "cpu" and worker_count >= 2 * args.threads:
            executor = ThreadPoolExecutor(worker_count // args.threads, "shadow", configure_thread, (args.threads,))
            self.shadow_trainer.executor = directory.enter_context(executor)
        if not self.is_finished:
            self.run_measurement(has_checkpoint=True)
        self.prepare_step()

    def prepare_step(self) -> None:
        """Save what the next step overwrites: the chosen states, and before a measurement, the critics."""
        step, envs = self.trainer.global_step, cast("list[ppo.ReplayableEnv]", self.trainer.envs)
        self.pending_probes = [
            {"step": step + index, "simulator": save_env_state(env.env), "obs": env.obs.copy()}
            for index, env in enumerate(envs)
            if step + index in self.chosen_steps
        ]
        if step + len(envs) == self.measurement.get("step"):
            self.previous_critics = self.copy_critics()

    def on_step(self, result: sac.StepResult | ppo.StepResult) -> None:
        if result.critic_inputs:
            self.shadow_trainer.train(result.critic_inputs)
        self.measurement["probes"] += map(self.adapter.complete_probe, self.pending_probes)
        if not self.is_finished:
            probes, critics = self.measurement["probes"], self.copy_critics()
            with torch.no_grad(), self.script.isolate_global_rngs():
                values = self.adapter.evaluate(critics, self.previous_critics, probes, result.critic_inputs)
            self.measurement["readings"] = torch.stack(values).cpu().double().numpy()
            self.run_measurement(has_checkpoint=False)
        self.prepare_step()

    def copy_critics(self) -> list[nn.Module]:
        """Copies in evaluation mode, since a forward pass can change a module, as in batch normalisation."""
        self.shadow_trainer.join()
        return [copy.deepcopy(critic).eval() for critic in (self.trainer.agent.critic, *self.shadow_trainer.shadows)]

    def run_measurement(self, has_checkpoint: bool) -> None:
        started_at, step = time.monotonic(), self.trainer.global_step
        self.logger.bar.clear()
        try:
            tables = self.measure_values()
            if self.settings.gradients:
                tables["gradients.csv"] = self.measure_gradients()
        except MeasurementInterrupted:
            return
        except self.script.TrainingError:
            self.directory.save()  # the training state is valid
            raise
        for name, rows in tables.items():
            lines = [",".join(str((row | {"step": step})[key]) for key in CSV_HEADERS[name].split(",")) for row in rows]
            self.directory.append_log(name, "\n".join([*lines, ""]).encode())
        for row in tables["critics.csv"]:
            tag, names = f"{row['role']}_alpha{row['alpha']:g}", ("mse", "bias", "variance", "target_mse")
            self.logger.log_scalars({f"study_{name}/{tag}": row[name] for name in names})
        self.plan_measurement()
        if has_checkpoint or self.directory.saved_at > started_at:  # a resume from it would log these scalars again
            self.directory.save()
        duration = tqdm.format_interval(time.monotonic() - started_at)
        print(f"step {step:,}: measured {len(self.labels)} critics in {duration}")

    def measure_values(self) -> dict[str, list[Row]]:
        # The step budget becomes a number of rollouts beforehand. Stopping once it is spent would favour short ones.
        rollout_count = self.settings.rollouts
        if self.settings.steps_per_state:
            _, _, length = self.estimate_true_values("trial rollouts", rollout_count)
            rollout_count = max(rollout_count, math.ceil(self.settings.steps_per_state / length))
        true_value, true_value_se, length = self.estimate_true_values("true values", rollout_count)

        prediction, target = np.split(self.measurement["readings"], 2)
        columns = compare_critics(prediction, target, true_value, true_value_se, self.reference_index)
        critic_rows, value_rows = [], []
        for i, label in enumerate(self.labels):
            row = {name: column[i] for name, column in columns.items()}
            critic_rows.append(label | row | {"rollouts": rollout_count, "rollout_length": length})
            for j, probe in enumerate(self.measurement["probes"]):
                row = {"state_step": probe["step"], "prediction": prediction[i, j], "target": target[i, j]}
                value_rows.append(label | row | {"true_value": true_value[j], "true_value_se": true_value_se[j]})
        return {"critics.csv": critic_rows, "values.csv": value_rows}

    def estimate_true_values(self, purpose: str, rollout_count: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Each state's mean return and its standard error, and the mean length of a rollout."""
        probes, progress = self.measurement["probes"], self.get_progress(purpose)
        rollouts = range(len(probes) * rollout_count)

        def create_job(index: int) -> Job:
            starts = [probes[i // rollout_count] for i in rollouts[index * ROLLOUT_ENV_COUNT :][:ROLLOUT_ENV_COUNT]]
            return partial(Simulator.run_rollouts, starts=starts, horizon=cast(int, self.settings.horizon))

        job_count, merge = (
            math.ceil(len(rollouts) / ROLLOUT_ENV_COUNT),
            partial(merge_rollouts, progress, rollout_count),
        )
        self.run_jobs(purpose, self.adapter.snapshot_policy(), create_job, job_count, merge)
        mean, squared_deviations, step_count = progress["moments"].T
        return mean, np.sqrt(squared_deviations / (rollout_count - 1) / rollout_count), step_count.sum() / len(rollouts)

    def measure_gradients(self) -> list[Row]:
        sizes, batch_count = self.settings.gradient_batch_sizes, self.settings.gradient_batches
        snapshot = replace(self.adapter.snapshot_policy(), critics=[*map(copy_weights, self.copy_critics())])
        job = partial(Simulator.compute_policy_gradients, sizes=sizes)
        self.run_jobs("gradients", snapshot, lambda _: job, batch_count, merge=lambda: None)
        gradients = np.array([self.get_progress("gradients")["results"][index] for index in range(batch_count)])
        references = gradients[:, -1, -1]  # the largest batches, with centred Monte-Carlo returns
        return [
            label | {"batch_size": size} | compute_gradient_cosines(gradients[:, j, i], references)
            for j, size in enumerate(sizes)
            for i, label in enumerate([*self.labels, {"role": "none", "alpha": ""}])
        ]

    def get_progress(self, purpose: str) -> dict[str, Any]:
        """The finished jobs: the first `merged_count` as moments [states, 3], and the others' results by index."""
        initial = {"results": {}, "merged_count": 0, "moments": np.zeros((len(self.measurement["probes"]), 3))}
        return self.measurement["progress"].setdefault(purpose, initial)

    def run_jobs(
        self, purpose: str, snapshot: PolicySnapshot, create_job: Callable[[int], Job], job_count: int, merge: Callable
    ) -> None:
        """Run the unfinished jobs, creating each when a worker is idle. Checkpoints hold the finished ones."""
        progress, interval = self.get_progress(purpose), 0.5 if sys.stdout.isatty() else 10
        finished = set(progress["results"])
        indices = (index for index in range(progress["merged_count"], job_count) if index not in finished)
        jobs = ((index, create_job(index), create_rng(self.trainer, purpose, index)) for index in indices)
        options: dict[str, Any] = {"mininterval": interval, "maxinterval": interval, "delay": interval, "miniters": 0}
        options |= {"initial": progress["merged_count"] + len(finished), "unit": "job", "position": 0, "leave": False}
        description = f"step {self.trainer.global_step:,}: {purpose}"
        with tqdm(desc=description, total=job_count, file=sys.stdout, **options) as bar:
            for results in self.pool.run(snapshot, jobs):
                progress["results"] |= results
                merge()
                bar.update(len(results))
                if self.directory.stop_signal:
                    raise MeasurementInterrupted
                self.directory.save_if_due()

    def state_dict(self) -> dict[str, Any]:
        self.shadow_trainer.join()
        state = self.script.save_components(self.shadow_trainer.components)
        return state | {"measurement": self.measurement, "workers": self.settings.workers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.script.load_components(self.shadow_trainer.components, state)
        self.measurement = tree_map_only(Tensor, lambda tensor: tensor.numpy()[()], state["measurement"])
        self.chosen_steps = set(self.measurement.get("chosen", ()))
        if not self.measurement:  # the run was finished, and may have been extended
            self.plan_measurement()
        elif "jobs" in self.measurement:
            self.migrate_format_1()

    def migrate_format_1(self) -> None:
        """Format 1 kept every job's result, and a job had a multiple of ROLLOUT_ENV_COUNT rollouts."""
        self.measurement["progress"] = {}
        for purpose, results in self.measurement.pop("jobs").items():
            if results and purpose != "gradients":
                job_size = max(ROLLOUT_ENV_COUNT, *(result.shape[1] for result in results.values()))
                results = {
                    (index * job_size + start) // ROLLOUT_ENV_COUNT: result[:, start : start + ROLLOUT_ENV_COUNT]
                    for index, result in results.items()
                    for start in range(0, result.shape[1], ROLLOUT_ENV_COUNT)
                }
            self.get_progress(purpose)["results"] = results


class Simulator:
    """Runs a policy snapshot in environments that have no time limit. Each worker process has one."""

    def __init__(
        self, script: Script, args: ScriptArgs, envs: list[gym.Env], check_cancelled: Callable[[], None]
    ) -> None:
        self.script, self.args, self.envs = script, replace(args, device="cpu"), envs
        self.check_cancelled = check_cancelled
        self.action_space = cast(gym.spaces.Box, envs[0].action_space)
        self.low, self.high = self.action_space.low.flatten(), self.action_space.high.flatten()
        self.obs_dim = gym.spaces.flatdim(envs[0].observation_space)
        self.agent: Any = script.Agent(self.args, self.obs_dim, len(self.low))
        self.on_policy_script = cast(OnPolicyScript, script)
        self.run_actor = script.ActorRunner("cpu", uses_numpy=True)

    def load_snapshot(self, snapshot: PolicySnapshot) -> None:
        self.snapshot = snapshot
        self.agent.actor.load_state_dict(snapshot.actor)

    def sample_action(self, obs: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """The actions for raw observations [n, obs_dim], and their entropy bonus."""
        if self.snapshot.obs_normalizer:
            return self.run_actor(self.agent.actor, self.snapshot.obs_normalizer.normalize(obs), noise), 0.0
        action, log_prob = self.run_actor(self.agent.actor, obs.astype(np.float32), noise)
        return np.asarray(action), -self.snapshot.ent_coef * np.asarray(log_prob)

    def scale_reward(self, reward: Any) -> Any:
        return_var = self.snapshot.return_var
        return reward if return_var is None else self.on_policy_script.standardize(reward, 0.0, return_var)

    @torch.inference_mode()
    def run_rollouts(self, starts: Sequence[Probe], horizon: int, rng: np.random.Generator) -> np.ndarray:
        """One rollout from each start. Returns their discounted returns and their lengths, [2, starts]."""
        returns, lengths = result = np.zeros((2, len(starts)))
        for env, start in zip(self.envs, starts, strict=False):
            restore_env_state(env, start["simulator"], rng)
        active, obs = np.arange(len(starts)), np.array([start["obs"] for start in starts])

        for t in range(horizon):
            self.check_cancelled()
            action, bonus = self.sample_action(obs, rng.standard_normal((len(active), len(self.low)), np.float32))
            if t == 0 and "action" in starts[0]:  # Q(s, a): the first action is given, and has no entropy bonus
                action, bonus = np.array([start["action"] for start in starts]), 0.0
            action = self.script.convert_action(action, self.low, self.high, self.args)
            action = action.astype(self.low.dtype, copy=False).reshape(-1, *self.action_space.shape)
            transitions = [self.envs[index].step(row) for index, row in zip(active.tolist(), action, strict=True)]
            next_obs, reward, terminated, *_ = zip(*transitions, strict=True)
            obs = np.array(next_obs, np.float64).reshape(len(active), -1)
            returns[active] += self.args.gamma**t * (self.scale_reward(np.array(reward, np.float64).ravel()) + bonus)
            lengths[active] += 1
            if any(terminated):  # a truncation does not end a rollout
                is_active = ~np.array(terminated, bool).ravel()
                active, obs = active[is_active], obs[is_active]
                if not len(active):
                    break
        if not np.isfinite(returns).all():
            raise self.script.TrainingError(f"a Monte-Carlo rollout of {self.args.env_id} has a non-finite return")
        return result

    def collect_batch(self, size: int, rng: np.random.Generator) -> ppo.Batch:
        """Fresh transitions as training collects them, with the time limit, but with frozen normalisers."""
        assert self.snapshot.obs_normalizer
        normalize = self.snapshot.obs_normalizer.normalize
        rollout = self.on_policy_script.Rollout(size, 1, self.obs_dim, len(self.low))
        with self.script.make_env(self.args) as raw_env:
            env = self.script.ReplayableEnv(raw_env, self.args, int(rng.integers(2**32)))
            obs = normalize(env.obs)
            for noise in rng.standard_normal((size, 1, len(self.low)), np.float32):
                self.check_cancelled()
                action = self.run_actor(self.agent.actor, obs[None], noise)[0]
                raw_next_obs, reward, terminated, episode = env.step(action)
                next_obs = normalize(raw_next_obs)
                rollout.add(obs, action, next_obs, reward, terminated, episode is not None)
                obs = normalize(env.obs) if episode else next_obs
        batch = rollout.pop_batch("cpu")
        return batch._replace(reward=self.scale_reward(batch.reward))

    def compute_policy_gradients(self, sizes: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        """The gradients of one fresh batch, [sizes, critics + 2, parameters]. A smaller size is a prefix of the batch.

        Their weights are each critic's centred advantages, as in training; then the returns; then the centred returns.
        """
        full_batch, actor, critic = self.collect_batch(max(sizes), rng), self.agent.actor, self.agent.critic.eval()
        gradients = []
        for size in sizes:
            batch, weights = self.script.Batch(*(column[:size] for column in full_batch)), []
            for critic_state in self.snapshot.critics:
                critic.load_state_dict(critic_state)
                advantage, _ = critic.estimate_advantage(batch)
                weights.append(advantage - advantage.mean())
            zero = torch.zeros_like(batch.reward)
            returns = self.on_policy_script.compute_gae(batch, zero, zero, self.args.gamma, 1.0)
            log_prob = actor.log_prob(batch.obs[:, 0], batch.action[:, 0])
            for weight in (*weights, returns, returns - returns.mean()):
                grads = torch.autograd.grad((weight[:, 0] * log_prob).mean(), [*actor.parameters()], retain_graph=True)
                gradients.append(nn.utils.parameters_to_vector(grads).numpy())
        return np.reshape(gradients, (len(sizes), len(self.snapshot.critics) + 2, -1))


# ======================================================================================================================
# The study ends here. What follows saves an environment's state, runs the workers, and parses the command line.
# ======================================================================================================================

CACHED_KINEMATIC_FIELDS = "xpos", "xipos", "site_xpos"  # rewards read these before a step, as the last step left them


def is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return all(map(is_numeric, value)) if type(value) in (list, tuple) else type(value) in (bool, int, float)


def copy_numeric(value: Any) -> Any:
    """A deep copy, several times as fast as `copy.deepcopy`, which would slow short rollouts."""
    if type(value) in (list, tuple):
        return type(value)(map(copy_numeric, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def save_env_state(env: gym.Env) -> dict[str, Any]:
    """An environment's numeric attributes and MuJoCo's state. A deep copy of the environment would lose the latter."""
    core: Any = env.unwrapped
    state = {"attributes": {name: copy_numeric(value) for name, value in vars(core).items() if is_numeric(value)}}
    if (mujoco := sys.modules.get("mujoco")) and isinstance(vars(core).get("data"), mujoco.MjData):
        physics = np.empty(mujoco.mj_stateSize(core.model, mujoco.mjtState.mjSTATE_INTEGRATION))
        mujoco.mj_getState(core.model, core.data, physics, mujoco.mjtState.mjSTATE_INTEGRATION)
        state["mujoco"] = {name: getattr(core.data, name).copy() for name in CACHED_KINEMATIC_FIELDS}
        state["mujoco"]["physics"] = physics
    return state


def restore_env_state(env: gym.Env, state: dict[str, Any], rng: np.random.Generator) -> None:
    """Load a saved state into `env`, whose `np_random` then draws from `rng`."""
    core: Any = env.unwrapped
    is_legacy = isinstance(core.np_random, np.random.RandomState)
    core.np_random = np.random.RandomState(rng.bit_generator) if is_legacy else rng
    env.reset()
    vars(core).update({name: copy_numeric(value) for name, value in state["attributes"].items()})
    if saved := state.get("mujoco"):
        import mujoco

        mujoco.mj_setState(core.model, core.data, saved["physics"], mujoco.mjtState.mjSTATE_INTEGRATION)
        mujoco.mj_forward(core.model, core.data)  # it changes the solver's warm start, so the state is set again
        mujoco.mj_setState(core.model, core.data, saved["physics"], mujoco.mjtState.mjSTATE_INTEGRATION)
        for name in CACHED_KINEMATIC_FIELDS:
            getattr(core.data, name)[:] = saved[name]


@contextlib.contextmanager
def open_rollout_env(script: Script, args: ScriptArgs) -> Iterator[gym.Env]:
    with script.make_env(args, max_episode_steps=-1) as env:
        env.reset(seed=args.seed)  # some environments choose the type of their np_random only when seeded
        yield env if isinstance(env.observation_space, gym.spaces.Box) else gym.wrappers.FlattenObservation(env)


def validate_restorable(script: Script, args: ScriptArgs) -> None:
    """Reject an environment unless a second instance, restored to the first one's state, continues identically."""
    with script.isolate_global_rngs(), contextlib.ExitStack() as stack:
        args = script.resolve_args(args, script.validate_env(args))
        original, restored = (stack.enter_context(open_rollout_env(script, args)) for _ in range(2))
        space = cast(gym.spaces.Box, original.action_space)
        space.seed(0)
        for step_count in (0, 3, 10, 30):
            original.reset()
            for _ in range(step_count):
                if any(original.step(np.zeros_like(space.low).clip(space.low, space.high))[2:4]):
                    original.reset()
            restore_env_state(restored, save_env_state(original), np.random.default_rng(step_count))
            restored.unwrapped.np_random = copy.deepcopy(original.np_random)
            for _ in range(10):
                action, rng_states = space.sample(), script.get_global_rng_states()
                expected: Any = copy.deepcopy(original.step(action.copy())[:4])
                script.set_global_rng_states(rng_states)
                actual: Any = restored.step(action)
                if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(actual[:3], expected[:3], strict=True)):
                    raise script.ConfigurationError(
                        f"cannot restore a state of {args.env_id}: a restored instance continues differently, so true"
                        " values would be wrong. The study needs an environment that keeps its state in MuJoCo or in"
                        " numeric attributes, and draws its noise from np_random or the global generators"
                    )
                if any(expected[2:]):
                    break


def run_worker(connection: Connection, script_name: str, args: ScriptArgs) -> None:
    """Reply to each job with its result or an error message, until the parent closes the connection or dies."""
    script = cast(Script, importlib.import_module(script_name))

    def check_cancelled() -> None:
        if select.select([connection], [], [], 0)[0]:  # during a job, the only possible input is the end of the file
            sys.exit()

    # A terminal or Slurm signals every process. Only the parent reacts: it saves, and then closes the connection.
    with script.handle_cli_errors(), script.handle_stop_signals(lambda _: None), contextlib.ExitStack() as stack:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, script.STOP_SIGNALS)
        threadpool_limits(1)
        torch.set_num_threads(1)
        try:
            envs = [stack.enter_context(open_rollout_env(script, args)) for _ in range(ROLLOUT_ENV_COUNT)]
            simulator = Simulator(script, args, envs, check_cancelled)
            connection.send(None)  # ready
            while True:
                snapshot, job, rng = pickle.loads(connection.recv_bytes())
                if snapshot:
                    simulator.load_snapshot(snapshot)
                script.seed_global_rngs(int(rng.spawn(1)[0].integers(2**63)))
                connection.send(job(simulator, rng=rng))
        except Exception as error:
            is_expected = isinstance(error, script.TrainingError)
            with contextlib.suppress(OSError):  # the connection is closed
                connection.send(str(error) if is_expected else f"a worker process failed:\n{traceback.format_exc()}")


class WorkerPool(contextlib.ExitStack):
    """Processes that each run one job at a time. Unlike an Executor's, they can stop mid-job and still clean up."""

    def __init__(self, script: Script) -> None:
        super().__init__()
        self.script = script
        self.connections: list[Connection] = []

    def start(self, args: ScriptArgs, worker_count: int) -> None:
        context = multiprocessing.get_context("forkserver")  # this process has threads, so forking it could deadlock
        context.set_forkserver_preload([self.script.__name__])
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.script.STOP_SIGNALS)  # until a worker has its handlers
        try:
            for _ in range(worker_count):
                connection, worker_connection = context.Pipe()
                process = context.Process(target=run_worker, args=(worker_connection, self.script.__name__, args))
                with worker_connection:
                    process.start()
                self.callback(process.kill)  # if an environment blocks
                self.callback(process.join, timeout=10)
                self.connections.append(connection)
        finally:
            for connection in self.connections:
                self.enter_context(connection)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for connection in self.connections:
            self.receive(connection)

    def receive(self, connection: Connection) -> Any:
        try:
            result = connection.recv()
        except (EOFError, ConnectionError) as error:
            raise self.script.TrainingError("a worker process died") from error
        if isinstance(result, str):
            raise self.script.TrainingError(result)
        return result

    def run(self, snapshot: PolicySnapshot, jobs: Iterator[tuple[int, Job, np.random.Generator]]) -> Iterator[dict]:
        """Send a job to each idle worker. Yield the new results by index, at least four times a second."""
        running: dict[Connection, int] = {}
        idle = self.connections
        while idle or running:
            for connection, (index, job, rng) in zip(idle, jobs, strict=False):
                running[connection] = index
                with contextlib.suppress(ConnectionError):  # `receive` reports it
                    # Plain pickle, because `send` would move every tensor into shared memory.
                    connection.send_bytes(pickle.dumps((snapshot if idle is self.connections else None, job, rng)))
            idle = cast(list[Connection], wait(running, timeout=0.25 if running else 0))
            yield {running.pop(connection): self.receive(connection) for connection in idle}


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def print_summary(directory: Path, settings: Settings) -> None:
    """Print the last measurement from the files, so that a finished run shows it again."""
    titles = {"critics.csv": "The critics against the true values"}
    titles |= {"gradients.csv": "The policy gradients"} if settings.gradients else {}
    shown = "role alpha batch_size mse bias variance mse_denoised target_mse delta_mse delta_mse_se"
    for name, title in titles.items():
        rows = list(csv.DictReader((directory / name).read_text().splitlines()))
        rows = [row for row in rows if row["step"] == rows[-1]["step"]]
        keys = [key for key in rows[0] if key in shown.split() or key.endswith("cosine")]
        lines = [keys] + [[f"{float(row[key]):.4g}" if "." in row[key] else row[key] for key in keys] for row in rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        print(f"\n{title} at step {int(rows[0]['step']):,}")
        for line in lines:
            print("  ".join(map(str.rjust, line, widths)))


def import_script(algorithm: str) -> Script:
    return cast(Script, importlib.import_module(f"bivwac_{algorithm}_continuous"))


def get_constant_alpha(args: ScriptArgs) -> float | None:
    """The main critic's α, or None if it follows a schedule."""
    return args.alpha if args.final_alpha in (None, args.alpha) else None


def get_fixed_settings(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in asdict(settings).items() if name != "workers"}


def validate_study_resume(settings: Settings, config: Mapping[str, Any]) -> None:
    """Reject settings that differ from those in a saved run's configuration. Only --workers may change."""
    error_type = import_script(config["algorithm"]).ConfigurationError
    if "study" not in config:
        raise error_type(f"{config['run_dir']} holds a plain training run, not a critic study")
    for name, value in get_fixed_settings(settings).items():
        if not np.array_equal(value, expected := config["study"][name]):
            raise error_type(
                f"--{name.replace('_', '-')} mismatch: checkpoint has {expected}, command line has {value}"
            )


def parse_args(script: Script, argv: Sequence[str]) -> tuple[ScriptArgs, Settings]:
    """The script's settings, and the study's with every default resolved. A resume defaults to the saved values."""
    all_flags = tuple[Annotated[script.Args, tyro.conf.arg(name="")], Annotated[Settings, tyro.conf.arg(name="")]]  # type: ignore[name-defined]
    tyro.cli(all_flags, args=argv, description=__doc__, prog=f"{Path(sys.argv[0]).name} {script.ALGORITHM}")  # --help
    settings, script_argv = tyro.cli(Settings, args=argv, return_unknown_args=True)
    args, config = script.parse_args(script_argv), None
    if args.run_dir and os.path.exists(checkpoint_path := Path(args.run_dir, "checkpoint.pt")):
        checkpoint = script.read_file(checkpoint_path, "run", mmap=True)
        config = checkpoint["config"]
        saved = Settings(**config.get("study", {}), workers=checkpoint["run"].get("workers"))
        settings, _ = tyro.cli(Settings, args=argv, default=saved, return_unknown_args=True)

    script.validate_ranges(settings, RULES)
    sizes = tuple(sorted(set(settings.gradient_batch_sizes)))
    if not sizes:
        raise script.ConfigurationError("--gradient-batch-sizes needs at least one size")
    if args.gamma == 1 and not settings.horizon:
        raise script.ConfigurationError("--gamma 1 needs a --horizon, or a Monte-Carlo rollout might never end")
    if script.ALGORITHM == "sac":
        if settings.gradients:
            raise script.ConfigurationError("--gradients is for PPO and TRPO: SAC's policy gradient has no baseline")
        if cast("sac.Args", args).buffer_size < args.num_envs:
            raise script.ConfigurationError(f"--buffer-size must be at least --num-envs, which is {args.num_envs}")

    horizon = settings.horizon or math.ceil(math.log(1e-3) / math.log(max(args.gamma, 1e-3)))
    main_alpha = get_constant_alpha(args)
    alphas = {0.0, 1e-4, 0.01} - {main_alpha} if settings.shadow_alphas is None else set(settings.shadow_alphas)
    alphas |= {0.5} - {main_alpha}
    settings = replace(settings, shadow_alphas=tuple(sorted(alphas)), horizon=horizon, gradient_batch_sizes=sizes)
    if config:
        validate_study_resume(settings, config)
    has_gradient_flags = (settings.gradient_batches, sizes) != (
        Settings.gradient_batches,
        Settings.gradient_batch_sizes,
    )
    if has_gradient_flags and not settings.gradients:
        raise script.ConfigurationError(
            "--gradient-batches and --gradient-batch-sizes have no effect without --gradients"
        )
    return args, settings


def run_study(script: Script, argv: Sequence[str]) -> None:
    with script.handle_cli_errors():
        args, settings = parse_args(script, argv)
        validate_restorable(script, args)
        with script.open_trainer(args) as trainer:
            directory = script.run_training_loop(trainer, [CriticStudy(script, trainer, settings)])
        print_summary(directory, settings)


def main(argv: Sequence[str] | None = None) -> None:
    algorithm, *flags = (sys.argv[1:] if argv is None else argv) or [""]
    if algorithm in ("-h", "--help"):
        print(f"{__doc__}\nFor the flags, put --help after one of {', '.join(ALGORITHMS)}.")
    elif algorithm in ALGORITHMS:
        run_study(import_script(algorithm), flags)
    else:
        print(f"error: the first argument must be one of {', '.join(ALGORITHMS)}, not {algorithm!r}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
