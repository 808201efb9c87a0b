"""The partitioner as a front end uses it: to cut a whole model into kernels, each of which becomes a def of its own.

The rules are those of any program, with two differences. What passes between defs is rounded to its type, so it may
be narrow in memory. And since each def is searched alone, no cost model can take back a fusion as the sketch `apart`
does within one, so only the fusions that hardly ever lose are made.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import networkx as nx

from nautilus.instructions import WIDEST_MATMUL
from nautilus.lang.arith.simplify import Ranges, linear
from nautilus.lang.ir.algorithm import Algorithm, Range
from nautilus.lang.ir.dtypes import BF16, F16
from nautilus.lang.ir.expr import Expr, Read, Var, reads
from nautilus.schedule.placement import Placement
from nautilus.schedule.plan.dependences import Dependences, Use
from nautilus.schedule.rewrite.computation import Computation, reduced_ranges, size_ranges
from nautilus.schedule.rewrite.scan_scatter import as_scan
from nautilus.schedule.rules.fusion import (
    Assignment,
    Attachment,
    FusionLimits,
    long_axes,
    subscripts_of,
)
from nautilus.schedule.rules.store_maps import InliningPartitioner, count_of, is_costly

#: Terms up to which a matmul waits for memory and not for tensor cores, so that fusing it pays. A GPU does a few
#: hundred operations in the time that it moves a byte.
_SHALLOW = WIDEST_MATMUL
_ROWS_TO_FILL_A_GPU = 1 << 13  # about a tile of 64 for each multiprocessor
_LEAST_BANDED_ROWS = _ROWS_TO_FILL_A_GPU // 4  # fewer leave each block too short a band to sum its columns
_SMALL_WINDOW = 9  # taps, for each of which a cheap map may be computed again
_ONE_LAUNCH = 1 << 29  # multiply-adds that tensor cores do in about the time of a launch


@dataclass(frozen=True)
class FusionGroup:
    """The stages of one kernel. An inlined map is in each kernel that reads it."""

    stages: tuple[str, ...]  # producers first
    stored: tuple[str, ...]  # those that go to memory


def fusion_groups(algorithm: Algorithm, opaque: Collection[str] = ()) -> list[FusionGroup]:
    """Cuts an algorithm into kernels, and lists them in an order that they can run in.

    The `opaque` stages stand for steps that something else takes. Each stays alone.
    """
    limits = FusionLimits(rooted=frozenset(opaque), closed=frozenset(opaque))
    free = {stage.name for stage in algorithm.stages} - limits.rooted
    partitioner = _ModelPartitioner(algorithm, Placement(), limits, free)
    partitioner.run()
    return partitioner.groups()


def _windows_overlap(subscript: Expr, reduction: Computation) -> bool:
    """Whether neighbouring results of a reduction read the same element, as at `2 * i + k` for three values of k."""
    axes, terms = {axis.name for axis in reduction.axes}, reduced_ranges(reduction)
    if subscript.free.isdisjoint(axes) or subscript.free.isdisjoint(reduction.reducing):
        return False
    steps = {atom.name: abs(step) for atom, step in linear(subscript).terms.items() if isinstance(atom, Var)}
    reach = sum(steps.get(index.name, 0) * (count_of([index]) - 1) for index in terms)
    return reach >= min((steps[name] for name in axes & steps.keys()), default=0)


def _is_reused(read: Read, stage: Computation) -> bool:
    """Whether each element that a reduction reads among its terms serves several of its results."""
    if read.free.isdisjoint(stage.reducing):
        return False
    return not read.free.issuperset(long_axes(stage)) or any(_windows_overlap(at, stage) for at in read.args)


def _share_a_vector(a: Computation, b: Computation) -> bool:
    """Whether two reductions with the same loops multiply one vector by a matrix each, as SwiGLU does for one token."""
    shared = set(reads(a.value)).intersection(reads(b.value))
    return a.indices == b.indices and any(read.free and read.free <= {*a.reducing} for read in shared)


def _has_few_reads(stage: Computation, sizes: Ranges) -> bool:
    """Whether a stage is a scan, or a reduction of few terms."""
    if stage.reduction is None:
        return False
    scans = (as_scan(stage, axis.name, sizes) for axis in stage.axes if axis.name in stage.reduction.where.free)
    return count_of(stage.reduction.ranges) <= _SMALL_WINDOW or any(not isinstance(scan, str) for scan in scans)


class _ModelPartitioner(InliningPartitioner):
    def __init__(self, algorithm: Algorithm, placement: Placement, limits: FusionLimits, free: Collection[str]) -> None:
        super().__init__(algorithm, placement, limits, free)
        #: The reductions that read each element once. Any other is a matmul, a window, a scan or a scatter.
        self._rows = {
            name
            for name, stage in self.stages.items()
            if stage.reduction and not any(_is_reused(read, stage) for read in reads(*stage.inner))
        }
        #: Those that read each element a few times at most, for they are scans or small windows.
        sizes = Ranges(size_ranges(algorithm))
        self._few_reads = {
            name for name, stage in self.stages.items() if name not in self.matmuls and _has_few_reads(stage, sizes)
        }
        #: The stages that a row reads, and the reductions whose epilogues those are.
        self._before_rows = {self.epilogue_of(x) or x for name in self._rows for x in self.stages[name].tensors}

    def element_bytes(self) -> dict[str, int]:
        return super().element_bytes() | {stage.name: stage.dtype.bytes for stage in self.algorithm.stages}

    def reads_of(self, stage: Computation) -> list[Read]:
        """The reads of a stage. Those of a matmul are not followed through maps, for its operands are stored."""
        return reads(stage.value) if stage.name in self.matmuls else super().reads_of(stage)

    def source_of(self, read: Read) -> object:
        """The whole read. Indices keep their names throughout a model, so that tells rows from columns."""
        return read

    def dependences(self) -> Dependences:
        """The dependences as written, for a def needs all that its text reads, even what would simplify away."""
        return Dependences.as_written(self.algorithm)

    def groups(self) -> list[FusionGroup]:
        """The kernels, in the order of their first stages as far as dependences allow."""
        stages = {root: set(members) for root, members in self.members.items()}
        for name, uses in self.inlined.items():
            for root in self.kernels_of(uses):
                stages[root].add(name)
        stored = {x for x, its in self.assigned.items() if x == its.root or x in self.outputs or its.is_stored}

        for sums, rows in self._sums_beside_rows(stages):
            stages[rows] |= stages.pop(sums)
            self.members[rows] += self.members.pop(sums)
            nx.contracted_nodes(self.kernel_graph, rows, sums, copy=False)

        def in_order(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(sorted(names, key=self.position.__getitem__))

        first = {root: min(map(self.position.__getitem__, members)) for root, members in self.members.items()}
        roots = nx.lexicographical_topological_sort(self.kernel_graph, first.get)
        return [FusionGroup(in_order(stages[x]), in_order(stored.intersection(self.members[x]))) for x in roots]

    def _sums_beside_rows(self, stages: Mapping[str, set[str]]) -> Iterator[tuple[str, str]]:
        """Pairs a kernel that sums down columns with one that reads the same rows whole, for `column_sums` to fuse."""

        def shape(indices: Iterable[Range]) -> tuple[float, ...]:
            return tuple(count_of([index]) for index in indices)

        def large_reads(root: str, size: float) -> set[str]:
            found = {use.read.tensor for name in stages[root] for use in self.graph.uses_by(name)} - stages[root]
            return {name for name in found if self.elements[name] >= size}

        by_shape = defaultdict[tuple[float, ...], list[str]](list)
        for root in stages:
            if self.whole_in(root) and not self.multiplies(root) and not self.stages[root].reduction:
                by_shape[shape(self.stages[root].axes)].append(root)
        for sums in list(stages):
            own = [self.stages[name] for name in self.members[sums] if self.stages[name].reduction]
            walked = {
                shape((*x.indices[1:], *x.axes)) if len(x.axes) == 1 and x.name in self._rows else () for x in own
            }
            whole = walked.pop() if len(walked) == 1 and len(self.stages[sums].axes) == 1 else ()
            if not whole or math.prod(whole[:-1]) < _LEAST_BANDED_ROWS:
                continue
            read, graph = large_reads(sums, math.prod(whole)), self.kernel_graph
            hosts = (x for x in by_shape[whole] if read and read <= large_reads(x, math.prod(whole)))
            independent = (x for x in hosts if not nx.has_path(graph, x, sums) and not nx.has_path(graph, sums, x))
            if rows := next(independent, None):
                yield sums, rows

    # Maps.

    def assign(self, stage: Computation) -> None:
        """Assigns a stage. A map of indices alone is inlined even if it is stored too, so a mask can bound a loop."""
        name = stage.name
        if name in self.of_indices and (name in self.outputs or self._operand_uses(stage)):
            operands = self._operand_uses(stage)
            others = (use for use in self.graph.uses_of(name) if use.reader not in self.limits.closed)
            self.inlined[name] = [found for use in others if use not in operands for found in self.resolved(use)]
            self.start_kernel(stage)
        else:
            super().assign(stage)

    def _operand_uses(self, stage: Computation) -> list[Use]:
        """The reads of a stage by reductions that need each element many times."""
        uses = (use for use in self.graph.uses_of(stage.name) if _is_reused(use.read, self.stages[use.reader]))
        is_cheap = stage.name in self.maps and not self.epilogue_of(stage.name) and not is_costly(stage)
        return [use for use in uses if not (is_cheap and use.reader in self._few_reads)]

    def must_come_from_memory(self, stage: Computation, uses: list[Use]) -> bool:
        """Whether a map should be stored for these uses.

        An operand should, so that it can be copied in bulk. So should a map that they would repeat, if it is costly or
        an epilogue anyway; and one that a matmul's epilogue would gather.
        """
        if any(use in uses for use in self._operand_uses(stage)):
            return True
        if self.repetitions(uses) and (self.epilogue_of(stage.name) or is_costly(stage)):
            return True
        gathers = (use for use in self.graph.uses_of(stage.name) if not self.is_in_step(use))
        kernels = self.kernels_of(found for use in gathers for found in self.resolved(use) if found in uses)
        return stage.name not in self.of_indices and any(map(self._will_multiply, kernels))

    def inlines_at_a_tie(self, on_chip: set[str]) -> bool:
        """Inlines only if its sources are maps. That moves the cut towards the reduction, where types are narrower."""
        return on_chip <= self.maps

    def _will_multiply(self, root: str) -> bool:
        """Whether a kernel has a matmul, or its root is the epilogue of one."""
        return self.multiplies(root) or self.epilogue_of(root) in self.matmuls

    def may_take(self, root: str, stage: Computation) -> bool:
        """Whether a kernel is open to a stage. That of a matmul stores only epilogues, and siblings that suit it."""
        if stage.name in self.maps:
            is_welcome = self.epilogue_of(stage.name) is not None or not self._will_multiply(root)
        elif self.multiplies(root, stage.name) and not self.uses_inside(root, self.uses_of(stage.name)):
            is_welcome = stage.name in self.matmuls and self.multiplies(root) and self._suits_other_matmuls(stage, root)
        else:
            is_welcome = True
        return is_welcome and super().may_take(root, stage)

    # Reductions.

    def attachment(self, stage: Computation, root: str, uses: list[Use]) -> Assignment | None:
        """Fuses a stage only where it is read at plain indices. Any other view costs nothing as strides."""
        if not all(isinstance(at, Var) for at in subscripts_of(stage, uses)):
            return None
        assignment = super().attachment(stage, root, uses)
        return assignment if assignment and (not stage.reduction or self._is_a_sure_gain(stage, assignment)) else None

    def _is_a_sure_gain(self, stage: Computation, assignment: Assignment) -> bool:
        root = assignment.root
        if assignment.kind is Attachment.TERMS:
            return stage.name in self.matmuls and self._is_worth_chaining(stage, assignment.host)
        if self.uses_inside(root, self._operand_uses(stage)):
            return False
        if stage.name in self.matmuls:
            return self._suits_other_matmuls(stage, root) and not self.lacked(assignment)
        if stage.name in self._rows:
            return self._is_a_row_of(stage, assignment)
        others = (self.stages[name] for name in self.members[root] if self.stages[name].reduction)
        return not self.lacked(assignment) and all(_share_a_vector(stage, other) for other in others)

    def _is_worth_chaining(self, matmul: Computation, consumer: str) -> bool:
        """Whether a matmul should be computed for each K tile of a reduction. It must be shallow, and not a third.

        Scores of attention always are, for they are batched or have rows reduced. Two plain layers gain only on tensor
        cores, and only if the second has no need to share its terms among blocks.
        """
        if self.assigned[consumer].kind is Attachment.TERMS or not self._is_shallow(matmul.name):
            return False
        batch_axes = matmul.axes[:-2]
        if batch_axes or matmul.name in self._before_rows:
            return True
        has_enough_blocks = self._is_shallow(consumer) or count_of(matmul.axes[:1]) >= _ROWS_TO_FILL_A_GPU
        return self._is_on_tensor_cores(matmul.name) and has_enough_blocks

    def _is_shallow(self, matmul: str) -> bool:
        return count_of(reduced_ranges(self.stages[matmul])) <= _SHALLOW

    def _is_on_tensor_cores(self, matmul: str) -> bool:
        """Whether a matmul has a type that tensor cores take under any `math`."""
        return self.algorithm.stages[self.position[matmul]].dtype in (F16, BF16)

    def _suits_other_matmuls(self, stage: Computation, root: str) -> bool:
        """Whether a second accumulator is worth the smaller tile: if an operand is shared, or neither takes long.

        On ordinary cores it never is, for there the registers are all that feeds the arithmetic.
        """
        others = [name for name in self.members[root] if name in self.matmuls]
        together = [stage.name, *others]
        if others and not all(map(self._is_on_tensor_cores, together)):
            return False
        if all(set(reads(stage.value)).intersection(reads(self.stages[name].value)) for name in others):
            return True
        return all(self._is_shallow(x) or count_of(self.stages[x].indices) <= _ONE_LAUNCH for x in together)

    def _is_a_row_of(self, stage: Computation, assignment: Assignment) -> bool:
        """Whether a reduction leaves its kernel as many blocks as it has results, each with whole rows to itself."""
        root, lacked = assignment.root, {axis for _, axis in self.lacked(assignment)}
        axes = long_axes(self.stages[root])
        if lacked != set(axes[len(axes) - len(lacked) :]):
            return False
        if self.multiplies(root):  # it stands between two matmuls, or after one
            return True
        # All rows of a kernel have one shape, or one of them would have too few blocks.
        rows = [name for name in self.members[root] if self.stages[name].reduction]
        has_one_shape = all(name in self._rows and self.elements[name] == self.elements[stage.name] for name in rows)
        is_across_rows = not lacked and self.whole_in(root)
        return has_one_shape and not is_across_rows
