"""A hash of what an algorithm means, for keys that outlive the process."""

import hashlib
from collections.abc import Iterable

from nautilus.lang.arith.overflow import unwrapped
from nautilus.lang.ir.algorithm import RANKED, Algorithm, Range
from nautilus.lang.ir.expr import Const, Expr, Op, Read, Var, nodes


def fingerprint(algorithm: Algorithm) -> str:
    """Returns a hash of the algorithm's meaning.

    Comments, layout, the file's name, helpers' names and unused stages do not change it. Names that a schedule can use
    do.
    """
    numbers: dict[Expr, int] = {}
    table: list[object] = []

    def refer(exprs: Iterable[Expr]) -> list[int]:
        roots = list(map(unwrapped, exprs))
        for node in nodes(*roots, enter=lambda node: node not in numbers):
            numbers[node] = len(numbers)
            table.append((type(node).__name__, _label(node), node.dtype, [numbers[arg] for arg in node.args]))
        return [numbers[root] for root in roots]

    def ranges(items: Iterable[Range]) -> object:
        return [(item.name, refer([item.lo, item.hi])) for item in items]

    tensors = [[(t.name, t.dtype, refer(t.shape)) for t in group] for group in (algorithm.inputs, algorithm.outputs)]
    stages = [
        (
            (stage.name, stage.dtype, stage.rounded, ranges(stage.axes), refer([stage.body, *(stage.shape or ())])),
            stage.reduction and (stage.reduction.kind, ranges(stage.reduction.ranges), refer([stage.reduction.where])),
        )
        for stage in algorithm.stages
    ]
    patches = [(patch.name, refer(patch.subscripts)) for patch in algorithm.patches]
    ranks = [refer([x.reduction.rank]) for x in algorithm.stages if x.reduction and x.reduction.kind in RANKED]
    meaning = algorithm.name, tensors, stages, refer(algorithm.scalars), algorithm.dynamic, table, *patches, *ranks
    return hashlib.sha256(ascii(meaning).encode()).hexdigest()[:32]


def _label(node: Expr) -> str:
    assert isinstance(node, Const | Var | Read | Op)
    return repr(node.value) if isinstance(node, Const) else node.tensor if isinstance(node, Read) else node.name
