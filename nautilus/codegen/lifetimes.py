"""The lifetimes of buffers in a program with loops. Workspaces and tiles in shared memory are allocated by them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

#: A program: for each statement the names that it touches, or for a loop, its body.
Uses = Sequence["frozenset[str] | Uses"]


@dataclass(frozen=True)
class Lifetime:
    """The numbers of the first and the last statement during which a buffer must keep its contents."""

    first: int
    last: int

    def overlaps(self, other: "Lifetime") -> bool:
        return self.first <= other.last and other.first <= self.last

    def joined(self, other: "Lifetime") -> "Lifetime":
        return Lifetime(min(self.first, other.first), max(self.last, other.last))


def lifetimes(program: Uses) -> dict[str, Lifetime]:
    """Each buffer's lifetime, from first use to last. One used inside a loop and outside it lives through the loop.

    A buffer that only a loop's body uses is taken to pass nothing from one iteration to the next.
    """
    everywhere, numbers, found = _count(program), count(), dict[str, Lifetime]()

    def extend(name: str, lifetime: Lifetime) -> None:
        found[name] = found.get(name, lifetime).joined(lifetime)

    def visit(body: Uses) -> None:
        for statement in body:
            start = next(numbers)
            if isinstance(statement, frozenset):
                names, end = statement, start
            else:
                visit(statement)
                names = frozenset(name for name, uses in _count(statement).items() if uses < everywhere[name])
                end = next(numbers)
            for name in names:
                extend(name, Lifetime(start, end))

    visit(program)
    return found


def _count(program: Uses) -> Counter[str]:
    """How many statements use each buffer."""
    uses = Counter[str]()
    for statement in program:
        uses.update(statement if isinstance(statement, frozenset) else _count(statement))
    return uses
