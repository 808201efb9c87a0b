"""What a derivation needs to know of recurrences, and the bounds that the stages of a cycle need in a printed def."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nautilus.lang.arith.dependences import in_cycles
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Range, Stage
from nautilus.lang.ir.expr import (
    ZERO,
    Const,
    Expr,
    Read,
    Var,
    all_of,
    as_int,
    at_most,
    replace_reads,
    select,
    substitute,
)
from nautilus.lang.ir.graphs import components


def states(stages: Sequence[Stage]) -> set[str]:
    """The stages that are read by themselves or by an earlier one. They carry a recurrence from step to step."""
    read, found = set[str](), set[str]()
    for stage in stages:
        read |= stage.tensors
        if stage.name in read:
            found.add(stage.name)
    return found


def grouped(stages: Sequence[Stage]) -> list[tuple[Stage, ...]]:
    """Lists each cycle, and each other stage by itself, with producers first."""
    by_name = {stage.name: stage for stage in stages}
    groups = components({stage.name: stage.tensors for stage in stages})
    return [tuple(by_name[name] for name in group) for group in groups]


def with_bounded_cycles(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """Gives each stage of a cycle a shape, all of which can be computed, and puts the stages of a cycle together."""
    found = {stage.name: stage for group in grouped(stages) for stage in group}
    for name in sorted(name for name in in_cycles(stages) if found[name].shape is None):
        stage = found[name]
        has_loops_from_data = stage.reduction and any(x.lo.tensors or x.hi.tensors for x in stage.reduction.ranges)
        if not has_loops_from_data and all(axis.lo is ZERO or (as_int(axis.lo) or 0) > 0 for axis in stage.axes):
            found[name] = _extended_to_zero(stage)
        else:
            found[name] = _moved_to_zero(stage)
            move = partial(replace_reads, rule=partial(_moved_read, stage))
            found = {key: other.mapped(move) if name in other.tensors else other for key, other in found.items()}
    return tuple(found.values())


def _extended_to_zero(stage: Stage) -> Stage:
    """Extends a region that starts after 0 with elements that read nothing."""
    inside = all_of(at_most(axis.lo, Var(axis.name)) for axis in stage.axes if axis.lo is not ZERO)
    axes = tuple(replace(axis, lo=ZERO) for axis in stage.axes)
    stage = replace(stage, axes=axes, shape=tuple(axis.hi for axis in axes))
    if stage.reduction:
        return replace(stage, reduction=replace(stage.reduction, where=all_of([inside, stage.reduction.where])))
    return replace(stage, body=select(inside, stage.body, Const(0, stage.dtype)))


def _moved_to_zero(stage: Stage) -> Stage:
    moved = {axis.name: simplify(Var(axis.name) + axis.lo) for axis in stage.axes}
    axes = tuple(Range(axis.name, ZERO, simplify(axis.hi - axis.lo)) for axis in stage.axes)
    return replace(stage.mapped(partial(substitute, values=moved)), axes=axes, shape=tuple(axis.hi for axis in axes))


def _moved_read(stage: Stage, read: Read) -> Expr:
    if read.tensor != stage.name:
        return read
    return read.with_args(tuple(simplify(at - axis.lo) for at, axis in zip(read.args, stage.axes, strict=True)))
