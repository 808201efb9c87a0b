"""The report on a search: one HTML page that loads nothing and runs nothing.

Its scatter charts are inline SVG, which needs no script and no library, and each point has a tooltip.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import accumulate

from nautilus.schedule.problem import Problem
from nautilus.targets import Target
from nautilus.tuners.explain.page import page, table
from nautilus.tuners.results import Trial, TuneResult, format_candidate, format_seconds

_MOST_TICKS = 7
_WIDTH, _HEIGHT = 520, 340  # of a chart; the next four are the edges of its plot
_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 500, 12, 292

Pair = tuple[float, float]
_LISTED = 10  # of the fastest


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


def report_page(result: TuneResult, problem: Problem, source: str, tuner: str, cost_model: str) -> str:
    """Returns the HTML of the report. `source` is the winner's CUDA."""
    algorithm, kind = problem.algorithm, "measured" if result.measured else "estimated"
    settings = ", ".join(f"{name}={value}" for name, value in (*algorithm.types, *algorithm.constants))
    about = f"{problem.target.card} ({problem.target.name}); the tuner {tuner}, with the cost model {cost_model}"
    timed = [trial for trial in result.history if trial.outcome.seconds]
    panels = _progress(result, kind), _agreement(result, timed), _roofline(result, timed, problem.target, kind)
    best = sorted(timed, key=lambda trial: trial.seconds)[:_LISTED]
    fastest = [(format_seconds(t.seconds), format_seconds(t.estimate), _difference(t, best[0])) for t in best]
    body = f"""<p>{escape("; ".join(filter(None, [settings, about])))}</p>
<p class="result">{escape(str(result))}</p>
<ul>{"".join(f"<li>{escape(note)}</li>" for note in result.notes)}</ul>
<div class="panels">{"".join(f"<section>{panel}</section>" for panel in (*panels, _failures(result)))}</div>
<h2>The fastest candidates</h2>
{table((kind.capitalize(), "Roofline", "Candidate"), fastest)}
<h2>The winner's schedule</h2>
<pre>{escape(result.schedule)}</pre>
<h2>The winner's code</h2>
<pre>{escape(source)}</pre>"""
    return page(f"Tuning {algorithm.name}", body)


def _difference(trial: Trial, first: Trial) -> str:
    """Describes a candidate by the holes in which it differs from the first, if they have one sketch."""
    if trial is first or trial.candidate.sketch != first.candidate.sketch:
        return format_candidate(trial.candidate)
    changed = (
        f"{name}={value}" for name, value in trial.candidate.values if (name, value) not in first.candidate.values
    )
    return f"the first, with {', '.join(changed)}"


def _point(x: float, y: float, trial: Trial, result: TuneResult) -> Point:
    tip = f"{format_seconds(trial.seconds)}: {format_candidate(trial.candidate)}"
    return Point(x, y, tip, "winner" if trial.candidate == result.winner else "trial")


def _progress(result: TuneResult, kind: str) -> str:
    trials = [trial for trial in result.history if trial.outcome.failure not in ("infeasible", "pruned")]
    points = [_point(n, trial.seconds, trial, result) for n, trial in enumerate(trials, 1) if trial.outcome.seconds]
    bests, ends = accumulate((point.y for point in points), min), [*(point.x for point in points[1:]), len(trials)]
    line = [(x, best) for point, best, end in zip(points, bests, ends, strict=False) for x in (point.x, end)]
    x = ChartAxis("trial", 0, len(trials) + 1, "{:.0f}".format, is_log=False)
    y = ChartAxis.around(f"{kind} time", [point.y for point in points], format_seconds)
    words = "The line is the best so far, and the winner is orange."
    return f"<h2>Progress</h2><p>{words}</p>{chart('Progress', x, y, points, line)}"


def _agreement(result: TuneResult, timed: Sequence[Trial]) -> str:
    name = "Predicted against measured"
    points = [_point(trial.predicted, trial.seconds, trial, result) for trial in timed if trial.predicted]
    if not result.measured or not points:
        return f"<h2>{name}</h2><p>Nothing was measured, so there is nothing to compare the predictions with.</p>"
    error = statistics.median(abs(point.x / point.y - 1) for point in points)
    times = [time for point in points for time in (point.x, point.y)]
    x, y = (ChartAxis.around(title, times, format_seconds) for title in ("predicted time", "measured time"))
    words = f"Each was predicted before it was measured. The median error is {error:.0%}."
    return f"<h2>{name}</h2><p>{words}</p>{chart(name, x, y, points, [(x.low, x.low), (x.high, x.high)])}"


def _roofline(result: TuneResult, timed: Sequence[Trial], target: Target, kind: str) -> str:
    points = []
    for trial in timed:
        operations = trial.features.get("operations", 0) + trial.features.get("tensor_operations", 0)
        if operations and (moved := trial.features.get("memory_bytes")):
            points.append(_point(operations / moved, operations / trial.seconds / 1e12, trial, result))
    if not points:
        return "<h2>Roofline</h2><p>The kernel does no arithmetic, so only the rate of memory bounds it.</p>"
    on_tensor_cores = any(trial.features.get("tensor_operations") for trial in timed)
    peak, slope = (target.tensor_rate if on_tensor_cores else target.fma_rate) / 1e12, target.memory_rate / 1e12
    ridge = peak / slope
    x = ChartAxis.around("operations a byte of memory", [ridge / 3, ridge * 3, *(p.x for p in points)], "{:g}".format)
    y = ChartAxis.around(f"{kind} TFLOP/s", [peak, x.low * slope, *(point.y for point in points)], "{:g}".format)
    line = [(x.low, x.low * slope), (ridge, peak), (x.high, peak)]
    words = f"The roof is the target's {slope:.3g} TB/s and {peak:.3g} TFLOP/s. Counts are estimated."
    return f"<h2>Roofline</h2><p>{words}</p>{chart('Roofline', x, y, points, line)}"


def _failures(result: TuneResult) -> str:
    firsts = {trial.outcome.failure: trial.outcome.detail for trial in reversed(result.history)}
    counts = sorted(result.failures.items(), key=lambda item: -item[1])
    rows = [(cause, str(number), firsts.get(cause, "")) for cause, number in counts]
    return "<h2>Failures</h2>" + (table(("Cause", "Candidates", "The first"), rows) if rows else "<p>None.</p>")
