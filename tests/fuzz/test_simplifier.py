"""Each step of the simplifier keeps the value of an expression, by plain evaluation with integers that wrap."""

import operator
import random

import pytest
from fuzz.integers import LEAST, MOST, Drawer, draw_number, wrap
from fuzz.seeds import seeds

from nautilus.lang.arith.overflow import Wrapping
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Const, Var, nodes
from nautilus.lang.sema.canonical import canonical
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse
from nautilus.schedule.rewrite.headroom import with_headroom
from nautilus.schedule.rewrite.mask_bounds import bounds_of, for_every, for_some

_PLAIN = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "invert")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{"bitand": operator.and_, "bitor": operator.or_, "bitxor": operator.xor, "min": min, "max": max},
    **{"and": operator.and_, "or": operator.or_, "not": operator.not_, "shl": operator.lshift, "shr": operator.rshift},
    **dict.fromkeys(("wrapped", "promote", "cast"), operator.pos),
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "select": lambda test, a, b: a if test else b,
}


def plainly(expr, at):
    done = {}
    for node in nodes(expr):
        if isinstance(node, Const | Var):
            done[node] = node.value if isinstance(node, Const) else at[node.name]
        else:
            done[node] = wrap(_PLAIN[node.name](*(done[arg] for arg in node.args)))
    return done[expr]


def as_written(term):
    program = parse(f"def f(s: i64, w: i64, t: i32) -> Y: bool[N, N] {{ S[i, k] = {term.text()}; Y[i, k] = i < k }}")
    return specialize(program, program.definition(None), {"N": 1}, ["N"]).written[0].body


@pytest.mark.parametrize("seed", seeds(60))
def test_each_rule_keeps_the_value(seed):
    rng = random.Random(seed)
    for _ in range(10):
        drawer = Drawer(rng, tensors=False, scalars=rng.random() < 0.6)
        term = drawer.test(("i", "k"), 3) if rng.random() < 0.5 else drawer.integer(("i", "k"), rng.randint(1, 5))
        starts = {name: rng.choice((0, 0, 0, -3, 64, 2**31, 2**47)) for name in "ik"}
        spans = {name: (lo, lo + rng.choice((0, 1, 3, 7, 63, 4095, 2**31))) for name, lo in starts.items()}
        ranges, wrapping = Ranges({**spans, "N": (0, 2**31 - 1)}), Wrapping(["N"], {})
        for name, (lo, hi) in spans.items():
            wrapping.enter(Range(name, Const(lo), Const(hi + 1)))
        marked = wrapping.mark(as_written(term))
        final = with_headroom(ranges.simplify(canonical(marked)), wrapping, ranges)
        for _ in range(12):
            at = {name: rng.choice((lo, hi, rng.randint(lo, hi))) for name, (lo, hi) in spans.items()}
            at |= {"s": draw_number(rng), "w": draw_number(rng), "t": wrap(draw_number(rng), 32)}
            at["N"] = rng.choice((0, 1, 64, 2**31 - 1))
            wanted = term.value(at)
            assert plainly(marked, at) == plainly(final, at) == wanted, (term.text(), spans, at)
            for node in nodes(marked):
                assert plainly(ranges.simplify(node), at) == plainly(node, at), (node, spans, at)
                lo, hi = ranges.bounds(node)
                if node.dtype == I64 and LEAST <= lo <= hi <= MOST:
                    assert lo <= plainly(node, at) <= hi, (node, spans, at)
            if term.kind == "bool":
                check_tiles(final, ranges, at, wanted)


def check_tiles(test, ranges, at, holds):
    """What is concluded of whole tiles and of loops holds at this point."""
    assert plainly(for_every(test, ["k"], ranges), at) <= holds <= plainly(for_some(test, ["k"], ranges), at), (
        test,
        at,
    )
    lo, hi = bounds_of(test, "k")
    assert not holds or lo is None or plainly(lo, at) <= at["k"], (test, at)
    assert not holds or hi is None or at["k"] < plainly(hi, at), (test, at)
