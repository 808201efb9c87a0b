"""Finds where two buffers on the card differ most.

The kernel is written by hand, so that it shares no fault with the code that it checks, and so that it compiles in a
tenth of the time that the same in CuPy's operators would.
"""

from dataclasses import dataclass

import numpy as np

from nautilus.codegen.module import Argument, Launch, Module, Pointer, Scalar
from nautilus.lang.ir.dtypes import F64, I64, DType
from nautilus.lang.ir.expr import Const
from nautilus.runtime.cache import cached_binary
from nautilus.targets import Target
from nautilus.tuners.measure.device import Card

POISONED = 1e300  # the error of an element that still holds the poison
_THREADS = 256
_BITS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}

# Each thread reports its largest error, where that was, and how many errors it saw above the tolerance.
_SOURCE = """
extern "C" __global__ void differ(const {bits}* got, const {bits}* kept, const double* table, double* found,
                                  long long length, double scale, double tolerance) {{
  long long thread = (long long)blockIdx.x * {threads} + threadIdx.x;
  double worst = 0, place = 0, count = 0;
  for (long long i = thread; i < length; i += {stride}) {{
    {bits} a = got[i], b = kept[i];
    if (a == b) continue;
    double x = {got}, y = {kept};
    double error = (x < y ? y - x : x - y) / ((y < 0 ? -y : y) + scale);
    if (x == y || (x != x && y != y)) error = 0;
    if (!(error < 1e200)) error = 1e200;
    if (a == {poison}ull || b == {poison}ull) error = {poisoned};
    if (error > tolerance) count += 1;
    if (error > worst) worst = error, place = (double)i;
  }}
  found[3 * thread] = worst;
  found[3 * thread + 1] = place;
  found[3 * thread + 2] = count;
}}
"""


@dataclass(frozen=True)
class Difference:
    count: int  # of the elements that differ by more than the tolerance
    places: list[int]  # of some of them, the worst first
    is_gross: bool  # the worst is not finite, or is poison


def poison_byte(dtype: DType) -> int:
    """All ones is a NaN in every float type. Among integers it is -1, which is too common a result."""
    return 0xFF if dtype.is_float else 0xA5


def poison_bits(dtype: DType) -> int:
    return int.from_bytes(bytes([poison_byte(dtype)] * dtype.bytes))


class Differ:
    """An error is |got - kept| / (|kept| + scale); between integers that differ, it is 1."""

    def __init__(
        self, card: Card, target: Target, dtype: DType, got: int, kept: int, length: int, scale: float, tolerance: float
    ) -> None:
        self._card, self._tolerance = card, tolerance
        blocks = min(4 * target.multiprocessors, -(-length // (16 * _THREADS)))
        self._found_bytes = blocks * _THREADS * 3 * 8
        self._found = card.allocate(self._found_bytes)
        table = np.zeros(1)
        if not dtype.is_float:
            values = "1", "0"
            scale = 1.0
        elif dtype.bytes > 2:
            kind = "float" if dtype.bytes == 4 else "double"
            values = f"((const {kind}*)got)[i]", f"((const {kind}*)kept)[i]"
        else:
            values = "table[a]", "table[b]"
            with np.errstate(invalid="ignore"):
                table = np.arange(256**dtype.bytes).astype(f"u{dtype.bytes}").view(dtype.numpy).astype(np.float64)
        pointers = {"got": got, "kept": kept, "table": card.allocate(table.nbytes), "found": self._found}
        card.upload(pointers["table"], table)
        source = _SOURCE.format(
            bits=_BITS[dtype.bytes],
            threads=_THREADS,
            stride=blocks * _THREADS,
            got=values[0],
            kept=values[1],
            poison=poison_bits(dtype),
            poisoned=POISONED,
        )
        scalars = {"length": length, "scale": scale, "tolerance": tolerance}
        numbers = Scalar("length", I64), Scalar("scale", F64), Scalar("tolerance", F64)
        arguments: tuple[Argument, ...] = (*(Pointer(name) for name in pointers), *numbers)
        module = Module(source, target, (Launch("differ", Const(blocks), _THREADS, 0, arguments),))
        self._run = card.bind(module, cached_binary(source, target), pointers, scalars)

    def __call__(self, most: int) -> Difference:
        self._run()
        errors, places, counts = self._card.download(self._found, self._found_bytes).view(np.float64).reshape(-1, 3).T
        over = np.flatnonzero(errors > self._tolerance)
        worst = over[np.argsort(-errors[over], kind="stable")[:most]]
        return Difference(int(counts.sum()), [int(place) for place in places[worst]], bool(errors.max() >= 1e200))
