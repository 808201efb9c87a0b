"""Cards on which chosen candidates misbehave: the emulator with made-up times, and a real one."""

import os
import re
import threading
from dataclasses import replace

import numpy as np

from nautilus.codegen.module import Launch, Module
from nautilus.lang.ir.expr import ONE
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.emulator import emulate
from nautilus.targets import DEFAULT_TARGET
from nautilus.tuners.measure.device import CudaDevice

TEXT = """
def double(X: f32[N]) -> Y: f32[N] { Y[i] = 2 * X[i] }
schedule double {
  Y: split(i, ?{CHOICES}) -> io, ii; bind(io, to=block); bind(ii, to=thread)
  as_written()
}
"""
X = np.arange(1000, dtype=np.float32)

_BODIES = {
    "idle": "",
    "crash": 'asm volatile("trap;");',
    "hang": "for (long long start = clock64(); clock64() - start < 30000000000ll;) {}",  # about 20 s
}


def factor(text):
    """Candidates are told apart by their one split, which the CUDA quotes."""
    found = re.search(r"split\(i, (\d+)\)", text)
    return found and int(found[1])


class EmulatedCard:
    """A run takes a microsecond for each unit of its factor, unless it does nothing."""

    def __init__(self, faults):
        self._faults, self._blocks = faults, {}

    def _from(self, address):
        start = max(start for start in self._blocks if start <= address)
        return self._blocks[start][address - start :]

    def allocate(self, size):
        memory = np.zeros(size + 256, np.uint8)
        memory = memory[-memory.ctypes.data % 256 :]
        self._blocks[memory.ctypes.data] = memory
        return memory.ctypes.data

    def upload(self, address, data):
        self._from(address)[: data.nbytes] = np.frombuffer(data.tobytes(), np.uint8)

    def download(self, address, size):
        return self._from(address)[:size].copy()

    def fill(self, address, byte, size):
        self._from(address)[:size] = byte

    def copy(self, destination, source, size):
        self._from(destination)[:size] = self._from(source)[:size]

    def bind(self, module, binary, pointers, scalars):
        fault = self._faults.get(factor(module.source))

        def run():
            if fault == "crash":
                os._exit(9)
            if fault == "hang":
                threading.Event().wait()
            if fault is None:
                emulate(module, {name: self._from(address) for name, address in pointers.items()}, scalars)

        run.seconds = 1e-7 if fault else 1e-6 * (factor(module.source) or 1)
        return run

    def wait(self):
        pass

    def time(self, run, count):
        threading.Event().wait(0.02)
        return [run.seconds] * count


class FaultyCudaCard(CudaDevice):
    def __init__(self, faults):
        super().__init__(0)
        self._faults = faults

    def bind(self, module, binary, pointers, scalars):
        if fault := self._faults.get(factor(module.source)):
            source = f'extern "C" __global__ void faulty() {{ {_BODIES[fault]} }}'
            module = Module(source, module.target, (Launch("faulty", ONE, 1, 0, ()),))
            binary = cached_binary(source, module.target)
        return super().bind(module, binary, pointers, scalars)


class SharedCard(EmulatedCard):
    """Other work makes the first timings of the fastest candidate slow, and then every third run of any."""

    runs = 0

    def time(self, run, count):
        seen, run.timed = getattr(run, "timed", 0), getattr(run, "timed", 0) + 1
        times = []
        for _ in range(count):
            self.runs += 1
            is_unlucky = run.seconds == 32e-6 and seen < 2
            times.append(run.seconds * (1.08 if is_unlucky else 1.5 if seen >= 2 and self.runs % 3 == 0 else 1))
        threading.Event().wait(0.02)
        return times


def cluster_card():
    """In a test's cluster, the second GPU of a node is of another kind."""
    return replace(DEFAULT_TARGET, card="Other" if os.environ["CUDA_VISIBLE_DEVICES"] == "1" else "Usual")


class ClusterCard(EmulatedCard):
    """The other kind would win every race."""

    def time(self, run, count):
        return [time / (100 if cluster_card().card == "Other" else 1) for time in super().time(run, count)]


class CountingCard(EmulatedCard):
    """For a kernel of 128 results that are each K, too many terms to emulate. Smaller copies of it are emulated."""

    K, _large = 1 << 29, None

    def bind(self, module, binary, pointers, scalars):
        fault = self._faults.get(factor(module.source))
        if "Y" not in pointers:
            return super().bind(module, binary, pointers, scalars)
        self._large = self._large or pointers["Y"]  # the search's own output comes first
        is_large = pointers["Y"] == self._large

        def run():
            if fault == "idle":
                return
            results = self._from(pointers["Y"])[: 4 * 128].view(np.float32)
            if is_large:
                results[:] = self.K
            else:
                emulate(module, {name: self._from(address) for name, address in pointers.items()}, scalars)
            if fault == "doubled":
                results[0] *= 2

        run.seconds = 1e-7 if fault else 1e-6 * factor(module.source)
        return run
