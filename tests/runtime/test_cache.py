"""The binary cache: never stale, and harmless when it is damaged, shared or cannot be written."""

import errno
import hashlib
import subprocess
import sys
from pathlib import Path

import pytest

from nautilus.runtime import cache, nvrtc
from nautilus.runtime.cache import cache_dir, cached_binary
from nautilus.runtime.files import write_atomically
from nautilus.targets import TARGETS

SOURCE = 'extern "C" __global__ void fill(float* p) { *p = 1; }'
HOPPER = TARGETS["sm_90a"]


@pytest.fixture
def compiles(empty_cache, monkeypatch):
    """The sources that reached NVRTC."""
    sources, real = [], nvrtc.compile_cuda

    def counting(source, target, *, guard):
        sources.append(source)
        return real(source, target, guard=guard)

    monkeypatch.setattr(nvrtc, "compile_cuda", counting)
    return sources


def test_the_folder_follows_the_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("NAUTILUS_CACHE", str(tmp_path / "a b"))
    assert cache_dir() == tmp_path / "a b"
    monkeypatch.setenv("NAUTILUS_CACHE", "")
    assert "nautilus" in cache_dir().parts


def test_a_hit_has_the_binary_and_its_report(compiles):
    first, second = cached_binary(SOURCE, HOPPER), cached_binary(SOURCE, HOPPER)
    assert first == second
    assert second.cubin.startswith(b"\x7fELF") and second.functions["fill"].registers > 0
    assert len(compiles) == 1


def test_whatever_changes_the_binary_changes_the_key(compiles, monkeypatch):
    cached_binary(SOURCE, HOPPER)
    cached_binary(SOURCE.replace("= 1", "= 2"), HOPPER)
    cached_binary(SOURCE, TARGETS["sm_80"])
    cached_binary(SOURCE, HOPPER, guard=True)
    monkeypatch.setattr(nvrtc, "version", lambda: "99.0")
    monkeypatch.setattr(cache, "_compiler", cache._compiler.__wrapped__)
    cached_binary(SOURCE, HOPPER)
    assert len(compiles) == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:30],
        lambda data: data[:-1],
        lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
        lambda data: data.replace(b"nautilus binary 1", b"nautilus binary 0"),
    ],
    ids=["empty", "cut early", "cut late", "flipped bit", "other version"],
)
def test_a_damaged_entry_is_rebuilt(compiles, empty_cache, damage):
    binary = cached_binary(SOURCE, HOPPER)
    (entry,) = (empty_cache / "binaries").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached_binary(SOURCE, HOPPER).cubin == binary.cubin
    assert cached_binary(SOURCE, HOPPER).cubin == binary.cubin
    assert len(compiles) == 2


def test_a_folder_that_cannot_be_made_is_a_warning(empty_cache):
    empty_cache.write_text("a file in the way")
    with pytest.warns(RuntimeWarning, match="cannot write to .*NAUTILUS_CACHE"):
        assert cached_binary(SOURCE, HOPPER).cubin


def test_a_full_disk_is_a_warning_and_leaves_nothing(empty_cache, monkeypatch):
    def fill_up(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert cached_binary(SOURCE, HOPPER).cubin
    assert not list((empty_cache / "binaries").iterdir())


def test_an_atomic_write_replaces_the_file(tmp_path):
    path = tmp_path / "new" / "file"
    write_atomically(path, b"one")
    write_atomically(path, b"two")
    assert [(p.name, p.read_bytes()) for p in path.parent.iterdir()] == [("file", b"two")]


def test_eight_processes_share_a_cache(empty_cache):
    script = (
        "import hashlib; from nautilus.runtime.cache import cached_binary; from nautilus.targets import TARGETS\n"
        f"for _ in range(5): print(hashlib.sha256(cached_binary({SOURCE!r}, TARGETS['sm_90a']).cubin).hexdigest())"
    )
    command, root = [sys.executable, "-W", "error", "-c", script], Path(__file__).parents[2]
    processes = [subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    digests = [digest for process in processes for digest in process.communicate()[0].split()]
    assert digests == [hashlib.sha256(nvrtc.compile_cuda(SOURCE, HOPPER).cubin).hexdigest()] * 40
    assert len(list((empty_cache / "binaries").iterdir())) == 1
