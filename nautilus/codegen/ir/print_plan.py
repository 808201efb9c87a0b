"""Prints a plan as nested loops, for `nautilus emit --as loops`."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from nautilus.codegen.ir.print_tile import indented
from nautilus.lang.ir.printer import print_expr, show_expr
from nautilus.schedule.plan.plan import Accumulated, Cache, KernelPlan, Member, Plan
from nautilus.schedule.recurrences.forms import History


def list_loops(plan: Plan) -> str:
    """The Plan form: each kernel's loops, with what is computed and cached in them."""
    return "\n".join([*_launches(plan.kernels.values(), 0, plan), ""])


def _launches(kernels: Iterable[KernelPlan], depth: int, plan: Plan) -> Iterator[str]:
    """Some kernels that have `depth` loops around their launches in common."""
    for loops, group in groupby(kernels, key=lambda kernel: kernel.host_loops[depth : depth + 1]):
        if loops:
            yield f"launch {loops[0].counter} < {print_expr(loops[0].count)}"
            yield from indented(_launches(group, depth + 1, plan))
        else:
            yield from (line for kernel in group for line in _kernel_loops(kernel, plan))


def _kernel_loops(kernel: KernelPlan, plan: Plan) -> list[str]:
    heading = f"kernel {kernel.root.name}: {kernel.config.threads} threads"
    return [f"{heading}, persistent" if kernel.config.persistent else heading, *indented(_loops(kernel.root, 0, plan))]


def _region(item: Cache | Member) -> str:
    return " x ".join(str(part.extent) for part in item.region) or "1"


def _heading(member: Member) -> str:
    heading = f"{'roll' if member.is_online else 'compute'} {member.name}: {_region(member)}"
    if isinstance(member.carry, History):
        return f"carry {member.name}: {_region(member)}, the last steps of {member.carry.source}, at first"
    if window := member.window:
        return f"{heading}, sliding by {window.step} along {window.loop.id}"
    if isinstance(member.write, Accumulated):
        return f"{heading}, and accumulate it by {member.write.merge}"
    return f"{heading}, and store it" if member.write else heading


def _loops(member: Member, depth: int, plan: Plan) -> list[str]:
    if depth == len(member.nest.loops):
        stage = member.stage
        operator = f"{stage.reduction.combine}=" if stage.reduction else "="
        line = f"{stage.name}[{', '.join(axis.name for axis in stage.axes)}] {operator} {show_expr(stage.value)}"
        return [f"{line}  # {member.matmul.unit.name}" if member.matmul else line]
    loop, before, after = member.nest.loops[depth], list[str](), list[str]()
    for cache in (cache for cache in plan.caches.values() if cache.site == loop.site):
        before.append(f"cache {cache.tensor}: {_region(cache)} in {cache.space}, depth {cache.depth}, via {cache.via}")
    for inner in (inner for inner in plan.members.values() if inner.site == loop.site):
        (after if inner.is_sibling else before).extend([_heading(inner), *indented(_loops(inner, 0, plan))])
    if (staged := plan.staged.get(member.name)) and (cache := staged.cache).site == loop.site:
        after.append(f"write {member.name}: {_region(cache)} from {cache.space}, via {cache.via}")
    kind = f"{loop.level}.{loop.axis}".strip(".") or loop.mark or "for"
    body = (*before, *_loops(member, depth + 1, plan), *after)
    return [f"{kind} {loop.id} < {print_expr(loop.extent)}", *indented(body)]
