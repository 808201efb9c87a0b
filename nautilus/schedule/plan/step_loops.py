"""Nests kernels in the host loops that walk the steps of recurrences, and orders them to suit those loops."""

from collections.abc import Mapping, Sequence

from nautilus.errors import ScheduleError
from nautilus.schedule.placement import JointError
from nautilus.schedule.plan.partial_plan import PartialPlan
from nautilus.schedule.recurrences.forms import Barrier, HostLoop, step_loops
from nautilus.schedule.recurrences.places import barrier_around, loops_around, places
from nautilus.schedule.schedule import option


def in_program_order(
    order: Sequence[str], roots: Mapping[str, str], owners: Mapping[str, str], plan: PartialPlan
) -> list[str]:
    """Sorts kernels by their places. `owners` has the root of each loop that is bound to launch, for those inside it.

    A stage may be computed at a later place than its own, but only for readers there.
    """
    found = places(plan.problem.algorithm)

    def place(stage: str) -> tuple[int, ...]:
        return found[owners.get(roots[stage], roots[stage])]

    for name in (name for name in roots if name in found and place(name) != found[name]):
        if place(name) < found[name] or name in plan.exports or name in plan.problem.views:
            message = f"{name} cannot share a kernel with {roots[name]}: a loop over steps has only one of them"
            raise JointError(message, "use compute_root()", [name])
    return sorted(order, key=place)


def step_loops_around(root: str, plan: PartialPlan) -> tuple[HostLoop, ...]:
    """The loops over steps around a kernel's launch, outermost first."""
    algorithm, own = plan.problem.algorithm, plan.launch_loops.get(root)
    if barrier_around(root, algorithm) == Barrier.CLUSTER and plan.problem.target.blocks_per_cluster == 1:
        written = (x.span for x in plan.all_directives if x.name == "step" and option(x, "barrier"))
        raise ScheduleError(f"{plan.problem.target.name} has no clusters", next(written, None), "use barrier=grid")
    loops = {loop.counter: HostLoop(loop.counter, loop.count, True, loop.barrier) for loop in step_loops(algorithm)}
    return tuple(loops[counter] for counter in loops_around(algorithm)[own.stage if own else root]) if loops else ()
