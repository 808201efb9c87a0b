"""Gives the norm of a single row to each def that multiplies that row by a matrix.

Such a kernel has work for one block, and a step of decoding has two in each layer. A product reads all of the row in
every block anyway. Inside its def, the schedule decides whether the blocks compute the norm again or wait for it.
"""

from collections.abc import Collection, Sequence

from nautilus.frontends.compile.to_algorithm import TensorGroup, views_read
from nautilus.frontends.graph.tensors import Computed, GraphTensor, axes, bundle_of, tensor_of
from nautilus.frontends.graph.views import count, root_of
from nautilus.lang.ir.expr import reads


def with_prologues(groups: Sequence[TensorGroup], kept: Collection[GraphTensor]) -> list[TensorGroup]:
    """The groups, with each such norm in front of its readers. The `kept` tensors must stay in memory."""
    rows = {group.stored[0]: group for group in groups if _is_of_one_row(group) and group.stored[0] not in kept}
    for member in (member for group in groups for member in group.members):
        for root in (root_of(view) for view in member.operands):
            if root in rows and not _multiplies_vector(member, root):
                del rows[root]

    def extended(group: TensorGroup) -> TensorGroup:
        before = (x for root in views_read([group]) if root in rows for x in rows[root].members)
        return TensorGroup(tuple(dict.fromkeys([*before, *group.members])), group.stored)

    moved = set(rows.values())
    return [extended(group) for group in groups if group not in moved] if rows else list(groups)


def _is_of_one_row(group: TensorGroup) -> bool:
    """Whether a group stores only a vector, which it maps with the help of reductions over as many terms."""
    folds = [(x, x.source) for x in group.members if isinstance(x.source, Computed) and x.source.kind]
    if len(group.stored) != 1 or not folds or bundle_of(group.stored[0]):
        return False
    length = count(group.stored[0].shape)
    return isinstance(length, int) and all(count(x.shape) == 1 and count(fold.over) == length > 1 for x, fold in folds)


def _multiplies_vector(tensor: GraphTensor, vector: GraphTensor) -> bool:
    """Whether a formula is a sum for which each of many results reads all of a vector."""
    formula = tensor.source
    if not isinstance(formula, Computed) or formula.kind != "sum" or formula.bundle:
        return False
    long = {i.name for i, extent in zip(axes(tensor.rank), tensor.shape, strict=True) if extent != 1}
    own = (read for read in reads(formula.body) if root_of(tensor_of(read)) is vector)
    return bool(long) and count(formula.over) == count(vector.shape) and all(long.isdisjoint(x.free) for x in own)
