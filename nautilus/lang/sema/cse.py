"""Common subexpression elimination for reductions: one that is repeated inside a larger expression is computed once."""

from collections.abc import Sequence

from nautilus.lang.arith.dependences import in_cycles
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Reduction, Stage
from nautilus.lang.ir.expr import Expr, Read, Var, nodes, replace_reads, substitute


def share_reductions(stages: Sequence[Stage]) -> tuple[tuple[Stage, ...], tuple[tuple[str, str], ...]]:
    """Removes each lifted reduction that equals an earlier one. Those of cycles stay, as each has its own time.

    Returns the stages that are left, and the name of each removed stage with that of its replacement.
    """
    kept: list[Stage] = []
    seen: dict[object, tuple[str, list[int]]] = {}
    moved: dict[str, tuple[str, list[int]]] = {}
    recurrent = in_cycles(stages)

    def redirect(read: Read) -> Expr:
        name, order = moved.get(read.tensor, (read.tensor, range(len(read.args))))
        return Read(name, tuple(read.args[at] for at in order), read.dtype)

    def change(expr: Expr) -> Expr:
        return expr if expr.tensors.isdisjoint(moved) else replace_reads(expr, redirect)

    for stage in stages:
        stage = stage.mapped(change)
        if stage.reduction and not stage.rounded and stage.shape is None and stage.name not in recurrent:
            key, numbers = _unnamed(stage, stage.reduction)
            name, its_numbers = seen.setdefault(key, (stage.name, numbers))
            if name != stage.name and stage.host:
                moved[stage.name] = name, [numbers.index(number) for number in its_numbers]
                continue
        kept.append(stage)
    return tuple(kept), tuple((name, other) for name, (other, _) in moved.items())


def _unnamed(stage: Stage, reduction: Reduction) -> tuple[object, list[int]]:
    """Returns a key that is equal for stages that differ only in the names of indices, and the numbers of the axes.

    Indices are numbered in the order in which they are met.
    """
    own = [index.name for index in (*stage.axes, *reduction.ranges)]
    roots = stage.body, reduction.where, reduction.rank
    met = [node.name for node in nodes(*roots) if isinstance(node, Var) and node.name in own]
    numbers = {name: at for at, name in enumerate(dict.fromkeys([*met, *own]))}
    values = {name: Var(f".{at}") for name, at in numbers.items()}

    def plain(expr: Expr) -> Expr:
        return simplify(substitute(expr, values))

    axes = frozenset((numbers[axis.name], axis.lo, axis.hi) for axis in stage.axes)
    ranges = tuple((numbers[r.name], plain(r.lo), plain(r.hi)) for r in reduction.ranges)
    key = reduction.kind, stage.dtype, *map(plain, roots), axes, ranges
    return key, [numbers[axis.name] for axis in stage.axes]
