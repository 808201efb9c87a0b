"""A CUDA kernel that finds where two buffers on the GPU differ most.

It is written by hand, so that it shares no fault with the code that it checks, and so that it compiles in a tenth of
the time that the same in CuPy's operators would.
"""

from dataclasses import dataclass

import numpy as np

from nautilus.codegen.module import Argument, Launch, Module, Pointer, Scalar
from nautilus.lang.ir.dtypes import F64, I64, DType
from nautilus.lang.ir.expr import Const
from nautilus.runtime.cache import cached_binary
from nautilus.targets import Target
from nautilus.tuners.measure.device import MeasuringDevice
from nautilus.tuners.measure.inputs import poison_bits

_POISONED = 1e300  # the error of an element that still holds the poison
_NOT_FINITE = 1e200  # the error between a finite number and one that is not
_THREADS = 256
_BLOCKS_PER_SM, _LEAST_PER_THREAD = 4, 16  # enough to fill the GPU, but few results to download
_FOUND_BYTES = 3 * 8  # what each thread reports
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
    if (!(error < {not_finite})) error = {not_finite};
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
    """Where two buffers differ by more than a tolerance."""

    count: int  # of the elements that differ by more than the tolerance
    places: list[int]  # of some of them, the worst first
    is_gross: bool  # the worst is not finite, or is poison


class DifferenceKernel:
    """Finds where two buffers on the GPU differ most.

    An error is |got - kept| / (|kept| + scale); between integers that differ, it is 1.
    """

    def __init__(
        self,
        device: MeasuringDevice,
        target: Target,
        dtype: DType,
        got: int,
        kept: int,
        length: int,
        scale: float,
        tolerance: float,
    ) -> None:
        self._device, self._tolerance = device, tolerance
        blocks = min(_BLOCKS_PER_SM * target.multiprocessors, -(-length // (_LEAST_PER_THREAD * _THREADS)))
        self._found_bytes = blocks * _THREADS * _FOUND_BYTES
        self._found = device.allocate(self._found_bytes)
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
        pointers = {"got": got, "kept": kept, "table": device.allocate(table.nbytes), "found": self._found}
        device.upload(pointers["table"], table)
        source = _SOURCE.format(
            bits=_BITS[dtype.bytes],
            threads=_THREADS,
            stride=blocks * _THREADS,
            got=values[0],
            kept=values[1],
            poison=poison_bits(dtype),
            poisoned=_POISONED,
            not_finite=_NOT_FINITE,
        )
        scalars = {"length": length, "scale": scale, "tolerance": tolerance}
        numbers = Scalar("length", I64), Scalar("scale", F64), Scalar("tolerance", F64)
        arguments: tuple[Argument, ...] = (*(Pointer(name) for name in pointers), *numbers)
        module = Module(source, target, (Launch("differ", Const(blocks), _THREADS, 0, arguments),))
        self._run = device.bind(module, cached_binary(source, target), pointers, scalars)

    def __call__(self, most: int) -> Difference:
        """Runs the kernel, and returns the places of at most `most` of the largest errors."""
        self._run()
        errors, places, counts = self._device.download(self._found, self._found_bytes).view(np.float64).reshape(-1, 3).T
        over = np.flatnonzero(errors > self._tolerance)
        worst = over[np.argsort(-errors[over], kind="stable")[:most]]
        return Difference(int(counts.sum()), [int(place) for place in places[worst]], bool(errors.max() >= _NOT_FINITE))
