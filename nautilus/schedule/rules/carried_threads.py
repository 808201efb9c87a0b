"""How a carrying kernel's state is dealt out to blocks and threads.

Indices of different stages that are read at each other form a *family*, and get the same threads. Each thread then
finds what it reads in its own registers. A family is *parted* if blocks can share it out, and else *whole*.
"""

import math
from dataclasses import dataclass

from nautilus.instructions import WARP, WARPGROUP
from nautilus.lang.arith.simplify import linear, simplify
from nautilus.lang.ir.expr import Var, reads
from nautilus.schedule.recurrences.forms import Carry
from nautilus.schedule.rules.context import THREADS, Context
from nautilus.schedule.rules.fusion import Index
from nautilus.schedule.rules.sizes import next_power_of_two, powers_of_two

_MOST_HELD = 128  # elements of the states that a thread keeps in registers
_MOST_SPREAD = 32  # of them along a whole axis, if there is another: a squarer tile needs fewer inputs
_SHORT_HISTORY = 64  # elements of a point, which one thread can walk by itself
_MOST_OF_A_ROW = 16  # elements that a lane has, of a state that a warp holds
_TERMS_A_THREAD = 4
_BLOCK_THREADS = powers_of_two(WARP, 2 * THREADS)


@dataclass(frozen=True)
class Share:
    """The threads that a block has along one family, and the elements of each."""

    indices: frozenset[Index]
    threads: int
    each: int  # elements of one thread
    is_interleaved: bool = False  # neighbouring threads have neighbouring elements

    def index_of(self, stage: str) -> str | None:
        return next((index for name, index in self.indices if name == stage), None)


@dataclass(frozen=True)
class CarriedThreads:
    """How the states of a carrying kernel lie over the threads of a block."""

    parted: dict[str, Share]  # by the root's axis, slowest first
    whole: tuple[Share, ...]
    threads: int
    stretches: int = 1  # threads that each have a stretch of steps between two restarts
    depth: int = 1  # the elements of all histories, for each element of a state
    shuffles: bool = False  # a warp has a state, and its lanes read each other's elements

    @property
    def is_private(self) -> bool:
        """Whether each thread has points of its own, and needs no other thread."""
        parted = self.stretches * math.prod(share.threads for share in self.parted.values())
        return parted == self.threads or (parted > 1 and all(share.threads == 1 for share in self.whole))

    @property
    def each(self) -> int:
        """The elements of a state that one thread has."""
        return math.prod(share.each for share in (*self.parted.values(), *self.whole))

    @property
    def spread(self) -> list[Share]:
        """The families that have several threads, slowest first."""
        return [share for share in (*self.parted.values(), *self.whole) if share.threads > 1]


def families(carry: Carry, context: Context) -> tuple[dict[str, frozenset[Index]], list[frozenset[Index]]]:
    """The parted families by the root's axis, and the whole ones of the largest state; each slowest first."""
    stages = context.planner.stages
    members = {name: axes for name, axes in carry.members.items() if name in stages}
    parted = {
        axis: frozenset(
            {(carry.root, axis)}
            | {(x, stages[x].axes[own.index(axis)].name) for x, own in members.items() if axis in own}
        )
        for axis in reversed(context.fastest_first(stages[carry.root]))
        if axis not in dict(carry.dependences)
    }
    state = max(
        (history.source for history in carry.histories),
        key=lambda x: context.points(x, _whole_axes(x, carry, context)),
        default=carry.root,
    )
    taken = {index for family in parted.values() for index in family}
    taken |= {(carry.root, carry.index)} | {
        (x, stages[x].axes[own.index(carry.index)].name) for x, own in members.items() if carry.index in own
    }
    taken |= {(x.name, stages[x.name].axes[x.time].name) for x in carry.histories}
    links = _links(carry, context)
    return parted, [_family((state, axis), links, taken, context) for axis in _whole_axes(state, carry, context)]


def _whole_axes(name: str, carry: Carry, context: Context) -> list[str]:
    axes = zip(context.planner.stages[name].axes, carry.members.get(name, ()), strict=False)
    return [axis.name for axis, followed in axes if not followed and context.extent((name, axis.name)) > 1]


def _links(carry: Carry, context: Context) -> list[tuple[Index, Index]]:
    """Pairs of an index and an axis that is read at it, or near it."""
    stages = {name: x for name, x in context.planner.stages.items() if name == carry.root or name in carry.members}
    found = [((x.name, axis.name), (x.source, axis.name)) for x in carry.histories for axis in stages[x.name].axes]
    for name, stage in stages.items():
        own = {Var(index.name): index.name for index in stage.indices}
        for read in (read for read in reads(*stage.inner) if read.tensor in stages):
            for axis, subscript in zip(stages[read.tensor].axes, read.args, strict=True):
                moving = [own[atom] for atom, step in linear(subscript).terms.items() if atom in own and step == 1]
                found += [((name, index), (read.tensor, axis.name)) for index in moving[:1]]
    return found


def _family(first: Index, links: list[tuple[Index, Index]], taken: set[Index], context: Context) -> frozenset[Index]:
    """Grows a family along the links, with one index of each stage: an axis rather than one of its terms."""
    family = dict([first])
    while True:
        pairs = (pair for a, b in links for pair in ((a, b), (b, a)))
        near = [new for old, new in pairs if family.get(old[0]) == old[1] and new[0] not in family and new not in taken]
        if not near:
            taken.update(family.items())
            return frozenset(family.items())
        name, index = min(near, key=lambda new: new[1] in context.planner.stages[new[0]].reducing)
        family[name] = index


def deal_out(carry: Carry, context: Context) -> CarriedThreads:
    """Shares a kernel's states among threads and blocks, so that the GPU has enough of both."""
    return _Dealer(carry, context).threads()


def _nearest_power_of_two(number: int) -> int:
    """Rounds to a power of two: down if the number is less than a third above one, and else up."""
    return next_power_of_two(3 * number // 4 + 1)


class _Dealer:
    def __init__(self, carry: Carry, context: Context) -> None:
        self.carry, self.context, self.stages = carry, context, context.planner.stages
        self.parted, self.whole = families(carry, context)
        self.lengths = [max(map(context.extent, family)) for family in self.whole]
        self.stretches = -(-context.extent((carry.root, carry.index)) // carry.restart) if carry.restart else 1
        self.points = context.points(carry.root, self.parted) * self.stretches
        #: the elements of all histories, for each element of a state
        self.depth = max(
            sum(context.extent((x.name, self.stages[x.name].axes[x.time].name)) for x in carry.histories), 1
        )

    def _is_read_in_place(self, or_nearby: bool = False) -> bool:
        """Whether each element of a history is read only at its own place, or with `or_nearby` a fixed step away."""
        histories = {history.name: history for history in self.carry.histories}
        for stage in (self.stages[name] for name in self.context.kernel(self.carry.root)):
            own = {
                Var(x) for family in (*self.parted.values(), *self.whole) for name, x in family if name == stage.name
            }
            for read in (read for read in reads(*stage.inner) if read.tensor in histories):
                history = histories[read.tensor]
                lengths = (self.context.extent((history.name, axis.name)) for axis in self.stages[history.name].axes)
                others = (
                    x for at, (x, n) in enumerate(zip(read.args, lengths, strict=True)) if at != history.time and n > 1
                )
                places = (simplify(x - linear(x).constant) if or_nearby else x for x in others)
                if history.is_ring or not own.issuperset(places):
                    return False
        return True

    def threads(self) -> CarriedThreads:
        context, root, size = self.context, self.carry.root, math.prod(self.lengths)
        in_place, is_short = self._is_read_in_place(), size * self.depth <= _SHORT_HISTORY
        fits_a_warp = len(self.whole) == 1 and WARP < size <= WARP * _MOST_OF_A_ROW
        is_row = not in_place and fits_a_warp and self._is_read_in_place(or_nearby=True)
        # One warp has a row, and passes the ends of each lane's part by shuffles.
        each = -(-size // WARP) if is_row else self._per_thread(size, in_place, is_short)
        along_whole = min(each, _MOST_SPREAD ** len(self.whole)) if self.parted and size > _MOST_SPREAD else each
        whole = self._whole_shares(
            max(along_whole, -(-size // (context.target.threads_per_block // 2))), not (in_place or is_row)
        )
        lanes, held = math.prod(x.threads for x in whole), math.prod(x.each for x in whole)
        terms = max(map(context.terms, context.kernel(root))) // _TERMS_A_THREAD
        is_idle = 2 * terms >= WARP and self.points * WARP <= context.target.multiprocessors * THREADS
        if lanes == 1 and (is_idle or not (in_place or is_short)):  # a few values: threads share each step's terms
            threads = context.chooser.pick(f"{root}.threads", _BLOCK_THREADS, terms)
            return CarriedThreads(self._parted_shares(1, 1), whole, threads)
        more = max(each // held, 1)
        fitting = self.points * lanes // (more * context.target.multiprocessors)
        usual = min(_nearest_power_of_two(fitting), WARPGROUP) if in_place or lanes == 1 else WARP
        choices = [x for x in _BLOCK_THREADS if x >= lanes and not is_row] or [lanes]
        wanted = context.chooser.pick(f"{root}.threads", choices, usual)
        parted = self._parted_shares(max(wanted // lanes, 1), more)
        threads = lanes * math.prod(share.threads for share in parted.values())
        stretches = min(wanted // threads, next_power_of_two(self.stretches)) if lanes == 1 else 1
        return CarriedThreads(
            parted, whole, threads * stretches, stretches, self.depth, not in_place and 1 < lanes <= WARP
        )

    def _per_thread(self, size: int, in_place: bool, is_short: bool) -> int:
        """Picks how many elements a thread holds, of states that have `size` for each point."""
        fair = max(self.points * size // (self.context.target.multiprocessors * THREADS), 1)
        if in_place and size > 1:
            choices = powers_of_two(most=max(_MOST_HELD // self.depth, 1))
            return self.context.chooser.pick(f"{self.carry.root}.each", choices, _nearest_power_of_two(fair))
        return size if is_short and fair >= size else 1

    def _whole_shares(self, each: int, is_interleaved: bool) -> tuple[Share, ...]:
        """Shares out the whole families. A thread's elements go along the fastest axes; if interleaved, the slowest."""
        shares = {}
        order = range(len(self.whole)) if is_interleaved else range(len(self.whole))[::-1]
        for at in order:
            length = self.lengths[at]
            most = _MOST_SPREAD if at != order[-1] else each
            threads = next_power_of_two(-(-length // min(each, most, length)))
            shares[at] = Share(self.whole[at], threads, -(-length // threads), is_interleaved)
            each = max(each // shares[at].each, 1)
        return tuple(shares[at] for at in sorted(shares))

    def _parted_shares(self, threads: int, each: int) -> dict[str, Share]:
        shares = {}
        for axis, family in reversed(self.parted.items()):
            length = self.context.extent((self.carry.root, axis))
            own = min(each, length)
            count = min(threads, next_power_of_two(-(-length // own)))
            shares[axis] = Share(family, count, own)
            threads //= count
            if length > 1:  # only the fastest axis gives a thread several elements
                each = 1
        return dict(reversed(shares.items()))
