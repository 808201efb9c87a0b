"""The stages of a backward algorithm while it is derived, and the axes of each gradient."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from nautilus.lang.arith.dependences import in_cycles
from nautilus.lang.ir.algorithm import Algorithm, Range, Reduction, Stage
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import (
    ZERO,
    Expr,
    Read,
    Var,
    reads,
)


def _names_of_axes(algorithm: Algorithm) -> dict[str, list[str]]:
    """What to call the axes of each tensor's gradient: those of an input after the subscripts of its last reader.

    Gradients share loops by name. So inputs of one shape get the same names, but for those that one stage has together:
    as its axes, or among all its indices if it reads both inputs, as a matmul of square matrices does.
    """
    names = {tensor.name: ["abcdefgh"[n % 8] for n in range(len(tensor.shape))] for tensor in algorithm.inputs}
    for read in reads(*(stage.body for stage in algorithm.stages)):
        for n, subscript in enumerate(read.args if read.tensor in names else ()):
            if isinstance(subscript, Var) and subscript.name not in algorithm.dynamic:
                names[read.tensor][n] = subscript.name
    of_stages = {stage.name: [axis.name for axis in stage.axes] for stage in algorithm.stages}
    for earlier, later in combinations(algorithm.inputs, 2):
        together = [*of_stages.values()]
        for stage in algorithm.stages:
            if stage.reduction and {earlier.name, later.name} <= stage.body.tensors:
                together.append([index.name for index in (*stage.axes, *stage.reduction.ranges)])
        for n, pair in enumerate(zip(names[earlier.name], names[later.name], strict=False)):
            if earlier.shape == later.shape and not any({*pair} <= {*own} for own in together):
                names[later.name][n] = pair[0]
    return names | of_stages


def at_axes(axes: Iterable[Range]) -> tuple[Expr, ...]:
    """The subscripts that read a stage at its own axes."""
    return tuple(Var(axis.name) for axis in axes)


class StageTable:
    """The forward stages, and then the derived ones. Those have spaces in their names, so none clashes."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm, self.stages = algorithm, list(algorithm.stages)
        regions: dict[str, list[tuple[Expr, Expr]]] = {
            t.name: [(ZERO, extent) for extent in t.shape] for t in algorithm.inputs
        }
        regions |= {stage.name: [(axis.lo, axis.hi) for axis in stage.axes] for stage in algorithm.stages}
        names = _names_of_axes(algorithm)
        self.axes = {  # trailing spaces tell them from the indices of any stage, and from each other
            name: tuple(Range(names[name][n] + " " * (n + 1), *ends) for n, ends in enumerate(region))
            for name, region in regions.items()
        }
        self.totals: set[str] = set()  # the stages that are whole gradients
        self.recurrent = in_cycles(algorithm.stages)  # and then the gradients of those
        self.shapes: dict[str, tuple[Expr, ...]] = {}  # of those gradients, where they start at 0

    def announce(self, name: str, axes: tuple[Range, ...]) -> None:
        """Declares the gradient of a stage of a cycle, which may be read before it is added."""
        self.recurrent.add(name)
        self.totals.add(name)
        self.axes[name] = axes
        if all(axis.lo is ZERO for axis in axes):
            self.shapes[name] = tuple(axis.hi for axis in axes)

    def add(
        self, name: str, axes: Sequence[Range], dtype: DType, body: Expr, reduction: Reduction | None = None
    ) -> Read:
        """Adds a stage, and returns a read of it at its own axes."""
        self.stages.append(Stage(name, tuple(axes), dtype, body, reduction, shape=self.shapes.get(name)))
        return Read(name, at_axes(axes), dtype)
