"""The factors that all terms of a sum share. Their gradients need no pass over the terms."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

from nautilus.lang.autodiff.saving import is_product
from nautilus.lang.autodiff.stage_table import at_axes
from nautilus.lang.ir.algorithm import Algorithm, Stage, needed_stages
from nautilus.lang.ir.expr import Const, Expr, Op, Read, Var, replace_reads, substitute
from nautilus.lang.ir.random import is_dropout
from nautilus.lang.sema.drafts import inlined
from nautilus.lang.sema.templates import fill

_MOST_NAMES = 2  # between a choice and its random number: one for the mask, and one for the draw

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


def _factors(term: Expr, maps: Mapping[str, Stage]) -> Iterator[tuple[Expr, bool]]:
    """Yields the factors of a product, each with whether it divides.

    Roundings are passed, as gradients pass them. So is dropout, but no other condition, which may be hiding a NaN.
    """
    match term:
        case Op("mul", (a, b)):
            yield from (*_factors(a, maps), *_factors(b, maps))
        case Op("div", (a, b)):
            yield from (*_factors(a, maps), (b.args[0] if isinstance(b, Op) and b.name == "promote" else b, True))
        case Op("cast" | "promote", (a,)) if a.dtype.is_float and term.dtype.is_float:
            yield from _factors(a, maps)
        case Op("select", (test, a, Const(0)) | (test, Const(0), a)) if is_dropout(_spelt_out(test, maps)):
            yield from ((test, False), *_factors(a, maps))
        case _:
            yield term, False


def _spelt_out(test: Expr, maps: Mapping[str, Stage], depth: int = _MOST_NAMES) -> Expr:
    """A test with the bodies of the maps that it names. Their indices are left as they are."""
    if not depth:
        return test
    return replace_reads(test, lambda x: _spelt_out(maps[x.tensor].body, maps, depth - 1) if x.tensor in maps else x)


def _plain_maps(algorithm: Algorithm) -> dict[str, Stage]:
    return {x.name: x for x in algorithm.stages if not (x.reduction or x.rounded) and x.shape is None}


def normalizers(stage: Stage, algorithm: Algorithm) -> list[Read]:
    """The elements that divide every term of a sum, as a softmax's total does, and that it reads in no other way."""
    if not stage.reduction or stage.reduction.kind != "sum":
        return []
    if stage.dtype.bytes < stage.body.dtype.bytes and not is_product(stage.body, stage.axes, algorithm):
        return []  # a result that is rounded further than its terms stands for them only where that spares a product
    loops, factors = (
        {index.name for index in stage.reduction.ranges},
        list(_factors(stage.body, _plain_maps(algorithm))),
    )
    shared = (x for x, divides in factors if divides and isinstance(x, Read) and x.free.isdisjoint(loops))
    return [x for x in shared if sum(x.tensor in other.tensors for other, _ in factors) == 1]


def with_normalizers_shown(algorithm: Algorithm) -> Algorithm:
    """Inlines into each sum the maps that hide a normalizer, as `P` does in `sum(P[i, j] * V[j] for j)`."""
    algorithm = _with_divisors_inside(algorithm)
    maps = _plain_maps(algorithm)

    def shown(stage: Stage) -> Stage:
        opened = stage
        while not normalizers(opened, algorithm):
            hiding = (x.tensor for x, divides in _factors(opened.body, maps) if isinstance(x, Read) and not divides)
            if not (found := next((maps[x] for x in hiding if x in maps and _has_divisor(maps[x].body, maps)), None)):
                return stage
            change = partial(inlined, name=found.name, axes=[axis.name for axis in found.axes], body=found.body)
            opened = replace(opened, body=change(opened.body))
        return opened

    return replace(algorithm, stages=tuple(shown(x) if x.reduction else x for x in algorithm.stages))


def _with_divisors_inside(algorithm: Algorithm) -> Algorithm:
    """Writes `sum(W[i, j] * V[j, d] for j) / T[i]` as one sum, whose result then serves the gradient of `T`."""
    stages = {stage.name: stage for stage in algorithm.stages}
    readers = Counter(name for stage in algorithm.stages for name in stage.tensors)
    readers.update(tensor.name for tensor in algorithm.outputs)

    def joined(stage: Stage) -> Stage:
        match stage.body:
            case Op("div", (Read(name, at), Read() as total)) if not stage.reduction and name in stages:
                inner = stages[name]
            case _:
                return stage
        is_in_place = inner.axes == stage.axes and at == at_axes(stage.axes)
        is_sum = inner.reduction is not None and inner.reduction.kind == "sum" and not inner.rounded
        if not (is_in_place and is_sum and readers[name] == 1 and is_product(inner.body, inner.axes, algorithm)):
            return stage
        if total.tensor not in stages or len(total.free) == len(stage.axes) or inner.body.dtype != total.dtype:
            return stage
        return replace(stage, body=_divided(inner.body, total), reduction=inner.reduction)

    return replace(algorithm, stages=needed_stages(list(map(joined, algorithm.stages)), algorithm.outputs))


def _divided(term: Expr, total: Read) -> Expr:
    """A product with the factor divided that has the divisor's indices."""
    if isinstance(term, Op) and term.name == "mul":
        a, b = sorted(term.args, key=lambda factor: not total.free <= factor.free)
        return fill("a / t * b", a=a, b=b, t=total)
    return fill("x / t", x=term, t=total)


def _has_divisor(term: Expr, maps: Mapping[str, Stage]) -> bool:
    elements = ((x.tensor, divides) for x, divides in _factors(term, maps) if isinstance(x, Read))
    return any(divides or (name in maps and _has_divisor(maps[name].body, maps)) for name, divides in elements)


def has_the_same_terms(stage: Stage, total: Stage, read: Read) -> bool:
    """Whether the element `read` of a total goes through the very terms that a sum does."""
    if not stage.reduction or not total.reduction or len(stage.reduction.ranges) != len(total.reduction.ranges):
        return False
    places = {axis.name: subscript for axis, subscript in zip(total.axes, read.args, strict=True)}
    places |= {a.name: Var(b.name) for a, b in zip(total.reduction.ranges, stage.reduction.ranges, strict=True)}
    return [substitute(x, places) for x in total.reduction.expressions] == stage.reduction.expressions
