"""Merges the accesses to shared memory that neighbouring iterations of an unrolled loop make into one wide access.

A thread that walks along its own row, as in a recurrence, would otherwise meet its neighbours in the same banks.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

from nautilus.codegen.ir.thread import (
    Address,
    Array,
    Assign,
    Call,
    Declare,
    For,
    Function,
    If,
    Let,
    Statement,
    Store,
    operands,
    statements,
    transform,
    with_expressions,
)
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.expr import ONE, ZERO, Const, Expr, Read, Var, as_int, equal, reads, rewrite, substitute


@dataclass(frozen=True)
class _Run:
    """The registers that stand for the accesses of some iterations."""

    array: Array
    first: Address  # in shared memory
    place: Expr  # of this iteration's element, among the registers

    def moved(self, function: str, loop: For, turn: int) -> Statement:
        """Loads or stores the whole vector, in the iteration `turn` of each group."""
        pair = Address(self.array.name), self.first
        call = Call(function, pair if function == "load_vector" else pair[::-1], (self.array.size,))
        return If(equal(Var(loop.name) % self.array.size, turn), (call,))


def merge_accesses(function: Function) -> Function:
    merger = _Merger(function)
    return replace(function, body=transform(function.body, merger.rule), arrays=merger.arrays)


class _Merger:
    def __init__(self, function: Function) -> None:
        self.arrays, self.ranges, self.numbers = dict(function.arrays), Ranges(function.intervals), count(1)

    def rule(self, loop: Statement) -> list[Statement]:
        if not isinstance(loop, For) or not loop.unroll or (loop.start, loop.step) != (ZERO, ONE):
            return [loop]
        found = {place: run for place in self._candidates(loop) if (run := self._run(place, loop))}
        if not found:
            return [loop]
        stores = {x.place: found[x.place] for x in loop.body if isinstance(x, Store) and x.place in found}
        loads = {place: run for place, run in found.items() if place not in stores}

        def from_run(node: Expr) -> Expr:
            run = loads.get(Address(node.tensor, node.args[0])) if isinstance(node, Read) else None
            return Read(run.array.name, (run.place, *node.args[1:]), node.dtype) if run else node

        def through_runs(statement: Statement) -> list[Statement]:
            if isinstance(statement, Store) and (run := stores.get(statement.place)):
                statement = replace(statement, place=Address(run.array.name, run.place))
            return [with_expressions(statement, lambda expr: rewrite(expr, from_run))]

        body = (
            *(run.moved("load_vector", loop, 0) for run in loads.values()),
            *transform(loop.body, through_runs),
            *(run.moved("store_vector", loop, run.array.size - 1) for run in stores.values()),
        )
        return [*(Declare(run.array) for run in found.values()), replace(loop, body=body)]

    def _candidates(self, loop: For) -> Iterator[Address]:
        """The reads of tiles that the loop does not write, and the stores that are its only access to their tiles."""
        inside = list(statements(loop.body))
        if any(isinstance(x, Call) and x.function not in ("load_vector", "store_vector") for x in inside):
            return  # other threads may be waited for
        changing = {x.name for x in inside if isinstance(x, For | Let | Assign)}
        parts = [x for statement in inside for x in operands(statement)]
        loaded = [Address(x.tensor, x.args[0]) for part in parts if isinstance(part, Expr) for x in reads(part)]
        named = [part.array for part in parts if isinstance(part, Address)]
        stored = (x.place for x in loop.body if isinstance(x, Store) and named.count(x.place.array) == 1)
        only_read = (x for x in loaded if x.array not in named)
        only_stored = (x for x in stored if all(x.array != other.array for other in loaded))
        for place in dict.fromkeys((*only_read, *only_stored)):
            is_steady = not place.offset.tensors and place.offset.free.isdisjoint(changing)
            if is_steady and loop.name in place.offset.free and self.arrays[place.array].space == "shared":
                yield place

    def _run(self, place: Address, loop: For) -> _Run | None:
        """The run of an access, if groups of iterations each take the elements of one aligned vector in order."""
        source, now = self.arrays[place.array], Var(loop.name)
        width = VECTOR_BYTES // source.dtype.bytes
        groups, rest = divmod(as_int(loop.stop) or 1, width)
        if rest or source.start % VECTOR_BYTES:
            return None
        ranges = self.ranges | {loop.name: (0, groups - 1)}
        offsets = [ranges.simplify(substitute(place.offset, {loop.name: now * width + at})) for at in range(width)]
        steps = [as_int(ranges.simplify(offset - offsets[0])) for offset in offsets]
        is_rising = steps == list(range(width))
        first = offsets[0 if is_rising else -1]
        least, most = ranges.bounds(first)
        is_vector = (is_rising or steps == list(range(0, -width, -1))) and ranges.simplify(first % width) is ZERO
        if not is_vector or least < 0 or most + width > source.size:
            return None
        run = Array(f"{source.name}.run{next(self.numbers)}", source.dtype, "private", width)
        self.arrays[run.name] = run
        at = now % width if is_rising else Const(width - 1) - now % width
        return _Run(run, Address(source.name, substitute(first, {loop.name: now // width})), at)
