"""Which tuning record serves a problem, and so which schedule a call uses."""

import hashlib
import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from nautilus.codegen.lower import lower
from nautilus.codegen.module import Module
from nautilus.errors import NautilusError, ScheduleError
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.fingerprint import fingerprint
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import Op, nodes
from nautilus.lang.syntax.parser import parse_schedules
from nautilus.schedule.printer import print_schedule
from nautilus.schedule.problem import Problem, View
from nautilus.schedule.schedule import Schedule
from nautilus.schedule.select import select
from nautilus.tuners.cost.first_call import preferred
from nautilus.tuners.cost.forest import pretrained
from nautilus.tuners.records.format import Key, Record, read_family, read_others
from nautilus.tuners.records.transfer import carried, kindred_sketch, likeness
from nautilus.tuners.search.survey import Judge, Survey
from nautilus.tuners.space import Candidate, SearchSpace, Sketch

_TOLERANCE = 1.2  # a record from other sizes serves unless it is estimated to be this much slower than the default
_NEAREST = 3  # records that are tried
_INSTANT = 1e-6  # seconds
_ANY_SIZE = 1024  # stands for a dynamic size when strides are ordered


@dataclass(frozen=True)
class ChosenSchedule:
    """A completed schedule, and its code."""

    schedule: Schedule
    text: str
    module: Module
    record: Record | None = None  # where it came from, unless it is the default
    borrowed: bool = False  # the record was made for other sizes or strides

    @property
    def origin(self) -> str:
        return "default" if self.record is None else "nearest" if self.borrowed else "tuned"


def choose(problem: Problem, partial: Schedule, sizes: Mapping[str, int]) -> ChosenSchedule:
    """The schedule for a call: the record's, else the nearest record's, else the default.

    `sizes` holds the values of the dynamic sizes. They only say which record is nearest, so the default serves all.
    """
    key = key_of(problem, partial, sizes)
    others = []
    for record in nearest_records(key):
        if (record.key.fingerprint, record.key.views) != (key.fingerprint, key.views):
            others.append(record)
            continue
        try:
            return read_back(record, problem)
        except NautilusError as error:
            message = f"the tuning record {record.key.path} is skipped: {error.message}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    forest = pretrained(problem.target.name)
    forest = forest if forest and forest.guides_calls else None
    typical = others[0].key.sizes if others else {}
    space = Survey(Judge(problem, partial, typical)) if forest else SearchSpace(problem, partial, typical)
    for candidate, record in candidates_of(others, space).items():
        if space.estimate(candidate) <= _TOLERANCE * space.estimate(space.default):
            with suppress(ScheduleError):
                return replace(_lowered(problem, space.schedule(candidate)), record=record, borrowed=True)
    if forest and space.polishes:
        with suppress(ScheduleError):
            return _lowered(problem, space.schedule(preferred(space, forest, space.polishes)))
    return _lowered(problem, space.schedule(space.default))


def read_back(record: Record, problem: Problem) -> ChosenSchedule:
    """Raises a NautilusError if the text does not serve the problem, as after an edit or with a newer compiler."""
    schedule = select(parse_schedules(record.schedule, record.key.path.name), problem)
    if not schedule.as_written:
        raise ScheduleError("it has no completed schedule for this call")
    return ChosenSchedule(schedule, record.schedule, lower(problem, schedule), record)


def _lowered(problem: Problem, schedule: Schedule) -> ChosenSchedule:
    return ChosenSchedule(schedule, print_schedule(schedule, problem), lower(problem, schedule))


def nearest_records(key: Key) -> list[Record]:
    """The records of the same kernel, types and layout: measured ones first, then by size, then those of this card."""

    def distance(record: Record) -> tuple[bool, float, bool, bool]:
        pairs = [(size, record.key.sizes[name]) for name, size in key.sizes.items() if name in record.key.sizes]
        apart = sum(abs(math.log(max(1, ours)) - math.log(max(1, theirs))) for ours, theirs in pairs)
        return not record.measured, apart, record.key.card != key.card, record.key != key

    return sorted(read_family(key), key=distance)


def candidates_of(records: list[Record], space: SearchSpace) -> dict[Candidate, Record]:
    """What the first few records' choices come to in this space, where they are feasible."""
    sketches = {sketch.name: sketch for sketch in space.sketches} if records else {}
    usable = [record for record in records if record.sketch in sketches][:_NEAREST]
    return _carried([(record, sketches[record.sketch]) for record in usable], space)


def kindred_candidates(key: Key, space: SearchSpace) -> dict[Candidate, Record]:
    """The same for measured records of other kernels, types and targets. Only a search can tell if they serve."""
    sketches, seconds = space.sketches, space.estimate(space.default)
    measured = (record for record in read_others(key) if record.measured)
    kin = [
        (record, sketch) for record in measured if (sketch := kindred_sketch(record.sketch, record.values, sketches))
    ]

    def distance(pair: tuple[Record, Sketch]) -> float:
        record, sketch = pair
        other = record.key
        apart: float = (other.outline != key.outline) + ({*other.types.values()} != {*key.types.values()})
        apart += (other.target != key.target) + ([*other.layout.values()] != [*key.layout.values()]) / 2
        # Sizes of different kernels do not compare, but their times do.
        scale = abs(math.log((record.seconds + _INSTANT) / (seconds + _INSTANT))) / 2
        return apart + scale + 4 * (1 - likeness(record.sketch, record.values, sketch))

    return _carried(sorted(kin, key=distance)[:_NEAREST], space)


def _carried(pairs: list[tuple[Record, Sketch]], space: SearchSpace) -> dict[Candidate, Record]:
    found: dict[Candidate, Record] = {}
    for record, sketch in pairs:
        if candidate := carried(record.values, sketch, space):
            found.setdefault(candidate, record)
    return found


def key_of(problem: Problem, partial: Schedule, sizes: Mapping[str, int]) -> Key:
    algorithm = problem.algorithm
    tensors = (*algorithm.inputs, *algorithm.outputs)
    views = {tensor.name: problem.views[tensor.name] for tensor in tensors}
    return Key(
        kernel=algorithm.name,
        outline=_outline(algorithm),
        written=print_schedule(partial, problem),
        types={tensor.name: tensor.dtype.name for tensor in tensors},
        layout={name: _axis_order(view) for name, view in views.items()},
        math=problem.math,
        target=problem.target.name,
        card=problem.target.card,
        fingerprint=fingerprint(algorithm),
        views={name: f"strides {list(view.strides)}, aligned {view.alignment}" for name, view in views.items()},
        sizes=dict(algorithm.constants) | {name: int(sizes[name]) for name in algorithm.dynamic if name in sizes},
    )


def _axis_order(view: View) -> str:
    """The axes, slowest first."""
    steps = [abs(evaluate(stride, dict.fromkeys(stride.free, _ANY_SIZE))) for stride in view.strides]
    return " ".join(str(axis) for axis in sorted(range(len(steps)), key=lambda axis: -steps[axis]))


def _outline(algorithm: Algorithm) -> str:
    """Integer arithmetic is left out, because sizes are folded into it. Fixed and dynamic sizes are alike."""
    stages = [
        (
            stage.name,
            [axis.name for axis in stage.axes],
            stage.reduction and stage.reduction.kind,
            sorted(stage.body.tensors),
            sorted({op.name for op in nodes(stage.body) if isinstance(op, Op) and op.dtype.is_float}),
        )
        for stage in algorithm.stages
    ]
    return hashlib.sha256(repr((stages, ())).encode()).hexdigest()[:16]  # stored names depend on this very text
