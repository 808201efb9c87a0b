"""`parallel_scan`: shares out the steps of an affine recurrence, in stretches that each start from a known state.

The state after a stretch is `factor * before + term`. A first pass finds those of every stretch, by walking it from a
state of 0 for the term, and from each unit state without the terms for the factors. A short recurrence over the
stretches then gives the state before each, and a second pass takes the steps as they are written.

A product of factors can leave the range of f32 where the states do not, so those are kept in f64. If a state between
stretches is not finite even so, or has lost its digits to cancellation, a fallback takes all the steps one by one.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce

from nautilus.lang.arith.simplify import ceil_div, simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.dtypes import BOOL, F64, DType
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
    at_most,
    equal,
    less,
    maximum,
    select,
)
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.operators import labelled
from nautilus.schedule.names import fresh
from nautilus.schedule.recurrences.affine import constant_part, linear_part
from nautilus.schedule.recurrences.editing import Namer, moved, own_read, with_axis, with_item, with_new_stages
from nautilus.schedule.recurrences.forms import Obstacle
from nautilus.schedule.recurrences.groups import cycle_of
from nautilus.schedule.recurrences.retiming import timeline_of
from nautilus.schedule.recurrences.scalars import in_scalars
from nautilus.schedule.recurrences.timeline import Timeline
from nautilus.schedule.rewrite.computation import convert
from nautilus.schedule.rewrite.tables import Check, over

MOST_SLOTS = 8  # values in the state of one point; the first pass takes a walk for each
_MOST_CANCELLED = 256.0  # the ratio of a stretch's term to the states around it

_Slot = tuple[str, int]  # a stage, and how many steps before a stretch it has this value
_Start = Callable[[_Slot, Read], Expr]  # a slot's value before the stretch of a read


def scanned(algorithm: Algorithm, name: str, length: int) -> Algorithm:
    """Lets the cycle of a stage start afresh every `length` steps, from states that new stages compute."""
    line = timeline_of(algorithm, [stage.name for stage in cycle_of(algorithm, name)])
    return _Scan(in_scalars(line, MOST_SLOTS), length).algorithm()


class _Scan:
    def __init__(self, line: Timeline, length: int) -> None:
        self.line, self.length, self.namer = line.with_plain_reads(), length, Namer(line.algorithm)
        self.stages, self.distances = {stage.name: stage for stage in self.line.stages}, self.line.distances()
        self._check()
        self.slots = [(name, back + 1) for name, depth in self.line.depths().items() for back in range(depth or 0)]
        if len(self.slots) > min(MOST_SLOTS, length):
            raise Obstacle(f"its state has {len(self.slots)} values, and the limit is {min(MOST_SLOTS, length)}")
        self.ends = {slot: self.namer(f"{slot[0]}_ends") for slot in self.slots}
        self.seams = simplify(maximum(ceil_div(line.count, length) - 1, 0))  # between the stretches

    def _check(self) -> None:
        first = next(iter(self.stages.values()))
        for stage in self.stages.values():
            if stage.reduction or stage.axes != first.axes or self.line.axes[stage.name] != self.line.axes[first.name]:
                raise Obstacle(f"{stage.name} must be a map with the axes of {first.name}")
            if (stage.rounded and stage.dtype != stage.dtype.carrier) or stage.dtype.carrier != first.dtype.carrier:
                raise Obstacle(f"its step is not affine in the state, because {stage.name} is rounded")
            constant_part(stage.body, self.stages)
        for (_, read, _), (least, most) in self.distances.items():
            time = self.line.position(first)
            if least != most or with_item(read.args, time, ZERO) != with_item(own_read(first).args, time, ZERO):
                raise Obstacle(f"{print_expr(read)} is not the same point a fixed number of steps ago")

    def _wide(self, name: str) -> DType:
        return F64 if self.stages[name].dtype.is_float else self.stages[name].dtype.carrier

    def _within_stretch(self, reader: Stage, read: Read, names: dict[str, str], dtype: DType, start: _Start) -> Expr:
        """A read in one of the walks, which has these names for the stages and this start for each stretch."""
        back, now = self.distances[reader.name, read, False][0] or 0, Var(self.line.axes[reader.name])
        taken = simplify(Const(self.length - 1) - now % self.length if self.line.is_backward else now % self.length)
        found: Expr = Read(names[read.tensor], read.args, dtype)
        if not back:
            return found
        before = start((read.tensor, 1), read)
        for earlier in range(2, back + 1):
            before = select(equal(taken, back - earlier), start((read.tensor, earlier), read), before)
        return select(simplify(at_most(back, taken)), found, before)

    def _from_zero(self, names: dict[str, str]) -> list[Stage]:
        return [
            replace(self._walk(x, names, lambda _, read: Const(0, read.dtype)), rounded=False)
            for x in self.stages.values()
        ]

    def _walk(self, stage: Stage, names: dict[str, str], start: _Start) -> Stage:
        new = moved(
            stage, self.stages, self.line.algorithm, lambda x: self._within_stretch(stage, x, names, x.dtype, start)
        )
        return replace(new, name=names[stage.name])

    def _from_unit(self, unit: _Slot, names: dict[str, str]) -> list[Stage]:
        def without_terms(stage: Stage) -> Stage:
            wide = self._wide(stage.name)

            def state(read: Read) -> Expr:
                return self._within_stretch(stage, read, names, wide, lambda slot, _: Const(slot == unit, wide))

            body = linear_part(stage.body, self.stages, wide, state) or Const(0, wide)
            return Stage(names[stage.name], stage.axes, wide, body, span=stage.span)

        return list(map(without_terms, self.stages.values()))

    def _at_seam(self, slot: _Slot, names: dict[str, str], dtype: DType) -> Expr:
        """What a walk has in a slot at the seam after stretch number `t`, or before it if the steps go backwards."""
        (name, back), line = slot, self.line
        stage, seam = self.stages[name], Var(line.axes[name])
        time = simplify((seam + 1) * self.length + (back - 1 if line.is_backward else -back))
        read = Read(names[name], with_item(own_read(stage).args, line.position(stage), time), dtype)
        is_there = less(time, line.count) if line.is_backward and back > 1 else TRUE
        return convert(select(is_there, read, Const(0, dtype)), self._wide(name))

    def _end(self, slot: _Slot, read: Read, seam: Expr) -> Expr:
        """A slot's value at a seam, for the point of a read; 0 beyond the seams."""
        position, wide = self.line.position(self.stages[slot[0]]), self._wide(slot[0])
        found = Read(self.ends[slot], with_item(read.args, position, simplify(seam)), wide)
        return select(
            simplify(less(seam, self.seams) if self.line.is_backward else at_most(0, seam)), found, Const(0, wide)
        )

    def algorithm(self) -> Algorithm:
        line, made = self.line, list[Stage]()
        terms = {name: self.namer(f"{name}_term") for name in self.stages}
        factors = {unit: {name: self.namer(f"{name}_factor") for name in self.stages} for unit in self.slots}
        made += [*self._from_zero(terms), *(x for unit, names in factors.items() for x in self._from_unit(unit, names))]
        ends: list[Stage] = []
        for slot in self.slots:
            stage, wide = self.stages[slot[0]], self._wide(slot[0])
            earlier = Var(line.axes[stage.name]) + (1 if line.is_backward else -1)
            products = (
                Op("mul", (self._at_seam(slot, names, wide), self._end(unit, own_read(stage), earlier)), wide)
                for unit, names in factors.items()
            )
            body = reduce(lambda a, b: Op("add", (a, b), wide), products, self._at_seam(slot, terms, stage.dtype))
            axes = with_axis(stage, Range(line.axes[stage.name], ZERO, self.seams)).axes
            ends.append(Stage(self.ends[slot], axes, wide, body, span=stage.span))
        made += [*ends, *([self._check_of(ends, terms)] if ends and ends[0].dtype.is_float else [])]

        def known_start(slot: _Slot, read: Read) -> Expr:
            stretch = Var(line.axes[slot[0]]) // self.length
            return labelled(
                convert(self._end(slot, read, stretch if line.is_backward else stretch - 1), read.dtype), read.dtype
            )

        made += [self._walk(stage, {name: name for name in self.stages}, known_start) for stage in self.stages.values()]
        return with_new_stages(line.algorithm, made)

    def _check_of(self, ends: list[Stage], terms: dict[str, str]) -> Stage:
        """Finds a state that is not finite, or that is what a term and a far larger product leave of each other."""
        first, dtype = ends[0], self.stages[self.slots[0][0]].dtype
        earlier = Var(self.line.axes[self.slots[0][0]]) + (1 if self.line.is_backward else -1)

        def size(values: Iterable[Expr]) -> Expr:
            return reduce(lambda a, b: Op("max", (a, b), F64), (Op("abs", (x,), F64) for x in values))

        now, before = size(map(own_read, ends)), size(self._end(x, own_read(first), earlier) for x in self.slots)
        limit = Op("mul", (size([now, before]), Const(_MOST_CANCELLED, F64)), F64)
        term = size(self._at_seam(slot, terms, self.stages[slot[0]].dtype) for slot in self.slots)
        is_sound = all_of([less(convert(now, dtype.carrier), Const(math.inf, dtype.carrier)), at_most(term, limit)])
        name, only = self.namer(f"{first.name}_lost"), Range(fresh("only", [x.name for x in first.axes]), ZERO, ONE)
        is_lost, verdict = Op("not", (is_sound,), BOOL), Read(name, (Var(only.name),), BOOL)
        return Check(name, (only,), BOOL, is_lost, over("any", *first.axes), span=first.span, is_broken=verdict)
