"""Which stages share a kernel, and where in it each is computed.

Stages join the kernel of their readers, consumers first. Each index of a member follows an index of the root, or of
a reduction in the kernel. A member that lacks one would be computed again for each tile along it, so it joins only if
a block can take that index whole.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import networkx as nx

from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import Expr, Op, Var, as_int, reads
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.placement import Homes
from nautilus.schedule.plan.dependences import Dependences, Use, uses_in
from nautilus.schedule.plan.tensorize import MAX_WGMMA_COLUMNS, has_products
from nautilus.schedule.rewrite.computation import Computation, Scan, extent_of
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
Kind = Literal["root", "block", "terms", "rolled", "beside", "elsewhere"]


@dataclass(frozen=True)
class Member:
    """It is computed once for each `block`; for each chunk of its host's `terms`; `rolled` in the host's loop; `beside`
    the root, after it; or `elsewhere`, by the user's choice."""

    root: str
    kind: Kind
    follows: Mapping[str, Index | None]  # for each of its indices; None if a block needs all of it
    host: str = ""
    halo: int = 0
    is_stored: bool = False  # for readers in other kernels


@dataclass
class Partition:
    members: dict[str, Member] = field(default_factory=dict)
    whole: set[Index] = field(default_factory=set)
    runs: dict[Index, int] = field(default_factory=dict)  # a tile along such an index takes a multiple of this
    fusions: dict[str, str] = field(default_factory=dict)  # of the kernels for which that was a question

    def guests(self, root: str) -> dict[str, Member]:
        return {name: member for name, member in self.members.items() if member.root == root and name != root}

    def hosted(self, host: str) -> list[str]:
        return [name for name, member in self.members.items() if member.host == host]


def partition(
    algorithm: Algorithm,
    homes: Homes,
    given: Mapping[str, Directive],
    rooted: Collection[str],
    shut: Collection[str],
    fusion: str,
) -> tuple[Partition, Homes]:
    """`rooted` stages need their own kernels, and `shut` ones take no guests. With no `fusion`, each kernel chooses."""
    parts = _Partitioner(algorithm, homes, {*given, *rooted}, shut, fusion)
    graph = nx.DiGraph()
    graph.add_nodes_from(parts.stages)
    graph.add_edges_from((reader, name) for name in parts.stages for reader in parts.graph.consumers(name))
    graph.add_edges_from((host, name) for name, host in (*homes.rolled, *homes.beside) if host in graph)
    rank = {name: (-len(stage.axes), -at) for at, (name, stage) in enumerate(parts.stages.items())}
    order = (
        nx.lexicographical_topological_sort(graph, rank.get) if nx.is_directed_acyclic_graph(graph) else reversed(rank)
    )
    for name in order:
        stage = parts.stages[name]
        member = parts.as_given(stage, given[name]) if name in given else None if name in rooted else parts.join(stage)
        own = {index.name: (name, index.name) for index in stage.indices}
        parts.result.members[name] = member or Member(name, "root", own)
        if isinstance(stage.flow, Scan) and not member:
            parts.result.whole.add((name, stage.flow.index))
    return parts.result, parts.homes


def _run(subscript: Expr) -> int:
    """How many neighbouring values of an index give one value of the subscript."""
    is_quotient = isinstance(subscript, Op) and subscript.name == "floordiv" and isinstance(subscript.args[0], Var)
    return max(as_int(subscript.args[1]) or 1, 1) if is_quotient else 1


class _Partitioner:
    def __init__(
        self, algorithm: Algorithm, homes: Homes, taken: Collection[str], shut: Collection[str], fusion: str
    ) -> None:
        self.taken = taken
        self.algorithm, self.homes, self.shut, self.fusion = algorithm, homes, shut, fusion
        self.stages = before_rolling(algorithm, homes)
        self.graph = Dependences({name: uses_in(name, *stage.inner) for name, stage in self.stages.items()})
        self.outputs = {tensor.name for tensor in algorithm.outputs}
        self.result = Partition()
        self.members = self.result.members

    def _extent(self, index: Index) -> float:
        found = as_int(extent_of(next(x for x in self.stages[index[0]].indices if x.name == index[1])))
        return math.inf if found is None else found

    def _is_term(self, index: Index | None) -> bool:
        return index is not None and all(axis.name != index[1] for axis in self.stages[index[0]].axes)

    def _leader(self, subscript: Expr, reader: str) -> tuple[Index | None, int]:
        """The index that a subscript follows, and how far it strays from that."""
        if (run := _run(subscript)) > 1:
            subscript = subscript.args[0]
        member, form = self.members[reader], linear(subscript)
        if not all(isinstance(x, Var) and x.name in member.follows and abs(c) == 1 for x, c in form.terms.items()):
            return None, 0
        names = sorted(subscript.free, key=lambda name: self._is_term(member.follows[name]))
        if not names or form.terms[Var(names[0])] < 0:
            return None, 0
        reach = abs(form.constant) + sum(self._extent((reader, name)) - 1 for name in names[1:])
        reach += math.inf if reach and run > 1 else 0
        return (member.follows[names[0]], int(reach)) if reach <= _MOST_HALO else (None, 0)

    def _follows(self, stage: Computation, uses: list[Use]) -> tuple[dict[str, Index | None], int]:
        follows: dict[str, Index | None] = {index.name: (stage.name, index.name) for index in stage.indices}
        halo = 0
        for at, axis in enumerate(stage.axes):
            found = [self._leader(use.read.args[at], use.reader) for use in uses]
            leaders = {leader for leader, _ in found}
            follows[axis.name] = leaders.pop() if len(leaders) == 1 else None
            halo = max(
                [halo, *(far + self.members[use.reader].halo for (_, far), use in zip(found, uses, strict=True))]
            )
        return follows, halo

    def _rolled(self, stage: Computation, member: Member, host: str) -> Member:
        pairs = zip(
            stage.indices[len(stage.axes) :], self.stages[host].indices[len(self.stages[host].axes) :], strict=False
        )
        follows = {**member.follows, **{own.name: (host, its.name) for own, its in pairs}}
        return replace(member, kind="rolled", follows=follows, host=host)

    def _by_name(self, stage: Computation, root: str) -> dict[str, Index | None]:
        shared = {axis.name: (root, axis.name) if axis in self.stages[root].axes else None for axis in stage.axes}
        return {index.name: (stage.name, index.name) for index in stage.indices} | shared

    def as_given(self, stage: Computation, directive: Directive) -> Member | None:
        host = site_of(directive).stage if directive.args else ""
        if host not in self.members:
            return None
        root, uses = self.members[host].root, self.graph.uses_of(stage.name)
        uses = [use for use in uses if use.reader in self.members and self.members[use.reader].root == root]
        follows, halo = self._follows(stage, uses) if uses else (self._by_name(stage, root), 0)
        member = Member(root, "elsewhere", follows, halo=halo)
        if directive.name == "roll":
            is_stored = len(uses) < len(self.graph.uses_of(stage.name))
            member = replace(self._rolled(stage, member, host), is_stored=is_stored)
        elif any(self._is_term(index) and index and index[0] == host for index in follows.values()):
            member = replace(member, kind="terms", host=host)
        if member.host and math.prod(map(self._extent, lacks := self._lacks(member))) <= MAX_WGMMA_COLUMNS:
            self.result.whole |= lacks
        return member

    def _lacks(self, member: Member) -> set[Index]:
        root = self.stages[member.root]
        return {
            x
            for axis in root.axes
            if (x := (root.name, axis.name)) not in member.follows.values() and self._extent(x) > 1
        }

    def join(self, stage: Computation) -> Member | None:
        uses = self.graph.uses_of(stage.name)
        if host := dict(self.homes.rolled).get(stage.name):  # promised to a total that reads it
            return self.as_given(stage, make(stage.name, "roll", Site(host, "")))
        if any(use.reader not in self.members or use.reader in self.shut for use in uses):
            return None
        roots = list(dict.fromkeys(self.members[use.reader].root for use in uses))
        counts = Counter(member.root for member in self.members.values())
        if len(roots) == 1:
            return self._join_readers(stage, roots[0], uses) if counts[roots[0]] < _MOST_STAGES else None
        for root in roots or [name for name, member in self.members.items() if member.kind == "root"]:
            is_open = root not in self.shut and counts[root] < _MOST_STAGES
            if is_open and (member := self._join_and_store(stage, root, uses)):
                return member
        return None

    def _join_and_store(self, stage: Computation, root: str, uses: list[Use]) -> Member | None:
        """For an output that nothing reads, or a stage that other kernels read too."""
        near = [use for use in uses if self.members[use.reader].root == root]
        company = [other.name for other in self._company(root)]
        later = {
            other.name for use in uses if use not in near for other in self._company(self.members[use.reader].root)
        }
        follows, halo = self._follows(stage, near) if near else (self._by_name(stage, root), 0)
        member = Member(root, "beside", follows, is_stored=bool(uses))
        if halo or None in follows.values() or any(later & self.graph.ancestors(name) for name in company):
            return None
        for host in self._hosts(root) if stage.fold and self._can_fit(stage, member) else ():
            is_streamed = host == root or self._fusion(stage, root) == "streamed"
            is_named = near or all(axis in self.stages[host].axes for axis in stage.axes)
            if is_streamed and is_named and self._try_rolling(stage, member, host):
                return self._admit(stage, self._rolled(stage, member, host))
        if near:
            is_row = stage.fold and not self.stages[root].fold and not any(map(has_products, self._company(root)))
            is_plain = all(isinstance(arg, Var) for use in near for arg in use.read.args)
            joined = (
                self._join_readers(stage, root, near) if is_row and is_plain and not self._is_term_of(member) else None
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
        is_related = any(self._has_common_source(part, name) for part in own for name in company)
        may_follow = not stage.fold or not (has_products(stage) or self._lacks(member))
        return self._admit(stage, member) if is_related and may_follow and self.stages[root].axes else None

    def _is_term_of(self, member: Member) -> bool:
        return any(index and index[0] in self.members and self._is_term(index) for index in member.follows.values())

    def _join_readers(self, stage: Computation, root: str, uses: list[Use]) -> Member | None:
        follows, halo = self._follows(stage, uses)
        spatial = [follows[axis.name] for axis in stage.axes]
        hosts = {index[0] for index in spatial if index and self._is_term(index)}
        member = Member(root, "terms" if hosts else "block", follows, min(hosts, default=""), halo)
        known = [index for index in spatial if index]
        if len(hosts) > 1 or len(set(known)) < len(known) or root in self.shut or not self._can_fit(stage, member):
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
            or not (stage.fold or stage.name in self.outputs)
            or any(map(has_products, (stage, *self._company(root))))
        ):
            return None
        if hosts:
            terms = [(member.host, index) for index in self.stages[member.host].reducing]
            is_once = all(index in spatial or self._extent(index) == 1 for index in terms) and not halo
            # Each ragged row has terms of its own, so a tile of rows has no chunk in common.
            is_once &= not (data_bounds(self.stages[member.host].fold) and self._lacks(member))
            return self._admit(stage, member) if is_once and self._fusion(stage, root) != "apart" else None
        is_pointwise = len(uses) == 1 and not (halo or runs or None in spatial or self._lacks(member))
        is_pointwise &= not self.stages[uses[0].reader].fold
        fusion = (
            "" if is_pointwise and (data_bounds(stage.fold) or not self._hosts(root)) else self._fusion(stage, root)
        )
        for host in self._hosts(root) if fusion == "streamed" and stage.fold and not runs else ():
            if self._try_rolling(stage, member, host):
                return self._admit(stage, self._rolled(stage, member, host))
        may_join = bool(self.stages[root].axes) and (is_pointwise or fusion != "apart")
        for index, run in runs if may_join else ():
            self.result.runs[index] = math.lcm(run, self.result.runs.get(index, 1))
        return self._admit(stage, member) if may_join else None

    def _hosts(self, root: str) -> list[str]:
        return [
            x for x, m in self.members.items() if m.root == root and m.kind in ("root", "block") and self.stages[x].fold
        ]

    def _company(self, root: str) -> list[Computation]:
        return [self.stages[name] for name, member in self.members.items() if member.root == root]

    def _fusion(self, stage: Computation, root: str) -> str:
        if root not in self.result.fusions:
            terms = math.prod(self._extent((stage.name, index.name)) for index in stage.indices[len(stage.axes) :])
            sources = [self.stages[name] for name in self.graph.ancestors(stage.name) if name in self.stages]
            streams = terms > MOST_HELD or any(map(has_products, (stage, *sources, *self._company(root))))
            self.result.fusions[root] = self.fusion or ("streamed" if streams else "held")
        return self.result.fusions[root]

    def _can_fit(self, stage: Computation, member: Member) -> bool:
        """Whether a block can take whole all that the member needs whole."""
        own = math.prod(self._extent((stage.name, x.name)) for x in stage.axes if member.follows[x.name] is None)
        lacks = self._lacks(member) | {index for index in self.result.whole if index[0] == member.root}
        size, multiplies = (
            math.prod(map(self._extent, lacks)),
            any(map(has_products, (stage, *self._company(member.root)))),
        )
        if member.halo and (multiplies or lacks or own > 1 or member.halo > _MOST_HALO):
            return False
        if multiplies:
            return max(size, own) <= MAX_WGMMA_COLUMNS
        return own <= MOST_HELD // 8 and (size <= _MOST_WHOLE or (size == math.inf and len(lacks) == 1))

    def _has_common_source(self, stage: Computation, other: str) -> bool:
        """Whether two stages read some tensor that varies along their reductions, if they have any."""

        def sources(reader: Computation) -> set[str]:
            terms = {index.name for index in reader.indices[len(reader.axes) :]}
            return {x.tensor for x in reads(reader.value) if not stage.fold or not x.free.isdisjoint(terms)}

        return not sources(stage).isdisjoint(sources(self.stages[other]))

    def _try_rolling(self, stage: Computation, member: Member, host: str) -> bool:
        group = [host, *(name for name in self.result.hosted(host) if self.members[name].kind == "rolled")]
        if not self.stages[host].fold or host in self.shut or self.fusion == "held" or self._is_host(stage.name):
            return False
        is_related = any(stage.name in self.stages[x].tensors or self._has_common_source(stage, x) for x in group)
        if not is_related or not {member.follows[x.name] for x in stage.axes} <= {
            *self.members[host].follows.values()
        } - {None}:
            return False
        # A total may be read where only its extreme, which has not been placed yet, makes a repair possible.
        extremes = [
            x for x in sorted(stage.tensors) if x in self.stages and x not in self.members and self._is_free_extreme(x)
        ]
        for more in dict.fromkeys([(), tuple(extremes)]):
            homes = self._with(stage.name, self._rolled(stage, member, host))
            homes = replace(homes, on_chip=homes.on_chip | {*more}, rolled=homes.rolled | {(x, host) for x in more})
            if are_legal(self.algorithm, homes):
                self.homes = homes
                return True
        return False

    def _is_host(self, name: str) -> bool:
        return any(host == name for _, host in self.homes.rolled)

    def _is_free_extreme(self, name: str) -> bool:
        fold = self.stages[name].fold
        return (
            fold is not None and fold.combine in ("min", "max") and name not in self.taken and not self._is_host(name)
        )

    def _with(self, name: str, member: Member) -> Homes:
        homes = replace(self.homes, on_chip=self.homes.on_chip | {name})
        if member.kind == "rolled":
            return replace(homes, rolled=homes.rolled | {(name, member.host)})
        return replace(homes, beside=homes.beside | {(name, member.root)}) if member.kind == "beside" else homes

    def _admit(self, stage: Computation, member: Member) -> Member | None:
        homes = self._with(stage.name, member)
        if (homes.rolled or homes.beside) and not are_legal(self.algorithm, homes):
            return None  # a finish may need it in memory
        self.homes = homes
        self.result.whole |= self._lacks(member) if member.kind != "beside" else set()
        return member
