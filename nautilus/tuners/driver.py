"""Runs one whole tuning: it starts the workers, runs the search, verifies the winner, and records it."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from nautilus.errors import TuningError
from nautilus.forks import let_forks_pass
from nautilus.lang.ir.builtins import count
from nautilus.schedule.rules.choose_rewrites import depends_on_data
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.budget import Budget
from nautilus.tuners.measure.compile_pool import BuildPool, ScheduleCompiler, cores, pooled_space
from nautilus.tuners.measure.device import MeasuringDevice
from nautilus.tuners.measure.emulate import EmulatorCheck, reduced_call
from nautilus.tuners.measure.harness import REFERENCE_SECONDS, Harness, Setup
from nautilus.tuners.measure.offline import Estimator, most_registers, shortlist, spilled_bytes
from nautilus.tuners.measure.on_gpu import DevicesLost, Finalist, Measurer
from nautilus.tuners.measure.reduced_problem import Resize
from nautilus.tuners.measure.workers import LocalProcess, WorkerPool
from nautilus.tuners.protocol import DEFAULT_COST_MODEL, BareSpace, Candidate, Outcome
from nautilus.tuners.records.checkpoint import Checkpoint, Journal
from nautilus.tuners.records.near_tuned import problem_to_time
from nautilus.tuners.registry import load_cost_model, load_tuner
from nautilus.tuners.results import Progress, SearchPhase, Trial, TuneResult, format_candidate, format_seconds
from nautilus.tuners.search.feature_space import Analyzer
from nautilus.tuners.search.loop import Evaluation, Search
from nautilus.tuners.search.modelled_space import ModelledSpace
from nautilus.tuners.space import SearchSpace

_GPU_SECONDS, _ESTIMATES = 60.0, 256  # the budget, if none is given
_MOST_COMPILERS = 32  # more would outrun one tuner and one GPU
_OFFLINE_COMPILERS = 4  # with no GPU, only the best few candidates are compiled
_SPARE_CORES = 2  # for the search itself, and for the process that measures
_RESUMED = 3  # of an interrupted search's candidates are timed again
_FAULTS = ("wrong", "crashed", "timeout")  # failures that a correct compiler never has

# The finals time the best candidates again, in turns, after the search.
_FINALISTS, _CLOSE = 6, 1.1  # at most this many, within this ratio of the best
_TIMED_SHARE = 0.7  # of the time for the finals, which they spend on timing; the rest is for checks
_LONGEST_WAIT = 600.0  # seconds, for the finals of a search that has no limit on its time
_NOISY = 0.1  # a spread of the winner's timings that is worth a note

# Time that is kept back from the search: a share of the budget, but at most so many seconds.
_FINALS_SHARE, _FINALS_SECONDS = 0.15, 2.5  # the GPU's clock settles in about a second of steady work
_OFFLINE_SHARE, _OFFLINE_SECONDS = 0.6, 20.0  # with no GPU, for compiling and emulating
_EMULATION_SHARE, _EMULATION_SECONDS = 0.1, 2.0  # of those, for emulating alone
_EXIT_SHARE, _EXIT_SECONDS = 0.01, 1.0  # for ending the workers
_RECORD_SECONDS = 0.1  # for writing the record

# The reference may take a share of the budget to check one output, and at least so many seconds.
_REFERENCE_SHARE, _LEAST_REFERENCE_SECONDS = 0.1, 1.5


def tune(
    setup: Setup,
    written: Schedule,
    resize: Resize,
    make_device: Callable[[], MeasuringDevice] | None,
    tuner: str,
    budget: Budget,
    progress: Callable[[Progress], None] | None = None,
    cost_model: str = DEFAULT_COST_MODEL,
    worker_pool: WorkerPool | None = None,
) -> TuneResult:
    """Searches the completions of a partial schedule, on GPUs or else on estimates, and records the winner.

    `resize` gives the static algorithm with other values of its constants. `make_device` is called in another process.
    """
    problem, measured, worker_pool = setup.problem, make_device is not None, worker_pool or WorkerPool()
    budget = _with_defaults(budget, measured)
    setup = replace(setup, problem=problem_to_time(problem, written, setup.sizes))  # the record is for `problem` itself
    analyzer = Analyzer(setup.problem, written, setup.sizes)
    with ExitStack() as stack:
        # The processes start first, and load while this one builds the space and imports the tuner.
        pool: BuildPool[Schedule] = BuildPool(
            partial(ScheduleCompiler, analyzer), _compilers(budget, measured), worker_pool.compiling
        )
        stack.callback(pool.close)
        features, losses = pooled_space(analyzer, pool), {"building": pool.losses}
        searching = budget.less(*(_FINALS_SHARE, _FINALS_SECONDS) if measured else (_OFFLINE_SHARE, _OFFLINE_SECONDS))
        make_model = partial(load_cost_model(cost_model), problem.target.name, setup.seed)
        prepare = partial(features.prepare, is_late=lambda: not searching.seconds_left)
        space = ModelledSpace(features, cost_model, make_model, prepare)
        make_checkpoint = partial(Checkpoint, problem, written, setup.sizes, features, measured)
        if make_device:
            make_harness = partial(Harness, setup, make_device, _reference_seconds(budget))
            launchers, reduced = worker_pool.measuring or [LocalProcess], partial(reduced_call, setup, resize)
            measurer = Measurer(
                pool, make_harness, features.schedule, features.estimate, launchers=launchers, reduced=reduced
            )
            stack.callback(measurer.close)
            losses["measuring"] = measurer.losses
            checkpoint, search = make_checkpoint(), Search(space, measurer, searching, prune=True)
            tuning = _Tuning(search, checkpoint, Journal(checkpoint.key.journal_path, space), budget, progress)
            pick_winner = partial(_run_finals, tuning, measurer, space.default)
        else:
            emulator_check = EmulatorCheck(setup, resize, budget.less(_EXIT_SHARE, _RECORD_SECONDS))
            stack.callback(emulator_check.close)
            search = Search(space, Estimator(space), searching, prune=False)
            search.notes.append(f"times are estimated by the cost model {cost_model!r}; nothing ran on a GPU")
            tuning = _Tuning(search, make_checkpoint(), None, budget, progress)
            pick_winner = partial(_verify_offline, tuning, features, pool, emulator_check)
        winner, stop = None, None
        try:
            tuning.begin(space)
            search.run(tuner, load_tuner(tuner), setup.seed, tuning.step)
            tuning.report("finals")
            winner = pick_winner()
        except (KeyboardInterrupt, DevicesLost) as error:
            tuning.save()
            if not search.ranking:
                raise
            stop = "interrupted" if isinstance(error, KeyboardInterrupt) else "no card is left"
            search.notes.append(f"{stop}: this is the best so far, without the last checks")
        search.notes[:0] = worker_pool.notes
        search.notes += space.notes
        for job, causes in losses.items():
            if causes:
                search.notes.append(f"{count(len(causes), f'{job} worker')} lost, first: {causes[0]}")
        return replace(tuning.conclude(winner, is_done=stop is None), interrupted=stop == "interrupted")


def _compilers(budget: Budget, measured: bool) -> int:
    """Chooses the number of processes that compile."""
    if measured:
        return max(1, int(min(cores() - _SPARE_CORES, _MOST_COMPILERS, budget.trials)))
    return min(cores(), _OFFLINE_COMPILERS)


def _reference_seconds(budget: Budget) -> float:
    return min(max(_REFERENCE_SHARE * budget.seconds, _LEAST_REFERENCE_SECONDS), REFERENCE_SECONDS)


def _with_defaults(budget: Budget, measured: bool) -> Budget:
    """Fills in the limits that the user left out, and keeps back the time for ending the workers."""
    if budget.trials == math.inf and not measured:
        budget = replace(budget, trials=_ESTIMATES)
    if budget.trials == budget.seconds == math.inf:
        budget = replace(budget, seconds=_GPU_SECONDS)
    return budget.less(_EXIT_SHARE, _EXIT_SECONDS)


@dataclass
class _Tuning:
    """Keeps the journal, the record and the progress of one search up to date, and makes its result."""

    search: Search
    checkpoint: Checkpoint
    journal: Journal | None  # of a search that measures
    budget: Budget
    progress: Callable[[Progress], None] | None
    _leader: Trial | None = None  # the fastest, when the record was last written

    @property
    def measured(self) -> bool:
        return self.journal is not None

    def begin(self, space: BareSpace) -> None:
        """Starts the search on the default, on earlier winners, and on those of similar workloads.

        A sketch that estimates cannot judge is timed with the first guess of its rules. The fastest candidates of an
        interrupted search are timed again, since only what this one has run can enter the finals.
        """
        outcomes = self.journal.outcomes if self.journal else {}
        earlier, similar = self.checkpoint.earlier, self.checkpoint.similar
        again = [candidate for candidate, outcome in outcomes.items() if not outcome.failure][:_RESUMED]
        last_winner = [c for c in earlier[:1] if c not in outcomes or not outcomes[c].failure]
        blind = [space.candidate(x.name, {}) for x in space.sketches if self.measured and depends_on_data(x.name)]
        others = space.default, *earlier[1:], *similar, *blind
        self.search.begin([*last_winner, *again, *(c for c in others if c not in outcomes)])
        if similar:
            origins = dict.fromkeys(f"{record.key.kernel} on {record.key.card}" for record in similar.values())
            self.search.notes.append(f"started from the records of {', '.join(origins)}")
        if outcomes:
            self.search.recall(outcomes)
            self.search.notes.append(f"resumed an interrupted search, with its {count(len(outcomes), 'measurement')}")

    def step(self) -> None:
        """Runs after each step of the search."""
        self.save()
        self.report("searching")
        let_forks_pass()

    def save(self) -> None:
        """Writes new measurements to the journal, and records the fastest candidate whenever that changes."""
        if self.journal:
            self.journal.add(self.search.history.values())
            leader = next(iter(self.search.ranking), None)
            if leader is not self._leader:
                self.checkpoint.keep(
                    self.checkpoint.record(leader.candidate, leader.seconds) if leader else None, self.search
                )
                self._leader = leader

    def report(self, phase: SearchPhase) -> None:
        if self.progress:
            trials, best = self.search.trials, next((trial.seconds for trial in self.search.ranking), None)
            self.progress(Progress(phase, self.budget.spent(trials), trials, best, self.measured))

    def conclude(self, winner: Finalist | None, is_done: bool) -> TuneResult:
        """Records the winner and returns the result. With no winner from the last checks, the search's best serves."""
        search = self.search
        if self.journal and is_done:
            self.journal.remove()
        if not search.ranking:
            self.checkpoint.keep(None, search)
            raise self.found_nothing()
        winner = winner or Finalist(search.ranking[0].candidate, search.ranking[0].seconds, None)
        record = self.checkpoint.record(winner.candidate, winner.seconds)
        notes = [*search.notes, *self._faults()]
        if winner.spread and winner.spread > _NOISY:
            notes.append(f"the winner's timings spread by {winner.spread:.0%}: does other work share the GPU?")
        if (kept := self.checkpoint.keep(record, search)) and kept != record:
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
            card=self.checkpoint.key.card,
        )

    def _faults(self, causes: tuple[str, ...] = _FAULTS) -> list[str]:
        """Returns a note on the first candidate that failed for each of these causes."""
        notes = []
        for cause in causes:
            if failed := [trial for trial in self.search.history.values() if trial.outcome.failure == cause]:
                candidate, detail = failed[0].candidate, failed[0].outcome.detail
                notes.append(f"{len(failed)} rejected as {cause!r}, first {format_candidate(candidate)}: {detail}")
        return notes

    def found_nothing(self) -> TuningError:
        """Returns the error for a search that has no winner."""
        if reasons := self._faults((*_FAULTS, "serialized", "infeasible") if self.search.trials else _FAULTS):
            return TuningError("no candidate worked", hint="\n  ".join([*reasons, *self.search.notes]))
        return TuningError(f"no candidate was ready in {self.budget.elapsed:.1f} s", hint="allow more seconds")


def _run_finals(tuning: _Tuning, measurer: Measurer[Schedule], default: Candidate) -> Finalist | None:
    """Checks the fastest candidates again, times them in turns, and returns the winner; None if that fails."""
    search, budget = tuning.search, tuning.budget
    while (not search.ranking or search.awaits(default)) and budget.seconds_left > _RECORD_SECONDS:
        if not search.collect(_RECORD_SECONDS / 2):  # a winner that beats the default is worth more than the finals
            break
    search.collect(0)
    close = [t.candidate for t in search.ranking[:_FINALISTS] if t.seconds <= _CLOSE * search.ranking[0].seconds]
    left = min(budget.seconds_left - _RECORD_SECONDS, _LONGEST_WAIT)
    finals = measurer.finals(close, _TIMED_SHARE * min(left, _FINALS_SECONDS), left) if close and left > 0 else []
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


def _verify_offline(
    tuning: _Tuning, space: SearchSpace, pool: BuildPool[Schedule], emulator_check: EmulatorCheck
) -> Finalist | None:
    """Returns the best-estimated candidate that compiles well and gives the right result in the emulator."""
    search = tuning.search
    compiling = tuning.budget.less(_EMULATION_SHARE, _EMULATION_SECONDS)
    for candidate, binary in shortlist(search, pool, space.schedule, compiling):
        fault, note = emulator_check.check(space.schedule(candidate))
        if fault is None:
            registers = most_registers(binary)
            search.notes += [f"compiled, it takes {registers} registers and spills {spilled_bytes(binary)} bytes", note]
            return Finalist(candidate, search.history[candidate].seconds, None)
        search.settle(Evaluation(candidate, Outcome(None, "wrong", fault)))
    if any(trial.outcome.failure in _FAULTS for trial in search.history.values()):
        raise tuning.found_nothing()
    search.notes.append("the winner was neither compiled nor checked: none of the best compiled in time")
    return None
