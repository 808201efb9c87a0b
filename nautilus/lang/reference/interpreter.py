"""The reference's interpreter. It computes the outputs a box at a time, and of each stage only the box that they need.

It runs the stages as they were written, before any simplification. The compiler's regions serve only to cut a box that
intervals make far too large, and a read outside a box gives a value that will be noticed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nautilus.errors import ArgumentError, FailedAssertion, suggest
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import Algorithm, Patch, Range, Stage, Tensor, Written
from nautilus.lang.ir.dtypes import BOOL, F32
from nautilus.lang.ir.evaluate import Array, carried, cast_array, evaluate
from nautilus.lang.ir.expr import Expr, Op, Read, Var, reads, rebuild, substitute
from nautilus.lang.ir.graphs import components, is_cycle
from nautilus.lang.reference.grids import (
    Grid,
    Interval,
    blocks,
    coordinates,
    halves,
    interval,
    overlap,
    shape_of,
    volume,
    window,
)
from nautilus.lang.reference.patches import flat_targets, patched
from nautilus.lang.reference.recurrences import Cycle, Stepper, check_order, run_steps
from nautilus.lang.reference.reductions import reduce_box
from nautilus.lang.sema.guards import guarded_reads, spelt_out

_SMALL_INPUTS = 1 << 24  # elements of inputs, up to which a whole output costs less than many single points
_MOST_IN_MEMORY = 2**24  # elements of stages in memory at once, wherever cutting the output can achieve that
_SLACK, _HALO = 1.125, 8  # a box may be this much longer than the region: as a factor, and then in elements
_MOST_WRITTEN_OUT = 4096  # reads; a chain of stencils would take exponential work
_WORTH_HALVING = 0.8  # a box is cut only if a half needs less than this share of the memory
_POINT_COST = 64  # of a single point, in elements of a whole output, if the inputs are small
_POINT_COST_OF_LARGE = 2  # and if they are not
_POISON = 0x5A5A5A5A5A5A5A5A  # what an integer stage has outside its box, as far as its type holds it


def reference(
    algorithm: Algorithm,
    inputs: Mapping[str, ArrayLike],
    scalars: Mapping[str, Any] | None = None,
    wide: bool = True,
    found: Mapping[str, ArrayLike] | None = None,
) -> dict[str, Array]:
    """Computes each output. Floats are in float64, not yet rounded to their declared type; others have their own.

    `scalars` also holds any dynamic size that the inputs' shapes do not show. Without `wide`, floats are computed in
    their carrier types, which shows how much precision the formula itself loses. Where an update has several values
    for one element, the last wins; or the one that is nearest to what another computation has `found`.
    """
    interpreter = _Interpreter(algorithm, inputs, scalars or {}, wide)
    return {x.name: interpreter.output(x.name, None, (found or {}).get(x.name)) for x in algorithm.outputs}


def check_assertions(
    algorithm: Algorithm, inputs: Mapping[str, ArrayLike], scalars: Mapping[str, Any] | None = None
) -> None:
    """Raises the message of the first assertion that is false."""
    for assertion in algorithm.assertions:
        outcome, stage = Tensor(assertion.name, BOOL, ()), Stage(assertion.name, (), BOOL, assertion.condition)
        if not reference(replace(algorithm, outputs=(outcome,), stages=(stage,)), inputs, scalars)[outcome.name]:
            raise FailedAssertion(assertion.message)


def reference_at(
    algorithm: Algorithm,
    inputs: Mapping[str, ArrayLike],
    points: Mapping[str, ArrayLike],
    scalars: Mapping[str, Any] | None = None,
    wide: bool = True,
    found: Mapping[str, ArrayLike] | None = None,
) -> dict[str, Array]:
    """Computes outputs as `reference` does, but only at chosen points.

    For each output that it names, `points` has an array with one row of subscripts for each point.
    """
    interpreter = _Interpreter(algorithm, inputs, scalars or {}, wide)
    names = [output.name for output in algorithm.outputs]
    for name in points.keys() - names:
        raise ArgumentError(f"{algorithm.name} has no output {name}", hint=suggest(name, names))
    return {x: interpreter.output(x, np.asarray(rows, np.int64), (found or {}).get(x)) for x, rows in points.items()}


def patched_points(
    algorithm: Algorithm, inputs: Mapping[str, ArrayLike], output: str, scalars: Mapping[str, Any] | None = None
) -> Array:
    """Lists the elements that an update with subscripts on the left writes, as rows of subscripts."""
    patch, shape = algorithm.patch_of(output), np.shape(inputs[algorithm.updates[output]])
    assert patch is not None
    subscripts = np.broadcast_arrays(*_Interpreter(algorithm, inputs, scalars or {}, True).subscripts(patch))
    rows = np.stack([subscript.reshape(-1) for subscript in subscripts], -1)
    return np.asarray(rows[((rows >= 0) & (rows < shape)).all(-1)])


class _Interpreter:
    """Runs one algorithm on one set of inputs. It keeps the latest box of each stage in memory."""

    def __init__(
        self, algorithm: Algorithm, inputs: Mapping[str, ArrayLike], scalars: Mapping[str, Any], wide: bool
    ) -> None:
        self._algorithm, self._wide, self._written_out = algorithm, wide, 0
        self._arrays, self._values = _arguments(algorithm, inputs, scalars)
        self._starts: dict[str, tuple[int, ...]] = {name: (0,) * array.ndim for name, array in self._arrays.items()}
        integers = (*algorithm.dynamic, *(scalar.name for scalar in algorithm.scalars if scalar.dtype.is_integer))
        self._integers: dict[str, Interval] = {name: (int(self._values[name]),) * 2 for name in integers}
        shapes = {stage.name: stage.shape for stage in algorithm.written if stage.shape is not None}
        shapes |= {tensor.name: tensor.shape for tensor in algorithm.inputs}
        written = {stage.name: stage for stage in algorithm.written}
        graph = {name: stage.tensors for name, stage in written.items()}
        groups = components(graph)
        cycles = [Cycle.of(group, algorithm) for group in groups if is_cycle(graph, group)]
        self._cycles = {name: cycle for cycle in cycles for name in cycle.names}
        self._stages: dict[str, Written] = {}
        for name in (name for group in groups for name in group):
            self._stages[name] = written[name].mapped(lambda expr: spelt_out(self._gathered(expr), shapes))
        self._regions = {s.name: {axis.name: self._span(axis) for axis in s.axes} for s in algorithm.stages}
        self._reads = {name: self._stage_reads(stage) for name, stage in self._stages.items()}
        self._boxes: dict[str, Grid] = {}  # of the stages that are held

    def _gathered(self, expr: Expr) -> Expr:
        """Inlines each map that is read at a subscript from data, since no box would hold such reads."""
        guarded = guarded_reads(expr)

        def rule(old: Expr, new: Expr) -> Expr:
            stage = self._stages.get(old.tensor) if isinstance(old, Read) and old not in guarded else None
            if stage is None or stage.reduction or stage.rounded or stage.name in self._cycles:
                return new
            if not any(at.tensors for at in new.args):
                return new
            body = substitute(stage.body, dict(zip(stage.axes, new.args, strict=True)))
            self._written_out += 1
            return self._gathered(body) if self._written_out < _MOST_WRITTEN_OUT else new

        return rebuild(expr, rule)

    def _span(self, range_: Range) -> range:
        return range(int(self._at(range_.lo, {})), int(self._at(range_.hi, {})))

    def _stage_reads(self, stage: Written) -> list[Read]:
        return [read for read in reads(*stage.expressions) if read.tensor in self._stages]

    def _at(self, expr: Expr, indices: Mapping[str, Any]) -> Array:
        return evaluate(expr, {**self._values, **indices}, self._read, self._wide)

    def _read(self, tensor: str, subscripts: Sequence[Array]) -> ArrayLike:
        array = self._arrays.get(tensor)
        if array is None or not array.size:
            return self._outside(tensor)
        offsets = [subscript - start for subscript, start in zip(subscripts, self._starts[tensor], strict=True)]
        inside = [np.minimum(np.maximum(offset, 0), n - 1) for offset, n in zip(offsets, array.shape, strict=True)]
        found: Array = array[tuple(inside)]
        for strays in (offset != nearest for offset, nearest in zip(offsets, inside, strict=True)):
            if strays.any():
                found = np.where(strays, self._outside(tensor).astype(array.dtype), found)
        return found

    def _outside(self, tensor: str) -> Array:
        """Returns what a read outside a box gives. For a stage it is a value that will be noticed."""
        if tensor not in self._stages:
            return np.array(0)
        return np.array(np.nan if self._stages[tensor].dtype.is_float else _POISON)

    def output(self, name: str, rows: Array | None, found: ArrayLike | None) -> Array:
        """Computes an output: all of it, or at the points that the rows give."""
        patch = self._algorithm.patch_of(name)
        if patch is None:
            return self.whole(name) if rows is None else self.points(name, rows)
        old, values, places = self._arrays[self._algorithm.updates[name]], self.whole(name), None
        targets, values = flat_targets(self.subscripts(patch), values, old.shape)
        if rows is not None:
            rows = _checked_rows(name, rows, old.shape)
            places = rows @ np.array([math.prod(old.shape[at + 1 :]) for at in range(old.ndim)], np.int64)
            old = np.broadcast_to(old[tuple(rows.T)], len(rows))
        old = np.array(old, values.dtype, order="C")
        is_comparable = found is not None and np.shape(found) == old.shape
        return patched(old, places, targets, values, np.asarray(found) if is_comparable else None)

    def subscripts(self, patch: Patch) -> list[ArrayLike]:
        """Computes the subscripts of all of a patch's values."""
        region = self._regions[patch.name]
        if not volume(region):
            return [np.zeros(shape_of(region), np.int64) for _ in patch.written]
        indices, subscripts = coordinates(region), list[ArrayLike]()
        for subscript in patch.written:
            box = {axis: span for axis, span in region.items() if axis in subscript.free}
            if isinstance(subscript, Read):
                places = self._execute(subscript.tensor, box, self._plan(subscript.tensor, box))
                subscripts.append(places[tuple(indices[axis] for axis in box)])
            else:
                subscripts.append(self._at(subscript, indices))
        return subscripts

    def whole(self, name: str) -> Array:
        """Computes a whole output, in as many boxes as memory needs."""
        region = self._regions[name]
        result = self._finished(name, np.zeros(shape_of(region), self._stages[name].dtype.numpy))
        stack: list[Grid] = [region] if volume(region) else []
        while stack:
            box = stack.pop()
            plan = self._plan(name, box)
            if cut := self._cut(name, box, _footprint(plan)):
                stack.extend(reversed(halves(box, cut)))
            else:
                result[window(box, region)] = self._execute(name, box, plan)
        return result

    def _cut(self, name: str, box: Grid, footprint: int) -> str | None:
        """Picks the axis along which halving the box saves most memory, if memory is short and it saves enough."""
        if footprint <= _MOST_IN_MEMORY:
            return None
        footprints = {axis: _footprint(self._plan(name, halves(box, axis)[1])) for axis in box if len(box[axis]) > 1}
        best = min(footprints, key=footprints.__getitem__, default=None)
        return best if best and footprints[best] < _WORTH_HALVING * footprint else None

    def points(self, name: str, rows: Array) -> Array:
        """Computes an output at the points that the rows give."""
        region = self._regions[name]
        rows = _checked_rows(name, rows, shape_of(region))
        has_small_inputs = sum(array.size for array in self._arrays.values()) <= _SMALL_INPUTS
        if (_POINT_COST if has_small_inputs else _POINT_COST_OF_LARGE) * len(rows) >= volume(region):
            return np.broadcast_to(self.whole(name)[tuple(rows.T)], len(rows)).copy()
        result = self._finished(name, np.zeros(len(rows), self._stages[name].dtype.numpy))
        boxes = [{axis: range(at, at + 1) for axis, at in zip(region, row, strict=True)} for row in rows.tolist()]
        order = np.lexsort(rows.T[::-1]).tolist()  # neighbours can reuse the stages that are held
        if self._cycles:
            order.sort(key=lambda place: self._sweep_order(name, boxes[place]))
        for place in order:
            result[place] = self._execute(name, boxes[place], self._plan(name, boxes[place])).item()
        return result

    def _sweep_order(self, name: str, box: Grid) -> list[list[int]]:
        """Returns a key that sorts boxes which need the same run of a recurrence together, the longest run first."""
        spans = [span for key, own in self._plan(name, box).items() if key in self._cycles for span in own.values()]
        return [[span.start + span.stop for span in spans if len(span) == 1], [-len(span) for span in spans]]

    def _plan(self, output: str, box: Grid) -> dict[str, Grid]:
        """Returns the box to compute of each stage that is not already in memory, consumers first."""
        wanted, plan = {output: box}, dict[str, Grid]()
        if output in self._cycles:  # it is computed once more, even if its cycle is held
            self._want_sources(output, box, wanted)
        for name in reversed(self._stages):
            if cycle := self._cycles.get(name):
                boxes = self._cycle_plan(cycle, wanted) if name == cycle.names[-1] else {}
            elif name in wanted and (name == output or not _contains(self._boxes.get(name), wanted[name])):
                boxes = {name: wanted[name]}
            else:
                continue
            plan |= boxes
            for reader, own in boxes.items():
                self._want_sources(reader, own, wanted)
        return plan

    def _cycle_plan(self, cycle: Cycle, wanted: Mapping[str, Grid]) -> dict[str, Grid]:
        """Returns the boxes of a cycle's stages, or none if all that is wanted of them is in memory."""
        needed = {name: overlap(wanted[name], self._regions[name]) for name in cycle.stamps if name in wanted}
        needed = {name: box for name, box in needed.items() if volume(box)}
        if all(_contains(self._boxes.get(name), box) for name, box in needed.items()):
            return {}
        return cycle.boxes(needed, self._regions, self._integers)

    def _want_sources(self, name: str, box: Grid, wanted: dict[str, Grid]) -> None:
        """Widens the wanted boxes to hold all that a box of a stage reads."""
        indices = self._intervals(self._stages[name], box)
        for read in self._reads[name]:
            axes, old = self._stages[read.tensor].axes, wanted.get(read.tensor)
            ends = {axis: interval(subscript, indices) for axis, subscript in zip(axes, read.args, strict=True)}
            if old:
                ends = {a: (min(lo, old[a].start), max(hi, old[a].stop - 1)) for a, (lo, hi) in ends.items()}
            new = {axis: _affordable(ends[axis], self._region_of(read.tensor, axis)) for axis in axes}
            if volume(new):
                wanted[read.tensor] = new

    def _region_of(self, name: str, axis: str) -> range:
        """Returns a stage's region along one axis; for a table, all of it.

        A stage that the compiler merged with another, or found unread, has none: the span of all regions stands in.
        """
        if name in self._regions:
            return self._regions[name][axis]
        match self._stages[name].body:
            case Op("lookup", (_, *entries)):
                return range(len(entries))
        spans = [span for region in self._regions.values() for span in region.values()]
        return range(min((span.start for span in spans), default=0), max((span.stop for span in spans), default=0))

    def _intervals(self, stage: Written, box: Grid) -> dict[str, Interval]:
        found = {**self._integers, **{name: (span.start, span.stop - 1) for name, span in box.items()}}
        for loop in stage.reduction.ranges if stage.reduction else ():
            lo, hi = interval(loop.lo, found)[0], interval(loop.hi, found)[1]
            found[loop.name] = lo, max(lo, hi - 1)
        return found

    def _execute(self, output: str, box: Grid, plan: Mapping[str, Grid]) -> Array:
        done: set[str] = set()
        for name in reversed(list(plan)):
            if name in self._cycles and name not in done:
                done.update(self._cycles[name].names)
                self._recur(self._cycles[name], plan)
            elif name not in done and name != output:
                stage = self._stages[name]
                self._arrays.pop(name, None)
                self._hold(name, plan[name], _as_read(stage, self._compute(stage, plan[name])))
        # An output that is in a cycle is computed once more from what it reads, since it is held rounded.
        return self._finished(output, self._compute(self._stages[output], box))

    def _hold(self, name: str, box: Grid, values: Array) -> None:
        self._arrays[name], self._boxes[name] = values, box
        self._starts[name] = tuple(span.start for span in box.values())

    def _recur(self, cycle: Cycle, plan: Mapping[str, Grid]) -> None:
        """Computes the stages of a cycle over their boxes, and holds them."""
        boxes, steppers = {name: plan[name] for name in cycle.names if name in plan}, []
        for name, box in boxes.items():
            stage = self._stages[name]
            self._arrays.pop(name, None)
            self._hold(name, box, np.full(shape_of(box), carried(self._outside(name), stage.dtype, self._wide)))
            steppers.append(
                Stepper(stage, cycle.stamps[name], box, self._arrays[name], self._at, frozenset(cycle.names))
            )
        run_steps(steppers, _as_read)
        check_order(self._stages, cycle.stamps, boxes, self._at)

    def _compute(self, stage: Written, box: Grid) -> Array:
        if stage.reduction:
            with np.errstate(all="ignore"):
                return reduce_box(self._at, stage.body, stage.reduction, box)
        values = np.empty(shape_of(box), carried(0, stage.dtype, self._wide).dtype)
        for part in blocks(box):
            values[window(part, box)] = self._at(stage.body, coordinates(part))
        return values

    def _finished(self, output: str, values: Array) -> Array:
        dtype = self._stages[output].dtype
        return values.astype(np.float64, copy=False) if dtype.is_float else cast_array(values, dtype)


def _as_read(stage: Written, values: Array) -> Array:
    """Rounds a stage's values as its readers see them. Rounding to f32 is no more in the formula than any in f32."""
    return cast_array(values, stage.dtype) if stage.rounded and stage.dtype != F32 else values


def _checked_rows(name: str, rows: Array, shape: Sequence[int]) -> Array:
    rows = rows.reshape(0, len(shape)) if len(rows) == 0 else rows
    if rows.ndim != 2 or rows.shape[1] != len(shape) or ((rows < 0) | (rows >= shape)).any():
        raise ArgumentError(f"each point of {name} must be a row of subscripts inside {list(shape)}")
    return rows


def _footprint(plan: Mapping[str, Grid]) -> int:
    return sum(volume(box) for box in plan.values())


def _contains(outer: Grid | None, inner: Grid) -> bool:
    return outer is not None and all(outer[a].start <= s.start and s.stop <= outer[a].stop for a, s in inner.items())


def _affordable(ends: Interval, region: range) -> range:
    """Returns the range to compute: the interval, or if it is much longer than the region, their intersection.

    Intervals ignore conditions, which the region takes into account.
    """
    lo, hi = ends
    if hi - lo <= _SLACK * len(region) + _HALO:
        return range(lo, hi + 1)
    return range(max(lo, region.start), min(hi + 1, region.stop))


def _arguments(
    algorithm: Algorithm, inputs: Mapping[str, ArrayLike], scalars: Mapping[str, Any]
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Checks the arguments. Returns the inputs as arrays, and the values of the scalars and the dynamic sizes."""
    for name in [tensor.name for tensor in algorithm.inputs if tensor.name not in inputs]:
        raise ArgumentError(f"{algorithm.name} needs an array for {name}")
    arrays = {tensor.name: cast_array(inputs[tensor.name], tensor.dtype) for tensor in algorithm.inputs}
    values = dict(scalars)
    for tensor in algorithm.inputs:
        for extent, length in zip(tensor.shape, arrays[tensor.name].shape, strict=False):
            form = linear(extent)
            for atom, factor in form.terms.items():
                if isinstance(atom, Var) and len(form.terms) == 1:
                    values.setdefault(atom.name, (length - form.constant) // factor)
    for name in [name for name in (*algorithm.dynamic, *(s.name for s in algorithm.scalars)) if name not in values]:
        raise ArgumentError(f"{algorithm.name} needs a value for {name}")
    for tensor in algorithm.inputs:
        shape = [int(evaluate(extent, values)) for extent in tensor.shape]
        if shape != list(arrays[tensor.name].shape):
            raise ArgumentError(f"{tensor.name} must have the shape {shape}, not {list(arrays[tensor.name].shape)}")
    return arrays, values
