"""Factorizations and solvers, against LAPACK where it has them."""

import numpy as np

from polybench_cases.case import Array, Case, Problem, normal


def _dominant(n: int) -> Array:
    """Draws a matrix whose diagonal is so large that it needs no pivoting."""
    (noise,) = normal((n, n))
    return np.asarray(noise + 4 * np.sqrt(n) * np.eye(n))


def cholesky(n: int) -> Problem:
    half = _dominant(n)
    return Problem([half + half.T], np.linalg.cholesky)


def durbin(n: int) -> Problem:
    def definition(r: Array) -> Array:
        lags = np.abs(np.arange(n)[:, None] - np.arange(n))
        return np.linalg.solve(np.append(1, r)[lags], -r)

    (signal,) = normal(4 * n)
    correlations = np.correlate(signal, signal, "full")[len(signal) - 1 :]
    return Problem([correlations[1 : n + 1] / correlations[0]], definition)


def gramschmidt(m: int, n: int) -> Problem:
    """The sizes are swapped: PolyBench has more columns than rows, so its last columns of Q are rounding errors."""

    def definition(a: Array) -> tuple[Array, Array]:
        q, r = np.linalg.qr(a)
        signs = np.sign(np.diag(r))
        return q * signs, r * signs[:, None]

    return Problem(normal((m, n)), definition)


def lu(n: int) -> Problem:
    def definition(a: Array) -> Array:
        factors = a.copy()
        for k in range(n):
            factors[k + 1 :, k] /= factors[k, k]
            factors[k + 1 :, k + 1 :] -= np.outer(factors[k + 1 :, k], factors[k, k + 1 :])
        return factors

    return Problem([_dominant(n)], definition)


def ludcmp(n: int) -> Problem:
    return Problem([_dominant(n), *normal(n)], np.linalg.solve)


def trisolv(n: int) -> Problem:
    return Problem([_dominant(n), *normal(n)], lambda lower, b: np.linalg.solve(np.tril(lower), b))


SOLVERS = (
    Case(cholesky, (7,), (400,), (2000,)),
    Case(durbin, (7,), (400,), (2000,)),
    Case(gramschmidt, (9, 6), (240, 200), (1200, 1000)),
    Case(lu, (7,), (400,), (2000,)),
    Case(ludcmp, (7,), (400,), (2000,)),
    Case(trisolv, (7,), (400,), (2000,)),
)
