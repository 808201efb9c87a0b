"""Keeps a graph as it runs on a GPU, so that a second process neither translates it nor imports the compiler.

An entry has the graph's launches with their machine code, and the steps that PyTorch takes between them. It is for a
graph whose trace is kept, and serves while the folder of tuning records is as it was.
"""

import json
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from nautilus.api.schedule_cache import CacheEntry
from nautilus.errors import DeviceError
from nautilus.forks import delaying_forks
from nautilus.frontends.compile.execution import BoundStep, Execution, Launches, LinkedRun, SlotView
from nautilus.frontends.compile.memory import Ints
from nautilus.frontends.pytorch.descriptions import Unstorable, describe, maker, name_of_operator, operator_named
from nautilus.frontends.pytorch.memory import TorchMemory
from nautilus.frontends.pytorch.report import GraphReport
from nautilus.frontends.pytorch.running import FrameworkCall, Modes, Runnable, filled, sent_to, view_of
from nautilus.frontends.pytorch.settings import Settings
from nautilus.runtime import gpu
from nautilus.runtime.cache import records_dir

_OWN_STEPS: dict[str, Callable[..., Any]] = {"sent_to": sent_to, "view_of": view_of}

Stamps = tuple[tuple[str, int, int], ...]


@dataclass(frozen=True)
class _StoredCall:
    """A `BoundStep` whose function is a `FrameworkCall`."""

    target: str
    template: str  # JSON
    strides: Ints | None
    operands: tuple[SlotView, ...]
    results: tuple[int, ...]
    dropped: tuple[int, ...]


@dataclass(frozen=True)
class _StoredRun:
    """An `Execution`, with what goes around it."""

    records: Stamps
    steps: tuple[Launches | _StoredCall, ...]
    other_slots: int  # than those of the arguments
    viewed: tuple[tuple[int, Ints], ...]
    outputs: tuple[SlotView, ...]
    template: str  # of the results, as JSON
    report: GraphReport


class RunCache:
    """The place in the cache for the run of one graph, if it can have one.

    It cannot if its arguments are not on one GPU, or if the options ask for tuning or for the user's files.
    """

    def __init__(self, trace_key: str, devices: Collection[Any], settings: Settings, modes: Modes) -> None:
        self._settings, self._start = settings, time.monotonic()
        self._entry: CacheEntry | None = None
        gpus = [(memory, place[1]) for memory in map(TorchMemory, devices) if (place := memory.on_gpu())]
        if len(gpus) == 1 and not settings.tune and settings.folder is None:
            ((self._memory, number),) = gpus
            with suppress(DeviceError):  # the first run reports it
                key = [trace_key, gpu.target_at_hand(number), settings.target, settings.math, modes]
                self._entry, self._records = CacheEntry("runs", key), _stamps_of_records()

    @delaying_forks()
    def read(self) -> Runnable | None:
        """Loads the stored run, and hands its report to the user's function; or gives None."""
        stored = self._entry.read(_StoredRun) if self._entry else None
        if stored is None or stored.records != self._records:
            return None
        make = maker({})

        def step(x: Launches | _StoredCall) -> BoundStep | LinkedRun:
            if isinstance(x, Launches):
                return LinkedRun(x, self._memory)
            target = _OWN_STEPS.get(x.target) or operator_named(x.target)
            call = FrameworkCall(target, make(json.loads(x.template)), x.strides)
            return BoundStep(None, call, x.operands, x.results, (), x.dropped)

        steps, rest = list(map(step, stored.steps)), [None] * stored.other_slots
        execution = Execution(self._memory, steps, rest, stored.viewed, stored.outputs)
        if self._settings.report:
            self._settings.report(replace(stored.report, seconds=time.monotonic() - self._start))
        return _RestoredGraph(execution, make(json.loads(stored.template)), self._memory.device.index)

    def write(self, execution: Execution, template: Any, report: GraphReport) -> None:
        """Stores a graph that has run, unless a step of it cannot be described."""
        if self._entry and execution.memory == self._memory and all(slot is None for slot in execution.rest):
            with suppress(Unstorable):
                steps, results = tuple(map(_stored, execution.steps)), json.dumps(describe(template))
                slots = len(execution.rest), execution.viewed, execution.outputs
                self._entry.write(_StoredRun(self._records, steps, *slots, results, report))


def _stored(step: BoundStep | LinkedRun) -> Launches | _StoredCall:
    if isinstance(step, LinkedRun):
        return step.launches
    if not isinstance(call := step.function, FrameworkCall):
        raise Unstorable
    target = call.target.__name__ if call.target in _OWN_STEPS.values() else name_of_operator(call.target)
    template = json.dumps(describe(call.template))
    return _StoredCall(target, template, call.strides, step.operands, step.results, step.dropped)


def _stamps_of_records() -> Stamps:
    """The path, the size and the time of change of each tuning record."""
    stamps = []
    with suppress(OSError), os.scandir(records_dir()) as items:
        for item in items:
            with suppress(OSError):
                stamps.append((item.path, item.stat().st_size, item.stat().st_ctime_ns))
    return tuple(sorted(stamps))


class _RestoredGraph(Runnable):
    """Runs a graph from the cache."""

    def __init__(self, execution: Execution, template: Any, device: int | None) -> None:
        super().__init__()
        self._execution, self._template, self._device = execution, template, device

    def __call__(self, arguments: list[Any]) -> Any:
        if self._device is not None and self._device != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                return self(arguments)
        return filled(self._template, self._execution.consume(arguments))
