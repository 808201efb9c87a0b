"""Sorts the statements of a def so that each follows those that it reads, and groups those that read each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from nautilus.errors import ProgramError
from nautilus.lang.ir.builtins import CONSTANTS
from nautilus.lang.ir.graphs import components, is_cycle, shortest_cycle
from nautilus.lang.syntax.ast import Definition, Element, Identifier, Node, ReductionCall, Statement, children


@dataclass(frozen=True)
class Group:
    """One statement, or those of a cycle in the order of the source."""

    statements: tuple[Statement, ...]
    is_cycle: bool


def names_read(statement: Statement) -> list[str]:
    """Lists the names that a statement reads, apart from its own indices."""
    axes = statement.axes or ()
    roots = [*(axis.hi for axis in axes if axis.hi), *(statement.subscripts or ()), statement.value]
    return list(dict.fromkeys(_free_names(roots, frozenset(axis.name.text for axis in axes))))


def _free_names(roots: list[Node], indices: frozenset[str]) -> Iterator[str]:
    stack = [(root, indices) for root in reversed(roots)]
    while stack:
        node, indices = stack.pop()
        match node:
            case Identifier(text) | Element(Identifier(text)) if text not in indices:
                yield text
            case ReductionCall():
                indices |= {index.name.text for index in node.indices}
        stack += [(child, indices) for child in reversed(children(node))]


@lru_cache(maxsize=256)
def reads_ahead(definition: Definition) -> bool:
    """Whether some statement reads its own result or a later one. A later `pi` does not hide the constant."""
    ahead: set[str] = set()
    for statement in reversed(definition.statements):
        ahead.update(target.text for target in statement.targets if target.text not in CONSTANTS)
        if not ahead.isdisjoint(names_read(statement)):
            return True
    return False


@lru_cache(maxsize=256)
def statement_groups(definition: Definition) -> tuple[Group, ...]:
    """Returns the statements with producers first. The order of the source is kept wherever it can be."""
    statements = definition.statements
    if not reads_ahead(definition):
        return tuple(Group((statement,), False) for statement in statements)
    places = {target.text: at for at, statement in enumerate(statements) for target in statement.targets}
    graph = {at: [places[name] for name in names_read(x) if name in places] for at, x in enumerate(statements)}
    return tuple(Group(tuple(statements[at] for at in group), is_cycle(graph, group)) for group in components(graph))


def in_reading_order(values: Sequence[Statement]) -> list[Statement]:
    """Sorts the named values of a cycle so that each follows those that it reads. No value can read itself."""
    by_name = {statement.targets[0].text: statement for statement in values}
    graph = {name: names_read(statement) for name, statement in by_name.items()}
    groups = components(graph)
    for name, *_ in (group for group in groups if is_cycle(graph, group)):
        through = ", ".join(shortest_cycle(graph, name)[1:-1])
        message = f"{name} needs itself, through {through}" if through else f"{name} needs itself"
        hint = "a recurrence has an index for its steps, as in S[t] = pad(S[t - 1], 0) + X[t]"
        raise ProgramError(message, by_name[name].targets[0].span, hint)
    return [by_name[name] for (name,) in groups]
