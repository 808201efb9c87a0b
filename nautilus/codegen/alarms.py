"""The alarm that a doubtful sum raises (see schedule/doubts.py), and the kernels that run only once it is raised."""

from dataclasses import replace

import numpy as np

from nautilus.codegen import thread
from nautilus.codegen.module import Pointer
from nautilus.codegen.places import Places
from nautilus.codegen.tile import Axis, Kernel, Map, Node, Reduce, Signal, Tile
from nautilus.lang.dtypes import BOOL
from nautilus.lang.expr import FALSE, ONE, ZERO, Const, Expr, Op, Read, all_of, less
from nautilus.lang.operators import logic
from nautilus.schedule.computation import size_ranges
from nautilus.schedule.plan import Launching, Plan
from nautilus.schedule.problem import View
from nautilus.targets import WARP

_ALARM = Tile("$alarm", BOOL, (ONE,), "global", View((ONE,)))
_MARGIN = 2.0**24  # more than the blocks that share a sum, and than the subnormal numbers that one rounding spans
_FLAG = Read(_ALARM.name, (ZERO,), BOOL)


def reset_kernel(plan: Plan) -> Kernel:
    """Runs before all others."""
    body = Map(_FLAG, FALSE, ())
    return Kernel("reset", (), {_ALARM.name: _ALARM}, (body,), Launching(WARP), size_ranges(plan.problem.algorithm))


def watch(total: Read, scale: Expr | None, axes: tuple[Axis, ...], used: Expr, places: Places) -> list[Node]:
    """Steps that raise the alarm if a used element of a total is NaN or huge, or tiny and about to be scaled up."""
    limits = np.finfo(total.dtype.carrier.numpy)
    is_wrong: Expr = Op("not", (_is_below(total, float(limits.max) / _MARGIN),), BOOL)
    if scale:
        is_magnified = Op("not", (_is_below(scale, _MARGIN),), BOOL)
        is_wrong = logic("or", is_wrong, all_of([_is_below(total, float(limits.tiny) * _MARGIN), is_magnified]))
    rows = tuple(axis for axis in axes if axis.lane or axis is not axes[-1])  # a store for each element costs more
    found = places.whole(f"{total.tensor}.wrong", BOOL, rows)
    return [
        Map(found, FALSE, rows),
        Reduce(found, "or", is_wrong, axes, used),
        Signal("merge", "or", places=(found,)),
        Reduce(places.at(_ALARM, [ZERO]), "or", found, rows, is_atomic=True),
    ]


def _is_below(value: Expr, size: float) -> Expr:
    return less(Op("abs", (value,), value.dtype), Const(size, value.dtype))


def only_after_alarm(function: thread.Function) -> thread.Function:
    return replace(
        function,
        name=f"{function.name}.again",
        parameters=(*function.parameters, (_ALARM.name, Pointer(_ALARM.name))),
        arrays={**function.arrays, _ALARM.name: thread.Array(_ALARM.name, BOOL, "global")},
        body=(thread.If(_FLAG, function.body),),
    )
