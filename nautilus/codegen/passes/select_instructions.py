"""Selects instructions: each operand of a tensor-core matmul is given a place that the instruction can read.

A read of a tile in shared memory is used where it is, if the tile can be arranged to suit. Anything else (computed,
gathered, masked, of another type) is first written to a tile of its own: the left in registers, the right in shared.
"""

from dataclasses import replace

from nautilus.codegen.ir.mma_layouts import column_shares, row_shares, width_of
from nautilus.codegen.ir.smem_descriptors import arrange_operand
from nautilus.codegen.ir.tile import (
    Axis,
    Body,
    Map,
    Node,
    Reduce,
    SerialLoop,
    SharedLayout,
    Sync,
    SyncKind,
    Tile,
    TileKernel,
    continues_matmul,
    copied,
    sources,
    steps,
)
from nautilus.instructions import SECTOR_BYTES, Via
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import ONE, TRUE, Const, Expr, Op, Read, Var, all_of, reads
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.loop_nest import Mark
from nautilus.schedule.plan.plan import MemorySpace
from nautilus.schedule.rewrite.mask_bounds import for_some, negation


def select_instructions(kernel: TileKernel) -> TileKernel:
    """Puts the operands of each tensor-core matmul where its instruction can read them."""
    selection = _Selection(kernel)

    def scope(body: Body) -> Body:
        result: list[Node] = []
        start = 0  # of a run of matmuls, whose operands are all made before the first
        for at, node in enumerate(body):
            if not continues_matmul(body, at):
                start = len(result)
                selection.made.clear()
            if isinstance(node, SerialLoop):
                node = replace(node, body=scope(node.body))
            *before, node = selection.rule(node, body)
            result[start:] = [*before, *result[start:], node]
        return tuple(result)

    return replace(kernel, body=scope(kernel.body), tiles=selection.tiles)


class _Selection:
    def __init__(self, kernel: TileKernel) -> None:
        self.tiles, self.steps, self.kernel = dict(kernel.tiles), steps(kernel.body), kernel
        self.copies = {step.target.tensor: step for step in self.steps if isinstance(step, Map) and step.via}
        self.made: dict[tuple[Expr, bool], Expr] = {}

    def rule(self, step: Node, body: Body) -> list[Node]:
        """Returns a matmul that reads its operands from tiles, after the steps that make those tiles."""
        if not isinstance(step, Reduce) or step.mma is None:
            return [step]
        before: list[Node] = []
        operands = []
        for value, is_left in zip(step.value.args, (True, False), strict=True):
            read, making = self._cleared(value, step, body)
            choices = [step] if is_left else _widths(step)
            if found := next((choice for choice in choices if self._use_in_place(read, choice, is_left)), None):
                step = found
            elif (value, is_left) in self.made:
                step, read, making = choices[0], self.made[value, is_left], []
            else:
                step, (read, making) = choices[0], self._in_own_tile(value, choices[0], is_left)
                self.made[value, is_left] = read
            before += making
            operands.append(read)
        return [*before, replace(step, value=step.value.with_args(tuple(operands)))]

    def _cleared(self, value: Expr, step: Reduce, body: Body) -> tuple[Expr, list[Node]]:
        """Replaces a masked read of a cache by a plain one, if only this step reads that cache.

        Returns the read, and a step that first zeroes the masked elements.
        """
        conditions, read = [], value
        while isinstance(read, Op) and read.name == "select" and read.args[2] is Const(0, read.dtype):
            conditions.append(read.args[0])
            read = read.args[1]
        if not conditions or not isinstance(read, Read) or self.copies.get(read.tensor) not in body:
            return value, []
        readers = [x for other in self.steps for x in sources(other) if x.tensor == read.tensor]
        dropped, names = negation(all_of(conditions)), {axis.name for axis in step.axes}
        is_once = all(_is_injective(subscript, step) for subscript in read.args)
        if readers != [read] or not dropped.free & names <= read.free or read.tensor in dropped.tensors or not is_once:
            return value, []
        axes = tuple(axis.unbound() for axis in step.axes if axis.name in read.free)
        is_on_chip = any(self.tiles[name].space != MemorySpace.GLOBAL for name in dropped.tensors)
        anywhere = TRUE if is_on_chip else for_some(dropped, names, self.kernel.ranges())
        return read, [Map(read, Const(0, read.dtype), axes, all_of([anywhere, dropped]))]

    def _use_in_place(self, value: Expr, step: Reduce, is_left: bool) -> bool:
        """Arranges an operand's tile in shared memory so that the instruction can read it. Says whether it could."""
        tile = self.tiles.get(value.tensor) if isinstance(value, Read) else None
        spaces = [MemorySpace.SHARED] if is_left else [MemorySpace.SHARED, MemorySpace.CHIP]
        if tile is None or tile.dtype != step.value.dtype or tile.space not in spaces:
            return False
        shares, copy = row_shares(step) if is_left else column_shares(step), self.copies.get(tile.name)
        if any(step.axes[at].extent % share for at, share in shares):
            return False
        # A tile keeps the order of global memory if it can, and only a copy through registers can change that.
        fast = _source_axis(copy, self.tiles) if copy else None
        is_padded = tile.shared_layout is not None and tile.shared_layout.pad > 0
        plain = replace(tile, shared_layout=None) if is_padded else tile
        found = arrange_operand(plain, value, step, shares, fast)
        if found is None and fast is not None and copy and copy.via == Via.LOAD:
            found = arrange_operand(plain, value, step, shares, None)
        found = found if copy and copy.via == Via.TMA else _padded(tile, found, step)
        if found and tile.shared_layout in (None, found):
            self.tiles[tile.name] = replace(tile, space=MemorySpace.SHARED, shared_layout=found)
        return found is not None and self.tiles[tile.name].shared_layout == found

    def _in_own_tile(self, value: Expr, step: Reduce, is_left: bool) -> tuple[Expr, list[Node]]:
        """Writes an operand to a new tile. Returns the read of that tile, and the steps that fill it."""
        assert step.mma is not None
        dtype, span, shares = step.value.dtype, step.mma.span, (row_shares if is_left else column_shares)(step)
        own = [step.axes[at] for at in (*(at for at, _ in reversed(shares)), step.mma.inner)]
        axes = tuple(
            replace(x, mark=Mark.NONE) for x in (*(x for x in step.axes if x.name in value.free and x not in own), *own)
        )
        stage = self.tiles[step.target.tensor].tensor
        name = fresh(f"{stage}.{'left' if is_left else 'right'}", self.tiles)
        place, shape = _element_and_shape(name, axes, dtype)
        # Warpgroups that split the columns all need the same results of an earlier step, of which each has a part.
        needs_exchange = step.mma.unit.reads_shared and any(x.lane and x.name not in value.free for x in step.axes)
        needs_exchange = needs_exchange and any(self.tiles[name].space == MemorySpace.CHIP for name in value.tensors)
        if is_left and step.mma.instruction.has_word_operands and not needs_exchange:
            self.tiles[name] = Tile(name, dtype.carrier, shape, MemorySpace.REGISTER, tensor=stage, span=span)
            return place, [Map(place, _unrounded(value, dtype), axes), Sync(SyncKind.PACK, places=(place,))]
        across = (*axes[:-2], axes[-1], axes[-2])  # which spares a transposing copy
        for order in [across, axes] if self._runs_along(value, own[-2], own[-1]) else [axes]:
            place, shape = _element_and_shape(name, order, dtype)
            tile = Tile(name, dtype, shape, MemorySpace.SHARED, tensor=stage, span=span)
            if layout := arrange_operand(tile, place, step, shares, len(order) - 1 if order is across else None):
                break
        self.tiles[name] = replace(tile, shared_layout=_padded(tile, layout, step))
        return place, [Map(place, value, tuple(axis.unbound() for axis in order))]

    def _runs_along(self, value: Expr, side: Axis, inner: Axis) -> bool:
        """Whether an operand is made of tiles on the chip whose rows run along its side, and not along its terms."""

        def does(read: Read) -> bool:
            copy, moving = self.copies.get(read.tensor), [at for at, x in enumerate(read.args) if x.free]
            fast = _source_axis(copy, self.tiles) if copy else moving[-1]
            is_whole = fast is not None and read.args[fast] is Var(side.name) and Var(inner.name) in read.args
            return is_whole and self.tiles[read.tensor].space != MemorySpace.GLOBAL

        both = [read for read in reads(value) if {side.name, inner.name} <= read.free]
        return bool(both) and all(map(does, both))


def _element_and_shape(name: str, axes: tuple[Axis, ...], dtype: DType) -> tuple[Read, tuple[Expr, ...]]:
    """An element of a tile with these axes, and its shape."""
    return Read(name, tuple(Var(x.name) for x in axes), dtype), tuple(Const(x.extent) for x in axes)


def _unrounded(value: Expr, dtype: DType) -> Expr:
    """A left operand without a last rounding to its own type, which packing it does anyway."""
    match value:
        case Op("cast", (exact,)) if value.dtype == dtype and exact.dtype.carrier == dtype.carrier and dtype.bytes == 2:
            return exact
        case Op("select", (condition, kept, Const() as other)):
            return value.with_args((condition, _unrounded(kept, dtype), other))
    return value


def _padded(tile: Tile, arranged: SharedLayout | None, step: Reduce) -> SharedLayout | None:
    """Pads rows in place of a swizzle if threads load single elements: half a warp takes 32 bytes of four rows."""
    assert step.mma is not None
    if arranged is None or step.mma.instruction.has_word_operands or tile.swizzle:
        return arranged
    row = tile.extents[arranged.order[-1]] * tile.dtype.bytes
    return SharedLayout(arranged.order, pad=(SECTOR_BYTES - row) % (2 * SECTOR_BYTES) // tile.dtype.bytes)


def _widths(step: Reduce) -> list[Reduce]:
    """The step with as many axes along one instruction's columns as fit, and then with fewer."""
    mma = step.mma
    assert mma is not None
    counts = range(1 if mma.unit.has_fixed_width else len(mma.columns), 0, -1)
    choices = [replace(step, mma=replace(mma, columns=mma.columns[:count])) for count in counts]
    return [choice for choice in choices if width_of(choice) <= mma.unit.most_columns]


def _is_injective(subscript: Expr, step: Reduce) -> bool:
    """Whether different points of the step give a subscript different values."""
    terms, span = linear(subscript).terms, 1
    used = sorted((abs(terms.get(Var(x.name), 0)), x.extent) for x in step.axes if x.name in subscript.free)
    for stride, extent in used:
        if stride < span:
            return False
        span = stride * extent
    return True


def _source_axis(copy: Map, tiles: dict[str, Tile]) -> int | None:
    """The axis of a cache that is contiguous in global memory."""
    view = tiles[source.tensor].view if (source := copied(copy)) else None
    return max((at for at, stride in enumerate(view.strides) if stride is ONE), default=None) if view else None
