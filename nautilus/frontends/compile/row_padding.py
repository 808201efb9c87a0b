"""Pads the long rows of a product's operands and results in memory, where they would start at odd addresses.

Tensor cores are fed, and their results stored, by copies that need aligned rows. A language model's logits over 50,257
words would otherwise be repacked, as would their gradient for each product that reads it.
"""

from collections.abc import Sequence

from nautilus.frontends.compile.coalescing import reuses_terms
from nautilus.frontends.compile.strides import Layouts
from nautilus.frontends.compile.to_algorithm import TensorGroup, views_read
from nautilus.frontends.graph.symbolic import Size
from nautilus.frontends.graph.tensors import Computed, GraphTensor, compute
from nautilus.frontends.graph.views import count, dense_strides, root_of
from nautilus.instructions import LINE_BYTES, VECTOR_BYTES

_SHORTEST_ROW = 8 * LINE_BYTES  # so that padding takes at most an eighth more memory


def padded_length(length: Size, element_bytes: int) -> int | None:
    """The elements that a row should have room for; None if it needs no padding, or is not worth it."""
    if not isinstance(length, int) or length * element_bytes < _SHORTEST_ROW:
        return None
    return length + -length % (LINE_BYTES // element_bytes) if length * element_bytes % VECTOR_BYTES else None


def pad_rows(groups: Sequence[TensorGroup], layouts: Layouts) -> None:
    """Pads the formulas that products read or write, as far as their layouts are still open."""
    views, wanted = views_read(groups), dict[GraphTensor, None]()
    for group in groups:
        for member in group.members:
            if isinstance(member.source, Computed) and reuses_terms(member, member.source):
                operands = (root_of(view) for view in member.operands)
                wanted |= dict.fromkeys([*(x for x in operands if x not in group.members), *group.stored])
    for x in wanted:
        has_rows = isinstance(x.source, Computed) and count(x.shape[:-1]) != 1
        if has_rows and (length := padded_length(x.shape[-1], x.dtype.bytes)):
            whole = compute("padded", (*x.shape[:-1], length), lambda _: 0, x.dtype)
            layouts.lay_in(x, whole, dense_strides(whole.shape), views[x])
