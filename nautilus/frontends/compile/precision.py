"""Decides which kernels of a model may multiply f32 on tensor cores, as TF32 or in split precision.

A framework permits that for some operators and not for others, whereas `math` holds for a whole def. So products
that may be TF32 never share one with others.
"""

from collections.abc import Collection, Mapping, Sequence

from nautilus.frontends.compile.to_algorithm import TensorGroup, groups_of
from nautilus.frontends.graph.tensors import Computed, GraphTensor, cycle_of, index_extents, tensor_of
from nautilus.frontends.graph.views import chain, is_invertible
from nautilus.lang.ir.dtypes import F32
from nautilus.lang.ir.expr import reads


def groups_by_precision(
    outputs: Sequence[GraphTensor], as_tf32: Collection[GraphTensor], apart: Collection[GraphTensor]
) -> list[TensorGroup]:
    """Lists the kernels of a graph. A product that may be TF32 stays alone if it would be fused with an exact one.

    The formulas that are `apart` stay alone in any case. A cycle cannot be cut, so one with both kinds is exact.
    """
    alone = set(apart)
    while True:
        groups = groups_of(outputs, alone)
        kinds = [_f32_products(group) for group in groups if not cycle_of(group.members[0])] if as_tf32 else []
        mixed = {x for products in kinds if products.difference(as_tf32) for x in products if x in as_tf32}
        if not mixed:
            return groups
        assert not mixed <= alone
        alone |= mixed


def math_of(group: TensorGroup, precisions: Mapping[GraphTensor, str]) -> str:
    """The `math` that all products of a kernel of `groups_by_precision` permit."""
    products = _f32_products(group) if any(x in precisions for x in group.members) else set()
    found = {precisions.get(x, "ieee") for x in products}
    return found.pop() if len(found) == 1 else "ieee"


def _f32_products(group: TensorGroup) -> set[GraphTensor]:
    """The sums of f32 that tensor cores might take, however they are spelt.

    They cannot take one whose terms each read an element of their own, as those of a softmax or a variance do.
    """
    reusing: set[GraphTensor] = set()  # maps of the kernel that are made only of tensors smaller than themselves
    products = set()
    for tensor in group.members:
        if isinstance(formula := tensor.source, Computed) and not _has_own_elements(tensor, formula, reusing):
            if formula.kind is None:
                reusing.add(tensor)
            elif formula.kind in ("sum", "mean") and tensor.dtype == F32:
                products.add(tensor)
    return products


def _has_own_elements(tensor: GraphTensor, formula: Computed, reusing: Collection[GraphTensor]) -> bool:
    """Whether a formula reads another element of some tensor for each value of its indices."""
    indices = {index for index, extent in index_extents(tensor).items() if extent != 1}
    chains = (chain(tensor_of(read)) for read in reads(formula.body) if indices.issubset(read.args))
    return any(all(map(is_invertible, views)) and root not in reusing for *views, root in chains)
