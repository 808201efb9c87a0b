"""Puts formulas into a bundle, which becomes one def whatever the graph's partitioner would have chosen."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.tensors import (
    Bundle,
    Computed,
    GraphTensor,
    Indices,
    Pick,
    Reshape,
    ancestry,
    axes,
    tensor_of,
)
from nautilus.frontends.graph.views import base_subscripts, chain, redo
from nautilus.lang.ir.builtins import GUARDS
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import Expr, Op, nodes, replace_reads, substitute

_MOST_WRITTEN_OUT = 32  # tensors behind a mask, which bounds the length of its text


def bundled(bundle: Bundle, results: Sequence[GraphTensor], takes: Callable[[GraphTensor], bool]) -> list[GraphTensor]:
    """Copies into a bundle the formulas that it `takes`, going back from some results until it meets others."""
    copies: dict[GraphTensor, GraphTensor] = {}
    for tensor in ancestry(results, lambda x: _is_view(x) or takes(x)):
        if _is_view(tensor):
            copies[tensor] = redo(tensor, copies[tensor.operands[0]])
        elif isinstance(formula := tensor.source, Computed) and takes(tensor):
            body, where = (
                replace_reads(x, lambda read: copies[tensor_of(read)][read.args]) for x in (formula.body, formula.where)
            )
            source = replace(formula, body=body, where=where, follows=True, join=None, bundle=bundle)
            copies[tensor] = GraphTensor(tensor.shape, tensor.dtype, source, tensor.name)
        else:
            copies[tensor] = tensor
    return [copies[x] for x in results]


def mask_element(mask: GraphTensor, at: Indices) -> Expr:
    """An element of a mask, with as much of its formula written out as is cheap.

    A mask of indices can bound a loop only as a formula. `a & b` on bools becomes `a and b`, so that each part can.
    """
    *views, root = chain(mask)
    if not isinstance(root.source, Computed) or not _is_cheap(root):
        return mask[at]
    for view in views:
        at = base_subscripts(view, at)
    body = substitute(root.source.body, {min(i.free): x for i, x in zip(axes(root.rank), at, strict=True)})
    if root.dtype == BOOL and isinstance(body, Op) and body.name == "bitand":
        body = scalar("a and b", a=body.args[0], b=body.args[1])
    return replace_reads(body, lambda read: mask_element(tensor_of(read), read.args))


def _is_cheap(tensor: GraphTensor) -> bool:
    """Whether it is a short chain of maps that is made only of indices, and of tensors with fewer axes."""
    found = [x for x in ancestry([tensor], lambda x: _is_view(x) or _is_map(x)) if not _is_view(x)]
    is_spread = all(_is_map(x) or _long_axes(x) < _long_axes(tensor) for x in found)
    return _is_map(tensor) and is_spread and len(found) <= _MOST_WRITTEN_OUT


def _long_axes(tensor: GraphTensor) -> int:
    return sum(extent != 1 for extent in tensor.shape)


def _is_view(tensor: GraphTensor) -> bool:
    return isinstance(tensor.source, Pick | Reshape)


def _is_map(tensor: GraphTensor) -> bool:
    """Whether it is a map with no `pad` or `edge`, which need a tensor to stand on."""
    formula = tensor.source
    if not isinstance(formula, Computed) or formula.kind:
        return False
    return not any(isinstance(node, Op) and node.name in GUARDS for node in nodes(formula.body))
