"""Proposes what can be typed at a place. It reads only tokens, so the text need not parse."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from nautilus.lang.ir.builtins import CONSTANTS, FUNCTIONS, KEYWORDS, REDUCTIONS, TYPES
from nautilus.lang.ir.dtypes import DTYPES
from nautilus.lsp.blocks import Block, Call
from nautilus.lsp.declarations import Declarations
from nautilus.lsp.loops import Loops
from nautilus.lsp.outline import Item, Outline, Token, text_at
from nautilus.lsp.reports import StageFacts
from nautilus.schedule.directives import (
    AXES,
    FORMS,
    LEVEL,
    OF_A_REDUCTION,
    OF_A_TENSOR,
    PLACEMENTS,
    WHOLE_SCHEDULE,
    Effect,
    Level,
    Slot,
)
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.targets import TARGETS

# The names of the protocol's CompletionItemKind.
Kind = Literal["Keyword", "Function", "Variable", "Field", "Property", "Constant", "TypeParameter"]


class Proposal(NamedTuple):
    """One item in the editor's list of completions."""

    label: str
    kind: Kind
    detail: str = ""


def word_start(outline: Outline, offset: int) -> int:
    """Finds the start of the word that is being typed, which a proposal replaces."""
    item = outline.item_at(offset)
    typed = (x for x in (item.tokens if item else ()) if x.start < offset <= x.end)
    return next((x.start for x in typed if x.text[0].isalnum() or x.is_name), offset)


def proposals(outline: Outline, offset: int, stages: Mapping[str, StageFacts]) -> list[Proposal]:
    """Lists what can be typed at an offset, the likeliest first.

    `stages` are the compiler's stages of the def, or empty if it has not been checked yet.
    """
    start, item = word_start(outline, offset), outline.item_at(offset)
    before = item.before(start) if item else []
    is_in_string = any(x.start < offset < x.end and x.text[0] == '"' for x in (item.tokens if item else ()))
    if outline.is_in_comment(offset) or is_in_string:
        return []
    if item is None or _is_between_items(item, before):
        return _words(("def", "schedule"), "Keyword")
    if item.kind == "def":
        found = _in_def(outline, item, before, start)
    elif all(token.text != "{" for token in before):
        found = _in_header(outline, before)
    else:
        declared = Declarations(outline.defs.get(item.name, item), outline.source)
        found = _InBlock(declared, stages or declared.stages(), Block(item.tokens), before).proposals()
    distinct: dict[str, Proposal] = {}
    for proposal in found:
        distinct.setdefault(proposal.label, proposal)
    return list(distinct.values())


def _words(words: Iterable[object], kind: Kind) -> list[Proposal]:
    return [Proposal(str(word), kind) for word in words]


def _is_between_items(item: Item, before: Sequence[Token]) -> bool:
    """Whether the cursor, which follows these tokens of an item, is where a new def or schedule may start."""
    if item.kind == "stray" or not before:
        return True
    return Block(before).is_closed if item.kind == "schedule" else any(token.text == "}" for token in before)


def _in_def(outline: Outline, item: Item, before: Sequence[Token], offset: int) -> list[Proposal]:
    """Lists the proposals inside a def: types and sizes in its signature, and names and functions in its body."""
    declared = Declarations(item, outline.source)
    if declared.body_offset is None or offset < declared.body_offset:
        parameters = declared.parameters.values()
        if before[-1].text == ":":
            variables = (x.token.text for x in parameters if x.kind == "type variable")
            return _words((*variables, *DTYPES, "const"), "TypeParameter")
        is_in_shape = sum(token.nesting for token in before if token.text in ("[", "]")) > 0
        sizes = (x for x in parameters if x.kind in ("size", "const") and x.token.start != offset)
        return [Proposal(x.token.text, "Variable", x.kind) for x in sizes] if is_in_shape else []
    visible = (x for x in reversed(declared.visible_at(offset).values()) if x.token.start != offset)
    is_helper = all(token.text != "{" for token in item.tokens)  # which nothing closes
    return [
        *(Proposal(x.token.text, "Variable", x.kind if x.text == x.token.text else x.text) for x in visible),
        *(Proposal(name, "Function", "def") for name in outline.defs if name != item.name),
        *(Proposal(name, "Function", "reduction") for name in REDUCTIONS),
        *_words((name for name in FUNCTIONS if name not in TYPES or name in DTYPES), "Function"),
        *_words(CONSTANTS, "Constant"),
        *_words((*KEYWORDS, *(("def", "schedule") if is_helper else ())), "Keyword"),
    ]


def _in_header(outline: Outline, before: Sequence[Token]) -> list[Proposal]:
    """The proposals between `schedule` and its `{`."""
    if len(before) == 1:
        kernels = (name for name, item in outline.defs.items() if any(token.text == "->" for token in item.tokens))
        return _words(reversed(list(kernels)), "Function")
    if len(before) == 2:
        return _words(["on"], "Keyword")
    return _words(TARGETS, "Constant") if before[-1].text == "on" else []


class _InBlock:
    """The proposals inside a schedule block."""

    def __init__(
        self, declared: Declarations, stages: Mapping[str, StageFacts], whole: Block, before: Sequence[Token]
    ) -> None:
        self._declared, self._stages, self._whole = declared, stages, whole
        self._before, self._typed = before, Block(before)

    def proposals(self) -> list[Proposal]:
        last, call = self._before[-1], self._typed.calls[-1] if self._typed.calls else None
        is_open = call and not call.is_closed and all(x.text not in (";", ":") for x in self._after(call.name))
        if call and is_open:
            return self._in_when(call) if call.name.text == "when" else self._in_arguments(call)
        follows_a_result = last.text == "," and call and self._before[-2] in call.results
        if last.text == "->" or follows_a_result:
            return []  # a new name belongs here
        subjects = [*self._named("Variable", "input"), *self._stage_names()][::-1]
        if last.text == ",":
            return subjects
        return list(self._directives()) if last.text == ":" else [*self._directives(), *subjects]

    def _after(self, token: Token) -> Sequence[Token]:
        return self._before[self._before.index(token) + 1 :]

    def _named(self, kind: Kind, *kinds: str) -> list[Proposal]:
        """Proposes the def's parameters of these `kinds`, as items of the protocol's `kind`."""
        return [Proposal(name, kind, x.kind) for name, x in self._declared.parameters.items() if x.kind in kinds]

    def _stage_names(self) -> list[Proposal]:
        return [Proposal(name, "Variable", "stage") for name in self._stages]

    def _directives(self) -> Iterator[Proposal]:
        subjects = [token.text for token in self._typed.subjects]
        for name, form in FORMS.items():
            if name in WHOLE_SCHEDULE or (subjects and all(self._takes(subject, name) for subject in subjects)):
                yield Proposal(name, "Function", form.usage)

    def _takes(self, subject: str, directive: str) -> bool:
        """Whether a directive can apply to a stage or an input, after those that it has."""
        form, declared = FORMS[directive], self._declared.parameters.get(subject)
        had = {call.name.text for call in self._typed.calls_of(subject)}
        family = [stage for name, stage in self._stages.items() if subject in (name, stage.host)]
        if declared and declared.kind == "input":
            return directive in OF_A_TENSOR
        if "inline" in had or (directive in PLACEMENTS and not had.isdisjoint(PLACEMENTS)):
            return False
        if directive in had and not form.repeats and form.effect != Effect.LOOPS:
            return False
        if directive == "inline":
            return declared is None and not (subject in self._stages and self._stages[subject].reducing)
        return directive not in OF_A_REDUCTION or not family or any(stage.reducing for stage in family)

    def _in_when(self, call: Call) -> list[Proposal]:
        argument, variables = call.arguments[-1], self._named("TypeParameter", "type variable")
        if text_at(argument, 1) == "=" and any(argument[0].text == variable.label for variable in variables):
            return _words(DTYPES, "TypeParameter")
        integers = self._named("Variable", "size", "const")
        return integers if argument else [*variables, *integers, Proposal("aligned=", "Property")]

    def _in_arguments(self, call: Call) -> list[Proposal]:
        form, argument = FORMS.get(call.name.text), call.arguments[-1]
        if form is None:
            return []
        slot = call.slot(len(call.arguments) - 1)
        values = self._values(slot, call) if slot else []
        if argument or len(call.arguments) <= len(form.args):
            return values
        return [*values, *_words((f"{key}=" for key in form.options if key not in call.options), "Property")]

    def _values(self, slot: Slot, call: Call) -> list[Proposal]:
        """Lists the values that fit the argument that is being typed. After `X.` they are the loops or axes of X."""
        argument, subjects = call.arguments[-1], [token.text for token in call.subjects]
        stem = text_at(argument, len(argument) - 2) if text_at(argument, len(argument) - 1) == "." else None
        if slot.kind == "site":
            return self._sites(call, subjects, stem)
        if stem:
            return _words(AXES[::-1], "Constant") if slot is LEVEL and stem in (Level.BLOCK, Level.THREAD) else []
        if slot.kind == "loop":
            loops = Loops(self._stages, self._typed.calls)
            legal = [loops.legal_for(subject, call) for subject in subjects]
            common = (x for x in (legal[0] if legal else ()) if all(x.name in (y.name for y in own) for own in legal))
            return [_loop(loop.name, loop) for loop in common] if not argument else []
        if slot.kind == "stage":
            return [stage for stage in self._stage_names() if stage.label not in subjects]
        choices = _words((*slot.choices, *slot.rare), "Constant")
        return [*choices, *self._named("Variable", "size", "const")] if slot.kind == "number" else choices

    def _sites(self, call: Call, subjects: Sequence[str], stem: str | None) -> list[Proposal]:
        """Lists the loops at which all the subjects may be placed, even those that a later line makes."""
        loops = Loops(self._stages, self._whole.calls)
        legal = [loops.sites_for(subject, call.name.text, self._whole) for subject in subjects]
        sites = [loop for loop in (legal[0] if legal else ()) if all(loop in own for own in legal)]
        if stem is None:
            return [_loop(loop.id, loop) for loop in sites]
        return [_loop(loop.name, loop) for loop in sites if loops.owner(stem, [loop.name]) == loop.stage]


def _loop(label: str, loop: Loop) -> Proposal:
    bound = f", bound to {loop.level}" if loop.is_bound else ""
    return Proposal(label, "Field", f"{'reduction loop' if loop.reduces else 'loop'} of {loop.stage}{bound}")
