"""Finds each stage's contraction: the unit and the instruction that serve it, and its row, column and K indices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nautilus.instructions import FMA, MMA_INSTRUCTIONS, WIDEST_MATMUL, MatmulUnit
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.dtypes import BF16
from nautilus.lang.ir.expr import Expr, Var, as_int, reads
from nautilus.schedule.plan.operand_formats import Format, formats, plain_read
from nautilus.schedule.plan.tensorize import group_size, has_matmul, is_contraction, operands, unit_of, varies_with
from nautilus.schedule.problem import UNKNOWN_EXTENT
from nautilus.schedule.rewrite.computation import Computation, extent_of
from nautilus.schedule.rules.context import Context
from nautilus.schedule.rules.fusion import Attachment
from nautilus.schedule.rules.sizes import SIZES, Knob

_LONG_ENOUGH = 16  # rows; of two indices that are both this long, the one that is faster in memory is the row
_FMA_GROUP_ROWS = 64  # rows of grouped heads that one block takes on ordinary cores
_FEW_ROWS = 32  # tensor cores pad rows but not columns, so they take this few with less waste as columns
_LARGEST_WINDOW = 32  # taps, up to which they count as a window even on a smaller image
_WINDOW_CHUNK = Knob((2, 4, 8, 16), 8)  # channels on ordinary cores, each of which comes with all its taps
_SPLIT_CHUNK = Knob((16, 32, 64), 32)  # terms in split precision, which longer chunks would make less accurate
_SHORTEST_CHUNK = 16  # terms in a first guess, so that barriers are few
_LONGEST_CHUNK = 256  # terms: the longest side of a TMA box
_LEAST_LEADING = 8  # values of an index that a tile takes whole, such as the gates of a cell


@dataclass(frozen=True)
class Contraction:
    """A reduction seen as a matmul: which indices are its rows, columns and terms, and what multiplies it."""

    unit: MatmulUnit
    rows: tuple[str, ...]  # fastest first
    columns: tuple[str, ...]
    group: int = 0  # if given, only so many neighbours along the first row index share the right operand (as in GQA)
    sides: tuple[Expr, ...] = ()  # left and right, if it is a sum of products
    format: Format | None = None  # on tensor cores
    terms: str = ""  # the longest index of the reduction
    taps: tuple[str, ...] = ()  # its others that shift a window
    has_halo: bool = False  # a tile is loaded once for all taps
    #: In the gradient of a filter the results are the taps. These pairs say which index of the terms each one shifts.
    shifts: tuple[tuple[str, str], ...] = ()

    @property
    def row(self) -> str:
        return self.rows[0]

    @property
    def column(self) -> str:
        return self.columns[0]

    @property
    def tiled_sides(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The row and the column indices that are tiled. The queries of a group are taken whole."""
        return self.rows[:1] if self.group else self.rows, self.columns

    @property
    def tiled(self) -> tuple[str, ...]:
        """The indices of both, slowest first."""
        return tuple(index for side in self.tiled_sides for index in reversed(side))

    @property
    def least(self) -> tuple[int, int, int]:
        """The rows, columns and terms of the smallest instruction."""
        if self.format is None:
            return 1, 1, 1
        return self.unit.rows, self.format.instruction.columns, self.format.instruction.terms

    @property
    def chunk(self) -> Knob:
        """The sizes of a K tile that are worth trying. On tensor cores they take the same bytes for any type."""
        usual = SIZES[self.unit].chunk
        if self.format is None:
            return _WINDOW_CHUNK if self.has_halo else usual
        if self.format.pieces > 1:
            return _SPLIT_CHUNK
        size = self.format.dtype.bytes
        choices = tuple(min(chunk * BF16.bytes // size, _LONGEST_CHUNK) for chunk in usual.choices)
        return Knob(choices, max(usual.default * BF16.bytes // size, _SHORTEST_CHUNK))

    def is_tap(self, indices: Sequence[str]) -> bool:
        """Whether a loop with these indices only walks through a window."""
        return set(indices) <= set(self.taps)


def contractions_in(root: str, context: Context) -> Iterator[tuple[str, Contraction]]:
    """Yields the contractions of a kernel, consumers first, except those that the user placed at other loops."""
    for name, assignment in context.kernel(root).items():
        stage = context.planner.stages[name]
        if stage.reduction and assignment.kind != Attachment.ELSEWHERE:
            extents = {axis.name: context.extent((name, axis.name)) for axis in stage.axes}
            if found := find_contraction(stage, extents, context):
                yield name, found


def find_contraction(stage: Computation, extents: Mapping[str, int], context: Context) -> Contraction | None:
    """A stage's contraction, if it has one. The unit is the user's, or else the sketch's where that can serve."""
    directive = context.planner.find(stage.name, "tensorize")
    asked = unit_of(directive) if directive else None
    if stage.reduction is None or not (context.unit or (asked and asked.is_tensor_core)):
        return None
    key = stage.name, asked, tuple(extents.values()), context.planner.buffers[context.root_of(stage.name)].view
    if key not in context.contractions:
        context.contractions[key] = _find(stage, extents, asked, context)
    return context.contractions[key]


def _find(
    stage: Computation, extents: Mapping[str, int], asked: MatmulUnit | None, context: Context
) -> Contraction | None:
    unit, may_be_padding = asked or context.unit or FMA, bool(asked and asked.is_tensor_core)
    followed = context.assignment(stage.name).index_map
    whole = [index for index, extent in extents.items() if extent < _LEAST_LEADING and not followed.get(index)]
    short = [*context.phases_in(stage.name), *whole]  # too short to lead a side
    order = sorted(context.fastest_first(stage), key=lambda index: (extents[index] == 1, index in short))
    order = [index for index in order if extents[index] > 1 or may_be_padding]
    found = next(filter(None, (_with_column(column, order, stage, extents, unit) for column in order)), None)
    if found is None or _scales_matmuls(stage, found, context):
        return None
    context.chooser.has_matmul = True
    terms = max(reversed(stage.reducing), key=lambda index: context.extent((stage.name, index)))
    found = replace(_with_format(found, stage, asked is not None, context), terms=terms)
    if not _is_alone(stage, context):
        return found
    return _oriented(_with_window(_widened(found, order, stage), stage, context), stage.name, context)


def _computed_per_chunk(reduction: str, context: Context) -> set[str]:
    """The stages that are computed for each chunk of a reduction's terms."""
    return {name for name, x in context.in_loop_of(reduction).items() if x.kind == Attachment.TERMS}


def _scales_matmuls(stage: Computation, found: Contraction, context: Context) -> bool:
    """Whether a sum only scales and adds up the results of a matmul in its loop, as with block scales."""
    fed = _computed_per_chunk(stage.name, context)
    whole = (read for read in reads(stage.value) if read.tensor in fed and {found.row, found.column} <= read.free)
    return any(has_matmul(context.planner.stages[read.tensor]) for read in whole)


def _with_column(
    column: str, order: Sequence[str], stage: Computation, extents: Mapping[str, int], unit: MatmulUnit
) -> Contraction | None:
    """The contraction that has this column, with the best row for it."""
    found = [
        Contraction(unit, (row,), (column,), group)
        for row in order
        for group in sorted({0, group_size(stage.value, row)})
        if row != column and is_contraction(stage, varies_with(row, group or 1), varies_with(column))
    ]
    longest = max((x for x in found if not x.group), key=lambda x: min(extents[x.row], _LONG_ENOUGH), default=None)
    whole = {axis.name: as_int(extent_of(axis)) or UNKNOWN_EXTENT for axis in stage.axes}  # a tile may be in one group
    grouped = next((x for x in found if 0 < x.group <= whole[x.row]), None)
    if grouped is None or longest is None:
        return grouped or longest
    # Heads that share keys are the rows, with the queries, if all of them fit one instruction.
    fits = extents[longest.row] * grouped.group <= (unit.rows if unit.is_tensor_core else _FMA_GROUP_ROWS)
    return replace(grouped, rows=(grouped.row, longest.row)) if fits else longest


def _with_format(found: Contraction, stage: Computation, is_asked: bool, context: Context) -> Contraction:
    """Gives a contraction its operands and the fastest instruction that takes them; or else ordinary cores."""
    sides = operands(stage, varies_with(found.row, found.group or 1), varies_with(found.column))
    planner = context.planner
    possible = []
    if not isinstance(sides, str):
        found = replace(found, sides=sides)
        possible = formats(found.unit, *sides, stage.value.dtype, planner.problem, planner.stages)
    if possible:
        return replace(found, format=possible[0])
    # A unit that was asked for and cannot serve gets loops all the same, so that the planner can say what is wrong.
    stand_in = next((row for row in MMA_INSTRUCTIONS if row.unit == found.unit and is_asked), None)
    return replace(found, format=Format(stand_in)) if stand_in else replace(found, unit=FMA)


def _is_alone(stage: Computation, context: Context) -> bool:
    """Whether no other reduction shares a stage's loops, so that it may lay them out as it likes."""
    others = (name for name in context.kernel(context.root_of(stage.name)) if name != stage.name)
    return not context.assignment(stage.name).host and not any(context.planner.stages[x].reduction for x in others)


def _varying_reads(stage: Computation) -> list[Expr]:
    return [read for read in reads(stage.value) if not read.free.isdisjoint(stage.reducing)]


def _widened(found: Contraction, order: Sequence[str], stage: Computation) -> Contraction:
    """Adds all the indices that belong to each side, as the batch and both axes of an image do to its pixels."""
    varying = _varying_reads(stage)

    def side(first: str) -> tuple[str, ...]:
        return tuple(x for x in order if all((x in read.free) == (first in read.free) for read in varying))

    return replace(found, rows=found.rows if found.group else side(found.row), columns=side(found.column))


def _with_window(found: Contraction, stage: Computation, context: Context) -> Contraction:
    """Adds the taps of a convolution, and chooses between one tile with a halo and a tile for each tap."""
    phases = context.phases_in(stage.name)
    tiled = [index for index in (*found.rows, *found.columns) if index not in phases]
    subscripts = [x for read in _varying_reads(stage) for x in read.args if not x.free.isdisjoint(tiled)]
    shifting = {index for subscript in subscripts for index in subscript.free} - {found.terms}
    taps = tuple(index for index in stage.reducing if index in shifting)
    is_static = all(as_int(extent_of(index)) for index in stage.indices if index.name in taps)
    if context.points(stage.name, taps) == 1 or not is_static:
        return found
    pairs = [(x, tap) for x in tiled for tap in taps if any({x, tap} <= at.free for at in subscripts)]
    image = context.points(stage.name, dict(pairs))
    if context.points(stage.name, taps) > max(image, _LARGEST_WINDOW):
        rows, columns = (tuple(sorted(side, key=dict(pairs).__contains__)) for side in (found.rows, found.columns))
        return replace(found, rows=rows, columns=columns, shifts=tuple(pairs))  # channels lead, and taps follow
    prefers_halo = found.format is None or _is_dense(subscripts, taps, phases)
    return replace(found, taps=taps, has_halo=context.chooser.fork(("stepped", "windowed"), prefers_halo))


def _is_dense(subscripts: Sequence[Expr], taps: Sequence[str], phases: Sequence[str]) -> bool:
    """Whether a window has no stride, dilation or division, so that all of a halo is used. A phase only moves it."""
    windows = (linear(x).terms for x in subscripts if not x.free.isdisjoint(taps))
    moving = [(atom, step) for terms in windows for atom, step in terms.items() if not atom.free <= {*phases}]
    return all(isinstance(atom, Var) and abs(step) == 1 for atom, step in moving)


def _oriented(found: Contraction, stage: str, context: Context) -> Contraction:
    """Swaps the sides where that suits the instruction.

    Only the left operand can come from registers, and only the columns can be fewer than an instruction's rows.
    """
    if found.format is None or found.group or not found.sides:
        return found
    rows, columns = context.points(stage, found.rows), context.points(stage, found.columns)
    only_right_is_computed = [plain_read(side) is None for side in found.sides] == [False, True]
    has_few_filters = not found.unit.has_fixed_width and bool(found.taps) and columns <= found.unit.rows
    is_better = only_right_is_computed or has_few_filters or (rows <= _FEW_ROWS and columns > WIDEST_MATMUL)
    if (is_better or found.taps or found.shifts) and context.chooser.fork(("straight", "swapped"), is_better):
        return replace(found, rows=found.columns, columns=found.rows, sides=found.sides[::-1])
    return found


def halo_along(index: str, found: Contraction, stage: str, context: Context) -> int:
    """By how much a tile grows along an index, if it is loaded once for all taps."""
    if not found.has_halo or index in context.phases_in(stage):
        return 0
    windows = (x for read in reads(context.planner.stages[stage].value) for x in read.args if index in x.free)
    taps = {tap for window in windows for tap in found.taps if tap in window.free}
    return sum(context.extent((stage, tap)) - 1 for tap in taps)


def feeding_unit(reduction: str, context: Context) -> MatmulUnit | None:
    """The unit of a contraction that is computed for each chunk of this reduction, as attention's scores are."""
    fed = _computed_per_chunk(reduction, context)
    return next(
        (found.unit for name, found in contractions_in(context.root_of(reduction), context) if name in fed), None
    )


def count_contractions(root: str, context: Context) -> int:
    return len(list(contractions_in(root, context)))


def chained_matmuls(root: str, context: Context) -> tuple[int, int]:
    """Counts a kernel's matmuls: those that are computed for each chunk of a loop, and the others.

    In attention, the scores are of the first kind and the output is of the second.
    """
    kinds = [context.assignment(name).kind for name, _ in contractions_in(root, context)]
    return kinds.count(Attachment.TERMS), len(kinds) - kinds.count(Attachment.TERMS)
