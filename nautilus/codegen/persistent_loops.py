"""Makes one kernel of a loop over steps, with a barrier over a cluster or over the grid where the launches would be.

Its blocks are all resident, one to a multiprocessor, and any number of them will do. They take the tiles of each
kernel of a step in turn, and then wait for each other.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import groupby

from nautilus.codegen.ir.thread import (
    Address,
    Array,
    Assign,
    Call,
    For,
    Function,
    If,
    Let,
    Statement,
    Store,
    with_arrays_renamed,
)
from nautilus.codegen.ir.tile import TileKernel
from nautilus.codegen.module import Launch, Module, Pointer, Workspace
from nautilus.codegen.passes.feasibility import check_may_share_loop
from nautilus.lang.arith.simplify import Interval, simplify
from nautilus.lang.ir.dtypes import U32
from nautilus.lang.ir.expr import ONE, TRUE, Const, Expr, Op, Var, as_int, maximum, minimum
from nautilus.schedule.names import fresh
from nautilus.schedule.recurrences.forms import Barrier, HostLoop
from nautilus.targets import Target

_ARRIVALS = Array("$arrivals", U32, "global")  # counts the blocks that have come to a barrier over the grid
_GOAL = Var("$goal", U32)  # what that count is once all have come to the next


def persistent_loop(loops: Sequence[HostLoop]) -> tuple[HostLoop, ...]:
    """The loops around a kernel, down to the first that uses a barrier in place of launches; empty if none does."""
    return next((tuple(loops[: at + 1]) for at, x in enumerate(loops) if x.barrier != Barrier.LAUNCH), ())


def with_common_blocks(kernels: Sequence[TileKernel]) -> Iterator[TileKernel]:
    """Gives the kernels of each persistent loop the same threads, and lets each block take any number of tiles."""
    for loops, group in groupby(kernels, key=lambda kernel: persistent_loop(kernel.host_loops)):
        own = list(group)
        if not loops:
            yield from own
            continue
        threads = max(kernel.config.threads for kernel in own)
        for kernel in own:
            check_may_share_loop(kernel, threads)
            yield replace(kernel, config=replace(kernel.config, threads=threads, persistent=True, occupancy=1))


def join_loops(functions: Sequence[Function], target: Target) -> Iterator[Function]:
    """Replaces the functions of each persistent loop by one function."""
    for loops, group in groupby(functions, key=lambda function: persistent_loop(function.host_loops)):
        own = list(group)
        yield from _Loop(own, loops, target).functions() if loops else own


def launches_of(kernels: Sequence[TileKernel], module: Module) -> Iterator[Launch]:
    """The launch that runs each kernel of a module with one program."""
    launches = iter(module.launches)
    for loops, group in groupby(kernels, key=lambda kernel: persistent_loop(kernel.host_loops)):
        if loops and loops[-1].barrier == Barrier.GRID:
            next(launches)  # it clears the count of arrivals
        whole = next(launches) if loops else None
        yield from (whole or next(launches) for _ in group)


class _Loop:
    """Joins the kernels of one persistent loop, which are its `parts`."""

    def __init__(self, parts: list[Function], loops: tuple[HostLoop, ...], target: Target) -> None:
        self.parts, self.outer, self.target = parts, loops[:-1], target
        self.is_in_cluster = loops[-1].barrier == Barrier.CLUSTER
        self.arrays: dict[str, Array] = {}

    def _own_scope(self, part: Function) -> Statement:
        """A kernel's body, with new names for its arrays on the chip where another kernel has those."""
        taken = {*self.arrays, *part.arrays}
        names = {x: fresh(x, taken) for x, array in part.arrays.items() if self.arrays.get(x, array) != array}
        self.arrays |= {names.get(x, x): replace(array, name=names.get(x, x)) for x, array in part.arrays.items()}
        return If(TRUE, with_arrays_renamed(part.body, names))

    def _barrier(self) -> list[Statement]:
        if self.is_in_cluster:
            return [Call("sync" if self._blocks is ONE else "cluster_sync")]
        more = Op("add", (_GOAL, Op("gridDim.x", (), U32)), U32)
        return [Assign(_GOAL.name, more), Call("grid_sync", (Address(_ARRIVALS.name), _GOAL))]

    def _inside(self, parts: Sequence[Function], depth: int) -> Iterator[Statement]:
        for loops, group in groupby(parts, key=lambda part: part.host_loops[depth : depth + 1]):
            own = list(group)
            if loops:
                yield For(loops[0].counter, loops[0].count, tuple(self._inside(own, depth + 1)))
            else:
                yield from (statement for part in own for statement in (self._own_scope(part), *self._barrier()))

    @cached_property
    def _blocks(self) -> Expr:
        wanted = simplify(reduce(maximum, [ONE, *(part.blocks for part in self.parts)]))
        if self.is_in_cluster:
            most = self.target.blocks_per_cluster
            return Const(min(1 << ((as_int(wanted) or most) - 1).bit_length(), most))
        return simplify(minimum(wanted, self.target.multiprocessors))

    def functions(self) -> Iterable[Function]:
        """The kernels that run the loop: one for a cluster, and two for a grid."""
        parts, body = self.parts, tuple(self._inside(self.parts, len(self.outer)))
        counters = {loop.counter for part in parts for loop in part.host_loops[len(self.outer) :]}
        intervals: dict[str, Interval] = {}
        for name, (least, most) in (pair for part in parts for pair in part.intervals.items()):
            known = intervals.get(name, (least, most))
            intervals[name] = min(least, known[0]), max(most, known[1])
        joined = replace(
            parts[-1],
            name=f"{parts[-1].name}.steps",
            parameters=tuple(dict.fromkeys(x for part in parts for x in part.parameters if x[0] not in counters)),
            written=frozenset().union(*(part.written for part in parts)),
            arrays=self.arrays,
            body=body,
            intervals=intervals,
            blocks=self._blocks,
            shared_bytes=max(part.shared_bytes for part in parts),
            workspaces=tuple(dict.fromkeys(space for part in parts for space in part.workspaces)),
            cluster=(as_int(self._blocks) or 1) if self.is_in_cluster else 1,
            host_loops=self.outer,
            barrier=Barrier.CLUSTER if self.is_in_cluster else Barrier.GRID,
        )
        return [joined] if self.is_in_cluster else self._with_arrivals(joined)

    def _with_arrivals(self, joined: Function) -> Iterator[Function]:
        """A kernel that clears the count of arrivals, and then the joined one with that count as a parameter."""
        name, space = _ARRIVALS.name, Workspace(_ARRIVALS.name, Const(U32.bytes))
        parameter, clear = (name, Pointer(name)), Store(Address(name), Const(0, U32))
        yield Function(
            f"{joined.name}.reset",
            (parameter,),
            written=frozenset([name]),
            arrays={name: _ARRIVALS},
            body=(clear,),
            intervals={},
            blocks=ONE,
            threads=1,
            occupancy=1,
            shared_bytes=0,
            workspaces=(space,),
            host_loops=self.outer,
        )
        yield replace(
            joined,
            parameters=(*joined.parameters, parameter),
            written=joined.written | {name},
            arrays={**self.arrays, name: _ARRIVALS},
            body=(Let(_GOAL.name, Const(0, U32), is_mutable=True), *joined.body),
            workspaces=(*joined.workspaces, space),
        )
