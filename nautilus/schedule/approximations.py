"""Cheaper functions, where a result of 16 bits or fewer hides their error."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from nautilus.lang.dtypes import BF16, DType
from nautilus.lang.expr import Const, Expr, Op, Read, nodes, rewrite
from nautilus.lang.vocabulary import FLOAT_TESTS
from nautilus.schedule.computation import Computation
from nautilus.schedule.rolling import RUNNING

# A small error in an operand of these stays a small error. It does not in floor(x), or in x < y.
_SMOOTH = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "min", "max", "exp", "exp2", "fast_exp2", "expm1", "log", "log2"}
    | {"log1p", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "promote", "cast", "select", "edge", "running", "before"}
)
_ERF = (-0.00161725, 0.10364438, 1.12831341)  # fitted for the least relative error; the highest power comes first


def approximate(stages: Mapping[str, Computation], outputs: Iterable[str]) -> dict[str, Computation]:
    """`stages` has producers first."""
    exact = set(outputs)  # stages that are needed as they are
    result: dict[str, Computation] = {}
    for name, stage in reversed(list(stages.items())):
        fold, needed = stage.fold, set[Expr]()
        is_hidden = _is_narrow(stage.storage) or (name not in exact)
        _mark(fold.finish if fold else stage.value, is_hidden, needed)
        for expr in stage.inner if stage.flow else ():
            _mark(expr, False, needed)
        if fold:
            _mark(stage.value, is_hidden and fold.combine in ("add", "min", "max"), needed)
            _mark(fold.where, False, needed)
            fold = replace(fold, finish=_cheaper(fold.finish, needed))
        exact.update(node.tensor for node in needed if isinstance(node, Read))
        result[name] = replace(stage, value=_cheaper(stage.value, needed), fold=fold)
    return dict(reversed(result.items()))


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.bytes <= 2


def _is_robust(test: Expr) -> bool:
    """Whether a value is infinite or NaN, or whether an extreme has moved, is no matter of accuracy."""
    if isinstance(test, Op) and test.name in FLOAT_TESTS:
        return True
    sides = test.args if isinstance(test, Op) and test.name == "eq" else ()
    return any(math.isinf(x.value) if isinstance(x, Const) else getattr(x, "name", "") == RUNNING for x in sides)


def _mark(root: Expr, is_hidden: bool, needed: set[Expr]) -> None:
    """Adds the nodes whose exact value shows."""
    stack, seen = [(root, is_hidden)], set()
    while stack:
        node, is_hidden = item = stack.pop()
        if item not in seen and not _is_robust(node):
            seen.add(item)
            needed.update([node] * (not is_hidden))
            is_smooth = isinstance(node, Op) and node.name in _SMOOTH and node.dtype.is_float
            stack += [(arg, is_hidden and is_smooth and arg.dtype.is_float) for arg in node.args]


def _is_scalar(expr: Expr) -> bool:
    return not expr.tensors and all(node.dtype.is_float for node in nodes(expr))


def _scaled(value: Expr, factor: Expr, dtype: DType) -> Expr:
    """Scalar factors are gathered, so that each element takes one multiplication."""
    if isinstance(value, Op) and value.name == "mul" and _is_scalar(value.args[1]):
        value, factor = value.args[0], Op("mul", (value.args[1], factor), dtype)
    return Op("mul", (value, factor), dtype)


def _erf(x: Expr, dtype: DType) -> Expr:
    """The tanh of an odd polynomial, which is within 6e-5 of it. Beyond 4 the polynomial goes on as a line."""
    square = Op("min", (Op("mul", (x, x), dtype), Const(16, dtype)), dtype)
    total: Expr = Const(_ERF[0], dtype)
    for coefficient in _ERF[1:]:
        total = Op("add", (Op("mul", (total, square), dtype), Const(coefficient, dtype)), dtype)
    return Op("fast_tanh", (Op("mul", (x, total), dtype),), dtype)


def _cheaper(root: Expr, needed: set[Expr]) -> Expr:
    def rule(node: Expr) -> Expr:
        dtype = node.dtype
        match node:
            case _ if not _is_narrow(dtype):
                pass
            case Op("div", (a, Const(k))) if 1e-30 < abs(k) < 1e30:
                return _scaled(a, Const(1 / k, dtype), dtype)
            case Op("div", (a, b)) if a.tensors and _is_scalar(b):
                return _scaled(a, Op("div", (Const(1, dtype), b), dtype), dtype)
            case Op("mul", (a, b)) if node.tensors and (_is_scalar(a) or _is_scalar(b)):
                return _scaled(a, b, dtype) if _is_scalar(b) else _scaled(b, a, dtype)
            case Op("div", args):
                return Op("fast_divide", args, dtype)
            case Op("tanh", args) if dtype == BF16:
                return Op("fast_tanh", args, dtype)
            case Op("erf", (a,)) if dtype == BF16:
                return _erf(a, dtype)
            case Op("sigmoid", (a,)):
                small = Op("fast_exp2", (Op("mul", (a, Const(-1.4426950408889634, dtype)), dtype),), dtype)
                return Op("fast_reciprocal", (Op("add", (small, Const(1, dtype)), dtype),), dtype)
        return node

    return rewrite(root, rule, enter=lambda node: node not in needed)
