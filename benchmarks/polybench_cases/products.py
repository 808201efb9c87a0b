"""The kernels that have no recurrence: statistics, the BLAS, and chains of products."""

import numpy as np

from polybench_cases.case import Array, Case, Problem, normal

ALPHA, BETA = 1.5, 1.2  # the kernels' defaults


def covariance(n: int, m: int) -> Problem:
    return Problem(normal((n, m)), lambda data: np.cov(data.T))


def correlation(n: int, m: int) -> Problem:
    return Problem(normal((n, m)), lambda data: np.corrcoef(data.T))


def gemm(m: int, n: int, k: int) -> Problem:
    return Problem(normal((m, k), (k, n), (m, n)), lambda a, b, c: ALPHA * a @ b + BETA * c)


def gemver(n: int) -> Problem:
    def definition(a: Array, u: Array, v: Array, y: Array, z: Array) -> tuple[Array, ...]:
        b = a + u.T @ v
        x = BETA * y @ b + z
        return b, x, ALPHA * b @ x

    return Problem(normal((n, n), (2, n), (2, n), n, n), definition)


def gesummv(n: int) -> Problem:
    return Problem(normal((n, n), (n, n), n), lambda a, b, x: (ALPHA * a + BETA * b) @ x)


def symm(m: int, n: int) -> Problem:
    return Problem(
        normal((m, m), (m, n), (m, n)), lambda a, b, c: ALPHA * (np.tril(a) + np.tril(a, -1).T) @ b + BETA * c
    )


def syrk(n: int, k: int) -> Problem:
    return Problem(normal((n, k), (n, n)), lambda a, c: np.tril(ALPHA * a @ a.T + BETA * c) + np.triu(c, 1))


def syr2k(n: int, k: int) -> Problem:
    arrays = normal((n, k), (n, k), (n, n))
    return Problem(arrays, lambda a, b, c: np.tril(ALPHA * (a @ b.T + b @ a.T) + BETA * c) + np.triu(c, 1))


def trmm(m: int, n: int) -> Problem:
    return Problem(normal((m, m), (m, n)), lambda a, b: ALPHA * (np.tril(a, -1) + np.eye(m)).T @ b)


def two_mm(m: int, j: int, k: int, n: int) -> Problem:
    return Problem(normal((m, k), (k, j), (j, n), (m, n)), lambda a, b, c, d: ALPHA * a @ b @ c + BETA * d)


def three_mm(m: int, j: int, k: int, n: int, inner: int) -> Problem:
    return Problem(normal((m, k), (k, j), (j, inner), (inner, n)), lambda a, b, c, d: a @ b @ c @ d)


def atax(m: int, n: int) -> Problem:
    return Problem(normal((m, n), n), lambda a, x: a.T @ (a @ x))


def bicg(m: int, n: int) -> Problem:
    return Problem(normal((m, n), n, m), lambda a, p, r: (a @ p, r @ a))


def doitgen(r: int, q: int, p: int) -> Problem:
    return Problem(normal((r, q, p), (p, p)), np.matmul)


def mvt(n: int) -> Problem:
    return Problem(normal((n, n), n, n, n, n), lambda a, x1, x2, y1, y2: (x1 + a @ y1, x2 + y2 @ a))


DATAMINING = (
    Case(covariance, (13, 7), (260, 240), (1400, 1200)),
    Case(correlation, (13, 7), (260, 240), (1400, 1200)),
)
BLAS = (
    Case(gemm, (5, 7, 9), (200, 220, 240), (1000, 1100, 1200)),
    Case(gemver, (7,), (400,), (2000,)),
    Case(gesummv, (7,), (250,), (1300,)),
    Case(symm, (7, 9), (200, 240), (1000, 1200)),
    Case(syrk, (9, 7), (240, 200), (1200, 1000)),
    Case(syr2k, (9, 7), (240, 200), (1200, 1000)),
    Case(trmm, (7, 9), (200, 240), (1000, 1200)),
)
KERNELS = (
    Case(two_mm, (5, 6, 7, 9), (180, 190, 210, 220), (800, 900, 1100, 1200)),
    Case(three_mm, (5, 6, 7, 9, 10), (180, 190, 200, 210, 220), (800, 900, 1000, 1100, 1200)),
    Case(atax, (7, 9), (390, 410), (1900, 2100)),
    Case(bicg, (9, 7), (410, 390), (2100, 1900)),
    Case(doitgen, (4, 3, 7), (50, 40, 60), (150, 140, 160)),
    Case(mvt, (7,), (400,), (2000,)),
)
