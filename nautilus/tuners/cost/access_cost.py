"""Finds what one access of a step costs a warp, from the addresses of its 32 threads."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nautilus.codegen.ir.addresses import LONGEST_WINDOW, alignment, offset, window_pieces
from nautilus.codegen.ir.layout import coordinates
from nautilus.codegen.ir.tile import Digit, Step, Tile
from nautilus.instructions import BANK_BYTES, LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP
from nautilus.lang.arith.simplify import divisor_of, simplify
from nautilus.lang.ir.dtypes import BOOL, I64
from nautilus.lang.ir.expr import Const, Expr, Op, Read, Var, nodes, substitute
from nautilus.schedule.plan.plan import MemorySpace
from nautilus.tuners.cost.from_data import direct_variables

_LANES = np.arange(WARP)
_ELEMENTS = 3  # of a thread, whose addresses are found: its first, and the next along each of its last two digits
_APART = 9973  # stands for the distance between unrelated values, such as those that are read from data
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "not")},
    **{"min": np.minimum, "max": np.maximum, "abs": np.abs, "select": np.where},
    "bitxor": operator.xor,
    "wrapped": operator.pos,
    "floordiv": lambda a, b: a // np.maximum(b, 1),
    "mod": lambda a, b: a % np.maximum(b, 1),
}


@dataclass(frozen=True)
class AccessCost:
    instructions: float  # of one thread, each time that the step runs
    cycles: float  # that L1 or shared memory needs for one of them
    conflicts: float  # shared memory: passes over the banks, as a multiple of the fewest
    efficiency: float  # global memory: the share of the sectors' bytes that the instruction uses
    width: int  # bytes that one thread moves at a time


def _unrelated(operands: Sequence[Any]) -> Any:
    """Makes up values for what is read from data. They are far apart, but equal wherever the operands are equal."""
    if all(isinstance(operand, int) for operand in operands):
        return 0
    numbers: dict[tuple[int, ...], int] = {}
    points = zip(*(np.broadcast_to(operand, (_ELEMENTS, WARP)).ravel().tolist() for operand in operands), strict=True)
    return _APART * np.array([numbers.setdefault(point, len(numbers)) for point in points]).reshape(_ELEMENTS, WARP)


def _is_index_arithmetic(op: Op) -> bool:
    is_choice = op.name == "select" or op.dtype == BOOL
    return all(x.dtype in (I64, BOOL) for x in (op, *op.args)) and not (is_choice and op.tensors)


def _addresses(place: Expr, values: Mapping[str, Any], varying: set[str]) -> Any:
    """Evaluates an offset for each lane of a warp, at three of a thread's elements."""
    done: dict[Expr, Any] = {}
    for node in nodes(place):
        if isinstance(node, Const | Var):
            done[node] = node.value if isinstance(node, Const) else values.get(node.name, 1)
        elif isinstance(node, Op) and node.name in _OPERATIONS and _is_index_arithmetic(node):
            value = _OPERATIONS[node.name](*(done[arg] for arg in node.args))
            done[node] = 0 if isinstance(value, int) and abs(value) >= 2**63 else value  # NumPy would refuse it
        elif node.tensors:
            done[node] = _unrelated([done[arg] for arg in node.args])
        else:
            done[node] = _LANES * _APART if node.free & varying else 0
    return np.broadcast_to(done[place], (_ELEMENTS, WARP))


def _within_axes(access: Read, tile: Tile) -> list[Expr]:
    """An access's subscripts, with those from data kept inside their axes. A gather in a short row stays close."""
    subscripts = list(access.args)
    for at, extent in enumerate(tile.shape if tile.view else ()):
        if subscripts[at].tensors and not direct_variables(subscripts[at]) and isinstance(extent, Const):
            subscripts[at] %= extent
    return subscripts


def access_cost(access: Read, step: Step, tile: Tile, sizes: Mapping[str, int]) -> AccessCost:
    """Finds the cost of a read or a write: its vector width, and the sectors or banks that a warp touches."""
    layout, size = step.layout or (), tile.dtype.bytes
    own = [digit for digit in layout if not digit.lane and step.axes[digit.axis].name in access.free]
    values: dict[str, Any] = {**sizes, **{axis.name: np.zeros((_ELEMENTS, WARP), np.int64) for axis in step.axes}}
    for digit in (digit for digit in layout if digit.lane):
        values[step.axes[digit.axis].name] += _LANES // digit.lane % digit.extent * digit.scale
    for row, digit in zip((1, 2), reversed(own), strict=False):
        values[step.axes[digit.axis].name][row] += digit.scale
    varying = {step.axes[digit.axis].name for digit in layout if 0 < digit.lane < WARP}
    first, following, beyond = _addresses(offset(tile, _within_axes(access, tile)), values, varying).tolist()
    width, has_neighbours = 1, bool(own) and following[-1] == first[-1] + 1
    if has_neighbours:
        rows_adjoin = len(own) > 1 and beyond[-1] == first[-1] + own[-1].extent
        contiguous = own[-1].extent * (own[-2].extent if rows_adjoin else 1)
        width = math.gcd(contiguous, max(VECTOR_BYTES // size, 1), *(place - first[0] for place in first))
        if tile.view and contiguous == own[-1].extent:
            width = math.gcd(width, _alignment(access, step, tile, own[-1]))
    instructions, starts = math.prod(digit.extent for digit in own) / width, {place * size for place in first}
    if tile.view and has_neighbours:
        instructions = _window_accesses(access, step, tile, own) or instructions
    fewest = max(1.0, width * size / BANK_BYTES)  # cycles, for registers are filled 128 bytes at a time
    if tile.space == MemorySpace.GLOBAL:
        used = len(starts) * width * size / (SECTOR_BYTES * len({start // SECTOR_BYTES for start in starts}))
        lines = len({start // LINE_BYTES for start in starts})
        return AccessCost(instructions, max(fewest, lines), 1, min(used, 1), width * size)
    words = {start // BANK_BYTES + n for start in starts for n in range(int(fewest))}
    passes = max(Counter(word % WARP for word in words).values())
    filling = fewest / 2 if 2 * len(starts) <= WARP else fewest  # a broadcast fills two lanes at once
    return AccessCost(instructions, max(filling, passes), passes / math.ceil(len(words) / WARP), 1, width * size)


def _start_of_row(access: Read, step: Step, tile: Tile, row: Digit) -> Expr:
    """Where the neighbours begin that a thread has along a digit."""
    values, _ = coordinates(tuple(digit for digit in step.layout or () if digit != row), step.axes)
    return simplify(substitute(offset(tile, access.args), values))


def _alignment(access: Read, step: Step, tile: Tile, row: Digit) -> int:
    """The elements that divide the address of every such row."""
    return math.gcd(divisor_of(_start_of_row(access, step, tile, row)), max(alignment(tile) // tile.dtype.bytes, 1))


def _window_accesses(access: Read, step: Step, tile: Tile, own: Sequence[Digit]) -> float:
    """Counts a thread's accesses where it copies short rows whose ends are not aligned; 0 for any other step."""
    row = own[-1]
    if not step.via or access is step.target or row.extent > LONGEST_WINDOW or row.extent.bit_count() == 1:
        return 0
    pieces = window_pieces(_start_of_row(access, step, tile, row), row.extent, tile)
    return math.prod(digit.extent for digit in own[:-1]) * len(pieces)
