"""`chunk`: runs a recurrence of outer products (see outer_products.py) as matmuls, a chunk of steps at a time.

With `Sum[i]` the sum of the logarithms of the decays up to step i of a chunk, and `Total` that of the whole chunk:

    Score[i, j] = sum(query[i, d] * key[j, d] for d)
    Result[i, e] = sum(Score[i, j] * exp(Sum[i] - Sum[j]) * value[j, e] for j <= i)
                   + exp(Sum[i]) * sum(query[i, d] * Before[d, e] for d)
    State[d, e] = exp(Total) * Before[d, e] + sum(key[j, d] * exp(Total - Sum[j]) * value[j, e] for j)

Each exponential is a decay from an earlier step to a later one, so none overflows. But a decay for each channel cannot
wait until after a product. It goes into both operands, as `exp(Sum[i] - Middle)` and `exp(Middle - Sum[j])`, of which
one grows. Where that is too much, or a decay is negative, a result is not finite, and a fallback takes single steps.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from nautilus.lang.arith.simplify import Ranges, ceil_div, simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage, Tensor
from nautilus.lang.ir.dtypes import BF16, F16, F32, F64, DType
from nautilus.lang.ir.expr import (
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    as_int,
    at_most,
    equal,
    less,
    reads,
    select,
    substitute,
)
from nautilus.lang.ir.graphs import reachable
from nautilus.lang.sema.drafts import inlined
from nautilus.lang.sema.operators import labelled
from nautilus.schedule.names import fresh
from nautilus.schedule.recurrences.carry import carried
from nautilus.schedule.recurrences.editing import (
    Namer,
    moved,
    own_read,
    settled,
    with_indices,
    with_new_stages,
)
from nautilus.schedule.recurrences.forms import carried_stages
from nautilus.schedule.recurrences.outer_products import OuterProducts, outer_products
from nautilus.schedule.rewrite.computation import convert
from nautilus.schedule.rewrite.tables import CheckedMap, KernelStage, is_map, over, span_of

_LEAST_LOG = -180.0  # its exponential is 0 in f32, even times the largest number. A sum of -inf would give NaN
_MOST_GROWTH = 64.0  # a logarithm; operands that are scaled up and down by so much are still far from both limits
_PIECES = 3  # of bf16, that add up to an f32


def chunked(algorithm: Algorithm, reader: str, length: int) -> Algorithm:
    """Gives a reader of such a recurrence a kernel that carries the state from one chunk of steps to the next."""
    return _Chunks(outer_products(algorithm, reader), length).algorithm()


def operand_type(found: OuterProducts) -> DType:
    """The type to which operands may be rounded: that of the inputs, if every output that shows it is as narrow."""
    algorithm = found.line.algorithm
    graph = {stage.name: stage.tensors for stage in algorithm.stages}
    shown = (x.dtype for x in algorithm.outputs if found.reader.name in reachable(graph, [x.name]))
    is_scaled = not found.log_decay.free.isdisjoint((found.inner.name, found.outer.name))  # beyond the range of f16
    is_narrow = all(dtype.is_float and dtype.bytes <= F16.bytes for dtype in shown)
    for narrow in ((BF16,) if is_scaled else (BF16, F16)) if is_narrow else ():
        if all(any(read.dtype == narrow for read in reads(side)) for side in (found.query, found.key, found.value)):
            return narrow
    return F32


def _exp(exponent: Expr) -> Expr:
    return Op("exp", (convert(exponent, F32),), F32)


def _minus(a: Expr, b: Expr) -> Expr:
    dtype = F64 if F64 in (a.dtype, b.dtype) else F32
    return Op("sub", (convert(a, dtype), convert(b, dtype)), dtype)


def _times(*factors: Expr | None) -> Expr:
    return reduce(lambda a, b: Op("mul", (a, b), F32), filter(None, factors))


class _Chunks:
    def __init__(self, found: OuterProducts, length: int) -> None:
        self.found, self.length, self.line, self.old = found, length, found.line, found.line.algorithm
        self.namer, self.made, self.members = Namer(self.old), list[Stage](), list[str]()
        taken = [*self.old.dynamic, *(x.name for x in self.old.scalars), *(x.name for x in found.reader.indices)]
        self.i, self.j, self.piece = (
            span_of(fresh(x, taken), n) for x, n in (("i", length), ("j", length), ("p", _PIECES))
        )
        self.count = ceil_div(found.time.hi, length)
        self.chunks = Range(found.time.name, ZERO, Const(2) if as_int(self.count) == 1 else self.count)  # for a cycle
        self.batch = [axis for axis in found.reader.axes if axis not in (found.time, found.outer)]
        self.channel = next((x for x in (found.inner, found.outer) if x.name in found.log_decay.free), None)
        self.narrow = operand_type(found)
        is_wide = self._has_wide_last_state()  # then operands go in pieces, for which f16 lacks the range
        self.wants_last = self._wants_last_state() and not (is_wide and self.narrow == F16)
        self.is_exact = self.narrow == BF16 and self.wants_last and is_wide
        # After many decays of 0, a difference of two sums in f32 would have only three digits.
        self.of_sums = F32 if self.narrow == BF16 and not self.is_exact else F64

    def _wants_last_state(self) -> bool:
        """Whether other stages read the state only after its last step, and could find that in the last chunk's."""
        line = replace(self.line, algorithm=with_new_stages(self.old, [replace(self.found.reader, body=Const(0, F32))]))
        last = line.index(line.count - 1)
        found = self.found
        ranges: dict[Expr, tuple[Expr, Expr]] = {Var(x.name): (x.lo, x.hi) for x in found.reader.indices}
        has_each_index_once = len(found.subscripts) == len(ranges) and ranges.keys() == {*found.subscripts}
        pairs = zip(found.subscripts, found.state.axes, strict=True)
        if not has_each_index_once or any(ranges[at] != (axis.lo, axis.hi) for at, axis in pairs) or not line.stages:
            return False
        return line.needed_outside(found.state) == (simplify(last), simplify(last + 1))

    def _has_wide_last_state(self) -> bool:
        graph = {x.name: x.tensors for x in self.old.stages if x.name != self.found.reader.name}
        return any(
            x.dtype.bytes > F16.bytes and self.found.state.name in reachable(graph, [x.name]) for x in self.old.outputs
        )

    # New stages.

    def _stage(self, role: str, axes: Sequence[Range], body: Expr, *terms: Range, kind: type[Stage] = Stage) -> Stage:
        """A stage with these axes for each chunk, and for each point of the batch."""
        name, reduction = self.namer(f"{self.found.reader.name}_{role}"), over("sum", *terms) if terms else None
        stage = kind(name, (*self.batch, self.chunks, *axes), body.dtype, body, reduction, span=self.found.reader.span)
        self.made.append(settled(stage, self.old))
        return self.made[-1]

    def _member(self, role: str, axes: Sequence[Range], body: Expr, *terms: Range, kind: type[Stage] = Stage) -> Read:
        stage = self._stage(role, axes, body, *terms, kind=kind)
        self.members.append(stage.name)
        return own_read(stage)

    def _product(self, role: str, axes: Sequence[Range], left: Expr, right: Expr, *terms: Range) -> Expr:
        term = Op("mul", (labelled(left, self.narrow), labelled(right, self.narrow)), self.narrow)
        return self._member(role, axes, term, *terms)

    def _at(self, expr: Expr, position: Range) -> Expr:
        """An expression of the steps at a position in the chunk; 0 after the last step."""
        time = Var(self.chunks.name) * self.length + Var(position.name)
        return select(less(time, self.found.time.hi), substitute(expr, {self.chunks.name: time}), Const(0, expr.dtype))

    def _order(self, position: Expr) -> Expr:
        """How many steps of the chunk come before a position; and the other way round."""
        return simplify(Const(self.length - 1) - position if self.line.is_backward else position)

    def _sums(self) -> Read:
        """The running sums of the logarithms, which are a recurrence of their own."""
        name, i = self.namer(f"{self.found.reader.name}_decays"), Var(self.i.name)
        axes = (*self.batch, self.chunks, self.i, *filter(None, [self.channel]))
        own = Read(name, tuple(Var(axis.name) for axis in axes), self.of_sums)
        body = Op("add", (self._sum_before(own, i), convert(self._logarithm(self.i), own.dtype)), own.dtype)
        self.made.append(settled(Stage(name, axes, own.dtype, body, span=self.found.reader.span), self.old))
        return own

    def _logarithm(self, position: Range) -> Expr:
        return self._at(Op("max", (self.found.log_decay, Const(_LEAST_LOG, F32)), F32), position)

    def _sum_at(self, sums: Expr, position: Expr) -> Expr:
        return simplify(substitute(sums, {self.i.name: position}))

    def _sum_before(self, sums: Expr, position: Expr) -> Expr:
        order = self._order(position)
        return select(at_most(1, order), self._sum_at(sums, self._order(order - 1)), Const(0, sums.dtype))

    def _sum_of_half(self, role: str, is_first: bool) -> Expr:
        """The sum of the logarithms of half a chunk, from a kernel of its own, so that no running sum is stored."""
        assert self.channel is not None
        cut = self.length - self.length // 2 if self.line.is_backward else self.length // 2
        lo, hi = (0, cut) if is_first != self.line.is_backward else (cut, self.length)
        terms = Range(self.j.name, Const(lo), Const(hi))
        return own_read(self._stage(role, [self.channel], self._logarithm(self.j), terms, kind=KernelStage))

    def _scaled(self, role: str, operand: Expr, exponent: Expr, position: Range) -> Expr:
        """An operand times an exponential, from a kernel of its own. It is NaN where that is too large or too small."""
        assert self.channel is not None
        is_moderate = at_most(Op("abs", (convert(exponent, F32),), F32), Const(_MOST_GROWTH, F32))
        body = select(is_moderate, _times(self._at(operand, self.i), _exp(exponent)), Const(math.nan, F32))
        stage = self._stage(role, [self.i, self.channel], body, kind=KernelStage)
        if self.narrow == BF16:
            self.made[-1] = stage = replace(stage, dtype=BF16, rounded=True)
        return substitute(own_read(stage), {self.i.name: Var(position.name)})

    def _in_pieces(self, value: Expr) -> Expr:
        rest = [value]
        for _ in range(_PIECES - 1):
            rest.append(_minus(rest[-1], Op("cast", (rest[-1],), BF16)))
        return reduce(lambda found, n: select(equal(Var(self.piece.name), n), rest[n], found), range(1, _PIECES), value)

    def _result_and_state(self) -> tuple[Read, Read]:
        found, i, j, d, e = self.found, self.i, self.j, self.found.inner, self.found.outer
        sums, step = self._sums(), -1 if self.line.is_backward else 1
        at_i = self._sum_before(sums, Var(i.name)) if found.lag else sums
        at_j, total = self._sum_at(sums, Var(j.name)), self._sum_at(sums, self._order(Const(self.length - 1)))
        query, key, value = self._at(found.query, i), self._at(found.key, j), self._at(found.value, j)
        state = Read(
            self.namer(f"{found.reader.name}_state"), tuple(Var(x.name) for x in (*self.batch, self.chunks, d, e)), F32
        )
        earlier = Var(self.chunks.name) - step
        is_later = less(earlier, self.chunks.hi) if self.line.is_backward else at_most(0, earlier)
        before = select(is_later, substitute(state, {self.chunks.name: earlier}), found.start)

        # The decay from step j to the end of the chunk goes with the operand along whose axis it varies.
        to_end = _times(key if self.channel == d else value, _exp(_minus(total, at_j)))
        to_end = self._in_pieces(to_end) if self.is_exact else to_end
        last_key, last_value = (to_end, value) if self.channel == d else (key, to_end)
        on = {"score": _exp(_minus(at_i, at_j)), "far": _exp(at_i), "kept": _exp(total)}  # factors, by their place
        if self.channel:
            middle = self._sum_of_half("middle", True)
            on = {"before": _exp(middle), "kept": on["kept"]}
            if self.channel == d:
                query = self._scaled("query", found.query, _minus(at_i, middle), i)
                key = self._scaled("key", found.key, _minus(middle, sums), j)
            else:
                value, on["result"] = (
                    self._scaled("value", found.value, _minus(middle, sums), j),
                    _exp(_minus(at_i, middle)),
                )
            if not self.is_exact:
                rest = self._sum_of_half("rest", False)
                last_key, last_value, on["kept"], on["state"] = key, value, _exp(middle), _exp(rest)

        # In this order, `near` and `added` can each start from what they are added to.
        far = self._product("far", [i, e], query, _times(before, on.get("before")), d)
        score = self._product("score", [i, j], query, key, d)
        is_seen = at_most(self._order(Var(j.name)) + found.lag, self._order(Var(i.name)))
        near = self._product("near", [i, e], select(is_seen, _times(score, on.get("score")), Const(0, F32)), value, j)
        both = Op("add", (near, _times(far, on.get("far"))), F32)
        result = self._member("chunks", [i, e], _times(both, on.get("result")), kind=CheckedMap)
        added = self._product("added", [d, e], last_key, last_value, *((self.piece, j) if self.is_exact else (j,)))
        body = _times(Op("add", (_times(before, on["kept"]), added), F32), on.get("state"))
        kind = CheckedMap if self.wants_last else Stage
        self.made.append(
            settled(kind(state.tensor, (*self.batch, self.chunks, d, e), F32, body, span=found.state.span), self.old)
        )
        self.members.append(state.tensor)
        return result, state

    # The kernel.

    def algorithm(self) -> Algorithm:
        found, time = self.found, Var(self.found.time.name)
        result, state = self._result_and_state()
        quotients = {time.name: time // self.length, self.i.name: time % self.length}
        reader = replace(
            found.reader, body=labelled(substitute(result, quotients), found.reader.body.dtype), reduction=None
        )
        algorithm = with_new_stages(self.old, [*self.made, reader, *self._readers_of_last(state)])
        root, axis = _last_in_place(reader, time.name, algorithm)

        # While it is carried, the root has an axis of chunks and one within them, like the members.
        within = span_of(fresh("within", [x.name for x in root.axes]), self.length)
        by_chunk = with_indices(root, {axis: Var(axis) * self.length + Var(within.name)})
        axes = (*(replace(self.chunks, name=axis) if x.name == axis else x for x in root.axes), within)
        view = replace(settled(replace(by_chunk, axes=axes), algorithm), name=self.namer(f"{root.name}_view"))
        view = view.mapped((Ranges() | {within.name: (0, self.length - 1)}).simplify)
        outputs = (*algorithm.outputs, Tensor(view.name, view.dtype, tuple(x.hi for x in axes)))
        hidden = replace(root, body=Const(0, root.body.dtype))
        cut = carried(with_new_stages(replace(algorithm, outputs=outputs), [view, hidden]), view.name, self.members)
        *others, carry = cut.carries
        dependences = tuple(pair for pair in carry.dependences if pair[0] != within.name)
        stored = carry.stored - {view.name} | {root.name}
        follows = tuple((x, tuple("" if axis == within.name else axis for axis in own)) for x, own in carry.follows)
        carry = replace(
            carry, root=root.name, span=self.length, follows=follows, dependences=dependences, stored=stored
        )
        stages = sorted(cut.stages, key=lambda x: self.members.index(x.name) if x.name in self.members else -1)
        return with_new_stages(
            replace(cut, stages=tuple(stages), outputs=algorithm.outputs, carries=(*others, carry)), [root]
        )

    def _readers_of_last(self, state: Read) -> list[Stage]:
        found, last = self.found, ZERO if self.line.is_backward else simplify(self.count - 1)

        def from_chunks(read: Read) -> Expr:
            places = {min(own.free): at for own, at in zip(found.subscripts, read.args, strict=True)}
            return labelled(substitute(state, places | {self.chunks.name: last}), read.dtype)

        others = (x for x in self.line.others if x.name != found.reader.name) if self.wants_last else ()
        return [moved(stage, [found.state.name], self.old, from_chunks) for stage in others]


def _last_in_place(stage: Stage, axis: str, algorithm: Algorithm) -> tuple[Stage, str]:
    """The last of a chain of maps that each read only the one before, at their own axes; with its name for an axis.

    The others are written in it, so that they need no memory.
    """
    graph = {other.name: other.tensors for other in algorithm.stages}
    while not stage.rounded and len(readers := [x for x in algorithm.stages if stage.name in x.tensors]) == 1:
        (reader,) = readers
        own = [read for read in reads(*reader.expressions) if read.tensor == stage.name]
        is_in_place = len(own) == 1 and own[0].args == own_read(reader).args and stage.shape is None
        is_alike = [(x.lo, x.hi) for x in reader.axes] == [(x.lo, x.hi) for x in stage.axes]
        has_later_sources = any(
            not stage.tensors.isdisjoint(reachable(graph, [x])) for x in reader.tensors - {stage.name}
        )
        if (
            not (is_map(reader) and is_in_place and is_alike)
            or has_later_sources
            or reader.name in carried_stages(algorithm)
            or reader.name in reachable(graph, reader.tensors)
        ):
            break
        names = [x.name for x in stage.axes]
        body, axis = inlined(reader.body, stage.name, names, stage.body), reader.axes[names.index(axis)].name
        stage = replace(reader, body=body)
    return stage, axis
