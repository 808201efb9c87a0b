"""Writes the step of a backward recurrence as one would by hand: it gathers from its neighbours, through `pad`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod

from nautilus.lang.arith.overflow import unwrapped
from nautilus.lang.arith.prover import Givens, Prover
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.autodiff.chain_rule import Adjoint, Conditions
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import (
    TRUE,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    as_int,
    at_most,
    conjuncts,
    equal,
    less,
    maximum,
    minimum,
    reads,
    select,
    substitute,
)
from nautilus.lang.sema.folds import folded
from nautilus.lang.sema.guards import bounds_of, within

Piece = tuple[Expr, Expr]  # a subscript with no guard, and the condition under which it is the one that is read
Shapes = Mapping[str, tuple[Expr, ...]]

_MOST_PIECES = 16  # of one read; with more, its gradient is a scatter


def prover_for(sizes: Collection[str], indices: Sequence[Range], conditions: Sequence[Expr]) -> Prover:
    """Returns a prover that knows the ranges of some indices, and those of the conditions that read no tensor."""
    known = [*(test for index in indices for test in bounds_of(index)), *(x for x in conditions if not x.tensors)]
    return Prover(Givens(frozenset(sizes), (), ()), known)


def fewest_ways(ways: Sequence[Conditions], axes: Sequence[Range], sizes: Collection[str]) -> list[Conditions]:
    """Drops the ways to reach a stage that others include, and all conditions if together they cover the stage.

    The four gates of an LSTM read `Z` at `g == 0` to `g == 3`, which is everywhere.
    """

    def covers(some: Sequence[Conditions], known: Conditions) -> bool:
        misses = [Op("not", (all_of(way),), BOOL) for way in some if not any(test.tensors for test in way)]
        return not prover_for(sizes, axes, known).allows(*misses)

    if len(ways) > _MOST_PIECES:
        return list(ways)
    if covers(ways, ()):
        return [()]
    kept = list(dict.fromkeys(ways))
    for way in tuple(kept):
        others = [other for other in kept if other != way]
        kept = others if others and covers(others, way) else kept
    return kept


def at_fixed_steps(nest: Sequence[Range], adjoint: Adjoint, sizes: Collection[str]) -> tuple[list[Range], Adjoint]:
    """Removes each loop that a condition such as `t == 0` fixes, so that a start's gradient reads one step, not all."""
    loops = {loop.name: loop for loop in nest}
    for test in conjuncts(all_of(adjoint.conditions)):
        match test:
            case Op("eq", (Var(name), value) | (value, Var(name))) if name in loops and value.free <= set(sizes):
                if not value.tensors and name not in adjoint.read.free:
                    fixed = partial(substitute, values={name: value})
                    tests = map(fixed, (*bounds_of(loops.pop(name)), *adjoint.conditions))
                    conditions = tuple(x if x.tensors else simplify(x) for x in tests)
                    adjoint = replace(adjoint, conditions=conditions, gradient=fixed(adjoint.gradient))
    return list(loops.values()), adjoint


def edge_pieces(read: Read, shape: Sequence[Expr], prover: Prover) -> list[tuple[tuple[Expr, ...], Conditions]]:
    """Splits a read under `edge` into plain reads, each of which counts only where it is inside the shape.

    `edge(U[x + 1])` is `U[x + 1]`, or `U[x]` if `x == N - 1`. Each of those can be inverted, which a clamp cannot.
    """
    clamps = [[(minimum(maximum(at, 0), n - 1), TRUE)] for at, n in zip(read.args, shape, strict=True)]
    axes = [_pieces(at, n, prover) or clamp for at, n, clamp in zip(read.args, shape, clamps, strict=True)]
    while prod(map(len, axes)) > _MOST_PIECES:
        longest = max(range(len(axes)), key=lambda axis: len(axes[axis]))
        axes[longest] = clamps[longest]
    return [
        (tuple(simplify(at) for at, _ in pieces), tuple(simplify(test) for _, test in pieces if test is not TRUE))
        for pieces in product(*axes)
    ]


def _pieces(subscript: Expr, length: Expr, prover: Prover) -> list[Piece] | None:
    if subscript.tensors:
        return None
    if isinstance(subscript, Op) and subscript.name == "select":
        return _folded_pieces(subscript, length, prover)
    below, above = (prover.limits(simplify(x))[1] for x in (subscript * -1, subscript - length + 1))
    if below is None or above is None or (under := as_int(below)) is None or (over := as_int(above)) is None:
        return None if prover.escapes(subscript, length) else [(subscript, TRUE)]
    if max(under, over) > _MOST_PIECES:
        return None
    before = [(subscript + by, equal(subscript + by, 0)) for by in range(1, under + 1)]
    after = [(subscript - by, equal(subscript - by, length - 1)) for by in range(1, over + 1)]
    return [(subscript, TRUE), *before, *after]


def _folded_pieces(subscript: Op, length: Expr, prover: Prover) -> list[Piece] | None:
    """Splits the subscript of a `wrap` or a `mirror` that folds at most once."""
    plain = subscript.args[1]
    ways = {"wrap": (plain + length, plain - length), "mirror": (plain * -1, length * 2 - 2 - plain)}
    for guard, images in ways.items():
        (expected,) = folded(Read("", (plain,), plain.dtype), [length], guard).args
        if simplify(unwrapped(expected)) is not simplify(unwrapped(subscript)):
            continue
        sides = [x for x in zip(images, (less(plain, 0), at_most(length, plain)), strict=True) if prover.allows(x[1])]
        if not any(prover.allows(test, Op("not", (within([image], [length]),), BOOL)) for image, test in sides):
            return [(plain, TRUE), *sides]
    return None


class Padding:
    """Rewrites `a[t + 1] * g[t + 1] if t + 1 < L else 0` as `pad(a[t + 1], 0) * pad(g[t + 1], 0)`.

    That is the form of the forward step, and so the same schedules serve both.
    """

    def __init__(self, where: Expr, axes: Sequence[Range], shapes: Shapes, sizes: Collection[str]) -> None:
        self._where, self._axes, self._shapes, self._sizes = where, axes, shapes, sizes
        self._tested = where.free.difference(sizes)

    def product(self, term: Expr, gradient: str, guards_factors: bool) -> Expr | None:
        """Returns a term that needs no condition, if it is a multiple of the gradient and `pad` can stand for that."""
        match term:
            case Read(tensor) if tensor == gradient:
                return self._padded(term, 0)
            case Op("neg", (a,)):
                inner = self.product(a, gradient, guards_factors)
                return inner and term.with_args((inner,))
            case Op("mul" | "div" as name, (a, b)) if gradient not in b.tensors:
                inner, other = self.product(a, gradient, guards_factors), self._factor(b, int(name == "div"))
                return term.with_args((inner, other)) if inner and (guards_factors or other is b) else None
            case Op("mul", (a, b)) if gradient not in a.tensors:
                inner, other = self.product(b, gradient, guards_factors), self._factor(a, 0)
                return term.with_args((other, inner)) if inner and (guards_factors or other is a) else None
        return None

    def _factor(self, factor: Expr, outside: int) -> Expr:
        """Makes a factor safe to compute, and finite, where the condition fails."""
        is_plain = all(isinstance(at, Var) for read in reads(factor) for at in read.args)
        if is_plain and self._tested.isdisjoint(factor.free) and not outside:
            return factor
        if isinstance(factor, Op) and factor.name in ("exp", "exp2"):
            return factor.with_args((self._factor(factor.args[0], 0),))
        padded = self._padded(factor, outside) if isinstance(factor, Read) else None
        return padded or select(self._where, factor, Const(outside, factor.dtype))

    def _padded(self, read: Read, outside: int) -> Expr | None:
        """Returns the read under `pad`, if it is inside its tensor only where the condition holds."""
        if read.tensor not in self._shapes or self._where.tensors:
            return None
        prover = prover_for(self._sizes, self._axes, conjuncts(within(read.args, self._shapes[read.tensor])))
        if prover.allows(Op("not", (self._where,), BOOL)):
            return None
        return Op("pad", (read, Const(outside, read.dtype)), read.dtype)
