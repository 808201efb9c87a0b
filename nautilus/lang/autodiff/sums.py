"""Gives the sums of a gradient the forms that schedules serve well: plain matrix products, and sums along rows."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from nautilus.lang.arith.simplify import Ranges, simplify
from nautilus.lang.autodiff.factors import Scaling, peeled, scaled
from nautilus.lang.autodiff.saving import (
    is_product,
    points,
)
from nautilus.lang.autodiff.stage_table import StageTable, at_axes
from nautilus.lang.autodiff.supports import support
from nautilus.lang.ir.algorithm import Range, Reduction, Tensor
from nautilus.lang.ir.dtypes import BF16, F16, F32, DType
from nautilus.lang.ir.expr import (
    TRUE,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    as_int,
    at_most,
    conjuncts,
    less,
    reads,
    replace_reads,
    select,
)
from nautilus.lang.sema.templates import fill

_LONG = 64  # points of a loop that make it worth a tile


class SumShaper:
    """Adds the stages for the parts of gradients that are sums. `seeded` are the outputs whose gradients are given."""

    def __init__(self, table: StageTable, seeded: Sequence[Tensor]) -> None:
        self.table, self.algorithm, self.seeded = table, table.algorithm, seeded
        self.maps = {x.name: x for x in self.algorithm.stages if not x.reduction and x.name not in table.recurrent}
        self.inputs = {tensor.name for tensor in self.algorithm.inputs}
        self.sums: set[Expr] = set()  # the parts that have stages of their own

    def part(self, name: str, target: str, dtype: DType, term: Expr, loops: Reduction) -> Expr:
        """Adds a stage for one part of a gradient, and returns the part. A matrix product gets plain operands."""
        axes, names, guard = self.table.axes[target], {loop.name for loop in loops.ranges}, list[Expr]()
        if is_matrix_product := is_product(term, axes, self.algorithm):
            tests = list(dict.fromkeys([*conjuncts(loops.where), *support(term, self.maps)]))
            if self._is_inside(term, (*axes, *loops.ranges)):  # so that no condition is what keeps a read in bounds
                guard = [test for test in conjuncts(loops.where) if test.free.isdisjoint(names)]
            may_bound = (test for test in tests if test in conjuncts(loops.where) or not test.free.isdisjoint(names))
            loops = replace(loops, where=all_of(test for test in may_bound if test not in guard))
        elif huge := self._huge_operand(term, loops):
            term, loops = self._in_two_steps(name, axes, term, loops, _subscript_order(huge))
        inner, scalings = _without_common_factors(term, loops, names)
        inner = _without_widening(inner) if is_product(inner, axes, self.algorithm) else inner
        if is_matrix_product:
            inner = self._rounded(inner, dtype, target in self.inputs)
            inner, loops = self._with_masked_operands(inner, axes, loops)
        total = self.table.add(name, axes, dtype, inner, loops)
        self.sums.add(total)
        part = scaled(total, scalings)
        return fill("x if c else 0", x=part, c=all_of(guard)) if guard else part

    def part_of_step(self, name: str, target: str, dtype: DType, term: Expr, loops: Reduction) -> Expr:
        """Does as `part` does inside a cycle, where the conditions stay with the terms, as the order needs them."""
        axes = self.table.axes[target]
        inner, scalings = _without_common_factors(term, loops, {loop.name for loop in loops.ranges})
        if is_product(term, axes, self.algorithm):
            inner = self._rounded(_without_widening(inner), dtype, is_result=False)
        total = self.table.add(name, axes, dtype, inner, loops)
        self.sums.add(total)
        return scaled(total, scalings)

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

        left_out = self.maps.keys() | self.table.recurrent
        maps = {stage.name: stage for stage in self.table.stages if not stage.reduction and stage.name not in left_out}

        def masked(side: Expr) -> Expr:
            if isinstance(side, Read) and {*map(simplify, moved)} <= {*support(side, maps)}:
                return side
            own = [index for name in _subscript_order(side) for index in (*axes, *loops.ranges) if index.name == name]
            value = select(all_of(moved), side, Const(0, side.dtype))
            return self.table.add(f"{min(side.tensors)} kept {len(self.table.stages)}", own, side.dtype, value)

        if not (moved := list(filter(may_move, conjuncts(loops.where)))):
            return term, loops
        left = all_of(test for test in conjuncts(loops.where) if test not in moved)
        return term.with_args(tuple(map(masked, term.args))), replace(loops, where=left)

    def _in_two_steps(
        self, name: str, axes: Sequence[Range], term: Expr, loops: Reduction, order: list[str]
    ) -> tuple[Expr, Reduction]:
        """Adds a stage for the first step of a sum over a huge stage, and gives the term and the loops of the second.

        The first is the sum along each row, which has a tile like any product's. A scatter, as into a table of biases,
        first sums over the loops that do not say where a term goes.
        """
        names = {index.name for index in axes}
        scattering = [test for test in conjuncts(loops.where) if not (test.free - term.free).isdisjoint(names)]
        place = {x: order.index(x.name) if x.name in order else -1 for x in (*axes, *loops.ranges)}
        first = tuple(x for x in loops.ranges if all(x.name not in test.free for test in scattering))
        first = first if scattering else (max(first, key=place.__getitem__),)
        if not first:
            return term, loops
        where = all_of(test for test in conjuncts(loops.where) if test not in scattering)
        rows = sorted((x for x in place if x not in first and x.name in term.free | where.free), key=place.__getitem__)
        step = self.table.add(f"{name} rows", rows, term.dtype, term, Reduction("sum", first, where))
        return step, Reduction("sum", tuple(x for x in loops.ranges if x not in first), all_of(scattering))

    def _huge_operand(self, term: Expr, loops: Reduction) -> Read | None:
        """A read of a stage that is larger than any array, as scores are, if a sum runs over two long loops."""
        algorithm, long = self.algorithm, [x for x in loops.ranges if points([x], self.algorithm) >= _LONG]
        largest = max(points(self.table.axes[x.name], algorithm) for x in (*algorithm.inputs, *algorithm.outputs))
        huge = {stage.name for stage in self.table.stages if points(stage.axes, algorithm) > largest}
        return next((read for read in reads(term) if read.tensor in huge), None) if len(long) > 1 else None

    def _is_inside(self, term: Expr, indices: Sequence[Range]) -> bool:
        """Whether each read of a term is in its tensor's region, at each point of these indices."""
        ends: dict[Expr, tuple[Expr, Expr]] = {Var(index.name): (index.lo, index.hi) for index in indices}
        known = Ranges({x.name: (Ranges().bounds(x.lo)[0], Ranges().bounds(x.hi)[1] - 1) for x in indices})
        regions = {stage.name: stage.axes for stage in self.table.stages} | self.table.axes
        regions |= {f"d {tensor.name}": self.table.axes[tensor.name] for tensor in self.algorithm.outputs}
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
        has_gradient = any(isinstance(side, Read) and side.tensor in self.table.totals for side in sides)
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
        source = next((x for x in self.table.stages if isinstance(operand, Read) and x.name == operand.tensor), None)
        if source is None or source.name not in self.table.totals:
            return Op("cast", (operand,), dtype)
        if source.dtype == dtype and source.name not in self.table.recurrent:  # a state stays wide
            self.table.stages[self.table.stages.index(source)] = replace(source, rounded=True)
            return operand
        name = f"{source.name} rounded"
        if all(stage.name != name for stage in self.table.stages):
            self.table.add(
                name, source.axes, dtype, Op("cast", (Read(source.name, at_axes(source.axes), source.dtype),), dtype)
            )
        return Read(name, operand.args, dtype)


def _without_common_factors(term: Expr, loops: Reduction, indices: Collection[str]) -> tuple[Expr, list[Scaling]]:
    """Takes out of a sum the factors that do not vary with some indices. Only a matrix product gains by that."""
    inner, scalings = peeled(term, indices)
    return (inner, scalings) if _has_terms(loops) and len(reads(inner)) > 1 else (term, [])  # 0 * inf is not 0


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
