"""The stages of a recurrence on one axis of time, and how many steps back each reads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from nautilus.lang.arith.dependences import Distance, dependences, distance
from nautilus.lang.arith.prover import Prover
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import ZERO, Expr, Read, Var, as_int
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.ir.recurrence import Dependence
from nautilus.lang.sema.guards import bounds_of, conditional_reads
from nautilus.schedule.recurrences.editing import (
    givens_of,
    own_read,
    position_of,
    settled,
    stage_named,
    with_plain_reads,
)
from nautilus.schedule.recurrences.forms import Obstacle, launch_sizes

ReadKey = tuple[str, Read, bool]  # a reader, its read, and whether that stands in `edge`


@dataclass(frozen=True)
class Timeline:
    """Stages of an algorithm that each have an axis from 0 to `count`, along which their steps go."""

    algorithm: Algorithm
    axes: Mapping[str, str]  # that axis, for each stage
    count: Expr
    is_backward: bool
    renamed: Mapping[str, str]  # each output whose axes had to change, with the stage that it is now a copy of
    #: For each reader and source of one cycle, the steps that its order puts between them at least: 0 or 1.
    lags: Mapping[tuple[str, str], int] = field(default_factory=dict)

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage in self.algorithm.stages if stage.name in self.axes]

    @property
    def others(self) -> list[Stage]:
        return [stage for stage in self.algorithm.stages if stage.name not in self.axes]

    def position(self, stage: Stage) -> int:
        return position_of(self.axes[stage.name], stage)

    def index(self, step: Expr) -> Expr:
        """The subscript along time of a step with this number; and the other way round."""
        return simplify(self.count - 1 - step) if self.is_backward else step

    def _distances(self) -> Iterator[tuple[Dependence, Distance]]:
        """Yields each read among the stages, with the steps that it goes back: 1 for one that never happens."""
        for found in dependences(self.stages):
            now, then = (self.index(Var(self.axes[name])) for name in (found.reader, found.source))
            least, most = distance(found, now, then)
            if (known := self.lags.get((found.reader, found.source))) is not None:  # the proof may fail in new axes
                least = max(least or 0, known)
            yield found, (1, 1) if least is not None and most is not None and most < least else (least, most)

    def renaming(self, names: Mapping[str, str], algorithm: Algorithm) -> "Timeline":
        """The timeline in an algorithm where other stages have taken over the values of some."""
        axes = {names.get(name, name): axis for name, axis in self.axes.items()}
        lags = {(names.get(a, a), names.get(b, b)): lag for (a, b), lag in self.lags.items()}
        return replace(self, algorithm=algorithm, axes=axes, lags=lags)

    def with_plain_reads(self) -> "Timeline":
        """The timeline with the guards of the reads among its stages spelt out, and dropped where they always hold."""
        old = self.algorithm
        stages = (settled(with_plain_reads(x, self.axes, old), old) if x.name in self.axes else x for x in old.stages)
        return replace(self, algorithm=replace(old, stages=tuple(stages)))

    def distances(self) -> dict[ReadKey, Distance]:
        """The least and the most steps that each read among the stages goes back."""
        found: dict[ReadKey, Distance] = {}
        for dependence, (least, most) in self._distances():
            key = dependence.reader, dependence.read, dependence.guard == "edge"
            if least is None or least < 0:
                raise Obstacle(f"{shown(dependence, self.algorithm)}, which may be a later step")
            before = found.get(key, (least, most))
            found[key] = (
                min(least, before[0] or 0),
                None if None in (most, before[1]) else max(most or 0, before[1] or 0),
            )
        return found

    def depths(self) -> dict[str, int | None]:
        """For each stage whose earlier steps are read: how far back, or None if there is no limit."""
        found: dict[str, int | None] = {}
        for (_, read, _), (_, most) in self.distances().items():
            if most != 0:
                known = found.get(read.tensor, 1)
                found[read.tensor] = None if most is None or known is None else max(most, known)
        return found

    @property
    def dependence(self) -> str:
        """A read of an earlier step, as errors show it."""
        crossing = (found for found, (_, most) in self._distances() if most != 0)
        return next((shown(found, self.algorithm) for found in crossing), "each step reads the one before")

    def needed_outside(self, stage: Stage) -> tuple[Expr, Expr] | None:
        """The range of a stage's subscripts along time that other stages or the caller need; None if they need none."""
        if any(output.name == stage.name for output in self.algorithm.outputs):
            return ZERO, self.count
        givens, ends = givens_of(self.algorithm), list[tuple[Expr, Expr]]()
        for reader in (other for other in self.others if stage.name in other.tensors):
            known = [test for axis in reader.axes for test in bounds_of(axis)]
            for access in conditional_reads(reader.body, reader.reduction):
                if access.read.tensor == stage.name:
                    lo, hi = Prover(givens, [*known, *access.conditions]).limits(access.read.args[self.position(stage)])
                    if lo and hi and access.guard != "edge" and lo.free | hi.free <= launch_sizes(self.algorithm):
                        ends.append((lo, hi + 1))
                    else:
                        ends.append((ZERO, self.count))
        if not ends:
            return None
        lo, hi = givens.least(lo for lo, _ in ends), givens.greatest(givens.ranges.simplify(hi) for _, hi in ends)
        return ZERO if (as_int(lo) or 0) < 0 else lo, givens.least([hi, self.count])


def shown(dependence: Dependence, algorithm: Algorithm) -> str:
    """A dependence in words: `S[b, t] reads S[b, t - 1]`."""
    reader = stage_named(dependence.reader, algorithm.stages)
    return f"{print_expr(own_read(reader))} reads {print_expr(dependence.read)}"
