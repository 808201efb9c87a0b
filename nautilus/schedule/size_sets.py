"""Sets of values of the dynamic sizes: for each size, the multiples of a number between two bounds.

`when(M <= 16, N % 8 == 0)` names such a set, and each version in a module serves one.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from nautilus.lang.ir.expr import Expr, Var, all_of, at_most, equal
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE


@dataclass(frozen=True)
class SizeRange:
    """The multiples of `unit` from `least` to `most`. Make one with `of`, so that equal sets are equal."""

    least: int = 0
    most: int = MAX_DYNAMIC_SIZE
    unit: int = 1

    @staticmethod
    def of(least: int = 0, most: int = MAX_DYNAMIC_SIZE, unit: int = 1) -> "SizeRange":
        least, last = -(-max(least, 0) // unit) * unit, min(most, MAX_DYNAMIC_SIZE) // unit * unit
        if least >= last:
            return SizeRange(least, last) if least == last else SizeRange(1, 0)
        return SizeRange(least, last if last + unit <= MAX_DYNAMIC_SIZE else MAX_DYNAMIC_SIZE, unit)

    @property
    def step(self) -> int:
        """The largest number that divides all its values."""
        return self.least if self.least == self.most else self.unit

    @property
    def is_bounded(self) -> bool:
        return self.least > 0 or self.most < MAX_DYNAMIC_SIZE

    def __contains__(self, value: int) -> bool:
        return self.least <= value <= self.most and value % self.unit == 0

    def __and__(self, other: "SizeRange") -> "SizeRange":
        return SizeRange.of(max(self.least, other.least), min(self.most, other.most), math.lcm(self.unit, other.unit))

    def nearest(self, value: int) -> int:
        return max(min(value, self.most) // self.unit * self.unit, self.least)

    def tests(self, size: Expr) -> Iterator[Expr]:
        if self.least == self.most:
            yield equal(size, self.least)
            return
        if self.least > 0:
            yield at_most(self.least, size)
        if self.most < MAX_DYNAMIC_SIZE:
            yield at_most(size, self.most)
        if self.unit > 1:
            yield equal(size % self.unit, 0)


@dataclass(frozen=True)
class SizeSet:
    """A range for some of the sizes, by their names. The others may have any value."""

    ranges: tuple[tuple[str, SizeRange], ...] = ()

    @staticmethod
    def of(ranges: Mapping[str, SizeRange]) -> "SizeSet":
        return SizeSet(tuple((name, ranges[name]) for name in sorted(ranges) if ranges[name] != SizeRange()))

    @staticmethod
    def only(values: Mapping[str, int]) -> "SizeSet":
        return SizeSet.of({name: SizeRange.of(value, value) for name, value in values.items()})

    @staticmethod
    def around(sets: Iterable["SizeSet"]) -> "SizeSet":
        """The smallest set that holds all of these."""
        first, *others = sets
        hull = {}
        for name, own in first.ranges:
            each = [own, *(other[name] for other in others)]
            unit = math.gcd(*(x.step for x in each)) if any(x.unit > 1 for x in each) else 1
            hull[name] = SizeRange.of(min(x.least for x in each), max(x.most for x in each), unit)
        return SizeSet.of(hull)

    def __getitem__(self, name: str) -> SizeRange:
        return dict(self.ranges).get(name, SizeRange())

    def __and__(self, other: "SizeSet") -> "SizeSet":
        return SizeSet.of({name: self[name] & other[name] for name, _ in (*self.ranges, *other.ranges)})

    def with_range(self, name: str, narrower: SizeRange) -> "SizeSet":
        return self & SizeSet.of({name: narrower})

    @property
    def is_empty(self) -> bool:
        return any(own.least > own.most for _, own in self.ranges)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """Whether these values are in the set. A size that has none may have any."""
        return not self.is_empty and all(sizes[name] in own for name, own in self.ranges if name in sizes)

    def nearest(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """These values, each moved into its range."""
        return {**sizes, **{name: own.nearest(sizes[name]) for name, own in self.ranges if name in sizes}}

    def meets(self, other: "SizeSet") -> bool:
        return not (self & other).is_empty

    def is_within(self, other: "SizeSet") -> bool:
        return self & other == self

    def without(self, others: Iterable["SizeSet"]) -> list["SizeSet"]:
        """Subtracts the others, and returns the rest in pieces. A set of multiples cannot be subtracted, and stays."""
        pieces = [] if self.is_empty else [self]
        for other in others:
            pieces = [rest for piece in pieces for rest in piece._outside(other)]
        return pieces

    def _outside(self, other: "SizeSet") -> list["SizeSet"]:
        if not self.meets(other) or any(self[name].step % own.unit for name, own in other.ranges):
            return [self]
        pieces, rest = [], self
        for name, own in other.ranges:
            pieces += [rest.with_range(name, x) for x in (SizeRange.of(0, own.least - 1), SizeRange.of(own.most + 1))]
            rest = rest.with_range(name, replace(own, unit=1))
        return [piece for piece in pieces if not piece.is_empty]

    @property
    def tests(self) -> list[Expr]:
        """The comparisons that say whether the sizes are in the set."""
        return [test for name, own in self.ranges for test in own.tests(Var(name))]

    @property
    def condition(self) -> Expr:
        return all_of(self.tests)


ALL_SIZES = SizeSet()
