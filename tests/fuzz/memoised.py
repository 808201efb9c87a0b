"""Evaluates a recurrence in plain Python, an element at a time and on demand. It shares no code with the compiler.

Expressions of the language are nearly Python's, so a statement is translated by its text. It needs a bound on every
index, one index to a reduction, and no brackets in a bound.
"""

import itertools
import math
import re
import sys
from dataclasses import dataclass

import numpy as np

_BUSY = object()
_DEEPEST = 200_000  # calls, for a chain of elements that each need the one before


class NeedsItself(Exception):
    """An element is among those that it reads, directly or not."""


@dataclass(frozen=True)
class _Outside:
    """A read beyond a tensor. Only a guard can make a number of it."""

    tensor: "_Tensor"
    at: tuple


class _Tensor:
    def __init__(self, shape, element):
        self.shape, self._element, self._known = shape, element, {}

    def __getitem__(self, at):
        at = at if isinstance(at, tuple) else (at,)
        if at not in self._known:
            if not all(0 <= place < length for place, length in zip(at, self.shape, strict=True)):
                return _Outside(self, at)
            self._known[at] = _BUSY
            self._known[at] = self._element(*at)
        if self._known[at] is _BUSY:
            raise NeedsItself(at)
        return self._known[at]


def _guard(fold):
    def guarded(read):
        return read.tensor[tuple(map(fold, read.at, read.tensor.shape))] if isinstance(read, _Outside) else read

    return guarded


def _reflected(at, length):
    while length > 1 and not 0 <= at < length:
        at = -at if at < 0 else 2 * (length - 1) - at
    return at if length > 1 else 0


def _functions(number):
    """The language's functions, for values of the type `number`."""
    is_integer = issubclass(number, np.integer)
    least, most = (np.iinfo(number).min, np.iinfo(number).max) if is_integer else (-math.inf, math.inf)

    def extreme(pick, if_empty):
        return lambda *args: number(pick(args) if len(args) > 1 else pick(args[0], default=if_empty))

    return {
        "T": lambda x: number(max(least, min(x, most))) if is_integer else x,
        "sum": lambda terms: sum(map(np.int64, terms)) if is_integer else math.fsum(terms),
        "pad": lambda read, value: number(value) if isinstance(read, _Outside) else read,
        "edge": _guard(lambda at, length: max(0, min(at, length - 1))),
        "wrap": _guard(lambda at, length: at % length),
        "mirror": _guard(_reflected),
        "max": extreme(max, least),
        "min": extreme(min, most),
        "exp": math.exp,
        "tanh": math.tanh,
        "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    }


def _as_python(expression):
    """Makes lists of the terms of reductions, since a generator would nest in the C stack."""
    expression = re.sub(r"for (\w+) < ", r"for \1 in 0..", expression.replace("[]", "[()]"))
    while found := re.search(r" for (\w+) in ([^.()]+)\.\.([^()]+)\)", expression):
        start, depth = found.start(), 1
        while depth:
            start -= 1
            depth += {"(": -1, ")": 1}.get(expression[start], 0)
        loop = f" for {found[1]} in range({found[2]}, {found[3]})])"
        expression = (
            f"{expression[: start + 1]}[{expression[start + 1 : found.start()]}{loop}{expression[found.end() :]}"
        )
    return expression


def evaluate(statements, inputs, sizes, outputs, dtype):
    """Returns the outputs, for floats in f64. A statement is a name, its indices, their extents and its expression."""
    number = dtype.type if dtype.kind == "i" else float
    scope = {**_functions(number), **sizes, "rounded": lambda x: number(dtype.type(x)) if dtype.itemsize < 4 else x}
    for name, array in inputs.items():
        convert = int if name == "Shift" else number
        scope[name] = _Tensor(array.shape, lambda *at, array=array, convert=convert: convert(array[at]))
    for name, indices, extents, expression in statements:
        value = f"T({_as_python(expression)})"
        element = eval(f"lambda {', '.join(indices)}: {f'rounded({value})' if name in outputs else value}", scope)
        scope[name] = _Tensor(tuple(eval(extent, scope) for extent in extents), element)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(_DEEPEST)
    try:
        with np.errstate(over="ignore"):
            return tuple(_whole(scope[name], number) for name in outputs)
    finally:
        sys.setrecursionlimit(limit)


def _whole(tensor, number):
    return np.array([tensor[at] for at in itertools.product(*map(range, tensor.shape))], number).reshape(tensor.shape)
