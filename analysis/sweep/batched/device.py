"""The stacked agents of a group on the device, and the round that updates them and selects their actions."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .graphs import stack_copies, vectorize_graph
from .slots import Request, RunTensors
from .tracing import AgentTrace

Graph = Callable[..., Tensor]


class Agents(Protocol):
    def start_round(self) -> None:
        """Read the group's requests and inputs from shared memory, and write its outputs there."""

    def is_round_complete(self) -> bool: ...


@contextlib.contextmanager
def pin_memory(memory: Tensor, device: str) -> Iterator[None]:
    """Page-lock host memory, which makes copies to and from a GPU asynchronous. They are correct without it."""
    with contextlib.ExitStack() as stack:
        if device.startswith("cuda"):
            runtime = torch.cuda.cudart()
            if status := int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
                print(f"Cannot pin the shared memory (CUDA error {status}), so copies are slower", file=sys.stderr)
                with contextlib.suppress(RuntimeError):  # the next kernel launch reports the error, and clears it
                    torch.ones(1, device=device)
            else:
                stack.callback(runtime.cudaHostUnregister, memory.data_ptr())
            stack.callback(torch.cuda.synchronize)
        yield


def compile_graph(graph: Graph, inputs: Sequence[Tensor]) -> Graph:
    options: dict[str, Any] = {"deterministic": True, "pattern_matcher": False}
    options |= {} if inputs[0].is_cuda else {"compile_threads": 1}
    compiled = torch.compile(graph, fullgraph=True, dynamic=False, options=options)
    try:
        compiled(*inputs)
    except torch._dynamo.exc.TorchDynamoException as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        print(f"Cannot compile the batched update, so it runs in eager mode: {reason}", file=sys.stderr)
        return graph
    return compiled


def bind_inputs(graph: Graph, inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
    """A function that runs `graph` on the current values of `inputs`. On a GPU it replays a CUDA graph."""
    if not inputs[0].is_cuda:
        return lambda: graph(*inputs)
    cuda_graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # autotuning and cuBLAS's initialisation cannot be captured
            graph(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(cuda_graph, stream=stream, capture_error_mode="thread_local"):
        output = graph(*inputs)

    def replay() -> Tensor:
        cuda_graph.replay()
        return output

    return replay


def copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source, non_blocking=destination.is_cuda or source.is_cuda)


class DeviceAgents:
    """Slots never interact, so one that holds no run, or a diverged one, only computes values that nobody reads."""

    def __init__(self, update: Graph, act: Graph, example: RunTensors, shared: RunTensors, device: str) -> None:
        self.shared, self.requests = shared, shared.request.numpy()
        self.state, self.update_inputs, self.act_inputs = (
            stack_copies(tensors, len(self.requests), device)
            for tensors in (example.state, example.update_inputs, example.act_inputs)
        )
        self.graphs = update, act  # a CUDA graph does not keep their constants and kernels alive
        self.update = bind_inputs(update, self.state + self.update_inputs)
        self.act = bind_inputs(act, self.state + self.act_inputs)
        self.completion = torch.cuda.Event() if self.state[0].is_cuda else None

    def start_round(self) -> None:
        shared = self.shared
        copy_tensors(self.update_inputs + self.act_inputs, shared.update_inputs + shared.act_inputs)
        metrics = self.update()
        for index, request in enumerate(self.requests.tolist()):
            if request in (Request.UPLOAD, Request.DOWNLOAD):
                on_device, on_host = ([tensor[index] for tensor in state] for state in (self.state, shared.state))
                copy_tensors(*((on_device, on_host) if request == Request.UPLOAD else (on_host, on_device)))
        copy_tensors([shared.metrics, shared.action], [metrics, self.act()])
        if self.completion is not None:
            self.completion.record()

    def is_round_complete(self) -> bool:
        return self.completion is None or self.completion.query()


def create_device_agents(trace: AgentTrace, groups: Sequence[RunTensors], device: str, compile: bool) -> list[Agents]:
    """The groups have equal shapes, so they share their graphs."""
    example, slot_count = trace.example, len(groups[0].request)
    update: Graph = vectorize_graph(trace.update, example.state + example.update_inputs, slot_count, device).forward
    act = vectorize_graph(trace.act, example.state + example.act_inputs, slot_count, device).forward
    if compile:
        update = compile_graph(update, stack_copies(example.state + example.update_inputs, slot_count, device))
    return [DeviceAgents(update, act, example, shared, device) for shared in groups]
