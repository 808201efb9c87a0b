"""Prepares the regions of a forward algorithm's stages, over which their gradients will range."""

from dataclasses import replace
from functools import partial

from nautilus.lang.autodiff.saving import is_product, points
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.expr import TRUE, ZERO, Var, reads
from nautilus.lang.sema.drafts import inlined

_SPARSE = 64  # a region with this many times more points than its readers have is mostly unread


def without_sparse_maps(algorithm: Algorithm) -> Algorithm:
    """Inlines each map whose region is mostly unread, as through a hash. Its gradient would cover all of it."""
    later: list[Stage] = []
    for stage in reversed(algorithm.stages):
        users = [other for other in later if stage.name in other.tensors]
        read = sum(points(other.indices, algorithm) for other in users)
        is_free_map = not stage.reduction and stage.shape is None and not stage.rounded
        if not is_free_map or points(stage.axes, algorithm) <= _SPARSE * read:
            later.insert(0, stage)
        else:
            change = partial(inlined, name=stage.name, axes=[axis.name for axis in stage.axes], body=stage.body)
            later = [other.mapped(change) if other in users else other for other in later]
    return replace(algorithm, stages=tuple(later))


def with_whole_products(algorithm: Algorithm) -> Algorithm:
    """Gives a product of inputs back the edges that a mask such as `j < i` took from its region.

    All sums of its gradient then have whole ranges, and so can share loops.
    """
    shapes = {tensor.name: tensor.shape for tensor in algorithm.inputs}

    def whole(axis: Range, stage: Stage) -> Range:
        pairs = (pair for read in reads(stage.body) for pair in zip(read.args, shapes[read.tensor], strict=True))
        uses = {(at, extent) for at, extent in pairs if axis.name in at.free}
        wide = next((Range(axis.name, ZERO, extent) for at, extent in uses if at is Var(axis.name)), axis)
        return wide if len(uses) == 1 and points([wide], algorithm) < 2 * points([axis], algorithm) else axis

    def widened(stage: Stage) -> Stage:
        is_plain = stage.reduction and stage.reduction.where is TRUE and stage.reduction.ranges == stage.reduction.hull
        is_free = is_plain and not stage.rounded and stage.shape is None and stage.tensors <= shapes.keys()
        if not is_free or not is_product(stage.body, stage.axes, algorithm):
            return stage
        return replace(stage, axes=tuple(whole(axis, stage) for axis in stage.axes))

    return replace(algorithm, stages=tuple(map(widened, algorithm.stages)))
