"""Starts the accumulator of `S + sum(a * b)` in a recurrence from `S`, so that both take the same registers."""

from dataclasses import replace

from nautilus.codegen.ir.tile import (
    Body,
    Map,
    Node,
    Reduce,
    SerialLoop,
    Sync,
    SyncKind,
    TileKernel,
    sources,
    steps,
    tiles_written,
)
from nautilus.lang.ir.expr import TRUE, Const, Expr, Op, Read, Var, nodes, rewrite, substitute
from nautilus.lang.sema.guards import conditional_reads
from nautilus.schedule.plan.plan import MemorySpace


def seed_matmuls(kernel: TileKernel) -> TileKernel:
    """Seeds the matmuls of a kernel that has histories. In any other, what is added is better read after the matmul."""
    if not any(tile.is_history for tile in kernel.tiles.values()):
        return kernel

    def scope(body: Body) -> Body:
        found = [replace(node, body=scope(node.body)) if isinstance(node, SerialLoop) else node for node in body]
        for at in range(len(found)):
            found[at:] = _seeded(found[at:], kernel)
        return tuple(found)

    return replace(kernel, body=scope(kernel.body))


def _seeded(body: list[Node], kernel: TileKernel) -> list[Node]:
    """Seeds the matmul at the start of a body, if its result has one reader, which adds something to it."""
    match body:
        case [
            Map(value=Const()) as fill,
            Reduce() as matmul,
            Sync(SyncKind.MERGE) as merge,
            Map() as result,
            *later,
        ] if matmul.mma:
            is_plain = fill.target is matmul.target is result.value and result.mask is TRUE
        case _:
            return body
    uses = [(step, x) for step in steps(kernel.body) for x in sources(step) if x.tensor == result.target.tensor]
    reader, read = uses[0] if is_plain and len(uses) == 1 else (None, result.target)
    if not isinstance(reader, Map) or reader not in later or reader.mask is not TRUE:
        return body
    users = [node for node in nodes(reader.value) if read in node.args]
    total = users[0] if len(users) == 1 else None
    if not isinstance(total, Op) or total.name != "add" or total.dtype.carrier != read.dtype.carrier:
        return body
    other, at = total.args[1 - total.args.index(read)], later.index(reader)
    changed = tiles_written([matmul, result, *later[:at]])
    is_on_chip = all(kernel.tiles[name].space != MemorySpace.GLOBAL for name in other.tensors)
    names = _own_names(read, reader, result)
    is_guarded = any(x.conditions for x in conditional_reads(reader.value, None) if x.read is read)
    if names is None or is_guarded or not is_on_chip or not other.tensors.isdisjoint(changed):
        return body
    later[at] = replace(reader, value=rewrite(reader.value, lambda node: read if node is total else node))
    return [replace(fill, value=substitute(other, names)), matmul, merge, result, *later]


def _own_names(read: Read, reader: Map, writer: Map) -> dict[str, Expr] | None:
    """Maps the axes of a tile's reader to those of its writer; None unless their points match one to one."""
    pairs = [(a, b) for a, b in zip(read.args, writer.target.args, strict=True) if a is not b]
    names = {a.name: b for a, b in pairs if isinstance(a, Var) and isinstance(b, Var)}
    extents = {x.name: x.extent for x in (*reader.axes, *writer.axes) if x.extent > 1}
    is_alike = len(names) == len(pairs) and all(extents.get(a) == extents.get(b.name) for a, b in names.items())
    return dict(names) if is_alike and names.keys() >= {x.name for x in reader.axes if x.extent > 1} else None
