"""How long a first call waits for the compiler, with an empty cache and with a warm one.

    python benchmarks/compile_time.py [ROW ...] [--repeats 1] [--json build/compile_time.json]

Each figure comes from a fresh process. A warm run follows an empty one, in the same cache folders.

    resnet50, densenet121   torchvision's model in bf16, at batch 64: `torch.compile` and the first call, under Nautilus
                            and under Inductor. PyTorch, Dynamo, the model and the GPU are ready before the clock starts
    attention               `attn_causal` on CuPy's arrays, from `import nautilus` to the result
    normalizations          a chain of 50, 100 and 200 of them, from text to CUDA. It needs no GPU
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the checkout serves where Nautilus is not installed

FORMAT = 1
MODELS = ("resnet50", "densenet121")
ROWS = (*MODELS, "attention", "normalizations")
_BACKENDS = ("nautilus", "inductor")
_CHAIN_LENGTHS = (50, 100, 200)
_IMAGES = (64, 3, 224, 224)
_CACHE_VARIABLES = ("NAUTILUS_CACHE", "NAUTILUS_RECORDS", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_MOST_ERROR = 0.05  # relative to eager PyTorch, both in bf16: only a wrong kernel is this far off

Figure = dict[str, object]


def time_model(name: str, backend: str) -> float:
    """The seconds of `torch.compile` and the first call. The result is checked against eager PyTorch's."""
    import torch
    import torch._dynamo
    import torchvision

    torch.manual_seed(0)
    layout = {"device": "cuda", "dtype": torch.bfloat16, "memory_format": torch.channels_last}
    model, images = torchvision.models.get_model(name).eval().to(**layout), torch.randn(_IMAGES).to(**layout)
    with torch.no_grad():
        expected = model(images).float()
        torch.cuda.synchronize()
        start = time.perf_counter()
        found = torch.compile(model, backend=backend)(images)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    if not (error := float((found - expected).norm() / expected.norm())) < _MOST_ERROR:
        raise SystemExit(f"{name} under {backend} is off by {error:.3f}")
    return seconds


def _in_fresh_process(arguments: list[str], caches: str) -> float:
    """Runs a script of this folder that prints its seconds last, with all caches in the folder `caches`."""
    folders = {variable: str(Path(caches, variable.lower())) for variable in _CACHE_VARIABLES}
    command = [sys.executable, str(Path(__file__).with_name(arguments[0])), *arguments[1:]]
    return float(subprocess.check_output(command, env=os.environ | folders, text=True).split()[-1])


def _empty_and_warm(compiler: str, arguments: list[str]) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        for cache in ("empty", "warm"):
            yield {"compiler": compiler, "cache": cache, "seconds": _in_fresh_process(arguments, caches)}


def measure(row: str, backends: list[str]) -> Iterator[Figure]:
    if row in MODELS:
        for backend in backends:
            yield from _empty_and_warm(backend, [Path(__file__).name, row, "--child", backend])
    elif row == "attention":
        yield from _empty_and_warm("nautilus", ["first_call.py", "attn_causal"])
    else:
        import scaling

        for length in _CHAIN_LENGTHS:
            yield {"length": length, "seconds": scaling.measure(row, length, repeats=1).seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default all")
    parser.add_argument("--backends", nargs="+", choices=_BACKENDS, default=list(_BACKENDS), help="for the models")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--json", type=Path, default=Path("build/compile_time.json"), metavar="FILE")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    if options.child:
        print(time_model(options.rows[0], options.child))
        return
    figures: list[Figure] = []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for row in (options.rows or list(ROWS)) * options.repeats:
        for figure in measure(row, options.backends):
            figures.append({"row": row, **figure})
            print(row, *(f"{x:.2f} s" if isinstance(x, float) else x for x in figure.values()), flush=True)
            results = {"format": FORMAT, "cores": len(os.sched_getaffinity(0)), "figures": figures}
            options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
