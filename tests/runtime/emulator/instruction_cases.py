"""Kernels that use each instruction, and what they must give."""

from functools import partial

import numpy as np
from runtime.emulator.harness import C_TYPES, Case, kernel_text, map_of, module_of, small_integers

from nautilus.lang.ir.dtypes import DTYPES


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32) + np.float32(0)


def operands(swizzle, dtype, n, shift=0, first=0):
    a, b = small_integers((72, 64), dtype, 1), small_integers((256, 64), dtype, 2)
    used, chunk = a[shift : shift + 64], (swizzle or 16) // 2
    inputs = {"A": a, "At": used.T.copy(), "B": b, "Bt": b.T.copy()}
    maps = [map_of(name, dtype, x.shape[::-1], (chunk, len(x)), swizzle) for name, x in inputs.items()]
    code = kernel_text("operands", T=C_TYPES[dtype], SWIZZLE=swizzle, N=n, SHIFT=shift, FIRST=first)
    module = module_of(code, [*maps, "Rows", "C"], threads=128, shared=648 * 128 + 8)
    return Case(module, {**inputs, "Rows": used.copy()}, {"C": np.stack([product(used, b[first : first + n].T)] * 6)})


def boxes(dtype, shape, box, source, destination, swizzle=0, offset=1024):
    """Axes are fastest first. Rows are padded: a load never reads that, and a store writes it up to 16 bytes."""
    size, pitch = DTYPES[dtype].bytes, shape[0] // 16 * 16 + 32
    x = (np.arange(pitch * np.prod(shape[1:], dtype=int)) % 251 + 1).astype(DTYPES[dtype].numpy)
    x = x.reshape(*shape[:0:-1], pitch)
    tile, y = np.zeros(box[::-1], x.dtype), np.zeros_like(x)
    writable = (*shape[:0:-1], -(-shape[0] * size // 16) * 16 // size)
    for index in np.ndindex(tile.shape):
        read, written = (np.add(index, corner[::-1]) for corner in (source, destination))
        if (read >= 0).all() and (read < shape[::-1]).all():
            tile[index] = x[tuple(read)]
        if (written < writable).all():
            y[tuple(written)] = tile[index]
    address = offset + np.arange(tile.size) * size
    address ^= address // 128 % max(swizzle // 16, 1) * 16
    raw = tile.ravel()[(address - offset) // size]
    corners = {"FROM": ", ".join(map(str, source)), "TO": ", ".join(map(str, destination))}
    code = kernel_text("boxes", T=C_TYPES[dtype], COUNT=tile.size, OFFSET=offset, **corners)
    maps = [map_of(name, dtype, shape, box, swizzle, pitch) for name in "XY"]
    return Case(module_of(code, [*maps, "Raw"], shared=offset + tile.nbytes), {"X": x}, {"Y": y, "Raw": raw})


def roles(m=200, n=136, k=200):
    a, b = small_integers((m, k), "bf16", 3), small_integers((n, k), "bf16", 4)
    maps = [
        map_of(name, "bf16", shape, (64, rows), 128)
        for name, shape, rows in (("A", (k, m), 128), ("B", (k, n), 64), ("C", (n, m), 64))
    ]
    module = module_of(kernel_text("roles", M=m, N=n, K=k), maps, blocks=2, threads=384, shared=512 * 128 + 32)
    return Case(module, {"A": a, "B": b}, {"C": product(a, b.T).astype(a.dtype)})


def ring(dtype, k=72):
    a, b = small_integers((32, k), dtype, 5), small_integers((k, 8), dtype, 6)
    module = module_of(kernel_text("ring", T=C_TYPES[dtype], K=k), "ABC", threads=64, shared=2560)
    return Case(module, {"A": a, "B": b}, {"C": product(a, b)})


def fragments():
    x = np.arange(256, dtype=np.uint16).reshape(4, 8, 8) * 3 + 1
    plain = x[[0, 0, 1, 0, 1, 2, 3]]
    turned = plain.transpose(0, 2, 1).copy()
    module = module_of(kernel_text("fragments"), ["X", "Registers", "Stored"], shared=1408)
    return Case(module, {"X": x}, {"Registers": np.stack([plain, turned]).view(np.uint32), "Stored": turned})


def tiled(m=40, n=24, k=37):
    a, b = small_integers((m, k), "f32", 7), small_integers((k, n), "f32", 8)
    module = module_of(kernel_text("tiled", M=m, N=n, K=k), "ABC", -(-m // 16) * -(-n // 16), 256, 2048)
    return Case(module, {"A": a, "B": b}, {"C": product(a, b)})


def pairs():
    x, length = small_integers((6, 48), "f32", 9), np.int32([48, 48, 48, 20, 1, 0])
    x[1, [19, 40]], x[2], x[3, 20:] = np.nan, -np.inf, np.nan
    rows = [row[:n] for row, n in zip(x, length, strict=True)]
    indices = np.int64([(row.argmax(), row.argmin(), len(row)) if len(row) else (-1, -1, 0) for row in rows])
    module = module_of(kernel_text("pairs"), ["X", "Length", "Indices", "Values"], 6, 48, 144)
    return Case(module, {"X": x, "Length": length}, {"Indices": indices, "Values": np.float64([r.sum() for r in rows])})


PORTABLE = {
    "tiled": tiled,
    "pairs": pairs,
    "fragments": fragments,
    "fragments_before_sm90": lambda: fragments().edited("__CUDA_ARCH__", "800"),
    "ring_f16": partial(ring, "f16"),
    "ring_bf16": partial(ring, "bf16"),
}
HOPPER = {
    "operands_0": partial(operands, 0, "f16", 128),
    "operands_32": partial(operands, 32, "bf16", 128),
    "operands_64": partial(operands, 64, "f16", 128),
    "operands_128": partial(operands, 128, "bf16", 256),
    "operands_32_ragged": partial(operands, 32, "f16", 72, shift=5),
    "operands_64_shifted": partial(operands, 64, "bf16", 8, shift=1, first=8),
    "operands_128_shifted": partial(operands, 128, "f16", 24, shift=3, first=40),
    "box_1d": partial(boxes, "f32", (37,), (32,), (-4,), (16,)),
    "box_2d": partial(boxes, "u16", (77, 11), (64, 16), (24, -2), (32, 3), 128),
    "box_2d_off_pattern": partial(boxes, "u16", (64, 16), (64, 16), (0, 0), (0, 0), 128, 384),
    "box_3d": partial(boxes, "u8", (50, 5, 3), (32, 4, 4), (16, 2, 0), (32, 0, 1), 32),
    "box_4d": partial(boxes, "f64", (9, 4, 3, 2), (8, 2, 2, 2), (2, 3, -1, 0), (4, 1, 1, 0), 64),
    "box_5d": partial(boxes, "i32", (12, 3, 2, 3, 2), (12, 2, 2, 2, 1), (4, 0, 1, 2, 1), (0, 2, 0, 0, 0)),
    "roles": roles,
}
