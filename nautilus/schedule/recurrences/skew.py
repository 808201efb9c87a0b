"""`skew`: a recurrence along two indices as one along a single time, which the lanes of a warp walk side by side.

Each lane has a strip of `width` columns, and goes through it row by row, a row behind its left neighbour. So element
(i, j) is step `width * i + j` of lane `j // width`. Every distance is then a fixed number of steps, and only the first
columns of a strip read another lane.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from nautilus.lang.arith.simplify import ceil_div, simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.expr import ZERO, Expr, Read, Var, all_of, as_int, at_most, less, reads, select, substitute
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.guards import bounds_of
from nautilus.schedule.recurrences.editing import (
    Namer,
    givens_of,
    moved,
    only_where,
    own_read,
    position_of,
    settled,
    stage_named,
    with_indices,
    with_item,
    with_new_stages,
)
from nautilus.schedule.recurrences.forms import Obstacle
from nautilus.schedule.recurrences.groups import cycle_of, indices_along, plain_group_of


@dataclass(frozen=True)
class _Direction:
    """One of the two indices, as each stage names it, and the way that it is walked."""

    axes: Mapping[str, str]
    lo: Expr  # the range that covers the regions of all stages
    hi: Expr
    sign: int

    @property
    def length(self) -> Expr:
        return simplify(self.hi - self.lo)

    def number(self, subscript: Expr) -> Expr:
        """How many come before a subscript."""
        return subscript - self.lo if self.sign > 0 else self.hi - 1 - subscript

    def subscript(self, number: Expr) -> Expr:
        """The subscript that so many come before."""
        return self.lo + number if self.sign > 0 else self.hi - 1 - number


def skewed(algorithm: Algorithm, name: str, row: str, column: str, width: int, others: Collection[str]) -> Algorithm:
    """Gives the cycle of a stage, and some of its readers, the axes time and lane in place of these two."""
    cycle_of(algorithm, name)  # refuses a stage that is in none
    group = plain_group_of(algorithm, [name, *others])
    leader = stage_named(name, group)
    if row == column or not {row, column} <= {axis.name for axis in leader.axes}:
        raise Obstacle(f"it takes two of its axes: {', '.join(axis.name for axis in leader.axes)}")
    down, across = (_direction(algorithm, group, name, axis) for axis in (row, column))
    for row_sign, column_sign in product((1, -1), repeat=2):
        rows, columns = replace(down, sign=row_sign), replace(across, sign=column_sign)
        skew = _Skew(algorithm, group, rows, columns, width)
        if all(skew.keeps_order(stage, read) for stage in group for read in skew.reads_of(stage)):
            return skew.algorithm_after()
    raise Obstacle(
        f"its reads must go back along {row}, or within a row along {column}, and by less than {width} columns"
    )


def _direction(algorithm: Algorithm, group: Sequence[Stage], name: str, axis: str) -> _Direction:
    """The axes that follow an axis of one stage, walked forwards."""
    found = indices_along(group, name, axis)
    for stage in (stage for stage in group if found[stage.name] not in [x.name for x in stage.axes]):
        raise Obstacle(f"{stage.name} has no axis that follows {axis}")
    givens = givens_of(algorithm)
    ranges = [stage.axes[position_of(found[stage.name], stage)] for stage in group]
    return _Direction(found, givens.least(x.lo for x in ranges), givens.greatest(x.hi for x in ranges), 1)


class _Skew:
    def __init__(
        self, algorithm: Algorithm, group: Sequence[Stage], rows: _Direction, columns: _Direction, width: int
    ) -> None:
        self.algorithm, self.stages = algorithm, {stage.name: stage for stage in group}
        self.rows, self.columns, self.width = rows, columns, width
        namer, outputs = Namer(algorithm), {output.name for output in algorithm.outputs}
        self.names = {name: namer(f"{name}_steps") if name in outputs else name for name in self.stages}

    def reads_of(self, stage: Stage) -> list[Read]:
        return [read for read in reads(*stage.expressions) if read.tensor in self.stages]

    def _positions(self, name: str) -> tuple[int, int]:
        stage = self.stages[name]
        return position_of(self.rows.axes[name], stage), position_of(self.columns.axes[name], stage)

    def _back(self, reader: Stage, read: Read) -> tuple[int, int]:
        """By how many rows and columns a read goes back."""
        pairs = zip((self.rows, self.columns), self._positions(read.tensor), strict=True)
        down, across = (as_int(simplify((Var(x.axes[reader.name]) - read.args[at]) * x.sign)) for x, at in pairs)
        if down is None or across is None:
            raise Obstacle(f"{reader.name} reads {print_expr(read)}, which is at no fixed distance")
        return down, across

    def keeps_order(self, reader: Stage, read: Read) -> bool:
        down, across = self._back(reader, read)
        return (down, across) >= (0, 0) and abs(across) < self.width

    def _at(self, read: Read, time: Expr, lane: Expr) -> Read:
        first, second = self._positions(read.tensor)
        subscripts = with_item(with_item(read.args, first, simplify(time)), second, simplify(lane))
        return Read(self.names[read.tensor], subscripts, read.dtype)

    def _anywhere(self, read: Read) -> Expr:
        first, second = self._positions(read.tensor)
        row, column = self.rows.number(read.args[first]), self.columns.number(read.args[second])
        return self._at(read, row * self.width + column, column // self.width)

    def algorithm_after(self) -> Algorithm:
        algorithm = self.algorithm
        copies = [
            replace(x, body=own_read(x), reduction=None) for x in self.stages.values() if self.names[x.name] != x.name
        ]
        others = (*(stage for stage in algorithm.stages if stage.name not in self.stages), *copies)
        readers = [moved(stage, self.stages, algorithm, self._anywhere) for stage in others]
        return with_new_stages(algorithm, [*readers, *map(self._in_lanes, self.stages.values())])

    def _in_lanes(self, stage: Stage) -> Stage:
        width, (first, second) = self.width, self._positions(stage.name)
        row, column, time, lane = stage.axes[first], stage.axes[second], Var(".time"), Var(".lane")
        lanes = ceil_div(self.columns.length, width)
        steps = simplify((self.rows.length + lanes - 1) * width)

        def nearby(read: Read) -> Expr:
            down, across = self._back(stage, read)
            earlier = time - (down * width + across)
            is_own = all_of([at_most(across, time % width), less(time % width, width + across)])
            beside = self._at(read, earlier, lane - (1 if across > 0 else -1))
            return select(simplify(is_own), self._at(read, earlier, lane), beside)

        place = {
            row.name: self.rows.subscript(time // width - lane),
            column.name: self.columns.subscript(lane * width + time % width),
        }
        exists = substitute(all_of([*bounds_of(row), *bounds_of(column)]), place)
        new = only_where(with_indices(moved(stage, self.stages, self.algorithm, nearby), place), exists)
        new = with_indices(new, {time.name: Var(row.name), lane.name: Var(column.name)})
        axes = with_item(
            with_item(stage.axes, first, Range(row.name, ZERO, steps)), second, Range(column.name, ZERO, lanes)
        )
        return settled(replace(new, name=self.names[stage.name], axes=axes, shape=None), self.algorithm)
