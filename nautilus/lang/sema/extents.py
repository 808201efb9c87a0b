"""Infers the extent of each index from the axes that it subscripts, and checks that extents agree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from nautilus.errors import ProgramError, Span
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import ZERO, Expr, Var
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.types import Value, cast, weak_element
from nautilus.lang.syntax.ast import Identifier


@dataclass(frozen=True)
class Extent:
    """A length that an axis or an index should have, and where it comes from."""

    length: Expr
    origin: str  # as messages say it: "axis 0 of X"
    guarded: bool = False  # it comes through pad or edge, so it counts only where there is no other
    is_rank: bool = False  # it is the number of a sort's terms, which yields to the extent of an axis


@dataclass(frozen=True)
class TensorSymbol:
    """An input or a stage, as its readers see it. An axis of a stage may have no extent, or several that disagree."""

    name: str
    dtype: DType
    axes: tuple[tuple[Extent, ...], ...]
    is_input: bool = False
    weak: bool = False  # as its value would be, written in place
    adapts: bool = False  # it is weak, or a sum of integers, and so takes the type of a parameter that it is passed to
    seen_as: DType | None = None  # that type
    constant: Value | None = None  # its value, if that is an integer which a narrow tensor must refuse
    entries: tuple[Value, ...] = ()  # of a table

    def value(self, element: Expr) -> Value:
        """Gives an element of this tensor, guarded or not, the type that its readers see."""
        value = weak_element(element) if self.weak else Value(element)
        if self.seen_as is None:
            return value
        is_converted = self.seen_as != self.dtype
        return Value(cast(value, self.seen_as) if is_converted else element)


@dataclass(eq=False)
class IndexVariable:
    """An index, with the extents of the axes where it is the whole subscript."""

    name: Identifier
    var: Var
    seen: dict[tuple[Expr, bool, bool], Extent] = field(default_factory=dict)

    def stands_on(self, extents: Iterable[Extent], guarded: bool) -> None:
        """Notes that the index is the whole subscript of an axis with these extents."""
        for extent in extents:
            found = replace(extent, guarded=guarded or extent.guarded)
            self.seen.setdefault((found.length, found.guarded, found.is_rank), found)

    @property
    def unguarded(self) -> tuple[Extent, ...]:
        return tuple(extent for extent in self.seen.values() if not extent.guarded)

    @property
    def extents(self) -> tuple[Extent, ...]:
        of_axes = tuple(extent for extent in self.unguarded if not extent.is_rank)
        return of_axes or self.unguarded or tuple(self.seen.values())


@dataclass
class InputSubscript:
    """One subscript of a read of an input."""

    table: TensorSymbol
    axis: int
    loop: IndexVariable | None  # the index, if it stands alone
    guarded: bool  # by pad or edge, or by a condition on the index
    span: Span


def declared(name: str, shape: Iterable[Expr]) -> tuple[tuple[Extent, ...], ...]:
    """Returns the extents of a tensor whose shape is declared."""
    return tuple((Extent(length, f"axis {axis} of {name}"),) for axis, length in enumerate(shape))


def differ(a: Expr, b: Expr, sizes_known: bool) -> bool:
    """Whether two lengths count as different. Before sizes are known, they do only if they can never be equal."""
    if a is b:
        return False
    gap = simplify(a - b)
    return gap is not ZERO and (sizes_known or not gap.free)


def agreed(extents: Sequence[Extent], what: str, span: Span, hint: str, sizes_known: bool) -> Expr:
    """Returns the length that all the extents have, or raises an error if they disagree or there is none."""
    if not extents:
        raise ProgramError(f"{what} has no extent: it stands alone on no axis whose length is known", span, hint)
    first = extents[0]
    for other in extents[1:]:
        if differ(first.length, other.length, sizes_known):
            lengths = [f"{extent.origin} has {print_expr(extent.length)}" for extent in (first, other)]
            raise ProgramError(f"the extents of {what} disagree: {lengths[0]}, but {lengths[1]}", span, hint)
    return first.length


def check_no_shrinking(
    output: str, lengths: dict[IndexVariable, Expr], accesses: Iterable[InputSubscript], sizes_known: bool
) -> None:
    """Refuses an output that crops or overruns an input by accident.

    An input's axis that is read only at one index of the output must be as long as that index runs.
    """
    by_axis: dict[tuple[str, int], list[InputSubscript]] = {}
    for access in accesses:
        by_axis.setdefault((access.table.name, access.axis), []).append(access)
    for same in by_axis.values():
        loop, plain = same[0].loop, [access for access in same if not access.guarded]
        if loop is None or loop not in lengths or not plain or any(access.loop is not loop for access in same):
            continue
        own, index = print_expr(lengths[loop]), loop.name.text
        for extent in plain[0].table.axes[plain[0].axis]:
            if differ(extent.length, lengths[loop], sizes_known):
                message = f"{index} runs to {own} in {output}, but {extent.origin} has {print_expr(extent.length)}"
                hint = f"to crop on purpose, bound the index: {index} < {own}; to extend, use pad(...) or edge(...)"
                raise ProgramError(message, plain[0].span, hint)
