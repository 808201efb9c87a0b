"""The rules for the traffic of a carrying kernel: its inputs arrive some steps ahead, and results leave in lines."""

import math
from collections.abc import Iterator
from contextlib import suppress

from nautilus.errors import ScheduleError
from nautilus.instructions import ASYNC_BYTES, LINE_BYTES, Via
from nautilus.lang.ir.expr import ONE
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import Level
from nautilus.schedule.plan.caches import stages_a_write
from nautilus.schedule.plan.copies import contiguous_axis, tma_obstacle, widest_access
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.plan import Member
from nautilus.schedule.plan.staged_writes import is_carried_box
from nautilus.schedule.recurrences.forms import carries
from nautilus.schedule.rules.context import ENOUGH_WAVES, Context, is_gather
from nautilus.schedule.schedule import make

_DEPTHS = (2, 3, 4, 6)
_MOST_HELD = 128  # elements of an input that a thread keeps in registers through all the steps
_ROOM = 0.5  # of a block's shared memory, for one input that every step reads
_USUAL_DEPTH = 4  # where few blocks share a multiprocessor, and so cannot hide each other's waits
_MOST_HELD_WITH_TMA = _MOST_HELD // 4  # elements of a thread's states; with more, TMA's warp takes too many registers
_SMALLEST_BOX = 1 << 10  # bytes, from which on TMA copies faster than threads

Regions = list[tuple[Footprint, ...]]


def carried_caches(tensor: str, context: Context) -> Iterator[Directive]:
    """The caches of a tensor in the carrying kernels that read it, unless the user has given it one."""
    planner = context.planner
    if not planner.cacheable(tensor) or planner.find(tensor, "cache"):
        return
    for carry in (x for x in carries(planner.problem.algorithm) if tensor not in x.members):
        uses = [x for x in planner.graph.uses_of(tensor) if x.reader == carry.root or x.reader in carry.members]
        if any(not carry.history(use.reader) for use in uses) and not any(is_gather(use.read) for use in uses):
            with suppress(ScheduleError):  # if a region has no fixed size, the reads go to global memory
                yield from list(_Caching(tensor, planner.members[carry.root], uses, context).caches())


def _block_site(root: Member) -> Site | None:
    """The last loop of the grid, if the steps stand inside it."""
    outside = root.nest.loops[: root.nest.position(root.time_loops[0].name)]
    return next((loop.site for loop in reversed(outside) if loop.level == Level.BLOCK), None)


class _Caching:
    def __init__(self, tensor: str, root: Member, uses: list[Use], context: Context) -> None:
        self.tensor, self.root, self.uses, self.context = tensor, root, uses, context
        self.planner, self.hints = context.planner, context.kernels[root.name]
        self.buffer = context.planner.buffer_of(tensor)

    def _bytes(self, regions: Regions) -> int:
        return self.buffer.dtype.bytes * sum(math.prod(part.extent for part in region) for region in regions)

    def caches(self) -> Iterator[Directive]:
        chunk, block = self.context.chunk_sites.get(self.root.name), _block_site(self.root)
        regions = self.planner.regions(self.tensor, chunk) if chunk else []
        if chunk and any(str(chunk) in part.base.free for region in regions for part in region):
            yield from self._streamed(chunk, regions)
        elif block:
            yield from self._kept(block, self.planner.regions(self.tensor, block))

    def _streamed(self, site: Site, regions: Regions) -> Iterator[Directive]:
        """A pipeline in shared memory, so that reads coalesce whichever axis is time."""
        target, pick, name = self.context.target_for(self.root.name), self.context.chooser.pick, self.root.name
        if self._bytes(regions) > _ROOM * target.shared_per_block / _DEPTHS[0]:
            return
        via = self._via(regions)
        blocks = math.prod(self.planner.problem.likely(loop.extent) for loop in self.root.nest.grid)
        is_crowded = blocks > ENOUGH_WAVES * target.multiprocessors or self.hints.unit
        depth = pick(f"{name}.depth", _DEPTHS, _DEPTHS[0] if is_crowded else _USUAL_DEPTH)
        yield make(
            self.tensor, "cache", "shared", at=site, depth=_DEPTHS[0] if via == Via.LOAD else depth, via=via.value
        )

    def _suits_async(self, regions: Regions) -> bool:
        return all(widest_access(self.buffer, region) >= ASYNC_BYTES for region in regions)

    def _suits_tma(self, regions: Regions) -> bool:
        # Where only some warps work, ptxas no longer takes their lanes to be in step, and shuffles get slow.
        shuffles = self.hints.dealt is not None and self.hints.dealt.shuffles
        has_tma = Via.TMA in self.context.target_for(self.root.name).instructions and not shuffles
        is_worth_it = self._bytes(regions) >= _SMALLEST_BOX or self.hints.unit is not None
        return has_tma and is_worth_it and all(tma_obstacle(self.buffer, region) is None for region in regions)

    def _via(self, regions: Regions) -> Via:
        """Picks the way to fill a pipeline, of those that can copy these regions."""
        if not self._suits_tma(regions):
            return Via.ASYNC if self._suits_async(regions) else Via.LOAD
        # TMA takes a warp of its own, which has as many registers as any other.
        dealt = self.hints.dealt
        usual = Via.ASYNC if dealt and dealt.each * dealt.depth > _MOST_HELD_WITH_TMA else Via.TMA
        wanted = self.context.chooser.pick(f"{self.root.name}.via", [Via.ASYNC.value, Via.TMA.value], usual.value)
        return Via.ASYNC if wanted == Via.ASYNC and self._suits_async(regions) else Via.TMA

    def _kept(self, site: Site, regions: Regions) -> Iterator[Directive]:
        """Caches what every step reads: in the registers of the threads that need it, or else in shared memory."""
        if self._suits_registers(regions):
            yield make(self.tensor, "cache", "register", at=site)
        elif self._bytes(regions) <= _ROOM * self.context.target.shared_per_block:
            via = Via.ASYNC if self._suits_async(regions) else Via.LOAD
            yield make(self.tensor, "cache", "shared", at=site, via=via.value)

    def _suits_registers(self, regions: Regions) -> bool:
        """Whether each thread reads a few elements that are its own, and all of them in each turn of the inner loop."""
        dealt = self.hints.dealt
        if dealt is None or len(self.uses) > 1 or (self.root.threaded and not dealt.is_private):
            return False
        (use,), reader = self.uses, self.planner.members[self.uses[0].reader]
        moving = {name for x in self.planner.access(use).subscripts for name in self.planner.ranges.simplify(x).free}
        is_rolled = any(loop.id in moving and not loop.mark for loop in self.root.time_loops)
        threads = [loop for loop in reader.threaded if loop.id in moving]
        each = self._bytes(regions) // self.buffer.dtype.bytes // math.prod(loop.size or 1 for loop in threads)
        is_reused = any(loop.id not in moving for loop in self.root.time_loops)
        return is_reused and not is_rolled and bool(threads) and each <= _MOST_HELD


def carried_writes(root: Member, context: Context) -> Iterator[Directive]:
    """Lets results wait in shared memory for those of the next steps, where time is their contiguous axis."""
    carry, planner = root.recurrences, context.planner
    site = context.chunk_sites.get(root.name) or _block_site(root)
    assert carry is not None
    if site is None:
        return
    for name in sorted(carry.stored):
        member, buffer = planner.members[name], planner.buffer_of(name)
        axis, is_fragment = contiguous_axis(buffer), context.kernels[root.name].unit and name == root.name
        is_staged = any(x.name == "cache" and stages_a_write(x, planner) for x in planner.directives[name])
        if axis is None or is_staged or (member.site and not is_carried_box(member, site, planner)):
            continue
        along = context.assignment(name).index_map[member.stage.axes[axis].name] == (root.name, carry.index)
        region = planner.written_region(name, site)
        size = math.prod(part.extent for part in region) * buffer.dtype.bytes
        is_box = 2 * LINE_BYTES < size <= _ROOM * context.target.shared_per_block
        is_worth = (along and buffer.shape[axis] is not ONE) or bool(is_fragment)
        if is_box and is_worth and context.chooser.decide(f"{name}.staged", True):
            has_tma = Via.TMA in context.target_for(name).instructions
            by_tma = is_fragment and has_tma and not tma_obstacle(buffer, region, writes=True)
            yield make(name, "cache", "shared", at=site, via=(Via.TMA if by_tma else Via.LOAD).value)
