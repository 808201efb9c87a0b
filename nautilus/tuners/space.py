"""The search space: the completions of one schedule, as sketches with holes."""

import math
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeGuard

from nautilus.codegen.lower import tile_program
from nautilus.codegen.passes.allocate import allocate
from nautilus.errors import ArgumentError, LimitError, ScheduleError, suggest
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.syntax import schedule_ast
from nautilus.schedule.completion import SKETCHES, complete
from nautilus.schedule.directives import slots
from nautilus.schedule.holes import Choice, Chooser
from nautilus.schedule.plan.plan import Plan
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.rules.choose_rewrites import BLIND_FORKS
from nautilus.schedule.rules.place_stages import UNFUSED
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.cost.roofline import describe
from nautilus.tuners.cost.work import Work, count_work
from nautilus.tuners.protocol import BareSpace

_REPAIRS = 60  # candidates that are judged to make a sketch's first guess feasible
POLISHES = 24  # and to improve the best
_LAST_RESORT = 400  # random draws, before a schedule with holes is refused
_DRAWS = 12
BREADTH = 2.3  # a sketch is searched unless its estimate is this many times the best
_ON_ORDINARY_CORES = ("fma", "plain")  # sketches
_DOUBT = 1.15  # by this much an estimate must favour a fork over the way of the rules


@dataclass(frozen=True)
class Hole:
    name: str
    choices: tuple[int | str, ...]  # in order: neighbours are alike


@dataclass(frozen=True)
class Sketch:
    name: str
    holes: tuple[Hole, ...]


@dataclass(frozen=True)
class Candidate:
    sketch: str
    values: tuple[tuple[str, int | str], ...]


@dataclass(frozen=True)
class Violation:
    message: str
    excess: float  # how far over the limit, as a share of it; 1 if that has no measure


@dataclass(frozen=True)
class _Verdict:
    chooser: Chooser
    schedule: Schedule | None = None
    error: ScheduleError | None = None
    seconds: float = math.inf
    features: Mapping[str, float] | None = None
    tensor_operations: float = 0
    floor: float = 0  # seconds that no choice of its holes could go below

    @property
    def excess(self) -> float:
        return excess_of(self.error) if self.error else 0.0

    @property
    def rank(self) -> tuple[bool, float, float]:
        return self.error is not None and not isinstance(self.error, LimitError), self.excess, self.seconds


def is_candidate_of(candidate: object, space: BareSpace) -> TypeGuard[Candidate]:
    """For what a plugin proposes."""
    return (
        isinstance(candidate, Candidate)
        and any(sketch.name == candidate.sketch for sketch in space.sketches)
        and space.candidate(candidate.sketch, dict(candidate.values)) == candidate
    )


def excess_of(error: ScheduleError) -> float:
    """By what share a limit is broken; 1 for any other error."""
    return (error.needed - error.limit) / max(error.limit, 1) if isinstance(error, LimitError) else 1.0


def works_of(problem: Problem, plan: Plan, sizes: Mapping[str, int]) -> list[Work]:
    """`sizes` are typical values of the dynamic ones."""
    typical = problem.values(sizes)
    return [count_work(kernel, allocate(kernel, problem.target), typical) for kernel in tile_program(plan)]


def _product_operations(plan: Plan, sizes: Mapping[str, int]) -> int:
    """Of the stages on tensor cores, with a multiply-add as two, and without the padding of their tiles."""
    stages = (placed.stage for placed in plan.stages.values() if placed.matmul)
    return sum(2 * math.prod(evaluate(extent_of(index), sizes) for index in stage.indices) for stage in stages)


def _workspace_seconds(plan: Plan, sizes: Mapping[str, int]) -> float:
    """The time to write and read once what L2 cannot hold of the stages that pass between kernels."""
    target, stored = plan.problem.target, (x for x in plan.buffers.values() if x.name not in plan.problem.views)
    size = sum(x.dtype.bytes * math.prod(evaluate(extent, sizes) for extent in x.shape) for x in stored)
    return 2 * max(size - target.l2_bytes, 0) / target.memory_rate


class SearchSpace:
    """Implements `Space`. If the schedule has no legal completion, `sketches` and `default` raise the reason."""

    def __init__(
        self,
        problem: Problem,
        partial: Schedule,
        sizes: Mapping[str, int] | None = None,
        polishes: int = POLISHES,
        breadth: float = BREADTH,
    ) -> None:
        self._problem, self._partial, self._sizes = problem.at(sizes or {}), partial, sizes or {}
        self._breadth = breadth
        self._verdicts: dict[tuple[str, frozenset[tuple[str, Choice]]], _Verdict] = {}
        self._costs: dict[Schedule, _Verdict] = {}
        self.polishes = polishes * 2 // (len(problem.algorithm.stages) + 1)  # fewer, where each takes longer

    def _judge(self, sketch: str, values: Mapping[str, Choice]) -> _Verdict:
        key = sketch, frozenset(values.items())
        if key not in self._verdicts:
            chooser, target, floor = Chooser(values), self._problem.target, 0.0
            try:
                schedule, plan = complete(self._problem, self._partial, sketch, chooser)
                floor = _workspace_seconds(plan, self._problem.values(self._sizes))
                if schedule not in self._costs:
                    works = works_of(self._problem, plan, self._sizes)
                    features, issued = describe(works, target), sum(x.tensor_operations * x.tasks for x in works)
                    needed = min(issued, _product_operations(plan, self._problem.values(self._sizes)))
                    self._costs[schedule] = _Verdict(chooser, schedule, None, features["seconds"], features, needed)
                self._verdicts[key] = replace(self._costs[schedule], chooser=chooser)
            except ScheduleError as error:
                self._verdicts[key] = _Verdict(chooser, error=error.with_traceback(None), floor=floor)
        return self._verdicts[key]

    def _descend(self, sketch: str, start: _Verdict, trials: int, until_feasible: bool) -> _Verdict:
        """Moves one hole at a time while that helps. Holes that have not moved keep following the others."""
        best, has_moved = start, True
        while has_moved and not (until_feasible and best.error is None):
            has_moved, centre = False, best
            for name in centre.chooser.asked:
                for value in _around(centre.chooser, name, everywhere=centre.rank[0]):
                    if trials <= 0:
                        return best
                    trials -= 1
                    # A repair takes the best single move; polishing takes each that it finds.
                    other = self._judge(sketch, {**(centre if until_feasible else best).chooser.given, name: value})
                    if other.rank < (*best.rank[:2], best.seconds * 0.98):
                        best, has_moved = other, True
        return best

    @cached_property
    def _starts(self) -> dict[str, _Verdict]:
        """For each sketch that has one, a feasible first guess."""
        names = SKETCHES[-1:] if self._partial.as_written else SKETCHES
        guesses: dict[str, _Verdict] = {}
        for name in names:
            if name in _ON_ORDINARY_CORES and self._need_tensor_cores(guesses.values()):
                continue
            if name in (*self._problem.target.instructions, "plain") or len(names) == 1:
                guesses[name] = self._descend(name, self._judge(name, {}), _REPAIRS, until_feasible=True)
                if len(guesses) == 1 < len(names) and not guesses[name].chooser.has_matmul:
                    guesses = {"plain": guesses[name]}
                    break
        best = min(reversed(guesses), key=lambda name: guesses[name].rank)
        forked: list[set[str]] = []
        while best:  # forks of the best, and of those that are better still; of all, if even the best has failed
            stems = list(guesses) if guesses[best].rank[0] else [best]
            for name in (f"{stem}+{fork}" for stem in stems for fork in guesses[stem].chooser.forks):
                if set(name.split("+")) not in forked:
                    forked.append(set(name.split("+")))
                    first = self._judge(name, {})
                    is_hopeless = first.floor > self._breadth * guesses[best].seconds
                    guesses[name] = self._descend(name, first, 0 if is_hopeless else _REPAIRS // 2, until_feasible=True)
            leader = min(guesses, key=lambda name: guesses[name].rank)
            best = leader if guesses[leader].rank < guesses[best].rank else ""
        if "bare" not in guesses and all(guess.error for guess in guesses.values()):
            for name in [f"{name}+{UNFUSED}" for name in guesses if "+" not in name]:
                guesses[name] = self._descend(name, self._judge(name, {}), _REPAIRS, until_feasible=True)
        if "bare" not in guesses and all(guess.error for guess in guesses.values()):
            guesses["bare"] = self._descend("bare", self._judge("bare", {}), _REPAIRS, until_feasible=True)
            if not guesses["bare"].error and not self._partial.directives:
                reason = self._refusal({name: guess for name, guess in guesses.items() if guess.error}).message
                message = f"{self._problem.algorithm.name} gets no tiles or threads, and will be very slow: {reason}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        rng = random.Random(0)
        for name, guess in guesses.items():
            holes = {hole: choices for hole, choices in guess.chooser.asked.items() if hole.startswith("?")}
            for _ in range(min(_LAST_RESORT, 2 * math.prod(map(len, holes.values()))) if holes else 0):
                if all(other.error for other in guesses.values()):
                    draw = self._judge(name, {hole: rng.choice(choices) for hole, choices in holes.items()})
                    guesses[name] = min(guesses[name], draw, key=lambda verdict: verdict.rank)
        # Of sketches that come to the same, the plainest gives its name.
        plainest_last = sorted(guesses.items(), key=lambda item: -item[0].count("+"))
        distinct = {guess.schedule: name for name, guess in plainest_last if guess.error is None}
        if not distinct:
            raise self._refusal(guesses)
        return {name: guesses[name] for name in distinct.values()}

    def _need_tensor_cores(self, guesses: Iterable[_Verdict]) -> bool:
        """Whether ordinary cores, even at their peak, would take too long for the products to be worth searching."""
        peak = self._problem.target.fma_rate
        return any(guess.tensor_operations / peak > self._breadth * guess.seconds for guess in guesses)

    def _refusal(self, guesses: Mapping[str, _Verdict]) -> ScheduleError:
        """An error in what the user wrote, if there is one; else the limit that came nearest to being met."""
        verdicts = list(guesses.values())  # nothing was added to the last
        lines = {directive.span.line for directive in self._partial.directives if directive.span}

        def relevance(verdict: _Verdict) -> tuple[bool, bool, bool, bool, float]:
            span, is_limit = verdict.error.span if verdict.error else None, isinstance(verdict.error, LimitError)
            is_written = span is not None and span.line in lines
            return is_written, span is not None, is_limit, verdict is verdicts[-1], -verdict.excess

        error = max(reversed(verdicts), key=relevance).error
        assert error is not None
        holes = [x for d in self._partial.directives for _, _, x in slots(d) if isinstance(x, schedule_ast.Hole)]
        if holes and isinstance(error, LimitError):
            names = ", ".join(dict.fromkeys(f"?{hole.name}" for hole in holes))
            return ScheduleError(f"no choice for {names} is feasible: {error.message}", holes[0].span, error.hint)
        return error

    @cached_property
    def _best(self) -> tuple[str, _Verdict]:
        seeing = [name for name in self._starts if set(name.split("+")).isdisjoint(BLIND_FORKS)] or self._starts
        name = min(seeing, key=lambda name: self._starts[name].seconds * (_DOUBT if "+" in name else 1))
        polishes = self.polishes * (len(seeing) == len(self._starts))  # estimates know nothing of the data
        return name, self._descend(name, self._starts[name], polishes, until_feasible=False)

    @cached_property
    def _defaults(self) -> dict[str, tuple[Sketch, dict[str, Choice]]]:
        found = {}
        for name, start in self._starts.items():
            # Which questions a rule asks may depend on the answers so far.
            choosers = [start.chooser, *[self._best[1].chooser] * (name == self._best[0])]
            holes: dict[str, dict[Choice, None]] = {}
            for hole, choices in (item for chooser in choosers for item in chooser.asked.items()):
                holes.setdefault(hole, {}).update(dict.fromkeys(choices))
            values = {hole: value for chooser in choosers for hole, value in chooser.answers.items()}
            found[name] = Sketch(name, tuple(Hole(hole, _ordered(choices)) for hole, choices in holes.items())), values
        return found

    @property
    def sketches(self) -> tuple[Sketch, ...]:
        """Those whose first guess is not hopeless, the most promising first."""
        seconds = {name: self.estimate(self.candidate(name, {})) for name in self._defaults}
        names = [name for name in seconds if seconds[name] <= self._breadth * seconds[self._best[0]]]
        return tuple(self._defaults[name][0] for name in sorted(names, key=seconds.__getitem__))

    @property
    def default(self) -> Candidate:
        return self.candidate(self._best[0], {})

    def candidate(self, sketch: str, values: Mapping[str, Choice]) -> Candidate:
        if sketch not in self._defaults:
            raise ArgumentError(f"there is no sketch {sketch!r}", hint=suggest(sketch, self._defaults))
        found, defaults = self._defaults[sketch]
        chosen = (
            next((x for x in hole.choices if x == values.get(hole.name)), defaults[hole.name]) for hole in found.holes
        )
        return Candidate(sketch, tuple(zip((hole.name for hole in found.holes), chosen, strict=True)))

    def sample(self, rng: random.Random) -> Candidate:
        """Each draw that fails keeps more of the sketch's defaults."""
        sketch = rng.choice(self.sketches)
        for attempt in range(_DRAWS):
            values = {hole.name: rng.choice(hole.choices) for hole in sketch.holes if rng.random() >= attempt / _DRAWS}
            candidate = self.candidate(sketch.name, values)
            if not self.violations(candidate):
                return candidate
        return self.candidate(sketch.name, {})

    def neighbours(self, candidate: Candidate) -> list[Candidate]:
        values = dict(candidate.values)
        chooser = Chooser({}, {hole.name: hole.choices for hole in self._defaults[candidate.sketch][0].holes}, values)
        moves = ((name, value) for name in values for value in _around(chooser, name, everywhere=False))
        return [self.candidate(candidate.sketch, {**values, name: value}) for name, value in moves]

    def _verdict(self, candidate: Candidate) -> _Verdict:
        return self._judge(candidate.sketch, dict(candidate.values))

    def violations(self, candidate: Candidate) -> list[Violation]:
        verdict = self._verdict(candidate)
        return [Violation(verdict.error.message, verdict.excess)] if verdict.error else []

    def features(self, candidate: Candidate) -> dict[str, float]:
        return dict(self._verdict(candidate).features or {})

    def estimate(self, candidate: Candidate) -> float:
        return self._verdict(candidate).seconds

    def schedule(self, candidate: Candidate) -> Schedule:
        verdict = self._verdict(candidate)
        if verdict.schedule is None:
            raise verdict.error or AssertionError
        return verdict.schedule


def _ordered(choices: Mapping[Choice, None]) -> tuple[Choice, ...]:
    return tuple(sorted(choices, key=lambda choice: choice if isinstance(choice, int) else 0))


def _around(chooser: Chooser, name: str, everywhere: bool) -> Iterator[Choice]:
    """The choices next to a hole's answer; for words, all the others."""
    choices, answer = chooser.asked[name], chooser.answers[name]
    for at, choice in enumerate(choices):
        distance = abs(at - choices.index(answer))
        if distance == 1 or (distance and (everywhere or isinstance(choice, str))):
            yield choice
