"""A partitioned graph at known sizes: its steps, the arrays that each takes, and how long each array lives."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from nautilus.codegen.lifetimes import lifetimes
from nautilus.frontends.compile.execution import BoundStep, SlotView, ViewAt
from nautilus.frontends.compile.memory import Ints, span_of
from nautilus.frontends.compile.partition import Piece
from nautilus.frontends.compile.strides import StridedPlace
from nautilus.frontends.graph.symbolic import value_of
from nautilus.instructions import VECTOR_BYTES


@dataclass(frozen=True)
class ArraySlot:
    """The array of a tensor."""

    number: int
    strides: Ints
    bytes: int
    is_argument: bool  # the caller passes it, and so it may have other strides

    @staticmethod
    def of(number: int, whole: StridedPlace, is_argument: bool, sizes: Mapping[str, int]) -> "ArraySlot":
        shape, strides, _ = view_at(whole, sizes)
        return ArraySlot(number, strides, span_of(shape, strides) * whole.root.dtype.bytes, is_argument)


def view_at(place: StridedPlace, sizes: Mapping[str, int]) -> ViewAt:
    """A place in numbers."""
    shape, strides = (tuple(value_of(size, sizes) for size in group) for group in (place.shape, place.strides))
    return shape, strides, 0 if 0 in shape else value_of(place.offset, sizes)


def call_key(piece: Piece, views: Sequence[ViewAt]) -> Hashable:
    """A key that is equal for calls that run the same code: the def, and the strides and alignment of its arrays."""
    return piece.name, *((strides, offset % VECTOR_BYTES) for _, strides, offset in views)


def last_uses(steps: Sequence[BoundStep], outputs: Sequence[SlotView]) -> list[tuple[int, ...]]:
    """For each step, the slots that are dead after it."""
    uses = [*(step.slots for step in steps), {slot for slot, _ in outputs}]
    dead: list[list[int]] = [[] for _ in uses]
    for slot, lifetime in lifetimes([frozenset(map(str, slots)) for slots in uses]).items():
        dead[lifetime.last].append(int(slot))
    return [tuple(slots) for slots in dead[:-1]]
