"""The factors that all terms of a sum share. Their gradients need no pass over the terms."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import Expr, Op, Read, Var, substitute
from nautilus.lang.sema.drafts import inlined
from nautilus.lang.sema.templates import fill

#: An operator, `*` or `/`, and its right operand.
Scaling = tuple[str, Expr]


def peeled(term: Expr, loops: Collection[str]) -> tuple[Expr, list[Scaling]]:
    """Parts a product into what varies with the loops, and the scalings that give the product back."""
    match term:
        case Op("mul" | "div" as name, (a, b)) if b.free.isdisjoint(loops):
            inner, scalings = peeled(a, loops)
            return inner, [*scalings, ("*" if name == "mul" else "/", b)]
        case Op("mul", (a, b)) if a.free.isdisjoint(loops):
            return peeled(term.with_args((b, a)), loops)
        case Op("mul", (a, b)):
            (left, first), (right, second) = peeled(a, loops), peeled(b, loops)
            return term.with_args((left, right)), [*first, *second]
    return term, []


def scaled(value: Expr, scalings: list[Scaling]) -> Expr:
    for operator, operand in scalings:
        value = fill(f"a {operator} b", a=value, b=operand)
    return value


def _factors(term: Expr) -> Iterator[tuple[Expr, bool]]:
    """Yields the factors of a product, each with whether it divides. Roundings are passed, as gradients pass them."""
    match term:
        case Op("mul", (a, b)):
            yield from (*_factors(a), *_factors(b))
        case Op("div", (a, b)):
            yield from (*_factors(a), (b.args[0] if isinstance(b, Op) and b.name == "promote" else b, True))
        case Op("cast" | "promote", (a,)) if a.dtype.is_float and term.dtype.is_float:
            yield from _factors(a)
        case _:
            yield term, False


def normalizers(stage: Stage) -> list[Read]:
    """The elements that divide every term of a sum, as a softmax's total does, and that it reads in no other way."""
    if not stage.reduction or stage.reduction.kind != "sum" or stage.dtype.bytes < stage.body.dtype.bytes:
        return []  # a result that is rounded further than its terms is too coarse to stand for them
    loops, factors = {index.name for index in stage.reduction.ranges}, list(_factors(stage.body))
    shared = (x for x, divides in factors if divides and isinstance(x, Read) and x.free.isdisjoint(loops))
    return [x for x in shared if sum(x.tensor in other.tensors for other, _ in factors) == 1]


def with_normalizers_shown(algorithm: Algorithm) -> Algorithm:
    """Inlines into each sum the maps that hide a normalizer, as `P` does in `sum(P[i, j] * V[j] for j)`."""
    maps = {x.name: x for x in algorithm.stages if not (x.reduction or x.rounded) and x.shape is None}

    def shown(stage: Stage) -> Stage:
        opened = stage
        while not normalizers(opened):
            hiding = (x.tensor for x, divides in _factors(opened.body) if isinstance(x, Read) and not divides)
            if not (found := next((maps[x] for x in hiding if x in maps and _has_divisor(maps[x].body, maps)), None)):
                return stage
            change = partial(inlined, name=found.name, axes=[axis.name for axis in found.axes], body=found.body)
            opened = replace(opened, body=change(opened.body))
        return opened

    return replace(algorithm, stages=tuple(shown(x) if x.reduction else x for x in algorithm.stages))


def _has_divisor(term: Expr, maps: Mapping[str, Stage]) -> bool:
    elements = ((x.tensor, divides) for x, divides in _factors(term) if isinstance(x, Read))
    return any(divides or (name in maps and _has_divisor(maps[name].body, maps)) for name, divides in elements)


def has_the_same_terms(stage: Stage, total: Stage, read: Read) -> bool:
    """Whether the element `read` of a total goes through the very terms that a sum does."""
    if not stage.reduction or not total.reduction or len(stage.reduction.ranges) != len(total.reduction.ranges):
        return False
    places = {axis.name: subscript for axis, subscript in zip(total.axes, read.args, strict=True)}
    places |= {a.name: Var(b.name) for a, b in zip(total.reduction.ranges, stage.reduction.ranges, strict=True)}
    return [substitute(x, places) for x in total.reduction.expressions] == stage.reduction.expressions
