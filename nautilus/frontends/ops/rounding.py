"""Rounds the narrow floats that a test depends on, as the framework does.

A kernel carries f16 and bf16 in f32, so two kernels that compute one value may differ by a rounding, and a value that
overflows its type may stay finite. Arithmetic can bear that. A comparison, a rank or `floor` cannot: `x == x.max()`
might hold nowhere. So each operation on the way to one rounds its result.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from nautilus.frontends.graph.tensors import Computed, GraphTensor, axes, cycle_of
from nautilus.frontends.graph.views import root_of, viewed_as
from nautilus.lang.ir.expr import Expr, Op

_Value = TypeVar("_Value", bound=Hashable)


def upstream(tested: Iterable[_Value], operands: Callable[[_Value], Iterable[_Value]]) -> set[_Value]:
    """The tested values of a framework's graph, and all that they are made from."""
    found, stack = set[_Value](), list(tested)
    while stack:
        if (value := stack.pop()) not in found:
            found.add(value)
            stack += operands(value)
    return found


def rounded(x: GraphTensor) -> GraphTensor:
    """The tensor as it would be read from memory."""
    root = root_of(x)
    formula = root.source
    if not x.dtype.is_float or x.dtype == x.dtype.carrier or not isinstance(formula, Computed) or is_rounded(root):
        return x
    value: Expr = root[axes(root.rank)] if formula.kind or cycle_of(root) else formula.body
    follows = formula.follows or formula.kind is not None
    source = Computed(Op("cast", (value,), root.dtype), follows=follows)
    return viewed_as(x, GraphTensor(root.shape, root.dtype, source, root.name))


def is_rounded(root: GraphTensor) -> bool:
    """Whether it is an input, a sort, whose terms come from memory, or a map that ends in a cast."""
    formula = root.source
    if not isinstance(formula, Computed) or formula.kind == "sort":
        return True
    return formula.kind is None and isinstance(formula.body, Op) and formula.body.name == "cast"
