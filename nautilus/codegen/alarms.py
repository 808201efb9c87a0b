"""The alarm that a doubtful sum raises (see schedule/doubts.py), and the kernels that run only once it is raised."""

import math
from dataclasses import replace

import numpy as np

from nautilus.codegen import thread
from nautilus.codegen.module import Pointer
from nautilus.codegen.places import Places
from nautilus.codegen.tile import Axis, Kernel, Map, Node, Reduce, Signal, Tile
from nautilus.lang.dtypes import BOOL
from nautilus.lang.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Op, Read, all_of, less
from nautilus.lang.operators import logic
from nautilus.schedule.computation import size_ranges
from nautilus.schedule.conditions import negation
from nautilus.schedule.plan import Launching, Plan
from nautilus.schedule.problem import View
from nautilus.targets import WARP

_ALARM = Tile("$alarm", BOOL, (ONE,), "global", View((ONE,)))
_MAGNIFYING = 2.0**10  # what underflow has lost shows only next to the least numbers, unless it is scaled by this
_FLAG = Read(_ALARM.name, (ZERO,), BOOL)


def reset_kernel(plan: Plan) -> Kernel:
    """Runs before all others."""
    body = Map(_FLAG, FALSE, ())
    return Kernel("reset", (), {_ALARM.name: _ALARM}, (body,), Launching(WARP), size_ranges(plan.problem.algorithm))


def watch(total: Read, scaled: Expr, axes: tuple[Axis, ...], used: Expr, places: Places) -> list[Node]:
    """Steps that raise the alarm if a used element of an accumulator is suspect, on its way to `scaled`."""
    rows = tuple(axis for axis in axes if axis.lane or axis is not axes[-1])  # a store for each element costs more
    found = places.whole(f"{total.tensor}.wrong", BOOL, rows)
    return [
        Map(found, FALSE, rows),
        Reduce(found, "or", is_suspect(total, scaled), axes, used),
        Signal("merge", "or", places=(found,)),
        raise_alarm(found, rows, TRUE, places),
    ]


def raise_alarm(condition: Expr, axes: tuple[Axis, ...], mask: Expr, places: Places) -> Reduce:
    return Reduce(places.at(_ALARM, [ZERO]), "or", condition, axes, mask, is_atomic=True)


def is_suspect(total: Expr, scaled: Expr) -> Expr:
    """Whether the result is not finite, or comes from a value that may have underflowed and is then scaled up."""
    tiny = float(np.finfo(total.dtype.carrier.numpy).tiny) * _MAGNIFYING
    found, value, later = _reaches(scaled, math.inf), scaled, list[Expr]()
    while value is not total:
        value, later = value.args[0], [value, *later]
        factor: Expr = Const(1, total.dtype)
        for step in later:
            factor = step.with_args((factor, step.args[1]))
        found = logic("or", found, all_of([negation(_reaches(value, tiny)), _reaches(factor, _MAGNIFYING)]))
    return found


def _reaches(value: Expr, size: float) -> Expr:
    """NaN does."""
    return negation(less(Op("abs", (value,), value.dtype), Const(size, value.dtype)))


def only_after_alarm(function: thread.Function) -> thread.Function:
    return replace(
        function,
        name=f"{function.name}.again",
        parameters=(*function.parameters, (_ALARM.name, Pointer(_ALARM.name))),
        arrays={**function.arrays, _ALARM.name: thread.Array(_ALARM.name, BOOL, "global")},
        body=(thread.If(_FLAG, function.body),),
    )
