"""Calls on a card that are like an earlier one in all but addresses and scalars. They skip binding and checking."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any

import numpy as np

from nautilus.api import determinism
from nautilus.api.arguments import Arguments
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.ir.builtins import TYPES
from nautilus.lang.ir.dtypes import F32, F64, DType
from nautilus.lang.sema.bind import Bindings, scalar_values
from nautilus.lang.syntax.ast import Definition, Program
from nautilus.runtime.arrays import StridedArray
from nautilus.runtime.direct import DirectCall, direct_call
from nautilus.runtime.launch import LaunchPlan, ScalarValue
from nautilus.runtime.libraries import DirectLibrary

_MOST = 4096  # a dynamic size, or a scalar in `given`, makes a new one for each of its values
_LATEST = 4  # these are tried in turn, which is quicker than building a key

_probes: dict[type, Callable[[Sequence[Any], list[Hashable]], list[int]]] = {}


@dataclass(frozen=True, slots=True)
class _Plain:
    """The Python numbers that a launch can pack as they are."""

    kinds: tuple[type, ...] = ()
    low: float = 0
    high: float = 0

    @staticmethod
    def of(dtype: DType) -> "_Plain":
        if dtype in (F32, F64):
            most = float(np.finfo(dtype.numpy).max)
            return _Plain((float, int), -most, most)
        if dtype.is_integer:
            limits = np.iinfo(dtype.numpy)
            return _Plain((int,), limits.min, limits.max)
        return _Plain((bool,), 0, 1) if dtype.kind == "bool" else _Plain()


@dataclass(frozen=True, slots=True)
class _Shortcut:
    call: DirectCall
    bindings: Bindings
    scalars: Mapping[str, ScalarValue]  # of the first call
    passed: Mapping[str, _Plain]  # those that each call brings as keywords
    deterministic: bool | None  # what PyTorch's setting must be, if the code depends on it


class Shortcuts:
    def __init__(self, program: Program, definition: Definition) -> None:
        self._program, self._definition = program, definition
        self._scalars = {param.name.text: param.type.text for param in definition.scalars if param.type}
        self._known: dict[Hashable, _Shortcut] = {}
        self._latest: list[tuple[Hashable, int, Callable[..., bool], Callable[[Any], int], _Shortcut]] = []

    def call(self, given: str, arrays: Sequence[Any], out: Any, keywords: Mapping[str, Any]) -> Any:
        """The result; or None, having done nothing. `given` stands for what the kernel has fixed.

        Every call pays for each line here.
        """
        way: Hashable = given
        if out is not None:
            out = out if isinstance(out, (tuple, list)) else (out,)
            arrays, way = (*arrays, *out), (way, len(out))
        if keywords:
            way = way, self._fixed_by(keywords)
        try:
            for its_way, count, matches, address_of, shortcut in self._latest:  # noqa: B007
                if its_way == way and count == len(arrays) and matches(*arrays):
                    addresses = [*map(address_of, arrays)]
                    if gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES:
                        break
            else:
                key = [way]
                addresses = _probes[type(arrays[0])](arrays, key)
                shortcut = self._known[tuple(key)]
        # A new kind of call; a keyword that is no number; arrays of two libraries; a tensor with no address.
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError):
            return None
        if shortcut.deterministic is not None and shortcut.deterministic != determinism.is_requested():
            self.clear()
            return None
        scalars = shortcut.scalars
        if shortcut.passed:
            scalars = {**scalars, **keywords}
            for name, plain in shortcut.passed.items():
                value = keywords[name]
                if type(value) not in plain.kinds or not plain.low <= value <= plain.high:
                    scalars = scalar_values(self._program, self._definition, shortcut.bindings, scalars)
                    break
        return shortcut.call(addresses, out, scalars)

    def learn(
        self,
        given: str,
        keywords: Mapping[str, Any],
        arguments: Arguments,
        bindings: Bindings,
        scalars: Mapping[str, ScalarValue],
        deterministic: bool | None,
        prepared: LaunchPlan,
        outputs: Sequence[StridedArray],
    ) -> None:
        """From a call that has just been launched the long way."""
        library, passed = arguments.library, arguments.all.values()
        if not isinstance(library, DirectLibrary) or arguments.place is None:
            return
        if any(argument.library is not library or argument.array.owner is not argument.value for argument in passed):
            return
        _probes.update({type(argument.value): library.probe for argument in passed})
        way: Hashable = (given, len(arguments.outputs)) if arguments.outputs else given
        if keywords:
            way = way, self._fixed_by(keywords)
        key, values = [way], [argument.value for argument in passed]
        addresses = library.probe(values, key)
        try:
            if tuple(key) in self._known:
                return
        except TypeError:
            return
        if len(self._known) >= _MOST:
            self.clear()
        plain = {name: _Plain.of(self._dtype(name, bindings)) for name in keywords if name in self._scalars}
        call = direct_call(prepared, library, [argument.array for argument in arguments.inputs.values()], outputs)
        shortcut = self._known[tuple(key)] = _Shortcut(call, bindings, scalars, plain, deterministic)
        if gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES and (matches := library.matcher(values)):
            self._latest = [(way, len(values), matches, library.address_of, shortcut), *self._latest][:_LATEST]

    def clear(self) -> None:
        self._known, self._latest = {}, []

    def _fixed_by(self, keywords: Mapping[str, Any]) -> Hashable:
        return tuple([name if name in self._scalars else (name, value) for name, value in keywords.items()])

    def _dtype(self, scalar: str, bindings: Bindings) -> DType:
        dtype = TYPES.get(self._scalars[scalar]) or bindings[self._scalars[scalar]]
        assert isinstance(dtype, DType)
        return dtype
