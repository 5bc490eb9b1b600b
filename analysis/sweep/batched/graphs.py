"""Record a function of tensors as a graph of ATen operators, and vectorise that graph over runs."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten


class UntraceableError(Exception):
    """An operator whose result a graph of fixed shapes cannot reproduce."""


class GraphRecorder(TorchDispatchMode):
    """Appends each operator to a graph. Every run is traced, and `make_fx` takes a second for one update."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.constants, self.nodes = fx.Graph(), nn.Module(), WeakIdKeyDictionary()
        for index, tensor in enumerate(inputs):
            self.nodes[tensor] = self.graph.placeholder(f"input{index}")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise each worker imports the compiler

    def get_node(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if tensor not in self.nodes:
            name = f"constant{len(self.graph.nodes)}"
            self.constants.register_buffer(name, tensor.detach().clone())
            self.nodes[tensor] = self.graph.get_attr(name)
        return self.nodes[tensor]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise UntraceableError(f"draws random numbers ({func}), as dropout does; use the `noise` argument")
        if torch.Tag.data_dependent_output in func.tags:
            raise UntraceableError(f"reads a tensor's value in Python ({func}), as `.item()` and `if tensor` do")
        target = aten.clone.default if func is aten.lift_fresh.default else func  # a literal is new on each call
        node = self.graph.call_function(target, *fx.node.map_aggregate((args, kwargs), self.get_node))
        result = func(*args, **kwargs)
        node.meta["bytes"] = result.nbytes if isinstance(result, Tensor) and not func.is_view else 0
        if isinstance(result, Tensor):
            self.nodes[result] = node
        elif isinstance(result, list | tuple):
            for index, output in enumerate(result):
                if isinstance(output, Tensor):
                    self.nodes[output] = self.graph.call_function(operator.getitem, (node, index))
        return result


def record_graph(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> tuple[fx.GraphModule, Tensor]:
    """The graph and the result of `function(*inputs)`. Any other tensor that it reads becomes a constant."""
    with GraphRecorder(inputs) as recorder:
        output = function(*inputs)
    recorder.graph.output(recorder.get_node(output))
    return fx.GraphModule(recorder.constants, recorder.graph), output


def copy_values(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(destination.dtype).expand_as(destination).clone()


def functionalize_graph(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """The same computation with no in-place operators, which `vmap` would loop over, except a final copy per input."""
    graph, _ = record_graph(torch.func.functionalize(graph), [tensor.detach().clone() for tensor in inputs])
    for node in graph.graph.find_nodes(op="call_function", target=aten.copy.default):
        node.target = copy_values  # aten.copy has no batching rule
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def stack_copies(tensors: Sequence[Tensor], run_count: int, device: str = "cpu") -> list[Tensor]:
    return [torch.stack([tensor.detach().to(device)] * run_count) for tensor in tensors]


def vectorize_graph(graph: fx.GraphModule, inputs: Sequence[Tensor], run_count: int, device: str) -> fx.GraphModule:
    """A functionalised graph with a leading axis [run] on every input. It is recorded on the CPU for all devices."""
    graph, _ = record_graph(torch.vmap(graph), stack_copies(inputs, run_count))
    for node in graph.graph.nodes:
        if node.target is aten._to_copy.default and not isinstance(node.args[0], fx.Node):  # vmap converts a number
            node.target, node.kwargs = aten.scalar_tensor.default, {"device": torch.device("cpu"), **node.kwargs}
        node.args, node.kwargs = fx.node.map_aggregate(  # type: ignore[misc]
            (node.args, node.kwargs), lambda value: torch.device(device) if isinstance(value, torch.device) else value
        )
    graph.recompile()
    return graph.to(device)
