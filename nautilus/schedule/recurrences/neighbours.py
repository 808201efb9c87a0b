"""Which neighbour a subscript of a stencil reads: one at a fixed offset, or another near the ends of the axis."""

from dataclasses import dataclass

from nautilus.lang.arith.simplify import Ranges, evaluate
from nautilus.lang.ir.expr import Expr, Var, as_int
from nautilus.lang.ir.printer import print_expr
from nautilus.schedule.recurrences.forms import Obstacle

FARTHEST = 8  # elements


@dataclass(frozen=True)
class Neighbour:
    offset: int
    exceptions: tuple[tuple[int, int], ...]  # indices that have another offset, as under `edge` or `mirror`
    wraps: bool  # it goes round from one end of the axis to the other

    @property
    def offsets(self) -> list[int]:
        return [self.offset, *(offset for _, offset in self.exceptions)]


def neighbour(subscript: Expr, index: str, length: int) -> Neighbour:
    """Describes a subscript along an axis of this length, or raises an Obstacle."""
    inside = Ranges() | {index: (FARTHEST, length - FARTHEST - 1)}
    usual = as_int(inside.simplify(subscript - Var(index))) if length > 4 * FARTHEST else None
    if usual is not None and not subscript.tensors and subscript.free == {index}:
        ends = (*range(FARTHEST), *range(length - FARTHEST, length))
        others = {at: offset for at in ends if (offset := evaluate(subscript, {index: at}) - at) != usual}
        exceptions = tuple((at, offset) for at, offset in others.items() if (offset - usual) % length)
        found = Neighbour(usual, exceptions, len(exceptions) < len(others))
        if max(map(abs, found.offsets)) <= FARTHEST:
            return found
    raise Obstacle(f"{print_expr(subscript)} is no near neighbour of {index}, on an axis of over {4 * FARTHEST}")
