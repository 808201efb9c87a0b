"""The calls of a model link into modules, which give its results in no more memory than the single calls take."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
from frontends.test_partition import layers

import nautilus
from nautilus.codegen.cuda.export.interface import Part
from nautilus.codegen.module import Launch, Module, Pointer
from nautilus.frontends.compile.execution import BoundStep
from nautilus.frontends.compile.linked_run import RunCutter, _CompiledCalls
from nautilus.frontends.compile.linking import ModuleCall, link
from nautilus.frontends.compile.memory import ArrayMemory
from nautilus.frontends.compile.partition import partition
from nautilus.frontends.compile.run import Runner
from nautilus.frontends.compile.steps import ArraySlot, last_uses
from nautilus.frontends.compile.strides import Layouts, StridedPlace
from nautilus.frontends.graph.symbolic import index, symbol, value_of
from nautilus.frontends.graph.tensors import compute, placeholder
from nautilus.frontends.ops.arithmetic import elementwise, full, matmul, reduce
from nautilus.frontends.ops.recurrences import Steps
from nautilus.lang.ir.dtypes import F32, U8
from nautilus.lang.ir.expr import ONE, ZERO
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.emulator import emulate
from nautilus.runtime.launch import Executable, workspace_offsets
from nautilus.runtime.libraries import NUMPY
from nautilus.targets import DEFAULT_TARGET

MEGABYTE = 1 << 20


def copies(uses, megabytes):
    """For each list of slots, a call that reads all but the last and writes that. Slots that none writes are passed."""
    tensors = [placeholder(f"t{at}", (size * MEGABYTE,), U8) for at, size in enumerate(megabytes)]
    written = {slots[-1] for slots in uses}
    slots = {x: ArraySlot(at, (1,), x.shape[0], at not in written) for at, x in enumerate(tensors)}
    calls = []
    for used in uses:
        launch = Launch("copy", ONE, 32, 0, tuple(Pointer(f"p{at}") for at in used))
        places = {f"p{at}": StridedPlace(tensors[at], tensors[at].shape, (1,)) for at in used}
        calls.append(ModuleCall(Module("source", DEFAULT_TARGET, (launch,)), places, {}))
    return tensors, slots, calls


def cut(uses, megabytes, outputs):
    """The number of calls and the megabytes of workspace in each run."""
    _, slots, calls = copies(uses, megabytes)
    steps = [BoundStep(None, None, tuple((x, None) for x in used[:-1]), (used[-1],), ()) for used in uses]
    dead = last_uses(steps, [(x, None) for x in outputs])
    steps = [BoundStep(None, None, x.operands, x.results, (), dropped) for x, dropped in zip(steps, dead, strict=True)]
    return [(len(run.steps), run.scratch_bytes // MEGABYTE) for run in RunCutter(steps, calls, slots, {}, {}).runs()]


def test_a_chain_passes_through_two_workspaces():
    tensors, _, calls = copies([[at, at + 1] for at in range(8)], [1] * 9)
    linked = link(calls, {tensors[0]: Part("X", ZERO), tensors[-1]: Part("Y", ZERO)}, index)
    assert workspace_offsets(linked.module.workspaces, {})[1] == 2 * MEGABYTE
    names = [[argument.tensor for argument in launch.arguments] for launch in linked.module.launches]
    assert (names[0][0], names[-1][1]) == ("X", "Y")
    assert all(a[1] == b[0] != b[1] for a, b in pairwise(names))


def test_small_tensors_are_one_run():
    assert cut([[at, at + 1] for at in range(8)], [1] * 9, [8]) == [(8, 2)]


def test_a_large_output_is_not_allocated_beside_the_workspaces_of_all_calls():
    runs = cut([[at, at + 1] for at in range(8)], [*[50] * 8, 800], [8])
    assert runs[-1] == (1, 0)
    assert runs[0] == (4, 100)


def test_saved_activations_are_freed_while_gradients_are_made():
    """Each of 8 calls reads one argument and writes one output, so alone they never hold more than 9 of the 16."""
    assert cut([[at, 8 + at] for at in range(8)], [100] * 16, range(8, 16)) == [(1, 0)] * 8


def model(length):
    inputs, y = layers(2, length, 16, 2, F32)
    plan = partition([y])

    def runner(device, memory):
        return Runner(
            plan, inputs, lambda piece: nautilus.parse(piece.source, device=device, dynamic=piece.sizes), memory
        )

    return runner


def arrays_for(length):
    shapes = [x.shape for x in layers(2, length, 16, 2, F32)[0]]
    return [np.random.default_rng(at).normal(size=shape).astype(np.float32) / 2 for at, shape in enumerate(shapes)]


@pytest.mark.gpu
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_linked_model_gives_the_bits_of_its_single_calls(is_dynamic, monkeypatch):
    cupy = pytest.importorskip("cupy")
    runner, sizes = model(symbol("S") if is_dynamic else 24), {"S": 24} if is_dynamic else {}
    arrays = [cupy.asarray(x) for x in arrays_for(24)]
    (expected,) = runner("gpu", ArrayMemory(cupy))(arrays, sizes)  # a memory that names no GPU is never linked
    linked = runner("gpu", ArrayMemory(cupy, 0))
    for _ in range(70):
        cupy.testing.assert_array_equal(linked(arrays, sizes)[0], expected)

    moved = cupy.empty(arrays[0].size + 1, np.float32)[1:].reshape(arrays[0].shape)
    moved[...] = arrays[0]
    for odd in ([moved, *arrays[1:]], [cupy.asfortranarray(x) for x in arrays]):
        cupy.testing.assert_allclose(linked(odd, sizes)[0], expected, rtol=1e-3, atol=1e-3)

    monkeypatch.setattr(nautilus.Kernel, "__call__", lambda *_, **__: pytest.fail("a def was called alone"))
    cupy.testing.assert_array_equal(linked(arrays, sizes)[0], expected)


def test_a_linked_update_is_given_its_argument():
    old, layouts = placeholder("x", (4, 64), F32), Layouts()
    new = layouts.demand(compute("twice", old.shape, lambda i: old[i] + old[i], F32))
    plan = partition([new], layouts, replaces={new: old})
    runner = Runner(plan, [old], lambda piece: nautilus.parse(piece.source, device="cpu"))
    array = np.ones((4, 64), np.float32)
    assert runner([array])[0] is array and (array == 2).all()
    (call,) = _CompiledCalls(runner.execution().steps, {}, NUMPY, None).calls
    linked = link([call], {old: Part("X", ZERO)}, index).module
    assert [launch.tensors for launch in linked.launches] == [{"X"}] and not linked.workspaces


def test_two_calls_of_a_recurrence_link_with_their_loops():
    """Between the calls lies a workspace, and each has one for its state, which must last through its loop."""
    length, layouts = symbol("L"), Layouts()
    x, weight = placeholder("x", (length, 2, 4), F32), placeholder("weight", (4, 4), F32)
    y = x
    for _ in range(2):
        steps = Steps(length)
        state = elementwise(
            "state", "tanh(h + x)", h=matmul(steps.carry(full((2, 4), 0, F32)), weight), x=steps.element(y)
        )
        y = matmul(steps.run([state], [state]).results[0], weight)
    plan = partition([y := layouts.demand(y)], layouts)

    def load(piece):
        stepped = f"schedule {piece.name} {{ State: step(1) }}" if "State[i <" in piece.source else ""
        return nautilus.parse(piece.source + stepped, device="cpu", dynamic=piece.sizes)

    calls = _CompiledCalls(Runner(plan, [x, weight], load)._at((("L", 5),)).single.steps, {"L": 5}, NUMPY, None)
    outside = {x: Part("X", ZERO), weight: Part("W", ZERO), plan.places[y].root: Part("Y", ZERO)}
    module = link(calls.calls, outside, lambda size: index(value_of(size, {"L": 5}))).with_source()
    assert len(module.loops) == 2

    random = np.random.default_rng(0)
    arrays = {
        name: random.random(shape, np.float32) - 0.5
        for name, shape in {"X": (5, 2, 4), "W": (4, 4), "Y": (5, 2, 4)}.items()
    }
    expected = arrays["X"]
    for _ in range(2):
        states = accumulate(expected, lambda h, x: np.tanh(h @ arrays["W"] + x), initial=np.zeros((2, 4)))
        expected = np.array(list(states))[1:] @ arrays["W"]
    emulate(module, arrays, calls.sizes)
    np.testing.assert_allclose(arrays["Y"], expected, atol=1e-5)


def test_many_tensors_take_few_launches(device):
    """Each tensor is divided by the sum of another. Kernels of one size share their text."""
    olds, layouts = [placeholder(f"x{at}", (n,), F32) for at, n in enumerate([40, 48] * 4)], Layouts()
    totals = [layouts.demand(reduce("sum", x, [0])) for x in olds]
    news = [layouts.demand(elementwise("share", "x / n", x=x, n=n)) for x, n in zip(olds, totals[::-1], strict=True)]
    plan = partition([*news, *totals], layouts)
    runner = Runner(plan, olds, lambda piece: nautilus.parse(piece.source, device="cpu"))
    calls = _CompiledCalls(runner.execution().steps, {}, NUMPY, None).calls
    names = {x: f"t{at}" for at, x in enumerate([*olds, *news, *totals])}
    module = link(calls, {x: Part(name, ZERO) for x, name in names.items()}, index).with_source()
    assert len(module.launches) <= 3 < len(calls) and module.source.count("__global__") == len(module.launches)

    arrays = {name: np.random.default_rng(at).random(x.shape, np.float32) for at, (x, name) in enumerate(names.items())}
    expected = [arrays[f"t{at}"] / arrays[f"t{7 - at}"].sum() for at in range(8)]
    binary = cached_binary(module.source, module.target)
    if device == "gpu":
        cupy = pytest.importorskip("cupy")
        arrays = {name: cupy.asarray(x) for name, x in arrays.items()}
        Executable(module, binary).launch({name: x.data.ptr for name, x in arrays.items()}, {})
        arrays = {name: x.get() for name, x in arrays.items()}
    else:
        arrays = {name: np.array(x) for name, x in arrays.items()}
        emulate(module, arrays, {})
    for x, wanted in zip(news, expected, strict=True):
        np.testing.assert_allclose(arrays[names[x]], wanted, rtol=1e-5)
