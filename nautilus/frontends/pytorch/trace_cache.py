"""Keeps the ATen graph that AOTAutograd traces from a graph of Dynamo's, so that a second process need not trace it.

A graph is kept only if both of these hold, and any other is traced each time:

- Dynamo's graph says all that decides the trace. It has fixed sizes, plain tensors, and only PyTorch's own functions,
  whose meaning PyTorch's version fixes.
- AOTAutograd adds nothing at run time. No gradient is needed, no input changes, and no output is a view of an input.

PyTorch's own cache of traces cannot serve: its keys do not name the backend, and its entries are Inductor's code.
"""

import hashlib
import json
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from nautilus.api.schedule_cache import CacheEntry
from nautilus.frontends.pytorch.descriptions import (
    Unstorable,
    describe,
    maker,
    name_of_function,
    name_of_operator,
    operator_named,
)
from nautilus.frontends.pytorch.running import Modes

_KEPT_META = ("val", "stack_trace", "nautilus_name")  # all that a translation reads of a node
_FRESH_OUTPUTS = ("non_alias", "unsafe_view_alias")  # kinds of output that AOTAutograd passes on as they are


@dataclass(frozen=True)
class Trace:
    """An ATen graph as it is stored."""

    text: str
    modes: Modes  # the settings on which its kernels depend

    def graph(self) -> Any:
        return _rebuild(json.loads(self.text))


class TraceCache:
    """The place in the cache for the trace of one graph of Dynamo's, if it can have one."""

    def __init__(self, module: Any, example_inputs: Any, fallback_random: bool) -> None:
        self.key = ""  # a digest of all that decides the trace; empty if there can be none
        is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in example_inputs)
        if is_plain and not torch._C._are_functorch_transforms_active():
            with suppress(Unstorable):
                nodes = [_describe_dynamo_node(node) for node in module.graph.nodes]
                facts = _state_of_pytorch(example_inputs), fallback_random, nodes
                self.key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        self._input_count = len(example_inputs)

    def read(self) -> Trace | None:
        return CacheEntry("traces", [self.key]).read(Trace) if self.key else None

    def write(self, graph: Any, modes: Modes) -> bool:
        """Stores an inference graph that AOTAutograd is handing to its compiler, unless it needs more than a call.

        Says whether the key stands for that graph.
        """
        if self.key and self._is_whole(graph, torch._guards.TracingContext.get().fw_metadata):
            with suppress(Unstorable):
                text = json.dumps([_describe_aten_node(node) for node in graph.graph.nodes])
                CacheEntry("traces", [self.key]).write(Trace(text, modes))
                return True
        return False

    def _is_whole(self, graph: Any, facts: Any) -> bool:
        changes_input = any(x.mutates_data or x.mutates_metadata for x in facts.input_info)
        gives_alias = any(x.output_type.name not in _FRESH_OUTPUTS for x in facts.output_info)
        has_other_inputs = len(graph.graph.find_nodes(op="placeholder")) != self._input_count
        return not (changes_input or gives_alias or has_other_inputs)


def as_dynamo_calls(compiled: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """Wraps the code of a stored graph as AOTAutograd would: its fallbacks see neither autograd nor autocast."""

    def run(*arguments: Any) -> Any:
        with torch.no_grad(), torch._C._DisableAutocast():
            return compiled(list(arguments))

    return run


def _state_of_pytorch(inputs: Any) -> list[object]:
    """What decides a trace besides the graph: all that Dynamo guards on, and what picks among PyTorch's kernels."""
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.math_sdp_enabled, cuda.cudnn_sdp_enabled
    return [
        (str(torch.__version__), torch.version.git_version),
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        (torch.is_inference_mode_enabled(), torch.autograd.forward_ad._current_level, torch.backends.cudnn.enabled),
        [is_enabled() for is_enabled in attention],
        sorted(torch.cuda.get_device_capability(device) for device in {x.device for x in inputs if x.is_cuda}),
    ]


def _describe_dynamo_node(node: Any) -> list[object]:
    if node.op in ("get_attr", "call_module"):
        raise Unstorable
    target = name_of_function(node.target) if node.op == "call_function" else node.target
    result = node.meta.get("example_value")
    if result is None and node.op != "output" and node.target is not operator.setitem:  # it is there for an effect
        raise Unstorable
    needs_gradient = isinstance(result, torch.Tensor) and result.requires_grad
    described = describe([node.args, node.kwargs, result, node.meta.get("stack_trace")])
    return [node.op, node.name, target, needs_gradient, described]


def _describe_aten_node(node: Any) -> list[object]:
    target = node.target
    if node.op == "call_function":
        target = name_of_operator(target)
    elif node.op not in ("placeholder", "output"):
        raise Unstorable
    meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
    return [node.op, node.name, target, describe([node.args, node.kwargs, meta])]


def _rebuild(described: list[Any]) -> Any:
    """Makes the GraphModule whose nodes `_describe_aten_node` has described."""
    graph, nodes, mode = torch.fx.Graph(), dict[str, Any](), FakeTensorMode()

    @cache
    def tensor(dtype: str, device: str, offset: int, *numbers: int) -> Any:
        shape, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
        size = offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        memory = torch.empty(size, dtype=getattr(torch, dtype), device="meta")
        return FakeTensor(mode, memory.as_strided(shape, strides, offset), torch.device(device))

    make = maker({"node": nodes.__getitem__, "tensor": tensor})
    for op, name, target, data in described:
        args, kwargs, meta = make(data)
        nodes[name] = graph.create_node(
            op, operator_named(target) if op == "call_function" else target, args, kwargs, name
        )
        nodes[name].meta.update(meta)
    return torch.fx.GraphModule({}, graph)
