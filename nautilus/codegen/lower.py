"""Lowering: the one list of passes from a completed schedule to CUDA."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Literal

from nautilus.codegen.cuda.c_syntax import identifier
from nautilus.codegen.cuda.emit import comment, emit
from nautilus.codegen.cuda.prelude import prelude_for
from nautilus.codegen.ir.print_tile import list_kernel, list_loops
from nautilus.codegen.ir.thread import Function
from nautilus.codegen.ir.tile import TileKernel
from nautilus.codegen.module import Argument, Launch, Module, TensorMap, Workspace
from nautilus.codegen.passes.allocate import allocate
from nautilus.codegen.passes.barriers import synchronize
from nautilus.codegen.passes.infer_layouts import infer_layouts
from nautilus.codegen.passes.overlap_mma import lag_products
from nautilus.codegen.passes.pipeline import pipeline
from nautilus.codegen.passes.select_instructions import select_instructions
from nautilus.codegen.passes.swizzle import arrange_shared
from nautilus.codegen.passes.warp_specialize import assign_roles
from nautilus.codegen.to_threads.cleanup import name_values, prune, unroll
from nautilus.codegen.to_threads.distribute import distribute
from nautilus.codegen.to_tiles.fallback import only_if_flagged
from nautilus.codegen.to_tiles.kernels import build_tiles
from nautilus.codegen.workspaces import share_workspaces
from nautilus.errors import ScheduleError
from nautilus.lang.ir.expr import TRUE, ZERO, Expr, maximum, select
from nautilus.schedule.completion import complete
from nautilus.schedule.holes import Chooser
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.plan import Plan
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.printer import print_schedule
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule

TILE_PASSES: tuple[Callable[[TileKernel], TileKernel], ...] = (
    select_instructions,
    infer_layouts,
    arrange_shared,
    pipeline,
    assign_roles,
    synchronize,
    lag_products,
)
THREAD_PASSES: tuple[Callable[[Function], Function], ...] = (unroll, name_values, prune)
_FALLBACK_SKETCHES = ("fma", "plain", "plain+apart")  # from the fastest to the simplest; `bare` is the last resort


def tile_program(plan: Plan) -> list[TileKernel]:
    kernels = list(build_tiles(plan))
    for run in TILE_PASSES:
        kernels = [run(kernel) for kernel in kernels]
    return kernels


def thread_program(plan: Plan) -> list[Function]:
    problem = plan.problem
    functions = [distribute(kernel, allocate(kernel, problem.target), problem) for kernel in tile_program(plan)]
    for run in THREAD_PASSES:
        functions = [run(function) for function in functions]
    return functions


def _by_symbol(functions: list[Function]) -> dict[str, Function]:
    found: dict[str, Function] = {}
    for function in functions:
        found[fresh(identifier(f"nau.{function.name}"), found)] = function
    return found


def lower(problem: Problem, completed: Schedule) -> Module:
    return lower_versions([(problem, completed, TRUE)])


def lower_versions(versions: Sequence[tuple[Problem, Schedule, Expr]], fallback: Sequence[Function] = ()) -> Module:
    """One module for several versions of a problem. Each runs where its condition on the dynamic sizes holds.

    The kernels in `fallback` follow, and do their work only if a checked sum has set the flag.
    """
    plans = [
        (replace(apply_schedule(p, schedule), has_fallback=bool(fallback)), when) for p, schedule, when in versions
    ]
    programs = [(function, when) for plan, when in plans for function in thread_program(plan)]
    programs += [(only_if_flagged(function), TRUE) for function in fallback]
    functions = _by_symbol([function for function, _ in programs])
    code = "\n".join(emit(function, symbol) for symbol, function in functions.items())
    lines, launches, spaces = ["Made by Nautilus, from:"], [], dict[str, list[Expr]]()
    for problem, schedule, _ in versions:
        lines += print_schedule(Schedule(schedule.kernel, schedule.directives, as_written=True), problem).splitlines()
    for symbol, (f, when) in zip(functions, programs, strict=True):
        arguments = tuple(_only_if(when, argument) for _, argument in f.parameters)
        launches.append(Launch(symbol, select(when, f.blocks, ZERO), f.threads, f.shared_bytes, arguments, f.cluster))
        for space in f.workspaces:
            spaces.setdefault(space.name, []).append(select(when, space.bytes, ZERO))
    workspaces = tuple(Workspace(name, reduce(maximum, dict.fromkeys(sizes))) for name, sizes in spaces.items())
    source = "\n".join(filter(None, ["".join(f"{comment(line)}\n" for line in lines), prelude_for(code), code]))
    return share_workspaces(Module(source, versions[0][0].target, tuple(launches), workspaces))


def fallback_program(problem: Problem) -> list[Function]:
    """Kernels that compute each term as it is written, by the first of the simplest schedules that is legal."""
    problem = replace(problem, algorithm=replace(problem.algorithm, is_fallback=True))

    def by(sketch: str) -> list[Function]:
        _, plan = complete(problem, Schedule(problem.algorithm.name, ()), sketch, Chooser())
        # Nearly always these kernels have nothing to do, and then their cost is that of starting their blocks.
        kernels = {root: replace(config, persistent=True) for root, config in plan.kernels.items()}
        return thread_program(replace(plan, kernels=kernels))

    for sketch in _FALLBACK_SKETCHES:
        with suppress(ScheduleError):
            return by(sketch)
    return by("bare")


def _only_if(condition: Expr, argument: Argument) -> Argument:
    """A tensor map with no elements is never encoded."""
    if not isinstance(argument, TensorMap):
        return argument
    return replace(argument, shape=(select(condition, argument.shape[0], ZERO), *argument.shape[1:]))


def show(problem: Problem, completed: Schedule, form: Literal["loops", "tile", "kernel"]) -> str:
    """An intermediate form, as text. `kernel` is the Thread form, which reads as CUDA without the prelude."""
    plan = apply_schedule(problem, completed)
    if form == "loops":
        return list_loops(plan)
    if form == "tile":
        return "\n".join(map(list_kernel, tile_program(plan)))
    return "\n".join(emit(function, symbol) for symbol, function in _by_symbol(thread_program(plan)).items())
