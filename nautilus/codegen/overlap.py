"""Lets each kernel start while the one before it ends (programmatic dependent launch).

A kernel sets up its barriers and asks for its tensor maps. Then all its threads wait until the kernel before it has
ended, and only after that do they touch global memory, or let the next kernel start. So:

- A kernel that has ended has waited, and all before it have ended too. No analysis of dependences is needed, and
  workspaces, updates and other libraries' kernels need no care.
- At most one kernel waits at a time. It starts once every block of the one before has started, so it keeps none out.

A kernel that is one long wave of blocks is not started early, and does not start the next one early. The blocks of
either would crowd onto the multiprocessors that have room first, which costs more than the early start saves.
"""

import math
from dataclasses import replace

from nautilus.codegen.ir.thread import (
    Block,
    Call,
    For,
    Function,
    If,
    Name,
    Statement,
    arrays_in,
    transform,
    when,
)
from nautilus.codegen.module import TensorMap
from nautilus.codegen.to_tiles.fallback import FLAG
from nautilus.instructions import WARP
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Op, as_int, equal
from nautilus.schedule.recurrences.forms import Barrier
from nautilus.targets import SCHEDULERS, Target

_WAIT = "await_earlier_kernels"
_NO_BLOCKS = 0  # signal the next kernel, in one that overlaps neither of its neighbours
_LONG = 1 << 16  # statements that a scheduler issues, which take tens of microseconds


def with_wait(function: Function, target: Target) -> Function:
    """The kernel with a wait for the one before it, just ahead of its first statement that uses global memory."""
    maps = [name for name, argument in function.parameters if isinstance(argument, TensorMap)]
    in_memory = {*maps, *(name for name, array in function.arrays.items() if array.space in ("global", "spilled"))}
    body = transform(function.body, lambda x: [] if isinstance(x, Call) and x.function == "tma_prefetch" else [x])
    first = next((at for at, statement in enumerate(body) if in_memory & arrays_in([statement])), len(body))
    fetches = [Call("tma_prefetch", (Name(name),)) for name in maps]
    early = when(equal(Op("threadIdx.x", (), I64), 0), *fetches)
    signalling = _NO_BLOCKS if _is_one_long_wave(function, target) else _resident_blocks(function, target)
    wait = Call(_WAIT, parameters=(signalling,))
    return replace(function, body=(*early, *body[:first], wait, *body[first:]))


def starts_early(function: Function) -> bool:
    """Whether a kernel is launched while the one before it ends. One that is not finds its wait already over."""
    waits = (x for x in function.body if isinstance(x, Call) and x.function == _WAIT)
    return function.barrier != Barrier.GRID and any(wait.parameters != (_NO_BLOCKS,) for wait in waits)


def _resident_blocks(function: Function, target: Target) -> int:
    """How many of a kernel's blocks the GPU holds at once, unless they take too many registers."""
    return target.multiprocessors * max(min(target.block_limits(function.threads, function.shared_bytes).values()), 1)


def _is_one_long_wave(function: Function, target: Target) -> bool:
    """Whether a long kernel leaves each multiprocessor room for more blocks than its even share."""
    if FLAG in function.arrays and FLAG not in function.written:  # a fallback, which nearly always ends at once
        return False
    share = math.ceil((as_int(function.blocks) or 0) / target.multiprocessors)
    has_room = share * target.multiprocessors < _resident_blocks(function, target)
    return has_room and math.ceil(share * function.threads / WARP / SCHEDULERS) * _executed(function.body) >= _LONG


def _executed(body: Block) -> int:
    """Counts the statements that a thread executes, with one iteration for each loop of unknown length."""

    def count(statement: Statement) -> int:
        if isinstance(statement, For):
            return _iterations(statement) * _executed(statement.body)
        return max(_executed(statement.body), _executed(statement.otherwise)) if isinstance(statement, If) else 1

    return sum(map(count, body))


def _iterations(loop: For) -> int:
    """Counts a loop's iterations; 1 if its end or its step is not known. A start that is not known counts as 0."""
    stop, step = as_int(loop.stop), as_int(loop.step)
    return math.ceil((stop - (as_int(loop.start) or 0)) / step) if stop and step else 1
