"""Rewrites reductions to advance in one loop, though some read the results of others: the online softmax, in general.

Factors that do not vary with the term move to the finish, where the others are final. Exponentials are taken against
a running extreme, and their sums are repaired as it moves. Two stages are made for that, so that each is computed
once: `R.terms`, the extreme's masked terms, and `R.weights`, the exponentials.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from nautilus.lang.arith.simplify import Ranges, simplify
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.dtypes import BOOL, F16, F64, DType
from nautilus.lang.ir.expr import (
    FALSE,
    TRUE,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    conjuncts,
    equal,
    maximum,
    minimum,
    nodes,
    product,
    reads,
    replace_reads,
    select,
    substitute,
)
from nautilus.lang.ir.random import is_dropout
from nautilus.lang.sema.types import fold as folded
from nautilus.lang.sema.types import promote
from nautilus.schedule.names import fresh
from nautilus.schedule.placement import JointError
from nautilus.schedule.rewrite.computation import (
    TOTAL,
    Accumulation,
    Computation,
    Factor,
    extent_of,
    intervals_of,
    scaled_by,
)
from nautilus.schedule.rewrite.hoist import checked
from nautilus.schedule.rewrite.mask_bounds import holds_somewhere, negation
from nautilus.schedule.rewrite.online_exp import Separation, logarithm_of_base, separate, split_mask, split_scale
from nautilus.schedule.rewrite.polynomials import Polynomial, atom, constant, plus, spelt, times
from nautilus.schedule.rewrite.value_ranges import sums_safely

RUNNING, BEFORE = "running", "before"  # operations on a read of an extreme: its value now, and one iteration ago
_FARTHEST_OFFSET = 1e30  # no f32 overflows when this is added to it
_LARGEST_GAIN = 2**15  # a weight is at most 1, so no f16 overflows when it is multiplied by this


def roll(
    stages: Mapping[str, Computation], outer: str, online: Collection[str], on_chip: Collection[str], ranges: Ranges
) -> dict[str, Computation]:
    """The stages once the `online` reductions advance in a loop of the `outer` one."""
    group = _SharedLoop(
        dict(stages), outer, [name for name in stages if name in online or name == outer], on_chip, ranges
    )
    group.check_ranges()
    group.absorb_maps()
    shrinks = group.shrinks_weights()
    for name in group.members:
        stage = _Term(group, group.stages[name], shrinks).rewritten()
        group.stages[name] = stage if name == outer else replace(stage, rolled_into=outer)
    for name in sorted(group.absorbed.keys() - group.stages.keys()):
        raise group.refuse(f"{name} reads a result that is not final in the loop", f"inline {name}")
    return group.stages


def _reduction(stage: Computation) -> Accumulation:
    assert stage.reduction is not None
    return stage.reduction


@dataclass
class _SharedLoop:
    """The reductions that share one loop, and the stages that are made for them."""

    stages: dict[str, Computation]
    outer: str
    members: list[str]
    on_chip: Collection[str]
    ranges: Ranges
    absorbed: dict[str, Computation] = field(default_factory=dict)  # the user's own stages of weights
    origins: dict[Expr, Read] = field(default_factory=dict)  # for an exponential, the read of such a stage that it was
    weights: dict[object, str] = field(default_factory=dict)
    orders: dict[str, list[int]] = field(default_factory=dict)  # of a stage's axes, among the variables in its value

    def __post_init__(self) -> None:
        self.written = dict(self.stages)

    def refuse(self, reason: str, hint: str = "compute_at a loop outside the reduction takes two passes") -> JointError:
        online = ", ".join(name for name in self.members if name != self.outer)
        return JointError(f"{online} cannot advance in a loop of {self.outer}: {reason}", hint, self.members)

    def check_ranges(self) -> None:
        def ends(name: str) -> list[tuple[Expr, Expr]]:
            return [
                (self.ranges.simplify(r.lo), self.ranges.simplify(r.hi)) for r in _reduction(self.stages[name]).ranges
            ]

        for name in self.members:
            if ends(name) != ends(self.outer):
                raise self.refuse(f"{name} and {self.outer} do not reduce over the same range")
            if not all(end.free <= self.ranges.intervals.keys() for pair in ends(name) for end in pair):
                raise self.refuse(f"the range of {name} moves with its result", "write its bounds as an `if`")

    def absorb_maps(self) -> None:
        """Substitutes each map on the chip between two members. It may come back as the stage of weights."""
        needed = set(self.members)
        for name, stage in reversed(self.stages.items()):
            needed.update(*(expr.tensors for expr in stage.inner if name in needed))
        for name, stage in list(self.stages.items()):
            if name in self.members or (name in needed and name in self.on_chip and not stage.reduction):
                stage = self.stages[name] = replace(stage, value=replace_reads(stage.value, self._absorbed))
                if name not in self.members and not stage.value.tensors.isdisjoint(self.members):
                    self.absorbed[name] = self.stages.pop(name)
        for name, stage in self.stages.items():
            for lost in sorted(self.absorbed.keys() & {tensor for expr in stage.inner for tensor in expr.tensors}):
                raise self.refuse(f"{name} reads {lost}, which is not final in the loop", f"inline {lost}")

    def _absorbed(self, read: Read) -> Expr:
        stage = self.absorbed.get(read.tensor)
        if stage is None:
            return read
        value = self.ranges.simplify(
            substitute(stage.value, dict(zip((x.name for x in stage.axes), read.args, strict=True)))
        )
        self.origins.update({node: read for node in nodes(value) if logarithm_of_base(node)})
        return value

    def add(
        self,
        serves: str,
        role: str,
        axes: Collection[Range],
        value: Expr,
        like: Computation,
        reduction: Accumulation | None = None,
    ) -> str:
        """Makes a stage for one of the user's, and returns its name. With no `role`, it is the user's stage itself."""
        name = fresh(f"{serves}.{role}" if role else serves, self.stages)
        self.stages[name] = Computation(
            name,
            tuple(axes),
            value.dtype.carrier,
            value,
            reduction,
            like.span,
            self.outer,
            made_for=serves if role else "",
        )
        return name

    @cached_property
    def is_narrow(self) -> bool:
        """Whether some term comes from 16 bits or fewer. Weights that are subnormal in f32 may then be taken for 0."""
        terms = nodes(*(self.written[name].value for name in self.members))
        return any(node.dtype.is_float and node.dtype.bytes <= F16.bytes for node in terms)

    def shrinks_weights(self) -> bool:
        """Whether weights are divided by the number of terms, so that no weighted sum overflows before it is scaled.

        That is needless where they multiply nothing. And beside f16 they may be rounded to it, which lacks the range.
        """
        terms = [self.stages[name].value for name in self.members if _reduction(self.stages[name]).combine == "add"]
        outside = nodes(*terms, enter=lambda node: node.dtype.is_float and not logarithm_of_base(node))
        multiplies = any(isinstance(node, Op) and node.name in ("mul", "div") for node in outside)
        return multiplies and all(node.dtype != F16 for node in nodes(*terms))

    def split_off_terms(self, name: str) -> float:
        """Moves the masked terms of an extreme into the stage `R.terms`. Returns the scale taken out of them."""
        stage, reduction = self.written[name], _reduction(self.written[name])
        mask, core = _split_term(stage)
        bare, scale = split_scale(core)
        if f"{name}.terms" not in self.stages:
            mask = all_of([reduction.where, mask])
            terms = self.add(name, "terms", stage.indices, select(mask, bare, Const(_worst(stage), bare.dtype)), stage)
            total = Var(TOTAL, stage.value.dtype)
            finish = substitute(reduction.finish, {TOTAL: _with_operand(core, bare, total)})
            read = Read(terms, tuple(Var(index.name) for index in stage.indices), bare.dtype)
            reduction = replace(reduction, where=TRUE, support=mask, finish=finish, is_running=True)
            self.stages[name] = replace(self.stages[name], value=read, reduction=reduction)
        return scale


def _with_operand(expr: Expr, old: Expr, new: Expr) -> Expr:
    return new if expr is old else expr.with_args(tuple(_with_operand(arg, old, new) for arg in expr.args))


def _worst(extreme: Computation) -> float:
    """The identity of a maximum or a minimum."""
    return -math.inf if _reduction(extreme).combine == "max" else math.inf


def _split_term(extreme: Computation) -> tuple[Expr, Expr]:
    return split_mask(extreme.value, _worst(extreme))


class _Term:
    """Rewrites one member's term so that it needs no final result of the others."""

    def __init__(self, group: _SharedLoop, stage: Computation, shrinks: bool) -> None:
        self.shrinks = shrinks
        self.group, self.stage, self.reduction, self.dtype = group, stage, _reduction(stage), stage.value.dtype
        self.indices = {r.name for r in self.reduction.ranges}
        self.total: Expr = Var(TOTAL, self.dtype)
        self.rescale: Expr | None = None
        self.support = self.reduction.support
        self.moved: list[Factor] = []  # from the term to the finish
        self.shrinkage: list[Factor] = []  # what undoes the shrinking of its weights, last of all

    def _reads_members(self, expr: Expr) -> bool:
        return not expr.tensors.isdisjoint(self.group.members)

    def _is_fixed(self, expr: Expr) -> bool:
        return expr.free.isdisjoint(self.indices) and all(
            name in self.group.members or name not in self.group.on_chip for name in expr.tensors
        )

    def _refuse(self, expr: Expr) -> JointError:
        other = min(expr.tensors & {*self.group.members})
        return self.group.refuse(f"the terms of {self.stage.name} cannot be repaired as {other} moves")

    def rewritten(self) -> Computation:
        value, reduction = self.stage.value, self.reduction
        if self._reads_members(reduction.where) or (self._reads_members(value) and not self.dtype.is_float):
            raise self._refuse(reduction.where if self._reads_members(reduction.where) else value)
        if not self._reads_members(value):
            return self.stage
        rest = self._of_product(value, TRUE, "mul") if reduction.combine == "add" else self._of_extreme(value)
        if rest.dtype != self.dtype:
            is_product = isinstance(rest, Op) and rest.name == "mul"
            rest = Op("mul", rest.args, self.dtype) if is_product else Op("promote", (rest,), self.dtype)
        if reduction.combine == "add" and not self.shrinkage and not sums_safely(rest, self.group.stages):
            reduction = checked(reduction, self.moved, fits=False)
        finish = substitute(reduction.finish, {TOTAL: scaled_by(self.total, self.shrinkage)})
        reduction = replace(reduction, finish=finish, rescale=self.rescale, support=self.support)
        return replace(self.stage, value=rest, reduction=reduction)

    def _of_extreme(self, expr: Expr) -> Expr:
        """Moves fixed summands out of an extreme, as max(a + c) is max(a) + c. Returns what stays in the loop."""
        match expr:
            case Op("add" | "sub" as name, (a, b)) if self.reduction.combine in ("min", "max"):
                a, b = (b, a) if name == "add" and self._is_fixed(a) else (a, b)
                if self._is_fixed(b):
                    rest = self._of_extreme(a) if self._reads_members(a) else a
                    self.total = Op(name, (self.total, select(self._is_kept(TRUE), b, Const(0, b.dtype))), self.dtype)
                    return rest
        raise self._refuse(expr)

    def _of_product(self, expr: Expr, within: Expr, action: str) -> Expr:
        """Moves what it can of a factor to the finish, and returns what stays in the loop.

        `action` is mul for a factor and div for a divisor. It counts only where `within` holds.
        """
        one = Const(1, expr.dtype)
        if not self._reads_members(expr):
            return expr
        if self._is_fixed(expr):
            self._hoist(expr, within, action)
            return one
        match expr:
            case Op("mul" | "div" as name, (a, b)):
                a = self._of_product(a, within, action)
                b = self._of_product(b, within, "mul" if name == action else "div")
                return a if _is_one(b) else b if _is_one(a) and name == "mul" else expr.with_args((a, b))
            case Op("neg", (a,)):
                self._hoist(Const(-1, expr.dtype), within, "mul")
                return self._of_product(a, within, action)
            case Op("promote" | "cast", (a,)) if a.dtype.carrier == expr.dtype.carrier and expr.dtype.bytes > 1:
                rest = self._of_product(a, within, action)
                if expr.name == "promote" or expr.dtype == expr.dtype.carrier or self._is_weights(rest):
                    return rest
                if self._is_weights_with_dropout(rest):
                    return expr.with_args((rest,))
            case Op("select", _) if action == "mul" and (chosen := self._of_choice(expr, within)):
                return chosen
            case _ if action == "mul" and (unit := logarithm_of_base(expr)):
                return self._of_exponential(expr, within, unit)
        raise self._refuse(expr)

    def _of_choice(self, expr: Expr, within: Expr) -> Expr | None:
        """What stays in the loop of a choice between a factor and 0; None for any other choice."""
        match expr.args:
            case (mask, Const(0.0) as zero, factor):
                mask = negation(mask)
            case (mask, factor, Const(0.0) as zero):
                pass
            case _:
                return None
        if self._reads_members(mask):
            return None
        if is_dropout(mask):  # it hides no NaN on purpose, so the weights can be those of the total
            return select(mask, self._of_product(factor, within, "mul"), zero)
        rest = self._of_product(factor, all_of([within, mask]), "mul")
        return rest if self._is_weights(rest) else select(mask, rest, zero)

    def _of_exponential(self, expr: Expr, within: Expr, unit: float) -> Expr:
        for read in reads(exponent := expr.args[-1]):
            if found := self._separated(read, exponent, within):
                return self._weights(expr, read, *found, within, unit)
        raise self._refuse(expr)

    def _is_weights(self, expr: Expr) -> bool:
        return isinstance(expr, Read) and expr.tensor in self.group.weights.values()

    def _is_weights_with_dropout(self, expr: Expr) -> bool:
        """Whether it is the weights times 0 or a constant, and so stays within the range of any 16-bit float."""
        match expr:
            case Op("mul", (a, b)) if self._is_weights(a) or self._is_weights(b):
                match b if self._is_weights(a) else a:
                    case Op("select", (_, Const(first), Const(second))) | Op(
                        "cast" | "promote", (Op("select", (_, Const(first), Const(second))),)
                    ):
                        return all(x == 0 or 1 <= abs(x) <= _LARGEST_GAIN for x in (first, second))
        return False

    def _hoist(self, factor: Expr, within: Expr, action: str) -> None:
        """Moves a factor to the finish. With no term kept, the sum stays 0 whatever the factor is."""
        kept = select(self._is_kept(within), factor, Const(1, factor.dtype))
        self.total = Op(action, (self.total, kept), self.dtype)
        self.moved.append((action, kept))

    def _is_kept(self, within: Expr) -> Expr:
        """Whether any term counts: from the bounds if they can tell, else from one more reduction in the loop."""
        group, condition = self.group, all_of([self.reduction.where, within])
        found: Expr | None = condition
        for index in reversed(self.reduction.ranges):
            found = found and holds_somewhere(found, index.name, index.lo, index.hi)
        if found and found.tensors.isdisjoint(group.on_chip):
            return (group.ranges | intervals_of(self.stage.axes, group.ranges)).simplify(found)
        own = [axis for axis in self.stage.axes if axis.name in condition.free]
        reduction = Accumulation("or", FALSE, self.reduction.ranges, TRUE, Var(TOTAL, BOOL), {}, support=condition)
        key = self.stage.name, condition
        if key not in group.weights:
            group.weights[key] = group.add(self.stage.name, "kept", own, condition, self.stage, reduction)
        return Read(group.weights[key], tuple(Var(axis.name) for axis in own), BOOL)

    def _separated(self, read: Read, exponent: Expr, within: Expr) -> tuple[Separation, Expr, bool] | None:
        """Separates an exponent around the extreme that `read` reads, if it can be.

        Returns the separation, the mask of the weights, and whether the extreme has exactly that mask.
        """
        extreme = self.group.written.get(read.tensor) if read.tensor in self.group.members else None
        if extreme is None or _reduction(extreme).combine not in ("min", "max") or not self._is_fixed(read):
            return None
        if self._reads_members(extreme.value) or extreme.storage != exponent.dtype.carrier:
            return None
        here = dict(zip((x.name for x in extreme.indices), self._subscripts(read), strict=True))

        def moved(expr: Expr) -> Expr:
            return self.group.ranges.simplify(substitute(expr, here))

        # Unless the slope's sign is known, a mask that is spelt with infinities must stay inside the exponent.
        spellings = (split_mask(exponent, -math.inf), _split_term(extreme)), ((TRUE, exponent), (TRUE, extreme.value))
        for (hidden, core), (its_hidden, its_core) in spellings:
            mask = self.group.ranges.simplify(all_of([self.reduction.where, within, hidden]))
            own, its = set(conjuncts(mask)), set(conjuncts(moved(all_of([_reduction(extreme).where, its_hidden]))))
            found = separate(core, moved(its_core), read, self.indices)
            if found and its <= own:
                slope, rest = (spelt(part, exponent.dtype) for part in (found.slope, found.rest))
                if not self._reads_members(slope) and self._is_fixed(slope) and self._is_fixed(rest):
                    return found, mask, its == own
        return None

    def _subscripts(self, read: Read) -> tuple[Expr, ...]:
        return (*read.args, *(Var(index.name) for index in self.reduction.ranges))

    def _weights(
        self, written: Expr, read: Read, found: Separation, mask: Expr, is_masked: bool, within: Expr, unit: float
    ) -> Expr:
        """Replaces an exponential against an extreme by one against its running value, and notes the repair."""
        group, dtype, extreme = self.group, written.dtype, self.group.written[read.tensor]
        slope = _finite(times(found.slope, constant(unit * group.split_off_terms(read.tensor))), dtype)
        worst, one, zero = (Const(number, read.dtype) for number in (_worst(extreme), 1, 0))
        running, before = (Op(name, (read,), read.dtype) for name in (RUNNING, BEFORE))

        term = Read(f"{read.tensor}.terms", self._subscripts(read), read.dtype)
        origin = select(equal(running, worst), zero, running)
        offset = _offset(self.reduction, slope, dtype) if self.shrinks else None
        exponential = partial(_exponential, slope=slope, dtype=dtype, is_fast=group.is_narrow and dtype != F64)

        def beyond(extreme: Expr) -> Expr:
            return Op("add", (extreme, offset), extreme.dtype) if offset else extreme

        if offset:
            undoing = exponential(beyond(origin), origin)
            self.shrinkage.append(("mul", select(self._is_kept(within), undoing, Const(1, dtype))))
        value = exponential(term, beyond(origin))
        vanishes = is_masked and isinstance(slope, Const) and slope.value * worst.value < 0
        stands = Op("or", (equal(before, worst), equal(before, running)), BOOL)
        rescale = select(stands, one, exponential(beyond(before), beyond(running)))
        self.rescale = Op("mul", (self.rescale, rescale), dtype) if self.rescale else rescale
        self.support = all_of([self.support, mask])
        if not is_masked:  # a NaN among the extreme's other terms reaches the repair, even of a sum that has none
            self.total = select(self._is_kept(within), self.total, Const(0, self.dtype))

        rest = spelt(times(found.rest, constant(unit)), dtype)
        if found.rest:
            self._hoist(Op("exp", (rest,), dtype), within, "mul")
        # If every term is infinite, the exponent as written may be inf - inf.
        is_undefined = equal(read, worst)
        if any(read.tensor in factor.tensors for monomial in found.rest for factor, _ in monomial):
            own = times(found.slope, atom(read))
            apart = Op("add", (spelt(own, dtype), spelt(plus(found.rest, own, -1), dtype)), dtype)
            is_undefined = all_of([is_undefined, Op("isnan", (apart,), BOOL)])
        self._hoist(select(is_undefined, Const(math.nan, dtype), one), within, "mul")
        return self._stage_of(value if vanishes else select(mask, value, Const(0, dtype)), mask, written, read.tensor)

    def _stage_of(self, value: Expr, mask: Expr, written: Expr, extreme: str) -> Read:
        """A read of the stage that holds these weights. Members whose weights differ only in names share one."""
        group, own = self.group, {index.name: index for index in self.stage.indices}
        names = [node.name for node in nodes(value, mask) if isinstance(node, Var) and node.name in own]
        axes, name, role = [own[index] for index in own if index in names], extreme, "weights"
        origin = group.origins.get(written)
        if origin and set(origin.args) == set(map(Var, names)) and len(origin.args) == len(names):
            axes, name, role = [own[min(arg.free)] for arg in origin.args], origin.tensor, ""
        numbered = {index: Var(f".{at}") for at, index in enumerate(names)}
        spans = tuple((own[index].lo, extent_of(own[index])) for index in names)
        key = *(group.ranges.simplify(substitute(expr, numbered)) for expr in (value, mask)), spans
        if key not in group.weights:
            theirs = group.absorbed[name].axes if not role and name in group.absorbed else axes
            renamed = {mine.name: Var(axis.name) for mine, axis in zip(axes, theirs, strict=True)}
            axes = [replace(mine, name=axis.name) for mine, axis in zip(axes, theirs, strict=True)]
            name = group.weights[key] = group.add(name, role, axes, substitute(value, renamed), self.stage)
            group.stages[name] = replace(group.stages[name], zero_unless=substitute(mask, renamed), is_weights=True)
            group.orders[name] = [names.index(index) for index in renamed]
        name = group.weights[key]
        return Read(name, tuple(Var(names[at]) for at in group.orders[name]), value.dtype)


def _is_one(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value == 1


def _finite(slope: Polynomial, dtype: DType) -> Expr:
    """Spells a slope. One with a divisor, such as a temperature, is capped, so that 0 times it stays 0."""
    value, zero = spelt(slope, dtype), Const(0, dtype)
    divisors = sorted({factor for monomial in slope for factor, power in monomial if power < 0}, key=repr)
    if not divisors:
        return value
    most = float(np.finfo(dtype.carrier.numpy).max) / 2  # which leaves room for a change of base
    capped = maximum(minimum(value, Const(most, dtype)), Const(-most, dtype))
    return select(all_of(Op("ne", (divisor, zero), BOOL) for divisor in divisors), capped, value)


def _offset(reduction: Accumulation, slope: Expr, dtype: DType) -> Expr:
    """How far beyond the extreme the weights are taken from, so that they shrink by at least the number of terms.

    That is by a power of two, which keeps the largest weight exact. It costs nothing for each term, and what rounding
    makes of the offset is undone with it.
    """
    count = promote(simplify(maximum(product(map(extent_of, reduction.ranges)), 1)), dtype)
    bits = folded("ceil", (folded("log2", (count,), dtype),), dtype)
    offset = folded("div", (folded("mul", (bits, Const(math.log(2), dtype)), dtype), slope), dtype)
    is_finite = folded("lt", (folded("abs", (offset,), dtype), Const(_FARTHEST_OFFSET, dtype)), BOOL)
    return select(is_finite, offset, Const(0, dtype))


def _exponential(x: Expr, r: Expr, slope: Expr, dtype: DType, is_fast: bool) -> Expr:
    """exp((x - r) * slope). The difference is taken first, so that it is exact for the extreme term, however large."""
    difference = Op("sub", (x, r), dtype)
    if not is_fast:
        return Op("exp", (difference if _is_one(slope) else Op("mul", (difference, slope), dtype),), dtype)
    bits = Const(1 / math.log(2), dtype)
    slope = Const(slope.value * bits.value, dtype) if isinstance(slope, Const) else Op("mul", (slope, bits), dtype)
    return Op("fast_exp2", (Op("mul", (difference, slope), dtype),), dtype)
