"""Arithmetic on tensors: maps, reductions, norms and products."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from nautilus.frontends.compile.strides import Layouts, strided
from nautilus.frontends.graph.scalars import ScalarLike, converted, scalar, type_of
from nautilus.frontends.graph.symbolic import Shape, Size, Symbolic, quotient
from nautilus.frontends.graph.tensors import (
    Computed,
    GraphTensor,
    Indices,
    Join,
    Pick,
    Reshape,
    Unsupported,
    axes,
    axis_of,
    compute,
    constant_of,
    join_of,
    reduce_over,
)
from nautilus.frontends.graph.views import (
    broadcast,
    common_shape,
    count,
    cropped,
    groups,
    narrow,
    pick,
    redo,
    repeated_axes,
    replaced,
    reshape,
    take,
    transpose,
    unsqueeze,
    with_ones,
)
from nautilus.frontends.ops.aligning import aligned, follows, is_rearranged, unwrapped
from nautilus.frontends.ops.axis_order import fills_tiles, is_whole_vectors
from nautilus.frontends.ops.bundles import matrix_element
from nautilus.frontends.ops.indexing import joined
from nautilus.lang.ir.algorithm import Kind
from nautilus.lang.ir.dtypes import BF16, F16, F32, F64, I32, DType
from nautilus.lang.ir.expr import Expr

Operand = GraphTensor | Symbolic | bool | int | float


def elementwise(name: str, formula: str, dtype: DType | None = None, /, **operands: Operand) -> GraphTensor:
    """Builds a map, as in `elementwise("silu", "x * sigmoid(x)", x=x)`.

    Operands broadcast, and promote as in the language.
    """
    shape = common_shape(*(x.shape for x in operands.values() if isinstance(x, GraphTensor)))
    tensors = {n: broadcast(x, shape) for n, x in operands.items() if isinstance(x, GraphTensor)}
    small = with_ones(shape, set(range(len(shape))).intersection(*map(repeated_axes, tensors.values())))
    if small != shape:  # what is the same along an axis is computed once
        once = {n: cropped(x, small) for n, x in tensors.items()}
        return broadcast(elementwise(name, formula, dtype, **{**operands, **once}), shape)
    if found := aligned(tensors):
        return redo(found[0], elementwise(name, formula, dtype, **{**operands, **found[1]}))
    if join := _join_to_enter(list(tensors.values())):
        parts = (
            elementwise(name, formula, dtype, **operands | {n: _beside(x, join, *part) for n, x in tensors.items()})
            for part in zip(join.parts, join.starts, strict=False)
        )
        return joined(replace(join, parts=tuple(parts)))
    at = axes(len(shape))
    body = scalar(formula, **{n: _element(tensors.get(n, x), at) for n, x in operands.items()})
    dtype = dtype or type_of(body)
    return GraphTensor(
        shape, dtype, Computed(converted(body, dtype), follows=any(map(follows, tensors.values()))), name
    )


def _join_to_enter(operands: Sequence[GraphTensor]) -> Join | None:
    """The concatenation in whose parts a map is to be computed: one that takes maps, beside broadcast operands only."""
    full_size = {x for x in operands if not repeated_axes(x)}
    join = join_of(full_size.pop()) if len(full_size) == 1 else None
    return join if join and join.takes_maps else None


def _beside(x: GraphTensor, join: Join, part: GraphTensor, start: Size) -> GraphTensor:
    """What a map reads of an operand in one part of a concatenation."""
    return part if join_of(x) is join else narrow(x, join.axis, start, part.shape[join.axis])


def _element(x: Operand, at: Indices) -> ScalarLike:
    return (constant_of(x) or unwrapped(x)[at]) if isinstance(x, GraphTensor) else x


def full(shape: Iterable[Size], value: ScalarLike, dtype: DType) -> GraphTensor:
    return broadcast(compute("constant", (), lambda _: value, dtype), shape)


def arange(length: Size, start: ScalarLike, step: ScalarLike, dtype: DType) -> GraphTensor:
    formula = ("i" if step == 1 else "i * step") + ("" if start == 0 else " + start")
    return compute("arange", (length,), lambda i: scalar(formula, i=i[0], start=start, step=step), dtype)


def cast(x: GraphTensor, dtype: DType) -> GraphTensor:
    """Converts as C++ does: a float goes to a narrow integer by way of an int, so -1.0 is 255 as a u8."""
    if x.dtype.is_float and dtype.is_integer and dtype.bytes < I32.bytes:
        x = cast(x, I32)
    return x if x.dtype == dtype else elementwise(f"as_{dtype}", "x", dtype, x=x)


def widened(x: GraphTensor) -> GraphTensor:
    """Casts to f32 or f64. What an operation works out on its way then loses nothing if it has to be stored."""
    return cast(x, F64 if x.dtype == F64 else F32)


def reduce(kind: Kind, x: GraphTensor, over: Iterable[int], keep: bool = False) -> GraphTensor:
    """Reduces over some axes. With `keep`, they stay, with one element. `argmin` and `argmax` take one axis."""
    gone = sorted({axis_of(axis, x.rank) for axis in over})
    kept = [axis for axis in range(x.rank) if axis not in gone]

    def element(i: Indices, k: Indices) -> Expr:
        return x[[k[gone.index(axis)] if axis in gone else i[kept.index(axis)] for axis in range(x.rank)]]

    shape = [x.shape[axis] for axis in kept]
    total = _reduced_in_base(kind, x, gone) or reduce_over(kind, kind, shape, [x.shape[axis] for axis in gone], element)
    return reshape(total, with_ones(x.shape, gone) if keep else shape)


def _reduced_in_base(kind: Kind, view: GraphTensor, gone: Sequence[int]) -> GraphTensor | None:
    """Reduces a view in the shape of the stage behind it, so that the two can share a kernel; or gives None."""
    source = view.source
    if not isinstance(source, Pick | Reshape) or not is_rearranged(view) or kind.startswith("arg") or 0 in view.shape:
        return None
    if isinstance(source, Pick):
        total = reduce(kind, source.base, [axis for axis, cut in enumerate(source.cuts) if cut.axis in gone], True)
        return pick(total, with_ones(view.shape, gone), source.cuts)
    runs = [(old, [axis in gone for axis in new]) for old, new in groups(source.base.shape, view.shape)]
    if any(any(reduced) != all(reduced) for _, reduced in runs):
        return None
    return reduce(kind, source.base, [axis for old, reduced in runs if reduced[0] for axis in old])


def scan(kind: Kind, x: GraphTensor, axis: int, exclusive: bool = False, reverse: bool = False) -> GraphTensor:
    """A running sum, product or extreme."""
    axis = axis_of(axis, x.rank)
    test = f"k {'>' if reverse else '<'}{'' if exclusive else '='} i"
    return reduce_over(
        f"running_{kind}",
        kind,
        x.shape,
        (x.shape[axis],),
        lambda i, k: x[replaced(i, axis, k[0])],
        lambda i, k: scalar(test, i=i[axis], k=k[0]),
    )


def softmax(x: GraphTensor, axis: int, log: bool = False) -> GraphTensor:
    wide = widened(x)
    top = reduce("max", wide, [axis], keep=True)
    weight = elementwise("weight", "exp(x - top)", x=wide, top=top)
    total = reduce("sum", weight, [axis], keep=True)
    if log:
        return elementwise("log_softmax", "x - top - log(total)", x.dtype, x=wide, top=top, total=total)
    return elementwise("softmax", "weight / total", x.dtype, weight=weight, total=total)


def moments(x: GraphTensor, over: Sequence[int]) -> tuple[GraphTensor, GraphTensor]:
    """The mean and the biased variance, widened, with the axes kept."""
    wide = widened(x)
    mean = reduce("mean", wide, over, keep=True)
    return mean, reduce("mean", elementwise("square", "(x - mean) ** 2", x=wide, mean=mean), over, keep=True)


@dataclass(frozen=True)
class Normalized:
    value: GraphTensor
    mean: GraphTensor | None  # these two are widened, and keep the reduced axes
    inverse_deviation: GraphTensor


def normalize(
    x: GraphTensor,
    over: Sequence[int],
    eps: float,
    weight: GraphTensor | None = None,
    bias: GraphTensor | None = None,
    centre: bool = True,
) -> Normalized:
    """A layer, group or instance norm; or without `centre`, an RMS norm. `weight` and `bias` broadcast against `x`."""
    if centre:
        mean, variance = moments(x, over)
    else:
        mean, variance = None, reduce("mean", elementwise("square", "x ** 2", x=widened(x)), over, keep=True)
    scale = elementwise("inverse_deviation", "rsqrt(variance + eps)", variance=variance, eps=eps)
    given = {name: t for name, t in (("mean", mean), ("weight", weight), ("bias", bias)) if t is not None}
    scaled = "(x - mean) * scale" if centre else "x * scale"
    formula = scaled + (" * weight" if weight else "") + (" + bias" if bias else "")
    return Normalized(elementwise("normalized", formula, x.dtype, x=x, scale=scale, **given), mean, scale)


def matmul(a: GraphTensor, b: GraphTensor) -> GraphTensor:
    """Multiplies matrices as NumPy does: leading axes broadcast, and a vector loses its axis."""
    if 0 in (a.rank, b.rank):
        raise Unsupported("a matrix product needs operands with axes")
    if b.rank == 1:
        return take(matmul(a, unsqueeze(b, 1)), -1, 0)
    if a.rank == 1:
        return take(matmul(unsqueeze(a, 0), b), -2, 0)
    if a.shape[-1] != b.shape[-2]:
        raise Unsupported(f"the shapes {list(a.shape)} and {list(b.shape)} have no matrix product")
    if a.shape[-1] == 1:
        return elementwise("product", "a * b", a=a, b=b)
    if a.rank > 2 and b.rank == 2:  # one tall product wastes less of its tiles than many short ones
        rows = count(a.shape[:-1])
        return reshape(matmul(reshape(a, (rows, a.shape[-1])), b), (*a.shape[:-1], b.shape[-1]))
    if b.rank == 2 and (matrices := _transposed_batch(a)):
        return reshape(transpose(matmul(transpose(b), transpose(matrices))), (a.shape[0], b.shape[1]))
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    for x in (a, b) if a.shape[:-2] == b.shape[:-2] else ():  # batch axes that were merged need not be
        if isinstance(x.source, Reshape) and (base := x.source.base).shape[-2:] == x.shape[-2:] and base.rank > x.rank:
            a, b = (reshape(y, (*base.shape[:-2], *y.shape[-2:])) for y in (a, b))
            return reshape(matmul(a, b), (*batch, a.shape[-2], b.shape[-1]))
    return _product(a, b, batch) if batch else _product(strided(a), strided(b), ())


def _product(a: GraphTensor, b: GraphTensor, batch: Shape) -> GraphTensor:
    """The formula of a product of matrices, which are broadcast along the batch axes."""
    left, right = broadcast(a, (*batch, *a.shape[-2:])), broadcast(b, (*batch, *b.shape[-2:]))
    shape = (*batch, a.shape[-2], b.shape[-1])
    # Ordinary cores that use an element many times are fed better from a copy of the matrices that indices pick.
    element = matrix_element if 1 in shape[-2:] or a.dtype in (F16, BF16) else GraphTensor.__getitem__

    def term(i: Indices, k: Indices) -> Expr:
        return scalar("a * b", a=element(left, (*i[:-1], k[0])), b=element(right, (*i[:-2], k[0], i[-1])))

    return reduce_over("product", "sum", shape, a.shape[-1:], term)


def _transposed_batch(x: GraphTensor) -> GraphTensor | None:
    """The rows of a matrix as a batch of matrices, if those lie transposed and are long enough for a product each."""
    if not isinstance(x.source, Reshape) or 0 in x.shape:
        return None
    batch = x.source.base.shape[0]
    if (rows := quotient(x.shape[0], batch)) is None:
        return None
    matrices = reshape(x, (batch, rows, x.shape[1]))
    place = Layouts().locate(matrices)
    is_transposed = place is not None and place.strides[1] == 1 and not Layouts().locate(x)
    return matrices if is_transposed and fills_tiles((rows,)) and is_whole_vectors((rows,), x.dtype) else None
