"""The rules for a loop around launches: how many steps an iteration has, and whether a window slides through them."""

import math
from collections.abc import Sequence
from contextlib import suppress

from nautilus.instructions import WARP
from nautilus.lang.arith.dependences import cycles
from nautilus.lang.arith.ordering import sweep_of
from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.expr import as_int
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.holes import Chooser
from nautilus.schedule.recurrences.forms import Barrier, Obstacle, step_loops
from nautilus.schedule.recurrences.retiming import timeline_of
from nautilus.schedule.recurrences.slide import Window
from nautilus.schedule.recurrences.step import least_together, most_together
from nautilus.schedule.rewrite.computation import extent_of, reduced_ranges
from nautilus.schedule.rules.companions import Companions
from nautilus.schedule.rules.context import ENOUGH_WAVES
from nautilus.schedule.rules.place_stages import UNFUSED
from nautilus.schedule.schedule import make, with_options

_TOGETHER = (1, 2, 3, 4, 5, 6, 8, 10, 12)  # steps in one iteration
_USUALLY_TOGETHER = 2  # in tiles of shared memory, where more gain little
_MOST_TAPS = 49  # terms of a step that is a stencil
_COLUMNS = tuple(WARP * each for each in (2, 4, 8))  # of a window, which one warp holds
_USUAL_COLUMNS = 4 * WARP
_SIDES = (16, 32, 64)  # of a window that is a plane, which a block holds
_FLAT = 2  # the axes of a window that one warp holds: that along which it slides, and one across
_ROWS = (*range(16, 128, 8), *range(128, 513, 32))
_WINDOW_BYTES = 64  # for each column; a lane's four then leave room for a dozen warps
_CLOSE = 8  # the first guess is one kernel only for steps that are this much smaller than _SHORT_STEP
_LEAST_PERSISTENT = 16  # steps
_SHORT_STEP, _TINY_STEP = 1 << 20, 1 << 15  # results of one step, for the whole GPU and for one cluster
_WARPS = 12  # on each multiprocessor


class StepsTogether:
    """The directives for a loop around launches that has these stages."""

    def __init__(self, cycle: Companions, names: Sequence[str], chooser: Chooser) -> None:
        self.cycle, self.names, self.chooser, self.name = cycle, names, chooser, cycle.leader.name
        self.line = line = timeline_of(cycle.algorithm, names)
        least, self.most = least_together(line), most_together(line)
        is_nested = any(not isinstance(part, str) for x in cycles(line.stages) for part in sweep_of(x).body)
        is_plain = not is_nested and not any(map(_has_many_terms, line.stages))
        self.counts = [n for n in _TOGETHER if n == 1 or (is_plain and least <= n <= self.most)]

    def directives(self) -> list[Directive]:
        """A `step`, and perhaps a `slide`. Several steps of maps fuse, and then pass through memory once."""
        window = self._window(self.counts[1]) if len(self.counts) > 1 else None
        is_flat = window is not None and len(window.tiled) == _FLAT
        if window and UNFUSED not in self.chooser.taken and self.chooser.fork(("tiled", "slid"), is_flat):
            fitting = _WINDOW_BYTES * self.counts[1] // max(window.bytes_a_column, 1)
            count = self._count(self.counts[1:], fitting if is_flat else _USUALLY_TOGETHER)
            if (window := self._window(count)) and (slide := self._slide(window)):
                return [self._step(count), slide]
        step = self._step(self._count(self.counts, 1 if window and not is_flat else _USUALLY_TOGETHER))
        barrier = self._barrier()
        return [step if barrier == Barrier.LAUNCH else with_options(step, {"barrier": barrier.value})]

    def _barrier(self) -> Barrier:
        """Picks what separates the steps. One kernel for all of them pays if a step is as short as its launches."""
        problem, fork = self.cycle.problem, self.chooser.fork
        most = max(
            problem.likely_size(extent_of(x) for x in y.axes if x.name != self.line.axes[y.name])
            for y in self.line.stages
        )
        if problem.likely(self.line.count) < _LEAST_PERSISTENT or most > _SHORT_STEP or UNFUSED in self.chooser.taken:
            return Barrier.LAUNCH
        if not fork(("relaunched", "persistent"), most <= _SHORT_STEP // _CLOSE):
            return Barrier.LAUNCH
        has_clusters = problem.target.blocks_per_cluster > 1
        is_in_cluster = has_clusters and fork(("in_grid", "in_cluster"), False, most <= _TINY_STEP)
        return Barrier.CLUSTER if is_in_cluster else Barrier.GRID

    def _step(self, count: int) -> Directive:
        return make(self.name, "step", count, *self.cycle.others(self.names))

    def _count(self, choices: Sequence[int], usual: int) -> int:
        """Picks the steps in an iteration. The first guess divides the number of steps, if it can."""
        default = min(choices, key=lambda count: (abs(count - usual) + 2 * bool(self.most % count), -count))
        return self.chooser.pick(f"{self.name}.steps", choices, default)

    def _window(self, count: int) -> Window | None:
        """The sliding window for so many steps of a stencil, along its slowest axis; None if it has only one axis."""
        algorithm = self.cycle.after(self._step(count))
        if algorithm is None or not (states := step_loops(algorithm)[-1].buffers):
            return None
        for axis in self.cycle.leader.axes:
            with suppress(Obstacle):
                window = Window(algorithm, states[-1].writers[-1][0], axis.name)
                return window if len(window.tiled) > 1 else None
        return None

    def _slide(self, window: Window) -> Directive | None:
        """A `slide` whose tiles are as wide as a warp, or a plane for a block, and short enough to fill the GPU."""
        problem, pick, root = self.cycle.problem, self.chooser.pick, window.root
        (along, *across), (lost, *rims) = window.tiled, map(sum, window.margins)
        is_plane = len(across) > 1
        choices, usual = (_SIDES, WARP) if is_plane else (_COLUMNS, _USUAL_COLUMNS)
        fitting = [[size for size in choices if size >= 2 * rim] for rim in rims]
        if not all(fitting) or lost >= _ROWS[-1]:
            return None
        sizes = [pick(f"{root}.{axis.name}", own, usual) for axis, own in zip(across, fitting, strict=True)]
        tiles = math.prod(-(-problem.likely(x.hi) // (n - rim)) for x, n, rim in zip(across, sizes, rims, strict=True))
        tiles *= problem.likely_size(axis.hi for axis in window.axes if axis not in window.tiled)
        wanted = (ENOUGH_WAVES if is_plane else _WARPS) * problem.target.multiprocessors
        rows = -(-problem.likely(along.hi) // max(wanted // tiles, 1)) + lost
        lengths = [length for length in _ROWS if length > lost]
        rows = pick(f"{root}.{along.name}", lengths, next((n for n in lengths if n >= rows), lengths[-1]))
        return make(root, "slide", along.name, rows, *sizes)


def _has_many_terms(stage: Stage) -> bool:
    """Whether a stage is a reduction over more than a small window."""
    terms = (as_int(extent_of(index)) or math.inf for index in reduced_ranges(stage))
    return math.prod(terms) > _MOST_TAPS
