"""A wrong schedule is refused with its place, its cause in the user's names, and what would work.

Each row is a schedule, and patterns for the message and the hint. An `@`, in the schedule or its program, stands where
the caret belongs. A hint of None means that the message itself says what would work.
"""

import re

import numpy as np
import pytest
from support import scheduled

import nautilus
from nautilus.errors import LimitError, NautilusError, ScheduleError

SOME = "."  # any hint, but there must be one
MATMUL = "def f(A: T[M, K], B: T[K, N]) -> C: T[M, N] { C[i, j] = sum(A[i, k] * B[k, j] for k) }"
SHARPEN = """def f(Image: f32[M, N]) -> Out: f32[M - 2, N - 2] {
  Rows[y, x] = Image[y, x] + Image[y, x + 2]
  Spare[y, x] = Image[y, x] * 2
  Sharp[y, x] = Rows[y + 1, x] - Image[y + 1, x + 1]
  Out[y, x] = Rows[y, x] + Rows[y + 2, x] + Sharp[y, x]
}"""
ROWS = """def f(X: f32[M, N]) -> Y: f32[M, N] {
  Top[i] = max(X[i, j] for j)
  Y[i, j] = (X[i, j] - Top[i]) / sum(X[i, k] for k) + min(X[i, k] for k) + prod(X[i, r] for r)
}"""
TRIANGLE = "def f(X: f32[M, M]) -> Y: f32[M] { Y[i] = sum(X[i, k] for k < i + 1) }"
COPY = "def f(X: T[M, N]) -> Y: T[M, N] { Y[i, j] = X[i, j] }"
SOFTMAX = """def f(X: f32[M, N]) -> Y: f32[M, N] {
  Top[i] = max(X[i, j] for j)
  Weight[i, j] = exp(X[i, j] - Top[i])
  Total[i] = sum(Weight[i, j] for j)
  Y[i, j] = Weight[i, j] / Total[i]
}"""
ATTENTION = """def f(Q: T[M, 64], Key: T[N, 64], V: T[N, 64]) -> O: T[M, 64] {
  Score[i, j] = sum(Q[i, d] * Key[j, d] for d)
  Top[i] = max(Score[i, j] for j)
  Weight[i, j] = exp(Score[i, j] - Top[i])
  Total[i] = sum(Weight[i, j] for j)
  O[i, d] = sum(Weight[i, j] / Total[i] * V[j, d] for j)
}"""
PAIR = """def f(X: f32[M, N]) -> Y: f32[M] {
  First[i] = max(X[i, j] for j)
  Y[i] = sum((X[i, j] - First[i]) ** 2 for j)
}"""
SIBLINGS = "def f(X: f32[M, N]) -> (P: f32[M], Q: f32[M, N]) { P[i] = sum(X[i, k] for k)\nQ[i, j] = 2 * X[i, j] }"
CHUNKS = "Total: split(j, 64) -> jo, ji\n"
FLASH = """O: split(i, 64) -> io, ii; split(j, 64) -> jo, ji; reorder(io, jo, ii, d, ji); bind(io, to=block)
O, Score: tensorize(wgmma)
Score, Weight: compute_at(O.jo)
Top, Total: roll(O.jo)
Q: cache(shared, at=O.io, via=tma)
Key, V: cache(shared, at=O.jo, depth=2, via=tma)
"""
TILED = "C: tile(i, j, 64, 64) -> io, jo, ii, ji; split(k, 32) -> ko, ki; reorder(io, jo, ko, ii, ji, ki)\n"
BLOCKS = TILED + "bind(io, jo, to=block)\n"
TILES = "Out: tile(y, x, 8, 32) -> yo, xo, yi, xi\n"


def row(schedule, message, hint, program=MATMUL, **settings):
    name = re.sub(r"\W+", "_", message).strip("_")
    return pytest.param(program, schedule, settings, message, hint, id=name[:40])


def kernel_of(text, target="sm_90a", dynamic=(), **given):
    defaults = {"T": "bf16", "M": 512, "N": 512, "K": 256}
    signature = text.replace("@", "").split("{")[0]
    given = {name: value for name, value in defaults.items() if re.search(rf"\b{name}\b", signature)} | given
    return nautilus.parse(text.replace("@", ""), device="cpu", target=target, dynamic=dynamic).given(**given)


def refusal(text, message, hint, kind=ScheduleError, arrays=(), **settings):
    with pytest.raises(kind) as caught:
        kernel_of(text, **settings).source(*arrays)
    error, before = caught.value, text[: text.index("@")].split("\n")
    assert re.search(message, error.message), error
    assert error.span is not None, error
    assert (error.span.line, error.span.column) == (len(before), len(before[-1]) + 1), error
    assert error.span.line_text.strip() in str(error)
    assert hint is None or re.search(hint, error.hint or ""), error
    return error


FORMS = [
    row("C: @splt(i, 4)", "there is no directive splt", "did you mean split"),
    row("C: @split(i)", "split takes at least 2 arguments, not 1", r"like split\(i, 8, 4\)"),
    row("C: @vectorize(i, j)", "vectorize takes 1 argument, not 2", r"like vectorize\(a\)"),
    row("C: @split(i, 4) -> a, b, c", "makes 2 loops, but 3 are named", "like split"),
    row("C: bind(i, to=block, @to=thread)", "to is given twice", None),
    row("A: cache(shared, at=C.k, @dept=2)", "cache has no option dept", "did you mean depth"),
    row("C: @bind(i)", "bind needs the option to", "to=thread"),
    row("@unroll(i)", "unroll needs a stage", "with a colon"),
    row("C: unroll(@4)", "the name of a loop belongs here", "like unroll"),
    row("C: split(i, ?{2, @?})", "a hole cannot be a choice of another hole", None),
    row("A: cache(shared, at=@k)", "a stage and one of its loops belong here", "at=C.ko"),
    row("C: split(i, @C.j)", "a whole number belongs here", "like split"),
    row("C: bind(i, to=@grid)", "grid is not allowed here", "block, .*thread"),
    row("C: tensorize(@simd)", "simd is not allowed here", "fma, mma, wgmma"),
    row("C: split(i, @0)", "at least 1, but it is 0", None),
    row("C: split(i, @M - 512)", "at least 1, but it is 0", None),
    row("C: split(i, ?{4, @0})", "at least 1, but it is 0", None),
    row("C: split(i, @4294967296)", r"below 2\*\*31, but it is 4294967296", None),
    row("C: split(@i, 65536, 65536)", r"below 2\*\*31, but it is 4294967296", None),
    row("C: split(i, @m)", "m is not a size known at compile time", "did you mean M"),
    row("C: split(i, @M)", "M is not a size known at compile time", SOME, dynamic=["M"]),
    row("C: split(i, ?a{2, 4}); split(j, @?a{8})", r"holes named \?a have no choice in common", None),
    row("when(T=@half)", "T needs a type here", "f16, bf16"),
    row("when(@alined=16)", "cannot test alined", "did you mean aligned"),
    row("when(M=@C.i)", "M needs a whole number", None),
]
NAMES = [
    row("@Row: inline()", "f has no stage or input Row", "did you mean Rows", SHARPEN),
    row("Rows: compute_at(@Ou.x)", "f has no stage or input Ou", "did you mean Out", SHARPEN),
    row(TILED + "unroll(@kii)", "C has no loop kii", "did you mean ki"),
    row("C: unroll(@z)", "C has no loop z", "i, j, k"),
    row(TILED + "unroll(@k)", "C.k is gone: it became ko, ki", "io, jo, ko, ii, ji, ki"),
    row("Rows: compute_at(Out.y); store_at(@Out.q)", "Out has no loop q", "Out.y|y, x", SHARPEN),
    row("@A: split(i, 4)", "A is an input, so it has no loops", "cache"),
    row("@Spare: compute_root()", "no output needs Spare", None, SHARPEN),
    row("Y: unroll(@k)", "k is a loop of more than one reduction in Y", "Y_sum, Y_min", ROWS),
    row("Y: reorder(r, @j)", "j is a loop of Y, but the others here are loops of Y_prod", "compute_at", ROWS),
    row("C: split(i, 4) -> a, @j", "C already has a loop j", None),
    row("C: reorder(i, j, @i)", "i is named twice", None),
]
LOOPS = [
    row("Y: reorder(@k, i)", "k cannot stand outside i: its bounds depend on i", "put i before k", TRIANGLE),
    row("C: bind(i, j, to=block); split(@i, 2)", "cannot split i: it is already bound to block", "after it is split"),
    row("C: unroll(k); vectorize(@k)", "cannot vectorize k: it is already marked unroll", "once"),
    row("C: fuse(j, @i)", "i is not directly inside j", "the order is i, j, k"),
    row("C: fuse(j, @k)", "one is a reduction's loop and the other is not", SOME),
    row("C: unroll(@i)", "cannot unroll i: its extent is known only at run time", "split it", dynamic=["M"]),
    row(
        TILED + "bind(ii, to=thread.x); bind(@ji, to=thread.x)",
        "thread.x takes 1 loop, but this makes 2: ii and ji",
        "fuse them",
    ),
    row(TILED + "vectorize(ji); vectorize(@ii)", "C already vectorizes ji", "unroll this one"),
    row(
        "C: split(k, 8) -> ko, ki; reorder(ko, i, j, ki); split(i, 4) -> @io, ii\n"
        "B: cache(shared, at=C.ko)\nas_written()",
        "the results of C inside ko have no fixed number",
        "bind it to block, or move it outside",
        dynamic=["M"],
    ),
]
PLACES = [
    row(
        TILES + "Sharp: compute_at(Out.xo)\nRows: compute_at(@Out.xi)",
        "Rows cannot be computed at Out.xi: Sharp also reads it, outside that loop",
        r"^legal here: compute_root\(\), inline\(\), compute_at\(Out.yo\), compute_at\(Out.xo\)$",
        SHARPEN,
    ),
    row(
        TILES + "Sharp: inline()\nRows: compute_at(@Out.x)",
        "Rows cannot be computed at Out.x: Out.x is gone: it became xo, xi",
        r"compute_at\(Out.yo\), compute_at\(Out.xo\), compute_at\(Out.yi\), compute_at\(Out.xi\)$",
        SHARPEN,
    ),
    row("Sharp: compute_at(@Rows.x)", "Sharp cannot be computed at Rows.x: Rows does not read it", "Out.y", SHARPEN),
    row("Rows: inline(); @split(x, 4)", "Rows is inlined, so split has nothing to apply to", "remove one", SHARPEN),
    row("Rows: inline(); @compute_root()", "Rows is already placed, by inline", None, SHARPEN),
    row("Out: @inline()", "Out is an output", r"compute_root\(\)", SHARPEN),
    row("Top: @inline()", "Top is a reduction", "compute_at the innermost loop", ROWS),
    row("C: threads(128); @threads(256)", "C already has threads", None),
    row("Top: compute_at(Y.i); @persistent()", "Top is computed at Y.i, so it has no grid", "its root", ROWS),
    row("Top: compute_at(Y.i); bind(@j, to=block)", "Top is computed at Y.i, so it has no grid", "its root", ROWS),
    row("Rows: compute_root(); store_at(@Out.y)", "Rows is a kernel of its own", "with a compute_at", SHARPEN),
    row(
        TILES + "Sharp: compute_at(Out.xo); store_at(@Out.yi)\nas_written()",
        "Sharp cannot be stored at Out.yi: it is computed outside that loop",
        r"store_at\(Out.yo\), store_at\(Out.xo\)$",
        SHARPEN,
    ),
    row(
        "Sharp: compute_at(@Out.y)\nas_written()",
        "the part of Sharp needed at Out.y has no fixed size",
        "split the loop",
        SHARPEN,
        dynamic=["N"],
    ),
]
THREADS = [
    row(
        "Y: split(i, 32) -> io, ii; bind(ii, to=thread)\nTop: compute_at(Y.ii); bind(@j, to=thread)",
        "cannot bind j to thread: Top is computed inside Y.ii",
        "compute it outside that loop",
        ROWS,
    ),
    row(BLOCKS + "bind(ji, to=thread); threads(@32)", "C cannot run on 32 threads", "at least 64"),
    row(BLOCKS + "tensorize(wgmma); threads(@192)", "C cannot run on 192 threads", "in multiples of 128"),
    row("C: @roles(loaders=2)", "C cannot have 2 loaders", "one loader is possible"),
    row(BLOCKS + "@roles(loaders=1)\nas_written()", "C cannot have 1 loaders", "via=tma"),
    row(BLOCKS + "group(@jo, 8)\nas_written()", "cannot group jo", "a faster block loop after it"),
]
CACHES = [
    row("Rows: inline()\nImage: cache(shared, at=@Rows.y)", "Rows .* since it is inlined", "inside: ", SHARPEN),
    row(
        "Rows, Sharp: compute_root()\nImage: cache(shared, at=@Out.y)",
        "this cache serves no read of Image inside Out.y",
        r"Image is read inside: .*Rows\.y",
        SHARPEN,
    ),
    row(BLOCKS + "A: @cache(register, at=C.ki, pad=1)", "options of a cache in shared memory", None),
    row(BLOCKS + "A: @cache(shared, at=C.ko, width=32)", "width is an option of a staged write", "an output"),
    row(BLOCKS + "A: @cache(shared, at=C.ko, swizzle=48)", "swizzle is 32, 64 or 128", None),
    row(BLOCKS + "A: @cache(shared, at=C.ko, via=tma, pad=8)", "nor via=tma goes with pad", None),
    row(
        BLOCKS + "A: @cache(shared, at=C.ko, swizzle=128, via=async)",
        "rows of 64 bytes .* swizzle of 128",
        "must divide",
    ),
    row(BLOCKS + "A: @cache(shared, at=C.ko, via=async, pad=1)", "pad must be a multiple of 4 bytes", None),
    row(BLOCKS + "A: @cache(shared, at=C.ko, via=tma)", "via=tma: sm_80 does not have it", "via=load", target="sm_80"),
    row(BLOCKS + "A: @cache(register, at=C.ki, via=async)", "only between global and shared memory", "via=load"),
    row(BLOCKS + "A: @cache(shared, at=C.ko, via=tma)", "aligned to 2 bytes, and TMA needs 16", "via=load", K=777),
    row(BLOCKS + "A: @cache(shared, at=C.ko, via=async)", "only 2 bytes at a time, and the least is 4", "load", K=777),
    row(BLOCKS + "B: @cache(shared, at=C.jo, via=tma)", "512 elements long, and the limit is 256", "via=load", K=512),
    row("C: split(k, 4) -> ko, ki\nA: @cache(shared, at=C.ko, via=tma)", "at multiples of 16 bytes", "via=load"),
    row(
        "Y: split(j, 4, 8) -> jo, jm, ji; reorder(jm, jo, ji)\nX: @cache(shared, at=Y.jm, via=tma)\nas_written()",
        "the region is not a plain box",
        "via=load",
        COPY,
    ),
    row(
        "X: @cache(shared, at=Y.a, via=tma)",
        "it has 6 axes, and the limit is 5",
        "via=load",
        "def f(X: f32[2, 3, 2, 3, 2, 8]) -> Y: f32[2] { Y[a] = sum(X[a, b, c, d, e, g] for b, c, d, e, g) }",
    ),
    row(BLOCKS + "@cache(shared, at=C.jo, via=async)", "cannot write to global memory", "via=load"),
    row(BLOCKS + "cache(shared, at=C.jo); @cache(register, at=C.jo)", "write of C cannot be staged", "staged once"),
    row(BLOCKS + "cache(shared, at=@C.ko)", "it has no result inside ko", "a loop outside ko"),
    row(BLOCKS + "@cache(shared, at=C.jo, width=48)", "rows of 64 cannot be written 48 at a time", "must divide"),
    row(
        "Y: tile(i, j, 8, 64) -> io, jo, ii, ji; split(ji, 24); bind(io, jo, to=block)\n"
        "@cache(shared, at=Y.jo, via=tma)",
        "its loops do not fill a box exactly",
        "factors that divide each other",
        COPY,
    ),
    row(
        TILES + "Sharp: compute_at(Out.yi); @cache(register, at=Out.yi, depth=2)\nas_written()",
        "cannot be filled ahead: its source is made in the same loop",
        "depth=1",
        SHARPEN,
    ),
]
PRODUCTS = [
    row("Y: tensorize(@mma)", "Y cannot use mma: it has no reduction", SOME, COPY),
    row("C: tensorize(@wgmma)", "sm_86 does not have it", "it is on sm_90a; here there are fma", target="sm_86"),
    row("C: tensorize(@mma)", "its terms are f32, and mma takes two operands of one of f16, bf16", "fma", T="f32"),
    row("C: tensorize(@mma)", "its sum needs 64 bits", "fma", T="i32"),
    row("C: tensorize(@mma)", "it is not a sum of products", "fma", MATMUL.replace("sum", "max")),
    row(
        "C: tensorize(@mma)",
        "vary with both the row and the column",
        "fma",
        MATMUL.replace("for k", "for k if k < i + j"),
    ),
    row(
        "C: tensorize(@mma)",
        "one operand that does not vary with the column",
        "fma",
        MATMUL.replace("A[i, k]", "(A[i, k] - B[k, j])"),
    ),
    row(BLOCKS + "bind(ji, to=thread); tensorize(@mma)", "ji is bound to thread", "bind it to warp"),
    row("C: bind(i, j, to=block); tensorize(@mma)", "needs unbound loops for rows, columns and terms", "split"),
    row(
        "C: bind(i, to=block); split(j, 64); tensorize(@mma)\nas_written()",
        "no unbound loop runs along its rows",
        "fma",
        MATMUL.replace("B[k, j]", "B[k, 0]"),
    ),
    row(
        "C: tile(i, j, 64, 44) -> io, jo, ii, ji; bind(io, jo, to=block); tensorize(@wgmma)\nas_written()",
        "its column loop ji has extent 44",
        "a multiple of 8",
    ),
    row(BLOCKS + "tensorize(@mma)\nA: cache(shared, at=C.ji)\nas_written()", "mma owns ii", "split ii"),
]
ROLLS = [
    row("Weight: @roll(Total.j)", "roll joins two reductions, and Weight is not one", "compute_at", SOFTMAX),
    row("Top: @roll(Y.j)", "roll joins two reductions, and Y is not one", "compute_at", SOFTMAX),
    row("Top: @roll(Top.j)", "Top is rolled itself", "another reduction", SOFTMAX),
    row("Top: @roll(Total.j)\nTotal: roll(O.j)", "Total is rolled itself, so .* for Top", "a loop of O", ATTENTION),
    row(CHUNKS + "Top: roll(Total.jo); @compute_root()", "Top is already placed, by roll", "remove one", SOFTMAX),
    row(
        CHUNKS + "Top: roll(@Total.i)",
        "cannot roll at Total.i: i does not go from terms to terms",
        r"^legal here: roll\(Total.jo\), roll\(Total.ji\)$",
        SOFTMAX,
    ),
    row(
        CHUNKS + "bind(ji, to=thread)\nTop: roll(@Total.ji)",
        "cannot roll at Total.ji: ji is bound to thread",
        r"^legal here: roll\(Total.jo\)$",
        SOFTMAX,
    ),
    row(CHUNKS + "Top: roll(@Total.j)", r"^(?!Top\.).*Total.j is gone", r"jo, ji|roll\(", SOFTMAX),
    row(
        "O: split(j, 2, 64) -> ja, jb, ji\nTop: roll(O.ja)\nTotal: roll(@O.jb)",
        "the reductions that roll in O must share one loop, but another names ja",
        r"use roll\(O.ja\)",
        ATTENTION,
    ),
    row("First: @roll(Y.j)", "the terms of Y cannot be repaired as First moves", "two passes", PAIR),
    row(
        "First: @roll(Y.j)",
        "First cannot advance in a loop of Y: the terms of Y cannot be repaired",
        "two passes",
        PAIR.replace("(X[i, j] - First[i]) ** 2 for j", "X[i, j] for j if X[i, j] < First[i]"),
    ),
    row(
        "First: @roll(Y.j)",
        "First and Y do not reduce over the same range",
        "two passes",
        PAIR.replace("max(X[i, j] for j)", "max(X[i, j] for j < 8)"),
    ),
    row(
        "First: @roll(Y.j)",
        "the range of First moves with its result",
        "as an `if`",
        PAIR.replace("X[i, j]", "pad(X[i, j], 0)").replace("for j", "for j in i..i + 8"),
    ),
    row(
        "Y: fuse(i, j) -> ij\nTop: roll(@Y.ij)",
        "cannot roll at Y.ij: ij joins several indices",
        "split each index",
        "def f(X: f32[M, N]) -> Y: f32[] { Top[] = max(X[i, j] for i, j)\nY[] = sum(X[i, j] / Top[] for i, j) }",
    ),
    row(
        CHUNKS + "compute_root()\nWeight: inline()\nTop: roll(@Total.jo)\nas_written()",
        "Top cannot be computed at Total.jo: Y also reads it, outside the loops around Total",
        r"add store_root\(\)",
        SOFTMAX,
    ),
    row(
        CHUNKS + "Weight: compute_root()\nTop: @roll(Total.jo); store_root()\nas_written()",
        "each of these would have to be finished before the next: .*Weight",
        "inline the stages in between",
        SOFTMAX,
    ),
    row(
        CHUNKS + "Weight: compute_at(Total.jo)\nTop: @roll(Total.jo); store_root()\nas_written()",
        "Y reads Weight, which is not final in the loop",
        "inline Weight",
        SOFTMAX,
    ),
    row(
        "O: split(i, 64) -> io, ii; split(j, 64) -> jo, ji\nTop, Total: roll(O.jo)\nWeight: compute_at(@O.io)",
        "Weight reads a result that advances in O.jo, so it belongs inside that loop",
        r"compute_at\(O.jo\), or inline\(\)",
        ATTENTION,
    ),
    row(CHUNKS + "Top: roll(Total.jo); @cache(shared, at=Y.i)", "Top is rolled .* cannot be cached", SOME, SOFTMAX),
    row(CHUNKS + "Top: roll(Total.jo); store_at(@Total.i)", "Top is rolled .* cannot slide", "remove", SOFTMAX),
    row(CHUNKS + "Top: roll(Total.jo); @threads(64)", "Top is computed at Total.jo, so it has no grid", SOME, SOFTMAX),
]
OUTPUTS = [
    row("Q: compute_with(@P.k)", "Q cannot be computed at P.k: that is inside a reduction", "further out", SIBLINGS),
    row("Q: compute_with(@P.z)", "P has no loop z", "i, k", SIBLINGS),
    row("Q: @compute_with(Q.i)", "finished before the next: Q, Q", "elsewhere", SIBLINGS),
    row("Q: compute_with(P.i)\nP: @compute_with(Q.i)", "finished before the next: P, Q, P", "elsewhere", SIBLINGS),
    row("Q: compute_with(P.i); @threads(64)", "Q is computed at P.i, so it has no grid", "its root", SIBLINGS),
    row("Top: compute_with(@Y.i)", "Top cannot be computed at Y.i: Y reads it", "use compute_at", ROWS),
    row(
        "Weight: inline()\nTop: compute_with(@Weight.i)",
        "Weight has no loops, since it is inlined",
        "a stage that is computed",
        SOFTMAX,
    ),
    row("Top: compute_at(Y.i); store_root(); @store_root()", "Top already has store_root", None, ROWS),
    row("Rows: inline(); @store_root()", "Rows is inlined, so store_root has nothing to apply to", SOME, SHARPEN),
    row(
        TILES + "Sharp: inline()\nRows: compute_at(@Out.xo); store_root()",
        "all of Rows must be stored, but its parts at Out.xo may overlap or leave gaps along y",
        r"further out, or compute_root\(\)",
        SHARPEN,
    ),
    row(
        "Q: split(i, 8) -> io, ii\nP: compute_at(@Q.io)",
        "all of P must be stored, but its parts at Q.io may overlap or leave gaps along i",
        r"compute_root\(\)",
        "def f(X: f32[2 * M]) -> (P: f32[2 * M], Q: f32[M]) { P[i] = X[i] + 1\nQ[i] = P[2 * i] }",
    ),
    row(
        "Top: compute_at(Y.i); store_root(); @cache(register, at=Y.j)",
        "Top is rolled or stored from inside another kernel, so it cannot be cached",
        "remove the cache",
        ROWS,
    ),
    row(
        TILES + "Sharp: compute_at(Out.yi); store_root(); store_at(@Out.xo)",
        "Sharp is rolled or stored in global memory, so it cannot slide",
        "remove store_at",
        SHARPEN,
    ),
]
LAGS = [
    row("C: tensorize(mma); @lag(1)", "C cannot lag: only wgmma runs in the background", r"tensorize\(wgmma\)"),
    row("Y: @lag(1)", "Y cannot lag: only wgmma", r"tensorize\(wgmma\)", COPY),
    row("C: tensorize(wgmma); @lag(2)", "a lag is 0 or 1, not 2", r"lag\(1\)"),
    row("C: lag(0); @lag(1)", "C already has lag", None),
    row(BLOCKS + "tensorize(wgmma); @lag(1)\nas_written()", "it stands in no loop of its own terms", "second of two"),
    row(
        BLOCKS + "tensorize(wgmma); @lag(1)\nA, B: cache(shared, at=C.ko, depth=2, via=tma)",
        "C cannot lag: no other wgmma stands before it",
        "the second of two",
    ),
    row(FLASH + "Score: @lag(1)\nas_written()", "Score cannot lag: ", "the second of two", ATTENTION),
    row(
        FLASH.replace("depth=2, via=tma", "via=load") + "O: @lag(1)\nas_written()",
        "O cannot lag: ",
        "cached via=tma",
        ATTENTION,
    ),
    row("C: roles(loaders=0, turns=@maybe)", "maybe is not allowed here", "false, true"),
    row("C: @roles(turns=true)", "roles needs the option loaders", "loaders=1"),
    row("C: roles(loaders=0, turns=@true)", "C have no turns to take", r"a product with lag\(1\)"),
    row("C: roles(loaders=1, turns=@true)", "the warpgroups of C have no turns to take", r"a product with lag\(1\)"),
    row(
        FLASH + "O: lag(1); roles(loaders=1, turns=@true)\nas_written()",
        "the warpgroups of O have no turns to take",
        "two warpgroups or more",
        ATTENTION,
    ),
]
CLUSTERS = [
    row(
        BLOCKS + "split(ko, 2) -> ka, kb; bind(ka, @kb, to=cluster)",
        "a cluster takes 1 loop of a stage, but this makes 2: ka and kb",
        "fuse them",
    ),
    row("C: bind(@i, to=cluster)", "cannot bind i: its extent is known only at run time", "split it", dynamic=["M"]),
    row("C: bind(i, to=@cluster.x)", "this is not allowed here", "cluster, .*block.x"),
    row(
        "Y: bind(i, to=block); split(j, 128) -> jc, ji; bind(jc, to=cluster)\n"
        "Top: compute_at(Y.i); split(j, 256) -> jc, ji; bind(@jc, to=cluster)",
        "Top.jc makes a cluster of 2 blocks, but Y.jc makes one of 4",
        "share one cluster",
        ROWS,
    ),
    row(
        "Y: split(i, 4) -> io, ii\nTop: compute_at(Y.io); bind(@i, to=cluster)",
        "cannot bind i to cluster: Top is computed at Y.io",
        "only a reduction",
        ROWS,
    ),
    row(
        "Y: split(i, 4) -> io, ic; bind(io, to=block); bind(ic, to=cluster)\n"
        "Top: compute_at(Y.ic); split(j, 128) -> jc, ji; bind(@jc, to=cluster)",
        "cannot bind jc to cluster: Top is computed at Y.ic",
        "whose results all its blocks need",
        ROWS,
    ),
    row(
        CHUNKS + "Top: roll(Total.jo); split(j, 32) -> jc, ji; bind(@jc, to=cluster)",
        "cannot bind jc to cluster: Top is computed at Total.jo",
        SOME,
        SOFTMAX,
    ),
]
LIMITS = [
    row(
        "C: split(k, 16) -> kc, ki; bind(@kc, to=cluster)", "cluster of 16 blocks, .* on sm_90a is 8", "a shorter loop"
    ),
    row("C: split(k, 128) -> kc, ki; bind(@kc, to=cluster)", "limit on sm_80 is 1", "bind to block", target="sm_80"),
    row(
        "C: tile(i, j, 32, 64) -> io, jo, ii, ji; bind(ii, @ji, to=thread)",
        "2048 threads in a block, and the limit is 1024",
        "bind smaller loops",
    ),
    row("C: threads(@2048)", "2048 threads in a block, and the limit is 1024", "(?i)fewer|at most"),
    row(BLOCKS + "split(ii, 4) -> a, b; bind(b, to=warp); bind(@ji, to=thread)", "64 threads in a warp.* is 32", SOME),
    row("C: threads(1024); @occupancy(3)\nas_written()", "3 blocks take 3072 threads .* the limit is 2048", SOME),
    row("C: threads(1024); @occupancy(3)", "3 blocks take 3072 threads .* the limit is 2048", SOME),
    row(
        "C: split(i, 300) -> io, ii; bind(io, to=block)\nA: @cache(shared, at=C.io, pad=0)\nas_written()",
        "needs 307200 bytes of shared memory, and the limit is 232448",
        "smaller or fewer tiles",
        T="f32",
        M=600,
    ),
    row(
        "C: split(i, 300) -> io, ii; bind(io, to=block)\nA: @cache(shared, at=C.io)",
        r"needs 3\d{5} bytes of shared memory, and the limit is 232448",
        "smaller or fewer tiles",
        T="f32",
        M=600,
    ),
    row(
        "C: split(i, 64) -> io, ii; bind(io, to=block); tensorize(@wgmma)\nas_written()",
        "wgmma would span 512 columns, and the limit is 256",
        "split the column loop",
    ),
    row(
        "C: tile(i, j, 128, 256) -> io, jo, ii, ji; bind(io, jo, to=block); tensorize(@wgmma); threads(128)\n"
        "as_written()",
        r"wgmma needs \d+ registers a thread here, and the limit is 255",
        "a smaller tile",
        K=64,
    ),
    row(
        "Y: bind(i, j, to=block)",
        "has 4294967296 blocks, and the limit is 2147483647",
        r"persistent\(\)",
        COPY.replace("{ Y", "{ @Y"),
        M=65536,
        N=65536,
    ),
    row(
        "Y: unroll(i, j)\nas_written()",
        r"unrolling makes \d+ statements, and the limit is 65536",
        "fewer or shorter loops",
        COPY.replace("{ Y", "{ @Y"),
    ),
]
COLUMNS = ("program", "schedule", "settings", "message", "hint")


@pytest.mark.parametrize(COLUMNS, [*FORMS, *NAMES, *LOOPS, *PLACES, *THREADS, *CACHES, *PRODUCTS])
def test_an_illegal_schedule(program, schedule, settings, message, hint):
    refusal(scheduled(program, schedule, "f"), message, hint, **settings)


@pytest.mark.parametrize(COLUMNS, [*ROLLS, *OUTPUTS, *LAGS, *CLUSTERS])
def test_an_illegal_fusion(program, schedule, settings, message, hint):
    refusal(scheduled(program, schedule, "f"), message, hint, **settings)


@pytest.mark.parametrize(COLUMNS, LIMITS)
def test_a_schedule_over_a_limit(program, schedule, settings, message, hint):
    error = refusal(scheduled(program, schedule, "f"), message, hint, LimitError, **settings)
    assert error.needed > error.limit
    assert {str(error.needed), str(error.limit)} <= set(re.findall(r"\d+", error.message))


def test_a_hole_with_no_feasible_choice_is_named():
    schedule = "Y: split(j, @?lanes{2048, 4096}) -> jo, ji; bind(ji, to=thread)"
    message = r"no choice for \?lanes is feasible: .* 2048 threads .* the limit is 1024"
    refusal(scheduled(COPY, schedule, "f"), message, "smaller", N=8192)


@pytest.mark.parametrize(
    ("blocks", "message", "hint", "kind"),
    [
        ("schedule matmul { C: split(i, @M / 3) }", "takes whole numbers", "//", NautilusError),
        ("schedule @matmull { }", "matmull", "did you mean matmul", NautilusError),
        ("schedule matmul on @sm_90b { }", "no target 'sm_90b'", "did you mean sm_90a", ScheduleError),
        (
            "schedule matmul { }\nschedule @matmul { }",
            "two schedules .* the other is at .*:2:10",
            "when",
            ScheduleError,
        ),
    ],
)
def test_a_wrong_block(blocks, message, hint, kind):
    refusal(f"{MATMUL.replace('def f', 'def matmul')}\n{blocks}", message, hint, kind)


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (lambda x: x[::2, ::2], "none of its axes is contiguous"),
        (lambda x: x[63::-1, :64], "a stride that is 0, negative or too large"),
        (lambda x: x[:64, 1:65], "aligned to 4 bytes, and TMA needs 16"),
    ],
)
def test_a_demanded_instruction_that_cannot_serve_the_arrays_at_hand(view, reason):
    text = scheduled(COPY, "Y: split(i, 8) -> io, ii\nX: @cache(shared, at=Y.io, via=tma)", "f")
    refusal(text, reason, "via=load", arrays=[view(np.zeros((128, 128), np.float32))], T="f32", M=64, N=64)


def test_a_tma_store_may_not_run_past_the_rows_of_a_view():
    text = scheduled(COPY, "Y: tile(i, j, 8, 32) -> io, jo, ii, ji; cache(shared, at=Y.jo, via=tma)", "f")
    x, out = np.zeros((2, 16, 32), np.float32)[..., :30]
    with pytest.raises(ScheduleError, match="a store would run past their ends") as caught:
        nautilus.parse(text, device="cpu")(x, out=out)
    assert (caught.value.span.line, caught.value.span.column) == (3, 41)
    assert "via=load" in caught.value.hint


def test_inlining_has_a_limit_and_names_a_stage_to_store():
    stages = "\n".join(f"S{n + 1}[i] = S{n}[2 * i] * S{n}[2 * i + 1]" for n in range(24))
    program = f"def f(S0: f32[{2**24}]) -> Y: f32[1] {{\n{stages}\nY[i] = S24[i]\n}}"
    text = scheduled(program, ", ".join(f"S{n + 1}" for n in range(24)) + ": inline()", "f")
    with pytest.raises(LimitError, match=r"inlining makes S\d+ larger than the limit of 50000") as caught:
        nautilus.parse(text, device="cpu").source()
    assert re.match(r"give S\d+ compute_root\(\)", caught.value.hint)
    assert caught.value.span.line_text.startswith(caught.value.message.split()[2])
