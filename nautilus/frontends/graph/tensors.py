"""A graph of tensors. Each is an input, a formula in earlier ones, or a view of one. Nothing in it ever changes.

Only the formulas of a `Cycle` may also read themselves and later ones.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import Self

from nautilus.errors import NautilusError
from nautilus.frontends.graph.scalars import ScalarLike, converted, term, type_of
from nautilus.frontends.graph.symbolic import Shape, Size, index
from nautilus.lang.ir.algorithm import SEARCHES, Kind
from nautilus.lang.ir.dtypes import BF16, BOOL, F32, I64, U64, DType
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Op, Read, Var, reads
from nautilus.lang.ir.limits import MAX_RANK

Indices = tuple[Expr, ...]

_serials = count()


class Unsupported(NautilusError):
    """An operation that has no translation, or operands that do not fit it."""


@dataclass(frozen=True, eq=False)
class Input:
    """An argument; or with `needs`, the result of a step that the framework takes once those are in memory.

    If it needs a formula with a `Destination`, it is the patched tensor, and no step is left to take.
    """

    strides: Shape | None = None  # in elements; None for dense
    needs: tuple["GraphTensor", ...] | None = None


@dataclass(frozen=True, eq=False)
class Join:
    """Tensors of one type, end to end along an axis."""

    parts: tuple["GraphTensor", ...]
    axis: int
    takes_maps: bool = False  # it has one reader, which may be computed part by part in the kernels of the parts

    @property
    def starts(self) -> list[Size]:
        """Where each part starts along the axis, and where the last one ends."""
        return [0, *accumulate(part.shape[self.axis] for part in self.parts)]


@dataclass(frozen=True, eq=False)
class Destination:
    """Where the elements of a formula are written, in place of memory of their own: over some elements of an input."""

    old: "GraphTensor"
    subscripts: Indices  # in the formula's `axes`
    view: "GraphTensor"  # of the input; no element outside it is written


class Bundle:
    """Marks formulas that become one def, with no others in it. The scheduler then decides what its kernels are."""


class Cycle(Bundle):
    """Marks formulas that read each other's earlier elements, as a recurrence of the language does.

    What they read of other tensors was made before any of them. Their def may also take in their neighbours.
    """


@dataclass(frozen=True, eq=False)
class Computed:
    """A formula: `body` at each element; or with a `kind`, its reduction over the terms `where` a condition holds."""

    body: Expr  # in `axes` and `terms`
    kind: Kind | None = None
    over: Shape = ()
    where: Expr = TRUE
    follows: bool = False  # it is a map of a reduction of its own shape, so it is not to be written in another
    join: Join | None = None  # what it comes to, if it is a concatenation
    bundle: Bundle | None = None
    destination: Destination | None = None
    rank: Expr = ZERO  # of the term that a sort gives, in `axes`. A sort is always in a bundle


@dataclass(frozen=True)
class Cut:
    """One subscript of a Pick: `start`, plus `step` times the view's index on `axis`, if there is one."""

    axis: int | None
    start: Size = 0
    step: int = 1


@dataclass(frozen=True, eq=False)
class Pick:
    """A transpose, slice, broadcast or diagonal: any view that strides can always describe."""

    base: "GraphTensor"
    cuts: tuple[Cut, ...]  # one for each axis of the base


@dataclass(frozen=True, eq=False)
class Reshape:
    """A view of all of its base, in row-major order."""

    base: "GraphTensor"


@dataclass(frozen=True, eq=False, repr=False)
class GraphTensor:
    """A node of a graph. It is equal only to itself."""

    shape: Shape
    dtype: DType
    source: Input | Computed | Pick | Reshape
    name: str  # a wish, and any text: printing makes it safe and unique
    serial: int = field(default_factory=_serials.__next__)  # its operands have lower ones, but in a cycle

    def __post_init__(self) -> None:
        if self.rank > MAX_RANK:
            raise Unsupported(f"a tensor has {self.rank} axes, and the limit is {MAX_RANK}")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def operands(self) -> tuple["GraphTensor", ...]:
        match self.source:
            case Computed(body=body, destination=Destination(old, subscripts)):
                return tuple(dict.fromkeys([*map(tensor_of, reads(body, *subscripts)), old]))
            case Computed(body=body, where=where):
                return tuple(dict.fromkeys(map(tensor_of, reads(body, where))))
            case Input(needs=needs):
                return needs or ()
            case view:
                return (view.base,)

    def __getitem__(self, subscripts: Size | Expr | Sequence[Size | Expr]) -> Read:
        """One element, for a formula."""
        listed = tuple(map(index, subscripts if isinstance(subscripts, Sequence) else (subscripts,)))
        assert len(listed) == self.rank
        return Read(_Handle(self), listed, self.dtype)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Check:
    """A condition on data, without which the program must stop."""

    holds: GraphTensor  # a reduction by `all`, with no axes
    message: str


class _Handle(str):
    """The name in a Read, which leads back to the tensor."""

    tensor: GraphTensor

    def __new__(cls, tensor: GraphTensor) -> Self:
        handle = super().__new__(cls, f"%{tensor.serial}")
        handle.tensor = tensor
        return handle


def tensor_of(read: Read) -> GraphTensor:
    """The tensor that a read in a formula refers to."""
    assert isinstance(read.tensor, _Handle)
    return read.tensor.tensor


def axes(rank: int) -> tuple[Var, ...]:
    """The indices of every formula and view. No size has such a name."""
    return tuple(Var(f"\0i{axis:02}") for axis in range(rank))


def terms(rank: int) -> tuple[Var, ...]:
    """The indices that a formula reduces over."""
    return tuple(Var(f"\0k{axis:02}") for axis in range(rank))


def index_extents(tensor: GraphTensor) -> dict[Var, Size]:
    """The extent of each index of a tensor: of its `axes`, and then of any `terms` that it reduces over."""
    over = tensor.source.over if isinstance(tensor.source, Computed) else ()
    return dict(zip((*axes(tensor.rank), *terms(len(over))), (*tensor.shape, *over), strict=True))


def next_serial() -> int:
    """A number above the serials of all tensors so far, and below those of all later ones."""
    return next(_serials)


def placeholder(name: str, shape: Iterable[Size], dtype: DType, strides: Iterable[Size] | None = None) -> GraphTensor:
    """An argument of the graph."""
    return GraphTensor(tuple(shape), dtype, Input(None if strides is None else tuple(strides)), name)


def compute(
    name: str, shape: Iterable[Size], element: Callable[[Indices], ScalarLike], dtype: DType | None = None
) -> GraphTensor:
    """The tensor whose elements are `element(indices)`. Without a `dtype`, it has the formula's."""
    shape = tuple(shape)
    body = term(element(axes(len(shape))))
    dtype = dtype or type_of(body)
    return GraphTensor(shape, dtype, Computed(converted(body, dtype)), name)


def copied(x: GraphTensor, name: str = "copy") -> GraphTensor:
    """A formula with the elements of a tensor, which can have memory of its own."""
    return compute(name, x.shape, lambda i: x[i], x.dtype)


def open_formula(name: str, shape: Iterable[Size], dtype: DType) -> GraphTensor:
    """A tensor that can be read before it has a formula, which is how a cycle is made. `close_formula` must follow."""
    return GraphTensor(tuple(shape), dtype, Computed(ZERO), name)


def close_formula(tensor: GraphTensor, formula: Computed) -> None:
    """Gives the result of `open_formula` its formula."""
    object.__setattr__(tensor, "source", formula)


def reduce_over(
    name: str,
    kind: Kind,
    shape: Iterable[Size],
    over: Iterable[Size],
    element: Callable[[Indices, Indices], ScalarLike],
    where: Callable[[Indices, Indices], Expr] | None = None,
) -> GraphTensor:
    """The reduction of `element(indices, terms)` for all `terms` below `over`.

    Its type is the language's, but a sum or a product of integers wraps to the type of its terms.
    """
    shape, over = tuple(shape), tuple(over) or (1,)
    i, k = axes(len(shape)), terms(len(over))
    body = term(element(i, k))
    of_terms = type_of(body)
    total = GraphTensor(
        shape, _total_type(kind, of_terms), Computed(body, kind, over, where(i, k) if where else TRUE), name
    )
    if kind not in ("sum", "prod") or not of_terms.is_integer or of_terms == total.dtype:
        return total
    return GraphTensor(shape, of_terms, Computed(converted(total[i], of_terms), follows=True), name)


def _total_type(kind: Kind, dtype: DType) -> DType:
    if kind in ("any", "all"):
        return BOOL
    if kind in SEARCHES:
        return I64
    if kind in ("min", "max", "sort"):
        return dtype
    if dtype.is_float:
        return BF16 if dtype.bytes == 1 else dtype
    return F32 if kind == "mean" else U64 if dtype == U64 else I64


def constant_of(tensor: GraphTensor) -> Expr | None:
    """The formula, with its type, of a tensor whose elements are all one number."""
    while isinstance(source := tensor.source, Pick | Reshape):
        tensor = source.base
    if not isinstance(source, Computed) or source.kind:
        return None
    match source.body:
        case Const() as number:
            return number if tensor.dtype == BOOL else Op("cast", (number,), tensor.dtype)
        case Op("cast", (Const(),)):
            return source.body
    return None


def join_of(tensor: GraphTensor) -> Join | None:
    """The parts of a formula that is a concatenation."""
    return tensor.source.join if isinstance(tensor.source, Computed) else None


def bundle_of(tensor: GraphTensor) -> Bundle | None:
    return tensor.source.bundle if isinstance(tensor.source, Computed) else None


def cycle_of(tensor: GraphTensor) -> Cycle | None:
    return bundle if isinstance(bundle := bundle_of(tensor), Cycle) else None


def destination_of(tensor: GraphTensor) -> Destination | None:
    return tensor.source.destination if isinstance(tensor.source, Computed) else None


def patch_behind(tensor: GraphTensor) -> Destination | None:
    """Where the values went, if a tensor is an input after a patch in place."""
    needs = tensor.source.needs if isinstance(tensor.source, Input) else None
    return destination_of(needs[0]) if needs else None


def ancestry(
    outputs: Iterable[GraphTensor], enter: Callable[[GraphTensor], bool] = lambda tensor: True
) -> list[GraphTensor]:
    """Lists the outputs and all that they need, operands first. What `enter` refuses is listed without its operands."""
    seen, stack = set[GraphTensor](), list(outputs)
    while stack:
        if (tensor := stack.pop()) not in seen:
            seen.add(tensor)
            stack += tensor.operands if enter(tensor) else ()
    return sorted(seen, key=lambda tensor: tensor.serial)


def axis_of(axis: int, rank: int) -> int:
    """Counts a negative axis from the end."""
    if not -rank <= axis < rank:
        raise Unsupported(f"there is no axis {axis} among {rank}")
    return axis % rank
