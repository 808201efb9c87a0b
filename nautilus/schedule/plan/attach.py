"""Stages inside the kernel of another: what they may ask, a rolled one's terms, and who stores one in memory."""

from collections.abc import Collection, Mapping, Sequence

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import Ranges, ceil_div, linear
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Expr, Read, Var, all_of, equal, substitute
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import OF_A_KERNEL
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.plan import Member, root_of
from nautilus.schedule.plan.sites import Access, Path, path_to
from nautilus.schedule.rewrite.computation import Computation, extent_of


def check_guest(placed: Member, host: Member, rank: str, directives: Sequence[Directive]) -> None:
    """What belongs to a whole kernel cannot be asked of a stage inside one."""
    assert placed.site is not None
    where = f"{placed.name} is computed at {placed.site.stage}.{placed.site.loop}"
    culprits = [directive.span for directive in directives if directive.name in OF_A_KERNEL]
    for span in (*culprits, *(loop.span for loop in placed.nest.bound_to("block"))):
        hint = "blocks, and directives for a whole kernel, belong to its root"
        raise ScheduleError(f"{where}, so it has no grid", span, hint)
    differs = any(rank in cover.base.free for cover in placed.region)
    for loop in placed.nest.bound_to("cluster"):
        if placed.is_rolled or differs or not loop.reduces:
            hint = "inside another stage, a cluster can share only a reduction whose results all its blocks need"
            raise ScheduleError(f"cannot bind {loop.name} to cluster: {where}", loop.span, hint)
    if placed.is_rolled and differs and any(loop.reduces for loop in host.nest.bound_to("cluster")):
        message = f"the blocks of a cluster share the terms of {placed.name}, but need different results"
        raise ScheduleError(message, placed.site.span, "use compute_at, or bind no reduction to the cluster")


def check_company(guest: Member, accesses: Sequence[Access], placed: Mapping[str, Member]) -> Path:
    """The path to the site of a roll or a compute_with, if every reader in the kernel comes after it."""
    site = guest.site
    assert site is not None

    def refuse(reason: str, hint: str) -> ScheduleError:
        return ScheduleError(f"{guest.name} cannot be computed at {site.stage}.{site.loop}: {reason}", site.span, hint)

    if site.stage not in placed:
        raise refuse(f"{site.stage} has no loops, since it is inlined", "name a stage that is computed")
    host, path = placed[site.stage], path_to(site, placed)
    if guest.comes_last:
        for access in accesses:
            raise refuse(f"{access.reader} reads it", "use compute_at; or store_root(), for a reader in a later kernel")
        if any(loop.reduces and not loop.level for loop in path):
            raise refuse("that is inside a reduction", "use a loop further out")
        return path
    outer = path_to(host.site, placed) if host.site else ()
    repeats = [loop for loop in around_reduction(host, site, path) if not loop.level and loop.size != 1]
    for access in accesses:
        if host.name in (access.reader, placed[access.reader].stage.host):
            continue
        is_near = root_of(access.reader, placed) == root_of(host.name, placed) and not host.is_shared_by_blocks
        if not (is_near and access.is_inside(outer, ()) and all(loop in access.path for loop in repeats)):
            hint = "add store_root(), for a reader in a later kernel; or use compute_root()"
            raise refuse(f"{access.reader} also reads it, outside the loops around {host.name}", hint)
    return path


def check_inside_roll(guest: Member, path: Path, roll: Site | None) -> None:
    if roll and guest.site and not any((loop.stage, loop.name) == (roll.stage, roll.loop) for loop in path):
        message = (
            f"{guest.name} reads a result that advances in {roll.stage}.{roll.loop}, so it belongs inside that loop"
        )
        raise ScheduleError(message, guest.site.span, f"use compute_at({roll.stage}.{roll.loop}), or inline()")


def matched_subscripts(stage: Computation, host: Member) -> tuple[Expr, ...]:
    """For a stage that nothing in the kernel reads: the host's index of the same name and range, or else any value."""
    anywhere = Read(stage.name, (), I64)
    return tuple(host.indices[axis.name] if axis in host.stage.axes else anywhere for axis in stage.axes)


def around_reduction(host: Member, site: Site, path: Path) -> Path:
    """Of the path to a roll's site, the loops that stand around the host's accumulator."""
    start = next((at for at, x in enumerate(path) if x.stage == host.name and x.reduces and not x.level), len(path))
    terms = [loop.id for loop in host.nest.loops if loop.reduces and not loop.level]
    hint = f"legal here: {', '.join(f'roll({name})' for name in terms)}" if terms else None
    for loop in (*path[start:], path[-1]):
        if (not loop.reduces and not loop.level) or (loop is path[-1] and loop.level):
            message = f"cannot roll at {site.stage}.{site.loop}: {loop.name} does not go from terms to terms"
            raise ScheduleError(message, site.span, hint)
    for loop in host.nest.loops:
        if loop.reduces and (
            len(loop.indices) > 1 or (loop.size is None and loop not in path and loop.level != "block")
        ):
            reason = "joins several indices" if len(loop.indices) > 1 else "has an extent known only at run time"
            message = f"cannot roll at {site.stage}.{site.loop}: {loop.name} {reason}"
            raise ScheduleError(message, site.span, "split each index, and roll at the last of the outer loops")
    return path[:start]


def chunk_loops(host: Member, path: Path) -> list[list[Loop]]:
    """For each index of the host's reduction, the digits that vary within one iteration of the site."""
    assert host.stage.reduction is not None
    return [
        [x for x in host.nest.digits_of(index.name) if x.is_threaded or not (x.level or x in path)]
        for index in host.stage.reduction.ranges
    ]


def chunk_terms(host: Member, path: Path, counts: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """The host's indices and its tails, where a guest has counted this far through the chunk."""
    assert host.stage.reduction is not None
    values = {}
    for loops, count in zip(chunk_loops(host, path), counts, strict=True):
        for at, loop in enumerate(loops):
            digit = count // size_of(loops[at + 1 :])
            values[loop.id] = digit % loop.extent if at else digit
    reducing = {name for loop in host.nest.loops if loop.reduces for name in loop.var.free}
    indices = [r.lo + substitute(host.nest.counts[r.name], values) for r in host.stage.reduction.ranges]
    return indices, [substitute(tail, values) for tail in host.nest.tails if not tail.free.isdisjoint(reducing)]


def owner_of(placed: Member, around: Collection[Loop], ranges: Ranges) -> Expr:
    """The condition on the loops around a stage under which its regions hold each element exactly once."""
    assert placed.site is not None
    unused = {loop.var: loop for loop in around if loop.size != 1}
    for axis, cover in zip(placed.stage.axes, placed.region, strict=True):
        form, span, lowest = linear(ranges.simplify(cover.base - axis.lo)), 1, 0
        digits: list[tuple[int, int | None, Expr | None]] = [(stride, count, None) for stride, count in cover.digits]
        is_tiled, is_enough = cover.edge is None, False
        for atom, step in form.terms.items():
            loop = unused.pop(atom, None)
            is_tiled &= loop is not None and (step > 0 or loop.size is not None)
            digits += [(abs(step), loop.size, loop.extent)] if loop else []
            lowest += min(step, 0) * (size_of([loop]) - 1) if loop else 0
        for stride, count, extent in sorted(digits, key=lambda digit: (digit[0], digit[1] is None)):
            is_tiled &= (count == 1 or stride == span) and not is_enough
            needed = ceil_div(ranges.simplify(extent_of(axis)), stride)
            is_enough = count is None and extent is not None and ranges.simplify(extent) is ranges.simplify(needed)
            span *= count or 1
        is_enough |= span >= ranges.bounds(extent_of(axis))[1]
        if not (is_tiled and is_enough and form.constant + lowest == 0):
            where = f"{placed.site.stage}.{placed.site.loop}"
            message = (
                f"all of {placed.name} must be stored, but its parts at {where} overlap or leave gaps along {axis.name}"
            )
            raise ScheduleError(message, placed.site.span, "use a loop further out, or compute_root()")
    return all_of(equal(variable, 0) for variable in unused if isinstance(variable, Var))
