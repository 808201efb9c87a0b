"""The fast path: calls on a GPU that differ from an earlier one only in addresses and scalars skip all binding."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any

import numpy as np

from nautilus.api.arguments import Arguments
from nautilus.api.options import determinism_is_requested
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.ir.builtins import TYPES
from nautilus.lang.ir.dtypes import F32, F64, DType
from nautilus.lang.sema.bind import Bindings, scalar_values
from nautilus.lang.syntax.ast import Definition, Program
from nautilus.runtime.arrays import StridedArray
from nautilus.runtime.fast_launch import FastLaunch, UpdatingLaunch, fast_launcher, updating_launcher
from nautilus.runtime.launch import LaunchPlan, ScalarValue
from nautilus.runtime.libraries import FastLibrary

_MOST_KEPT = 4096  # a dynamic size, or a scalar in `given`, makes a new one for each of its values
_MOST_RECENT = 4  # these are tried in turn, which is quicker than building a key

_probes: dict[type, Callable[[Sequence[Any], list[Hashable]], list[int]]] = {}


@dataclass(frozen=True, slots=True)
class _Packable:
    """The Python numbers that a launch can pack as they are."""

    kinds: tuple[type, ...] = ()
    low: float = 0
    high: float = 0

    @staticmethod
    def of(dtype: DType) -> "_Packable":
        if dtype in (F32, F64):
            most = float(np.finfo(dtype.numpy).max)
            return _Packable((float, int), -most, most)
        if dtype.is_integer:
            limits = np.iinfo(dtype.numpy)
            return _Packable((int,), limits.min, limits.max)
        return _Packable((bool,), 0, 1) if dtype.kind == "bool" else _Packable()


@dataclass(frozen=True, slots=True)
class _Dispatch:
    """What an earlier call left for those that are like it."""

    call: FastLaunch
    update: UpdatingLaunch | None  # takes its place for a def with updates
    bindings: Bindings
    scalars: Mapping[str, ScalarValue]  # of the first call
    passed: Mapping[str, _Packable]  # those that each call brings as keywords
    deterministic: bool | None  # what PyTorch's setting must be, if the code depends on it


class DispatchCache:
    """Finds the launcher of an earlier call with the same types, shapes, strides, alignment and consts."""

    def __init__(self, program: Program, definition: Definition) -> None:
        self._program, self._definition = program, definition
        self._scalars = {param.name.text: param.type.text for param in definition.scalars if param.type}
        self._known: dict[Hashable, _Dispatch] = {}
        self._recent: list[tuple[Hashable, int, Callable[..., bool], Callable[[Any], int], _Dispatch]] = []

    def call(self, given: str, arrays: Sequence[Any], out: Any, keywords: Mapping[str, Any]) -> Any:
        """Runs a call that is like an earlier one, and gives its result; for any other it gives None.

        `given` stands for what the kernel has fixed. Every call pays for each line here.
        """
        form: Hashable = given  # all of the call but its arrays: what is fixed, and whether it has `out`
        if out is not None:
            out = out if isinstance(out, (tuple, list)) else (out,)
            arrays, form = (*arrays, *out), (form, len(out))
        if keywords:
            form = form, self._fixed_by(keywords)
        try:
            for its_form, count, matches, address_of, dispatch in self._recent:  # noqa: B007
                if its_form == form and count == len(arrays) and matches(*arrays):
                    addresses = [*map(address_of, arrays)]
                    if gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES:
                        break
            else:
                key = [form]
                addresses = _probes[type(arrays[0])](arrays, key)
                dispatch = self._known[tuple(key)]
        # A new kind of call; a keyword that is no number; arrays of two libraries; a tensor with no address.
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError):
            return None
        if dispatch.deterministic is not None and dispatch.deterministic != determinism_is_requested():
            self.clear()
            return None
        scalars = self._scalars_with(keywords, dispatch) if dispatch.passed else dispatch.scalars
        if dispatch.update:
            return dispatch.update(arrays, addresses, scalars)
        return dispatch.call(addresses, out, scalars)

    def _scalars_with(self, keywords: Mapping[str, Any], dispatch: _Dispatch) -> Mapping[str, ScalarValue]:
        """The scalars of a call with these keywords. Only those that a launch cannot pack are converted."""
        scalars = {**dispatch.scalars, **keywords}
        for name, packable in dispatch.passed.items():
            value = keywords[name]
            if type(value) not in packable.kinds or not packable.low <= value <= packable.high:
                return scalar_values(self._program, self._definition, dispatch.bindings, scalars)
        return scalars

    def learn(
        self,
        given: str,
        keywords: Mapping[str, Any],
        arguments: Arguments,
        bindings: Bindings,
        scalars: Mapping[str, ScalarValue],
        deterministic: bool | None,
        plan: LaunchPlan,
        outputs: Sequence[StridedArray],
    ) -> None:
        """Remembers a call that the slow path has just launched, if its arrays allow a fast launch."""
        library, passed = arguments.library, arguments.all.values()
        if not isinstance(library, FastLibrary) or arguments.place is None:
            return
        if any(argument.library is not library or argument.array.owner is not argument.value for argument in passed):
            return
        _probes.update({type(argument.value): library.probe for argument in passed})
        form: Hashable = (given, len(arguments.outputs)) if arguments.outputs else given
        if keywords:
            form = form, self._fixed_by(keywords)
        key, values = [form], [argument.value for argument in passed]
        addresses = library.probe(values, key)
        try:
            if tuple(key) in self._known:
                return
        except TypeError:
            return
        if len(self._known) >= _MOST_KEPT:
            self.clear()
        packable = {name: _Packable.of(self._dtype(name, bindings)) for name in keywords if name in self._scalars}
        inputs = [argument.array for argument in arguments.inputs.values()]
        call = fast_launcher(plan, library, inputs, outputs)
        update = updating_launcher(plan, library, inputs, outputs, call) if arguments.updates else None
        dispatch = self._known[tuple(key)] = _Dispatch(call, update, bindings, scalars, packable, deterministic)
        if gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES and (matches := library.matcher(values)):
            self._recent = [(form, len(values), matches, library.address_of, dispatch), *self._recent][:_MOST_RECENT]

    def clear(self) -> None:
        self._known, self._recent = {}, []

    def _fixed_by(self, keywords: Mapping[str, Any]) -> Hashable:
        """The names of the keywords, with the values of those that decide the code."""
        return tuple([name if name in self._scalars else (name, value) for name, value in keywords.items()])

    def _dtype(self, scalar: str, bindings: Bindings) -> DType:
        dtype = TYPES.get(self._scalars[scalar]) or bindings[self._scalars[scalar]]
        assert isinstance(dtype, DType)
        return dtype
