"""Random recurrences. Steps on floats never amplify an error, so that long ones can be compared closely."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from fuzz.drawing import Case

_SHORT = (1, 2, 3, 4, 5, 7, 8, 9)
_MEDIUM = (*_SHORT, 16, 17, 31, 33, 40)
_LONG = (*_MEDIUM, 64, 65, 100, 128, 130, 257)
_MOST_ELEMENTS = 12_000  # of a stage, which Python computes one by one


class Statement(NamedTuple):
    name: str
    indices: tuple
    extents: tuple
    expression: str


@dataclass
class Recurrence:
    """A program under construction. An index runs over the size that is its capital, and t over L."""

    rng: object
    dtype: str
    sizes: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=dict)  # with the indices of each
    statements: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    has_order: bool = True  # if not, it may still have one

    @property
    def is_float(self):
        return "f" in self.dtype

    def chance(self, share):
        return self.rng.random() < share

    def size(self, **choices):
        """Draws the extents of indices, until a stage with them all is small enough."""
        while True:
            drawn = {extent(index): self.rng.choice(among) for index, among in choices.items()}
            if math.prod(drawn.values()) <= _MOST_ELEMENTS:
                self.sizes |= drawn
                return

    def input(self, name, indices, **moved):
        """Declares an input, and reads it."""
        self.inputs[name] = tuple(indices)
        return read(name, indices, **moved)

    def define(self, name, indices, expression, **extents):
        self.statements.append(
            Statement(name, tuple(indices), tuple(extents.get(x, extent(x)) for x in indices), expression)
        )
        return read(name, indices)

    def output(self, name, indices, expression):
        self.define(name, indices, expression)
        self.outputs.append(name)

    def total(self, term, loop):
        """A sum of the program's type. One of integers would be an i64."""
        return f"sum({term} for {loop})" if self.is_float else f"T(sum({term} for {loop}))"

    def bent(self, value):
        """A function of the value that is not affine."""
        forms = ("tanh({})", "abs({})", "sigmoid({})") if self.is_float else ("({}) % 11", "(({}) ^ 5)", "({}) // 2")
        return self.rng.choice((*forms, "max({}, -1)", "min({}, 2)")).format(value)

    def blend(self, values):
        """A function of all the values, which for floats changes by no more than the one that changes most."""
        if len(values) > 1 and self.chance(0.25):
            return f"{self.rng.choice(('min', 'max'))}({', '.join(values)})"
        weights = [round(x / len(values), 3) for x in (0.5, 0.75, -0.75, 0.9)] if self.is_float else (1, 1, -1, 3)
        return f"({' + '.join(f'{self.rng.choice(weights)} * {value}' for value in values)})"

    def case(self):
        rng, outputs = self.rng, {x.name: x for x in self.statements if x.name in self.outputs}
        inputs = [
            f"{name}: {'i32' if name == 'Shift' else 'T'}[{', '.join(map(extent, indices))}]"
            for name, indices in self.inputs.items()
        ]
        results = [f"{name}: T[{', '.join(outputs[name].extents)}]" for name in self.outputs]
        lines = [
            f"{name}[{', '.join(f'{x} < {n}' for x, n in zip(indices, extents, strict=True))}] = {expression}"
            for name, indices, extents, expression in self.statements
        ]
        text = f"def f({', '.join(inputs)}) -> ({', '.join(results)}) {{\n  " + "\n  ".join(lines) + "\n}"
        dynamic = tuple(name for name in self.sizes if self.chance(0.3 if name == "L" else 0.1))
        needs_elements = any(guard in text for guard in ("edge", "mirror", "wrap"))
        if self.chance(0.07) and not needs_elements:
            self.sizes[rng.choice(list(self.sizes))] = 0
        return Case(text, (), self.sizes | {"T": self.dtype}, rng.choice(("sm_90a", "sm_120", "sm_80")), dynamic)


def extent(index):
    return "L" if index == "t" else index.upper()


def read(name, indices, **moved):
    """Reads a tensor at its indices. Each of `moved` has a distance to add, or another subscript."""

    def subscript(index):
        by = moved.get(index, 0)
        return by if isinstance(by, str) else f"{index} {'+' if by > 0 else '-'} {abs(by)}" if by else index

    return f"{name}[{', '.join(map(subscript, indices))}]"


def _is_inside(index, by):
    return f"{index} >= {-by}" if by < 0 else f"{index} + {by} < {extent(index)}"


def _without(indices, *gone):
    return [index for index in indices if index not in gone]


def _shuffled(rng, items, share=1):
    return rng.sample(list(items), len(items)) if rng.random() < share else list(items)


def _neighbour(r, name, layout, distances):
    """A guarded read. The first of the distances that is not 0 gives the order, so only later axes may be folded."""
    element, moved = read(name, layout, **distances), [(index, by) for index, by in distances.items() if by]
    filler = r.rng.choice((0, 0, 1))
    if not moved:
        return element
    if len(moved) > 1 and r.chance(0.3):
        return (
            f"({r.rng.choice(('edge', 'edge', 'wrap', 'mirror'))}({element}) if {_is_inside(*moved[0])} else {filler})"
        )
    if r.chance(0.3):
        return f"({element} if {' and '.join(_is_inside(*each) for each in moved)} else {filler})"
    return f"pad({element}, {filler})"


def _results(r, name, layout, last):
    """Returns all of a stage, its last step, a sum over an axis, or two of these."""
    others = _without(layout, "t")
    for kind in r.rng.sample(("all", "itself", "last", "sum"), r.rng.choice((1, 1, 2))):
        if kind == "all":
            r.output("Y", _shuffled(r.rng, layout, 0.2), f"{read(name, layout)} * 2")
        elif kind == "itself":
            r.outputs.append(name)
        elif kind == "last":
            r.output("Last", others, f"pad({read(name, layout, t=last)}, 0)")
        else:
            index = r.rng.choice(layout)
            r.output("Sum", _without(layout, index), r.total(read(name, layout), f"{index} < {extent(index)}"))


def _grid(r):
    """Stages that read each other at uniform distances, in a hidden order of up to three indices."""
    rng, order = r.rng, ["t", "i", "j"][: r.rng.choice((1, 2, 2, 2, 3))]
    layout = _shuffled(rng, ["b", *order] if r.chance(0.5) else order, 0.5)
    r.size(**{x: _SHORT if x == "b" or len(order) == 3 else _LONG for x in layout})
    names, signs = [f"S{n}" for n in range(rng.choice((1, 1, 2, 3)))], {x: rng.choice((1, 1, -1)) for x in order}
    sweeps = len(order) > 1 and r.chance(0.25)  # within a step, each stage ends before the next begins
    steps_only = r.chance(0.4)  # no stage reads itself within a step
    for place, name in enumerate(names):
        signs |= {x: rng.choice((1, -1)) for x in order[1:]} if sweeps else {}
        values = [read(names[place - 1], layout)] if place else []
        for number in range(rng.randint(0 if place else 1, 3)):
            closes = not place and not number
            source = names[-1] if closes else rng.choice(names)
            level = 0 if steps_only or (sweeps and source > name) else rng.randrange(len(order))
            distances = {order[level]: -signs[order[level]] * rng.choice((1, 1, 1, 2, 3))}
            distances |= {x: rng.choice((0, 0, 0, -1, 1, -2, 3)) for x in order[level + 1 :]}
            if r.chance(0.05):
                distances, r.has_order = {x: rng.choice((-by, -by, 0)) for x, by in distances.items()}, False
            values.append(_neighbour(r, source, layout, distances))
        step = f"{r.blend(values)} + {r.input('X', layout)}" if values else r.input("X", layout)
        r.define(name, layout, r.bent(step) if r.chance(0.3) else step)
    r.statements = _shuffled(rng, r.statements, 0.3)
    _results(r, rng.choice(names), layout, "L - 1" if signs["t"] > 0 else "0")


def _previous(r, name, layout, sign, **moved):
    """The state before a step, which starts at a constant or at an input."""
    element, first = read(name, layout, t=-sign, **moved), "t == 0" if sign > 0 else "t == L - 1"
    start = r.input("First", _without(layout, "t"), **moved) if r.chance(0.35) else r.rng.choice((0, 0, 0, 1))
    forms = (f"pad({element}, {start})", f"({start} if {first} else {element})")
    return r.rng.choice((*forms, forms[0], f"({element} if {_is_inside('t', -sign)} else {start})"))


def _decay(r, indices):
    """A factor from 0 to 1, in one of its spellings. Some are exactly 0 or 1 in places, and one is very strong."""
    if not r.is_float:
        return r.rng.choice((r.input("G", indices), "3"))
    gate = r.input("G", indices)
    forms = ("exp(-abs({}))", "exp(min({}, 0) / 8)", "sigmoid({})", "min(abs({}), 1)", "exp(-40 * abs({}))", "0.875")
    return r.rng.choice(forms).format(gate)


def _named(r, name, indices, value):
    """The value, perhaps through a stage of its own."""
    return r.define(name, indices, value) if "[" in value and r.chance(0.3) else value


def _in_any_order(r, operator, *operands):
    return f" {operator} ".join(_shuffled(r.rng, operands))


def _affine(r):
    """A step that is a factor times the state plus a term, perhaps followed by a sweep in the other direction."""
    rng, sign = r.rng, r.rng.choice((1, 1, -1))
    layout = _shuffled(rng, ["b", "t", "d"][rng.randint(0, 1) : rng.randint(2, 3)], 0.4)
    r.size(**{x: (*_LONG, 600, 1025, 2500) if x == "t" else _MEDIUM for x in layout})
    term = r.input("X", layout)
    decay = _named(r, "Decay", layout, _decay(r, rng.choice((layout, layout, ["t"]))))
    before = _named(r, "Before", layout, _previous(r, "S", layout, sign))
    step = rng.choice(
        (
            *[_in_any_order(r, "+", _in_any_order(r, "*", decay, before), term)] * 4,
            f"{decay} * ({before} + {term})",
            f"{before} + (1 - {decay}) * ({term} - {before})",
            f"{term} - {decay} * {before}",
            f"{before} + {term}",
            f"max({before} - 1, {term})",
            f"{decay} * {before} + {term} if {term} > -1 else {term}",
        )
    )
    r.define("S", layout, step)
    if r.chance(0.25):
        r.define("Back", layout, f"{read('S', layout)} - {decay} * pad({read('Back', layout, t=sign)}, 0)")
        _results(r, "Back", layout, "0" if sign > 0 else "L - 1")
    else:
        _results(r, "S", layout, "L - 1" if sign > 0 else "0")


def _outer_product(r):
    """Linear attention: a state that gains an outer product at each step, and is read by a contraction."""
    rng, sign = r.rng, r.rng.choice((1, 1, 1, -1))
    steps = rng.choice((["t"], ["b", "t"], ["t", "b"]))
    layout = [*steps, *_shuffled(rng, "de", 0.3)]
    r.size(**{x: {"b": (1, 2, 3), "t": _LONG}.get(x, (1, 3, 8, 16, 16, 32)) for x in layout})
    q, k, v = r.input("Q", [*steps, "d"]), r.input("K", [*steps, "d"]), r.input("V", [*steps, "e"])
    before = _previous(r, "S", layout, sign)
    if r.chance(0.85):
        before = _in_any_order(r, "*", _decay(r, [*steps, *rng.choice(("", "", "d", "d", "e"))]), before)
    if r.is_float and r.chance(0.2):  # the delta rule, with keys no longer than 1
        before, k = r.define("Before", layout, before), r.define("Key", [*steps, "d"], f"tanh({k}) / 6")
        v = r.define("Error", [*steps, "e"], f"{v} - {r.total(f'{k} * {before}', 'd < D')}")
    before = before if before.startswith("Before") else _named(r, "Before", layout, before)
    state = r.define("S", layout, _in_any_order(r, "+", before, _in_any_order(r, "*", k, v)))
    seen = before if r.chance(0.15) else state
    r.output("Y", [*steps, "e"], r.total(_in_any_order(r, "*", q, seen), "d < D"))
    if r.chance(0.3):
        r.output("Last", _without(layout, "t"), f"pad({read('S', layout, t='L - 1' if sign > 0 else '0')}, 0)")


def _whole_step(r):
    """Each element reads anywhere in the step before: through a reduction, a far subscript, or one from data."""
    rng, sign = r.rng, r.rng.choice((1, 1, -1))
    layout = _shuffled(rng, ["b", "t", "i"][rng.randint(0, 1) :], 0.3)
    r.size(**{x: _SHORT if x == "b" else _MEDIUM for x in layout})
    term, kind = r.input("X", layout), rng.choice(("product", "product", "best", "centred", "far", "data"))
    if kind in ("product", "best"):
        weight, before = r.input("W", ["i", "i"]).replace("i]", "k]"), _previous(r, "S", layout, sign, i="k")
        product = r.total(f"{before} * {weight}", "k < I") + (" / (4 * I)" if r.is_float else "")
        value = product if kind == "product" else f"max({before} + {weight} for k < I)"
    elif kind == "centred":
        top = r.define("Top", _without(layout, "i"), f"max({read('S', layout, i='k')} for k < I)")
        value = r.blend([f"pad({top.replace('t', f't - {sign}')}, 0)", _previous(r, "S", layout, sign)])
    else:
        place = (
            f"i - {r.input('Shift', ['t'])} % 5" if kind == "data" else rng.choice(("I - 1 - i", "i // 2", "0", "t"))
        )
        value = r.blend([f"pad({read('S', layout, t=-sign, i=place)}, 1)", _previous(r, "S", layout, sign)])
    r.define("S", layout, r.bent(f"{value} + {term}") if r.chance(0.5) else f"{value} + {term}")
    _results(r, "S", layout, "L - 1" if sign > 0 else "0")


def _earlier_elements(r):
    """A reduction over elements that come earlier, as in substitution, factorization and tables of intervals."""
    rng, kind = r.rng, r.rng.choice(("vector", "vector", "factor", "interval"))
    batch = ["b"] if r.chance(0.5) else []
    layout = [*batch, "t"] if kind == "vector" else [*batch, "t", "u"]
    r.size(**dict.fromkeys(batch, _SHORT), t=_MEDIUM if kind == "vector" else (*_SHORT, 16, 17))
    r.has_order = r.chance(0.9)
    over = "" if r.has_order else " + 1"  # one term too many
    term = r.input("X", [x.replace("u", "t") for x in layout]).replace("t, t", "t, u")
    scale = " / (4 * L)" if r.is_float else ""
    if kind == "vector":
        loop = rng.choice((f"k < t{over}", f"k in t + {0 if over else 1}..L", f"k in t - 3..t{over}"))
        earlier = f"pad({read('S', layout, t='k')}, 0)" if "- 3" in loop else read("S", layout, t="k")
        weight = r.input("W", ["t", "t"]).replace("t]", "k]")
        weight = f"pad({weight}, 1)" if "- 3" in loop else weight
        step = f"{term} - {r.total(f'{weight} * {earlier}', loop)}{scale}"
    elif kind == "factor":
        rest = r.total(f"{read('S', layout, u='k')} * {read('S', layout, t='u', u='k')}", f"k < u{over}")
        step = f"{r.bent(f'{term} - {rest}{scale}').replace('abs', 'tanh')} if u <= t else 0"
        step = f"max(min({step}, 1), -1)"
    else:
        left, right = read("S", layout, u="k"), f"pad({read('S', layout, t='k + 1')}, 0)"
        step = f"{term} + (max({r.blend([left, right])} for k in t..u{over}) if u > t else 0)"
    r.define("S", layout, step, u="L")
    r.outputs.append("S")


def _time_stepping(r):
    """A stencil on a given first state, of which only the last step is returned."""
    rng, space = r.rng, ["i", "j"][: r.rng.randint(1, 2)]
    layout, depth = ["t", *space], rng.choice((1, 1, 1, 2))
    r.size(t=(*_SHORT, 16, 17), **dict.fromkeys(space, _LONG))
    border = rng.choice(("edge({})", "edge({})", "pad({}, 0)", "wrap({})", "mirror({})", "{}"))
    taps = [{x: rng.choice((-1, 0, 1, -1, 0, 1, 2)) for x in space} for _ in range(rng.randint(1, 4))]
    values = [border.format(read("U", layout, t=-1, **tap)) for tap in taps]
    step = r.blend(values + ([read("U", layout, t=-2)] if depth > 1 else []))
    step += rng.choice(("", "", f" + {r.input('X', space)}", f" + {r.input('Source', ['t'], t=-depth)}"))
    step = r.bent(step) if r.chance(0.2) else step
    if border == "{}":
        step += f" if {' and '.join(f'1 <= {x} < {extent(x)} - 2' for x in space)} else {read('U', layout, t=-1)}"
    r.define("U", layout, f"{r.input('First', space)} if t < {depth} else {step}", t=f"L + {depth}")
    r.output("Last", space, read("U", layout, t=f"L + {depth - 1}"))


FAMILIES = (_grid, _affine, _outer_product, _whole_step, _earlier_elements, _time_stepping, _grid)


def draw_recurrence(rng, family):
    types = (
        ("bf16", "bf16", "f16", "f32", "i32")
        if family is _outer_product
        else ("f32", "f32", "f64", "bf16", "i32", "i64")
    )
    recurrence = Recurrence(rng, rng.choice(types))
    family(recurrence)
    return recurrence
