"""`latch`: catches the step that data selects as the steps go by, as for the last state of each padded sequence.

A read `State[b, Length[b] - 1]` becomes one of the last step of a new recurrence, which takes the state at that step
and then keeps it. That can run along with the state, whose steps need not be stored.
"""

from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import ZERO, Const, Expr, Read, Var, equal, less, select, substitute
from nautilus.lang.ir.graphs import reachable
from nautilus.schedule.recurrences.editing import Namer, moved, own_read, position_of, with_item, with_new_stages
from nautilus.schedule.recurrences.forms import Obstacle
from nautilus.schedule.recurrences.groups import cycle_of
from nautilus.schedule.recurrences.places import sources_of
from nautilus.schedule.rewrite.tables import StageMaker


def latched(algorithm: Algorithm, state: Stage, along: str, is_backward: bool) -> Algorithm:
    """Gives a latch to each read of a state, from outside its cycle, whose subscript along an axis comes from data."""
    if along not in (axis.name for axis in state.axes):
        raise Obstacle(f"it takes one of its axes: {', '.join(axis.name for axis in state.axes)}")
    position, namer, cycle = position_of(along, state), Namer(algorithm), cycle_of(algorithm, state.name)
    time, now, made = state.axes[position], own_read(state), dict[Expr, Stage]()
    graph = sources_of(algorithm)
    later = {name for name in graph if state.name in reachable(graph, [name])}

    def latch(step: Expr) -> Stage:
        name, before = namer(f"{state.name}_latched"), simplify(Var(along) + (1 if is_backward else -1))
        exists = less(before, time.hi) if is_backward else less(-1, before)
        held = select(exists, Read(name, with_item(now.args, position, before), state.dtype), Const(0, state.dtype))
        step = StageMaker(algorithm, name, state.span).with_safe_reads(step, state.axes)
        body = select(equal(Var(along), step), now, held)
        return Stage(name, state.axes, state.dtype, body, None, state.rounded, span=state.span)

    def from_latch(read: Read) -> Expr:
        own = {at.name: mine for at, mine in zip(read.args, now.args, strict=True) if isinstance(at, Var)}
        step, sizes = read.args[position], {*algorithm.dynamic, *(x.name for x in algorithm.scalars)}
        if not step.tensors or not step.tensors.isdisjoint(later) or not step.free <= own.keys() | sizes:
            return read
        if (step := substitute(step, own)) not in made:
            made[step] = latch(step)
        last = ZERO if is_backward else simplify(time.hi - 1)
        return Read(made[step].name, with_item(read.args, position, last), read.dtype)

    others = (x for x in algorithm.stages if x not in cycle and state.name in x.tensors)
    readers = [moved(stage, [state.name], algorithm, from_latch) for stage in others]
    if not made:
        raise Obstacle(
            f"no read of it has a subscript along {along} from data, and from its own other subscripts alone"
        )
    return with_new_stages(algorithm, [*readers, *made.values()])
