"""`repack`: copies a tensor to or from a workspace whose layout suits an instruction."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import ceil_div, simplify
from nautilus.lang.ir.dtypes import BF16, F32
from nautilus.lang.ir.expr import Expr, Op, as_int, nodes
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.plan.operand_formats import PIECES, plain_read
from nautilus.schedule.plan.plan import Buffer, Member
from nautilus.schedule.problem import DYNAMIC_STRIDE, Problem, View
from nautilus.schedule.rewrite.computation import Computation
from nautilus.schedule.schedule import integer, option, subject

_LINE, _SECTOR = 128, 32  # bytes; long rows start at a line, and short ones at a sector
_LONG_ROW = 8 * _LINE  # bytes, from which on padding to a line adds at most an eighth


def memory_order(buffer: Buffer) -> list[int]:
    """A buffer's axes, slowest first."""
    steps = [abs(DYNAMIC_STRIDE if (step := as_int(stride)) is None else step) for stride in buffer.view.strides]
    return sorted(range(len(steps)), key=lambda axis: (-steps[axis], axis))


def repacked(buffer: Buffer, directive: Directive, problem: Problem) -> Buffer:
    """The workspace that a `repack` puts in a buffer's place: the named axis is contiguous, and rows are padded."""
    constants, (value,), name = dict(problem.algorithm.constants), directive.args, subject(directive)
    fast, rank = integer(value, constants), len(buffer.axes)
    if not 0 <= fast < rank:
        hint = f"its axes count from 0 to {rank - 1}" if rank else None
        raise ScheduleError(f"{name} has no axis {fast}", value.span, hint)
    pieces = integer(asked, constants) if (asked := option(directive, "pieces")) else 1
    is_input = any(tensor.name == name for tensor in problem.algorithm.inputs)
    if asked and pieces != 1 and not (pieces == PIECES and is_input and buffer.dtype == F32):
        raise ScheduleError(f"{name} cannot have {pieces} pieces", asked.span, f"an f32 input can have {PIECES}")
    dtype, shape = BF16 if pieces > 1 else buffer.dtype, list(buffer.shape)
    length = as_int(shape[fast])
    unit = (_SECTOR if length is not None and length * dtype.bytes < _LONG_ROW else _LINE) // dtype.bytes
    shape[fast] = simplify(ceil_div(shape[fast], unit) * unit)
    order = [*(axis for axis in memory_order(buffer) if axis != fast), fast]
    strides: dict[int, Expr] = dict(zip(order, View.dense(tuple(shape[axis] for axis in order)).strides, strict=True))
    view = View(tuple(strides[axis] for axis in range(rank)))
    return replace(
        buffer, name=f"{name}.repacked", dtype=dtype, view=view, padded=tuple(shape), pieces=pieces, of=buffer
    )


def check_repack(directive: Directive, buffer: Buffer, members: Mapping[str, Member]) -> None:
    name = subject(directive)
    for reader in (reader for reader in members.values() if name in reader.stage.tensors):
        if name in members:
            raise ScheduleError(f"{name} cannot be repacked: {reader.name} reads it", directive.span, "remove repack")
        if buffer.pieces > 1 and not _takes_in_pieces(reader, name):
            message = f"{name} cannot be repacked in pieces: {reader.name} needs it whole"
            hint = 'pieces serve only plain operands of tensorize(mma) or tensorize(wgmma), with math "split"'
            raise ScheduleError(message, directive.span, hint)


def _takes_in_pieces(reader: Member, name: str) -> bool:
    matmul, stage = reader.matmul, reader.stage
    if matmul is None or matmul.format.pieces == 1:
        return False
    return only_as_operand(name, stage, matmul.sides)


def only_as_operand(name: str, stage: Computation, sides: Iterable[Expr]) -> bool:
    """Whether a product reads a tensor only as a whole operand."""
    others = [*stage.late, *stage.inner[1:]]
    for side in sides:
        read = plain_read(side)
        tests = [node.args[0] for node in nodes(side) if isinstance(node, Op) and node.name == "select"]
        others += [*read.args, *tests] if read else [side]
    return not any(name in expr.tensors for expr in others)
