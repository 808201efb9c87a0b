"""Checks that a candidate wrote the right result on the GPU, and nothing else.

The reference is too slow for all of a large output. So it verifies a sample of the first result, which is kept. Later
results are compared with all of that, on the GPU, and the reference is asked only where the two differ. Where it is too
slow even for a sample, later results must agree with the first.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from nautilus.lang.compare import tolerances
from nautilus.lang.reference.interpreter import patched_points
from nautilus.targets import Target
from nautilus.tuners.measure.device import MeasuringDevice
from nautilus.tuners.measure.difference_kernel import DifferenceKernel
from nautilus.tuners.measure.inputs import Array, BufferLayout, poison_bits, poison_byte, sample_points
from nautilus.tuners.measure.sampled_check import Oracle, sharing_recurrences

_SAMPLE = 128  # random points, besides the corners
_SUSPECTS = 32  # points that look wrong, of which the reference is asked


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
