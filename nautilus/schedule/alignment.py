"""Makes a second version of a problem whose rows have a dynamic length, and so may start anywhere.

Such rows rule out wide accesses and TMA. The second version serves the sizes at which they are whole vectors. In it `N`
is spelt `N // 8 * 8`, from which the rest follows. A version for any other set of sizes is made in the same way.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import divisor_of, evaluate, simplify
from nautilus.lang.ir.algorithm import Algorithm, Assertion, Patch, Range, Reduction, SizeLimit, Stage, Tensor
from nautilus.lang.ir.expr import ONE, Const, Expr, Var, substitute
from nautilus.schedule.problem import UNKNOWN_EXTENT, Problem, View
from nautilus.schedule.size_sets import SizeRange, SizeSet

_MINOR = 16  # an array this many times smaller than the largest is not worth a version


@dataclass(frozen=True)
class Aligned:
    """The version of a problem for aligned rows."""

    problem: Problem
    sizes: SizeSet  # that it serves


def alignment_of(problem: Problem) -> int:
    """The largest number of bytes that divides the address of every row of every array."""
    common = VECTOR_BYTES
    for tensor in (*problem.algorithm.inputs, *problem.algorithm.outputs):
        view = problem.views[tensor.name]
        steps = [divisor_of(stride) * tensor.dtype.bytes for stride in view.strides if stride is not ONE]
        common = math.gcd(common, view.alignment, *steps)
    return common


def aligned_version(problem: Problem) -> Aligned | None:
    """The problem for sizes at which rows are whole vectors; None where that would gain nothing."""
    units = _vector_lengths(problem)
    if not units:
        return None
    sizes = SizeSet.of({name: SizeRange.of(unit=unit) for name, unit in units.items()})
    version = narrowed(problem, sizes)
    return Aligned(version, sizes) if alignment_of(version) > alignment_of(problem) else None


def _vector_lengths(problem: Problem) -> dict[str, int]:
    """The elements in a vector, for each dynamic size that decides the length of the rows of a large array."""
    algorithm, units = problem.algorithm, dict[str, int]()
    if not algorithm.dynamic:
        return units
    tensors, typical = (*algorithm.inputs, *algorithm.outputs), dict.fromkeys(algorithm.dynamic, UNKNOWN_EXTENT)
    volumes = {x.name: math.prod(evaluate(extent, typical) for extent in x.shape) for x in tensors}
    for tensor in (x for x in tensors if _MINOR * volumes[x.name] >= max(volumes.values())):
        rows = (n for n, stride in zip(tensor.shape, problem.views[tensor.name].strides, strict=True) if stride is ONE)
        for name in sorted({name for length in rows for name in length.free}):
            units[name] = max(units.get(name, 1), VECTOR_BYTES // tensor.dtype.bytes)
    return units


def narrowed(problem: Problem, sizes: SizeSet) -> Problem:
    """Specializes a problem to a set of sizes. Multiples need no masks, and bounds let indices have 32 bits."""
    if not sizes.ranges:
        return problem
    spellings = tuple(
        (name, _spelling(name, own)) for name, own in sizes.ranges if own.unit > 1 or own.least == own.most
    )
    bounded = [(name, own) for name, own in sizes.ranges if own.is_bounded]
    algorithm = _algorithm(problem.algorithm, spellings, problem.algorithm.spans)
    limits = (*algorithm.limits, *(SizeLimit((name,), own.most, own.least) for name, own in bounded))
    views = {name: _respelt(view, dict(spellings)) for name, view in problem.views.items()}
    return replace(problem, algorithm=replace(algorithm, limits=limits), views=views)


def _spelling(name: str, values: SizeRange) -> Expr:
    return Const(values.least) if values.least == values.most else Var(name) // values.unit * values.unit


@lru_cache(maxsize=64)
def _algorithm(algorithm: Algorithm, spellings: tuple[tuple[str, Expr], ...], spans: object) -> Algorithm:
    """A cached `_respelt`. `spans` is only part of the key, for equality ignores them."""
    found: Algorithm = _respelt(algorithm, dict(spellings))
    return found


def _respelt(item: Any, spellings: Mapping[str, Expr]) -> Any:
    """Replaces dynamic sizes by their spellings, throughout a part of an algorithm or a view."""
    if isinstance(item, Expr):
        return item if item.free.isdisjoint(spellings) else simplify(substitute(item, spellings))
    if isinstance(item, Algorithm | Assertion | Patch | Tensor | Stage | Reduction | Range | View):
        return replace(item, **{field.name: _respelt(getattr(item, field.name), spellings) for field in fields(item)})
    return tuple(_respelt(part, spellings) for part in item) if isinstance(item, tuple) else item
