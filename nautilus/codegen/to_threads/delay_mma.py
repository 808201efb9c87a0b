"""Lets each round of `mma.sync` run one round after the loads of its fragments, even across a loop's barrier.

After a barrier, every warp would wait for its first fragments while the tensor cores are idle. With the delay, it
multiplies the last fragments of the iteration before. The first round multiplies zeros, and one more follows the loop.
"""

from dataclasses import replace

from nautilus.codegen.ir.thread import (
    Address,
    Array,
    Block,
    Call,
    Declare,
    For,
    Function,
    Statement,
    Store,
    arrays_in,
    operands,
    statements,
    transform,
    with_arrays_renamed,
)
from nautilus.instructions import MMA, WARPGROUP
from nautilus.lang.ir.dtypes import U32
from nautilus.lang.ir.expr import Const, Expr, Read, Var, as_int
from nautilus.schedule.names import fresh

_LEAST_ITERATIONS = 8  # with fewer, the round of zeros costs more than the delay gains
_MOST_THREADS = 2 * WARPGROUP  # on a multiprocessor; more would have no registers for a second set of fragments
_WORD = Var("$word")


def delay_mma(function: Function) -> Function:
    """Delays the matmul of each long loop that has only one, if the kernel has registers to spare."""
    if function.threads * function.occupancy > _MOST_THREADS:
        return function
    arrays = dict(function.arrays)

    def rule(loop: Statement) -> list[Statement]:
        rounds = _rounds_to_delay(loop) if isinstance(loop, For) else None
        return _delayed(loop, rounds, arrays) if isinstance(loop, For) and rounds else [loop]

    body = transform(function.body, rule)
    if new := [array.size for name, array in arrays.items() if name not in function.arrays]:
        _, most = function.intervals.get(_WORD.name, (0, 0))
        intervals = {**function.intervals, _WORD.name: (0, max(most, *new))}
        return replace(function, body=body, arrays=arrays, intervals=intervals)
    return function


def _calls(block: Block, name: str) -> list[Call]:
    return [x for x in statements(block) if isinstance(x, Call) and x.function == name]


def _fragments(rounds: For) -> list[Array]:
    return [x.array for x in rounds.body if isinstance(x, Declare) and x.array.dtype == U32]


def _rounds_to_delay(loop: For) -> For | None:
    """Finds the rounds of a loop's only matmul, if they load both operands and nothing else uses their totals."""
    found = [x for x in loop.body if isinstance(x, For) and _calls(x.body, MMA.name)]
    is_short = (as_int(loop.stop) or _LEAST_ITERATIONS) < _LEAST_ITERATIONS
    if len(found) != 1 or loop.unroll or is_short or Call("sync") not in loop.body:
        return None
    rounds, multiply = found[0], found[0].body[-1:]
    loaded = {array.name for array in _fragments(rounds)}
    totals = arrays_in(multiply) - loaded
    own = {x.name for x in statements(multiply) if isinstance(x, For)}
    is_same_each_round = all(x.free <= own for y in statements(multiply) for x in operands(y) if isinstance(x, Expr))
    others = (*rounds.body[:-1], *(x for x in loop.body if x is not rounds))
    is_alone = len(totals) == 1 and totals.isdisjoint(arrays_in(others))
    return rounds if rounds.unroll and loaded and is_same_each_round and is_alone else None


def _each_word(array: Array, value: Expr) -> For:
    return For(_WORD.name, Const(array.size), (Store(Address(array.name, _WORD), value),), unroll=True)


def _delayed(loop: For, rounds: For, arrays: dict[str, Array]) -> list[Statement]:
    """The loop with its matmul delayed. Adds the arrays that hold the fragments of the round before to `arrays`."""
    held = {x.name: replace(x, name=fresh(f"{x.name}.before", arrays)) for x in _fragments(rounds)}
    arrays |= {array.name: array for array in held.values()}
    zeros: list[Statement] = []
    for array in held.values():
        zeros += [Declare(array), _each_word(array, Const(0, U32))]
    multiply = with_arrays_renamed(rounds.body[-1:], {name: array.name for name, array in held.items()})
    moves = (_each_word(array, Read(name, (_WORD,), U32)) for name, array in held.items())
    delayed = replace(rounds, body=(*rounds.body[:-1], *multiply, *moves))
    return [*zeros, replace(loop, body=tuple(delayed if x is rounds else x for x in loop.body)), *multiply]
