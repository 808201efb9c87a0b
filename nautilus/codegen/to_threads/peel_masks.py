"""Gives a step with masks or clamps a second version without them, for interior tiles."""

import math
from dataclasses import replace

from nautilus.codegen.ir.layout import coordinates, registers, variables
from nautilus.codegen.ir.tile import Map, Step, TileKernel
from nautilus.lang.arith.simplify import Ranges, linear
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import (
    FALSE,
    TRUE,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    at_most,
    conjuncts,
    nodes,
    reads,
    rewrite,
    substitute,
)
from nautilus.schedule.plan.plan import MemorySpace
from nautilus.schedule.rewrite.mask_bounds import for_every, tests_in

#: For each test or clamp: the condition under which it is settled, and what it then comes to.
_Choices = dict[Expr, tuple[Expr, Expr]]

_WORTH_A_BRANCH = 8  # elements for each thread


def _cuts_vectors(step: Step, ranges: Ranges) -> bool:
    """Whether the mask can separate neighbours that a thread would move in one access."""
    layout = step.layout or ()
    values, intervals = coordinates(layout, step.axes)
    mask = (ranges | intervals).simplify(substitute(step.mask, values))
    return not layout[-1].lane and layout[-1].scale == 1 and variables(layout, step.axes)[-1].name in mask.free


def _hinders_loads(step: Step, kernel: TileKernel) -> bool:
    """Whether branches would keep neighbours from sharing a load, or a load from passing the store ahead of it."""
    loaded = [read.tensor for read in reads(step.value) if kernel.tiles[read.tensor].view]
    return len(loaded) > len(set(loaded)) or bool(loaded and kernel.tiles[step.target.tensor].view)


def _picks_one(test: Expr, axes: set[str]) -> bool:
    """Whether a test is an equation such as `j == Label[i]`, which holds at one place, and so for no whole tile."""
    if not (isinstance(test, Op) and test.name == "eq" and test.args[0].dtype == I64):
        return False
    return any(isinstance(x, Var) and x.name in axes for x in linear(test.args[0] - test.args[1]).terms)


def _choices_in(value: Expr, axes: set[str]) -> _Choices:
    choices: _Choices = {test: (test, TRUE) for test in tests_in(value) if not _picks_one(test, axes)}
    for node in nodes(value):
        if isinstance(node, Op) and node.name in ("min", "max") and node.dtype == I64:
            moving, fixed = sorted(node.args, key=lambda arg: arg.free.isdisjoint(axes))
            choices[node] = (at_most(moving, fixed) if node.name == "min" else at_most(fixed, moving)), moving
    return choices


def _without_bias_guards(step: Step) -> Expr:
    """A step's value, less the guards of reads that a whole row or column shares, which cost next to nothing."""
    walked = {step.axes[digit.axis].name for digit in step.layout or () if not digit.lane}

    def rule(node: Expr) -> Expr:
        match node:
            case Op("select", (_, Read() as read, Const(0))) if isinstance(step, Map) and not walked <= read.free:
                return read
        return node

    return rewrite(step.value, rule, lambda node: bool(node.tensors))


def _costly_tests(step: Step, kernel: TileKernel, ranges: Ranges) -> list[Expr]:
    """The parts of a step's mask that are worth a second version by themselves."""
    if not isinstance(step, Map) or _cuts_vectors(step, ranges):
        return list(conjuncts(step.mask))
    walked = {axis.name for axis in step.axes if not axis.lane} if _hinders_loads(step, kernel) else set()
    return [test for test in conjuncts(step.mask) if not test.free.isdisjoint(walked)]


def interior(step: Step, kernel: TileKernel, ranges: Ranges) -> tuple[Expr, Step] | None:
    """Returns a condition, the same for a whole block, and the simpler step that serves where it holds."""
    if registers(step.layout or ()) < _WORTH_A_BRANCH or (isinstance(step, Map) and step.depth != 1):
        return None
    axes = {axis.name for axis in step.axes}
    ranges |= {axis.name: (0, axis.extent - 1) for axis in step.axes}  # a scan's steps pad the kernel's
    choices = _choices_in(_without_bias_guards(step), axes)
    tests = conjuncts(step.mask) if choices else _costly_tests(step, kernel, ranges)
    choices |= {test: (test, TRUE) for test in tests}
    conditions, done = [], dict[Expr, Expr]()

    def settled(expr: Expr) -> Expr:
        return ranges.simplify(rewrite(expr, lambda node: done.get(node, node), lambda node: bool(node.free)))

    for node, (test, result) in choices.items():
        condition = FALSE if test.free.isdisjoint(axes) else for_every(settled(test), axes, ranges)
        if condition is not FALSE and all(kernel.tiles[name].space == MemorySpace.GLOBAL for name in condition.tensors):
            conditions.append(condition)
            done[node] = done[node.with_args(tuple(map(settled, node.args)))] = settled(result)
    whole = ranges.simplify(all_of(conditions))
    if not conditions or whole is FALSE:
        return None
    return whole, replace(step, value=settled(step.value), mask=settled(step.mask))


def at_edge(step: Step, condition: Expr, ranges: Ranges) -> Step:
    """Returns the step for where the condition of `interior` fails. For a loop's last tile, its mask is constant."""
    if len(condition.free) != 1:
        return step
    (name,) = condition.free
    first, last = ranges.bounds(Var(name))
    if not math.isfinite(last) or (ranges | {name: (first, last - 1)}).simplify(condition) is not TRUE:
        return step
    place = {name: Const(int(last))}
    return replace(step, value=substitute(step.value, place), mask=substitute(step.mask, place))
