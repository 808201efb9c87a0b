"""Replaces functions by fast approximations, where rounding to 16 bits or an exponential hides their error."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import IntEnum

import numpy as np

from nautilus.lang.ir.builtins import FLOAT_TESTS
from nautilus.lang.ir.dtypes import BF16, BOOL, F16, F32, DType
from nautilus.lang.ir.evaluate import evaluate
from nautilus.lang.ir.expr import Const, Expr, Op, Read, equal, nodes, rebuild, rewrite, select
from nautilus.schedule.rewrite.computation import Computation
from nautilus.schedule.rewrite.online_reduce import RUNNING

# A small error in an operand of these stays a small error. It does not in floor(x), or in x < y.
_SMOOTH = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "min", "max", "exp", "exp2", "fast_exp2", "expm1", "log", "log2"}
    | {"log1p", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "promote", "cast", "select", "edge", "running", "before"}
)
# Near 0 these turn a small absolute error into a large one, as does a division in its divisor.
_MAGNIFYING = frozenset({"log", "log2", "log1p", "sqrt", "rsqrt"})
# These pass on the relative error of an operand, at most; a sum can magnify it without bound.
_PROPORTIONAL = frozenset({"mul", "div", "neg", "abs", "min", "max", "select", "sqrt", "rsqrt", "tanh"})
_NEAR_ZERO = 2**-5  # below this, three terms of a series have 16 bits; from here on, so has a difference from 1
_SAME = 1e-6  # relative difference, up to which two branches meet
_EXPONENTIALS = frozenset({"exp", "exp2", "fast_exp2"})
_MODERATE = 1e30  # a constant up to this size has a normal f32 for its reciprocal
_LEAST_GATHERED = 2**-10  # divided by the largest f32, it still has more bits than a narrow float
_ERF = (-0.00161725, 0.10364438, 1.12831341)  # fitted for the least relative error; the highest power comes first


_Types = set[DType | None]


class _Need(IntEnum):
    """How accurate a value must be."""

    ROUGH = 0  # it may have a small absolute error
    RELATIVE = 1  # or only a small relative one
    FAITHFUL = 2  # or only one of a few units in the last place, where an exponential has brought more already
    EXACT = 3


def approximate(
    stages: Mapping[str, Computation], outputs: Iterable[str], histories: Mapping[str, str]
) -> dict[str, Computation]:
    """The stages, producers first, with cheaper functions wherever their readers allow.

    `histories` maps each history to its source, which must be as accurate as the history is.
    """
    asked = dict.fromkeys(histories.values(), _Need.ROUGH) | dict.fromkeys(outputs, _Need.FAITHFUL)
    while True:
        result, needs = _approximated(stages, asked)
        more = {x: needs[name] for name, x in histories.items() if needs.get(name, _Need.ROUGH) > asked[x]}
        if not more:
            return result
        asked |= more


def _approximated(
    stages: Mapping[str, Computation], at_least: Mapping[str, _Need]
) -> tuple[dict[str, Computation], dict[str, _Need]]:
    """The stages with their cheaper functions, and what is asked of each tensor."""
    asked = dict(at_least)  # of each stage, by its readers
    rounded: dict[str, _Types] = {name: {None} for name in asked}  # and the types to which those round it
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
            reduction = replace(
                reduction, finish=_cheaper(reduction.finish, needs, _roundings(reduction.finish, {None}))
            )
        roundings = _roundings(stage.value, {None} if stage.reducer else rounded.get(name, {None}))
        for read in (node for node in needs if isinstance(node, Read)):
            asked[read.tensor] = max(needs[read], asked.get(read.tensor, _Need.ROUGH))
            rounded.setdefault(read.tensor, set()).update(roundings.get(read, {None}))
        value = _cheaper(stage.value, needs, roundings)
        value = _weighted_in_bf16(value, stages) if reduction and need == _Need.ROUGH else value
        result[name] = replace(stage, value=value, reduction=reduction)
    return dict(reversed(result.items())), asked


def _weighted_in_bf16(term: Expr, stages: Mapping[str, Computation]) -> Expr:
    """A softmax's weight times a value of bf16, as a product of that type even if an input made the weight f32."""
    if not (isinstance(term, Op) and term.name == "mul" and term.dtype == F32):
        return term
    for weight, other in (term.args, term.args[::-1]):
        value = other.args[0] if isinstance(other, Op) and other.name == "promote" else other
        is_weight = isinstance(weight, Read) and weight.tensor in stages and stages[weight.tensor].is_weights
        if is_weight and value.dtype == BF16:
            return Op("mul", (Op("promote", (weight,), BF16), value), BF16)
    return term


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bytes <= 2


def _is_robust(test: Expr) -> bool:
    """Whether a test needs no accurate operands: it asks only for infinity, NaN, or whether an extreme has moved."""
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
            operands = [(arg, _need_of_operand(node, at, need)) for at, arg in enumerate(node.args)]
            if need != _Need.EXACT and _is_continuous(node):  # taking the other branch near the threshold is harmless
                test = node.args[0]
                needs.setdefault(test, need)
                operands[:1] = [(side, need) for side in test.args]
            stack += operands


def _is_continuous(choice: Expr) -> bool:
    """Whether this chooses between two functions that meet at its threshold, as a leaky ReLU does."""
    match choice:
        case Op("select", (Op("lt" | "le" | "gt" | "ge", (x, Const() as limit) | (Const() as limit, x)), *branches)):
            at_limit = [rewrite(branch, lambda node: limit if node is x else node) for branch in branches]
            if x.dtype.is_float and not any(value.tensors or value.free for value in at_limit):
                a, b = (float(evaluate(value, {})) for value in at_limit)
                return math.isclose(a, b, rel_tol=_SAME)
    return False


def _need_of_operand(node: Expr, at: int, need: _Need) -> _Need:
    is_smooth = isinstance(node, Op) and node.name in _SMOOTH and node.dtype.is_float and node.args[at].dtype.is_float
    if not isinstance(node, Op) or not is_smooth or need == _Need.EXACT:
        return _Need.EXACT
    if need == _Need.FAITHFUL:
        return need
    if node.name in _EXPONENTIALS:
        return _Need.ROUGH
    return _Need.RELATIVE if node.name in _MAGNIFYING or (node.name == "div" and at == 1) else need


def _is_scalar(expr: Expr) -> bool:
    return not expr.tensors and all(node.dtype.is_float for node in nodes(expr))


def _is_moderate(number: float) -> bool:
    return 1 / _MODERATE < abs(number) < _MODERATE


def _scaled(value: Expr, factor: float, dtype: DType) -> Expr:
    """Multiplies by a constant, merged with any constant factor that the value has, so it takes one multiplication."""
    match value:
        case Op("mul", (inner, Const(other))) if _is_moderate(other * factor):
            value, factor = inner, other * factor
    return Op("mul", (value, Const(factor, dtype)), dtype)


def _without_factor(product: Expr, factor: Expr) -> Expr | None:
    """A product with one of its factors left out; None if it has no such factor."""
    if not (isinstance(product, Op) and product.name == "mul"):
        return None
    for a, b in (product.args, product.args[::-1]):
        if a is factor:
            return b
        if rest := _without_factor(a, factor):
            return product.with_args((rest, b))
    return None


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
    """A fast erf: the tanh of an odd polynomial, within 6e-5. Beyond 4 the polynomial goes on as a line."""
    square = Op("min", (Op("mul", (x, x), dtype), Const(16, dtype)), dtype)
    total: Expr = Const(_ERF[0], dtype)
    for coefficient in _ERF[1:]:
        total = Op("add", (Op("mul", (total, square), dtype), Const(coefficient, dtype)), dtype)
    return Op("fast_tanh", (Op("mul", (x, total), dtype),), dtype)


def _near_zero(x: Expr, series: tuple[float, float], otherwise: Expr) -> Expr:
    """A function that is x + a x² + b x³ near 0, given a and b."""
    dtype, (a, b) = x.dtype, (Const(coefficient, x.dtype) for coefficient in series)
    inner = Op("add", (Op("mul", (x, b), dtype), a), dtype)
    small = Op("mul", (x, Op("add", (Op("mul", (x, inner), dtype), Const(1, dtype)), dtype)), dtype)
    return select(Op("lt", (Op("abs", (x,), dtype), Const(_NEAR_ZERO, dtype)), BOOL), small, otherwise)


def _expm1(x: Expr, dtype: DType) -> Expr:
    power = Op("fast_exp2", (Op("mul", (x, Const(math.log2(math.e), dtype)), dtype),), dtype)
    return _near_zero(x, (1 / 2, 1 / 6), Op("sub", (power, Const(1, dtype)), dtype))


def _log1p(x: Expr, dtype: DType) -> Expr:
    bits = Op("fast_log2", (Op("add", (x, Const(1, dtype)), dtype),), dtype)
    return _near_zero(x, (-1 / 2, 1 / 3), Op("mul", (bits, Const(math.log(2), dtype)), dtype))


def _roundings(root: Expr, of_root: _Types) -> dict[Expr, _Types]:
    """For each node, the narrow types to which its value is rounded before its relative error can grow.

    None among them stands for a use with no such rounding.
    """
    found: dict[Expr, _Types] = defaultdict(set, {root: set(of_root)})
    for node in reversed(list(nodes(root))):
        name = node.name if isinstance(node, Op) else ""
        passed = {node.dtype} if name == "cast" and node.dtype in (F16, BF16) else found[node]
        for arg in node.args:
            found[arg] |= passed if name == "cast" or name in _PROPORTIONAL else {None}
    return found


def _is_quotient(node: Expr) -> bool:
    """Whether this divides f32. Done exactly, that branches, and is slow for each 0, as in a masked softmax."""
    return isinstance(node, Op) and node.name == "div" and node.dtype == F32


def _has_exponential(node: Expr) -> bool:
    inside = nodes(node, enter=lambda x: isinstance(x, Op) and x.name in _SMOOTH)
    return any(isinstance(x, Op) and x.name in ("exp", "fast_exp2") for x in inside)


def _cheaper(root: Expr, needs: Mapping[Expr, _Need], roundings: Mapping[Expr, _Types]) -> Expr:
    """Approximates each operation of an expression, as far as its need and its roundings allow."""

    def rule(old: Expr, new: Expr) -> Expr:
        need = needs.get(old, _Need.ROUGH)
        if _is_narrow(new.dtype) and need < _Need.FAITHFUL:
            return _cheaper_operation(new, need, is_coarse=new.dtype == BF16)
        is_rounded = need < _Need.FAITHFUL and None not in roundings[old]
        if new.dtype == F32 and is_rounded and getattr(new, "name", "") != "erf":
            return _cheaper_operation(new, need, is_coarse=F16 not in roundings[old])
        if _is_quotient(new) and (need < _Need.FAITHFUL or _has_exponential(new)):
            return _cheaper_operation(new, need, is_coarse=False)
        return new

    return rebuild(root, rule, enter=lambda node: needs.get(node) != _Need.EXACT)


def _cheaper_operation(node: Expr, need: _Need, is_coarse: bool) -> Expr:
    """The approximation of one operation. If `is_coarse`, it needs no more bits than bf16 has."""
    dtype = node.dtype
    match node:
        case Op("div", (a, Const(k))) if _is_moderate(k):
            return _scaled(a, 1 / k, dtype)
        case Op("mul", (a, Const(k)) | (Const(k), a)) if node.tensors:
            return _scaled(a, k, dtype)
        case Op("div", (a, b)) if _is_scalar(b) and (rest := _without_factor(a, b)):
            return Op("mul", (rest, Op("div", (b, b), dtype)), dtype)  # as in the gradient of a soft cap
        case Op("div", args):
            return Op("fast_divide", args, dtype)
        case Op("expm1", (a,)):
            return _expm1(a, dtype)
        case Op("log1p", (a,)):
            return _log1p(a, dtype)
    return _rough(node, is_coarse) if need == _Need.ROUGH else node


def _rough(node: Expr, is_coarse: bool) -> Expr:
    """The approximation of an operation that may have a small absolute error."""
    dtype = node.dtype
    match node:
        case Op("exp", (a,)):
            return Op("fast_exp2", (_scaled(a, math.log2(math.e), dtype),), dtype)
        case Op("tanh", (a,)) if is_coarse:
            return _tanh(a, dtype)
        case Op("erf", (a,)) if is_coarse:
            return _erf(a, dtype)
        case Op("sigmoid", (a,)):
            small = Op("fast_exp2", (Op("mul", (a, Const(-math.log2(math.e), dtype)), dtype),), dtype)
            return Op("fast_reciprocal", (Op("add", (small, Const(1, dtype)), dtype),), dtype)
    return node
