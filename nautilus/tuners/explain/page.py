"""What the HTML pages have in common. Each is one file that loads nothing and runs nothing."""

import os
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from nautilus.errors import ArgumentError

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --dim: #5b6675; --rule: #d9dee5; --paper: #fff; --well: #f4f6f9 }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e4e8ee; --dim: #9aa5b4; --rule: #343c48; --paper: #14181e; --well: #1c222b }
}
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1100px; margin: 0 auto; padding: 16px 20px 48px; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h2 { font-size: 1.1em; margin: 1.6em 0 0.3em } p { margin: 0.3em 0; color: var(--dim) }
.result { font-size: 1.3em; color: inherit }
.panels { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 0 32px }
svg text { font-size: 12px; fill: var(--dim) } .grid { stroke: var(--rule) } .frame { fill: none; stroke: var(--dim) }
polyline { fill: none; stroke: var(--ink); stroke-width: 1.5 }
.trial { fill: #3b82d6; fill-opacity: 0.6 } .winner { fill: #e8710a; stroke: var(--paper) }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: 4px 14px 4px 0; border-bottom: 1px solid var(--rule) }
th, td:not(:last-child) { white-space: nowrap }
summary { cursor: pointer; margin: 0.3em 0 }
pre { background: var(--well); padding: 12px; overflow: auto; max-height: 40em; font-size: 13px }
"""


def check_report_path(path: object) -> Path:
    """Refuses a path where the report cannot be written, before any time is spent on making it."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in (".html", ".htm"):
        raise ArgumentError(f"the report must be a file whose name ends in .html, not {str(path)!r}")
    real = Path(os.path.realpath(path))
    folder = next(parent for parent in real.parents if os.path.exists(parent))
    if (os.path.exists(real) and not real.is_file()) or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ArgumentError(f"cannot write the report to {path}")
    return real


def page(title: str, body: str) -> str:
    """Returns a whole page. The title is plain text, and the body is HTML."""
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
<h1>{escape(title)}</h1>
{body}
</html>
"""


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a table of plain texts."""
    lines = ["".join(f"<th>{escape(head)}</th>" for head in heads)]
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
