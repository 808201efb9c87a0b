"""Says what the name at a place refers to, for hovers and for going to a definition."""

from collections.abc import Mapping
from dataclasses import dataclass

from nautilus.lsp.blocks import Block
from nautilus.lsp.declarations import Declaration, Declarations
from nautilus.lsp.loops import Loops
from nautilus.lsp.outline import Item, Outline, Token, text_at
from nautilus.lsp.reports import StageFacts
from nautilus.schedule.directives import FORMS


@dataclass(frozen=True)
class Symbol:
    """What a name refers to."""

    kind: str  # a Declaration's kind, or "def", "loop" or "directive"
    text: str  # that a hover shows for it
    origin: Token | None  # where it is defined
    owner: str = ""  # the stage of a loop, or the other def of a parameter


def symbol_at(outline: Outline, item: Item, name: Token, stages: Mapping[str, StageFacts]) -> Symbol | None:
    """Finds what a name refers to. `stages` are the compiler's stages of the item's def, or empty if unknown."""
    if name is item.title:
        return _def(outline, name.text)
    if item.kind == "def":
        return _in_def(outline, item, name)
    if item.kind == "schedule":
        declared = Declarations(outline.defs.get(item.name, item), outline.source)
        return _in_block(Block(item.tokens), name, declared, stages or declared.stages())
    return None


def _def(outline: Outline, name: str) -> Symbol | None:
    item = outline.defs.get(name)
    return Symbol("def", Declarations(item, outline.source).signature, item.title) if item else None


def _declared(found: Declaration | None, owner: str = "") -> Symbol | None:
    return Symbol(found.kind, found.text, found.token, owner) if found else None


def _in_def(outline: Outline, item: Item, name: Token) -> Symbol | None:
    declared, at = Declarations(item, outline.source), item.tokens.index(name)
    if text_at(item.tokens, at + 1) == "=" and (callee := outline.defs.get(_enclosing_call(item, at))):
        owner = callee.name if callee is not item else ""
        return _declared(Declarations(callee, outline.source).parameters.get(name.text), owner)
    return _declared(declared.visible_at(name.start).get(name.text)) or _def(outline, name.text)


def _enclosing_call(item: Item, at: int) -> str:
    """Returns the name of the function in whose arguments a token stands, or an empty string."""
    depth = 0
    for before in range(at - 1, 0, -1):
        depth -= item.tokens[before].nesting
        if depth < 0:
            return item.tokens[before - 1].text if item.tokens[before].text == "(" else ""
    return ""


def _in_block(block: Block, name: Token, declared: Declarations, stages: Mapping[str, StageFacts]) -> Symbol | None:
    for number, call in enumerate(block.calls):
        subject = text_at(call.subjects, 0)
        if name is call.name:
            return Symbol("directive", FORMS[name.text].usage, None) if name.text in FORMS else None
        if name in call.results:
            return _loop(Loops(stages, block.calls[: number + 1]), subject, [name.text], declared)
        for position, argument in enumerate(call.arguments):
            if name not in argument:
                continue
            at, slot = argument.index(name), call.slot(position)
            if slot and slot.kind == "site" and text_at(argument, at - 1) == ".":
                return _loop(Loops(stages, block.calls), text_at(argument, at - 2), [name.text], declared)
            if slot and slot.kind == "loop":
                return _loop(Loops(stages, block.calls[:number]), subject, [name.text, *call.loops], declared)
            if slot and (slot.kind == "word" or text_at(argument, at + 1) == "="):
                return None
    return _tensor(name.text, declared, stages)


def _loop(loops: Loops, subject: str, names: list[str], declared: Declarations) -> Symbol | None:
    """Resolves the first of `names` as a loop. The directive's other loops tell which stage it belongs to."""
    stage, name = loops.owner(subject, names) or loops.owner(subject, names[:1]), names[0]
    if stage is None:
        return None
    origin = loops.origins.get((stage, name)) or declared.index_of(loops.stages[stage].host or stage, name)
    return Symbol("loop", f"{stage}.{name}", origin, stage)


def _tensor(name: str, declared: Declarations, stages: Mapping[str, StageFacts]) -> Symbol | None:
    """Resolves a name that the def declares, or a stage that the compiler adds.

    An added stage such as `Y_sum` is defined by the statement that it is named after.
    """
    if found := declared.targets.get(name) or declared.parameters.get(name):
        return _declared(found)
    stem = max((target for target in declared.targets if name.startswith(f"{target}_")), key=len, default=None)
    if stem is None and name not in stages:
        return None
    return Symbol("stage", name, declared.targets[stem].token if stem else None)
