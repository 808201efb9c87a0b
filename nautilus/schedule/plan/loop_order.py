"""The order of a member's loops: which orders are legal, and which loops are serial."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.expr import Const, reads
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.loop_nest import Loop, Mark, Nest, size_of
from nautilus.schedule.plan.plan import Matmul, Member
from nautilus.schedule.rewrite.computation import Computation, extent_of
from nautilus.schedule.rewrite.mask_bounds import bounds_of
from nautilus.schedule.schedule import word


def bounded_by(stage: Computation, nest: Nest) -> Iterator[tuple[Loop, Loop]]:
    """Yields pairs of unbound loops (outer, inner), where the inner one's bounds depend on the outer one's index."""
    needs = stage.reduction.needs if stage.reduction else {}
    for loop in nest.loops:
        for index in sorted({needed for own in loop.indices for needed in needs.get(own, ())} & nest.counts.keys()):
            outer = nest.digits_of(index)[0]
            if not loop.is_bound and not outer.is_bound and outer != loop:
                yield outer, loop


def check_reorder(stage: Computation, nest: Nest, directive: Directive) -> None:
    """Refuses to move a reduction's loop outside the outermost loop of an index that its bounds depend on."""
    for name in directive.args:
        for outer, loop in bounded_by(stage, nest):
            if word(name) in (loop.name, outer.name) and nest.position(loop.name) < nest.position(outer.name):
                indices = " and ".join(outer.indices)
                message = f"{loop.name} cannot stand outside {outer.name}: its bounds depend on {indices}"
                raise ScheduleError(message, name.span, f"put {outer.name} before {loop.name}")


def serial_loops(member: Member, sites: Iterable[Site], threads: int) -> tuple[Loop, ...]:
    """The loops that a whole block walks in step. The other unbound ones are tile axes, which each thread walks."""
    nest = member.nest
    forced = [nest.loop(site.loop) for site in sites if site.stage == member.name]
    forced += [loop for loop in nest.loops if not loop.is_bound and loop.size is None]
    forced += [
        *_over_scan_chunks(member),
        *_over_scatter_chunks(member),
        *_over_gathered_chunks(member),
        *_trimmable(member),
        *_over_finished_results(member, threads),
    ]
    end = max((nest.position(loop.name) + 1 for loop in forced), default=0)
    serial = tuple(loop for loop in nest.loops[:end] if not loop.is_bound)
    if matmul := member.matmul:
        for loop in (loop for loop in serial if loop in _owned(matmul)):
            last = nest.loops[end - 1].name
            message = f"{matmul.unit.name} owns {loop.name}, so nothing can be attached at or inside it, as at {last}"
            raise ScheduleError(message, matmul.span, f"split {loop.name}, or reorder it inside {last}")
    return serial


def _owned(matmul: Matmul) -> tuple[Loop, ...]:
    """The row, column and reduction loops that the matmul instruction itself runs through."""
    return matmul.rows[0], matmul.columns[0], matmul.inner


def _over_scan_chunks(member: Member) -> list[Loop]:
    """The loop from one chunk of a scan to the next."""
    outer = [loop for loop in member.scanned if loop.level != Level.BLOCK][:-1]
    return [loop for loop in outer[:1] if loop.is_free]


def _over_scatter_chunks(member: Member) -> list[Loop]:
    """The outermost loop in a scatter's block, if it is split again: each iteration loads one tile of terms."""
    within = [loop for loop in member.nest.loops if not loop.is_in_grid] if member.stage.scatter else []
    is_split = any(loop.indices == within[0].indices for loop in within[1:])
    return within[:1] if is_split and within[0].is_free else []


def _over_gathered_chunks(member: Member) -> list[Loop]:
    """The loop over the K tiles of a matmul that gathers an operand, so that only one tile of that needs room."""
    matmul = member.matmul
    if matmul is None or not any(at.tensors for read in reads(*matmul.sides) for at in read.args):
        return []
    first = min(member.nest.position(loop.name) for loop in (*matmul.rows, *matmul.columns, matmul.inner))
    return [loop for loop in member.nest.loops[:first] if loop.reduces and loop.is_free][-1:]


def _trimmable(member: Member) -> Iterator[Loop]:
    """The outer loops of a reduction whose ends a mask lets the block skip."""
    nest, reduction = member.nest, member.stage.reduction
    if reduction is None or member.is_online:
        return
    for index in member.stage.reducing:
        loop, *inner = [x for x in nest.digits_of(index) if not x.is_in_grid] or nest.digits_of(index)
        leads = all(x.is_bound or x.reduces or x.size == 1 for x in nest.loops[: nest.position(loop.name)])
        if inner and leads and loop.is_free and any(bounds_of(reduction.where, index)):
            yield loop


def _over_finished_results(member: Member, threads: int) -> list[Loop]:
    """The loops outside a reduction whose threads are already laid out. Their iterations then share an accumulator."""
    matmul = member.matmul
    is_laid_out = matmul or threads == 1 or any(loop.level == Level.THREAD for loop in member.threaded)
    if member.stage.reduction is None or member.is_online or not is_laid_out:
        return []
    in_instruction: list[Loop] = []
    if matmul:
        filling = (loop for at, loop in enumerate(matmul.rows) if size_of(matmul.rows[: at + 1]) <= matmul.unit.rows)
        in_instruction = [*_owned(matmul), *filling]

    def is_outside(loop: Loop) -> bool:
        return loop.is_bound or not (loop.reduces or loop.mark or loop in in_instruction)

    return list(takewhile(is_outside, member.nest.loops))


def check_accumulator(member: Member) -> None:
    """Refuses loops inside a reduction that would need an accumulator of no fixed size."""
    for loop in (loop for loop in member.accumulator_loops if loop.size is None):
        inside = member.serial[member.accumulator_depth].name
        message = f"the results of {member.name} inside {inside} have no fixed number"
        hint = f"{loop.name}'s extent is known only at run time: bind it to block, or move it outside"
        raise ScheduleError(message, loop.span or member.stage.span, hint)


def check_scan(member: Member) -> None:
    """Refuses a scan whose loops do not visit its whole index in order."""
    stage, scan, loops = member.stage, member.stage.scan, member.scanned
    if scan is None:
        return
    if member.site and not _takes_whole(member, scan.index):
        message = f"{stage.name} is a scan, so it must be computed for all of {scan.index} at once"
        raise ScheduleError(message, member.site.span, "use a loop further out, or compute_root()")
    steps = linear(member.nest.counts[scan.index]).terms
    outer = [loop for loop in loops[:1] if loop.level == Level.BLOCK] + [x for x in member.serial if x in loops]
    for at, loop in enumerate(loops):
        is_ordered = loop == outer[at] if at < len(outer) else not loop.is_in_grid
        if len(loop.indices) > 1 or steps.get(loop.var, 0) <= 0 or not is_ordered:
            message = f"the scan along {scan.index} cannot run through {loop.name} there"
            hint = "its loops go upwards, unfused: the first may be bound to block, then come the serial ones in order"
            raise ScheduleError(message, loop.span or stage.span, hint)


def check_sort(member: Member) -> None:
    """Refuses a sort unless its rows are whole axes of a tile, whose threads the sort itself lays out."""
    index = member.stage.sorted_along
    if not index:
        return
    loops = [loop for loop in member.nest.digits_of(index) if loop.size != 1]
    is_plain = (
        len(loops) == 1
        and linear(member.nest.counts[index]).terms.get(loops[0].var) == 1
        and loops[0].extent is extent_of(member.stage.axes[-1])  # a longer loop would sort more keys
        and not loops[0].mark
        and not member.threaded
    )
    if not (is_plain and loops[0] in member.tile_loops):
        message = f"{member.name} is sorted along {index}, which a block takes whole, upwards and with no bound threads"
        raise ScheduleError(message, loops[-1].span or member.stage.span, "give it threads(n), and split only its rows")
    for loop in (loop for loop in member.nest.loops if loop.mark == Mark.VECTORIZE):
        message = f"{member.name} is sorted along {index}, so a thread's neighbours lie along that, and not {loop.name}"
        raise ScheduleError(message, loop.span or member.stage.span, "remove vectorize")


def _takes_whole(member: Member, index: str) -> bool:
    axis, part = next(pair for pair in zip(member.stage.axes, member.region, strict=True) if pair[0].name == index)
    return part.base is axis.lo and part.is_dense and not member.window and extent_of(axis) is Const(part.extent)
