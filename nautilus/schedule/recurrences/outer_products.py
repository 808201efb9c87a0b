"""Recognises a state that decays and takes in an outer product at each step, and is read by a contraction:

    State[t, d, e] = decay * State[t - 1, d, e] + key[t, d] * value[t, e]
    Result[t, e] = sum(query[t, d] * State[t, d, e] for d)

It goes by what the expressions vary with, once the maps are written in place. So names, the order of terms and the way
that the start is spelt do not matter.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from nautilus.lang.arith.dependences import cycles
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.dtypes import F32
from nautilus.lang.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    as_int,
    at_most,
    conjuncts,
    nodes,
    reads,
    rewrite,
    select,
    substitute,
)
from nautilus.lang.sema.operators import labelled
from nautilus.schedule.recurrences.affine import constant_part, linear_part
from nautilus.schedule.recurrences.editing import (
    Namer,
    length_of,
    moved,
    own_read,
    settled,
    stage_named,
    with_axis,
    with_indices,
    with_item,
    with_new_stages,
    with_plain_reads,
)
from nautilus.schedule.recurrences.first_step import Start, starts, without_first_step
from nautilus.schedule.recurrences.forms import Obstacle, carried_stages
from nautilus.schedule.recurrences.retiming import timeline_of
from nautilus.schedule.recurrences.timeline import Timeline
from nautilus.schedule.rewrite.computation import convert, product_of
from nautilus.schedule.rewrite.tables import is_map

_MOST_NODES = 400  # of a step, with its maps written in place


@dataclass(frozen=True)
class OuterProducts:
    """The parts of such a recurrence. All expressions are in the indices of the reader."""

    line: Timeline
    state: Stage
    reader: Stage
    subscripts: tuple[Expr, ...]  # at which it reads the state
    time: Range
    inner: Range  # d
    outer: Range  # e
    query: Expr
    key: Expr
    value: Expr
    log_decay: Expr
    start: Expr
    lag: int  # 1 if the reader sees the state before the step


def outer_products(algorithm: Algorithm, name: str) -> OuterProducts:
    """Finds the parts for a reader, or raises an Obstacle."""
    line, state, reader = _state_and_reader(*_with_other_terms_apart(algorithm, name))
    reduction = reader.reduction
    if reduction is None or reduction.kind != "sum" or len(reduction.ranges) > 1 or reduction.where is not TRUE:
        raise Obstacle("it is not a plain sum over one index")
    decay, term, start = _step_of(state, line)
    read, lag, query = _reading(reader, state, start, line)
    position, own = line.position(state), {Var(index.name): index for index in reader.indices}
    now = simplify(line.index(line.index(read.args[position]) + lag))
    subscripts = with_item(read.args, position, now)
    whole = {
        own[at]
        for at, x in zip(subscripts, state.axes, strict=True)
        if at in own and own[at].lo is ZERO and own[at].hi is x.hi
    }
    (inner,), places = reduction.ranges, {axis.name: at for axis, at in zip(state.axes, subscripts, strict=True)}
    if inner not in whole or own.get(now) not in whole - {inner}:  # type: ignore[call-overload]
        raise Obstacle(f"it must have an element for each step, and sum over a whole axis of {state.name}")
    decay, term, start = (substitute(x, places) for x in (decay, term, start))
    key, value = (
        _product([x for x in _masked_factors(term) if (inner.name in x.free) == side]) for side in (True, False)
    )
    sides = [x for x in whole if x.name in value.free - key.free - query.free - now.free and x != inner]
    if not sides or inner.name not in query.free & key.free:
        raise Obstacle(f"what {state.name} takes in is no outer product")
    outer = max(sorted(sides, key=reader.indices.index), key=lambda axis: as_int(axis.hi) or 0)
    if {inner.name, outer.name} <= decay.free:
        raise Obstacle(f"the decay of {state.name} varies along both {inner.name} and {outer.name}")
    time = own[now]  # type: ignore[index]
    return OuterProducts(
        line, state, reader, subscripts, time, inner, outer, query, key, value, _logarithm(decay), start, lag
    )


def _with_other_terms_apart(algorithm: Algorithm, name: str) -> tuple[Algorithm, str]:
    """Makes two sums of `sum(query * (State + other))`, as in RWKV. Returns the name of the one with the state."""
    reader, namer = _with_maps(stage_named(name, algorithm.stages), algorithm, ()), Namer(algorithm)
    states = {stage.name for cycle in cycles(algorithm.stages) for stage in cycle}
    factors = _factors(reader.body)
    own = [factor for factor in factors if not factor.tensors.isdisjoint(states)]
    if reader.reduction is None or reader.reduction.kind != "sum" or len(own) != 1:
        return algorithm, name
    sides = sorted(own[0].args, key=lambda x: x.tensors.isdisjoint(states))
    if not (
        isinstance(own[0], Op) and own[0].name == "add" and (sides[0].tensors & sides[1].tensors).isdisjoint(states)
    ):
        return algorithm, name
    common, terms = [x for x in factors if x is not own[0]], {x.name for x in reader.reduction.ranges}
    inside, outside = (
        [x for x in (*common, *_factors(sides[1])) if terms.isdisjoint(x.free) == side] for side in (False, True)
    )
    free = frozenset[str]().union(*(x.free for x in (*inside, *reader.reduction.expressions)))
    of_state = Stage(
        namer(f"{name}_carried"), reader.axes, F32, _product([*common, sides[0]]), reader.reduction, span=reader.span
    )
    rest = replace(
        of_state,
        name=namer(f"{name}_rest"),
        axes=tuple(x for x in reader.axes if x.name in free),
        body=_product(inside),
    )
    both = Op("add", (own_read(of_state), _product([own_read(rest), *outside])), F32)
    whole = replace(reader, body=labelled(both, reader.body.dtype), reduction=None)
    return with_new_stages(algorithm, [of_state, rest, whole]), of_state.name


def _state_and_reader(algorithm: Algorithm, name: str) -> tuple[Timeline, Stage, Stage]:
    """The one stage whose earlier steps are read, and a reader of it, both with all maps written in place."""
    reader = _with_maps(stage_named(name, algorithm.stages), algorithm, ())
    found = [cycle for cycle in cycles(algorithm.stages) if any(stage.name in reader.tensors for stage in cycle)]
    if len(found) != 1 or any(stage.name == name for stage in found[0]):
        raise Obstacle("it must read one recurrence, and be no part of it")
    line = timeline_of(algorithm, [stage.name for stage in found[0]])
    if simplify(line.count - 1) in map(length_of, reader.axes) and line.count not in map(length_of, reader.axes):
        line = without_first_step(line)
    if list(line.depths().values()) != [1] or not all(map(is_map, line.stages)):
        raise Obstacle("its recurrence must be one state that reads only its last step")
    (source,) = line.depths()
    stages, maps = {stage.name: stage for stage in line.algorithm.stages}, line.axes.keys() - {source}
    state, reader = (_with_maps(stages[x], line.algorithm, maps) for x in (source, name))
    if (state.rounded and state.dtype != state.dtype.carrier) or state.dtype.carrier != F32:
        raise Obstacle(f"{source} is not carried in f32")
    kept = replace(line.algorithm, stages=tuple(state if x.name == source else x for x in line.algorithm.stages))
    return replace(line, algorithm=kept, axes={source: line.axes[source]}), state, reader


def _with_maps(stage: Stage, algorithm: Algorithm, of_cycle: Collection[str]) -> Stage:
    """A stage with its guards spelt out, and with the maps that it reads in place. Of cycles, only these are."""
    cyclic = {x.name for cycle in cycles(algorithm.stages) for x in cycle} | carried_stages(algorithm)
    maps = {
        x.name: x
        for x in algorithm.stages
        if is_map(x) and not x.rounded and (x.name in of_cycle or x.name not in cyclic)
    }

    def in_place(read: Read) -> Expr:
        source = maps[read.tensor]
        return labelled(
            substitute(source.body, {x.name: at for x, at in zip(source.axes, read.args, strict=True)}), read.dtype
        )

    while not stage.tensors.isdisjoint(maps):
        stage = moved(stage, maps, algorithm, in_place)
        if sum(1 for _ in nodes(*stage.expressions)) > _MOST_NODES:
            raise Obstacle(f"{stage.name} is too long")
    fixed_terms = [x for x in stage.reduction.ranges if x in stage.reduction.hull] if stage.reduction else []
    return settled(with_plain_reads(stage, cyclic, algorithm), algorithm, [*stage.axes, *fixed_terms])


def _step_of(state: Stage, line: Timeline) -> tuple[Expr, Expr, Expr]:
    """The decay, the term and the start of a state."""
    axis = line.axes[state.name]
    before = own_read(state)
    before = before.with_args(
        with_item(before.args, line.position(state), simplify(line.index(line.index(Var(axis)) - 1)))
    )
    found = {node: start for node in nodes(state.body) for start in starts(node, state, line) if start.others is TRUE}
    values = {start.value for start in found.values()}
    is_uniform = len(values) == 1 and not _is_decided_by_first(_replaced(state.body, found), state, line)
    later = Range(axis, ZERO, simplify(line.count - 1)) if line.is_backward else Range(axis, ONE, line.count)
    step = _replaced(state.body, found) if is_uniform else settled(with_axis(state, later), line.algorithm).body
    if [read for read in reads(step) if read.tensor == state.name] != [before]:
        raise Obstacle(f"{state.name} must read only the same element of its last step")
    decay, term = linear_part(step, [state.name], F32, lambda _: Const(1, F32)), constant_part(step, [state.name])
    if decay is None or term is None:
        raise Obstacle(f"{state.name} takes nothing in")
    if is_uniform:
        return decay, term, convert(values.pop(), F32)
    first, general = (
        settled(with_indices(replace(state, body=x), {axis: line.index(ZERO)}), line.algorithm).body
        for x in (state.body, term)
    )
    if Counter(_factors(_without_zeros(first))) != Counter(_factors(general)):
        raise Obstacle(f"the first step of {state.name} is not like the others")
    return select(simplify(at_most(1, line.index(Var(axis)))), decay, Const(1, F32)), term, Const(0, F32)


def _replaced(body: Expr, found: dict[Expr, Start]) -> Expr:
    return rewrite(body, lambda node: found[node].read if node in found else node)


def _is_decided_by_first(step: Expr, state: Stage, line: Timeline) -> bool:
    """Whether a test of the time still stands between a step and the state that it reads."""
    choices = (x for x in nodes(step) if isinstance(x, Op) and x.name == "select" and state.name in x.tensors)
    tests = (test for choice in choices for test in conjuncts(choice.args[0]) if not test.tensors)
    return any(test.free <= {line.axes[state.name], *line.algorithm.dynamic} for test in tests)


def _without_zeros(expr: Expr) -> Expr:
    """A sum without its terms that have a factor of 0."""
    if isinstance(expr, Op) and expr.name == "add":
        kept = [x for x in expr.args if not any(isinstance(y, Const) and y.value == 0 for y in _factors(x))]
        return _without_zeros(kept[0]) if len(kept) == 1 else expr
    return expr


def _reading(reader: Stage, state: Stage, start: Expr, line: Timeline) -> tuple[Read, int, Expr]:
    """A reader's read of the state, by how many steps that is behind the reader's own, and its other factors."""
    own, others = ([x for x in _factors(reader.body) if (state.name in x.tensors) == side] for side in (True, False))
    if len(own) == 1 and isinstance(own[0], Read):
        return own[0], 0, _product(others)
    for axis in reader.axes if len(own) == 1 else ():
        both = replace(line, axes={**line.axes, reader.name: axis.name})
        for found in starts(own[0], reader, both):
            back = simplify(line.index(Var(axis.name)) - line.index(found.read.args[line.position(state)]))
            if back is ONE and found.others is TRUE and convert(found.value, F32) is start:
                return found.read, 1, _product(others)
    raise Obstacle(f"its term is not one element of {state.name} times other factors")


def _factors(expr: Expr) -> list[Expr]:
    """The factors of a product of floats, through conversions that change no value, and without those of 1."""
    match expr:
        case Op("mul", parts) if expr.dtype.carrier == F32:
            return [factor for part in parts for factor in _factors(part)]
        case Op("div", (a, b)):
            return [*_factors(a), Op("div", (Const(1, F32), b), F32)] if a is not Const(1, F32) else [expr]
        case Op("select", (_, a, b)) if a is b:
            return _factors(a)
        case Op("neg", (a,)) if expr.dtype.carrier == F32:
            return [Const(-1, F32), *_factors(a)]
        case Op("promote", (a,)) if a.dtype.carrier == expr.dtype.carrier:
            return _factors(a)
    return [] if isinstance(expr, Const) and expr.value == 1 else [expr]


def _masked_factors(term: Expr) -> list[Expr]:
    """The factors of a term that may be left out, each with that choice, so that none is NaN where it is."""
    match _factors(term):
        case [Op("select", (test, kept, Const(0)))]:
            return [select(test, factor, Const(0, factor.dtype)) for factor in _masked_factors(kept)]
        case [Op("select", (test, Const(0), kept))]:
            return [select(test, Const(0, factor.dtype), factor) for factor in _masked_factors(kept)]
        case factors:
            return factors


def _product(parts: list[Expr]) -> Expr:
    return product_of(parts, F32) if parts else Const(1, F32)


def _logarithm(decay: Expr) -> Expr:
    """The logarithm of a decay, which is exact where that is an exponential. It is NaN for a negative one."""
    match _factors(decay):
        case []:
            return Const(0, F32)
        case [Op("exp", (exponent,))]:
            return labelled(exponent, F32)
        case [Op("select", (test, a, b))]:
            return select(test, _logarithm(a), _logarithm(b))
        case [only]:
            return Op("log", (only,), F32)
        case [first, *others]:
            return Op("add", (_logarithm(first), _logarithm(_product(others))), F32)
    raise AssertionError
