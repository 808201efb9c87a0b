"""The search space: the completions of one schedule, as sketches with holes.

Each sketch starts from the defaults of the rules. If those break a limit, holes are moved until they fit. The sketch
with the best estimate is then improved by a short local search, and gives the space's default.
"""

import math
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import islice
from typing import TypeGuard

from nautilus.codegen.ir.tile import TileKernel
from nautilus.codegen.lower import after_tile_passes, tile_program
from nautilus.codegen.passes.feasibility import checked_resources
from nautilus.codegen.to_tiles.kernels import build_tiles
from nautilus.errors import ArgumentError, LimitError, ScheduleError, suggest
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.syntax import schedule_ast
from nautilus.schedule.completion import SKETCHES, complete
from nautilus.schedule.directives import slots
from nautilus.schedule.holes import Choice, Chooser
from nautilus.schedule.plan.plan import Plan
from nautilus.schedule.problem import Problem
from nautilus.schedule.recurrences.forms import carries
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.rules.choose_rewrites import BLIND_FORKS
from nautilus.schedule.rules.place_stages import UNFUSED
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.cost.floor import rough_floor
from nautilus.tuners.cost.roofline import describe, estimate
from nautilus.tuners.cost.work import Work, count_work
from nautilus.tuners.protocol import BareSpace, Candidate, Hole, Sketch, Violation

_FEASIBILITY_TRIALS = 60  # candidates that may be tried to make a sketch's first guess feasible
_FORK_TRIALS = _FEASIBILITY_TRIALS // 2  # forks are many, and their stem is there to fall back on
LOCAL_SEARCH_TRIALS = 24  # to improve the best guess, in a kernel of one stage
_STAGE_SEARCHES = 3  # moving single stages may take as many trials as so many local searches
_RANDOM_TRIALS = 400  # draws of the user's holes, before a schedule is refused as infeasible
_DRAWS = 12  # of `sample`, before it settles for the defaults
_FAR_ABOVE, _SHORTEST_FLOOR = 2, 10e-6  # times the floor; seconds, below which one more launch would not pay
_FEW_SPILLS = 16  # registers, which are within the estimate's error
_MAPS_A_REDUCTION = 3  # take about as long to schedule, for most are inlined
BREADTH = 2.3  # a sketch is searched unless its estimate is this many times the best
_FORK_PENALTY = 1.15  # by this much an estimate must favour a fork over the way of the rules
_WELL_ESTIMATED = {"overlapped": 1.05}  # forks that change only the launch, and need less
_DEAR_WORKSPACE = 4 << 30  # bytes; a sketch that takes so many must be twice as fast as one that takes none
_IMPROVABLE = 1.6  # a local search seldom gains more than this factor
_IMPROVEMENT = 0.98  # of the time: a move that gains less is within the estimate's noise
_ON_ORDINARY_CORES = ("fma", "plain")  # sketches
_BARE = SKETCHES[-1]  # the sketch that only places stages


@dataclass(frozen=True)
class _Attempt:
    """What came of completing a sketch with some values for its holes: a schedule and its estimate, or an error."""

    chooser: Chooser
    schedule: Schedule | None = None
    error: ScheduleError | None = None
    seconds: float = math.inf
    tensor_operations: float = 0
    workspace: int = 0  # bytes
    floor: float = 0  # after an error: seconds that no choice of its holes could go below
    other_excess: float = 0  # after a limit was broken: by how much the later kernels break theirs
    culprits: frozenset[str] = frozenset()  # and the stages of all those kernels
    spills: bool = False  # by the estimate, its threads need far more registers than they have

    @property
    def is_illegal(self) -> bool:
        """Whether it failed for another reason than a limit of the hardware."""
        return self.error is not None and not isinstance(self.error, LimitError)

    @property
    def excess(self) -> float:
        return excess_of(self.error) + self.other_excess if self.error else 0.0

    @property
    def rank(self) -> tuple[bool, float, float]:
        """Sorts the feasible by time, then those over a limit by how far, then the illegal."""
        return self.is_illegal, self.excess, self.seconds

    def is_unrelated(self, hole: str) -> bool:
        """Whether a hole is of another kernel than those that broke a limit, and so is unlikely to mend one."""
        return bool(self.culprits) and _stage_of(hole) not in self.culprits and not hole.startswith("?")

    def clearly_beats(self, other: "_Attempt") -> bool:
        return self.rank < (other.is_illegal, other.excess, other.seconds * _IMPROVEMENT)

    def or_better(self, other: "_Attempt") -> "_Attempt":
        return other if other.clearly_beats(self) else self

    def moves(self) -> Iterator[tuple[str, Choice]]:
        """Yields each hole with the values next to its answer. Those of the kernels that broke a limit come first."""
        for name in sorted(self.chooser.asked, key=self.is_unrelated):
            for value in _around(self.chooser, name, everywhere=self.is_illegal):
                yield name, value


def _stage_of(hole: str) -> str:
    return hole.partition(".")[0]


_Guesses = dict[str, _Attempt]  # by the name of the sketch


def is_candidate_of(candidate: object, space: BareSpace) -> TypeGuard[Candidate]:
    """Whether what a plugin has proposed is a candidate of this space."""
    return (
        isinstance(candidate, Candidate)
        and any(sketch.name == candidate.sketch for sketch in space.sketches)
        and space.candidate(candidate.sketch, dict(candidate.values)) == candidate
    )


def excess_of(error: ScheduleError) -> float:
    """By what share a limit is broken; 1 for any other error."""
    return (error.needed - error.limit) / max(error.limit, 1) if isinstance(error, LimitError) else 1.0


def works_of(problem: Problem, plan: Plan, sizes: Mapping[str, int]) -> list[Work]:
    """Counts the work of each kernel of a plan. `sizes` are typical values of the dynamic ones."""
    return _works(problem, tile_program(plan), problem.values(sizes))


def _works(problem: Problem, kernels: Iterable[TileKernel], typical: Mapping[str, int]) -> list[Work]:
    return [count_work(kernel, checked_resources(kernel, problem.target), typical) for kernel in kernels]


def _contents(kernel: TileKernel) -> object:
    """A key that is equal for equal kernels."""
    return tuple(tuple(x.items()) if isinstance(x, Mapping) else x for x in vars(kernel).values())


def _matmul_operations(plan: Plan, sizes: Mapping[str, int]) -> int:
    """Counts the operations of the stages on tensor cores: two for a multiply-add, and none for padding."""
    stages = (member.stage for member in plan.members.values() if member.matmul)
    return sum(2 * math.prod(evaluate(extent_of(index), sizes) for index in stage.indices) for stage in stages)


def _workspace_bytes(plan: Plan, sizes: Mapping[str, int]) -> int:
    """The size of the stages that pass between kernels."""
    written = (plan.buffer_of(name) for name, member in plan.members.items() if member.write and not member.site)
    kept = (plan.exports[name] for carry in carries(plan.problem.algorithm) for name in carry.stored - {carry.root})
    stored = {x.name: x for x in (*written, *kept) if x.name not in plan.problem.views}.values()
    return sum(x.dtype.bytes * math.prod(evaluate(extent, sizes) for extent in x.shape) for x in stored)


def _workspace_seconds(plan: Plan, sizes: Mapping[str, int]) -> float:
    """The time to write and read once what L2 cannot hold of those."""
    target = plan.problem.target
    return 2 * max(_workspace_bytes(plan, sizes) - target.l2_bytes, 0) / target.memory_rate


def _with_penalty(sketch: str, attempt: _Attempt) -> float:
    for_forks = max((_WELL_ESTIMATED.get(fork, _FORK_PENALTY) for fork in sketch.split("+")[1:]), default=1)
    return attempt.seconds * for_forks * (1 + attempt.workspace / _DEAR_WORKSPACE)


def _all_failed(guesses: _Guesses) -> bool:
    return all(guess.error for guess in guesses.values())


class SearchSpace:
    """Implements `Space`. If the schedule has no legal completion, `sketches` and `default` raise the reason."""

    def __init__(
        self,
        problem: Problem,
        partial: Schedule,
        sizes: Mapping[str, int] | None = None,
        local_trials: int = LOCAL_SEARCH_TRIALS,
        breadth: float = BREADTH,
    ) -> None:
        self._problem, self._partial = problem.at(sizes or {}), partial
        self._typical, self._breadth = problem.values(sizes or {}), breadth
        self._attempts: dict[tuple[str, frozenset[tuple[str, Choice]]], _Attempt] = {}
        self._works: dict[Schedule, list[Work]] = {}  # many values of the holes come to the same schedule
        self._kernel_works: dict[object, Work] = {}  # and most schedules differ in only one kernel
        effort = sum(
            1 if stage.reduction else 1 / _MAPS_A_REDUCTION for stage in restructured(problem, ()).algorithm.stages
        )
        self.local_trials = int(local_trials * 2 / (max(effort, 1) + 1))  # fewer, where each takes longer

    def _attempt(self, sketch: str, values: Mapping[str, Choice]) -> _Attempt:
        key = sketch, frozenset(values.items())
        if key not in self._attempts:
            self._attempts[key] = self._complete(sketch, Chooser(values))
        return self._attempts[key]

    def _complete(self, sketch: str, chooser: Chooser) -> _Attempt:
        try:
            schedule, plan = complete(self._problem, self._partial, sketch, chooser)
            broken = {} if schedule in self._works else self._count(schedule, plan)
        except ScheduleError as error:
            return _Attempt(chooser, error=error.with_traceback(None))
        if broken:
            first, *others = broken.values()
            members = (x.name for root in broken.keys() & plan.kernels.keys() for x in plan.kernels[root].members)
            floor, excess = _workspace_seconds(plan, self._typical), sum(map(excess_of, others))
            return _Attempt(chooser, error=first, floor=floor, other_excess=excess, culprits=frozenset(members))
        works = self._works[schedule]
        estimates = [estimate(work, self._problem.target) for work in works]
        seconds, spills = sum(x.seconds for x in estimates), any(x.spilled > _FEW_SPILLS for x in estimates)
        issued = sum(work.tensor_operations * work.tasks for work in works)
        operations = min(issued, _matmul_operations(plan, self._typical))
        workspace = _workspace_bytes(plan, self._typical)
        return _Attempt(chooser, schedule, None, seconds, operations, workspace, spills=spills)

    def _count(self, schedule: Schedule, plan: Plan) -> dict[str, LimitError]:
        """Counts the work of a schedule's kernels. Returns the limits that any of them break."""
        works, broken = list[Work](), dict[str, LimitError]()
        for kernel in build_tiles(plan):
            try:
                if (key := _contents(kernel)) not in self._kernel_works:
                    (self._kernel_works[key],) = _works(self._problem, [after_tile_passes(kernel)], self._typical)
                works.append(self._kernel_works[key])
            except LimitError as error:
                broken[kernel.name] = error.with_traceback(None)
        if not broken:
            self._works[schedule] = works
        return broken

    def _improved(self, sketch: str, start: _Attempt, trials: int) -> _Attempt:
        """Moves one hole at a time while that helps. Holes that have not moved keep following the others."""
        best, centre = start, None
        while best is not centre:
            centre = best
            for name, value in islice(centre.moves(), trials):
                trials -= 1
                best = best.or_better(self._attempt(sketch, {**best.chooser.given, name: value}))
        return best

    def _repaired(self, sketch: str, centre: _Attempt, trials: int) -> _Attempt:
        """Moves holes until a guess is feasible and does not spill, or the trials are spent.

        Each round takes the best single move. If limits are still broken, as when several kernels break their own, it
        adds the next best moves of other stages.
        """
        while centre.error or centre.spills:
            helpful: list[tuple[str, Choice, _Attempt]] = []
            for name, value in islice(centre.moves(), trials):
                if helpful and centre.is_unrelated(name):
                    break
                trials -= 1
                if (other := self._attempt(sketch, {**centre.chooser.given, name: value})).clearly_beats(centre):
                    helpful.append((name, value, other))
            if not helpful:
                break
            centre = reduce(_Attempt.or_better, (other for _, _, other in helpful))
            for name, value, _ in sorted(helpful, key=lambda move: move[2].rank):
                if centre.error and _stage_of(name) not in map(_stage_of, centre.chooser.given):
                    centre = centre.or_better(self._attempt(sketch, {**centre.chooser.given, name: value}))
        return centre

    def _first_guess(self, sketch: str, trials: int = _FEASIBILITY_TRIALS) -> _Attempt:
        """The sketch's defaults, moved until they are feasible and do not spill, or as near as these trials get."""
        return self._repaired(sketch, self._attempt(sketch, {}), trials)

    @cached_property
    def _starts(self) -> _Guesses:
        """A feasible first guess for each sketch that has one."""
        is_open = not self._partial.as_written
        guesses = self._guess_by_instruction() if is_open else {_BARE: self._first_guess(_BARE)}
        self._add_forks(guesses)
        if is_open and _all_failed(guesses):
            unfused = [f"{name}+{UNFUSED}" for name in guesses if "+" not in name]
            guesses |= {name: self._first_guess(name) for name in unfused}
        if is_open and _all_failed(guesses):
            self._add_bare(guesses)
        self._draw_written_holes(guesses)
        # Of sketches that come to the same, the plainest gives its name.
        plainest_last = sorted(guesses.items(), key=lambda item: -item[0].count("+"))
        distinct = {guess.schedule: name for name, guess in plainest_last if guess.error is None}
        if not distinct:
            raise self._refusal(guesses)
        return {name: guesses[name] for name in distinct.values()}

    def _guess_by_instruction(self) -> _Guesses:
        """A first guess for each instruction that is worth a look, and for none. Without a matmul they are all one."""
        guesses: _Guesses = {}
        for name in (name for name in SKETCHES if name in (*self._problem.target.instructions, "plain")):
            if name in _ON_ORDINARY_CORES and self._need_tensor_cores(guesses.values()):
                continue
            guess = self._first_guess(name)
            if not guesses and not guess.chooser.has_matmul:
                return {"plain": guess}
            guesses[name] = guess
        return guesses

    def _need_tensor_cores(self, guesses: Iterable[_Attempt]) -> bool:
        """Whether ordinary cores, even at their peak, would take too long for the matmuls to be worth searching."""
        peak = self._problem.target.fma_rate
        return any(guess.tensor_operations / peak > self._breadth * guess.seconds for guess in guesses)

    def _add_forks(self, guesses: _Guesses) -> None:
        """Adds the forks of the best guess, then of any that beats it, and so on; of all, if the best is illegal."""
        best = min(reversed(guesses), key=lambda name: guesses[name].rank)
        tried: set[frozenset[str]] = set()
        instructions = [name for name in guesses if name not in ("plain", _BARE)]
        left = _STAGE_SEARCHES * self.local_trials  # for the forks of single stages, of which there is no end

        def add(name: str, trials: int) -> int:
            """Returns the number of candidates that it took."""
            before = len(self._attempts)
            if (parts := frozenset(name.split("+"))) not in tried:
                tried.add(parts)
                is_hopeless = self._attempt(name, {}).floor > self._breadth * guesses[best].seconds
                guesses[name] = self._first_guess(name, 0 if is_hopeless else trials)
            return len(self._attempts) - before

        while True:
            for stem in list(guesses) if guesses[best].is_illegal else [best]:
                for fork in guesses[stem].chooser.forks:
                    add(f"{stem}+{fork}", _FORK_TRIALS)
                for fork in guesses[stem].chooser.stage_forks if self._is_far_above_floor(guesses[stem]) else ():
                    left -= add(f"{stem}+{fork}", min(left, _FORK_TRIALS) // _STAGE_SEARCHES) if left > 0 else 0
            leader = min(guesses, key=lambda name: guesses[name].rank)
            if leader.startswith("plain+"):  # the fork may have removed what kept an instruction from serving
                for unit in instructions:
                    add(leader.replace("plain", unit, 1), _FORK_TRIALS)
                leader = min(guesses, key=lambda name: guesses[name].rank)
            if guesses[leader].rank >= guesses[best].rank:
                return
            best = leader

    def _is_far_above_floor(self, guess: _Attempt) -> bool:
        """Whether a guess is slow enough to be worth moving single stages."""
        floor = rough_floor(self._problem, guess.tensor_operations, self._typical)
        return guess.seconds > _FAR_ABOVE * max(floor.seconds, _SHORTEST_FLOOR)

    def _add_bare(self, failed: _Guesses) -> None:
        """Adds the last resort. If that works and the user wrote no schedule, warns of why the others failed."""
        bare = self._first_guess(_BARE)
        if not bare.error and not self._partial.directives:
            reason = self._refusal(failed).message
            message = f"{self._problem.algorithm.name} gets no tiles or threads, and will be very slow: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        failed[_BARE] = bare

    def _draw_written_holes(self, guesses: _Guesses) -> None:
        """While no guess is feasible, tries random values for the holes that the user wrote."""
        rng = random.Random(0)
        for name, guess in guesses.items():
            holes = {hole: choices for hole, choices in guess.chooser.asked.items() if hole.startswith("?")}
            # Twice as many draws as there are points will meet most of them.
            draws = min(_RANDOM_TRIALS, 2 * math.prod(map(len, holes.values()))) if holes else 0
            for _ in range(draws):
                if not _all_failed(guesses):
                    return
                draw = self._attempt(name, {hole: rng.choice(choices) for hole, choices in holes.items()})
                guesses[name] = min(guesses[name], draw, key=lambda attempt: attempt.rank)

    def _refusal(self, guesses: _Guesses) -> ScheduleError:
        """Picks the error to report: one in what the user wrote, or else the limit that was nearest to being met."""
        attempts = list(guesses.values())  # nothing was added to the last
        lines = {directive.span.line for directive in self._partial.directives if directive.span}

        def relevance(attempt: _Attempt) -> tuple[bool, bool, bool, bool, bool, float]:
            span, is_limit = attempt.error.span if attempt.error else None, isinstance(attempt.error, LimitError)
            is_written = span is not None and span.line in lines
            stops_all = not is_limit and all(other.error and other.error.span == span for other in attempts[:-1])
            return is_written, span is not None, is_limit, stops_all, attempt is attempts[-1], -attempt.excess

        error = max(reversed(attempts), key=relevance).error
        assert error is not None
        holes = [x for d in self._partial.directives for _, _, x in slots(d) if isinstance(x, schedule_ast.Hole)]
        if holes and isinstance(error, LimitError):
            names = ", ".join(dict.fromkeys(f"?{hole.name}" for hole in holes))
            return ScheduleError(f"no choice for {names} is feasible: {error.message}", holes[0].span, error.hint)
        return error

    @cached_property
    def _best(self) -> tuple[str, _Attempt]:
        """The default: the sketch with the best estimate, after a local search."""
        starts = self._starts
        # Estimates know nothing of the data, so they cannot rank or improve sketches whose speed depends on it.
        ranked = [name for name in starts if set(name.split("+")).isdisjoint(BLIND_FORKS)] or list(starts)
        trials = self.local_trials if len(ranked) == len(starts) else 0
        name = min(ranked, key=lambda name: _with_penalty(name, starts[name]))
        found = {name: self._improved(name, starts[name], trials)}
        stem = name.partition("+")[0]  # a fork may have won only against a poor first guess
        if stem != name and stem in ranked and starts[stem].seconds <= _IMPROVABLE * found[name].seconds:
            found[stem] = self._improved(stem, starts[stem], trials)
        return min(found.items(), key=lambda item: _with_penalty(*item))

    @cached_property
    def _defaults(self) -> dict[str, tuple[Sketch, dict[str, Choice]]]:
        """Each sketch with its holes, and their default values."""
        found = {}
        best_name, best = self._best
        for name, start in self._starts.items():
            # Which questions a rule asks may depend on the answers so far.
            choosers = [start.chooser, best.chooser] if name == best_name else [start.chooser]
            holes: dict[str, dict[Choice, None]] = {}
            for hole, choices in (item for chooser in choosers for item in chooser.asked.items()):
                holes.setdefault(hole, {}).update(dict.fromkeys(choices))
            values = {hole: value for chooser in choosers for hole, value in chooser.answers.items()}
            self._attempts[name, frozenset(values.items())] = best if name == best_name else start  # it would recur
            found[name] = Sketch(name, tuple(Hole(hole, _ordered(choices)) for hole, choices in holes.items())), values
        return found

    @property
    def sketches(self) -> tuple[Sketch, ...]:
        """The sketches whose first guess is not hopeless, the most promising first."""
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
        """Draws a feasible candidate. After each draw that fails, the next keeps more of the sketch's defaults."""
        sketch = rng.choice(self.sketches)
        for draw in range(_DRAWS):
            values = {hole.name: rng.choice(hole.choices) for hole in sketch.holes if rng.random() >= draw / _DRAWS}
            candidate = self.candidate(sketch.name, values)
            if not self.violations(candidate):
                return candidate
        return self.candidate(sketch.name, {})

    def neighbours(self, candidate: Candidate) -> list[Candidate]:
        values = dict(candidate.values)
        chooser = Chooser({}, {hole.name: hole.choices for hole in self._defaults[candidate.sketch][0].holes}, values)
        moves = ((name, value) for name in values for value in _around(chooser, name, everywhere=False))
        return [self.candidate(candidate.sketch, {**values, name: value}) for name, value in moves]

    def _known(self, candidate: Candidate) -> _Attempt | None:
        return self._attempts.get((candidate.sketch, frozenset(candidate.values)))

    def _outcome(self, candidate: Candidate) -> _Attempt:
        return self._attempt(candidate.sketch, dict(candidate.values))

    def violations(self, candidate: Candidate) -> list[Violation]:
        attempt = self._outcome(candidate)
        return [Violation(attempt.error.message, attempt.excess)] if attempt.error else []

    def features(self, candidate: Candidate) -> dict[str, float]:
        attempt = self._outcome(candidate)
        return {} if attempt.error else describe(self._works[self.schedule(candidate)], self._problem.target)

    def estimate(self, candidate: Candidate) -> float:
        return self._outcome(candidate).seconds

    def schedule(self, candidate: Candidate) -> Schedule:
        attempt = self._outcome(candidate)
        if attempt.schedule is None:
            raise attempt.error or AssertionError
        return attempt.schedule


def _ordered(choices: Mapping[Choice, None]) -> tuple[Choice, ...]:
    return tuple(sorted(choices, key=lambda choice: choice if isinstance(choice, int) else 0))


def _around(chooser: Chooser, name: str, everywhere: bool) -> Iterator[Choice]:
    """Yields the choices next to a hole's answer; for words, or if `everywhere`, all the others."""
    choices, answer = chooser.asked[name], chooser.answers[name]
    for at, choice in enumerate(choices):
        distance = abs(at - choices.index(answer))
        if distance == 1 or (distance > 0 and (everywhere or isinstance(choice, str))):
            yield choice
