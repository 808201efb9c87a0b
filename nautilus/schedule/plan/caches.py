"""Caches: which reads each serves, over what region, and whether its options are legal."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.instructions import ASYNC_BYTES, SWIZZLES, Via
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.expr import ZERO, Expr, Var
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import FORMS, Level, check_number
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.copies import contiguous_axis, copy_obstacle
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.partial_plan import PartialPlan
from nautilus.schedule.plan.plan import Cache, KernelPlan, Member, MemorySpace, Serving
from nautilus.schedule.plan.sites import Access, Path, Scope, loops_of, path_to
from nautilus.schedule.recurrences.forms import carry_of
from nautilus.schedule.schedule import integer, option, site_of, subject, word

_AXIS_NAMES = "ijklmn"  # for the variables of a cache that serves only other caches


def space_of(cache: Directive) -> MemorySpace:
    return MemorySpace(word(cache.args[0]))


def via_of(cache: Directive) -> Via:
    via = option(cache, "via")
    return Via(word(via)) if via else Via.LOAD


def stages_a_write(cache: Directive, plan: PartialPlan) -> bool:
    """Whether a cache holds results on their way out, rather than serving reads.

    It does at one of its stage's own loops, at the site from which that is stored, or in the loops that carry it.
    """
    tensor, site = subject(cache), site_of(cache)
    computed_at = plan.find(tensor, "compute_at") if tensor in plan.exports or plan.find(tensor, "store_root") else None
    if (carry := carry_of(tensor, plan.problem.algorithm)) and site.stage == carry.root:
        return tensor == carry.root or tensor in carry.stored
    return site.stage == tensor or (computed_at is not None and site_of(computed_at) == site)


def serve(tensor: str, plan: PartialPlan) -> list[Access]:
    """Gives each cache of a tensor the reads inside it, innermost first. Returns those that reach the tensor itself."""
    directives = [d for d in plan.directives[tensor] if d.name == "cache" and not stages_a_write(d, plan)]
    is_inside = tensor in plan.exports and not plan.cacheable(tensor)
    if directives and (is_inside or plan.find(tensor, "roll", "store_root")):
        message = f"{tensor} is rolled or stored from inside another kernel, so it cannot be cached"
        raise ScheduleError(message, directives[0].span, "remove the cache, or use compute_root()")
    earlier = len(plan.caches)
    directives.sort(key=lambda d: (-len(loops_around(d, plan)[0]), space_of(d) == MemorySpace.SHARED))

    def outermost_scope(use: Use) -> Scope | None:
        around = ((site_of(d), *loops_around(d, plan)) for d in reversed(directives))
        return next((plan.scope(*place) for place in around if plan.access(use).is_inside(*place[1:])), None)

    accesses = [plan.cached_access(use, outermost_scope(use)) for use in plan.graph.uses_of(tensor)]
    for directive in directives:
        accesses = _served_by(directive, accesses, plan)
    for cache in list(plan.caches.values())[earlier:]:
        check_options(cache, False, plan)
    return accesses


def _served_by(directive: Directive, accesses: list[Access], plan: PartialPlan) -> list[Access]:
    """Adds a directive's caches to the plan. Returns the accesses, with theirs in place of those that they serve."""
    tensor, site, (path, private) = subject(directive), site_of(directive), loops_around(directive, plan)
    scope = (plan.cache_scope if plan.cacheable(tensor) else plan.scope)(site, path, private)
    groups = scope.grouped(access for access in accesses if access.is_inside(path, private))
    if space_of(directive) == MemorySpace.REGISTER:  # registers have no addresses, so gathers stay in memory
        groups = [group for group in groups if not any(access.is_gather for access in group)] or groups
    if not groups:
        message = f"this cache serves no read of {tensor} inside {site}"
        raise ScheduleError(message, site.span, _where_read(tensor, plan))
    for group in groups:
        cache = new_cache(directive, group[0], plan.region(tensor, group, scope), private, plan)
        plan.caches[cache.name] = cache
        for access in group:
            if isinstance(access.by, Use):
                plan.serving[access.by] = Serving(cache.name, tuple(map(plan.ranges.simplify, access.subscripts)))
            else:
                plan.caches[access.by] = replace(plan.caches[access.by], source=cache.name)
        fill = Access(cache.name, points(cache), any(access.clamped for access in group), path, private, cache.gather)
        accesses = [*(access for access in accesses if access not in group), fill]
    return accesses


def loops_around(cache: Directive, plan: PartialPlan) -> tuple[Path, tuple[Loop, ...]]:
    """The path to a cache's site, and the thread loops for whose every iteration it has a tile."""
    site, tensor = site_of(cache), subject(cache)
    if site.stage not in plan.members:
        message = f"{site.stage} does not read {tensor}, or has no loops since it is inlined"
        raise ScheduleError(message, site.span, _where_read(tensor, plan))
    private = plan.members[site.stage].threaded if space_of(cache) == MemorySpace.REGISTER else ()
    return path_to(site, plan.members), private


def _where_read(tensor: str, plan: PartialPlan) -> str | None:
    readers = [reader for reader in plan.graph.consumers(tensor) if reader in plan.members]
    sites = dict.fromkeys(loop.id for reader in readers for loop in loops_of(reader, plan.members))
    return f"{tensor} is read inside: {', '.join(sites)}" if sites else None


def new_cache(
    directive: Directive, served: Access, region: tuple[Footprint, ...], private: tuple[Loop, ...], plan: PartialPlan
) -> Cache:
    """Makes the Cache for one region of a directive. Its variables are named after the indices of a read it serves."""

    def number(name: str) -> int | None:
        value = option(directive, name)
        return check_number(FORMS["cache"].options[name], integer(value, plan.constants), value) if value else None

    tensor, space, multicast = subject(directive), space_of(directive), option(directive, "multicast")
    name = fresh(f"{tensor}.{space}", plan.caches)
    digits, counts = _variables(name, served, region, via_of(directive))
    plan.ranges.add({variable: (0, extent - 1) for variable, extent in digits.items()})
    return Cache(
        *(name, tensor, tensor, space, site_of(directive), region, private, tuple(digits.items()), tuple(counts)),
        *(number("depth") or 1, via_of(directive), number("pad"), number("swizzle"), number("width"), directive.span),
        is_multicast=bool(multicast and word(multicast) == "true"),
    )


def _variables(cache: str, served: Access, region: Sequence[Footprint], via: Via) -> tuple[dict[str, int], list[Expr]]:
    """A variable and its extent for each digit of a region, and the tile's subscripts in terms of those."""
    digits, counts = dict[str, int](), []
    for at, part in enumerate(region):
        if isinstance(served.by, Use):
            label = min(served.by.read.args[at].free, default="a")
        else:
            label = _AXIS_NAMES[at % len(_AXIS_NAMES)]
        count: Expr = ZERO
        is_paged = via == Via.TMA and 1 < part.run < part.extent  # then each run is a box
        for extent in (part.extent // part.run, part.run) if is_paged else (extent for _, extent in part.digits):
            variable = fresh(f"{cache}.{label}", digits)
            digits[variable], count = extent, count * extent + Var(variable)
        counts.append(simplify(count))
    return digits, counts


def points(cache: Cache) -> tuple[Expr, ...]:
    """The subscripts of each element of a cache, before any clamping. For a gather they count rows."""
    return tuple(replace(part, edge=None).point(count) for part, count in zip(cache.region, cache.counts, strict=True))


def check_options(cache: Cache, writes: bool, plan: PartialPlan) -> None:
    """Refuses options that do not go together, or that the hardware cannot serve for this array."""
    if cache.space == MemorySpace.REGISTER and (cache.pad is not None or cache.swizzle or cache.width):
        raise ScheduleError("pad, swizzle and width are options of a cache in shared memory", cache.span)
    if cache.width and not writes:
        raise ScheduleError(
            "width is an option of a staged write", cache.span, "cache an output at one of its own loops"
        )
    if cache.swizzle not in (None, *SWIZZLES) or (cache.pad and (cache.swizzle or cache.via == Via.TMA)):
        raise ScheduleError("swizzle is 32, 64 or 128, and neither it nor via=tma goes with pad", cache.span)
    if cache.is_multicast and (writes or cache.via != Via.TMA):
        raise ScheduleError("only a cache that is filled via=tma can be multicast", cache.span, "remove multicast")
    source = plan.buffer_of(cache.source) if writes else plan.cacheable(cache.source)
    if obstacle := copy_obstacle(cache, source, writes, plan.problem.target):
        message = f"{cache.tensor} cannot be copied via={cache.via}: {obstacle}"
        raise ScheduleError(message, cache.span, "via=load serves any array")
    _check_rows(cache, plan)


def _check_rows(cache: Cache, plan: PartialPlan) -> None:
    """Refuses a swizzle or a pad that the rows cannot take, along any axis that the copy could make the rows."""
    buffer = plan.cacheable(cache.tensor)
    size = (buffer.dtype if buffer else plan.stages[cache.tensor].storage).bytes
    if cache.via == Via.ASYNC and (cache.pad or 0) * size % ASYNC_BYTES:
        raise ScheduleError(f"with via=async, the pad must be a multiple of {ASYNC_BYTES} bytes", cache.span)
    if not cache.swizzle or not cache.region:
        return
    rows = [part.extent * size for part in cache.region]
    rows[-1] = min(rows[-1], (cache.width or rows[-1]) * size)
    in_memory = contiguous_axis(buffer) if buffer else None
    row = rows[-1 if in_memory is None else in_memory]
    if all(choice % cache.swizzle for choice in (rows if may_transpose(cache.via, size) else [row])):
        message = f"rows of {row} bytes cannot take a swizzle of {cache.swizzle}"
        raise ScheduleError(message, cache.span, "the swizzle must divide the row")


def may_transpose(via: Via | None, element_bytes: int) -> bool:
    """Whether a copy can move single elements, and so give a tile another order than its tensor has."""
    return via in (Via.LOAD, None) or (via == Via.ASYNC and element_bytes >= ASYNC_BYTES)


def check_multicast(cache: Cache, kernel: KernelPlan) -> None:
    """Refuses a multicast unless the blocks of a cluster need the same region, each for results of its own."""
    if not cache.is_multicast:
        return
    loops = [loop for member in kernel.members for loop in member.nest.bound_to(Level.CLUSTER)]
    if any(kernel.rank in part.base.free for part in cache.region):
        reason = "the blocks of a cluster need different parts of it"
    elif cache.gather:
        reason = "its rows are gathered"
    elif size_of(loops) == 1 or any(loop.reduces for loop in loops):
        reason = "that needs a cluster whose blocks have results of their own"
    else:
        return
    hint = "bind a loop along which it does not vary to cluster, or remove multicast"
    raise ScheduleError(f"{cache.tensor} cannot be multicast: {reason}", cache.span, hint)


def check_pipeline(cache: Cache, caches: Mapping[str, Cache], members: Mapping[str, Member]) -> None:
    """Refuses to fill a cache ahead if its source is made in the same iteration."""
    source = caches.get(cache.source) or members.get(cache.source)
    if cache.depth == 1 or source is None or source.site is None:
        return
    ours, theirs = (_serial_loops_around(site, members) for site in (cache.site, source.site))
    if ours and ours[-1] in theirs:
        message = "this cache cannot be filled ahead: its source is made in the same loop"
        raise ScheduleError(message, cache.span, "give it depth=1, or move it inwards")


def _serial_loops_around(site: Site, members: Mapping[str, Member]) -> Sequence[Loop]:
    return [loop for loop in path_to(site, members) if loop in members[loop.stage].serial]
