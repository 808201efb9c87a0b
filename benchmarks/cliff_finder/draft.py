"""A program that is being drawn at random: its sizes, its operands, and its statements so far."""

import math
import random
from collections.abc import Sequence
from itertools import count
from typing import Any, TypeVar

from cliff_finder.programs import MODULES, Layout, Operand, Program

T = TypeVar("T")

_CHANNELS = (8, 16, 20, 24, 32, 32, 40, 48, 60, 64, 64, 64, 80, 96, 100, 128, 128, 160, 192, 256, 256, 320, 384, 512)
_ODD_CHANNELS = (3, 5, 17, 33, 37, 65, 97, 129)
_TILE = 64  # as far as sizes that are one past a tile go


def _next_prime(least: int) -> int:
    return next(n for n in count(max(least, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


class Draft:
    """Collects statements, and runs each on meta tensors so that the next can see its shape.

    The same seed gives the same program in every type. If it `is_tiny`, all sizes are small enough for the emulator.
    """

    def __init__(self, seed: str, dtype: str, is_tiny: bool) -> None:
        self.random, self.dtype, self.is_tiny = random.Random(seed), dtype, is_tiny
        self.last = ""  # the name of the value that the next layer takes
        self.bytes_between_layers, self.density = 0, 1.0
        self._operands: dict[str, Operand] = {}
        self._statements: list[str] = []
        self._scope: dict[str, Any] = dict(MODULES)
        # About how many elements its largest tensor has: seldom few, mostly enough to fill a card, seldom huge.
        self.elements = self.between(*self.weighted({(2**12, 2**18): 1, (2**22, 2**26): 13, (2**27, 2**28): 1}))

    def pick(self, *options: T) -> T:
        return self.random.choice(options)

    def weighted(self, weights: dict[T, int]) -> T:
        return self.random.choices(list(weights), list(weights.values()))[0]

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def between(self, low: float, high: float) -> int:
        """A number whose logarithm is uniform."""
        return round(math.exp(self.random.uniform(math.log(low), math.log(max(low, high)))))

    def extent(self, near: float, least: int = 1) -> int:
        """A size near a number: mostly a round one, or else even, odd, prime, or one past a tile."""
        size = max(round(math.log2(max(near, 1)) if self.is_tiny else near), 1)
        step = 1 << max(size.bit_length() - 2, 0)
        kinds = {
            "round": size // step * step,
            "even": size + size % 2,
            "odd": size | 1,
            "prime": _next_prime(size),
            "past a tile": size - size % min(step, _TILE) + 1,
        }
        return max(kinds[self.weighted(dict(zip(kinds, (13, 3, 2, 1, 1), strict=True)))], least)

    def channels(self, most: float = math.inf) -> int:
        """A number of channels, as image models have them."""
        options = _ODD_CHANNELS if self.chance(0.1) else _CHANNELS
        found = self.pick(*(n for n in options if n <= max(most, options[0])))
        return found.bit_length() if self.is_tiny else found

    def divisor(self, number: int, options: Sequence[int]) -> int:
        """One of the options that divides a number, or 1 if none does."""
        return self.pick(*([n for n in options if number % n == 0] or [1]))

    def any_shape(self, rank: int, least: int = 2) -> list[int]:
        """A shape whose axes share the program's elements unevenly."""
        shares = [self.random.uniform(0.25, 1) for _ in range(rank)]
        return [self.extent(self.elements ** (share / sum(shares)), least) for share in shares]

    def operand(
        self,
        name: str,
        shape: Sequence[int],
        layout: Layout = "",
        *,
        dtype: str = "",
        scale: float = 1,
        is_positive: bool = False,
    ) -> str:
        """Adds an argument, and returns the name that it got. The first is what the first layer takes."""
        name = next(x for n in count(1) if (x := name if n == 1 else f"{name}{n}") not in self._scope)
        self._operands[name] = Operand(tuple(shape), dtype or self.dtype, layout, scale, is_positive)
        self._scope[name], self.last = self._operands[name].empty("meta"), self.last or name
        return name

    def indices(self, shape: Sequence[int], below: int) -> str:
        return self.operand("at", shape, dtype="i64", scale=below)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the last value."""
        return tuple(self._scope[self.last].shape)

    @property
    def layout(self) -> Layout:
        """Channels last if the first operand is, for a model keeps all its images and filters one way."""
        first = next(iter(self._operands.values()))
        return first.layout if first.layout == "channels last" else ""

    def shape_of(self, formula: str) -> tuple[int, ...]:
        return tuple(eval(formula, self._scope).shape)

    def let(self, name: str, formula: str) -> None:
        self._statements.append(f"{name} = {formula}")
        exec(self._statements[-1], self._scope)

    def then(self, formula: str) -> None:
        """Adds a statement that gives the next value. In the formula, `$` stands for the last one."""
        self.let("y", formula.replace("$", self.last))
        self.last = "y"

    def end_layer(self) -> None:
        """Notes that the last value may go through memory before the next layer reads it."""
        self.bytes_between_layers += self._scope[self.last].nbytes

    def program(self, name: str) -> Program:
        code = "; ".join(self._statements)
        return Program(name, code, self._operands, bytes_between_layers=self.bytes_between_layers, density=self.density)
