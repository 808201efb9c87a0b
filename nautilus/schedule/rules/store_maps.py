"""Where the cuts between kernels fall: which maps are stored, and which are computed again wherever they are read.

A map is a stage without a reduction. Between two kernels it can be the epilogue of the first, or a prologue of each
kernel that reads it. Which moves fewer bytes depends on the kernels of its consumers, so the partitioner makes a pass
in which it decides for each map as it comes to it.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

from nautilus.lang.arith.simplify import evaluate, simplify
from nautilus.lang.ir.algorithm import Algorithm, Range
from nautilus.lang.ir.expr import Expr, Read, Var, as_int, reads, substitute
from nautilus.schedule.placement import Placement
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.operand_formats import plain_read
from nautilus.schedule.problem import UNKNOWN_EXTENT
from nautilus.schedule.rewrite.computation import Computation, extent_of
from nautilus.schedule.rules.fusion import MOST_STAGES, Attachment, FusionLimits, long_axes
from nautilus.schedule.rules.inline import has_costly_function
from nautilus.schedule.rules.partitioner import Partitioner

_MANY_TIMES = 4  # one amount dwarfs another from this ratio on: to store a map costs a write, a read and a launch
#: Calls of a costly function that take several times as long as a launch, even with a whole GPU at work.
_WORTH_A_TABLE = 1 << 24
_MOST_READS = 16  # elements of a map for one result; a wider stencil is left to the rules for halos
_LOOKAHEAD = 12  # maps between two reductions, up to which they are seen to be neighbours


@dataclass(frozen=True)
class StoredMaps:
    """The maps that are better stored than inlined."""

    rooted: frozenset[str]  # each as the root of a kernel
    fused: frozenset[str]  # by a kernel that has another root


@lru_cache(maxsize=64)
def stored_maps(algorithm: Algorithm, placement: Placement, limits: FusionLimits, free: frozenset[str]) -> StoredMaps:
    """Decides for the maps among the `free` stages, none of which `placement` inlines."""
    partitioner = InliningPartitioner(algorithm, placement, limits, free)
    partitioner.run()
    kept = {name: partitioner.assigned[name] for name in partitioner.kept}
    rooted = frozenset(name for name, assignment in kept.items() if assignment.kind is Attachment.ROOT)
    return StoredMaps(rooted, frozenset(name for name, assignment in kept.items() if assignment.is_stored))


def count_of(indices: Iterable[Range]) -> int:
    """The number of points in some ranges, with a guess for dynamic sizes."""
    return math.prod(_guessed(extent_of(index)) for index in indices)


def _guessed(extent: Expr) -> int:
    if (known := as_int(extent)) is not None:
        return known
    return UNKNOWN_EXTENT if extent.tensors else evaluate(extent, dict.fromkeys(extent.free, UNKNOWN_EXTENT))


def _through(read: Read, stage: Computation, outer: Read) -> Read:
    """Rewrites a read inside a map for the place `outer` at which the map is inlined."""
    pairs = zip(stage.axes, outer.args, strict=True)
    values = {axis.name: at for axis, at in pairs if not (isinstance(at, Var) and at.name == axis.name)}
    if read.free.isdisjoint(values):
        return read
    return read.with_args(tuple(simplify(substitute(at, values)) for at in read.args))


def is_costly(stage: Computation) -> bool:
    return has_costly_function(stage.value)


class InliningPartitioner(Partitioner):
    """A partitioner that is given the maps among the `free` stages as they are written, and inlines or keeps each."""

    def __init__(self, algorithm: Algorithm, placement: Placement, limits: FusionLimits, free: Collection[str]) -> None:
        super().__init__(algorithm, placement, limits)
        self.maps = {x for x, stage in self.stages.items() if x in free and not (stage.reducer or stage.interleaving)}
        self.kept: set[str] = set()  # the maps that a rule here keeps out of their consumers
        self.inlined: dict[str, list[Use]] = {}  # for each inlined map, its uses by stages that are not inlined
        self._inlined_counts = Counter[str]()  # of each kernel
        self.elements = {tensor.name: math.prod(map(_guessed, tensor.shape)) for tensor in algorithm.inputs}
        self.elements |= {name: count_of(stage.result_axes) for name, stage in self.stages.items()}
        self._bytes = {name: self.elements[name] * width for name, width in self.element_bytes().items()}
        self._reads: dict[tuple[str, bool], list[Read]] = {}

        self.of_indices: dict[str, int] = {}  # the maps that read no memory, each with its number of stages
        self._least_read: dict[str, int] = {}  # for each map, the fewest elements from which it can be computed
        self._latest: dict[str, int] = {}  # the position of the last stage that a map reads, through other maps
        self._epilogues: dict[str, Read] = {}  # its read of that stage, if that is a reduction that could take it
        for name, stage in self.stages.items():
            if name in self.maps:
                self._survey(stage)
            else:
                self._latest[name] = self.position[name]

    def element_bytes(self) -> dict[str, int]:
        """The size in memory of an element of each tensor."""
        inputs = {tensor.name: tensor.dtype.bytes for tensor in self.algorithm.inputs}
        return inputs | {name: stage.storage.bytes for name, stage in self.stages.items()}

    def _survey(self, stage: Computation) -> None:
        """Works out what the rules need to know of a map's producers."""
        name, sources = stage.name, stage.tensors
        if (size := 1 + sum(self.of_indices.get(source, MOST_STAGES) for source in sources)) < MOST_STAGES:
            self.of_indices[name] = size
        self._least_read[name] = sum(min(self.elements[x], self._least_read.get(x, self.elements[x])) for x in sources)
        self._latest[name] = latest = max((self._latest.get(source, -1) for source in sources), default=-1)
        nearest = (use for use in self.graph.uses_by(name) if self._latest.get(use.read.tensor) == latest)
        found = {self._reduction_behind(use) for use in nearest}
        if len(found) == 1 and (read := found.pop()) and self._has_tile_of(read, stage):
            self._epilogues[name] = read

    def _reduction_behind(self, use: Use) -> Read | None:
        """The read of the reduction behind a use, if every map on the way is read at its reader's own indices."""
        source = self.stages[use.read.tensor]
        if not self.is_in_step(use) or source.name in self.given or source.name in self.limits.rooted:
            return None
        if source.reduction:
            return use.read
        return _through(self._epilogues[source.name], source, use.read) if source.name in self._epilogues else None

    def _has_tile_of(self, read: Read, stage: Computation) -> bool:
        """Whether a map has an element for each result of a reduction, or for each term of its rows."""
        if self.elements[stage.name] == self.elements[read.tensor]:
            return True
        leading = long_axes(stage)[: len(read.free)]
        is_along_rows = read.free == {*leading} and read.tensor not in self.matmuls
        return is_along_rows and self.elements[stage.name] == count_of(self.stages[read.tensor].indices)

    def is_in_step(self, use: Use) -> bool:
        """Whether each subscript of a read is an index of the reader with the same range."""
        ranges: dict[Expr, object] = {Var(x.name): (x.lo, x.hi) for x in self.stages[use.reader].indices}
        pairs = zip(use.read.args, self.stages[use.read.tensor].result_axes, strict=True)
        return all(ranges.get(at) == (axis.lo, axis.hi) or as_int(extent_of(axis)) == 1 for at, axis in pairs)

    def epilogue_of(self, name: str) -> str | None:
        """The reduction whose kernel could compute a map too, with no pass through memory."""
        return self._epilogues[name].tensor if name in self._epilogues else None

    def ranks(self) -> dict[str, tuple[int, ...]]:
        """Orders a long program from its end. An output waits until its siblings have kernels for it to join."""
        forks: dict[str, int] = {}  # the position of the last stage with several consumers that each one depends on
        ranks = super().ranks()
        for name, stage in self.stages.items():
            consumers = self.graph.consumers(name)
            earlier = max((forks.get(source, -1) for source in stage.tensors), default=-1)
            forks[name] = self.position[name] if len(consumers) > 1 else earlier
            ranks[name] = (-forks[name], 0 if consumers else 1, *ranks[name])
        return ranks

    # The graph, as it is with the maps inlined.

    def uses_of(self, name: str) -> list[Use]:
        return list(dict.fromkeys(found for use in self.graph.uses_of(name) for found in self.resolved(use)))

    def resolved(self, use: Use) -> list[Use]:
        """The uses that one use becomes, if its reader is inlined."""
        reader = self.stages[use.reader]
        found = [
            Use(x.reader, _through(use.read, reader, x.read), use.clamped) for x in self.inlined.get(use.reader, ())
        ]
        return found if use.reader in self.inlined and use.reader not in self.assigned else [use, *found]

    def _is_open(self, name: str) -> bool:
        """Whether a stage is a map that is inlined, or may yet be."""
        return name in self.maps and name not in self.assigned and name not in self.outputs

    def _is_sure_to_be_inlined(self, name: str) -> bool:
        """Whether a map has one consumer, or is wider than its sources, or follows no reduction and feeds no matmul."""
        if not self._is_open(name):
            return False
        consumers = self.graph.consumers(name)
        is_wider = self._bytes[name] > self._total_bytes(self.stages[name].tensors)
        return len(consumers) == 1 or is_wider or (self._latest[name] < 0 and self.matmuls.isdisjoint(consumers))

    def _reads_through(self, stage: Computation, enters: Callable[[str], bool]) -> list[Read]:
        """A stage's reads, and those of the nearest maps behind them that it `enters`."""
        found = reads(stage.value)
        entered = (read for read in found if enters(read.tensor))  # it goes on to what is appended below
        for _, outer in zip(range(_LOOKAHEAD), entered, strict=False):
            inner = self.stages[outer.tensor]
            found += [x for read in reads(inner.value) if (x := _through(read, inner, outer)) not in found]
        return found

    def reads_of(self, stage: Computation) -> list[Read]:
        if (key := (stage.name, True)) not in self._reads:
            self._reads[key] = self._reads_through(stage, self._is_sure_to_be_inlined)
        return self._reads[key]

    def _possible_reads(self, stage: Computation) -> list[Read]:
        if (key := (stage.name, False)) not in self._reads:
            self._reads[key] = self._reads_through(stage, self._is_open)
        return self._reads[key]

    def producers_of(self, stage: Computation) -> frozenset[str]:
        return stage.tensors | {read.tensor for read in self._possible_reads(stage)}

    def with_inlined(self, names: Collection[str]) -> tuple[set[str], frozenset[str]]:
        near = {x for name in names for x in self.producers_of(self.stages[name]) if self._is_open(x)}
        waiting = [*names, *near]
        while waiting:
            more = {x for x in self.stages[waiting.pop()].tensors if x in self.inlined and x not in near}
            near |= more
            waiting += more
        found, inlined = super().with_inlined({*names, *near})
        return found, inlined | near.difference(names)

    # The rules.

    def assign(self, stage: Computation) -> None:
        uses = self.uses_of(stage.name) if stage.name in self.maps else []
        if stage.name not in self.maps or stage.name in self.outputs or self._is_too_much_to_inline(stage, uses):
            super().assign(stage)
        elif self._is_better_inlined(stage, uses):
            self.inlined[stage.name] = uses
            if stage.name not in self.of_indices:
                self._inlined_counts.update(self.kernels_of(uses))
        else:
            self.kept.add(stage.name)
            super().assign(stage)

    def _is_full(self, root: str) -> bool:
        """Whether a kernel has as many stages as it may, with the maps that are inlined into it."""
        return len(self.members[root]) + self._inlined_counts[root] >= MOST_STAGES

    def _is_too_much_to_inline(self, stage: Computation, uses: list[Use]) -> bool:
        """Whether a map is part of a wide stencil, or would go into a kernel that is full. A mere read always fits."""
        if max(Counter(use.reader for use in uses).values(), default=0) > _MOST_READS:
            return True
        takes_room = stage.name not in self.of_indices and plain_read(stage.value) is None
        return takes_room and any(map(self._is_full, self.kernels_of(uses)))

    def _is_better_inlined(self, stage: Computation, uses: list[Use]) -> bool:
        """Whether a map should be computed by each kernel that reads it."""
        kernels = self.kernels_of(uses)
        if len(kernels) == 1 and self._leads_to_fusion(stage, kernels[0], uses):
            return True
        if self.must_come_from_memory(stage, uses):
            return False
        if stage.name in self.of_indices or self._spreads_its_sources(stage.name):
            return True
        is_repeated_too_often = len(kernels) >= _MANY_TIMES and is_costly(stage)
        return not is_repeated_too_often and self._moves_fewer_bytes_inlined(stage, len(kernels))

    def _spreads_its_sources(self, name: str) -> bool:
        """Whether a map is made from far fewer elements than it has, as a mask is from two vectors."""
        return name not in self._epilogues and _MANY_TIMES * self._least_read[name] <= self.elements[name]

    def must_come_from_memory(self, stage: Computation, uses: list[Use]) -> bool:
        """Whether a map is costly, and these uses would repeat it for longer than it takes to make a table of it."""
        return self.repetitions(uses) >= _WORTH_A_TABLE and is_costly(stage)

    def repetitions(self, uses: list[Use]) -> int:
        """How often a map would be computed by those of its uses that need each element many times.

        A thread computes only once what does not vary along its last axis.
        """

        def is_repeating(use: Use) -> bool:
            axes = self.stages[use.reader].axes
            ignored = [axis for axis in axes if axis.name not in use.read.free]
            return count_of(ignored) >= _MANY_TIMES and axes[-1] not in ignored

        return sum(self.elements[use.reader] for use in uses if is_repeating(use))

    def _leads_to_fusion(self, stage: Computation, root: str, uses: list[Use]) -> bool:
        """Whether a kernel that computed a map could take in the reduction behind it too."""
        operands = [x for x in uses if x.reader in self.matmuls and x.read.free & {*self.stages[x.reader].reducing}]
        if any(use in operands for use in self.graph.uses_of(stage.name)):
            return self._chains_matmuls(stage, root, uses)
        if stage.name not in self._epilogues:
            return False
        if operands:  # it is part of one that was inlined for the sake of a chain
            return True
        return self._attachment_behind(stage, self._epilogues[stage.name], root, uses) is not None

    def _attachment_behind(self, stage: Computation, read: Read, root: str, uses: list[Use]) -> Attachment | None:
        """Where a reduction that a map reads would stand, if the map were inlined into these uses."""
        its = [Use(use.reader, _through(read, stage, use.read), use.clamped) for use in uses]
        assignment = self.attachment(self.stages[read.tensor], root, its)
        return assignment.kind if assignment else None

    def _chains_matmuls(self, operand: Computation, root: str, uses: list[Use]) -> bool:
        """Whether an operand comes from a matmul that could be computed for each K tile, as attention's scores are."""
        return any(
            self._attachment_behind(operand, read, root, uses) is Attachment.TERMS
            and self._stays_on_chip(read.tensor, operand, root)
            for read in self._possible_reads(operand)
            if read.tensor in self.matmuls
        )

    def _stays_on_chip(self, matmul: str, operand: Computation, root: str) -> bool:
        """Whether only this kernel needs a matmul's result, and the maps of that size between it and an operand."""
        between = (name for name in self.producers_of(operand) if self._latest.get(name, -1) >= self.position[matmul])
        large = {name for name in between if self.elements[name] >= self.elements[matmul]}
        uses = [use for name in large for use in self.uses_of(name)]
        return large.isdisjoint(self.outputs) and {*self.kernels_of(uses)} <= {root}

    def _moves_fewer_bytes_inlined(self, stage: Computation, copies: int) -> bool:
        """Compares a map that so many kernels compute with one that is stored, as an epilogue if it can be."""
        name, own = stage.name, self._bytes[stage.name]
        reduction, sources = self.epilogue_of(name), stage.tensors.difference(self.of_indices)
        on_chip = {x for x in sources if reduction and reduction in (x, self.epilogue_of(x))}
        loaded = sum(min(self._bytes[source], own) for source in sources - on_chip)
        written = self._total_bytes(source for source in on_chip if not self._is_stored_anyway(source, name))
        if_inlined = written + copies * (loaded + self._total_bytes(on_chip))
        if_stored = loaded + own + copies * own
        return if_inlined < if_stored or (if_inlined == if_stored and self.inlines_at_a_tie(on_chip))

    def inlines_at_a_tie(self, on_chip: set[str]) -> bool:
        """Whether an epilogue with these sources is inlined if that moves as many bytes as storing it."""
        return True

    def _total_bytes(self, tensors: Iterable[str]) -> int:
        return sum(self._bytes[name] for name in tensors)

    def _is_stored_anyway(self, source: str, consumer: str) -> bool:
        """Whether a stage is an output, or has another consumer that will not be in its kernel."""
        others = (name for name in self.graph.consumers(source) if name != consumer)
        own = self.epilogue_of(consumer)
        return source in self.outputs or any(x in self.inlined or own not in (x, self.epilogue_of(x)) for x in others)

    def may_take(self, root: str, stage: Computation) -> bool:
        """Keeps a stored map with the reduction whose epilogue it is, and out of kernels that would repeat it."""
        if self._is_full(root) or not super().may_take(root, stage):
            return False
        if stage.name not in self.maps:
            return True
        everywhere = self.uses_of(stage.name)
        reduction, uses = self.epilogue_of(stage.name), self.uses_inside(root, everywhere)
        if not uses:
            return not everywhere or reduction is None or reduction == self.epilogue_of(root)
        if self.must_come_from_memory(stage, uses):
            return False
        return reduction is None or self._leads_to_fusion(stage, root, uses)
