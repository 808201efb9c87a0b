"""Checks that the online reductions and siblings of a few stages are legal, without rewriting the whole algorithm."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nautilus.lang.ir.algorithm import Algorithm, Stage, Tensor
from nautilus.lang.ir.expr import Expr, Read, reads, replace_reads
from nautilus.schedule.placement import Placement
from nautilus.schedule.rewrite.order import are_legal
from nautilus.schedule.rules.partial_partition import PartialPartition


def is_legal_among(names: set[str], placement: Placement, so_far: PartialPartition) -> bool:
    """Checks a placement for these stages, and for those that it rolls them with or puts beside them."""
    rolled, siblings = (
        frozenset(pair for pair in pairs if not names.isdisjoint(pair))
        for pairs in (placement.rolled, placement.siblings)
    )
    if not (rolled or siblings):
        return True
    names, inlined = so_far.with_inlined(names.union(*rolled, *siblings))
    linear_forms = frozenset(form for form in placement.linear_forms if form[0] in names)
    stages = [so_far.algorithm.stages[at] for at in sorted(so_far.position[name] for name in names)]
    local = Placement(inlined, placement.on_chip & names, rolled, siblings, linear_forms)
    return are_legal(*_excerpt(so_far.algorithm, stages, so_far.shapes, local))


def _excerpt(
    algorithm: Algorithm, stages: Sequence[Stage], shapes: Mapping[str, tuple[Expr, ...]], placement: Placement
) -> tuple[Algorithm, Placement]:
    """An algorithm of some stages, and their placement. Tensors are numbered, so equal layers are checked once."""
    types = {read.tensor: read.dtype for stage in stages for read in reads(*stage.expressions)}
    new = {name: f"T{at}" for at, name in enumerate(dict.fromkeys([*(stage.name for stage in stages), *types]))}

    def renamed(expr: Expr) -> Expr:
        return replace_reads(expr, lambda read: Read(new[read.tensor], read.args, read.dtype))

    inputs = tuple(Tensor(new[name], dtype, shapes[name]) for name, dtype in types.items() if name in shapes)
    own = tuple(replace(stage.mapped(renamed), name=new[stage.name], host=None) for stage in stages)
    return replace(algorithm, inputs=inputs, outputs=(), stages=own), _renamed(placement, new)


def _renamed(placement: Placement, new: Mapping[str, str]) -> Placement:
    return Placement(
        frozenset(new[name] for name in placement.inlined),
        frozenset(new[name] for name in placement.on_chip),
        frozenset((new[name], new[consumer]) for name, consumer in placement.rolled),
        frozenset((new[name], new[root]) for name, root in placement.siblings),
        frozenset((new[name], kind, indices) for name, kind, indices in placement.linear_forms),
    )
