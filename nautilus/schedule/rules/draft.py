"""A stage whose loops are being completed, and the moves that rules make on it."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import networkx as nx

from nautilus.instructions import WARP
from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.directives import Level
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.loop_nest import LONGEST_TILE, Loop, size_of
from nautilus.schedule.plan.loop_order import bounded_by
from nautilus.schedule.plan.plan import Member
from nautilus.schedule.problem import UNKNOWN_EXTENT, Problem
from nautilus.schedule.schedule import make


@dataclass(frozen=True)
class WrittenSites:
    """The loops of a stage that the user's other directives name."""

    all: Collection[str]  # something is attached to them
    of_stages: Collection[str]  # a stage is computed or rolled there
    serial: Collection[str]  # a window slides along them, so they must stay serial


class StageDraft:
    """A stage's loops while rules shape them. To *cut* an index is to part its loops into `outer` ones and a tile."""

    def __init__(self, problem: Problem, member: Member, written: WrittenSites) -> None:
        self.member, self.stage, self.nest, self.name = member, member.stage, member.nest, member.name
        self.written, self.sites, self._likely = written, written.all, problem.likely
        self.added: list[Directive] = []
        self.spatial, self.reducing = [axis.name for axis in self.stage.axes], self.stage.reducing
        self.is_root, self.is_threaded = member.site is None, bool(member.threaded)
        self.outer: list[str] = [loop.name for loop in self.nest.grid]  # beyond the cuts so far
        #: something is attached so deep that each thread, not the block, should have its own
        self.has_inner_site = False
        self._written_tile: set[str] | None = None  # the loops inside the user's last site, which are a block's tile
        self._read_last_site()

    def _read_last_site(self) -> None:
        loops = self.nest.loops
        sites = [at for at, x in enumerate(loops) if x.name in self.sites and not x.reduces and not x.is_threaded]
        if not sites:
            return
        inside = [loop for loop in loops[sites[-1] + 1 :] if not loop.reduces and not loop.is_in_grid]
        if not loops[sites[-1]].is_bound and math.prod(loop.size or UNKNOWN_EXTENT for loop in inside) < WARP:
            self.has_inner_site = True
        else:
            self._written_tile = {loop.name for loop in inside}

    def do(self, name: str, /, *args: int | str | Site, results: Sequence[str] = (), **options: int | str) -> None:
        """Appends a directive, and applies it."""
        self.added.append(make(self.name, name, *args, results=results, **options))
        self.nest = self.nest.apply(self.added[-1], {})

    def extent(self, index: str) -> int:
        """How much of an index the stage's loops cover, or a likely number if that is dynamic."""
        return math.prod(self._likely(loop.extent) for loop in self.nest.digits_of(index))

    def is_dynamic(self, index: str) -> bool:
        return any(loop.size is None for loop in self.nest.digits_of(index))

    @property
    def has_plain_terms(self) -> bool:
        """Whether the loops over terms are as the stage began with them, and may go in any order."""
        terms = [loop for loop in self.nest.loops if loop.reduces]
        is_untouched = [loop.name for loop in terms] == self.reducing and all(loop.is_free for loop in terms)
        return is_untouched and not (self.sites or self.nest.orders or self.stage.has_moving_bounds)

    def is_pinned(self, loop: Loop) -> bool:
        """Whether the user has said how a loop runs, so that it must stay inside the tile as it is."""
        return loop.is_threaded or bool(loop.mark) or loop.name in self.written.serial

    @property
    def block_loops(self) -> list[Loop]:
        """The loops that are bound to blocks, in the nest's order."""
        return [loop for loop in self.nest.loops if loop.level == Level.BLOCK]

    @property
    def thread_loops(self) -> list[Loop]:
        return [loop for loop in self.nest.loops if loop.is_threaded]

    def written_size(self, index: str) -> int | None:
        """The size of the user's inner digits, if the index was split."""
        digits = self.nest.digits_of(index)
        return size_of(digits[1:]) if len(digits) > 1 else None

    def fixed_size(self, index: str) -> int | None:
        """The size of a tile along an index, if the user's binds or sites decide it."""
        digits = self.nest.digits_of(index)
        if any(loop.name in self.outer for loop in digits):
            return size_of(self.inner(index))
        if digits[0].reduces:
            site = next((at for at, loop in enumerate(digits) if loop.name in self.sites and not loop.is_bound), None)
            return None if site is None else size_of(digits[site + 1 :])
        if self._written_tile is not None and digits[0].name not in self._written_tile:
            return size_of(loop for loop in digits if loop.name in self._written_tile)
        return self.written_size(index) if any(loop.is_threaded for loop in digits) else None

    def inner(self, index: str) -> list[Loop]:
        """The digits within the index's cut, most significant first."""
        digits = self.nest.digits_of(index)
        return digits[max((at + 1 for at, loop in enumerate(digits) if loop.name in self.outer), default=0) :]

    def tile_size(self, indices: Iterable[str]) -> int:
        """The points within the cuts of some indices."""
        return size_of(loop for index in indices for loop in self.inner(index))

    def split(self, loop: Loop, factor: int, ends: str = "oi") -> tuple[Loop, Loop]:
        """Splits a loop in two, whose names end in the letters of `ends`. What is attached stays with the inner one."""
        taken, stem = self.nest.names, "".join(loop.indices)
        outer = fresh(stem + ends[0], taken)
        inner = loop.name if loop.name in self.sites else fresh(stem + ends[1], {*taken, outer})
        self.do("split", loop.name, factor, results=(outer, inner))
        return self.nest.loop(outer), self.nest.loop(inner)

    def share_among(self, level: Level, loop: Loop, each: int, ends: str = "bs") -> Loop:
        """Splits a loop so that each block takes so many iterations. Returns the loop within one."""
        outer, inner = self.split(loop, each, ends)
        self.bind([outer], level)
        return inner

    def fuse(self, outer: Loop, inner: Loop) -> Loop:
        name = fresh(outer.name + inner.name, self.nest.names)
        self.do("fuse", outer.name, inner.name, results=(name,))
        return self.nest.loop(name)

    def split_off(self, index: str) -> Loop:
        """Adds a loop of one iteration outside all the loops of an index."""
        first = self.nest.digits_of(index)[0]
        outer = self.split(first, first.size or LONGEST_TILE)[0]
        self.outer.append(outer.name)
        return outer

    def cut(self, index: str, size: int, exact: bool = False) -> list[Loop]:
        """Parts an index into outer digits, which are returned, and a tile of about `size` that has the pinned ones.

        If `exact`, the tile is padded to that size, and there is always an outer digit.
        """
        digits = self.nest.digits_of(index)
        above = digits[: len(digits) - len(self.inner(index))] or self._above_tile(digits, size, exact)
        outer = [loop for loop in above if loop.name not in self.outer and not self.is_pinned(loop)]
        self.outer += [loop.name for loop in outer]
        return outer

    def _above_tile(self, digits: list[Loop], size: int, exact: bool) -> list[Loop]:
        """Grows a tile from the pinned digits outwards, and splits the digit that does not fit. Returns the rest."""
        count = next((at for at, loop in enumerate(digits) if self.is_pinned(loop)), len(digits))
        within = size_of(digits[count:])
        while count and within * 2 <= size:
            loop = digits[count - 1]
            if loop.size is None or within * loop.size > size or (exact and count == 1):
                return [*digits[: count - 1], self.split(loop, size // within)[0]]
            count, within = count - 1, within * loop.size
        return digits[:count]

    def carve(self, index: str, sizes: Sequence[int], ends: str) -> list[list[Loop]]:
        """Splits the unbound loops of a tile into groups of these sizes, fastest first, and one for the rest.

        A group gets less than its size where the digits do not divide. `ends` has a letter for each group's names.
        """
        waiting = [loop for loop in self.inner(index) if not loop.is_bound]
        groups: list[list[Loop]] = []
        for at, size in enumerate(sizes):
            groups.append([])
            while waiting and (factor := math.gcd(size, waiting[-1].size or 1)) > 1:
                loop = waiting.pop()
                if factor != loop.size and not loop.mark:
                    rest, loop = self.split(loop, factor, ends[-1] + ends[at])
                    waiting.append(rest)
                groups[-1].insert(0, loop)
                size //= factor
        return [*groups, waiting]

    def bind(self, loops: Iterable[Loop], level: Level) -> None:
        """Binds those of the loops that the user has left open."""
        if names := [loop.name for loop in loops if not loop.is_bound and not self.is_pinned(loop)]:
            self.do("bind", *names, to=level.value)

    def arrange(self, wanted: Iterable[Loop]) -> None:
        """Orders the loops as wanted, and then the others, as far as the user's reorders allow."""
        present, graph = [loop.name for loop in self.nest.loops], self._required_order()
        rank = {name: at for at, name in enumerate(dict.fromkeys([*(loop.name for loop in wanted), *present]))}
        # A loop that must be outside others goes as early as the earliest of them is wanted.
        urgency = {name: min(rank[x] for x in (name, *nx.descendants(graph, name))) for name in present}
        names = list(nx.lexicographical_topological_sort(graph, key=lambda name: (urgency[name], rank[name])))
        if names != present:
            self.reorder(names)

    def _required_order(self) -> nx.DiGraph:
        """An edge from each loop to those that must stay inside it: by the user's reorders, or for their bounds."""
        graph, position = nx.DiGraph(), self.nest.position
        graph.add_nodes_from(loop.name for loop in self.nest.loops)
        held = {loop.name for loop in self.nest.loops if not loop.is_bound or loop.name in self.sites}
        for before, after in (pair for order in self.nest.orders for pair in combinations(order, 2)):
            graph.add_edges_from((a, b) for a in before for b in after if {a, b} <= held and position(a) < position(b))
        for outer, inner in bounded_by(self.stage, self.nest) if self.is_root else ():
            if not nx.has_path(graph, inner.name, outer.name):
                graph.add_edge(outer.name, inner.name)
        return graph

    def reorder(self, names: Sequence[str]) -> None:
        """Reorders the loops. Unlike a user's reorder, this does not constrain later rules."""
        orders = self.nest.orders
        self.do("reorder", *names)
        self.nest = replace(self.nest, orders=orders)
