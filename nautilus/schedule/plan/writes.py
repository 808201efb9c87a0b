"""Decides how a member's results reach global memory: stored by one owner, or accumulated from parts.

A loop around a member is *spare* if it does not move the member's region. Its iterations then have the same results,
and only the first, their *owner*, writes them. A loop that gives each iteration other terms makes *parts* instead.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import Ranges, ceil_div, linear
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.expr import Expr, Var, all_of, equal, less, substitute
from nautilus.lang.syntax.schedule_ast import Value
from nautilus.schedule.directives import Level, Merge
from nautilus.schedule.plan.footprints import Footprint, access_range, footprint
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.partial_plan import PartialPlan
from nautilus.schedule.plan.plan import Accumulated, KernelPlan, Member, Plan, Running, Stored
from nautilus.schedule.plan.sites import Path, Scope, loops_of
from nautilus.schedule.plan.tensorize import has_matmul
from nautilus.schedule.rewrite.computation import extent_of, reduced_ranges, size_ranges
from nautilus.schedule.rewrite.scan_scatter import depends_on_order, has_atomics
from nautilus.schedule.schedule import option, word


def root_write(root: Member, plan: PartialPlan) -> Stored | Accumulated:
    """How a root is written: accumulated if it scatters, or if blocks or launches share its reduction (split-K)."""
    if root.stage.scatter:
        return Accumulated(Merge.ATOMIC)
    sharing = tuple(x for x in (root.nest.launch_loop, *root.nest.bound_to(Level.BLOCK)) if x and x.reduces)
    has_online = any(outer == root.name for _, outer in plan.placement.rolled)
    if sharing and sharing == (root.nest.launch_loop,) and has_matmul(root.stage) and not has_online:
        return Accumulated(Merge.ATOMIC, sharing)  # launches follow each other, so the order of the sum is fixed
    return Accumulated(Merge.PARTS, sharing) if sharing else Stored()


def with_write(member: Member, around: Path, scope: Scope, plan: PartialPlan) -> Member:
    """Decides how a member that has a site is written, if at all. Its tile is finished within the loops `around`."""
    outer = plan.members[scope.site.stage]
    if member.is_online and isinstance(outer.write, Accumulated):
        return _accumulated_with(member, outer, outer.write, around, plan)
    if member.name not in plan.exports:
        return member
    spare = _spare_loops(member, _loops_around(member, around, plan), plan.ranges)
    return _sibling_write(member, spare, scope, plan) if member.is_sibling else _stored(member, spare)


def _accumulated_with(member: Member, outer: Member, write: Accumulated, around: Path, plan: PartialPlan) -> Member:
    """Gives a workspace to an online reduction inside an accumulated one, for it too sees only a part of its terms."""
    plan.exports.setdefault(member.name, plan.workspace(member.name))
    loops = [
        x for x in _loops_around(member, around, plan) if x not in write.parts and not (x.is_in_grid and x.reduces)
    ]
    spare = _spare_loops(member, loops, plan.ranges)
    _check_merged_by_parts(outer, plan)
    return replace(member, write=replace(write, owner=_all_zero(spare)))


def _loops_around(member: Member, around: Path, plan: PartialPlan) -> list[Loop]:
    """The loops around a written member, of more than one iteration each: launch, grid, threads and serial loops."""
    assert member.site is not None
    root = plan.root_of(member.site.stage)
    if root in plan.launch_loops and not plan.members[root].nest.launch_loop:
        message = f"{member.name} cannot be stored by the kernel of {root}, which is computed in a loop around launches"
        raise ScheduleError(message, member.site.span, "use compute_root()")
    grid = [loop for loop in loops_of(member.site.stage, plan.members) if loop.is_in_grid]
    serial = [loop for loop in around if not loop.is_bound]
    return [loop for loop in (plan.launch_loops.get(root), *grid, *member.private, *serial) if loop and loop.size != 1]


def owner_apart_from(index: str, axes: Sequence[int], member: Member, around: Path, plan: PartialPlan) -> Expr:
    """The condition under which an iteration writes a carried member, leaving aside the loops along `index`.

    The other loops must tile the member's `axes`.
    """
    stage = replace(member.stage, axes=tuple(member.stage.axes[at] for at in axes))
    part = replace(member, stage=stage, region=tuple(member.region[at] for at in axes))
    loops = [loop for loop in _loops_around(part, around, plan) if index not in loop.indices]
    return _all_zero(_spare_loops(part, loops, plan.ranges))


def _stored(member: Member, spare: Iterable[Loop]) -> Member:
    return replace(member, write=Stored(_all_zero(spare)))


def _all_zero(loops: Iterable[Loop]) -> Expr:
    return all_of(equal(variable, 0) for variable in dict.fromkeys(loop.var for loop in loops))


def _spare_loops(member: Member, loops: Sequence[Loop], ranges: Ranges) -> list[Loop]:
    """The loops that do not move a member's region. Refuses regions that do not hold each result exactly once."""
    assert member.site is not None
    spare = list(loops)
    for axis, part in zip(member.stage.axes, member.region, strict=True):
        moving = _tiling_loops(axis, part, spare, ranges)
        if moving is None:
            reason = f"its parts at {member.site} may overlap or leave gaps along {axis.name}"
            message = f"all of {member.name} must be stored, but {reason}"
            raise ScheduleError(message, member.site.span, "use a loop further out, or compute_root()")
        spare = [loop for loop in spare if loop.var not in {other.var for other in moving}]
    return spare


def _tiling_loops(index: Range, part: Footprint, loops: Sequence[Loop], ranges: Ranges) -> list[Loop] | None:
    """The loops that move a footprint over an index so that it meets each value once; None if they do not."""
    start, by_variable = ranges.simplify(part.base - index.lo), {loop.var: loop for loop in loops}
    backwards = (by_variable[x] for x, step in linear(start).terms.items() if step < 0 and x in by_variable)
    flips = {name: loop.extent - 1 - loop.var for loop in backwards for name in loop.var.free}
    form = linear(ranges.simplify(substitute(start, flips)) if flips else start)
    if part.edge is not None or form.constant != 0 or not form.terms.keys() <= by_variable.keys():
        return None
    moving = [(by_variable[atom], step) for atom, step in form.terms.items()]
    digits: list[tuple[int, int | None, Expr | None]] = [(stride, count, None) for stride, count in part.digits]
    digits += [(step, loop.size, loop.extent) for loop, step in moving]
    return [loop for loop, _ in moving] if _cover_without_gaps(digits, extent_of(index), ranges) else None


def _cover_without_gaps(digits: Iterable[tuple[int, int | None, Expr | None]], length: Expr, ranges: Ranges) -> bool:
    """Whether digits count from 0 up to a length with no gap. Each is a stride, a size if known, and an extent."""
    span, reaches_end = 1, False
    for stride, size, extent in sorted(digits, key=lambda digit: (digit[0], digit[1] is None)):
        if reaches_end or (size != 1 and stride != span):
            return False
        if size is None and extent is not None:
            reaches_end = ranges.simplify(extent) is ranges.simplify(ceil_div(ranges.simplify(length), stride))
        span *= size or 1
    return reaches_end or span >= ranges.bounds(length)[1]


def _sibling_write(member: Member, spare: list[Loop], scope: Scope, plan: PartialPlan) -> Member:
    """Decides how a stage by compute_with is written: stored, or accumulated if it sees only some of its terms."""
    site, directive = scope.site, plan.find(member.name, "compute_with")
    merge = option(directive, "merge") if directive else None
    if merge and member.stage.reduction is None:
        raise ScheduleError(f"{member.name} is no reduction, so it has nothing to merge", merge.span, "remove merge")
    is_inside = any(loop.reduces and not loop.is_bound for loop in spare)
    terms, parts = _terms_of_one_iteration(member, spare, scope, plan) if merge or is_inside else ({}, [])
    spare = [loop for loop in spare if loop not in parts]
    if any(loop.reduces and not loop.is_bound for loop in spare):
        message = f"{member.name} cannot be computed at {site}: that is inside a reduction"
        hint = "use a loop further out, or give it an index with the name and the range of that reduction's"
        raise ScheduleError(message, site.span, hint)
    if not parts:
        return _stored(member, spare)
    return replace(member, terms=terms, write=Accumulated(_merge_of(member, merge), tuple(parts), _all_zero(spare)))


def _terms_of_one_iteration(
    member: Member, spare: Sequence[Loop], scope: Scope, plan: PartialPlan
) -> tuple[dict[str, Footprint], list[Loop]]:
    """Finds the terms that a sibling gets in one iteration, and the loops that move on to other terms.

    The terms are a footprint for each reduced index that the outer stage has too.
    """
    stage, outer = member.stage, plan.members[scope.site.stage]
    terms, parts = {}, list[Loop]()
    for index in (index for index in reduced_ranges(stage) if index in outer.stage.indices):
        part = footprint([access_range(outer.indices[index.name], scope.fixed, plan.ranges)], index, None)
        unshared = [loop for loop in spare if loop not in parts and not loop.is_threaded]
        if part and (moving := _tiling_loops(index, part, unshared, plan.ranges)):
            terms[index.name], parts = part, parts + moving
    return terms, parts


def _merge_of(member: Member, asked: Value | None) -> Merge:
    reducer = member.stage.reducer
    if asked and word(asked) == Merge.ATOMIC and reducer and not has_atomics(reducer):
        raise ScheduleError(f"{reducer.combine} has no atomic instruction", asked.span, "use merge=parts")
    return Merge(word(asked)) if asked else Merge.PARTS


def _check_merged_by_parts(reduction: Member, plan: PartialPlan) -> None:
    """Refuses atomics for a reduction that has online ones, for each part must be rescaled as it is merged."""
    if isinstance(reduction.write, Accumulated) and reduction.write.merge == Merge.ATOMIC:
        directive = plan.find(reduction.name, "compute_with")
        message = f"other reductions roll in {reduction.name}, so its parts cannot be added by atomics"
        raise ScheduleError(message, directive.span if directive else None, "use merge=parts")


def writes_everything(plan: Plan) -> Expr:
    """The condition on the dynamic sizes under which every member has an owner: no spare loop is empty."""
    counts = []
    for member in (member for member in plan.members.values() if member.write and member.site):
        loops = (plan.kernel_of(member.name).launch_loop, *loops_of(member.name, plan.members))
        counts += [loop.extent for loop in loops if loop and member.write and loop.id in member.write.owner.free]
    sizes = Ranges(size_ranges(plan.problem.algorithm))
    return sizes.simplify(all_of(less(0, count) for count in dict.fromkeys(counts)))


def with_carried_parts(sibling: Member, members: Sequence[Member]) -> Member:
    """Lets a sibling keep its accumulator through the serial loops around its site that only give it other terms."""
    write, host = sibling.write, next((x for x in members if sibling.site and x.name == sibling.site.stage), None)
    if not (host and sibling.is_sibling and isinstance(write, Accumulated)):
        return sibling
    if sibling.accumulator_depth or sibling.private:  # it has several accumulators
        return sibling
    around = host.serial[: host.depth_of(sibling.site)]
    carried = list(takewhile(lambda loop: loop in write.parts and not loop.reduces, reversed(around)))
    if not carried or any(x.stage.rolled_into == sibling.name for x in members):
        return sibling
    parts = tuple(loop for loop in write.parts if loop not in carried)
    return replace(sibling, carry=Running(carried[-1]), write=replace(write, parts=parts))


def check_deterministic(member: Member, plan: PartialPlan) -> None:
    """Refuses atomics on floats if every run must give the same bits."""
    is_atomic = isinstance(member.write, Accumulated) and member.write.merge == Merge.ATOMIC
    is_atomic &= bool(member.site or member.stage.scatter)
    if plan.problem.deterministic and is_atomic and member.stage.reducer and depends_on_order(member.stage.reducer):
        directive = plan.find(member.name, "scatter", "compute_with")
        message = f"{member.name} adds floats with atomics, but PyTorch asks for deterministic algorithms"
        hint = "remove scatter(...)" if member.stage.scatter else "use merge=parts"
        raise ScheduleError(message, directive.span if directive else None, hint)


def once_in_cluster(member: Member, kernel: KernelPlan) -> Expr:
    """The condition under which a block writes a member. If its whole cluster has the same results, the first does."""
    own = (*member.subscripts, *(part.base for part in member.terms.values()))
    is_own = kernel.config.cluster == 1 or any(kernel.rank in expr.free for expr in own)
    return all_of([] if is_own else [equal(Var(kernel.rank), 0)])
