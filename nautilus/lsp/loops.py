"""Follows the loops of each stage through a block's directives, and says which of them a directive can take.

The compiler's own loop nests decide. Extents and factors are left out, so nothing here depends on sizes.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from nautilus.errors import ScheduleError
from nautilus.lang.ir.expr import ONE
from nautilus.lang.ir.graphs import reachable
from nautilus.lang.syntax.schedule_ast import Directive, Formula, Site, Value, Word
from nautilus.lsp.blocks import Block, Call
from nautilus.lsp.outline import Token, text_at
from nautilus.lsp.reports import StageFacts
from nautilus.schedule.directives import FORMS, Effect, Level, check_form, default_results
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.loop_nest import Loop, Nest


def first_nest(name: str, stage: StageFacts) -> Nest:
    """Returns a stage's loop nest before any directive, with every extent 1."""
    return Nest.of(name, dict.fromkeys(stage.axes, ONE), dict.fromkeys(stage.reducing, ONE))


def applied(nest: Nest, directive: Directive) -> Nest:
    """Applies a directive to a nest, with 1 for each factor and `block` for each level that is left to the tuner."""
    if FORMS[directive.name].effect != Effect.LOOPS:
        return nest
    kept = {"split": 1, "tile": 2}.get(directive.name, len(directive.args))  # the loops, which the factors follow
    args = (*directive.args[:kept], *(Formula(ONE) for _ in directive.args[kept:]))
    options = tuple((key, x if isinstance(x, Word | Site) else Word(Level.BLOCK)) for key, x in directive.options)
    return nest.apply(replace(directive, args=args, options=options), {})


def all_loops(nest: Nest) -> list[Loop]:
    return [*([nest.launch_loop] if nest.launch_loop else []), *nest.loops]


class Loops:
    """The loops of all stages after some directives. A directive that is wrong or unfinished is passed over."""

    def __init__(self, stages: Mapping[str, StageFacts], calls: Iterable[Call]) -> None:
        self.stages = stages
        self.nests = {name: first_nest(name, stage) for name, stage in stages.items()}
        self.origins: dict[tuple[str, str], Token] = {}  # where each new loop is named, or else made
        for call in (call for call in calls if call.is_closed):
            for subject in call.subjects:
                with suppress(ScheduleError):
                    self._apply(subject.text, call)

    def family(self, stage: str) -> list[str]:
        """Lists a stage and the reductions inside its statement, whose loops can be named through it."""
        return [
            name for name in (stage, *(x for x in self.stages if self.stages[x].host == stage)) if name in self.nests
        ]

    def owner(self, subject: str, loops: Iterable[str]) -> str | None:
        """Finds the stage of the subject's family that has these loops. None if there is no such stage, or several."""
        if subject not in self.nests:
            return None
        foreign = next((name for name in loops if name not in self.nests[subject].names), None)
        owners = [name for name in self.family(subject) if foreign in self.nests[name].names] if foreign else [subject]
        return owners[0] if len(owners) == 1 else None

    def legal_for(self, subject: str, call: Call) -> list[Loop]:
        """Lists the loops that may come next in an unfinished directive, for one of its subjects."""
        name, family = call.name.text, self.family(subject)
        named = call.loops_before(len(call.arguments) - 1)
        if FORMS[name].effect not in (Effect.LOOPS, Effect.KERNEL):  # the others act on indices, wherever they stand
            indices = (loop for stage in family for loop in first_nest(stage, self.stages[stage]).loops)
            return [loop for loop in indices if loop.name not in named]
        loops = (loop for stage in family for loop in self.nests[stage].loops)
        own = (loop for loop in loops if self.owner(subject, [*named, loop.name]) == loop.stage)
        return [loop for loop in own if loop.name not in named and self._takes(name, named, loop)]

    def sites_for(self, subject: str, directive: str, block: Block) -> list[Loop]:
        """Lists the loops at which a directive may put a stage or a cache.

        It judges only by who reads the subject, and by the placements that the block has.
        """
        readers = {name: [x for x in self.stages if name in self.stages[x].reads] for name in (subject, *self.stages)}
        downstream = set(reachable(readers, readers[subject]))
        if directive == "cache":
            hosts = downstream | {subject}
        else:
            hosts = (set(self.stages) if directive in ("compute_with", "roll") else downstream) - {subject}
        placed = {(token.text, call.name.text) for call in block.calls for token in call.subjects}
        kept = (name for name in reversed(self.nests) if name in hosts and (name, "inline") not in placed)
        loops = [loop for name in kept for loop in all_loops(self.nests[name])]
        if directive == "compute_at" and (subject, "store_root") not in placed:
            return [x for x in loops if not any(self._is_outside(reader, x, block) for reader in readers[subject])]
        return [loop for loop in loops if loop.reduces or directive != "roll"]

    def _is_outside(self, reader: str, loop: Loop, block: Block) -> bool:
        """Whether the block computes a reader further out than this loop, in the same nest."""
        order = [other.name for other in all_loops(self.nests[loop.stage])]
        sites = (call.arguments[0] for call in block.calls_of(reader) if call.name.text == "compute_at")
        return any(text_at(x, 0) == loop.stage and text_at(x, 2) in order[: order.index(loop.name)] for x in sites)

    def _takes(self, directive: str, named: Sequence[str], loop: Loop) -> bool:
        """Whether a directive can take this loop after those that it has `named`."""
        nest = self.nests[loop.stage]
        if directive == "group":
            return loop.level == Level.BLOCK or loop.is_free  # completion may bind it
        if directive in ("reorder", "reverse"):
            return True
        if directive == "fuse" and not named:
            return any(self._takes(directive, [loop.name], other) for other in nest.loops)
        if directive not in ("fuse", "vectorize"):
            return loop.is_free
        try:
            applied(nest, Directive((), directive, tuple(map(Word, (*named, loop.name))), (), (Word(""),)))
        except ScheduleError:
            return False
        return True

    def _apply(self, subject: str, call: Call) -> None:
        """Applies a finished directive to the loops of one subject, and notes where its new loops are named."""
        name = call.name.text
        if name not in FORMS or FORMS[name].effect != Effect.LOOPS:
            return
        options = tuple((Word(key), _level(value)) for key, value in call.options.items())
        args = tuple(Word(argument[0].text) for argument in call.positional)
        directive = Directive((Word(subject),), name, args, options, tuple(Word(x.text) for x in call.results))
        check_form(directive)
        if (stage := self.owner(subject, call.loops)) is None:
            return
        made = {token.text: token for token in call.results}
        if not made:
            for default in default_results(directive):
                made[fresh(default, {*self.nests[stage].names, *made})] = call.name
        if len(made) == len(default_results(directive)):
            self.nests[stage] = applied(self.nests[stage], replace(directive, results=tuple(map(Word, made))))
            self.origins |= {(stage, loop): token for loop, token in made.items()}


def _level(tokens: Sequence[Token]) -> Value:
    """Reads the value of `to=`. A hole, or a value that is not typed yet, counts as `block`."""
    if text_at(tokens, 1) == ".":
        return Site(tokens[0].text, text_at(tokens, 2))
    return Word(tokens[0].text if tokens and tokens[0].is_name else Level.BLOCK)
