"""The rules for how each recurrence runs, from the most special way to the most general."""

import math
from collections.abc import Sequence

from nautilus.instructions import WARP, MatmulUnit
from nautilus.lang.arith.ordering import sweep_of
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.dtypes import F32
from nautilus.lang.ir.expr import Var, as_int
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.holes import Chooser
from nautilus.schedule.problem import Problem
from nautilus.schedule.recurrences.chunk import operand_type
from nautilus.schedule.recurrences.forms import Obstacle
from nautilus.schedule.recurrences.outer_products import outer_products
from nautilus.schedule.recurrences.ways import implied_way, missing_ways
from nautilus.schedule.rules.all_steps import AllSteps
from nautilus.schedule.rules.companions import Companions
from nautilus.schedule.rules.place_stages import UNFUSED
from nautilus.schedule.rules.sizes import Knob, next_power_of_two, powers_of_two
from nautilus.schedule.rules.steps_together import StepsTogether
from nautilus.schedule.schedule import make

_CHUNK = Knob((32, 64, 128), 64)  # steps: the rows of one wgmma
_LEAST_SIDE = 16  # of a state that is worth tensor cores
_WAVEFRONT_AXES = 2  # the rows and the columns that `skew` takes
_WIDTHS = powers_of_two(2, 32)  # columns of a lane
_LEAST_WIDTH = 8  # with fewer, shuffles and the rows that a lane waits for count too much
_STRETCHES = powers_of_two(32, 1 << 13)  # steps
_LEAST_PARTS = 4  # stretches or segments
_MOST_RESCANNED = 2  # values in a state, for which the states between stretches are worth a scan of their own
_THREADS_OF_A_SCAN = 512  # on each multiprocessor
_CLOSE = 4  # the ratio of two rough times, within which both ways are worth a look


def recurrence_ways(
    problem: Problem, written: Sequence[Directive], chooser: Chooser, unit: MatmulUnit | None
) -> list[Directive]:
    """The directives that give every recurrence a way to run."""

    def chosen(algorithm: Algorithm, cycle: Sequence[Stage]) -> list[Directive]:
        implied = implied_way(algorithm, cycle, written)
        return [implied] if implied else _Ways(Companions(problem, algorithm, cycle, written), chooser, unit).chosen()

    return missing_ways(problem.algorithm, written, chosen)


class _Ways:
    """The ways that are open to one cycle. Each gives its directives, or none."""

    def __init__(self, cycle: Companions, chooser: Chooser, unit: MatmulUnit | None) -> None:
        self.cycle, self.chooser, self.unit = cycle, chooser, unit
        self.problem, self.algorithm, self.name = cycle.problem, cycle.algorithm, cycle.leader.name

    def chosen(self) -> list[Directive]:
        if not self.cycle.shaped.isdisjoint(self.cycle.names):  # the user's loops are for one step
            return [make(self.name, "step", 1)]
        readers = AllSteps(self.cycle, self.chooser)
        ways = (
            *(self._chunk, readers.checkpoint_for_both_ways, self._scan, readers.along_with_steps),
            *(self._skew, readers.checkpoint_for_readers, self._carry, self._step),
        )
        barred = [self._chunk, self._scan] if self.algorithm.is_fallback else []
        if UNFUSED in self.chooser.taken:  # the last resort
            barred = [self._chunk, self._scan, readers.along_with_steps, self._skew, self._carry]
        return next(filter(None, (way() for way in ways if way not in barred)))

    def _fork(self, ways: tuple[str, str], ratio: float) -> bool:
        """Whether the second way is taken, whose time is roughly this ratio to that of the first."""
        return self.chooser.fork(ways, ratio <= 1, 1 / _CLOSE < ratio < _CLOSE)

    def _chunk(self) -> list[Directive]:
        """A `chunk` for a reader whose products tensor cores can take."""
        for reader in self.cycle.reductions_after():
            try:
                found = outer_products(self.algorithm, reader.name)
            except Obstacle:
                continue
            is_large = min(self.problem.likely(x.hi) for x in (found.inner, found.outer, found.time)) >= _LEAST_SIDE
            if not is_large or (operand_type(found) == F32 and self.problem.math == "ieee"):
                continue
            self.chooser.has_matmul = True
            if self.unit and self.unit.is_tensor_core:
                length = self.chooser.pick(f"{reader.name}.steps", _CHUNK.choices, _CHUNK.default)
                if self.cycle.after(directive := make(reader.name, "chunk", length)):
                    return [directive]
        return []

    def _scan(self) -> list[Directive]:
        """A parallel scan where the other axes leave most of the GPU idle."""
        sizes = self.cycle.sizes(self.cycle.names)
        if sizes is None or sizes.carry.restart or sizes.steps < _LEAST_PARTS * _STRETCHES[0]:
            return []
        if len(self.cycle.names) > _MOST_RESCANNED and sizes.steps < _STRETCHES[-1]:
            return []  # as for the states between a filter's stretches, whose scan would have dozens of stages
        wanted = sizes.steps * sizes.points // (_THREADS_OF_A_SCAN * self.problem.target.multiprocessors)
        wanted = max(wanted, math.isqrt(sizes.steps)) if sizes.values > _MOST_RESCANNED else wanted
        choices = [length for length in _STRETCHES if _LEAST_PARTS * length <= sizes.steps]
        ratio = sizes.seconds_as_scan / sizes.seconds_alone
        if ratio >= _CLOSE or not self.cycle.after(make(self.name, "parallel_scan", choices[0])):
            return []
        if not self._fork(("serial", "scanned"), ratio):
            return []
        return [make(self.name, "parallel_scan", self.chooser.pick(f"{self.name}.stretch", choices, wanted))]

    def _skew(self) -> list[Directive]:
        """A `skew` for a wavefront along two axes, if one warp can take all of the shorter."""
        leader, sweep = self.cycle.leader, sweep_of(self.cycle.stages)
        steps = linear(dict(sweep.times)[self.name]).terms
        axes = sorted((x for x in leader.axes if Var(x.name) in steps), key=lambda x: -(as_int(x.hi) or math.inf))
        length = as_int(axes[1].hi) if len(axes) == _WAVEFRONT_AXES else None
        if length is None or length > WARP * _WIDTHS[-1]:
            return []
        choices = [width for width in _WIDTHS if width * WARP >= length]
        usual = max(choices[0], min(_LEAST_WIDTH, next_power_of_two(length)))

        def skew(width: int, names: Sequence[str]) -> Directive:
            return make(self.name, "skew", axes[0].name, axes[1].name, width, *self.cycle.others(names))

        if not self.cycle.after(skew(usual, ())) or not self.chooser.fork(("diagonal", "skewed"), True):
            return []
        names = self.cycle.joined(lambda more: self.cycle.after(skew(usual, more)) is not None, follows_steps=False)
        width = self.chooser.pick(f"{self.name}.width", [x for x in choices if self.cycle.after(skew(x, names))], usual)
        return [skew(width, names)]

    def _carry(self) -> list[Directive]:
        """A `carry` of the cycle and of the readers that leave its kernel enough blocks, if it fits the chip."""
        alone = self.cycle.sizes(self.cycle.names)
        if alone is None or not self._fork(("launched", "carried"), alone.seconds_a_step / alone.seconds_a_launch):
            return []
        return [self.cycle.carry(self.cycle.carried_with(alone))]

    def _step(self) -> list[Directive]:
        return StepsTogether(self.cycle, self.cycle.stepped_with(), self.chooser).directives()
