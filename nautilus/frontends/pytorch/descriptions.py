"""Describes PyTorch's functions, arguments and fake tensors as JSON, and makes them again in another process."""

import inspect
import operator
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor

from nautilus.frontends.pytorch import dropout, whole_attention  # noqa: F401  (they define operators to describe)
from nautilus.frontends.pytorch.running import Operand

# Their public functions compute tensors, and change nothing else.
_PURE_MODULES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg", "torch._C._special"),
    *("torch._C._fft", "_operator"),
}
_NAMESPACES = ("aten", "prims", "nautilus_backend")  # of operators that neither a user nor a library can redefine
_TORCH = Path(torch.__file__).parent


class Unstorable(Exception):
    """A part of a graph has no description that means the same in another process."""


def name_of_function(function: Any) -> str:
    """Names a function of PyTorch's own. One that has been put in the place of such a function has no name."""
    if isinstance(function, OpOverload | OpOverloadPacket) and str(function).partition(".")[0] in _NAMESPACES:
        return str(function)
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "_")
    is_public = module in _PURE_MODULES and not name.startswith("_") and hasattr(sys.modules[module], name)
    is_original = inspect.isbuiltin(function) or (
        inspect.isfunction(function) and Path(function.__code__.co_filename).is_relative_to(_TORCH)
    )
    if not (function is getattr or (is_public and is_original)):
        raise Unstorable
    return f"{module}:{name}"


def name_of_operator(target: Any) -> str:
    """Names what a node of an ATen graph calls, for `operator_named`."""
    if not (isinstance(target, OpOverload) or target is operator.getitem):
        raise Unstorable
    return name_of_function(target)


def operator_named(name: str) -> Any:
    return operator.getitem if name == name_of_function(operator.getitem) else operator.attrgetter(name)(torch.ops)


def describe(value: Any) -> Any:
    """Turns an argument or a result into JSON. All but the plainest become a list that starts with their kind."""
    return value if value is None or type(value) in (bool, int, float, str) else _with_kind(value)


def _with_kind(value: Any) -> list[Any]:
    match value:
        case torch.fx.Node():
            return ["node", value.name]
        case Operand(at):
            return ["operand", at]
        case tuple() | list():
            return ["tuple" if isinstance(value, tuple) else "list", *map(describe, value)]
        case dict():
            return ["dict", *([key, describe(item)] for key, item in value.items())]
        case slice():
            return ["slice", *map(describe, (value.start, value.stop, value.step))]
        case torch.dtype() | torch.layout() | torch.memory_format():
            return ["attribute", str(value).removeprefix("torch.")]
        case torch.device():
            return ["device", str(value)]
        case FakeTensor():
            return _describe_tensor(value)
        case EllipsisType():
            return ["ellipsis"]
    raise Unstorable


def _describe_tensor(tensor: Any) -> list[object]:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg() or tensor.is_conj():
        raise Unstorable
    shape, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    if any(type(number) is not int for number in (*shape, *strides, offset)):
        raise Unstorable
    return ["tensor", str(tensor.dtype).removeprefix("torch."), str(tensor.device), offset, *shape, *strides]


def maker(others: Mapping[str, Callable[..., Any]]) -> Callable[[Any], Any]:
    """Gives the inverse of `describe`. `others` make the kinds "node" and "tensor", if there may be any."""
    makers: dict[str, Callable[..., Any]] = {
        **others,
        "operand": Operand,
        "tuple": lambda *items: tuple(map(make, items)),
        "list": lambda *items: list(map(make, items)),
        "dict": lambda *pairs: {key: make(item) for key, item in pairs},
        "slice": lambda *parts: slice(*map(make, parts)),
        "attribute": lambda name: getattr(torch, name),
        "device": torch.device,
        "ellipsis": lambda: Ellipsis,
    }

    def make(data: Any) -> Any:
        return makers[data[0]](*data[1:]) if isinstance(data, list) else data

    return make
