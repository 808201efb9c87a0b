"""What all tests share: a cache of their own, and the devices to run on."""

import gc
import os
import shutil
import tempfile

import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
import pytest

from nautilus.api import tuning
from nautilus.api.variants import forget_schedules
from nautilus.runtime.gpu import gpu_available, why_no_gpu
from nautilus.tuners.records.format import Record, write_record
from nautilus.tuners.records.lookup import key_of
from nautilus.tuners.results import TuneResult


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


@pytest.fixture
def quick(monkeypatch):
    """Searches that try the default alone, since a real one takes seconds to start its processes.

    Gives the partial schedules that they were told to start from.
    """
    partials = []

    def tune(variants, arguments, *_, **options):
        instance = variants.bind_call(arguments)
        partials.append(variants.written(instance.problem))
        text = variants.variant(instance).choice.text
        write_record(Record(key_of(instance.problem, partials[-1], instance.sizes), text, "", {}, 1e-6, False))
        forget_schedules()
        return TuneResult(1e-6, False, text, 1)

    monkeypatch.setattr(tuning, "tune", tune)
    return partials
