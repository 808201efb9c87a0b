"""Gives each check of a graph to a kernel that reads the checked tensor anyway, where it becomes an `assert`."""

from collections.abc import Collection, Iterable

from nautilus.frontends.compile.to_algorithm import TensorGroup
from nautilus.frontends.graph.scalars import typed
from nautilus.frontends.graph.tensors import Check, Computed, GraphTensor, Input, ancestry
from nautilus.frontends.graph.views import is_view, root_of
from nautilus.lang.ir.builtins import GUARDS
from nautilus.lang.ir.expr import Op, nodes


class PendingChecks:
    """The checks that no kernel has yet. It is told of the steps of a graph in their order."""

    def __init__(self, checks: Iterable[Check]) -> None:
        self._needs = {check: [x for x in _behind(check, ()) if _is_read_from_memory(x, check)] for check in checks}
        self._written: set[GraphTensor] = set()

    @property
    def needs(self) -> list[GraphTensor]:
        """The inputs and formulas that must be in memory for the checks."""
        return list(dict.fromkeys(x for needs in self._needs.values() for x in needs))

    @property
    def rest(self) -> list[Check]:
        return list(self._needs)

    def take(self, group: TensorGroup) -> list[Check]:
        """Removes and returns the checks that are ready before a kernel, and that share a tensor with it."""
        read = {root_of(x) for member in group.members for x in member.operands}
        ready = (check for check, needs in self._needs.items() if all(map(self._is_in_memory, needs)))
        found = [check for check in ready if not read.isdisjoint(_behind(check, ()))]
        self._needs = {check: needs for check, needs in self._needs.items() if check not in found}
        return found

    def note_written(self, tensors: Iterable[GraphTensor]) -> None:
        self._written.update(tensors)

    def operands(self, check: Check) -> list[GraphTensor]:
        """The views of tensors in memory from which a kernel can now make a check."""
        behind = _behind(check, self._written)
        stored = {x for x in behind if x in self._written or _is_read_from_memory(x, check)}
        formulas = (x for x in behind if isinstance(x.source, Computed) and x not in stored)
        return [view for formula in formulas for view in formula.operands if root_of(view) in stored]

    def _is_in_memory(self, tensor: GraphTensor) -> bool:
        is_argument = isinstance(tensor.source, Input) and tensor.source.needs is None
        return is_argument or tensor in self._written


def _behind(check: Check, stored: Collection[GraphTensor]) -> list[GraphTensor]:
    """The formulas that a check computes, and the inputs and formulas in memory that those read."""
    found = ancestry([check.holds], lambda x: x not in stored and not _is_read_from_memory(x, check))
    return [x for x in found if not is_view(x)]


def _is_read_from_memory(tensor: GraphTensor, check: Check) -> bool:
    """Whether a check takes an input or a formula from memory. It computes only plain maps of integers again.

    A map of floats might round otherwise than in the kernel that uses it as an index.
    """
    formula = tensor.source
    if is_view(tensor) or tensor is check.holds:
        return False
    if not isinstance(formula, Computed) or formula.kind:
        return True
    parts = nodes(typed(formula.body))
    return formula.follows or any(x.dtype.is_float or (isinstance(x, Op) and x.name in GUARDS) for x in parts)
