"""Gives each element of a short state vector a stage of its own, so that a step's matrix becomes plain arithmetic."""

import math
from dataclasses import replace
from itertools import product

from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.expr import ZERO, Const, Expr, Read, Var, all_of, as_int, equal, reads, select
from nautilus.lang.sema.drafts import inlined
from nautilus.schedule.recurrences.editing import Namer, moved, own_read, settled, with_indices, with_new_stages
from nautilus.schedule.recurrences.reductions import written_out
from nautilus.schedule.recurrences.retiming import timeline_of
from nautilus.schedule.recurrences.timeline import Timeline


def in_scalars(line: Timeline, most: int) -> Timeline:
    """The timeline with a stage for each element along the axes that its one state is read across, if they are few."""
    plain = line.with_plain_reads()
    if len(plain.depths()) != 1 or (state := _as_one_map(plain, min(plain.depths()))) is None:
        return line
    own = [read for read in reads(state.body) if read.tensor == state.name]
    crossed = [
        axis
        for at, axis in enumerate(state.axes)
        if axis.name != line.axes[state.name] and any(read.args[at] is not Var(axis.name) for read in own)
    ]
    lengths = [as_int(axis.hi) if axis.lo is ZERO else None for axis in crossed]
    if not crossed or not 0 < math.prod(length or 0 for length in lengths) <= most:
        return line
    namer, algorithm = Namer(line.algorithm), plain.algorithm
    names = {point: namer(f"{state.name}_at") for point in product(*(range(length or 0) for length in lengths))}

    def from_scalars(read: Read) -> Expr:
        pairs = list(zip(state.axes, read.args, strict=True))
        others, place = tuple(at for x, at in pairs if x not in crossed), [at for x, at in pairs if x in crossed]
        found: Expr = Const(0, read.dtype)
        for point, name in names.items():
            found = select(simplify(all_of(map(equal, place, point))), Read(name, others, read.dtype), found)
        return found

    def scalar(point: tuple[int, ...]) -> Stage:
        element = with_indices(state, {axis.name: Const(at) for axis, at in zip(crossed, point, strict=True)})
        axes = tuple(axis for axis in state.axes if axis not in crossed)
        element = replace(element, name=names[point], axes=axes, shape=None)
        return settled(moved(element, [state.name], algorithm, from_scalars), algorithm)

    whole = replace(state, body=from_scalars(own_read(state)))
    return timeline_of(with_new_stages(algorithm, [whole, *map(scalar, names)]), list(names.values()))


def _as_one_map(line: Timeline, name: str) -> Stage | None:
    """A state with the other stages of its step written in it; None if one of them cannot be."""
    stages = {stage.name: written_out(stage) for stage in line.stages}
    state = stages.pop(name)
    if any(stage.reduction or stage.rounded for stage in stages.values()) or state.reduction:
        return None
    for _ in stages:
        for other in (other for other in stages.values() if other.name in state.tensors):
            state = replace(state, body=inlined(state.body, other.name, [x.name for x in other.axes], other.body))
    return state if state.tensors.isdisjoint(stages) else None
