"""Writes a map in the shape of the reduction that it follows, so that the two can share a kernel."""

from collections.abc import Hashable, Mapping
from weakref import WeakValueDictionary

from nautilus.frontends.compile.strides import Layouts
from nautilus.frontends.graph.tensors import Computed, GraphTensor, Pick, Reshape, axes, constant_of, tensor_of
from nautilus.frontends.graph.views import chain, is_invertible, redo, reshape, root_of, undo
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import Read, nodes, reads, replace_reads

_DEEPEST = 12  # maps in a row that are written again in another shape

_rewritten: "WeakValueDictionary[Hashable, GraphTensor]" = WeakValueDictionary()


def is_rearranged(x: GraphTensor) -> bool:
    """Whether it is a formula's elements, each once."""
    *views, root = chain(x)
    return isinstance(root.source, Computed) and not constant_of(root) and all(map(is_invertible, views))


def follows(x: GraphTensor) -> bool:
    """Whether it is a reduction's elements, or a map of those, each once."""
    root = root_of(x).source
    return is_rearranged(x) and isinstance(root, Computed) and (root.kind is not None or root.follows)


def aligned(operands: Mapping[str, GraphTensor]) -> tuple[GraphTensor, dict[str, GraphTensor]] | None:
    """Picks the view among a map's operands to undo, and gives all of them in the shape of its base; or None."""
    view = max(filter(is_rearranged, operands.values()), key=lambda x: (follows(x), root_of(x).serial), default=None)
    if view is None or not is_invertible(view):
        return None
    undone = {name: undo(view, x) for name, x in operands.items()}
    is_plain = isinstance(view.source, Pick) or all(map(Layouts().locate, undone.values()))
    return (view, undone) if is_plain or _regroups_a_batch(view) else None


def _regroups_a_batch(view: GraphTensor) -> bool:
    """Whether a view reshapes only the batch axes of a batched product.

    Another operand may then take divisions to be found, for they are the same for a whole tile.
    """
    base = view.operands[0]
    return follows(view) and min(view.rank, base.rank) > 2 and view.shape[-2:] == base.shape[-2:]


def unwrapped(x: GraphTensor, depth: int = 0) -> GraphTensor:
    """Rewrites a reshape of a map as a map of reshapes, unless the map has a reduction's shape to keep."""
    if isinstance(x.source, Pick):
        return redo(x, unwrapped(x.source.base, depth))
    base = x.source.base if isinstance(x.source, Reshape) else x
    formula, own = base.source, axes(base.rank)
    if base is x or not isinstance(formula, Computed) or follows(base) or depth > _DEEPEST:
        return x
    if (found := _rewritten.get((base.serial, x.shape))) is not None:
        return found
    values = nodes(formula.body, enter=lambda node: not isinstance(node, Read))
    reads_in_place = all(read.args == own and tensor_of(read).shape == base.shape for read in reads(formula.body))
    if any(node in own for node in values) or not reads_in_place:
        return x
    operands = {tensor: reshape(tensor, x.shape) for tensor in base.operands}
    if not all(map(Layouts().locate, operands.values())):
        return x
    operands = {tensor: unwrapped(view, depth + 1) for tensor, view in operands.items()}
    if base.dtype == BOOL and any(map(_is_reshaped_floats, operands.values())):
        return x  # what is read through a reshape may be stored, and a test takes fewer bytes than what it tests
    body = replace_reads(formula.body, lambda read: operands[tensor_of(read)][axes(x.rank)])
    return _rewritten.setdefault((base.serial, x.shape), GraphTensor(x.shape, x.dtype, Computed(body), base.name))


def _is_reshaped_floats(x: GraphTensor) -> bool:
    """Whether it is a reshape of a formula for floats, such as the random numbers of a dropout."""
    return x.dtype.is_float and isinstance(x.source, Reshape) and isinstance(x.source.base.source, Computed)
