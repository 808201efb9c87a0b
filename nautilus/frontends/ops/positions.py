"""Works out the indices of a gather that read no input, such as an `arange` or the sources of an interpolation."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from nautilus.frontends.graph.scalars import scalar, typed
from nautilus.frontends.graph.symbolic import Size
from nautilus.frontends.graph.tensors import GraphTensor, Indices
from nautilus.frontends.ops.bundles import mask_element
from nautilus.lang.arith.simplify import Ranges, linear
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.evaluate import evaluate
from nautilus.lang.ir.expr import Expr, Var, maximum, minimum, nodes

_LONGEST_EVALUATED = 1 << 22  # positions, which take some milliseconds


def known_position(indices: GraphTensor, at: Indices, extent: Size) -> Expr | None:
    """An element of some indices as a subscript that needs no guard; None if it is not sure to be inside its axis."""
    lengths = {min(i.free): n for i, n in zip(at, indices.shape, strict=True) if isinstance(n, int)}
    if indices.dtype != I64 or not isinstance(extent, int) or len(lengths) < indices.rank:
        return None
    ranges = Ranges({name: (0, length - 1) for name, length in lengths.items()})
    if (position := mask_element(indices, at)).tensors:
        return None
    position = ranges.simplify(typed(position))
    if all(isinstance(atom, Var) for atom in linear(position).terms):
        lowest, highest = ranges.bounds(position)
        return position if lowest >= 0 and highest < extent else None
    name = min(position.free, default="")
    if len(position.free) != 1 or not 0 < lengths.get(name, 0) <= _LONGEST_EVALUATED:
        return None
    points = {name: np.arange(lengths[name])}
    values = np.asarray(evaluate(position, points, wide=False), np.int64)
    if values.min() < 0 or values.max() >= extent:
        return None
    staircase = _staircase(values, Var(name)) if _is_exact(position, points) else None
    return ranges.simplify(staircase) if staircase else scalar("clamp(p, 0, last)", p=indices[at], last=extent - 1)


def _is_exact(position: Expr, points: Mapping[str, NDArray[np.int64]]) -> bool:
    """Whether no float in a formula is rounded.

    If one is, a kernel's fused multiply-add may fall on the other side of a whole number. The weights of an
    interpolation would then belong to other sources than those that were worked out here.
    """
    floats = (node for node in nodes(position) if node.dtype.is_float)
    return all(np.array_equal(evaluate(x, points, wide=False), evaluate(x, points, wide=True)) for x in floats)


def _staircase(values: NDArray[np.int64], i: Var) -> Expr | None:
    """Finds `clamp((i + shift) // width, first, last)` with these values, as upsampling by 2 or 4 gives."""
    rises = np.flatnonzero(np.diff(values)) + 1
    if not rises.size:
        return None
    first, last, start = int(values[0]), int(values[-1]), int(rises[0])
    width = int(rises[1]) - start if rises.size > 1 else start
    shift = (first + 1) * width - start
    if not np.array_equal(values, np.clip((np.arange(values.size) + shift) // width, first, last)):
        return None
    return minimum(maximum((i + shift) // width, first), last)
