"""Typed access to the training scripts and the critic study. They import torch, so they are loaded on demand."""

import contextlib
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import Field
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, cast, runtime_checkable

from . import InputError

if TYPE_CHECKING:
    import gymnasium as gym
    import numpy as np
    from torch import Tensor, nn

Algorithm = Literal["sac", "ppo", "trpo"]


class Settings(Protocol):
    """A frozen dataclass whose fields are command-line flags."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


class ScriptArgs(Settings, Protocol):
    """The fields of a script's `Args` that the analysis reads."""

    env_id: str
    env_kwargs: str
    exp_name: str | None
    alpha: float
    correction: bool
    seed: int
    total_timesteps: int
    preset: str
    threads: int
    snapshot_frequency: int | None


class Trainer(Protocol):
    args: ScriptArgs

    def export_policy(self) -> "dict[str, Tensor | np.ndarray]": ...


@runtime_checkable
class ReplayTrainer(Protocol):
    buffer: object


@runtime_checkable
class Script(Protocol):
    """A training script, installed or edited."""

    __file__: str
    ALGORITHM: Algorithm
    SCRIPT_SHA256: str
    Args: type[ScriptArgs]
    ConfigurationError: type[Exception]

    def bivwac_loss(self, prediction: "Tensor", target: "Tensor", alpha: "float | Tensor") -> "Tensor": ...
    def bivwac_correction(self, prediction: "Tensor", target: "Tensor", alpha: "float | Tensor") -> "Tensor": ...

    def parse_args(self, argv: Sequence[str]) -> ScriptArgs: ...
    def load_args(self, config: Mapping[str, Any]) -> ScriptArgs: ...
    def validate_resume(self, args: ScriptArgs, config: Mapping[str, Any]) -> None: ...

    def make_env(self, args: ScriptArgs, **options: Any) -> "gym.Env": ...
    def validate_env(self, args: ScriptArgs) -> "gym.Space": ...
    def seed_global_rngs(self, seed: int) -> None: ...
    def open_trainer(self, args: ScriptArgs) -> AbstractContextManager[Trainer]: ...

    def read_file(self, path: Path, key: str, mmap: bool = False) -> dict[str, Any]: ...
    def write_file(self, path: Path, content: bytes | dict[str, Any]) -> None: ...
    def load_policy(self, path: Path, deterministic: bool = True) -> "Callable[[Any], np.ndarray]": ...
    def load_policy_module(self, path: Path) -> "tuple[nn.Module, gym.Space, Sequence[int]]": ...

    def handle_stop_signals(self, handler: Callable[[int], object]) -> AbstractContextManager[None]: ...
    def handle_cli_errors(self) -> AbstractContextManager[None]: ...


class CriticStudy(Protocol):
    """critic_compare.py."""

    __file__: str
    Settings: type[Settings]

    def parse_args(self, script: Script, argv: Sequence[str]) -> "tuple[ScriptArgs, Any]": ...
    def validate_restorable(self, script: Script, args: ScriptArgs) -> None: ...
    def validate_study_resume(self, settings: Any, config: Mapping[str, Any]) -> None: ...


def load_critic_study() -> CriticStudy:
    return cast(CriticStudy, importlib.import_module("critic_compare"))


def load_script(algorithm: str, path: Path | None = None) -> Script:
    """The installed script of `algorithm`, or the edited copy at `path`."""
    if path is None:
        return cast(Script, importlib.import_module(f"bivwac_{algorithm}_continuous"))
    script = load_edited_script(path)
    if algorithm != script.ALGORITHM:
        raise InputError(f"--script {path} implements {script.ALGORITHM}, not {algorithm}")
    return script


def load_edited_script(path: Path) -> Script:
    try:  # compiled from source: a cached .pyc misses an edit that keeps the file's size and mtime second
        code = compile(path.read_bytes(), path.resolve(), "exec")
    except (OSError, SyntaxError) as error:
        raise InputError(f"cannot load --script {path}: {error}") from None
    if "SCRIPT_SHA256" not in code.co_names or not isinstance(module := execute_module(path.resolve(), code), Script):
        raise InputError(f"--script {path} is not a copy of a current training script: its runtime section differs")
    return module


@functools.cache
def execute_module(path: Path, code: CodeType) -> object:
    name = f"bivwac_edited_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    module = importlib.util.module_from_spec(ModuleSpec(name, SourceFileLoader(name, str(path))))
    module.__file__ = str(path)
    sys.modules[name] = module  # dataclasses and tyro look it up by name
    sys.path.append(str(path.parent))  # `python PATH` finds the modules beside the script too
    exec(code, vars(module))
    return module


@contextlib.contextmanager
def open_script(algorithm: str, path: Path | None = None) -> Iterator[Script]:
    """Load a script. Inside the block, its ConfigurationError becomes an InputError."""
    script = load_script(algorithm, path)
    try:
        yield script
    except script.ConfigurationError as error:
        raise InputError(str(error)) from None


@contextlib.contextmanager
def keep_environment_traceback() -> Iterator[None]:
    """Wrap an environment's OSError, which the dispatcher would print as a file error, without its traceback."""
    try:
        yield
    except OSError as error:
        raise RuntimeError(f"the environment raised {error!r}") from error
