"""Pairs the reads of an input `X` in a kernel with the writes of its update `X'`, which share its memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from nautilus.codegen.ir.tile import Body, SerialLoop, Step, Sync, TileKernel, Uniform
from nautilus.lang.ir.algorithm import updates_among
from nautilus.lang.ir.expr import Expr, Read, Var, conjuncts, substitute
from nautilus.lang.sema.guards import conditional_reads
from nautilus.schedule.plan.plan import MemorySpace


@dataclass(frozen=True)
class Placed:
    """A step, and where it stands in a kernel's body."""

    step: Step
    path: tuple[int, ...]  # its position in each body, from the outermost; earlier steps have smaller paths
    loops: tuple[SerialLoop, ...]


@dataclass(frozen=True)
class Hazard:
    """A read of an old value, and a write of new ones that must not get to its element first."""

    reader: Placed
    read: Read
    conditions: tuple[Expr, ...]  # under which it is read
    writer: Placed

    @property
    def loops(self) -> tuple[SerialLoop, ...]:
        """The loops around both."""
        pairs = zip(self.reader.path[:-1], self.writer.path[:-1], strict=False)
        depth = next((at for at, (a, b) in enumerate(pairs) if a != b), None)
        return min(self.reader.loops, self.writer.loops, key=len)[:depth]

    @property
    def is_pointwise(self) -> bool:
        """Whether the steps have the same points, and a point reads an element only if it also writes that one."""
        reader, writer = self.reader.step, self.writer.step
        has_same_loops = self.reader.path[:-1] == self.writer.path[:-1]
        if not has_same_loops or [axis.extent for axis in reader.axes] != [axis.extent for axis in writer.axes]:
            return False
        names = {ours.name: Var(theirs.name) for ours, theirs in zip(reader.axes, writer.axes, strict=True)}
        conditions = {substitute(test, names) for test in self.conditions}
        is_same_element = substitute(self.read, names).args == writer.target.args
        return is_same_element and (reader is writer or conditions.issuperset(conjuncts(writer.mask)))


def updates_in(kernel: TileKernel) -> dict[str, str]:
    """Maps each update `X'` to its input `X`, where a kernel touches both."""
    arrays = [name for name, tile in kernel.tiles.items() if tile.space == MemorySpace.GLOBAL]
    return {new: old for new, old in updates_among(arrays).items() if old in arrays}


def placed_steps(body: Body, path: tuple[int, ...] = (), loops: tuple[SerialLoop, ...] = ()) -> Iterator[Placed]:
    for at, node in enumerate(body):
        if isinstance(node, SerialLoop):
            yield from placed_steps(node.body, (*path, at), (*loops, node))
        elif not isinstance(node, Sync | Uniform):
            yield Placed(node, (*path, at), loops)


def hazards(kernel: TileKernel, new: str, old: str) -> Iterator[Hazard]:
    """Yields each read of `old` with each write of `new`."""
    placed = list(placed_steps(kernel.body))
    writers = [place for place in placed if place.step.target.tensor == new]
    for reader in placed:
        step = reader.step
        parts = [(step.mask, []), *((expr, conjuncts(step.mask)) for expr in (step.value, *step.target.args))]
        for expr, mask in parts:
            for access in (access for access in conditional_reads(expr, None) if access.read.tensor == old):
                conditions = (*mask, *(test for condition in access.conditions for test in conjuncts(condition)))
                yield from (Hazard(reader, access.read, conditions, writer) for writer in writers)
