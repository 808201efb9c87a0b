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
from nautilus.lang.ir.expr import Const, Expr, Read, Var, nodes, rebuild, substitute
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

    def _tests(self, node: Node) -> Iterator[Expr]:
        """The comparisons of a random number in a step, that are safe to compute at all its points."""
        if not isinstance(node, Map | Reduce) or any(axis.lane for axis in node.axes):
            return
        for test in nodes(node.value, node.mask):
            if tests_a_draw(test) and _axes_of(test, node):
                seeds = [x for x in nodes(test) if isinstance(x, Read)]
                if test.tensors.isdisjoint(tiles_written(self.kernel.body)) and not any(x.free for x in seeds):
                    yield test

    def in_body(self, body: Body) -> Body:
        found = [(at, step, test) for at, step in enumerate(body) for test in self._tests(step)]
        for first, step, test in found:
            assert isinstance(step, Map | Reduce)
            axes = _axes_of(test, step)
            uses = [(at, own, place) for at, other, own in found if (place := self._place(test, axes, own, other))]
            if len({at for at, _, _ in uses}) > 1:
                return self.in_body(self._with_tile(body, first, test, axes, uses))
        return body

    def _place(self, test: Expr, axes: list[Axis], own: Expr, other: Node) -> tuple[Expr, ...]:
        """The axes of another step that turn a test into its `own`; none, if the two draw different numbers."""
        assert isinstance(other, Map | Reduce)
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
        name, result = fresh("drawn", self.tiles), list(body)
        self.tiles[name] = Tile(name, BOOL, tuple(Const(axis.extent) for axis in axes), MemorySpace.CHIP)
        for at, own, place in uses:
            result[at] = _replaced(result[at], own, Read(name, place, BOOL))
        target = Read(name, tuple(Var(axis.name) for axis in axes), BOOL)
        result.insert(first, Map(target, test, tuple(axis.unbound() for axis in axes)))
        return tuple(result)


def _replaced(node: Node, test: Expr, read: Read) -> Node:
    return map_expressions([node], lambda expr: rebuild(expr, lambda old, new: read if old is test else new))[0]
