"""Derives the backward algorithm of a forward one."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from nautilus.errors import ProgramError
from nautilus.lang.arith.inversion import Readers, readers
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.autodiff.chain_rule import Adjoint, Conditions, adjoints, either, somewhere
from nautilus.lang.autodiff.cycles import grouped, states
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
from nautilus.lang.autodiff.steps import Padding, at_fixed_steps, edge_pieces, fewest_ways, prover_for
from nautilus.lang.autodiff.sums import SumShaper
from nautilus.lang.ir.algorithm import Algorithm, Kind, Range, Reduction, Stage, Tensor, needed_stages
from nautilus.lang.ir.dtypes import BOOL, I64, DType
from nautilus.lang.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    as_expr,
    conjuncts,
    equal,
    maximum,
    minimum,
    product,
    rewrite,
    substitute,
)
from nautilus.lang.ir.graphs import reachable
from nautilus.lang.sema.guards import bounds_of
from nautilus.lang.sema.templates import fill


@dataclass(frozen=True)
class Backward:
    """A backward algorithm, before it is printed. The gradient of a tensor `X` is called `d X`."""

    forward: Algorithm
    takes: tuple[Tensor, ...]  # the forward inputs, the gradient of each output of floats, and what is saved
    gives: tuple[Tensor, ...]  # the gradients that were wanted, in that order
    stages: tuple[Stage, ...]  # some may be unused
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
    idle = idle_extremes(algorithm)
    readers_of: dict[str, list[str]] = defaultdict(list)
    for stage in (stage for stage in algorithm.stages if stage.dtype.is_float and stage.name not in idle):
        for name in stage.body.tensors:
            readers_of[name].append(stage.name)
    seeds = [replace(t, name=f"d {t.name}") for t in algorithm.outputs if t.dtype.is_float]
    results = [replace(t, name=f"d {name}") for name in wanted for t in algorithm.inputs if t.name == name]
    derived = _Derivation(algorithm, reachable(readers_of, wanted))
    for group in reversed(grouped(algorithm.stages)):
        derived.pass_through_group(group)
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
        self.seeded = {x.name for x in algorithm.outputs if x.dtype.is_float}
        self.cycle: set[str] = set()  # the stages of the recurrence that is being passed through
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
        shape = self.table.shapes.get(name)
        if last is not None and not seed and first in self.shaper.sums:
            self.table.stages[last] = replace(self.table.stages[last], name=name, shape=shape)  # its only part
        else:
            self.table.add(name, self.table.axes[of], dtype, first)

    def pass_through_group(self, group: Sequence[Stage]) -> None:
        """Propagates the gradients of one stage, or of the stages of a cycle, to the tensors that they read.

        The gradient of a state is read before all its parts are known, and so the gradients form a cycle as well.
        """
        carried, stages = states(group), [stage for stage in reversed(group) if stage.name in self.varying]
        if not any(stage.name in self.seeded or self.parts[stage.name] for stage in stages):
            return
        self.cycle = {stage.name for stage in group} if carried else set()
        for stage in (stage for stage in stages if stage.name in self.cycle):
            self.table.announce(self._name_of_total(stage), self.table.axes[stage.name])
        for stage in stages:
            if stage.name in carried:
                self._pass_through(stage, self._name_of_total(stage), ())
            elif self.parts[stage.name]:
                self._add_total(stage)
                conditions = () if stage.name in self.seeded else self._where_reached(stage)
                self._pass_through(stage, self._name_of_total(stage), conditions)
            elif stage.name in self.seeded:
                self._pass_through(stage, f"d {stage.name}", ())
        for stage in (stage for stage in stages if stage.name in carried):
            self._add_total(stage)

    def _name_of_total(self, stage: Stage) -> str:
        return f"d {stage.name} in all" if stage.name in self.seeded else f"d {stage.name}"

    def _add_total(self, stage: Stage) -> None:
        given: list[Expr] = [Read(f"d {stage.name}", at_axes(self.table.axes[stage.name]), stage.dtype)]
        self.total(self._name_of_total(stage), stage.name, stage.dtype, given if stage.name in self.seeded else [])

    def _pass_through(self, stage: Stage, name: str, conditions: Conditions) -> None:
        """Propagates a stage's gradient, which is called `name` and is there under the conditions, to what it reads."""
        g: Expr = Read(name, at_axes(stage.axes), stage.dtype)
        nest, result = stage.axes, Read(stage.name, at_axes(stage.axes), stage.dtype)
        varying, body = set(self.varying), stage.body
        if (reduction := stage.reduction) and reduction.kind == "sort":
            body, more = picked_term(stage, reduction, self.table)
            conditions += more
        elif reduction:
            totals = (x for x in normalizers(stage, self.algorithm) if x.tensor in varying)
            for total in (x for x in totals if self._is_always_reached(x, stage)):
                share = fill("0 if y == 0 else -(g * y) / t", g=g, y=result, t=total)
                self._send(stage, nest, Adjoint(total, None, conditions, share))
                varying.remove(total.tensor)
            nest, kept = (*nest, *reduction.hull), _kept(reduction)
            g, more = self._per_term(stage, reduction, g)
            conditions += kept + more
        value = body if stage.reduction or stage.rounded else result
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
        ways = self.reached[stage.name]
        if stage.name in self.cycle:
            ways = fewest_ways(ways, self.table.axes[stage.name], self.algorithm.dynamic)
        return tuple(substitute(test, own) for test in either(ways))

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
        kind: Kind = "argmax" if reduction.kind == "max" else "argmin"
        best = reduced("best", substitute(x, at), Reduction(kind, every, where))
        offsets = ((Var(loop.name) - loop.lo) * stride for loop, stride in zip(reduction.hull, strides, strict=True))
        own = sum(offsets, as_expr(0))
        return g, (equal(simplify(own), Read(best.tensor, best.args, I64)),)

    def _send(self, stage: Stage, nest: Sequence[Range], adjoint: Adjoint) -> None:
        """Adds an adjoint to the gradient of the tensor that it reads, summed over the readers of each element."""
        if stage.name in self.cycle:
            nest, adjoint = at_fixed_steps(nest, adjoint, self.algorithm.dynamic)
        read = adjoint.read
        if adjoint.guard != "edge":
            self._send_to(stage, nest, adjoint, read.args)
        elif read.tensor in self.cycle:
            prover = prover_for(self.algorithm.dynamic, nest, adjoint.conditions)
            for subscripts, tests in edge_pieces(read, self.shapes[read.tensor], prover):
                self._send_to(stage, nest, replace(adjoint, conditions=tests + adjoint.conditions), subscripts)
        else:
            pairs = zip(read.args, self.shapes[read.tensor], strict=True)
            self._send_to(stage, nest, adjoint, tuple(minimum(maximum(at, 0), extent - 1) for at, extent in pairs))

    def _send_to(self, stage: Stage, nest: Sequence[Range], adjoint: Adjoint, subscripts: Sequence[Expr]) -> None:
        target, dtype = adjoint.read.tensor, adjoint.read.dtype
        found = readers(nest, subscripts, self.table.axes[target])
        where = all_of([*found.conditions, *(substitute(test, found.values) for test in adjoint.conditions)])
        body = substitute(adjoint.gradient, found.values)
        name = f"d {target} from {stage.name} {len(self.parts[target])}"
        if target in self.cycle:
            body = self._part_of_step(name, adjoint.read, self._name_of_total(stage), body, found, where)
        elif found.loops:
            body = self.shaper.part(name, target, dtype, body, Reduction("sum", found.loops, where))
        elif where is not TRUE:
            body = fill("x if c else 0", x=body, c=where)
        self.parts[target].append(body)
        if all(tensor.name != target for tensor in self.algorithm.inputs):

            def search(axes: Sequence[Range], reduction: Reduction) -> Expr:
                return self.table.add(f"{target} reached {len(self.table.stages)}", axes, BOOL, TRUE, reduction)

            self.reached[target].append(somewhere(where, found.loops, self.table.axes[target], search))

    def _part_of_step(self, name: str, read: Read, gradient: str, term: Expr, found: Readers, where: Expr) -> Expr:
        """Returns the part of a gradient that comes from inside its own cycle, as a multiple of `gradient`."""
        axes, sizes = self.table.axes[read.tensor], self.algorithm.dynamic
        prover, names = prover_for(sizes, (*axes, *found.loops), ()), {loop.name for loop in found.loops}
        tests = [x if x.tensors else simplify(x) for x in conjuncts(where)]
        tests = [x for x in tests if x.tensors or prover.allows(Op("not", (x,), BOOL))]
        outer = [x for x in tests if not x.tensors and names.isdisjoint(x.free)]
        term = rewrite(term, lambda x: x.with_args(tuple(map(simplify, x.args))) if isinstance(x, Read) else x)
        if outer and (not any(x.tensors for x in tests) if found.loops else outer == tests):
            padding = Padding(all_of(outer), (*axes, *found.loops), self.shapes | self.table.shapes, sizes)
            if padded := padding.product(term, gradient, guards_factors=not found.loops):
                term, tests = padded, [x for x in tests if x not in outer]
        if not found.loops:
            return fill("x if c else 0", x=term, c=all_of(tests)) if tests else term
        # A read such as Rest[j, j] has a gradient on a diagonal only, so the sum needs one axis less.
        for axis in axes:
            own = [x for x in tests if axis.name in x.free]
            is_pinned = len(own) == 1 and own[0] in outer and isinstance(own[0], Op) and own[0].name == "eq"
            if is_pinned and axis.name not in term.free and own[0] in map(simplify, found.conditions):
                loops = Reduction("sum", found.loops, all_of(x for x in tests if x is not own[0]))
                total = self.table.add(name, [x for x in axes if x != axis], read.dtype, term, loops)
                return fill("x if c else 0", x=total, c=own[0])
        loops = Reduction("sum", found.loops, all_of(tests))
        return self.shaper.part_of_step(name, read.tensor, read.dtype, term, loops)


def _kept(reduction: Reduction) -> Conditions:
    """Returns the conditions under which a point of a reduction's hull takes part in it."""
    tests = (
        test
        for loop, hull in zip(reduction.ranges, reduction.hull, strict=True)
        for test, of_hull in zip(bounds_of(loop), bounds_of(hull), strict=True)
        if test is not of_hull
    )
    return (*tests, *conjuncts(reduction.where))
