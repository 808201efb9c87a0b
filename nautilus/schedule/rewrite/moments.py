"""moments: a mean, and the squared deviations from it, in one pass over memory.

The terms go in parts that a block can read twice. Each part gives its sum, and its squared deviations from its own
mean m. For any centre c, and n terms x of a part,

    sum((x - c) ** 2) = sum((x - m) ** 2) + n * (m - c) ** 2

and nothing in that cancels (Chan, Golub and LeVeque, 1979).
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import Algorithm, Range, Reduction, Stage, needed_stages
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Op, Read, Var, as_int, less, minimum, reads, substitute
from nautilus.lang.sema.types import promote
from nautilus.schedule.names import fresh
from nautilus.schedule.rewrite.computation import body_at, tensor_names


@dataclass(frozen=True)
class Moments:
    """A sum or a mean of `(sample - centre) ** 2`, whose centre comes from a sum or a mean of the same samples."""

    second: Stage
    first: Stage
    centre: Expr  # in the indices of the second
    names: Mapping[str, str]  # for each index of the first, that of the second

    @property
    def sample(self) -> Expr:
        """A term of the first, in the indices of the second."""
        return substitute(self.first.body, {own: Var(its) for own, its in self.names.items()})

    @property
    def lengths(self) -> dict[str, int]:
        """The length of each index of the terms."""
        return _lengths(self.second) or {}


def _lengths(stage: Stage) -> dict[str, int] | None:
    """The lengths of the terms' indices, if the stage is a sum or a mean of floats over a box of known size."""
    reduction = stage.reduction
    if reduction is None or reduction.kind not in ("sum", "mean") or not stage.body.dtype.is_float:
        return None
    lengths = {index.name: as_int(index.hi) or 0 for index in reduction.ranges if index.lo is ZERO}
    is_box = reduction.where is TRUE and len(lengths) == len(reduction.ranges) and min(lengths.values()) > 0
    return lengths if is_box else None


def _peeled(expr: Expr, stages: Mapping[str, Stage]) -> Expr:
    """Looks through plain reads of maps, and conversions that change no value, to the expression behind them."""
    match expr:
        case Read(name, subscripts) if (stage := stages.get(name)) and not (stage.reduction or stage.rounded):
            is_plain = all(isinstance(subscript, Var) for subscript in subscripts)
            return _peeled(body_at(stage, subscripts), stages) if is_plain else expr
        case Op("promote" | "cast", (inner,)) if inner.dtype.carrier == expr.dtype:
            return _peeled(inner, stages)
    return expr


def _reductions_behind(expr: Expr, stages: Mapping[str, Stage], depth: int = 3) -> Iterator[Read]:
    """The reads of reductions in an expression, or within a few maps of it."""
    for read in reads(_peeled(expr, stages)):
        if read.tensor in stages and stages[read.tensor].reduction:
            yield read
        elif depth and read is not expr:
            yield from _reductions_behind(read, stages, depth - 1)


def moments_of(stage: Stage, stages: Mapping[str, Stage]) -> Moments | None:
    """Recognizes a stage as a variance, and pairs it with its mean; None for any other stage."""
    lengths = _lengths(stage)
    match _peeled(stage.body, stages) if lengths else None:
        case Op("mul", (a, b)) if (
            a is b and isinstance(deviation := _peeled(a, stages), Op) and deviation.name == "sub"
        ):
            sample, centre = deviation.args
        case _:
            return None
    if not centre.free.isdisjoint(lengths or ()) or centre.dtype.carrier != stage.body.dtype.carrier:
        return None
    found = (_with_first(read, stage, centre, stages) for read in _reductions_behind(centre, stages))
    return next((x for x in found if x and _peeled(x.sample, stages) is _peeled(sample, stages)), None)


def _with_first(read: Read, second: Stage, centre: Expr, stages: Mapping[str, Stage]) -> Moments | None:
    """Pairs a stage with a sum or a mean that it reads, if both have the same results and as many terms."""
    first, axes = stages[read.tensor], {Var(axis.name): axis for axis in second.axes}
    ours, theirs = _lengths(second) or {}, _lengths(first) or {}
    if [*ours.values()] != [*theirs.values()] or len(read.args) != len(axes) or {*read.args} != {*axes}:
        return None
    pairs = [(own, axes[Var(min(subscript.free))]) for own, subscript in zip(first.axes, read.args, strict=True)]
    if any((a.lo, a.hi) != (b.lo, b.hi) for a, b in pairs) or first.body.dtype.carrier != second.body.dtype.carrier:
        return None
    return Moments(second, first, centre, {a.name: b.name for a, b in pairs} | dict(zip(theirs, ours, strict=True)))


def spread_name(second: str, taken: Collection[str]) -> str:
    """The name of the map that has the variance of each part."""
    return fresh(f"{second}_spread", taken)


def in_one_pass(algorithm: Algorithm, moments: Moments, size: int, indices: Sequence[str]) -> Algorithm:
    """Rewrites a mean and a variance by parts. A part has `size` values of the first index, and one of each other."""
    made = _Parts(moments, size, indices, tensor_names(algorithm)).stages()
    stages = [new for stage in algorithm.stages for new in made.get(stage.name, [stage])]
    return replace(algorithm, stages=needed_stages(stages, algorithm.outputs))


class _Parts:
    """Makes the stages that take the places of both moments."""

    def __init__(self, moments: Moments, size: int, indices: Sequence[str], taken: Collection[str]) -> None:
        self.moments, self.taken, self.dtype = moments, taken, moments.second.body.dtype
        lengths, cut = moments.lengths, indices[0]
        sizes = dict.fromkeys(indices, 1) | {cut: min(size, lengths[cut])}
        names = {*lengths, *moments.names, *moments.names.values()}
        parts = {x: Range(fresh(f"{x}_part", names), ZERO, Const(-(-lengths[x] // sizes[x]))) for x in reversed(sizes)}
        self.parts = tuple(parts.values())
        terms = tuple(Range(x, ZERO, Const(sizes.get(x, n))) for x, n in lengths.items() if x not in indices[1:])
        places = {x: Var(part.name) for x, part in parts.items()} | {cut: Var(parts[cut].name) * sizes[cut] + Var(cut)}
        known = Ranges({x.name: (0, (as_int(x.hi) or 1) - 1) for x in (*self.parts, *terms)})
        self.sample = known.simplify(substitute(moments.sample, places))
        self.within = Reduction("sum", terms, known.simplify(less(places[cut], lengths[cut])), terms)
        left = minimum(Const(lengths[cut]) - Var(parts[cut].name) * sizes[cut], sizes[cut])
        others = math.prod(n for x, n in lengths.items() if x not in sizes)
        self.count = promote(known.simplify(left * others), self.dtype)  # of the terms in a part

    def _op(self, name: str, a: Expr, b: Expr) -> Expr:
        return Op(name, (a, b), self.dtype)

    def _squared(self, a: Expr, b: Expr) -> Expr:
        return self._op("mul", self._op("sub", a, b), self._op("sub", a, b))

    def _of_parts(self, name: str, body: Expr, reduction: Reduction | None = None) -> tuple[Stage, Expr]:
        """A stage with a result for each part, and a read of it."""
        second = self.moments.second
        stage = Stage(name, (*self.parts, *second.axes), self.dtype, body, reduction, span=second.span)
        return stage, Read(name, tuple(Var(axis.name) for axis in stage.axes), self.dtype)

    def _merged(self, old: Stage, term: Expr) -> list[Stage]:
        """The sum of a term over all parts, and the map that makes an old stage's result of it."""
        assert old.reduction is not None
        name, dtype = fresh(f"{old.name}_total", self.taken), old.body.dtype
        total = Stage(name, old.axes, self.dtype, term, Reduction("sum", self.parts, TRUE, self.parts), span=old.span)
        value: Expr = Read(name, tuple(Var(axis.name) for axis in old.axes), self.dtype)
        if old.reduction.kind == "mean":
            value = Op("div", (value, Const(math.prod(self.moments.lengths.values()), dtype)), dtype)
        return [total, replace(old, body=value, reduction=None)]

    def stages(self) -> dict[str, list[Stage]]:
        """The stages that replace each of the two."""
        moments, name = self.moments, self.moments.second.name
        sums, total = self._of_parts(fresh(f"{name}_sums", self.taken), self.sample, self.within)
        mean = self._op("div", total, self.count)
        squares, square = self._of_parts(
            fresh(f"{name}_squares", self.taken), self._squared(self.sample, mean), self.within
        )
        spreads, spread = self._of_parts(spread_name(name, self.taken), self._op("div", square, self.count))
        deviations = self._op("mul", self._op("add", spread, self._squared(mean, moments.centre)), self.count)
        in_first = substitute(total, {moments.names[axis.name]: Var(axis.name) for axis in moments.first.axes})
        return {
            moments.first.name: [sums, *self._merged(moments.first, in_first)],
            name: [squares, spreads, *self._merged(moments.second, deviations)],
        }
