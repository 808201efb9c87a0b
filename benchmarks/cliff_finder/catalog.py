"""Finds a program by its name, and lists the names of a random draw.

A drawn program's name is its family, a number and its type, as `conv-1002-bf16`. With `-tiny` after it, its sizes suit
the emulator.
"""

import re
from collections.abc import Sequence
from itertools import cycle

from cliff_finder.draft import Draft
from cliff_finder.families import FAMILIES
from cliff_finder.named import NAMED
from cliff_finder.programs import Program

DRAWN_TYPES = ("bf16", "f32")
MOST_DRAWN = 1000  # programs for one seed, whose numbers then differ from those of every other seed

# A draw goes round these. The families that are commonest in models come more than once.
_MIX = (*FAMILIES, "image_chain", "product", "conv", "reduction", "row_chain", "norm", "image_chain")
_NAME = re.compile(rf"({'|'.join(FAMILIES)})-(\d+)-({'|'.join(DRAWN_TYPES)})(-tiny)?")


def drawn_names(count: int, seed: int, types: Sequence[str], families: Sequence[str] = ()) -> list[str]:
    """The names of `count` programs. The types take turns, and a longer draw begins with the shorter one."""
    mix = families or _MIX
    names = []
    for at, family in zip(range(count), cycle(mix)):
        lap, place = divmod(at, len(mix))
        names.append(f"{family}-{seed * MOST_DRAWN + at}-{types[(lap + place) % len(types)]}")
    return names


def is_name(name: str) -> bool:
    return name in NAMED or _NAME.fullmatch(name) is not None


def program_named(name: str) -> Program:
    if name in NAMED:
        return NAMED[name]
    if not (match := _NAME.fullmatch(name)):
        raise ValueError(f"there is no program {name!r}")
    family, number, dtype, tiny = match.groups()
    draft = Draft(f"{family}-{number}", dtype, bool(tiny))
    FAMILIES[family](draft)
    return draft.program(name)
