"""Chooses the order of a formula's axes, which is the order that it has in memory unless another is demanded."""

from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum

from nautilus.frontends.compile.strides import Layouts, slowest_first
from nautilus.frontends.graph.symbolic import Shape
from nautilus.frontends.graph.tensors import Computed, GraphTensor, axes
from nautilus.frontends.graph.views import count, permute
from nautilus.instructions import VECTOR_BYTES, WGMMA
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import substitute


class Channels(StrEnum):
    """Where the readers of an image want its channels."""

    FIRST = "first"  # it is to be stored as planes
    LAST = "last"  # tensor cores will read it
    ANYWHERE = "anywhere"


def reordered(x: GraphTensor, order: Sequence[int]) -> GraphTensor:
    """Writes a formula again with its axes in another order, and gives the view of that which equals `x`."""
    formula, own = x.source, axes(x.rank)
    assert isinstance(formula, Computed) and not formula.join
    renamed = {own[old].name: own[new] for new, old in enumerate(order)}
    formula = replace(formula, body=substitute(formula.body, renamed), where=substitute(formula.where, renamed))
    moved = GraphTensor(tuple(x.shape[axis] for axis in order), x.dtype, formula, x.name)
    return permute(moved, [order.index(axis) for axis in range(x.rank)])


def ordered_like(x: GraphTensor, source: GraphTensor) -> GraphTensor:
    """Gives a formula that moves the elements of `source` about the order of that, if it would otherwise transpose."""
    order = transposed_order(source) if x.rank == source.rank else None
    return reordered(x, order) if order else x


def transposed_order(x: GraphTensor) -> tuple[int, ...] | None:
    """The axes of a tensor in memory, slowest first, if the fastest is not its last; or else None."""
    order = _order_of(x)
    return order if order and _fastest(order, x) != _fastest(None, x) else None


def is_planar(image: GraphTensor) -> bool:
    """Whether [batch, channels, *space] lies in memory as a plane for each of several channels."""
    order = _order_of(image)
    return order is not None and image.shape[1] != 1 and _fastest(order, image) > 1


def fills_tiles(space: Shape) -> bool:
    """Whether a plane is long enough to be a side of a matrix product by itself."""
    pixels = count(space)
    return isinstance(pixels, int) and pixels >= WGMMA.rows


def is_whole_vectors(row: Shape, dtype: DType) -> bool:
    """Whether rows of this shape all start at aligned addresses, as copies in bulk need."""
    return bool(count(row) * dtype.bytes % VECTOR_BYTES == 0)


def _order_of(x: GraphTensor) -> tuple[int, ...] | None:
    """The axes of a tensor in memory, slowest first; None if strides do not tell."""
    place = Layouts().locate(x)
    if place is None:
        return None
    long = [axis for axis, extent in enumerate(x.shape) if extent != 1]
    order = slowest_first(tuple(place.strides[axis] for axis in long))
    if order is None:
        return None
    return (*(axis for axis in range(x.rank) if axis not in long), *(long[at] for at in order))


def _fastest(order: Sequence[int] | None, x: GraphTensor) -> int:
    """The last axis with several elements, in an order or else in the tensor's own."""
    return next((axis for axis in reversed(order or range(x.rank)) if x.shape[axis] != 1), 0)
