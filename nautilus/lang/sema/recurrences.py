"""Puts the stages of a kernel with cycles in their order, or refuses it."""

from collections.abc import Collection, Sequence
from functools import partial

from nautilus.lang.arith.dependences import cycles, in_cycles
from nautilus.lang.arith.ordering import has_order, in_order
from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.expr import Op, nodes
from nautilus.lang.ir.graphs import reachable
from nautilus.lang.ir.limits import MAX_LOOKED_THROUGH
from nautilus.lang.sema.drafts import inlined


def ordered(stages: Sequence[Stage], results: Collection[str]) -> tuple[Stage, ...]:
    """Sorts the stages. A subscript or a condition that shows the order does so also if it has a stage of its own."""
    found = {stage.name: stage for stage in stages}
    recurrent = in_cycles(stages)
    maps = [x for x in stages if not x.reduction and not x.dtype.is_float and x.name not in recurrent]
    for cycle in (cycle for cycle in cycles(stages) if not has_order(cycle)):
        opened = [_looked_through(stage, maps) for stage in cycle]
        if has_order(opened):
            found |= {stage.name: stage for stage in opened}
    needed = reachable({name: stage.tensors for name, stage in found.items()}, results)
    return in_order([stage for stage in found.values() if stage.name in needed])


def _looked_through(stage: Stage, maps: Sequence[Stage]) -> Stage:
    """Inlines the maps that a stage reads, as far as it stays small."""
    for source in reversed(maps):
        if source.name not in stage.tensors:
            continue
        value = Op("cast", (source.body,), source.dtype) if source.rounded else source.body
        opened = stage.mapped(partial(inlined, name=source.name, axes=[x.name for x in source.axes], body=value))
        if sum(1 for _ in nodes(*opened.expressions)) <= MAX_LOOKED_THROUGH:
            stage = opened
    return stage
