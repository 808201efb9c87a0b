"""Writes the text of a hover, in Markdown."""

from collections.abc import Iterable

from nautilus.lsp.reports import Report
from nautilus.lsp.symbols import Symbol

TENSORS = ("input", "output", "stage", "value")  # the kinds of symbol that the compiler may know more of


def _code(lines: Iterable[str]) -> str:
    return "\n".join(["```nau", *lines, "```"])


def _literal(message: str) -> str:
    return f"`` {' '.join(message.split())} ``"


def describe_symbol(symbol: Symbol) -> str:
    """Writes the hover for any name, from the text alone."""
    if symbol.kind in ("def", "directive"):
        return _code([symbol.text])
    article = "An" if symbol.kind[0] in "aeiou" else "A"
    return f"{_code([symbol.text])}\n\n{article} {symbol.kind}{f' of `{symbol.owner}`' if symbol.owner else ''}."


def describe_tensor(name: str, symbol: Symbol, checked: Report | None, placed: Report | None) -> str:
    """Writes the hover for a tensor and the reductions inside its statement: their types and placements.

    `checked` and `placed` are the reports of the quick and the slow job, or None while those run.
    """
    if checked is None:
        return f"{describe_symbol(symbol)} The def is still being checked."
    # A block has types and sizes of its own, and its rewrites make stages that the def does not have.
    typed = placed if placed and name in placed.types else checked
    if name not in typed.types:
        return "\n\n".join([describe_symbol(symbol), *_why_untyped(symbol, checked)])
    names = [name, *(other for other, stage in checked.stages.items() if stage.host == name)]
    parts = [_code(f"{other}: {typed.types[other]}" for other in names if other in typed.types)]
    if placed is None:
        parts.append("The schedule is still being completed. Hover again for the placement.")
    elif placed.failure or placed.obstacle:
        parts.append(f"No placement: {_literal(placed.failure or placed.obstacle)}")
    else:
        parts += _placement(names, placed)
    return "\n\n".join([*parts, *_assumptions(typed)])


def _why_untyped(symbol: Symbol, checked: Report) -> list[str]:
    """Explains why the compiler has no type for a tensor, if the reason is known."""
    if not checked.is_valid:
        return ["Its type is not known while the def has an error."]
    if checked.obstacle:
        return [f"No type: {_literal(checked.obstacle)}", *_assumptions(checked)]
    is_unused = symbol.kind == "stage" and symbol.text.endswith("]") and bool(checked.types)
    return ["No output needs it, so it is never computed.", *_assumptions(checked)] if is_unused else []


def _placement(names: list[str], placed: Report) -> list[str]:
    """Says where these stages are computed, and quotes their directives from the completed schedule."""
    places = [f"`{name}`: {placed.placements[name]}" for name in names if name in placed.placements]
    lines = [
        (" " * len(f"{name}: ") if at else f"{name}: ") + line
        for name in names
        for at, line in enumerate(placed.directives.get(name, ()))
    ]
    return [*places, _code([f"# on {placed.target}, untuned", *lines])] if lines else places


def _assumptions(report: Report) -> list[str]:
    if not report.assumed:
        return []
    return [f"Assumed: `{report.assumed}`. A comment `# nautilus: --set` above the def gives other values."]
