"""`uniform` and `normal` on NumPy arrays: random numbers that are pure functions of integers.

`codegen/cuda/prelude/random.cuh` is the same in C++, operation for operation, so the two give the same bits.

The generator is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), which makes four words of 32 bits from a key of 64
bits and a counter of 128. Each argument counts as its value modulo 2**64:

    the key                  the first argument, or 0 if there is only one
    the counter's low half   the last argument // 4; its remainder picks the word, so four neighbours share a call
    the counter's high half  a hash of the arguments in between, of the number of arguments, and of the function
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nautilus.lang.ir.builtins import RANDOM_FUNCTIONS
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import Expr, Op

Array = NDArray[Any]

WORDS = 4  # that one call of Philox gives
_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW = 2**32 - 1
_ROOT_OF_HALF = 0x3F3504F3  # the bits of sqrt(0.5) as an f32

# Taylor series in the square of the argument, with the highest power first.
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(7))]  # of sin(x) / x
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in reversed(range(7))]
_ATANH = [-4 / (2 * n + 1) for n in reversed(range(5))]  # of -4 * atanh(x) / x


def philox(key: Array, low: Array, high: Array) -> list[Array]:
    """Computes the four words for a key and the halves of a counter. All are uint64."""
    a, b, c, d = low & _LOW, low >> 32, high & _LOW, high >> 32
    first, second = key & _LOW, key >> 32
    for _ in range(_ROUNDS):
        p, q = a * np.uint64(_MULTIPLIERS[0]), c * np.uint64(_MULTIPLIERS[1])
        a, b, c, d = (q >> 32) ^ b ^ first, q & _LOW, (p >> 32) ^ d ^ second, p & _LOW
        first, second = (first + _KEY_STEPS[0]) & _LOW, (second + _KEY_STEPS[1]) & _LOW
    return [a, b, c, d]


def uniform(*integers: ArrayLike) -> Array:
    """Draws a multiple of 2**-24 from [0, 1)."""
    words, place = _draw(len(integers), integers)
    return _shaped((np.choose(place, words) >> 8).astype(np.float32) * np.float32(2**-24), integers)


def normal(*integers: ArrayLike) -> Array:
    """Draws from the standard normal distribution, by the method of Box and Muller: two words make two neighbours."""
    words, place = _draw(-len(integers), integers)
    length, turn = (np.where(place < 2, words[at], words[at + 2]).astype(np.uint32) for at in (0, 1))
    angle = (turn << 1 | 1).view(np.int32).astype(np.float32) * np.float32(math.pi * 2**-32)  # within a half turn
    square = angle * angle
    side = np.where(place % 2 == 1, angle * _series(square, _SINE), _series(square, _COSINE))
    radius = _radius(length)
    return _shaped(np.where(turn >> 31 == 1, -radius, radius) * side, integers)


def _draw(start: int, integers: Sequence[ArrayLike]) -> tuple[list[Array], Array]:
    """Returns the words for some arguments, and which of them belongs to the last. `start` begins their hash."""
    *leading, last = (np.atleast_1d(x).astype(np.int64) for x in integers)  # NumPy warns where scalars wrap
    key, *middle = [x.view(np.uint64) for x in leading] or [np.zeros(1, np.uint64)]
    stream = np.array([start], np.int64).view(np.uint64)
    for integer in middle:
        stream = _mixed(stream) + integer
    return philox(key, (last // WORDS).view(np.uint64), stream), last % WORDS


def _mixed(x: Array) -> Array:
    """Scrambles 64 bits one to one, as SplitMix64 does."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> 31)


def _shaped(values: Array, integers: Sequence[ArrayLike]) -> Array:
    return values.reshape(np.broadcast_shapes(*map(np.shape, integers)))


def _radius(word: Array) -> Array:
    """Computes sqrt(-2 * log(u)) for the u in (0, 1] that a word stands for.

    With u = m * 2**e and m near 1, log(u) is e * log(2) + 2 * atanh((m - 1) / (m + 1)).
    """
    bits = (word | 1).astype(np.float32).view(np.int32)
    exponent = (bits - _ROOT_OF_HALF) >> 23
    near_one = (bits - (exponent << 23)).view(np.float32)
    ratio = (near_one - np.float32(1)) / (near_one + np.float32(1))
    rest = ratio * _series(ratio * ratio, _ATANH)
    radius: Array = np.sqrt(_fma((32 - exponent).astype(np.float32), np.float32(2 * math.log(2)), rest))
    return radius


def _series(x: Array, coefficients: Sequence[float]) -> Array:
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = _fma(total, x, np.float32(coefficient))
    return total


def _fma(a: Array, b: Array | np.float32, c: Array | np.float32) -> Array:
    """Computes a * b + c in f32 with one rounding. The sum in f64 is rounded to odd, so rounding it again is exact."""
    product, term = a.astype(np.float64) * b, np.asarray(c, np.float64)
    total = product + term
    taken = total - product
    lost = (product - (total - taken)) + (term - taken)
    moves = (lost != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(np.float32)


def tests_a_draw(node: Expr) -> bool:
    """Whether a node compares a random number with something, as the mask of dropout does."""
    return node.dtype == BOOL and any(isinstance(x, Op) and x.name in RANDOM_FUNCTIONS for x in node.args)


def is_dropout(test: Expr) -> bool:
    """Whether a whole condition is such a comparison, or its opposite."""
    return tests_a_draw(test.args[0] if isinstance(test, Op) and test.name == "not" else test)
