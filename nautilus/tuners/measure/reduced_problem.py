"""Makes a smaller copy of a problem, which the emulator runs in seconds."""

import math
from collections.abc import Callable, Mapping

from nautilus.errors import NautilusError
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import Const, as_int, nodes
from nautilus.schedule.problem import Problem, View
from nautilus.tuners.measure.inputs import shape_of

Resize = Callable[[Mapping[str, int]], Algorithm]

_WORK = 1e8  # operations that the emulator and the reference finish in a few seconds
# Each phase halves the sizes that lie between twice its floor and its ceiling. They keep their remainders by its grain.
_PHASES = (  # grain, floor, ceiling
    (128, 256, math.inf),  # long axes, down to a few tiles
    (1, 2, 64),  # short axes, such as batches
    (16, 32, math.inf),  # long axes again
)


def work(algorithm: Algorithm) -> float:
    """Roughly counts the scalar operations of an algorithm with no dynamic sizes."""
    total = 0.0
    for stage in algorithm.stages:
        inner = stage.reduction.hull or stage.reduction.ranges if stage.reduction else ()
        ends = [(as_int(span.lo), as_int(span.hi)) for span in (*stage.axes, *inner)]
        points = math.prod(max(0, hi - lo) for lo, hi in ends if lo is not None and hi is not None)
        total += float(points) * sum(1 for node in nodes(stage.body) if node.args and node.dtype.name != "i64")
    return total


def reduce_sizes(static: Algorithm, resize: Resize, most: float = _WORK) -> tuple[Algorithm, dict[str, int]]:
    """Halves sizes until the work is small. Returns the smaller algorithm, and the sizes that changed.

    A size keeps its remainder, and so its partial tiles and the alignment of its rows. A step that breaks the algorithm
    is passed over.
    """
    sizes, algorithm = dict(static.constants), static
    for grain, floor, ceiling in _PHASES:
        stuck: set[str] = set()
        while work(algorithm) > most:
            movable = [name for name, size in sizes.items() if 2 * floor <= size <= ceiling and name not in stuck]
            if not movable:
                break
            name = max(movable, key=sizes.__getitem__)
            smaller = {**sizes, name: sizes[name] // grain // 2 * grain + sizes[name] % grain}
            try:
                algorithm, sizes = resize(smaller), smaller
                stuck.clear()
            except NautilusError:
                stuck.add(name)
    return algorithm, {name: size for name, size in sizes.items() if (name, size) not in static.constants}


def reduced_problem(problem: Problem, small: Algorithm, sizes: Mapping[str, int]) -> Problem:
    """Returns the problem for a smaller algorithm: dense arrays, with the original's order of axes and its alignment.

    `sizes` are the values of the original's dynamic sizes.
    """
    views = {}
    for tensor in (*small.inputs, *small.outputs):
        view, shape = problem.views[tensor.name], shape_of(tensor)
        steps = [abs(evaluate(stride, sizes)) for stride in view.strides]
        strides, step = [0] * len(shape), 1
        for axis in sorted(range(len(shape)), key=lambda axis: (steps[axis], -axis)):
            strides[axis], step = step, step * shape[axis]
        views[tensor.name] = View(tuple(map(Const, strides)), view.alignment)
    return Problem(small, views, problem.target, problem.math, deterministic=problem.deterministic)
