"""The rules for caches: those that products wish for, the options that a user left out, and staged writes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.lang.ir.expr import as_int
from nautilus.lang.syntax.schedule_ast import Directive, Site, Word
from nautilus.schedule.plan.caches import ASYNC_BYTES, run_bytes, tma_obstacle
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.plan import Member, rank_of
from nautilus.schedule.rewrite.computation import Scatter
from nautilus.schedule.rules.context import Context
from nautilus.schedule.schedule import as_value, integer, make, option, site_of, word

_DEPTHS = {"fma": ((1, 2, 3, 4), 2), "mma": ((2, 3, 4, 5), 3), "wgmma": ((2, 3, 4, 5, 6, 8), 4)}
_IN_FLIGHT = 192 << 10  # bytes
_LARGEST = 96 << 10  # bytes in one buffer of a cache that no user asked for


def _options(tensor: str, site: Site, context: Context, given: Directive | None = None) -> dict[str, int | str] | None:
    """The best way to fill a shared cache, and how far ahead. None, if such a cache makes no sense."""
    planner, instruction = context.planner, context.kernels[context.root_of(site.stage)].instruction or "fma"
    buffer, target = planner.buffers.get(tensor), planner.problem.target
    try:
        regions = planner.regions(tensor, site)
    except ScheduleError:
        return None
    if buffer is None or not regions:
        return None
    if not given and sum(math.prod(x.extent for x in region) for region in regions) * buffer.dtype.bytes > _LARGEST:
        return None
    pad = given and option(given, "pad")
    padding = integer(pad, planner.constants) * buffer.dtype.bytes if pad else 0
    vias = ["load"]
    if all(run_bytes(buffer, region) >= ASYNC_BYTES for region in regions) and padding % ASYNC_BYTES == 0:
        vias.append("async")
    is_stencil = context.root_of(site.stage) in context.thread_sites and any(
        wish.has_halo for wish in context.caches[tensor]
    )
    if (instruction == "wgmma" or is_stencil) and "tma" in target.instructions and not padding:
        vias += ["tma"] * all(tma_obstacle(buffer, region) is None for region in regions)
    if given and (asked := option(given, "via")):
        via = word(asked)
    else:
        usual = vias[-1] if is_stencil or any(wish.is_straight for wish in context.caches[tensor]) else "load"
        usual = vias[-2] if usual == "tma" and not context.kernels[context.root_of(site.stage)].slides else usual
        via = context.chooser.pick(f"{site.stage}.{tensor}.via", vias, usual) if instruction == "fma" else vias[-1]
    loop = planner.placed[site.stage].nest.loop(site.loop)
    if loop.level or (loop.size == 1 and via != "tma") or (given and option(given, "depth")):
        return {"via": via}
    root = context.root_of(site.stage)
    is_common = all(rank_of(root) not in cover.base.free for region in regions for cover in region)
    multicast = {"multicast": "true"} if context.kernels[root].is_paired and via == "tma" and is_common else {}
    choices, default = _DEPTHS[instruction]
    is_fed = any(context.partition.assigned[name].kind == "terms" for name in context.partition.attached_to(site.stage))
    has_halo = instruction != "fma" and any(wish.has_halo for wish in context.caches[tensor])
    choices, default = ((1, 2, 3, 4), 2) if is_fed or has_halo else (choices, default)
    if step := context.kernels[root].step_bytes:  # small tiles need more of them in flight
        default = max(default, _IN_FLIGHT // step)
    depth = context.chooser.pick(f"{site.stage}.{'halo_' * has_halo}depth", choices, default)
    return {"depth": min(depth, 2) if via == "load" else depth, "via": via, **multicast}


def _with_options(directive: Directive, options: Mapping[str, int | str]) -> Directive:
    missing = [(Word(key), as_value(value)) for key, value in options.items() if option(directive, key) is None]
    return replace(directive, options=(*directive.options, *missing))


def fill_options(directive: Directive, tensor: str, context: Context) -> Directive:
    """A user's cache, with the options that it leaves out."""
    site = site_of(directive)
    is_read = site.stage != tensor and site.stage in context.planner.placed
    has_one = sum(d.name == "cache" and word(d.args[0]) == "shared" for d in context.planner.directives[tensor]) == 1
    if word(directive.args[0]) != "shared" or not is_read or not has_one:
        return directive
    return _with_options(directive, _options(tensor, site, context, directive) or {})


def wished_caches(tensor: str, context: Context) -> Iterator[Directive]:
    planner = context.planner
    given = [(word(d.args[0]), site_of(d)) for d in planner.directives[tensor] if d.name == "cache"]
    served: dict[Site, bool] = {}
    for wish in dict.fromkeys(context.caches[tensor]):
        site = wish.shared or wish.registers
        assert site is not None
        reader = wish.registers.stage if wish.registers else site.stage
        spaces = {space for space, at in given if at.stage in (site.stage, reader) or space == "shared"}
        if wish.shared is None:
            yield from [make(tensor, "cache", "register", at=site)] * (not given)
            continue
        if site not in served and not (spaces and any(planner.encloses(at, site.stage) for _, at in given)):
            options = _turned(tensor, site, context) if wish.turns else _options(tensor, site, context)
            served[site] = options is not None
            if options is not None:
                yield make(tensor, "cache", "shared", at=site, **options)  # type: ignore[arg-type]
        is_free = "register" not in spaces and all(at != wish.registers for _, at in given)
        if served.get(site, True) and wish.registers and is_free:
            has_taps = any(other.has_halo for wishes in context.caches.values() for other in wishes)
            depth = context.chooser.pick(f"{reader}.prefetch", (0, 1, 2), 2 - has_taps)
            yield from [make(tensor, "cache", "register", at=wish.registers, depth=depth)] * (depth > 0)


def _turned(tensor: str, site: Site, context: Context) -> dict[str, int | str] | None:
    """An odd number of words in a row lets threads go down a column without meeting in a bank."""
    options = _options(tensor, site, context)
    if options is None or options["via"] != "load":
        return options
    word_length = max(ASYNC_BYTES // context.planner.buffers[tensor].dtype.bytes, 1)
    return options | {
        "pad": context.chooser.pick(f"{site.stage}.{tensor}.pad", [word_length * n for n in (1, 2, 4)], word_length)
    }


def _own_totals(placed: Member, grid: list[Loop], context: Context) -> Iterator[Directive]:
    """Where a block has many terms for each result, it adds them up in shared memory first."""
    planner, root = context.planner, placed.name
    results = math.prod(as_int(extent) or _LARGEST for extent in planner.buffers[root].shape)
    terms = size_of(loop for loop in placed.nest.loops if loop not in grid)
    is_open = grid and list(placed.nest.loops[: len(grid)]) == grid and not planner.find(root, "cache")
    if is_open and results * 8 <= _LARGEST and context.chooser.decide(f"{root}.staged", 2 * results <= terms):
        yield make(root, "cache", "shared", at=Site(root, grid[-1].name))


def staged_write(root: str, context: Context) -> Iterator[Directive]:
    """A fragment's rows are short, so results of tensor cores may leave through shared memory, in whole lines."""
    planner, instruction = context.planner, context.kernels[root].instruction
    placed, buffer = planner.placed[root], planner.buffers[root]
    grid = [loop for loop in placed.nest.loops if loop.level == "block"]
    if isinstance(placed.stage.linear_form, Scatter):
        yield from _own_totals(placed, grid, context)
        return
    members = [x for x in planner.placed.values() if planner.root_of(x.name) == root]
    if (
        instruction in ("", "fma")
        or not grid
        or placed.is_shared_by_blocks
        or any(loop.reduces for x in members for loop in x.nest.bound_to("cluster"))
    ):
        return
    if [x for x in placed.nest.loops if x.level != "cluster"][: len(grid)] != grid or any(
        d.name == "cache" for d in planner.directives[root]
    ):
        return
    site = Site(root, grid[-1].name)
    region = planner.written_region(root, site)
    if sum(axis.extent > 1 for axis in region) < 2:
        return
    is_box = instruction == "wgmma" and tma_obstacle(buffer, region, writes=True) is None
    if not context.chooser.decide(f"{root}.staged", is_box):
        return
    options: dict[str, int | str] = {"via": "tma" if is_box else "load"}
    row = region[-1].extent
    widths = [width for width in (32, 64, 128) if width < row and row % width == 0]
    width = context.chooser.pick(f"{root}.width", [*widths, 256], 128 // buffer.dtype.bytes) if widths else row
    if width in widths:
        options = {"depth": 2 - row // width % 2, **options, "width": width}
    yield make(root, "cache", "shared", at=site, **options)  # type: ignore[arg-type]
