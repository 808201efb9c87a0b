"""Infers layouts: what instructions and the schedule demand, what follows from that, and then what coalesces.

A tile on the chip stays in registers if every thread reads only what it holds, and goes to shared memory otherwise.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from nautilus.codegen.ir.layout import completed, is_local, layout_of_step, layout_of_tile, room, threads_used
from nautilus.codegen.ir.mma_layouts import left_layout, matmul_layout
from nautilus.codegen.ir.tile import (
    Layout,
    Map,
    Node,
    Reduce,
    Scan,
    Sort,
    Step,
    Sync,
    SyncKind,
    TileKernel,
    expand,
    sources,
    steps,
    targets,
)
from nautilus.codegen.passes.coalesce import coalesced, scattered_rows, walked_alone
from nautilus.codegen.passes.feasibility import check_fits_registers
from nautilus.codegen.passes.shuffle_reads import can_shuffle
from nautilus.codegen.passes.shuffles import sort_layout
from nautilus.errors import CompilerBug
from nautilus.instructions import WARP, Via
from nautilus.lang.ir.expr import Read
from nautilus.schedule.plan.loop_nest import Mark
from nautilus.schedule.plan.plan import MemorySpace


def infer_layouts(kernel: TileKernel) -> TileKernel:
    """Gives each step a layout, and puts each tile on the chip in registers or in shared memory."""
    inference = _Inference(kernel)
    inference.demand()
    while inference.forward() or inference.backward() or inference.choose():
        pass
    inference.settle()
    with_layouts = iter(inference.steps)

    def rule(node: Node) -> list[Node]:
        if isinstance(node, Sync) and node.kind == SyncKind.MERGE:
            parts = inference.parts.get(node.places[0].tensor)
            return [replace(node, digits=parts)] if parts else []
        return [next(with_layouts) if isinstance(node, Map | Reduce) else node]

    return replace(kernel, body=expand(kernel.body, rule), tiles=inference.tiles)


class _Inference:
    def __init__(self, kernel: TileKernel) -> None:
        self.steps, self.tiles = steps(kernel.body), dict(kernel.tiles)
        self.threads, self.ranges = kernel.config.threads, kernel.ranges()
        self.parts: dict[str, Layout] = {}  # for an accumulator, the thread digits that have parts of one result
        #: the step that decides each tile's layout; for an accumulator, its reduction
        self.writer = {step.target.tensor: at for at, step in enumerate(self.steps)}
        reductions = [
            (at, step) for at, step in enumerate(self.steps) if isinstance(step, Reduce) and not step.is_atomic
        ]
        self.accumulators = {place.tensor: at for at, step in reductions for place in targets(step)}
        self.writer |= self.accumulators
        self.tried: set[str] = set()
        self.operands: set[str] = set()  # tiles whose layout an instruction fixes

    def _is_open(self, name: str) -> bool:
        """Whether a tile may live in registers, and has no layout yet."""
        return self.tiles[name].space in (MemorySpace.CHIP, MemorySpace.REGISTER) and self.tiles[name].layout is None

    def _accumulator(self, step: Step) -> Read | None:
        """The accumulator that a step initializes or finishes, if any. Such a step must take that one's layout."""
        accesses = [step.target, *sources(step)] if isinstance(step, Map) else [step.value]
        return next((x for x in accesses if isinstance(x, Read) and x.tensor in self.accumulators), None)

    def _without_layout(self) -> Iterator[tuple[int, Step]]:
        return ((at, step) for at, step in enumerate(self.steps) if step.layout is None)

    def _assign(self, at: int, layout: Layout | None) -> bool:
        """Gives a step a layout, if there is one. Says whether there was."""
        if layout is not None:
            self.steps[at] = replace(self.steps[at], layout=layout)
        return layout is not None

    def _tile_from_step(self, access: Read, step: Step, layout: Layout | None = None) -> bool:
        """Lays out a tile so that each thread holds what it accesses in a step. Says whether that is possible."""
        tile, layout = self.tiles[access.tensor], step.layout if layout is None else layout
        assert layout is not None
        found = layout_of_tile(tile, access, layout, step.axes, self.ranges)
        self.tiles[tile.name] = replace(tile, layout=found)
        return found is not None

    def _step_from_tile(self, at: int, access: Read, whole: bool = True) -> bool:
        """Lays out a step so that each thread accesses what it holds of a tile. Says whether that is possible."""
        step, tile = self.steps[at], self.tiles[access.tensor]
        if tile.layout is None or (whole and any(x.extent > 1 and x.name not in access.free for x in step.axes)):
            return False
        return self._assign(at, layout_of_step(step.axes, access, tile, self.threads))

    def demand(self) -> None:
        """Lays out the steps for which an instruction or the schedule leaves no choice."""
        for at, step in enumerate(self.steps):
            if isinstance(step, Reduce) and step.mma:
                self._assign(at, matmul_layout(step, self.threads))
                left = step.value.args[0]
                if isinstance(left, Read) and self._is_open(left.tensor):
                    self.operands.add(left.tensor)
                    self._tile_from_step(left, step, left_layout(step, self.threads))
                    self._step_from_tile(self.writer[left.tensor], left)
            elif isinstance(step, Sort):
                self._assign(at, sort_layout(step, self.threads))
            elif step.via == Via.TMA:
                self._assign(at, ())
            elif layout := scattered_rows(step, self.threads):
                self._assign(at, layout)
            elif room(step.axes, self.threads) == 1 and not self._accumulator(step):
                self._assign(at, walked_alone(step, self.tiles))

    def forward(self) -> bool:
        """Propagates layouts from steps to the tiles they write, and on to the readers. Says whether any was new."""
        progress = False
        for at, step in enumerate(self.steps):
            if step.layout is None and (total := self._accumulator(step)):
                progress |= self._assign(at, self._as_accumulator(step, total))
            elif step.layout is None:
                progress |= any(self._step_from_tile(at, read) for read in sources(step))
            for place in targets(step) if self.steps[at].layout is not None else ():
                if self._is_open(name := place.tensor) and self.writer[name] == at and name not in self.tried:
                    self.tried.add(name)
                    progress |= self._tile_from_step(place, self.steps[at])
        return progress

    def _as_accumulator(self, step: Step, total: Read) -> Layout | None:
        """The layout of a step that starts or finishes an accumulator. It has the same axes, and so the same digits."""
        layout = self.tiles[total.tensor].layout
        return layout and tuple(sorted(layout, key=lambda digit: step.axes[digit.axis].mark == Mark.VECTORIZE))

    def backward(self) -> bool:
        """Propagates one layout against the flow of data. Says whether it found one.

        It prefers to lay out a step like its result. Failing that, it lays out the largest open tile as it is read.
        """
        for at, step in self._without_layout():
            total = self._accumulator(step)
            if total is None and isinstance(step, Map) and self._step_from_tile(at, step.target):
                return True
            update = self.writer[total.tensor] if total else at
            is_free = (
                total
                and not isinstance(self.steps[update], Scan)
                and self.steps[update].layout is None
                and not self._would_idle(update, step.target)
            )
            if is_free and self._step_from_tile(update, step.target, whole=False):
                return True
        wanted = [
            (read, step)
            for step in self.steps
            if step.layout and not (isinstance(step, Reduce) and step.mma)
            for read in sources(step)
            if self._is_open(read.tensor) and read.tensor not in self.tried | self.accumulators.keys()
            if self.tiles[read.tensor].space == MemorySpace.REGISTER
            or all(step.axes[digit.axis].name in read.free for digit in step.layout if digit.lane)
        ]
        wanted.sort(key=lambda pair: -math.prod(self.tiles[pair[0].tensor].extents))
        return any(self._tile_from_step(read, step) for read, step in wanted)

    def _would_idle(self, update: int, result: Read) -> bool:
        """Whether a long reduction that took the layout of its result would leave half of the threads redundant."""
        step = self.steps[update]
        terms = math.prod(axis.extent for axis in step.axes if axis.name not in step.target.free)
        return terms >= WARP and 2 * threads_used(self.tiles[result.tensor].layout or ()) <= self.threads

    def choose(self) -> bool:
        """Lays out the largest step that is still free so that it coalesces.

        Copies come last, as they serve the others, unless they take global memory straight to registers.
        """
        free = [(at, step) for at, step in self._without_layout() if not self._accumulator(step)]
        if not free:
            return False

        def urgency(step: Step) -> tuple[bool, int, int]:
            accessed = (self.tiles[access.tensor] for access in (step.target, *sources(step)))
            widest = max((tile.dtype.bytes for tile in accessed if tile.space == MemorySpace.GLOBAL), default=0)
            is_direct = widest > 0 and self._is_open(step.target.tensor)
            return not step.via or is_direct, math.prod(axis.extent for axis in step.axes), widest

        at, step = max(free, key=lambda pair: urgency(pair[1]))
        return self._assign(at, coalesced(step, self.tiles, self.threads))

    def _is_thread_local(self, name: str) -> bool:
        """Whether every access to a tile is by the thread that holds the element, or can be served by a shuffle."""
        tile = self.tiles[name]
        return tile.layout is not None and all(
            is_local(step, access, tile.layout, self.threads, self.ranges.intervals, strict)
            or (access is not step.target and can_shuffle(step, access, tile, self.threads, self.ranges.intervals))
            for step in self.steps
            if not (isinstance(step, Reduce) and step.mma)
            for access, strict in [
                (step.target, True),
                *((read, tile.space == MemorySpace.CHIP) for read in sources(step)),
            ]
            if access.tensor == name
        )

    def settle(self) -> None:
        """Decides which tiles stay in registers, and which threads share each result."""
        # Readers first: a cache that is laid out again changes what it asks of its source.
        for name, at in sorted(self.writer.items(), key=lambda pair: -pair[1]):
            tile, step = self.tiles[name], self.steps[at]
            assert step.layout is not None
            if name in self.accumulators:
                self.parts[name] = tuple(
                    d for d in step.layout if d.lane and step.axes[d.axis].name not in step.target.free
                )
            elif tile.space == MemorySpace.CHIP:
                if self._is_thread_local(name):
                    self.tiles[name] = replace(tile, space=MemorySpace.REGISTER)
                else:
                    self.tiles[name] = replace(tile, space=MemorySpace.SHARED, layout=None)
            elif tile.space == MemorySpace.REGISTER and not self._is_thread_local(name):
                if name in self.operands:
                    raise CompilerBug(f"{name} cannot be written as its instruction reads it")
                # Threads need each other's elements, and shared memory was not asked for: each gets the whole tile.
                self._assign(at, completed((), step.axes))
                has_layout = self._tile_from_step(step.target, self.steps[at])
                check_fits_registers(tile, has_layout and self._is_thread_local(name))
