"""Finds the time that a call loses between its kernels: to stages that are not fused, to copies, and to merges."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from nautilus.instructions import VECTOR_BYTES
from nautilus.schedule.directives import OF_A_KERNEL
from nautilus.schedule.plan.copies import contiguous_axis, row_alignment
from nautilus.schedule.plan.plan import Buffer, Plan
from nautilus.schedule.rules.fusion_obstacles import Obstacle, fusion_obstacles
from nautilus.schedule.schedule import Schedule, subject
from nautilus.targets import LAUNCH, Target
from nautilus.tuners.cost.floor import Floor, touched_bytes
from nautilus.tuners.cost.roofline import estimate
from nautilus.tuners.cost.work import Work
from nautilus.tuners.explain.reports import NEAR, Loss, listed, scaled
from nautilus.tuners.records.lookup import ChosenSchedule

_ROOTING = ("compute_root", "cache", "bind", *OF_A_KERNEL)  # directives that may give a stage a kernel of its own


def fusion_losses(
    plan: Plan, works: Sequence[Work], floors: Sequence[Floor], choice: ChosenSchedule, written: Schedule
) -> Iterator[Loss]:
    """Yields a loss for each stage that one kernel writes and others read, and for inputs that several kernels read."""
    if len(plan.kernels) == 1:
        return
    algorithm, floor_of = plan.problem.algorithm, {x.kernel.name: floor for x, floor in zip(works, floors, strict=True)}
    obstacles = fusion_obstacles(algorithm, choice.schedule.directives, plan.kernels.keys())
    spans, computing = {x.name: x.span for x in algorithm.stages}, [x for x in works if x.kernel.name in plan.kernels]
    again = _inputs_read_again(computing, plan)

    def saved(tensors: Collection[str], work: Work) -> float:
        return _saved_without(tensors, work, floor_of[work.kernel.name], plan.problem.target)

    for name in (name for name in (*plan.buffers, *plan.exports) if name in plan.members):
        root, using = plan.kernel_of(name).root.name, [work for work in works if name in work.traffic]
        readers = [work for work in using if work.kernel.name in plan.kernels and work.kernel.name != root]
        if not readers:
            continue
        passing = sum(saved([name], work) for work in (readers if name in plan.problem.views else using))
        own = [work for work in computing if work.kernel.name == name]
        inputs = again.pop(name, [])
        rereading = sum(saved(inputs, work) for work in own)
        effect = f"its {scaled(readers[0].traffic[name].size, 'B')} go through memory"
        if rereading > passing:
            effect = f"its kernel makes one more pass over {listed(inputs)}"
        obstacle = _why_apart(name, root, obstacles.get(name), plan, choice, written)
        line = f" (line {span.line})" if (span := spans.get(name)) else ""
        cause = f"{name}{line} is not fused into {listed([x.kernel.name for x in readers])}, so {effect}."
        seconds = passing + rereading + LAUNCH * sum(work.launches for work in own)
        yield Loss(
            "unfused", (name,), seconds, f"{cause} The reason: {obstacle.reason}.", obstacle.remedy, obstacle.rule
        )
    for work in (work for work in computing if again.get(work.kernel.name)):
        name, inputs = work.kernel.name, again[work.kernel.name]
        cause = f"{name} shares no loops with a later kernel that also reads {listed(inputs)}, which costs a pass."
        remedy = "`compute_with` puts a stage in the loops of another."
        yield Loss("passes", (name,), saved(inputs, work), cause, remedy)


def _inputs_read_again(works: Sequence[Work], plan: Plan) -> dict[str, list[str]]:
    """Lists, for each kernel, the inputs that later kernels read again, so that they cost another pass."""
    later, found = Counter[str](), {}
    for work in reversed(works):
        touched = touched_bytes(work)
        own = [x.name for x in plan.problem.algorithm.inputs if x.name in touched]
        found[work.kernel.name] = [x for x in own if later[x] + touched[x] > NEAR * work.traffic[x].size]
        later.update({name: round(size) for name, size in touched.items()})
    return found


def _saved_without(tensors: Collection[str], work: Work, floor: Floor, target: Target) -> float:
    """Estimates the seconds that a kernel would save if it did not move these tensors.

    That is the fall in its estimate or in its floor, whichever is larger.
    """
    rest = replace(work, traffic={name: moved for name, moved in work.traffic.items() if name not in tensors})
    lower = max(sum(touched_bytes(rest).values()) / target.memory_rate, floor.arithmetic_seconds)
    return max(estimate(work, target).seconds - estimate(rest, target).seconds, floor.seconds - lower)


def _why_apart(
    name: str, root: str, obstacle: Obstacle | None, plan: Plan, choice: ChosenSchedule, written: Schedule
) -> Obstacle:
    """Explains why a stage is not fused: by the partitioner's obstacle if there is one, or else by who chose that."""
    if name != root:
        return Obstacle("shared", f"it is fused into {root} already, and a stage is computed in one kernel only")
    is_map = not plan.members[name].stage.reducer and name not in plan.problem.views
    inlining = f"`{name}: inline()` would compute it again wherever it is read." if is_map else ""
    if obstacle:
        return replace(obstacle, remedy=inlining or obstacle.remedy)
    if written.directives:
        own = [d.name for d in written.directives if subject(d) == name and d.name in _ROOTING]
        if own or written.as_written:
            reason = f"your schedule gives it a kernel of its own{f', by {own[0]}' if own else ''}"
            return Obstacle("written", reason, "The rules could fuse it, if they were left to place it.")
    if choice.origin == "tuned":
        return Obstacle("tuned", "tuning chose separate kernels")
    if is_map:
        return Obstacle("stored", "the rules expect it to cost less if it is stored", inlining)
    reason = "the fused kernel did not fit, or was not estimated to be faster"
    return Obstacle("estimated", reason, "Tuning measures both ways, if both fit.")


def helper_loss(work: Work, plan: Plan) -> Loss:
    """Describes the loss to a helper kernel, which copies a tensor, or initializes or merges partial results."""
    seconds, (name, _, job) = estimate(work, plan.problem.target).seconds, work.kernel.name.rpartition(".")
    buffer = plan.buffers.get(name)
    if job == "repack" and buffer and buffer.of:
        reason, remedy = _why_repacked(buffer, buffer.of)
        cause = f"{name} is copied {'from' if name in plan.members else 'to'} a workspace {reason}."
        return Loss("copy", (name,), seconds, cause, remedy, remedy)
    if job == "update":
        return Loss("copy", (name,), seconds, f"{name} is copied from a workspace to its place.", "")
    stage = plan.members[name].stage if name in plan.members else None
    if stage and stage.scan:
        cause = f"Blocks share the scan {name}, so one more kernel first finds the total of each."
        return Loss("merge", (name,), seconds, cause, "With more rows, each block could scan one alone.", "scan")
    cause = f"Several blocks add to each result of {name}, so more kernels start or merge those sums."
    return Loss("merge", (name,), seconds, cause, "")


def _why_repacked(copy: Buffer, original: Buffer) -> tuple[str, str]:
    """Returns why a tensor is copied to another layout, and what would avoid the copy."""
    axis = contiguous_axis(copy)
    if copy.pieces > 1:
        return f"as {copy.pieces} pieces of bf16 for split precision", 'With math "tf32" it needs no pieces.'
    if axis != contiguous_axis(original):
        return f"in which its axis {axis} is contiguous", f"Pass it with a stride of 1 along axis {axis}."
    reason = f"with aligned rows, since its own are aligned to {row_alignment(original)} bytes only"
    return reason, f"Pass it with rows that start at multiples of {VECTOR_BYTES} bytes, as a slice of a padded array."
