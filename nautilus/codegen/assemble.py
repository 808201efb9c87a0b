"""Makes a module of kernels in the Thread form: their text, their launches and their workspaces."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from nautilus.codegen.batching import batch_launches, may_share_a_launch, smallest_workspaces
from nautilus.codegen.cuda.c_syntax import identifier
from nautilus.codegen.cuda.emit import code_of, comment, definition
from nautilus.codegen.cuda.prelude import prelude_for
from nautilus.codegen.ir.thread import Function
from nautilus.codegen.module import (
    Argument,
    KernelCode,
    Launch,
    LaunchLoop,
    Module,
    Scalar,
    Step,
    TensorMap,
    Workspace,
    overlaps,
)
from nautilus.codegen.overlap import starts_early, with_wait
from nautilus.codegen.to_tiles.fallback import FLAG
from nautilus.codegen.to_tiles.updates import PENDING
from nautilus.codegen.workspaces import share_workspaces, with_tensors_renamed
from nautilus.lang.ir.algorithm import updated_by
from nautilus.lang.ir.expr import ZERO, Expr, maximum, select
from nautilus.schedule.names import fresh
from nautilus.schedule.printer import print_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.recurrences.forms import Barrier
from nautilus.schedule.schedule import Schedule

Version = tuple[Problem, Schedule, Expr]  # it runs where that condition on the dynamic sizes holds


def assemble(
    versions: Sequence[Version], programs: Sequence[tuple[list[Function], Expr]], in_batches: bool = False
) -> Module:
    """The module that runs each program, in turn, where its condition on the dynamic sizes holds."""
    target = versions[0][0].target
    if overlaps(target):
        programs = [([with_wait(function, target) for function in program], when) for program, when in programs]
    functions = by_symbol([function for program, _ in programs for function in program])
    codes = {symbol: code_of(function) for symbol, function in functions.items()}
    light = ((x, code if may_share_a_launch(functions[x], code, target) else None) for x, code in codes.items())
    steps, workspaces = list[Step](), dict[str, Workspace]()
    for number, (program, when) in enumerate(programs):
        spaces = [space for function in program for space in function.workspaces]
        names = {space.name: _name_in_module(space.name, number) for space in spaces}
        steps += (with_tensors_renamed(step, names) for step in _steps(program, light, when))
        for space in spaces:
            name, size = names[space.name], space.bytes if space.name == FLAG else select(when, space.bytes, ZERO)
            earlier = workspaces[name].bytes if name in workspaces else size
            workspaces[name] = Workspace(name, size if size is earlier else maximum(earlier, size))
    module = Module("", target, tuple(steps), tuple(workspaces.values()))
    texts = {symbol: definition(codes[symbol], symbol, x.threads, x.cluster) for symbol, x in functions.items()}
    module, texts = _batched(module, texts) if in_batches else (share_workspaces(module), texts)
    return replace(module, source=_source(versions, "\n".join(texts[launch.function] for launch in module.launches)))


def _name_in_module(workspace: str, program: int) -> str:
    """Keeps the workspaces of programs apart. Only the flag and pending updates pass from one program to the next."""
    is_passed = workspace == FLAG or workspace.endswith(PENDING)
    return workspace if is_passed or program == 0 else f"{workspace} {program}"


def _batched(module: Module, texts: dict[str, str]) -> tuple[Module, dict[str, str]]:
    """Shares workspaces, merges launches into batches, and adds the kernels of those to the texts.

    Small workspaces keep their own memory if that saves a launch.
    """
    found, small = [], smallest_workspaces(module.workspaces)
    for apart in ((), small) if small else ((),):
        shared = share_workspaces(module, apart)
        steps, batches = batch_launches(shared.steps, module.target, lambda name: updated_by(name) or name, texts)
        found.append((replace(shared, steps=steps), texts | batches))
    return min(found, key=lambda pair: len(pair[0].launches))


def _source(versions: Sequence[Version], kernels: str) -> str:
    """Puts the schedules, as a comment, and the prelude in front of some kernels."""
    lines = ["Made by Nautilus, from:"]
    for problem, schedule, _ in versions:
        lines += print_schedule(Schedule(schedule.kernel, schedule.directives, as_written=True), problem).splitlines()
    return "\n".join(filter(None, ["".join(f"{comment(line)}\n" for line in lines), prelude_for(kernels), kernels]))


def _steps(
    program: Iterable[Function], kernels: Iterator[tuple[str, KernelCode | None]], when: Expr, depth: int = 0
) -> Iterator[Step]:
    """The launches of some kernels, which have blocks only where a condition holds, with the loops around them."""
    for loops, functions in groupby(program, key=lambda function: function.host_loops[depth : depth + 1]):
        if loops:
            (loop,), body = loops, tuple(_steps(functions, kernels, when, depth + 1))
            yield LaunchLoop(loop.counter, select(when, loop.count, ZERO), body, loop.carries)
        else:
            yield from (_launch(function, *next(kernels), when) for function in functions)


def _launch(function: Function, symbol: str, code: KernelCode | None, when: Expr) -> Launch:
    blocks, arguments = select(when, function.blocks, ZERO), tuple(_only_if(when, x) for _, x in function.parameters)
    read_only = tuple(at for at, x in enumerate(arguments) if isinstance(x, Scalar) or x.tensor not in function.written)
    shape = blocks, function.threads, function.shared_bytes
    is_cooperative = function.barrier == Barrier.GRID
    waits = starts_early(function)
    return Launch(symbol, *shape, arguments, function.cluster, read_only, code, waits, is_cooperative)


def _only_if(condition: Expr, argument: Argument) -> Argument:
    """An argument for a launch that may be skipped. A tensor map then has no elements, and is never encoded."""
    if not isinstance(argument, TensorMap):
        return argument
    return replace(argument, shape=(select(condition, argument.shape[0], ZERO), *argument.shape[1:]))


def by_symbol(functions: list[Function]) -> dict[str, Function]:
    """Gives each function a distinct C symbol."""
    found: dict[str, Function] = {}
    for function in functions:
        found[fresh(identifier(f"nau.{function.name}"), found)] = function
    return found
