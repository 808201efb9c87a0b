"""A Shuffle as one thread sees it: it takes a register from the lane that has its element."""

from nautilus.codegen.ir.layout import THREAD, thread_value, thread_variable
from nautilus.codegen.ir.thread import Statement, Store, nest
from nautilus.codegen.ir.tile import Shuffle, copied
from nautilus.codegen.passes.shuffles import is_within_warp
from nautilus.codegen.to_threads.frame import ThreadFrame, ThreadLoops
from nautilus.instructions import WARP
from nautilus.lang.ir.expr import Const, Expr, Op, Read, all_of, equal, select


def shuffle_tile(step: Shuffle, frame: ThreadFrame) -> list[Statement]:
    read = copied(step)
    if read is None:  # it lies wholly outside its tile, so the step that would use it never does
        return []
    tile, spread = frame.kernel.tiles[read.tensor], ThreadLoops(step, step.layout or (), frame)
    subscripts = spread.at(read).args
    lane: Expr = THREAD % WARP
    moves = []  # by how many lanes the element is away, along each digit
    for digit in (digit for digit in tile.layout or () if digit.lane and is_within_warp(digit, frame.threads)):
        lane += (subscripts[digit.axis] // digit.scale % digit.extent - thread_value(digit)) * digit.lane
        moves.append(spread.ranges.simplify(subscripts[digit.axis] // digit.scale - thread_variable(digit)))
    own = Read(tile.name, (spread.address(read).offset,), read.dtype)
    value: Expr = Op("shuffle", (own, spread.ranges.simplify(lane), Const(WARP)), read.dtype)
    if all(move.free <= {loop.name for loop in spread.loops} for move in moves):  # the same in all lanes
        value = select(all_of(equal(move, 0) for move in moves), own, value)
    return nest(spread.loops, spread.at(step.mask), [Store(spread.address(step.target), value)])
