"""Names for .nau text, from any text at all."""

import keyword
import re

from nautilus.lang.ir.builtins import CONSTANTS, FUNCTIONS, REDUCTIONS

_RESERVED = frozenset({*keyword.kwlist, *CONSTANTS, *FUNCTIONS, *REDUCTIONS, "schedule", "on", "out"})
_LONGEST = 40


class Identifiers:
    """Gives each name once. They are ASCII, and hide no keyword and no built-in name."""

    def __init__(self) -> None:
        self._taken = set(_RESERVED)

    def fresh(self, wish: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")[-_LONGEST:].lstrip("_")
        stem = stem if stem[:1].isalpha() else f"t{stem}"
        name, number = stem, 1
        while name in self._taken:
            number += 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{number}"
        self._taken.add(name)
        return name
