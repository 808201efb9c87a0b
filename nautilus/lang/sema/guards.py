"""`pad` and `edge`, and the conditions under which each read of an expression is reached."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from nautilus.errors import Span
from nautilus.lang.ir.algorithm import Range, Reduction
from nautilus.lang.ir.builtins import GUARDS
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import (
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    at_most,
    conjuncts,
    less,
    maximum,
    minimum,
    nodes,
    rewrite,
    select,
)
from nautilus.lang.sema.extents import TensorSymbol
from nautilus.lang.sema.operators import choose
from nautilus.lang.sema.types import Value, unify


def within(subscripts: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """Returns the condition that the subscripts are inside the shape."""
    return all_of(test for s, n in zip(subscripts, shape, strict=True) for test in (at_most(0, s), less(s, n)))


def clamped(subscripts: Sequence[Expr], shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """Returns the subscripts of the nearest element inside the shape."""
    return tuple(maximum(minimum(s, n - 1), 0) for s, n in zip(subscripts, shape, strict=True))


def padded(read: Read, table: TensorSymbol, shape: Sequence[Expr], value: Value, span: Span) -> Value:
    """Builds `pad(read, value)`. If the value changes the type or reads a tensor, that becomes a `select`."""
    safe = Op("pad", (read, Const(0, read.dtype)), read.dtype)
    inside = table.value(safe)
    (_, filler), dtype, weak = unify([inside, value], span)
    if inside.expr is safe and dtype == read.dtype and not filler.tensors:
        return Value(Op("pad", (read, filler), dtype), weak)
    return choose(within(read.args, shape), inside, value, span)


def unless_empty(edge: Expr, shape: Sequence[Expr]) -> Expr:
    """Makes `edge(...)` give 0 if its tensor turns out at launch to be empty, and so has no edge."""
    return select(all_of(less(0, length) for length in shape if length.free), edge, Const(0, edge.dtype))


def spelt_out(expr: Expr, shapes: Mapping[str, tuple[Expr, ...]]) -> Expr:
    """Rewrites `pad` as a `select`, and `edge` as clamped subscripts, for the tensors whose shapes are given."""

    def rule(node: Expr) -> Expr:
        match node:
            case Op("pad", (Read(tensor, subscripts) as read, value)) if tensor in shapes:
                return select(within(subscripts, shapes[tensor]), read, value)
            case Op("edge", (Read(tensor, subscripts) as read,)) if tensor in shapes:
                return read.with_args(clamped(subscripts, shapes[tensor]))
        return node

    return rewrite(expr, rule)


def guarded_reads(expr: Expr) -> set[Expr]:
    """Returns the reads that stand in a `pad` or an `edge`."""
    return {node.args[0] for node in nodes(expr) if isinstance(node, Op) and node.name in GUARDS}


@dataclass(frozen=True)
class ConditionalRead:
    """A read, its guard if it has one, and the conditions that hold whenever it is evaluated."""

    read: Read
    guard: str | None
    conditions: tuple[Expr, ...]

    def mapped(self, change: Callable[[Expr], Expr]) -> "ConditionalRead":
        """Applies `change` to each subscript and each condition."""
        read = self.read.with_args(tuple(map(change, self.read.args)))
        return ConditionalRead(
            read, self.guard, tuple(part for test in self.conditions for part in conjuncts(change(test)))
        )


def bounds_of(range_: Range) -> tuple[Expr, Expr]:
    """Returns the conditions lo <= index and index < hi."""
    return at_most(range_.lo, Var(range_.name)), less(Var(range_.name), range_.hi)


def conditional_reads(body: Expr, reduction: Reduction | None) -> Iterator[ConditionalRead]:
    """Yields every read of a stage, with the bounds of the loops around it among its conditions."""
    known: tuple[Expr, ...] = ()
    if reduction:
        yield from _reads_under(reduction.rank, known)
        for range_ in reduction.ranges:
            yield from _reads_under(range_.lo, known)
            yield from _reads_under(range_.hi, known)
            known += bounds_of(range_)
        yield from _reads_under(reduction.where, known)
        known += tuple(conjuncts(reduction.where))
    yield from _reads_under(body, known)


def _reads_under(root: Expr, known: tuple[Expr, ...]) -> Iterator[ConditionalRead]:
    stack, seen = [(root, known)], set()
    while stack:
        node, known = entry = stack.pop()
        if not node.tensors or entry in seen:
            continue
        seen.add(entry)
        parts = [(arg, known) for arg in node.args]
        match node:
            case Read():
                yield ConditionalRead(node, None, known)
            case Op("pad" | "edge" as guard, (Read() as read, *rest)):
                yield ConditionalRead(read, guard, known)
                parts = [(arg, known) for arg in (*read.args, *rest)]
            case Op("select", (condition, then, otherwise)):
                parts[1:] = (then, (*known, condition)), (otherwise, (*known, Op("not", (condition,), BOOL)))
            case Op("and" | "or" as name, (first, second)):
                parts[1] = second, (*known, first if name == "and" else Op("not", (first,), BOOL))
        stack.extend(reversed(parts))
