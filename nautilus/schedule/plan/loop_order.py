"""The order of a stage's loops: which orders are legal, and which loops are serial."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from nautilus.errors import ScheduleError
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.plan.loop_nest import GRID, Loop, Nest, size_of
from nautilus.schedule.plan.plan import Member
from nautilus.schedule.plan.tensorize import SHAPES
from nautilus.schedule.rewrite.computation import Computation
from nautilus.schedule.rewrite.mask_bounds import bounds_of
from nautilus.schedule.rewrite.scan_scatter import scan_loops
from nautilus.schedule.schedule import word


def bounded_by(stage: Computation, nest: Nest) -> Iterator[tuple[Loop, Loop]]:
    """Pairs of sequential loops: the outermost one of an index, and one of a reduction whose bounds depend on it."""
    needs = stage.reduction.needs if stage.reduction else {}
    for loop in nest.loops:
        for index in sorted({needed for own in loop.indices for needed in needs.get(own, ())} & nest.counts.keys()):
            outer = nest.digits_of(index)[0]
            if not loop.level and not outer.level and outer != loop:
                yield outer, loop


def check_reorder(stage: Computation, nest: Nest, directive: Directive) -> None:
    """A reduction's loop stays inside the outermost loop of each index that its bounds depend on."""
    for name in directive.args:
        for outer, loop in bounded_by(stage, nest):
            if word(name) in (loop.name, outer.name) and nest.position(loop.name) < nest.position(outer.name):
                message = (
                    f"{loop.name} cannot stand outside {outer.name}: its bounds depend on {' and '.join(outer.indices)}"
                )
                raise ScheduleError(message, name.span, f"put {outer.name} before {loop.name}")


def _stepping(placed: Member) -> Iterator[Loop]:
    """Outer loops that are serial though nothing is attached: a scan's, and those that a mask can trim."""
    nest, reduction = placed.nest, placed.stage.reduction
    free = [loop for loop in scan_loops(placed) if loop.level != "block"]
    yield from (loop for loop in free[:-1][:1] if not loop.level and not loop.mark)
    for index in reduction.ranges if reduction and not placed.is_rolled else ():
        assert reduction is not None
        loop, *inner = [x for x in nest.digits_of(index.name) if x.level not in GRID] or nest.digits_of(index.name)
        leads = all(x.level or x.reduces or x.size == 1 for x in nest.loops[: nest.position(loop.name)])
        if inner and leads and not loop.level and not loop.mark and any(bounds_of(reduction.where, index.name)):
            yield loop


def serial_loops(placed: Member, sites: Iterable[Site], threads: int) -> tuple[Loop, ...]:
    """The loops that a whole block walks in step. The other unbound ones are tile axes, which each thread walks."""
    nest, matmul = placed.nest, placed.matmul
    ends = [nest.position(site.loop) + 1 for site in sites if site.stage == placed.name]
    ends += [position + 1 for position, loop in enumerate(nest.loops) if not loop.level and loop.size is None]
    owned = (matmul.rows[0], matmul.columns[0], matmul.inner) if matmul else ()
    rows = matmul.rows if matmul else ()
    filling = [x for at, x in enumerate(rows) if matmul and size_of(rows[: at + 1]) <= SHAPES[matmul.instruction][0]]
    if (
        placed.stage.reduction
        and not placed.is_rolled
        and (matmul or threads == 1 or any(loop.level == "thread" for loop in placed.threaded))
    ):
        # Results that are finished one after another need no accumulator each.
        leading = takewhile(lambda x: x.level or not (x.reduces or x.mark or x in (*owned, *filling)), nest.loops)
        ends.append(len(list(leading)))
    ends += [nest.position(loop.name) + 1 for loop in _stepping(placed)]
    serial = tuple(loop for loop in nest.loops[: max(ends, default=0)] if not loop.level)
    for loop in serial:
        if matmul and loop in owned:
            last = nest.loops[max(ends) - 1].name
            message = f"{matmul.instruction} owns {loop.name}, so nothing can be attached at or inside it, as at {last}"
            raise ScheduleError(message, matmul.span, f"split {loop.name}, or reorder it inside {last}")
    return serial
