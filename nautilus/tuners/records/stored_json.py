"""Reads stored JSON defensively. Whatever a file holds, these functions raise only an OSError or a ValueError."""

import json
import lzma
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

MAX_STORED_BYTES = 256 << 20  # some 100,000 records

Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e18)]
T = TypeVar("T")


def read_stored(path: Path) -> bytes:
    """Reads a regular file of moderate size, and refuses any other: opening a pipe would wait for ever."""
    if path.stat().st_size > MAX_STORED_BYTES or not path.is_file():
        raise ValueError(f"it is not a regular file of at most {MAX_STORED_BYTES >> 20} MB")
    return path.read_bytes()


def unpacked(data: bytes) -> bytes:
    """Decompresses xz data, up to the same size."""
    unpacker = lzma.LZMADecompressor(memlimit=MAX_STORED_BYTES)
    try:
        plain = unpacker.decompress(data, MAX_STORED_BYTES)
    except lzma.LZMAError as error:
        raise ValueError(f"it does not unpack ({error})") from None
    if not unpacker.eof:
        raise ValueError(f"it is cut short, or unpacks to more than {MAX_STORED_BYTES >> 20} MB")
    return plain


def decoded(data: bytes) -> object:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None


@dataclass(frozen=True)
class _FormatNumber:
    format: int


def parsed(data: object, schema: type[T], known_format: int) -> T:
    """Converts decoded JSON to a dataclass. Unknown fields are ignored, so that adding one needs no new format."""
    if (version := msgspec.convert(data, _FormatNumber).format) != known_format:
        raise ValueError(f"it has format {version}, and this version of Nautilus reads format {known_format}")
    return msgspec.convert(data, schema)
