"""Each GPU as data.

Limits are from the CUDA C++ Programming Guide's table of compute capabilities. Rates are the datasheet's for the card
named, except Hopper's tensor and memory rates, which were measured. L2 rates are estimates, and so is the B200's tensor
rate, for its datasheet counts an instruction that is not used here.
"""

import re
from dataclasses import dataclass, replace

from nautilus.errors import ArgumentError, suggest

WARP = 32
WARPGROUP = 4 * WARP
VECTOR_BYTES = 16  # the widest access of one thread


@dataclass(frozen=True)
class Target:
    name: str
    card: str  # whose rates these are
    instructions: frozenset[str]  # of fma, mma, wgmma, async, tma
    multiprocessors: int
    shared_per_block: int  # bytes
    threads_per_multiprocessor: int
    clock: float  # Hz
    fma_rate: float  # FLOP/s in f32
    tensor_rate: float  # FLOP/s on 16-bit operands, summed in f32
    memory_rate: float  # bytes/s
    l2_rate: float  # bytes/s
    l2_bytes: int
    threads_per_block: int = 1024
    registers_per_multiprocessor: int = 65536
    registers_per_thread: int = 255
    blocks_per_grid: int = 2**31 - 1
    blocks_per_cluster: int = 1
    has_fp8: bool = False  # on its tensor cores

    def __repr__(self) -> str:
        """The same in every process, so that it can be part of a key."""
        return f"Target({vars(self) | {'instructions': sorted(self.instructions)}})"

    @property
    def capability(self) -> int:
        """The compute capability, without its point: 90 for sm_90a."""
        return int(self.name.removeprefix("sm_").removesuffix("a"))

    @property
    def shared_per_multiprocessor(self) -> int:
        """Each resident block also takes 1 KB for the system."""
        return self.shared_per_block + 1024


_AMPERE = frozenset({"fma", "mma", "async"})
_HOPPER = _AMPERE | {"wgmma", "tma"}
_KB, _MB = 1 << 10, 1 << 20
_SM_86 = Target("sm_86", "RTX 3090", _AMPERE, 82, 99 * _KB, 1536, 1.70e9, 35.6e12, 71e12, 0.936e12, 2.2e12, 6 * _MB)

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", "A100", _AMPERE, 108, 163 * _KB, 2048, 1.41e9, 19.5e12, 312e12, 1.555e12, 4e12, 40 * _MB),
        _SM_86,
        replace(_SM_86, name="sm_87", shared_per_block=163 * _KB),
        replace(_SM_86, name="sm_88"),
        Target(
            "sm_89",
            "RTX 4090",
            _AMPERE,
            128,
            99 * _KB,
            1536,
            2.52e9,
            82.6e12,
            165e12,
            1.008e12,
            5e12,
            72 * _MB,
            has_fp8=True,
        ),
        Target(
            "sm_90a",
            "H100",
            _HOPPER,
            132,
            227 * _KB,
            2048,
            1.98e9,
            67e12,
            790e12,
            3.0e12,
            14e12,
            50 * _MB,
            blocks_per_cluster=8,
            has_fp8=True,
        ),
        Target(
            "sm_100",
            "B200",
            _AMPERE,
            148,
            227 * _KB,
            2048,
            1.97e9,
            75e12,
            550e12,
            7.7e12,
            16e12,
            126 * _MB,
            has_fp8=True,
        ),
        Target(
            "sm_120",
            "RTX 5090",
            _AMPERE,
            170,
            99 * _KB,
            1536,
            2.41e9,
            104.8e12,
            209.5e12,
            1.792e12,
            7e12,
            96 * _MB,
            has_fp8=True,
        ),
    )
}
DEFAULT_TARGET = TARGETS["sm_90a"]


def target_named(name: str) -> Target:
    """From sm_100 on, every compute capability is a target. One that is not listed is like the last one before it."""
    if found := TARGETS.get("sm_90a" if name == "sm_90" else name):
        return found
    if not (match := re.fullmatch(r"sm_([1-9][0-9]{2})", name)):
        raise ArgumentError(f"there is no target {name!r}", hint=suggest(name, TARGETS))
    older = [target for target in TARGETS.values() if target.capability < int(match[1])]
    return replace(older[-1], name=name)
