"""Puts formulas into a bundle, which becomes one def whatever the graph's partitioner would have chosen."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.tensors import (
    Bundle,
    Computed,
    GraphTensor,
    Indices,
    ancestry,
    axes,
    cycle_of,
    tensor_of,
)
from nautilus.frontends.graph.views import is_view, redo, reshape, root_of, root_subscripts
from nautilus.lang.ir.builtins import GUARDS
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import ZERO, Expr, Op, Read, nodes, reads, replace_reads, substitute

_MOST_WRITTEN_OUT = 32  # tensors behind a mask, which bounds the length of its text


def bundled(bundle: Bundle, results: Sequence[GraphTensor], takes: Callable[[GraphTensor], bool]) -> list[GraphTensor]:
    """Copies into a bundle the formulas that it `takes`, going back from some results until it meets others.

    The copies have no axes of one element, for those would keep stages apart.
    """
    copies: dict[GraphTensor, GraphTensor] = {}
    for tensor in ancestry(results, lambda x: is_view(x) or takes(x)):
        if is_view(tensor):
            copies[tensor] = redo(tensor, copies[tensor.operands[0]])
        elif isinstance(formula := tensor.source, Computed) and takes(tensor):
            body, where = (
                replace_reads(x, lambda read: copies[tensor_of(read)][read.args]) for x in (formula.body, formula.where)
            )
            source = replace(formula, body=body, where=where, follows=True, join=None, bundle=bundle)
            copies[tensor] = _squeezed(tensor, source)
        else:
            copies[tensor] = tensor
    return [copies[x] for x in results]


def in_one_def(results: Sequence[GraphTensor], start: int) -> list[GraphTensor]:
    """Puts into a new bundle the formulas behind some results that were made after the serial `start`."""
    return bundled(Bundle(), results, lambda x: x.serial > start)


def _squeezed(tensor: GraphTensor, formula: Computed) -> GraphTensor:
    """A tensor like another with a new formula, as a view of one that has only its long axes."""
    shape = tuple(extent for extent in tensor.shape if extent != 1)
    fewer = iter(axes(len(shape)))
    names = {i.name: ZERO if n == 1 else next(fewer) for i, n in zip(axes(tensor.rank), tensor.shape, strict=True)}
    body, where, rank = (substitute(x, names) for x in (formula.body, formula.where, formula.rank))
    formula = replace(formula, body=body, where=where, rank=rank)
    return reshape(GraphTensor(shape, tensor.dtype, formula, tensor.name), tensor.shape)


def mask_element(mask: GraphTensor, at: Indices) -> Expr:
    """An element of a mask, with as much of its formula written out as is cheap.

    A mask of indices can bound a loop only as a formula. `a & b` on bools becomes `a and b`, so that each part can.
    """
    return _written_out(mask, at, _is_cheap)


def integer_element(x: GraphTensor, at: Indices) -> Expr:
    """An element, with the arithmetic on integers behind it written out.

    A def writes an update straight to its place only if the subscripts are formulas in its inputs.
    """
    return _written_out(x, at, _is_integer_arithmetic)


def matrix_element(x: GraphTensor, at: Indices) -> Expr:
    """An element of a batch of matrices. If data picks each matrix from a table, it is read there, and never copied."""
    found = _written_out(x, at, lambda root: root is root_of(x) and _is_a_gather(root))
    within = at[-2].free | at[-1].free
    keys = (key for read in reads(found) for key in reads(*read.args))
    return found if x.rank > 2 and all(within.isdisjoint(key.free) for key in keys) else x[at]


def _is_a_gather(tensor: GraphTensor) -> bool:
    match tensor.source:
        case Computed(body=Op("pad", (Read() as read, _)), kind=None, bundle=None):
            return bool(reads(*read.args))
    return False


def _is_integer_arithmetic(tensor: GraphTensor) -> bool:
    def is_plain(x: GraphTensor) -> bool:
        formula = x.source
        if not isinstance(formula, Computed) or not _is_map(x) or formula.follows:
            return False
        return not any(own.dtype.is_float for own in (x, *x.operands))

    return is_plain(tensor) and len(ancestry([tensor], lambda x: is_view(x) or is_plain(x))) <= _MOST_WRITTEN_OUT


def _written_out(x: GraphTensor, at: Indices, enters: Callable[[GraphTensor], bool]) -> Expr:
    root = root_of(x)
    if not isinstance(root.source, Computed) or not enters(root):
        return x[at]
    at = root_subscripts(x, at)
    body = substitute(root.source.body, {i.name: j for i, j in zip(axes(root.rank), at, strict=True)})
    if root.dtype == BOOL and isinstance(body, Op) and body.name == "bitand":
        body = scalar("a and b", a=body.args[0], b=body.args[1])
    return replace_reads(body, lambda read: _written_out(tensor_of(read), read.args, enters))


def _is_cheap(tensor: GraphTensor) -> bool:
    """Whether it is a short chain of maps of nothing but indices, single numbers and tensors with fewer axes."""
    found = [x for x in ancestry([tensor], lambda x: is_view(x) or _is_map(x)) if not is_view(x)]
    is_spread = all(_is_map(x) or _long_axes(x) < max(_long_axes(tensor), 1) for x in found)
    return _is_map(tensor) and is_spread and len(found) <= _MOST_WRITTEN_OUT


def _long_axes(tensor: GraphTensor) -> int:
    return sum(extent != 1 for extent in tensor.shape)


def _is_map(tensor: GraphTensor) -> bool:
    """Whether it is a map outside any cycle, with no `pad` or `edge`, which need a tensor to stand on."""
    formula = tensor.source
    if not isinstance(formula, Computed) or formula.kind or cycle_of(tensor):
        return False
    return not any(isinstance(node, Op) and node.name in GUARDS for node in nodes(formula.body))
