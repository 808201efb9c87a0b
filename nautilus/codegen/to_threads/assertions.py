"""Adds a def's assertions to its kernels, with no launch of their own where that can be avoided.

An assertion reads only inputs, so it depends on no schedule. The threads of one kernel share out its points in a loop
at their start; spare threads repeat the last point. A block takes neighbouring points, so where it goes on to use
those same inputs, it finds them in its cache.
"""

from collections.abc import Sequence
from dataclasses import replace

from nautilus.codegen.ir.thread import Array, Assign, Call, Comment, For, Function, Let, Statement, Text, statements
from nautilus.codegen.module import Argument, Pointer, Scalar
from nautilus.instructions import WGMMA
from nautilus.lang.arith.simplify import Interval, Ranges, evaluate
from nautilus.lang.ir.algorithm import Assertion
from nautilus.lang.ir.dtypes import BOOL, I32, I64
from nautilus.lang.ir.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    as_int,
    less,
    maximum,
    minimum,
    product,
    replace_reads,
    select,
    substitute,
)
from nautilus.lang.sema.guards import spelt_out
from nautilus.schedule.problem import UNKNOWN_EXTENT, Problem
from nautilus.schedule.rewrite.computation import size_ranges

_MOST_POINTS = 64  # for each thread of a kernel that has other work. More would delay it by more than a launch
_IN_FLIGHT = 8  # points whose loads a thread overlaps
_THREADS = 256  # in a block of a kernel that only asserts
_BLOCKS_PER_MULTIPROCESSOR = 8  # of that kernel, which fill it
_LARGEST_COUNT = 2**61  # of points, which no run would ever get through


def with_assertions(program: Sequence[Function], problem: Problem) -> list[Function]:
    """The kernels of a problem, of which the one with the most threads also makes the assertions.

    A kernel of their own makes them where that one has too few threads, and at sizes at which it has no blocks.
    """
    assertions, sizes = problem.algorithm.assertions, Ranges(size_ranges(problem.algorithm))
    if not assertions:
        return list(program)
    typical = dict.fromkeys(problem.algorithm.dynamic, UNKNOWN_EXTENT)
    points = sizes.simplify(sum(map(_points, assertions), start=ZERO))

    def threads(function: Function) -> int:
        return evaluate(function.blocks, typical) * function.threads

    blocks = minimum((points + (_THREADS - 1)) // _THREADS, problem.target.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR)
    host = max(filter(_may_host, program), key=threads, default=None)
    if host is not None and threads(host) * _MOST_POINTS >= evaluate(points, typical):
        program = [_asserting(function, problem) if function is host else function for function in program]
        blocks = select(less(host.blocks, 1), blocks, ZERO)
    if (blocks := sizes.simplify(blocks)) is ZERO:
        return list(program)
    empty = Function(f"{problem.algorithm.name}.assert", (), frozenset(), {}, (), {}, blocks, _THREADS, 1, 0, ())
    return [_asserting(empty, problem), *program]


def _may_host(function: Function) -> bool:
    """Whether a kernel runs once, and has no asynchronous matmul, which ptxas serializes if there is any call."""
    calls = (x.function for x in statements(function.body) if isinstance(x, Call))
    return not function.host_loops and not any(name.startswith(WGMMA.name) for name in calls)


def _points(assertion: Assertion) -> Expr:
    """Counts the points at which an assertion must hold."""
    return product(maximum(index.hi - index.lo, 0) for index in assertion.ranges)


def _counting_to(count: Expr, sizes: Ranges) -> Interval:
    """The values that a counter takes, which stays below this count."""
    return 0, max(min(sizes.bounds(count)[1], _LARGEST_COUNT), 1) - 1


def _asserting(function: Function, problem: Problem) -> Function:
    """The kernel with a loop for each assertion in front of its body, and with the parameters that those need."""
    algorithm, sizes = problem.algorithm, Ranges(size_ranges(problem.algorithm))
    threads = sizes.simplify(function.blocks * function.threads)
    intervals = {**function.intervals, **sizes.intervals}
    intervals["$first"] = _counting_to(threads, sizes)
    first = Let("$first", Op("thread_in_grid", (Const(function.threads, I32),), I64))
    loops: list[Statement] = [first]
    used, step = [threads], Const(function.threads)
    for number, assertion in enumerate(algorithm.assertions):
        point, holds = Var(f"$point{number}"), Var(f"$holds{number}", BOOL)
        count = sizes.simplify(_points(assertion))
        intervals[point.name] = _counting_to(count, sizes)
        turn, turns = Var(f"$turn{number}"), sizes.simplify((count + threads - 1) // maximum(threads, 1))
        intervals[turn.name] = _counting_to(turns, sizes)
        own = (Var(first.name) // step * turns + turn) * step + Var(first.name) % step
        place = Let(point.name, Ranges(intervals).simplify(minimum(own, count - 1)))
        condition = _condition_at(point, assertion, problem, Ranges(intervals))
        update = Assign(holds.name, Op("bitand", (holds, condition), BOOL))  # no branch, so that loads overlap
        loops += [
            Comment("assert"),
            Let(holds.name, TRUE, is_mutable=True),
            For(turn.name, turns, (place, update), batch=min(as_int(turns) or _IN_FLIGHT, _IN_FLIGHT)),
            Call("require", (holds, Text(assertion.message))),
        ]
        used += [count, condition]
    free = {name for expr in used for name in expr.free}
    tensors = [x for x in algorithm.inputs if any(x.name in expr.tensors for expr in used)]
    wanted: list[tuple[str, Argument]] = [(x.name, Pointer(x.name)) for x in tensors]
    wanted += [(x.name, Scalar(x.name, x.dtype.carrier)) for x in algorithm.scalars if x.name in free]
    wanted += [(size, Scalar(size, I32)) for size in algorithm.dynamic if size in free]
    return replace(
        function,
        parameters=tuple(dict([*function.parameters, *wanted]).items()),
        arrays={**function.arrays, **{x.name: Array(x.name, x.dtype, "global") for x in tensors}},
        body=(*loops, *function.body),
        intervals=intervals,
    )


def _condition_at(point: Var, assertion: Assertion, problem: Problem, ranges: Ranges) -> Expr:
    """The condition at a point, counted in row-major order, with an offset in place of the subscripts of each read."""
    indices: dict[str, Expr] = {}
    faster: Expr = Const(1)
    for index in reversed(assertion.ranges):
        extent = ranges.simplify(maximum(index.hi - index.lo, 1))
        place = point // faster if index is assertion.ranges[0] else point // faster % extent
        indices[index.name], faster = ranges.simplify(index.lo + place), ranges.simplify(faster * extent)

    def at_offset(read: Read) -> Read:
        offset = sum(map(Expr.__mul__, read.args, problem.views[read.tensor].strides), start=ZERO)
        return read.with_args((ranges.simplify(offset),))

    shapes = {tensor.name: tensor.shape for tensor in problem.algorithm.inputs}
    return replace_reads(substitute(spelt_out(assertion.condition, shapes), indices), at_offset)
