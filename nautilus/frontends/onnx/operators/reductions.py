"""Reductions, scans, softmax and selection."""

from collections.abc import Callable

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.tensors import GraphTensor, axis_of, compute
from nautilus.frontends.graph.views import count, flip, replaced, reshape
from nautilus.frontends.onnx.nodes import Node, Registry
from nautilus.frontends.ops import ranks
from nautilus.frontends.ops.arithmetic import cast, elementwise, reduce, scan, softmax, widened
from nautilus.lang.ir.algorithm import Kind
from nautilus.lang.ir.dtypes import BOOL, F64, I64

operator = Registry()

_REDUCTIONS: dict[str, tuple[str, Kind, str]] = {  # a term, how terms combine, and what becomes of the total
    "ReduceSum": ("x", "sum", "x"),
    "ReduceProd": ("x", "prod", "x"),
    "ReduceMean": ("x", "mean", "x"),
    "ReduceMin": ("x", "min", "x"),
    "ReduceMax": ("x", "max", "x"),
    "ReduceL1": ("abs(x)", "sum", "x"),
    "ReduceL2": ("x ** 2", "sum", "sqrt(x)"),
    "ReduceSumSquare": ("x ** 2", "sum", "x"),
    "ReduceLogSum": ("x", "sum", "log(x)"),
}


def _over(node: Node) -> list[int]:
    return node.axes(node[0].rank) or ([] if node.option("noop_with_empty_axes") else list(range(node[0].rank)))


def _real(x: GraphTensor) -> GraphTensor:
    return widened(x) if x.dtype.is_float else cast(x, F64)


@operator(*_REDUCTIONS)
def _reduce(node: Node) -> GraphTensor:
    x, over, (term, kind, finish) = node[0], _over(node), _REDUCTIONS[node.operator]
    if x.dtype == BOOL:
        kind = "all" if kind == "min" else "any"
    elif finish != "x" or (term != "x" and x.dtype.is_float) or (kind == "mean" and not x.dtype.is_float):
        x = _real(x)
    x = x if term == "x" else elementwise("term", term, x=x)
    x = reduce(kind, x, over, node.option("keepdims")) if over else x
    return cast(x if finish == "x" else elementwise(node.operator, finish, x=x), node[0].dtype)


@operator("ReduceLogSumExp")
def _log_sum_exp(node: Node) -> GraphTensor:
    x, over = _real(node[0]), _over(node)
    if not over:
        return node[0]
    top = elementwise("shift", "x if abs(x) < inf else 0", x=reduce("max", x, over, keep=True))
    total = reduce("sum", elementwise("weight", "exp(x - top)", x=x, top=top), over, node.option("keepdims"))
    return elementwise(node.operator, "log(x) + top", node[0].dtype, x=total, top=reshape(top, total.shape))


@operator("ArgMax", "ArgMin")
def _position(node: Node) -> GraphTensor:
    x, axis, keep = node[0], axis_of(node.option("axis"), node[0].rank), node.option("keepdims")
    kind: Kind = "argmax" if node.operator == "ArgMax" else "argmin"
    if not node.option("select_last_index"):
        return reduce(kind, x, [axis], keep)
    return elementwise(kind, "last - p", I64, p=reduce(kind, flip(x, axis), [axis], keep), last=x.shape[axis] - 1)


@operator("CumSum", "CumProd")
def _running(node: Node) -> GraphTensor:
    kind: Kind = "sum" if node.operator == "CumSum" else "prod"
    return scan(kind, node[0], node.facts.fixed(node.single("axis")), node.option("exclusive"), node.option("reverse"))


@operator("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node) -> GraphTensor:
    x, axis = node[0], axis_of(node.option("axis"), node[0].rank)
    if node.version < 13:  # which took all axes from that one on together
        x = reshape(x, (*x.shape[:axis], count(x.shape[axis:])))
    functions: dict[str, Callable[[GraphTensor, int], GraphTensor]]
    functions = {"Softmax": softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}
    return reshape(functions[node.operator](x, axis), node[0].shape)


def _log_softmax(x: GraphTensor, axis: int) -> GraphTensor:
    """Computes a log-softmax.

    The largest weight, which is 1, stays out of the sum. So a logarithm near 0 keeps its digits, as ONNX demands.
    """
    wide = widened(x)
    top = reduce("max", wide, [axis], keep=True)
    rest, ties = (
        reduce("sum", elementwise("weight", formula, wide.dtype, x=wide, top=top), [axis], keep=True)
        for formula in ("0 if x == top else exp(x - top)", "x == top")
    )
    return elementwise("LogSoftmax", "x - top - log1p(ties - 1 + rest)", x.dtype, x=wide, top=top, rest=rest, ties=ties)


def _hardmax(x: GraphTensor, axis: int) -> GraphTensor:
    best = reduce("argmax", x, [axis])
    return compute("Hardmax", x.shape, lambda i: scalar("p == i", p=best[replaced(i, axis)], i=i[axis]), x.dtype)


@operator("TopK")
def _top(node: Node) -> list[GraphTensor]:
    x, axis = node[0], axis_of(node.option("axis"), node[0].rank)
    wanted, extent = node.single("k" if node.version == 1 else "K"), x.shape[axis]
    is_inside = not node.facts.is_less(wanted, 0) and not node.facts.is_less(extent, wanted)
    node.require(is_inside, f"there are no {wanted} largest among {extent}")
    return ranks.first(x, axis, wanted, bool(node.option("largest", 1)), needs_places=True)
