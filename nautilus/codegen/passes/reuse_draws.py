"""Draws random numbers once, where several steps of a body need the same ones.

A dropout mask is inlined into each of its readers, such as the operands of two matmuls in attention's gradient. Its
test then becomes a step of its own, whose tile they all read.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

from nautilus.codegen.ir.tile import (
    Axis,
    Body,
    Map,
    Node,
    Reduce,
    SerialLoop,
    Step,
    Tile,
    TileKernel,
    expand,
    map_expressions,
    tiles_written,
)
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import Const, Expr, Read, Var, nodes, reads, rebuild, substitute
from nautilus.lang.ir.random import tests_a_draw
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.plan import MemorySpace


def reuse_draws(kernel: TileKernel) -> TileKernel:
    """Gives a tile to each test of a random number that several steps in one loop share."""
    sharing = _Sharing(kernel)

    def rule(node: Node) -> list[Node]:
        return [replace(node, body=sharing.in_body(node.body)) if isinstance(node, SerialLoop) else node]

    return replace(kernel, body=expand(kernel.body, rule), tiles=sharing.tiles)


def _axes_of(test: Expr, step: Step) -> list[Axis]:
    return [axis for axis in step.axes if axis.name in test.free]


class _Sharing:
    def __init__(self, kernel: TileKernel) -> None:
        self.kernel, self.tiles = kernel, dict(kernel.tiles)

    def _tests(self, step: Step) -> Iterator[Expr]:
        """The comparisons of a random number in a step, that are safe to compute at all its points."""
        if any(axis.lane for axis in step.axes):
            return
        for test in nodes(step.value, step.mask):
            if tests_a_draw(test) and _axes_of(test, step):
                reads_only_seeds = not any(read.free for read in reads(test))
                if reads_only_seeds and test.tensors.isdisjoint(tiles_written(self.kernel.body)):
                    yield test

    def in_body(self, body: Body) -> Body:
        """Shares the tests of one loop's body, one after another."""
        steps = [(at, node) for at, node in enumerate(body) if isinstance(node, Map | Reduce)]
        found = [(at, step, test) for at, step in steps for test in self._tests(step)]
        for first, step, test in found:
            axes = _axes_of(test, step)
            uses = [
                (at, own, subscripts)
                for at, other, own in found
                if (subscripts := self._subscripts(test, axes, own, other))
            ]
            if len({at for at, _, _ in uses}) > 1:
                return self.in_body(self._with_tile(body, first, test, axes, uses))
        return body

    def _subscripts(self, test: Expr, axes: list[Axis], own: Expr, other: Step) -> tuple[Expr, ...]:
        """The subscripts at which another step finds its `own` test in the tile of `test`; none, if the two differ."""
        simplify = self.kernel.ranges().simplify
        for theirs in permutations(_axes_of(own, other)):
            if [axis.extent for axis in theirs] == [axis.extent for axis in axes]:
                names = {ours.name: Var(axis.name) for ours, axis in zip(axes, theirs, strict=True)}
                if simplify(substitute(test, names)) is simplify(own):
                    return tuple(names.values())
        return ()

    def _with_tile(
        self, body: Body, first: int, test: Expr, axes: list[Axis], uses: list[tuple[int, Expr, tuple[Expr, ...]]]
    ) -> Body:
        """Computes a test into a new tile at the position `first`, and has each of its `uses` read that tile."""
        name, result = fresh("drawn", self.tiles), list(body)
        self.tiles[name] = Tile(name, BOOL, tuple(Const(axis.extent) for axis in axes), MemorySpace.CHIP)
        for at, own, subscripts in uses:
            result[at] = _replaced(result[at], own, Read(name, subscripts, BOOL))
        target = Read(name, tuple(Var(axis.name) for axis in axes), BOOL)
        result.insert(first, Map(target, test, tuple(axis.unbound() for axis in axes)))
        return tuple(result)


def _replaced(node: Node, test: Expr, read: Read) -> Node:
    return map_expressions([node], lambda expr: rebuild(expr, lambda old, new: read if old is test else new))[0]
