"""Fills the marked blocks of a page. A block runs from a line such as `<!-- models training -->` to `<!-- end -->`."""

import re
from collections.abc import Callable, Iterator

from rows import EXAMPLES

from publishing import headlines, tables
from publishing.results import PublishError, Results

PAGES = ("README.md", "docs/performance.md", "docs/gallery.md")

_BLOCK = re.compile(r"^<!-- (?!end )(\S+) ?([^\n]*?) -->\n(?:(?!<!-- )[^\n]*\n)*(<!-- end -->)?", re.MULTILINE)


def _formula(_: Results, argument: str) -> Iterator[str]:
    """Quotes some defs of one file of examples/, given as `linear.nau gelu linear_gelu`."""
    file, *names = argument.split()
    if not (EXAMPLES / file).is_file():
        raise PublishError(f"there is no file examples/{file}")
    text, quoted = (EXAMPLES / file).read_text(encoding="utf-8"), []
    for name in names:
        helper_or_kernel = rf"^def {name}\((?:[\w, ]*\) = [^\n]*|.*?^}})"
        if not (match := re.search(helper_or_kernel, text, re.MULTILINE | re.DOTALL)):
            raise PublishError(f"examples/{file} has no def {name!r}")
        quoted.append(match[0])
    yield from ("```nau", f"# examples/{file}", "\n\n".join(quoted), "```")


#: What a block holds, by the first word of its mark. The rest of the mark is the function's second argument.
_KINDS: dict[str, Callable[[Results, str], Iterator[str]]] = {
    "summary": headlines.summary,
    "highlights": headlines.highlights,
    "unseen": headlines.unseen,
    "libraries": tables.libraries,
    "frontier": tables.frontier_groups,
    "polybench": tables.polybench,
    "polybench-floors": tables.polybench_floors,
    "programs": tables.programs,
    "worst-programs": tables.worst_programs,
    "models": tables.models,
    "speeds": tables.speeds,
    "formula": _formula,
}


def filled(name: str, page: str, results: Results) -> str:
    """Writes each block of a page again, and keeps all the rest."""

    def block(match: re.Match[str]) -> str:
        kind, argument, end = match.groups()
        line = page.count("\n", 0, match.start()) + 1
        try:
            if kind not in _KINDS:
                raise PublishError(f"there is no kind of block {kind!r}; choose from {', '.join(_KINDS)}")
            if not end:
                raise PublishError("the block has no `<!-- end -->`")
            return "\n".join([match[0].partition("\n")[0], *_KINDS[kind](results, argument), end])
        except PublishError as error:
            raise PublishError(f"{name}:{line}: {error}") from error
        except KeyError as error:
            raise PublishError(f"{name}:{line}: there is no group {error}") from error

    return _BLOCK.sub(block, page)
