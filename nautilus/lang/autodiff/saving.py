"""Decides which stages the forward pass saves for the backward one, which computes all others again.

A reduction is saved if it would take a matrix product to compute it again, and it is no larger than an output or an
input; a product, than an output or one of its operands. For attention those are the result and the statistics of each
row, but not the scores. An output that is part of a recurrence is saved too, as it takes no more memory and spares
the steps. Any other state is computed again.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from nautilus.lang.arith.dependences import in_cycles
from nautilus.lang.arith.simplify import Ranges, simplify
from nautilus.lang.autodiff.shifts import idle_extremes
from nautilus.lang.autodiff.stage_table import at_axes
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage, Tensor, needed_stages
from nautilus.lang.ir.dtypes import F32, F64
from nautilus.lang.ir.expr import ZERO, Expr, Op, Read, as_int, reads, rewrite
from nautilus.lang.sema.templates import fill

_TYPICAL_SIZE = 1024  # stands for a dynamic size
_REUSED = 16  # results that each element of an operand goes into, from which on a sum is a matrix product


def points(indices: Iterable[Range], algorithm: Algorithm) -> float:
    """The number of points in some ranges, with a guess for dynamic sizes."""
    sizes = Ranges(dict.fromkeys(algorithm.dynamic, (_TYPICAL_SIZE, _TYPICAL_SIZE)))
    return math.prod(max(sizes.bounds(index.hi - index.lo)[1], 1) for index in indices)


def is_product(term: Expr, axes: Iterable[Range], algorithm: Algorithm) -> bool:
    """Whether a sum of such terms has several operands, and uses each element of each for many of its results."""
    reuses = [points((x for x in axes if x.name not in read.free), algorithm) for read in reads(term)]
    return len(reuses) > 1 and min(reuses) >= _REUSED


def after_products(algorithm: Algorithm) -> set[str]:
    """The matrix products, and the stages that depend on one."""
    found: set[str] = set()
    for stage in algorithm.stages:
        is_sum = stage.reduction is not None and stage.reduction.kind in ("sum", "mean")
        follows = not stage.tensors.isdisjoint(found)
        if follows or (is_sum and is_product(stage.body, stage.axes, algorithm)):
            found.add(stage.name)
    return found


def worth_saving(algorithm: Algorithm) -> list[Tensor]:
    """The stages that are saved if the backward pass needs them, each as an array."""
    costly, outputs = after_products(algorithm), [tensor.shape for tensor in algorithm.outputs]
    recurrent_outputs = in_cycles(algorithm.stages) & {tensor.name for tensor in algorithm.outputs}

    def is_worth(stage: Stage) -> bool:
        if stage.name in recurrent_outputs:
            return True
        is_array = all(axis.lo is ZERO for axis in stage.axes) and stage.shape in (None, _shape(stage))
        if not (stage.name in costly and stage.reduction and is_array):
            return False
        others = [tensor.shape for tensor in algorithm.inputs]
        if is_product(stage.body, stage.axes, algorithm):
            others = [tuple(x.hi - x.lo for x in stage.indices if x.name in read.free) for read in reads(stage.body)]
        return any(_is_no_larger(_shape(stage), shape) for shape in (*outputs, *others))

    return [
        Tensor(x.name, x.dtype if x.rounded else x.dtype.carrier, _shape(x)) for x in algorithm.stages if is_worth(x)
    ]


def _shape(stage: Stage) -> tuple[Expr, ...]:
    return tuple(axis.hi for axis in stage.axes)


def _is_no_larger(shape: Iterable[Expr], other: Iterable[Expr]) -> bool:
    """Whether one shape has at most as many elements as another, at any dynamic sizes."""
    ours, theirs = Counter(map(simplify, shape)), Counter(map(simplify, other))
    more = [as_int(extent) for extent in (ours - theirs).elements()]
    room = math.prod(as_int(extent) or 1 for extent in (theirs - ours).elements())
    return math.prod(math.inf if extent is None else extent for extent in more) <= room


def has_safe_reciprocal(tensor: Tensor, algorithm: Algorithm) -> bool:
    """Whether it comes from exponentials that a maximum has shifted, as a softmax's total does, and so is not tiny."""
    sources = {stage.name for stage in needed_stages(algorithm.stages, [tensor])}
    return tensor.dtype in (F32, F64) and not sources.isdisjoint(idle_extremes(algorithm))


def only_divides(name: str, stages: Iterable[Stage]) -> bool:
    """Whether these stages read a tensor only as a divisor."""
    roots = [expr for stage in stages for expr in stage.expressions]
    return not any(name in rewrite(root, partial(_as_factor, name, "")).tensors for root in roots)


def with_reciprocal(
    divisor: Tensor, forward: Algorithm, stages: Iterable[Stage]
) -> tuple[Algorithm, tuple[Stage, ...], Tensor]:
    """Has the forward pass give the reciprocal of a stage, by which the backward stages multiply."""
    inverse = replace(divisor, name=f"{divisor.name} inverse")
    source = next(stage for stage in forward.stages if stage.name == divisor.name)
    value = fill("1 / x", x=Read(source.name, at_axes(source.axes), source.dtype))
    forward = replace(forward, stages=(*forward.stages, Stage(inverse.name, source.axes, source.dtype, value)))
    change = partial(_as_factor, divisor.name, inverse.name)
    return forward, tuple(stage.mapped(lambda expr: rewrite(expr, change)) for stage in stages), inverse


def _as_factor(divisor: str, inverse: str, node: Expr) -> Expr:
    match node:
        case Op("div", (a, Read(name, at) | Op("promote", (Read(name, at),)))) if name == divisor:
            return Op("mul", (a, Read(inverse, at, node.dtype)), node.dtype)
    return node
