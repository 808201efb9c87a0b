"""Reads a recurrence's earlier steps from other threads of the warp by shuffles, so that they can stay in registers."""

from collections.abc import Mapping
from dataclasses import replace

from nautilus.codegen.ir.layout import is_local, layout_of_tile
from nautilus.codegen.ir.tile import Map, Node, Reduce, Shuffle, Step, Tile, TileKernel, expand, sources
from nautilus.codegen.passes.shuffles import is_within_warp
from nautilus.lang.arith.simplify import Interval
from nautilus.lang.ir.expr import Const, Expr, Read, Var, all_of, conjuncts, rewrite, select
from nautilus.lang.sema.guards import conditional_reads, within
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.plan import MemorySpace


def can_shuffle(step: Step, read: Read, tile: Tile, threads: int, known: Mapping[str, Interval]) -> bool:
    """Whether a shuffle can serve a read: each thread finds its element in its own warp, all in the same register."""
    beyond = tuple(x for x in tile.layout or () if not x.lane or x.period or not is_within_warp(x, threads))
    is_plain = read not in sources(replace(step, value=Const(0))) and not any(x.tensors for x in read.args)
    is_few = isinstance(step, Map) or tile.is_unrolled_ring  # other sums read shared memory, a vector at a time
    return tile.is_history and is_plain and is_few and is_local(step, read, beyond, threads, known, strict=True)


def shuffle_reads(kernel: TileKernel) -> TileKernel:
    """Puts a Shuffle ahead of a step for each read of another thread's part of a history.

    It is a step of its own because the reader may be masked, and a shuffle cannot be.
    """
    held = {name: tile.layout for name, tile in kernel.tiles.items() if tile.is_history and tile.layout is not None}
    if not held:
        return kernel
    tiles, ranges, threads = dict(kernel.tiles), kernel.ranges(), kernel.config.threads

    def shuffle(step: Step, read: Read) -> Shuffle:
        source, name = tiles[read.tensor], fresh(f"{read.tensor}.passed", tiles)
        shape = tuple(Const(axis.extent) for axis in step.axes)
        tile = Tile(name, source.dtype.carrier, shape, MemorySpace.REGISTER, tensor=source.tensor)
        place = Read(name, tuple(Var(axis.name) for axis in step.axes), read.dtype)
        tiles[name] = replace(tile, layout=layout_of_tile(tile, place, step.layout or (), step.axes, ranges))
        value = select(within(read.args, source.shape), read, Const(0, read.dtype))
        return Shuffle(place, value, step.axes, _needed_if(step, read), layout=step.layout)

    def rule(step: Node) -> list[Node]:
        if not isinstance(step, Map | Reduce) or step.mma:
            return [step]
        own = (read for read in sources(step) if read.tensor in held)
        foreign = (x for x in own if not is_local(step, x, held[x.tensor], threads, ranges.intervals, strict=True))
        shuffles: dict[Expr, Shuffle] = {read: shuffle(step, read) for read in foreign}
        value = rewrite(step.value, lambda node: shuffles[node].target if node in shuffles else node)
        return [*shuffles.values(), replace(step, value=value)]

    return replace(kernel, body=expand(kernel.body, rule), tiles=tiles)


def _needed_if(step: Step, read: Read) -> Expr:
    """What holds wherever a step makes a read, as far as that is the same for all threads."""
    ways = [x.conditions for x in conditional_reads(step.value, None) if x.read is read]
    common = [step.mask, *(condition for condition in ways[0] if all(condition in way for way in ways))]
    spread = {step.axes[digit.axis].name for digit in step.layout or () if digit.lane}
    return all_of(test for x in common for test in conjuncts(x) if not test.tensors and test.free.isdisjoint(spread))
