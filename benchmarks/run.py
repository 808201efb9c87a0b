"""Tunes each workload, checks it, and times it beside its peer. Needs a GPU and PyTorch.

A ratio is the peer's time over ours. The exit status is 1 if a row fails, is wrong or is left unfinished.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))  # the checkout serves where Nautilus is not installed

from rows import RECORDS, ROWS, Row  # noqa: E402
from turns import turn  # noqa: E402
from workers import Result, Workers  # noqa: E402

from nautilus.runtime.cache import cached_binary  # noqa: E402
from nautilus.runtime.files import write_atomically  # noqa: E402
from nautilus.runtime.gpu import target_at_hand, why_no_gpu  # noqa: E402
from nautilus.tuners.protocol import DEFAULT_TUNER  # noqa: E402

FORMAT = 2
_EFFORT = "tuning_seconds.txt"  # beside a record


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"names or their beginnings; all of {', '.join(ROWS)}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--untuned", action="store_true", help="time the default schedules")
    mode.add_argument(
        "--retune", action="store_true", help="tune even the rows that have a record in benchmarks/records"
    )
    parser.add_argument("--seconds", type=float, default=60, help="of tuning for each row, or 0 (default 60)")
    parser.add_argument("--jobs", type=int, default=1, help="rows that compile at once; they are timed one at a time")
    parser.add_argument("--tuner", default=DEFAULT_TUNER)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save-records", type=Path, metavar="FOLDER", help="where to put new tuning records")
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"), metavar="FILE", help="the results")
    parser.add_argument("--deadline", type=float, default=math.inf, metavar="SECONDS", help="stop by then")
    parser.add_argument("--resume", action="store_true", help="skip the rows that the results already have")
    parser.add_argument("--no-first-call", action="store_true", help="do not time a first call in a fresh process")
    parser.add_argument("--no-autotune", action="store_true", help="leave out the peers that tune for up to 30 s")
    parser.add_argument("--tune-only", action="store_true", help="tune and check, and time no peer")
    parser.add_argument("--publish", action="store_true", help="pass the results to publish.py")
    options = parser.parse_args(arguments)
    for prefix in options.rows:
        if not any(name.startswith(prefix) for name in ROWS):
            parser.error(f"there is no row {prefix!r}; choose from {', '.join(ROWS)}")
    if min(options.jobs, options.deadline) <= 0:
        parser.error("--jobs and --deadline must be above 0")
    if reason := why_no_gpu():
        parser.error(f"needs a GPU: {reason}")
    return options


def earlier_results(path: Path, card: str, untuned: bool) -> dict[str, Result]:
    """The rows that succeeded."""
    if not path.exists():
        return {}
    try:
        stored = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"cannot resume from {path}: {error}")
    if (stored.get("format"), stored.get("card"), stored.get("untuned")) != (FORMAT, card, untuned):
        sys.exit(f"cannot resume: {path} is of another format, card or mode")
    return {name: result for name, result in stored["rows"].items() if "ratio" in result}


def prepare(row: Row, inputs: list[Any], records: Path, options: argparse.Namespace) -> Result:
    """Leaves the row's tuning record in `records`, and says where it came from."""
    if options.untuned:
        return {"origin": "untuned"}
    if not options.retune and any((RECORDS / row.name).glob("*.json")):
        shutil.copytree(RECORDS / row.name, records)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            row.load().schedule(*inputs)
        if not (skipped := [warning for warning in caught if "tuning record" in str(warning.message)]):
            return {"origin": "record", "tuning_seconds": float((records / _EFFORT).read_text())}
        print(f"{row.name}: tuning again, because {skipped[0].message}", flush=True)
        shutil.rmtree(records)
    if not options.seconds:
        return {"origin": "untuned", "tuning_seconds": 0}
    with turn():
        start = time.perf_counter()
        tuned = row.load().tune(*inputs, tuner=options.tuner, seconds=options.seconds, seed=options.seed)
        seconds = time.perf_counter() - start
    (records / _EFFORT).write_text(f"{seconds:.1f}\n")
    for note in tuned.notes:
        print(f"{row.name}: {note}", flush=True)
    if tuned.interrupted:
        raise KeyboardInterrupt
    history = [
        {"sketch": t.candidate.sketch, "values": dict(t.candidate.values), "estimate": t.estimate, "seconds": t.seconds}
        for t in sorted(tuned.history, key=lambda trial: trial.seconds)
        if t.outcome.seconds is not None
    ]
    counts = {"tuned_seconds": tuned.seconds, "trials": tuned.trials, "failures": dict(tuned.failures)}
    return {"origin": "tuned", "tuning_seconds": seconds, **counts, "notes": tuned.notes, "history": history}


def first_call_seconds(row: Row, cache: Path) -> float | None:
    """None if the process fails. It prints why, and the row's other figures still stand."""
    path = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(HERE.parent)])
    environment = os.environ | {"NAUTILUS_CACHE": str(cache), "NAUTILUS_RECORDS": "", "PYTHONPATH": path}
    command = [sys.executable, str(HERE / "first_call.py"), row.name]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=120)
    return None if done.returncode else float(done.stdout)


def run_row(name: str, scratch: Path, options: argparse.Namespace) -> Result:
    import measure  # late, for PyTorch takes seconds to load

    row, folder = ROWS[name], scratch / name
    inputs = measure.random_inputs(row, options.seed)
    os.environ["NAUTILUS_RECORDS"] = str(folder / "none")
    plain = row.under(row.load().schedule(*inputs))
    os.environ["NAUTILUS_RECORDS"] = str(records := folder / "records")
    result = prepare(row, inputs, records, options)
    kernel = row.load()
    result["schedule"] = kernel.schedule(*inputs)
    for own in (kernel, plain):
        cached_binary(own.source(*inputs), target_at_hand())
    if fault := measure.fault({"tuned": kernel, "untuned": plain}, row, inputs):
        return result | {"failure": fault}
    if options.save_records and result["origin"] == "tuned":
        saved = options.save_records / row.name
        for old in saved.glob("*.json"):
            old.unlink()
        shutil.copytree(records, saved, dirs_exist_ok=True)
    if options.tune_only:
        return result

    rivals = measure.rivals(row, inputs, not options.no_autotune)
    calls: list[Callable[..., object]] = [kernel, plain, *rivals.values()]
    with turn():
        ours, default, *theirs = measure.race([partial(call, *inputs) for call in calls])
        result["limit_seconds"] = measure.limit_seconds(row, [*inputs, *measure.several(kernel(*inputs))])
        if options.jobs == 1:  # the host is quiet
            result["host_seconds"] = measure.host_seconds(lambda: kernel(*inputs))
            result["first_call_seconds"] = None if options.no_first_call else first_call_seconds(row, folder / "empty")
    medians = dict(zip(rivals, map(statistics.median, theirs), strict=True))
    seconds, peer = statistics.median(ours), min(medians, key=medians.__getitem__)
    return result | {
        "seconds": seconds,
        "untuned_seconds": statistics.median(default),
        "spread": measure.spread(ours),
        "flops_per_second": row.flops and row.flops / seconds,
        "peers": medians,
        "peer": peer,
        "peer_seconds": medians[peer],
        "ratio": medians[peer] / seconds,
        "target": row.untuned_target if options.untuned else row.target,
    }


def summary(name: str, result: Result) -> str:
    if "failure" in result:
        return f"{name:22} FAILED: {result['failure']}"
    if "ratio" not in result:
        return f"{name:22} {result.get('tuned_seconds', 0) * 1e6:8.1f} us, {result.get('trials', 0)} trials"
    target = result["target"]
    parts = [
        f"{name:22} {result['seconds'] * 1e6:8.1f} us, untuned {result['untuned_seconds'] * 1e6:8.1f}",
        f"{result['flops_per_second'] / 1e12:6.1f} TFLOP/s" if result["flops_per_second"] else "",
        f"{result['peer']} {result['peer_seconds'] * 1e6:8.1f} us",
        f"ratio {result['ratio']:.3f}",
        f"({'meets' if result['ratio'] >= target else 'MISSES'} {target})" if target else "",
        f"host {result['host_seconds'] * 1e6:.1f} us" if "host_seconds" in result else "",
        f"first call {result['first_call_seconds']:.2f} s" if result.get("first_call_seconds") else "",
        result["origin"],
        f"in {result['tuning_seconds']:.0f} s, {result['trials']} trials" if "trials" in result else "",
    ]
    return "  ".join(filter(None, parts))


def main() -> int:
    options = parse_arguments()
    card = target_at_hand().card
    results = earlier_results(options.json, card, options.untuned) if options.resume else {}
    print(card, flush=True)
    names = [name for name in ROWS if name.startswith(tuple(options.rows) or "")]
    waiting, deadline = [name for name in names if name not in results], time.monotonic() + options.deadline
    with (
        tempfile.TemporaryDirectory(prefix="nautilus-benchmark-", ignore_cleanup_errors=True) as scratch,
        Workers(options.jobs, keeps_to_a_core=False) as workers,
    ):
        os.environ["NAUTILUS_CACHE"] = f"{scratch}/cache"
        job = partial(run_row, scratch=Path(scratch), options=options)
        for name, result in workers.run(job, waiting, math.inf, deadline):
            results[name] = result
            report = {"format": FORMAT, "card": card, "untuned": options.untuned, "rows": results}
            write_atomically(options.json, f"{json.dumps(report, indent=1)}\n".encode())
            print(summary(name, result), flush=True)
    if unfinished := [name for name in names if name not in results]:
        print(f"The deadline came before {', '.join(unfinished)}.")
    if options.publish and results:
        import publish  # late, for it loads PyTorch

        publish.main([str(options.json)])
    return int(bool(unfinished) or any("failure" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
