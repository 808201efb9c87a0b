"""Cheaper functions, where a result of 16 bits or fewer hides their error."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import IntEnum

import numpy as np

from nautilus.lang.ir.builtins import FLOAT_TESTS
from nautilus.lang.ir.dtypes import BF16, DType
from nautilus.lang.ir.expr import Const, Expr, Op, Read, equal, nodes, rebuild, select
from nautilus.schedule.rewrite.computation import Computation
from nautilus.schedule.rewrite.online_reduce import RUNNING

# A small error in an operand of these stays a small error. It does not in floor(x), or in x < y.
_SMOOTH = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "min", "max", "exp", "exp2", "fast_exp2", "expm1", "log", "log2"}
    | {"log1p", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "promote", "cast", "select", "edge", "running", "before"}
)
# Near 0 these turn a small absolute error into a large one, as does a division in its divisor.
_MAGNIFYING = frozenset({"log", "log2", "log1p", "sqrt", "rsqrt"})
_EXPONENTIALS = frozenset({"exp", "exp2", "fast_exp2"})
_MODERATE = 1e30  # a constant up to this size has a normal f32 for its reciprocal
_LEAST_GATHERED = 2**-10  # divided by the largest f32, it still has more bits than a narrow float
_ERF = (-0.00161725, 0.10364438, 1.12831341)  # fitted for the least relative error; the highest power comes first


class _Need(IntEnum):
    """How accurate a value must be."""

    ROUGH = 0  # it may have a small absolute error
    RELATIVE = 1  # or only a small relative one
    EXACT = 2


def approximate(stages: Mapping[str, Computation], outputs: Iterable[str]) -> dict[str, Computation]:
    """`stages` has producers first."""
    asked = dict.fromkeys(outputs, _Need.EXACT)  # of each stage, by its readers
    result: dict[str, Computation] = {}
    for name, stage in reversed(list(stages.items())):
        reduction, needs = stage.reduction, dict[Expr, _Need]()
        need = _Need.ROUGH if _is_narrow(stage.storage) else asked.get(name, _Need.ROUGH)
        _mark(reduction.finish if reduction else stage.value, need, needs)
        for expr in stage.inner if stage.linear_form else ():
            _mark(expr, _Need.EXACT, needs)
        if reduction:
            _mark(stage.value, need if reduction.combine in ("add", "min", "max") else _Need.EXACT, needs)
            _mark(reduction.where, _Need.EXACT, needs)
            reduction = replace(reduction, finish=_cheaper(reduction.finish, needs))
        for read in (node for node in needs if isinstance(node, Read)):
            asked[read.tensor] = max(needs[read], asked.get(read.tensor, _Need.ROUGH))
        result[name] = replace(stage, value=_cheaper(stage.value, needs), reduction=reduction)
    return dict(reversed(result.items()))


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bytes <= 2


def _is_robust(test: Expr) -> bool:
    """Whether a value is infinite or NaN, or whether an extreme has moved, is no matter of accuracy."""
    if isinstance(test, Op) and test.name in FLOAT_TESTS:
        return True
    sides = test.args if isinstance(test, Op) and test.name == "eq" else ()
    return any(math.isinf(x.value) if isinstance(x, Const) else getattr(x, "name", "") == RUNNING for x in sides)


def _mark(root: Expr, need: _Need, needs: dict[Expr, _Need]) -> None:
    """Notes the most that is asked of each node."""
    stack = [(root, need)]
    while stack:
        node, need = stack.pop()
        if (node not in needs or needs[node] < need) and not _is_robust(node):
            needs[node] = need
            stack += [(arg, _need_of_operand(node, at, need)) for at, arg in enumerate(node.args)]


def _need_of_operand(node: Expr, at: int, need: _Need) -> _Need:
    is_smooth = isinstance(node, Op) and node.name in _SMOOTH and node.dtype.is_float and node.args[at].dtype.is_float
    if not isinstance(node, Op) or not is_smooth or need == _Need.EXACT:
        return _Need.EXACT
    if node.name in _EXPONENTIALS:
        return _Need.ROUGH
    return _Need.RELATIVE if node.name in _MAGNIFYING or (node.name == "div" and at == 1) else need


def _is_scalar(expr: Expr) -> bool:
    return not expr.tensors and all(node.dtype.is_float for node in nodes(expr))


def _is_moderate(number: float) -> bool:
    return 1 / _MODERATE < abs(number) < _MODERATE


def _scaled(value: Expr, factor: float, dtype: DType) -> Expr:
    """Constant factors are gathered, so that each element takes one multiplication."""
    match value:
        case Op("mul", (inner, Const(other))) if _is_moderate(other * factor):
            value, factor = inner, other * factor
    return Op("mul", (value, Const(factor, dtype)), dtype)


def _tanh(x: Expr, dtype: DType) -> Expr:
    """The fast tanh. A soft cap, tanh(a * k / b) for a scalar b, becomes fast_tanh(a * (k / b)): one multiplication.

    If k / b overflows it is capped, which saturates the tanh just as well and keeps it 0 for an `a` of 0. For a `b`
    of 0 it stays infinite, since 0 / 0 is NaN.
    """
    match x:
        case Op("fast_divide", (a, b)) if a.tensors and _is_scalar(b):
            match a:
                case Op("mul", (inner, Const(k))) if _LEAST_GATHERED <= abs(k) <= 1:
                    a = inner
                case _:
                    k = 1
            factor, most = Op("div", (Const(k, dtype), b), dtype), float(np.finfo(np.float32).max)
            finite = Op("max", (Op("min", (factor, Const(most, dtype)), dtype), Const(-most, dtype)), dtype)
            x = Op("mul", (a, select(equal(b, Const(0, dtype)), factor, finite)), dtype)
    return Op("fast_tanh", (x,), dtype)


def _erf(x: Expr, dtype: DType) -> Expr:
    """The tanh of an odd polynomial, which is within 6e-5 of it. Beyond 4 the polynomial goes on as a line."""
    square = Op("min", (Op("mul", (x, x), dtype), Const(16, dtype)), dtype)
    total: Expr = Const(_ERF[0], dtype)
    for coefficient in _ERF[1:]:
        total = Op("add", (Op("mul", (total, square), dtype), Const(coefficient, dtype)), dtype)
    return Op("fast_tanh", (Op("mul", (x, total), dtype),), dtype)


def _cheaper(root: Expr, needs: Mapping[Expr, _Need]) -> Expr:
    def rule(old: Expr, new: Expr) -> Expr:
        return _cheaper_operation(new, needs.get(old, _Need.ROUGH)) if _is_narrow(new.dtype) else new

    return rebuild(root, rule, enter=lambda node: needs.get(node) != _Need.EXACT)


def _cheaper_operation(node: Expr, need: _Need) -> Expr:
    dtype = node.dtype
    match node:
        case Op("div", (a, Const(k))) if _is_moderate(k):
            return _scaled(a, 1 / k, dtype)
        case Op("mul", (a, Const(k)) | (Const(k), a)) if node.tensors:
            return _scaled(a, k, dtype)
        case Op("div", args):
            return Op("fast_divide", args, dtype)
        case _ if need != _Need.ROUGH:
            pass
        case Op("tanh", (a,)) if dtype == BF16:
            return _tanh(a, dtype)
        case Op("erf", (a,)) if dtype == BF16:
            return _erf(a, dtype)
        case Op("sigmoid", (a,)):
            small = Op("fast_exp2", (Op("mul", (a, Const(-1.4426950408889634, dtype)), dtype),), dtype)
            return Op("fast_reciprocal", (Op("add", (small, Const(1, dtype)), dtype),), dtype)
    return node
