"""A recursive filter and two dynamic programs."""

import numpy as np

from polybench_cases.case import Array, Case, Problem, normal

_SHARPNESS = 0.25  # the default of deriche's alpha
_FARTHEST_WEIGHT = 400  # pixels, beyond which its weights are 0 in f64
_PAIRED = 3  # the sum of two bases that can pair


def deriche(h: int, w: int) -> Problem:
    def weights(distances: Array) -> Array:
        scaled = _SHARPNESS * np.abs(distances)
        return np.asarray((1 + scaled) * np.exp(-scaled))

    def smoothing(n: int) -> Array:
        """The filter's response to an impulse, as a matrix."""
        total = weights(np.arange(-_FARTHEST_WEIGHT, _FARTHEST_WEIGHT)).sum()
        return np.asarray(weights(np.arange(n)[:, None] - np.arange(n)) / total)

    return Problem(normal((h, w)), lambda image: smoothing(h) @ image @ smoothing(w))


def floyd_warshall(n: int) -> Problem:
    def definition(paths: Array) -> Array:
        for k in range(n):
            paths = np.minimum(paths, paths[:, k, None] + paths[k])
        return paths

    return Problem([np.random.default_rng(0).integers(1, 1000, (n, n), np.int32)], definition)


def nussinov(n: int) -> Problem:
    def definition(bases: Array) -> Array:
        """Base i either is alone, or pairs with some base k, which parts the rest in two."""
        most = np.zeros((n + 1, n), np.int32)
        for i in reversed(range(n)):
            most[i] = most[i + 1]
            for k in np.flatnonzero(bases[i + 2 :] == _PAIRED - bases[i]) + i + 2:
                most[i, k:] = np.maximum(most[i, k:], 1 + most[i + 1, k - 1] + most[k + 1, k:])
        return most[:n]

    return Problem([np.random.default_rng(0).integers(4, size=n, dtype=np.int32)], definition)


MEDLEY = (
    Case(deriche, (9, 7), (720, 480), (4096, 2160)),
    Case(floyd_warshall, (7,), (500,), (2800,)),
    Case(nussinov, (12,), (500,), (2500,)),
)
