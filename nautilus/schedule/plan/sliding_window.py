"""Sliding windows: a stage whose storage outlives its site computes only what the last iteration did not."""

from collections.abc import Mapping, Sequence

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import linear
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.plan import Member, Plan, Window
from nautilus.schedule.plan.sites import path_to
from nautilus.schedule.schedule import site_of


def slide(stage: Member, directive: Directive, placed: Mapping[str, Member]) -> Window | None:
    """The window of a `store_at`: along the innermost loop in between that moves the region by less than its extent.

    With no such loop there is nothing to reuse, and the tile is filled anew each time.
    """
    site = site_of(directive)
    if stage.site and (stage.stage.host or stage.owner is not None):
        message = f"{stage.name} is rolled or stored in global memory, so it cannot slide"
        raise ScheduleError(message, site.span, "remove store_at")
    if stage.site is None:
        hint = "store_at goes with a compute_at, at a loop inside the one that it names"
        raise ScheduleError(f"{stage.name} is a kernel of its own, so it is stored in global memory", site.span, hint)
    path = path_to(stage.site, placed)
    outer = [position for position, loop in enumerate(path) if (loop.stage, loop.name) == (site.stage, site.loop)]
    if not outer:
        if site.stage in placed:
            placed[site.stage].nest.loop(site.loop, site.span)
        message = f"{stage.name} cannot be stored at {site.stage}.{site.loop}: it is computed outside that loop"
        raise ScheduleError(message, site.span, f"legal here: {', '.join(f'store_at({loop.id})' for loop in path)}")
    for loop in reversed([loop for loop in path[outer[0] + 1 :] if not loop.level]):
        if any(loop.id in cover.base.free for cover in stage.region):
            return _window(stage.region, loop)
    return None


def _window(region: Sequence[Footprint], loop: Loop) -> Window | None:
    moving = [axis for axis, cover in enumerate(region) if loop.id in cover.base.free]
    if len(moving) != 1:
        return None
    cover = region[moving[0]]
    form = linear(cover.base)
    step = form.terms.get(loop.var, 0)
    is_linear = all(atom is loop.var or loop.id not in atom.free for atom in form.terms)
    is_sliding = is_linear and cover.digits == ((1, cover.extent),) and 0 < abs(step) < cover.extent
    return Window(loop, moving[0], step) if is_sliding else None


def renewed(plan: Plan) -> dict[str, float]:
    """For each stage or cache that slides, the share of it that is new in an average iteration.

    A cache in registers slides in an unrolled loop, since the CUDA compiler loads nothing twice there.
    """
    windows = [(name, placed.region, placed.window) for name, placed in plan.stages.items()]
    for name, copy in plan.copies.items():
        loop = plan.stages[copy.site.stage].nest.loop(copy.site.loop)
        windows += [(name, copy.region, _window(copy.region, loop))] * (copy.space == "register" and bool(loop.mark))
    shares = {}
    for name, region, window in windows:
        if window:
            count, extent = size_of([window.loop]), region[window.axis].extent
            shares[name] = (extent + (count - 1) * abs(window.step)) / (count * extent)
    return shares
