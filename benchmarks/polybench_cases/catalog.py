"""All the kernels, by category and by name, and how far a result is from its definition."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import nautilus
from polybench_cases import medley, products, solvers, stencils
from polybench_cases.case import Problem

FOLDER = Path(__file__).resolve().parents[2] / "examples" / "polybench"
CATEGORIES = {
    "datamining": products.DATAMINING,
    "blas": products.BLAS,
    "kernels": products.KERNELS,
    "solvers": solvers.SOLVERS,
    "medley": medley.MEDLEY,
    "stencils": stencils.STENCILS,
}
CASES = {case.make.__name__: case for cases in CATEGORIES.values() for case in cases}
CATEGORY_OF = {case.make.__name__: category for category, cases in CATEGORIES.items() for case in cases}
#: Of `error`. They are wide enough for hundreds of steps, each of which rounds.
TOLERANCES = {"float64": 1e-9, "float32": 2e-3}


def prepared(name: str, scale: str, dtype: str = "float64", device: Any = "auto") -> tuple[nautilus.Kernel, Problem]:
    """Loads a kernel, and makes its problem at one of the `SCALES`, with floats of this type."""
    problem = CASES[name].make(*getattr(CASES[name], scale))
    kernel = nautilus.load(FOLDER / f"{CATEGORY_OF[name]}.nau", name, device=device)
    arrays = [x.astype(dtype) if x.dtype.kind == "f" else x for x in problem.arrays]
    return kernel.given(steps=problem.steps) if problem.steps else kernel, replace(problem, arrays=arrays)


def error(found: Sequence[Any], problem: Problem) -> float:
    """The largest error of an element, over its own size plus its result's root mean square. NaN counts as infinite."""
    wanted = problem.definition(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in problem.arrays))
    errors = []
    for got, want in zip(found, wanted if isinstance(wanted, tuple) else (wanted,), strict=True):
        typical = np.sqrt(np.mean(np.square(want, dtype=np.float64)))
        errors.append(np.max(np.abs(got - want) / (np.abs(want) + typical)) if got.shape == want.shape else np.inf)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())
