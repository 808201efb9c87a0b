"""A sort of a tile's rows, as one thread sees it: a bitonic network.

The order in which the keys start does not matter. So a thread treats its own keys as neighbours, whatever the tile's
layout, and most exchanges stay among its registers. The others are shuffles, or go through shared memory. Last, each
key moves to the thread that the layout gives its rank.
"""

from collections.abc import Iterator

from nautilus.codegen.ir.layout import THREAD
from nautilus.codegen.ir.thread import Address, Statement, Store, nest
from nautilus.codegen.ir.tile import Digit, Map, Sort
from nautilus.codegen.passes.resources import sort_scratch_name
from nautilus.codegen.passes.shuffles import sort_scratch, sort_shares
from nautilus.codegen.to_threads.element_loops import walk_elements
from nautilus.codegen.to_threads.frame import ThreadFrame, ThreadLoops, without_trivial
from nautilus.instructions import WARP
from nautilus.lang.ir.dtypes import BOOL, I64
from nautilus.lang.ir.expr import ONE, TRUE, ZERO, Const, Expr, Op, Read, Var, equal, less, maximum, minimum, select


def sort_tile(step: Sort, frame: ThreadFrame) -> list[Statement]:
    keys = Map(step.target, step.value, step.axes, layout=step.layout)
    return [*walk_elements(keys, frame), *_Sorter(step, frame).statements()]


class _Sorter:
    def __init__(self, step: Sort, frame: ThreadFrame) -> None:
        assert step.layout is not None
        self.step, self.frame, self.dtype = step, frame, step.target.dtype
        self.spread, (self.lanes, self.each) = ThreadLoops(step, step.layout, frame), sort_shares(step)
        self.name, self.scratch = step.target.tensor, sort_scratch_name(step)
        self.others = frame.temporary(f"{self.name}.others", self.dtype, max(self.each, 2))
        # The digits along the row come last, so a row's keys are neighbours in the thread's array.
        self.rank = self.spread.at(Var(step.axes[-1].name))
        self.along = [loop for loop in self.spread.loops if loop.name in self.rank.free]
        self.first = self.spread.address(step.target.with_args((*step.target.args[:-1], ZERO))).offset
        self.every, self.half = self.spread.loop("$key", self.each), self.spread.loop("$pair", max(self.each // 2, 1))
        if self.lanes > 1:
            frame.add_scratch(self.scratch, self.dtype, sort_scratch(step, frame.threads))

    def statements(self) -> list[Statement]:
        rows = [loop for loop in self.spread.loops if loop not in self.along]
        return [self.others, *nest(rows, TRUE, [*self._network(), *self._to_places()])]

    def _key(self, number: Expr) -> Address:
        return Address(self.name, self.spread.ranges.simplify(self.first + number))

    def _other(self, number: Expr) -> Address:
        return Address(self.others.array.name, self.spread.ranges.simplify(number))

    def _cell(self, number: Expr, thread: Expr) -> Address:
        return Address(self.scratch, self.spread.ranges.simplify(number * (self.frame.threads + 1) + thread))

    def _read(self, place: Address) -> Read:
        return Read(place.array, (place.offset,), self.dtype)

    def _for_each_key(self, store: Store) -> list[Statement]:
        return nest(without_trivial([self.every]), TRUE, [store])

    def _network(self) -> Iterator[Statement]:
        """Merges ever longer runs. A merge first compares each key with its mirror image, so all runs ascend."""
        for level in range(self.step.axes[-1].extent.bit_length() - 1):
            for bit in reversed(range(level + 1)):
                exchange = self._in_registers if 1 << bit < self.each else self._between_threads
                yield from exchange(1 << bit, is_mirrored=bit == level)

    def _in_registers(self, distance: int, is_mirrored: bool) -> list[Statement]:
        pair = Var(self.half.name)
        start, place = pair // distance * (2 * distance), pair % distance
        partner = Const(2 * distance - 1) - place if is_mirrored else place + distance
        low, high = self._key(start + place), self._key(start + partner)
        a, b = self._other(ZERO), self._other(ONE)
        body = [
            Store(a, self._read(low)),
            Store(b, self._read(high)),
            Store(low, minimum(self._read(a), self._read(b))),
            Store(high, maximum(self._read(a), self._read(b))),
        ]
        return nest(without_trivial([self.half]), TRUE, body)

    def _between_threads(self, distance: int, is_mirrored: bool) -> list[Statement]:
        number, apart = Var(self.every.name), distance // self.each
        mask, theirs = (2 * apart - 1, Const(self.each - 1) - number) if is_mirrored else (apart, number)
        if apart < WARP:
            fetch = Op("shuffle_xor", (self._read(self._key(theirs)), Const(mask)), self.dtype)
            fetching = self._for_each_key(Store(self._other(number), fetch))
        else:
            cell = self._cell(theirs, Op("bitxor", (THREAD, Const(mask)), I64))
            fetching = self._through_memory(self._for_each_key(Store(self._other(number), self._read(cell))))
        own, other = self._read(self._key(number)), self._read(self._other(number))
        is_low = equal(self.frame.digit(Digit(0, 1, 2, apart)), 0)
        kept = select(Op("eq", (less(other, own), is_low), BOOL), other, own)
        return [*fetching, *self._for_each_key(Store(self._key(number), kept))]

    def _through_memory(self, reading: list[Statement]) -> list[Statement]:
        number = Var(self.every.name)
        writing = self._for_each_key(Store(self._cell(number, THREAD), self._read(self._key(number))))
        return [*writing, self.frame.barrier(), *reading, self.frame.barrier()]

    def _to_places(self) -> list[Statement]:
        """Moves each sorted key to the thread that the layout gives its rank."""
        if self.lanes == 1:
            return []
        holder = THREAD // self.lanes * self.lanes + self.rank // self.each
        store = Store(self.spread.address(self.step.target), self._read(self._cell(self.rank % self.each, holder)))
        return self._through_memory(nest(self.along, TRUE, [store]))
