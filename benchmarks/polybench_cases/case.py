"""What a kernel of PolyBench is tried with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
SCALES = ("tiny", "medium", "large")  # the last two are PolyBench's own


@dataclass(frozen=True)
class Problem:
    """A kernel's arguments, and a function that gives its results, by another method where there is one."""

    arrays: Sequence[Array]
    definition: Callable[..., Any]
    steps: int | None = None


@dataclass(frozen=True)
class Case:
    """A kernel, which has the name of the function that makes its problem, and its sizes at each scale."""

    make: Callable[..., Problem]
    tiny: tuple[int, ...]
    medium: tuple[int, ...]
    large: tuple[int, ...]


def normal(*shapes: int | tuple[int, ...]) -> list[Array]:
    """Draws an array of each shape, the same in every run."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]
