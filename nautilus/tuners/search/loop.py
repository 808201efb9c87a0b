"""The search loop: it picks the next candidate to try, and passes its outcome on to the tuner and the cost model.

Candidates come from three places, in this order of time: the opening (the default, earlier winners and each sketch's
best estimates), the tuner, and polishing, which tries the neighbours of the fastest so far. For a tuner that steers,
the opening is only the default and earlier winners, and there is no polishing.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Protocol

from nautilus.errors import CompilerBug
from nautilus.tuners.budget import Budget
from nautilus.tuners.protocol import BareSpace, Candidate, Outcome, Tuner
from nautilus.tuners.results import Trial
from nautilus.tuners.search.modelled_space import ModelledSpace, TimeIsUp
from nautilus.tuners.space import is_candidate_of

_SCAN = 64  # estimates spent on each sketch, to find its opening candidates
_SCAN_UNTIL = 0.15  # the share of the time after which those scans stop
_OPENERS = 3  # opening candidates of each sketch
_POLISH_FROM = 0.65  # the share of the budget after which polishing comes before the tuner
_POLISHED = 3  # how many of the fastest have their neighbours tried
_SLACK = 1.5  # a candidate is pruned if even a hopeful prediction is this many times the best time
_BLIND_SLACK = 3.0  # the same among estimates, before anything is timed
_CALIBRATED = 5  # timings after which a sketch's estimates are scaled by its own timings
_BATCH = 4  # asked at once: few, because nothing is collected while the tuner thinks
_STEERED_BATCH = 16  # a tuner that steers ranks many candidates for each call, side by side
_STRUGGLING = 24  # after so many proposals in a row that were repeats, infeasible or pruned, polishing helps out
_STALLED = 400  # and after so many, the tuner is no longer asked
_OPENING_PARTS = 3  # the opening takes at most one part in so many of the trials
_LEAST_WAVES, _LEAST_WIDTH = 4, 4  # the trials go in at least this many waves, unless those would be narrower than this
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Evaluation:
    """An evaluator's outcome for a candidate. A later one for the same candidate overrules it."""

    candidate: Candidate
    outcome: Outcome
    repeat: bool = False  # another candidate gave the same code, so this one cost no trial


class Evaluator(Protocol):
    """Finds the outcomes of candidates, many at once: by measuring, or by estimating."""

    @property
    def width(self) -> int:
        """How many submitted candidates keep it busy."""

    def submit(self, candidate: Candidate) -> None: ...

    def collect(self, timeout: float) -> list[Evaluation]:
        """Returns the evaluations that are ready, after waiting at most this long for one."""


class Search:
    """Runs a tuner against an evaluator, within a budget, and keeps the history and the ranking."""

    def __init__(self, space: BareSpace, evaluator: Evaluator, budget: Budget, *, prune: bool) -> None:
        """Set `prune` if outcomes are measured. Only those teach the space's cost model, if it has one."""
        self._space = space if isinstance(space, ModelledSpace) else ModelledSpace(space)
        self._evaluator, self._budget, self._prunes = evaluator, budget, prune
        self.history: dict[Candidate, Trial] = {}  # without repeats
        self.notes: list[str] = []
        self.trials = 0
        self._outcomes: dict[Candidate, Outcome] = {}
        self._recalled: list[Candidate] = []
        self._first: deque[Candidate] = deque()  # those of `begin` that found no room yet
        self._pending: set[Candidate] = set()
        self._predicted: dict[Candidate, float] = {}
        self._owed: Counter[Candidate] = Counter()  # calls of `tell` that wait for an outcome
        self._tuner: Tuner | None = None
        self._tuner_name = ""
        self._misses = 0
        self._least_estimate = math.inf
        self._ranking: list[Trial] = []

    @property
    def ranking(self) -> Sequence[Trial]:
        """The candidates that have a time, fastest first."""
        return self._ranking

    def outcome(self, candidate: Candidate) -> Outcome | None:
        return self._outcomes.get(candidate)

    def awaits(self, candidate: Candidate) -> bool:
        """Whether the candidate is with the evaluator."""
        return candidate in self._pending

    def begin(self, first: Sequence[Candidate]) -> None:
        """Submits these candidates, which are never pruned, so that the evaluator has work while the tuner loads."""
        self._first += first
        while self._first and self._room() > 0:
            self._try(self._first.popleft(), prune=False)

    def recall(self, outcomes: Mapping[Candidate, Outcome]) -> None:
        """Takes in an interrupted search's outcomes. The tuner learns from them; they neither rank nor cost a trial."""
        self._recalled = [
            candidate for candidate in outcomes if self._is_new(candidate) and candidate not in self._first
        ]
        self._outcomes |= {candidate: outcomes[candidate] for candidate in self._recalled}

    def run(self, name: str, tuner: type[Tuner], seed: int, on_step: Callable[[], None]) -> None:
        """Searches until the budget or the candidates end."""
        self._tuner_name = name
        with self._guard():
            self._tuner = tuner(self._space, seed)
        for candidate in self._recalled:
            self._space.record_outcome(candidate, self._outcomes[candidate])
            self._tell(candidate, self._outcomes[candidate])
        opening = deque(self._first)
        if not self._is_steered:
            opening += self._opening()
        while self._budget.seconds_left:
            room = self._room()
            if room > 0 and opening:
                self._try(opening.popleft(), prune=False)
                busy = True
            else:
                busy = room > 0 and self._propose(room)
            if not busy and not self._pending:
                break
            self.collect(0 if busy else min(_POLL_SECONDS, self._budget.seconds_left))
            on_step()
        self.collect(0)

    def collect(self, timeout: float) -> bool:
        """Takes in the evaluator's outcomes. Returns whether more are to come."""
        for evaluation in self._evaluator.collect(timeout):
            self.settle(evaluation)
        return bool(self._pending)

    def settle(self, evaluation: Evaluation) -> None:
        """Records an outcome in the history and the ranking, and tells the tuner and the cost model of it."""
        candidate, outcome = evaluation.candidate, evaluation.outcome
        known = candidate in self._outcomes
        self._outcomes[candidate] = outcome
        self._pending.discard(candidate)
        if not evaluation.repeat:
            if not known and outcome.failure not in ("infeasible", "pruned"):
                self.trials += 1
            estimate, predicted = self._space.estimate(candidate), self._predicted.get(candidate)
            features = self._space.features(candidate)
            self.history[candidate] = Trial(candidate, estimate, outcome, self._budget.elapsed, predicted, features)
            if self._prunes:
                self._space.record_outcome(candidate, outcome)
            if known or outcome.seconds is not None:
                timed = (trial for trial in self.history.values() if trial.outcome.seconds is not None)
                self._ranking = sorted(timed, key=lambda trial: trial.seconds)
        if not known:
            self._tell(candidate, outcome)

    @property
    def _is_steered(self) -> bool:
        return getattr(self._tuner, "steers", False) is True

    def _room(self) -> int:
        """Returns how many more candidates may be submitted now."""
        width = self._evaluator.width
        if self._budget.trials < math.inf:  # a tuner learns nothing if all its trials are under way at once
            width = min(
                width,
                max(_LEAST_WIDTH, int(self._budget.trials) // _LEAST_WAVES),
                int(self._budget.trials) - self.trials,
            )
        return width - len(self._pending)

    def _opening(self) -> list[Candidate]:
        """Returns the best-estimated candidates of each sketch, with the sketches in turns."""
        lists = [self._best_estimated(sketch.name) for sketch in self._space.sketches]
        turns = (c for turn in zip_longest(*lists) for c in turn if c and self._is_new(c))
        return list(islice(turns, int(min(self._budget.trials / _OPENING_PARTS, _OPENERS * len(lists)))))

    def _best_estimated(self, sketch: str) -> list[Candidate]:
        """Finds a sketch's best estimates, by a best-first walk from its default."""
        start = self._space.candidate(sketch, {})
        estimates, frontier = {start: self._space.estimate(start)}, [start]
        while frontier and len(estimates) < _SCAN:
            frontier.remove(centre := min(frontier, key=estimates.__getitem__))
            for other in self._space.neighbours(centre):
                if other.sketch == sketch and other not in estimates and self._budget.spent(0) < _SCAN_UNTIL:
                    estimates[other] = self._space.estimate(other)
                    frontier.append(other)
        return sorted((c for c in estimates if estimates[c] < math.inf), key=estimates.__getitem__)[:_OPENERS]

    def _propose(self, room: int) -> bool:
        """Tries some candidates, from the tuner or by polishing. Returns whether there were any."""
        if self._is_steered:
            return self._ask(min(room, _STEERED_BATCH)) or not self._is_steered  # it may just have been dropped
        late = self._budget.spent(self.trials + len(self._pending)) >= _POLISH_FROM
        if late and self._polish():
            return True
        asked = self._ask(min(room, _BATCH))
        is_exhausted = not asked and not self._pending
        is_struggling = self._misses >= _STRUGGLING and self._room() > 0
        if is_exhausted or is_struggling:
            return self._polish() or asked
        return asked

    def _polish(self) -> bool:
        """Tries the best-estimated new neighbour of one of the fastest candidates. Returns whether there was one."""
        for trial in self._ranking[:_POLISHED]:
            if untried := [other for other in self._space.neighbours(trial.candidate) if self._is_new(other)]:
                self._try(min(untried, key=self._space.estimate))
                return True
        return False

    def _ask(self, count: int) -> bool:
        """Asks the tuner for candidates, and tries them. Returns whether it proposed any."""
        candidates: list[Candidate] = []
        if self._tuner and self._misses < _STALLED:
            with self._guard():
                candidates = [self._checked(c) for c in islice(self._tuner.ask(count), count)]
        for candidate in candidates:
            self._owed[candidate] += 1
            if outcome := self._outcomes.get(candidate):
                self._tell(candidate, outcome)
            self._misses = 0 if self._try(candidate, prune=not self._is_steered) else self._misses + 1
        return bool(candidates)

    def _checked(self, candidate: object) -> Candidate:
        if not is_candidate_of(candidate, self._space):
            raise TypeError(f"ask returned {candidate!r}, which is not a candidate of the space")
        return candidate

    def _is_new(self, candidate: Candidate) -> bool:
        return candidate not in self._outcomes and candidate not in self._pending

    def _try(self, candidate: Candidate, prune: bool = True) -> bool:
        """Submits a candidate, unless it is a repeat, infeasible or pruned. Returns whether it was submitted."""
        if not self._is_new(candidate):
            return False
        if violations := self._space.violations(candidate):
            self.settle(Evaluation(candidate, Outcome(None, "infeasible", violations[0].message)))
            return False
        estimate = self._space.estimate(candidate)
        self._least_estimate = min(self._least_estimate, estimate)
        if prune and self._prunes and self._is_hopeless(candidate.sketch, estimate):
            self.settle(Evaluation(candidate, Outcome(None, "pruned", "estimated to be far slower than the best")))
            return False
        self._pending.add(candidate)
        self._evaluator.submit(candidate)
        (self._predicted[candidate],) = self._space.predict_here([candidate])
        return True

    def _is_hopeless(self, sketch: str, estimate: float) -> bool:
        """Whether a candidate would be far slower than the best, even on the most hopeful scaling of its estimate.

        That scaling is the lowest ratio of measured to estimated time so far. A sketch with enough timings uses only
        its own, so one that runs slower than estimated loses its share of the trials, whatever the tuner asks for.
        """
        own = [trial for trial in self._ranking if trial.candidate.sketch == sketch]
        ratios = [t.seconds / t.estimate for t in (own if len(own) >= _CALIBRATED else self._ranking) if t.estimate]
        if not ratios:
            return estimate > _BLIND_SLACK * self._least_estimate
        return estimate * min(ratios) > _SLACK * self._ranking[0].seconds

    def _tell(self, candidate: Candidate, outcome: Outcome) -> None:
        """Tells the tuner an outcome, once for each time that it proposed the candidate, or else by `observe`."""
        owed = self._owed.pop(candidate, 0)
        if tuner := self._tuner:
            with self._guard():
                for _ in range(owed):
                    tuner.tell(candidate, outcome)
                if not owed and (observe := getattr(tuner, "observe", None)):
                    observe(candidate, outcome)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Drops the tuner if it raises, so that the search goes on without it."""
        try:
            yield
        except CompilerBug:  # it came through the tuner, from the space
            raise
        except TimeIsUp:
            pass
        except (Exception, SystemExit) as error:
            self._tuner = None
            self.notes.append(f"the tuner {self._tuner_name!r} was dropped: it raised {type(error).__name__}: {error}")
