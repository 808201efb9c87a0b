"""Classes of the dynamic sizes, so that a kernel has other tiles for one token than for ten thousand.

They follow from the algorithm alone. There are at most nine, so the number of completions is bounded.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE
from nautilus.schedule.size_sets import ALL_SIZES, SizeRange, SizeSet

# The last value of each class, and the one that its tiles are shaped for. One row is a product with a vector. A few
# should fit one tile, for each further tile reads the weights again. From a few thousand on, large tiles fill a GPU.
_ROWS = {1: 1, 16: 16, 64: 64, 256: 128, 1024: 512, MAX_DYNAMIC_SIZE: None}
_ROWS_OF_A_BATCH = {1: 1, 32: 8, 512: 256, MAX_DYNAMIC_SIZE: None}
_BATCHES = {4: 2, MAX_DYNAMIC_SIZE: 32}


@dataclass(frozen=True)
class SizeClass:
    sizes: SizeSet
    typical: Mapping[str, int]


def classed_sizes(algorithm: Algorithm) -> list[str]:
    """The sizes that count the rows of the outputs: the innermost, and then the outermost if that is another.

    Without a reduction there are none, for the tiles of a map serve any size.
    """
    if not algorithm.dynamic or not any(stage.reduction for stage in algorithm.stages):
        return []
    rows = [extent for x in algorithm.outputs for extent in x.shape[:-1] if extent.free]
    extents = rows or [extent for x in algorithm.outputs for extent in x.shape[-1:] if extent.free][:1]
    names = list(dict.fromkeys(name for extent in extents for name in sorted(extent.free)))
    return list(dict.fromkeys([*names[-1:], *names[:1]]))


def size_classes(algorithm: Algorithm) -> list[SizeClass]:
    """Parts the values of the dynamic sizes into classes, with no gap or overlap."""
    names = classed_sizes(algorithm)
    if not names:
        return [SizeClass(ALL_SIZES, {})]
    rows, *batches = names
    found = _classes(rows, 1, _ROWS_OF_A_BATCH if batches else _ROWS)
    for batch in batches:
        found = [
            SizeClass(x.sizes & y.sizes, {**x.typical, **y.typical})
            for x in found
            for y in _classes(batch, 0, _BATCHES)
        ]
    return [SizeClass(SizeSet.only({rows: 0}), {rows: 0}), *found]


def _classes(name: str, least: int, table: Mapping[int, int | None]) -> list[SizeClass]:
    starts = (least, *(most + 1 for most in table))
    return [
        SizeClass(SizeSet.of({name: SizeRange.of(start, most)}), {name: typical} if typical else {})
        for start, (most, typical) in zip(starts, table.items(), strict=False)
    ]
