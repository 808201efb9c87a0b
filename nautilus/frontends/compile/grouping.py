"""Which formulas share a kernel, and which are stored.

Going forwards, each reduction starts a group or joins one, and maps join the latest group that they read. Going
backwards, a map leaves for the groups of its readers where that moves fewer bytes. The compiler would run any grouping
correctly; this one gives it about a kernel at a time, with narrow types in memory between them.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from nautilus.frontends.compile.structure import (
    accesses,
    elements,
    is_costly,
    is_in_step,
    is_map,
    is_product,
    is_row,
    sources,
    typical,
    volume,
)
from nautilus.frontends.graph.symbolic import Shape
from nautilus.frontends.graph.tensors import Formula, Input, Tensor, ancestry, axes, tensor_of, terms
from nautilus.instructions import WIDEST_MATMUL
from nautilus.lang.ir.expr import Read

MOST_STAGES = 48  # of a group: the time to schedule one grows faster than its size
_MOST_COPIES = 3  # groups that each compute a map again, unless it reads no memory
_SPREAD = 4  # a costly map is stored if its readers would each compute an element this often


@dataclass(eq=False)
class Group:
    """A kernel; or an input that is made from other tensors, as the only member."""

    order: tuple[int, int]  # groups can run in this order
    shapes: tuple[Shape, ...]  # of the maps that may join it
    members: set[Tensor] = field(default_factory=set)
    stored: set[Tensor] = field(default_factory=set)
    rows: object = None  # equal for groups of rows that can share a loop
    multiplies: bool = False


def group(outputs: Sequence[Tensor]) -> list[Group]:
    """`outputs` are formulas and inputs, and no views."""
    return _Grouper(outputs).groups()


class _Grouper:
    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self.wanted = set(outputs)
        self.tensors = [t for t in ancestry(outputs) if isinstance(t.source, Formula | Input)]
        self.sources = {tensor: sources(tensor) for tensor in self.tensors}
        self.readers: dict[Tensor, list[Tensor]] = defaultdict(list)
        self.free: dict[Tensor, int] = {}  # maps of indices and constants alone, with their number of stages
        self.traffic: dict[Tensor, int] = {}  # at most the elements that it takes to compute it from memory
        for tensor, its in self.sources.items():
            for source in its:
                self.readers[source].append(tensor)
            if is_map(tensor) and (size := 1 + sum(self.free.get(x, MOST_STAGES) for x in its)) < MOST_STAGES:
                self.free[tensor] = size
            self.traffic[tensor] = sum(map(self._traffic, its))
        self.home: dict[Tensor, Group] = {}  # without those maps that are computed wherever they are read
        self.hosts: dict[Tensor, set[Group]] = {}  # every group that computes it
        self.behind: dict[Tensor, set[Group | Tensor]] = {}  # the groups and inputs that it reads, through such maps
        self.all: list[Group] = []

    def groups(self) -> list[Group]:
        inner = {x: tensor for tensor in self.tensors if is_product(tensor) for x in self._between_products(tensor)}
        for tensor in self.tensors:
            self.behind[tensor] = {x for source in self.sources[tensor] for x in self._origins(source)}
            if tensor not in inner:
                self._place(tensor, [x for x, product in inner.items() if product is tensor])
        for tensor in reversed(self.tensors):
            self._settle(tensor, tensor in inner)
        return sorted((group for group in self.all if group.stored), key=lambda group: group.order)

    def _traffic(self, source: Tensor) -> int:
        return min(elements(source), self.traffic[source]) if is_map(source) else elements(source)

    def _origins(self, tensor: Tensor) -> Collection[Group | Tensor]:
        if tensor in self.home:
            return [self.home[tensor]]
        return [tensor] if isinstance(tensor.source, Input) else self.behind[tensor]

    def _latest(self, tensor: Tensor) -> Group | None:
        return max((x for x in self.behind[tensor] if isinstance(x, Group)), key=lambda x: x.order, default=None)

    def _between_products(self, last: Tensor) -> set[Tensor]:
        """What leads from shallow products to the terms of a narrow one, as in attention. None of it need be stored."""
        assert isinstance(last.source, Formula)
        size, (k,) = (*last.shape[:-1], *last.source.over), terms(1)
        operand = next((x for read, x in accesses(last) if read.args == (*axes(last.rank)[:-1], k)), None)
        if operand is None or not last.rank or operand.shape != size or typical(last.shape[-1]) > WIDEST_MATMUL:
            return set()
        found: set[Tensor] = set()

        def is_passed(x: Tensor) -> bool:
            return (is_map(x) or is_row(x)) and x.shape in (size, size[:-1])

        for x in ancestry([operand], lambda x: is_passed(x) or not isinstance(x.source, Formula | Input)):
            if is_product(x) and x.shape == size and isinstance(x.source, Formula):
                found |= {x} if typical(x.source.over[0]) <= WIDEST_MATMUL else set()
            elif is_passed(x) and not found.isdisjoint(self.sources[x]):
                if not all(is_in_step(x, read) for read, source in accesses(x) if source in found):
                    return set()
                found.add(x)
        is_private = all(
            x not in self.wanted and {*self.readers[x]} <= {*found, last} for x in found if x.shape == size
        )
        is_private &= all(reader in found or reader.serial >= last.serial for x in found for reader in self.readers[x])
        saves = any(map(is_row, found)) or last.rank > 2
        return found if operand in found and is_private and saves and len(found) < MOST_STAGES else set()

    def _place(self, tensor: Tensor, inner: Sequence[Tensor]) -> None:
        formula, latest = tensor.source, self._latest(tensor)
        if is_map(tensor):
            if latest and tensor.shape in latest.shapes and self._may_join(tensor, latest):
                self._join(tensor, latest)
        elif is_row(tensor):
            assert isinstance(formula, Formula) and isinstance(formula.body, Read)
            whole, rows = tensor_of(formula.body).shape, (tensor.shape, formula.over, formula.body.args)
            kin = next((group for group in reversed(self.all) if group.rows == rows), None)
            if kin and (kin is latest or self._is_sibling(tensor, kin)) and self._may_join(tensor, kin):
                self._join(tensor, kin)
            else:
                is_last = formula.body.args[: tensor.rank] == axes(tensor.rank)
                shapes = (tensor.shape, whole) if is_last and tensor.rank else (tensor.shape,)
                self._join(tensor, self._start(Group((tensor.serial, 0), shapes, rows=rows)))
        elif isinstance(formula, Formula):
            of_rows = (x.shape for x in inner if is_row(x))
            home = self._start(Group((tensor.serial, 0), (tensor.shape, *of_rows), multiplies=True))
            for x in (*inner, tensor):
                self._join(x, home)
        elif isinstance(formula, Input) and formula.needs is not None:
            self._join(tensor, self._start(Group((tensor.serial, 0), ())))

    def _is_sibling(self, row: Tensor, group: Group) -> bool:
        latest = self._latest(row)
        is_related = any(not self.behind[row].isdisjoint(self.behind[x]) for x in group.members)
        return is_related and (latest is None or latest.order < group.order)

    def _may_join(self, tensor: Tensor, group: Group) -> bool:
        return len(group.members) < MOST_STAGES // 2 and all(
            is_in_step(tensor, read) if source in group.members else group not in self._origins(source)
            for read, source in accesses(tensor)
        )

    def _start(self, group: Group) -> Group:
        self.all.append(group)
        return group

    def _join(self, tensor: Tensor, group: Group) -> None:
        self.home[tensor] = group
        group.members.add(tensor)

    def _settle(self, tensor: Tensor, is_inner: bool) -> None:
        """Its readers are settled already."""
        home = self.home.get(tensor)
        if home is None and isinstance(tensor.source, Input):
            return
        needing = {group for reader in self.readers[tensor] for group in self.hosts[reader]}
        taking = {group for x in self.readers[tensor] if self._takes(x) for group in self.hosts[x]}
        is_stored = tensor in self.wanted or not all(map(self._takes, self.readers[tensor]))
        may_move = is_map(tensor) and not is_inner and home not in needing and (not is_stored or tensor in self.free)
        if may_move and taking and self._may_move(tensor, home, taking):
            if is_stored:  # the others still compute it, for a mask of indices can bound their loops
                taking.add(own := self._alone(tensor))
                own.stored.add(tensor)
            if home:
                home.members.remove(tensor)
            self.hosts[tensor] = taking
            for group in taking:
                group.members.add(tensor)
            return
        if home is None:
            home = self._first_reader(tensor, needing) or self._alone(tensor)
            self._join(tensor, home)
        self.hosts[tensor] = {home}
        if tensor in self.wanted or needing - {home}:
            home.stored.add(tensor)

    def _takes(self, reader: Tensor) -> bool:
        """Products and windows read each element many times, and fastest from memory."""
        return is_map(reader) or is_row(reader)

    def _may_move(self, tensor: Tensor, home: Group | None, needing: Collection[Group]) -> bool:
        widest = max(elements(x) for group in needing for x in group.members)
        if is_costly(tensor) and widest >= _SPREAD * elements(tensor) > _SPREAD:
            return False
        if tensor in self.free:
            return True
        if any(len(group.members) >= MOST_STAGES for group in needing):
            return False
        uses = [(x, read) for x in self.readers[tensor] for read, source in accesses(x) if source is tensor]
        astray = {group for x, read in uses if not is_in_step(x, read) for group in self.hosts[x]}
        if any(group.multiplies for group in astray):  # it would slow the tensor cores' epilogue
            return False
        if home is None and _SPREAD * self.traffic[tensor] <= elements(tensor):  # as a mask that is made of two vectors
            return True
        if len(needing) > _MOST_COPIES and sum(map(volume, self.sources[tensor])) >= volume(tensor):
            return False
        near = [x for x in self.sources[tensor] if home and self.home.get(x) is home]
        far = sum(min(volume(x), volume(tensor)) for x in self.sources[tensor] if x not in near and x not in self.free)
        written = sum(volume(x) for x in near if not self._leaves(x, tensor))
        moved, stayed = (
            written + len(needing) * (sum(map(volume, near)) + far),
            far + (1 + len(needing)) * volume(tensor),
        )
        return moved < stayed or (moved == stayed and all(map(is_map, near)))

    def _leaves(self, tensor: Tensor, ignored: Tensor) -> bool:
        """Whether it is needed outside its group anyway."""
        home = self.home[tensor]
        readers = (x for x in self.readers[tensor] if x is not ignored)
        return tensor in self.wanted or any(self.hosts.get(x, {self.home.get(x)}) != {home} for x in readers)

    def _first_reader(self, tensor: Tensor, needing: Collection[Group]) -> Group | None:
        """A kernel that computes the map on its way can store it too."""
        first = min(needing, key=lambda group: group.order, default=None)
        if not first or first.multiplies or tensor.shape not in first.shapes or len(first.members) >= MOST_STAGES:
            return None
        uses = [(x, read) for x in first.members for read, source in accesses(x) if source is tensor]
        return first if all(self._takes(x) and is_in_step(x, read) for x, read in uses) else None

    def _alone(self, tensor: Tensor) -> Group:
        latest = self._latest(tensor)
        return self._start(Group((latest.order[0] if latest else -1, 1 + tensor.serial), (tensor.shape,)))
