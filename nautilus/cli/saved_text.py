"""Edits a user's text file, and keeps its encoding, its byte-order mark and its line ends."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nautilus.errors import ArgumentError
from nautilus.lang.syntax.source import BYTE_ORDER_MARK, encoding_of
from nautilus.runtime.files import update_file

LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class SavedText:
    """A text file, with all that is needed to write it back byte for byte."""

    path: Path
    mark: str  # the byte-order mark, if it has one
    encoding: str
    text: str  # with its own line ends; bytes that are not UTF-8, as in a GBK comment, are lone surrogates

    @staticmethod
    def read(path: Path) -> "SavedText":
        """Reads a file, and refuses one that could not be written back."""
        try:
            return SavedText.decoded(path, _writable(path).read_bytes())
        except OSError as error:
            raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None

    @staticmethod
    def decoded(path: Path, data: bytes) -> "SavedText":
        encoding = encoding_of(data)
        try:
            text = data.decode(encoding, _errors(encoding))
        except UnicodeError as error:
            raise ArgumentError(f"cannot read {path}: {error}") from None
        return SavedText(
            path,
            BYTE_ORDER_MARK if text.startswith(BYTE_ORDER_MARK) else "",
            encoding,
            text.removeprefix(BYTE_ORDER_MARK),
        )

    @property
    def line_end(self) -> str:
        first = LINE_END.search(self.text)
        return first[0] if first else "\n"

    def encoded(self) -> bytes:
        return (self.mark + self.text).encode(self.encoding, _errors(self.encoding))


def edit_text(path: Path, edit: Callable[[SavedText], SavedText]) -> None:
    """Applies the edit to what the file holds now, and again if it is saved meanwhile."""
    try:
        update_file(_writable(path), lambda data: edit(SavedText.decoded(path, data)).encoded())
    except OSError as error:
        raise ArgumentError(f"cannot write to {path}: {error.strerror or error}") from None


def _writable(path: Path) -> Path:
    """Returns the file that a path leads to, after any links, or refuses it if it cannot be replaced."""
    real = Path(os.path.realpath(path))
    if not real.is_file():
        raise ArgumentError(f"cannot write to {path}: it is not a regular file")
    if not (os.access(real, os.W_OK) and os.access(real.parent, os.W_OK)):
        raise ArgumentError(f"cannot write to {path}: it or its folder is read-only")
    return real


def _errors(encoding: str) -> str:
    """Returns the error handler under which undecodable bytes survive decoding and encoding again."""
    return "surrogateescape" if encoding == "utf-8" else "surrogatepass"
