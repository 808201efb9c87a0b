"""Narrows sums of integers. Such a sum is an i64, but one that can be shown to fit an i32 is computed in one."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nautilus.lang.arith.presburger import Abstraction
from nautilus.lang.arith.prover import Givens
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import Range, SizeLimit, Stage
from nautilus.lang.ir.dtypes import I32, I64, DType
from nautilus.lang.ir.expr import Expr, Op, Read, Var, as_int, rewrite

_LARGEST_I32 = 2**31 - 1
_LARGEST_OF_BYTES = 255 * 255  # of a product of two


def narrow_sums(stages: Sequence[Stage], givens: Givens) -> tuple[tuple[Stage, ...], list[SizeLimit]]:
    """Returns the stages with their sums narrowed, and the limits on dynamic sizes that this needs."""
    found: list[Stage] = []
    limits: list[SizeLimit] = []
    narrowed: dict[str, DType] = {}

    def read_narrowly(node: Expr) -> Expr:
        match node:
            case Read(tensor, subscripts) if tensor in narrowed:
                return Op("promote", (Read(tensor, subscripts, narrowed[tensor]),), I64)
            case Op("cast" | "promote", (Op("promote", (Read(tensor) as read,)),)) if tensor in narrowed:
                return node.with_args((read,))
        return node

    for stage in stages:
        stage = stage.mapped(lambda x: x if x.tensors.isdisjoint(narrowed) else rewrite(x, read_narrowly))
        match stage.body, stage.reduction:
            case Op("promote", (term,)), reduction if reduction and reduction.kind == "sum":
                is_widened = stage.body.dtype == I64 and term.dtype.carrier == I32
                # The guard of a read must have the type that its reader was given.
                can_change = is_widened and (stage.rounded or stage.shape is None)
                if can_change and (needed := _limits(term, reduction.ranges, reduction.hull, givens)) is not None:
                    limits += needed
                    if not stage.rounded:
                        narrowed[stage.name] = term.dtype
                    stage = replace(stage, body=term, dtype=stage.dtype if stage.rounded else term.dtype)
        found.append(stage)
    return tuple(found), limits


def _limits(term: Expr, ranges: Sequence[Range], hull: Sequence[Range], givens: Givens) -> list[SizeLimit] | None:
    """Returns the limits on sizes under which the sum fits an i32; None if it is better left wide."""
    sizes = givens.ranges
    indices = {r.name: (sizes.bounds(r.lo)[0], sizes.bounds(r.hi)[1] - 1) for r in hull}
    abstraction = Abstraction({**sizes.intervals, **indices}, givens.stored)
    value = abstraction(term)
    largest = int(max(1, *map(abs, abstraction.ranges.bounds(value))))
    lengths = [_length(exact, around, givens) for exact, around in zip(ranges, hull, strict=True)]
    if largest * math.prod(max(0, sizes.bounds(length)[1]) for length in lengths) <= _LARGEST_I32:
        return []
    if not _is_product_of_bytes(term, largest):
        return None
    # Tensor cores sum such products in 32 bits, which is worth a limit: tens of thousands of terms fit.
    names = []
    for length in lengths:
        match list(linear(length).terms.items()), linear(length).constant:
            case [], constant:
                largest *= max(1, constant)
            case [(Var(name), factor)], constant if factor > 0 and constant <= 0:
                largest *= factor
                names.append(name)
            case _:
                return None
    return [SizeLimit(tuple(names), _LARGEST_I32 // largest)] if names and largest <= _LARGEST_I32 else None


def _length(exact: Range, around: Range, givens: Givens) -> Expr:
    length = givens.ranges.simplify(exact.hi - exact.lo)
    return length if as_int(length) is not None else givens.ranges.simplify(around.hi - around.lo)


def _is_product_of_bytes(term: Expr, largest: int) -> bool:
    is_product = isinstance(term, Op) and term.name == "mul" and all(arg.tensors for arg in term.args)
    return is_product and largest <= _LARGEST_OF_BYTES
