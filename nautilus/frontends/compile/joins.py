"""Has kernels write the parts of a concatenation straight into it, where it would be stored anyway."""

from collections import defaultdict
from collections.abc import Sequence

from nautilus.frontends.compile.strides import Layouts
from nautilus.frontends.graph.tensors import Computed, GraphTensor, Join, ancestry, copied, join_of
from nautilus.frontends.graph.views import is_view, root_of
from nautilus.frontends.ops.aligning import follows
from nautilus.instructions import VECTOR_BYTES


class InPlaceJoins:
    """The concatenations of a graph that need no kernel of their own, or one that copies a single part."""

    def __init__(self, outputs: Sequence[GraphTensor], layouts: Layouts) -> None:
        tensors = [x for x in ancestry(outputs) if not is_view(x)]
        readers = defaultdict[GraphTensor, list[GraphTensor | None]](list)  # None stands for the graph's caller
        for reader, operands in [(None, outputs), *((x, x.operands) for x in tensors)]:
            for operand in operands:
                readers[root_of(operand)].append(reader)
        self._layouts, self._readers = layouts, readers
        self.joins: dict[GraphTensor, Join] = {}  # an outer one before those among its parts
        for tensor in reversed(tensors):
            if (join := join_of(tensor)) and self._is_stored_anyway(tensor) and self._saves_a_copy(tensor, join):
                self.joins[tensor] = join
        self.copies: dict[GraphTensor, list[GraphTensor]] = {}  # for each, of the parts that lie elsewhere

    @property
    def parts(self) -> list[GraphTensor]:
        """The formulas and inputs behind all parts, which must be stored."""
        return [root_of(part) for join in self.joins.values() for part in join.parts]

    def place(self) -> None:
        """Lays each part, or a copy of it, inside its concatenation."""
        for whole, join in self.joins.items():
            self.copies[whole] = []
            for part, start in zip(join.parts, join.starts, strict=False):
                if not self._may_lie_in(whole, join, part):
                    part = copied(part)
                    self.copies[whole].append(part)
                self._layouts.embed(part, whole, start * self._layouts.strides(whole)[join.axis])

    def _is_stored_anyway(self, whole: GraphTensor) -> bool:
        """Whether no map reads it. A map would compute it on its way."""
        maps = (x for x in self._readers[whole] if x and isinstance(x.source, Computed) and x.source.kind is None)
        return all(reader in self.joins for reader in maps)

    def _saves_a_copy(self, whole: GraphTensor, join: Join) -> bool:
        """Whether all parts but one at most come from kernels that there are anyway, and all are aligned."""
        strides = self._layouts.strides(whole)
        if not all(isinstance(extent, int) for extent in (*whole.shape, *strides)):
            return False
        if any(start * strides[join.axis] * whole.dtype.bytes % VECTOR_BYTES != 0 for start in join.starts):
            return False
        placed = [x for x in join.parts if self._may_lie_in(whole, join, x)]
        elsewhere = (root_of(x) for x in join.parts if x not in placed)
        if any(isinstance(root.source, Computed) and not follows(root) for root in elsewhere):
            return False  # a map would be stored only to be copied
        return sum(1 for x in placed if follows(x) or join_of(root_of(x))) >= len(join.parts) - 1

    def _may_lie_in(self, whole: GraphTensor, join: Join, part: GraphTensor) -> bool:
        """Whether a part is all of a formula that nothing else reads, and that strides can place there."""
        is_only_use = self._readers[root_of(part)] == [whole] and join.parts.count(part) == 1
        return is_only_use and self._layouts.may_embed(part, whole)
