"""The Attention operator, with its caches, masks, windows and capped scores."""

import math

from nautilus.frontends.graph.scalars import ScalarLike, scalar
from nautilus.frontends.graph.symbolic import Size, quotient
from nautilus.frontends.graph.tensors import GraphTensor, Indices, Unsupported, compute, reduce_over
from nautilus.frontends.graph.views import broadcast, reshape, transpose, unsqueeze
from nautilus.frontends.onnx.nodes import Node, Registry
from nautilus.frontends.onnx.tensors import type_named
from nautilus.frontends.ops.arithmetic import cast, elementwise, reduce
from nautilus.frontends.ops.attention import heads, scores
from nautilus.frontends.ops.indexing import concatenate, pad
from nautilus.lang.ir.dtypes import BOOL, F64
from nautilus.lang.ir.expr import Expr

operator = Registry()


@operator("Attention")
def _attention(node: Node) -> list[GraphTensor]:
    q, k, v = (_by_head(node, at, name) for at, name in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads")))
    past: Size = 0
    if node.get(4) or node.get(5):
        k, v = concatenate([node[4], k], 2), concatenate([node[5], v], 2)
        past = node[4].shape[2]
    fits = q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3] and k.shape[:3] == v.shape[:3]
    node.require(fits, f"the shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)} do not fit attention")

    raw = scores(q, k, None, None, node.option("scale"))
    cap, precision = node.option("softcap"), node.option("softmax_precision")
    capped = elementwise("capped", "cap * tanh(x / cap)", x=raw, cap=cap) if cap > 0 else raw
    masked = _within_reach(node, _masked(node, capped), past)
    x = cast(masked, F64) if precision and type_named(precision) == F64 else masked
    top = reduce("max", x, [-1], keep=True)
    weight = elementwise("weight", "exp(x - top)", x=x, top=top)
    share = elementwise("share", "x / total", v.dtype, x=weight, total=reduce("sum", weight, [-1], keep=True))

    def term(i: Indices, j: Indices) -> Expr:
        return scalar("p * v", p=share[(*i[:-1], j[0])], v=heads(v, q.shape[1], (*i[:2], j[0], i[3])))

    y = reduce_over("attention", "sum", (*q.shape[:3], v.shape[3]), v.shape[2:3], term)
    if node.get(3) or node.get(6) or node.option("left_window_size", -1) >= 0:  # a query may then see no key at all
        y, share = (elementwise("attended", "0 if top == -inf else x", x=x, top=top) for x in (y, share))
    if node[0].rank == 3:
        y = reshape(transpose(y, 1, 2), (*node[0].shape[:2], q.shape[1] * v.shape[3]))
    shown = node.choice("qk_matmul_output_mode", dict(enumerate((raw, capped, masked, share))))
    return [cast(y, q.dtype), k, v, cast(shown, q.dtype)]


def _by_head(node: Node, position: int, attribute: str) -> GraphTensor:
    """Gives an operand as [batch, heads, length, depth]."""
    x, number = node[position], node.option(attribute, 0)
    if x.rank == 4:
        return x
    if x.rank != 3 or number <= 0 or (depth := quotient(x.shape[2], number)) is None:
        raise Unsupported(f"{node.names[position]} of the shape {list(x.shape)} does not have {number} heads")
    return transpose(reshape(x, (*x.shape[:2], number, depth)), 1, 2)


def _masked(node: Node, x: GraphTensor) -> GraphTensor:
    if (mask := node.get(3)) is None:
        return x
    mask = mask if mask.dtype == BOOL else cast(mask if mask.rank else unsqueeze(mask, 0), x.dtype)
    if mask.rank and node.facts.is_less(mask.shape[-1], x.shape[-1]) and (node.version > 23 or mask.shape[-1] != 1):
        widths: list[tuple[Size, Size]] = [(0, 0)] * (mask.rank - 1)
        mask = pad(mask, [*widths, (0, x.shape[-1] - mask.shape[-1])], value=False if mask.dtype == BOOL else -math.inf)
    formula = "x if mask else -inf" if mask.dtype == BOOL else "x + mask"
    return elementwise("masked", formula, x=x, mask=broadcast(mask, x.shape))


def _within_reach(node: Node, x: GraphTensor, past: Size) -> GraphTensor:
    """Hides the keys that causality, a window or a cache's length rule out. Query i stands at key i + shift."""
    lengths = node.get(6)
    left, right = (node.option(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if node.option("is_causal") else right
    applies = {"j <= i + shift + right": right >= 0, "j >= i + shift - left": left >= 0, "j < length": bool(lengths)}
    tests = [test for test in applies if applies[test]]

    def element(i: Indices) -> Expr:
        length: ScalarLike = 0 if lengths is None else reshape(lengths, x.shape[:1])[i[0]]
        shift = past if lengths is None else scalar("length - n", length=length, n=x.shape[2])
        formula = f"x if {' and '.join(tests)} else -inf"
        return scalar(formula, x=x[i], i=i[2], j=i[3], shift=shift, left=left, right=right, length=length)

    return compute("visible", x.shape, element) if tests else x
