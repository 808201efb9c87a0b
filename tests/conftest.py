"""What all tests share: a cache of their own, and the devices to run on."""

import gc
import os
import shutil
import tempfile

import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
import pytest

from nautilus.runtime.gpu import gpu_available, why_no_gpu


def pytest_configure(config):
    gc.set_threshold(1_000_000)  # the compiler makes many small objects, few of them in cycles, and most die young
    # Workers of pytest-xdist inherit the variable, so they share the folder and build the emulator's runtime once.
    if not hasattr(config, "workerinput"):
        folder = os.environ["NAUTILUS_CACHE"] = tempfile.mkdtemp(prefix="nautilus-tests-")
        os.environ.pop("NAUTILUS_RECORDS", None)
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_finish():
    gc.freeze()  # so no sweep walks PyTorch and the other modules


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_available():
        pytest.skip(f"needs a GPU: {why_no_gpu()}")


@pytest.fixture(autouse=True)
def schedule_cache(monkeypatch):
    """Each test schedules for itself, for it may have changed the compiler, or count what that does."""
    monkeypatch.setattr("nautilus.api.schedule_cache.CacheEntry.read", lambda *_: None)
    monkeypatch.setattr("nautilus.api.schedule_cache.CacheEntry.write", lambda *_: None)
    monkeypatch.setattr("nautilus.api.schedule_cache._compiler_digest", lambda: "")
    monkeypatch.setattr("nautilus.api.compile_server._cores", lambda: 1)


@pytest.fixture(params=["cpu", *([pytest.param("gpu", marks=pytest.mark.gpu)] if gpu_available() else [])])
def device(request):
    """The emulator, and also the card if there is one."""
    return request.param


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A cache folder that no other test has written binaries or tuning records to."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("NAUTILUS_CACHE", str(folder))
    return folder
