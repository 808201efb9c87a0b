"""A stage whose loops are being completed, and the moves that rules make on it."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import combinations

import networkx as nx

from nautilus.lang.syntax.schedule_ast import Directive, Site
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.loop_nest import GRID, Loop, size_of
from nautilus.schedule.plan.loop_order import bounded_by
from nautilus.schedule.plan.plan import Member
from nautilus.schedule.problem import UNKNOWN_EXTENT, Problem
from nautilus.schedule.schedule import make

POWERS = tuple(1 << n for n in range(16))
_LONGEST = 1 << 20  # of a tile along a dynamic extent
_BLOCK_LEVEL = 32  # points inside a site, from which on a whole block shares it


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def up_to(options: Iterable[int], extent: int, unit: int = 1) -> tuple[int, ...]:
    """The options that are worth trying for an extent: none is longer than it needs to be."""
    return tuple(sorted({min(option, round_up(extent, unit)) for option in options}))


class StageScheduler:
    def __init__(
        self, problem: Problem, placed: Member, sites: Collection[str], windows: Collection[str], rolls: Collection[str]
    ) -> None:
        """`sites` are the loops to which the user attached something, `rolls` those of them that hold stages, and
        `windows` the loops that must stay serial."""
        self.placed, self.stage, self.nest, self.name = placed, placed.stage, placed.nest, placed.name
        self.sites, self.windows, self.rolls, self._likely = sites, windows, rolls, problem.likely
        self.added: list[Directive] = []
        self.spatial = [axis.name for axis in self.stage.axes]
        self.reducing = [r.name for r in self.stage.reduction.ranges] if self.stage.reduction else []
        self.is_threaded = any(loop.is_threaded for loop in placed.threaded)
        self.outer: list[str] = [loop.name for loop in self.nest.grid]  # beyond the cuts so far
        ends = [at for at, x in enumerate(self.nest.loops) if x.name in sites and not x.reduces and not x.is_threaded]
        inside = [
            loop for loop in self.nest.loops[max(ends, default=-1) + 1 :] if not loop.reduces and loop.level not in GRID
        ]
        #: something is attached so deep that each thread, not the block, should have its own
        self.has_inner_site = bool(ends) and not self.nest.loops[max(ends)].level
        self.has_inner_site &= math.prod(loop.size or UNKNOWN_EXTENT for loop in inside) < _BLOCK_LEVEL
        self._inside = {loop.name for loop in inside} if ends and not self.has_inner_site else None

    def do(self, name: str, /, *args: int | str | Site, results: Sequence[str] = (), **options: int | str) -> None:
        self.added.append(make(self.name, name, *args, results=results, **options))
        self.nest = self.nest.apply(self.added[-1], {})

    def extent(self, index: str) -> int:
        return math.prod(self._likely(loop.extent) for loop in self.nest.digits_of(index))

    def is_pinned(self, loop: Loop) -> bool:
        return loop.is_threaded or bool(loop.mark) or loop.name in self.windows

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
            ends = [at for at, loop in enumerate(digits) if loop.name in self.sites and not loop.level]
            return size_of(digits[ends[0] + 1 :]) if ends else None
        if self._inside is not None and digits[0].name not in self._inside:
            return size_of(loop for loop in digits if loop.name in self._inside)
        return self.written_size(index) if any(loop.is_threaded for loop in digits) else None

    def inner(self, index: str) -> list[Loop]:
        """The digits within the index's cut, most significant first."""
        digits = self.nest.digits_of(index)
        return digits[max((at + 1 for at, loop in enumerate(digits) if loop.name in self.outer), default=0) :]

    def split(self, loop: Loop, factor: int, ends: str = "oi") -> tuple[Loop, Loop]:
        """A site keeps its name on the inner part."""
        taken = {*self.nest.successors, *(other.name for other in self.nest.loops)}
        stem = "".join(loop.indices)
        outer = fresh(stem + ends[0], taken)
        inner = loop.name if loop.name in self.sites else fresh(stem + ends[1], {*taken, outer})
        self.do("split", loop.name, factor, results=(outer, inner))
        return self.nest.loop(outer), self.nest.loop(inner)

    def fuse(self, outer: Loop, inner: Loop) -> Loop:
        name = fresh(outer.name + inner.name, {*self.nest.successors, *(loop.name for loop in self.nest.loops)})
        self.do("fuse", outer.name, inner.name, results=(name,))
        return self.nest.loop(name)

    def split_off(self, index: str) -> Loop:
        """A loop of one iteration, outside all of an index."""
        first = self.nest.digits_of(index)[0]
        outer = self.split(first, first.size or _LONGEST)[0]
        self.outer.append(outer.name)
        return outer

    def cut(self, index: str, size: int, exact: bool = False) -> list[Loop]:
        """Parts an index into outer digits, which are returned, and a tile of about `size` that has the pinned ones.

        If `exact`, the tile is padded to that size, and there is always an outer digit.
        """
        digits = self.nest.digits_of(index)
        count = len(digits) - len(self.inner(index))
        if count == 0:
            pinned = next((at for at, loop in enumerate(digits) if self.is_pinned(loop)), len(digits))
            count, within = pinned, size_of(digits[pinned:])
            while count and within * 2 <= size:
                loop = digits[count - 1]
                if loop.size is None or within * loop.size > size or (exact and count == 1):
                    digits[count - 1] = self.split(loop, size // within)[0]
                    break
                count, within = count - 1, within * loop.size
        outer = [loop for loop in digits[:count] if loop.name not in self.outer and not self.is_pinned(loop)]
        self.outer += [loop.name for loop in outer]
        return outer

    def carve(self, index: str, sizes: Sequence[int], ends: str) -> list[list[Loop]]:
        """Deals the free digits of a tile into slots of these sizes, fastest first, and a last slot for the rest.

        A slot gets less than its size where the digits do not divide. `ends` has a letter for each slot's name.
        """
        waiting = [loop for loop in self.inner(index) if not loop.level]
        slots: list[list[Loop]] = []
        for at, size in enumerate(sizes):
            slots.append([])
            while waiting and (factor := math.gcd(size, waiting[-1].size or 1)) > 1:
                loop = waiting.pop()
                if factor != loop.size and not loop.mark:
                    rest, loop = self.split(loop, factor, ends[-1] + ends[at])
                    waiting.append(rest)
                slots[-1].insert(0, loop)
                size //= factor
        return [*slots, waiting]

    def bind(self, loops: Iterable[Loop], level: str) -> None:
        if names := [loop.name for loop in loops if not loop.level and not self.is_pinned(loop)]:
            self.do("bind", *names, to=level)

    def arrange(self, wanted: Iterable[Loop]) -> None:
        """Orders the loops as wanted, and then the others, as far as the user's reorders allow."""
        present = [loop.name for loop in self.nest.loops]
        rank = {name: at for at, name in enumerate(dict.fromkeys([*(loop.name for loop in wanted), *present]))}
        held = {loop.name for loop in self.nest.loops if not loop.level or loop.name in self.sites}
        graph = nx.DiGraph()
        graph.add_nodes_from(present)
        for order in self.nest.orders:
            for before, after in combinations(order, 2):
                pairs = ((a, b) for a in before for b in after if a in held and b in held)
                graph.add_edges_from((a, b) for a, b in pairs if present.index(a) < present.index(b))
        for outer, inner in bounded_by(self.stage, self.nest) if self.placed.site is None else ():
            graph.add_edges_from([(outer.name, inner.name)] * (not nx.has_path(graph, inner.name, outer.name)))
        # A loop that holds others back goes as early as the most urgent of them.
        urgency = {name: min(rank[x] for x in (name, *nx.descendants(graph, name))) for name in present}
        names = list(nx.lexicographical_topological_sort(graph, key=lambda name: (urgency[name], rank[name])))
        if names != present:
            self.reorder(names)

    def reorder(self, names: Sequence[str]) -> None:
        orders = self.nest.orders
        self.do("reorder", *names)
        self.nest = replace(self.nest, orders=orders)  # only the user's bind the rules
