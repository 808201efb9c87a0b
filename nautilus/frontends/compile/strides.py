"""Where a graph's tensors lie in memory, and which views of them strides can describe."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from nautilus.frontends.graph.symbolic import SIZE_LIMIT, Shape, Size, index, value_of
from nautilus.frontends.graph.tensors import Computed, GraphTensor, Input, Pick, Reshape, compute, copied
from nautilus.frontends.graph.views import chain, dense_strides, groups, is_invertible, is_permutation, permute, root_of


@dataclass(frozen=True)
class StridedPlace:
    """An array in the memory of an input or a formula. Strides and offset count elements, and are never negative."""

    root: GraphTensor
    shape: Shape
    strides: Shape
    offset: Size = 0


class Layouts:
    """The strides of a graph's tensors. A formula is dense in the order of its axes, unless others were asked for."""

    def __init__(self) -> None:
        self._fixed: dict[GraphTensor, Shape] = {}
        self._reshaped: set[GraphTensor] = set()  # formulas that some view reshapes, which needs their axes in order
        self._arranged: set[GraphTensor] = set()  # formulas whose strides only suit such a view, and may yet change
        self._inside: dict[GraphTensor, tuple[GraphTensor, Size]] = {}  # formulas in another's memory, at an offset

    def strides(self, root: GraphTensor) -> Shape:
        given = root.source.strides if isinstance(root.source, Input) else self._fixed.get(root)
        return dense_strides(root.shape) if given is None else given

    def prefer(self, x: GraphTensor, strides: Shape) -> bool:
        """Gives `x` these strides, if it shows all of a formula whose layout is still open."""
        root = root_of(x)
        found = None if root in self._fixed else _root_strides(x, strides)
        if found is not None:
            self._fixed[root] = found
        return found is not None

    def may_embed(self, x: GraphTensor, whole: GraphTensor) -> bool:
        """Whether `x` shows all of a formula that can take the strides of another, whatever its views would prefer."""
        root = root_of(x)
        is_open = root not in self._fixed or root in self._arranged
        return is_open and _root_strides(x, self.strides(whole)) is not None

    def embed(self, x: GraphTensor, whole: GraphTensor, offset: Size) -> None:
        """Lays `x` in the memory of a formula of the same rank, with its strides."""
        root, strides = root_of(x), _root_strides(x, self._fixed.setdefault(whole, self.strides(whole)))
        assert strides is not None
        self._fixed[root], self._inside[root] = strides, (whole, offset)

    def lay_in(self, root: GraphTensor, owner: GraphTensor, strides: Shape, views: Iterable[GraphTensor]) -> bool:
        """Lays a formula at the start of another's memory, if its layout is open and strides still find some views."""
        if root in self._fixed:
            return False
        self._fixed[root] = strides
        if not all(map(self.locate, views)):
            del self._fixed[root]
            return False
        self._inside[root] = owner, 0
        return True

    def overwrite(self, new: GraphTensor, old: GraphTensor) -> None:
        """Lays a tensor in the memory of another with the same shape and strides."""
        self._inside[new] = old, 0

    def place_of(self, root: GraphTensor) -> StridedPlace:
        """Where all of an input or a formula lies."""
        owner = root
        offset: Size = 0
        while owner in self._inside:
            owner, further = self._inside[owner]
            offset += further
        return StridedPlace(owner, root.shape, self.strides(root), offset)

    def arrange(self, view: GraphTensor) -> None:
        """Stores a formula transposed if this view transposes and then reshapes it, and its layout is still open."""
        if isinstance(view.source, Reshape):
            self._reshaped.add(root_of(view))
            base = view.source.base
            if is_permutation(base) and not self.locate(view) and self.prefer(base, dense_strides(base.shape)):
                self._arranged.add(root_of(view))

    def follow(self, x: GraphTensor, sources: Iterable[GraphTensor]) -> None:
        """Orders the axes of a map in memory as its sources of the same shape all do, so that it transposes nothing."""
        orders = {slowest_first(self.strides(source)) for source in sources if source.shape == x.shape}
        if len(orders) == 1 and (order := orders.pop()) and x not in self._reshaped:
            self.prefer(permute(x, order), dense_strides(tuple(x.shape[axis] for axis in order)))

    def demand(self, x: GraphTensor, strides: Shape | None = None) -> GraphTensor:
        """Gives `x` or a copy, with these strides or dense ones, in memory that no input and no other demand shares."""
        strides = dense_strides(x.shape) if strides is None else strides
        if self.prefer(x, strides):
            return x
        copy = copied(x)
        self._fixed[copy] = strides
        return copy

    def copy_of(self, x: GraphTensor) -> GraphTensor:
        """A copy of an input with its strides, in memory that also spans the gaps which those may leave."""
        copy, strides = copied(x), self.strides(x)
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(x.shape, strides, strict=True))
        self.lay_in(copy, compute("copy", (span,), lambda _: 0, x.dtype), strides, ())
        return copy

    def locate(self, x: GraphTensor) -> StridedPlace | None:
        """Finds a view in memory; None if that takes more than strides."""
        *views, root = chain(x)
        whole = self.place_of(root)
        strides, offset = whole.strides, whole.offset
        for view in reversed(views):
            if isinstance(view.source, Pick):
                pairs = list(zip(view.source.cuts, strides, strict=True))
                if any(cut.step < 0 for cut, _ in pairs):
                    return None
                offset += sum(cut.start * stride for cut, stride in pairs)
                strides = tuple(sum(c.step * s for c, s in pairs if c.axis == axis) for axis in range(view.rank))
            elif (found := _restrided(view.operands[0].shape, strides, view.shape)) is None:
                return None
            else:
                strides = found
        return StridedPlace(whole.root, x.shape, strides, offset)


def strided(x: GraphTensor) -> GraphTensor:
    """Gives `x`, or a copy if it would take divisions to find its elements. Tensor cores are fed by strides."""
    layouts = Layouts()
    for view in reversed(chain(x)):
        layouts.arrange(view)
    return x if layouts.locate(x) else copied(x, x.name)


def slowest_first(strides: Shape) -> tuple[int, ...] | None:
    """The axes by falling stride; None if a stride is 0, so that it says nothing."""
    values = [value_of(stride, dict.fromkeys(index(stride).free, SIZE_LIMIT)) for stride in strides]
    return tuple(sorted(range(len(values)), key=lambda axis: -values[axis])) if all(values) else None


def _restrided(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    """The strides of an array after a reshape; None if it would have to be copied."""
    found = list(dense_strides(new))
    for theirs, ours in groups(old, new) if 0 not in old else ():
        if any(strides[a] != strides[b] * old[b] for a, b in pairwise(theirs)):
            return None
        for axis, stride in zip(ours, dense_strides(tuple(new[axis] for axis in ours)), strict=True):
            found[axis] = stride * strides[theirs[-1]]
    return tuple(found)


def _root_strides(x: GraphTensor, strides: Shape) -> Shape | None:
    """The strides that the formula behind `x` needs, for `x` to have these; None if there are none, or no formula."""
    *views, root = chain(x)
    found: Shape | None = strides
    for view in views:
        found = _of_base(view, found) if found is not None and is_invertible(view) else None
    return found if isinstance(root.source, Computed) else None


def _of_base(view: GraphTensor, strides: Shape) -> Shape | None:
    """The strides that the base of an invertible view needs, for the view to have these."""
    if isinstance(view.source, Pick):
        return tuple(1 if cut.axis is None else strides[cut.axis] for cut in view.source.cuts)
    return _restrided(view.shape, strides, view.operands[0].shape)
