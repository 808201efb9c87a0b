"""Inlines named gathers and conditions into the reductions that read them, where `segment` and `skip` look."""

from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import Expr, Read, Var, reads, replace_reads
from nautilus.schedule.rewrite.computation import body_at
from nautilus.schedule.rewrite.tables import is_map, with_stages


def with_gathers_inlined(algorithm: Algorithm) -> Algorithm:
    """Inlines each stage that is a gather or a condition into the reductions that read it, so rewrites can see it."""
    outputs, bodies, stages = {tensor.name for tensor in algorithm.outputs}, dict[str, Stage](), list[Stage]()

    def written_out(read: Read) -> Expr:
        if (source := bodies.get(read.tensor)) is None:
            return read
        return body_at(source, read.args)

    for old in algorithm.stages:
        new = old if old.tensors.isdisjoint(bodies) else old.mapped(lambda x: simplify(replace_reads(x, written_out)))
        stages.append(new if old.reduction else old)
        is_plain = type(old) is Stage and is_map(old) and old.shape is None and old.name not in outputs
        is_gather = old.dtype.is_float and any(x.tensors for read in reads(new.body) for x in read.args)
        # An index that is more than a name could overflow where it is written out.
        if is_plain and not old.rounded and (is_gather or old.dtype == BOOL) and _is_read_at_indices(old, algorithm):
            bodies[old.name] = new
    return with_stages(algorithm, stages) if bodies else algorithm


def _is_read_at_indices(stage: Stage, algorithm: Algorithm) -> bool:
    uses = (read for other in algorithm.stages for read in reads(*other.expressions) if read.tensor == stage.name)
    return all(isinstance(subscript, Var) for read in uses for subscript in read.args)
