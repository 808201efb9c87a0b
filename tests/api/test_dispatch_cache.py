"""What later calls hand to the driver. PyTorch's host tensors stand for a GPU's, and the driver only takes notes."""

import ctypes
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

import nautilus
from nautilus.api import calling, kernel, variants
from nautilus.codegen.module import Scalar
from nautilus.runtime import fast_launch, gpu, launch
from nautilus.runtime.launch_config import LaunchConfig
from nautilus.runtime.libraries import Torch
from nautilus.targets import DEFAULT_TARGET

torch = pytest.importorskip("torch")

TEXT = """
def flip(X: f32[N], by: f32 = 2, plus: const = 0) -> Y: f32[N] { W[i < N] = X[i] * by; Y[i] = W[N - 1 - i] + plus }
schedule flip { W: compute_root() }
"""
WORKSPACE = 1 << 40


@pytest.fixture
def call(monkeypatch, request):
    """Calls the kernel. Gives the result, the arguments of its launches by name, and the way that the call took."""
    seen, events, slow_path, describe = {}, [], kernel.call, Torch.describe
    loaded, configs, streams = {}, [], [0]

    def load(self, module, binary, device):
        self.module, self.device, self.functions = module, device, {x.function: id(x) for x in module.launches}
        loaded.update({id(x): x for x in module.launches})

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(LaunchConfig), *[ctypes.c_void_p] * 3)
    def launch_kernel(config, function, table, extra):
        configs.append((config[0].stream or 0, config[0].attribute_count))
        arguments = loaded[function].arguments
        for argument, address in zip(arguments, (ctypes.c_void_p * len(arguments)).from_address(table), strict=True):
            name, kind = (argument.name, ctypes.c_float) if isinstance(argument, Scalar) else (argument.tensor, None)
            seen[name] = (kind or ctypes.c_void_p).from_address(address).value
        events.append("launch")
        return 0

    for owner, name, value in [
        (gpu, "why_no_gpu", lambda: None),
        (gpu, "_target_of", lambda device: DEFAULT_TARGET),
        (gpu, "context_of", lambda device: 1),
        (gpu, "on_device", lambda device: nullcontext()),
        (gpu, "copy_memory", lambda *_: events.append("copy")),
        (fast_launch, "ctxGetCurrent", lambda: 1),
        (calling, "warm_up", lambda device: None),
        (variants, "cached_binary", lambda *_: None),
        (launch.Executable, "__init__", load),
        (launch, "launcher", lambda: launch_kernel),
        (kernel, "call", lambda *arguments: events.append("slow") or slow_path(*arguments)),
        (Torch, "describe", lambda *arguments: replace(describe(*arguments), device=0)),
        (Torch, "allocator", lambda self, shape, *_: lambda: torch.empty(shape)),
        (Torch, "quick_allocator", lambda self, shape, *_: lambda: torch.empty(shape)),
        (Torch, "stream_getter", lambda *_: lambda: streams[-1]),
        (Torch, "workspaces", lambda *_: (lambda *_: WORKSPACE, lambda _: events.append("release"))),
    ]:
        monkeypatch.setattr(owner, name, value)
    flip = nautilus.parse(getattr(request, "param", TEXT))

    def run(*arrays, stream=0, **keywords):
        streams.append(stream)
        configs.clear()
        seen.clear()
        events.clear()
        result = flip(*arrays, **keywords)
        return SimpleNamespace(result=result, seen=seen, events=events, configs=configs, is_slow="slow" in events)

    return run


def test_a_like_call_passes_its_own_addresses_and_scalars(call):
    arrays = torch.zeros(3, 64)
    assert call(arrays[0], by=1).is_slow
    for x, by in [(arrays[0], 5), (arrays[1], 0.5), (arrays[2], -1)]:
        made = call(x, by=by)
        assert made.seen == {"X": x.data_ptr(), "by": by, "W": WORKSPACE, "Y": made.result.data_ptr()}
        assert made.events == ["launch", "launch", "release"]


@pytest.mark.parametrize(("setting", "attributes"), [("", 1), ("0", 0)])
def test_launches_follow_the_stream_and_overlap_unless_that_is_off(call, monkeypatch, setting, attributes):
    monkeypatch.setenv("NAUTILUS_OVERLAP", setting)
    for stream in (0, 1 << 40, 1 << 40, 0):
        assert call(torch.zeros(64), stream=stream).configs == [(stream, attributes)] * 2


def test_each_difference_takes_the_slow_path_once(call):
    x = torch.zeros(256)
    kinds = [
        lambda: call(x[:64]),
        lambda: call(x[1:65]),
        lambda: call(x[:128:2]),
        lambda: call(x[:32]),
        lambda: call(x[:64], plus=1),
        lambda: call(x[:64], plus=2),
        lambda: call(x[:64], by=2),
        lambda: call(x[:64], out=x[64:128]),
        lambda: call(x[:64], out=x[65:129]),
    ]
    assert [kind().is_slow for kind in kinds * 2] == [True] * len(kinds) + [False] * len(kinds)


def test_what_a_launch_cannot_take_as_it_is_is_never_dispatched_from_the_cache(call):
    x = torch.zeros(256)
    call(x[:64], out=x[64:128])
    assert not call(x[64:128], out=x[:64]).is_slow
    assert call(x[:64], out=x[60:124]).events[:2] == ["slow", "copy"]
    for _ in range(2):
        assert call(x[:64]._neg_view(), out=x[64:128]).is_slow
    with pytest.raises(nautilus.ArgumentError, match="X must be f32"):
        call(x[:64].int(), out=x[64:128])
    with pytest.raises(nautilus.ArgumentError, match="takes 1 array"):
        call(x[:64], x[64:128])


def test_a_cached_dispatch_counts_its_write(call):
    x, out = torch.zeros(64), torch.zeros(64)
    call(x, out=out)
    version = out._version
    assert not call(x, out=out).is_slow
    assert out._version == version + 1


UPDATES = "def f(X: f32[N], G: f32[N], V: f32[N]) -> (X', Y: f32[], V') { X'[i] = X[i] + G[i]; Y = 1; V'[i] = 0 }"


@pytest.mark.parametrize("call", [UPDATES], indirect=True)
def test_a_like_call_updates_its_own_arrays(call):
    call(*torch.zeros(3, 64))
    call(*torch.zeros(3, 64), out=torch.zeros(()))
    for out in (None, torch.zeros(())):
        x, g, v = (torch.zeros(64) for _ in range(3))
        found = call(x, g, v, out=out)
        assert not found.is_slow and found.result[0] is x and found.result[2] is v
        assert out is None or found.result[1] is out
        addresses = [tensor.data_ptr() for tensor in (x, g, found.result[1], v)]
        assert [found.seen[name] for name in ("X'", "G", "Y", "V'")] == addresses
        assert (x._version, g._version, v._version) == (1, 0, 1)


@pytest.mark.parametrize("call", [UPDATES], indirect=True)
def test_a_like_call_sees_that_updates_overlap(call):
    call(*torch.zeros(3, 64))
    x, g, _ = torch.zeros(3, 64)
    with pytest.raises(nautilus.errors.ArgumentError, match="the arrays for X' and V' overlap"):
        call(x, g, x)
    with pytest.raises(nautilus.errors.ArgumentError, match="overlaps itself"):
        call(x, g, torch.zeros(1).expand(64))
    found = call(x, x, g)
    assert found.is_slow and found.events.count("copy") == 1 and found.seen["G"] != found.seen["X'"] == x.data_ptr()
