"""Derives the backward algorithm of a forward one."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from nautilus.errors import ProgramError
from nautilus.lang.arith.inversion import readers
from nautilus.lang.arith.simplify import Ranges, simplify
from nautilus.lang.autodiff.chain_rule import Adjoint, Conditions, adjoints, either, somewhere
from nautilus.lang.autodiff.factors import has_the_same_terms, normalizers, peeled, scaled, with_normalizers_shown
from nautilus.lang.autodiff.regions import with_whole_products, without_sparse_maps
from nautilus.lang.autodiff.saving import (
    has_safe_reciprocal,
    is_product,
    only_divides,
    points,
    with_reciprocal,
    worth_saving,
)
from nautilus.lang.autodiff.shifts import idle_extremes
from nautilus.lang.autodiff.supports import support
from nautilus.lang.ir.algorithm import Algorithm, Range, Reduction, Stage, Tensor, needed_stages
from nautilus.lang.ir.dtypes import BF16, BOOL, F16, F32, I64, DType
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
    at_most,
    conjuncts,
    equal,
    less,
    maximum,
    minimum,
    product,
    reads,
    replace_reads,
    select,
    substitute,
)
from nautilus.lang.sema.guards import bounds_of
from nautilus.lang.sema.templates import fill

_LONG = 64  # points of a loop that make it worth a tile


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
    return Backward(algorithm, (*algorithm.inputs, *seeds), tuple(results), tuple(derived.stages))


def _names_of_axes(algorithm: Algorithm) -> dict[str, list[str]]:
    """What to call the axes of each tensor's gradient: those of an input after the subscripts of its last reader.

    Gradients share loops by name. So inputs of one shape get the same names, but for those that one stage has together.
    """
    names = {tensor.name: ["abcdefgh"[n % 8] for n in range(len(tensor.shape))] for tensor in algorithm.inputs}
    for read in reads(*(stage.body for stage in algorithm.stages)):
        for n, subscript in enumerate(read.args if read.tensor in names else ()):
            if isinstance(subscript, Var) and subscript.name not in algorithm.dynamic:
                names[read.tensor][n] = subscript.name
    of_stages = {stage.name: [axis.name for axis in stage.axes] for stage in algorithm.stages}
    for earlier, later in combinations(algorithm.inputs, 2):
        for n, pair in enumerate(zip(names[earlier.name], names[later.name], strict=False)):
            if earlier.shape == later.shape and not any({*pair} <= {*own} for own in of_stages.values()):
                names[later.name][n] = pair[0]
    return names | of_stages


def _at(axes: Iterable[Range]) -> tuple[Expr, ...]:
    return tuple(Var(axis.name) for axis in axes)


class _Derivation:
    """Collects the stages of the backward algorithm. Their names have spaces, so they clash with none of the user's."""

    def __init__(self, algorithm: Algorithm, varying: Collection[str]) -> None:
        self.algorithm, self.varying, self.stages = algorithm, varying, list(algorithm.stages)
        self.maps = {stage.name: stage for stage in algorithm.stages if not stage.reduction}
        self.inputs = {tensor.name for tensor in algorithm.inputs}
        self.seeded = [x for x in algorithm.outputs if x.dtype.is_float and x.name in varying]
        self.shapes = {t.name: t.shape for t in algorithm.inputs} | {
            s.name: s.shape for s in algorithm.stages if s.shape
        }
        regions: dict[str, list[tuple[Expr, Expr]]] = {
            t.name: [(ZERO, extent) for extent in t.shape] for t in algorithm.inputs
        }
        regions |= {stage.name: [(axis.lo, axis.hi) for axis in stage.axes] for stage in algorithm.stages}
        names = _names_of_axes(algorithm)
        self.axes = {  # trailing spaces tell them from the indices of any stage, and from each other
            name: tuple(Range(names[name][n] + " " * (n + 1), *ends) for n, ends in enumerate(region))
            for name, region in regions.items()
        }
        self.parts: dict[str, list[Expr]] = defaultdict(list)  # of each gradient, at the indices in `axes`
        self.totals: set[str] = set()  # the stages that are whole gradients
        self.sums: set[Expr] = set()  # the parts that have stages of their own
        self.reached: dict[str, list[Conditions]] = defaultdict(list)  # where each of those parts has any term

    def add(
        self, name: str, axes: Sequence[Range], dtype: DType, body: Expr, reduction: Reduction | None = None
    ) -> Read:
        """Adds a stage, and returns a read of it at its own axes."""
        self.stages.append(Stage(name, tuple(axes), dtype, body, reduction))
        return Read(name, _at(axes), dtype)

    def total(self, name: str, of: str, dtype: DType, seed: list[Expr]) -> None:
        """Adds a stage that sums all the parts of the gradient of the tensor `of`."""
        self.totals.add(name)
        first, *others = [*seed, *self.parts[of]] or [Const(0.0, dtype)]
        for part in others:
            first = fill("a + b", a=first, b=part)
        last = next((at for at, x in enumerate(self.stages) if first is Read(x.name, _at(x.axes), x.dtype)), None)
        if last is not None and not seed and first in self.sums:
            self.stages[last] = replace(self.stages[last], name=name)  # its only part
        else:
            self.add(name, self.axes[of], dtype, first)

    def pass_through(self, stage: Stage, is_seeded: bool) -> None:
        """Propagates a stage's gradient to the tensors that it reads. `is_seeded` says that the stage is an output."""
        name = f"d {stage.name}"
        if stage.name not in self.varying or not (is_seeded or self.parts[stage.name]):
            return
        if self.parts[stage.name]:
            seed: list[Expr] = [Read(name, _at(self.axes[stage.name]), stage.dtype)] if is_seeded else []
            name = f"{name} in all" if is_seeded else name
            self.total(name, stage.name, stage.dtype, seed)
        g: Expr = Read(name, _at(stage.axes), stage.dtype)
        nest, conditions = stage.axes, Conditions() if is_seeded else self._where_reached(stage)
        varying = set(self.varying)
        if reduction := stage.reduction:
            for total in (
                x
                for x in normalizers(stage, self.algorithm)
                if x.tensor in varying and self._is_always_reached(x, stage)
            ):
                share = fill("0 if y == 0 else -(g * y) / t", g=g, y=Read(stage.name, _at(nest), stage.dtype), t=total)
                self._send(stage, nest, Adjoint(total, None, conditions, share))
                varying.remove(total.tensor)
            nest, kept = (*nest, *reduction.hull), _kept(reduction)
            g, more = self._per_term(stage, reduction, g)
            conditions += kept + more
        value = stage.body if stage.reduction or stage.rounded else Read(stage.name, _at(stage.axes), stage.dtype)
        for adjoint in adjoints(stage.body, g, varying, value):
            self._send(stage, nest, replace(adjoint, conditions=conditions + adjoint.conditions))

    def _is_always_reached(self, total: Read, stage: Stage) -> bool:
        """Whether a sum's divisor has no gradient to pass on wherever the sum has no terms."""
        assert stage.reduction is not None
        sources = (other for other in self.stages if other.name == total.tensor)
        return not _kept(stage.reduction) or any(has_the_same_terms(stage, other, total) for other in sources)

    def _where_reached(self, stage: Stage) -> Conditions:
        own = {general.name: Var(axis.name) for general, axis in zip(self.axes[stage.name], stage.axes, strict=True)}
        return tuple(substitute(test, own) for test in either(self.reached[stage.name]))

    def _per_term(self, stage: Stage, reduction: Reduction, g: Expr) -> tuple[Expr, Conditions]:
        """Returns the gradient of one element of a reduction, and the conditions on which elements have one."""

        def reduced(what: str, body: Expr, own: Reduction) -> Read:
            return self.add(f"{stage.name} {what}", stage.axes, body.dtype, body, own)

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
        found = readers(nest, subscripts, self.axes[target])
        where = all_of([*found.conditions, *(substitute(test, found.values) for test in adjoint.conditions)])
        body, name = (
            substitute(adjoint.gradient, found.values),
            f"d {target} from {stage.name} {len(self.parts[target])}",
        )
        if found.loops:
            body = self._sum(name, target, adjoint.read.dtype, body, Reduction("sum", found.loops, where))
        elif where is not TRUE:
            body = fill("x if c else 0", x=body, c=where)
        self.parts[target].append(body)
        if target not in self.inputs:

            def search(axes: Sequence[Range], reduction: Reduction) -> Expr:
                return self.add(f"{target} reached {len(self.stages)}", axes, BOOL, TRUE, reduction)

            self.reached[target].append(somewhere(where, found.loops, self.axes[target], search))

    def _sum(self, name: str, target: str, dtype: DType, term: Expr, loops: Reduction) -> Expr:
        """Adds a stage for one part of a gradient, and returns the part. A matrix product gets plain operands."""
        axes, names, guard = self.axes[target], {loop.name for loop in loops.ranges}, list[Expr]()
        if is_matrix_product := is_product(term, axes, self.algorithm):
            tests = list(dict.fromkeys([*conjuncts(loops.where), *support(term, self.maps)]))
            if self._is_inside(term, (*axes, *loops.ranges)):  # so that no condition is what keeps a read in bounds
                guard = [test for test in conjuncts(loops.where) if test.free.isdisjoint(names)]
            may_bound = (test for test in tests if test in conjuncts(loops.where) or not test.free.isdisjoint(names))
            loops = replace(loops, where=all_of(test for test in may_bound if test not in guard))
        elif huge := self._huge_operand(term, loops):
            order = _subscript_order(huge)
            place = {index: order.index(index.name) if index.name in order else -1 for index in (*axes, *loops.ranges)}
            last = max(loops.ranges, key=place.__getitem__)
            rows = sorted((index for index in place if index != last), key=place.__getitem__)
            term = self.add(f"{name} rows", rows, dtype, term, replace(loops, ranges=(last,), hull=(last,)))
            loops = Reduction("sum", tuple(index for index in loops.ranges if index != last))
        inner, scalings = peeled(term, names)
        if not (_has_terms(loops) and len(reads(inner)) > 1):  # only a matrix product gains, and 0 * inf is not 0
            inner, scalings = term, []
        if is_matrix_product:
            inner = self._rounded(_without_widening(inner), dtype, target in self.inputs)
            inner, loops = self._with_masked_operands(inner, axes, loops)
        total = self.add(name, axes, dtype, inner, loops)
        self.sums.add(total)
        part = scaled(total, scalings)
        return fill("x if c else 0", x=part, c=all_of(guard)) if guard else part

    def _with_masked_operands(self, term: Expr, axes: Sequence[Range], loops: Reduction) -> tuple[Expr, Reduction]:
        """Moves a condition from data, such as `Label[i] >= 0`, out of a product and into stages for its operands.

        Those can be stored, where tensor cores would have to wait for both to be masked anew in each tile.
        """
        if not (isinstance(term, Op) and term.name == "mul" and self._is_inside(term, (*axes, *loops.ranges))):
            return term, loops
        common, names = term.args[0].free & term.args[1].free, {loop.name for loop in loops.ranges}

        def may_move(test: Expr) -> bool:
            is_bound = not replace_reads(test, lambda read: Const(0, read.dtype)).free.isdisjoint(names)
            is_safe = bool(test.tensors) and self._is_inside(test, (*axes, *loops.ranges))
            return is_safe and test.free <= common and not is_bound

        maps = {stage.name: stage for stage in self.stages if not stage.reduction and stage.name not in self.maps}

        def masked(side: Expr) -> Expr:
            if isinstance(side, Read) and {*map(simplify, moved)} <= {*support(side, maps)}:
                return side
            own = [index for name in _subscript_order(side) for index in (*axes, *loops.ranges) if index.name == name]
            value = select(all_of(moved), side, Const(0, side.dtype))
            return self.add(f"{min(side.tensors)} kept {len(self.stages)}", own, side.dtype, value)

        if not (moved := list(filter(may_move, conjuncts(loops.where)))):
            return term, loops
        left = all_of(test for test in conjuncts(loops.where) if test not in moved)
        return term.with_args(tuple(map(masked, term.args))), replace(loops, where=left)

    def _huge_operand(self, term: Expr, loops: Reduction) -> Read | None:
        """A read of a stage that is larger than any array, as scores are, if a sum runs over two long loops.

        Such a sum is taken row by row, so that it can advance beside another reduction of those rows.
        """
        algorithm, long = self.algorithm, [x for x in loops.ranges if points([x], self.algorithm) >= _LONG]
        largest = max(points(self.axes[x.name], algorithm) for x in (*algorithm.inputs, *algorithm.outputs))
        huge = {stage.name for stage in self.stages if points(stage.axes, algorithm) > largest}
        return next((read for read in reads(term) if read.tensor in huge), None) if len(long) > 1 else None

    def _is_inside(self, term: Expr, indices: Sequence[Range]) -> bool:
        """Whether each read of a term is in its tensor's region, at each point of these indices."""
        ends: dict[Expr, tuple[Expr, Expr]] = {Var(index.name): (index.lo, index.hi) for index in indices}
        known = Ranges({x.name: (Ranges().bounds(x.lo)[0], Ranges().bounds(x.hi)[1] - 1) for x in indices})
        regions = {stage.name: stage.axes for stage in self.stages} | self.axes
        regions |= {f"d {tensor.name}": self.axes[tensor.name] for tensor in self.algorithm.outputs}
        pairs = (pair for read in reads(term) for pair in zip(read.args, regions[read.tensor], strict=True))
        tests = (all_of([at_most(x.lo, at), less(at, x.hi)]) for at, x in pairs if ends.get(at) != (x.lo, x.hi))
        return known.simplify(all_of(tests)) is TRUE

    def _rounded(self, term: Expr, dtype: DType, is_result: bool) -> Expr:
        """A matrix product with its computed factors rounded to 16 bits, if it belongs to a computation in that type.

        That is so if it gives a gradient of that type from such an array, or if the caller's gradients have the type.
        Only then are they scaled to suit the short range of f16.
        """
        of_caller = {x.dtype if x.shape else None for x in self.seeded}
        narrow = next((x for x in (F16, BF16) if of_caller == {x}), BF16 if dtype == BF16 else None)
        if narrow is None or not (isinstance(term, Op) and term.name == "mul") or dtype not in (narrow, F32):
            return term
        arrays = {*self.inputs, *(f"d {x.name}" for x in self.seeded)}
        sides = [side.args[0] if isinstance(side, Op) and side.name == "promote" else side for side in term.args]
        plain = [side for side in sides if isinstance(side, Read) and side.tensor in arrays]
        has_gradient = any(isinstance(side, Read) and side.tensor in self.totals for side in sides)
        if dtype == narrow:
            is_wanted = len(plain) == 1 or (not plain and has_gradient and of_caller == {narrow})
        else:  # the gradient of an f32 stage, such as weights that an f32 input has widened
            is_wanted = len(plain) == 1 and has_gradient and not is_result
        if not is_wanted or any(side.dtype != narrow for side in plain):
            return term
        rounded = (side if side in plain or _is_cast_to(narrow, side) else self._round(side, narrow) for side in sides)
        return Op("mul", tuple(rounded), narrow)

    def _round(self, operand: Expr, dtype: DType) -> Expr:
        """Rounds an operand. A whole gradient is rounded where it is made, and so stored narrow."""
        source = next((x for x in self.stages if isinstance(operand, Read) and x.name == operand.tensor), None)
        if source is None or source.name not in self.totals:
            return Op("cast", (operand,), dtype)
        if source.dtype == dtype:
            self.stages[self.stages.index(source)] = replace(source, rounded=True)
            return operand
        name = f"{source.name} rounded"
        if all(stage.name != name for stage in self.stages):
            self.add(name, source.axes, dtype, Op("cast", (Read(source.name, _at(source.axes), source.dtype),), dtype))
        return Read(name, operand.args, dtype)


def _subscript_order(expr: Expr) -> list[str]:
    """The variables of an expression, in the order of the subscripts of its read with the most."""
    first = max(reads(expr), key=lambda read: len(read.free))
    return list(
        dict.fromkeys([*(name for subscript in first.args for name in sorted(subscript.free)), *sorted(expr.free)])
    )


def _is_cast_to(dtype: DType, expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name == "cast" and expr.dtype == dtype


def _without_widening(term: Expr) -> Expr:
    """Drops a cast to f32 from a product of 16-bit arrays. It changes no value, and would keep it off tensor cores."""
    match term:
        case Op("cast", (Op("mul", (Read() as a, Read() as b)) as inner,)) if a.dtype == b.dtype:
            return inner if a.dtype in (F16, BF16) and term.dtype == a.dtype.carrier else term
    return term


def _has_terms(reduction: Reduction) -> bool:
    """Whether each result of a reduction is sure to have some."""
    return reduction.where is TRUE and all((as_int(simplify(x.hi - x.lo)) or 0) > 0 for x in reduction.ranges)


def _kept(reduction: Reduction) -> Conditions:
    """Returns the conditions under which a point of a reduction's hull takes part in it."""
    tests = (
        test
        for loop, hull in zip(reduction.ranges, reduction.hull, strict=True)
        for test, of_hull in zip(bounds_of(loop), bounds_of(hull), strict=True)
        if test is not of_hull
    )
    return (*tests, *conjuncts(reduction.where))
