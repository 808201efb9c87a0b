"""Draws the ratios of each suite as SVG, on a logarithmic scale. Rows that lose have a colour of their own."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import rows
from model_rows import MODELS

from publishing.results import DRAWN, PUBLISHED, Measurement, Results
from publishing.tables import cards_of, loses, ratios_of

_WIDTH, _TOP, _MARGIN = 760, 52, 50  # pixels
_LINE, _CHARACTER = 17, 6.4  # pixels of a row's height, and of a letter's width on average
_CURVE_HEIGHT = 260
_WINS, _LOSES = "#2a6fb0", "#c8501e"


def charts(results: Results) -> dict[str, str]:
    """The text of each chart, by the name of its suite."""
    labels = {
        "frontier": {name: name for name in PUBLISHED["frontier"]},
        "libraries": {name: name for name in rows.SUITE},
        "models": MODELS,
    }
    drawn = {
        suite: _bars({label: results[suite][name] for name, label in names.items() if name in results[suite]})
        for suite, names in labels.items()
    }
    ratios = ratios_of(DRAWN, results["cliffs"])
    return drawn | {"cliffs": _columns(sorted(ratios.values()), cards_of([results["cliffs"][x] for x in ratios]))}


def _octaves(ratios: Iterable[float]) -> range:
    """The powers of two between which the ratios lie, and at least those from a half to 2."""
    logarithms = [-1, 1, *map(math.log2, ratios)]
    return range(math.floor(min(logarithms)), math.ceil(max(logarithms)) + 1)


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'


def _svg(title: str, height: float, parts: Sequence[str]) -> str:
    attributes = f'width="{_WIDTH}" height="{height:.0f}" font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}><rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([head, _text(10, 18, title), *parts, "</svg>\n"])


def _bars(found: Mapping[str, Measurement]) -> str:
    """A bar for each row's untuned ratio, the best first, and a dot for its tuned one."""
    bars = {label: ratio for label, x in found.items() if (ratio := x.ratio or x.tuned_ratio)}
    dots = {label: x.tuned_ratio for label, x in found.items() if x.tuned_ratio}
    octaves, bottom = _octaves([*bars.values(), *dots.values()]), _TOP + _LINE * len(bars)
    left = 20 + _CHARACTER * max(map(len, bars), default=0)

    def place(ratio: float) -> float:
        return round(left + (_WIDTH - _MARGIN - left) * (math.log2(ratio) - octaves[0]) / (len(octaves) - 1), 1)

    parts = []
    for tick in (2.0**octave for octave in octaves):
        parts.append(f'<path d="M{place(tick)} {_TOP - 4}V{bottom}" stroke="{"#222" if tick == 1 else "#ddd"}"/>')
        parts.append(_text(place(tick), _TOP - 9, f"{tick:g}", "middle"))
    for at, (label, ratio) in enumerate(sorted(bars.items(), key=lambda item: -item[1])):
        y, colour = _TOP + _LINE * (at + 0.5), _LOSES if loses(ratio) else _WINS
        parts.append(_text(left - 10, y + 4, label, "end"))
        parts.append(f'<path d="M{place(1)} {y}H{place(ratio)}" stroke="{colour}" stroke-width="11"/>')
        if label in dots:
            parts.append(f'<circle cx="{place(dots[label])}" cy="{y}" r="2.5" fill="#fff" stroke="#222"/>')
        parts.append(_text(place(max(ratio, dots.get(label, 1), 1)) + 7, y + 4, f"{ratio:.2f}", colour=colour))
    legend = "Bars are untuned, and dots tuned." if dots else "All are untuned."
    return _svg(f"The best peer's time over ours, on {cards_of(list(found.values()))}. {legend}", bottom + 8, parts)


def _columns(ratios: Sequence[float], cards: str) -> str:
    """A thin column for each of many ratios, in the order given."""
    octaves, step = _octaves(ratios), (_WIDTH - 2 * _MARGIN) / max(len(ratios), 1)

    def place(ratio: float) -> float:
        return round(_TOP + _CURVE_HEIGHT * (octaves[-1] - math.log2(ratio)) / (len(octaves) - 1), 1)

    parts = []
    for tick in (2.0**octave for octave in octaves):
        colour = "#222" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{_MARGIN} {place(tick)}H{_WIDTH - _MARGIN}" stroke="{colour}"/>')
        parts.append(_text(_MARGIN - 6, place(tick) + 4, f"{tick:g}", "end"))
    for at, ratio in enumerate(ratios):
        x, colour = _MARGIN + step * (at + 0.5), _LOSES if ratio < 1 else _WINS
        parts.append(
            f'<path d="M{x:.1f} {place(1)}V{place(ratio)}" stroke="{colour}" stroke-width="{0.8 * step:.1f}"/>'
        )
    slower = sum(ratio < 1 for ratio in ratios)
    parts.append(_text(_MARGIN + 4, place(1) - 8, f"{slower} are slower", colour=_LOSES))
    parts.append(_text(_WIDTH - _MARGIN - 4, place(1) + 17, f"{len(ratios) - slower} are faster", "end", _WINS))
    title = f"The best peer's time over ours for each of {len(ratios)} unseen programs, untuned, on {cards}."
    return _svg(title, _TOP + _CURVE_HEIGHT + 16, parts)
