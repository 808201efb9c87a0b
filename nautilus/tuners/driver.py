"""One whole tuning: the budget, the search, the last word on the winner, and its record."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial as bound

from nautilus.errors import TuningError
from nautilus.forks import let_forks_pass
from nautilus.lang.ir.builtins import count
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.budget import Budget
from nautilus.tuners.measure.bench import REFERENCE_SECONDS, Bench, Setup
from nautilus.tuners.measure.compile_pool import BuildPool, cores
from nautilus.tuners.measure.compile_worker import Lowerer, pooled_survey
from nautilus.tuners.measure.device import Card
from nautilus.tuners.measure.emulate import Rehearsal, reduced_call
from nautilus.tuners.measure.offline import Estimator, most_registers, shortlist, spilled_bytes
from nautilus.tuners.measure.on_gpu import CardsLost, Final, Measurer
from nautilus.tuners.measure.reduced_problem import Resize
from nautilus.tuners.measure.workers import Crew, LocalProcess
from nautilus.tuners.protocol import DEFAULT_COST_MODEL, Outcome
from nautilus.tuners.records.checkpoint import Keeper
from nautilus.tuners.records.journal import Journal
from nautilus.tuners.registry import load_cost_model, load_tuner
from nautilus.tuners.results import Phase, Progress, TuneResult, format_candidate, format_seconds
from nautilus.tuners.search.loop import Report, Search
from nautilus.tuners.search.modelled_space import ModelledSpace
from nautilus.tuners.search.survey import Judge
from nautilus.tuners.space import Candidate, SearchSpace

_GPU_SECONDS, _ESTIMATES = 60.0, 256  # the budget, if none is given
_MOST_BUILDERS = 32  # more would outrun one tuner and one card
_FINALISTS, _CLOSE = 6, 1.1  # at most this many, within this ratio of the best
_FINALS_SHARE, _FINALS_SECONDS = 0.15, 2.5  # the card's clock settles in about a second of steady work
_AUDITION_SHARE, _AUDITION_SECONDS, _AUDITION_BUILDERS = 0.6, 20.0, 4  # for compiling and emulating, with no GPU
_REFERENCE_SHARE, _LEAST_PATIENCE = 0.1, 1.5  # of the budget, and in seconds, for the reference to judge one output
_NOISY = 0.1  # a spread that is worth a word
_RESUMED = 3  # of an interrupted search's candidates are timed again
_LAST_WORDS = 0.1  # seconds kept for writing the record
_TROUBLES = ("wrong", "crashed", "timeout")


def tune(
    setup: Setup,
    partial: Schedule,
    resize: Resize,
    make_card: Callable[[], Card] | None,
    tuner: str,
    budget: Budget,
    progress: Callable[[Progress], None] | None = None,
    cost_model: str = DEFAULT_COST_MODEL,
    crew: Crew | None = None,
) -> TuneResult:
    """Searches the completions of `partial`, on cards or else on estimates, and records the winner.

    `resize` gives the static algorithm with other values of its constants. `make_card` is called in another process.
    """
    problem, measured, crew = setup.problem, make_card is not None, crew or Crew()
    budget = _with_defaults(budget, measured)
    judge = Judge(problem, partial, setup.sizes)
    with ExitStack() as stack:
        # The processes start first, and load while this one builds the space and imports the tuner.
        builders = min(cores() - 2, _MOST_BUILDERS, budget.trials) if measured else min(cores(), _AUDITION_BUILDERS)
        pool: BuildPool[Schedule] = BuildPool(bound(Lowerer, judge), max(1, int(builders)), crew.builders)
        stack.callback(pool.close)
        survey = pooled_survey(judge, pool)
        searching = budget.less(*(_FINALS_SHARE, _FINALS_SECONDS) if measured else (_AUDITION_SHARE, _AUDITION_SECONDS))
        make_model = bound(load_cost_model(cost_model), problem.target.name, setup.seed)
        prepare = bound(survey.prepare, is_late=lambda: not searching.seconds_left)
        space = ModelledSpace(survey, cost_model, make_model, prepare)
        make_keeper = bound(Keeper, problem, partial, setup.sizes, survey, measured)
        if make_card:
            patience = min(max(_REFERENCE_SHARE * budget.seconds, _LEAST_PATIENCE), REFERENCE_SECONDS)
            bench, benches = bound(Bench, setup, make_card, patience), crew.benches or [LocalProcess]
            reduced = bound(reduced_call, setup, resize)
            measurer = Measurer(pool, bench, survey.schedule, survey.estimate, launchers=benches, reduced=reduced)
            stack.callback(measurer.close)
            keeper, search = make_keeper(), Search(space, measurer, searching, prune=True)
            run = _Run(search, keeper, Journal(keeper.key.journal_path, space), budget, progress)
            last_stage, losses = bound(_race, run, measurer, space.default), {"building": pool.losses}
            losses["measuring"] = measurer.losses
        else:
            rehearsal = Rehearsal(setup, resize, budget.less(0.01, _LAST_WORDS))
            stack.callback(rehearsal.close)
            search = Search(space, Estimator(space), searching, prune=False)
            search.notes.append(f"times are estimated by the cost model {cost_model!r}; nothing ran on a GPU")
            run = _Run(search, make_keeper(), None, budget, progress)
            last_stage, losses = bound(_audition, run, survey, pool, rehearsal), {"building": pool.losses}
        winner, stop = None, None
        try:
            run.begin(space.default)
            search.run(tuner, load_tuner(tuner), setup.seed, run.step)
            run.report("finals")
            winner = last_stage()
        except (KeyboardInterrupt, CardsLost) as error:
            run.save()
            if not search.ranking:
                raise
            stop = "interrupted" if isinstance(error, KeyboardInterrupt) else "no card is left"
            search.notes.append(f"{stop}: this is the best so far, without the last checks")
        search.notes[:0] = crew.notes
        search.notes += space.notes
        for job, causes in losses.items():
            search.notes += [f"{count(len(causes), f'{job} worker')} lost, first: {cause}" for cause in causes[:1]]
        return replace(run.conclude(winner, is_done=stop is None), interrupted=stop == "interrupted")


def _with_defaults(budget: Budget, measured: bool) -> Budget:
    if budget.trials == math.inf and not measured:
        budget = replace(budget, trials=_ESTIMATES)
    if budget.trials == budget.seconds == math.inf:
        budget = replace(budget, seconds=_GPU_SECONDS)
    return budget.less(0.01, 1)


@dataclass
class _Run:
    search: Search
    keeper: Keeper
    journal: Journal | None  # of a search that measures
    budget: Budget
    progress: Callable[[Progress], None] | None
    _leader: object = None

    @property
    def measured(self) -> bool:
        return self.journal is not None

    def begin(self, default: Candidate) -> None:
        """An interrupted search's fastest are timed again, for only what this one has run can enter the finals."""
        outcomes = self.journal.outcomes if self.journal else {}
        earlier, kindred = self.keeper.earlier, self.keeper.kindred
        again = [candidate for candidate, outcome in outcomes.items() if not outcome.failure][:_RESUMED]
        own = [c for c in earlier[:1] if c not in outcomes or not outcomes[c].failure]
        self.search.begin([*own, *again, *(c for c in (default, *earlier[1:], *kindred) if c not in outcomes)])
        if kindred:
            origins = dict.fromkeys(f"{record.key.kernel} on {record.key.card}" for record in kindred.values())
            self.search.notes.append(f"started from the records of {', '.join(origins)}")
        if outcomes:
            self.search.recall(outcomes)
            self.search.notes.append(f"resumed an interrupted search, with its {count(len(outcomes), 'measurement')}")

    def step(self) -> None:
        self.save()
        self.report("searching")
        let_forks_pass()

    def save(self) -> None:
        if self.journal:
            self.journal.add(self.search.history.values())
            leader = next(iter(self.search.ranking), None)
            if leader is not self._leader:
                self.keeper.keep(self.keeper.record(leader.candidate, leader.seconds) if leader else None, self.search)
                self._leader = leader

    def report(self, phase: Phase) -> None:
        if self.progress:
            trials, best = self.search.trials, next((trial.seconds for trial in self.search.ranking), None)
            self.progress(Progress(phase, self.budget.spent(trials), trials, best, self.measured))

    def conclude(self, winner: Final | None, is_done: bool) -> TuneResult:
        """With no winner from the last stage, the search's own best serves."""
        search = self.search
        if self.journal and is_done:
            self.journal.remove()
        if not search.ranking:
            self.keeper.keep(None, search)
            raise self.found_nothing()
        winner = winner or Final(search.ranking[0].candidate, search.ranking[0].seconds, None)
        record = self.keeper.record(winner.candidate, winner.seconds)
        notes = [*search.notes, *self._troubles()]
        if winner.spread and winner.spread > _NOISY:
            notes.append(f"the winner's timings spread by {winner.spread:.0%}: does other work share the GPU?")
        if (kept := self.keeper.keep(record, search)) and kept != record:
            notes.append(f"calls keep an earlier record, measured at {format_seconds(kept.seconds)}")
        return TuneResult(
            seconds=winner.seconds,
            measured=self.measured,
            schedule=record.schedule,
            trials=search.trials,
            spread=winner.spread,
            failures=dict(Counter(t.outcome.failure for t in search.history.values() if t.outcome.failure)),
            notes=tuple(notes),
            history=tuple(search.history.values()),
            winner=winner.candidate,
            card=self.keeper.key.card,
        )

    def _troubles(self, causes: tuple[str, ...] = _TROUBLES) -> list[str]:
        """The first of each kind of failure that a right compiler never has."""
        notes = []
        for cause in causes:
            if failed := [trial for trial in self.search.history.values() if trial.outcome.failure == cause]:
                candidate, detail = failed[0].candidate, failed[0].outcome.detail
                notes.append(f"{len(failed)} rejected as {cause!r}, first {format_candidate(candidate)}: {detail}")
        return notes

    def found_nothing(self) -> TuningError:
        if reasons := self._troubles((*_TROUBLES, "serialized", "infeasible") if self.search.trials else _TROUBLES):
            return TuningError("no candidate worked", hint="\n  ".join([*reasons, *self.search.notes]))
        return TuningError(f"no candidate was ready in {self.budget.elapsed:.1f} s", hint="allow more seconds")


def _race(run: _Run, measurer: Measurer[Schedule], default: Candidate) -> Final | None:
    search, budget = run.search, run.budget
    while (not search.ranking or search.awaits(default)) and budget.seconds_left > _LAST_WORDS:
        if not search.collect(_LAST_WORDS / 2):  # a winner that beats the default is worth more than the finals
            break
    search.collect(0)
    close = [t.candidate for t in search.ranking[:_FINALISTS] if t.seconds <= _CLOSE * search.ranking[0].seconds]
    left = min(budget.seconds_left - _LAST_WORDS, 600)
    finals = measurer.finals(close, 0.7 * min(left, _FINALS_SECONDS), left) if close and left > 0 else []
    measurer.close()
    search.collect(0)
    finals = [final for final in finals if not search.history[final.candidate].outcome.failure]
    if measurer.caveat:
        search.notes.append(measurer.caveat)
    if search.ranking and search.awaits(default):
        search.notes.append("the default schedule was not timed, and may be faster: allow more seconds")
    if finals and _CLOSE * search.ranking[0].seconds < search.history[finals[0].candidate].seconds:
        finals = []  # a far better one came in as they began
    if not finals:
        search.notes.append("the best candidates could not be timed again, so the winner's time is from the search")
    return next(iter(finals), None)


def _audition(run: _Run, space: SearchSpace, pool: BuildPool[Schedule], rehearsal: Rehearsal) -> Final | None:
    """The best-estimated candidate that compiles well and gives the right result."""
    search = run.search
    for candidate, binary in shortlist(search, pool, space.schedule, run.budget.less(0.1, 2)):
        fault, note = rehearsal.check(space.schedule(candidate))
        if fault is None:
            registers = most_registers(binary)
            search.notes += [f"compiled, it takes {registers} registers and spills {spilled_bytes(binary)} bytes", note]
            return Final(candidate, search.history[candidate].seconds, None)
        search.settle(Report(candidate, Outcome(None, "wrong", fault)))
    if any(trial.outcome.failure in _TROUBLES for trial in search.history.values()):
        raise run.found_nothing()
    search.notes.append("the winner was neither compiled nor checked: none of the best compiled in time")
    return None
