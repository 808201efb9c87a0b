"""The loop nest and the Tile form, as text for people."""

from collections.abc import Iterable, Iterator

from nautilus.codegen.ir.tile import Body, Layout, Let, Loop, Map, Step, Sync, Tile, TileKernel
from nautilus.lang.ir.expr import TRUE
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan.plan import Cache, Member, Plan


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def list_loops(plan: Plan) -> str:
    lines = []
    for root, config in plan.kernels.items():
        notes = [f"{config.threads} threads", *["persistent"] * config.persistent]
        lines += [f"kernel {root}: {', '.join(notes)}", *_indented(_loops(plan.stages[root], 0, plan))]
    return "\n".join([*lines, ""])


def _region(item: Cache | Member) -> str:
    return " x ".join(str(axis.extent) for axis in item.region) or "1"


def _loops(placed: Member, depth: int, plan: Plan) -> list[str]:
    if depth == len(placed.nest.loops):
        stage = placed.stage
        operator = f"{stage.reduction.combine}=" if stage.reduction else "="
        line = f"{stage.name}[{', '.join(axis.name for axis in stage.axes)}] {operator} {print_expr(stage.value)}"
        return [line + (f"  # {placed.matmul.instruction}" if placed.matmul else "")]
    loop = placed.nest.loops[depth]
    site, body = Site(placed.name, loop.name), []
    for copy in (copy for copy in plan.copies.values() if copy.site == site):
        body.append(f"cache {copy.tensor}: {_region(copy)} in {copy.space}, depth {copy.depth}, via {copy.via}")
    guests: dict[bool, list[str]] = {False: [], True: []}
    for inner in (inner for inner in plan.stages.values() if inner.site == site):
        heading = f"{'roll' if inner.is_rolled else 'compute'} {inner.name}: {_region(inner)}"
        heading += f", sliding by {inner.window.step} along {inner.window.loop.id}" if inner.window else ""
        guests[inner.comes_last] += [
            heading + ", and store it" * (inner.owner is not None),
            *_indented(_loops(inner, 0, plan)),
        ]
    body += [*guests[False], *_loops(placed, depth + 1, plan), *guests[True]]
    if (staged := plan.staged.get(placed.name)) and staged.site == site:
        body.append(f"write {placed.name}: {_region(staged)} from {staged.space}, via {staged.via}")
    kind = f"{loop.level}.{loop.axis}".strip(".") or loop.mark or "for"
    return [f"{kind} {loop.id} < {print_expr(loop.extent)}", *_indented(body)]


def list_kernel(kernel: TileKernel) -> str:
    grid = ", ".join(f"{name} < {print_expr(extent)}" for name, extent in kernel.grid) or "of one block"
    lines = [f"kernel {kernel.name}: grid {grid}; {kernel.config.threads} threads"]
    lines += _indented(map(_tile, kernel.tiles.values()))
    if kernel.preload:
        lines += ["loader, once", *_indented(_nodes(kernel.preload))]
    if kernel.rings:
        lines += ["loader", *_indented(_nodes(kernel.loader)), "workers"]
    return "\n".join([*lines, *_indented(_nodes(kernel.body)), ""])


def _layout(layout: Layout, names: list[str]) -> str:
    """Each digit as axis*scale:extent, and for a thread's digit, @ its place in the thread's number."""
    digits = (f"{names[d.axis]}*{d.scale}:{d.extent}" + f"@{d.lane}" * bool(d.lane) for d in layout)
    return f"<{' '.join(digits)}>"


def _tile(tile: Tile) -> str:
    notes = [f"{tile.space} {tile.name}: {tile.dtype}[{', '.join(map(print_expr, tile.shape))}]"]
    if tile.layout is not None:
        notes.append(_layout(tile.layout, [str(axis) for axis in range(len(tile.shape))]))
    if shared_layout := tile.shared_layout:
        notes += [f"order {shared_layout.order}", f"pad {shared_layout.pad}", f"swizzle {shared_layout.swizzle}"]
    return ", ".join([*notes, *[f"ring of {tile.slots}"] * (tile.slots > 1)])


def _step(step: Step) -> Iterator[str]:
    operator = "=" if isinstance(step, Map) else f"{step.combine}="
    tag = step.via if isinstance(step, Map) else step.instruction and step.instruction.name
    yield f"{print_expr(step.target)} {operator} {print_expr(step.value)}" + (f"  # {tag}" if tag else "")
    if step.axes:
        axes = ", ".join(f"{axis.name} < {axis.extent}" for axis in step.axes)
        layout = _layout(step.layout, [axis.name for axis in step.axes]) if step.layout else ""
        yield f"    for {axes} {layout}".rstrip()
    if step.mask is not TRUE:
        yield f"    if {print_expr(step.mask)}"


def _nodes(body: Body) -> Iterator[str]:
    for node in body:
        if isinstance(node, Loop):
            yield from (f"loop {node.name} < {print_expr(node.extent)}", *_indented(_nodes(node.body)))
        elif isinstance(node, Let):
            yield f"{node.name} = {print_expr(node.value)}"
        elif isinstance(node, Sync):
            words = [node.kind, node.subject, *(place.tensor for place in node.places)]
            words += [f"({node.count})"] * bool(node.count) + [f"if {print_expr(node.mask)}"] * (node.mask is not TRUE)
            yield " ".join(filter(None, words))
        else:
            yield from _step(node)
