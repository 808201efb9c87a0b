"""Sliding windows: a stage whose storage outlives its site computes only what the last iteration did not."""

from collections.abc import Mapping, Sequence

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import linear
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.plan.footprints import Footprint
from nautilus.schedule.plan.loop_nest import Loop, size_of
from nautilus.schedule.plan.plan import Cache, Member, MemorySpace, Plan, Window
from nautilus.schedule.plan.sites import path_to
from nautilus.schedule.schedule import site_of


def slide(member: Member, directive: Directive, members: Mapping[str, Member]) -> Window | None:
    """The window of a `store_at`: along the innermost loop in between that moves the region by less than its extent.

    With no such loop there is nothing to reuse, and the tile is filled anew each time.
    """
    name, site = member.name, site_of(directive)
    if member.site is None:
        hint = "store_at goes with a compute_at, at a loop inside the one that it names"
        raise ScheduleError(f"{name} is a kernel of its own, so it is stored in global memory", site.span, hint)
    if member.stage.rolled_into or member.write:
        message = f"{name} is rolled or stored in global memory, so it cannot slide"
        raise ScheduleError(message, site.span, "remove store_at")
    path = path_to(member.site, members)
    outer = next((at for at, loop in enumerate(path) if loop.site == site), None)
    if outer is None:
        if site.stage in members:
            members[site.stage].nest.loop(site.loop, site.span)
        message = f"{name} cannot be stored at {site}: it is computed outside that loop"
        raise ScheduleError(message, site.span, f"legal here: {', '.join(f'store_at({loop.id})' for loop in path)}")
    for loop in reversed([loop for loop in path[outer + 1 :] if not loop.is_bound]):
        if any(loop.id in part.base.free for part in member.region):
            return _window(member.region, loop)
    return None


def _window(region: Sequence[Footprint], loop: Loop) -> Window | None:
    moving = [axis for axis, part in enumerate(region) if loop.id in part.base.free]
    if len(moving) != 1:
        return None
    part = region[moving[0]]
    form = linear(part.base)
    step = form.terms.get(loop.var, 0)
    is_linear = all(atom is loop.var or loop.id not in atom.free for atom in form.terms)
    is_sliding = is_linear and part.digits == ((1, part.extent),) and 0 < abs(step) < part.extent
    return Window(loop, moving[0], step) if is_sliding else None


def renewal(item: Member | Cache, plan: Plan) -> float:
    """The share of a member's or a cache's tile that is new in an average iteration: 1, unless it slides.

    A cache in registers slides in an unrolled loop, since the CUDA compiler loads nothing twice there.
    """
    if isinstance(item, Member):
        window = item.window
    else:
        loop = plan.members[item.site.stage].nest.loop(item.site.loop)
        window = _window(item.region, loop) if item.space == MemorySpace.REGISTER and loop.mark else None
    if window is None:
        return 1
    count, extent = size_of([window.loop]), item.region[window.axis].extent
    return (extent + (count - 1) * abs(window.step)) / (count * extent)
