"""Detect the Python state and the side effects that a recorded graph would freeze or drop."""

import contextlib
import inspect
import pickle
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import UnsupportedEditError

PURE_PACKAGES = {"torch", "builtins", "math", "_operator", "itertools", "functools", "_functools", "contextlib"}
IMPURE_BUILTINS = (print, input, open, next, eval, exec, breakpoint, id)
TENSOR_EXPORTS = (Tensor.tolist, Tensor.numpy)  # these bypass the dispatcher, so the recorder cannot see them
MONITORING_TOOL_ID = 4  # not reserved for debuggers, coverage or profilers


def get_children(value: Any, script_name: str) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, FunctionType) and value.__module__ == script_name:
        nonlocals = inspect.getclosurevars(value).nonlocals if value.__closure__ else {}
        return vars(value) | dict(nonlocals) | {"defaults": (value.__defaults__, value.__kwdefaults__)}
    if isinstance(value, nn.Module) or getattr(value, "__module__", None) == script_name:
        return getattr(value, "__dict__", None)
    return None


def describe_leaf(value: Any) -> object:
    with contextlib.suppress(Exception):
        if not (callable(value) or isinstance(value, ModuleType)):
            return value.detach().numpy().tobytes() if isinstance(value, Tensor) else pickle.dumps(value)
    return id(value)


def snapshot_python_state(script_name: str, agent: nn.Module | None = None) -> dict[str, object]:
    """A comparable description of everything that the script's globals and the agent's attributes hold, by path."""
    snapshot: dict[str, object] = {}
    visited: set[int] = set()

    def visit(path: str, value: Any, is_in_agent: bool) -> None:
        children = get_children(value, script_name)
        if is_in_agent and isinstance(value, Tensor):  # the graph tracks its values, but not a replacement or `.grad`
            snapshot[path] = id(value), value.data_ptr(), value.requires_grad, value.is_leaf and value.grad is None
        elif children is None:
            snapshot[path] = describe_leaf(value)
        elif id(value) not in visited:
            if not isinstance(value, tuple):
                visited.add(id(value))
            for key, child in children.items():
                if not str(key).startswith("__"):
                    visit(
                        path if key in ("_modules", "_buffers", "_parameters") else f"{path}.{key}", child, is_in_agent
                    )

    visit(".agent", agent, True)
    visit("", vars(sys.modules[script_name]), False)
    return snapshot


def validate_unchanged(before: Mapping[str, object], after: Mapping[str, object], actor: str) -> None:
    for path in {**before, **after}:
        if before.get(path) != after.get(path):
            advice = "keep such state in a buffer of the agent and modify it in place"
            raise UnsupportedEditError(f"{actor} changes the Python state `{path[1:]}`; {advice}")


def get_package(callee: Any) -> str:
    """The top-level package that defines a function, or the class of a method."""
    owner = getattr(callee, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType):
        callee = owner if isinstance(owner, type) else type(owner)
    callee = getattr(callee, "__objclass__", callee)
    return (getattr(callee, "__module__", None) or type(callee).__module__).partition(".")[0]


@contextlib.contextmanager
def reject_side_effects(script_name: str) -> Iterator[None]:
    """Within the block, the script may call only itself, torch and pure functions."""
    script_path = sys.modules[script_name].__file__
    pure_packages = PURE_PACKAGES | {script_name.partition(".")[0]}
    causes: list[str] = []
    thread_id = threading.get_ident()

    def inspect_call(code: CodeType, offset: int, callee: Any, first_argument: Any) -> object:
        is_script = code.co_filename == script_path and not code.co_qualname.startswith("handle_stop_signals")
        if threading.get_ident() != thread_id:  # the progress bar writes through the script's stream
            return None
        if not is_script and code.co_name != "__array__":  # by which a NumPy function reads a tensor
            return sys.monitoring.DISABLE
        is_impure = any(callee is function for function in TENSOR_EXPORTS + IMPURE_BUILTINS)
        if is_impure or (is_script and not isinstance(callee, np.ufunc) and get_package(callee) not in pure_packages):
            name = getattr(callee, "__qualname__", type(callee).__qualname__)
            causes.append(f"{code.co_qualname} calls `{name}`, which would run once instead of in every step")
        return None

    monitoring = sys.monitoring
    monitoring.use_tool_id(MONITORING_TOOL_ID, "bivwac")
    try:
        monitoring.register_callback(MONITORING_TOOL_ID, monitoring.events.CALL, inspect_call)
        monitoring.set_events(MONITORING_TOOL_ID, monitoring.events.CALL)
        yield
    finally:
        monitoring.set_events(MONITORING_TOOL_ID, monitoring.events.NO_EVENTS)
        monitoring.free_tool_id(MONITORING_TOOL_ID)
        if causes:
            raise UnsupportedEditError(causes[0])


def validate_attributes(script_name: str, agent: nn.Module) -> None:
    """Reject parts of the agent whose code `reject_side_effects` does not inspect."""
    for module in agent.modules():
        for value in [module, *torch.utils._pytree.tree_leaves(vars(module))]:
            is_foreign = callable(value) and get_package(value) not in PURE_PACKAGES | {script_name.partition(".")[0]}
            if is_foreign or isinstance(value, torch.optim.Optimizer):
                name = getattr(value, "__qualname__", type(value).__qualname__)
                raise UnsupportedEditError(f"{type(module).__name__} holds `{name}`, whose state cannot be traced")
