"""Everything that a schedule is made for: the algorithm, how its arrays lie in memory, and the GPU."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import evaluate, linear, simplify
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import ONE, Const, Expr, Read, Var, as_int
from nautilus.targets import Target

Math = Literal["ieee", "split", "tf32"]

UNKNOWN_EXTENT = 4096  # the guess for an extent that is known only at run time
DYNAMIC_STRIDE = 2**62  # stands for a stride that is known only at run time, which is taken to be the longest
_LARGE = 1 << 21  # elements of a tensor that keeps a GPU busy
_LEAST_TYPICAL = 16  # a schedule that is made for less would serve larger values too poorly, if there may be any


@dataclass(frozen=True)
class View:
    """Where the elements of a tensor lie."""

    strides: tuple[Expr, ...]  # in elements, of any sign; they may name dynamic sizes
    alignment: int = VECTOR_BYTES  # a power of two, 16 at most, that divides the address of element 0

    @staticmethod
    def dense(shape: tuple[Expr, ...]) -> "View":
        strides: list[Expr] = [ONE]
        for extent in reversed(shape):
            strides.insert(0, simplify(strides[0] * extent))
        return View(tuple(strides[1:]))

    def without_unit_axes(self, shape: Sequence[Expr]) -> "View":
        """Gives each axis of one element a stride beyond all others, so that none is taken for the contiguous one."""
        long = [(stride, extent) for stride, extent in zip(self.strides, shape, strict=True) if extent is not ONE]
        if all(stride is not ONE for stride, _ in long):
            return self
        span = max(abs(as_int(stride) or 1) * (as_int(extent) or 1) for stride, extent in long)
        far = Const(span + -span % VECTOR_BYTES)
        return replace(self, strides=tuple(far if n is ONE else x for x, n in zip(self.strides, shape, strict=True)))


def steps_of(read: Read, view: View) -> dict[str, int]:
    """The bytes by which a read moves in memory, for a step of each index that it is linear in."""
    found: dict[str, int] = defaultdict(int)
    for subscript, stride in zip(read.args, view.strides, strict=True):
        length = DYNAMIC_STRIDE if (known := as_int(stride)) is None else abs(known)
        for atom, step in linear(subscript).terms.items():
            if isinstance(atom, Var) and length:
                found[atom.name] += abs(step) * length * read.dtype.bytes
    return dict(found)


@dataclass(frozen=True)
class Problem:
    algorithm: Algorithm
    views: Mapping[str, View]  # for each input and output; outputs overlap neither an input nor themselves
    target: Target
    math: Math = "ieee"
    typical: Mapping[str, int] = field(default_factory=dict)  # values of dynamic sizes at which speed counts most
    deterministic: bool = False  # every run must give the same bits

    def at(self, sizes: Mapping[str, int]) -> "Problem":
        """The problem with these typical values of its dynamic sizes, of which very small ones are raised."""
        least = dict.fromkeys(self.algorithm.dynamic, _LEAST_TYPICAL)
        least |= {x.sizes[0]: 1 for x in self.algorithm.limits if len(x.sizes) == 1 and x.most <= _LEAST_TYPICAL}
        typical = {name: max(sizes[name], least[name]) for name in least if name in sizes}
        return replace(self, typical=typical)

    def values(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """A value for each dynamic size, for estimates. One that is not given is large enough to keep a GPU busy."""
        found = {name: sizes.get(name, UNKNOWN_EXTENT) for name in self.algorithm.dynamic}
        tensors = (*self.algorithm.inputs, *self.algorithm.outputs) if found.keys() - sizes.keys() else ()
        most = max((math.prod(evaluate(extent, found) for extent in x.shape) for x in tensors), default=_LARGE)
        return {name: value * (1 if name in sizes else -(-_LARGE // max(most, value))) for name, value in found.items()}

    def likely_size(self, shape: Iterable[Expr]) -> int:
        """Estimates the number of elements of a shape."""
        return math.prod(map(self.likely, shape))

    def likely(self, extent: Expr) -> int:
        """Estimates an extent, from the typical values of dynamic sizes. Use `as_int` where it must be certain."""
        if (found := as_int(extent)) is not None:
            return max(found, 1)
        is_known = extent.free <= {*self.algorithm.dynamic, *self.typical} and not extent.tensors
        sizes = {**dict.fromkeys(extent.free, UNKNOWN_EXTENT), **self.typical}
        return max(evaluate(extent, sizes), 2) if is_known else UNKNOWN_EXTENT

    @staticmethod
    def dense(algorithm: Algorithm, target: Target, math: Math = "ieee") -> "Problem":
        views = {tensor.name: View.dense(tensor.shape) for tensor in (*algorithm.inputs, *algorithm.outputs)}
        return Problem(algorithm, views, target, math)
