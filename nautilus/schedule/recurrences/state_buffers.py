"""The memory behind the inputs and outputs that stand for state buffers."""

from collections.abc import Iterator, Mapping

from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Algorithm, Range
from nautilus.lang.ir.expr import ZERO
from nautilus.schedule.problem import View
from nautilus.schedule.recurrences.editing import with_item
from nautilus.schedule.recurrences.forms import StateBuffer, step_loops


def _buffers(algorithm: Algorithm) -> Iterator[StateBuffer]:
    return (buffer for loop in step_loops(algorithm) for buffer in loop.buffers)


def with_state_views(views: Mapping[str, View], algorithm: Algorithm) -> dict[str, View]:
    """Adds the view of each. In a workspace, the elements of one step lie together."""
    found = dict(views)
    for buffer in _buffers(algorithm):
        shape, time = buffer.memory.shape, buffer.time
        outer, *inner = View.dense((shape[time], *shape[:time], *shape[time + 1 :])).strides
        view = views.get(buffer.memory.name) or View((*inner[:time], outer, *inner[time:]))
        found |= dict.fromkeys((buffer.inside, buffer.after, *dict(buffer.writers)), view)
    return found


def state_windows(algorithm: Algorithm) -> Iterator[tuple[str, str, tuple[Range, ...]]]:
    """Yields each with the name of its memory, and the subscripts that this has for it.

    A writer has only the subscript 0 along time. So its axis there starts as far below 0 as puts that at its slice.
    """
    for buffer in _buffers(algorithm):
        whole = tuple(Range("", ZERO, length) for length in buffer.memory.shape)
        yield from ((name, buffer.memory.name, whole) for name in (buffer.inside, buffer.after))
        for name, number in buffer.writers:
            shifted = Range("", simplify(ZERO - number), simplify(buffer.axes[buffer.time].hi - number))
            yield name, buffer.memory.name, with_item(buffer.axes, buffer.time, shifted)
