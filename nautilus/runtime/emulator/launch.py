"""Runs the launches of a module in order, and turns a fault into a DeviceError."""

import ctypes
import re
import threading

from nautilus.codegen.module import Launch, Module
from nautilus.errors import DeviceError, FailedAssertion
from nautilus.forks import let_forks_pass
from nautilus.instructions import WARPGROUP
from nautilus.lang.arith.simplify import evaluate
from nautilus.runtime.arrays import aligned_bytes
from nautilus.runtime.emulator import build
from nautilus.runtime.emulator.arguments import NamedArrays, Region, Scalars, encode, region, sizes_among
from nautilus.runtime.launch import WORKSPACE_ALIGNMENT
from nautilus.targets import REGISTER_STEP

_POISON = 0xFF  # NaN in every float type
_MARGIN = 4096  # around a workspace: threads may index one without the checked loads and stores
_SIDE_BY_SIDE = 3  # a cooperative launch is run with at most so many blocks
_MOST_REGISTERS = 256  # of a thread, under setmaxnreg
_lock = threading.Lock()  # the runtime holds one cluster


class _Launch(ctypes.Structure):
    """One launch, as native/block.h declares it."""

    _fields_ = (
        ("enter", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("regions", ctypes.POINTER(Region)),
        *((field, ctypes.c_uint64) for field in ("region_count", "blocks", "cluster", "threads", "shared_bytes")),
        *((field, ctypes.c_uint64) for field in ("registers", "seed")),
    )


def emulate(module: Module, arrays: NamedArrays, scalars: Scalars, *, seed: int = 0) -> None:
    """Runs the module on NumPy arrays, and writes its outputs in place. The seed orders blocks and threads."""
    if not module.launches:
        return
    spaces = {}
    for workspace in module.workspaces:
        size = evaluate(workspace.bytes, sizes_among(scalars))
        spaces[workspace.name] = aligned_bytes(size + 2 * _MARGIN, WORKSPACE_ALIGNMENT)
        spaces[workspace.name].fill(_POISON)
    memory = {**arrays, **{name: space[_MARGIN:-_MARGIN] for name, space in spaces.items()}}
    with _lock:
        build.runtime()
    with build.entries(module) as entries:
        by_name = {launch.function: entry for launch, entry in zip(module.launches, entries, strict=True)}
        for launch, counters in module.unrolled(sizes_among(scalars)):
            _run(module, launch, by_name[launch.function], memory, {**counters, **scalars}, seed)
            for name, space in spaces.items():
                if (space[:_MARGIN] != _POISON).any() or (space[-_MARGIN:] != _POISON).any():
                    raise DeviceError(f"kernel {launch.function}: out of bounds: it wrote outside the workspace {name}")


def _attribute(module: Module, launch: Launch, name: str) -> list[int]:
    """The arguments of an attribute in front of the kernel's name; none, if it has no such attribute."""
    others = r"(?:__\w+__\([\d,\s]+\)\s*)*"
    found = re.search(rf"{name}\(([\d,\s]+)\)\s*{others}{re.escape(launch.function)}\b", module.source)
    return [int(number) for number in found[1].split(",")] if found else []


def _bounds(module: Module, launch: Launch) -> tuple[int, int]:
    """The kernel's __launch_bounds__: the most threads in a block, and the fewest blocks on a multiprocessor."""
    threads, *resident = _attribute(module, launch, "__launch_bounds__") or [module.target.threads_per_block]
    return threads, max([1, *resident[:1]])


def _check_cluster(module: Module, launch: Launch, blocks: int) -> None:
    declared, *others = _attribute(module, launch, "__cluster_dims__") or [1]
    start = f"kernel {launch.function} cannot be launched in clusters of {launch.cluster} blocks"
    if declared != launch.cluster or set(others) - {1}:
        raise DeviceError(f"{start}: its __cluster_dims__ is {', '.join(map(str, (declared, *others)))}")
    if blocks % launch.cluster:
        raise DeviceError(f"{start}: the grid has {blocks}")


def _run(module: Module, launch: Launch, entry: build.Entry, arrays: NamedArrays, scalars: Scalars, seed: int) -> None:
    """Checks one launch against the GPU's limits and the kernel's signature, and runs its blocks."""
    target, blocks = module.target, evaluate(launch.blocks, sizes_among(scalars))
    if blocks == 0:
        return
    most_threads, resident = _bounds(module, launch)
    for what, given, least, most in (
        ("blocks", blocks, 1, target.blocks_per_grid),
        ("threads", launch.threads, 1, min(most_threads, target.threads_per_block)),
        ("blocks in a cluster", launch.cluster, 1, target.blocks_per_cluster),
        ("bytes of shared memory", launch.shared_bytes, 0, target.shared_per_block),
    ):
        if not least <= given <= most:
            raise DeviceError(f"kernel {launch.function} cannot be launched with {given} {what}: the limit is {most}")
    _check_cluster(module, launch, blocks)
    cluster = launch.cluster
    if launch.is_cooperative:  # it serves any number of blocks, and those of one cluster run side by side here
        blocks = cluster = min(blocks, _SIDE_BY_SIDE)
    encoded = [encode(argument, arrays, scalars) for argument in launch.arguments]
    signature = "".join(letter for letter, _ in encoded)
    if signature != entry.signature.decode():
        raise DeviceError(
            f"kernel {launch.function} takes parameters {entry.signature.decode()!r}, and is given {signature!r}",
            hint="p is a pointer, m a tensor map, f a float, d a double, and a digit the bytes of another scalar",
        )
    regions = [region(name, array) for name, array in arrays.items()]
    # With setmaxnreg, ptxas starts each thread with all the registers that the bounds allow.
    allowed = target.registers_per_multiprocessor // (max(most_threads, WARPGROUP) * resident)
    registers = min(_MOST_REGISTERS, allowed // REGISTER_STEP * REGISTER_STEP)
    native = _Launch(
        entry.enter,
        (ctypes.c_void_p * len(encoded))(*(value.ctypes.data for _, value in encoded)),
        (Region * len(regions))(*regions),
        *(len(regions), blocks, cluster, launch.threads, launch.shared_bytes, registers, seed),
    )
    done = ctypes.c_uint64(0)
    while done.value < blocks:
        let_forks_pass()
        with _lock:
            report = build.runtime().nau_run_blocks(ctypes.byref(native), ctypes.byref(done))
        if report is not None:
            text = report.decode(errors="replace")
            if message := text.partition(": assertion failed: ")[2]:
                raise FailedAssertion(message)
            raise DeviceError(f"kernel {launch.function}, {text}", hint=_quote(module.source, text))


def _quote(source: str, report: str) -> str | None:
    """Quotes the lines of the source that a report names."""
    lines = source.split("\n")
    numbers = dict.fromkeys(int(number) for number in re.findall(r"\bline (\d+)", report))
    return "\n  ".join(f"{n} | {lines[n - 1].strip()[:200]}" for n in numbers if 0 < n <= len(lines)) or None
