"""Computes the stages of a cycle a step at a time, and checks that each read finds its element already computed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from heapq import merge
from typing import Any

import numpy as np

from nautilus.errors import CompilerBug
from nautilus.lang.arith.dependences import cycles, dependences, distance
from nautilus.lang.arith.ordering import shared_axes, sweep_of
from nautilus.lang.ir.algorithm import Algorithm, Range, Reduction, Stage, Written
from nautilus.lang.ir.dtypes import BOOL, I64
from nautilus.lang.ir.evaluate import Array
from nautilus.lang.ir.expr import (
    FALSE,
    Const,
    Expr,
    Op,
    Var,
    all_of,
    at_most,
    equal,
    less,
    nodes,
    rebuild,
    rewrite,
    substitute,
)
from nautilus.lang.ir.limits import MAX_EXTENT
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.reference.grids import (
    EvaluateAt,
    Grid,
    Interval,
    blocks,
    coordinates,
    interval,
    overlap,
    shape_of,
    volume,
    window,
)
from nautilus.lang.reference.reductions import reduce_box
from nautilus.lang.sema.guards import conditional_reads

Stamp = Sequence[Expr]  # of an element: elements are computed in the lexicographic order of their stamps
Reach = tuple[Mapping[str, str], int, int]  # an axis as each stage calls it, and how far back and ahead one read goes
Store = Callable[[Written, Array], Array]  # turns computed values into those that readers see

_POINT = "#point"  # the index of the points of one step, which stands for the axes that its stamp uses
_MOST_KEPT = 2**25  # elements of the operands of one reduction that are kept from step to step
_SMALL_STEP = 4096  # elements, below which a step's time goes to the interpreter and not to arithmetic


@dataclass(frozen=True)
class Cycle:
    """Stages that read each other as they were written. The compiler may have found some of those reads dead."""

    names: tuple[str, ...]
    stamps: Mapping[str, Stamp]  # of those that are needed
    reaches: Sequence[Reach]

    @staticmethod
    def of(names: tuple[str, ...], algorithm: Algorithm) -> "Cycle":
        stages = [stage for stage in algorithm.stages if stage.name in names]
        stamps: dict[str, Stamp] = {stage.name: [Const(place)] for place, stage in enumerate(stages)}
        found = cycles(stages)
        for cycle in found:
            sweep, (place,) = sweep_of(cycle), stamps[cycle[0].name]
            for name in sweep.leaves:
                stamps[name] = [place, *(part for time, at in sweep.around(name) for part in (time, Const(at)))]
        is_whole = len(found) == 1 and len(found[0]) == len(stages)
        return Cycle(names, stamps, list(_reaches(stages)) if is_whole else ())

    def boxes(
        self, needed: Mapping[str, Grid], regions: Mapping[str, Grid], sizes: Mapping[str, Interval]
    ) -> dict[str, Grid]:
        """Returns the box to compute of each stage: its region, as far as chains of reads reach from what is needed.

        A chain is no longer than the number of steps. Elements that read beyond the box are on no such chain.
        """
        boxes = {name: dict(regions[name]) for name in self.stamps}
        steps = 0
        for name, stamp in self.stamps.items():
            indices = {**sizes, **{axis: (span.start, span.stop - 1) for axis, span in regions[name].items()}}
            steps += math.prod(max(0, hi - lo + 1) for lo, hi in (interval(part, indices) for part in stamp))
        for axes, before, after in self.reaches:
            spans = [box[axes[name]] for name, box in needed.items()]
            span = range(min(x.start for x in spans) - steps * before, max(x.stop for x in spans) + steps * after)
            for name, axis in axes.items():
                boxes[name] |= overlap({axis: span}, boxes[name])
        return {name: box for name, box in boxes.items() if volume(box)}


def _reaches(cycle: Sequence[Stage]) -> Iterator[Reach]:
    for axes in shared_axes(cycle):
        spans = [distance(read, Var(axes[read.reader]), Var(axes[read.source])) for read in dependences(cycle)]
        before = max(MAX_EXTENT if most is None else most for _, most in spans)
        after = max(MAX_EXTENT if least is None else -least for least, _ in spans)
        yield axes, max(before, 0), max(after, 0)


class Stepper:
    """Computes one stage of a cycle into `array`, which covers `box`, a step at a time."""

    def __init__(
        self, stage: Written, stamp: Stamp, box: Grid, array: Array, at: EvaluateAt, cycle: frozenset[str]
    ) -> None:
        self.stage, self._box, self._array, self._at = stage, box, array, at
        self._cycle, self._kept = cycle, dict[object, Array]()
        self._timed = [axis for axis in box if any(axis in part.free for part in stamp)]
        self._rest = {axis: span for axis, span in box.items() if axis not in self._timed}
        grid = {axis: box[axis] for axis in self._timed}
        values = coordinates(grid)
        stamps = np.stack([np.broadcast_to(at(part, values), shape_of(grid)).ravel() for part in stamp])
        order = np.lexsort(stamps[::-1])
        stamps = stamps[:, order]
        starts = np.flatnonzero(np.concatenate([[True], (stamps[:, 1:] != stamps[:, :-1]).any(0)]))
        self._stamps, self._starts = stamps[:, starts], [*starts.tolist(), len(order)]
        self._offsets = np.unravel_index(order, shape_of(grid)) if grid else ()
        self._by_step = self._timed_first(array)
        self._others = {axis: x[None] for axis, x in coordinates(self._rest).items()}
        self._body, self._ahead = stage.body, dict[str, Array]()
        if not stage.reduction and volume(box) < _SMALL_STEP * len(starts):
            self._body = self._hoisted(stage.body)

    def _timed_first(self, array: Array) -> Array:
        places = [list(self._box).index(axis) for axis in (*self._timed, *self._rest)]
        return array.transpose(places) if self._timed else array[None]

    def _hoisted(self, body: Expr) -> Expr:
        """Computes each part of the body that reads nothing of the cycle for all steps at once, and names it."""
        values, names, cycle = coordinates(self._box), dict[Expr, Expr](), self._cycle
        for node in nodes(body, enter=lambda node: not cycle.isdisjoint(node.tensors)):
            for part in (arg for arg in node.args if arg.args and cycle.isdisjoint(arg.tensors) and arg not in names):
                name = f"#{len(names)}"
                names[part] = Var(name, part.dtype)
                found = np.array(self._at(part, values), copy=None, ndmin=len(self._box))
                lengths = [
                    len(x) if axis in self._timed else n
                    for (axis, x), n in zip(self._box.items(), found.shape, strict=True)
                ]
                self._ahead[name] = self._timed_first(np.broadcast_to(found, lengths))
        return rebuild(body, lambda old, new: names.get(old, new))

    def steps(self) -> Iterator[tuple[list[int], int, "Stepper"]]:
        """Yields the stamp and the number of each step, in order."""
        return ((stamp, number, self) for number, stamp in enumerate(self._stamps.T.tolist()))

    def compute(self, number: int, store: Store) -> None:
        """Computes the elements of one step."""
        start, stop = self._starts[number : number + 2]
        if stop - start == 1 and not self._ahead:
            moment = {x: self._box[x][at[start] :][:1] for x, at in zip(self._timed, self._offsets, strict=True)}
            self._compute_box({**self._box, **moment}, store)
            return
        offsets = tuple([at[start:stop] for at in self._offsets])
        points = {x: at + self._box[x].start for x, at in zip(self._timed, offsets, strict=True)}
        if self.stage.reduction:
            values = self._reduced(self.stage.reduction, points, stop - start)
        else:
            shape = (-1, *[1] * len(self._rest))
            known = {name: array[offsets] for name, array in self._ahead.items()}
            values = self._at(
                self._body, {**self._others, **known, **{x: at.reshape(shape) for x, at in points.items()}}
            )
        self._by_step[offsets or ...] = store(self.stage, values)

    def _compute_box(self, box: Grid, store: Store) -> None:
        stage = self.stage
        if stage.reduction:
            self._array[window(box, self._box)] = store(
                stage, reduce_box(self._kept_at, stage.body, stage.reduction, box)
            )
            return
        for part in blocks(box):
            self._array[window(part, self._box)] = store(stage, self._at(stage.body, coordinates(part)))

    def _kept_at(self, expr: Expr, indices: Mapping[str, Any]) -> Array:
        """Evaluates an expression, and keeps it if it is the same at every step, as the weights of a cell are."""
        if not expr.tensors or not self._cycle.isdisjoint(expr.tensors) or not expr.free.isdisjoint(self._timed):
            return self._at(expr, indices)
        values = [np.asarray(indices[name]) for name in sorted(expr.free & indices.keys())]
        key = expr, *((x.shape, x.tobytes()) for x in values)
        if key in self._kept:
            return self._kept[key]
        found = self._at(expr, indices)
        if found.size + sum(x.size for x in self._kept.values()) <= _MOST_KEPT:
            self._kept[key] = found
        return found

    def _reduced(self, reduction: Reduction, points: Mapping[str, Array], count: int) -> Array:
        """Reduces at a list of points. Each of their axes becomes a function of one index that runs along the list."""
        marks: dict[str, Expr] = {axis: Op("along", (Var(axis), Var(_POINT)), I64) for axis in points}

        def at(expr: Expr, indices: Mapping[str, Any]) -> Array:
            known = {axis: values[indices[_POINT]] for axis, values in points.items() if _POINT in indices}
            return self._at(_unmarked(expr), {**indices, **known})

        mark = partial(substitute, values=marks)
        return reduce_box(at, mark(self.stage.body), reduction.mapped(mark), {_POINT: range(count), **self._rest})


@lru_cache(maxsize=256)
def _unmarked(expr: Expr) -> Expr:
    return rewrite(expr, lambda node: node.args[0] if isinstance(node, Op) and node.name == "along" else node)


def run_steps(steppers: Sequence[Stepper], store: Store) -> None:
    """Computes all the steps of a cycle's stages."""
    with np.errstate(all="ignore"):
        for _, number, stepper in merge(*(stepper.steps() for stepper in steppers), key=lambda step: step[0]):
            stepper.compute(number, store)


def check_order(
    stages: Mapping[str, Written], stamps: Mapping[str, Stamp], boxes: Mapping[str, Grid], at: EvaluateAt
) -> None:
    """Raises a CompilerBug if any element read one whose step was not before its own.

    It compares the stamps at every read that is reached, by evaluating them, and so relies on no proof.
    """
    for name, box in boxes.items():
        stage = stages[name]
        for access in conditional_reads(stage.body, stage.reduction):
            source = access.read.tensor
            if source not in boxes:
                continue
            element = dict(zip(stages[source].axes, access.read.args, strict=True))
            is_late = Op("not", (_precedes([substitute(x, element) for x in stamps[source]], stamps[name]),), BOOL)
            inside = [bound for x, span in boxes[source].items() for bound in _within(element[x], span)]
            loops = stage.reduction.ranges if stage.reduction else ()
            is_read_early = all_of([*access.conditions, *inside, is_late])
            # Most reads are in order whatever their conditions, which is quick to see along the few axes that matter.
            if _anywhere(is_late, loops, box, at) and _anywhere(is_read_early, loops, box, at):
                raise CompilerBug(f"{name} reads {print_expr(access.read)} before that is computed")


def _within(subscript: Expr, span: range) -> tuple[Expr, Expr]:
    return at_most(span.start, subscript), less(subscript, span.stop)


def _precedes(first: Stamp, second: Stamp) -> Expr:
    found: Expr = FALSE
    for a, b in reversed(list(zip(first, second, strict=False))):
        found = Op("or", (less(a, b), all_of([equal(a, b), found])), BOOL)
    return found


def _anywhere(condition: Expr, loops: Sequence[Range], box: Grid, at: EvaluateAt) -> bool:
    """Whether a condition holds at some point of a box and of the loops inside it."""
    used, needed = set(condition.free), list[Range]()
    for loop in reversed(loops):
        if loop.name in used:
            used |= loop.lo.free | loop.hi.free
            needed.insert(0, loop)
    for part in blocks({axis: span for axis, span in box.items() if axis in used}):
        found = (
            reduce_box(at, condition, Reduction("any", tuple(needed)), part)
            if needed
            else at(condition, coordinates(part))
        )
        if found.any():
            return True
    return False
