"""Tensors that are zero but for one element of each line, as the gradient of a gather or of a loss is."""

from weakref import WeakKeyDictionary

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.symbolic import Size, index
from nautilus.frontends.graph.tensors import Computed, GraphTensor, Indices, axes, compute, tensor_of
from nautilus.frontends.graph.views import replaced
from nautilus.frontends.ops.arithmetic import cast
from nautilus.lang.ir.expr import Expr, Op, Read

#: For each such tensor, its axis and its values.
_lines: "WeakKeyDictionary[GraphTensor, tuple[int, GraphTensor]]" = WeakKeyDictionary()


def one_hot(values: GraphTensor, axis: int, positions: GraphTensor, extent: Size) -> GraphTensor:
    """Spreads values along an axis on which they and their positions have one element. The caller checks the latter."""

    def element(i: Indices) -> Expr:
        first = replaced(i, axis, index(0))
        return scalar("x if p == i else 0", x=values[first], p=positions[first], i=i[axis])

    found = compute("scattered", replaced(positions.shape, axis, extent), element, values.dtype)
    _lines[found] = axis, values
    return found


def sum_of_one_hot(x: GraphTensor, axis: int) -> GraphTensor | None:
    """The sums along an axis, which they keep, if `one_hot` has made the tensor or what it is a cast of; else None."""
    if x in _lines:
        its_axis, values = _lines[x]
        return values if its_axis == axis else None
    match x.source:
        case Computed(body=Op("cast", (Read(_, at) as read,)), kind=None) if at == axes(x.rank):
            total = sum_of_one_hot(tensor_of(read), axis) if tensor_of(read).shape == x.shape else None
            return total and cast(total, x.dtype)
    return None
