"""Loads a module's binary on a GPU, and launches its kernels."""

import ctypes
import struct
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from cuda.bindings import driver

from nautilus.codegen.module import Argument, Launch, Module, Pointer, Scalar, TensorMap, Workspace
from nautilus.errors import DeviceError
from nautilus.lang.arith.simplify import evaluate
from nautilus.runtime.gpu import call_driver, current_device, describe_status, on_device, target_at_hand
from nautilus.runtime.launch_config import LaunchConfig, config_of, launcher, may_overlap_launches
from nautilus.runtime.nvrtc import Binary
from nautilus.runtime.tensor_maps import Descriptor

ScalarValue = bool | int | float

WORKSPACE_ALIGNMENT = 256
_SLOT = 8  # bytes for each pointer and scalar
_FORMATS = {"bool": "?7x", "i32": "i4x", "u32": "I4x", "f32": "f4x", "i64": "q", "u64": "Q", "f64": "d"}
_DEFAULT_SHARED_BYTES = 48 << 10  # what a kernel may have without asking


@cache
def _load(cubin: bytes, device: int) -> int:
    """Loads a binary on the current GPU. It stays for good: a CUDA graph may outlive the Executable."""
    return int(call_driver(driver.cuModuleLoadData, cubin))


def _function(loaded: int, name: str, shared_bytes: int) -> int:
    """Finds a kernel in a loaded binary, and allows it the shared memory that it needs."""
    function = call_driver(driver.cuModuleGetFunction, loaded, name.encode())
    if shared_bytes > _DEFAULT_SHARED_BYTES:
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call_driver(driver.cuFuncSetAttribute, function, attribute, shared_bytes)
    return int(function)


class LoadedModule:
    """A module whose kernels are on a GPU. `kernels` has the machine code of each, and its name in that."""

    def __init__(self, module: Module, kernels: Mapping[str, tuple[bytes, str]], device: int) -> None:
        self.module, self.device, self.functions = module, device, dict[str, int]()
        with on_device(device):
            for launch in module.launches:
                cubin, name = kernels[launch.function]
                self.functions[launch.function] = _function(_load(cubin, device), name, launch.shared_bytes)


class Executable(LoadedModule):
    """A module and its binary on one GPU: by default, the current one."""

    def __init__(self, module: Module, binary: Binary, device: int | None = None) -> None:
        kernels = {launch.function: (binary.cubin, launch.function) for launch in module.launches}
        super().__init__(module, kernels, current_device() if device is None else device)
        self._plans: dict[tuple[Any, ...], LaunchPlan] = {}
        self._sizes = sorted(_sizes_in(module))

    def launch(self, pointers: Mapping[str, int], scalars: Mapping[str, ScalarValue], stream: int = 0) -> None:
        """Queues the kernels. `scalars` holds the dynamic sizes too.

        If `pointers` lacks the workspaces they come from CuPy's pool, and `stream` must be CuPy's current one.
        """
        sizes = {name: int(scalars[name]) for name in self._sizes}
        key = (*pointers, *sizes.values())
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = LaunchPlan(self, list(pointers), sizes)
        with on_device(self.device):
            scratch = None
            if plan.scratch_bytes:
                import cupy

                scratch = cupy.cuda.alloc(plan.scratch_bytes)
            plan.launch(list(pointers.values()), scratch.ptr if scratch else 0, scalars, stream)


def _sizes_in(module: Module) -> set[str]:
    """The dynamic sizes that the host computes with."""
    maps = [a for launch in module.launches for a in launch.arguments if isinstance(a, TensorMap)]
    formulas = [
        *(launch.blocks for launch in module.launches),
        *(loop.count for loop in module.loops),
        *(workspace.bytes for workspace in module.workspaces),
        *(formula for tensor_map in maps for formula in (*tensor_map.shape, *tensor_map.strides)),
    ]
    return {name for formula in formulas for name in formula.free}


@dataclass(frozen=True)
class _Known:
    """A scalar argument whose value follows from the sizes: one of them, or the counter of a loop."""

    scalar: Scalar
    value: int


def _running(module: Module, sizes: Mapping[str, int]) -> list[tuple[Launch, int, list[Argument | _Known]]]:
    """Lists the launches of a call that have any blocks, each with its count of blocks and its arguments."""
    found = []
    for launch, values in module.unrolled(sizes):
        if (blocks := evaluate(launch.blocks, sizes)) > 0:
            own = [
                _Known(a, values[a.name]) if isinstance(a, Scalar) and a.name in values else a for a in launch.arguments
            ]
            found.append((launch, blocks, own))
    return found


def workspace_offsets(workspaces: Iterable[Workspace], sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """Lays workspaces out in one block of memory. Gives the offset of each, and the size of the block."""
    offsets, size = {}, 0
    for workspace in workspaces:
        offsets[workspace.name] = size
        size += -(-evaluate(workspace.bytes, sizes) // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
    return offsets, size


class LaunchPlan:
    """An executable at known sizes, with its arguments laid out so that a launch writes only addresses and scalars.

    `tensors` gives the order of the addresses at each launch. Workspaces that it does not name share one block of
    `scratch_bytes`, from the caller's allocator, which knows about the caller's streams and graphs.
    """

    def __init__(self, executable: LoadedModule, tensors: Sequence[str], sizes: Mapping[str, int]) -> None:
        module = executable.module
        self.device = executable.device
        self._lock = threading.Lock()  # the driver reads the arguments with the GIL released
        offsets, self.scratch_bytes = workspace_offsets((x for x in module.workspaces if x.name not in tensors), sizes)
        self._offsets = list(offsets.values())
        slots = {name: slot for slot, name in enumerate((*tensors, *offsets))}

        running = _running(module, sizes)
        arguments = dict.fromkeys(argument for _, _, own in running for argument in own)
        scalars = [a for a in arguments if isinstance(a, Scalar)]
        fixed = [a for a in arguments if isinstance(a, _Known)]
        descriptors = {a: Descriptor(a, sizes) for a in arguments if isinstance(a, TensorMap)}

        self._block = ctypes.create_string_buffer(_SLOT * (len(slots) + len(scalars) + len(fixed)))
        self._scalars = [scalar.name for scalar in scalars]
        self._addresses: list[int] | None = None  # those that the block and the descriptors hold
        self._pack_addresses = struct.Struct("Q" * len(slots)).pack_into
        self._pack_scalars = partial(struct.Struct(_format(scalars)).pack_into, self._block, _SLOT * len(slots))
        start = _SLOT * (len(slots) + len(scalars))
        struct.pack_into(_format([a.scalar for a in fixed]), self._block, start, *(a.value for a in fixed))
        order: list[Argument | _Known] = [*map(Pointer, slots), *scalars, *fixed]
        locations = {argument: ctypes.addressof(self._block) + _SLOT * slot for slot, argument in enumerate(order)}
        locations.update({tensor_map: descriptor.location for tensor_map, descriptor in descriptors.items()})

        self._descriptors = [(slots[a.tensor], d) for a, d in descriptors.items() if not d.is_unused]
        self._held: list[object] = [descriptors]  # memory that the driver is given only the address of
        self._configs: list[LaunchConfig] = []
        self._launches: list[tuple[object, object, object]] = []
        self._launch, self._stream, may_overlap = launcher(), 0, may_overlap_launches(self.device)
        for launch, blocks, own in running:
            if blocks > module.target.blocks_per_grid:
                raise DeviceError(
                    f"these sizes need {blocks:,} blocks, and the limit is {module.target.blocks_per_grid:,}"
                )
            if launch.is_cooperative:  # this card may be smaller than the one that the module was made for
                blocks = min(blocks, target_at_hand(self.device).multiprocessors)
            table = (ctypes.c_void_p * len(own))(*(locations[a] for a in own))
            self._configs.append(config_of(launch, blocks, may_overlap))
            function = ctypes.c_void_p.from_param(executable.functions[launch.function])
            self._launches.append((ctypes.byref(self._configs[-1]), function, ctypes.byref(table)))

    def launch(self, addresses: list[int], scratch: int, scalars: Mapping[str, ScalarValue], stream: int) -> None:
        """Queues the kernels, and keeps `addresses`. The GPU's context must be current.

        Every call pays for each line here.
        """
        for offset in self._offsets:
            addresses.append(scratch + offset)
        with self._lock:
            if addresses != self._addresses:  # an allocator often gives the same memory again
                self._addresses = None
                self._pack_addresses(self._block, 0, *addresses)
                for slot, descriptor in self._descriptors:
                    if descriptor.address != addresses[slot]:
                        descriptor.point_at(addresses[slot])
                self._addresses = addresses
            if self._scalars:
                self._pack_scalars(*map(scalars.__getitem__, self._scalars))
            if stream != self._stream:
                self._stream = -1  # if this is interrupted, the next call starts again
                for each in self._configs:
                    each.stream = stream
                self._stream = stream
            for config, function, table in self._launches:
                if status := self._launch(config, function, table, None):
                    failure = describe_status(driver.CUresult(status))
                    raise DeviceError(f"a launch on GPU {self.device} failed: {failure}")


def _format(scalars: Sequence[Scalar]) -> str:
    """Returns the `struct` format that packs each of these scalars into a slot."""
    return "".join(_FORMATS[scalar.dtype.name] for scalar in scalars)
