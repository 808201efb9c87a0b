"""Kernels that sort or select. Indices are judged by what they point at, since equal terms may come in any order."""

# ruff: noqa: RUF001

from typing import Any

import torch
import torch.nn.functional as F

from frontier_rows.case import Case, Row, inductor

_CHECKED_ROWS = 512  # of an image or of distances, that a definition holds at once
_NEAR_TIE = 1e-6  # distances that are closer than this may be ranked either way in f32


def top_k(b: int, v: int, k: int) -> Case:
    def plain(x: Any) -> Any:
        return tuple(x.topk(k))

    x = torch.randn(b, v)
    return Case(
        "ranks.nau",
        "top_k",
        [x],
        plain,
        {"eager": plain},
        {"k": k},
        tolerance=0,
        compared=lambda found: [found[0], x.gather(1, found[1].clamp(0, v - 1))],
    )


def sort_rows(b: int, n: int) -> Case:
    def plain(x: Any) -> Any:
        return x.sort().values

    return Case("ranks.nau", "sort_rows", [torch.randn(b, n)], plain, {"eager": plain}, tolerance=0)


def median5(h: int, w: int) -> Case:
    def plain(x: Any) -> Any:
        windows = F.pad(x[None], (2,) * 4, "replicate")[0].unfold(0, 5, 1).unfold(1, 5, 1)
        return torch.cat([rows.flatten(2).sort().values[..., 12].clone() for rows in windows.split(_CHECKED_ROWS)])

    def library(x: Any) -> Any:
        import cupy
        from cupyx.scipy.ndimage import median_filter

        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            return torch.as_tensor(median_filter(cupy.asarray(x), 5, mode="nearest"), device=x.device)

    rivals = {"CuPy": library}
    return Case("ranks.nau", "median5", [torch.randn(h, w)], plain, rivals, tolerance=0, uncaptured=("CuPy",))


def neighbours(n: int, m: int, d: int, k: int) -> Case:
    def plain(x: Any, y: Any) -> Any:
        return ((x[:, None] - y) ** 2).sum(-1).topk(k, largest=False).indices

    def in_chunks(x: Any, y: Any) -> Any:
        return torch.cat([plain(rows, y) for rows in x.split(_CHECKED_ROWS)])

    x, y = torch.randn(n, d), torch.randn(m, d)
    return Case(
        "ranks.nau",
        "neighbours",
        [x, y],
        in_chunks,
        {"Inductor": inductor(plain)},
        {"k": k},
        tolerance=_NEAR_TIE,
        compared=lambda found: [((x.double()[:, None] - y[found[0].clamp(0, m - 1)]) ** 2).sum(-1)],
    )


ROWS = (
    Row("top_k", "50 of 256 × 128,256", top_k, (256, 128256, 50), (2, 40, 3), 5),
    Row("sort_rows", "16,384 × 2,048", sort_rows, (16384, 2048), (2, 40), 2.5),
    Row("median5", "4,096²", median5, (4096, 4096), (4, 6), 4),
    Row("neighbours", "16 of 65,536, for 16,384 points", neighbours, (16384, 65536, 3, 16), (3, 40, 3, 2), 10),
)
