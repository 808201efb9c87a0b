"""Lowering: the one list of passes from a completed schedule to CUDA."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from nautilus.codegen.assemble import Version, assemble, by_symbol
from nautilus.codegen.cuda.emit import emit
from nautilus.codegen.ir.print_plan import list_loops
from nautilus.codegen.ir.print_tile import list_kernel
from nautilus.codegen.ir.thread import Function
from nautilus.codegen.ir.tile import TileKernel
from nautilus.codegen.module import Module
from nautilus.codegen.passes.barriers import insert_barriers
from nautilus.codegen.passes.feasibility import check_code_size, check_lags, checked_resources
from nautilus.codegen.passes.infer_layouts import infer_layouts
from nautilus.codegen.passes.mma_waits import await_mma
from nautilus.codegen.passes.name_lookups import name_lookups
from nautilus.codegen.passes.overlap_mma import overlap_mma
from nautilus.codegen.passes.pipeline import pipeline
from nautilus.codegen.passes.reuse_draws import reuse_draws
from nautilus.codegen.passes.seed_matmuls import seed_matmuls
from nautilus.codegen.passes.select_instructions import select_instructions
from nautilus.codegen.passes.shared_memory import place_shared_tiles
from nautilus.codegen.passes.shuffle_reads import shuffle_reads
from nautilus.codegen.passes.stream_loads import stream_loads
from nautilus.codegen.passes.swizzle import swizzle_shared_tiles
from nautilus.codegen.passes.update_barriers import order_updates, through_one_pointer
from nautilus.codegen.passes.warp_specialize import specialize_warps
from nautilus.codegen.passes.whole_tiles import drop_whole_masks
from nautilus.codegen.persistent_loops import join_loops
from nautilus.codegen.to_threads.assertions import with_assertions
from nautilus.codegen.to_threads.cleanup import name_values, prune, unroll
from nautilus.codegen.to_threads.delay_mma import delay_mma
from nautilus.codegen.to_threads.distribute import distribute
from nautilus.codegen.to_threads.invariants import hoist_invariants
from nautilus.codegen.to_threads.merge_accesses import merge_accesses
from nautilus.codegen.to_threads.random_draws import share_draws
from nautilus.codegen.to_threads.shuffled_tables import shuffle_tables
from nautilus.codegen.to_tiles.fallback import only_if_flagged
from nautilus.codegen.to_tiles.kernels import build_tiles
from nautilus.codegen.to_tiles.updates import copy_kernels, unrepeatable
from nautilus.errors import ScheduleError
from nautilus.lang.ir.expr import TRUE, all_of
from nautilus.schedule.completion import complete
from nautilus.schedule.holes import Chooser
from nautilus.schedule.plan.checked_sums import needs_fallback
from nautilus.schedule.plan.plan import Plan
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.plan.writes import writes_everything
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.mask_bounds import negation
from nautilus.schedule.rules.place_stages import UNFUSED
from nautilus.schedule.schedule import Schedule

TILE_PASSES: tuple[Callable[[TileKernel], TileKernel], ...] = (
    drop_whole_masks,
    seed_matmuls,
    select_instructions,
    reuse_draws,
    infer_layouts,
    shuffle_reads,
    swizzle_shared_tiles,
    pipeline,
    specialize_warps,
    await_mma,
    place_shared_tiles,
    insert_barriers,
    order_updates,
    check_lags,
    overlap_mma,
)
THREAD_PASSES: tuple[Callable[[Function], Function], ...] = (
    delay_mma,
    hoist_invariants,
    share_draws,
    shuffle_tables,
    merge_accesses,
    unroll,
    check_code_size,
    name_values,
    prune,
)
_FALLBACK_SKETCHES = ("fma", "plain", "plain+apart", f"plain+{UNFUSED}")  # from the fastest to the simplest
_UNFUSED_SKETCHES = (f"plain+{UNFUSED}",)


def tile_program(plan: Plan) -> list[TileKernel]:
    """A plan's kernels in the Tile form, after all its passes."""
    return list(map(after_tile_passes, build_tiles(plan)))


def after_tile_passes(kernel: TileKernel) -> TileKernel:
    for run in TILE_PASSES:
        kernel = run(kernel)
    return kernel


def thread_program(plan: Plan) -> list[Function]:
    """A plan's kernels in the Thread form, after all its passes."""
    return _as_threads(tile_program(plan), plan.problem)


def _as_threads(kernels: list[TileKernel], problem: Problem) -> list[Function]:
    kernels = list(map(name_lookups, stream_loads(kernels, problem)))
    functions = [distribute(through_one_pointer(x), checked_resources(x, problem.target), problem) for x in kernels]
    functions = list(join_loops(functions, problem.target))
    for run in THREAD_PASSES:
        functions = [run(function) for function in functions]
    return functions


def lower(problem: Problem, completed: Schedule) -> Module:
    """The module of one schedule, with no fallback, assertion or batch: what tuning times and `explain` describes."""
    return assemble([(problem, completed, TRUE)], [(thread_program(apply_schedule(problem, completed)), TRUE)])


def lower_versions(versions: Sequence[Version]) -> Module:
    """The module that serves a call: the versions of a problem, the most general one last.

    If any has a checked sum, the kernels of a fallback follow, which work only once such a sum has set the flag. And a
    fused output is written from inside its kernel's loops, so sizes at which those are empty get unfused kernels.
    """
    general = versions[-1][0]
    plans = [(apply_schedule(problem, schedule), when) for problem, schedule, when in versions]
    has_fallback = any(needs_fallback(plan) for plan, _ in plans)
    pending = unrepeatable(general.algorithm) if has_fallback else frozenset()
    programs = [
        (with_assertions(thread_program(replace(x, has_fallback=has_fallback, pending=pending)), x.problem), when)
        for x, when in plans
    ]
    conditions = [writes_everything(plan) for plan, _ in plans]
    if has_fallback:
        plan, functions = _plain_program(general, _FALLBACK_SKETCHES, pending)
        copies = _as_threads(list(map(after_tile_passes, copy_kernels(plan, pending))), plan.problem)
        programs.append(([*map(only_if_flagged, functions), *copies], TRUE))
        conditions.append(writes_everything(plan))
    if (is_served := all_of(dict.fromkeys(conditions))) is not TRUE:
        programs = [(program, all_of([is_served, when])) for program, when in programs]
        unfused = _plain_program(general, _UNFUSED_SKETCHES)[1]
        programs.append((with_assertions(unfused, general), negation(is_served)))
    return assemble(versions, programs, in_batches=True)


def _plain_program(
    problem: Problem, sketches: Sequence[str], pending: frozenset[str] = frozenset()
) -> tuple[Plan, list[Function]]:
    """Kernels that compute each term as it is written, by the first of the sketches that is legal, or else `bare`."""
    problem = replace(problem, algorithm=replace(problem.algorithm, is_fallback=True))

    def by(sketch: str) -> tuple[Plan, list[Function]]:
        _, plan = complete(problem, Schedule(problem.algorithm.name, ()), sketch, Chooser())
        # Nearly always these kernels have nothing to do, and then their cost is that of starting their blocks.
        kernels = {root: replace(x, config=replace(x.config, persistent=True)) for root, x in plan.kernels.items()}
        return plan, thread_program(replace(plan, kernels=kernels, pending=pending))

    for sketch in sketches:
        with suppress(ScheduleError):
            return by(sketch)
    return by("bare")


def show(problem: Problem, completed: Schedule, form: Literal["loops", "tile", "kernel"]) -> str:
    """An intermediate form, as text. `kernel` is the Thread form, which reads as CUDA without the prelude."""
    plan = apply_schedule(problem, completed)
    if form == "loops":
        return list_loops(plan)
    if form == "tile":
        return "\n".join(map(list_kernel, tile_program(plan)))
    return "\n".join(emit(function, symbol) for symbol, function in by_symbol(thread_program(plan)).items())
