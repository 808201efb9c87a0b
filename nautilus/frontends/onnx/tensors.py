"""ONNX's element types and stored tensors, as the language's types and NumPy's arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import SparseTensorProto, TensorProto, external_data_helper, numpy_helper

from nautilus.frontends.graph.tensors import Unsupported
from nautilus.lang.ir.dtypes import DTYPES, DType

Array = NDArray[Any]

_NAMES = {
    **{"BOOL": "bool", "FLOAT16": "f16", "BFLOAT16": "bf16", "FLOAT": "f32", "DOUBLE": "f64"},
    **{"FLOAT8E4M3FN": "f8e4m3", "FLOAT8E5M2": "f8e5m2"},
    **{f"{kind}{bits}": f"{kind[0].lower()}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
}
_TYPES = {TensorProto.DataType.Value(theirs): DTYPES[ours] for theirs, ours in _NAMES.items()}
_NARROW = {"INT4": np.int8, "INT2": np.int8, "UINT4": np.uint8, "UINT2": np.uint8}
CODES = {dtype: code for code, dtype in _TYPES.items()}
FLOAT_CODES = {code for code, dtype in _TYPES.items() if dtype.is_float}
FROM_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}


def _name(code: int) -> str:
    return str(TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code)


def type_named(code: int) -> DType:
    if code not in _TYPES:
        raise Unsupported(f"the element type {_name(code)} is not supported")
    return _TYPES[code]


def name_in_schemas(dtype: DType) -> str:
    return f"tensor({_name(CODES[dtype]).lower()})"


def bytes_of(stored: TensorProto | SparseTensorProto) -> Array:
    """Reads a stored tensor like `array_of`, but integers of two or four bits become those of eight."""
    if isinstance(stored, TensorProto) and (wide := _NARROW.get(_name(stored.data_type))):
        return _decoded(stored).astype(wide)
    return array_of(stored)


def array_of(stored: TensorProto | SparseTensorProto) -> Array:
    if isinstance(stored, SparseTensorProto):
        values, places = array_of(stored.values), array_of(stored.indices)
        dense = np.zeros(math.prod(stored.dims), values.dtype)
        dense[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), tuple(stored.dims))] = values
        return dense.reshape(tuple(stored.dims))
    type_named(stored.data_type)
    return _decoded(stored)


def _decoded(stored: TensorProto) -> Array:
    if external_data_helper.uses_external_data(stored):
        hint = "pass the path of the model's file, or load it with its external data"
        raise Unsupported(f"the values of {stored.name!r} are in another file, which was not loaded", hint=hint)
    try:
        return numpy_helper.to_array(stored)
    except (ValueError, TypeError) as error:
        raise Unsupported(f"the values of {stored.name!r} are damaged: {error}") from None
