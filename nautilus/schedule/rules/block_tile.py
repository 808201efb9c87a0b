"""A block's tile: how much of each index of a kernel's root it takes."""

import math
from collections.abc import Iterator

from nautilus.instructions import VECTOR_BYTES, WARP
from nautilus.lang.ir.expr import Const, Read, Var, reads
from nautilus.schedule.rules.context import Context
from nautilus.schedule.rules.draft import POWERS, StageScheduler, round_up, up_to
from nautilus.schedule.rules.fusion import Index
from nautilus.schedule.rules.pick_mma import Contraction, contractions_in, halo_along
from nautilus.schedule.rules.pixel_tile import Box, Side, best_boxes
from nautilus.schedule.rules.split_reduction import is_trimmed

THREADS = 256
_LIGHT = 1 << 17  # multiplications for one row of results
_LARGE = ((128, 256), (128, 192), (192, 192), (128, 128))  # tiles that keep wgmma busy
_LOADING = 48  # results that take as long as one row of an operand
_MANY = 1 << 22  # points that a kernel with a dynamic size is taken to visit, at least
EACH = 32  # elements of a row that a thread holds


def block_tile(draft: StageScheduler, context: Context, per_thread: bool) -> dict[str, int]:
    """Without the indices that a block takes whole."""
    found = None if per_thread else next(contractions_in(draft.name, context), None)
    if found and (found[0] == draft.name or not draft.is_threaded):
        return _product_tile(draft, context, *found)
    return _map_tile(draft, context, per_thread)


def _parted(draft: StageScheduler, context: Context) -> list[str]:
    whole = context.partition.whole
    return [index for index in draft.spatial if (draft.name, index) not in whole or draft.written_size(index)]


def _product_tile(draft: StageScheduler, context: Context, stage: str, found: Contraction) -> dict[str, int]:
    """By default the largest that leaves work for nearly every multiprocessor."""
    sizes = {index: draft.fixed_size(index) or draft.written_size(index) or 1 for index in _parted(draft, context)}
    index_map, instruction, wish = (
        context.partition.assigned[stage].index_map,
        found.instruction,
        context.kernels[draft.name],
    )
    leaders = {own: x[1] for own, x in index_map.items() if x and x[0] == draft.name and x[1] in sizes}
    sides = [[x for x in side if side[0] in leaders and x in leaders] for side in (found.rows, found.columns)]
    if found.run:
        above = [leaders[x] for x in found.rows[1:] if x in leaders and sizes[leaders[x]] == 1]
        sizes, sides[0] = sizes | {index: draft.extent(index) for index in above}, sides[0][:1]
    extents = [math.prod(draft.extent(leaders[x]) for x in side) for side in sides]
    tiled = {leaders[x] for side in sides for x in side}
    others = math.prod(-(-draft.extent(index) // sizes[index]) for index in sizes if index not in tiled)
    enough = 0.9 * context.planner.problem.target.multiprocessors / others
    is_crowded = sum(1 for _ in contractions_in(draft.name, context)) > 1 or (found.format and found.format.is_flushed)
    shapes = ((128, 256), (128, 128), (128, 64), (64, 64))[instruction == "mma" or bool(is_crowded) :]
    fits = [s for s in shapes if -(-extents[0] // s[0]) * -(-extents[1] // s[1]) >= enough]
    if instruction == "wgmma" and fits[:1] == [(128, 256)] and len(sides[0]) == len(sides[1]) == 1:
        fits.insert(0, min(_LARGE, key=lambda shape: _cost(shape, extents, others, context)))
    wish.is_light, wish.instruction = _is_light(stage, instruction, context), instruction
    wish.rows = leaders[found.row] if sides[0] and not found.taps else ""
    if instruction == "wgmma" and found.terms and not found.run and not context.partition.whole:
        is_single = all(
            assignment.kind in ("block", "rolled") for assignment in context.partition.fused(draft.name).values()
        )
        wish.pairs = tuple(leaders[x] for x in sides[0] if is_single and not is_trimmed(stage, context))
    options, defaults = found.sizes, shapes[-1] if wish.is_light else next(iter(fits), shapes[-1])
    for side, name, choices, unit, default in zip(
        sides, ("rows", "columns"), (options.rows, options.columns), found.units, defaults, strict=False
    ):
        if len(side) > 1 and (box := _box(draft, context, stage, found, side, leaders, default)):
            sizes.update(zip((leaders[x] for x in side), box, strict=True))
        elif side and draft.fixed_size(index := leaders[side[0]]) is None:
            extent, written = draft.extent(index), draft.written_size(index) or 0
            if name == "rows" and found.run:
                choices, unit = tuple(n for n in choices if found.run % n == 0 and found.run > 64) or (found.run,), 1
            elif draft.is_threaded and instruction == "fma":
                choices, default = (1, 2, 4, 8), written or 4
            elif written >= choices[0]:
                choices, default = (*choices, written), written
            unit = min(max(unit, 1 << (extent - 1).bit_length()), max(unit, 32))
            sizes[index] = context.chooser.pick(f"{draft.name}.{name}", up_to(choices, extent, unit), default)
    return sizes


def _cost(shape: tuple[int, int], extents: list[int], copies: int, context: Context) -> float:
    """A last wave takes as long as a full one, and a smaller tile loads more for each result."""
    tiles = copies * math.prod(-(-extent // size) for extent, size in zip(extents, shape, strict=True))
    return -(-tiles // context.planner.problem.target.multiprocessors) * (math.prod(shape) + _LOADING * sum(shape))


def _box(
    draft: StageScheduler,
    context: Context,
    stage: str,
    found: Contraction,
    own: list[str],
    leaders: dict[str, str],
    default: int,
) -> Box:
    """The sizes along a side that has several indices; none, if no box suits the instruction."""
    indices, is_rows = [leaders[x] for x in own], own[0] == found.row
    name, choices = ("rows", found.sizes.rows) if is_rows else ("columns", found.sizes.columns)
    is_shared = not is_rows and shares_columns(found, stage, context)
    most = context.chooser.pick(f"{draft.name}.{name}", (64, 128, 256, 512) if is_shared else choices, default)
    fixed = [draft.fixed_size(index) or draft.written_size(index) for index in indices]
    if any(loop.size is None for loop in draft.nest.digits_of(indices[-1])):  # a batch may turn out to be short
        fixed[-1] = fixed[-1] or 1
    halos = tuple(halo_along(index, found, stage, context) for index in own)
    extents, groups = tuple(map(draft.extent, indices)), 1 + (is_shared and most > 128)
    boxes = best_boxes(Side(extents, tuple(fixed), halos, found.instruction, is_rows, found.units[1], groups), most)
    return boxes[context.chooser.pick(f"{draft.name}.{name}_shape", range(len(boxes)), 0)] if boxes else ()


def shares_columns(found: Contraction, stage: str, context: Context) -> bool:
    """Where the rows are too few for two warpgroups."""
    rows = found.run or math.prod(context.extent((stage, index)) for index in found.rows)
    return found.instruction == "wgmma" and len(found.columns) > 1 and rows <= found.units[0]


def _is_light(stage: str, instruction: str, context: Context) -> bool:
    """Two narrow products in a short loop: most of a block's time would go into starting, ending and waiting."""
    members, root = context.partition.assigned, context.root_of(stage)
    is_chained = any(members[name].kind == "terms" for name, _ in contractions_in(root, context))
    width = math.prod(context.extent(index) for index in context.partition.whole if index[0] == root)
    return (
        instruction == "wgmma"
        and is_chained
        and width <= 64
        and width * context.terms(members[stage].host or stage) <= _LIGHT
    )


def kernel_reads(root: str, context: Context) -> Iterator[tuple[str, Read]]:
    """The reads of global memory by each stage of a kernel."""
    for name in (root, *context.partition.fused(root)):
        for stage in (x for x in context.planner.stages.values() if name in (x.name, x.name.rpartition(".")[0])):
            yield from ((name, read) for read in reads(*stage.inner) if read.tensor in context.planner.buffers)


def longest_row(root: str, context: Context) -> int:
    """The most points that go into one result, or that a block takes whole."""
    members = context.partition.assigned

    def work(name: str) -> int:
        host = members[name].host
        return context.terms(name) * (work(host) if members[name].kind == "terms" else 1)

    whole = math.prod(context.extent(index) for index in context.partition.whole if index[0] == root)
    return max(whole, *map(work, (root, *context.partition.fused(root))))


def _map_tile(draft: StageScheduler, context: Context, per_thread: bool) -> dict[str, int]:
    """The two fastest indices are holes. Slower ones fill the tile up, if those are short."""
    parted, fused = _parted(draft, context), context.partition.fused(draft.name)
    accesses = list(kernel_reads(draft.name, context))
    along: set[Index | None] = set()
    if accesses:
        reader, widest = max(accesses, key=lambda access: len(access[1].free))
        along = {context.partition.assigned[reader].index_map.get(index) for index in context.runs_along(widest)}
    runs = {index for index in parted if (draft.name, index) in along}
    order = [index for index in context.fastest_first(draft.stage) if index in parted]
    order = sorted(order, key=lambda index: (draft.extent(index) == 1, index != order[0] and index not in runs))
    terms, holds_rows = longest_row(draft.name, context), len(parted) < len(draft.spatial)
    terms = max(terms // math.prod(n for index, n in context.partition.runs.items() if index[0] == draft.name), 1)
    halo = max((assignment.halo for assignment in fused.values()), default=0)
    if draft.is_threaded:
        points = 1
    elif (terms >= WARP or holds_rows) and along and not runs:
        is_streamed = any(assignment.kind == "rolled" for assignment in fused.values()) and not holds_rows
        points = max(THREADS // WARP if is_streamed else 1, (EACH if fused else 16) * THREADS // terms)
    elif holds_rows:
        points = max(EACH * THREADS // terms, 4 * VECTOR_BYTES // draft.stage.storage.bytes)
    else:
        points = THREADS * (1 if per_thread or terms >= WARP else 2 * VECTOR_BYTES // min(draft.stage.storage.bytes, 8))
        points *= 4 if draft.stage.linear_form else 2 if halo or (len(order) > 1 and order[1] in runs) else 1
    total, least = math.prod(map(draft.extent, order)), max(THREADS // terms, WARP if runs else 1)
    is_open = any(loop.size is None for index in order for loop in draft.nest.digits_of(index))
    total = max(total, _MANY // terms) if is_open else total
    while points > least and total // points < 2 * context.planner.problem.target.multiprocessors:
        points //= 2
    has_neighbours = (
        len(accesses) > len({read.tensor for _, read in accesses}) or 1 < terms < WARP or draft.sites or halo
    )
    widest_row = points if len(order) < 2 else 64 if order[1] in runs else 128 if has_neighbours else points
    sizes = {}
    for at, index in enumerate(order):
        size, extent = draft.fixed_size(index), draft.extent(index)
        if size is None:
            most = max(min(points, widest_row) if at == 0 else points, 1)
            size = draft.written_size(index) or min(1 << most.bit_length() - 1, extent)
            if _bounds_follow_data(draft.name, index, context) and not draft.written_size(index):
                size = 1
            elif at < 2:
                options = (*POWERS[: 4 if draft.is_threaded else None], size)
                size = context.chooser.pick(f"{draft.name}.{index}", up_to(options, extent), size)
            size = round_up(size, context.partition.runs.get((draft.name, index), 1))
        sizes[index], points = size, points // size
    return sizes


def _bounds_follow_data(root: str, index: str, context: Context) -> bool:
    """A loop can be trimmed to bounds from data only if the whole block has the same."""
    for name in (root, *context.partition.fused(root)):
        reduction, index_map = context.planner.stages[name].reduction, context.partition.assigned[name].index_map
        terms = {r.name for r in reduction.ranges} if reduction else set()
        for read in reads(reduction.where) if reduction and context.terms(name) > THREADS else ():
            if read.free.isdisjoint(terms) and any(index_map.get(own) == (root, index) for own in read.free):
                return True
    return False


def held_tensors(root: str, context: Context) -> list[str]:
    """Those that several stages of a kernel read, element for element, along a row that the block takes whole."""
    members, seen = context.partition.assigned, dict[str, dict[tuple[object, ...], set[str]]]()
    for reader, read in kernel_reads(root, context):
        leaders = (members[reader].index_map.get(x.name) if isinstance(x, Var) else x for x in read.args)
        is_row = [
            index is None or (isinstance(index, tuple) and index[0] != root) or index in context.partition.whole
            for index in leaders
        ]
        pattern = tuple(
            "row" if row else members[reader].index_map.get(getattr(x, "name", ""), x)
            for row, x in zip(is_row, read.args, strict=True)
        )
        if any(is_row) and all(isinstance(x, Var) for x in read.args):
            seen.setdefault(read.tensor, {}).setdefault(pattern, set()).add(reader)
    return [tensor for tensor, patterns in seen.items() if len(patterns) == 1 and len(*patterns.values()) > 1]


def share_row(draft: StageScheduler, context: Context) -> None:
    """A row that is too long for the registers of one block is held by a cluster."""
    partition, root, wish = context.partition, draft.name, context.kernels[draft.name]
    fused, row = partition.fused(root), longest_row(root, context)
    whole = [index for index in draft.spatial if (root, index) in partition.whole]
    if (
        partition.fusions.get(root) != "held"
        or wish.instruction
        or draft.stage.reduction
        or draft.stage.linear_form
        or len(whole) > 1
    ):
        return
    for name, assignment in fused.items():
        stage = context.planner.stages[name]
        is_plain = stage.reduction is None or (
            len(stage.reduction.ranges) == 1 and stage.reduction.ranges[0].hi is Const(row)
        )
        if not is_plain or None in assignment.index_map.values() or context.planner.directives[name] or assignment.halo:
            return
    if any(len(draft.nest.digits_of(index)) > 1 or draft.extent(index) != row for index in whole):
        return
    counts = [
        n for n in POWERS if n <= context.planner.problem.target.blocks_per_cluster and (n == 1 or row >= 2048 * n)
    ]
    enough = next((n for n in counts if row <= 2 * THREADS * EACH * n * (1 + (n == 1))), counts[-1])
    count = context.chooser.pick(f"{root}.cluster", counts, enough)
    if count > 1:
        wish.cluster, wish.row = count, row
        for index in whole:
            bind_to_cluster(draft, index, context)


def bind_to_cluster(draft: StageScheduler, index: str, context: Context) -> None:
    wish = context.kernels[context.root_of(draft.name)]
    outer, _ = draft.split(draft.nest.loop(index), round_up(-(-wish.row // wish.cluster), VECTOR_BYTES), "ci")
    draft.bind([outer], "cluster")
