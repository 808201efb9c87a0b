"""Matrix products in groups whose bounds are data, and with scales for blocks of their operands."""

from weakref import WeakValueDictionary

from nautilus.frontends.compile.strides import strided
from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.symbolic import Size, index
from nautilus.frontends.graph.tensors import GraphTensor, Indices, Unsupported, compute, next_serial, reduce_over
from nautilus.frontends.graph.views import broadcast
from nautilus.frontends.ops.arithmetic import matmul
from nautilus.frontends.ops.bundles import in_one_def
from nautilus.frontends.ops.indexing import padded
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Expr

_starts: "WeakValueDictionary[int, GraphTensor]" = WeakValueDictionary()  # by the serial of the ends


def _bounds(ends: GraphTensor) -> GraphTensor:
    """Where each group starts, and where the last one ends. It is stored once, for all products that share the ends."""
    if (found := _starts.get(ends.serial)) is None:
        start = next_serial()
        starts = compute("start", (ends.shape[0] + 1,), lambda i: padded(ends, [i[0] - 1], 0), ends.dtype)
        found = _starts[ends.serial] = in_one_def([starts], start)[0]
    return found


def grouped_matmul(a: GraphTensor, b: GraphTensor, ends: GraphTensor) -> GraphTensor:
    """Multiplies in groups. An operand with three axes has a matrix for each; one with two is cut at the `ends`.

    That cuts the rows of `a`, or the columns of `b`, or with two axes in both the terms. What no group has is zero.
    """
    a, b, starts, groups = strided(a), strided(b), _bounds(ends), ends.shape[0]

    def belongs(group: Expr, position: Expr) -> Expr:
        return scalar("first <= p < end", first=starts[group], p=position, end=starts[group + 1])

    def term(i: Indices, k: Indices) -> Expr:
        left, right = (*k[: a.rank - 2], i[-2], k[-1]), (*k[: b.rank - 2], k[-1], i[-1])
        return scalar("a * b", a=a[left], b=b[right])

    shape, depth = (a.shape[-2], b.shape[-1]), a.shape[-1]
    if a.rank == b.rank == 2:
        return reduce_over("product", "sum", (groups, *shape), (depth,), term, lambda i, k: belongs(i[0], k[0]))
    return reduce_over("product", "sum", shape, (groups, depth), term, lambda i, k: belongs(k[0], i[a.rank - 2]))


def scaled_grouped_matmul(
    a: GraphTensor, b: GraphTensor, ends: GraphTensor | None, scales: tuple[GraphTensor, GraphTensor], dtype: DType
) -> GraphTensor:
    """Multiplies in groups, or as a batch if there are no `ends`, with a scale for each row and column of each group.

    The scales of an operand that is cut along its rows or columns are a vector. Any others have a row for each group.
    """
    a, b, starts = strided(a), strided(b), ends and _bounds(ends)
    start = next_serial()
    product = grouped_matmul(a, b, ends) if ends else matmul(a, b)
    groups = None
    if starts and product.rank == 2:
        lines, number = product.shape[a.rank - 2], starts.shape[0] - 1
        groups = reduce_over(
            "group", "sum", (lines,), (number,), lambda i, k: scalar("1 if e <= i else 0", e=starts[k[0] + 1], i=i[0])
        )

    def scale(x: GraphTensor, i: Indices, line: Expr) -> Expr:
        if x.rank == 1:
            return x[line]
        return padded(x, (groups[i[a.rank - 2]], line), 0) if groups else x[i[0], line]

    def element(i: Indices) -> Expr:
        return scalar("a * b * x", a=scale(scales[0], i, i[-2]), b=scale(scales[1], i, i[-1]), x=product[i])

    return in_one_def([compute("scaled", product.shape, element, dtype)], start)[0]


def scaled_matmul(
    a: GraphTensor,
    b: GraphTensor,
    scales: tuple[GraphTensor, GraphTensor],
    block: int,
    bias: GraphTensor | None,
    dtype: DType,
) -> GraphTensor:
    """Multiplies two matrices, each of which has a matrix of scales.

    Along each axis there is one scale, or one for each element, or one for each `block`;
    the terms cannot have one each.
    """
    (m, depth), n, (of_a, of_b) = a.shape, b.shape[1], scales
    chunks, biases = of_a.shape[1], {"bias": broadcast(bias, (m, n))} if bias else {}

    def blocks_in(extent: Size) -> Size:
        return (extent + block - 1) // block

    def line(i: Expr, count: Size, extent: Size) -> Expr:
        if count not in (1, extent, blocks_in(extent)):
            raise Unsupported(f"{count} scales do not fit an axis of {extent}")
        return index(0) if count == 1 else i if count == extent else i // block

    def scaled(x: Expr, i: Indices, chunk: Expr) -> Expr:
        row, column = line(i[0], of_a.shape[0], m), line(i[1], of_b.shape[1], n)
        return scalar("a * b * x", a=of_a[row, chunk], b=of_b[chunk, column], x=x)

    def finished(x: Expr, i: Indices) -> Expr:
        return scalar("x + bias", x=x, bias=biases["bias"][i]) if bias else x

    if of_b.shape[0] != chunks or chunks not in (1, blocks_in(depth)):
        raise Unsupported(f"scales of the shapes {list(of_a.shape)} and {list(of_b.shape)} do not fit {depth} terms")
    a, b, start = strided(a), strided(b), next_serial()

    def term(i: Indices, k: Indices) -> Expr:
        at = k[0] if chunks == 1 else i[2] * block + k[0]
        if chunks == 1 or depth % block == 0:
            return scalar("a * b", a=a[i[0], at], b=b[at, i[1]])
        return scalar("a * b", a=padded(a, (i[0], at), 0), b=padded(b, (at, i[1]), 0))

    if chunks == 1:
        product = reduce_over("product", "sum", (m, n), (depth,), term)
        whole = compute("scaled", (m, n), lambda i: finished(scaled(product[i], i, index(0)), i), dtype)
    else:
        parts = reduce_over("part", "sum", (m, n, chunks), (block,), term)
        total = reduce_over("product", "sum", (m, n), (chunks,), lambda i, k: scaled(parts[(*i, *k)], i, k[0]))
        whole = compute("scaled", (m, n), lambda i: finished(total[i], i), dtype)
    # A sum of fp8 has the type bf16, so it must not go through memory before it is scaled.
    return in_one_def([whole], start)[0]
