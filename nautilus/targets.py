"""Each GPU as data: its instructions, limits and rates.

Limits are from the CUDA C++ Programming Guide's table of compute capabilities. Rates are the datasheet's for the card
named, except Hopper's tensor and memory rates, which were measured. L2 rates are estimates, and so is the B200's tensor
rate, for its datasheet counts an instruction that is not used here. `Target.on` scales a row to the card at hand.
"""

import re
from dataclasses import dataclass, replace

from nautilus.errors import ArgumentError, suggest
from nautilus.instructions import FMA, MMA, UNITS, WGMMA, MatmulUnit, MmaInstruction, Via, instruction_for
from nautilus.lang.ir.dtypes import DType

_KB, _MB = 1 << 10, 1 << 20
SYSTEM_SHARED_BYTES = _KB  # that each resident block takes on top of its own
SCHEDULERS = 4  # of a multiprocessor; each has a quarter of its registers, and whole warps
LAUNCH = 2.5e-6  # seconds, that a kernel takes however little it does
REGISTER_STEP = 8  # a thread gets its registers so many at a time
# Blocks that a multiprocessor holds at once, and the compute capabilities that hold fewer.
_MOST_RESIDENT, _FEWER_RESIDENT = 32, {86: 16, 87: 16, 88: 16, 89: 24, 110: 24, 120: 24, 121: 24}


@dataclass(frozen=True)
class Card:
    """What the driver says of one GPU's speed. A figure that it does not know is 0."""

    name: str
    multiprocessors: int
    clock: float  # Hz, at most
    memory_peak: float  # bytes/s, from the memory's clock and the width of its bus
    l2_bytes: int


@dataclass(frozen=True)
class Target:
    name: str
    card: str  # whose rates these are
    instructions: frozenset[str]  # the names of its matmul units, and its ways to copy besides `load`
    multiprocessors: int
    shared_per_block: int  # bytes
    threads_per_multiprocessor: int
    clock: float  # Hz
    fma_rate: float  # FLOP/s in f32
    tensor_rate: float  # FLOP/s of its fastest unit on 16-bit operands, summed in f32
    memory_rate: float  # bytes/s
    l2_rate: float  # bytes/s
    l2_bytes: int
    threads_per_block: int = 1024
    registers_per_multiprocessor: int = 65536
    registers_per_thread: int = 255
    blocks_per_grid: int = 2**31 - 1
    blocks_per_cluster: int = 1
    older_unit_share: float = 1.0  # of `tensor_rate`, that its other tensor-core units reach
    memory_share: float = 1.0  # of the memory's peak, that `memory_rate` is

    def __repr__(self) -> str:
        """The fields in a text that is the same in every process, so that it can be part of a key."""
        return f"Target({vars(self) | {'instructions': sorted(self.instructions)}})"

    @property
    def capability(self) -> int:
        """The compute capability, without its point: 90 for sm_90a."""
        return int(self.name.removeprefix("sm_").removesuffix("a"))

    @property
    def shared_per_multiprocessor(self) -> int:
        return self.shared_per_block + SYSTEM_SHARED_BYTES

    @property
    def blocks_per_multiprocessor(self) -> int:
        return _FEWER_RESIDENT.get(self.capability, _MOST_RESIDENT)

    @property
    def units(self) -> list[MatmulUnit]:
        """Its matmul units, the slowest first."""
        return [unit for name, unit in UNITS.items() if name in self.instructions]

    def block_limits(self, threads: int, shared_bytes: int, registers: int = 0) -> dict[str, int]:
        """How many blocks each resource of a multiprocessor has room for. `registers` are those of one thread."""
        allotted = -(-max(registers, 1) // REGISTER_STEP) * REGISTER_STEP
        return {
            "threads": self.threads_per_multiprocessor // threads,
            "shared memory": self.shared_per_multiprocessor // (shared_bytes + SYSTEM_SHARED_BYTES),
            "registers": self.registers_per_multiprocessor // (threads * allotted),
            "the hardware": self.blocks_per_multiprocessor,
        }

    def on(self, card: Card) -> "Target":
        """The target with the rates of a card of its family, whose multiprocessors do the same in each cycle."""
        clock = card.clock or self.clock
        scale = card.multiprocessors * clock / (self.multiprocessors * self.clock)
        return replace(
            self,
            card=card.name,
            multiprocessors=card.multiprocessors,
            clock=clock,
            fma_rate=self.fma_rate * scale,
            tensor_rate=self.tensor_rate * scale,
            memory_rate=card.memory_peak * self.memory_share or self.memory_rate,
            l2_rate=self.l2_rate * scale,
            l2_bytes=card.l2_bytes or self.l2_bytes,
        )

    def rate_of(self, unit: MatmulUnit) -> float:
        """The FLOP/s of a tensor-core unit on 16-bit operands."""
        return self.tensor_rate * (1 if unit == self.units[-1] else self.older_unit_share)

    def best_rate(self, operand: DType) -> float | None:
        """The FLOP/s of the fastest tensor cores that take a type of operand, if any do. f32 stands for TF32."""
        rows = filter(None, (self.instruction_for(unit, operand) for unit in self.units))
        return max((self.rate_of(row.unit) / row.slowness for row in rows), default=None)

    def instruction_for(self, unit: MatmulUnit, operand: DType) -> MmaInstruction | None:
        """The unit's instruction for a type of operand, if this GPU has one."""
        found = instruction_for(unit, operand) if unit.name in self.instructions else None
        return found if found and found.since <= self.capability else None


_AMPERE = frozenset({FMA.name, MMA.name, Via.ASYNC.value})
_BLACKWELL = _AMPERE | {Via.TMA.value}
_HOPPER = _BLACKWELL | {WGMMA.name}

# fmt: off
_A100, _RTX_3090, _RTX_4090, _H100, _B200, _RTX_5090 = (Target(*row) for row in (
    #                                  SMs  shared     threads clock   fma       tensor    memory    L2      L2 size
    ("sm_80",  "A100",     _AMPERE,    108, 163 * _KB, 2048,   1.41e9, 19.5e12,  312e12,   1.555e12, 4e12,   40 * _MB),
    ("sm_86",  "RTX 3090", _AMPERE,    82,  99 * _KB,  1536,   1.70e9, 35.6e12,  71e12,    0.936e12, 2.2e12, 6 * _MB),
    ("sm_89",  "RTX 4090", _AMPERE,    128, 99 * _KB,  1536,   2.52e9, 82.6e12,  165e12,   1.008e12, 5e12,   72 * _MB),
    ("sm_90a", "H100",     _HOPPER,    132, 227 * _KB, 2048,   1.98e9, 67e12,    790e12,   3.0e12,   14e12,  50 * _MB),
    ("sm_100", "B200",     _BLACKWELL, 148, 227 * _KB, 2048,   1.97e9, 75e12,    550e12,   7.7e12,   16e12,  126 * _MB),
    ("sm_120", "RTX 5090", _BLACKWELL, 170, 99 * _KB,  1536,   2.41e9, 104.8e12, 209.5e12, 1.792e12, 7e12,   96 * _MB),
))
# fmt: on

TARGETS = {
    target.name: target
    for target in (
        _A100,
        _RTX_3090,
        replace(_RTX_3090, name="sm_87", shared_per_block=163 * _KB),
        replace(_RTX_3090, name="sm_88"),
        _RTX_4090,
        replace(_H100, blocks_per_cluster=8, older_unit_share=0.62, memory_share=0.895),
        replace(_B200, blocks_per_cluster=8),
        replace(_RTX_5090, blocks_per_cluster=8),
    )
}
DEFAULT_TARGET = TARGETS["sm_90a"]


def target_named(name: str) -> Target:
    """Finds a target. From sm_100 on, any compute capability is one: an unlisted one is like the last before it."""
    if found := TARGETS.get("sm_90a" if name == "sm_90" else name):
        return found
    if not (match := re.fullmatch(r"sm_([1-9][0-9]{2})", name)):
        cards = {x.card: x.name for x in reversed(TARGETS.values())}
        listed = ", ".join(f"{target} ({card})" for card, target in reversed(cards.items()))
        hint = suggest(name, TARGETS) if name.startswith("sm") else f"name a compute capability: {listed}"
        raise ArgumentError(f"there is no target {name!r}", hint=hint)
    older = [target for target in TARGETS.values() if target.capability < int(match[1])]
    return replace(max(older, key=lambda target: target.capability), name=name)
