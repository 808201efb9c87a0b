"""Time stepping on grids."""

from collections.abc import Callable

import numpy as np

from polybench_cases.case import Array, Case, Problem, normal


def _sweeps(shape: tuple[int, ...], steps: int, own: float, each: float) -> Problem:
    """Steps that weigh each inner point by `own`, and each of its nearest neighbours by `each`."""

    def definition(start: Array) -> Array:
        u, inner = start.copy(), (slice(1, -1),) * start.ndim
        for _ in range(steps):
            around = sum(np.roll(u, shift, axis) for axis in range(u.ndim) for shift in (-1, 1))
            u[inner] = (own * u + each * around)[inner]
        return u

    return Problem(normal(shape), definition, steps)


def jacobi_1d(n: int, steps: int) -> Problem:
    return _sweeps((n,), steps, 1 / 3, 1 / 3)


def jacobi_2d(n: int, steps: int) -> Problem:
    return _sweeps((n, n), steps, 0.2, 0.2)


def heat_3d(n: int, steps: int) -> Problem:
    return _sweeps((n, n, n), steps, 0.25, 0.125)


def seidel_2d(n: int, steps: int) -> Problem:
    def definition(start: Array) -> Array:
        """Goes in place, row by row. The new values of a row solve a bidiagonal system."""
        u, solver = start.copy(), np.linalg.inv(9 * np.eye(n - 2) - np.eye(n - 2, k=-1))
        for _ in range(steps):
            for i in range(1, n - 1):
                known = np.convolve(u[i - 1] + u[i + 1], np.ones(3), "valid") + u[i, 1:-1] + u[i, 2:]
                known[0] += u[i, 0]
                u[i, 1:-1] = solver @ known
        return u

    return Problem(normal((n, n)), definition, steps)


def fdtd_2d(h: int, w: int, steps: int) -> Problem:
    def definition(*arrays: Array) -> tuple[Array, ...]:
        ex, ey, hz, source = (x.copy() for x in arrays)
        for value in source:
            ey[0] = value
            ey[1:] -= 0.5 * np.diff(hz, axis=0)
            ex[:, 1:] -= 0.5 * np.diff(hz, axis=1)
            hz[:-1, :-1] -= 0.7 * (np.diff(ex, axis=1)[:-1] + np.diff(ey, axis=0)[:, :-1])
        return ex, ey, hz

    return Problem(normal((h, w), (h, w), (h, w), steps), definition)


def adi(n: int, steps: int) -> Problem:
    def half_step(implicit: float, explicit: float) -> Callable[[Array], Array]:
        """Makes the half of a step that is implicit down the columns. It gives the inner points."""
        second_difference = np.eye(n - 2, k=-1) - 2 * np.eye(n - 2) + np.eye(n - 2, k=1)
        solver = np.linalg.inv(np.eye(n - 2) - implicit * second_difference)

        def run(u: Array) -> Array:
            known = u[1:-1, 1:-1] + explicit * np.diff(u[1:-1], 2, axis=1)
            known[0] += implicit
            known[-1] += implicit
            return np.asarray(solver @ known)

        return run

    def definition(start: Array) -> Array:
        u, rate = start.copy(), n * n / steps
        down, along = half_step(rate, rate / 2), half_step(rate / 2, rate)
        for _ in range(steps):
            half = np.pad(down(u), 1, constant_values=1)
            u[1:-1] = np.pad(along(half.T).T, ((0, 0), (1, 1)), constant_values=1)
        return u

    return Problem(normal((n, n)), definition, steps)


STENCILS = (
    Case(adi, (6, 3), (200, 100), (1000, 500)),
    Case(fdtd_2d, (6, 7, 4), (200, 240, 100), (1000, 1200, 500)),
    Case(heat_3d, (5, 3), (40, 200), (120, 1000)),
    Case(jacobi_1d, (9, 5), (400, 200), (2000, 1000)),
    Case(jacobi_2d, (7, 5), (250, 200), (1300, 1000)),
    Case(seidel_2d, (6, 3), (400, 100), (2000, 500)),
)
