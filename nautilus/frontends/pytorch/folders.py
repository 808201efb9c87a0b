"""Keeps each def in a file of the user's folder, and never takes another def's file for it.

A def's name holds only the start of its digest, which two defs may share. So the file holds all of it, in a comment
that outlasts the user's edits.
"""

import re
from pathlib import Path

from nautilus.errors import ArgumentError
from nautilus.frontends.compile.partition import NAME_DIGITS, Piece, digest_of
from nautilus.lang.syntax.source import Source, read_text
from nautilus.runtime.files import write_atomically

_MARK = "# generated def "
_MARKED = re.compile(rf"{_MARK}([0-9a-f]{{64}})\b")


def file_for(piece: Piece, folder: Path) -> Path:
    """The file that has the def, or will have: that of its name, unless another def has taken it."""
    short, long = folder / f"{piece.name}.nau", folder / f"{piece.name}{piece.digest[NAME_DIGITS:]}.nau"
    if long.exists():
        return long
    return long if short.exists() and _is_anothers(Source(read_text(short), str(short)).text, piece) else short


def write_def(piece: Piece, folder: Path) -> None:
    text = f"{piece.source.rstrip()}  {_MARK}{piece.digest}\n"
    try:
        write_atomically(file_for(piece, folder), text.encode(), is_users=True)
    except OSError as error:
        raise ArgumentError(f"cannot write to the folder {folder}: {error.strerror}") from None


def _is_anothers(text: str, piece: Piece) -> bool:
    """Whether a file holds another def whose name is the same.

    Without the comment, a def whose own digest fits the name is as it was generated. Any other is an edit.
    """
    if marked := _MARKED.search(text):
        return marked[1] != piece.digest
    start = piece.digest[:NAME_DIGITS]
    return any(digest != piece.digest and digest.startswith(start) for digest in _digests(text, piece.name))


def _digests(text: str, name: str) -> list[str]:
    """Hashes the def in a file, with its head as it stands and on one line, for a shorter name may let that fit."""
    lines = (line.partition("#")[0].rstrip() for line in text.splitlines())
    found = re.search(rf"^def {re.escape(name)}(\(.*?\n\}})", "\n".join(filter(None, lines)), re.DOTALL | re.MULTILINE)
    if found is None:
        return []
    source = f"def f{found[1]}\n"
    joined = source.replace("(\n    ", "(").replace(",\n    ", ", ").replace(",\n)", ")")
    return [digest_of(source), digest_of(joined)]
