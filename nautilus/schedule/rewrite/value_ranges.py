"""What the types in an expression say of its values: whether a narrow type holds them, and how large they get."""

import math

import ml_dtypes
import numpy as np

from nautilus.lang.ir.dtypes import BOOL, DType
from nautilus.lang.ir.evaluate import cast_array
from nautilus.lang.ir.expr import Const, Expr, Op, Read, nodes
from nautilus.schedule.rewrite.computation import Stages, factors

_CHOOSING = ("min", "max", "select", "edge")  # each gives one of its operands
_MOST_TERMS = 2**40  # of a sum that ends in reasonable time


def holds_exactly(dtype: DType, expr: Expr, stages: Stages) -> bool:
    """Whether rounding the expression to the type changes none of its values."""
    pending, seen = [expr], set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if (sources := _sources(dtype, node, stages)) is None:
                return False
            pending += sources
    return True


def _sources(dtype: DType, node: Expr, stages: Stages) -> list[Expr] | None:
    """The operands that the type must hold exactly for it to hold this node; None if even that is not enough."""
    match node:
        case Const(value):
            return [] if value != value or float(cast_array(value, dtype)) == value else None
        case _ if node.dtype == BOOL:
            return []
        case Read(tensor) if (stage := stages.get(tensor)) and not _is_within(stage.storage, dtype):
            reduction = stage.reduction
            picks = reduction is None or (
                reduction.combine in ("min", "max") and not reduction.finish.args and dtype.bytes > 1
            )
            return [stage.value] if picks and not (stage.linear_form or stage.is_history) else None
        case Read() | Op("cast", _) if _is_within(node.dtype, dtype):
            return []
        case Op("promote" | "cast", (inner,)) if _is_within(dtype, node.dtype):
            return [inner]
        case Op("lookup", (_, *entries)):
            return entries
        case Op(name, args) if name in _CHOOSING or (name in ("neg", "abs") and dtype.is_float):
            return list(args)
        case Op("mul", (Op("promote", (test,)), other) | (other, Op("promote", (test,)))) if test.dtype == BOOL:
            return [other]
    return None


def _is_within(inner: DType, outer: DType) -> bool:
    return inner == outer or bool(np.can_cast(inner.numpy, outer.numpy, "safe"))


def sums_safely(term: Expr, stages: Stages) -> bool:
    """Whether every sum of such products stays far from overflow and from underflow, as one of f16 or of bytes does."""
    low = high = 1.0
    for factor in factors(term):
        least, most = _magnitudes(factor, stages)
        low, high = low * least, high * most
    limits = np.finfo(term.dtype.carrier.numpy)
    return low >= float(limits.smallest_normal) and high * _MOST_TERMS <= float(limits.max)


def _magnitudes(expr: Expr, stages: Stages) -> tuple[float, float]:
    """The least size that a value can have if it is not 0, and the most if it is finite."""
    if isinstance(expr, Read) and expr.tensor in stages and stages[expr.tensor].is_weights:
        return 1, 1  # those that underflow do not count beside the largest
    if isinstance(expr, Op) and expr.name == "lookup":
        sizes = [abs(x.value) for x in expr.args[1:] if isinstance(x, Const) and 0 < abs(x.value) < math.inf]
        return min(sizes, default=1), max(sizes, default=1)
    found = 0.0, math.inf
    for dtype in dict.fromkeys(node.dtype for node in nodes(expr) if node.dtype != BOOL and node.dtype.kind != "pair"):
        limits = ml_dtypes.finfo(dtype.numpy) if dtype.is_float else ml_dtypes.iinfo(dtype.numpy)
        most = max(float(limits.max), -float(limits.min))
        if most < found[1] and holds_exactly(dtype, expr, stages):
            found = float(getattr(limits, "smallest_subnormal", 1)), most
    if isinstance(expr, Op) and expr.name == "promote" and expr.args[0].dtype.is_integer:
        return 1, min(found[1], 2.0 ** (8 * expr.args[0].dtype.carrier.bytes))
    return found
