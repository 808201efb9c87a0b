"""`slide`: runs the steps of one launch as a window that slides down each tile, with its rows in registers.

Tiles overlap by as much as the steps reach. Each stage computes one row at a time, a few rows behind the stages that
it reads. So its reads are of earlier rows, as those of a recurrence are, and the stages can be carried. The rim of a
tile has values that are wrong, and that nothing stored depends on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.expr import ZERO, Const, Expr, Read, Var, all_of, as_int, equal, less, reads, select
from nautilus.lang.sema.guards import within
from nautilus.schedule.names import fresh
from nautilus.schedule.recurrences.carry import carried_along
from nautilus.schedule.recurrences.editing import (
    Namer,
    moved,
    own_read,
    settled,
    stage_named,
    storage_of,
    with_indices,
    with_new_stages,
    with_plain_reads,
)
from nautilus.schedule.recurrences.forms import Obstacle, step_loops
from nautilus.schedule.recurrences.neighbours import Neighbour, neighbour
from nautilus.schedule.recurrences.places import loops_around
from nautilus.schedule.recurrences.reductions import written_out
from nautilus.schedule.recurrences.timeline import Timeline
from nautilus.schedule.rewrite.computation import Interleaving
from nautilus.schedule.rewrite.tables import PlacedStage, StageMaker, is_map, span_of


def slid(algorithm: Algorithm, name: str, along: str, sizes: Sequence[int]) -> Algorithm:
    """Gives all the stages in a stage's loop one kernel, whose tiles have these sizes with their rims."""
    return Window(algorithm, name, along).algorithm(sizes)


def _moves(subscript: Expr, axis: Range) -> bool:
    return subscript is not Var(axis.name) and as_int(axis.hi) != 1


class Window:
    """The stages of one iteration of a loop around launches, and how far each reaches along each axis."""

    def __init__(self, algorithm: Algorithm, name: str, along: str) -> None:
        self.old, self.namer, self.root = algorithm, Namer(algorithm), name
        self.axes = stage_named(name, algorithm.stages).axes
        self.stages = {stage.name: stage for stage in self._stages_in_loop()}
        own = [(x, read) for x in self.stages.values() for read in reads(x.body) if read.tensor in self.stages]
        crossed = {x for _, read in own for x, at in zip(self.axes, read.args, strict=True) if _moves(at, x)}
        if along not in (axis.name for axis in crossed):
            raise Obstacle(f"no read crosses {along}")
        #: the axis that it slides along, and then the others that are cut into tiles
        self.tiled = sorted((axis for axis in self.axes if axis in crossed), key=lambda axis: axis.name != along)
        self.near = {read: self._neighbours(read) for _, read in own}
        self.lags, self.first_rows = dict.fromkeys(self.stages, 0), dict.fromkeys(self.stages, 0)
        self.rims = {name: [(0, 0)] * len(self.tiled[1:]) for name in self.stages}
        self._depths: dict[str, int] = {}  # how many rows of each stage are kept
        for stage, read in own:
            self._follow(stage.name, read)
        for stage, read in own:
            back = self.lags[stage.name] - self.lags[read.tensor] - min(self.near[read][0].offsets)
            self._depths[read.tensor] = max(back, self._depths.get(read.tensor, 0))

    @property
    def bytes_a_column(self) -> int:
        """What the window holds for each column."""
        return sum(rows * self.stages[name].dtype.carrier.bytes for name, rows in self._depths.items())

    def _stages_in_loop(self) -> Iterator[Stage]:
        """Those stages as maps over the root's axes. A slice of a state that they read becomes a stage too."""
        around = loops_around(self.old)
        loop = next((x for x in step_loops(self.old) if (x.counter,) == around[self.root][-1:]), None)
        if loop is None or all(self.root not in dict(buffer.writers) for buffer in loop.buffers):
            raise Obstacle("it must be a state in a loop around launches, so give it step(n) first")
        states, slices = {buffer.inside for buffer in loop.buffers}, dict[Read, Stage]()
        is_wide = [as_int(axis.hi) != 1 for axis in self.axes]

        def from_slice(read: Read) -> Expr:
            pairs = list(zip(read.args, own_read(stage).args, is_wide, strict=True))
            whole = read.with_args(tuple(own if wide else simplify(at) for at, own, wide in pairs))
            if any(name in at.free for at, _, wide in pairs if not wide for name in names):
                raise Obstacle(f"{stage.name} reads steps at no fixed distance")
            if whole not in slices:
                slices[whole] = Stage(self.namer(f"{read.tensor}_slice"), self.axes, read.dtype, whole, span=stage.span)
            return Read(slices[whole].name, tuple(at if wide else own for at, own, wide in pairs), read.dtype)

        inside, names = [x for x in self.old.stages if loop.counter in around[x.name]], [x.name for x in self.axes]
        found = []
        for old in map(written_out, inside):
            if not is_map(old) or [(x.lo, x.hi) for x in old.axes] != [(x.lo, x.hi) for x in self.axes]:
                raise Obstacle(f"{old.name} must be a map with the axes of {self.root}")
            stage = with_indices(old, {x.name: Var(name) for x, name in zip(old.axes, names, strict=True)})
            stage = with_plain_reads(replace(stage, axes=self.axes), [*states, *(x.name for x in inside)], self.old)
            found.append(moved(stage, states, self.old, from_slice))
        yield from (*slices.values(), *found)

    def _neighbours(self, read: Read) -> list[Neighbour]:
        lengths = [as_int(axis.hi) if axis.lo is ZERO else None for axis in self.tiled]
        if None in lengths:
            raise Obstacle("the extents of its grid must be known at compile time")
        subscripts = (read.args[self.axes.index(axis)] for axis in self.tiled)
        return [neighbour(at, x.name, n or 0) for at, x, n in zip(subscripts, self.tiled, lengths, strict=True)]

    def _follow(self, reader: str, read: Read) -> None:
        """Puts a stage far enough behind one that it reads. Other threads can be asked only for finished rows."""
        down, *across = self.near[read]
        is_sideways = any(any(x.offsets) for x in across)
        self.lags[reader] = max(self.lags[reader], self.lags[read.tensor] + max(down.offsets) + int(is_sideways))
        self.first_rows[reader] = max(self.first_rows[reader], self.first_rows[read.tensor] - min(down.offsets))
        self.rims[reader] = [
            (max(left, before - min(x.offsets)), max(right, after + max(x.offsets)))
            for (left, right), (before, after), x in zip(self.rims[reader], self.rims[read.tensor], across, strict=True)
        ]

    @property
    def margins(self) -> list[tuple[int, int]]:
        """What a tile loses at the two ends of each tiled axis. Along the last axis, those are whole vectors."""
        found = [(max(self.first_rows.values()), max(self.lags.values()))]
        for axis, own in zip(self.tiled[1:], zip(*self.rims.values(), strict=True), strict=True):
            unit = VECTOR_BYTES // storage_of(self.stages[self.root]).bytes if axis == self.axes[-1] else 1
            left, right = (-(-max(ends) // unit) * unit for ends in zip(*own, strict=True))
            found.append((left, right))
        return found

    def algorithm(self, sizes: Sequence[int]) -> Algorithm:
        if len(sizes) != len(self.tiled):
            raise Obstacle(f"it takes a size for each of {', '.join(axis.name for axis in self.tiled)}")
        for axis, size, ends in zip(self.tiled, sizes, self.margins, strict=True):
            if size <= sum(ends):
                raise Obstacle(f"a tile loses {sum(ends)} elements along {axis.name}, which leaves none of {size}")
        tiles = _Tiles(self, sizes)
        outputs = [x.name for x in self.old.outputs if x.name in self.stages]
        stages = [*map(tiles.in_window, self.stages.values()), *(tiles.stored(self.stages[x]) for x in outputs)]
        algorithm = with_new_stages(self.old, stages)
        axes = {stage.name: self.tiled[0].name for stage in stages}
        return carried_along(Timeline(algorithm, axes, Const(sizes[0]), False, {}), self.root)


class _Tiles:
    def __init__(self, window: Window, sizes: Sequence[int]) -> None:
        self.window, self.names = window, {name: window.namer(f"{name}_rows") for name in window.stages}
        taken = [*window.old.dynamic, *(x.name for x in window.old.scalars), *(x.name for x in window.axes)]
        self.kept = [size - sum(ends) for size, ends in zip(sizes, window.margins, strict=True)]
        pairs = zip(window.tiled, self.kept, strict=True)
        self.tiles = [span_of(fresh(f"{x.name}_tile", taken), -(-(as_int(x.hi) or 0) // n)) for x, n in pairs]
        self.places = [span_of(axis.name, size) for axis, size in zip(window.tiled, sizes, strict=True)]
        self.axes = (*(axis for axis in window.axes if axis not in window.tiled), *self.tiles, *self.places)

    def _within(self, name: str) -> list[Expr]:
        """Where a stage's element is among those that the tile keeps, along each tiled axis."""
        row, *others = (Var(x.name) - before for x, (before, _) in zip(self.places, self.window.margins, strict=True))
        return [row - self.window.lags[name], *others]

    def _element(self, name: str) -> dict[str, Expr]:
        """The indices of a stage's element at a place of a tile. They may be outside its grid."""
        parts = zip(self.window.tiled, self.tiles, self.kept, self._within(name), strict=True)
        return {axis.name: simplify(Var(tile.name) * kept + at) for axis, tile, kept, at in parts}

    def in_window(self, stage: Stage) -> Stage:
        window, places = self.window, [Var(f".{axis.name}") for axis in self.places]

        def nearby(read: Read, offsets: tuple[int, ...] = ()) -> Expr:
            if len(offsets) < len(places):
                near, index = window.near[read][len(offsets)], Var(window.tiled[len(offsets)].name)
                chosen = nearby(read, (*offsets, near.offset))
                for at, other in near.exceptions:
                    chosen = select(equal(index, at), nearby(read, (*offsets, other)), chosen)
                return chosen
            offsets = (offsets[0] + window.lags[read.tensor] - window.lags[stage.name], *offsets[1:])
            near_by = [simplify(place + offset) for place, offset in zip(places, offsets, strict=True)]
            found = Read(
                self.names[read.tensor], (*(Var(x.name) for x in self.axes[: -len(places)]), *near_by), read.dtype
            )
            is_there = within(near_by, [axis.hi for axis in self.places])
            return select(is_there, found, Const(0, read.dtype))

        element = self._element(stage.name)
        for at, axis in enumerate(window.tiled):
            if any(near[at].wraps for near in window.near.values()):
                element[axis.name] %= axis.hi
        own = {place.name: Var(axis.name) for place, axis in zip(places, self.places, strict=True)}
        new = with_indices(moved(stage, window.stages, window.old, nearby), element | own)
        body = StageMaker(window.old, stage.name, stage.span).with_safe_reads(new.body, self.axes)
        return settled(
            replace(new, name=self.names[stage.name], axes=self.axes, body=body, shape=None, host=None), window.old
        )

    def stored(self, stage: Stage) -> Stage:
        """An output, which takes from each tile what lies inside both its rim and the grid."""
        element = {axis.name: Var(axis.name) for axis in stage.axes} | self._element(stage.name)
        tiled = self.window.tiled
        tests = within(self._within(stage.name), list(map(Const, self.kept)))
        tests = all_of([tests, *(less(element[axis.name], axis.hi) for axis in tiled)])
        placed = Interleaving(stage.axes, tuple(element.values()), (), simplify(tests))
        rows = Read(self.names[stage.name], tuple(Var(axis.name) for axis in self.axes), stage.dtype)
        return PlacedStage(
            stage.name, self.axes, stage.dtype, rows, None, stage.rounded, span=stage.span, placed=placed
        )
