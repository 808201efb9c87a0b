"""Applies the directives that say how recurrences run, and gives the plainest way to those that have none."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from nautilus.errors import CompilerBug, ScheduleError, suggest
from nautilus.lang.arith.dependences import cycles
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import ZERO, Const, as_int
from nautilus.lang.ir.graphs import reachable
from nautilus.lang.syntax.schedule_ast import Directive, Hole, Value, Word
from nautilus.schedule.directives import FORMS, LOOP, WAYS, check_number, default_results, slots
from nautilus.schedule.recurrences.carry import carried
from nautilus.schedule.recurrences.checkpoint import checkpointed
from nautilus.schedule.recurrences.chunk import chunked
from nautilus.schedule.recurrences.editing import stage_named, with_new_stages
from nautilus.schedule.recurrences.forms import Barrier, Obstacle
from nautilus.schedule.recurrences.latch import latched
from nautilus.schedule.recurrences.parallel_scan import scanned
from nautilus.schedule.recurrences.reductions import running
from nautilus.schedule.recurrences.retiming import timeline_of
from nautilus.schedule.recurrences.skew import skewed
from nautilus.schedule.recurrences.slide import slid
from nautilus.schedule.recurrences.step import stepped
from nautilus.schedule.rewrite.computation import extent_of, reduction_in
from nautilus.schedule.schedule import as_value, integer, make, option, site_of, subject, word

_BREAKING = {"bind": "run in parallel", "reverse": "be reversed"}
_HINTS = dict.fromkeys(("carry", "skew", "parallel_scan"), "step(1) serves any recurrence")
_HINTS["chunk"] = "chunk applies to the sum that reads a state of outer products"
_MOST_WAYS = 32  # for each stage; only a way that makes no progress would take so many
_Rule = Callable[[Algorithm, Sequence[Stage]], list[Directive]]


def with_ways(algorithm: Algorithm, directives: Sequence[Directive]) -> Algorithm:
    """The algorithm after those of the directives that concern recurrences. Some cycles may be left."""
    algorithm = _without_empty_cycles(algorithm, algorithm.spans)
    for directive in (directive for directive in directives if directive.name in WAYS):
        algorithm = _applied(algorithm, directive, algorithm.spans)
        algorithm = _without_empty_cycles(algorithm, algorithm.spans)  # as between the stretches of a short scan
    return algorithm


@lru_cache(maxsize=256)
def _without_empty_cycles(algorithm: Algorithm, spans: object) -> Algorithm:
    """Lets each stage of a cycle that has no elements read nothing."""
    empty = [stage for cycle in cycles(algorithm.stages) for stage in cycle if _is_empty(stage)]
    idle = (replace(stage, body=Const(0, stage.body.dtype), reduction=None) for stage in empty)
    return with_new_stages(algorithm, idle) if empty else algorithm


def _is_empty(stage: Stage) -> bool:
    return any(extent_of(axis) is ZERO for axis in stage.axes)


def _is_trivial(algorithm: Algorithm, name: str) -> bool:
    """Whether the recurrence of a stage, or the one that it reads, has no second step, as at a dynamic size of 1."""
    sources = reachable({stage.name: stage.tensors for stage in algorithm.stages}, [name])
    own = [cycle for cycle in cycles(algorithm.stages) if cycle[0].name in sources]
    has_one_step = any(as_int(timeline_of(algorithm, [x.name for x in cycle]).count) == 1 for cycle in own[-1:])
    return has_one_step or any(_is_empty(stage) for stage in algorithm.stages if stage.name in sources)


def without_cycles(algorithm: Algorithm, directives: Sequence[Directive]) -> Algorithm:
    """The algorithm with every recurrence cut open, in the way that the directives name or imply, or else by `step`."""

    def plainest(algorithm: Algorithm, cycle: Sequence[Stage]) -> list[Directive]:
        return [implied_way(algorithm, cycle, directives) or make(leader_of(cycle).name, "step", 1)]

    return with_ways(algorithm, [*directives, *missing_ways(algorithm, directives, plainest)])


def missing_ways(algorithm: Algorithm, directives: Sequence[Directive], rule: _Rule) -> list[Directive]:
    """What a rule adds to the directives, for one cycle after another until none is left. Some ways make new cycles."""
    found: list[Directive] = []
    most, algorithm = _MOST_WAYS * len(algorithm.stages), with_ways(algorithm, directives)
    while cycle := first_cycle(algorithm):
        if len(found) > most:
            raise CompilerBug(f"no way runs the recurrence of {leader_of(cycle).name}")
        found += (ways := rule(algorithm, cycle))
        algorithm = with_ways(algorithm, ways)
    return found


@lru_cache(maxsize=256)
def first_cycle(algorithm: Algorithm) -> tuple[Stage, ...]:
    return next(iter(cycles(algorithm.stages)), ())


def leader_of(cycle: Sequence[Stage]) -> Stage:
    """The stage that stands for a cycle in a directive: the last of the user's own that have the most axes."""
    return max(reversed(cycle), key=lambda stage: (not stage.host, len(stage.axes)))


def implied_way(algorithm: Algorithm, cycle: Sequence[Stage], directives: Sequence[Directive]) -> Directive | None:
    """The `carry` that other directives call for: they shape a cycle's loop over steps, or put it in a reader's loop.

    Raises a ScheduleError if they break the order of the steps.
    """
    names = {stage.name for stage in cycle}
    own = [directive for directive in directives if subject(directive) in names and directive.name not in WAYS]
    if not own or as_int((line := timeline_of(algorithm, names)).count) == 1:
        return None
    for directive in own:
        if directive.name == "compute_at" and (root := site_of(directive).stage) not in names:
            return _located(make(root, "carry", subject(directive)), directive)
    shaped = None
    for name in sorted(names):
        for directive, loop in _on_time(line.axes[line.renamed.get(name, name)], name, own):
            if directive.name in _BREAKING:
                message = f"the steps along {word(loop)} cannot {_BREAKING[directive.name]}: {line.dependence}"
                hint = "step(1) makes them a loop around launches, and parallel_scan(n) shares out affine ones"
                raise ScheduleError(message, loop.span, hint)
            shaped = shaped or _located(make(name, "carry"), directive)
    return shaped


def _on_time(axis: str, stage: str, directives: Sequence[Directive]) -> Iterator[tuple[Directive, Value]]:
    """A stage's directives that name its loop along time, or one that is made of that; each with that name."""
    loops = {axis}
    for directive in (directive for directive in directives if subject(directive) == stage):
        named = [value for _, slot, value in slots(directive) if slot is LOOP]
        results = [name.text for name in directive.results] or default_results(directive)
        for at, loop in enumerate(named):
            if word(loop) in loops:
                loops.update(results[at::2] if directive.name == "tile" else results)
                yield directive, loop


def _located(made: Directive, cause: Directive) -> Directive:
    return Directive(made.subjects, made.name, made.args, made.options, span=cause.span)


@lru_cache(maxsize=256)
def _applied(algorithm: Algorithm, directive: Directive, spans: object) -> Algorithm:
    """The algorithm after one directive. `spans` is only part of the cache's key, for equality ignores them."""
    stages = [stage.name for stage in algorithm.stages]
    named = (*directive.subjects, *(value for _, slot, value in slots(directive) if slot.kind == "stage"))
    for name in (name for name in named if word(name) not in stages):
        raise ScheduleError(f"{algorithm.name} has no stage {word(name)}", name.span, suggest(word(name), stages))
    try:
        return _rewritten(algorithm, directive)
    except Obstacle as obstacle:
        if directive.span and _is_trivial(algorithm, subject(directive)):  # a user's schedule serves all sizes
            return algorithm
        message = f"{subject(directive)} cannot take {directive.name}: {obstacle}"
        raise ScheduleError(message, directive.span, _HINTS.get(directive.name)) from None


def _number(directive: Directive, position: int, algorithm: Algorithm) -> int:
    """A number that a directive has. A hole stands for a likely choice, as only the stages' names are wanted yet."""
    value, slot = directive.args[position], [slot for _, slot, _ in slots(directive)][position]
    if isinstance(value, Hole) and value.choices:
        value = value.choices[0]
    elif isinstance(value, Hole):
        value = as_value(slot.choices[len(slot.choices) // 2] if slot.least > 1 else 1)
    return check_number(slot, integer(value, dict(algorithm.constants)), value)


def _words(values: Sequence[Value]) -> list[str]:
    return list(map(word, values))


def _option(directive: Directive, name: str) -> str:
    """A word that a directive has as an option, or else the first that it could have."""
    value = option(directive, name)
    return value.text if isinstance(value, Word) else str(FORMS[directive.name].options[name].choices[0])


def _rewritten(algorithm: Algorithm, directive: Directive) -> Algorithm:
    name, args = subject(directive), directive.args
    is_backward = "order" in FORMS[directive.name].options and _option(directive, "order") == "down"
    match directive.name:
        case "step":
            line = timeline_of(algorithm, [name, *_words(args[1:])])
            return stepped(line, _number(directive, 0, algorithm), Barrier(_option(directive, "barrier")))
        case "carry":
            return carried(algorithm, name, _words(args))
        case "skew":
            return skewed(
                algorithm, name, word(args[0]), word(args[1]), _number(directive, 2, algorithm), _words(args[3:])
            )
        case "parallel_scan":
            return scanned(algorithm, name, _number(directive, 0, algorithm))
        case "chunk":
            reduction = reduction_in(stage_named(name, algorithm.stages), algorithm)
            return chunked(algorithm, reduction.name, _number(directive, 0, algorithm))
        case "slide":
            return slid(
                algorithm, name, word(args[0]), [_number(directive, at, algorithm) for at in range(1, len(args))]
            )
        case "checkpoint":
            return checkpointed(algorithm, name, _number(directive, 0, algorithm), _words(args[1:]))
        case "latch":
            return latched(algorithm, stage_named(name, algorithm.stages), word(args[0]), is_backward)
        case "running":
            reduction = reduction_in(stage_named(name, algorithm.stages), algorithm)
            return running(algorithm, reduction, _words(args), is_backward)
    raise CompilerBug(f"there is no rewrite for {directive.name}")
