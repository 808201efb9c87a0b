"""PyTorch's sizes and tensors, in the terms of the graphs."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nautilus.frontends.compile.memory import Ints
from nautilus.frontends.graph.symbolic import Shape, Size, integer_name, least, most, symbol, value_of
from nautilus.frontends.graph.tensors import Unsupported
from nautilus.frontends.graph.views import count
from nautilus.lang.ir.dtypes import DType
from nautilus.runtime.torch_types import OUR_TYPES

_UNKNOWN = 512  # stands for a size that depends on data, where only its magnitude matters
_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {  # by the names of SymPy's and PyTorch's classes
    **{"Add": operator.add, "Mul": operator.mul, "Min": least, "Max": most},
    **{"FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod},
}


@dataclass(frozen=True)
class Described:
    """A tensor as eager PyTorch would have it."""

    shape: Shape
    strides: Shape
    dtype: DType
    device: Any
    is_at_start: bool  # of its storage


class Symbols:
    """The dynamic sizes and integers of a graph: those that can be read off its arguments."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.hints: dict[str, int] = {}  # the values in the call that is being compiled
        self._known: dict[Any, Size] = {}
        self._readers: dict[str, tuple[int, Callable[[Any], int]]] = {}
        found = [(at, *pair) for at, value in enumerate(arguments) for pair in _integers(value)]
        symbolic = [(at, value, read) for at, value, read in found if isinstance(value, torch.SymInt)]
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        in_layouts = [x for value in tensors for x, _ in _integers(value) if isinstance(x, torch.SymInt)]
        of_tensors = {name for value in in_layouts for name in value.node.expr.free_symbols}
        # A backward graph may be given a product of sizes without its factors.
        for at, value, read in sorted(symbolic, key=lambda item: not item[1].node.expr.is_Symbol):
            try:
                self.size(value)
            except Unsupported:
                expr, name = value.node.expr, f"s{len(self._known)}"
                is_extent = isinstance(arguments[at], torch.Tensor)
                if not (is_extent or (expr.free_symbols <= of_tensors and statically_known_true(value >= 0))):
                    name = integer_name(name)
                self._known[expr], self._readers[name] = symbol(name), (at, read)
                self.hints[name] = _UNKNOWN if value.node.hint is None else int(value.node.hint)

    def values(self, arguments: Sequence[Any]) -> dict[str, int]:
        return {name: read(arguments[at]) for name, (at, read) in self._readers.items()}

    def size(self, value: Any) -> Size:
        return self._convert(value.node.expr) if isinstance(value, torch.SymInt) else int(value)

    def hint(self, size: Size) -> int:
        return value_of(size, self.hints)

    def describe(self, value: Any) -> Described:
        if value.dtype not in OUR_TYPES:
            raise Unsupported(f"the language has no type {value.dtype}")
        if value.layout != torch.strided or value.is_nested:
            raise Unsupported("a tensor is not strided")
        shape, strides = (tuple(map(self.size, sizes)) for sizes in (value.shape, value.stride()))
        offset = value.storage_offset()
        return Described(shape, strides, OUR_TYPES[value.dtype], value.device, isinstance(offset, int) and not offset)

    def _convert(self, expr: Any) -> Size:
        if expr in self._known:
            return self._known[expr]
        if isinstance(expr, sympy.Integer):
            return int(expr)
        if expr.is_Symbol:
            raise Unsupported("a size depends on data")
        name, parts = type(expr).__name__, [self._convert(arg) for arg in expr.args]
        if name in _ARITHMETIC:
            return reduce(_ARITHMETIC[name], parts)
        match name, parts:
            case "Pow" | "PowByNatural", [base, int(power)] if power >= 0:
                return count([base] * power)
            case "Abs", [a]:
                return most(a, -a)
        raise Unsupported(f"the size {expr} is no integer arithmetic")


def _integers(value: Any) -> list[tuple[Any, Callable[[Any], int]]]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        readers = (torch.Tensor.size, torch.Tensor.stride)
        return [(read(value, axis), partial(read, dim=axis)) for read in readers for axis in range(value.ndim)]
    return [(value, int)]


def numbers(sizes: Shape, values: Mapping[str, int]) -> Ints:
    return tuple(value_of(size, values) for size in sizes)
