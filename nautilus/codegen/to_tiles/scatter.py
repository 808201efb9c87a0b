"""A scatter: one kernel fills the totals, the next adds each term to its own, and a third finishes them if need be."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from nautilus.codegen.ir.tile import Axis, Map, Node, Reduce, Tile, TileKernel
from nautilus.codegen.to_tiles.accesses import TileTable
from nautilus.lang.arith.simplify import ceil_div, simplify
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import (
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    at_most,
    less,
    product,
    reads,
    select,
    substitute,
)
from nautilus.schedule.plan.caches import points
from nautilus.schedule.plan.plan import Cache, LaunchConfig, Member, Plan
from nautilus.schedule.problem import View
from nautilus.schedule.rewrite.computation import TOTAL, Scatter, size_ranges

_THREADS = 256


def _flow(placed: Member) -> Scatter:
    assert isinstance(placed.stage.linear_form, Scatter)
    return placed.stage.linear_form


def _is_direct(placed: Member) -> bool:
    """The totals are the result, so they are kept where that belongs."""
    linear_form = _flow(placed)
    return isinstance(linear_form.finish, Var) and placed.stage.storage == linear_form.start.dtype.carrier


def _total(placed: Member, subscripts: Sequence[Expr], places: TileTable) -> Read:
    buffer = places.plan.buffers[placed.name]
    if not _is_direct(placed):
        buffer = replace(
            buffer, name=f"{placed.name}.totals", dtype=_flow(placed).start.dtype.carrier, view=View.dense(buffer.shape)
        )
    return places.in_memory(buffer, subscripts)


def _in_shared(copy: Cache, counts: Sequence[Expr], placed: Member, places: TileTable) -> Read:
    shape = tuple(Const(cover.extent) for cover in copy.region)
    return places.at(Tile(copy.name, _flow(placed).start.dtype.carrier, shape, "shared", span=copy.span), counts)


def scatter_terms(placed: Member, axes: tuple[Axis, ...], mask: Expr, places: TileTable) -> Iterator[Node]:
    """Subscripts and terms are first loaded as tiles, which lets that happen in wide accesses."""
    linear_form, staged = _flow(placed), places.plan.staged.get(placed.name)
    kept = all_of([mask, places.resolve(linear_form.where, placed)])

    def tile(name: str, value: Expr) -> Read:
        return places.whole(f"{placed.name}.{name}", value.dtype.carrier, axes, "chip")

    subscripts, tests = [], [kept]
    for axis, subscript in zip(linear_form.axes, linear_form.subscripts, strict=True):
        value = places.resolve(subscript, placed)
        if value.tensors:
            narrow = value.args[0] if isinstance(value, Op) and value.name == "promote" else value
            yield Map(held := tile(axis.name, narrow), select(kept, narrow, Const(0, narrow.dtype)), axes)
            value = held if held.dtype == I64 else Op("promote", (held,), I64)
        subscripts.append(value)
        tests += [at_most(axis.lo, value), less(value, axis.hi)]
    inside, term = places.plan.ranges.simplify(all_of(tests)), places.resolve(placed.stage.value, placed)
    if term.tensors and term.dtype.kind != "pair" and not any(arg.tensors for read in reads(term) for arg in read.args):
        yield Map(held := tile("terms", term), select(kept, term, Const(0, term.dtype)), axes)
        term = held
    if staged:
        counts = [cover.count(subscript) for cover, subscript in zip(staged.region, subscripts, strict=True)]
    target = _in_shared(staged, counts, placed, places) if staged else _total(placed, subscripts, places)
    yield Reduce(target, linear_form.combine, term, axes, inside, is_atomic=True)


def through_shared(body: Sequence[Node], copy: Cache, placed: Member, places: TileTable) -> list[Node]:
    """A block keeps totals of its own while `body` runs, and then adds them to those of all."""
    linear_form, axes = _flow(placed), tuple(Axis(*digit) for digit in copy.digits)
    places.plan.ranges.add({name: (0, extent - 1) for name, extent in copy.digits})
    own, total = _in_shared(copy, copy.counts, placed, places), _total(placed, points(copy), places)
    return [
        Map(own, linear_form.start, axes),
        *body,
        Reduce(total, linear_form.combine, own, axes, places.holds(total), is_atomic=True),
    ]


def _over_results(
    placed: Member, name: str, plan: Plan, step: Callable[[Sequence[Expr], TileTable], tuple[Read, Expr]]
) -> TileKernel:
    places, buffer = TileTable(plan, ""), plan.buffers[placed.name]
    size, block, within = simplify(product(buffer.shape)), f"{name}.block", f"{name}.element"
    rest = element = Var(block) * _THREADS + Var(within)
    subscripts: list[Expr] = []
    for axis, extent in reversed(list(zip(buffer.axes, buffer.shape, strict=True))):
        subscripts, rest = [axis.lo + rest % extent, *subscripts], rest // extent
    body = Map(*step(subscripts, places), (Axis(within, _THREADS),), simplify(less(element, size)))
    grid, sizes = ((block, ceil_div(size, _THREADS)),), size_ranges(plan.problem.algorithm)
    return TileKernel(name, grid, places.tiles, (body,), LaunchConfig(_THREADS), sizes, span=placed.stage.span)


def around_scatter(kernels: Sequence[TileKernel], placed: Member, plan: Plan) -> Iterator[TileKernel]:
    linear_form = _flow(placed)

    def start(subscripts: Sequence[Expr], places: TileTable) -> tuple[Read, Expr]:
        return _total(placed, subscripts, places), linear_form.start

    def finish(subscripts: Sequence[Expr], places: TileTable) -> tuple[Read, Expr]:
        values = {axis.name: subscript for axis, subscript in zip(linear_form.axes, subscripts, strict=True)}
        value = substitute(linear_form.finish, {**values, TOTAL: _total(placed, subscripts, places)})
        return places.element(placed.name, subscripts), value

    yield _over_results(placed, f"{placed.name}.start", plan, start)
    yield from kernels
    yield from [] if _is_direct(placed) else [_over_results(placed, f"{placed.name}.finish", plan, finish)]
