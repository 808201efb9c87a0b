"""Finds the cycles among stages, the dependences inside each, and how many steps a dependence spans."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from nautilus.lang.arith.prover import Givens, Prover
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.expr import TRUE, ZERO, Expr, Op, Read, Var, as_int, at_most, conjuncts, less, substitute
from nautilus.lang.ir.graphs import components, is_cycle
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE, MAX_EXTENT
from nautilus.lang.ir.recurrence import Dependence
from nautilus.lang.sema.guards import ConditionalRead, bounds_of, conditional_reads, spelt_out, within

Distance = tuple[int | None, int | None]  # the least and the most; None where there is no limit

_NO_GIVENS = Givens(frozenset(), (), frozenset())  # sizes count as unknowns, so that limits are plain numbers


def cycles(stages: Iterable[Stage]) -> list[tuple[Stage, ...]]:
    """Lists the groups of stages that read each other, producers first. Each keeps the order that it was given in."""
    by_name = {stage.name: stage for stage in stages}
    graph = {name: stage.tensors for name, stage in by_name.items()}
    return [tuple(by_name[name] for name in group) for group in components(graph) if is_cycle(graph, group)]


def in_cycles(stages: Iterable[Stage]) -> set[str]:
    """Returns the names of the stages that are part of a recurrence."""
    return {stage.name for cycle in cycles(stages) for stage in cycle}


def dependences(cycle: Sequence[Stage]) -> list[Dependence]:
    """Lists the reads that the stages of a cycle make of each other."""
    return list(_dependences(tuple(cycle)))


@lru_cache(maxsize=256)
def _dependences(cycle: tuple[Stage, ...]) -> tuple[Dependence, ...]:
    by_name = {stage.name: stage for stage in cycle}
    sizes = sorted({size for stage in cycle for axis in stage.axes for size in axis.lo.free | axis.hi.free})
    return tuple(
        _dependence(stage, access, by_name[access.read.tensor], tuple(sizes))
        for stage in cycle
        for access in conditional_reads(stage.body, stage.reduction)
        if access.read.tensor in by_name
    )


def _dependence(reader: Stage, access: ConditionalRead, source: Stage, sizes: tuple[str, ...]) -> Dependence:
    known = [at_most(0, Var(size)) for size in sizes]
    conditions = [*known, *(test for axis in reader.axes for test in bounds_of(axis)), *access.conditions]
    subscripts = access.read.args
    if access.guard:
        assert source.shape is not None
        spans: dict[Expr, tuple[Expr, Expr]] = {Var(axis.name): (axis.lo, axis.hi) for axis in reader.axes}
        may_stray = [spans.get(at) != (ZERO, n) for at, n in zip(subscripts, source.shape, strict=True)]
        if access.guard == "pad":
            axes = zip(subscripts, source.shape, may_stray, strict=True)
            conditions += [simplify(within([at], [n])) for at, n, strays in axes if strays]
        else:
            moved = spelt_out(Op(access.guard, (access.read,), access.read.dtype), {source.name: source.shape})
            assert isinstance(moved, Read)
            axes = zip(subscripts, moved.args, may_stray, strict=True)
            subscripts = tuple(inside if strays else at for at, inside, strays in axes)
    element = tuple((axis.name, subscript) for axis, subscript in zip(source.axes, subscripts, strict=True))
    return Dependence(reader.name, access.read, access.guard, tuple(dict.fromkeys(_parts(conditions))), element, sizes)


def _parts(conditions: Iterable[Expr]) -> Iterator[Expr]:
    return (part for condition in conditions for part in conjuncts(condition) if part is not TRUE)


def lag(dependence: Dependence, reader_time: Expr, source_time: Expr) -> Expr:
    """Returns the reader's time minus that of the element that it reads, in the reader's indices.

    Each time is in its own stage's axes.
    """
    return simplify(reader_time - substitute(source_time, dict(dependence.element)))


def distance(dependence: Dependence, reader_time: Expr, source_time: Expr, given: Sequence[Expr] = ()) -> Distance:
    """Returns the least and the most of the reader's time minus the source's, for all values of the dynamic sizes.

    `given` are more conditions at the read, such as that its lag in an outer sweep is 0. If the lag varies and the
    read is found never to happen, the result is (0, -1).
    """
    steps = lag(dependence, reader_time, source_time)
    if (constant := as_int(steps)) is not None:
        return constant, constant
    return _limits(steps, (*dependence.conditions, *given), dependence.sizes)


@lru_cache(maxsize=1 << 12)
def _limits(steps: Expr, conditions: tuple[Expr, ...], sizes: tuple[str, ...]) -> Distance:
    lo, hi = map(_number, Prover(_NO_GIVENS, conditions).limits(steps))
    if lo is None and sizes and any(expr.tensors for expr in (steps, *conditions)):
        # Arithmetic on data is known not to wrap only if the sizes have a limit. A negative least may be that limit.
        limits = [less(Var(size), MAX_DYNAMIC_SIZE + 1) for size in sizes]
        least = _number(Prover(_NO_GIVENS, (*limits, *conditions)).limits(steps)[0])
        lo = least if least is not None and least >= 0 else None
    return lo, hi


def _number(limit: Expr | None) -> int | None:
    """Returns a limit as a number, unless it is only that of a type."""
    value = None if limit is None else as_int(limit)
    return value if value is not None and abs(value) <= MAX_EXTENT else None


@lru_cache(maxsize=1 << 12)
def may_happen(dependence: Dependence) -> bool:
    """Whether the conditions of a read may all hold. False only if they certainly cannot."""
    return Prover(_NO_GIVENS, dependence.conditions).allows()
