"""How the time and the memory of compiling grow with a program. Prints the table of docs/limits.md; needs no GPU.

    python benchmarks/scaling.py [--sizes 20 200] [--repeats 3] [PROGRAM ...]

Each figure comes from a fresh process, which first compiles a program of two parts, so that no import is counted.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass

import nautilus

_SIDE = 1024  # of every tensor


def _kernel(outputs: str, statements: Iterable[str]) -> str:
    return "\n".join([f"def f(S0: f32[{_SIDE}, {_SIDE}]) -> ({outputs}) {{", *statements, "}"])


def _chain(count: int, value: Callable[[str, int], str], side: int = _SIDE) -> str:
    stages = (f"S{n + 1}[i, j] = {value(f'S{n}', n)}" for n in range(count))
    return _kernel(f"S{count}: f32[{_SIDE}, {side}]", stages)


def stencils(count: int) -> str:
    return _chain(count, lambda s, _: f"({s}[i, j] + {s}[i, j + 1] + {s}[i, j + 2]) / 3", _SIDE - 2 * count)


def elementwise(count: int) -> str:
    return _chain(count, lambda s, n: f"tanh({s}[i, j]) * {s}[i, j] + {n}")


def outputs(count: int) -> str:
    declared = ", ".join(f"Y{n}: f32[{_SIDE}, {_SIDE}]" for n in range(count))
    return _kernel(declared, (f"Y{n}[i, j] = S0[i, j] * {n + 2}" for n in range(count)))


def expression(count: int) -> str:
    terms = " + ".join(f"abs(S0[i, j] - {n})" for n in range(10 * count))
    return _kernel(f"Y: f32[{_SIDE}, {_SIDE}]", [f"Y[i, j] = {terms}"])


def reductions(count: int) -> str:
    stages = [f"R{n}[i] = sum(abs(S0[i, j] - {n}) for j)" for n in range(count)]
    return _kernel(f"Y: f32[{_SIDE}]", [*stages, f"Y[i] = {' + '.join(f'R{n}[i]' for n in range(count))}"])


def normalizations(count: int) -> str:
    return _chain(count, lambda s, _: f"{s}[i, j] / sum({s}[i, k] for k)")


def products(count: int) -> str:
    return _chain(count, lambda s, _: f"sum({s}[i, k] * S0[k, j] for k)")


PROGRAMS = {
    make.__name__: make for make in (stencils, elementwise, outputs, expression, reductions, normalizations, products)
}


@dataclass(frozen=True)
class Cost:
    seconds: float  # of the processor, from text to CUDA
    megabytes: float  # by which the peak of resident memory grew
    lines: int  # of CUDA


def compile_text(text: str) -> str:
    return nautilus.parse(text, device="cpu", target="sm_90a").source()


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _measure_here(name: str, count: int) -> Cost:
    compile_text(PROGRAMS[name](2))
    text = PROGRAMS[name](count)
    start, before = time.process_time(), _peak_megabytes()
    source = compile_text(text)
    return Cost(time.process_time() - start, _peak_megabytes() - before, source.count("\n"))


def measure(name: str, count: int, repeats: int) -> Cost:
    """Gives the fastest of some runs, each with an empty cache and no tuning records."""
    command, costs = [sys.executable, __file__, name, "--child", str(count)], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"NAUTILUS_CACHE": empty, "NAUTILUS_RECORDS": empty}
            costs.append(Cost(**json.loads(subprocess.check_output(command, env=environment))))
    return min(costs, key=lambda cost: cost.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=f"of {', '.join(PROGRAMS)}; by default all")
    parser.add_argument("--sizes", nargs=2, type=int, default=[20, 200], metavar="N")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.programs if name not in PROGRAMS]:
        parser.error(f"there is no program {unknown[0]}")
    if options.child:
        print(json.dumps(asdict(_measure_here(options.programs[0], options.child))))
        return
    few, many = options.sizes
    print(f"| Program | Seconds, n = {few} | n = {many} | Ratio | MB, n = {few} | n = {many} | Lines of CUDA, ratio |")
    print("| --- |" + " ---: |" * 6)
    for name in options.programs or PROGRAMS:
        small, large = (measure(name, count, options.repeats) for count in options.sizes)
        times = f"{small.seconds:.2f} | {large.seconds:.2f} | {large.seconds / small.seconds:.1f}"
        memory = f"{small.megabytes:.1f} | {large.megabytes:.1f}"
        print(f"| `{name}` | {times} | {memory} | {large.lines / small.lines:.1f} |", flush=True)


if __name__ == "__main__":
    main()
