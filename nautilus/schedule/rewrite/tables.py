"""Tables: small stages of integers that a rewrite adds, to say which tiles there are and which data each one takes.

They are computed on the GPU before the kernels that they steer, so no launch waits for the host.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from nautilus.errors import Span
from nautilus.lang.arith.simplify import Ranges, linear, simplify
from nautilus.lang.ir.algorithm import Algorithm, Kind, Range, Reduction, Stage
from nautilus.lang.ir.builtins import GUARDS
from nautilus.lang.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    as_expr,
    at_most,
    less,
    maximum,
    minimum,
    product,
    reads,
    rebuild,
    substitute,
)
from nautilus.schedule.names import fresh
from nautilus.schedule.recurrences.forms import carried_stages
from nautilus.schedule.rewrite.computation import (
    Interleaving,
    RowTiles,
    Visits,
    intervals_of,
    regions_of,
    size_ranges,
    tensor_names,
)


@dataclass(frozen=True)
class KernelStage(Stage):
    """A stage that completion gives a kernel of its own."""


@dataclass(frozen=True)
class Table(KernelStage):
    """A stage of integers or bools that gives a cache its base, or a loop its length. It is too small to tune."""

    inverse: RowTiles | None = None  # for a table of each row's slot: the tiles, which lead back to the rows
    is_broken: Expr = FALSE  # if this holds at any of its points, the tables are of no use, and a fallback must run


@dataclass(frozen=True)
class Check(Table):
    """A table that nothing reads. It only says whether a fast way has failed on this data."""


@dataclass(frozen=True)
class CheckedMap(Stage):
    """A map whose values come from a fast way. If one of them is not finite, a fallback computes the call again."""


@dataclass(frozen=True, kw_only=True)
class PlacedStage(Stage):
    """An output whose axes are not those of its tensor. No stage reads it."""

    placed: Interleaving


@dataclass(frozen=True)
class TiledStage(Stage):
    """A stage whose first axis counts tiles of rows. It has room for as many as any data could need."""

    is_used: Expr = TRUE  # whether a tile is needed; nothing reads the results of the others

    @property
    def expressions(self) -> list[Expr]:
        return [*super().expressions, self.is_used]

    def mapped(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(super().mapped(change), is_used=change(self.is_used))


@dataclass(frozen=True)
class SortedStage(Stage):
    """A stage whose last axis has the values of its body in ascending order. Its length is a power of two."""


@dataclass(frozen=True, kw_only=True)
class ListedReduction(Reduction):
    """A reduction with a list of the tiles of terms in which its condition may hold."""

    visits: Visits

    @property
    def expressions(self) -> list[Expr]:
        return [*super().expressions, self.visits.count, self.visits.tile, self.visits.needed]

    def mapped(self, change: Callable[[Expr], Expr]) -> Reduction:
        count, tile, needed = map(change, (self.visits.count, self.visits.tile, self.visits.needed))
        visits = replace(self.visits, count=count, tile=tile, needed=needed)
        return replace(super().mapped(change), visits=visits)  # type: ignore[call-arg]


def is_map(stage: Stage) -> bool:
    """Whether each result is just the stage's body, so that it can be inlined."""
    return stage.reduction is None and not isinstance(stage, SortedStage)


def span_of(name: str, extent: Expr | int) -> Range:
    """The range from 0 up to `extent`."""
    return Range(name, ZERO, simplify(as_expr(extent)))


def between(value: Expr, least: Expr | int, most: Expr | int) -> Expr:
    """Clamps a value to `least` and `most`, both included. If `most` is the smaller, that gives `least`."""
    return maximum(minimum(value, most), least)


def unflattened(number: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The subscripts of an element, from its number in row-major order."""
    quotients = [number // product(extents[position + 1 :]) for position in range(len(extents))]
    return [quotients[0], *(x % extent for x, extent in zip(quotients[1:], extents[1:], strict=True))]


def at(table: Read, *subscripts: Expr | int) -> Read:
    """Another element of the same tensor."""
    return table.with_args(tuple(map(as_expr, subscripts)))


class StageMaker:
    """Collects new stages, each named `prefix_role`. Adding one returns a read of it at its own axes."""

    def __init__(self, algorithm: Algorithm, prefix: str, span: Span | None) -> None:
        self.prefix, self.span, self.made = prefix, span, list[Stage]()
        self.taken = tensor_names(algorithm)
        self.sizes, self.regions = Ranges(size_ranges(algorithm)), regions_of(algorithm)

    def with_safe_reads(self, expr: Expr, indices: Iterable[Range]) -> Expr:
        """Pads each read that may be outside its tensor, for a new stage lacks the conditions that guarded it."""
        own: dict[Expr, Range] = {Var(index.name): index for index in indices}
        known = self.sizes | intervals_of(own.values(), self.sizes)

        def is_inside(subscript: Expr, axis: Range) -> bool:
            form, ends = linear(subscript), (subscript, subscript)
            for index in (own[atom] for atom in form.terms if atom in own):
                rises = form.terms[Var(index.name)] > 0
                first, last = (index.lo, index.hi - 1) if rises else (index.hi - 1, index.lo)
                ends = substitute(ends[0], {index.name: first}), substitute(ends[1], {index.name: last})
            is_linear = all(atom in own or atom.free.isdisjoint(x.name for x in own.values()) for atom in form.terms)
            least, most = ends if is_linear else (subscript, subscript)
            return known.proves(at_most(axis.lo, least)) and known.proves(less(most, axis.hi))

        def rule(old: Expr, new: Expr) -> Expr:
            if isinstance(old, Op) and old.name in GUARDS and not isinstance(new.args[0], Read):
                return new.with_args((new.args[0].args[0], *new.args[1:]))  # it had a guard of its own
            if isinstance(old, Read) and not all(map(is_inside, old.args, self.regions.get(old.tensor, ()))):
                return Op("pad", (new, Const(0, old.dtype)), old.dtype)
            return new

        return rebuild(expr, rule)

    def name(self, wanted: str) -> str:
        self.taken.add(name := fresh(wanted, self.taken))
        return name

    def add(self, stage: Stage) -> Read:
        self.made.append(stage.mapped(self.sizes.simplify))
        return Read(stage.name, tuple(Var(axis.name) for axis in stage.axes), stage.dtype)

    def stage(self, role: str, axes: Sequence[Range], body: Expr, reduction: Reduction | None = None) -> Read:
        """An ordinary stage, which completion may inline or fuse."""
        name = self.name(f"{self.prefix}_{role}")
        return self.add(Stage(name, tuple(axes), body.dtype, body, reduction, span=self.span))

    def kernel(self, role: str, axes: Sequence[Range], body: Expr, reduction: Reduction | None = None) -> Read:
        name = self.name(f"{self.prefix}_{role}")
        return self.add(KernelStage(name, tuple(axes), body.dtype, body, reduction, span=self.span))

    def table(
        self,
        role: str,
        axes: Sequence[Range],
        body: Expr,
        reduction: Reduction | None = None,
        inverse: RowTiles | None = None,
        is_broken: Expr = FALSE,
    ) -> Read:
        name, span = self.name(f"{self.prefix}_{role}"), self.span
        return self.add(
            Table(name, tuple(axes), body.dtype, body, reduction, span=span, inverse=inverse, is_broken=is_broken)
        )

    def count(self, role: str, axes: Sequence[Range], index: Range, where: Expr) -> Read:
        """A table of how many values of an index meet a condition."""
        return self.table(role, axes, ONE, over("sum", index, where=where))


def over(kind: Kind, *indices: Range, where: Expr = TRUE) -> Reduction:
    return Reduction(kind, indices, where, indices)


def sum_before(index: Range, end: Expr) -> Reduction:
    """A sum over the values of an index that are below `end`."""
    return Reduction("sum", (replace(index, hi=end),), TRUE, (index,))


def with_stages(algorithm: Algorithm, stages: Sequence[Stage]) -> Algorithm:
    """The algorithm with these stages, which are put in order. Those that no output needs are left out."""
    by_name, ordered = {stage.name: stage for stage in stages}, dict[str, Stage]()
    position = {name: number for number, name in enumerate(by_name)}
    checks = (name for name, stage in by_name.items() if isinstance(stage, Check))
    waiting = [*checks, *sorted(carried_stages(algorithm)), *(tensor.name for tensor in reversed(algorithm.outputs))]
    while waiting:
        stage = by_name[waiting[-1]]
        sources = {read.tensor for read in reads(*stage.expressions)} & by_name.keys() - ordered.keys()
        if sources:
            waiting += sorted(sources, key=position.__getitem__, reverse=True)
        else:
            ordered[waiting.pop()] = stage
            if isinstance(stage, Table) and (tiles := stage.inverse):  # a map may come to read these in its place
                waiting += sorted({x.tensor for x in reads(*tiles.rows, tiles.is_row, tiles.is_used)} - ordered.keys())
    return replace(algorithm, stages=tuple(ordered.values()))
