"""The report on a search: one HTML page that loads nothing and runs nothing."""

import statistics
from collections.abc import Sequence
from html import escape
from itertools import accumulate

from nautilus.schedule.problem import Problem
from nautilus.targets import Target
from nautilus.tuners.explain.charts import ChartAxis, Point, chart
from nautilus.tuners.explain.page import page, table
from nautilus.tuners.results import Trial, TuneResult, format_candidate, format_seconds

_LISTED = 10  # of the fastest candidates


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
