"""A graph that has run on a GPU comes from the cache with the same launches, and without the compiler."""

import ctypes
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from frontends.pytorch.support import compiled  # noqa: E402

from nautilus.api.options import Options  # noqa: E402
from nautilus.frontends.compile import execution  # noqa: E402
from nautilus.frontends.pytorch import compiling  # noqa: E402
from nautilus.frontends.pytorch.memory import TorchMemory  # noqa: E402
from nautilus.runtime import gpu, launch, libraries  # noqa: E402
from nautilus.targets import DEFAULT_TARGET  # noqa: E402


@pytest.fixture
def schedule_cache():
    """Here it stays on."""


@pytest.fixture
def translations(monkeypatch, empty_cache):
    """The graphs that have been translated."""
    found, translate = [], compiling.Translation
    monkeypatch.setattr(compiling, "Translation", lambda *args: found.append(args[0]) or translate(*args))
    monkeypatch.setattr("nautilus.api.compile_server._cores", lambda: 1)
    return found


@pytest.fixture
def launches(monkeypatch):
    """Makes the host pass for a GPU whose kernels write nothing. Gives each launch, and its first floats."""
    found, library = [], libraries._torch_library()

    def note(plan, addresses, *_):
        firsts = [ctypes.c_float.from_address(address).value for address in addresses]
        kernels = [(bytes(config), repr(x[1])) for config, x in zip(plan._configs, plan._launches, strict=True)]
        found.append((kernels, firsts, [address % 16 for address in addresses]))

    def filled(_, shape, strides, dtype):
        return lambda: torch.empty_strided(shape, strides, dtype=getattr(torch, dtype.long_name)).fill_(len(found))

    monkeypatch.setattr(TorchMemory, "on_gpu", lambda _: (library, 0))
    monkeypatch.setattr(TorchMemory, "allocator", filled)
    monkeypatch.setattr(Options, "gpu_to_run", lambda *_: 0)
    monkeypatch.setattr(library, "stream_getter", lambda _: lambda: 0)
    monkeypatch.setattr(library, "workspaces", lambda _: (None, None))
    monkeypatch.setattr(gpu, "_target_of", lambda _: DEFAULT_TARGET)
    monkeypatch.setattr(gpu, "context_of", lambda _: 0)
    monkeypatch.setattr(gpu, "call_driver", lambda *_: 0)
    monkeypatch.setattr(execution, "ctxGetCurrent", lambda: 0)
    monkeypatch.setattr(launch, "_load", lambda cubin, _: cubin)
    monkeypatch.setattr(launch, "_function", lambda *identity: abs(hash(identity)))
    monkeypatch.setattr(launch, "launcher", lambda: None)
    monkeypatch.setattr(launch, "may_overlap_launches", lambda _: False)
    monkeypatch.setattr(launch.LaunchPlan, "launch", note)
    return found


def ranked(x, y):
    ordered = (x * y).T[1:].i0()
    return (ordered + y[0, 0]).T, ordered


def arguments(place="cpu", offset=0):
    values = torch.arange(80.0, device=place).sin()
    return values[:32].view(4, 8), torch.cat([values[:offset], values[32:64]])[offset:].view(4, 8)


def test_the_stored_launches_serve_until_an_option_or_a_record_changes(translations, launches, empty_cache):
    def run(offset=0, **options):
        launches.clear()
        ours, reports = compiled(ranked, **options)
        results = ours(*arguments())
        if offset:
            launches.clear()
            results = ours(*arguments(offset=offset))
        return list(launches), [(x.tolist(), x.stride()) for x in results], reports[0].source, reports[0].fallbacks

    first = run()
    assert len(first[0]) == 2
    assert run() == run(offset=1) == first
    assert len(translations) == 1
    run(math="tf32")
    assert len(translations) == 2
    (empty_cache / "records").mkdir()
    (empty_cache / "records" / "new.json").touch()
    assert run() == run() == first
    assert len(translations) == 3


@pytest.mark.gpu
def test_a_stored_run_gives_eagers_results(translations):
    def function(x, y, at):
        return *ranked(x, y), torch.cat([(x[at] @ y.T).softmax(-1), x @ y.T])

    at = torch.tensor([3, 0, 1], device="cuda")
    for _ in range(2):
        ours, _ = compiled(function)
        for offset in (0, 1):
            given = *arguments("cuda", offset), at
            torch.testing.assert_close(ours(*given), function(*given), check_stride=True)
    assert len(translations) == 1


def test_the_backend_imports_no_compiler():
    code = "import sys, nautilus.frontends.pytorch.backend; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = ("ml_dtypes", "lark", "nautilus.lang.sema", "nautilus.tuners", "nautilus.frontends.graph")
    assert [name for name in loaded if name.startswith(heavy)] == []
