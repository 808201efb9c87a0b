"""Reading and writing .npy files, whose format has no name for bf16 or the fp8 types."""

import io
import os
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

import numpy as np

from nautilus.cli.output import warn
from nautilus.errors import ArgumentError
from nautilus.lang.ir.dtypes import BF16, DTYPES, F8E4M3, F8E5M2, DType
from nautilus.runtime.files import write_atomically
from nautilus.tuners.measure.inputs import Array

FROM_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}
_UNNAMED = (BF16, F8E4M3, F8E5M2)
_MAGIC = b"\x93NUMPY"


def read_array(path: Path, wanted: DType | None) -> Array:
    """Reads a .npy file as an array of one of the language's types.

    `wanted` is the parameter's type, if that is known without the file.
    """
    array = _load(path)
    if array.dtype.kind == "V" and array.dtype.names is None:  # how NumPy saves a type of ml_dtypes
        dtype = wanted or (BF16 if array.dtype.itemsize == BF16.bytes else None)
        if dtype not in _UNNAMED or dtype.bytes != array.dtype.itemsize:
            raise ArgumentError(
                f"{path} holds raw {array.dtype.itemsize}-byte values"
                + (f", and {wanted} is needed" if wanted else ""),
                hint="two bytes are read as bf16, and one as the fp8 type that the kernel or --set names",
            )
        return array.view(dtype.numpy)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype not in FROM_NUMPY:
        raise ArgumentError(f"{path} holds {array.dtype}, which is not a type of the language")
    if wanted in _UNNAMED and array.dtype.kind == "f":
        with np.errstate(all="ignore"):  # the warning below says it better
            rounded = array.astype(wanted.numpy)
        if not np.array_equal(rounded.astype(array.dtype), array, equal_nan=True):
            warn(f"the values of {path} were rounded to {wanted}")
        return rounded
    return array


def check_writable(paths: Mapping[str, Path]) -> None:
    """Refuses output paths that clash or cannot be written, before a long run. It creates nothing."""
    for (first, a), (second, b) in combinations(paths.items(), 2):
        if os.path.realpath(a) == os.path.realpath(b):
            raise ArgumentError(f"{first} and {second} cannot both be saved to {a}")
    for path in paths.values():
        if os.path.isdir(path):
            raise ArgumentError(f"cannot write {path}: it is a folder")
        if not os.path.isdir(path.parent):
            raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")


def write_array(path: Path, array: Array) -> None:
    """Saves an array as a .npy file. bf16 and fp8 are saved as float32, which holds them exactly."""
    if any(array.dtype == dtype.numpy for dtype in _UNNAMED):
        array = array.astype(np.float32)
    data = io.BytesIO()
    np.save(data, array, allow_pickle=False)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            path.write_bytes(data.getvalue())
        else:  # a full disk must not cost the old file, which may be an input
            write_atomically(Path(os.path.realpath(path)), data.getvalue(), is_users=True)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from None


def _load(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise ArgumentError(
                    f"{path} is not a .npy file",
                    hint="save one array with numpy.save; pickles and archives are refused",
                )
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except ArgumentError:
        raise
    except Exception as error:  # a damaged header fails in NumPy's parser, in many ways
        if "allow_pickle" in str(error):
            raise ArgumentError(f"{path} holds pickled objects, which are refused: loading them can run code") from None
        raise ArgumentError(f"{path} is damaged: {error}") from None
