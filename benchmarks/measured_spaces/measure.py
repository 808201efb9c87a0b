"""Measures as much of one space as the time allows, for replays and for training cost models.

Half of the candidates are random, which shows the space as a tuner meets it. The others are mutations of the fastest so
far, so that the best of the recording is near the best of the space. No cost model has a say, beyond a wide limit.
"""

import random
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial as bound

from measured_spaces.files import Entry, Recording
from nautilus.errors import CompilerBug
from nautilus.runtime.nvrtc import Binary
from nautilus.schedule.schedule import Schedule
from nautilus.targets import Card
from nautilus.tuners.budget import Budget
from nautilus.tuners.measure.compile_pool import BuildPool, ScheduleCompiler, pooled_space
from nautilus.tuners.measure.device import MeasuringDevice
from nautilus.tuners.measure.harness import Harness, Setup
from nautilus.tuners.measure.offline import most_registers, spilled_bytes
from nautilus.tuners.measure.on_gpu import HOST_TIMEOUT, DeviceSlot, Measurer
from nautilus.tuners.protocol import Candidate, Outcome
from nautilus.tuners.records.transfer import Values, carried, similar_sketch
from nautilus.tuners.search.feature_space import Analyzer, FeatureSpace

_SLOWEST = 4.0  # times the default's estimate: slower candidates also take the longest to compile
_ELITE = 12
_RANDOM_FIRST = 0.2  # of the budget
_DRY = 12  # batches in a row with nothing new, after which the space counts as exhausted
_AGAIN, _AGAIN_WITHIN = 40, 1.15  # at most this many are timed again, within this ratio of the best
_AGAIN_SHARE, _AGAIN_SECONDS = 0.12, 2.5


class StudyMeasurer(Measurer[Schedule]):
    """A Measurer that also times many candidates again, and shows their binaries."""

    def time_again(self, candidates: Sequence[Candidate], seconds: float) -> dict[Candidate, float]:
        """Ends the search, and times the candidates in turns on one GPU. Returns their medians, or none on failure."""

        def run(slot: DeviceSlot) -> dict[Candidate, float]:
            firsts = {other: self._builds[same[0]] for same in self._by_code.values() for other in same}
            builds = {firsts[candidate].key: firsts[candidate] for candidate in candidates}
            for build in builds.values():  # a harness that was lost has forgotten them
                assert build.binary
                slot.harness.call(HOST_TIMEOUT, Harness.load, build.key, build.module, build.binary)
            timings = slot.harness.call(HOST_TIMEOUT, Harness.take_turns, list(builds), seconds)
            return {candidate: statistics.median(timings[firsts[candidate].key]) for candidate in candidates}

        return (self._run_last(run, HOST_TIMEOUT) if candidates else None) or {}

    def binary(self, candidate: Candidate) -> Binary | None:
        """Returns a candidate's binary, if it compiled and was the first to give its code."""
        build = self._builds.get(candidate)
        return build.binary if build else None


def record_space(
    workload: str,
    family: str,
    setup: Setup,
    partial: Schedule,
    make_device: Callable[[], MeasuringDevice],
    winners: Mapping[str, tuple[str, Values]],
    budget: Budget,
    builders: int,
) -> Recording:
    """`winners` are the sketches and values of other workloads' best, by name. Those that fit here are measured too."""
    analyzer, target = Analyzer(setup.problem, partial, setup.sizes), setup.problem.target
    with ExitStack() as stack:
        pool: BuildPool[Schedule] = BuildPool(bound(ScheduleCompiler, analyzer), builders)
        stack.callback(pool.close)
        space = pooled_space(analyzer, pool)
        measurer = StudyMeasurer(pool, bound(Harness, setup, make_device), space.schedule, space.estimate)
        stack.callback(measurer.close)
        sweep = _Sweep(space, measurer, random.Random(setup.seed))
        sweep.submit(space.default, "default")
        transfers = {}
        for name, (sketch, values) in winners.items():
            similar = similar_sketch(sketch, values, space.sketches)
            if candidate := similar and carried(values, similar, space):
                transfers[name] = sweep.submit(candidate, f"from {name}")
        sweep.run(budget.less(_AGAIN_SHARE, _AGAIN_SECONDS))
        ranked = sweep.ranked()
        close = [c for c in ranked[:_AGAIN] if sweep.seconds(c) <= _AGAIN_WITHIN * sweep.seconds(ranked[0])]
        again = measurer.time_again(close, min(_AGAIN_SHARE * budget.seconds, _AGAIN_SECONDS))
    entries = []
    for candidate, outcome in sweep.outcomes.items():
        registers = spilled = None
        if binary := measurer.binary(candidate):
            registers = most_registers(binary)
            spilled = spilled_bytes(binary)
        features, origin = space.features(candidate), sweep.origins[candidate]
        entries.append(Entry(candidate, origin, features, outcome, again.get(candidate), registers, spilled))
    sketches = tuple(space.sketches)
    card = Card(
        target.card, target.multiprocessors, target.clock, target.memory_rate / target.memory_share, target.l2_bytes
    )
    return Recording(workload, family, target.name, card, sketches, space.default, tuple(entries), transfers)


class _Sweep:
    def __init__(self, space: FeatureSpace, measurer: StudyMeasurer, rng: random.Random) -> None:
        self._space, self._measurer, self._rng = space, measurer, rng
        self._sketches = {sketch.name: sketch for sketch in space.sketches}
        self._limit = _SLOWEST * space.estimate(space.default)
        self._by_schedule: dict[Schedule, Candidate] = {}
        self._pending = 0
        self.origins: dict[Candidate, str] = {}
        self.outcomes: dict[Candidate, Outcome] = {}

    def seconds(self, candidate: Candidate) -> float:
        return self.outcomes[candidate].seconds or 0

    def ranked(self) -> list[Candidate]:
        """Of candidates with the same code, only the first, which was timed."""
        return sorted((c for c in self.outcomes if self.seconds(c) and self._measurer.binary(c)), key=self.seconds)

    def submit(self, candidate: Candidate, origin: str) -> Candidate:
        """Gives the candidate that stands for it: the first with its schedule."""
        first = self._by_schedule.setdefault(self._space.schedule(candidate), candidate)
        if first not in self.origins:
            self.origins[first] = origin
            self._pending += 1
            self._measurer.submit(first)
        return first

    def run(self, budget: Budget) -> None:
        dry = 0
        while budget.seconds_left and (self._pending or (dry < _DRY and len(self.origins) < budget.trials)):
            has_room = dry < _DRY and self._pending < 1.5 * self._measurer.width and len(self.origins) < budget.trials
            try:
                if has_room:
                    dry = 0 if self._draw(budget) else dry + 1
            except CompilerBug as bug:  # the rest of the space is still worth the card's time
                dry += 1
                print(f"a bug of the compiler: {bug}", file=sys.stderr)
            try:
                for report in self._measurer.collect(0 if has_room else 0.05):
                    self._pending -= report.candidate not in self.outcomes
                    self.outcomes[report.candidate] = report.outcome
            except CompilerBug as bug:
                self._pending -= 1
                print(f"a bug of the compiler: {bug}", *getattr(bug, "__notes__", ())[-1:], file=sys.stderr)

    def _draw(self, budget: Budget) -> bool:
        """Submits a batch. Says whether any of it was new."""
        before, elite = len(self.origins), self.ranked()[:_ELITE]
        is_due = 2 * sum(origin == "near" for origin in self.origins.values()) < before
        share = (0.8 if is_due else 0.25) if elite and budget.spent(before) > _RANDOM_FIRST else 0
        drawn = dict(
            (self._mutation(elite), "near") if self._rng.random() < share else (self._random(), "random")
            for _ in range(3 * self._measurer.width)
        )
        if self._space.prepare(drawn, lambda: not budget.seconds_left):
            for candidate, origin in drawn.items():
                if self._space.estimate(candidate) <= self._limit and len(self.origins) < budget.trials:
                    self.submit(candidate, origin)
        return len(self.origins) > before

    def _random(self) -> Candidate:
        """Like the space's `sample`, it keeps some defaults, for few draws that keep none are feasible."""
        sketch, kept = self._rng.choice(list(self._sketches.values())), self._rng.uniform(0, 0.5)
        values = {hole.name: self._rng.choice(hole.choices) for hole in sketch.holes if self._rng.random() >= kept}
        return self._space.candidate(sketch.name, values)

    def _mutation(self, elite: list[Candidate]) -> Candidate:
        candidate = elite[int(len(elite) * self._rng.random() ** 2)]
        for _ in range(self._rng.choice((1, 1, 2, 2, 3, 4))):
            candidate = self._rng.choice(self._space.neighbours(candidate) or [candidate])
        return candidate
