"""Prints the results: a line for each program as it comes, and a ranking with a summary at the end."""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping

from workers import Result

FLAGS = (  # the gravest first
    *("crash", "refusal", "fallback", "spills", "serialized", "no tensor cores", "strided", "narrow", "workspace"),
    "slow",
)
_CLIFF = 0.8  # of the best peer's speed


def over_floor(result: Result) -> float:
    """Our time over the floor: as measured, or else as estimated. It is 0 where there is no time."""
    seconds = result["seconds"]["nautilus"] if "seconds" in result else result.get("estimate")
    return float(seconds / result["floor"]) if seconds else 0


def ratio(result: Result) -> float | None:
    """The best peer's time over ours."""
    peers = [seconds for rival, seconds in result.get("seconds", {}).items() if rival != "nautilus"]
    return min(peers) / result["seconds"]["nautilus"] if peers else None


def has_failed(result: Result) -> bool:
    kinds = {kind for kind, _ in result.get("flags", ())}
    return "failure" in result or "wrong" in result or not kinds.isdisjoint({"crash", "refusal"})


def line(name: str, result: Result) -> str:
    """All that is known of a program, in brief."""
    parts = []
    if found := ratio(result):
        parts.append(f"{found:.2f} of the best peer")
    if over_floor(result):
        times = result.get("seconds") or {"estimate": result["estimate"]}
        listed = ", ".join(f"{rival} {seconds * 1e6:.0f}" for rival, seconds in times.items())
        parts.append(f"{over_floor(result):.1f} x floor ({listed} us)")
    parts += sorted({kind for kind, _ in result.get("flags", ())} - {"slow"}, key=FLAGS.index)
    if result.get("fallbacks"):
        parts.append("fallback")
    if "wrong" in result:
        parts.append(f"WRONG: {result['wrong']}")
    if "failure" in result:
        parts.append(f"FAILED: {_gist(result['failure'])}")
    return f"{name:30} {'; '.join(parts) or 'right, and not timed'}"


def _gist(failure: str) -> str:
    """The line of a traceback that names the last error, or else the first line."""
    return str((re.findall(r"^[\w.]+: .*", failure, re.MULTILINE) or failure.splitlines()[:1])[-1])[:200]


def _details(name: str, result: Result) -> Iterator[str]:
    yield line(name, result)
    yield f"    {result['program']}"
    for kind, what in result.get("flags", ()):
        yield f"    {kind}: {what.splitlines()[0]}"
    for fallback in result.get("fallbacks", ()):
        yield f"    fallback: {fallback}"
    for kernel, seconds in result.get("kernel seconds", {}).items():
        yield f"    {seconds * 1e6:8.1f} us {kernel[:80]}"


def _badness(result: Result) -> tuple[bool, float, float]:
    return has_failed(result), -(ratio(result) or 0), over_floor(result)


def report(results: Mapping[str, Result], worst: int) -> Iterator[str]:
    """The worst programs in detail, and then the distribution of all."""
    shown = {name: x for name, x in results.items() if "seconds" in x or "flags" in x or has_failed(x)}
    for name in sorted(shown, key=lambda name: _badness(shown[name]), reverse=True)[:worst]:
        yield from _details(name, shown[name])
    timed = {name: x for name, x in shown.items() if "seconds" in x and not has_failed(x)}
    if timed:
        yield "\nFurthest above the floor:"
        yield from (line(name, timed[name]) for name in sorted(timed, key=lambda x: -over_floor(timed[x]))[:worst])
    yield f"\nPrograms: {len(results)}. Failed, refused or wrong: {sum(map(has_failed, results.values()))}."
    counts = Counter(kind for x in shown.values() for kind in {kind for kind, _ in x.get("flags", ())})
    if counts:
        yield "Flagged: " + ", ".join(f"{kind} {counts[kind]}" for kind in FLAGS if counts[kind]) + "."
    if floors := [over_floor(x) for x in shown.values() if over_floor(x)]:
        mean, kind = statistics.geometric_mean(floors), "Time" if timed else "Estimate"
        yield f"{kind} over the floor: geometric mean {mean:.2f}, maximum {max(floors):.2f}."
    yield from _distribution(timed)


def _distribution(timed: Mapping[str, Result]) -> Iterator[str]:
    """A table of the ratios for each family, for each type, and for all."""
    families, types = dict[str, list[float]](), dict[str, list[float]]()
    for name, result in timed.items():
        if found := ratio(result):
            families.setdefault(name.partition("-")[0] if "-" in name else "named", []).append(found)
            types.setdefault(result["type"], []).append(found)
    if not types:
        return
    yield "\nThe best peer's time over ours:\n"
    yield f"| Programs | Count | Geometric mean | Minimum | At 1.0 or better | Under {_CLIFF} |"
    yield "| --- | ---: | ---: | ---: | ---: | ---: |"
    everything = [found for ratios in types.values() for found in ratios]
    for group, ratios in (*sorted(families.items()), *sorted(types.items()), ("all", everything)):
        level, cliffs = sum(x >= 1 for x in ratios) / len(ratios), sum(x < _CLIFF for x in ratios)
        mean = statistics.geometric_mean(ratios)
        yield f"| {group} | {len(ratios)} | {mean:.2f} | {min(ratios):.2f} | {level:.0%} | {cliffs} |"
