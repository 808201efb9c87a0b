"""Finds cliffs: ordinary PyTorch programs that Nautilus, untuned, runs far above their floor or behind their peers.

    list    prints each program
    check   compiles each for a target, with no GPU, and flags what is likely to be slow
    race    checks each on the card, and times it beside eager PyTorch and Inductor
    show    prints the results in the JSON file again

A NAME is a named case, `named` for all of those, or a drawn program such as conv-1002-bf16. With no names and no
--draw, it takes the named cases. The exit status is 1 if a program fails, is refused or gives a wrong result.
"""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the checkout serves where Nautilus is not installed

import torch
from card import card_name
from cliff_finder import tables
from cliff_finder.catalog import DRAWN_TYPES, MOST_DRAWN, drawn_names, is_name, program_named
from cliff_finder.families import FAMILIES
from cliff_finder.named import NAMED
from workers import Result, Workers

from nautilus.errors import suggest
from nautilus.runtime.files import write_atomically
from nautilus.targets import DEFAULT_TARGET, TARGETS

FORMAT = 1
PEERS = ("eager", "inductor")
_COMPILING_SHARE = 0.7  # of the time until the deadline; the rest is kept for timing


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("command", choices=("list", "check", "race", "show"))
    add("names", nargs="*", metavar="NAME")
    add("--draw", type=int, default=0, metavar="COUNT", help="also take so many random programs")
    add("--seed", type=int, default=0, help="of the draw (default 0)")
    add("--types", nargs="+", choices=DRAWN_TYPES, default=DRAWN_TYPES, help="of the draw; they take turns")
    add("--families", nargs="+", choices=FAMILIES, default=(), metavar="FAMILY", help=", ".join(FAMILIES))
    add("--tiny", action="store_true", help="draw small sizes, which also race without a GPU")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes (default: one for each core)")
    add("--limit", type=float, default=180, metavar="SECONDS", help="to compile one program (default 180)")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="stop by then, and report what is done")
    add("--json", type=Path, default=Path("build/cliffs.json"), metavar="FILE", help="the results")
    add("--worst", type=int, default=10, metavar="COUNT", help="programs to print in detail (default 10)")
    add("--target", choices=TARGETS, default=DEFAULT_TARGET.name, help="for check")
    add("--write", type=Path, metavar="FOLDER", help="for check: where to put the defs, schedules and CUDA")
    add("--peers", nargs="+", choices=PEERS, default=PEERS, help="for race")
    add("--kernels", action="store_true", help="for race: also record the time of each of our kernels")
    options = parser.parse_intermixed_args(arguments)
    for name in options.names:
        if name != "named" and not is_name(name):
            parser.error(f"there is no program {name!r}; {suggest(name, NAMED) or 'the command list prints some'}")
    if not 0 <= options.draw <= MOST_DRAWN or options.seed < 0:
        parser.error(f"--draw must be from 0 to {MOST_DRAWN}, and --seed 0 or more")
    if options.tiny and not options.draw:
        parser.error("--tiny needs --draw; the named cases have one size only")
    if min(options.jobs, options.limit, options.deadline) <= 0:
        parser.error("--jobs, --limit and --deadline must be above 0")
    needs_card = options.command == "race" and not all(name.endswith("-tiny") for name in selected(options))
    if needs_card and not torch.cuda.is_available():
        parser.error("race needs a GPU, or a draw with --tiny")
    return options


def selected(options: argparse.Namespace) -> list[str]:
    given = options.names or ([] if options.draw else ["named"])
    names = [each for name in given for each in (NAMED if name == "named" else [name])]
    drawn = drawn_names(options.draw, options.seed, options.types, options.families)
    return list(dict.fromkeys([*names, *(f"{name}-tiny" if options.tiny else name for name in drawn)]))


def checked(workers: Workers, names: list[str], options: argparse.Namespace) -> Iterator[tuple[str, Result]]:
    from cliff_finder.checking import check

    job = partial(check, target=options.target, folder=options.write)
    return workers.run(job, names, options.limit, time.monotonic() + options.deadline)


def raced(workers: Workers, names: list[str], options: argparse.Namespace) -> Iterator[tuple[str, Result]]:
    """First compiles and checks all programs, and then times those that ran."""
    start, ready = time.monotonic(), []
    from cliff_finder.racing import race, verify

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already fill the cores
    job = partial(verify, peers=options.peers)
    for name, result in workers.run(job, names, options.limit, start + _COMPILING_SHARE * options.deadline):
        if "failure" not in result:
            ready.append(name)
        yield name, result
    job = partial(race, peers=options.peers, times_kernels=options.kernels)
    yield from workers.run(job, ready, options.limit, start + options.deadline)


def collect(names: list[str], options: argparse.Namespace) -> dict[str, Result]:
    """Runs the command, and prints and stores each result as it comes."""
    results: dict[str, Result] = {}
    place = card_name() if options.command == "race" else options.target
    head = {"format": FORMAT, "command": options.command, "on": place}
    with Workers(min(options.jobs, len(names))) as workers:
        for name, result in (raced if options.command == "race" else checked)(workers, names, options):
            program = program_named(name)
            results[name] = results.get(name, {"program": str(program), "type": program.dtype}) | result
            print(tables.line(name, results[name]), flush=True)
            write_atomically(options.json, json.dumps(head | {"programs": results}, indent=1).encode())
    done = sum("seconds" in x or "flags" in x or "failure" in x for x in results.values())
    if done < len(names):
        print(f"The deadline came with {len(names) - done} of {len(names)} programs unfinished.")
    print(f"\nOn {head['on']}, the worst first:")
    return results


def stored(path: Path) -> dict[str, Result]:
    try:
        return dict(json.loads(path.read_bytes())["programs"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read results from {path}: {error}")


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    names = selected(options)
    if options.command == "list":
        for name in names:
            print(f"{name:30} {program_named(name)}")
        return 0
    if options.command == "show":
        shows_all = not (options.names or options.draw)
        results = {name: x for name, x in stored(options.json).items() if shows_all or name in names}
    else:
        results = collect(names, options)
    print(*tables.report(results, options.worst), sep="\n")
    return int(any(map(tables.has_failed, results.values())))


if __name__ == "__main__":
    sys.exit(main())
