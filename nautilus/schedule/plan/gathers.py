"""Reads whose rows are picked by a table, as `K[Table[b, j // 16], j % 16, d]` is, seen as reads of a plain tensor.

The subscripts that depend on the index `j` are *tied*. A cache of such a read has one axis along `j` in their place, so
its readers see an ordinary tile, and only the copy that fills it knows of the table.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nautilus.lang.arith.overflow import unwrapped
from nautilus.lang.arith.simplify import Linear, Ranges, divisor_of, linear
from nautilus.lang.ir.expr import ZERO, Expr, Read, Var, nodes, substitute

_ROW = Var(".row")


@dataclass(frozen=True)
class Gather:
    """How the rows of a tile are found in their tensor."""

    axis: int  # of the tile, along which its rows lie; its other tied axes have one element
    tied: tuple[Expr | None, ...]  # for each axis, its subscript in terms of the row, if it is tied

    def in_tensor(self, subscripts: Sequence[Expr]) -> tuple[Expr, ...]:
        """Turns subscripts that have a row in place of the tied ones into the tensor's own."""
        row = {_ROW.name: subscripts[self.axis]}
        return tuple(own if x is None else substitute(x, row) for own, x in zip(subscripts, self.tied, strict=True))

    def run(self, first: Expr, count: int, ranges: Ranges) -> int:
        """The length of the runs of neighbours in the tensor, such as pages, that `count` rows from `first` form."""
        most = math.gcd(count, divisor_of(first))
        return next(n for n in range(most, 0, -1) if most % n == 0 and self._is_run(n, ranges))

    def _is_run(self, length: int, ranges: Ranges) -> bool:
        step, known = Var(".step"), ranges | {".step": (0, length - 1)}
        for axis, subscript in enumerate(self.tied):
            if subscript is not None and length > 1:
                moved = linear(unwrapped(known.simplify(substitute(subscript, {_ROW.name: _ROW * length + step}))))
                if step.name in (moved - Linear({step: int(axis == self.axis)})).expr.free:
                    return False
        return True


def as_gather(
    read: Read, indices: Mapping[str, Expr], fixed: Collection[str], tables: Collection[str], ranges: Ranges
) -> tuple[Gather, tuple[Expr, ...]] | None:
    """Recognizes a read as a gather of rows. Returns the gather and the read's subscripts in its tile, or None.

    `indices` has the reader's indices in terms of loops, of which the `fixed` ones do not vary inside the tile's site.
    `tables` are the tensors in global memory.
    """

    def varying(subscript: Expr) -> set[str]:
        moving = ranges.simplify(substitute(subscript, indices)).free - {*fixed}
        return {name for name in subscript.free & indices.keys() if indices[name].free & moving}

    lookups = [subscript for subscript in read.args if subscript.tensors]
    rows = {name for subscript in lookups for name in varying(subscript)}
    if len(rows) != 1 or any(not subscript.tensors <= {*tables} for subscript in lookups):
        return None
    (row,) = rows
    tied = [at for at, subscript in enumerate(read.args) if row in varying(subscript)]
    rows_have_width = any(varying(x) for at, x in enumerate(read.args) if at not in tied)
    if not rows_have_width or any(varying(read.args[at]) != rows for at in tied):
        return None
    if all(_has_fixed_base(ranges.simplify(substitute(x, indices)), fixed) for x in lookups):
        return None
    axis = next((at for at in reversed(tied) if _is_direct(row, read.args[at])), tied[0])
    in_loops = [
        ranges.simplify(substitute(x, {**indices, row: _ROW} if at in tied else indices))
        for at, x in enumerate(read.args)
    ]
    gather = Gather(axis, tuple(x if at in tied else None for at, x in enumerate(in_loops)))
    return gather, tuple(indices[row] if at == axis else ZERO if at in tied else x for at, x in enumerate(in_loops))


def _is_direct(index: str, subscript: Expr) -> bool:
    """Whether an index moves a subscript other than through a table."""
    return Var(index) in nodes(subscript, enter=lambda node: not isinstance(node, Read))


def _has_fixed_base(subscript: Expr, fixed: Collection[str]) -> bool:
    """Whether data only shifts a subscript, by the same amount for a whole tile, which is then an ordinary box."""
    return all(atom.free <= {*fixed} for atom in linear(unwrapped(subscript)).terms if atom.tensors)
