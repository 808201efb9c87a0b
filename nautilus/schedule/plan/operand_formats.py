"""The types in which tensor cores take a matmul's operands."""

from collections.abc import Iterator
from dataclasses import dataclass

from nautilus.instructions import MatmulUnit, MmaInstruction
from nautilus.lang.ir.dtypes import BF16, F8E4M3, F8E5M2, F16, F32, I8, I32, U8, DType
from nautilus.lang.ir.expr import Const, Expr, Op, Read, select
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.computation import Stages
from nautilus.schedule.rewrite.value_ranges import holds_exactly

PIECES = 3  # of bf16 that add up to an f32: it has 8 bits, and f32 has 24
_BYTES = (I8, U8, F8E4M3, F8E5M2)


@dataclass(frozen=True)
class Format:
    """The instruction that serves a matmul, and how its operands are given to it."""

    instruction: MmaInstruction
    pieces: int = 1  # each operand is the sum of so many values of the instruction's type (split precision)
    is_right_whole: bool = False  # the right operand already has that type, and so is one piece

    @property
    def dtype(self) -> DType:
        return self.instruction.operand

    @property
    def is_promoted(self) -> bool:
        """Whether each chunk's sum is added to an ordinary accumulator, because tensor cores drop low bits."""
        return self.pieces > 1 or self.instruction.loses_bits


def in_bytes(operand: Expr, stages: Stages) -> Expr | None:
    """The same values in a type of one byte, if they come from one."""
    match operand:
        case Read() | Op("cast" | "edge", _) if operand.dtype in _BYTES:
            return operand if holds_exactly(operand.dtype, operand, stages) else None
        case Op("promote" | "cast", (inner,)) if operand.dtype in (BF16, I32):
            return in_bytes(inner, stages) if inner.dtype.is_float == operand.dtype.is_float else None
        case Op("select", (test, inner, Const(0))) if found := in_bytes(inner, stages):
            return select(test, found, Const(0, found.dtype))
    return None


def formats(unit: MatmulUnit, left: Expr, right: Expr, dtype: DType, problem: Problem, stages: Stages) -> list[Format]:
    """The ways in which the target's unit can take a term of this type, the fastest first."""
    if problem.algorithm.is_fallback:
        return []
    rows = (
        (problem.target.instruction_for(unit, x), n) for x, n in _operand_types(left, right, dtype, problem, stages)
    )
    found = [Format(row, pieces) for row, pieces in rows if row and row.accumulator == dtype.carrier]
    narrow = problem.target.instruction_for(unit, BF16)
    if narrow and dtype == F32 and _are_weights(left, stages) and in_bf16(right):
        # The pieces of a weight, which is at most 1, add up to it exactly. So no `math` need allow this.
        found.append(Format(narrow, PIECES, is_right_whole=True))
    return found


def in_bf16(operand: Expr) -> Expr | None:
    """The same values in bf16, if an operand only widens a read of that type."""
    match operand:
        case Read() if operand.dtype == BF16:
            return operand
        case Op("promote" | "cast", (inner,)) if operand.dtype == F32:
            return in_bf16(inner)
    return None


def _are_weights(operand: Expr, stages: Stages) -> bool:
    read = plain_read(operand)
    return read is not None and read.tensor in stages and stages[read.tensor].is_weights


def _operand_types(
    left: Expr, right: Expr, dtype: DType, problem: Problem, stages: Stages
) -> Iterator[tuple[DType, int]]:
    """The types that hold both operands as exactly as the language demands, each with its number of pieces."""
    a, b = in_bytes(left, stages), in_bytes(right, stages)
    if a and b and a.dtype == b.dtype:
        yield a.dtype, 1
    if dtype == F16 and not (_suits_f16(left, stages) and _suits_f16(right, stages)):
        yield F32, 1  # TF32 has the precision of f16, and the range of the f32 that a computed value is carried in
    elif dtype == F32 and problem.math == "split":
        yield BF16, PIECES
    elif dtype.bytes > 1 and (dtype != F32 or problem.math == "tf32"):
        yield dtype, 1


def _suits_f16(operand: Expr, stages: Stages) -> bool:
    return _are_weights(operand, stages) or holds_exactly(F16, operand, stages)


def plain_read(operand: Expr) -> Read | None:
    """The read behind an operand that only widens it or masks it with zeros; None for any other operand."""
    match operand:
        case Op("promote", (inner,)) | Op("select", (_, inner, Const(0))):
            return plain_read(inner)
    return operand if isinstance(operand, Read) else None
