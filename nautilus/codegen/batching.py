"""Gives small kernels that do not depend on each other one launch (horizontal fusion).

A launch takes a few microseconds, and the GPU drains before the next starts. So launches are sorted into batches, as
far as their dependences allow. Each batch becomes a kernel in which ranges of blocks run the kernels that it replaces.

Workspaces that share memory depend on each other like any other uses of one tensor. So batching takes no memory.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, count

from nautilus.codegen.cuda.batch import batched
from nautilus.codegen.ir.thread import Function
from nautilus.codegen.module import Argument, KernelCode, Launch, LaunchLoop, Scalar, Step, TensorMap, Workspace
from nautilus.codegen.passes.resources import register_limit
from nautilus.lang.ir.expr import as_int
from nautilus.schedule.names import fresh
from nautilus.schedule.recurrences.forms import Barrier
from nautilus.targets import Target

_PARAMETER_BYTES = 4096  # that every driver and toolkit allows a kernel
_POINTER_BYTES = 8  # no scalar takes more
_MAP_BYTES = 128 + 64  # a tensor map, and its alignment
_MOST_BODIES = 24  # distinct kernels in a batch: NVRTC compiles them one after another
_UNSHARED_BYTES = 512 << 10  # of a module's workspaces, in all
_LIKE_REGISTERS = 32  # kernels that differ by fewer leave room for about as many blocks on a multiprocessor


def smallest_workspaces(workspaces: Iterable[Workspace]) -> set[str]:
    """The workspaces too small to be worth sharing, which would make independent kernels wait for each other."""
    sizes = sorted((size, x.name) for x in workspaces if (size := as_int(x.bytes)) is not None)
    totals = accumulate(size for size, _ in sizes)
    return {name for (_, name), total in zip(sizes, totals, strict=True) if total <= _UNSHARED_BYTES}


def may_share_a_launch(function: Function, code: KernelCode, target: Target) -> bool:
    """Whether a kernel is light, and knows its place in the grid only by the number of its block.

    One that uses half its registers for arrays might spill if it were compiled beside others.
    """
    has_room = 2 * code.registers <= register_limit(function.threads, function.occupancy, target)
    return has_room and function.cluster == 1 and function.barrier == Barrier.LAUNCH


def batch_launches(
    steps: Sequence[Step], target: Target, memory_of: Callable[[str], str], taken: Iterable[str]
) -> tuple[tuple[Step, ...], dict[str, str]]:
    """Merges independent launches. Returns the new steps, and the CUDA of each new kernel under a name not `taken`.

    `memory_of` has the same value for tensors that may overlap.
    """
    names, kernels = set(taken), dict[str, str]()
    known: dict[str, str] = {}  # names by text: equal layers share one kernel, which stays in the instruction caches

    def as_step(batch: Sequence[Step]) -> Step:
        if isinstance(first := batch[0], LaunchLoop):
            return replace(first, body=in_batches(first.body))
        if len(batch) == 1:
            return first
        launches, wish = [x for x in batch if isinstance(x, Launch)], f"{first.function}_and_{len(batch) - 1}_more"
        _, text = batched(launches, wish)
        name = known.setdefault(text, fresh(wish, names))
        launch, kernels[name] = batched(launches, name)
        names.add(name)
        return launch

    def in_batches(steps: Sequence[Step]) -> tuple[Step, ...]:
        order = _Order(target, memory_of)
        for step in steps:
            order.add(step)
        return tuple(map(as_step, order.batches()))

    return in_batches(steps), kernels


def _kind(step: Step) -> Hashable:
    """The key that launches must share to be in one batch; None for a step that stays alone."""
    if not isinstance(step, Launch) or step.code is None or not as_int(step.blocks):
        return None
    return step.threads, step.code.occupancy, _is_heavy(step)


def _are_alike(needs: Collection[tuple[int, int]], threads: int, target: Target) -> bool:
    """Whether some kernels need about the same resources. `needs` has the registers and shared bytes of each."""
    registers, shared = zip(*needs, strict=True)
    fair_share = target.shared_per_multiprocessor * threads // target.threads_per_multiprocessor
    return bool(max(registers) - min(registers) < _LIKE_REGISTERS and len({x // fair_share for x in shared}) == 1)


def _needs(launch: Launch) -> tuple[int, int]:
    return launch.code.registers if launch.code else 0, launch.shared_bytes


def _is_heavy(launch: Launch) -> bool:
    """Whether a kernel uses tensor cores or tensor maps. A batch of those only fills idle multiprocessors."""
    has_maps = any(isinstance(argument, TensorMap) for argument in launch.arguments)
    return has_maps or (launch.code is not None and launch.code.uses_tensor_cores)


def _parameter_bytes(arguments: Iterable[Argument]) -> int:
    """The most that some arguments take, with the padding that aligns each."""
    return sum(_MAP_BYTES if isinstance(argument, TensorMap) else _POINTER_BYTES for argument in arguments)


@dataclass(eq=False)
class _Batch:
    """Steps that are independent of each other."""

    position: int  # in the order of batches
    steps: list[Step] = field(default_factory=list)
    arguments: set[Argument] = field(default_factory=set)
    bodies: set[Hashable] = field(default_factory=set)
    blocks: int = 0
    largest_grid: int = 0
    needs: set[tuple[int, int]] = field(default_factory=set)
    is_awaited: bool = False  # by a later batch, so that it cannot be put off

    def has_room_for(self, launch: Launch, target: Target) -> bool:
        """Whether it can take one more launch of its kind.

        A batch takes the most registers and shared memory that any of its kernels does. That cannot slow a kernel with
        at most one block for each multiprocessor. Larger grids go only with those whose needs are alike.
        """
        blocks = as_int(launch.blocks) or 0
        are_small = max(self.largest_grid, blocks) <= target.multiprocessors
        most_blocks = target.multiprocessors if _is_heavy(launch) else target.blocks_per_grid
        return (
            (are_small or _are_alike({*self.needs, _needs(launch)}, launch.threads, target))
            and _parameter_bytes(self.arguments.union(launch.arguments)) <= _PARAMETER_BYTES
            and len(self.bodies | {(launch.code, launch.blocks)}) <= _MOST_BODIES
            and self.blocks + blocks <= most_blocks
        )

    def add(self, step: Step) -> None:
        self.steps.append(step)
        if isinstance(step, Launch):
            self.needs.add(_needs(step))
            self.largest_grid = max(self.largest_grid, as_int(step.blocks) or 0)
            self.arguments.update(step.arguments)
            self.bodies.add((step.code, step.blocks))
            self.blocks += as_int(step.blocks) or 0


class _Order:
    """List scheduling. It is given the steps in a valid order, and puts each in the first batch that it can."""

    def __init__(self, target: Target, memory_of: Callable[[str], str]) -> None:
        self._target, self._memory_of, self._positions = target, memory_of, count()
        self._of_kind = defaultdict[Hashable, list[_Batch]](list)
        self._writer: dict[str, _Batch] = {}  # the last of each tensor
        self._readers = defaultdict[str, set[_Batch]](set)  # since then

    def batches(self) -> list[list[Step]]:
        every = (batch for batches in self._of_kind.values() for batch in batches)
        return [batch.steps for batch in sorted(every, key=lambda batch: batch.position)]

    def add(self, step: Step) -> None:
        read, written = ({*map(self._memory_of, names)} for names in _accesses(step))
        before = {self._writer[name] for name in read | written if name in self._writer}
        before.update(*(self._readers[name] for name in written))
        for earlier in before:
            earlier.is_awaited = True
        batch = self._batch_after(max((earlier.position for earlier in before), default=-1), step)
        batch.add(step)
        for name in read:
            self._readers[name].add(batch)
        for name in written:
            self._writer[name], self._readers[name] = batch, set()

    def _batch_after(self, position: int, step: Step) -> _Batch:
        """The first batch after a position that can take a step; or an earlier one, which is put off; or a new one."""
        kind = _kind(step)
        if kind is not None and isinstance(step, Launch):
            movable = (x for x in self._of_kind[kind] if x.position > position or not x.is_awaited)
            roomy = [batch for batch in movable if batch.has_room_for(step, self._target)]
            if later := [batch for batch in roomy if batch.position > position]:
                return min(later, key=lambda batch: batch.position)
            if roomy:
                roomy[0].position = next(self._positions)
                return roomy[0]
        self._of_kind[kind].append(_Batch(next(self._positions)))
        return self._of_kind[kind][-1]


def _accesses(step: Step) -> tuple[set[str], set[str]]:
    """The tensors that a step only reads, and those that it may write."""
    read, written = set[str](), set[str]()
    if isinstance(step, LaunchLoop):
        for its_read, its_written in map(_accesses, step.body):
            read, written = read | its_read, written | its_written
    else:
        for at, argument in enumerate(step.arguments):
            if not isinstance(argument, Scalar):
                (read if at in step.read_only else written).add(argument.tensor)
    return read, written
