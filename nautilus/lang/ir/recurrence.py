"""Recurrences: the reads that tie the stages of a cycle together, and the order in which its elements are computed."""

from collections.abc import Iterator
from dataclasses import dataclass

from nautilus.lang.ir.expr import Expr, Read


@dataclass(frozen=True)
class Sweep:
    """A loop over the steps of some stages.

    A stage's time is the step at which an element is computed. It is linear in the stage's own axes, plus an offset
    that is a constant or is in sizes. Steps ascend, so a recurrence that runs backwards has the time `-t`. The
    elements of one stage that have the same time in every sweep around it are independent.
    """

    times: tuple[tuple[str, Expr], ...]  # of each stage inside, at any depth
    body: tuple["Sweep | str", ...]  # what one step does, in order: stages, and sweeps of the cycles that are left

    @property
    def leaves(self) -> tuple[str, ...]:
        """The stages inside, in the order of one step."""
        return tuple(name for part in self.body for name in ((part,) if isinstance(part, str) else part.leaves))

    def around(self, name: str) -> Iterator[tuple[Expr, int]]:
        """Yields a stage's time and its place in the body, for each sweep around it from the outermost.

        Elements are computed in the lexicographic order of these.
        """
        for place, part in enumerate(self.body):
            if part == name or (isinstance(part, Sweep) and name in part.leaves):
                yield dict(self.times)[name], place
                if isinstance(part, Sweep):
                    yield from part.around(name)


@dataclass(frozen=True)
class Dependence:
    """A read of one stage of a cycle by another, or by itself."""

    reader: str
    read: Read
    guard: str | None
    conditions: tuple[Expr, ...]  # all that holds at the read: the region, the loops, selects, and a pad being inside
    element: tuple[tuple[str, Expr], ...] = ()  # each axis of the source, with the subscript that the guard leaves
    sizes: tuple[str, ...] = ()  # the dynamic sizes of the regions

    @property
    def source(self) -> str:
        return self.read.tensor
