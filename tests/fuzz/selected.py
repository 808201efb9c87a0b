"""Random programs whose tiles data selects: groups, adapters, pages and masks, with tables that are often bad."""

from dataclasses import replace

import numpy as np
from fuzz.drawing import Case
from fuzz.schedules import RandomSchedule

_FACTORS = (2, 3, 8, 16, 16, 32, 64)
_STRAYS = (-1, -1, -7, 10**9, -(2**31), 2**31 - 1)


def draw_selected(rng):
    """A case with its own tables, and mostly with the directive that follows them."""
    sizes = {"I": (1, 7, 40, 70, 136), "J": (8, 16, 24, 33), "K": (8, 16, 24, 40), "E": (1, 3, 5)}
    given = {name: rng.choice(choices) for name, choices in sizes.items()} | {"T": rng.choice(("bf16", "f16", "f32"))}
    params, term, directive, tables = rng.choice((_groups, _adapters, _adapters, _masked, _masked, _pages))(rng, given)
    epilogue = rng.choice(("{}", "{}", "{} + B[i, j]", "max({}, 0) * B[i, j]")).format(f"sum({term})")
    text = f"def f(X: T[I, K], B: T[I, J], {params}) -> Y: T[I, J] {{\n  Y[i, j] = {epilogue}\n}}"
    target = rng.choice(("sm_90a", "sm_120", "sm_80"))
    chances = {"I": 0.3, "E": 0.1, "K": 0.1}
    dynamic = tuple(name for name, chance in chances.items() if name in given and rng.random() < chance)
    schedule = RandomSchedule(rng, text, given, target, dynamic)
    first = [directive.format(rng.choice(_FACTORS))] if directive and rng.random() < 0.85 else []
    case = Case(text, schedule.draw(first), given, target, dynamic)
    return replace(case, tables=tables, poisoned=rng.choice(("", "", "X", "W")))


def _table(rng, values):
    """The values, of which a few may be far out of range."""
    share = rng.choice((0, 0, 0.1, 0.5))
    return np.array([rng.choice(_STRAYS) if rng.random() < share else value for value in values], np.int32)


def _offsets(rng, count, last):
    cuts = [rng.randint(0, last) for _ in range(count + 1)]
    if rng.random() < 0.5:
        cuts[0], cuts[-1] = 0, last
    return _table(rng, sorted(cuts) if rng.random() < 0.8 else cuts)


def _weight(rng, group):
    """The declaration of one matrix for each group, and a read of it."""
    shape, place = rng.choice((("J, K", "j, k"), ("K, J", "k, j")))
    return f"W: T[E, {shape}]", f"W[{group}, {place}]"


def _groups(rng, given):
    weights, read = _weight(rng, "e")
    term = f"X[i, k] * {read} for e < E, k if Start[e] <= i < Start[e + 1]"
    tables = {"Start": _offsets(rng, given["E"], given["I"])}
    return f"{weights}, Start: i32[E + 1]", term, "Y: segment({}, i)", tables


def _adapters(rng, given):
    weights, read = _weight(rng, "{}")
    chosen = read.format("Id[i]")
    terms = f"pad({chosen}, 0) for k", f"edge({chosen}) for k", f"{read.format('e')} for e, k if Id[i] == e"
    picked = [rng.randrange(given["E"]) for _ in range(given["I"])]
    tables = {"Id": _table(rng, sorted(picked) if rng.random() < 0.3 else picked)}
    return f"{weights}, Id: i32[I]", f"X[i, k] * {rng.choice(terms)}", "Y: segment({}, i)", tables


def _masked(rng, given):
    over = rng.choice(
        (
            "k in Lo[i]..Hi[i]",
            "k < Hi[i]",
            "k if Lo[i] <= k",
            "k if Lo[i // 8] == pad(Hi[k // 8], 0)",
            "k if pad(Hi[i // 16 + k // 8], 0) % 2 == 0 and k <= i",
        )
    )
    del given["E"]
    tables = {name: _offsets(rng, given["I"] - 1, given["K"]) for name in ("Lo", "Hi")}
    return "W: T[K, J], Lo: i32[I], Hi: i32[I]", f"X[i, k] * W[k, j] for {over}", "Y: skip({}, i, k)", tables


def _pages(rng, given):
    page, length = rng.choice((3, 8, 16)), rng.choice(("", " < Length[0]"))
    read = rng.choice(("pad({}, 0)", "edge({})")).format(f"W[pad(Table[k // {page}], -1), k % {page}, j]")
    tables = {"Table": _table(rng, [rng.randrange(given["E"]) for _ in range(14)])}
    tables["Length"] = _table(rng, [rng.randint(0, given["K"])])
    return f"W: T[E, {page}, J], Table: i32[14], Length: i32[1]", f"X[i, k] * {read} for k{length}", "", tables
