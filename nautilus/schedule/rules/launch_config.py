"""The rules for a whole kernel: its threads, its roles, and the order and residence of its blocks."""

from collections.abc import Iterator

from nautilus.instructions import WARPGROUP
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.plan.plan import Member
from nautilus.schedule.plan.thread_binding import threads_needed
from nautilus.schedule.rules.context import Context
from nautilus.schedule.schedule import make, option, site_of, word

_LARGE = 256  # threads
_BESIDE_ROWS = 32  # registers of a thread


def launch_directives(root: str, context: Context) -> Iterator[Directive]:
    planner, chooser, wish = context.planner, context.chooser, context.kernels[root]
    members = [placed for name, placed in planner.placed.items() if planner.root_of(name) == root]
    bound = max(threads_needed(placed.nest) for placed in members)
    uses_wgmma = any(placed.matmul and placed.matmul.instruction == "wgmma" for placed in members)
    threads = -(-wish.threads // WARPGROUP) * WARPGROUP if uses_wgmma else wish.threads

    def is_open(name: str) -> bool:
        return planner.find(root, name) is None

    if bound == 1 and threads and is_open("threads"):
        yield make(root, "threads", threads)
    if wish.held and threads >= _LARGE and is_open("occupancy"):  # else ptxas takes registers that a second block needs
        target = planner.problem.target
        fitting = target.registers_per_multiprocessor // (wish.held + _BESIDE_ROWS * threads)
        choices = [n for n in (1, 2, 3, 4, 6, 8) if n * threads <= target.threads_per_multiprocessor]
        if (resident := chooser.pick(f"{root}.occupancy", choices, fitting * (threads > _LARGE))) > 1:
            yield make(root, "occupancy", resident)
    if (
        root in context.thread_sites
        and (resident := chooser.pick(f"{root}.occupancy", (1, 2, 3, 4, 6), 4 * wish.slides)) > 1
    ):
        yield make(root, "occupancy", resident)
    if not wish.instruction:
        return
    has_tma = any(
        directive.name == "cache" and tensor != root and (via := option(directive, "via")) and word(via) == "tma"
        for tensor, directives in planner.directives.items()
        for directive in directives
        if directive.name == "cache" and planner.root_of(site_of(directive).stage) == root
    )
    lagging = [placed.name for placed in members if has_tma and _may_lag(placed, context)]
    lags = any(placed.matmul and placed.matmul.lag for placed in members)
    if lagging and not lags and (lags := chooser.decide(f"{root}.lag", True)):
        yield make(lagging[0], "lag", 1)
    if uses_wgmma and has_tma and is_open("roles"):
        loaders = chooser.decide(f"{root}.loaders", not wish.is_light)
        if lags and max(threads, bound) > WARPGROUP and chooser.decide(f"{root}.turns", True):
            yield make(root, "roles", loaders=int(loaders), turns="true")
        elif loaders:
            yield make(root, "roles", loaders=1)
    is_small = wish.is_light and max(threads, bound) == WARPGROUP
    if is_open("occupancy") and (resident := chooser.pick(f"{root}.occupancy", (1, 2, 3, 4), 1 + 2 * is_small)) > 1:
        yield make(root, "occupancy", resident)
    rows = [loop for loop in planner.placed[root].nest.bound_to("block")[:-1] if wish.rows in loop.indices]
    if rows and is_open("group"):
        counts = [count for count in (1, 2, 4, 8, 16, 32) if count <= (rows[-1].size or count)]
        if (count := chooser.pick(f"{root}.group", counts, 16 if uses_wgmma else 8)) > 1:
            yield make(root, "group", rows[-1].name, count)
    if (
        has_tma
        and is_open("persistent")
        and chooser.decide(f"{root}.persistent", not (wish.is_uneven or wish.is_light))
    ):
        yield make(root, "persistent")


def _may_lag(placed: Member, context: Context) -> bool:
    """The second of two products in a loop can run while the results of the first are worked on."""
    planner = context.planner
    feeders = [planner.placed[name] for name in context.partition.attached_to(placed.name) if name in planner.placed]
    stages = [placed, *(other for other in feeders if other.matmul and not other.is_rolled)]
    if (
        len(stages) < 2
        or planner.find(placed.name, "lag")
        or not all(x.matmul and x.matmul.instruction == "wgmma" and not x.matmul.format.is_flushed for x in stages)
    ):
        return False
    assert placed.matmul is not None
    caches = [d for d in planner.directives[getattr(placed.matmul.right, "tensor", "")] if d.name == "cache"]
    is_loaded = any(
        (via := option(d, "via")) and word(via) == "tma" and site_of(d).stage == placed.name for d in caches
    )
    return is_loaded and not any(other.name in context.steps or (other.is_rolled and other.matmul) for other in feeders)
