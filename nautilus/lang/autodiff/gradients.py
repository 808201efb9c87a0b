"""The backward algorithm of a forward one, as a program of its own."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from nautilus.lang.arith.inversion import readers
from nautilus.lang.arith.simplify import Ranges, simplify
from nautilus.lang.autodiff.chain_rule import Conditions, Flow, flows
from nautilus.lang.autodiff.reached import either, somewhere
from nautilus.lang.ir.algorithm import Algorithm, Range, Reduction, Stage, Tensor
from nautilus.lang.ir.dtypes import BOOL, I32, I64, DType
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
    as_int,
    conjuncts,
    equal,
    maximum,
    minimum,
    product,
    rewrite,
    substitute,
)
from nautilus.lang.ir.identifiers import Identifiers
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.drafts import inlined
from nautilus.lang.sema.guards import bounds_of
from nautilus.lang.sema.templates import fill

_SPARSE = 64  # a region with this many times more points than its readers have is mostly unread
_TYPICAL_SIZE = 1024  # stands for a dynamic size in that count


@dataclass(frozen=True)
class Backward:
    """It takes the inputs, and then the gradient of each output of floats. It gives the gradients that were wanted."""

    source: str
    names: Mapping[str, str]  # what it calls each scalar and each dynamic size


def backward(algorithm: Algorithm, wanted: Collection[str]) -> Backward:
    """`wanted` are inputs of floats. The forward stages are computed again, so that nothing but inputs is saved."""
    algorithm = _without_sparse_maps(algorithm)
    varying = set(wanted)
    for stage in algorithm.stages:
        if stage.dtype.is_float and not stage.body.tensors.isdisjoint(varying):
            varying.add(stage.name)
    seeds = [replace(t, name=f"d {t.name}") for t in algorithm.outputs if t.dtype.is_float]
    results = [replace(t, name=f"d {t.name}") for t in algorithm.inputs if t.name in wanted]
    derived = _Derivation(algorithm, varying)
    for stage in reversed(algorithm.stages):
        derived.pass_through(stage, any(seed.name == f"d {stage.name}" for seed in seeds))
    for tensor in (t for t in algorithm.inputs if t.name in wanted):
        derived.total(f"d {tensor.name}", tensor.name, tensor.dtype, [])
    return _Writer().text(algorithm, seeds, results, derived.stages)


def _without_sparse_maps(algorithm: Algorithm) -> Algorithm:
    """Substitutes each map whose region is mostly unread, as through a hash. Its gradient would cover all of it."""
    sizes = Ranges(dict.fromkeys(algorithm.dynamic, (_TYPICAL_SIZE, _TYPICAL_SIZE)))

    def points(indices: Iterable[Range]) -> float:
        return math.prod(max(sizes.bounds(index.hi - index.lo)[1], 1) for index in indices)

    later: list[Stage] = []
    for stage in reversed(algorithm.stages):
        users = [other for other in later if any(stage.name in expr.tensors for expr in other.expressions)]
        read = sum(points((*other.axes, *(other.reduction.hull if other.reduction else ()))) for other in users)
        if stage.reduction or stage.shape is not None or stage.rounded or points(stage.axes) <= _SPARSE * read:
            later.insert(0, stage)
        else:
            change = partial(inlined, name=stage.name, axes=[axis.name for axis in stage.axes], body=stage.body)
            later = [other.mapped(change) if other in users else other for other in later]
    return replace(algorithm, stages=tuple(later))


def _at(axes: Iterable[Range]) -> tuple[Expr, ...]:
    return tuple(Var(axis.name) for axis in axes)


class _Derivation:
    """Its names have spaces, so they meet none of the user's."""

    def __init__(self, algorithm: Algorithm, varying: Collection[str]) -> None:
        self.varying, self.stages = varying, list(algorithm.stages)
        self.inputs = {tensor.name for tensor in algorithm.inputs}
        self.shapes = {t.name: t.shape for t in algorithm.inputs} | {
            s.name: s.shape for s in algorithm.stages if s.shape
        }
        regions: dict[str, list[tuple[Expr, Expr]]] = {
            t.name: [(ZERO, extent) for extent in t.shape] for t in algorithm.inputs
        }
        regions |= {stage.name: [(axis.lo, axis.hi) for axis in stage.axes] for stage in algorithm.stages}
        self.axes = {
            name: tuple(Range(f"{'abcdefgh'[n % 8]} {'x' * (n // 8)}", *ends) for n, ends in enumerate(region))
            for name, region in regions.items()
        }
        self.parts: dict[str, list[Expr]] = defaultdict(list)  # of each gradient, at the indices in `axes`
        self.reached: dict[str, list[Conditions]] = defaultdict(list)  # where each of those parts has any term

    def add(self, name: str, axes: Sequence[Range], dtype: DType, body: Expr, how: Reduction | None = None) -> Read:
        self.stages.append(Stage(name, tuple(axes), dtype, body, how))
        return Read(name, _at(axes), dtype)

    def total(self, name: str, of: str, dtype: DType, seed: list[Expr]) -> None:
        first, *others = [*seed, *self.parts[of]] or [Const(0.0, dtype)]
        for part in others:
            first = fill("a + b", a=first, b=part)
        self.add(name, self.axes[of], dtype, first)

    def pass_through(self, stage: Stage, is_seeded: bool) -> None:
        name = f"d {stage.name}"
        if stage.name not in self.varying or not (is_seeded or self.parts[stage.name]):
            return
        if self.parts[stage.name]:
            seed: list[Expr] = [Read(name, _at(self.axes[stage.name]), stage.dtype)] if is_seeded else []
            name += " in all" * is_seeded
            self.total(name, stage.name, stage.dtype, seed)
        g: Expr = Read(name, _at(stage.axes), stage.dtype)
        nest, conditions = stage.axes, Conditions() if is_seeded else self._where_reached(stage)
        if how := stage.reduction:
            nest, kept = (*nest, *how.hull), _kept(how)
            g, more = self._per_term(stage, how, g)
            conditions += kept + more
        for flow in flows(stage.body, g, self.varying):
            self._send(stage, nest, replace(flow, conditions=conditions + flow.conditions))

    def _where_reached(self, stage: Stage) -> Conditions:
        own = {general.name: Var(axis.name) for general, axis in zip(self.axes[stage.name], stage.axes, strict=True)}
        return tuple(substitute(test, own) for test in either(self.reached[stage.name]))

    def _per_term(self, stage: Stage, how: Reduction, g: Expr) -> tuple[Expr, Conditions]:
        """The gradient of a term, and which terms have one."""

        def reduced(what: str, body: Expr, reduction: Reduction) -> Read:
            return self.add(f"{stage.name} {what}", stage.axes, body.dtype, body, reduction)

        x, extents = stage.body, [simplify(loop.hi - loop.lo) for loop in how.hull]
        if how.kind == "mean":
            is_even = not _kept(how)
            number = simplify(product(extents)) if is_even else reduced("count", ONE, replace(how, kind="sum"))
            return fill("g / n", g=g, n=number), ()
        if how.kind == "prod":  # a zero is no divisor
            rest = reduced("without zeros", fill("1 if x == 0 else x", x=x), how)
            zeros = reduced("zeros", fill("1 if x == 0 else 0", x=x), replace(how, kind="sum"))
            return fill("g * (p / x if z == 0 else p if z == 1 and x == 0 else 0)", g=g, p=rest, x=x, z=zeros), ()
        if how.kind == "sum":
            return g, ()
        # By position, for a term that is computed again may differ from the extreme in its last bit.
        flat, strides = Var("term "), [simplify(product(extents[at + 1 :])) for at in range(len(extents))]
        digits = [
            flat // stride % n if at else flat // stride
            for at, (stride, n) in enumerate(zip(strides, extents, strict=True))
        ]
        at = {loop.name: simplify(digit + loop.lo) for loop, digit in zip(how.hull, digits, strict=True)}
        inside = [test for loop in how.hull if len(at) > 1 for test in bounds_of(loop)]
        where = all_of(substitute(test, at) for test in (*inside, *_kept(how)))
        every = (Range(flat.name, ZERO, simplify(product(extents))),)
        best = reduced("best", substitute(x, at), Reduction("argmax" if how.kind == "max" else "argmin", every, where))
        own = sum(
            ((Var(loop.name) - loop.lo) * stride for loop, stride in zip(how.hull, strides, strict=True)), ZERO + 0
        )
        return g, (equal(simplify(own), Read(best.tensor, best.args, I64)),)

    def _send(self, stage: Stage, nest: Sequence[Range], flow: Flow) -> None:
        target, subscripts = flow.read.tensor, flow.read.args
        if flow.guard == "edge":
            pairs = zip(subscripts, self.shapes[target], strict=True)
            subscripts = tuple(minimum(maximum(subscript, 0), extent - 1) for subscript, extent in pairs)
        found = readers(nest, subscripts, self.axes[target])
        where = all_of([*found.conditions, *(substitute(test, found.values) for test in flow.conditions)])
        body, name = substitute(flow.gradient, found.values), f"d {target} from {stage.name} {len(self.parts[target])}"
        if found.loops:
            body = self.add(name, self.axes[target], flow.read.dtype, body, Reduction("sum", found.loops, where))
        elif where is not TRUE:
            body = fill("x if c else 0", x=body, c=where)
        self.parts[target].append(body)
        if target not in self.inputs:

            def search(axes: Sequence[Range], how: Reduction) -> Expr:
                return self.add(f"{target} reached {len(self.stages)}", axes, BOOL, TRUE, how)

            self.reached[target].append(somewhere(where, found.loops, self.axes[target], search))


def _kept(how: Reduction) -> Conditions:
    """Which points of a reduction's hull are its terms."""
    tests = (
        test
        for loop, hull in zip(how.ranges, how.hull, strict=True)
        for test, of_hull in zip(bounds_of(loop), bounds_of(hull), strict=True)
        if test is not of_hull
    )
    return (*tests, *conjuncts(how.where))


class _Writer:
    def __init__(self) -> None:
        fresh = Identifiers().fresh
        self.name = cache(lambda name: fresh(name.replace("d ", "d", 1) if name.startswith("d ") else name))

    def text(
        self, algorithm: Algorithm, seeds: Sequence[Tensor], results: Sequence[Tensor], stages: Sequence[Stage]
    ) -> Backward:
        params = [self.tensor(tensor) for tensor in (*algorithm.inputs, *seeds)]
        params += [f"{self.name(scalar.name)}: {scalar.dtype}" for scalar in algorithm.scalars]
        shown = {name for tensor in (*algorithm.inputs, *seeds) for extent in tensor.shape for name in extent.free}
        params += [f"{self.name(size)}: i64" for size in algorithm.dynamic if size not in shown]
        head = f"def {self.name(algorithm.name + ' backward')}({', '.join(params)})"
        head += f" -> ({', '.join(map(self.tensor, results))}) {{"
        shapes = {tensor.name: tensor.shape for tensor in results}
        lines = [f"  {self.stage(stage, shapes.get(stage.name, stage.shape))}" for stage in stages]
        names = {name: self.name(name) for name in (*(scalar.name for scalar in algorithm.scalars), *algorithm.dynamic)}
        return Backward("\n".join([head, *lines, "}\n"]), names)

    def tensor(self, tensor: Tensor) -> str:
        return f"{self.name(tensor.name)}: {tensor.dtype}[{', '.join(map(self.expr, tensor.shape))}]"

    def stage(self, stage: Stage, shape: Sequence[Expr] | None) -> str:
        axes = [self.name(axis.name) for axis in stage.axes]
        if shape:
            axes = [f"{axis} < {self.bound(extent)}" for axis, extent in zip(axes, shape, strict=True)]
        value = self.expr(stage.body)
        if how := stage.reduction:
            loops = ", ".join(f"{self.name(x.name)} in {self.bound(x.lo)}..{self.bound(x.hi)}" for x in how.ranges)
            value = f"{how.kind}({value} for {loops}{'' if how.where is TRUE else f' if {self.bound(how.where)}'})"
        return f"{self.name(stage.name)}[{', '.join(axes)}] = {f'{stage.dtype}({value})' if stage.rounded else value}"

    def bound(self, expr: Expr) -> str:
        return f"({self.expr(expr)})" if isinstance(expr, Op) and expr.name == "select" else self.expr(expr)

    def expr(self, root: Expr) -> str:
        return print_expr(rewrite(root, self._spelt))

    def _spelt(self, node: Expr) -> Expr:
        """With safe names, and with the conversions that the text would otherwise leave to chance."""
        match node:
            case Var(name):
                return Var(self.name(name), node.dtype)
            case Read(tensor, args):
                return Read(
                    self.name(tensor), tuple(ZERO - -n if (n := as_int(x) or 0) < 0 else x for x in args), node.dtype
                )
            case Op("promote", (inner,)) if node.dtype.carrier != inner.dtype.carrier and node.dtype.carrier != I32:
                is_narrow = node.dtype != node.dtype.carrier
                return node if is_narrow and not inner.tensors else Op("cast", (inner,), node.dtype.carrier)
        return node
