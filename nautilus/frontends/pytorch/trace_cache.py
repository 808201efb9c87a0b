"""Keeps the ATen graph that AOTAutograd traces from a graph of Dynamo's, so that a second process need not trace it.

A graph is kept only if both of these hold, and any other is traced each time:

- Dynamo's graph says all that decides the trace. It has fixed sizes, plain tensors, and only PyTorch's own functions,
  whose meaning PyTorch's version fixes.
- AOTAutograd adds nothing at run time. No gradient is needed, no input changes, and no output is a view of an input.

PyTorch's own cache of traces cannot serve: its keys do not name the backend, and its entries are Inductor's code.
"""

import inspect
import json
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from nautilus.api.schedule_cache import CacheEntry

# Their public functions compute tensors, and change nothing else.
_PURE_MODULES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg", "torch._C._special"),
    *("torch._C._fft", "_operator"),
}
_NAMESPACES = ("aten", "prims", "nautilus_backend")  # of operators that neither a user nor a library can redefine
_KEPT_META = ("val", "stack_trace", "nautilus_name")  # all that a translation reads of a node
_FRESH_OUTPUTS = ("non_alias", "unsafe_view_alias")  # kinds of output that AOTAutograd passes on as they are
_TORCH = Path(torch.__file__).parent


class _Unstorable(Exception):
    """A part of a graph has no description that means the same in another process."""


class TraceCache:
    """The place in the cache for the trace of one graph of Dynamo's, if it can have one."""

    def __init__(self, module: Any, example_inputs: Any) -> None:
        self._entry: CacheEntry | None = None
        is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in example_inputs)
        if is_plain and not torch._C._are_functorch_transforms_active():
            with suppress(_Unstorable):
                nodes = [_describe_dynamo_node(node) for node in module.graph.nodes]
                self._entry = CacheEntry("traces", [_state_of_pytorch(example_inputs), json.dumps(nodes)])
        self._input_count = len(example_inputs)

    def read(self) -> Any:
        """Gives the stored ATen graph, or None."""
        text = self._entry.read(str) if self._entry else None
        return None if text is None else _rebuild(json.loads(text))

    def write(self, graph: Any) -> None:
        """Stores an inference graph that AOTAutograd is handing to its compiler, unless it needs more than a call."""
        if self._entry and self._is_whole(graph, torch._guards.TracingContext.get().fw_metadata):
            with suppress(_Unstorable):
                self._entry.write(json.dumps([_describe_aten_node(node) for node in graph.graph.nodes]))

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
        raise _Unstorable
    target = _name_of_function(node.target) if node.op == "call_function" else node.target
    result = node.meta.get("example_value")
    if result is None and node.op != "output" and node.target is not operator.setitem:  # it is there for an effect
        raise _Unstorable
    needs_gradient = isinstance(result, torch.Tensor) and result.requires_grad
    described = _describe([node.args, node.kwargs, result, node.meta.get("stack_trace")])
    return [node.op, node.name, target, needs_gradient, described]


def _name_of_function(function: Any) -> str:
    """Names a function of PyTorch's own. One that has been put in the place of such a function has no name."""
    if isinstance(function, OpOverload | OpOverloadPacket) and str(function).partition(".")[0] in _NAMESPACES:
        return str(function)
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "_")
    is_public = module in _PURE_MODULES and not name.startswith("_") and hasattr(sys.modules[module], name)
    is_original = inspect.isbuiltin(function) or (
        inspect.isfunction(function) and Path(function.__code__.co_filename).is_relative_to(_TORCH)
    )
    if not (function is getattr or (is_public and is_original)):
        raise _Unstorable
    return f"{module}:{name}"


def _describe_aten_node(node: Any) -> list[object]:
    target = node.target
    if node.op == "call_function":
        if not (isinstance(target, OpOverload) or target is operator.getitem):
            raise _Unstorable
        target = _name_of_function(target)
    elif node.op not in ("placeholder", "output"):
        raise _Unstorable
    meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
    return [node.op, node.name, target, _describe([node.args, node.kwargs, meta])]


def _describe(value: Any) -> Any:
    """Turns an argument or a result into JSON. All but the plainest become a list that starts with their kind."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    match value:
        case torch.fx.Node():
            return ["node", value.name]
        case tuple() | list():
            return ["tuple" if isinstance(value, tuple) else "list", *map(_describe, value)]
        case dict():
            return ["dict", *([key, _describe(item)] for key, item in value.items())]
        case slice():
            return ["slice", *map(_describe, (value.start, value.stop, value.step))]
        case torch.dtype() | torch.layout() | torch.memory_format():
            return ["attribute", str(value).removeprefix("torch.")]
        case torch.device():
            return ["device", str(value)]
        case FakeTensor():
            return _describe_tensor(value)
        case _ if value is Ellipsis:
            return ["ellipsis"]
    raise _Unstorable


def _describe_tensor(tensor: Any) -> list[object]:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg() or tensor.is_conj():
        raise _Unstorable
    shape, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    if any(type(number) is not int for number in (*shape, *strides, offset)):
        raise _Unstorable
    return ["tensor", str(tensor.dtype).removeprefix("torch."), str(tensor.device), offset, *shape, *strides]


def _rebuild(described: list[Any]) -> Any:
    """Makes the GraphModule whose nodes `_describe_aten_node` has described."""
    graph, nodes, mode = torch.fx.Graph(), dict[str, Any](), FakeTensorMode()

    @cache
    def tensor(dtype: str, device: str, offset: int, *numbers: int) -> Any:
        shape, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
        size = offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
        memory = torch.empty(size, dtype=getattr(torch, dtype), device="meta")
        return FakeTensor(mode, memory.as_strided(shape, strides, offset), torch.device(device))

    makers: dict[str, Callable[..., Any]] = {
        "node": nodes.__getitem__,
        "tuple": lambda *items: tuple(map(make, items)),
        "list": lambda *items: list(map(make, items)),
        "dict": lambda *pairs: {key: make(item) for key, item in pairs},
        "slice": lambda *parts: slice(*map(make, parts)),
        "attribute": lambda name: getattr(torch, name),
        "device": torch.device,
        "tensor": tensor,
        "ellipsis": lambda: Ellipsis,
    }

    def make(data: Any) -> Any:
        return makers[data[0]](*data[1:]) if isinstance(data, list) else data

    for op, name, target, data in described:
        args, kwargs, meta = make(data)
        nodes[name] = graph.create_node(op, _operator(target) if op == "call_function" else target, args, kwargs, name)
        nodes[name].meta.update(meta)
    return torch.fx.GraphModule({}, graph)


def _operator(name: str) -> Any:
    return operator.getitem if name == _name_of_function(operator.getitem) else operator.attrgetter(name)(torch.ops)
