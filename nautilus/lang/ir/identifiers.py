"""Makes valid .nau identifiers from any text."""

import keyword
import re

from nautilus.lang.ir.builtins import CONSTANTS, FUNCTIONS, REDUCTIONS

_RESERVED = frozenset({*keyword.kwlist, *CONSTANTS, *FUNCTIONS, *REDUCTIONS, "schedule", "on", "out"})
_LONGEST = 40  # characters; a longer name keeps its end, which tells a model's layers apart


class Identifiers:
    """Hands out unique identifiers. They are ASCII, and hide no keyword and no built-in name."""

    def __init__(self) -> None:
        self._taken = set(_RESERVED)

    def fresh(self, preferred: str) -> str:
        """Returns an unused identifier that resembles the text, with a number added if need be."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", preferred).strip("_")[-_LONGEST:].lstrip("_")
        stem = stem if stem[:1].isalpha() else f"t{stem}"
        name, number, separator = stem, 1, "_" if stem[-1].isdigit() else ""
        while name in self._taken:
            number += 1
            name = f"{stem}{separator}{number}"
        self._taken.add(name)
        return name
