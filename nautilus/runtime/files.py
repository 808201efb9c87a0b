"""Writes files atomically, and changes files that other processes may be changing too."""

import errno
import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from nautilus.errors import NautilusError

_SAVE_SECONDS = 0.1  # that an editor is given to finish a save that it has begun
_PATIENCE = 30.0  # seconds of trying again, while the file keeps changing


def write_atomically(path: Path, data: bytes, *, is_users: bool = False) -> None:
    """Writes a file so that a reader sees the old contents or the new. A failure raises OSError.

    It makes the folder if need be. A user's file also keeps its permissions, and outlasts a power cut.
    """
    with staged(path, data, is_users=is_users) as replacement:
        replacement.replace(path)


@contextmanager
def staged(path: Path, data: bytes, *, is_users: bool) -> Iterator[Path]:
    """Writes the data to a hidden file, ready to replace the one at `path`. It is removed if it does not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    hidden = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        hidden.write_bytes(data)
        if is_users:
            with hidden.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                hidden.chmod(path.stat().st_mode & 0o7777)
        yield hidden
    finally:
        with suppress(OSError):
            hidden.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks a folder, so that processes take turns in it. It does nothing if the file system has no such locks."""
    with ExitStack() as stack:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child would keep it otherwise
        yield


def update_file(path: Path, edit: Callable[[bytes], bytes]) -> None:
    """Replaces a user's file atomically by edit(its contents), and loses nothing that is saved meanwhile.

    Editors take no lock. So whenever the file turns out to have changed, the edit is made again on what it now holds.
    """
    with locked(path.parent):
        _update(path, edit, time.monotonic() + _PATIENCE)


def _update(path: Path, edit: Callable[[bytes], bytes], deadline: float) -> None:
    while not _try_update(path, edit):
        if time.monotonic() > deadline:
            raise OSError(errno.EBUSY, "it keeps changing")


def _try_update(path: Path, edit: Callable[[bytes], bytes]) -> bool:
    """Makes the edit once. Gives False if the file changed meanwhile, so that it must be made again."""
    old = path.read_bytes()
    try:
        new = edit(old)
    except NautilusError:
        time.sleep(_SAVE_SECONDS)  # it may have been half saved
        if path.read_bytes() == old:
            raise
        return False
    with staged(path, new, is_users=True) as replacement, path.open("rb", buffering=0) as replaced:
        if replaced.read() != old or not os.path.samestat(os.fstat(replaced.fileno()), path.stat()):
            return False
        replacement.replace(path)
        # An editor that had the file open just then writes to the one that was replaced.
        time.sleep(_SAVE_SECONDS)
        replaced.seek(0)
        late = replaced.read()
    if late != old:
        _update(path, partial(_with_late_save, late, new), time.monotonic() + _PATIENCE)
    return late == old


def _with_late_save(late: bytes, ours: bytes, current: bytes) -> bytes:
    """Restores a save that came just after our write, unless a still later one has replaced ours."""
    return late + current.removeprefix(ours) if current.startswith(ours) else current
