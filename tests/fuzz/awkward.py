"""Random programs of the kinds that the rules rewrite or lay out specially, at sizes that no tile divides."""

from fuzz.drawing import Case
from fuzz.families import FORKS

_MORE_FORKS = (("alone", "overlapped"), ("held", "streamed", "apart", ""), ("stored-T", "inlined-T", "", ""))


def draw_awkward(rng):
    """A case, and the sketch that it is meant for."""
    kinds = (_transposed, _transposed, _filter_gradient, _variance, _shared_heads, _pool, _sums, _doubles, _bins, _scan)
    kinds += (_depthwise, _long_rows, _epilogue, _biased_scores, _shared_product)
    text, directives, given = rng.choice(kinds)(rng)
    target = rng.choice(("sm_90a", "sm_90a", "sm_120", "sm_80"))
    unit = rng.choice(("fma", "mma", *["wgmma"] * 4 * (target == "sm_90a")))
    forks = filter(None, map(rng.choice, (*FORKS, *_MORE_FORKS)))
    return Case(text, directives, given, target, (), "ieee"), "+".join([unit, *forks])


def _order(rng):
    """A function that puts the channels first or last."""
    is_planar = rng.random() < 0.5
    return lambda batch, rows, columns, channel: ", ".join(
        [batch, channel, rows, columns] if is_planar else [batch, rows, columns, channel]
    )


def _transposed(rng):
    image, stride, pad, extra = _order(rng), rng.choice((2, 2, 3)), rng.choice((0, 1, 2)), rng.choice((0, 1))
    y, x = (f"({index} + {pad} - {tap})" for index, tap in ("yr", "xs"))
    pixel = f"pad(X[{image('n', f'{y} // {stride}', f'{x} // {stride}', 'c')}], 0)"
    total = f"sum({pixel} * F[c, k, r, s] for r, s, c if {y} % {stride} == 0 and {x} % {stride} == 0)"
    place = image("n", "y", "x", "k")
    shape = image("N", f"{stride} * H - {extra}", f"{stride} * W - {extra}", "K")
    value = rng.choice((f"T[{place}]", f"max(T[{place}] + B[k], 0)", f"T[{place}] * abs(T[{place}]) + Z[{place}]"))
    text = (
        f"def f(X: U[{image('N', 'H', 'W', 'C')}], F: U[C, K, R, R], B: U[K], Z: U[{shape}]) -> Y: U[{shape}] {{\n"
        f"  T[{place}] = {total}\n  Y[{place}] = {value}\n}}"
    )
    sizes = {"N": (1, 2), "H": (3, 8), "W": (4, 8, 17), "C": (3, 16, 32), "K": (8, 16, 20), "R": (2, 3, 3, 4)}
    given = {name: rng.choice(choices) for name, choices in sizes.items()} | {"U": rng.choice(("bf16", "bf16", "f32"))}
    return text, rng.choice(((), (), ("T: phases(r, s); inline()", "Y: interleave(y, x)"))), given


def _filter_gradient(rng):
    image, stride = _order(rng), rng.choice((1, 1, 2))
    pixel = f"pad(X[{image('n', f'y * {stride} + r - 1', f'x * {stride} + s - 1', 'c')}], 0)"
    text = (
        f"def f(X: bf16[{image('N', f'{stride} * H', f'{stride} * W', 'C')}], G: bf16[{image('N', 'H', 'W', 'K')}]) "
        f"-> Y: f32[K, 3, 3, C] {{\n  Y[k, r, s, c] = sum(G[{image('n', 'y', 'x', 'k')}] * {pixel} for n, y, x)\n}}"
    )
    sizes = {"N": (2, 16, 24), "H": (6, 7), "W": (6, 8), "C": (3, 16, 64), "K": (24, 64)}
    return text, (), {name: rng.choice(choices) for name, choices in sizes.items()}


def _variance(rng):
    image, kind = _order(rng), rng.choice(("mean", "sum"))
    place, shape = image("n", "y", "x", "c"), image("N", "H", "W", "C")
    text = (
        f"def f(X: U[{shape}]) -> (Y: U[{shape}], V: f32[C]) {{\n  T[{place}] = f32(X[{place}]) + 3\n"
        f"  M[c] = {kind}(T[{place}] for n, y, x){' / (N * H * W)' * (kind == 'sum')}\n"
        f"  V[c] = {rng.choice(('mean', 'sum'))}((T[{place}] - M[c]) ** 2 for n, y, x)\n"
        f"  Y[{place}] = (T[{place}] - M[c]) * rsqrt(V[c] + 1)\n}}"
    )
    sizes = {"N": (1, 3), "H": (5, 16), "W": (7, 32), "C": (1, 8, 33), "U": ("bf16", "f32")}
    parts = rng.choice(("2, y, n", "3, y", "1, n", "8, x, y, n", "64, y"))
    return text, (f"V: moments({parts})",), {name: rng.choice(choices) for name, choices in sizes.items()}


def _shared_product(rng):
    mask, head = rng.choice(("", " if j <= i else 0", " if i - 9 < j else 0")), rng.choice(("h", "h // 2"))
    text = (
        "def f(Q: U[2 * G, S, D], K: U[2 * G, L, D]) -> (A: U[2 * G, S, D], B: U[2 * G, L, D]) {\n"
        f"  P[h, i, j] = sum(Q[h, i, e] * K[{head}, j, e] for e)\n  T[h, i, j] = tanh(P[h, i, j] / 16){mask}\n"
        f"  A[h, i, d] = sum(T[h, i, j] * K[{head}, j, d] for j)\n"
        "  B[h, j, d] = sum(T[h, i, j] * Q[h, i, d] for i)\n}"
    )
    chunks = "A: split(j, 32) -> chunk, jj; bind(chunk, to=launch)", "T, B: compute_at(A.chunk)"
    sizes = {"G": (1, 2), "S": (20, 70), "L": (64, 77), "D": (16, 24), "U": ("bf16", "f32")}
    lines = rng.choice(((), ("P: clone_in(A)",), ("P: clone_in(B); clone_in(A)",), chunks))
    return text, lines, {name: rng.choice(choices) for name, choices in sizes.items()}


def _shared_heads(rng):
    bias = rng.choice(("", " - Slope[h] * j"))
    text = (
        "def f(Q: bf16[H, S, D], K: bf16[G, L, D], V: bf16[G, L, D], Slope: f32[H]) -> O: bf16[H, S, D] {\n"
        f"  A[h, i, j] = sum(Q[h, i, d] * K[h % G, j, d] for d) / 8{bias}\n"
        "  T[h, i, j] = exp(A[h, i, j] - max(A[h, i, n] for n))\n"
        "  O[h, i, d] = sum(T[h, i, j] * V[h % G, j, d] for j) / sum(T[h, i, j] for j)\n}"
    )
    given = {"G": 2, "H": rng.choice((4, 8)), "S": rng.choice((1, 20)), "L": rng.choice((64, 100)), "D": 32}
    return text, rng.choice(((), ("A: phases(h)",))), given


def _pool(rng):
    stride, taps, pad = rng.choice((1, 2, 2, 3)), rng.choice((2, 3, 4)), rng.choice((0, 1, 2))
    kind, fill = rng.choice((("max", "-inf"), ("mean", "0")))
    pixel = f"pad(X[c, y * {stride} + r - {pad}, x * {stride} + s - {pad}], {fill})"
    shape = f"C, (H + {2 * pad - taps}) // {stride} + 1, (W + {2 * pad - taps}) // {stride} + 1"
    text = f"def f(X: U[C, H, W]) -> Y: U[{shape}] {{\n  Y[c, y, x] = {kind}({pixel} for r < {taps}, s < {taps})\n}}"
    sizes = {"C": (1, 3), "H": (9, 16), "W": (14, 31, 32, 64, 120), "U": ("bf16", "bf16", "f32")}
    return text, (), {name: rng.choice(choices) for name, choices in sizes.items()}


def _sums(rng):
    image = _order(rng)
    place, shape = image("n", "y", "x", "c"), image("N", "H", "W", "C")
    text = (
        f"def f(X: U[{shape}], Z: U[{shape}]) -> (A: f32[C], B: f32[C]) {{\n"
        f"  A[c] = sum(f32(X[{place}]) for n, y, x)\n  T[c] = sum(f32(X[{place}]) * Z[{place}] for n, y, x)\n"
        "  B[c] = 2 * T[c] + abs(T[c])\n}"
    )
    sizes = {"N": (3, 17), "H": (9, 30), "W": (7, 40), "C": (2, 24), "U": ("bf16", "f32")}
    return text, (), {name: rng.choice(choices) for name, choices in sizes.items()}


def _doubles(rng):
    (a, left), (b, right) = (rng.choice(((f"{n}, K", f"{i}, k"), (f"K, {n}", f"k, {i}"))) for n, i in ("Mi", "Nj"))
    total = f"sum({rng.choice((f'A[{left}]', f'(A[{left}] + 1)'))} * B[{right}] for k{rng.choice(('', ' if k <= i'))})"
    text = f"def f(A: f64[{a}], B: f64[{b}]) -> Y: f64[M, N] {{\n  Y[i, j] = {total}{rng.choice(('', ' + j'))}\n}}"
    return text, (), {name: rng.choice((7, 16, 65, 96)) for name in "MNK"}


def _bins(rng):
    text = "def f(X: f32[N, D], At: i64[N]) -> Y: f32[24, D] {\n  Y[s, d] = sum(X[n, d] for n if At[n] % 25 == s)\n}"
    return text, (), {"N": rng.choice((50, 3001)), "D": rng.choice((3, 40, 96))}


def _scan(rng):
    text = "def f(X: U[M, N]) -> Y: U[M, N] {\n  Y[i, j] = sum(X[i, k] for k < j + 1)\n}"
    return text, (), {"M": rng.choice((1, 5)), "N": rng.choice((257, 1001)), "U": rng.choice(("bf16", "f32"))}


def _depthwise(rng):
    stride, taps = rng.choice((1, 1, 2)), rng.choice((2, 3, 5))
    pixel = f"pad(X[n, y * {stride} + r - 1, x * {stride} + s - 1, c], 0)"
    text = (
        f"def f(X: U[N, {stride} * H, {stride} * W, C], F: U[C, 1, {taps}, {taps}]) -> Y: U[N, H, W, C] {{\n"
        f"  T[n, y, x, c] = sum({pixel} * F[c, g, r, s] for r, s, g)\n  Y[n, y, x, c] = max(T[n, y, x, c], 0)\n}}"
    )
    sizes = {"N": (1, 4), "H": (5, 14), "W": (9, 14), "C": (6, 33, 96), "U": ("bf16", "f32")}
    return text, (), {name: rng.choice(choices) for name, choices in sizes.items()}


def _long_rows(rng):
    shape, place, term = rng.choice((("M, N", "i, j", "i, k"), ("N, M", "j, i", "k, i")))
    text = (
        f"def f(X: U[{shape}]) -> Y: U[{shape}] {{\n  Top[i] = max(X[{term}] for k)\n"
        f"  T[i] = sum(exp(X[{term}] - Top[i]) for k)\n  Y[{place}] = exp(X[{place}] - Top[i]) / T[i]\n}}"
    )
    sizes = {"M": (1, 3, 37), "N": (411, 2049, 4100), "U": ("bf16", "f32")}
    return text, (), {name: rng.choice(choices) for name, choices in sizes.items()}


def _epilogue(rng):
    extra = rng.choice(("B[j]", "B[j] * R[i]", "pad(B[At[i]], 1)", "pad(B[j - 1], 2)"))
    text = (
        "def f(A: bf16[M, K], W: bf16[N, K], B: bf16[N], R: f32[M], At: i32[M]) -> Y: bf16[M, N] {\n"
        f"  T[i, j] = sum(A[i, k] * W[j, k] for k) + {extra}\n  Y[i, j] = T[i, j] if T[i, j] > 0 else T[i, j] / 3\n}}"
    )
    return text, (), {"M": rng.choice((9, 70, 200)), "N": rng.choice((24, 72, 131)), "K": rng.choice((16, 40))}


def _biased_scores(rng):
    text = (
        "def f(Q: bf16[H, S, 32], K: bf16[H, L, 32], V: bf16[H, L, 32], B: bf16[1, S, L]) -> O: bf16[H, S, 32] {\n"
        "  A[h, i, j] = sum(Q[h, i, d] * K[h, j, d] for d) / 8 + B[0, i, j]\n"
        "  T[h, i, j] = exp(A[h, i, j] - max(A[h, i, n] for n))\n"
        "  O[h, i, d] = sum(bf16(T[h, i, j] / sum(T[h, i, n] for n)) * V[h, j, d] for j)\n}"
    )
    return text, (), {"H": rng.choice((1, 4)), "S": rng.choice((20, 70)), "L": rng.choice((64, 77, 138))}
