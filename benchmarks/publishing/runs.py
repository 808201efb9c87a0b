"""Reads the JSON file that a suite's script wrote, and refuses a run that the published method does not describe."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import rows
from workers import Result

from publishing.results import PUBLISHED, Measurement, PublishError

Run = Mapping[str, Any]

_NOT_RUN = "it is not run, because "
_MODELS_FORMAT = 2  # the first in which the peers have their fast attention


def read_run(path: Path) -> tuple[str, dict[str, Measurement]]:
    """Gives a run's suite, and a measurement for each of its published rows that finished."""
    try:
        run = json.loads(path.read_bytes())
        suite = next((suite for suite, (mark, _, _) in _FORMATS.items() if mark in run), None)
        if suite is None:
            raise PublishError("it holds the results of no suite")
        _, key, measurement = _FORMATS[suite]
        card = run["on" if suite == "cliffs" else "card"]
        _require(card != "the emulator" and not run.get("tiny"), "its times are of tiny sizes or of the emulator")
        _require(not run.get("target"), "its code is for another card")
        found = {name: measurement(run, name, x, card) for name, x in run[key].items() if name in PUBLISHED[suite]}
    except (OSError, ValueError, TypeError, AttributeError, PublishError) as error:
        raise PublishError(f"cannot publish {path}: {error}") from error
    except KeyError as error:
        raise PublishError(f"cannot publish {path}: it lacks the field {error}") from error
    return suite, {name: x for name, x in found.items() if x}


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise PublishError(otherwise)


def _failed(result: Result, card: str) -> Measurement | None:
    """A failure is published in place of the row's earlier figures, which no longer describe the compiler."""
    failure = result.get("failure", "")
    if "wrong" in result or failure.startswith("wrong result"):
        return Measurement(card, "its result was wrong")
    if failure:
        return Measurement(card, failure if failure.startswith(_NOT_RUN) else "it failed")
    return None


def _best_peer(seconds: Mapping[str, float], ours: str) -> str:
    return min((rival for rival in seconds if rival != ours), key=seconds.__getitem__, default="")


def _library_row(run: Run, name: str, result: Result, card: str) -> Measurement | None:
    _require(not run["untuned"], "it was run with --untuned; a run without that has both times")
    if "ratio" not in result:
        return _failed(result, card)
    _require(set(rows.ROWS[name].peers) <= set(result["peers"]), f"{name} was not timed beside all its peers")
    return Measurement(
        card,
        seconds=result["untuned_seconds"],
        ratio=result["peer_seconds"] / result["untuned_seconds"],
        tuned_seconds=result["seconds"],
        tuned_ratio=result["ratio"],
        tuning_seconds=result["tuning_seconds"],
        peer=result["peer"],
        floor_seconds=result["limit_seconds"],
    )


def _frontier_row(run: Run, _: str, result: Result, card: str) -> Measurement | None:
    if failed := _failed(result, card):
        return failed
    times, peer = result["seconds"], _best_peer(result["seconds"], "Nautilus")
    untuned, tuned = (result.get("untuned seconds"), times["Nautilus"]) if run["tuned"] else (times["Nautilus"], None)
    return Measurement(
        card,
        seconds=untuned,
        ratio=times[peer] / untuned if peer and untuned else None,
        tuned_seconds=tuned,
        tuned_ratio=times[peer] / tuned if peer and tuned else None,
        peer=peer,
        skipped_peers=", ".join(result["skipped"]),
        floor_seconds=result.get("floor seconds"),
        peak_bytes=result["peak bytes"]["Nautilus"],
        peer_peak_bytes=result["peak bytes"].get(peer),
    )


def _polybench_kernel(run: Run, _: str, result: Result, card: str) -> Measurement | None:
    _require((run["scale"], run["dtype"]) == ("large", "float64"), "it is not of the large scale in float64")
    return _failed(result, card) or Measurement(card, seconds=result["seconds"], floor_seconds=result["floor seconds"])


def _program(run: Run, name: str, result: Result, card: str) -> Measurement | None:
    _require(run["command"] == "race", "its times are estimates; only the command race measures")
    if (failed := _failed(result, card)) or "seconds" not in result:
        return failed
    times, peer = result["seconds"], _best_peer(result["seconds"], "nautilus")
    has_inductor = "inductor" in times or "inductor's failure" in result
    _require(has_inductor and "eager" in times, f"{name} was not timed beside all its peers")
    return Measurement(
        card,
        seconds=times["nautilus"],
        ratio=times[peer] / times["nautilus"],
        peer=peer.replace("inductor", "Inductor"),
    )


def _model(run: Run, name: str, result: Result, card: str) -> Measurement | None:
    _require(run["format"] >= _MODELS_FORMAT, "its peers did not have their fast attention")
    _require(run["graphs"] and not run["tuned"], "it was run with --no-graphs or --tune")
    if failed := _failed(result, card):
        return failed
    times, peer = result["seconds"], _best_peer(result["seconds"], "nautilus")
    _require("inductor" in times, f"{name} was not timed beside all its peers")
    return Measurement(
        card,
        seconds=times["nautilus"],
        ratio=times[peer] / times["nautilus"],
        peer=peer.replace("inductor", "Inductor"),
        eager_seconds=times["eager"],
        peak_bytes=result["peak bytes"]["nautilus"],
        peer_peak_bytes=result["peak bytes"][peer],
        error=result["errors"]["nautilus"],
        eager_error=result["errors"]["eager"],
    )


#: For each suite: a field that only its file has, the field that holds its rows, and how to read one of those.
_FORMATS: dict[str, tuple[str, str, Callable[[Run, str, Result, str], Measurement | None]]] = {
    "libraries": ("untuned", "rows", _library_row),
    "polybench": ("scale", "kernels", _polybench_kernel),
    "cliffs": ("command", "programs", _program),
    "models": ("graphs", "rows", _model),
    "frontier": ("tuned", "rows", _frontier_row),  # after the models, which have that field too
}
