"""The harness, which lives in the measuring process: it holds the data on the GPU, and runs, checks and times code."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from nautilus.codegen.module import Module
from nautilus.lang.ir.algorithm import Algorithm, Tensor
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.launch import ScalarValue, workspace_offsets
from nautilus.runtime.nvrtc import Binary
from nautilus.schedule.problem import Problem
from nautilus.tuners.measure.device import BoundModule, MeasuringDevice
from nautilus.tuners.measure.inputs import Array, BufferLayout, poisoned_buffer, random_array, random_floats
from nautilus.tuners.measure.output_check import CheckResult, OutputCheck
from nautilus.tuners.measure.sampled_check import Oracle

_SAMPLE_SECONDS = 0.01  # of runs, for one candidate in the search or one turn in the finals
_MOST_RUNS = 25  # in such a sample, however short the kernel
_HOPELESS = 1.5  # a candidate this many times slower than the best is not timed further
_WARM_UP = 0.4  # the share of the finals that lets the clock settle, and only decides who stays in
_LAST_FEW = 3  # finalists that stay in after the warm-up
_HICCUP = 20e-6  # seconds by which the first timing of a short kernel may be too long
_SCRATCH_POISON = 0xFF  # a NaN in every float type
REFERENCE_SECONDS = 6.0  # the most that the reference may take to check one output


@dataclass(frozen=True)
class Setup:
    """Describes one call, so that another process can repeat it. Floats are left out, and are drawn at random there."""

    problem: Problem
    static: Algorithm
    sizes: Mapping[str, int]
    scalars: Mapping[str, ScalarValue]
    inputs: Mapping[str, Array]  # the others are drawn at random
    seed: int


class Harness:
    """Runs candidates for one call on one GPU. `reference_seconds` limits each of its questions to the reference."""

    def __init__(
        self, setup: Setup, make_device: Callable[[], MeasuringDevice], reference_seconds: float = REFERENCE_SECONDS
    ) -> None:
        self._setup = setup
        with ThreadPoolExecutor(1) as background:  # starting a GPU takes about a second, and drawing the data may too
            prepared = background.submit(self._prepare)
            self._device = device = make_device()
            buffers = prepared.result()
        self._pointers: dict[str, int] = {}
        starts = {}
        for name, (place, buffer) in buffers.items():
            address = starts[name] = device.allocate(place.bytes)
            device.upload(address, buffer)
            self._pointers[name] = address + place.origin * place.dtype.bytes
        inputs = {name: place.view(buffer) for name, (place, buffer) in buffers.items()}
        oracle = Oracle(setup.static, inputs, setup.scalars, setup.problem.math, reference_seconds)
        rng = np.random.default_rng(setup.seed)
        updates = setup.static.updates
        olds = {new: starts[old] for new, old in updates.items()}
        self._checks = [
            OutputCheck(device, setup.problem.target, x.name, self._place(x), oracle, rng, olds.get(x.name))
            for x in setup.static.outputs
        ]
        self._pointers |= {check.name: check.pointer for check in self._checks}
        self._pointers |= {old: self._pointers[new] for new, old in updates.items()}
        self._scratch: list[tuple[int, int]] = []  # addresses and sizes of blocks that all candidates share
        self._runs: dict[str, BoundModule] = {}

    def load(self, key: str, module: Module, binary: Binary) -> None:
        """Loads a candidate's code under a key, with workspaces in memory that all candidates share."""
        offsets, size = workspace_offsets(module.workspaces, self._setup.sizes)
        if offsets:
            size = max(size, 1)  # even empty workspaces need an address
        available = self._scratch[-1][1] if self._scratch else 0
        if size > available:
            size = max(size, 2 * available)
            self._scratch.append((self._device.allocate(size), size))
        pointers = self._pointers | {name: self._scratch[-1][0] + offset for name, offset in offsets.items()}
        self._runs[key] = self._device.bind(module, binary, pointers, {**self._setup.scalars, **self._setup.sizes})

    def run(self, key: str) -> None:
        """Runs a candidate once, after overwriting all that an earlier one left."""
        for address, size in self._scratch:
            self._device.fill(address, _SCRATCH_POISON, size)
        for check in self._checks:
            check.poison()
        self._runs[key]()
        self._device.wait()

    def check(self) -> CheckResult:
        """Checks the outputs of the last run. The first that pass are kept, to compare later ones with in full.

        Outputs that the reference is too slow to verify are not kept yet.
        """
        earlier_fault, is_unverified = None, False
        for output in self._checks:
            result = output.check()
            earlier_fault, is_unverified = earlier_fault or result.earlier_fault, is_unverified or result.is_unverified
            if result.fault:
                return CheckResult(result.fault, earlier_fault)
        if not is_unverified:
            self.keep()
        return CheckResult(None, earlier_fault, is_unverified)

    def keep(self) -> None:
        """Keeps the last run's outputs as those that later runs are compared with."""
        for check in self._checks:
            check.keep()

    def check_other(self, setup: Setup, module: Module) -> CheckResult:
        """Runs and checks the code of another call, on the same GPU."""
        other = Harness(setup, lambda: self._device)
        other.load("", module, cached_binary(module.source, module.target, guard=True))
        other.run("")
        return other.check()

    def time(self, key: str, best: float | None) -> float:
        """Returns a candidate's median time. One that is far slower than the `best` so far is timed only once."""
        times = self._device.time(self._runs[key], 1)
        if best is None or times[0] < _HOPELESS * best + _HICCUP:
            times += self._device.time(self._runs[key], max(2, _runs_for(times[0])))
        return statistics.median(times)

    def finals(self, keys: Sequence[str], seconds: float) -> dict[str, list[float]]:
        """Times the best candidates again, and returns the timings of the fastest few.

        They take turns, because the GPU's clock slows down as it warms.
        """
        start = time.monotonic()
        warm_up = self.take_turns(keys, _WARM_UP * seconds)
        rest = sorted(keys, key=lambda key: statistics.median(warm_up[key][len(warm_up[key]) // 2 :]))[:_LAST_FEW]
        return self.take_turns(rest, start + seconds - time.monotonic())

    def take_turns(self, keys: Sequence[str], seconds: float) -> dict[str, list[float]]:
        """Times the candidates round after round: at least once, and not again if that round would end too late."""
        timings: dict[str, list[float]] = {key: [] for key in keys}
        order, until = list(keys), time.monotonic() + seconds
        while True:
            began = time.monotonic()
            for key in order:
                times = timings[key]
                times += self._device.time(self._runs[key], _runs_for(times[-1]) if times else 1)
            order = order[1:] + order[:1]  # so that none always follows the same rival
            now = time.monotonic()
            if now + (now - began) > until:
                return timings

    def _place(self, tensor: Tensor) -> BufferLayout:
        return BufferLayout.of(tensor, self._setup.problem.views[tensor.name], self._setup.sizes)

    def _prepare(self) -> dict[str, tuple[BufferLayout, Array]]:
        """Fills a buffer on the host for each input."""
        setup, rng = self._setup, np.random.default_rng(self._setup.seed)
        buffers = {}
        for tensor in setup.static.inputs:
            place = self._place(tensor)
            if tensor.dtype.is_float and tensor.name not in setup.inputs:
                buffer = random_floats(tensor.dtype, place.length, rng)
            else:
                buffer = np.zeros(place.length, tensor.dtype.numpy)
                given = setup.inputs.get(tensor.name)
                place.view(buffer)[...] = random_array(setup.static, tensor, rng) if given is None else given
            if tensor.name in setup.static.updates.values():  # it is an output too, with poison around it
                values, buffer = place.view(buffer), poisoned_buffer(place)
                place.view(buffer)[...] = values
            buffers[tensor.name] = place, buffer
        return buffers


def _runs_for(seconds: float) -> int:
    """Chooses how many runs of a kernel that takes this long make up one sample."""
    return min(_MOST_RUNS, math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-9)))
