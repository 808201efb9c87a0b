"""The forks that place one stage otherwise than the rules would: `stored-T` gives it a kernel, and `inlined-T` none.

The search takes them one at a time while its estimate improves, and so varies what is fused stage by stage.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from nautilus.lang.ir.algorithm import Stage
from nautilus.schedule.holes import Chooser
from nautilus.schedule.plan.dependences import Dependences, Use
from nautilus.schedule.plan.operand_formats import plain_read
from nautilus.schedule.problem import Problem
from nautilus.schedule.rules.context import is_plain
from nautilus.schedule.rules.fusion import Attachment, Partition
from nautilus.schedule.rules.large_products import elements

STORED, INLINED = "stored", "inlined"
_MOST_GROWTH = 4  # times the elements of all inputs and outputs; a larger stage, such as scores, might not fit memory
_MOST = 3  # of each kind at a time; spread evenly over a chain, they find any cut in a few rounds


def taken_for(way: str, chooser: Chooser) -> frozenset[str]:
    """The stages that the sketch's name places in one of the two ways."""
    return frozenset(
        stage for kind, _, stage in (fork.partition("-") for fork in chooser.taken) if kind == way and stage
    )


def stage_forks(problem: Problem, graph: Dependences, kernels: Partition, free: Collection[str]) -> Iterator[str]:
    """The forks that are worth a look for the `free` stages, given where the rules have placed those."""
    algorithm = problem.algorithm
    stages = {stage.name: stage for stage in algorithm.stages}
    arrays = [*(x for x in algorithm.inputs if graph.uses_of(x.name)), *algorithm.outputs]
    room = _MOST_GROWTH * sum(problem.likely_size(array.shape) for array in arrays)
    assigned, names = kernels.assigned, [name for name in stages if name in free]
    fused = [x for x in names if x in assigned and _may_lose(x, kernels)]
    repeated = [x for x in names if x not in assigned and _is_repeated(stages[x], graph.uses_of(x), stages)]
    kept = [x for x in names if x in assigned and not stages[x].reduction]
    for group in (fused, repeated):
        small = [x for x in group if elements(stages[x].axes, problem) <= room]
        yield from (f"{STORED}-{name}" for name in _spread(small))
    yield from (f"{INLINED}-{name}" for name in _spread(kept))


def _may_lose(name: str, kernels: Partition) -> bool:
    """Whether fusing a stage may cost more than it saves. One that has only its epilogue for company never does."""
    assignment = kernels.assigned[name]
    if assignment.kind not in (Attachment.BLOCK, Attachment.TERMS):
        return False
    is_whole = any(root == assignment.root for root, _ in kernels.whole)
    return bool(assignment.halo or assignment.host or is_whole or len(kernels.fused(assignment.root)) > 1)


def _is_repeated(stage: Stage, uses: Iterable[Use], stages: Mapping[str, Stage]) -> bool:
    """Whether an inlined map does arithmetic, and some reader needs each of its elements more than once."""

    def reads_again(use: Use) -> bool:
        reader = stages[use.reader]
        indices = {index.name for index in reader.indices}
        return not is_plain(use.read) or not indices <= use.read.free

    return plain_read(stage.body) is None and bool(stage.body.tensors) and any(map(reads_again, uses))


def _spread(names: Sequence[str]) -> list[str]:
    """Picks a few of the names, evenly spaced."""
    if len(names) <= _MOST:
        return list(names)
    return [names[len(names) * at // (_MOST + 1)] for at in range(1, _MOST + 1)]
