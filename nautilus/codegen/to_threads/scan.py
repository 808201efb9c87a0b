"""A scan of a tile, as one thread sees it: digit after digit, from neighbours to the whole tile.

After each digit, every element has the terms before it within that digit's span, and `sums` has each span's total.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from nautilus.codegen.ir.layout import span_along, variables
from nautilus.codegen.ir.thread import Address, For, If, Statement, Store, nest, when
from nautilus.codegen.ir.tile import Axis, Digit, Map, Scan
from nautilus.codegen.passes.resources import scan_scratch_name
from nautilus.codegen.passes.shuffles import is_within_warp, scan_levels, scan_scratch
from nautilus.codegen.to_threads.element_loops import walk_elements
from nautilus.codegen.to_threads.frame import ThreadFrame, ThreadLoops
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.expr import ONE, TRUE, ZERO, Const, Expr, Op, Read, Var, all_of, equal, less, substitute


def scan_tile(step: Scan, frame: ThreadFrame) -> list[Statement]:
    """Computes a tile's terms into registers, and scans them in place."""
    # Registers that only pad the tile are scanned with the rest, so they must keep the start value.
    inside = [less(Var(axis.name), axis.extent) for axis in step.axes]
    terms = Map(step.into, step.value, _padded(step), all_of([*inside, step.mask]), layout=step.layout)
    filled = [
        *walk_elements(replace(terms, value=step.start, mask=TRUE), frame),
        *walk_elements(terms, frame),
    ]
    return [*filled, *_Scanner(step, frame).statements()]


def _padded(step: Scan) -> tuple[Axis, ...]:
    return tuple(replace(axis, extent=span_along(step.layout or (), at)) for at, axis in enumerate(step.axes))


class _Scanner:
    def __init__(self, step: Scan, frame: ThreadFrame) -> None:
        assert step.layout is not None
        self.step, self.frame, self.dtype = step, frame, frame.arrays[step.into.tensor].dtype
        self.spread = ThreadLoops(step, step.layout, frame)
        self.sums = frame.temporary(f"{step.into.tensor}.sums", self.dtype, frame.arrays[step.into.tensor].size)
        self.others = frame.temporary(f"{step.into.tensor}.others", self.dtype, 2)
        self.done: list[For] = []  # the register digits that have been scanned

    def _at(self, array: str, values: Mapping[str, Expr]) -> Address:
        offset = self.spread.address(self.step.into).offset
        return Address(array, self.spread.ranges.simplify(substitute(offset, values)))

    def _element(self, values: Mapping[str, Expr] | None = None) -> Address:
        return self._at(self.step.into.tensor, values or {})

    def _sum(self, values: Mapping[str, Expr] | None = None) -> Address:
        ends = {loop.name: ZERO if self.step.is_backward else loop.stop - 1 for loop in self.done}
        return self._at(self.sums.array.name, {**ends, **(values or {})})

    def _read(self, place: Address) -> Read:
        return Read(place.array, (place.offset,), self.dtype)

    def _add(self, place: Address, term: Address) -> Store:
        return Store(place, Op(self.step.combine, (self._read(term), self._read(place)), self.dtype))

    def _for_each_span(self, body: Sequence[Statement], without: For | None = None) -> list[Statement]:
        return nest([loop for loop in self.spread.loops if loop not in (*self.done, without)], TRUE, body)

    def statements(self) -> Iterator[Statement]:
        step = self.step
        yield from (self.sums, self.others)
        yield from nest(self.spread.loops, TRUE, [Store(self._sum(), self._read(self._element()))])
        levels = scan_levels(step, self.frame.threads)
        for at, digit in enumerate(levels):
            if not digit.lane:
                yield from self._in_registers(digit)
            elif is_within_warp(digit, self.frame.threads):
                yield from self._by_shuffles(digit)
            else:
                yield from self._through_memory(digit, levels[at + 1 :])
        carry = self.spread.address(step.target)
        yield from self._for_each_span(
            [*nest(self.done, TRUE, [self._add(self._element(), carry)]), self._add(carry, self._sum())]
        )

    def _in_registers(self, digit: Digit) -> list[Statement]:
        name = variables((digit,), self.step.axes)[0].name
        loop = next(loop for loop in self.spread.loops if loop.name == name)
        counter = self.spread.loop(f"{name}.next", digit.extent - 1)
        count, last = Var(counter.name), Const(digit.extent - 1)
        before, now = ({name: last - at if self.step.is_backward else at} for at in (count, count + 1))
        body = [
            *nest(self.done, TRUE, [self._add(self._element(now), self._sum(before))]),
            self._add(self._sum(now), self._sum(before)),
        ]
        result = self._for_each_span(nest([counter], TRUE, body), without=loop)
        self.done.append(loop)
        return result

    def _spread_earlier(self, gather: Sequence[Statement]) -> list[Statement]:
        """Adds to each element the totals of the spans before this thread's, which `gather` sums in `earlier`."""
        earlier = Address(self.others.array.name, ZERO)
        return self._for_each_span(
            [Store(earlier, self.step.start), *gather, *nest(self.done, TRUE, [self._add(self._element(), earlier)])]
        )

    def _by_shuffles(self, digit: Digit) -> list[Statement]:
        earlier, other = (Address(self.others.array.name, at) for at in (ZERO, ONE))
        rounds: list[Statement] = []
        for bit in range(digit.extent.bit_length() - 1):
            mine = self.frame.digit(Digit(0, 1, 2, digit.lane << bit, digit.period))
            rounds += [
                Store(other, Op("shuffle_xor", (self._read(self._sum()), Const(digit.lane << bit)), self.dtype)),
                If(equal(mine, int(not self.step.is_backward)), (self._add(earlier, other),)),
                self._add(self._sum(), other),
            ]
        return self._spread_earlier(rounds)

    def _through_memory(self, digit: Digit, higher: Sequence[Digit]) -> list[Statement]:
        step, frame, name = self.step, self.frame, scan_scratch_name(self.step)
        kept = [*higher, *(other for other in step.layout or () if other.axis not in step.along)]

        def cell(number: Expr) -> Address:
            """Neighbouring threads take neighbouring cells, so that they meet in no bank."""
            offset: Expr = ZERO
            for other in sorted((*kept, digit), key=lambda x: (x.lane != 0, -x.lane)):
                value = frame.digit(other) if other.lane else variables((other,), step.axes)[0]
                offset = offset * other.extent + (number if other is digit else value)
            return Address(name, simplify(offset))

        mine, part = frame.digit(digit), For(f"{name}.{digit.lane}", Const(digit.extent), ())
        frame.note({part.name: (0, digit.extent - 1)})
        frame.add_scratch(name, self.dtype, scan_scratch(step, frame.threads))
        own, theirs = cell(mine), cell(Var(part.name))
        is_earlier = less(mine, Var(part.name)) if step.is_backward else less(Var(part.name), mine)
        earlier = Address(self.others.array.name, ZERO)
        gather = nest([part], TRUE, [If(is_earlier, (self._add(earlier, theirs),)), self._add(self._sum(), theirs)])
        write = when(frame.is_owner((digit, *kept)), *self._for_each_span([Store(own, self._read(self._sum()))]))
        return [
            *write,
            frame.barrier(),
            *self._spread_earlier([Store(self._sum(), step.start), *gather]),
            frame.barrier(),
        ]
