"""Finds the maxima and minima that only shift exponentials, as in a softmax. No gradient passes through them.

Suppose that some amount c is added to one element of such a stage. Each later value then stays as it is, or moves by a
multiple of c, or grows by the exponential of one. If every output stays, its derivative by that element is 0.
"""

from dataclasses import dataclass, replace
from math import inf, isclose, log

from nautilus.lang.autodiff.cycles import states
from nautilus.lang.autodiff.stage_table import at_axes
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import Const, Expr, Op, Read, nodes, substitute

_ARITHMETIC = ("neg", "add", "sub", "mul", "div", "min", "max")
_BASES = {"exp": 1.0, "exp2": log(2), "log": 1.0, "log2": log(2)}


@dataclass(frozen=True)
class _Change:
    """A value v becomes v + shift * c, or v * exp(growth * c). The amount c belongs to the extreme's element `at`."""

    at: tuple[Expr, ...] = ()
    shift: float = 0
    growth: float = 0


_NONE = _Change()


class _IrregularError(Exception):
    """A value changes in some other way."""


def idle_extremes(algorithm: Algorithm) -> set[str]:
    """The names of the maxima and minima on whose values no output depends."""
    return {x.name for x in algorithm.stages if _is_extreme(x) and x.dtype.is_float and _is_idle(x, algorithm)}


def _is_extreme(stage: Stage) -> bool:
    """Whether it is the maximum or minimum over a range, or of two values, as a row's maximum and a sink."""
    last = stage.reduction.kind if stage.reduction else stage.body.name if isinstance(stage.body, Op) else ""
    return last in ("max", "min")


def _is_idle(extreme: Stage, algorithm: Algorithm) -> bool:
    changed = {extreme.name: (extreme, _Change(at_axes(extreme.axes), shift=1))}
    try:
        for stage in algorithm.stages:
            is_reader = not stage.tensors.isdisjoint(changed)
            if is_reader and (change := _of_stage(stage, changed)) != _NONE:
                changed[stage.name] = stage, change
    except _IrregularError:
        return False
    is_carried = not states(algorithm.stages).isdisjoint(changed)  # then it would change the stages before it, too
    return not is_carried and all(tensor.name not in changed for tensor in algorithm.outputs)


def _of_stage(stage: Stage, changed: dict[str, tuple[Stage, _Change]]) -> _Change:
    found: dict[Expr, _Change] = {}
    for node in nodes(*stage.expressions):
        operands = [found[arg] for arg in node.args]
        if isinstance(node, Read) and node.tensor in changed and set(operands) <= {_NONE}:
            source, change = changed[node.tensor]
            places = {axis.name: subscript for axis, subscript in zip(source.axes, node.args, strict=True)}
            found[node] = replace(change, at=tuple(substitute(x, places) for x in change.at))
        else:
            found[node] = _NONE if set(operands) <= {_NONE} else _of_operation(node, operands)
    change, *of_loops = (found[expr] for expr in stage.expressions)
    if reduction := stage.reduction:
        is_common = all(index.name not in x.free for index in reduction.ranges for x in change.at)
        keeps_it = reduction.kind in ("max", "min") or (reduction.kind in ("sum", "mean") and not change.shift)
        if set(of_loops) != {_NONE} or (change != _NONE and not (is_common and keeps_it)):
            raise _IrregularError
    return change


def _of_operation(node: Expr, operands: list[_Change]) -> _Change:
    places = {change.at for change in operands if change != _NONE}
    if not isinstance(node, Op) or len(places) > 1:
        raise _IrregularError
    shift, growth = (_of_arithmetic if node.name in _ARITHMETIC else _of_function)(node, operands)
    is_same = isclose(shift, 0, abs_tol=1e-12) and isclose(growth, 0, abs_tol=1e-12)
    return _NONE if is_same else _Change(places.pop(), shift, growth)


def _of_arithmetic(node: Op, operands: list[_Change]) -> tuple[float, float]:
    """The shift and the growth of a sum, a product or an extreme."""
    a, b = operands[0], operands[-1]
    sign = -1 if node.name in ("sub", "div") else 1
    only_shifts, only_grows = not (a.growth or b.growth), not (a.shift or b.shift)
    match node.name, node.args:
        case "neg", _:
            return -a.shift, a.growth
        case "add" | "sub", _ if only_shifts:
            return a.shift + sign * b.shift, 0
        case "add" | "sub" | "min" | "max", _ if a == b:
            return a.shift, a.growth
        case "mul" | "div", _ if only_grows:
            return 0, a.growth + sign * b.growth
        case "mul" | "div", (_, Const(k)) if 0 < abs(k) < inf:
            return a.shift * k**sign, 0
        case "mul", (Const(k), _) if abs(k) < inf:
            return b.shift * k, 0
    raise _IrregularError


def _of_function(node: Op, operands: list[_Change]) -> tuple[float, float]:
    """The shift and the growth of any other operation's result."""
    a, change = operands[0], next(x for x in operands if x != _NONE)
    match node.name, node.args:
        case "cast" | "promote", (x,) if node.dtype.is_float and x.dtype.is_float:
            return a.shift, a.growth
        case "exp" | "exp2", _ if not a.growth:
            return 0, a.shift * _BASES[node.name]
        case "log" | "log2", _ if not a.shift:
            return a.growth / _BASES[node.name], 0
        case "eq" | "ne" | "lt" | "le" | "gt" | "ge", (_, Const(k)) | (Const(k), _) if _absorbs(k, change):
            return 0, 0
        case "isinf" | "isnan", _:
            return 0, 0
        case "select", (_, *branches) if a == _NONE:
            pairs = zip(branches, operands[1:], strict=True)
            if all(own == change or (isinstance(x, Const) and _absorbs(x.value, change)) for x, own in pairs):
                return change.shift, change.growth
    raise _IrregularError


def _absorbs(constant: float, change: _Change) -> bool:
    """Whether a constant would be the same after this change."""
    return abs(constant) == inf or (constant == 0 and not change.shift)
