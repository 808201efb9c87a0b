"""Finds the tuning records that may serve a problem. It loads little, for even a cached call looks here."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.fingerprint import fingerprint
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import Op, nodes
from nautilus.schedule.printer import print_schedule
from nautilus.schedule.problem import Problem, View
from nautilus.schedule.schedule import Schedule
from nautilus.schedule.size_sets import ALL_SIZES, SizeSet
from nautilus.tuners.records.format import Key, Record, read_family

_ANY_SIZE = 1024  # stands for a dynamic size when strides are ordered


@dataclass(frozen=True)
class ChosenSchedule:
    """A completed schedule, and where it came from."""

    schedule: Schedule
    text: str
    record: Record | None = None  # None for the default
    borrowed: bool = False  # the record was made for other sizes or strides

    @property
    def origin(self) -> str:
        if self.record is None:
            return "default"
        return "nearest" if self.borrowed else "tuned"


@dataclass(frozen=True)
class Lookup:
    """A snapshot of the tuning records in a key's family, sorted with the nearest to the key first."""

    key: Key
    records: tuple[Record, ...]
    within: SizeSet = ALL_SIZES  # a record that was tuned at other values of the dynamic sizes is not exact

    @staticmethod
    def of(key: Key) -> "Lookup":
        return Lookup(key, tuple(nearest_records(key)))

    def at(self, sizes: Mapping[str, int], within: SizeSet) -> "Lookup":
        """Narrows the lookup to a set of dynamic sizes, and sorts its records by their distance from these values."""
        key = replace(self.key, sizes={**self.key.sizes, **sizes})
        return Lookup(key, tuple(_nearest_first(self.records, key)), within)

    @property
    def exact(self) -> list[Record]:
        """The records for the very algorithm and strides, whose schedules serve as they are."""
        key = self.key
        same = (x for x in self.records if (x.key.fingerprint, x.key.views) == (key.fingerprint, key.views))
        return [record for record in same if self.within.holds(record.key.sizes)]

    @property
    def others(self) -> list[Record]:
        """The records for other sizes or strides, whose choices may carry over."""
        exact = self.exact
        return [record for record in self.records if record not in exact]

    def still_holds(self) -> bool:
        """Whether the folder has the same records now."""
        found = read_family(self.key)
        return len(found) == len(self.records) and all(record in self.records for record in found)


def nearest_records(key: Key) -> list[Record]:
    """Reads the records of the key's family: measured ones first, then by size, then those of this GPU."""
    return _nearest_first(read_family(key), key)


def _nearest_first(records: Iterable[Record], key: Key) -> list[Record]:
    def distance(record: Record) -> tuple[bool, float, bool, bool]:
        pairs = [(size, record.key.sizes[name]) for name, size in key.sizes.items() if name in record.key.sizes]
        apart = sum(abs(math.log(max(1, ours)) - math.log(max(1, theirs))) for ours, theirs in pairs)
        return not record.measured, apart, record.key.card != key.card, record.key != key

    return sorted(records, key=distance)


def key_of(problem: Problem, partial: Schedule, sizes: Mapping[str, int]) -> Key:
    """Makes the key of the record for a problem, its written schedule, and these values of its dynamic sizes."""
    algorithm = problem.algorithm
    tensors = (*algorithm.inputs, *algorithm.outputs)
    views = {tensor.name: problem.views[tensor.name] for tensor in tensors}
    return Key(
        kernel=algorithm.name,
        outline=_structural_hash(algorithm),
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
    """Prints a tensor's axes in the order of their strides, the longest first."""
    steps = [abs(evaluate(stride, dict.fromkeys(stride.free, _ANY_SIZE))) for stride in view.strides]
    return " ".join(str(axis) for axis in sorted(range(len(steps)), key=lambda axis: -steps[axis]))


def _structural_hash(algorithm: Algorithm) -> str:
    """Hashes the stages and their operations, to the same value at all sizes, fixed or dynamic.

    Integer arithmetic is left out, because sizes are folded into it. The hash is the `outline` of stored keys and part
    of the names of records and journals, so the text that is hashed belongs to format 1.
    """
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
    return hashlib.sha256(repr((stages, ())).encode()).hexdigest()[:16]
