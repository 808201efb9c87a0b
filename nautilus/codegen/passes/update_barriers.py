"""Orders the threads of a kernel that updates a tensor in place, so that none overwrites what another must read."""

from dataclasses import replace

from nautilus.codegen.ir.layout import threads_used
from nautilus.codegen.ir.old_values import Hazard, hazards, updates_in
from nautilus.codegen.ir.tile import Body, Node, SerialLoop, Sync, SyncKind, TileKernel, is_sync, map_expressions
from nautilus.instructions import Via
from nautilus.lang.ir.expr import Expr, Read, replace_reads


def order_updates(kernel: TileKernel) -> TileKernel:
    """Puts a barrier between a read of an old value and a later write, unless one thread does both.

    An asynchronous copy needs none: the step that uses its tile has waited for it (see to_tiles/aliasing.py).
    """
    for new, old in updates_in(kernel).items():
        while hazard := next((x for x in hazards(kernel, new, old) if _needs_barrier(x, kernel)), None):
            kernel = replace(kernel, body=_with_barrier(kernel.body, hazard.writer.path[: len(hazard.loops) + 1]))
    return kernel


def _needs_barrier(hazard: Hazard, kernel: TileKernel) -> bool:
    reader, writer, depth = hazard.reader, hazard.writer, len(hazard.loops)
    if reader.path >= writer.path or reader.step.via in (Via.ASYNC, Via.TMA):
        return False
    layout = reader.step.layout or ()
    has_same_threads = layout == writer.step.layout and threads_used(layout) == kernel.config.threads
    if hazard.is_pointwise and has_same_threads and writer.step.via != Via.TMA:
        return False
    body = hazard.loops[-1].body if hazard.loops else kernel.body
    between = body[reader.path[depth] + 1 : writer.path[depth]]
    return not any(is_sync(node, SyncKind.BARRIER, SyncKind.CLUSTER_BARRIER) for node in between)


def _with_barrier(body: Body, path: tuple[int, ...]) -> Body:
    at, node = path[0], body[path[0]]
    nodes: list[Node] = [Sync(SyncKind.BARRIER), node]
    if isinstance(node, SerialLoop) and path[1:]:
        nodes = [replace(node, body=_with_barrier(node.body, path[1:]))]
    return (*body[:at], *nodes, *body[at + 1 :])


def through_one_pointer(kernel: TileKernel) -> TileKernel:
    """Reads old values through the pointer that writes the new ones, so that no two pointers of a kernel alias."""
    names = {old: new for new, old in updates_in(kernel).items()}
    if not names:
        return kernel

    def renamed(expr: Expr) -> Expr:
        return replace_reads(expr, lambda read: Read(names.get(read.tensor, read.tensor), read.args, read.dtype))

    body, loader, preload = (map_expressions(part, renamed) for part in (kernel.body, kernel.loader, kernel.preload))
    tiles = {name: tile for name, tile in kernel.tiles.items() if name not in names}
    return replace(kernel, body=body, loader=loader, preload=preload, tiles=tiles)
