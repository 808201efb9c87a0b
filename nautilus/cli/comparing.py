"""Compares the outputs of `nautilus run` with the reference, in bounded time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nautilus.lang.compare import Comparison, compare
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.tuners.measure.inputs import Array, sample_points
from nautilus.tuners.measure.reduced_problem import work
from nautilus.tuners.measure.sampled_check import Oracle

_WHOLE = 2e9  # operations; beyond them the reference is computed only at some points
_POINTS = 1024
_REFERENCE_SECONDS = 60.0  # for the points of one output


def compared_in_time(
    algorithm: Algorithm,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    scalars: Mapping[str, Any],
    math: str,
    rng: np.random.Generator,
) -> dict[str, Comparison]:
    """A comparison for each output of which the reference could compute all or some elements."""
    if work(algorithm) <= _WHOLE:
        return {comparison.output: comparison for comparison in compare(algorithm, inputs, outputs, scalars, math)}
    oracle, found = Oracle(algorithm, inputs, scalars, math, _REFERENCE_SECONDS), {}
    for name, output in outputs.items():
        points = sample_points(output.shape, _POINTS, rng)
        if len(points) and (comparison := oracle.compare(name, points, output[tuple(points.T)].reshape(-1))):
            found[name] = comparison
    return found
