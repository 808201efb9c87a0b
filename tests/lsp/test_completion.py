"""What is proposed, in texts that are cut off at the cursor or broken around it."""

import pytest
from support import EXAMPLES

from nautilus.lsp.completion import proposals
from nautilus.lsp.document import Version
from nautilus.lsp.symbols import symbol_at

MATMUL = "def mm(A: T[M, K], B: T[K, N]) -> C: T[M, N] { C[i, j] = sum(A[i, k] * B[k, j] for k) }\nschedule mm {\n"
TILED = MATMUL + "C: tile(i, j, 64, ?{32, 64}) -> io, jo, ii, ji\n"
NORM = """def norm(X: f32[M, N]) -> Y: f32[M] {
  Square[i, j] = X[i, j] * X[i, j]
  Y[i] = sqrt(sum(Square[i, j] for j))
}
schedule norm {
"""
SHARPEN = """def sharpen(I: f32[H, W]) -> Out: f32[H - 2, W - 2] {
  Rows[y, x] = I[y, x] + I[y, x + 2]
  Sharp[y, x] = Rows[y + 1, x] - I[y + 1, x + 1]
  Out[y, x] = Rows[y, x] + Rows[y + 2, x] + Sharp[y, x]
}
schedule sharpen {
"""


@pytest.fixture
def labels(cursor):
    return lambda marked: [proposal.label for proposal in proposals(*cursor(marked))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (MATMUL + "C: split($", "i j k"),
        (MATMUL + "C: split($, 8) -> a, b }", "i j k"),
        (MATMUL + "C: tile(i, $", "j k"),
        (MATMUL + "C: split(k, 8); split(j, 2, 4); unroll($", "i j0 j1 j2 ko ki"),
        (TILED + "reorder(jo, $\n A: cache(shared, at=C.k) }", "io ii ji k"),
        (TILED + "bind(io, jo, to=block); split(j$", "ii ji k"),
        (TILED + "bind(io, jo, to=block); reverse($", "io jo ii ji k"),
        (TILED + "bind(ii, $", "io jo ji k to="),
        (TILED + "fuse($", "io jo ii"),
        (TILED + "fuse(jo, $", "ii"),
        (TILED + "reorder(ji, ii); fuse(jo, $", "ji"),
        (TILED + "vectorize(ji); vectorize($", ""),
        (TILED + "bind(io, to=block); bind(ii, ji, to=thread); unroll(k); group($", "io jo"),
        (TILED + "split(nothing, 2) -> a, b; split(k, \n unroll($", "io jo ii ji k"),
        (TILED + "split(k, 8) -> $", ""),
        (TILED + "split(k, 8) -> ko, $", ""),
        (TILED + "bind(io, to=$", "block cluster warpgroup warp thread launch"),
        (TILED + "bind(io, to=block.$", "x y z"),
        (MATMUL + "C: tensorize($)", "fma mma wgmma"),
        (MATMUL + "A: cache($", "shared register"),
        (MATMUL + "A: cache(shared, at=C.k, depth=2, $", "via= pad= swizzle= width= multicast="),
        (MATMUL + "A, B: cache(shared, at=$)\n C: split(k, 8) -> ko, ki }", "C.i C.j C.ko C.ki"),
        (MATMUL + "A: cache(shared, at=C.$\n C: split(k, 8) -> ko, ki }", "i j ko ki"),
        (MATMUL + "A, B: $", "cache repack as_written when"),
        (MATMUL + "$", "as_written when C B A"),
        (MATMUL + "when($", "T M K N aligned="),
        (MATMUL + "C: split(i, 4) # then split($", ""),
        (MATMUL + "}\n$", "def schedule"),
        (MATMUL + "}\nschedule $", "mm"),
        (NORM + "Y: split($", "i j"),
        (NORM + "Y: split(j, 32) -> jo, ji\n Y_sum: unroll($", "i jo ji"),
        (NORM + "Square: compute_at($", "Y.i Y_sum.i Y_sum.j"),
        (NORM + "Square: compute_at(Y.$", "i j"),
        (NORM + "Y_sum: compute_at($", "Y.i"),
        (SHARPEN + "Sharp: inline()\n Rows: compute_at($", "Out.y Out.x"),
        (SHARPEN + "Out: tile(y, x, 8, 32)\n Sharp: compute_at(Out.xo)\n Rows: compute_at(Out.$", "yo xo"),
        (MATMUL.replace("B[k, j] for k) }", "B[k, j for k") + "C: split($", "i j k"),
        ("def f(X: f32[M, N], g: const) -> Y: f32[$", "g M N"),
        ("$", "def schedule"),
    ],
)
def test_just_what_is_legal_is_proposed(labels, text, expected):
    assert labels(text) == expected.split()


def test_directives_suit_their_subject(labels):
    output, square = set(labels(NORM + "Y: $")), set(labels(NORM + "Square: sp$ }"))
    assert {"split", "tensorize", "compute_root", "threads"} <= output and "inline" not in output
    assert {"split", "inline", "compute_at"} <= square and square.isdisjoint({"tensorize", "roll"})
    later = set(labels(NORM + "Y: compute_root(); threads(32); split(i, 2)\n$"))
    assert {"split", "Y_sum", "Square", "X"} <= later and later.isdisjoint({"compute_at", "threads"})
    assert "sm_80" in labels(NORM + "}\nschedule norm on $")


def test_a_formula_is_offered_the_names_in_scope(labels):
    head = "def silu(x) = x * sigmoid(x)\ndef f(X: T[M, N], eps: f32 = 1) -> Y: T[M] {\n A[r] = X[r, 0\n"
    inside = set(labels(head + "Y[i] = sum(X[i, $] for j, k < 3) + max(X[i, l] for l) }"))
    assert {"i", "j", "k", "A", "X", "M", "eps", "silu", "exp", "sum", "pi"} <= inside
    assert inside.isdisjoint({"r", "l", "x", "split"})
    assert {"T", "bf16", "const"} <= set(labels("def f(X: T[M], W: $"))


def test_no_text_that_is_cut_off_or_has_a_gap_is_too_broken():
    text = (EXAMPLES / "scheduled.nau").read_text().partition("def thread_per")[0].partition("def with_")[2]
    text = f"def one(x) = 1\ndef g(P: f32[N]) -> P' {{ a, b = f(P, c=1); P'[n + 1] = 0 }}\ndef with_{text}"
    proposed = resolved = 0
    for end in range(len(text)):
        for broken in (text[:end], text[:end] + text[end + 3 :]):
            version = Version(broken, "test.nau")
            proposed += bool(proposals(version.outline, end, {}))
            item, name = version.outline.item_at(end), version.outline.name_at(end)
            assert item is None or version.unit_of(item)
            resolved += bool(name and symbol_at(version.outline, item, name, {}))
    assert proposed > len(text) and resolved > len(text) / 4
