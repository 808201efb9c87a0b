"""Resolves the names in a schedule: checks each stage, names new loops, and finds the reduction that a line means."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from nautilus.errors import ScheduleError, suggest
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import ZERO
from nautilus.lang.syntax.schedule_ast import Directive, Hole, Site, Value, Word
from nautilus.schedule.directives import (
    ATTACHING,
    LOOP,
    OF_A_REDUCTION,
    OF_A_TENSOR,
    RESTRUCTURING,
    WAYS,
    default_results,
    slots,
)
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.schedule import option, site_of, subject, word


def fresh(wanted: str, taken: Collection[str]) -> str:
    """The wanted name, with a number after it if it is taken."""
    return next(name for n in range(1, len(taken) + 2) if (name := f"{wanted}{n if n > 1 else ''}") not in taken)


class _Resolver:
    """Finds the stage that each directive means. A reduction inside a statement is a stage, with a parent."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self.stages = {stage.name: stage for stage in algorithm.stages}
        self.loops = {  # every name that the stage has had
            stage.name: {r.name for r in (*stage.axes, *(stage.reduction.ranges if stage.reduction else ()))}
            for stage in algorithm.stages
        }

    def check(self, name: Word, may_be_input: bool) -> None:
        inputs = [tensor.name for tensor in self.algorithm.inputs]
        if name.text in self.stages or (may_be_input and name.text in inputs):
            return
        if name.text in inputs:
            raise ScheduleError(
                f"{name.text} is an input, so it has no loops",
                name.span,
                "an input takes only cache(...) and repack(...)",
            )
        if other := dict(self.algorithm.shared).get(name.text):
            raise ScheduleError(f"{name.text} equals {other}, and is computed once", name.span, f"schedule {other}")
        if name.text in self.algorithm.unused:
            raise ScheduleError(f"no output needs {name.text}, so it is never computed", name.span)
        hint = suggest(name.text, [*self.stages, *inputs])
        raise ScheduleError(f"{self.algorithm.name} has no stage or input {name.text}", name.span, hint)

    def lifted(self, parent: str) -> list[str]:
        """The reductions that were lifted out of a stage's statement."""
        return [stage.name for stage in self.stages.values() if stage.host == parent]

    def owner(self, parent: str, loop: Word) -> str:
        """The stage that a loop's name means: the parent if it has one, else the one reduction in it that does."""
        if loop.text in self.loops[parent]:
            return parent
        owners = [stage for stage in self.lifted(parent) if loop.text in self.loops[stage]]
        if len(owners) > 1:
            message = f"{loop.text} is a loop of more than one reduction in {parent}"
            raise ScheduleError(message, loop.span, f"name one: {', '.join(owners)}")
        return owners[0] if owners else parent

    def retarget(self, directive: Directive) -> Directive:
        """Moves a directive to the reduction inside its stage, if it names loops of that or needs a reduction."""
        parent = subject(directive)
        loops = [value for _, slot, value in slots(directive) if slot is LOOP and isinstance(value, Word)]
        stage = next((owner for loop in loops if (owner := self.owner(parent, loop)) != parent), parent)
        needs_a_reduction = directive.name in OF_A_REDUCTION or option(directive, "merge") is not None
        if needs_a_reduction and not self.stages[parent].reduction and len(self.lifted(parent)) == 1:
            (stage,) = self.lifted(parent)
        for loop in loops:
            if loop.text in self.loops[parent] and loop.text not in self.loops[stage]:
                message = f"{loop.text} is a loop of {parent}, but the others here are loops of {stage}"
                raise ScheduleError(
                    message, loop.span, f"schedule {parent} and {stage} apart, and join them by compute_at"
                )
        return replace(directive, subjects=(replace(directive.subjects[0], text=stage),))

    def name_results(self, directive: Directive) -> Directive:
        """Gives default names to the loops that a directive makes, unless it names them."""
        taken = self.loops[subject(directive)]
        for name in () if directive.results else default_results(directive):
            directive = replace(directive, results=(*directive.results, Word(fresh(name, taken), directive.span)))
            taken.add(directive.results[-1].text)
        taken.update(result.text for result in directive.results)
        return directive

    def with_sites(self, directive: Directive) -> Directive:
        """The directive with each site moved to the stage that has its loop."""
        if directive.name == "bind":  # its `block.x` only looks like a site
            return directive
        options = tuple((key, self.site(value)) for key, value in directive.options)
        return replace(directive, args=tuple(map(self.site, directive.args)), options=options)

    def site(self, value: Value) -> Value:
        match value:
            case Hole(_, choices):
                return replace(value, choices=tuple(map(self.site, choices)))
            case Site(stage, loop, span):
                self.check(Word(stage, span), may_be_input=False)
                return replace(value, stage=self.owner(stage, Word(loop, span)))
        return value


def _stored(placing: Directive, directives: Sequence[Directive]) -> list[Directive]:
    """A store_root for the stage of a directive, unless it has one."""
    has_one = any(other.name == "store_root" and subject(other) == subject(placing) for other in directives)
    return [] if has_one else [replace(placing, name="store_root", args=(), options=())]


def resolve_names(directives: Sequence[Directive], algorithm: Algorithm) -> tuple[Directive, ...]:
    """The directives, each with the stage that it means as its subject, and with names for all new loops."""
    names, resolved = _Resolver(algorithm), []
    for directive in (d for d in directives if d.name == "interleave" and subject(d) in names.loops):
        names.loops[subject(directive)].update(f"{word(x)}_{end}" for x in directive.args for end in ("phase", "tile"))
    for directive in directives:
        if directive.name not in ("clone_in", *WAYS):  # which have checked their names, and may have replaced the stage
            names.check(directive.subjects[0], may_be_input=directive.name in OF_A_TENSOR)
        is_direct = directive.name in (*OF_A_TENSOR, *RESTRUCTURING)
        resolved.append(directive if is_direct else names.name_results(names.retarget(directive)))
        if option(directive, "merge") and subject(resolved[-1]) != subject(directive):
            resolved += _stored(resolved[-1], directives)  # the rest of the statement reads it, in a later kernel
    # Sites are read last, since one may name a loop that a later line makes.
    return tuple(map(names.with_sites, resolved))


def without_moot(directives: Sequence[Directive], algorithm: Algorithm) -> list[Directive]:
    """Drops the directives for stages that are gone, or have lost their loops, at the sizes of this algorithm.

    Names are resolved for all values of the dynamic sizes. At 0 or 1 a recurrence may have nothing to repeat: the
    stages that `step` would add do not exist, and its empty reductions have become maps.
    """
    stages = {stage.name: stage for stage in algorithm.stages}
    present = {name for name, stage in stages.items() if not _has_lost_its_reduction(stage, directives)}
    present |= {tensor.name for tensor in algorithm.inputs}

    def applies(directive: Directive) -> bool:
        has_its_site = directive.name not in ATTACHING or site_of(directive).stage in present
        return directive.name in RESTRUCTURING or (subject(directive) in present and has_its_site)

    return list(filter(applies, directives))


def _has_lost_its_reduction(stage: Stage, directives: Sequence[Directive]) -> bool:
    """Whether a stage is an empty map, though directives name a loop over its terms or treat it as a reduction."""
    if stage.reduction or all(extent_of(axis) is not ZERO for axis in stage.axes):
        return False
    own = [d for d in directives if subject(d) == stage.name and d.name not in RESTRUCTURING]
    if any(d.name == "interleave" for d in own):  # it has more loops than axes
        return False
    loops = {axis.name for axis in stage.axes} | {result.text for d in own for result in d.results}
    named = {word(value) for d in own for _, slot, value in slots(d) if slot is LOOP}
    named |= {site_of(d).loop for d in directives if d.name in ATTACHING and site_of(d).stage == stage.name}
    return not named <= loops or any(d.name in OF_A_REDUCTION for d in own)
