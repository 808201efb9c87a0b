"""Loop nests, and the directives that reshape one. Every loop is a digit of an index, or of fused indices."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from nautilus.errors import CompilerBug, ScheduleError, Span, suggest
from nautilus.lang.arith.simplify import ceil_div, simplify
from nautilus.lang.ir.expr import ONE, ZERO, Const, Expr, Var, as_int, less, substitute
from nautilus.lang.ir.limits import MAX_LOOPS
from nautilus.lang.syntax.schedule_ast import Directive, Site, Value, Word
from nautilus.schedule.directives import AXES, FACTOR, FORMS, Effect, Level, check_number
from nautilus.schedule.schedule import integer, option, word

LONGEST_TILE = 1 << 20  # along a dynamic extent; a longer region is one that follows the extent


class Mark(StrEnum):
    """What `unroll` or `vectorize` has said of a loop."""

    NONE = ""
    UNROLL = "unroll"
    VECTORIZE = "vectorize"


@dataclass(frozen=True)
class Loop:
    stage: str
    name: str
    extent: Expr
    indices: tuple[str, ...]  # of which it is a digit
    reduces: bool
    level: Level = Level.NONE  # what it is bound to
    axis: str = ""  # x, y or z, if its binding named one
    order: int = 0  # in which loops were bound; among those of one level, a later one varies faster
    mark: Mark = Mark.NONE
    span: Span | None = field(default=None, compare=False)  # of the directive that last touched it
    rank: str = field(default="", compare=False)  # for a cluster's loop: the variable that its kernel's stages share

    @property
    def id(self) -> str:
        """The name of its variable, which no user's name can equal."""
        return f"{self.stage}.{self.name}"

    @property
    def var(self) -> Expr:
        return Var(self.rank or self.id)

    @property
    def size(self) -> int | None:
        """Its extent, unless that is known only at run time."""
        return as_int(self.extent)

    @property
    def site(self) -> Site:
        return Site(self.stage, self.name)

    @property
    def is_bound(self) -> bool:
        return self.level is not Level.NONE

    @property
    def is_free(self) -> bool:
        """Whether it is neither bound nor marked, and so may still be split, fused or bound."""
        return self.level is Level.NONE and self.mark is Mark.NONE

    @property
    def is_in_grid(self) -> bool:
        """Whether it is fixed within a block."""
        return self.level in (Level.BLOCK, Level.CLUSTER)

    @property
    def is_threaded(self) -> bool:
        return self.level in (Level.WARPGROUP, Level.WARP, Level.THREAD)


def size_of(loops: Iterable[Loop]) -> int:
    """The product of the extents that are known."""
    return math.prod(loop.size or 1 for loop in loops)


@dataclass(frozen=True)
class Nest:
    """The loops of one stage."""

    stage: str
    loops: tuple[Loop, ...]  # outermost first
    counts: Mapping[str, Expr]  # for each index, how far it is from its start, in the loops' variables
    tails: tuple[Expr, ...] = ()  # conditions that switch off the iterations beyond an extent
    digits: tuple[str, ...] = ()  # the loops, most significant first within each index
    successors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of loops that are gone
    orders: tuple[tuple[tuple[str, ...], ...], ...] = ()  # each reorder: for each loop it named, what that is now
    launch_loop: Loop | None = None  # bound to launch: it runs on the host, and is not among the `loops`

    @staticmethod
    def of(stage: str, spatial: Mapping[str, Expr], reducing: Mapping[str, Expr]) -> "Nest":
        """A loop for each index. An empty one gets one masked iteration, so that no loop is empty."""
        extents = {**spatial, **reducing}
        loops = [Loop(stage, i, ONE if n is ZERO else n, (i,), i in reducing) for i, n in extents.items()]
        tails = tuple(less(loop.var, 0) for loop in loops if extents[loop.name] is ZERO)
        return Nest(stage, tuple(loops), {loop.name: loop.var for loop in loops}, tails, tuple(extents))

    def loop(self, name: str, span: Span | None = None) -> Loop:
        for loop in self.loops:
            if loop.name == name:
                return loop
        names = [loop.name for loop in self.loops]
        if self.launch_loop and name == self.launch_loop.name:
            message = f"{self.stage}.{name} is bound to launch, so it is not a loop of the kernel"
            raise ScheduleError(message, span, f"the loops of {self.stage} are: {', '.join(names)}")
        if name in self.successors:
            message = f"{self.stage}.{name} is gone: it became {', '.join(self.successors[name])}"
            raise ScheduleError(message, span, f"the loops of {self.stage} are: {', '.join(names)}")
        raise ScheduleError(f"{self.stage} has no loop {name}", span, suggest(name, names))

    def position(self, name: str) -> int:
        return [loop.name for loop in self.loops].index(name)

    def digits_of(self, index: str) -> list[Loop]:
        """The loops that an index was split or fused into, most significant first."""
        return [loop for name in self.digits if index in (loop := self.loop(name)).indices]

    def bound_to(self, level: Level) -> list[Loop]:
        """The loops of a level, slowest first: those bound to the bare level, then to z, y and x."""
        loops = [loop for loop in self.loops if loop.level == level]
        return sorted(loops, key=lambda loop: (("", *AXES).index(loop.axis), loop.order))

    @property
    def grid(self) -> list[Loop]:
        return [*self.bound_to(Level.BLOCK), *self.bound_to(Level.CLUSTER)]

    @property
    def names(self) -> set[str]:
        """Every name that one of its loops has, or has had."""
        return {*self.successors, *(loop.name for loop in (*self.loops, self.launch_loop) if loop)}

    @property
    def result_tails(self) -> list[Expr]:
        """The tails that switch off whole results. The others switch off terms."""
        reducing = {loop.rank or loop.id for loop in self.loops if loop.reduces}
        return [tail for tail in self.tails if tail.free.isdisjoint(reducing)]

    def with_rank(self, rank: str) -> "Nest":
        """The nest with this variable for its loop that is bound to the cluster, if it has one."""
        for loop in self.bound_to(Level.CLUSTER):
            return self._with(replace(loop, rank=rank))._substitute({loop.id: Var(rank)})
        return self

    def apply(self, directive: Directive, constants: Mapping[str, int]) -> "Nest":
        """The nest after a directive; the same one, if the directive does not concern loops."""
        args, names = directive.args, directive.results

        def factors(values: Sequence[Value]) -> list[int]:
            return [check_number(FACTOR, integer(value, constants), value) for value in values]

        match directive.name:
            case "split":
                return self._split(args[0], factors(args[1:]), names)
            case "tile":
                self._distinct(args[:2])
                a, b = factors(args[2:])
                return self._split(args[0], [a], names[::2])._split(args[1], [b], names[1::2])._reorder(names)
            case "fuse":
                return self._fuse(args, names[0])
            case "reorder":
                return replace(self._reorder(args), orders=(*self.orders, tuple((word(arg),) for arg in args)))
            case "bind":
                return self._bind(args, option(directive, "to"))
            case "unroll" | "vectorize":
                return self._mark(args, Mark(directive.name))
            case "reverse":
                flips = {loop.id: loop.extent - 1 - loop.var for loop in self._distinct(args)}
                return self._substitute(flips)
        if FORMS[directive.name].effect == Effect.LOOPS:
            raise CompilerBug(f"Nest.apply has no case for {directive.name}")
        return self

    def _distinct(self, names: Sequence[Value]) -> list[Loop]:
        loops = [self.loop(word(name), name.span) for name in names]
        for position, loop in enumerate(loops):
            if loop in loops[:position]:
                raise ScheduleError(f"{loop.name} is named twice", names[position].span)
        return loops

    def _free_loop(self, name: Value, action: str) -> Loop:
        """Finds a loop, and refuses the action if that is already bound or marked."""
        loop = self.loop(word(name), name.span)
        if not loop.is_free:
            state = f"bound to {loop.level}" if loop.is_bound else f"marked {loop.mark}"
            hint = "a loop is bound, unrolled or vectorized once, after it is split and fused"
            raise ScheduleError(f"cannot {action} {loop.name}: it is already {state}", name.span, hint)
        return loop

    def _substitute(self, values: Mapping[str, Expr]) -> "Nest":
        counts = {index: substitute(count, values) for index, count in self.counts.items()}
        return replace(self, counts=counts, tails=tuple(substitute(tail, values) for tail in self.tails))

    def _exchange(self, old: Sequence[Loop], new: Sequence[Loop]) -> "Nest":
        """Puts new loops in the place of old ones."""
        gone, names = [loop.name for loop in old], tuple(loop.name for loop in new)
        kept = [loop for loop in self.loops if loop not in old]
        for position, loop in enumerate(new):
            if loop.name in (*(other.name for other in (*kept, self.launch_loop) if other), *names[:position]):
                raise ScheduleError(f"{self.stage} already has a loop {loop.name}", loop.span)

        def renamed(group: Iterable[str]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(x for name in group for x in (names if name in gone else (name,))))

        at = self.loops.index(old[0])
        return replace(
            self,
            loops=(*kept[:at], *new, *kept[at:]),
            digits=renamed(self.digits),
            successors={**{k: renamed(v) for k, v in self.successors.items()}, **dict.fromkeys(gone, names)},
            orders=tuple(tuple(map(renamed, order)) for order in self.orders),
        )

    def _split(self, name: Value, factors: Sequence[int], names: Sequence[Word]) -> "Nest":
        if (count := len(self.loops) + len(factors)) > MAX_LOOPS:
            raise ScheduleError(f"{self.stage} would have {count} loops, and the limit is {MAX_LOOPS}", name.span)
        loop, inner = self._free_loop(name, "split"), math.prod(factors)
        check_number(FACTOR, inner, name)
        extents = [ceil_div(loop.extent, inner), *map(Const, factors)]
        new = [replace(loop, name=n.text, extent=e, span=n.span) for n, e in zip(names, extents, strict=True)]
        value = new[0].var
        for digit in new[1:]:
            value = value * digit.extent + digit.var
        nest = self._exchange([loop], new)._substitute({loop.id: value})
        divides = loop.size is not None and loop.size % inner == 0
        return nest if divides else replace(nest, tails=(*nest.tails, less(value, loop.extent)))

    def _fuse(self, names: Sequence[Value], result: Word) -> "Nest":
        self._distinct(names)
        a, b = (self._free_loop(name, "fuse") for name in names)
        if self.position(b.name) != self.position(a.name) + 1:
            message = f"cannot fuse {a.name} and {b.name}: {b.name} is not directly inside {a.name}"
            order = ", ".join(loop.name for loop in self.loops)
            raise ScheduleError(message, names[1].span, f"the order is {order}; change it with reorder first")
        if a.reduces != b.reduces:
            message = f"cannot fuse {a.name} and {b.name}: one is a reduction's loop and the other is not"
            raise ScheduleError(message, names[1].span, "fuse two loops of the same kind")
        indices = tuple(dict.fromkeys((*a.indices, *b.indices)))
        new = Loop(self.stage, result.text, simplify(a.extent * b.extent), indices, a.reduces, span=result.span)
        return self._exchange([a, b], [new])._substitute({a.id: new.var // b.extent, b.id: new.var % b.extent})

    def _reorder(self, names: Sequence[Value]) -> "Nest":
        named = self._distinct(names)
        queue = iter(named)
        return replace(self, loops=tuple(next(queue) if loop in named else loop for loop in self.loops))

    def _with(self, changed: Loop) -> "Nest":
        return replace(self, loops=tuple(changed if loop.name == changed.name else loop for loop in self.loops))

    def _static_loop(self, name: Value, action: str) -> Loop:
        """Like `_free_loop`, for an action that also needs a known extent."""
        loop = self._free_loop(name, action)
        if loop.size is None:
            message = f"cannot {action} {loop.name}: its extent is known only at run time"
            raise ScheduleError(message, name.span, "split it, and use the inner loop")
        return loop

    def _bind(self, names: Sequence[Value], to: Value | None) -> "Nest":
        assert to is not None
        level, axis = (Level(to.stage), to.loop) if isinstance(to, Site) else (Level(word(to)), "")
        nest = self
        for name in names:
            if level == Level.LAUNCH:
                nest = nest._bind_to_launch(name)
                continue
            loop = nest._free_loop(name, "bind") if level == Level.BLOCK else nest._static_loop(name, "bind")
            for other in nest.loops:
                if axis and (other.level, other.axis) == (level, axis):
                    message = f"{level}.{axis} takes 1 loop, but this makes 2: {other.name} and {loop.name}"
                    raise ScheduleError(message, name.span, f"fuse them, use another axis, or bind both to={level}")
                if other.level == level == Level.CLUSTER:
                    message = f"a cluster takes 1 loop of a stage, but this makes 2: {other.name} and {loop.name}"
                    raise ScheduleError(message, name.span, "fuse them")
            order = max(other.order for other in nest.loops) + 1
            nest = nest._with(replace(loop, level=level, axis=axis, order=order, span=name.span))
        return nest

    def _bind_to_launch(self, name: Value) -> "Nest":
        loop = self._free_loop(name, "bind")
        if self.launch_loop:
            message = f"a launch takes 1 loop, but this makes 2: {self.launch_loop.name} and {loop.name}"
            raise ScheduleError(message, name.span, "fuse them")
        for index in (index for index in loop.indices if len(self.digits_of(index)) == 1):
            message = f"cannot bind {loop.name} to launch: the kernel would have no loop left along {index}"
            raise ScheduleError(message, name.span, "split it, even by 1, and bind the outer loop")
        return replace(
            self,
            loops=tuple(other for other in self.loops if other != loop),
            digits=tuple(digit for digit in self.digits if digit != loop.name),
            launch_loop=replace(loop, level=Level.LAUNCH, span=name.span),
        )

    def _mark(self, names: Sequence[Value], mark: Mark) -> "Nest":
        nest = self
        for name in names:
            for other in nest.loops:
                if other.mark == mark == Mark.VECTORIZE:
                    raise ScheduleError(f"{self.stage} already vectorizes {other.name}", name.span, "unroll this one")
            nest = nest._with(replace(nest._static_loop(name, mark), mark=mark, span=name.span))
        return nest
