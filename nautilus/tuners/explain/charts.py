"""Draws scatter charts as inline SVG, which needs no script and no library. Each point has a tooltip."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

_MOST_TICKS = 7
_WIDTH, _HEIGHT = 520, 340  # of a chart; the next four are the edges of its plot
_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 500, 12, 292

Pair = tuple[float, float]


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    tip: str
    kind: str = "trial"  # its class, for the page's style


@dataclass(frozen=True)
class ChartAxis:
    title: str
    low: float
    high: float
    label: Callable[[float], str]
    is_log: bool = True

    @staticmethod
    def around(title: str, values: Sequence[float], label: Callable[[float], str]) -> "ChartAxis":
        """Returns a logarithmic axis that holds the values, with a margin."""
        low, high = min(values, default=1), max(values, default=1)
        margin = max((high / low) ** 0.05, 1.02)
        return ChartAxis(title, low / margin, high * margin, label)

    def share(self, value: float) -> float:
        """Returns how far along the axis a value lies, from 0 to 1."""
        scale: Callable[[float], float] = math.log if self.is_log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def ticks(self) -> list[float]:
        """Picks a few round numbers to mark."""
        if self.is_log and self.high > 4 * self.low:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            for digits in ((1, 2, 5), (1, 3), (1,)):
                found = [
                    x for power in powers for digit in digits if self.low <= (x := digit * 10.0**power) <= self.high
                ]
                if len(found) <= _MOST_TICKS:
                    break
            return found[:: math.ceil(len(found) / _MOST_TICKS) or 1]
        least = max((self.high - self.low) / 5, 0 if self.is_log else 1)
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(digit * unit for digit in (1, 2, 5, 10) if digit * unit >= least)
        return [step * n for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def chart(name: str, x: ChartAxis, y: ChartAxis, points: Sequence[Point], line: Sequence[Pair]) -> str:
    """Draws a scatter chart with one line through it, as SVG."""

    def across(value: float) -> str:
        return f"{_LEFT + x.share(value) * (_RIGHT - _LEFT):.1f}"

    def up(value: float) -> str:
        return f"{_BOTTOM - y.share(value) * (_BOTTOM - _TOP):.1f}"

    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(name)}">']
    for tick in x.ticks():
        parts.append(f'<path class="grid" d="M{across(tick)} {_TOP}V{_BOTTOM}"/>')
        parts.append(f'<text x="{across(tick)}" y="{_BOTTOM + 18}" text-anchor="middle">{escape(x.label(tick))}</text>')
    for tick in y.ticks():
        parts.append(f'<path class="grid" d="M{_LEFT} {up(tick)}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{up(tick)}" dy="4" text-anchor="end">{escape(y.label(tick))}</text>')
    middle = (_TOP + _BOTTOM) / 2
    parts += [
        f'<rect class="frame" x="{_LEFT}" y="{_TOP}" width="{_RIGHT - _LEFT}" height="{_BOTTOM - _TOP}"/>',
        f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 8}" text-anchor="middle">{escape(x.title)}</text>',
        f'<text transform="translate(13 {middle}) rotate(-90)" text-anchor="middle">{escape(y.title)}</text>',
        f'<polyline points="{" ".join(f"{across(a)},{up(b)}" for a, b in line)}"/>',
    ]
    for point in sorted(points, key=lambda point: point.kind == "winner"):
        place = f'cx="{across(point.x)}" cy="{up(point.y)}" r="{6 if point.kind == "winner" else 3.5}"'
        parts.append(f'<circle class="{point.kind}" {place}><title>{escape(point.tip)}</title></circle>')
    return "\n".join([*parts, "</svg>"])
