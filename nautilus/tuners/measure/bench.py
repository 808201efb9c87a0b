"""What the measuring process does: holds the data on the card, and runs, checks and times each candidate."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from nautilus.codegen.module import Module
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.algorithm import Algorithm, Tensor
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.launch import ScalarValue
from nautilus.runtime.nvrtc import Binary
from nautilus.schedule.problem import Problem
from nautilus.tuners.measure.check import OutputCheck, Verdict
from nautilus.tuners.measure.device import Card, Run
from nautilus.tuners.measure.inputs import Array, Placement, random_array, random_floats
from nautilus.tuners.measure.sampled_check import Oracle

_SAMPLE_SECONDS = 0.01  # of runs, for one candidate in the search or one turn in the finals
_MOST_RUNS = 25
_HOPELESS = 1.5  # a candidate this many times slower than the best is not timed further
_HEAT = 0.4  # the share of the finals that lets the clock settle, and only decides who stays in
_LAST_FEW = 3
REFERENCE_SECONDS = 6.0  # the most that the reference may take to judge one output


@dataclass(frozen=True)
class Setup:
    """One call, without its floats."""

    problem: Problem
    static: Algorithm
    sizes: Mapping[str, int]
    scalars: Mapping[str, ScalarValue]
    inputs: Mapping[str, Array]  # the others are drawn at random
    seed: int


class Bench:
    def __init__(self, setup: Setup, make_card: Callable[[], Card], patience: float = REFERENCE_SECONDS) -> None:
        self._setup = setup
        with ThreadPoolExecutor(1) as host:  # starting a card takes about a second, and drawing the data may too
            prepared = host.submit(self._prepare)
            self._card = card = make_card()
            buffers = prepared.result()
        self._pointers: dict[str, int] = {}
        for name, (place, buffer) in buffers.items():
            address = card.allocate(place.bytes)
            card.upload(address, buffer)
            self._pointers[name] = address + place.origin * place.dtype.bytes
        inputs = {name: place.view(buffer) for name, (place, buffer) in buffers.items()}
        oracle = Oracle(setup.static, inputs, setup.scalars, setup.problem.math, patience)
        rng = np.random.default_rng(setup.seed)
        self._checks = [
            OutputCheck(card, setup.problem.target, tensor.name, self._place(tensor), oracle, rng)
            for tensor in setup.static.outputs
        ]
        self._pointers |= {check.name: check.pointer for check in self._checks}
        self._scratch: list[tuple[int, int]] = []  # addresses and sizes of blocks that all candidates share
        self._runs: dict[str, Run] = {}

    def load(self, key: str, module: Module, binary: Binary) -> None:
        offsets, size = {}, 0
        for workspace in module.workspaces:
            offsets[workspace.name] = size
            size += -(-max(1, evaluate(workspace.bytes, self._setup.sizes)) // 256) * 256
        held = self._scratch[-1][1] if self._scratch else 0
        if size > held:
            size = max(size, 2 * held)
            self._scratch.append((self._card.allocate(size), size))
        pointers = self._pointers | {name: self._scratch[-1][0] + offset for name, offset in offsets.items()}
        self._runs[key] = self._card.bind(module, binary, pointers, {**self._setup.scalars, **self._setup.sizes})

    def run(self, key: str) -> None:
        """Once, with nothing left of an earlier candidate's results."""
        for address, size in self._scratch:
            self._card.fill(address, 0xFF, size)
        for check in self._checks:
            check.poison()
        self._runs[key]()
        self._card.wait()

    def check(self) -> Verdict:
        """Judges the last run. The first that passes is kept, for the whole of later ones to be compared with.

        One that the reference is too slow to vouch for is not kept yet.
        """
        earlier_fault, is_unvouched = None, False
        for check in self._checks:
            verdict = check.judge()
            earlier_fault, is_unvouched = earlier_fault or verdict.earlier_fault, is_unvouched or verdict.is_unvouched
            if verdict.fault:
                return Verdict(verdict.fault, earlier_fault)
        if not is_unvouched:
            self.keep()
        return Verdict(None, earlier_fault, is_unvouched)

    def keep(self) -> None:
        for check in self._checks:
            check.keep()

    def check_other(self, setup: Setup, module: Module) -> Verdict:
        """Runs and judges the code of another call, on the same card."""
        other = Bench(setup, lambda: self._card)
        other.load("", module, cached_binary(module.source, module.target, guard=True))
        other.run("")
        return other.check()

    def time(self, key: str, best: float | None) -> float:
        times = self._card.time(self._runs[key], 1)
        if best is None or times[0] < _HOPELESS * best + 20e-6:  # a short kernel's first timing may include a hiccup
            times += self._card.time(self._runs[key], max(2, _runs_for(times[0])))
        return statistics.median(times)

    def race(self, keys: Sequence[str], seconds: float) -> dict[str, list[float]]:
        """The timings of the fastest few. They take turns, because the clock sinks as the card warms."""
        start = time.monotonic()
        heat = self.take_turns(keys, _HEAT * seconds)
        rest = sorted(keys, key=lambda key: statistics.median(heat[key][len(heat[key]) // 2 :]))[:_LAST_FEW]
        return self.take_turns(rest, start + seconds - time.monotonic())

    def take_turns(self, keys: Sequence[str], seconds: float) -> dict[str, list[float]]:
        """At least one round, and no later one that would end too late."""
        timings: dict[str, list[float]] = {key: [] for key in keys}
        order, until = list(keys), time.monotonic() + seconds
        while True:
            began = time.monotonic()
            for key in order:
                times = timings[key]
                times += self._card.time(self._runs[key], _runs_for(times[-1]) if times else 1)
            order = order[1:] + order[:1]  # so that none always follows the same rival
            if 2 * time.monotonic() - began > until:
                return timings

    def _place(self, tensor: Tensor) -> Placement:
        return Placement.of(tensor, self._setup.problem.views[tensor.name], self._setup.sizes)

    def _prepare(self) -> dict[str, tuple[Placement, Array]]:
        """The inputs' buffers."""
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
            buffers[tensor.name] = place, buffer
        return buffers


def _runs_for(seconds: float) -> int:
    return min(_MOST_RUNS, math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-9)))
