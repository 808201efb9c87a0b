"""Long loops over global memory, shaped so that a thread has many loads in flight.

A mask that only the last iteration needs would put each load behind a branch. And NVRTC unrolls four iterations, which
cover the latency only if each loads a whole vector.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nautilus.codegen.ir.thread import Address, Call, For, Statement, nest, operands, statements
from nautilus.codegen.to_threads.frame import ThreadLoops
from nautilus.lang.ir.expr import TRUE, Const, Expr, as_int, reads

_LONG, _WORTH_PEELING = 12, 3  # iterations
_BYTES_IN_FLIGHT, _MOST_LOADS = 64, 16  # of a thread
USUAL_BATCH = 4  # iterations that NVRTC unrolls by itself


def streaming_nest(loops: Sequence[For], mask: Expr, body: Sequence[Statement], spread: ThreadLoops) -> list[Statement]:
    """Puts loops around a masked body, as `nest` does, and shapes one of them for loads from global memory.

    The innermost long loop is partly unrolled, and its last iteration is peeled if only that one needs the mask. With
    no long loop, the innermost masked one is peeled.
    """
    counts = [as_int(loop.stop) or 0 for loop in loops]
    long = [at for at, count in enumerate(counts) if count >= _LONG]
    masked = [at for at, count in enumerate(counts) if count >= _WORTH_PEELING and loops[at].name in mask.free]
    at = max(long or masked, default=None)
    if at is None or loops[at].unroll or not (sizes := _loads(body, spread)):
        return nest(loops, mask, body)
    count, outer, inner = as_int(loops[at].stop) or 0, loops[:at], loops[at + 1 :]
    inner_points = math.prod(as_int(loop.stop) or 1 for loop in inner)
    batch = min(_BYTES_IN_FLIGHT // (inner_points * sum(sizes)), _MOST_LOADS // (inner_points * len(sizes)))
    loop = replace(loops[at], batch=batch if long and batch > USUAL_BATCH else 0)
    early = (spread.ranges | {loop.name: (0, count - 2)}).simplify(mask)
    if loop.name not in mask.free or loop.name in early.free:
        return nest([*outer, loop, *inner], mask, body)
    main = nest([replace(loop, stop=Const(count - 1)), *inner], early, body)
    return nest(outer, TRUE, [*main, *nest([replace(loops[at], start=Const(count - 1)), *inner], mask, body)])


def _loads(body: Sequence[Statement], spread: ThreadLoops) -> list[int]:
    """The bytes of each load from global memory."""
    arrays, found = spread.frame.arrays, []
    for statement in statements(body):
        match statement:
            case Call("load_vector", (_, Address(name), *_), (int(width),)):
                widths = [(name, width)]
            case _:
                widths = [(read.tensor, 1) for x in operands(statement) if isinstance(x, Expr) for read in reads(x)]
        found += [width * arrays[name].dtype.bytes for name, width in widths if arrays[name].space == "global"]
    return found
