"""One run inside a worker: the script's training loop, with a pause wherever it needs the device."""

import errno
import math
import threading
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..spec import RunSpec
from . import UnsupportedEditError
from .interface import Logger, RunDirectory, SacScript, SacTrainer
from .python_state import snapshot_python_state, validate_unchanged
from .slots import Request, RunTensors
from .tracing import get_agent_tensors, trace_agent

DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Assignment:
    """A run, its position in the shared memory, and the graph that its group executes."""

    spec: RunSpec
    group_index: int
    slot_index: int
    fingerprint: str
    batch_type: str
    config: Mapping[str, Any]  # additions to config.json


class AgentOnDevice:
    """Stands in for `trainer.agent` while the device holds its tensors, so that nothing can use stale weights."""

    def __init__(self, alpha: Tensor) -> None:
        self.critic, self.alpha = self, alpha  # the logger reads `agent.critic.alpha`

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedEditError(f"it uses the agent's `{name}` between two checkpoints, when that is on the device")


def compute_checkpoint_time(interval: float) -> float:
    """The next multiple of `interval`. A write stalls the whole group, so all runs write at the same time."""
    now = time.monotonic()
    return now - math.fmod(now, interval) + interval if interval else now


class LockstepLoop:
    """`Trainer.step` and the loop around it. One round of the device performs an update and selects the next action."""

    def __init__(
        self, script: SacScript, trainer: SacTrainer, logger: Logger, slot: RunTensors, metric_names: list[str]
    ) -> None:
        self.script, self.trainer, self.logger, self.slot = script, trainer, logger, slot
        self.metric_names, self.metrics = metric_names, slot.metrics[:-1].numpy()
        self.alpha, self.updated_alpha = slot.update_inputs[-1].numpy(), slot.metrics[-1].numpy()
        self.obs, self.noise, self.action = (tensor.numpy() for tensor in (*slot.act_inputs, slot.action))
        self.batch_tensors = slot.update_inputs[:-1]
        self.batch_shapes = [tensor.shape for tensor in self.batch_tensors]

    def request_action(self) -> tuple[np.ndarray, np.ndarray]:
        """`Trainer.select_action`. The action is valid after the next round."""
        trainer, obs = self.trainer, self.script.stack_obs(self.trainer.envs)
        if trainer.global_step < trainer.args.learning_starts:
            return obs, trainer.select_action(obs)
        self.obs[:] = obs
        self.noise[:] = trainer.sample_noise(len(obs))
        return obs, self.action

    def write_batch(self) -> None:
        batch, noise = self.trainer.sample_batch()
        tensors = [*batch, noise]
        if [tensor.shape for tensor in tensors] != self.batch_shapes:
            raise UnsupportedEditError("the shapes that `Trainer.sample_batch` returns change during the run")
        torch._foreach_copy_(self.batch_tensors, tensors)

    def train_until(self, deadline: float, stop_event: threading.Event) -> Generator[Request | None]:
        """Upload the agent, train until a checkpoint or a snapshot needs it, and download it."""
        trainer, slot, agent = self.trainer, self.slot, self.trainer.agent
        tensors = [tensor.detach() for tensor in get_agent_tensors(agent)]
        torch._foreach_copy_(slot.state, tensors)
        self.alpha[...] = agent.critic.alpha.item()
        obs, action = self.request_action()
        trainer.agent, needs_agent = AgentOnDevice(slot.update_inputs[-1]), False
        yield Request.UPLOAD

        while not needs_agent:
            episodes = trainer.step_and_store(obs, action.copy())
            yield None
            args, step = trainer.args, trainer.global_step
            if args.final_alpha:
                self.alpha[...] = self.script.compute_alpha(args, step)
            for _ in range(args.gradient_steps - 1):
                self.write_batch()
                yield Request.UPDATE
                self.alpha[...] = self.updated_alpha
            self.write_batch()
            has_snapshot = bool(args.snapshot_frequency and step % args.snapshot_frequency < args.num_envs)
            if (
                needs_agent := has_snapshot
                or trainer.is_finished
                or stop_event.is_set()
                or time.monotonic() >= deadline
            ):
                yield Request.DOWNLOAD
                torch._foreach_copy_(tensors, slot.state)
                trainer.agent = agent
            else:
                obs, action = self.request_action()
                yield Request.UPDATE
                self.alpha[...] = self.updated_alpha
            metrics = dict(zip(self.metric_names, self.metrics.tolist(), strict=True))
            self.logger.log_step(self.script.StepResult(episodes, metrics, []))
            if not needs_agent:
                yield None


def train_to_end(loop: LockstepLoop, directory: RunDirectory, stop_event: threading.Event) -> Generator[Request | None]:
    trainer, script_name = loop.trainer, loop.script.__name__
    script_state = snapshot_python_state(script_name)

    def is_running() -> bool:
        return not (trainer.is_finished or stop_event.is_set())

    def save_checkpoint() -> None:
        validate_unchanged(script_state, snapshot_python_state(script_name), "the trainer")
        directory.save()

    while is_running() and trainer.global_step + trainer.args.num_envs <= trainer.args.learning_starts:
        loop.logger.log_step(trainer.step())  # it neither acts with the agent nor updates it
        directory.save_if_due()
    yield Request.NOTHING  # the device compiles meanwhile, which a stop signal may interrupt

    interval = trainer.args.checkpoint_seconds
    deadline = compute_checkpoint_time(0 if directory.has_unsaved_config else interval)
    is_saved = directory.has_unsaved_config  # an extension that is stopped before its first step stays finished
    while is_running():
        yield from loop.train_until(deadline, stop_event)
        if is_saved := time.monotonic() >= deadline:
            deadline = compute_checkpoint_time(interval)
            save_checkpoint()
    if not is_saved:
        save_checkpoint()


def train_run(
    script: SacScript, assignment: Assignment, slot: RunTensors, stop_event: threading.Event
) -> Generator[Request | None]:
    """The script's `main`. Yielding a request waits for a round of the device; None lets the worker's other runs go."""
    args, callback = script.parse_args(assignment.spec.flags), script.Callback()
    callback.config = {"compile": args.compile, "threads": args.threads, **assignment.config}
    with (
        script.open_trainer(replace(args, device="cpu", compile=False, threads=1)) as trainer,
        script.RunDirectory(trainer, [callback]) as directory,
    ):
        directory.open()
        if not directory.is_finished:
            trace = trace_agent(script, trainer.agent, assignment.batch_type, slot.update_inputs, slot.act_inputs)
            if trace.fingerprint != assignment.fingerprint:
                raise UnsupportedEditError("the update reads a Python value that differs between the seeds")
            print(f"Run directory: {directory.path} (batched, from step {trainer.global_step:,})")
            loop = LockstepLoop(script, trainer, script.Logger(directory), slot, trace.metric_names)
            del trace
            try:
                yield from train_to_end(loop, directory, stop_event)
            except (script.TrainingError, OSError) as error:
                if isinstance(error, OSError) and error.errno not in DISK_FULL_ERRORS:
                    raise  # from the environment, so it keeps its traceback
                advice = f"The last good checkpoint is in {directory.path}"
                raise script.TrainingError(f"near step {trainer.global_step}: {error}. {advice}") from error
    print(f"{'Finished' if directory.is_finished else 'Stopped and saved'}. The run is in {directory.path}")
