"""Which instruction serves a contraction, along which indices, and the sizes that are worth trying with it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.dtypes import BF16
from nautilus.lang.ir.expr import Expr, Var, as_int, reads
from nautilus.schedule.plan.operand_formats import Format, formats, plain_read
from nautilus.schedule.plan.tensorize import SHAPES, is_contraction, operands, shared_run, varies_with
from nautilus.schedule.rewrite.computation import Computation, extent_of
from nautilus.schedule.rules.context import Context
from nautilus.schedule.schedule import word


@dataclass(frozen=True)
class Sizes:
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    chunks: tuple[int, ...]
    chunk: int


SIZES = {
    "fma": Sizes((16, 32, 64, 96, 128, 256), (16, 32, 64, 96, 128, 192, 256), (4, 8, 16, 32), 16),
    "mma": Sizes((16, 32, 64, 128, 256), (16, 32, 64, 128, 256), (16, 32, 64, 128), 32),
    "wgmma": Sizes((64, 128, 192, 256), (16, 32, 64, 96, 128, 192, 256), (16, 32, 64, 128, 256), 64),
}
_FEW = 32  # rows; tensor cores take so few with less waste as columns


@dataclass(frozen=True)
class Contraction:
    instruction: str
    rows: tuple[str, ...]  # fastest first
    columns: tuple[str, ...]
    run: int = 0  # if given, only so many neighbours along the first row index share the right operand
    sides: tuple[Expr, ...] = ()  # left and right, if it is a sum of products
    format: Format | None = None  # on tensor cores
    terms: str = ""  # the longest index of the reduction
    taps: tuple[str, ...] = ()  # its others that shift a window
    has_halo: bool = False  # a tile is loaded once for all taps

    @property
    def row(self) -> str:
        return self.rows[0]

    @property
    def column(self) -> str:
        return self.columns[0]

    @property
    def units(self) -> tuple[int, int, int]:
        """The least rows, columns and terms."""
        return (SHAPES[self.instruction][0], self.format.columns, self.format.terms) if self.format else (1, 1, 1)

    @property
    def sizes(self) -> Sizes:
        sizes = SIZES[self.instruction]
        if self.format is None:
            return replace(sizes, chunks=(2, 4, 8, 16), chunk=8) if self.has_halo else sizes
        if self.format.pieces > 1:  # longer chunks lose accuracy
            return replace(sizes, chunks=(16, 32, 64), chunk=32)
        chunks = tuple(min(chunk * 2 // self.format.dtype.bytes, 256) for chunk in sizes.chunks)
        return replace(sizes, chunks=chunks, chunk=sizes.chunk * 2 // self.format.dtype.bytes)


def find_contraction(stage: Computation, extents: Mapping[str, int], context: Context) -> Contraction | None:
    """The instruction is the user's, or else the sketch's where that can serve."""
    asked, problem = context.planner.find(stage.name, "tensorize"), context.planner.problem
    instruction = word(asked.args[0]) if asked else context.sketch
    needs_tensor_cores = asked is not None and instruction != "fma"
    if stage.reduction is None or instruction not in SIZES or (context.sketch not in SIZES and not needs_tensor_cores):
        return None
    order = sorted(context.fastest_first(stage), key=lambda index: extents[index] == 1)
    order = [index for index in order if extents[index] > 1 or needs_tensor_cores]
    found = next(filter(None, (_along(column, order, stage, extents, instruction) for column in order)), None)
    if found is None:
        return None
    context.chooser.has_matmul = True
    sides = operands(stage, varies_with(found.row, found.run or 1), varies_with(found.column))
    found = replace(found, sides=() if isinstance(sides, str) else sides)
    possible = [] if isinstance(sides, str) else formats(*sides, stage.value.dtype, problem, context.planner.stages)
    if instruction != "fma" and (asked or (possible and instruction in problem.target.instructions)):
        found = replace(found, format=next(iter(possible), Format(BF16)))
    else:
        found = replace(found, instruction="fma")
    terms = max(reversed(stage.reducing), key=lambda index: context.extent((stage.name, index)))
    found = replace(found, terms=terms)
    return _widened(found, order, stage, context) if _is_alone(stage, context) else found


def _along(
    column: str, order: Sequence[str], stage: Computation, extents: Mapping[str, int], instruction: str
) -> Contraction | None:
    found = [
        Contraction(instruction, (row,), (column,), run)
        for row in order
        for run in sorted({0, shared_run(stage, row)})
        if row != column and is_contraction(stage, varies_with(row, run or 1), varies_with(column))
    ]
    longest = max((x for x in found if not x.run), key=lambda x: min(extents[x.row], 16), default=None)
    best = next((x for x in found if x.run and x.run <= extents[x.row]), longest)
    if not (best and best.run and longest):
        return best
    # Heads that share keys are the rows, with the queries if all of them fit one instruction.
    fits = extents[longest.row] * best.run <= SHAPES.get(instruction, SHAPES["wgmma"])[0]
    return replace(best, rows=(best.row, longest.row)) if fits else longest


def _is_alone(stage: Computation, context: Context) -> bool:
    """No other product or reduction shares its loops, so it may lay them out as it likes."""
    members = context.partition.assigned
    others = (x for x, assignment in members.items() if assignment.root == members[stage.name].root and x != stage.name)
    return not members[stage.name].host and not any(context.planner.stages[x].reduction for x in others)


def _widened(found: Contraction, order: Sequence[str], stage: Computation, context: Context) -> Contraction:
    """With all the indices of each side, its taps, and the sides in the order that suits the instruction."""
    varying = [read for read in reads(stage.value) if not read.free.isdisjoint(stage.reducing)]

    def side(first: str) -> tuple[str, ...]:
        return tuple(x for x in order if all((x in read.free) == (first in read.free) for read in varying))

    def extent(indices: Iterable[str]) -> int:
        return math.prod(context.extent((stage.name, index)) for index in indices)

    rows, columns = found.rows if found.run else side(found.row), side(found.column)
    windows = [x for read in varying for x in read.args if not x.free.isdisjoint((*rows, *columns))]
    taps = tuple(x for x in stage.reducing if x != found.terms and any(x in window.free for window in windows))
    taps *= extent(taps) > 1 and all(as_int(extent_of(x)) for x in stage.indices if x.name in taps)
    found = replace(found, rows=rows, columns=columns, taps=taps)
    if taps:
        steps = {step for x in windows if not x.free.isdisjoint(taps) for step in linear(x).terms.values()}
        is_dense = steps <= {1, -1} and all(isinstance(atom, Var) for x in windows for atom in linear(x).terms)
        found = replace(found, has_halo=context.chooser.fork(("stepped", "windowed"), is_dense or found.format is None))
    if found.format is None or found.run or not found.sides:
        return found
    # Only the left operand can come from registers, and only columns can be few.
    is_computed = [plain_read(x) is None for x in found.sides] == [False, True]
    is_narrow = found.instruction == "wgmma" and bool(taps) and extent(columns) <= SHAPES["wgmma"][0]
    is_better = is_computed or is_narrow or (extent(rows) <= _FEW and extent(columns) > 8 * _FEW)
    if (is_better or taps) and context.chooser.fork(("straight", "swapped"), is_better):
        return replace(found, rows=columns, columns=rows, sides=found.sides[::-1])
    return found


def halo_along(index: str, found: Contraction, stage: str, context: Context) -> int:
    windows = (x for read in reads(context.planner.stages[stage].value) for x in read.args if index in x.free)
    taps = {tap for window in windows for tap in found.taps if tap in window.free}
    return sum(context.extent((stage, tap)) - 1 for tap in taps) * found.has_halo


def contractions_in(root: str, context: Context) -> Iterator[tuple[str, Contraction]]:
    """The products of a kernel, consumers first, but for those that the user placed at loops of their own choice."""
    for name, assignment in context.partition.assigned.items():
        if assignment.root == root and assignment.kind != "elsewhere":
            stage = context.planner.stages[name]
            extents = {axis.name: context.extent((name, axis.name)) for axis in stage.axes}
            if found := find_contraction(stage, extents, context):
                yield name, found
