"""What every rewrite of a recurrence does to stages: it redirects reads, moves indices, and settles tests of them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from nautilus.lang.arith.prover import Givens, Prover
from nautilus.lang.arith.simplify import Ranges, simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.builtins import COMPARISONS
from nautilus.lang.ir.dtypes import BOOL, I64, DType
from nautilus.lang.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    nodes,
    rewrite,
    select,
    substitute,
)
from nautilus.lang.ir.graphs import components, reachable
from nautilus.lang.sema.guards import bounds_of, clamped, within
from nautilus.schedule.names import fresh
from nautilus.schedule.recurrences.forms import carried_stages
from nautilus.schedule.rewrite.computation import shapes_of, size_ranges
from nautilus.schedule.rewrite.tables import Check

_T = TypeVar("_T")
_A = TypeVar("_A", bound=Algorithm)
#: Takes a read as it was written, its subscripts as they are now, and whether it stands in `edge`.
Redirection = Callable[[Read, tuple[Expr, ...], bool], Expr]


def redirected(stage: Stage, tensors: Collection[str], algorithm: Algorithm, rule: Redirection) -> Stage:
    """Replaces a stage's reads of some tensors, each with its `edge`, by what a rule gives. A `pad` becomes a test."""
    shapes = shapes_of(algorithm)

    def change(expr: Expr) -> Expr:
        bare: dict[Expr, Expr] = {}  # each node with its new operands

        def done(node: Expr) -> Expr:
            is_ours = isinstance(node, Read) and node.tensor in tensors
            return rule(node, bare[node].args, False) if isinstance(node, Read) and is_ours else bare.get(node, node)

        for node in nodes(expr, enter=lambda node: not node.tensors.isdisjoint(tensors)):
            match node:
                case Op("pad", (Read(tensor) as read, filler)) if tensor in tensors:
                    bare[node] = select(within(bare[read].args, shapes[tensor]), done(read), done(filler))
                case Op("edge", (Read(tensor) as read,)) if tensor in tensors:
                    bare[node] = rule(read, bare[read].args, True)
                case Op("pad" | "edge", (Read() as read, *others)):
                    bare[node] = node.with_args((bare.get(read, read), *map(done, others)))
                case _:
                    bare[node] = node.with_args(tuple(map(done, node.args)))
        return done(expr)

    return stage if stage.tensors.isdisjoint(tensors) else stage.mapped(change)


def moved(stage: Stage, tensors: Collection[str], algorithm: Algorithm, rule: Callable[[Read], Expr]) -> Stage:
    """Redirects reads by a rule that needs no guards: it gets each read with its subscripts inside the tensor."""
    shapes = shapes_of(algorithm)

    def unguarded(read: Read, subscripts: tuple[Expr, ...], is_edge: bool) -> Expr:
        return rule(read.with_args(clamped(subscripts, shapes[read.tensor]) if is_edge else subscripts))

    return redirected(stage, tensors, algorithm, unguarded)


def with_plain_reads(stage: Stage, tensors: Collection[str], algorithm: Algorithm) -> Stage:
    """Spells out the guards of a stage's reads of some tensors: `pad` as a test, and `edge` as a clamp."""
    return moved(stage, tensors, algorithm, lambda read: read)


def stage_named(name: str, stages: Iterable[Stage]) -> Stage:
    return next(stage for stage in stages if stage.name == name)


def givens_of(algorithm: Algorithm) -> Givens:
    """What holds throughout an algorithm: only that its dynamic sizes are sizes."""
    return Givens(frozenset(algorithm.dynamic), (), ())


def with_indices(stage: Stage, values: Mapping[str, Expr]) -> Stage:
    """A stage with other expressions in place of some indices. Its axes stay as they are."""
    return stage.mapped(lambda expr: substitute(expr, values))


def only_where(stage: Stage, condition: Expr) -> Stage:
    """A stage that reads nothing, and has some constant value, wherever a condition on its axes fails."""
    if stage.reduction is None:
        return replace(stage, body=select(condition, stage.body, Const(0, stage.body.dtype)))
    reduction = stage.reduction.mapped(lambda x: select(condition, x, ZERO) if x.tensors and x.dtype == I64 else x)
    return replace(stage, reduction=replace(reduction, where=all_of([condition, reduction.where])))


def settled(stage: Stage, algorithm: Algorithm, axes: Sequence[Range] | None = None) -> Stage:
    """Simplifies a stage, with each test of its axes decided that has one answer in its region, or in these axes."""
    axes = stage.axes if axes is None else axes
    sizes = Ranges(size_ranges(algorithm))
    known = tuple(test for axis in axes for test in bounds_of(axis))
    indices = {*algorithm.dynamic, *(axis.name for axis in axes)}

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Op) or node.tensors or node.args[0].dtype != I64 or not node.free <= indices:
            return node
        if node.name in COMPARISONS.values():
            return _decided(sizes.simplify(node), known, frozenset(algorithm.dynamic))
        if node.name in ("min", "max") and not node.free <= {*algorithm.dynamic}:
            first, second = node.args if node.name == "min" else node.args[::-1]
            for (a, b), result in (((first, second), node.args[0]), ((second, first), node.args[1])):
                if _decided(sizes.simplify(Op("le", (a, b), BOOL)), known, frozenset(algorithm.dynamic)) is TRUE:
                    return result
        return node

    return stage.mapped(lambda expr: sizes.simplify(rewrite(expr, rule)))


@lru_cache(maxsize=1 << 12)
def _decided(test: Expr, known: tuple[Expr, ...], sizes: frozenset[str]) -> Expr:
    if isinstance(test, Const):
        return test
    prover = Prover(Givens(sizes, (), ()), [fact for fact in known if not fact.free.isdisjoint(test.free - sizes)])
    if not prover.allows(Op("not", (test,), BOOL)):
        return TRUE
    return test if prover.allows(test) else FALSE


def own_read(stage: Stage) -> Read:
    """A read of a stage at its own axes."""
    return Read(stage.name, tuple(Var(axis.name) for axis in stage.axes), stage.dtype)


def copy_of(source: Stage, like: Stage) -> Stage:
    """A stage with the name and the region of `like`, that has the values of a source with the same axes."""
    return replace(like, body=own_read(source), reduction=None)


def storage_of(stage: Stage) -> DType:
    """The type in which a stage's values are kept."""
    return stage.dtype if stage.rounded else stage.dtype.carrier


def position_of(axis: str, stage: Stage) -> int:
    return [own.name for own in stage.axes].index(axis)


def with_item(items: Sequence[_T], position: int, item: _T) -> tuple[_T, ...]:
    return (*items[:position], item, *items[position + 1 :])


def with_axis(stage: Stage, axis: Range) -> Stage:
    """A stage with another range for the axis of that name."""
    return replace(stage, axes=with_item(stage.axes, position_of(axis.name, stage), axis))


def length_of(axis: Range) -> Expr:
    return simplify(axis.hi - axis.lo)


class Namer:
    """Gives names that no tensor of an algorithm has."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._taken = {*algorithm.dynamic, *(x.name for x in algorithm.inputs), *(x.name for x in algorithm.stages)}

    def __call__(self, wanted: str) -> str:
        self._taken.add(name := fresh(wanted.replace("'", ""), self._taken))
        return name


def with_new_stages(algorithm: _A, stages: Iterable[Stage]) -> _A:
    """The algorithm with these stages added, or in place of their namesakes; in order, and without the unneeded."""
    by_name = {stage.name: stage for stage in algorithm.stages} | {stage.name: stage for stage in stages}
    graph = {name: stage.tensors for name, stage in by_name.items()}
    checks = (name for name, stage in by_name.items() if isinstance(stage, Check))
    needed = reachable(graph, [*(x.name for x in algorithm.outputs), *carried_stages(algorithm), *checks])
    order = (name for group in components(graph) for name in group if name in needed)
    return replace(algorithm, stages=tuple(by_name[name] for name in order))
