"""What a building process does."""

from nautilus.codegen.lower import lower
from nautilus.codegen.module import Module
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.nvrtc import Binary
from nautilus.schedule.schedule import Schedule
from nautilus.tuners.measure.compile_pool import BuildPool
from nautilus.tuners.search.survey import Judge, Judgement, Survey
from nautilus.tuners.space import Candidate


class Lowerer:
    """A Builder. Binaries go through the cache, so the winner's is ready for the next call."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    def judge(self, candidate: Candidate) -> Judgement:
        return self._judge(candidate)

    def lower(self, schedule: Schedule) -> Module:
        return lower(self._judge.problem, schedule)

    def compile(self, module: Module, guard: bool) -> Binary:
        return cached_binary(module.source, module.target, guard=guard)


def pooled_survey(judge: Judge, pool: BuildPool[Schedule]) -> Survey:
    """The pool's processes, which must be Lowerers, judge candidates whenever they are not compiling."""
    return Survey(judge, lambda candidate: pool.errand(Lowerer.judge, candidate))
