"""The loop nest and the Tile form, as text for people."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from nautilus.codegen.ir.tile import Body, Layout, Map, SerialLoop, Step, Sync, Tile, TileKernel, Uniform
from nautilus.lang.ir.expr import TRUE
from nautilus.lang.ir.printer import print_expr, show_expr
from nautilus.schedule.plan.plan import Accumulated, Cache, KernelPlan, Member, Plan
from nautilus.schedule.recurrences.forms import History


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def list_loops(plan: Plan) -> str:
    """The Plan form: each kernel's loops, with what is computed and cached in them."""
    return "\n".join([*_launches(plan.kernels.values(), 0, plan), ""])


def _launches(kernels: Iterable[KernelPlan], depth: int, plan: Plan) -> Iterator[str]:
    """Some kernels that have `depth` loops around their launches in common."""
    for loops, group in groupby(kernels, key=lambda kernel: kernel.host_loops[depth : depth + 1]):
        if loops:
            yield f"launch {loops[0].counter} < {print_expr(loops[0].count)}"
            yield from _indented(_launches(group, depth + 1, plan))
        else:
            yield from (line for kernel in group for line in _kernel_loops(kernel, plan))


def _kernel_loops(kernel: KernelPlan, plan: Plan) -> list[str]:
    heading = f"kernel {kernel.root.name}: {kernel.config.threads} threads"
    return [f"{heading}, persistent" if kernel.config.persistent else heading, *_indented(_loops(kernel.root, 0, plan))]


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
        (after if inner.is_sibling else before).extend([_heading(inner), *_indented(_loops(inner, 0, plan))])
    if (staged := plan.staged.get(member.name)) and (cache := staged.cache).site == loop.site:
        after.append(f"write {member.name}: {_region(cache)} from {cache.space}, via {cache.via}")
    kind = f"{loop.level}.{loop.axis}".strip(".") or loop.mark or "for"
    body = (*before, *_loops(member, depth + 1, plan), *after)
    return [f"{kind} {loop.id} < {print_expr(loop.extent)}", *_indented(body)]


def list_kernel(kernel: TileKernel) -> str:
    grid = ", ".join(f"{name} < {print_expr(extent)}" for name, extent in kernel.grid) or "of one block"
    lines = [f"kernel {kernel.name}: grid {grid}; {kernel.config.threads} threads"]
    for loop in kernel.host_loops:
        lines[0] += f"; launched for each {loop.counter} < {print_expr(loop.count)}"
    lines += _indented(map(_tile, kernel.tiles.values()))
    if kernel.preload:
        lines += ["loader, once", *_indented(_nodes(kernel.preload))]
    if kernel.rings:
        lines += ["loader", *_indented(_nodes(kernel.loader)), "workers"]
    return "\n".join([*lines, *_indented(_nodes(kernel.body)), ""])


def _layout(layout: Layout, names: list[str]) -> str:
    """Prints each digit as axis*scale:extent, and for a thread's digit, @ its place in the thread's number."""
    digits = (f"{names[d.axis]}*{d.scale}:{d.extent}" + (f"@{d.lane}" if d.lane else "") for d in layout)
    return f"<{' '.join(digits)}>"


def _tile(tile: Tile) -> str:
    notes = [f"{tile.space} {tile.name}: {tile.dtype}[{', '.join(map(print_expr, tile.shape))}]"]
    if tile.layout is not None:
        notes.append(_layout(tile.layout, [str(axis) for axis in range(len(tile.shape))]))
    if shared_layout := tile.shared_layout:
        notes += [
            f"at {tile.start}",
            f"order {shared_layout.order}",
            f"pad {shared_layout.pad}",
            f"swizzle {shared_layout.swizzle}",
        ]
    return ", ".join([*notes, f"ring of {tile.slots}"] if tile.slots > 1 else notes)


def _step(step: Step) -> Iterator[str]:
    operator = "=" if isinstance(step, Map) else f"{step.combine}="
    tag = step.mma.unit.name if step.mma else step.via
    yield f"{print_expr(step.target)} {operator} {show_expr(step.value)}" + (f"  # {tag}" if tag else "")
    if step.axes:
        axes = ", ".join(f"{axis.name} < {axis.extent}" for axis in step.axes)
        layout = _layout(step.layout, [axis.name for axis in step.axes]) if step.layout else ""
        yield f"    for {axes} {layout}".rstrip()
    if step.mask is not TRUE:
        yield f"    if {print_expr(step.mask)}"


def _nodes(body: Body) -> Iterator[str]:
    for node in body:
        if isinstance(node, SerialLoop):
            yield from (f"loop {node.name} < {print_expr(node.extent)}", *_indented(_nodes(node.body)))
        elif isinstance(node, Uniform):
            yield f"{node.name} = {print_expr(node.value)}"
        elif isinstance(node, Sync):
            words = [node.kind, node.subject, *(place.tensor for place in node.places)]
            words += [
                f"({node.count})" if node.count else "",
                f"if {print_expr(node.mask)}" if node.mask is not TRUE else "",
            ]
            yield " ".join(filter(None, words))
        else:
            yield from _step(node)
