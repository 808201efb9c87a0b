"""Prints a kernel in the Tile form, for `nautilus emit --as tile`."""

from collections.abc import Iterable, Iterator

from nautilus.codegen.ir.tile import Body, Layout, Map, SerialLoop, Step, Sync, Tile, TileKernel, Uniform
from nautilus.lang.ir.expr import TRUE
from nautilus.lang.ir.printer import print_expr, show_expr


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def list_kernel(kernel: TileKernel) -> str:
    grid = ", ".join(f"{name} < {print_expr(extent)}" for name, extent in kernel.grid) or "of one block"
    lines = [f"kernel {kernel.name}: grid {grid}; {kernel.config.threads} threads"]
    for loop in kernel.host_loops:
        lines[0] += f"; launched for each {loop.counter} < {print_expr(loop.count)}"
    lines += indented(map(_tile, kernel.tiles.values()))
    if kernel.preload:
        lines += ["loader, once", *indented(_nodes(kernel.preload))]
    if kernel.rings:
        lines += ["loader", *indented(_nodes(kernel.loader)), "workers"]
    return "\n".join([*lines, *indented(_nodes(kernel.body)), ""])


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
            yield from (f"loop {node.name} < {print_expr(node.extent)}", *indented(_nodes(node.body)))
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
