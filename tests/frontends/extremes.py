"""What the fuzzers of both front ends share: values at the edges of each type, and the check of results."""

import math

import ml_dtypes
import numpy as np

# Where some function overflows, underflows, changes its formula or has a tie.
_LANDMARKS = [0.1, 0.5, 1.5, 2.5, 3, 6, 10, 11.5, 17, 21, 40, 88.5, 89.3, 100, 104, 300, 709.5, 710.3, 1000, 1e5, 3e9]


def edge_values(dtype):
    """A vector of NumPy's, with each value once."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        sizes = [0, 1, 2, 3, 7, 8, 31, 32, 64, 100, 127, 200, 2049, 2**24 + 1, 2**32, 2**53 + 1, info.max - 1, info.max]
        values = {n for size in sizes for n in (size, -size)} | {info.min}
        return np.array(sorted(n for n in values if info.min <= n <= info.max), dtype)
    info = ml_dtypes.finfo(dtype)
    eps, tiny, top = float(info.eps), float(info.tiny), float(info.max)
    sizes = [0, tiny / 4, tiny, math.sqrt(tiny) / 2, eps, 1 - eps / 2, 1, 1 + eps, 2 * math.sqrt(top), top, math.inf]
    sizes += [size for size in _LANDMARKS if size < top]
    return np.array([*sizes, *(-float(size) for size in sizes), math.nan]).astype(dtype)


def draw_values(rng, shape, dtype, share_of_edges):
    """Small values, and among them that share of the type's edge values. `rng` is NumPy's."""
    dtype = np.dtype(dtype)
    small = rng.integers(-9, 10, shape) if dtype.kind in "iu" else rng.standard_normal(shape) * 2
    values = np.asarray(small > 0 if dtype.kind == "b" else small).astype(dtype)
    return np.where(rng.random(shape) < share_of_edges, rng.choice(edge_values(dtype), shape), values)


def blur(rng, shape, tolerance):
    """Factors that change a result by about as much as a rounding. What cancels later then shows as unsteady."""
    return 1 + rng.choice([-1.0, 1.0], tuple(shape)) * rng.uniform(0.5, 1) * tolerance / 32


def assert_as_good(found, wanted, wide, tolerance):
    """Integers must equal the framework's. So must floats, about, wherever its result does not hang on a rounding.

    `wide` is the same program's result with every float in f64, and each step blurred. An element that
    it changes is not judged, for a kernel rounds less often than the framework.
    """
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(found, wanted)
        return
    with np.errstate(all="ignore"):
        found, wanted, wide = (x.astype(np.float64) for x in (found, wanted, wide))
    is_steady = np.isclose(wanted, wide, tolerance / 8, tolerance / 8, equal_nan=True)
    np.testing.assert_allclose(found[is_steady], wanted[is_steady], tolerance, tolerance)
