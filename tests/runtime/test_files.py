"""Changes to a file that others change too."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nautilus.errors import ProgramError
from nautilus.runtime import files
from nautilus.runtime.files import update_file


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(b"start\n")
    return tmp_path / "file"


def test_writers_take_turns(path):
    def add(line):
        update_file(path, lambda data: time.sleep(0.02) or data + line)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, [b"a\n", b"b\n", b"c\n", b"d\n"]))
    assert sorted(path.read_bytes().split()) == [b"a", b"b", b"c", b"d", b"start"]


def test_a_save_to_the_file_that_was_just_replaced_is_kept(path, monkeypatch):
    saves = iter([b"late\n"])
    with path.open("ab", buffering=0) as editor:
        monkeypatch.setattr(files.time, "sleep", lambda seconds: editor.write(next(saves, b"")))
        update_file(path, lambda data: data + b"ours\n")
    assert path.read_bytes() == b"start\nlate\nours\n"


def test_a_file_that_is_half_saved_is_read_again(path):
    def edit(data):
        if not data.endswith(b"\n"):
            path.write_bytes(b"half and whole\n")
            raise ProgramError("it ends too soon")
        return data + b"ours\n"

    path.write_bytes(b"half")
    update_file(path, edit)
    assert path.read_bytes() == b"half and whole\nours\n"


def test_a_file_that_never_rests_is_left_to_its_editor(path, monkeypatch):
    def edit(data):
        path.write_bytes(data + b".")
        return b"ours"

    monkeypatch.setattr(files, "_PATIENCE", 0.05)
    with pytest.raises(OSError, match="it keeps changing"):
        update_file(path, edit)
    assert path.read_bytes().rstrip(b".") == b"start\n"
    assert list(path.parent.iterdir()) == [path]
