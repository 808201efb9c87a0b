"""Checks that a candidate wrote the right result on the GPU, and nothing else.

The reference is too slow for all of a large output. So it verifies a sample of the first result, which is kept. Later
results are compared with all of that, on the GPU, and the reference is asked only where the two differ. Where it is too
slow even for a sample, later results must agree with the first.

The kernel that compares them is written by hand, so that it shares no fault with the code that it checks, and so that
it compiles in a tenth of the time that the same in CuPy's operators would.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from nautilus.codegen.module import Argument, Launch, Module, Pointer, Scalar
from nautilus.lang.compare import tolerances
from nautilus.lang.ir.dtypes import F64, I64, DType
from nautilus.lang.ir.expr import Const
from nautilus.lang.reference.interpreter import patched_points
from nautilus.runtime.cache import cached_binary
from nautilus.targets import Target
from nautilus.tuners.measure.device import MeasuringDevice
from nautilus.tuners.measure.inputs import Array, BufferLayout, sample_points
from nautilus.tuners.measure.sampled_check import Oracle, sharing_recurrences

_SAMPLE = 128  # random points, besides the corners
_SUSPECTS = 32  # points that look wrong, of which the reference is asked
POISONED = 1e300  # the error of an element that still holds the poison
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
class CheckResult:
    """What a check found. With no field set, the result is right."""

    fault: str | None = None
    earlier_fault: str | None = None  # the result that was kept has turned out wrong, and so have all that matched it
    is_unverified: bool = False  # no fault was found, but the reference was too slow to look, and nothing is kept


class OutputCheck:
    """Checks one output. It owns that output's buffer on the GPU, margins and gaps included.

    For an update, `old` is the address of a buffer like that one, with the values that each run starts from.
    """

    def __init__(
        self,
        device: MeasuringDevice,
        target: Target,
        name: str,
        place: BufferLayout,
        oracle: Oracle,
        rng: np.random.Generator,
        old: int | None = None,
    ) -> None:
        self.name, self._device, self._target = name, device, target
        self._place, self._oracle, self._rng, self._old = place, oracle, rng, old
        self._got, self._kept = device.allocate(place.bytes), device.allocate(place.bytes)
        self.pointer = self._got + place.origin * place.dtype.bytes
        self._sample = sharing_recurrences(oracle.algorithm, name, sample_points(place.shape, _SAMPLE, rng))
        if oracle.algorithm.patch_of(name):  # few random points would be among those that it writes
            written = patched_points(oracle.algorithm, oracle.inputs, name, oracle.scalars)
            self._sample = np.concatenate([rng.permutation(written)[:_SAMPLE], self._sample])
        self._tolerance = tolerances(oracle.algorithm, oracle.math)[name]
        self._difference_kernel: DifferenceKernel | None = None  # there is one while a result is kept
        self._can_ask = True  # until the reference has proved too slow for this output

    def poison(self) -> None:
        """Fills the buffer with a pattern by which unwritten elements and stray writes show; or with the old values."""
        if self._old is None:
            self._device.fill(self._got, poison_byte(self._place.dtype), self._place.bytes)
        else:
            self._device.copy(self._got, self._old, self._place.bytes)

    def check(self) -> CheckResult:
        """Checks the last result: against the kept one if there is one, and else against the reference."""
        if self._difference_kernel is None:
            return self._inspect()
        difference = self._difference_kernel(_SUSPECTS)
        if not difference.count:
            return CheckResult()
        suspects = [self._place.point(offset) for offset in difference.places]
        if None in suspects:
            return CheckResult(self._stray_write(difference.places[suspects.index(None)]))
        are_ties = difference.count <= self._tolerance.ties * math.prod(self._place.shape)
        if are_ties and not difference.is_gross:
            return CheckResult()
        points = np.concatenate([np.array(suspects, np.int64).reshape(len(suspects), -1), self._sample])
        got, kept = self._fetch(self._got, points), self._fetch(self._kept, points)
        if fault := self._fault(points, got):
            return CheckResult(fault)
        if not self._can_ask:
            return CheckResult(
                f"{self.name} differs from an earlier candidate's at {difference.count:,} elements, and the reference "
                f"is too slow to say which is right: {self.name}{points[0].tolist()} is {got[0]}, and was {kept[0]}"
            )
        if earlier := self._fault(points, kept):
            self._difference_kernel = None
            return replace(self._inspect(), earlier_fault=earlier)
        return CheckResult()

    def keep(self) -> None:
        """Keeps the last result, unless one is kept."""
        if self._difference_kernel:
            return
        place, tolerance, limit, scale = self._place, self._tolerance, 0.5, 1.0
        self._device.copy(self._kept, self._got, place.bytes)
        if place.dtype.is_float:
            sizes = np.abs(self._fetch(self._kept, self._sample).astype(np.float64))
            limit = tolerance.rounding + tolerance.noise
            scale = float(sizes[np.isfinite(sizes)].max(initial=0)) * tolerance.noise / limit
            if not self._can_ask:  # a difference is then a fault, and two right results may err in opposite ways
                limit *= 2
        self._difference_kernel = DifferenceKernel(
            self._device, self._target, place.dtype, self._got, self._kept, place.length, scale, limit
        )

    def _inspect(self) -> CheckResult:
        """Checks the last result by itself. A right result may equal the poison, so the reference decides there too."""
        place, poison = self._place, poison_bits(self._place.dtype)
        buffer = self._device.download(self._got, place.bytes)
        untouched = buffer.view(f"u{place.dtype.bytes}") == poison
        inside = np.ndarray(place.shape, bool, untouched, place.origin, place.strides)
        unwritten = np.flatnonzero(inside)
        inside[...] = True
        if not untouched.all():
            return CheckResult(self._stray_write(int(np.argmin(untouched))))
        points = self._sample
        if len(unwritten) and place.shape:
            chosen = self._rng.choice(unwritten, min(len(unwritten), _SUSPECTS), replace=False)
            points = np.concatenate([np.transpose(np.unravel_index(chosen, place.shape)), points])
        fault = self._fault(points, self._fetch(self._got, points))
        if fault or self._can_ask:
            return CheckResult(fault)
        if len(unwritten) and place.dtype.is_float:  # no instruction gives the poison's NaN
            return CheckResult(f"{len(unwritten):,} elements of {self.name} are unwritten")
        return CheckResult(is_unverified=True)

    def _fault(self, points: Array, values: Array) -> str | None:
        """Describes how the values differ from the reference. None if they agree, or if the reference is too slow."""
        if not (len(points) and self._can_ask):
            return None
        found = self._oracle.compare(self.name, points, values)
        self._can_ask = found is not None
        fault = None if found is None or found.ok else str(found)
        is_poison = values.view(f"u{values.itemsize}") == poison_bits(self._place.dtype)
        return f"{fault}; some elements look unwritten" if fault and is_poison.any() else fault

    def _stray_write(self, offset: int) -> str:
        return f"it wrote outside {self.name}, {offset - self._place.origin:,} elements from the first"

    def _fetch(self, address: int, points: Array) -> Array:
        dtype = self._place.dtype
        addresses = (address + self._place.offset(tuple(point)) * dtype.bytes for point in points.tolist())
        return np.frombuffer(
            b"".join(self._device.download(at, dtype.bytes).tobytes() for at in addresses), dtype.numpy
        )


@dataclass(frozen=True)
class Difference:
    """Where two buffers differ by more than a tolerance."""

    count: int  # of the elements that differ by more than the tolerance
    places: list[int]  # of some of them, the worst first
    is_gross: bool  # the worst is not finite, or is poison


def poison_byte(dtype: DType) -> int:
    """Returns the byte that fills an output before a run.

    All ones is a NaN in every float type, but among integers it is -1, which is too common a result.
    """
    return 0xFF if dtype.is_float else 0xA5


def poisoned_buffer(place: BufferLayout) -> Array:
    return np.full(place.bytes, poison_byte(place.dtype), np.uint8).view(place.dtype.numpy)


def poison_bits(dtype: DType) -> int:
    """Returns the bits of an element that still holds the poison."""
    return int.from_bytes(bytes([poison_byte(dtype)] * dtype.bytes))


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
            poisoned=POISONED,
            not_finite=_NOT_FINITE,
        )
        scalars = {"length": length, "scale": scale, "tolerance": tolerance}
        numbers = Scalar("length", I64), Scalar("scale", F64), Scalar("tolerance", F64)
        arguments: tuple[Argument, ...] = (*(Pointer(name) for name in pointers), *numbers)
        module = Module(source, target, (Launch("differ", Const(blocks), _THREADS, 0, arguments),))
        self._run = device.bind(module, cached_binary(source, target), pointers, scalars)

    def __call__(self, most: int) -> Difference:
        self._run()
        errors, places, counts = self._device.download(self._found, self._found_bytes).view(np.float64).reshape(-1, 3).T
        over = np.flatnonzero(errors > self._tolerance)
        worst = over[np.argsort(-errors[over], kind="stable")[:most]]
        return Difference(int(counts.sum()), [int(place) for place in places[worst]], bool(errors.max() >= _NOT_FINITE))
