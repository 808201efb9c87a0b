"""How a recurrence starts: peeling a first step that only holds the start, and finding the value before the first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nautilus.lang.arith.simplify import Ranges, simplify
from nautilus.lang.ir.algorithm import Range, Stage
from nautilus.lang.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    conjuncts,
    equal,
    select,
    substitute,
)
from nautilus.lang.ir.limits import MAX_EXTENT
from nautilus.schedule.recurrences.editing import (
    Namer,
    moved,
    own_read,
    settled,
    with_axis,
    with_indices,
    with_item,
    with_new_stages,
    with_plain_reads,
)
from nautilus.schedule.recurrences.timeline import Timeline
from nautilus.schedule.rewrite.computation import size_ranges


def without_first_step(line: Timeline) -> Timeline:
    """Gives the first step of a recurrence stages of its own, and makes the others a recurrence with one step less.

    So `S[t] = Start if t == 0 else f(S[t - 1])`, read at `t + 1`, becomes `S[t] = f(Start if t == 0 else S[t - 1])`.
    """
    algorithm, namer, stages = line.algorithm, Namer(line.algorithm), {stage.name: stage for stage in line.stages}
    outputs, first, count = {x.name for x in algorithm.outputs}, line.index(ZERO), simplify(line.count - 1)
    firsts = {name: namer(f"{name}_first") for name in stages}
    rests = {name: namer(f"{name}_steps") if name in outputs else name for name in stages}
    shift = 0 if line.is_backward else 1

    def in_first(read: Read) -> Expr:
        position = line.position(stages[read.tensor])
        return Read(firsts[read.tensor], (*read.args[:position], *read.args[position + 1 :]), read.dtype)

    def in_either(read: Read) -> Expr:
        position = line.position(stages[read.tensor])
        later = Read(rests[read.tensor], with_item(read.args, position, read.args[position] - shift), read.dtype)
        return select(equal(read.args[position], first), in_first(read), later)

    made = [moved(stage, stages, algorithm, in_either) for stage in line.others if not stage.tensors.isdisjoint(stages)]
    for name, stage in stages.items():
        axis = line.axes[name]
        start = settled(with_indices(with_plain_reads(stage, stages, algorithm), {axis: first}), algorithm)
        start = replace(moved(start, stages, algorithm, in_first), axes=tuple(x for x in stage.axes if x.name != axis))
        rest = with_indices(moved(stage, stages, algorithm, in_either), {axis: Var(axis) + shift})
        made += [
            replace(start, name=firsts[name], shape=None, host=firsts.get(stage.host or "")),
            replace(with_axis(rest, Range(axis, ZERO, count)), name=rests[name], shape=None),
            *([replace(stage, body=in_either(own_read(stage)), reduction=None)] if name in outputs else []),
        ]
    algorithm = with_new_stages(algorithm, (settled(stage, algorithm) for stage in made))
    axes = {rests[name]: axis for name, axis in line.axes.items()}
    renamed = {name: new for name, new in rests.items() if new != name}
    return Timeline(algorithm, axes, count, line.is_backward, {**line.renamed, **renamed})


@dataclass(frozen=True)
class Start:
    """A choice between a read of an earlier step and what stands for it before the first step."""

    read: Read
    value: Expr  # in the axes of the stage that is read, without its time
    otherwise: Expr  # in the reader's
    others: Expr  # what else must hold for the read to be chosen

    @property
    def without_test_of_time(self) -> Expr:
        return select(self.others, self.read, self.otherwise)


def starts(choice: Expr, reader: Stage, line: Timeline) -> Iterator[Start]:
    """Yields the Start that a node of a stage is, if it is one. Its guards must be spelt out as tests."""
    if not (isinstance(choice, Op) and choice.name == "select"):
        return
    test, then, otherwise = choice.args
    ways = ((conjuncts(test), then, otherwise), ([Op("not", (test,), test.dtype)], otherwise, then))
    for tests, read, value in ways:
        source = next((x for x in line.stages if isinstance(read, Read) and x.name == read.tensor), None)
        if source is None or not isinstance(read, Read) or not value.tensors.isdisjoint(line.axes):
            continue
        axis = line.axes[reader.name]
        back = simplify(line.index(Var(axis)) - line.index(read.args[line.position(source)]))
        if not isinstance(back, Const) or back.value < 1:
            continue
        others = [test for test in tests if not _holds_from(int(back.value), test, axis, line)]
        early = substitute(value, {axis: line.index(ZERO)}) if back.value == 1 else value
        own = {at.name: Var(x.name) for at, x in zip(read.args, source.axes, strict=True) if isinstance(at, Var)}
        is_movable = (early.free & {index.name for index in reader.indices}) <= own.keys()
        if len(others) < len(tests) and is_movable:
            yield Start(read, simplify(substitute(early, own)), value, all_of(others))


def _holds_from(first: int, test: Expr, axis: str, line: Timeline) -> bool:
    """Whether a test fails at the steps before one, and holds at all the others."""
    sizes, in_steps = Ranges(size_ranges(line.algorithm)), substitute(test, {axis: line.index(Var(axis))})
    early, late = (sizes | {axis: steps} for steps in ((0, first - 1), (first, MAX_EXTENT)))
    return early.simplify(in_steps) is FALSE and late.simplify(in_steps) is TRUE
