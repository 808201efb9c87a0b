"""Random convolutions, stencils, sparse rows and awkward products, to be completed with random forks and holes."""

from dataclasses import dataclass, field

from fuzz.drawing import Case

from nautilus.schedule.holes import Chooser

FORKS = (
    ("stepped", "windowed"),
    ("straight", "swapped"),
    ("direct", "repacked"),
    ("spread", "private", "private", "private"),
    ("unbalanced", "balanced"),
    ("computed", "stored"),
    ("masked", "phased", "phased"),
)


@dataclass
class Gambler(Chooser):
    """Answers some questions at random."""

    rng: object = None
    drawn: dict = field(default_factory=dict)

    def pick(self, name, choices, default):
        if name not in self.drawn:
            is_rare = name.endswith(("paired", "repack"))
            self.drawn[name] = self.rng.choice(list(choices)) if self.rng.random() < 0.3 + 0.7 * is_rare else default
        return super().pick(name, choices, self.drawn[name])


def draw_family(rng):
    """A case, and the sketch that it is meant for."""
    text, given, math = rng.choice((_convolution, _convolution, _stencil, _stencil, _sparse, _product, _product))(rng)
    target = rng.choice(("sm_90a", "sm_90a", "sm_120", "sm_80", "sm_89"))
    instruction = rng.choice(("fma", "mma", *["wgmma"] * 4 * (target == "sm_90a")))
    dynamic = tuple(name for name in given if name in ("N", "H", "M") and rng.random() < 0.08)
    return Case(text, (), given, target, dynamic, math), "+".join([instruction, *map(rng.choice, FORKS)])


def _window(rng, rank, is_transposed=False):
    """For each axis of an image: its index and its tap, the subscript that is read, and the result's extent."""
    stride, dilation, axes = rng.choice((1, 1, 1, 2, 3)), rng.choice((1, 1, 1, 2)), []
    for index, tap, size in list(zip("zyx", "qrs", "DHW", strict=True))[-rank:]:
        place = f"{index} * {stride} + {tap} * {dilation} - {rng.choice((0, 1, 1, 2))}"
        if is_transposed:
            place = f"({index} + 1 - {tap}) // 2"
        axes.append((index, tap, size, place, f"2 * {size}" if is_transposed else f"({size} - 1) // {stride} + 1"))
    return axes


def _convolution(rng):
    rank, is_transposed, is_planar = rng.choice((1, 2, 2, 2, 3)), rng.random() < 0.1, rng.random() < 0.3
    indices, taps, sizes, places, results = map(list, zip(*_window(rng, rank, is_transposed), strict=True))
    groups, dtype = rng.choice((1, 1, 1, 2)), rng.choice(("bf16", "bf16", "f16", "f32"))

    def image(batch, axes, channel):
        return ", ".join([batch, channel, *axes] if is_planar else [batch, *axes, channel])

    lengths = {size: rng.choice(((5, 16, 30, 70), (3, 8, 9, 14), (2, 4, 5))[rank - 1]) for size in sizes}
    windows = {tap.upper(): rng.choice((1, 2, 3, 3)) for tap in taps}
    given = {"N": rng.choice((1, 2, 4)), "C": rng.choice((3, 16, 32, 64, 72)), "K": rng.choice((8, 20, 64, 80))}
    channel = "c" if groups == 1 else "k // K * C + c"
    evens = " and ".join(f"({i} + 1 - {t}) % 2 == 0" for i, t in zip(indices, taps, strict=True))
    term = f"pad(X[{image('n', places, channel)}], {rng.choice((0, 0, 0, 0, 1))}) * F[{image('k', taps, 'c')}]"
    total = f"sum({term} for {', '.join(taps)}, c{f' if {evens}' * is_transposed})"
    text = (
        f"def f(X: T[{image('N', sizes, f'{groups} * C')}], F: T[{image(f'{groups} * K', list(windows), 'C')}], "
        f"B: T[{groups} * K], Unused: T[K]) -> Y: T[{image('N', results, f'{groups} * K')}] {{\n"
        f"  Y[{image('n', indices, 'k')}] = {rng.choice((total, total, f'max({total} + B[k], 0)'))}\n}}"
    )
    return text, given | lengths | windows | {"T": dtype}, rng.choice(("ieee", "split")) if dtype == "f32" else "ieee"


def _stencil(rng):
    rank, dtype = rng.choice((1, 2, 2, 2, 3)), rng.choice(("f32", "f32", "bf16", "i32"))
    indices, sizes = list("zyx")[-rank:], list("DHW")[-rank:]
    given = {size: rng.choice(((7, 100, 1030), (5, 24, 33, 68), (3, 9, 12))[rank - 1]) for size in sizes}
    tail = rng.choice((["c"], [], []))
    guard, source, lines = rng.choice(("pad({}, 0)", "pad({}, 0)", "pad({}, 2)", "edge({})")), "X", []

    def read(shifts):
        place = ", ".join([*(f"{index} + {shift}" for index, shift in zip(indices, shifts, strict=True)), *tail])
        return guard.format(f"X[{place}]") if source == "X" else f"{source}[{place}]"

    for name in [*"ABE"[: rng.choice((0, 0, 1, 2, 3) if rank < 3 else (0, 1))], "Y"]:
        taps = list("qrs")[-rank:]
        ranges = ", ".join(f"{tap} in -1..{rng.choice((1, 2, 2, 4) if rank == 2 else (1, 2))}" for tap in taps)
        points = [[rng.randint(-1, 2) for _ in indices] for _ in range(rng.randint(2, 5))]
        body = rng.choice(
            (
                " + ".join(map(read, points)),
                f"({' - '.join(map(read, points))}) {'//' if dtype == 'i32' else '/'} 3",
                f"{rng.choice(('sum', 'max'))}({read(taps)} for {ranges})",
                f"sum({read(taps)} * V[s + 1] for {ranges}) + 1",
            )
        )
        lines.append(f"  {name}[{', '.join([*indices, *tail])}] = {body}")
        source = name
    shape = ", ".join([*sizes, *["C"] * len(tail)])
    text = f"def f(X: T[{shape}], V: T[8]) -> Y: T[{shape}] {{\n" + "\n".join(lines) + "\n}"
    return text, given | {"T": dtype} | ({"C": rng.choice((3, 8))} if tail else {}), "ieee"


def _sparse(rng):
    """Starts that are drawn at random are not sorted, so rows overlap; those from `Length` follow each other."""
    kind, wide = rng.choice(("sum", "sum", "max", "argmin")), rng.choice(("", "", ", d"))
    start, stop = rng.choice(
        (("Start[i] * 9", "Start[i + 1] * 9"), ("Start[i] % 5 + i * i * 3", "Start[i + 1] % 5 + (i + 1) * (i + 1) * 3"))
    )
    term = rng.choice((f"Value[p] * pad(X[Column[p]{wide or ', 0'}], 0)", "Value[p]", "Value[p] + i"))
    total = f"{kind}({term} for p in {start}..{stop}{rng.choice(('', '', ' if Column[p] % 3 != 0'))})"
    text = (
        "def f(Start: i32[M + 1], Column: i32[Z], Value: T[Z], X: T[N, D], Unused: T[M]) "
        f"-> Y: {'i64' if kind == 'argmin' else 'T'}[M{wide.upper()}] {{\n"
        f"  Y[i{wide}] = {total}{rng.choice(('', ' + 1'))}\n}}"
    )
    given = {"M": rng.choice((1, 7, 40)), "Z": rng.choice((5, 700, 4100)), "N": 9, "D": rng.choice((1, 5, 40))}
    return text, given | {"T": rng.choice(("f32", "i32"))}, "ieee"


def _product(rng):
    dtype = rng.choice(("bf16", "f32", "f32", "i8", "u8", "f8e4m3", "f8e5m2"))
    result = {"i8": "i32", "u8": "i32", "f32": "f32"}.get(dtype, "bf16")
    (a, left), (b, right) = (
        rng.choice(((f"{size}, K", f"{index}, k"), (f"K, {size}", f"k, {index}"))) for size, index in ("Mi", "Nj")
    )
    operand = rng.choice((f"B[{right}]",) * 3 + (f"(B[{right}] + 1)",) * (dtype in ("bf16", "f32")))
    total = f"sum(A[b, {left}] * {operand} for k{rng.choice(('', '', '', ' if k % 5 != 0'))})"
    text = (
        f"def f(A: T[L, {a}], B: T[{b}]) -> Y: {result}[L, M, N] {{\n"
        f"  Y[b, i, j] = {total}{rng.choice(('', '', ' + j'))}\n}}"
    )
    given = {name: rng.choice((7, 16, 65, 128, 144, 256, 300)) for name in "MNK"} | {"L": rng.choice((1, 1, 3))}
    return text, given | {"T": dtype}, rng.choice(("split", "tf32")) if dtype == "f32" else "ieee"
