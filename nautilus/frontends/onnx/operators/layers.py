"""Products and norms."""

import re
from collections import Counter
from functools import partial, reduce

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.symbolic import Size, index, quotient
from nautilus.frontends.graph.tensors import GraphTensor, Indices, axis_of, compute, reduce_over
from nautilus.frontends.graph.views import broadcast, count, replaced, reshape, transpose
from nautilus.frontends.onnx.nodes import Node, Registry
from nautilus.frontends.onnx.tensors import type_named
from nautilus.frontends.ops import arithmetic
from nautilus.frontends.ops.arithmetic import cast, elementwise, matmul, moments, normalize, widened
from nautilus.frontends.ops.indexing import padded
from nautilus.lang.ir.dtypes import F64
from nautilus.lang.ir.expr import Expr

operator = Registry()

_Term = tuple[GraphTensor, list[str]]  # an operand of Einsum, and a letter for each of its axes


@operator("MatMul")
def _matmul(node: Node) -> GraphTensor:
    return matmul(node[0], node[1])


@operator("Gemm")
def _gemm(node: Node) -> GraphTensor:
    node.require(node[1].rank == 2 and (node[0].rank == 2 or node.version >= 29), "A and B must be matrices")
    a = transpose(node[0]) if node.option("transA") and node[0].rank > 1 else node[0]
    b = transpose(node[1]) if node.option("transB") else node[1]
    y, c, alpha, beta = matmul(a, b), node.get(2), node.option("alpha"), node.option("beta")
    scaled = "{0} * {1}" if a.dtype.is_float else "{0} * f64({1})"
    formula = "y" if alpha == 1 else scaled.format("alpha", "y")
    if c is None or beta == 0:
        return y if alpha == 1 else elementwise("Gemm", formula, a.dtype, y=y, alpha=alpha)
    formula += " + c" if beta == 1 else f" + {scaled.format('beta', 'c')}"
    return elementwise("Gemm", formula, a.dtype, y=y, c=broadcast(c, y.shape), alpha=alpha, beta=beta)


@operator("Einsum")
def _einsum(node: Node) -> GraphTensor:
    """Multiplies the operands in pairs from the left, and sums over a letter once nothing later has it."""
    equation = node.option("equation").replace(" ", "")
    misfit = f"the equation {equation!r} does not fit the shapes {[list(x.shape) for x in node.all]}"
    word = r"[A-Za-z]*(\.\.\.)?[A-Za-z]*"
    left, arrow, right = equation.partition("->")
    words = left.split(",")
    node.require(len(words) == len(node.inputs) and all(re.fullmatch(word, w) for w in (*words, right)), misfit)

    def letters(text: str, dots: int) -> list[str]:
        head, found, tail = text.partition("...")
        return [*head, *(f".{n}" for n in reversed(range(dots)) if found), *tail]

    hidden = [x.rank - len(w.replace("...", "")) for x, w in zip(node.all, words, strict=True)]
    terms = [(x, letters(w, dots)) for x, w, dots in zip(node.all, words, hidden, strict=True)]
    node.require(all(x.rank == len(names) for x, names in terms), misfit)
    once = sorted(name for name, uses in Counter(re.sub(r"[.,]", "", left)).items() if uses == 1)
    result = letters(right if arrow else "..." + "".join(once), max(hidden))
    pairs = [pair for x, names in terms for pair in zip(names, x.shape, strict=True)]
    sizes = dict(pairs) | {name: extent for name, extent in pairs if extent != 1}
    node.require(all(extent in (1, sizes[name]) for name, extent in pairs), misfit)
    node.require(len(set(result)) == len(result) and set(result) <= set(sizes), misfit)
    while len(terms) > 2:
        later = {*result, *(name for _, names in terms[2:] for name in names)}
        kept = [name for name in dict.fromkeys(terms[0][1] + terms[1][1]) if name in later]
        terms[:2] = [(_contracted(terms[:2], kept, sizes), kept)]
    return cast(_contracted(terms, result, sizes), node[0].dtype)


def _contracted(terms: list[_Term], kept: list[str], sizes: dict[str, Size]) -> GraphTensor:
    gone = [name for name in dict.fromkeys(name for _, names in terms for name in names) if name not in kept]

    def element(i: Indices, k: Indices) -> Expr:
        at = dict(zip((*kept, *gone), (*i, *k), strict=False))
        reads: list[Expr] = [broadcast(x, [sizes[n] for n in names])[[at[n] for n in names]] for x, names in terms]
        return reduce(lambda a, b: scalar("a * b", a=a, b=b), reads)

    shape = [sizes[name] for name in kept]
    if not gone:
        return compute("Einsum", shape, partial(element, k=()))
    return reduce_over("Einsum", "sum", shape, [sizes[name] for name in gone], element)


def _of_channels(node: Node, position: int) -> GraphTensor:
    """An operand with a value for each channel, in a shape that broadcasts against the first."""
    x, values = node[0], node[position]
    fits = x.rank > 1 and values.shape == x.shape[1:2]
    node.require(fits, f"{node.names[position]} has the shape {list(values.shape)}, which does not fit {list(x.shape)}")
    return reshape(values, (*values.shape, *[1] * (x.rank - 2)))


@operator("BatchNormalization")
def _batch_norm(node: Node) -> list[GraphTensor]:
    x, is_training = node[0], node.option("training_mode")
    node.require(node.option("spatial", 1) and (is_training or node.outputs == 1), "this mode is not supported")
    scale, bias, mean, variance = (_of_channels(node, position) for position in range(1, 5))
    running = []
    if is_training:
        mean, variance = moments(x, [0, *range(2, x.rank)])
        for old, new in ((node[3], mean), (node[4], variance)):
            operands = {"old": old, "new": reshape(new, old.shape), "share": node.option("momentum")}
            running.append(elementwise("running", "old * share + new * (1 - share)", old.dtype, **operands))
    factor = elementwise("factor", "s * rsqrt(v + eps)", s=scale, v=widened(variance), eps=node.option("epsilon"))
    y = elementwise("normalized", "(x - mean) * factor + bias", x.dtype, x=x, mean=mean, factor=factor, bias=bias)
    return [y, *running]


@operator("InstanceNormalization")
def _instance_norm(node: Node) -> GraphTensor:
    scale, bias = _of_channels(node, 1), _of_channels(node, 2)
    return normalize(node[0], range(2, node[0].rank), node.option("epsilon"), scale, bias).value


@operator("GroupNormalization")
def _group_norm(node: Node) -> GraphTensor:
    x, groups = node[0], node.option("num_groups")
    each = quotient(x.shape[1], groups) if x.rank > 1 and groups > 0 else None
    node.require(each is not None, f"the channels of the shape {list(x.shape)} do not form {groups} groups")
    assert each is not None
    scale, bias = (reshape(y, (groups, each if node.version >= 21 else 1, 1)) for y in node.all[1:])
    grouped = reshape(x, (x.shape[0], groups, each, count(x.shape[2:])))
    return reshape(normalize(grouped, (2, 3), node.option("epsilon"), scale, bias).value, x.shape)


@operator("LayerNormalization", "RMSNormalization")
def _layer_norm(node: Node) -> list[GraphTensor]:
    x, stash, is_centred = node[0], type_named(node.option("stash_type")), node.operator == "LayerNormalization"
    scale, bias = (y and broadcast(y, x.shape) for y in (node[1], node.get(2)))
    over = range(axis_of(node.option("axis"), x.rank), x.rank)
    found = normalize(cast(x, F64) if stash == F64 else x, over, node.option("epsilon"), scale, bias, is_centred)
    statistics = [cast(y, stash) for y in (found.mean, found.inverse_deviation) if y]
    return [cast(found.value, node[1].dtype), *statistics]


@operator("LpNormalization")
def _lp_norm(node: Node) -> GraphTensor:
    term, root = node.choice("p", {1: ("abs(x)", "total"), 2: ("x ** 2", "sqrt(total)")})
    total = arithmetic.reduce("sum", elementwise("term", term, x=widened(node[0])), [node.option("axis")], keep=True)
    return elementwise("normalized", f"0 if total == 0 else x / {root}", node[0].dtype, x=node[0], total=total)


@operator("LRN")
def _local_norm(node: Node) -> GraphTensor:
    x, size = widened(node[0]), node.option("size")
    node.require(x.rank > 1 and size > 0, f"the shape {list(x.shape)} has no windows of {size} channels")

    def square(i: Indices, k: Indices) -> Expr:
        return scalar("x ** 2", x=padded(x, replaced(i, 1, i[1] + k[0] - index((size - 1) // 2)), 0))

    total = reduce_over("squares", "sum", x.shape, (size,), square)
    formula = "x / (bias + alpha / size * total) ** beta"
    return elementwise("normalized", formula, node[0].dtype, x=x, total=total, **node.attributes)
