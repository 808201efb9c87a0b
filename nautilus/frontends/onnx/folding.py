"""Works out small tensors while a model is translated: shape arithmetic, and the options of operators.

There is no second definition of any operator here. It is the translated graph that is evaluated: integers element by
element, which keeps dynamic sizes as symbols, and all else by the language's reference.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np

from nautilus.frontends.compile.to_nau import print_graph
from nautilus.frontends.graph.symbolic import Size, symbol, value_of
from nautilus.frontends.graph.tensors import Computed, GraphTensor, Input, ancestry, axes, tensor_of, terms
from nautilus.frontends.graph.views import base_subscripts, count
from nautilus.frontends.onnx.facts import TranslationFacts, symbols_in
from nautilus.frontends.onnx.tensors import Array
from nautilus.frontends.ops.const_masks import evaluated
from nautilus.lang.ir.dtypes import BOOL, I32, I64, DType
from nautilus.lang.ir.expr import Const, Expr, Op, Read, Var

_SMALL = 4096  # elements of a constant that is worked out once, and not at each call
_MOST_TERMS = 64  # of shape arithmetic that is done element by element: more than any shape has axes
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod")
}


class _NotSizes(Exception):
    """Raised for what is more than arithmetic on sizes."""


def sizes_of(tensor: GraphTensor, facts: TranslationFacts) -> list[Size]:
    """The elements of a tensor of integers, in order."""
    try:
        elements = _Elements(facts)
        places = itertools.product(*(range(facts.fixed(extent)) for extent in tensor.shape))
        return [elements.at(tensor, place) for place in places]
    except (_NotSizes, RecursionError, ZeroDivisionError):
        return [int(value) for value in values_of(tensor, facts).flat]


def values_of(tensor: GraphTensor, facts: TranslationFacts) -> Array:
    """Computes the elements of a tensor. That fixes any dynamic size that they depend on."""
    if tensor in facts.constants or isinstance(tensor.source, Input):
        return facts.stored(tensor)
    sizes = {name: facts.fixed(symbol(name)) for needed in ancestry([tensor]) for name in symbols_in(needed)}
    text = print_graph("fold", [tensor])
    values = evaluated(text, [facts.stored(needed) for needed in text.inputs], sizes)
    with np.errstate(over="ignore"):
        return values.astype(tensor.dtype.numpy)


def settled(tensor: GraphTensor, facts: TranslationFacts) -> GraphTensor:
    """Replaces a small constant by its values, so that no kernel computes it; any other tensor as it is."""
    if tensor in facts.constants or facts.varies(tensor) or facts.fixed(count(tensor.shape)) > _SMALL:
        return tensor
    shape = tuple(map(facts.fixed, tensor.shape))
    if tensor.dtype in (I32, I64) and math.prod(shape) <= _MOST_TERMS:
        return facts.constant(tensor.name, np.array(sizes_of(tensor, facts), tensor.dtype.numpy).reshape(shape))
    values = values_of(tensor, facts)
    return facts.constant(tensor.name, np.ascontiguousarray(values).reshape(shape))


class _Elements:
    """Evaluates elements of integer tensors as sizes. A bool is 0 or 1."""

    def __init__(self, facts: TranslationFacts) -> None:
        self._facts = facts
        self._known: dict[tuple[GraphTensor, tuple[int, ...]], Size] = {}

    def at(self, tensor: GraphTensor, place: tuple[int, ...]) -> Size:
        if (tensor, place) not in self._known:
            self._known[tensor, place] = self._typed(self._element(tensor, place), tensor.dtype)
        return self._known[tensor, place]

    def _typed(self, value: Size, dtype: DType) -> Size:
        """Converts a value to a type. Whatever would wrap or round is left to the reference."""
        if dtype == BOOL:
            return int(not self._facts.is_equal(value, 0))
        half = 1 << 8 * dtype.bytes - 1
        if dtype not in (I32, I64) or self._facts.is_less(value, -half) or self._facts.is_less(half - 1, value):
            raise _NotSizes
        return value

    def _element(self, tensor: GraphTensor, place: tuple[int, ...]) -> Size:
        facts, source = self._facts, tensor.source
        is_inside = all(0 <= i < value_of(n, facts.sizes) for i, n in zip(place, tensor.shape, strict=True))
        if tensor.dtype.is_float or not is_inside:
            raise _NotSizes
        if tensor in facts.constants or isinstance(source, Input):
            return int(facts.stored(tensor)[place])
        if not isinstance(source, Computed):
            return self._value(source.base[base_subscripts(tensor, tuple(map(Const, place)))], {})
        indices = dict(zip(axes(tensor.rank), place, strict=True))
        if source.kind is None:
            return self._value(source.body, indices)
        over = list(map(facts.fixed, source.over))
        if source.kind not in ("sum", "prod", "min", "max") or not 0 < math.prod(over) <= _MOST_TERMS:
            raise _NotSizes
        points = ({**indices, **dict(zip(terms(len(over)), k, strict=True))} for k in np.ndindex(*over))
        kept = [self._value(source.body, point) for point in points if self._is_true(source.where, point)]
        if not kept:
            raise _NotSizes
        return reduce(partial(self._applied, {"sum": "add", "prod": "mul"}.get(source.kind, source.kind)), kept)

    def _is_true(self, expr: Expr, indices: Mapping[Var, int]) -> bool:
        return not self._facts.is_equal(self._value(expr, indices), 0)

    def _value(self, expr: Expr, indices: Mapping[Var, int]) -> Size:
        match expr:
            case Const(value) if not isinstance(value, float):
                return int(value)
            case Var(name):
                return indices[expr] if expr in indices else symbol(name)
            case Read(_, subscripts):
                return self.at(tensor_of(expr), tuple(self._facts.fixed(self._value(s, indices)) for s in subscripts))
            case Op("pad" | "edge", (read, *_)):
                return self._value(read, indices)
            case Op("cast", (value,)):
                return self._typed(self._value(value, indices), expr.dtype)
            case Op("select", (condition, then, otherwise)):
                return self._value(then if self._is_true(condition, indices) else otherwise, indices)
            case Op("and" | "or" as name, args):
                return int((all if name == "and" else any)(self._is_true(arg, indices) for arg in args))
            case Op(name, args):
                return self._applied(name, *(self._value(arg, indices) for arg in args))
        raise _NotSizes

    def _applied(self, name: str, *args: Size) -> Size:
        facts, a, b = self._facts, args[0], args[-1]
        match name:
            case "lt" | "ge":
                return int(facts.is_less(a, b) == (name == "lt"))
            case "gt" | "le":
                return int(facts.is_less(b, a) == (name == "gt"))
            case "eq" | "ne":
                return int(facts.is_equal(a, b) == (name == "eq"))
            case "not":
                return int(facts.is_equal(a, 0))
            case "min" | "max":
                return a if facts.is_less(a, b) == (name == "min") else b
            case _ if name in _ARITHMETIC:
                return _ARITHMETIC[name](*args)
        raise _NotSizes
