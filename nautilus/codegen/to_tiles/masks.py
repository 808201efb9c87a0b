"""The masks of a stage's steps, less those that cannot change a result."""

from collections.abc import Mapping, Sequence

from nautilus.codegen.to_tiles.tile_table import TileTable
from nautilus.lang.ir.expr import (
    TRUE,
    Const,
    Expr,
    Op,
    Read,
    all_of,
    at_most,
    conjuncts,
    equal,
    less,
    reads,
    rewrite,
    select,
    substitute,
)
from nautilus.schedule.plan.checked_sums import is_checked
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.plan import Member
from nautilus.schedule.rewrite.computation import factors
from nautilus.schedule.rewrite.mask_bounds import exactly_for_some


class Masks:
    """The conditions that guard one member's steps. Each step gets only those that it needs to be safe and right."""

    def __init__(self, member: Member, tiles: TileTable) -> None:
        self.member, self.tiles = member, tiles
        simplify = tiles.plan.ranges.simplify
        tails, self.is_new = member.nest.result_tails, simplify(_is_new(member))
        inside = [
            test
            for axis in member.bounds
            for test in (at_most(axis.lo, member.indices[axis.name]), less(member.indices[axis.name], axis.hi))
        ]
        #: iterations that write an element; a point outside the stage's region may be written, but is never used
        self.writes = simplify(all_of([*tails, self.is_new, has_result(member, member.indices, tiles)]))
        self.region = simplify(all_of(inside))
        #: iterations that write an element inside that region
        self.results = all_of([self.writes, self.region])
        #: the terms that count
        self.terms = simplify(all_of([*(tail for tail in member.nest.tails if tail not in tails), *member.tails]))
        where = tiles.resolve(member.stage.reduction.where, member) if member.stage.reduction else TRUE
        self.terms, self._conditions = all_of([self.terms, where]), {*conjuncts(where)}

    def _is_safe(self, *exprs: Expr) -> bool:
        """Whether every read is inside its tile even with no mask."""
        return all(self.tiles.holds(read) is TRUE for read in reads(*exprs))

    def of_write(self, value: Expr) -> Expr:
        """The mask of a step that writes this value as a result."""
        return self.writes if self._is_safe(value) else self.results

    def of_result(self, value: Expr) -> Expr:
        """The mask of a step on the accumulator, whose unused elements may be anything."""
        return TRUE if self._is_safe(value) else self.results

    def _zeroed(self, operands: Sequence[Expr]) -> set[Expr]:
        """The conditions whose failure makes every one of these operands 0."""
        conditions = [self.tiles.nonzero_only_if(operand, self.member) for operand in operands]
        return set.intersection(*(set(conjuncts(condition or TRUE)) for condition in conditions))

    def of_terms(self, value: Expr) -> Expr:
        """The mask of a step that adds terms. A product of zeros adds nothing, and unused results may be anything."""
        stage = self.member.stage
        zeroed = self._zeroed(factors(stage.value)) if stage.reduction and stage.reduction.combine == "add" else set()
        terms = all_of([self.is_new, *(test for test in conjuncts(self.terms) if test not in zeroed)])
        return terms if self._is_safe(value, terms) else all_of([self.writes, self.region, self.terms])

    def _is_shared_array(self, operand: Expr) -> bool:
        """Whether an operand is an array that another matmul of the kernel reads too, so that it cannot be cleared."""
        plan, name = self.tiles.plan, operand.tensor if isinstance(operand, Read) else ""
        others = (x for x in plan.kernel_of(self.member.name).members if x.matmul and x.name != self.member.name)
        return name in plan.buffers and any(name in other.stage.tensors for other in others)

    def operand(self, side: Expr, opposite: Expr, own: Sequence[Loop], others: Sequence[Loop]) -> tuple[Expr, Expr]:
        """Masks a tensor-core operand with zeros for the terms that are left out.

        The operand must not vary with the loops of the opposite one, the `others`. Where the mask does, a term is left
        out only if no value of theirs keeps it. Also returns the part of the mask that bounds cannot decide.
        """
        value, zeroed = self.tiles.resolve(side, self.member), self._zeroed([side])
        if isinstance(value, Read) and is_checked(self.member):  # a NaN that meets a zero beyond a tensor will be seen
            zeroed |= {*conjuncts(self.tiles.cached_where(opposite, self.member) or TRUE)} & self._conditions
            if self._is_shared_array(side) and not self._is_shared_array(opposite):
                zeroed |= self._conditions
        tests = [test for test in conjuncts(self.terms) if test not in zeroed]
        across = {loop.id for loop in others}
        if not self._is_safe(value, *tests) or (tests and not isinstance(value, Read)):
            spatial = conjuncts(self.results)
            tests = [*(test for test in spatial if test.free.isdisjoint(across)), *conjuncts(self.terms)]
        loops = (*self.member.threaded, *others)
        loose = {loop.id for loop in loops if not loop.reduces and loop not in own and loop.id not in value.free}
        relaxed = {x: exactly_for_some(x, loose, self.tiles.plan.ranges) if across & x.free else x for x in tests}
        # The other operand has the whole mask. If its zeros meet a NaN here, a checked sum will show that.
        unknown = all_of(x for x, found in relaxed.items() if found is None and not is_checked(self.member))
        value = select(all_of(filter(None, relaxed.values())), value, Const(0, value.dtype))
        return _tested_once(value), unknown


def has_result(member: Member, indices: Mapping[str, Expr], tiles: TileTable) -> Expr:
    """The condition that a map over tiles has a result at these values of its indices."""
    placed = member.stage.interleaving
    if placed is None or placed.phases:
        return TRUE
    subscripts = [substitute(x, indices) for x in placed.subscripts]
    inside = tiles.holds(tiles.located(member.name, subscripts)) if any(x.tensors for x in subscripts) else TRUE
    return all_of([tiles.looked_up(substitute(placed.where, indices)), *(x for x in conjuncts(inside) if x.tensors)])


def _tested_once(operand: Expr) -> Expr:
    """Removes the inner selects of a masked operand that its mask already decides. Gradients have many."""
    inner = operand.args[0] if isinstance(operand, Op) and operand.name == "cast" else operand
    if not (isinstance(inner, Op) and inner.name == "select"):
        return operand
    known = set(conjuncts(inner.args[0]))

    def rule(node: Expr) -> Expr:
        is_decided = isinstance(node, Op) and node.name == "select" and known.issuperset(conjuncts(node.args[0]))
        return node.args[1] if is_decided and node.args[1].dtype == node.dtype else node

    simpler = inner.with_args((inner.args[0], rewrite(inner.args[1], rule), inner.args[2]))
    return simpler if inner is operand else operand.with_args((simpler,))


def _is_new(member: Member) -> Expr:
    """The condition that an element of a sliding window is one that the last iteration did not have."""
    window = member.window
    if window is None:
        return TRUE
    count, extent = member.nest.counts[member.stage.axes[window.axis].name], member.region[window.axis].extent
    entering = at_most(extent - window.step, count) if window.step > 0 else less(count, -window.step)
    return Op("or", (equal(window.loop.var, 0), entering), TRUE.dtype)
