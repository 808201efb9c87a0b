"""Kernels that carry recurrences: whether the root's loops keep the order of the steps, and where its members stand."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import TRUE, Read, all_of, equal
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.loop_nest import Loop, Mark
from nautilus.schedule.plan.partial_plan import PartialPlan
from nautilus.schedule.plan.plan import Member, Stored
from nautilus.schedule.plan.sites import Access, path_to, threads_on
from nautilus.schedule.plan.writes import owner_apart_from
from nautilus.schedule.recurrences.forms import Carry
from nautilus.schedule.schedule import site_of


def check_steps(root: Member, plan: PartialPlan) -> None:
    """Refuses a carrying root's loops if they break a dependence between steps, and names that dependence."""
    carry = root.recurrences
    if carry is None:
        return
    for loop, axis, problem in _violations(root, carry):
        because = dict(carry.dependences).get(axis, "its terms belong to one step")
        hint = f"the loops along {carry.index} stay serial and in order, with the parts of one step inside the last"
        own = (directive.span for directive in reversed(plan.directives[root.name]) if directive.span)
        raise ScheduleError(f"{root.name}.{loop.name} {problem}: {because}", loop.span or next(own, None), hint)


def _violations(root: Member, carry: Carry) -> Iterator[tuple[Loop, str, str]]:
    """Each loop that stands wrongly, with the axis whose dependence it breaks, and what is wrong with it."""
    nest, time, steps = root.nest, root.time_loops, linear(root.nest.counts[carry.index]).terms
    if nest.launch_loop and carry.index in nest.launch_loop.indices:
        yield nest.launch_loop, carry.index, "cannot be bound to launch"
    if not time or (carry.span > 1 and steps.get(time[-1].var) != carry.span):
        last = nest.digits_of(carry.index)[-1]
        yield last, carry.index, f"must be split by {carry.span}, so that a loop is left for the steps"
        return
    for loop in time:
        if loop.is_bound or loop.mark == Mark.VECTORIZE:
            yield loop, carry.index, "cannot run in parallel"
        if len(loop.indices) > 1 or steps.get(loop.var, 0) <= 0:
            yield loop, carry.index, "cannot be fused or reversed"
    for outer, inner in pairwise(time):
        if nest.position(inner.name) < nest.position(outer.name):
            yield inner, carry.index, f"cannot stand outside {outer.name}"
    yield from _violations_by_other_loops(root, carry)


def _violations_by_other_loops(root: Member, carry: Carry) -> Iterator[tuple[Loop, str, str]]:
    """The same for the loops that do not walk the steps."""
    nest, time, steps = root.nest, root.time_loops, linear(root.nest.counts[carry.index]).terms
    first, last = nest.position(time[0].name), nest.position(time[-1].name)
    crossed = dict(carry.dependences).keys() | root.stage.reducing
    for at, loop in enumerate(filter(None, (*nest.loops, nest.launch_loop))):
        is_stretch = carry.index in loop.indices and loop.is_bound and steps.get(loop.var, 0) >= carry.span
        if loop in time or is_stretch or loop.size == 1:
            continue
        if (axes := crossed & {*loop.indices}) and (at < last or loop.is_in_grid or loop == nest.launch_loop):
            yield loop, min(axes), f"cannot stand outside {time[-1].name}, or be shared among blocks"
        if first < at < last and not loop.is_bound:
            yield loop, carry.index, f"cannot stand between {time[0].name} and {time[-1].name}"


def carried_member(member: Member, carry: Carry, accesses: Sequence[Access], plan: PartialPlan) -> Member:
    """Puts a carried stage into the innermost loop over steps.

    It gets the block's share of each axis that follows one of the root's, and the whole of every other axis.
    """
    name, stage, root = member.name, member.stage, plan.members[carry.root]
    site = root.time_loops[-1].site
    path = path_to(site, plan.members)
    _check_directives(name, root, plan)
    private, anywhere = threads_on(path), Read(name, (), I64)
    step, sample = plan.ranges.simplify(root.indices[carry.index] // carry.span), carry.sample(name)
    followed = {**root.indices, "": anywhere, carry.index: step // sample.period if sample else step}
    subscripts = tuple(followed[axis] for axis in carry.members[name])
    region = plan.scope(site, path, private).region(
        name, [Access(name, subscripts, False, path, private)], stage.axes, ()
    )
    member = replace(member, site=site, region=region, private=private, carry=carry.history(name))
    _check_readers(member, accesses, plan)
    if any(part.extent > 1 for part, axis in zip(region, carry.members[name], strict=True) if axis == carry.index):
        message = f"the threads along {carry.index} must stand outside {site.loop}, so that each has states of its own"
        raise ScheduleError(message, next(x.span for x in root.nest.digits_of(carry.index) if x.is_threaded))
    if name not in carry.stored:
        return member
    parallel = [at for at, axis in enumerate(carry.members[name]) if axis != carry.index]
    owner = owner_apart_from(carry.index, parallel, member, path, plan)
    is_sampled = plan.ranges.simplify(equal(step % sample.period, sample.phase)) if sample else TRUE
    return replace(member, write=Stored(all_of([owner, *root.time_tails, is_sampled])))


def _check_directives(name: str, root: Member, plan: PartialPlan) -> None:
    """Refuses directives that would move a carried stage, or compute its history's start too late."""
    site = root.time_loops[-1].site
    assert root.recurrences is not None
    written = plan.find(name, "compute_at")
    if written and site_of(written) != site:
        because = dict(root.recurrences.dependences)[root.recurrences.index]
        message = f"{name} cannot be computed at {site_of(written)}: {because}"
        raise ScheduleError(message, site_of(written).span, f"legal here: compute_at({site})")
    if other := plan.find(name, "store_at", "store_root", "scan", "scatter", "interleave", "lag"):
        raise ScheduleError(f"{name} is carried by {root.name}, so it cannot take {other.name}", other.span)
    for source in sorted(plan.stages[name].tensors - plan.buffers.keys()) if root.recurrences.history(name) else ():
        if placing := plan.find(source, "compute_at"):
            raise ScheduleError(f"{source} is needed before the first step", placing.span, "use compute_root()")


def _check_readers(member: Member, accesses: Sequence[Access], plan: PartialPlan) -> None:
    """Refuses a reader that is in the kernel but is none of the carried stages, for its reads may be of any step."""
    assert member.site is not None
    root = plan.members[member.site.stage]
    assert root.recurrences is not None
    for reader in (access.reader for access in accesses if isinstance(access.by, Use)):
        if plan.root_of(reader) == root.name and reader not in (root.name, *root.recurrences.members):
            placing = plan.find(reader, "compute_at", "compute_with", "roll")
            message, span = f"{reader} reads {member.name}, which is carried", placing.span if placing else None
            raise ScheduleError(message, span, f"name {reader} in the carry of {root.name} instead")
