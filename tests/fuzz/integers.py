"""Random integer programs, and their values by Python's own integers. Nothing here comes from the compiler.

A term is a tree. Any part of it can be written in place or as a stage of its own, and must give the same value.
"""

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np

LEAST, MOST = -(2**63), 2**63 - 1
EXTREMES = (LEAST, LEAST + 1, LEAST + 40, -(2**62), -(2**32), -(2**31), 2**31 - 1, 2**31, 2**32 + 5, 2**58, 2**62)
EXTREMES += (MOST - 40, MOST - 1, MOST, 1103515245, 2654435761, 2246822519, 6364136223846793005, 2**24, 2**40 + 1)
TENSORS = {"A": "i64", "B": "i32", "U": "u8"}
HEAD = "A: i64[N], B: i32[N], U: u8[N], s: i64, w: i64, t: i32"

_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
_TESTS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_BITS = {"weak": 64, "i64": 64, "i32": 32}


def wrap(value, bits=64):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def _saturate(value, bits):
    return max(-(2 ** (bits - 1)), min(value, 2 ** (bits - 1) - 1))


def _common(*kinds):
    return next(kind for kind in ("i64", "i32", "weak") if kind in kinds)


@dataclass(frozen=True)
class Term:
    form: str  # its text, with {} for each operand
    operands: tuple
    kind: str  # weak, i64, i32 or bool
    value: object  # a function of the variables' values
    indices: frozenset = frozenset()
    is_constant: bool = False

    def text(self, name=lambda term, text: text):
        """`name` may replace the text of any part."""
        return name(self, self.form.format(*(operand.text(name) for operand in self.operands)))


def _made(form, operands, kind, value, bound=()):
    indices = frozenset().union(*(operand.indices for operand in operands)) - set(bound)
    return Term(form, tuple(operands), kind, value, indices, all(operand.is_constant for operand in operands))


def draw_number(rng):
    return rng.choice(EXTREMES) if rng.random() < 0.4 else rng.randint(-9, 70)


def draw_values(rng, length):
    values = {"N": length, "s": draw_number(rng), "w": draw_number(rng), "t": _saturate(draw_number(rng), 32)}
    for name, dtype in TENSORS.items():
        limits = np.iinfo(dtype.replace("i", "int").replace("u", "uint"))
        numbers = [max(limits.min, min(draw_number(rng), limits.max)) for _ in range(length)]
        values[name] = np.array(numbers, limits.dtype)
    return values


class Drawer:
    """With `scalars` or `tensors` off, terms are of indices alone."""

    def __init__(self, rng, tensors=True, scalars=True):
        self.rng, self.tensors, self.scalars = rng, tensors, scalars

    def constant(self, number):
        return Term(f"({number})", (), "weak", lambda at: number, is_constant=True)

    def variable(self, name, is_index=False):
        return Term(name, (), "weak", lambda at: at[name], frozenset([name] * is_index), is_constant=name == "N")

    def leaf(self, indices):
        rng, draw = self.rng, self.rng.random()
        if draw < 0.45:
            return self.variable(rng.choice(indices), is_index=True)
        if draw < 0.65 and self.scalars:
            return self.variable(rng.choice("sswtN"))
        return self.constant(draw_number(rng))

    def integer(self, indices, depth):
        rng = self.rng
        if depth <= 0 or rng.random() < 0.1:
            return self.leaf(indices)
        forms = ["+", "+", "-", "-", "*", "*", "*", "//", "%", "%", "bits", "shift", "extreme", "unary", "choice"]
        form = rng.choice(forms + ["read", "read", "cast"] * self.tensors)
        a = self.integer(indices, depth - 1)
        if form == "read":
            return self.read(a)
        if form == "cast":
            kind = rng.choice(("i32", "i64"))
            return _made(f"{kind}({{}})", [a], kind, lambda at: _saturate(a.value(at), _BITS[kind]))
        if form == "unary":
            text, apply = rng.choice((("(-{})", operator.neg), ("abs({})", abs), ("(~{})", operator.invert)))
            return _made(text, [a], a.kind, lambda at: wrap(apply(a.value(at)), _BITS[a.kind]))
        if form == "shift":
            symbol, count = rng.choice(("<<", ">>")), rng.choice((0, 1, 3, 16, 31, 33, 62))
            shift = operator.lshift if symbol == "<<" else operator.rshift
            return _made(
                f"({{}} {symbol} {count})", [a], a.kind, lambda at: wrap(shift(a.value(at), count), _BITS[a.kind])
            )
        b = self.integer(indices, rng.randint(0, depth - 1))
        if form in ("*", "//", "%") and rng.random() < 0.6:
            b = self.constant(rng.choice((2, 3, 4, 7, 8, 1000, rng.choice(EXTREMES))))
        return self.binary(form, a, b, indices, depth)

    def binary(self, form, a, b, indices, depth):
        rng = self.rng
        if {a.kind, b.kind} == {"weak", "i32"} and (a if a.kind == "weak" else b).is_constant and form != "extreme":
            a, b = (
                _made("i64({})", [x], "i64", x.value) if x.kind == "i32" else x for x in (a, b)
            )  # else it may not fit
        kind = _common(a.kind, b.kind)
        bits = _BITS[kind]
        if form == "extreme":
            pick = rng.choice((min, max))
            value = lambda at: pick(_saturate(a.value(at), bits), _saturate(b.value(at), bits))  # noqa: E731
            return _made(f"{pick.__name__}({{}}, {{}})", [a, b], kind, value)
        if form == "choice":
            test = self.test(indices, depth - 1)
            found = _made(
                "({} if {} else {})", [a, test, b], kind, lambda at: wrap((a if test.value(at) else b).value(at), bits)
            )
            return Term(found.form, found.operands, kind, found.value, found.indices, kind == "weak")
        symbol = rng.choice("&|^") if form == "bits" else form
        apply = _ARITHMETIC[symbol]
        value = lambda at: wrap(apply(wrap(a.value(at), bits), wrap(b.value(at), bits)), bits)  # noqa: E731
        found = _made(f"({{}} {symbol} {{}})", [a, b], kind, value)
        return Term(found.form, found.operands, kind, value, found.indices, a.is_constant and b.is_constant)

    def read(self, subscript):
        name = self.rng.choice(list(TENSORS))
        if not subscript.indices:  # a negative literal is refused there
            subscript = _made("(0 + {})", [subscript], subscript.kind, subscript.value)
        kind = "i64" if name == "A" else "i32"

        def element(place, outside=None):
            def value(at):
                found = place(subscript.value(at), at["N"])
                return int(at[name][found]) if 0 <= found < at["N"] else outside

            return value

        form, value = self.rng.choice(
            (
                ("pad(X[{0}], 7)", element(lambda at, n: at, 7)),
                ("edge(X[{0}])", element(lambda at, n: max(0, min(at, n - 1)))),
                ("wrap(X[{0}])", element(lambda at, n: at % n)),
                ("mirror(X[{0}])", element(lambda at, n: n - 1 - abs(at % max(2 * n - 2, 1) - (n - 1)))),
                ("(X[{0}] if 0 <= {0} < N else 3)", element(lambda at, n: at, 3)),
                ("X[i64({0}) % N]", element(lambda at, n: at % n)),
                ("X[clamp(i64({0}), 0, N - 1)]", element(lambda at, n: max(0, min(at, n - 1)))),
            )
        )
        return Term(form.replace("X", name), (subscript,), kind, value, subscript.indices)

    def test(self, indices, depth):
        rng = self.rng
        if depth > 1 and rng.random() < 0.25:
            a, b, word = self.test(indices, depth - 1), self.test(indices, depth - 1), rng.choice(("and", "or"))
            join = all if word == "and" else any
            return _made(f"({{}} {word} {{}})", [a, b], "bool", lambda at: join((a.value(at), b.value(at))))
        a, b = self.integer(indices, rng.randint(0, depth)), self.integer(indices, rng.randint(0, depth))
        if rng.random() < 0.4:  # as a window is written
            a, b = self.variable(indices[-1], True), self.variable(indices[0], True)
            b = self.binary(rng.choice("+-"), b, self.integer(indices[:1], rng.randint(0, 1)), indices, 0)
        symbol = rng.choice(list(_TESTS))
        return _made(f"({{}} {symbol} {{}})", [a, b], "bool", lambda at: _TESTS[symbol](a.value(at), b.value(at)))

    def reduction(self, depth):
        """Over k, for each i. A loop that may start anywhere runs over `far`, on which no stage is made."""
        rng = self.rng
        shape = rng.choice(("whole", "whole", "clipped", "anywhere"))
        index = "far" if shape == "anywhere" else "k"
        body, where = self.integer(("i", index), depth), self.test(("i", index), 2)
        lo, hi = self.integer(("i",), 2), self.integer(("i",), 2)
        loop, span = {
            "whole": ("k < N", lambda at: range(at["N"])),
            "clipped": (
                "k in max(i64({2}), 0)..min(i64({3}), N)",
                lambda at: range(max(lo.value(at), 0), min(hi.value(at), at["N"])),
            ),
            "anywhere": ("far in i64({2})..i64({2}) + 3", lambda at: range(lo.value(at), wrap(lo.value(at) + 3))),
        }[shape]
        kind = rng.choice(("sum", "sum", "prod", "max", "argmin"))

        def value(at):
            points = ({**at, index: k} for k in span(at))
            terms = [(body.value(point), point[index]) for point in points if where.value(point)]
            if kind == "argmin":
                return min(terms, default=(0, -1))[1]
            combine, start = {"sum": (operator.add, 0), "prod": (operator.mul, 1), "max": (max, LEAST)}[kind]
            return reduce(lambda total, term: wrap(combine(total, term[0])), terms, start)

        term = "i64({0})" if kind == "max" else "{0}"
        form = f"{kind}({term} for {loop} if {{1}})"
        return Term(form, (body, where, lo, hi), "i64", value, frozenset("i"))

    def result(self):
        rng = self.rng
        if rng.random() < 0.4:
            return self.reduction(rng.randint(0, 3))
        return self.test(("i",), 3) if rng.random() < 0.2 else self.integer(("i",), rng.randint(2, 5))


def program(terms, rng=None):
    """A def with an output for each term, and placements. With `rng`, some parts are stages."""
    lines, placements = [], {}

    def name(term, text):
        if rng is None or rng.random() > 0.3 or "far" in term.indices or not term.indices:
            return text
        stage = f"S{len(lines)}"
        read = f"{stage}[{', '.join(sorted(term.indices))}]"
        lines.append(f"{read} = {text}")
        if " for " not in text and rng.random() < 0.3:
            placements[stage] = rng.choice(("inline()", "compute_root()"))
        return read

    for number, term in enumerate(terms):
        text = term.text(name)
        lines.append(f"Y{number}[i] = {text}")
    outputs = ", ".join(f"Y{number}: i64[N]" for number in range(len(terms)))
    return f"def f({HEAD}) -> ({outputs}) {{\n  " + "\n  ".join(lines) + "\n}\n", placements
