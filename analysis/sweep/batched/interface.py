"""What the batched job uses of the SAC script."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from torch import Tensor

from ...scripts import ScriptArgs, load_edited_script
from ..spec import Program


class SacArgs(ScriptArgs, Protocol):
    final_alpha: float | None
    num_envs: int
    learning_starts: int
    gradient_steps: int
    checkpoint_seconds: float
    device: str
    compile: bool
    track: bool
    run_dir: str | None


class SacTrainer(Protocol):
    args: SacArgs
    agent: Any  # an nn.Module with `actor`, `critic.alpha` and `update`
    envs: list[object]
    global_step: int
    is_finished: bool

    def step(self) -> object: ...
    def select_action(self, obs: np.ndarray) -> np.ndarray: ...
    def step_and_store(self, obs: np.ndarray, action: np.ndarray) -> object: ...
    def sample_batch(self) -> tuple[tuple[Tensor, ...], Tensor]: ...
    def sample_noise(self, *shape: int) -> np.ndarray: ...


class Callback(Protocol):
    config: Mapping[str, Any]


class RunDirectory(AbstractContextManager["RunDirectory"], Protocol):
    path: Path
    is_finished: bool
    has_unsaved_config: bool

    def open(self) -> None: ...
    def save(self) -> None: ...
    def save_if_due(self) -> None: ...


class Logger(Protocol):
    def log_step(self, result: object) -> None: ...


class SacScript(Protocol):
    __name__: str
    __file__: str
    ConfigurationError: type[Exception]
    TrainingError: type[Exception]

    def parse_args(self, argv: Sequence[str]) -> SacArgs: ...
    def select_device(self, name: str) -> str: ...
    def configure_torch(self, args: SacArgs) -> None: ...
    def open_trainer(self, args: SacArgs) -> AbstractContextManager[SacTrainer]: ...
    def stack_obs(self, envs: list[object]) -> np.ndarray: ...
    def compute_alpha(self, args: SacArgs, step: int) -> float: ...
    def handle_stop_signals(self, handler: Any) -> AbstractContextManager[None]: ...

    def Callback(self) -> Callback: ...
    def RunDirectory(self, trainer: SacTrainer, callbacks: Sequence["Callback"]) -> RunDirectory: ...  # type: ignore[valid-type]
    def Logger(self, directory: Any) -> Logger: ...
    def StepResult(self, episodes: object, metrics: Mapping[str, Tensor], critic_inputs: list[object]) -> object: ...


def load_program(program: Program) -> SacScript:
    program.validate_source()
    return cast(SacScript, load_edited_script(program.script_path))
