"""The rules for a reduction's terms: chunks, in which its guests advance, and parts for several blocks."""

import math

from nautilus.lang.ir.expr import all_of
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan.loop_nest import GRID, Loop, size_of
from nautilus.schedule.problem import UNKNOWN_EXTENT
from nautilus.schedule.rewrite.mask_bounds import bounds_of
from nautilus.schedule.rules.context import Context
from nautilus.schedule.rules.draft import POWERS, StageScheduler, up_to
from nautilus.schedule.rules.pick_mma import SIZES, contractions_in

_BY_COLUMNS = {"fma": 64, "mma": 64, "wgmma": 128}  # terms in a chunk, where they are the columns of another product


def main_index(draft: StageScheduler) -> str:
    """The longest index is the one that is cut, unless the user chose one."""
    return max(reversed(draft.reducing), key=lambda x: (len(draft.nest.digits_of(x)) > 1, draft.extent(x)))


def feeder(draft: StageScheduler, context: Context) -> str:
    """The instruction of a product that is computed for each chunk of this reduction, if there is one."""
    members = context.partition.assigned
    products = contractions_in(context.root_of(draft.name), context)
    return next(
        (x.instruction for name, x in products if (members[name].kind, members[name].host) == ("terms", draft.name)), ""
    )


def chunk_size(draft: StageScheduler, context: Context, choices: tuple[int, ...], default: int, unit: int) -> int:
    index = main_index(draft)
    if (fixed := draft.fixed_size(index)) is not None:
        return fixed
    if instruction := feeder(draft, context):
        width = math.prod(context.extent(x) for x in context.partition.whole if x[0] == context.root_of(draft.name))
        choices, unit = SIZES[instruction].columns, 4 if instruction == "fma" else 16
        default = _BY_COLUMNS[instruction] // (
            1 + (width > 128 or context.kernels[context.root_of(draft.name)].is_light)
        )
    written = draft.written_size(index) or 0
    choices = up_to((*choices, *[written] * (written >= unit)), draft.extent(index), unit)
    return context.chooser.pick(f"{draft.name}.chunk", choices, written if written in choices else default)


def cut_terms(draft: StageScheduler, size: int) -> tuple[list[Loop], list[Loop]]:
    """The unbound loops from chunk to chunk, and those within one."""
    index = main_index(draft)
    others = (loop for other in draft.reducing if other != index for loop in draft.nest.digits_of(other))
    steps = list({loop.name: loop for loop in others}.values())  # a fused loop is a digit of several indices
    within = [loop for loop in steps if loop.mark or index in loop.indices]
    draft.cut(index, size, exact=True)
    chunk = draft.inner(index)
    steps = [*(x for x in steps if x not in within), *draft.nest.digits_of(index)[: -len(chunk) or None]]
    steps = sorted((loop for loop in steps if not loop.level), key=lambda loop: draft.nest.position(loop.name))
    return steps, [loop for loop in chunk if not loop.level]


def joined(draft: StageScheduler, loops: list[Loop]) -> list[Loop]:
    """Nested loops over chunks become one where they can, so that a pipeline does not drain between them."""
    reduction = draft.stage.reduction
    assert reduction is not None
    is_open = not any(draft.is_pinned(loop) or loop.name in draft.sites for loop in loops) and not draft.nest.orders
    if len(loops) < 2 or not is_open or any(reduction.needs.values()) or any(loop.size is None for loop in loops):
        return loops
    names, terms = [loop.name for loop in loops], [loop.name for loop in draft.nest.loops if loop.reduces]
    if not any(terms[at : at + len(names)] == names for at in range(len(terms))):
        draft.reorder([*names, *(name for name in terms if name not in names)])
    whole = loops[0]
    for loop in loops[1:]:
        whole = draft.fuse(whole, loop)
    return [whole]


def note_steps(draft: StageScheduler, context: Context, steps: list[Loop]) -> Site | None:
    """The loop at which guests and caches stand: the user's, if they named one."""
    named = [loop for loop in draft.nest.loops if loop.reduces and not loop.level and loop.name in draft.rolls]
    if loops := named or steps:
        context.steps[draft.name] = Site(draft.name, max(loops, key=lambda x: draft.nest.position(x.name)).name)
    return context.steps.get(draft.name)


def share_steps(draft: StageScheduler, context: Context, steps: list[Loop], least: int, waves: int) -> list[Loop]:
    """With too few tiles to fill the GPU, blocks share a long reduction, each taking `least` steps or more."""
    root, target = context.root_of(draft.name), context.planner.problem.target
    nest, kind = (
        (context.planner.placed[root].nest if draft.placed.site else draft.nest),
        context.partition.assigned[draft.name].kind,
    )
    if not steps or kind not in ("root", "block") or draft.is_pinned(steps[0]):
        return steps
    stages = [draft.nest, *(x.nest for x in context.planner.placed.values() if context.planner.root_of(x.name) == root)]
    is_paired = context.kernels[root].is_paired
    if any(
        x.level in GRID and (x.reduces or (x.level == "cluster" and not is_paired)) for y in stages for x in y.loops
    ):
        return steps
    blocks = math.prod(loop.size or UNKNOWN_EXTENT for loop in nest.grid)
    fused = context.partition.fused(root).values()
    levels = ["block"] * (kind == "root" and not any(assignment.kind == "beside" for assignment in fused))
    if steps[0].size is None:
        return [share_open_loop(draft, context, steps[0], POWERS[2:10], 4 * least) if levels else steps[0], *steps[1:]]
    most = min(steps[0].size // least, waves * target.multiprocessors // blocks)
    levels += ["cluster"] * (target.blocks_per_cluster > 1 and not is_paired)
    most = most if "block" in levels else min(most, target.blocks_per_cluster)
    choices = [n for n in POWERS if n <= most and levels] or [1]
    parts = context.chooser.pick(
        f"{draft.name}.parts", choices, most // 2 if blocks < waves * target.multiprocessors // 2 else 1
    )
    if parts == 1:
        return steps
    levels = [level for level in levels if level == "block" or parts <= target.blocks_per_cluster]
    level = context.chooser.pick(f"{draft.name}.merge", levels, levels[-1] if fused else levels[0])
    outer, inner = draft.split(steps[0], -(-steps[0].size // parts), "bs")
    draft.bind([outer], level)
    return [inner, *steps[1:]]


def share_open_loop(draft: StageScheduler, context: Context, loop: Loop, choices: tuple[int, ...], usual: int) -> Loop:
    """Along a dynamic size each block takes a fixed share, and their number follows. Returns the loop within one."""
    blocks = [other.size for other in draft.nest.grid]
    is_few = None not in blocks and size_of(draft.nest.grid) < 2 * context.planner.problem.target.multiprocessors
    if not (share := context.chooser.pick(f"{draft.name}.share", (0, *choices), usual * is_few)):
        return loop
    outer, inner = draft.split(loop, share, "bs")
    draft.bind([outer], "block")
    return inner


def is_trimmed(stage: str, context: Context) -> dict[str, int]:
    """For each index on which the bounds of a reduction's terms depend: 1 if only the upper one does."""
    reduction, found = context.planner.stages[stage].reduction, dict[str, int]()
    for index in reduction.ranges if reduction else ():
        assert reduction is not None
        lo, hi = bounds_of(all_of([reduction.where, reduction.support]), index.name)
        found |= dict.fromkeys(hi.free if hi else (), 1) | dict.fromkeys(lo.free if lo else (), 0)
    return found


def long_first(draft: StageScheduler, context: Context) -> None:
    """Where later blocks have more terms, they start first, so that the short ones fill the last wave."""
    for name in (draft.name, *context.partition.fused(draft.name)):
        index_map = context.partition.assigned[name].index_map
        for own, grows in is_trimmed(name, context).items():
            loops = [x for x in draft.nest.bound_to("block") if index_map.get(own) == (draft.name, x.indices[-1])]
            is_mine = bool(loops) and any(d.name == "split" and d.results[0].text == loops[0].name for d in draft.added)
            if grows and is_mine and (loops[0].size or 2) > 1 and not context.kernels[draft.name].is_uneven:
                context.kernels[draft.name].is_uneven = True
                draft.do("reverse", loops[0].name)
