"""Binds the arrays and keywords of a call to the values of a def's sizes, types, consts and scalars."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nautilus.errors import ArgumentError, suggest
from nautilus.lang.ir.builtins import TYPES
from nautilus.lang.ir.dtypes import BOOL, DTYPES, I64, DType
from nautilus.lang.ir.evaluate import cast_array
from nautilus.lang.ir.expr import Const, Expr, Var
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE, MAX_EXTENT
from nautilus.lang.sema.drafts import Drafts
from nautilus.lang.sema.elaborate import Elaborator
from nautilus.lang.sema.signature import Mismatch, Signature
from nautilus.lang.sema.specialize import dynamic_sizes
from nautilus.lang.sema.types import Value
from nautilus.lang.syntax.ast import Definition, Param, Program

Bindings = dict[str, int | DType]  # sizes and consts, and type variables


def bind(
    program: Program,
    definition: Definition,
    arrays: Mapping[str, tuple[Sequence[int], DType]],
    given: Mapping[str, Any],
    dynamic: Iterable[str] = (),
) -> Bindings:
    """Finds the value of every size, const and type variable of the def.

    `arrays` may hold any of its inputs and outputs. `given` holds sizes, types, consts and scalars; the scalars are for
    `scalar_values`. A size in `dynamic` may be left without a value.
    """
    dynamic = dynamic_sizes(definition, dynamic)
    tensors = {param.name.text: param for param in definition.inputs + definition.outputs}
    for name in arrays:
        if name not in tensors:
            raise ArgumentError(f"{definition.name} has no tensor {name}", hint=suggest(name, tensors))
    drafts = Drafts(program)
    signature = Signature(drafts, definition, _compile_time(definition, given))
    try:
        _match_arrays(signature, tensors, arrays, dynamic)
    except Mismatch as error:
        raise ArgumentError(error.message, hint=error.hint) from None
    bindings: Bindings = {}
    for name, value in signature.scope.items():
        if isinstance(value, DType):
            bindings[name] = value
        elif isinstance(value.expr, Const):
            bindings[name] = int(value.expr.value)
            if name in dynamic and value.expr.value > MAX_DYNAMIC_SIZE:
                raise ArgumentError(f"the dynamic size {name} must be below 2**31, but it is {value.expr.value}")
    return bindings


def _match_arrays(
    signature: Signature,
    tensors: Mapping[str, Param],
    arrays: Mapping[str, tuple[Sequence[int], DType]],
    dynamic: Sequence[str],
) -> None:
    """Solves the signature from the arrays, and checks that each tensor without an array has a valid shape."""
    for name, param in tensors.items():
        if name in arrays:
            signature.match_type(param, arrays[name][1])
    signature.match_shapes({name: tuple(map(Const, shape)) for name, (shape, _) in arrays.items()})
    if unset := [name for name in signature.missing() if name in dynamic]:
        signature.assume({name: Var(name) for name in unset})
        signature.match_shapes({})
    signature.require_all()
    for name, param in tensors.items():
        if name not in arrays:
            signature.shape(param)


def scalar_values(
    program: Program, definition: Definition, bindings: Mapping[str, int | DType], given: Mapping[str, Any]
) -> dict[str, bool | int | float]:
    """Returns the value of each scalar parameter, given or by default, rounded to its type."""
    values = {}
    for param in definition.scalars:
        assert param.type is not None
        name, dtype = param.name.text, TYPES.get(param.type.text) or bindings[param.type.text]
        assert isinstance(dtype, DType)
        if name in given:
            values[name] = _scalar(name, given[name], dtype)
            continue
        default = default_of(program, definition, param, bindings)
        if not isinstance(default, Const):
            raise ArgumentError(f"{definition.name} needs a value for {name}", hint=f"give it by name: {name}=...")
        values[name] = _scalar(name, default.value, dtype)
    return values


def default_of(
    program: Program, definition: Definition, param: Param, bindings: Mapping[str, int | DType]
) -> Expr | None:
    """Returns the default of a scalar, if it has one: a constant, or an expression in the sizes that have no value."""
    scope = {n: v if isinstance(v, DType) else Value(Const(v), weak=True) for n, v in bindings.items()}
    scope |= {size: Value(Var(size), weak=True) for size in definition.sizes if size not in scope}
    return Elaborator(Drafts(program)).value(param.default, scope).expr if param.default else None


def _compile_time(definition: Definition, given: Mapping[str, Any]) -> dict[str, Expr | DType]:
    """Picks the sizes, consts and types out of a call's keywords, and refuses unknown names."""
    consts, scalars = ([param.name.text for param in params] for params in (definition.consts, definition.scalars))
    found: dict[str, Expr | DType] = {}
    for name, value in given.items():
        if name in definition.type_variables:
            found[name] = _dtype(name, value)
        elif name in definition.sizes:
            found[name] = Const(_integer(f"the size {name}", value, 0, MAX_EXTENT))
        elif name in consts:
            found[name] = Const(_integer(f"the const {name}", value, *I64.limits))
        elif name not in scalars:
            hint = suggest(name, [*scalars, *consts, *definition.sizes, *definition.type_variables])
            raise ArgumentError(f"{definition.name} has no scalar, const, size or type named {name}", hint=hint)
    return found


def _dtype(name: str, value: Any) -> DType:
    """Converts a DType, a type's name, or a type of NumPy or PyTorch."""
    if isinstance(value, DType):
        return value
    text = value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.")
    if text not in TYPES:
        raise ArgumentError(f"{name} must be a type, but it is {value!r}", hint=suggest(text, DTYPES))
    return TYPES[text]


def _number(what: str, value: Any) -> bool | int | float:
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        shown = repr(value) if isinstance(value, str | None) else f"of type {type(value).__name__}"
        raise ArgumentError(f"{what} must be a number, but it is {shown}")
    return value if isinstance(value, int) else float(value)


def _integer(what: str, value: Any, least: int, most: int) -> int:
    number = _number(what, value)
    if isinstance(number, float) and not number.is_integer():
        raise ArgumentError(f"{what} must be a whole number, but it is {number}")
    if not least <= number <= most:
        raise ArgumentError(f"{what} must be from {least} to {most}, but it is {number}")
    return int(number)


def _scalar(name: str, value: Any, dtype: DType) -> bool | int | float:
    what = f"the {dtype} scalar {name}"
    if dtype == BOOL:
        return bool(_integer(what, value, 0, 1))
    if dtype.is_integer:
        return _integer(what, value, *dtype.limits)
    try:
        return float(cast_array(float(_number(what, value)), dtype))
    except OverflowError:
        raise ArgumentError(f"{what} is too large for a float") from None
