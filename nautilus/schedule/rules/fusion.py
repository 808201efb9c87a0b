"""Which stages share a kernel, and where in it each is computed.

Stages join the kernel of their readers, consumers first. Each index of a member follows an index of the root, or of
a reduction in the kernel. A member that lacks one would be computed again for each tile along it, so it joins only if
a block can take that index whole.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

import networkx as nx

from nautilus.instructions import WIDEST_MATMUL
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import Expr, Op, Var, as_int, reads
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.placement import Placement
from nautilus.schedule.plan.dependences import Dependences, Use, uses_in
from nautilus.schedule.plan.tensorize import has_matmul
from nautilus.schedule.rewrite.computation import Computation, PrefixScan, extent_of
from nautilus.schedule.rewrite.mask_bounds import data_bounds
from nautilus.schedule.rewrite.order import are_legal, before_rolling
from nautilus.schedule.schedule import make, site_of

#: A row is `held` on the chip between its reductions, or `streamed` through rolled ones, or they have kernels `apart`.
FUSIONS = ("held", "streamed", "apart")
MOST_HELD = 1 << 18  # elements of a row, in the registers of a cluster
_MOST_WHOLE = 1 << 20  # elements that one block writes
_MOST_HALO = 16  # elements by which a tile grows along one index
_MOST_STAGES = 48  # in one kernel, with which the time of several passes grows as the square

Index = tuple[str, str]  # a stage, and one of its indices


class Attachment(StrEnum):
    """Where in its kernel a stage is computed."""

    ROOT = "root"  # the kernel has its loops
    BLOCK = "block"  # once for each block's tile
    TERMS = "terms"  # for each K tile of its consumer's reduction
    ROLLED = "rolled"  # as an online reduction, in its consumer's loop
    BESIDE = "beside"  # after the root, as a sibling
    ELSEWHERE = "elsewhere"  # at a loop that the user chose


@dataclass(frozen=True)
class Assignment:
    """The kernel that computes a stage, and where in it."""

    root: str
    kind: Attachment
    index_map: Mapping[str, Index | None]  # for each of its indices; None if a block needs all of it
    host: str = ""
    halo: int = 0
    is_stored: bool = False  # for readers in other kernels


@dataclass
class Partition:
    assigned: dict[str, Assignment] = field(default_factory=dict)
    whole: set[Index] = field(default_factory=set)
    runs: dict[Index, int] = field(default_factory=dict)  # a tile along such an index takes a multiple of this
    fusions: dict[str, str] = field(default_factory=dict)  # of the kernels for which that was a question

    def fused(self, root: str) -> dict[str, Assignment]:
        return {
            name: assignment for name, assignment in self.assigned.items() if assignment.root == root and name != root
        }

    def attached_to(self, host: str) -> list[str]:
        return [name for name, assignment in self.assigned.items() if assignment.host == host]


def partition(
    algorithm: Algorithm,
    placement: Placement,
    given: Mapping[str, Directive],
    rooted: Collection[str],
    shut: Collection[str],
    fusion: str,
) -> tuple[Partition, Placement]:
    """`rooted` stages need their own kernels, and `shut` ones take no guests. With no `fusion`, each kernel chooses."""
    parts = _Partitioner(algorithm, placement, {*given, *rooted}, shut, fusion)
    graph = nx.DiGraph()
    graph.add_nodes_from(parts.stages)
    graph.add_edges_from((reader, name) for name in parts.stages for reader in parts.graph.consumers(name))
    graph.add_edges_from((host, name) for name, host in (*placement.rolled, *placement.siblings) if host in graph)
    rank = {name: (-len(stage.axes), -at) for at, (name, stage) in enumerate(parts.stages.items())}
    order = (
        nx.lexicographical_topological_sort(graph, rank.get) if nx.is_directed_acyclic_graph(graph) else reversed(rank)
    )
    for name in order:
        stage = parts.stages[name]
        assignment = (
            parts.as_given(stage, given[name]) if name in given else None if name in rooted else parts.join(stage)
        )
        own = {index.name: (name, index.name) for index in stage.indices}
        parts.result.assigned[name] = assignment or Assignment(name, Attachment.ROOT, own)
        if isinstance(stage.linear_form, PrefixScan) and not assignment:
            parts.result.whole.add((name, stage.linear_form.index))
    return parts.result, parts.placement


def _run(subscript: Expr) -> int:
    """How many neighbouring values of an index give one value of the subscript."""
    is_quotient = isinstance(subscript, Op) and subscript.name == "floordiv" and isinstance(subscript.args[0], Var)
    return max(as_int(subscript.args[1]) or 1, 1) if is_quotient else 1


class _Partitioner:
    def __init__(
        self, algorithm: Algorithm, placement: Placement, taken: Collection[str], shut: Collection[str], fusion: str
    ) -> None:
        self.taken = taken
        self.algorithm, self.placement, self.shut, self.fusion = algorithm, placement, shut, fusion
        self.stages = before_rolling(algorithm, placement)
        self.graph = Dependences({name: uses_in(name, *stage.inner) for name, stage in self.stages.items()})
        self.outputs = {tensor.name for tensor in algorithm.outputs}
        self.result = Partition()
        self.assigned = self.result.assigned

    def _extent(self, index: Index) -> float:
        found = as_int(extent_of(next(x for x in self.stages[index[0]].indices if x.name == index[1])))
        return math.inf if found is None else found

    def _is_term(self, index: Index | None) -> bool:
        return index is not None and all(axis.name != index[1] for axis in self.stages[index[0]].axes)

    def _followed(self, subscript: Expr, reader: str) -> tuple[Index | None, int]:
        """The index that a subscript follows, and how far it strays from that."""
        if (run := _run(subscript)) > 1:
            subscript = subscript.args[0]
        assignment, form = self.assigned[reader], linear(subscript)
        if not all(
            isinstance(x, Var) and x.name in assignment.index_map and abs(c) == 1 for x, c in form.terms.items()
        ):
            return None, 0
        names = sorted(subscript.free, key=lambda name: self._is_term(assignment.index_map[name]))
        if not names or form.terms[Var(names[0])] < 0:
            return None, 0
        reach = abs(form.constant) + sum(self._extent((reader, name)) - 1 for name in names[1:])
        reach += math.inf if reach and run > 1 else 0
        return (assignment.index_map[names[0]], int(reach)) if reach <= _MOST_HALO else (None, 0)

    def _follows(self, stage: Computation, uses: list[Use]) -> tuple[dict[str, Index | None], int]:
        index_map: dict[str, Index | None] = {index.name: (stage.name, index.name) for index in stage.indices}
        halo = 0
        for at, axis in enumerate(stage.axes):
            found = [self._followed(use.read.args[at], use.reader) for use in uses]
            followed = {index for index, _ in found}
            index_map[axis.name] = followed.pop() if len(followed) == 1 else None
            halo = max(
                [halo, *(far + self.assigned[use.reader].halo for (_, far), use in zip(found, uses, strict=True))]
            )
        return index_map, halo

    def _rolled(self, stage: Computation, assignment: Assignment, host: str) -> Assignment:
        pairs = zip(
            stage.indices[len(stage.axes) :], self.stages[host].indices[len(self.stages[host].axes) :], strict=False
        )
        index_map = {**assignment.index_map, **{own.name: (host, its.name) for own, its in pairs}}
        return replace(assignment, kind=Attachment.ROLLED, index_map=index_map, host=host)

    def _by_name(self, stage: Computation, root: str) -> dict[str, Index | None]:
        shared = {axis.name: (root, axis.name) if axis in self.stages[root].axes else None for axis in stage.axes}
        return {index.name: (stage.name, index.name) for index in stage.indices} | shared

    def as_given(self, stage: Computation, directive: Directive) -> Assignment | None:
        host = site_of(directive).stage if directive.args else ""
        if host not in self.assigned:
            return None
        root, uses = self.assigned[host].root, self.graph.uses_of(stage.name)
        uses = [use for use in uses if use.reader in self.assigned and self.assigned[use.reader].root == root]
        index_map, halo = self._follows(stage, uses) if uses else (self._by_name(stage, root), 0)
        assignment = Assignment(root, Attachment.ELSEWHERE, index_map, halo=halo)
        if directive.name == "roll":
            is_stored = len(uses) < len(self.graph.uses_of(stage.name))
            assignment = replace(self._rolled(stage, assignment, host), is_stored=is_stored)
        elif any(self._is_term(index) and index and index[0] == host for index in index_map.values()):
            assignment = replace(assignment, kind=Attachment.TERMS, host=host)
        if assignment.host and math.prod(map(self._extent, lacks := self._lacks(assignment))) <= WIDEST_MATMUL:
            self.result.whole |= lacks
        return assignment

    def _lacks(self, assignment: Assignment) -> set[Index]:
        root = self.stages[assignment.root]
        return {
            x
            for axis in root.axes
            if (x := (root.name, axis.name)) not in assignment.index_map.values() and self._extent(x) > 1
        }

    def join(self, stage: Computation) -> Assignment | None:
        uses = self.graph.uses_of(stage.name)
        if host := dict(self.placement.rolled).get(stage.name):  # promised to a total that reads it
            return self.as_given(stage, make(stage.name, "roll", Site(host, "")))
        if any(use.reader not in self.assigned or use.reader in self.shut for use in uses):
            return None
        roots = list(dict.fromkeys(self.assigned[use.reader].root for use in uses))
        counts = Counter(assignment.root for assignment in self.assigned.values())
        if len(roots) == 1:
            return self._join_readers(stage, roots[0], uses) if counts[roots[0]] < _MOST_STAGES else None
        for root in roots or [name for name, assignment in self.assigned.items() if assignment.kind == Attachment.ROOT]:
            is_open = root not in self.shut and counts[root] < _MOST_STAGES
            if is_open and (assignment := self._join_and_store(stage, root, uses)):
                return assignment
        return None

    def _join_and_store(self, stage: Computation, root: str, uses: list[Use]) -> Assignment | None:
        """For an output that nothing reads, or a stage that other kernels read too."""
        near = [use for use in uses if self.assigned[use.reader].root == root]
        others = [other.name for other in self._kernel_stages(root)]
        later = {
            other.name
            for use in uses
            if use not in near
            for other in self._kernel_stages(self.assigned[use.reader].root)
        }
        index_map, halo = self._follows(stage, near) if near else (self._by_name(stage, root), 0)
        assignment = Assignment(root, Attachment.BESIDE, index_map, is_stored=bool(uses))
        if halo or None in index_map.values() or any(later & self.graph.ancestors(name) for name in others):
            return None
        for host in self._hosts(root) if stage.reduction and self._can_fit(stage, assignment) else ():
            is_streamed = host == root or self._fusion(stage, root) == "streamed"
            is_named = near or all(axis in self.stages[host].axes for axis in stage.axes)
            if is_streamed and is_named and self._try_rolling(stage, assignment, host):
                return self._admit(stage, self._rolled(stage, assignment, host))
        if near:
            is_row = (
                stage.reduction
                and not self.stages[root].reduction
                and not any(map(has_matmul, self._kernel_stages(root)))
            )
            is_plain = all(isinstance(arg, Var) for use in near for arg in use.read.args)
            joined = (
                self._join_readers(stage, root, near)
                if is_row and is_plain and not self._is_term_of(assignment)
                else None
            )
            return joined and replace(joined, is_stored=True)
        own = [
            stage,
            *(
                self.stages[x]
                for x in sorted(stage.tensors)
                if x in self.stages and self.graph.consumers(x) == [stage.name]
            ),
        ]
        is_related = any(self._has_common_source(part, name) for part in own for name in others)
        may_follow = not stage.reduction or not (has_matmul(stage) or self._lacks(assignment))
        return self._admit(stage, assignment) if is_related and may_follow and self.stages[root].axes else None

    def _is_term_of(self, assignment: Assignment) -> bool:
        return any(
            index and index[0] in self.assigned and self._is_term(index) for index in assignment.index_map.values()
        )

    def _join_readers(self, stage: Computation, root: str, uses: list[Use]) -> Assignment | None:
        index_map, halo = self._follows(stage, uses)
        spatial = [index_map[axis.name] for axis in stage.axes]
        hosts = {index[0] for index in spatial if index and self._is_term(index)}
        assignment = Assignment(
            root, Attachment.TERMS if hosts else Attachment.BLOCK, index_map, min(hosts, default=""), halo
        )
        known = [index for index in spatial if index]
        if len(hosts) > 1 or len(set(known)) < len(known) or root in self.shut or not self._can_fit(stage, assignment):
            return None
        if stage.name in self.outputs and (
            halo or not all(isinstance(x, Var) or _run(x) > 1 for use in uses for x in use.read.args)
        ):
            return None
        runs = {
            (x, n) for use in uses for x, arg in zip(spatial, use.read.args, strict=True) if x and (n := _run(arg)) > 1
        }
        if runs and (
            hosts
            or not (stage.reduction or stage.name in self.outputs)
            or any(map(has_matmul, (stage, *self._kernel_stages(root))))
        ):
            return None
        if hosts:
            terms = [(assignment.host, index) for index in self.stages[assignment.host].reducing]
            is_once = all(index in spatial or self._extent(index) == 1 for index in terms) and not halo
            # Each ragged row has terms of its own, so a tile of rows has no chunk in common.
            is_once &= not (data_bounds(self.stages[assignment.host].reduction) and self._lacks(assignment))
            return self._admit(stage, assignment) if is_once and self._fusion(stage, root) != "apart" else None
        is_pointwise = len(uses) == 1 and not (halo or runs or None in spatial or self._lacks(assignment))
        is_pointwise &= not self.stages[uses[0].reader].reduction
        fusion = (
            ""
            if is_pointwise and (data_bounds(stage.reduction) or not self._hosts(root))
            else self._fusion(stage, root)
        )
        for host in self._hosts(root) if fusion == "streamed" and stage.reduction and not runs else ():
            if self._try_rolling(stage, assignment, host):
                return self._admit(stage, self._rolled(stage, assignment, host))
        may_join = bool(self.stages[root].axes) and (is_pointwise or fusion != "apart")
        for index, run in runs if may_join else ():
            self.result.runs[index] = math.lcm(run, self.result.runs.get(index, 1))
        return self._admit(stage, assignment) if may_join else None

    def _hosts(self, root: str) -> list[str]:
        return [
            x
            for x, m in self.assigned.items()
            if m.root == root and m.kind in (Attachment.ROOT, Attachment.BLOCK) and self.stages[x].reduction
        ]

    def _kernel_stages(self, root: str) -> list[Computation]:
        return [self.stages[name] for name, assignment in self.assigned.items() if assignment.root == root]

    def _fusion(self, stage: Computation, root: str) -> str:
        if root not in self.result.fusions:
            terms = math.prod(self._extent((stage.name, index.name)) for index in stage.indices[len(stage.axes) :])
            sources = [self.stages[name] for name in self.graph.ancestors(stage.name) if name in self.stages]
            streams = terms > MOST_HELD or any(map(has_matmul, (stage, *sources, *self._kernel_stages(root))))
            self.result.fusions[root] = self.fusion or ("streamed" if streams else "held")
        return self.result.fusions[root]

    def _can_fit(self, stage: Computation, assignment: Assignment) -> bool:
        """Whether a block can take whole all that the member needs whole."""
        own = math.prod(self._extent((stage.name, x.name)) for x in stage.axes if assignment.index_map[x.name] is None)
        lacks = self._lacks(assignment) | {index for index in self.result.whole if index[0] == assignment.root}
        size, multiplies = (
            math.prod(map(self._extent, lacks)),
            any(map(has_matmul, (stage, *self._kernel_stages(assignment.root)))),
        )
        if assignment.halo and (multiplies or lacks or own > 1 or assignment.halo > _MOST_HALO):
            return False
        if multiplies:
            return max(size, own) <= WIDEST_MATMUL
        return own <= MOST_HELD // 8 and (size <= _MOST_WHOLE or (size == math.inf and len(lacks) == 1))

    def _has_common_source(self, stage: Computation, other: str) -> bool:
        """Whether two stages read some tensor that varies along their reductions, if they have any."""

        def sources(reader: Computation) -> set[str]:
            terms = {index.name for index in reader.indices[len(reader.axes) :]}
            return {x.tensor for x in reads(reader.value) if not stage.reduction or not x.free.isdisjoint(terms)}

        return not sources(stage).isdisjoint(sources(self.stages[other]))

    def _try_rolling(self, stage: Computation, assignment: Assignment, host: str) -> bool:
        group = [
            host,
            *(name for name in self.result.attached_to(host) if self.assigned[name].kind == Attachment.ROLLED),
        ]
        if not self.stages[host].reduction or host in self.shut or self.fusion == "held" or self._is_host(stage.name):
            return False
        is_related = any(stage.name in self.stages[x].tensors or self._has_common_source(stage, x) for x in group)
        if not is_related or not {assignment.index_map[x.name] for x in stage.axes} <= {
            *self.assigned[host].index_map.values()
        } - {None}:
            return False
        # A total may be read where only its extreme, which has not been placed yet, makes a repair possible.
        extremes = [
            x for x in sorted(stage.tensors) if x in self.stages and x not in self.assigned and self._is_free_extreme(x)
        ]
        for more in dict.fromkeys([(), tuple(extremes)]):
            placement = self._with(stage.name, self._rolled(stage, assignment, host))
            placement = replace(
                placement, on_chip=placement.on_chip | {*more}, rolled=placement.rolled | {(x, host) for x in more}
            )
            if are_legal(self.algorithm, placement):
                self.placement = placement
                return True
        return False

    def _is_host(self, name: str) -> bool:
        return any(host == name for _, host in self.placement.rolled)

    def _is_free_extreme(self, name: str) -> bool:
        reduction = self.stages[name].reduction
        return (
            reduction is not None
            and reduction.combine in ("min", "max")
            and name not in self.taken
            and not self._is_host(name)
        )

    def _with(self, name: str, assignment: Assignment) -> Placement:
        placement = replace(self.placement, on_chip=self.placement.on_chip | {name})
        if assignment.kind == Attachment.ROLLED:
            return replace(placement, rolled=placement.rolled | {(name, assignment.host)})
        return (
            replace(placement, siblings=placement.siblings | {(name, assignment.root)})
            if assignment.kind == Attachment.BESIDE
            else placement
        )

    def _admit(self, stage: Computation, assignment: Assignment) -> Assignment | None:
        placement = self._with(stage.name, assignment)
        if (placement.rolled or placement.siblings) and not are_legal(self.algorithm, placement):
            return None  # a finish may need it in memory
        self.placement = placement
        self.result.whole |= self._lacks(assignment) if assignment.kind != Attachment.BESIDE else set()
        return assignment
