"""What the partitioner needs to know of a formula. All of it is structure: no operation is known by name."""

import math
from collections.abc import Iterator

from nautilus.frontends.graph.symbolic import Size, index, value_of
from nautilus.frontends.graph.tensors import Formula, Pick, Tensor, axes, tensor_of, terms
from nautilus.frontends.graph.views import chain, is_whole
from nautilus.lang.ir.builtins import REAL_FUNCTIONS
from nautilus.lang.ir.expr import TRUE, Op, Read, nodes, reads

_TYPICAL = 512  # stands for a dynamic size when amounts are compared
_COSTLY = frozenset({*REAL_FUNCTIONS, "pow", "atan2"} - {"sqrt", "rsqrt"})


def typical(size: Size) -> int:
    return value_of(size, dict.fromkeys(index(size).free, _TYPICAL))


def elements(tensor: Tensor) -> int:
    return math.prod(map(typical, tensor.shape))


def volume(tensor: Tensor) -> int:
    """In bytes."""
    return elements(tensor) * tensor.dtype.bytes


def accesses(tensor: Tensor) -> Iterator[tuple[Read, Tensor]]:
    """Each read of a formula, with the input or formula that is behind its views."""
    if isinstance(tensor.source, Formula):
        for read in reads(tensor.source.body, tensor.source.where):
            yield read, chain(tensor_of(read))[-1]


def sources(tensor: Tensor) -> list[Tensor]:
    return list(dict.fromkeys(chain(operand)[-1] for operand in tensor.operands))


def is_map(tensor: Tensor) -> bool:
    return isinstance(tensor.source, Formula) and tensor.source.kind is None


def is_row(tensor: Tensor) -> bool:
    """A reduction that reads each element of one tensor once."""
    formula = tensor.source
    if not isinstance(formula, Formula) or not formula.kind or formula.where is not TRUE:
        return False
    return isinstance(formula.body, Read) and {*formula.body.args} == {*axes(tensor.rank), *terms(len(formula.over))}


def is_product(tensor: Tensor) -> bool:
    """A sum over one index, of terms that read two tensors."""
    formula = tensor.source
    is_sum = isinstance(formula, Formula) and formula.kind == "sum" and formula.where is TRUE
    return is_sum and isinstance(formula, Formula) and len(formula.over) == 1 and len(reads(formula.body)) == 2


def is_costly(tensor: Tensor) -> bool:
    def is_slow(node: Op) -> bool:
        return node.name in _COSTLY and not (node.name == "pow" and getattr(node.args[1], "value", 0) in (2, 3, 4))

    assert isinstance(tensor.source, Formula)
    return any(isinstance(node, Op) and is_slow(node) for node in nodes(tensor.source.body))


def is_in_step(reader: Tensor, read: Read) -> bool:
    """Whether a map or a row reads at its own indices: in their order, and perhaps without some of them."""
    *views, _ = chain(tensor_of(read))
    order = [cut.axis for view in views if isinstance(view.source, Pick) for cut in view.source.cuts]
    order_kept = sorted(kept := [axis for axis in order if axis is not None]) == kept
    own = iter(axes(reader.rank))
    return (is_row(reader) or all(i in own for i in read.args)) and all(map(is_whole, views)) and order_kept
