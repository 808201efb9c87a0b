"""The instructions that multiply and copy tiles, as tables. No pass names one: each asks for the property it needs.

A *unit* is a family of matmul instructions that the same threads issue and that share a fragment layout. It is the word
in `tensorize(...)`. An *instruction* is a unit with one type of operand. Shapes and types are those of the PTX ISA.
"""

from dataclasses import dataclass
from enum import StrEnum

from nautilus.lang.ir.dtypes import BF16, F8E4M3, F8E5M2, F16, F32, F64, I8, I32, U8, DType

WARP = 32  # threads
WARPGROUP = 4 * WARP
VECTOR_BYTES = 16  # the widest access of one thread
SECTOR_BYTES, LINE_BYTES = 32, 128  # what L2 moves at once; what L1 and shared memory serve in a cycle
MATRIX_ROWS = 8  # tensor cores read shared memory in matrices of so many rows, each one vector long
BANK_BYTES = 4  # the width of a bank of shared memory


class Via(StrEnum):
    """How a cache is copied."""

    LOAD = "load"  # by the threads, through registers
    ASYNC = "async"  # by cp.async, from global to shared memory
    TMA = "tma"  # by the tensor memory accelerator, a box at a time


ASYNC_BYTES = 4  # the narrowest cp.async
SWIZZLES = (128, 64, 32)  # bytes: the XOR patterns in shared memory that TMA and tensor cores know, the widest first


@dataclass(frozen=True)
class MatmulUnit:
    name: str  # also of the device function that issues it
    threads: int  # that issue one instruction together
    rows: int  # of one instruction
    most_columns: int  # likewise
    reads_shared: bool = False  # it reads operands in shared memory by descriptors; else threads load them first
    is_async: bool = False  # it runs in the background, and must be waited for

    @property
    def is_tensor_core(self) -> bool:
        return self.threads > 1

    @property
    def has_fixed_width(self) -> bool:
        """Whether it has one width only, so that a tile takes several instructions, which warps may share out."""
        return self.most_columns <= MmaInstruction.columns


FMA = MatmulUnit("fma", threads=1, rows=1, most_columns=1)  # ordinary instructions, for any type and reduction
MMA = MatmulUnit("mma", WARP, rows=16, most_columns=8)
WGMMA = MatmulUnit("wgmma", WARPGROUP, rows=64, most_columns=256, reads_shared=True, is_async=True)
UNITS = {unit.name: unit for unit in (FMA, MMA, WGMMA)}  # the slowest first
WIDEST_MATMUL = max(unit.most_columns for unit in UNITS.values())  # columns, and so of one tile of results


@dataclass(frozen=True)
class MmaInstruction:
    """One tensor-core instruction: accumulator += left * right."""

    unit: MatmulUnit
    operand: DType  # of both; f32 stands for TF32
    accumulator: DType
    ptx: str  # the operand's type there
    terms: int  # its K
    columns: int = 8  # its N is a multiple of this
    since: int = 80  # the first compute capability that has it
    can_transpose: bool = False  # otherwise an operand's terms must be neighbours in shared memory
    loses_bits: bool = False  # its sum keeps fewer bits than the accumulator's type

    @property
    def has_word_operands(self) -> bool:
        """Whether its operands are packed in words of 32 bits, as ldmatrix loads them. Wider ones are loaded singly."""
        return self.operand.bytes <= BANK_BYTES

    @property
    def slowness(self) -> float:
        """The time of one of its products, as a multiple of that of 16-bit operands."""
        return self.operand.bytes / F16.bytes * (1 if self.has_word_operands else 2)


MMA_INSTRUCTIONS = (
    MmaInstruction(MMA, F16, F32, "f16", terms=16, can_transpose=True),
    MmaInstruction(MMA, BF16, F32, "bf16", terms=16, can_transpose=True),
    MmaInstruction(MMA, F32, F32, "tf32", terms=8),
    MmaInstruction(MMA, F64, F64, "f64", terms=8, can_transpose=True),
    MmaInstruction(MMA, F8E4M3, F32, "e4m3", terms=32, since=89, loses_bits=True),
    MmaInstruction(MMA, F8E5M2, F32, "e5m2", terms=32, since=89, loses_bits=True),
    MmaInstruction(MMA, I8, I32, "s8", terms=32, columns=16),
    MmaInstruction(MMA, U8, I32, "u8", terms=32, columns=16),
    MmaInstruction(WGMMA, F16, F32, "f16", terms=16, can_transpose=True),
    MmaInstruction(WGMMA, BF16, F32, "bf16", terms=16, can_transpose=True),
    MmaInstruction(WGMMA, F32, F32, "tf32", terms=8),
    MmaInstruction(WGMMA, F8E4M3, F32, "e4m3", terms=32, loses_bits=True),
    MmaInstruction(WGMMA, F8E5M2, F32, "e5m2", terms=32, loses_bits=True),
    MmaInstruction(WGMMA, I8, I32, "s8", terms=32, columns=16),
    MmaInstruction(WGMMA, U8, I32, "u8", terms=32, columns=16),
)


def instruction_for(unit: MatmulUnit, operand: DType) -> MmaInstruction | None:
    """The table's row for a unit and a type of operand, whichever target has it."""
    return next((row for row in MMA_INSTRUCTIONS if (row.unit, row.operand) == (unit, operand)), None)
