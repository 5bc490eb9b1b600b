"""Trace the script's `Agent.update` and `Actor`, and reject an agent that its graphs would not reproduce."""

import contextlib
import copy
import hashlib
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from . import UnsupportedEditError
from .graphs import UntraceableError, functionalize_graph, record_graph, stack_copies
from .interface import SacArgs, SacScript, SacTrainer
from .python_state import reject_side_effects, snapshot_python_state, validate_attributes, validate_unchanged
from .slots import RunTensors


@dataclass(frozen=True)
class AgentTrace:
    """One run's graphs. Each takes the state, which the update modifies in place, followed by its own inputs."""

    update: fx.GraphModule
    act: fx.GraphModule
    example: RunTensors
    metric_names: list[str]
    batch_type: str  # the name of the script's minibatch class
    fingerprint: str  # equal for runs that can share a graph


def get_agent_tensors(agent: nn.Module) -> list[Tensor]:
    """Parameters, buffers and plain tensor attributes, each once."""
    values = tree_leaves([vars(module) for module in agent.modules()])
    return list({id(value): value for value in values if isinstance(value, Tensor)}.values())


@contextlib.contextmanager
def guard_tracing(script: SacScript, agent: nn.Module, function_name: str) -> Iterator[None]:
    before = snapshot_python_state(script.__name__, agent)
    try:
        with reject_side_effects(script.__name__):
            yield
    except UntraceableError as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script.__file__]
        location = f"`{frames[-1].line}` (line {frames[-1].lineno})" if frames else function_name
        raise UnsupportedEditError(f"{location} {error}") from None
    validate_unchanged(before, snapshot_python_state(script.__name__, agent), function_name)


def call_update(
    script: SacScript, agent: nn.Module, batch_type: str, inputs: Sequence[Tensor]
) -> tuple[list[str], Tensor]:
    """The metrics' names, and their values followed by α, which the update may have changed."""
    alpha, (*batch, noise, scheduled_alpha) = agent.get_buffer("critic.alpha"), inputs
    alpha.copy_(scheduled_alpha)
    metrics, _, _ = agent.update(getattr(script, batch_type)(*batch), noise)  # type: ignore[operator]
    values = [torch.as_tensor(value).detach().to(alpha.dtype).reshape(()) for value in [*metrics.values(), alpha]]
    return list(metrics), torch.stack(values)


def compute_fingerprint(graphs: Sequence[fx.GraphModule], example: RunTensors, metric_names: Sequence[str]) -> str:
    shapes = [(tensor.shape, tensor.dtype) for tensor in tree_leaves(example)]
    constants = [(tensor.tolist(), tensor.dtype) for graph in graphs for tensor in graph.buffers()]
    return hashlib.sha256(
        repr(([graph.code for graph in graphs], constants, shapes, metric_names)).encode()
    ).hexdigest()


def trace_agent(
    script: SacScript, agent: nn.Module, batch_type: str, update_inputs: Sequence[Tensor], act_inputs: Sequence[Tensor]
) -> AgentTrace:
    """Trace a copy of `agent`. The values of the inputs do not matter."""
    validate_attributes(script.__name__, agent)
    agent, metric_names = copy.deepcopy(agent), list[str]()
    state, actor = get_agent_tensors(agent), agent.get_submodule("actor")
    initial_state = [tensor.detach().clone() for tensor in state]
    update_inputs, act_inputs = ([tensor.clone() for tensor in inputs] for inputs in (update_inputs, act_inputs))

    def update(*_: Tensor) -> Tensor:
        metric_names[:], values = call_update(script, agent, batch_type, update_inputs)
        return values

    with guard_tracing(script, agent, "Agent.update"):
        update_graph, metrics = record_graph(update, [*state, *update_inputs])
    with guard_tracing(script, agent, "Actor.forward"), torch.no_grad():
        act_graph, action = record_graph(lambda *_: actor(*act_inputs)[0], [*state, *act_inputs])
    example = RunTensors(initial_state, update_inputs, act_inputs, metrics, action, torch.tensor(0))
    fingerprint = compute_fingerprint([update_graph, act_graph], example, metric_names)
    return AgentTrace(update_graph, act_graph, example, metric_names, batch_type, fingerprint)


def sample_inputs(script: SacScript, trainer: SacTrainer) -> tuple[str, list[Tensor], list[Tensor]]:
    """Step until the buffer yields a minibatch. Return its type's name, and inputs for the update and the actor."""
    while True:
        obs = script.stack_obs(trainer.envs)
        trainer.step_and_store(obs, trainer.select_action(obs))
        try:
            batch, noise = trainer.sample_batch()
            break
        except ValueError:  # an edited buffer may need several transitions
            if trainer.global_step > trainer.args.learning_starts:
                raise
    if not (isinstance(batch, tuple) and all(isinstance(field, Tensor) for field in (*batch, noise))):
        raise UnsupportedEditError("`Trainer.sample_batch` must return a NamedTuple of tensors, and a noise tensor")
    update_inputs = [tensor.contiguous() for tensor in (*batch, noise, trainer.agent.critic.alpha.clone())]
    return (
        type(batch).__name__,
        update_inputs,
        [torch.tensor(obs).float(), torch.tensor(trainer.sample_noise(len(obs)))],
    )


def trace_settings(script: SacScript, args: SacArgs) -> AgentTrace:
    """Trace the agent of a temporary trainer. The result is functionalised, and compared with the agent itself."""
    with script.open_trainer(replace(args, device="cpu", compile=False)) as trainer:
        before = snapshot_python_state(script.__name__)
        batch_type, update_inputs, act_inputs = sample_inputs(script, trainer)
        validate_unchanged(before, snapshot_python_state(script.__name__), "the trainer")
        trace = trace_agent(script, trainer.agent, batch_type, update_inputs, act_inputs)
        _, other_inputs, _ = sample_inputs(script, trainer)

    state = trace.example.state
    try:
        update = functionalize_graph(trace.update, [*state, *update_inputs])
        act = functionalize_graph(trace.act, [*state, *act_inputs])
        torch.vmap(update)(*stack_copies([*state, *update_inputs], 2))
        torch.vmap(act)(*stack_copies([*state, *act_inputs], 2))
    except RuntimeError as error:
        raise UnsupportedEditError(f"Agent.update cannot be vectorised: {str(error).splitlines()[0]}") from None
    if act.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        raise UnsupportedEditError("Actor.forward modifies a tensor of the agent while it selects an action")

    actual = [tensor.clone() for tensor in state]
    actual.append(update(*actual, *other_inputs))
    expected = [*get_agent_tensors(trainer.agent), call_update(script, trainer.agent, batch_type, other_inputs)[1]]
    if not all(
        torch.allclose(*pair, rtol=1e-4, atol=1e-6, equal_nan=True) for pair in zip(actual, expected, strict=True)
    ):
        raise UnsupportedEditError("the recorded graph of Agent.update gives another result than the method itself")
    return replace(trace, update=update, act=act)
