"""The rules for caches of operands: they add those that other rules have hinted at, and complete the user's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.instructions import ASYNC_BYTES, BANK_BYTES, FMA, Via
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.caches import space_of, via_of
from nautilus.schedule.plan.copies import tma_obstacle, widest_access
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.plan import MemorySpace, rank_of
from nautilus.schedule.rules.context import CacheHint, Context
from nautilus.schedule.rules.fusion import Attachment
from nautilus.schedule.rules.sizes import SIZES, Knob
from nautilus.schedule.schedule import Options, integer, make, option, site_of, subject, with_options

LARGEST_UNASKED = 96 << 10  # bytes in one buffer of a cache that no user asked for: what any target has for a block
_IN_FLIGHT = 192 << 10  # bytes of operands in a pipeline that has shared memory to itself, which covers the latency
_LARGE_TILE_DEPTH = Knob((1, 2, 3, 4), 2)  # where one step takes long: with a halo, or with a second matmul
_SHARED_DEPTH = 3  # buffers of operands, where two blocks share a multiprocessor
_MOST_THROUGH_REGISTERS = 2  # buffers; a thread can fetch only one tile ahead
_PREFETCH = (0, 1, 2)  # the depth of a cache in registers, or 0 for none
_PAD_BANKS = (1, 2, 4)


def completed_cache(directive: Directive, context: Context) -> Directive:
    """A user's cache, with the options that it leaves out."""
    tensor, site, planner = subject(directive), site_of(directive), context.planner
    shared = [d for d in planner.directives[tensor] if d.name == "cache" and space_of(d) == MemorySpace.SHARED]
    if shared != [directive] or site.stage == tensor or site.stage not in planner.members:
        return directive
    return with_options(directive, _SharedCache(tensor, site, context, directive).options() or {})


def hinted_caches(tensor: str, context: Context) -> Iterator[Directive]:
    """The caches that rules have asked for, where neither the user nor another hint has one for the same reads."""
    written = [(space_of(d), site_of(d)) for d in context.planner.directives[tensor] if d.name == "cache"]
    hints, is_staged = list(dict.fromkeys(context.caches[tensor])), dict[Site, bool]()
    for hint in sorted(hints, key=lambda hint: _is_inside_any(hint.shared, [x.shared for x in hints], context)):
        if hint.shared is None:
            yield from _held(tensor, hint, written, context)
            continue
        is_nested = _is_inside_any(hint.shared, [site for site, found in is_staged.items() if found], context)
        if hint.shared not in is_staged and not is_nested and not _is_served(hint, hint.shared, written, context):
            options = _hinted_options(tensor, hint, hint.shared, context)
            is_staged[hint.shared] = options is not None
            yield from [with_options(make(tensor, "cache", "shared", at=hint.shared), options)] if options else []
        if is_staged.get(hint.shared, True) and hint.registers and not _has_registers(hint, written):
            yield from _prefetch(tensor, hint.registers, context)


def _held(
    tensor: str, hint: CacheHint, written: list[tuple[MemorySpace, Site]], context: Context
) -> Iterator[Directive]:
    """A cache in registers alone, if the user has written none for the tensor."""
    if hint.registers and not written and _can_be_held(tensor, hint.registers, context):
        yield make(tensor, "cache", "register", at=hint.registers)


def _can_be_held(tensor: str, site: Site, context: Context) -> bool:
    """Whether each bound thread has a part of its own, or else the part of the block has a fixed size."""
    is_threaded = any(member.threaded for member in context.planner.members_of(context.root_of(site.stage)))
    return is_threaded or _fixed_regions(tensor, site, context) is not None


def _fixed_regions(tensor: str, site: Site, context: Context) -> list[tuple[Footprint, ...]] | None:
    """The parts of a tensor that are read inside a loop; None, if their size is not fixed."""
    try:
        return context.planner.regions(tensor, site)
    except ScheduleError:
        return None


def _is_inside_any(site: Site | None, others: Sequence[Site | None], context: Context) -> bool:
    """Whether a site belongs to a stage that is computed inside one of the others."""
    foreign = [other for other in others if site and other and other.stage != site.stage]
    return site is not None and any(context.planner.encloses(other, site.stage) for other in foreign)


def _stages_of(hint: CacheHint) -> set[str]:
    return {site.stage for site in (hint.shared, hint.registers) if site}


def _is_served(hint: CacheHint, site: Site, written: list[tuple[MemorySpace, Site]], context: Context) -> bool:
    """Whether one of the user's caches already holds what a hint asks for."""
    is_related = any(space == MemorySpace.SHARED or at.stage in _stages_of(hint) for space, at in written)
    return is_related and any(context.planner.encloses(at, site.stage) for _, at in written)


def _has_registers(hint: CacheHint, written: list[tuple[MemorySpace, Site]]) -> bool:
    """Whether one of the user's caches takes the place of a hint's cache in registers."""
    return any(
        at == hint.registers or (space == MemorySpace.REGISTER and at.stage in _stages_of(hint))
        for space, at in written
    )


def _prefetch(tensor: str, site: Site, context: Context) -> Iterator[Directive]:
    """A cache in registers. It is double-buffered, unless windows have so many operands that there is no room."""
    has_taps = any(hint.has_halo for hints in context.caches.values() for hint in hints)
    if depth := context.chooser.pick(f"{site.stage}.prefetch", _PREFETCH, 1 if has_taps else _PREFETCH[-1]):
        yield make(tensor, "cache", "register", at=site, depth=depth)


def _hinted_options(tensor: str, hint: CacheHint, site: Site, context: Context) -> Options | None:
    options = _SharedCache(tensor, site, context).options()
    if options is None or not hint.is_transposed or options["via"] != Via.LOAD:
        return options
    # An odd number of banks in a row lets threads go down a column without meeting in one.
    bank = max(BANK_BYTES // context.planner.buffers[tensor].dtype.bytes, 1)
    return {**options, "pad": context.chooser.pick(f"{site.stage}.{tensor}.pad", [bank * n for n in _PAD_BANKS], bank)}


class _SharedCache:
    """A cache in shared memory whose options are being chosen. `written` is the user's directive, if it is theirs."""

    def __init__(self, tensor: str, site: Site, context: Context, written: Directive | None = None) -> None:
        self.tensor, self.site, self.context, self.written = tensor, site, context, written
        self.root, self.hints = context.root_of(site.stage), context.hints(site.stage)
        self.unit, self.has_halo = self.hints.unit or FMA, any(hint.has_halo for hint in context.caches[tensor])
        self.is_stencil = self.has_halo and self.root in context.thread_sites

    def _asks(self, name: str) -> bool:
        return self.written is not None and option(self.written, name) is not None

    def options(self) -> Options | None:
        """The best way to fill it, and how far ahead. None, if such a cache makes no sense."""
        regions = self._regions()
        if not regions:
            return None
        via = via_of(self.written) if self.written and self._asks("via") else self._via(self._possible_vias(regions))
        loop = self.context.planner.members[self.site.stage].nest.loop(self.site.loop)
        is_filled_once = loop.is_bound or (loop.size == 1 and via != Via.TMA)
        if is_filled_once or self._asks("depth"):
            return {"via": via.value}
        depth = self._depth()
        options: Options = {
            "depth": min(depth, _MOST_THROUGH_REGISTERS) if via == Via.LOAD else depth,
            "via": via.value,
        }
        is_common = all(rank_of(self.root) not in part.base.free for region in regions for part in region)
        return {**options, "multicast": "true"} if self.hints.is_paired and via == Via.TMA and is_common else options

    def _regions(self) -> list[tuple[Footprint, ...]]:
        """What it would hold; nothing if its tensor is not in global memory, or that has no fixed or sensible size."""
        buffer = self.context.planner.buffers.get(self.tensor)
        if buffer is None or not (regions := _fixed_regions(self.tensor, self.site, self.context)):
            return []
        elements = sum(math.prod(part.extent for part in region) for region in regions)
        return regions if self.written or elements * buffer.dtype.bytes <= LARGEST_UNASKED else []

    def _possible_vias(self, regions: list[tuple[Footprint, ...]]) -> list[Via]:
        """The ways that can copy these regions, the one that asks least of the threads last."""
        planner, pad = self.context.planner, self.written and option(self.written, "pad")
        buffer, vias = planner.buffers[self.tensor], [Via.LOAD]
        padding = integer(pad, planner.constants) * buffer.dtype.bytes if pad else 0
        if all(widest_access(buffer, region) >= ASYNC_BYTES for region in regions) and padding % ASYNC_BYTES == 0:
            vias.append(Via.ASYNC)
        has_tma = Via.TMA in self.context.target_for(self.site.stage).instructions
        wants_tma = (self.unit.reads_shared or self.is_stencil) and has_tma
        if wants_tma and not padding and all(tma_obstacle(buffer, region) is None for region in regions):
            vias.append(Via.TMA)
        return vias

    def _via(self, vias: list[Via]) -> Via:
        """Picks how the cache is filled: for tensor cores, by the last of the `vias`.

        For ordinary cores it is a hole, because only a copy through registers can transpose.
        """
        if self.unit.is_tensor_core:
            return vias[-1]
        usual = Via.LOAD
        if self.is_stencil or any(hint.is_straight for hint in self.context.caches[self.tensor]):
            usual = [via for via in vias if via != Via.TMA or self.hints.slides][-1]
        hole = f"{self.site.stage}.{self.tensor}.via"
        return Via(self.context.chooser.pick(hole, [via.value for via in vias], usual.value))

    def _depth(self) -> int:
        """Chooses the number of buffers in the cache's pipeline."""
        stage, is_window = self.site.stage, self.has_halo and self.unit.is_tensor_core
        is_fed = any(fused.kind == Attachment.TERMS for fused in self.context.in_loop_of(stage).values())
        knob = _LARGE_TILE_DEPTH if (is_fed and not self.hints.stage_bytes) or is_window else SIZES[self.unit].depth
        if self.hints.overlaps_epilogues:  # each block has half of shared memory
            knob = replace(knob, default=min(knob.default, _SHARED_DEPTH))
        elif self.hints.stage_bytes and not self.unit.is_async:  # a second block must fit, to cover the barriers
            fitting = self.context.target.shared_per_block // 2 // self.hints.stage_bytes
            knob = replace(knob, default=min(knob.default, fitting))
        elif self.hints.stage_bytes:  # small tiles need more of them in flight
            knob = replace(knob, default=max(knob.default, _IN_FLIGHT // self.hints.stage_bytes))
            if any(loop.reduces for loop in self.context.planner.members[stage].nest.bound_to(Level.CLUSTER)):
                # Clusters cannot fill every multiprocessor, so some must have room for two of their blocks.
                most = max(_IN_FLIGHT // 2 // self.hints.stage_bytes, knob.choices[0])
                knob = Knob(tuple(depth for depth in knob.choices if depth <= most), most)
        hole = f"{stage}.halo_depth" if is_window else f"{stage}.depth"
        return self.context.chooser.pick(hole, knob.choices, knob.default)
