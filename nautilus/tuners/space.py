"""The search space: the completions of one schedule, as sketches with holes.

Each sketch starts from the defaults of the rules. If those break a limit, holes are moved until they fit. The sketch
with the best estimate is then improved by a short local search, and gives the space's default.
"""

import math
import random
import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TypeGuard

from nautilus.codegen.lower import tile_program
from nautilus.errors import ArgumentError, LimitError, ScheduleError, suggest
from nautilus.lang.syntax import schedule_ast
from nautilus.schedule.completion import SKETCHES
from nautilus.schedule.directives import slots
from nautilus.schedule.holes import Choice, Chooser
from nautilus.schedule.plan.plan import Plan
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.rules.choose_rewrites import depends_on_data
from nautilus.schedule.rules.place_stages import UNFUSED
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.attempts import FEASIBILITY_TRIALS, Attempt, HoleSearch, choices_around, count_works
from nautilus.tuners.cost.floor import rough_floor
from nautilus.tuners.cost.roofline import describe
from nautilus.tuners.cost.work import Work
from nautilus.tuners.protocol import BareSpace, Candidate, Hole, Sketch, Violation

_FORK_TRIALS = FEASIBILITY_TRIALS // 2  # forks are many, and the sketch without them is there to fall back on
LOCAL_SEARCH_TRIALS = 24  # to improve the best guess, in a kernel of one stage
_STAGE_SEARCHES = 3  # moving single stages may take as many trials as so many local searches
_RANDOM_TRIALS = 400  # draws of the user's holes, before a schedule is refused as infeasible
_DRAWS = 12  # of `sample`, before it settles for the defaults
_FAR_ABOVE = 2  # a guess that takes so many times its floor is worth moving single stages
_SHORTEST_FLOOR = 10e-6  # seconds, below which one more launch would not pay
_MAPS_A_REDUCTION = 3  # so many maps take as long to schedule as one reduction, for most are inlined
BREADTH = 2.3  # a sketch is searched unless its estimate is this many times the best
_FORK_PENALTY = 1.15  # by this much an estimate must favour a fork over the way of the rules
_WELL_ESTIMATED = {"overlapped": 1.05}  # forks that change only the launch, and need less
_DEAR_WORKSPACE = 4 << 30  # bytes; a sketch that takes so many must be twice as fast as one that takes none
_IMPROVABLE = 1.6  # a local search seldom gains more than this factor
_ON_ORDINARY_CORES = ("fma", "plain")  # sketches
_BARE = SKETCHES[-1]  # the sketch that only places stages


_Guesses = dict[str, Attempt]  # by the name of the sketch


def is_candidate_of(candidate: object, space: BareSpace) -> TypeGuard[Candidate]:
    """Whether what a plugin has proposed is a candidate of this space."""
    return (
        isinstance(candidate, Candidate)
        and any(sketch.name == candidate.sketch for sketch in space.sketches)
        and space.candidate(candidate.sketch, dict(candidate.values)) == candidate
    )


def works_of(problem: Problem, plan: Plan, sizes: Mapping[str, int]) -> list[Work]:
    """Counts the work of each kernel of a plan. `sizes` are typical values of the dynamic ones."""
    return count_works(problem, tile_program(plan), problem.values(sizes))


def _with_penalty(sketch: str, attempt: Attempt) -> float:
    """The estimated time by which sketches are compared, with a handicap for forks and for a large workspace."""
    for_forks = max((_WELL_ESTIMATED.get(fork, _FORK_PENALTY) for fork in sketch.split("+")[1:]), default=1)
    return attempt.seconds * for_forks * (1 + attempt.workspace / _DEAR_WORKSPACE)


def _all_failed(guesses: _Guesses) -> bool:
    return all(guess.error for guess in guesses.values())


def _forks_of_a_close_loser(guesses: _Guesses, best: str) -> list[str]:
    """The forks of the fastest instruction, if it has lost narrowly. The winner may have none of them."""
    name, fastest = next(iter(guesses.items()))
    is_close = not fastest.error and fastest.seconds <= _IMPROVABLE * guesses[best].seconds
    return [f"{name}+{fork}" for fork in fastest.chooser.forks] if is_close else []


class SearchSpace(HoleSearch):
    """Implements `Space`. If the schedule has no legal completion, `sketches` and `default` raise the reason."""

    def __init__(
        self,
        problem: Problem,
        partial: Schedule,
        sizes: Mapping[str, int] | None = None,
        local_trials: int = LOCAL_SEARCH_TRIALS,
        breadth: float = BREADTH,
    ) -> None:
        super().__init__(problem, partial, sizes or {})
        self._breadth = breadth
        effort = sum(
            1 if stage.reduction else 1 / _MAPS_A_REDUCTION for stage in restructured(problem, ()).algorithm.stages
        )
        self.local_trials = int(local_trials * 2 / (max(effort, 1) + 1))  # fewer, where each takes longer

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

    def _need_tensor_cores(self, guesses: Iterable[Attempt]) -> bool:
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

        for name in _forks_of_a_close_loser(guesses, best):
            add(name, _FORK_TRIALS)
        while True:
            for stem in list(guesses) if guesses[best].is_illegal else [best]:
                for fork in guesses[stem].chooser.forks:
                    add(f"{stem}+{fork}", _FORK_TRIALS)
                for fork in self._stage_forks(guesses[stem]):
                    left -= add(f"{stem}+{fork}", min(left, _FORK_TRIALS) // _STAGE_SEARCHES) if left > 0 else 0
            leader = min(guesses, key=lambda name: guesses[name].rank)
            # A fork may have removed what kept an instruction from serving.
            for unit in instructions if leader.startswith("plain+") else ():
                add(leader.replace("plain", unit, 1), _FORK_TRIALS)
            leader = min(guesses, key=lambda name: guesses[name].rank)
            if guesses[leader].rank >= guesses[best].rank:
                return
            best = leader

    def _stage_forks(self, guess: Attempt) -> Iterable[str]:
        """The forks that move single stages, if a guess is far enough above its floor to be worth them."""
        floor = rough_floor(self._problem, guess.tensor_operations, self._typical)
        return guess.chooser.stage_forks if guess.seconds > _FAR_ABOVE * max(floor.seconds, _SHORTEST_FLOOR) else ()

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
        attempts = list(guesses.values())  # the last is the bare sketch, to which the rules added least
        lines = {directive.span.line for directive in self._partial.directives if directive.span}

        def relevance(attempt: Attempt) -> tuple[bool, bool, bool, bool, bool, float]:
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
    def _best(self) -> tuple[str, Attempt]:
        """The default: the sketch with the best estimate, after a local search."""
        starts = self._starts
        # Estimates know nothing of the data, so they cannot rank or improve sketches whose speed depends on it.
        ranked = [name for name in starts if not depends_on_data(name)] or list(starts)
        trials = self.local_trials if len(ranked) == len(starts) else 0
        name = min(ranked, key=lambda name: _with_penalty(name, starts[name]))
        found = {name: self._improved(name, starts[name], trials)}
        # A fork may have won only against a poor first guess of its stem, and so may a sum with no tiles of a matmul.
        rival = "fma" if name == "plain" else name.partition("+")[0]
        if rival != name and rival in ranked and starts[rival].seconds <= _IMPROVABLE * found[name].seconds:
            found[rival] = self._improved(rival, starts[rival], trials)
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
            # Completing the sketch with all these values would only repeat that attempt.
            self._attempts[name, frozenset(values.items())] = best if name == best_name else start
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
        moves = ((name, value) for name in values for value in choices_around(chooser, name, everywhere=False))
        return [self.candidate(candidate.sketch, {**values, name: value}) for name, value in moves]

    def _known(self, candidate: Candidate) -> Attempt | None:
        return self._attempts.get((candidate.sketch, frozenset(candidate.values)))

    def _outcome(self, candidate: Candidate) -> Attempt:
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
