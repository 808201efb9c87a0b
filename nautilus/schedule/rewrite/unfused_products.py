"""Keeps the terms of a minimum or a maximum the same wherever they are computed again.

NVRTC fuses `x * s - top` into one instruction, which does not round the product. For the largest term that is then not
0 but a rounding error, and for large terms its exponential is infinite. So such products are rounded on their own.
"""

from collections.abc import Iterator
from dataclasses import replace

from nautilus.lang.ir.builtins import COMPARISONS
from nautilus.lang.ir.expr import Expr, Op, Read, nodes, rebuild
from nautilus.schedule.rewrite.computation import Computation, Stages
from nautilus.schedule.rewrite.online_reduce import RUNNING

_SUMS = ("add", "sub", "neg", "promote", "select", RUNNING)  # a product can be fused into a sum through these
_CANCELLING = ("sub", *COMPARISONS.values())


def round_extreme_terms(stages: Stages) -> dict[str, Computation]:
    """Uses `rounded_mul` for each product in a term that is compared with its extreme, or has that subtracted."""
    pending, followed = list(_operands_beside_extremes(stages)), set[str]()
    products: dict[str, set[Expr]] = {}
    while pending:
        name, root = pending.pop()
        for part in _summands(root):
            if isinstance(part, Op) and part.name == "mul":
                products.setdefault(name, set()).add(part)
            elif isinstance(part, Read) and part.tensor in stages and part.tensor not in followed:
                followed.add(part.tensor)
                source = stages[part.tensor]
                is_sum = source.reduction and not _is_extreme(source)
                pending.append((source.name, source.reduction.finish if source.reduction and is_sum else source.value))
    return {name: _rounded(stage, products[name]) if name in products else stage for name, stage in stages.items()}


def _is_extreme(stage: Computation | None) -> bool:
    return bool(stage and stage.reduction and stage.reduction.combine in ("min", "max") and stage.value.dtype.is_float)


def _operands_beside_extremes(stages: Stages) -> Iterator[tuple[str, Expr]]:
    """Both sides of each difference and comparison that has an extreme on one of them."""
    extremes = {name for name, stage in stages.items() if _is_extreme(stage)}
    for name, stage in stages.items():
        for node in nodes(*stage.inner, enter=lambda node: not node.tensors.isdisjoint(extremes)):
            parts = _summands(*node.args) if isinstance(node, Op) and node.name in _CANCELLING else ()
            if any(isinstance(part, Read) and part.tensor in extremes for part in parts):
                yield from ((name, side) for side in node.args)


def _summands(*roots: Expr) -> list[Expr]:
    def is_sum(node: Expr) -> bool:
        return isinstance(node, Op) and node.name in _SUMS and node.dtype.is_float

    parts = [*roots, *(arg for node in nodes(*roots, enter=is_sum) for arg in node.args)]
    return [part for part in parts if part.dtype.is_float and not is_sum(part)]


def _rounded(stage: Computation, products: set[Expr]) -> Computation:
    def change(root: Expr) -> Expr:
        return rebuild(root, lambda old, new: Op("rounded_mul", new.args, new.dtype) if old in products else new)

    reduction = stage.reduction and replace(
        stage.reduction, where=change(stage.reduction.where), finish=change(stage.reduction.finish)
    )
    return replace(stage, value=change(stage.value), reduction=reduction)
