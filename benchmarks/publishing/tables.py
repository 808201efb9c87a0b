"""Formats the results of each suite as Markdown tables."""

# ruff: noqa: RUF001

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

import frontier_rows.catalog as frontier
import rows
from cliff_finder.catalog import DRAWN_TYPES, program_named
from cliff_finder.named import NAMED
from model_rows import GROUPS as MODEL_GROUPS
from model_rows import MODELS
from polybench_cases.catalog import CATEGORIES, CATEGORY_OF

from publishing.results import DRAWN, PUBLISHED, Measurement, Measurements, PublishError, Results

Cells = dict[str, str]  # by the heading of their column

CLIFF = 0.8  # of the best peer's speed
_SHORT_TYPES = {"bfloat16": "bf16", "float32": "f32", "float8_e4m3fn": "fp8", "int8": "i8", "int32": "i32"}
_KERNEL_TIMES = "Kernels, with their times in µs"
_TEXT_COLUMNS = (
    "Row",
    "Suite",
    "Kernel",
    "Model",
    "Program",
    "Programs",
    "Category",
    "Sizes",
    "Code",
    "Best peer",
    "Card",
    _KERNEL_TIMES,
)
_WORST_PROGRAMS = 8


def loses(ratio: float) -> bool:
    """Whether a ratio is under 1 as it is printed."""
    return round(ratio, 2) < 1


def format_ratio(ratio: float | None) -> str:
    """Two decimals, in bold if the peer is faster."""
    if ratio is None:
        return ""
    return f"**{ratio:.2f}**" if loses(ratio) else f"{ratio:.2f}"


def _micro(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def _scaled(value: float | None, unit: float, form: str = ".2f") -> str:
    return "" if value is None else format(value / unit, form)


def cards_of(measurements: Sequence[Measurement]) -> str:
    """Names the cards that some rows came from, as in "an NVIDIA H200"."""
    return " and ".join(f"an {card}" for card in sorted({x.card for x in measurements}))


def markdown(table: Sequence[Cells]) -> Iterator[str]:
    """The lines of a table. A column with nothing in it is left out."""
    headings = [heading for heading in table[0] if any(cells[heading] for cells in table)]
    rule = ["---" if heading in _TEXT_COLUMNS else "---:" for heading in headings]
    for line in (headings, rule, *([cells[heading] for heading in headings] for cells in table)):
        yield f"| {' | '.join(line)} |"


def row_table(names: Sequence[str], found: Measurements, cells: Callable[[str, Measurement], Cells]) -> Iterator[str]:
    """A table of the rows that have a time, and under it their card and what became of the others."""
    timed = {name: found[name] for name in names if name in found and not found[name].failure}
    if timed:
        has_one_card = len({x.card for x in timed.values()}) == 1
        table = [cells(name, x) | {"Card": "" if has_one_card else x.card} for name, x in timed.items()]
        yield from (*markdown(table), "", f"Measured on {cards_of(list(timed.values()))}.")
    for peers in dict.fromkeys(x.skipped_peers for x in timed.values() if x.skipped_peers):
        lacking = " and ".join(f"`{name}`" for name, x in timed.items() if x.skipped_peers == peers)
        yield f"{peers} could not be run as a peer of {lacking}."
    yield from _absences(names, found)


def _absences(names: Sequence[str], found: Measurements) -> Iterator[str]:
    yield from (
        f"`{name}` has no time: {found[name].failure}." for name in names if name in found and found[name].failure
    )
    if missing := [f"`{name}`" for name in names if name not in found]:
        yield f"Not measured: {', '.join(missing)}."


def _sizes(name: str) -> str:
    """What a row of the frontier computes, or the type and the shapes of the first inputs of a library's row."""
    if name in frontier.ROWS:
        return frontier.ROWS[name].about
    inputs = rows.ROWS[name].inputs
    shapes = dict.fromkeys("×".join(map(str, x.shape)) for x in inputs[:2])
    return f"{_SHORT_TYPES[inputs[0].dtype]} {', '.join(shapes)}"


def _target(least_ratio: float | None, most_seconds: float | None, x: Measurement) -> str:
    if least_ratio:
        is_missed = x.final_ratio is not None and round(x.final_ratio, 2) < least_ratio
        return f"{least_ratio:g} (missed)" if is_missed else f"{least_ratio:g}"
    if most_seconds:
        is_missed = x.final_seconds is not None and x.final_seconds > most_seconds
        return f"{_micro(most_seconds)} µs (missed)" if is_missed else f"{_micro(most_seconds)} µs"
    return ""


def _speed(name: str, x: Measurement) -> Cells:
    return {
        "Row": f"`{name}`",
        "Sizes": _sizes(name),
        "Untuned µs": _micro(x.seconds),
        "Tuned µs": _micro(x.tuned_seconds),
        "Best peer": x.peer,
        "Untuned ratio": format_ratio(x.ratio),
        "Tuned ratio": format_ratio(x.tuned_ratio),
    }


def _floor(x: Measurement) -> Cells:
    times = f"{x.final_seconds / x.floor_seconds:,.1f}" if x.final_seconds and x.floor_seconds else ""
    return {"Floor µs": _micro(x.floor_seconds), "Times the floor": times}


def _memory(x: Measurement) -> Cells:
    return {"Peak GB": _scaled(x.peak_bytes, 1e9), "Peer's GB": _scaled(x.peer_peak_bytes, 1e9)}


def libraries(results: Results, section: str) -> Iterator[str]:
    """One section of `run.py`'s rows."""

    def cells(name: str, x: Measurement) -> Cells:
        return _speed(name, x) | {
            "Target": _target(rows.ROWS[name].target, None, x),
            "Of the roofline": _scaled(x.floor_seconds, x.final_seconds or 1, ".0%"),
            "Tuning s": _scaled(x.tuning_seconds, 1, ".0f"),
        }

    return row_table([row.name for row in rows.SECTIONS[section]], results["libraries"], cells)


def frontier_groups(results: Results, groups: str) -> Iterator[str]:
    """Some groups of `frontier.py`'s rows. Memory is shown for those that train."""
    names = [row.name for group in groups.split() for row in frontier.GROUPS[group]]
    shows_memory = all(name.startswith(("train_", "adamw")) for name in names)

    def cells(name: str, x: Measurement) -> Cells:
        target = _target(frontier.ROWS[name].target, frontier.ROWS[name].most_seconds, x)
        return _speed(name, x) | {"Target": target} | _floor(x) | (_memory(x) if shows_memory else {})

    return row_table(names, results["frontier"], cells)


def speeds(results: Results, names: str) -> Iterator[str]:
    """A short table of some rows of `run.py` and `frontier.py`, for the gallery."""
    if unknown := set(names.split()) - {*PUBLISHED["libraries"], *PUBLISHED["frontier"]}:
        raise PublishError(f"there is no row {min(unknown)!r}")
    found = {**results["libraries"], **results["frontier"]}

    def cells(name: str, x: Measurement) -> Cells:
        return _speed(name, x) | _floor(Measurement(x.card) if x.peer else x)

    return row_table(names.split(), found, cells)


def polybench(results: Results, categories: str) -> Iterator[str]:
    """A line for each of some categories of PolyBench, with the time of each of its kernels."""
    found, table, timed = results["polybench"], list[Cells](), list[Measurement]()
    names = [case.make.__name__ for category in categories.split() for case in CATEGORIES[category]]
    for category in categories.split():
        own = {x: found[x] for x in names if CATEGORY_OF[x] == category and x in found and not found[x].failure}
        times = "; ".join(f"`{name}` {_micro(x.seconds)}" for name, x in own.items())
        table.append({"Category": category, _KERNEL_TIMES: times})
        timed += own.values()
    if timed:
        yield from (*markdown(table), "", f"Measured on {cards_of(timed)}.")
    yield from _absences(names, found)


def polybench_floors(results: Results, categories: str) -> Iterator[str]:
    """Says how far the kernels of some categories are above their floors."""
    found = [x for name, x in results["polybench"].items() if CATEGORY_OF[name] in categories.split()]
    if over := [x.seconds / x.floor_seconds for x in found if x.seconds and x.floor_seconds]:
        yield f"These {len(over)} kernels take from {min(over):.1f} to {max(over):.1f} times their floors."


def models(results: Results, group: str) -> Iterator[str]:
    """One group of `models.py`'s rows."""

    def cells(name: str, x: Measurement) -> Cells:
        times = {"Model": MODELS[name], "ms": _scaled(x.seconds, 1e-3)}
        eager = {} if group == "timm" else {"Eager ms": _scaled(x.eager_seconds, 1e-3)}
        errors = {"Error": _scaled(x.error, 1, ".4f"), "Eager's error": _scaled(x.eager_error, 1, ".4f")}
        more = {"training": _memory(x), "inference": errors}.get(group, {})
        return times | eager | {"Best peer": x.peer, "Ratio": format_ratio(x.ratio)} | more

    return row_table(list(MODEL_GROUPS[group]), results["models"], cells)


def ratios_of(names: Sequence[str], found: Measurements) -> dict[str, float]:
    """The untuned ratio of each of these rows that has one."""
    return {name: ratio for name in names if name in found and (ratio := found[name].ratio)}


def programs(results: Results, _: str) -> Iterator[str]:
    """The distribution of the ratios of the drawn programs, of each type among them, and of the named cases."""
    found = results["cliffs"]
    by_type = {f"Of those, {dtype}": [name for name in DRAWN if name.endswith(dtype)] for dtype in DRAWN_TYPES}
    groups: Mapping[str, Sequence[str]] = {"Drawn": DRAWN, **by_type, "Named cases": list(NAMED)}
    table = []
    for group, names in groups.items():
        if len(ratios := list(ratios_of(names, found).values())) > 1:
            tenths = statistics.quantiles(ratios, n=10, method="inclusive")
            spread = {"Geometric mean": statistics.geometric_mean(ratios), "Least": min(ratios)}
            spread |= {"10th percentile": tenths[0], "Median": tenths[4], "90th percentile": tenths[8]}
            cells = {"Programs": group, "Timed": str(len(ratios))} | {k: format_ratio(x) for k, x in spread.items()}
            cells |= {f"Under {limit}": str(sum(x < limit for x in ratios)) for limit in (1, CLIFF)}
            table.append(cells | {"Failed": str(sum(bool(found[x].failure) for x in names if x in found))})
    yield from (*markdown(table), "", f"Measured on {cards_of(list(found.values()))}.") if table else ["Not measured."]


def worst_programs(results: Results, _: str) -> Iterator[str]:
    """The drawn programs that lose most, each as its line of PyTorch."""
    ratios = ratios_of(DRAWN, results["cliffs"])

    def cells(name: str, x: Measurement) -> Cells:
        code = program_named(name).code.replace("|", "\\|")
        return {"Program": f"`{name}`", "Code": f"`{code}`", "Best peer": x.peer, "Ratio": format_ratio(x.ratio)}

    failed = [name for name in DRAWN if name in results["cliffs"] and name not in ratios]
    return row_table(failed + sorted(ratios, key=ratios.__getitem__)[:_WORST_PROGRAMS], results["cliffs"], cells)
