"""Flags the signs of a cliff that show at compile time, and so need no GPU."""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from facts import facts_of

from cliff_finder.catalog import program_named
from cliff_finder.compiling import Call, Compiled, compile_program
from cliff_finder.floor import ProgramFloor, floor_of
from cliff_finder.programs import Program
from nautilus.codegen.lower import lower
from nautilus.errors import NautilusError
from nautilus.lang.arith.simplify import evaluate
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.nvrtc import Usage
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.targets import Target, target_named
from nautilus.tuners.cost.roofline import estimate
from nautilus.tuners.cost.work import Work
from nautilus.tuners.space import works_of

_FEW_SPILLS = 64  # bytes, which come and go with the version of NVRTC
_NARROW = 4  # bytes: with accesses no wider, a thread cannot keep enough in flight to reach the memory's rate
_LARGE_SHARE = 1 / 5  # of a program's bytes: a smaller tensor may be read in any way
_WORKSPACE_SHARE = 1 / 4  # of a program's bytes: written and read, a workspace this large adds half to the traffic
_SMALL = 1 << 20  # bytes, that take less time to move than a launch does
_POOR = 0.5  # an access that uses less of the sectors that it touches is strided
_SLOW = 2  # times the floor

Flag = tuple[str, str]  # its kind, and what was seen


@dataclass(frozen=True)
class _Launch:
    """A kernel of a program."""

    function: str
    facts: str  # its threads, tiles and accesses, as facts.py words them
    work: Work
    usage: Usage
    count: int  # of calls of its def
    seconds: float  # estimated, for all of those
    limit: str  # the resource that takes longest


def check(name: str, target: str, folder: Path | None = None) -> dict[str, Any]:
    """Compiles a program, and gives its estimate, its floor and its flags. With a `folder`, its code goes there."""
    program, gpu, start = program_named(name), target_named(target), time.perf_counter()
    floor = floor_of(program, gpu)
    try:
        compiled = compile_program(program, target)
    except NautilusError as error:
        return {"flags": [("refusal", str(error))]}
    compile_seconds = time.perf_counter() - start
    launches = [launch for call in compiled.calls for launch in _launches(call, gpu)]
    seconds, workspace = sum(launch.seconds for launch in launches), _workspace(program, compiled, floor)
    flags = [*_failures(compiled), *(flag for launch in launches for flag in _kernel_flags(launch, floor))]
    if not compiled.fallbacks:
        flags += _lost_tensor_cores(launches, floor, gpu)
    if workspace - program.bytes_between_layers > max(_WORKSPACE_SHARE * floor.bytes, _SMALL):
        flags.append(("workspace", f"{workspace / 1e6:.0f} MB, for {floor.bytes / 1e6:.0f} MB of inputs and outputs"))
    if seconds > _SLOW * floor.seconds and floor.bytes > _SMALL:
        slowest = max(launches, key=lambda launch: launch.seconds)
        share = f"{slowest.function} takes {slowest.seconds / seconds:.0%}"
        flags.append(("slow", f"{seconds / floor.seconds:.1f} times the floor; {share}, limited by {slowest.limit}"))
    kernels = [{"name": x.function, "estimate": x.seconds, "limit": x.limit, "facts": x.facts} for x in launches]
    if folder:
        _write(folder / name, program, compiled)
    figures = {"floor": floor.seconds, "estimate": seconds, "workspace": workspace, "compile seconds": compile_seconds}
    return {**figures, "flags": list(dict.fromkeys(flags)), "kernels": kernels}


def _launches(call: Call, target: Target) -> Iterator[_Launch]:
    """The kernels of a call, without those that compute a checked sum again for extreme values."""
    problem, schedule = call.variant.problem, call.variant.choice.schedule
    module = lower(problem, schedule)
    binary = cached_binary(module.source, module.target)
    works = works_of(problem, apply_schedule(problem, schedule), {})
    for launch, work, facts in zip(module.launches, works, facts_of(call.variant), strict=True):
        if work.tasks:
            guess, usage = estimate(work, target), binary.functions[launch.function]
            limit = max(guess.bounds, key=guess.bounds.__getitem__)
            yield _Launch(launch.function, facts, work, usage, call.count, call.count * guess.seconds, limit)


def _workspace(program: Program, compiled: Compiled, floor: ProgramFloor) -> int:
    """The bytes that are written besides the results: between defs, and between the kernels of one."""
    results = floor.bytes - sum(tensor.nbytes for tensor in program.empty_arguments("meta"))
    between = sum(call.count * call.result_bytes for call in compiled.calls) - results
    inside = (call.count * evaluate(x.bytes, {}) for call in compiled.calls for x in call.variant.module.workspaces)
    return int(max(between, 0) + sum(inside))


def _failures(compiled: Compiled) -> Iterator[Flag]:
    for fault in compiled.faults:
        yield "crash", fault
    for fallback in compiled.fallbacks:
        yield (
            "refusal" if "did not compile" in fallback.reason else "fallback",
            f"{fallback.operator}: {fallback.reason}",
        )


def _kernel_flags(launch: _Launch, floor: ProgramFloor) -> Iterator[Flag]:
    name, work = launch.function, launch.work
    if (local := max(launch.usage.spill_bytes, launch.usage.stack_bytes)) > _FEW_SPILLS:
        yield "spills", f"{name} keeps {local} bytes a thread in local memory"
    if launch.facts.endswith("serialized") and work.unit and work.unit.is_async:
        yield "serialized", f"ptxas does not overlap the wgmma instructions of {name}"
    for tensor, width in re.findall(r", (\S+) by (\d+)", launch.facts):
        tile = work.kernel.tiles[tensor]
        if math.prod(tile.extents) * tile.dtype.bytes < max(_LARGE_SHARE * floor.bytes, _SMALL):
            continue
        if (size := int(width) * tile.dtype.bytes) <= _NARROW:
            yield "narrow", f"{name} moves {tensor} {size} bytes at a time"
        if tensor in work.worst and (used := work.worst[tensor].efficiency) < _POOR:
            yield "strided", f"{name} uses {used:.0%} of the sectors that an access to {tensor} touches"


def _lost_tensor_cores(launches: list[_Launch], floor: ProgramFloor, target: Target) -> Iterator[Flag]:
    """Flags products on ordinary instructions, if they are over a third of all and take over half the floor."""
    done = sum(x.work.tensor_operations * x.work.tasks * x.work.launches * x.count for x in launches)
    left = floor.tensor_operations - done
    if left > floor.tensor_operations / 3 and left / target.fma_rate > floor.seconds / 2:
        yield "no tensor cores", f"for {left / floor.tensor_operations:.0%} of {floor.tensor_operations:.2g} operations"


def _write(folder: Path, program: Program, compiled: Compiled) -> None:
    """Writes the defs, and the completed schedule and the CUDA of each, in place of those of an earlier run."""
    files = {"defs.nau": f"# {program}\n{compiled.source}"}
    for at, call in enumerate(compiled.calls):
        files[f"{at}_{call.name}.schedule"] = call.variant.text
        files[f"{at}_{call.name}.cu"] = call.variant.module.source
    folder.mkdir(parents=True, exist_ok=True)
    for old in (*folder.glob("[0-9]*_*.schedule"), *folder.glob("[0-9]*_*.cu")):
        old.unlink()
    for file, text in files.items():
        (folder / file).write_text(text, encoding="utf-8")
