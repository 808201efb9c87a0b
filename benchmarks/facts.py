"""The facts that each row's speed rests on, which need no GPU: its kernels, instructions, tiles, accesses and spills.

The tests compare them with facts.json. After a change that is meant to alter them, time the rows on a card, and then
run this to write the file again.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)
import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))  # the checkout serves where Nautilus is not installed

from rows import EXAMPLES, RECORDS, ROWS, Input, Row  # noqa: E402

import nautilus  # noqa: E402
from nautilus.api.variants import Variant  # noqa: E402
from nautilus.codegen.ir.tile import Map, Reduce, Step, TileKernel, steps  # noqa: E402
from nautilus.codegen.lower import lower, tile_program  # noqa: E402
from nautilus.codegen.persistent_loops import launches_of  # noqa: E402
from nautilus.instructions import Via  # noqa: E402
from nautilus.runtime.cache import cached_binary  # noqa: E402
from nautilus.schedule.plan.plan import MemorySpace  # noqa: E402
from nautilus.schedule.plan.planner import apply_schedule  # noqa: E402

FACTS = HERE / "facts.json"
CASES = [
    (name, mode) for name in ROWS for mode in ("tuned", "untuned") if mode == "untuned" or (RECORDS / name).exists()
]
_ALIGNMENT = 256  # of the arrays that libraries allocate
_FEW_SPILLS = 64  # bytes, which come and go with the version of NVRTC


def variant_of(row: Row, mode: str) -> Variant:
    """The code that serves a row on Hopper, from its record or by default. The rates are the table's on any machine."""
    kernel = nautilus.load(EXAMPLES / row.file, row.kernel, target="sm_90a", device="cpu", math=row.math)
    records = mock.patch.dict(os.environ, NAUTILUS_RECORDS=str(RECORDS / (row.name if mode == "tuned" else "none")))
    with records, mock.patch("nautilus.runtime.gpu.gpu_available", return_value=False):
        return kernel.given(**row.given)._scheduled(*map(_untouched, row.inputs), out=None)[1]


def _untouched(spec: Input) -> np.ndarray:
    """An aligned array whose pages are never read, and so take no memory."""
    size = int(np.prod(spec.shape)) * np.dtype(spec.dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(spec.dtype).reshape(spec.shape)


def facts_of(variant: Variant) -> list[str]:
    """A line for each kernel that does work."""
    module = lower(variant.problem, variant.choice.schedule)
    binary = cached_binary(module.source, module.target)
    kernels = tile_program(apply_schedule(variant.problem, variant.choice.schedule))
    texts = dict(zip(module.launches, module.source.split('extern "C"')[1:], strict=True))
    lines = []
    for kernel, launch in zip(kernels, launches_of(kernels, module), strict=True):
        spills = binary.functions[launch.function].spill_bytes > _FEW_SPILLS
        troubles = {"spills": spills, "serialized": binary.wgmma_serialized}
        parts = [f"{launch.threads} threads", *_tiles(kernel), *_accesses(kernel, texts[launch])]
        lines.append(f"{kernel.name}: " + ", ".join([*parts, *(name for name, found in troubles.items() if found)]))
    return lines


def _tiles(kernel: TileKernel) -> Iterator[str]:
    """The tile of each product on tensor cores; without any, the largest tile of all."""
    work = steps(kernel.body)
    products: list[Step] = [step for step in work if isinstance(step, Reduce) and step.mma]
    largest = max(work, key=lambda step: np.prod([axis.extent for axis in step.axes]))
    found = []
    for step in products or [largest]:
        unit = f"{step.mma.unit.name} {step.value.dtype}" if isinstance(step, Reduce) and step.mma else "tile"
        found.append(f"{unit} {'x'.join(str(axis.extent) for axis in step.axes if axis.extent > 1) or 1}")
    return iter(dict.fromkeys(found))


def _accesses(kernel: TileKernel, text: str) -> Iterator[str]:
    """How each global tensor is moved: by TMA, by cp.async, or in accesses of at most so many elements."""
    copies = [step for step in steps((*kernel.preload, *kernel.loader, *kernel.body)) if isinstance(step, Map)]
    for tile in (tile for tile in kernel.tiles.values() if tile.space == MemorySpace.GLOBAL):
        ways = {str(x.via) for x in copies if tile.name in x.value.tensors | x.target.tensors} & {Via.TMA, Via.ASYNC}
        name = re.sub(r"\W+", "_", tile.name) + "_?"
        widths = re.findall(rf"(?:load|store)_vector<(\d+)>\((?:[^,;]*, )?(?:nau::once\()?{name}\b", text)
        yield f"{tile.name} by {min(ways) if ways else max(map(int, widths), default=1)}"


if __name__ == "__main__":
    facts = {f"{name} {mode}": facts_of(variant_of(ROWS[name], mode)) for name, mode in CASES}
    FACTS.write_text(json.dumps(facts, indent=1) + "\n", encoding="utf-8")
