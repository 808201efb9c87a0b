"""Random reductions over floats near overflow and underflow, and their values by NumPy, one operation at a time."""

import operator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
_DECADES = {"f16": 3.5, "bf16": 36, "f32": 36, "f64": 300}
_MASKS = {
    "": lambda i, j, k: k >= 0,
    "k <= i": lambda i, j, k: k <= i,
    "k > j": lambda i, j, k: k > j,
    "i - 9 < k and k <= i": lambda i, j, k: (i - 9 < k) & (k <= i),
    "k % 3 != 1": lambda i, j, k: k % 3 != 1,
    "i % 2 == 0": lambda i, j, k: i % 2 == 0,
}


@dataclass(frozen=True)
class Term:
    form: str
    operands: tuple
    value: object  # a function of the arrays, which lie along i, j and k, and of the operands' values
    indices: frozenset

    def text(self, name):
        return name(self, self.form.format(*(operand.text(name) for operand in self.operands)))

    def at(self, arrays, seen):
        seen.append(found := self.value(arrays, *(operand.at(arrays, seen) for operand in self.operands)))
        return found


def _leaf(name, indices):
    return Term(
        f"{name}[{', '.join(indices)}]" if indices else name, (), lambda arrays: arrays[name], frozenset(indices)
    )


def _apply(form, function, *operands):
    indices = frozenset().union(*(operand.indices for operand in operands))
    return Term(form, operands, lambda arrays, *values: function(*values), indices)


def _along_k(kind, term):
    function = lambda arrays, x: getattr(np, kind)(x, axis=2, keepdims=True)  # noqa: E731
    return Term(f"{kind}({{}} for k < K)", (term,), function, term.indices - {"k"})


def _scaled(rng, term, index):
    """Times or over things that do not vary with the term."""
    for _ in range(rng.choice((0, 0, 1, 1, 2))):
        number = rng.choice((1, 3)) * 2.0 ** rng.choice((-66, -20, -3, 3, 20, 66))  # exact in every type
        constant = Term(repr(number), (), lambda arrays, number=number: number, frozenset())
        scale = rng.choice((_leaf("s", ""), _leaf("r", ""), constant, _leaf(index.upper(), index)))
        form, function = rng.choice((("({} * {})", operator.mul), ("({} / {})", operator.truediv)))
        term = _apply(
            form, function, *((scale, term) if function is operator.mul and rng.random() < 0.5 else (term, scale))
        )
    return term


def _operand(rng, name, indices, own):
    term = _scaled(rng, _leaf(name, indices), own)
    match rng.choice(("plain", "plain", "plain", "square", "root", "share", "softmax")):
        case "square":
            return _apply("({} ** 2)", np.square, term)
        case "root":
            return _apply("sqrt({})", np.sqrt, term)
        case "share":
            return _apply("({} / {})", operator.truediv, term, _along_k(rng.choice(("max", "sum")), term))
        case "softmax" if own == "i":
            weight = _apply("exp({} - {})", lambda x, top: np.exp(x - top), term, _along_k("max", term))
            return _apply("({} / {})", operator.truediv, weight, _along_k("sum", weight))
    return term


@dataclass(frozen=True)
class Case:
    term: Term
    mask: str
    dtype: str
    result: str
    arrays: dict

    def text(self, rng=None):
        """With `rng`, some parts are stages. Reductions always are."""
        lines = []

        def name(term, text):
            if not term.operands or not term.indices or not (" for " in term.form or (rng and rng.random() < 0.3)):
                return text
            read = f"S{len(lines)}[{', '.join(sorted(term.indices))}]"
            known = next((line.partition(" = ")[0] for line in lines if line.partition(" = ")[2] == text), None)
            lines.extend([f"{read} = {text}"] * (known is None))
            return known or read

        term, scalar = self.term.text(name), "f64" if self.dtype == "f64" else "f32"
        lines.append(f"Y[i, j] = sum({term} for k < K{f' if {self.mask}' * bool(self.mask)})")
        head = f"A: T[M, K], B: T[K, N], I: T[M], J: T[N], s: {scalar}, r: {scalar}"
        return f"def f({head}) -> Y: {self.result}[M, N] {{\n  " + "\n  ".join(lines) + "\n}\n"

    def expected(self):
        """The results, and where the formula itself computes them well: every step is normal, or else NaN."""
        carrier = np.float64 if self.dtype == "f64" else np.float32
        along = {"A": np.s_[:, None, :], "I": np.s_[:, None, None], "J": np.s_[None, :, None]}
        arrays = {name: np.asarray(x, np.float64)[along.get(name, ...)] for name, x in self.arrays.items()}
        arrays["B"] = arrays["B"].T[None]
        (m, depth), n = self.arrays["A"].shape, len(self.arrays["J"])
        kept = np.broadcast_to(_MASKS[self.mask](*np.ix_(range(m), range(n), range(depth))), (m, n, depth))
        with np.errstate(all="ignore"):
            terms = self.term.at(arrays, steps := [])
            totals = np.where(kept, terms, 0).sum(2)
            is_tame = all(_is_normal(step, carrier) for step in steps) and _is_normal(totals, TYPES[self.result])
        return totals, is_tame


def _is_normal(values, dtype):
    sizes, limits = np.abs(np.asarray(values)), ml_dtypes.finfo(dtype)
    return bool(
        (np.isnan(sizes) | (sizes == 0) | ((sizes > limits.tiny * 4.0) & (sizes < float(limits.max) / 4))).all()
    )


def draw_case(rng):
    """A case whose every step is in range, though most are near its ends."""
    while True:
        dtype = rng.choice(("f16", "f16", "bf16", "bf16", "f32", "f32", "f64"))
        left = _operand(rng, "A", "ik", "i")
        right = left if rng.random() < 0.2 else _operand(rng, "B", "kj", "j")
        term = _scaled(rng, _apply("({} * {})", operator.mul, left, right), rng.choice("ij"))
        m, n, depth = (rng.choice((1, 4, 16, 64, 65, 128)) for _ in range(3))
        mask, result = rng.choice(["", "", "", *_MASKS]), rng.choice((dtype, "f64" if dtype == "f64" else "f32"))
        for _ in range(20):
            case = Case(
                term, mask, dtype, result, _draw_arrays(rng, dtype, m, n, depth, "exp" in term.text(lambda _, x: x))
            )
            totals, is_tame = case.expected()
            if is_tame and np.nansum(totals):
                return case


def _draw_arrays(rng, dtype, m, n, depth, is_exponent):
    """Positive, so that nothing cancels. An exponent magnifies rounding, so there each row has few different values."""
    generator, reach = np.random.default_rng(rng.randrange(2**32)), _DECADES[dtype]
    arrays = {}
    for name, shape in {"A": (m, depth), "B": (depth, n), "I": m, "J": n}.items():
        spread = generator.choice((1.0, 2.0), shape) if is_exponent else generator.uniform(0.5, 2, shape)
        arrays[name] = (spread * 10 ** rng.choice((0, reach, -reach, rng.uniform(-reach, reach)))).astype(TYPES[dtype])
    for name in "AB":
        if rng.random() < 0.25:
            arrays[name].flat[rng.randrange(arrays[name].size)] = np.nan
    scalar = np.float64 if dtype == "f64" else np.float32
    return arrays | {name: float(scalar(10 ** rng.uniform(-1, 1) * 10 ** rng.randint(-30, 30))) for name in "sr"}
