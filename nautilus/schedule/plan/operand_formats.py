"""The types in which tensor cores take a product's operands."""

from dataclasses import dataclass

from nautilus.instructions import MMA
from nautilus.lang.ir.dtypes import BF16, F8E4M3, F8E5M2, F16, F32, I8, I32, U8, DType
from nautilus.lang.ir.expr import Const, Expr, Op, Read, select
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.computation import Stages
from nautilus.schedule.rewrite.value_ranges import holds_exactly

TERM_BYTES = 32  # of one row of an operand, in one instruction
PIECES = 3  # bf16 has 8 bits, and f32 has 24
_FP8 = (F8E4M3, F8E5M2)


@dataclass(frozen=True)
class Format:
    dtype: DType  # f32 stands for TF32
    pieces: int = 1  # each operand is the sum of so many values of that type

    @property
    def terms(self) -> int:
        """Of one instruction."""
        return TERM_BYTES // self.dtype.bytes

    @property
    def columns(self) -> int:
        """The width of an instruction is a multiple of this."""
        return 16 if self.dtype.is_integer else 8

    @property
    def can_transpose(self) -> bool:
        """Otherwise the terms must be neighbours in shared memory."""
        return self.dtype.bytes == 2

    @property
    def is_flushed(self) -> bool:
        """Tensor cores cut off bits as they add. Where that would show, each chunk's sum moves to an ordinary one."""
        return self.pieces > 1 or self.dtype in _FP8


def in_bytes(operand: Expr, stages: Stages) -> Expr | None:
    """The same values in a type of one byte, if they come from one."""
    match operand:
        case Read() | Op("cast" | "edge", _) if operand.dtype in (I8, U8, *_FP8):
            return operand if holds_exactly(operand.dtype, operand, stages) else None
        case Op("promote" | "cast", (inner,)) if operand.dtype in (BF16, I32) and (
            inner.dtype.is_float == operand.dtype.is_float
        ):
            return in_bytes(inner, stages)
        case Op("select", (test, inner, Const(0))) if found := in_bytes(inner, stages):
            return select(test, found, Const(0, found.dtype))
    return None


def formats(left: Expr, right: Expr, dtype: DType, problem: Problem, stages: Stages) -> list[Format]:
    """For a term of this type, the fastest first."""
    if problem.algorithm.is_fallback:
        return []
    found = []
    a, b = in_bytes(left, stages), in_bytes(right, stages)
    if (
        a
        and b
        and a.dtype == b.dtype
        and (problem.target.instruction_for(MMA, a.dtype) if a.dtype in _FP8 else dtype.carrier == I32)
    ):
        found.append(Format(a.dtype))
    if dtype == BF16:
        found.append(Format(BF16))
    if dtype == F16:  # TF32 has its precision, and the range of the f32 that a computed value is carried in
        found.append(Format(F16 if _suits_f16(left, stages) and _suits_f16(right, stages) else F32))
    if dtype == F32 and problem.math != "ieee":
        found.append(Format(BF16, PIECES) if problem.math == "split" else Format(F32))
    return found


def _suits_f16(operand: Expr, stages: Stages) -> bool:
    read = plain_read(operand)
    is_weights = read is not None and read.tensor in stages and stages[read.tensor].is_weights
    return is_weights or holds_exactly(F16, operand, stages)


def plain_read(operand: Expr) -> Read | None:
    """The read that an operand is, but for zeros in its place and a wider type."""
    match operand:
        case Op("promote", (inner,)) | Op("select", (_, inner, Const(0))):
            return plain_read(inner)
    return operand if isinstance(operand, Read) else None
