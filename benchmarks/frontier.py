"""Times the kernels that people write by hand today, each beside its peers, as CUDA graphs.

A ROW is a row, the beginning of some rows' names, or a group. A ratio is the best peer's time over ours. Rows compile
side by side and take turns on the card. The exit status is 1 if one fails, gives a wrong result or is left unfinished.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the checkout serves where Nautilus is not installed

import torch
from card import card_name, slowest_kernels
from frontier_rows.case import Row
from frontier_rows.catalog import GROUPS, ROWS
from frontier_rows.racing import OURS, race
from workers import Result, Workers

from nautilus.runtime.files import write_atomically

FORMAT = 1
_UNTUNED_SHARE = 0.85  # of its target, that a row should reach without tuning
_KERNELS_SHOWN = 12


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    listing = "\n".join(f"{group}: {', '.join(row.name for row in rows)}" for group, rows in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", default=list(ROWS), help="by default, all")
    add("--tune", type=float, default=0, metavar="SECONDS", help="for each row, which is then timed again (default 0)")
    add("--records", type=Path, metavar="FOLDER", help="tuning records to use and add to; by default, none")
    add("--peers", nargs="*", metavar="PEER", help="take only these, such as cuDNN; with no name, none")
    add("--kernels", action="store_true", help="also give the time of each kernel, ours and the peers'")
    add("--tiny", action="store_true", help="small sizes, which also run without a GPU")
    add("--target", help="compile for another card, such as sm_86, whose instructions this one has")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes (default: one for each core)")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="stop by then, and report what is done")
    add("--json", type=Path, default=Path("build/frontier.json"), metavar="FILE", help="the results")
    options = parser.parse_args(arguments)
    for given in options.rows:
        if not _rows_named(given):
            parser.error(f"there is no row {given!r}; choose from {', '.join([*GROUPS, *ROWS])}")
    options.rows = list(dict.fromkeys(name for given in options.rows for name in _rows_named(given)))
    if min(options.jobs, options.deadline) <= 0 or options.tune < 0:
        parser.error("--jobs and --deadline must be above 0, and --tune 0 or more")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("needs a GPU, or --tiny")
    return options


def _rows_named(given: str) -> list[str]:
    if given in GROUPS:
        return [row.name for row in GROUPS[given]]
    return [given] if given in ROWS else [name for name in ROWS if name.startswith(given)]


def compared(row: Row, result: Result, is_tuned: bool) -> Result:
    """Finds a timed row's best peer, its ratio, and its targets for that ratio or its time, and for memory."""
    share = 1 if is_tuned else _UNTUNED_SHARE
    peers = {rival: seconds for rival, seconds in result["seconds"].items() if rival != OURS}
    if not peers:
        return {"most bytes": row.most_bytes, "most seconds": row.most_seconds and row.most_seconds / share}
    best = min(peers, key=peers.__getitem__)
    return {
        "peer": best,
        "ratio": peers[best] / result["seconds"][OURS],
        "target": row.target and row.target * share,
        "most bytes": row.most_memory_ratio * result["peak bytes"][best] if row.most_memory_ratio else row.most_bytes,
    }


def _verdicts(result: Result) -> list[str]:
    verdicts = [f"WRONG: {result['wrong']}"] if "wrong" in result else []
    if "ratio" in result:
        verdicts.append(f"ratio {result['ratio']:.3f} to {result['peer']}")
    if target := result.get("target"):
        verdicts.append(f"{'meets' if result['ratio'] >= target else 'MISSES'} {target:.2f}")
    if most := result.get("most seconds"):
        verdicts.append(f"{'meets' if result['seconds'][OURS] <= most else 'MISSES'} {most * 1e6:.0f} us")
    if floor := result.get("floor seconds"):
        verdicts.append(f"{result['seconds'][OURS] / floor:.1f} times its floor of {floor * 1e6:.1f} us")
    if most := result["most bytes"]:
        verdicts.append(f"{'within' if result['peak bytes'][OURS] <= most else 'OVER'} {most / 1e9:.2f} GB")
    if "untuned seconds" in result:
        verdicts.append(f"untuned {result['untuned seconds'] * 1e6:.1f} us")
    return verdicts


def describe(name: str, result: Result) -> Iterator[str]:
    """A line with a row's verdict, and then one for each contestant."""
    if "failure" in result:
        yield f"{name}: FAILED\n{result['failure']}"
        return
    yield f"{name}: {', '.join(_verdicts(result)) or 'no peer'}"
    for rival, seconds in result["seconds"].items():
        errors = " ".join(f"{error:.1e}" for error in result["errors"][rival])
        yield (
            f"  {rival:17}{seconds * 1e6:10.1f} us {result['peak bytes'][rival] / 1e9:6.2f} GB"
            f"  first call {result['compile seconds'][rival]:3.0f} s  errors {errors}"
        )
        if rival in (OURS, result.get("peer")):
            yield from slowest_kernels(result.get("kernels", {}).get(rival, {}), _KERNELS_SHOWN)
    for rival, reason in result["skipped"].items():
        yield f"  {rival} is skipped: {reason[:300]}"


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    deadline, results = time.monotonic() + options.deadline, dict[str, Result]()
    is_tuned = bool(options.tune or options.records)
    head = {"format": FORMAT, "card": card_name(), "tuned": is_tuned, "tiny": options.tiny, "target": options.target}
    print(f"On {head['card']}, {'tuned' if is_tuned else f'untuned, for {_UNTUNED_SHARE:.0%} of each target'}:")
    job = partial(
        race,
        tiny=options.tiny,
        target=options.target,
        peers=options.peers,
        tuning_seconds=options.tune,
        times_kernels=options.kernels,
    )
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a row has few kernels, and a pool would be slow to start
    with tempfile.TemporaryDirectory() as scratch, Workers(options.jobs, keeps_to_a_core=False) as workers:
        os.environ["NAUTILUS_RECORDS"] = str(options.records or scratch)
        for name, result in workers.run(job, options.rows, math.inf, deadline):
            results[name] = result if "failure" in result else result | compared(ROWS[name], result, is_tuned)
            write_atomically(options.json, json.dumps(head | {"rows": results}, indent=1).encode())
            print(*describe(name, results[name]), sep="\n", flush=True)
    if unfinished := [name for name in options.rows if name not in results]:
        print(f"The deadline came before {', '.join(unfinished)}.")
    return int(bool(unfinished) or any("failure" in result or "wrong" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
