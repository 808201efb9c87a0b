"""Derives the backward algorithm of a forward one."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from nautilus.errors import ProgramError
from nautilus.lang.arith.inversion import readers
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.autodiff.chain_rule import Adjoint, Conditions, adjoints, either, somewhere
from nautilus.lang.autodiff.factors import has_the_same_terms, normalizers, with_normalizers_shown
from nautilus.lang.autodiff.ranks import picked_term
from nautilus.lang.autodiff.regions import with_whole_products, without_sparse_maps
from nautilus.lang.autodiff.saving import (
    has_safe_reciprocal,
    only_divides,
    with_reciprocal,
    worth_saving,
)
from nautilus.lang.autodiff.shifts import idle_extremes
from nautilus.lang.autodiff.stage_table import StageTable, at_axes
from nautilus.lang.autodiff.sums import SumShaper
from nautilus.lang.ir.algorithm import Algorithm, Range, Reduction, Stage, Tensor, needed_stages
from nautilus.lang.ir.dtypes import BOOL, I64, DType
from nautilus.lang.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Read,
    Var,
    all_of,
    conjuncts,
    equal,
    maximum,
    minimum,
    product,
    substitute,
)
from nautilus.lang.sema.guards import bounds_of
from nautilus.lang.sema.templates import fill


@dataclass(frozen=True)
class Backward:
    """A backward algorithm, before it is printed. The gradient of a tensor `X` is called `d X`."""

    forward: Algorithm
    takes: tuple[Tensor, ...]  # the forward inputs, the gradient of each output of floats, and what is saved
    gives: tuple[Tensor, ...]  # the gradients that were wanted, in that order
    stages: tuple[Stage, ...]  # producers first; some may be unused
    saved: tuple[Tensor, ...] = ()  # the forward stages that it takes, and does not compute again


def backward(algorithm: Algorithm, wanted: Sequence[str], saves: bool = False) -> Backward:
    """Derives the gradients of the `wanted` inputs, which hold floats.

    If it `saves`, it takes those forward stages that are worth it. They are the same whichever gradients are wanted.
    """
    derived = _derived(algorithm, wanted)
    if not saves or not (worth := {tensor.name: tensor for tensor in worth_saving(derived.forward)}):
        return derived
    floats = [tensor.name for tensor in algorithm.inputs if tensor.dtype.is_float]
    whole = derived if set(wanted) == set(floats) else _derived(algorithm, floats)
    needed = needed_stages([stage for stage in whole.stages if stage.name not in worth], whole.gives)
    read = {name for stage in needed for name in stage.tensors}
    saved = tuple(tensor for name, tensor in worth.items() if name in read)
    stages = tuple(stage for stage in derived.stages if stage.name not in read & worth.keys())
    for tensor in (x for x in saved if x not in algorithm.outputs):
        if only_divides(tensor.name, needed) and has_safe_reciprocal(tensor, derived.forward):
            algorithm, stages, inverse = with_reciprocal(tensor, algorithm, stages)
            saved = tuple(inverse if x is tensor else x for x in saved)
    return replace(derived, forward=algorithm, takes=(*derived.takes, *saved), stages=stages, saved=saved)


def _derived(algorithm: Algorithm, wanted: Sequence[str]) -> Backward:
    for patch in algorithm.patches:
        span = next(stage.span for stage in algorithm.stages if stage.name == patch.name)
        hint = f"call {algorithm.name} from another def: there the update is an ordinary value, which has one"
        raise ProgramError(f"{patch.name} has subscripts on the left, so in place it has no gradient", span, hint)
    algorithm = with_normalizers_shown(with_whole_products(without_sparse_maps(algorithm)))
    varying, idle = set(wanted), idle_extremes(algorithm)
    for stage in algorithm.stages:
        if stage.dtype.is_float and stage.name not in idle and not stage.body.tensors.isdisjoint(varying):
            varying.add(stage.name)
    seeds = [replace(t, name=f"d {t.name}") for t in algorithm.outputs if t.dtype.is_float]
    results = [replace(t, name=f"d {name}") for name in wanted for t in algorithm.inputs if t.name == name]
    derived = _Derivation(algorithm, varying)
    for stage in reversed(algorithm.stages):
        derived.pass_through(stage, any(seed.name == f"d {stage.name}" for seed in seeds))
    for tensor in (t for t in algorithm.inputs if t.name in wanted):
        derived.total(f"d {tensor.name}", tensor.name, tensor.dtype, [])
    return Backward(algorithm, (*algorithm.inputs, *seeds), tuple(results), tuple(derived.table.stages))


class _Derivation:
    """Takes the gradients from the outputs back to the inputs, by the chain rule."""

    def __init__(self, algorithm: Algorithm, varying: Collection[str]) -> None:
        self.algorithm, self.varying, self.table = algorithm, varying, StageTable(algorithm)
        self.shapes = {t.name: t.shape for t in algorithm.inputs}
        self.shapes |= {stage.name: stage.shape for stage in algorithm.stages if stage.shape}
        self.shaper = SumShaper(self.table, [x for x in algorithm.outputs if x.dtype.is_float and x.name in varying])
        self.parts: dict[str, list[Expr]] = defaultdict(list)  # of each gradient, at the indices in `axes`
        self.reached: dict[str, list[Conditions]] = defaultdict(list)  # where each of those parts has any term

    def total(self, name: str, of: str, dtype: DType, seed: list[Expr]) -> None:
        """Adds a stage that sums all the parts of the gradient of the tensor `of`."""
        self.table.totals.add(name)
        first, *others = [*seed, *self.parts[of]] or [Const(0.0, dtype)]
        for part in others:
            first = fill("a + b", a=first, b=part)
        last = next(
            (at for at, x in enumerate(self.table.stages) if first is Read(x.name, at_axes(x.axes), x.dtype)), None
        )
        if last is not None and not seed and first in self.shaper.sums:
            self.table.stages[last] = replace(self.table.stages[last], name=name)  # its only part
        else:
            self.table.add(name, self.table.axes[of], dtype, first)

    def pass_through(self, stage: Stage, is_seeded: bool) -> None:
        """Propagates a stage's gradient to the tensors that it reads. `is_seeded` says that the stage is an output."""
        name = f"d {stage.name}"
        if stage.name not in self.varying or not (is_seeded or self.parts[stage.name]):
            return
        if self.parts[stage.name]:
            seed: list[Expr] = [Read(name, at_axes(self.table.axes[stage.name]), stage.dtype)] if is_seeded else []
            name = f"{name} in all" if is_seeded else name
            self.total(name, stage.name, stage.dtype, seed)
        g: Expr = Read(name, at_axes(stage.axes), stage.dtype)
        nest, conditions = stage.axes, Conditions() if is_seeded else self._where_reached(stage)
        varying, body = set(self.varying), stage.body
        if (reduction := stage.reduction) and reduction.kind == "sort":
            body, more = picked_term(stage, reduction, self.table)
            conditions += more
        elif reduction:
            for total in (
                x
                for x in normalizers(stage, self.algorithm)
                if x.tensor in varying and self._is_always_reached(x, stage)
            ):
                share = fill(
                    "0 if y == 0 else -(g * y) / t", g=g, y=Read(stage.name, at_axes(nest), stage.dtype), t=total
                )
                self._send(stage, nest, Adjoint(total, None, conditions, share))
                varying.remove(total.tensor)
            nest, kept = (*nest, *reduction.hull), _kept(reduction)
            g, more = self._per_term(stage, reduction, g)
            conditions += kept + more
        value = body if stage.reduction or stage.rounded else Read(stage.name, at_axes(stage.axes), stage.dtype)
        for adjoint in adjoints(body, g, varying, value):
            self._send(stage, nest, replace(adjoint, conditions=conditions + adjoint.conditions))

    def _is_always_reached(self, total: Read, stage: Stage) -> bool:
        """Whether a sum's divisor has no gradient to pass on wherever the sum has no terms."""
        assert stage.reduction is not None
        sources = (other for other in self.table.stages if other.name == total.tensor)
        return not _kept(stage.reduction) or any(has_the_same_terms(stage, other, total) for other in sources)

    def _where_reached(self, stage: Stage) -> Conditions:
        own = {
            general.name: Var(axis.name) for general, axis in zip(self.table.axes[stage.name], stage.axes, strict=True)
        }
        return tuple(substitute(test, own) for test in either(self.reached[stage.name]))

    def _per_term(self, stage: Stage, reduction: Reduction, g: Expr) -> tuple[Expr, Conditions]:
        """Returns the gradient of one element of a reduction, and the conditions on which elements have one."""

        def reduced(what: str, body: Expr, own: Reduction) -> Read:
            return self.table.add(f"{stage.name} {what}", stage.axes, body.dtype, body, own)

        x, extents = stage.body, [simplify(loop.hi - loop.lo) for loop in reduction.hull]
        if reduction.kind == "mean":
            is_even = not _kept(reduction)
            number = simplify(product(extents)) if is_even else reduced("count", ONE, replace(reduction, kind="sum"))
            return fill("g / n", g=g, n=number), ()
        if reduction.kind == "prod":  # a zero is no divisor
            rest = reduced("without zeros", fill("1 if x == 0 else x", x=x), reduction)
            zeros = reduced("zeros", fill("1 if x == 0 else 0", x=x), replace(reduction, kind="sum"))
            return fill("g * (p / x if z == 0 else p if z == 1 and x == 0 else 0)", g=g, p=rest, x=x, z=zeros), ()
        if reduction.kind == "sum":
            return g, ()
        # By position, for a term that is computed again may differ from the min or max in its last bit.
        flat, strides = Var("term "), [simplify(product(extents[at + 1 :])) for at in range(len(extents))]
        digits = [
            flat // stride % n if at else flat // stride
            for at, (stride, n) in enumerate(zip(strides, extents, strict=True))
        ]
        at = {loop.name: simplify(digit + loop.lo) for loop, digit in zip(reduction.hull, digits, strict=True)}
        inside = [test for loop in reduction.hull if len(at) > 1 for test in bounds_of(loop)]
        where = all_of(substitute(test, at) for test in (*inside, *_kept(reduction)))
        every = (Range(flat.name, ZERO, simplify(product(extents))),)
        best = reduced(
            "best", substitute(x, at), Reduction("argmax" if reduction.kind == "max" else "argmin", every, where)
        )
        own = sum(
            ((Var(loop.name) - loop.lo) * stride for loop, stride in zip(reduction.hull, strides, strict=True)),
            ZERO + 0,
        )
        return g, (equal(simplify(own), Read(best.tensor, best.args, I64)),)

    def _send(self, stage: Stage, nest: Sequence[Range], adjoint: Adjoint) -> None:
        """Adds an adjoint to the gradient of the tensor that it reads, summed over all the points that read each
        element.
        """
        target, subscripts = adjoint.read.tensor, adjoint.read.args
        if adjoint.guard == "edge":
            pairs = zip(subscripts, self.shapes[target], strict=True)
            subscripts = tuple(minimum(maximum(subscript, 0), extent - 1) for subscript, extent in pairs)
        found = readers(nest, subscripts, self.table.axes[target])
        where = all_of([*found.conditions, *(substitute(test, found.values) for test in adjoint.conditions)])
        body, name = (
            substitute(adjoint.gradient, found.values),
            f"d {target} from {stage.name} {len(self.parts[target])}",
        )
        if found.loops:
            body = self.shaper.part(name, target, adjoint.read.dtype, body, Reduction("sum", found.loops, where))
        elif where is not TRUE:
            body = fill("x if c else 0", x=body, c=where)
        self.parts[target].append(body)
        if all(tensor.name != target for tensor in self.algorithm.inputs):

            def search(axes: Sequence[Range], reduction: Reduction) -> Expr:
                return self.table.add(f"{target} reached {len(self.table.stages)}", axes, BOOL, TRUE, reduction)

            self.reached[target].append(somewhere(where, found.loops, self.table.axes[target], search))


def _kept(reduction: Reduction) -> Conditions:
    """Returns the conditions under which a point of a reduction's hull takes part in it."""
    tests = (
        test
        for loop, hull in zip(reduction.ranges, reduction.hull, strict=True)
        for test, of_hull in zip(bounds_of(loop), bounds_of(hull), strict=True)
        if test is not of_hull
    )
    return (*tests, *conjuncts(reduction.where))
