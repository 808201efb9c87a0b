"""What is known while a model is translated for one call, and which of it the translation has relied on.

A dynamic size is a symbol, and the call gives it a value. Where the translation must decide something about it, it goes
by that value and notes the condition. A later call can use the same translation if all conditions hold for it too.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from nautilus.frontends.graph.symbolic import SIZE_LIMIT, Size, Symbolic, index, value_of
from nautilus.frontends.graph.tensors import (
    Check,
    Computed,
    GraphTensor,
    Input,
    Pick,
    Unsupported,
    ancestry,
    cycle_of,
    placeholder,
)
from nautilus.frontends.graph.views import count
from nautilus.frontends.onnx.tensors import FROM_NUMPY, Array
from nautilus.frontends.ops.arithmetic import full
from nautilus.lang.arith.simplify import Ranges

_MOST_READ = 64  # elements of an input that may decide a shape


@dataclass(frozen=True)
class Condition:
    """The outcome of a test of a dynamic size: whether it is zero, or with `is_sign`, whether it is negative."""

    size: Size
    is_sign: bool
    outcome: bool

    def holds(self, sizes: Mapping[str, int]) -> bool:
        value = value_of(self.size, sizes)
        return (value < 0 if self.is_sign else value == 0) == self.outcome


@dataclass
class TranslationFacts:
    """Answers a translation's questions about sizes and values, and notes what it has relied on."""

    sizes: Mapping[str, int]  # the dynamic ones, in this call
    inputs: Mapping[GraphTensor, Callable[[], Array]]  # each with a way to fetch its values
    constants: dict[GraphTensor, Array] = field(default_factory=dict)
    conditions: set[Condition] = field(default_factory=set)
    read: dict[GraphTensor, Array] = field(default_factory=dict)  # the inputs whose values have decided something
    checks: list[Check] = field(default_factory=list)  # on data, so each run makes them
    _varies: dict[GraphTensor, bool] = field(default_factory=dict)

    def is_less(self, a: Size, b: Size) -> bool:
        return self._decide(a - b, is_sign=True)

    def is_equal(self, a: Size, b: Size) -> bool:
        return self._decide(a - b, is_sign=False)

    def fixed(self, size: Size) -> int:
        value = value_of(size, self.sizes)
        self.is_equal(size, value)
        return value

    def clamped(self, size: Size, lo: Size, hi: Size) -> Size:
        size = lo if self.is_less(size, lo) else size
        return hi if self.is_less(hi, size) else size

    def _decide(self, size: Size, is_sign: bool) -> bool:
        outcome = Condition(size, is_sign, True).holds(self.sizes)
        if isinstance(size, Symbolic) and _may_change(size, is_sign):
            self.conditions.add(Condition(size, is_sign, outcome))
        return outcome

    def constant(self, name: str, array: Array) -> GraphTensor:
        """Makes a tensor of known values.

        A single number is written into the code. Anything else is an argument, so that layers share their code.
        """
        dtype = FROM_NUMPY[array.dtype]
        tensor = (
            full(array.shape, number_of(array), dtype) if array.size == 1 else placeholder(name, array.shape, dtype)
        )
        self.constants[tensor] = array
        return tensor

    def stored(self, tensor: GraphTensor) -> Array:
        """The values of a constant or an input."""
        if tensor in self.constants:
            return self.constants[tensor]
        if tensor not in self.inputs:
            raise Unsupported("a shape or an option may differ from one step to the next")
        if tensor not in self.read:
            if value_of(count(tensor.shape), self.sizes) > _MOST_READ:
                raise Unsupported(f"a shape or an option depends on the values in the input {tensor.name!r}")
            self.read[tensor] = np.array(self.inputs[tensor]())
        return self.read[tensor]

    def varies(self, tensor: GraphTensor) -> bool:
        """Whether it depends on an input, a dynamic size or a step. A recurrence is never worked out beforehand."""
        for new in ancestry([tensor], lambda t: t not in self._varies):
            if new not in self._varies:
                is_given = isinstance(new.source, Input) and new not in self.constants
                is_source = is_given or bool(symbols_in(new) or cycle_of(new))
                self._varies[new] = is_source or any(map(self._varies.get, new.operands))
        return self._varies[tensor]


def _may_change(size: Symbolic, is_sign: bool) -> bool:
    """Whether the outcome is not the same for all values that dynamic sizes can have."""
    ranges = Ranges(dict.fromkeys(size.expr.free, (0, SIZE_LIMIT - 1)))
    lo, hi = ranges.bounds(size.expr)
    return lo < 0 <= hi if is_sign else lo <= 0 <= hi


def symbols_in(tensor: GraphTensor) -> set[str]:
    """The dynamic sizes that a tensor names itself."""
    expressions = list(map(index, tensor.shape))
    match tensor.source:
        case Computed(body=body, over=over, where=where):
            expressions += [body, where, *map(index, over)]
        case Pick(cuts=cuts):
            expressions += [index(cut.start) for cut in cuts]
    return {name for expr in expressions for name in expr.free if not name.startswith("\0")}


def number_of(array: Array) -> bool | int | float:
    """The one element of an array. An f32 gets the shortest digits that stand for it, which read best in code."""
    value: bool | int | float = array.item()
    if array.dtype == np.float32 and np.float32(short := float(str(array.flat[0]))) == array.flat[0]:
        return short
    return value
