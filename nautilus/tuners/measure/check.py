"""Whether a candidate wrote the right result on the card, and nothing else.

The reference is too slow for all of a large output. So it vouches for a sample of the first result, which is kept.
Later results are compared with all of that, on the card, and the reference is asked only where the two differ.
Where it is too slow even for a sample, later results must agree with the first.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from nautilus.lang.compare import tolerances
from nautilus.targets import Target
from nautilus.tuners.measure.device import Card
from nautilus.tuners.measure.difference import Differ, poison_bits, poison_byte
from nautilus.tuners.measure.inputs import Array, Placement, sample_points
from nautilus.tuners.measure.sampled_check import Oracle

_SAMPLE = 128  # random points, besides the corners
_SUSPECTS = 32  # points that look wrong, of which the reference is asked


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None
    earlier_fault: str | None = None  # the result that was kept has turned out wrong, and so have all that matched it
    is_unvouched: bool = False  # no fault was found, but the reference was too slow to look, and nothing is kept


class OutputCheck:
    """Owns one output's buffer on the card, margins and gaps included."""

    def __init__(
        self, card: Card, target: Target, name: str, place: Placement, oracle: Oracle, rng: np.random.Generator
    ) -> None:
        self._card, self._target, self.name, self._place, self._oracle, self._rng = (
            card,
            target,
            name,
            place,
            oracle,
            rng,
        )
        self._got, self._kept = card.allocate(place.bytes), card.allocate(place.bytes)
        self.pointer = self._got + place.origin * place.dtype.bytes
        self._sample = sample_points(place.shape, _SAMPLE, rng)
        self._tolerance = tolerances(oracle.algorithm, oracle.math)[name]
        self._differ: Differ | None = None  # there is one while a result is kept
        self._can_ask = True  # until the reference has proved too slow for this output

    def poison(self) -> None:
        self._card.fill(self._got, poison_byte(self._place.dtype), self._place.bytes)

    def judge(self) -> Verdict:
        if self._differ is None:
            return self._inspect()
        difference = self._differ(_SUSPECTS)
        if not difference.count:
            return Verdict()
        suspects = [self._place.point(offset) for offset in difference.places]
        if None in suspects:
            return Verdict(self._stray(difference.places[suspects.index(None)]))
        are_ties = difference.count <= self._tolerance.ties * math.prod(self._place.shape)
        if are_ties and not difference.is_gross:
            return Verdict()
        points = np.concatenate([np.array(suspects, np.int64).reshape(len(suspects), -1), self._sample])
        got, kept = self._fetch(self._got, points), self._fetch(self._kept, points)
        if fault := self._fault(points, got):
            return Verdict(fault)
        if not self._can_ask:
            return Verdict(
                f"{self.name} differs from an earlier candidate's at {difference.count:,} elements, and the reference "
                f"is too slow to say which is right: {self.name}{points[0].tolist()} is {got[0]}, and was {kept[0]}"
            )
        if earlier := self._fault(points, kept):
            self._differ = None
            return replace(self._inspect(), earlier_fault=earlier)
        return Verdict()

    def keep(self) -> None:
        """Keeps the last result, unless one is kept."""
        if self._differ:
            return
        place, tolerance, limit, scale = self._place, self._tolerance, 0.5, 1.0
        self._card.copy(self._kept, self._got, place.bytes)
        if place.dtype.is_float:
            sizes = np.abs(self._fetch(self._kept, self._sample).astype(np.float64))
            limit = tolerance.rounding + tolerance.noise
            scale = float(sizes[np.isfinite(sizes)].max(initial=0)) * tolerance.noise / limit
            if not self._can_ask:  # a difference is then a fault, and two right results may err in opposite ways
                limit *= 2
        self._differ = Differ(self._card, self._target, place.dtype, self._got, self._kept, place.length, scale, limit)

    def _inspect(self) -> Verdict:
        """Judges the last result by itself. A result may equal the poison, so the reference decides there too."""
        place, poison = self._place, poison_bits(self._place.dtype)
        buffer = self._card.download(self._got, place.bytes)
        untouched = buffer.view(f"u{place.dtype.bytes}") == poison
        inside = np.ndarray(place.shape, bool, untouched, place.origin, place.strides)
        unwritten = np.flatnonzero(inside)
        inside[...] = True
        if not untouched.all():
            return Verdict(self._stray(int(np.argmin(untouched))))
        points = self._sample
        if len(unwritten) and place.shape:
            chosen = self._rng.choice(unwritten, min(len(unwritten), _SUSPECTS), replace=False)
            points = np.concatenate([np.transpose(np.unravel_index(chosen, place.shape)), points])
        fault = self._fault(points, self._fetch(self._got, points))
        if fault or self._can_ask:
            return Verdict(fault)
        if len(unwritten) and place.dtype.is_float:  # no instruction gives the poison's NaN
            return Verdict(f"{len(unwritten):,} elements of {self.name} are unwritten")
        return Verdict(is_unvouched=True)

    def _fault(self, points: Array, values: Array) -> str | None:
        if not (len(points) and self._can_ask):
            return None
        found = self._oracle.compare(self.name, points, values)
        self._can_ask = found is not None
        fault = None if found is None or found.ok else str(found)
        is_poison = values.view(f"u{values.itemsize}") == poison_bits(self._place.dtype)
        return f"{fault}; some elements look unwritten" if fault and is_poison.any() else fault

    def _stray(self, offset: int) -> str:
        return f"it wrote outside {self.name}, {offset - self._place.origin:,} elements from the first"

    def _fetch(self, address: int, points: Array) -> Array:
        dtype = self._place.dtype
        addresses = (address + self._place.offset(tuple(point)) * dtype.bytes for point in points.tolist())
        return np.frombuffer(b"".join(self._card.download(at, dtype.bytes).tobytes() for at in addresses), dtype.numpy)
