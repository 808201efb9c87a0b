"""The alarm that a doubtful sum raises (see schedule/doubts.py), and the kernels that run only once it is raised."""

from dataclasses import replace

from nautilus.codegen import thread
from nautilus.codegen.module import Pointer
from nautilus.codegen.places import Places
from nautilus.codegen.tile import Axis, Kernel, Map, Reduce, Tile
from nautilus.lang.dtypes import BOOL
from nautilus.lang.expr import FALSE, ONE, ZERO, Const, Expr, Op, Read, less
from nautilus.schedule.computation import size_ranges
from nautilus.schedule.plan import Launching, Plan
from nautilus.schedule.problem import View
from nautilus.targets import WARP

_ALARM = Tile("$alarm", BOOL, (ONE,), "global", View((ONE,)))
_HUGE = 2.0**100  # parts of a sum that are below this cannot overflow when they are added
_FLAG = Read(_ALARM.name, (ZERO,), BOOL)


def reset_kernel(plan: Plan) -> Kernel:
    """Runs before all others."""
    body = Map(_FLAG, FALSE, ())
    return Kernel("reset", (), {_ALARM.name: _ALARM}, (body,), Launching(WARP), size_ranges(plan.problem.algorithm))


def watch(total: Read, axes: tuple[Axis, ...], used: Expr, places: Places) -> Reduce:
    """The step that raises the alarm if an element of an accumulator that is used is huge or NaN."""
    limit = Const(_HUGE if total.dtype.carrier.bytes == 4 else _HUGE**10, total.dtype)
    is_wrong = Op("not", (less(Op("abs", (total,), total.dtype), limit),), BOOL)
    return Reduce(places.at(_ALARM, [ZERO]), "or", is_wrong, axes, used, is_atomic=True)


def only_after_alarm(function: thread.Function) -> thread.Function:
    return replace(
        function,
        name=f"{function.name}.again",
        parameters=(*function.parameters, (_ALARM.name, Pointer(_ALARM.name))),
        arrays={**function.arrays, _ALARM.name: thread.Array(_ALARM.name, BOOL, "global")},
        body=(thread.If(_FLAG, function.body),),
    )
