"""Finds where a term is not 0, however its mask is spelt: as `x if c else 0`, or as -inf in an exponent."""

import math
from collections.abc import Mapping

from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.expr import Const, Expr, Op, Read, conjuncts, substitute
from nautilus.lang.sema.templates import fill


def support(term: Expr, maps: Mapping[str, Stage]) -> list[Expr]:
    """Conditions of a mask: where one fails, a factor of the term is 0."""
    return _unless(term, 0, maps)


def _unless(expr: Expr, value: float, maps: Mapping[str, Stage]) -> list[Expr]:
    """Conditions without which an expression has a value, which is 0 or -inf."""

    def of(part: Expr, wanted: float = value) -> list[Expr]:
        return _unless(part, wanted, maps)

    match expr:
        case Read(name, subscripts) if name in maps:
            places = {axis.name: at for axis, at in zip(maps[name].axes, subscripts, strict=True)}
            return [simplify(substitute(test, places)) for test in of(maps[name].body)]
        case Op("select", (test, kept, Const(other))) if other == value:
            return [*conjuncts(test), *of(kept)]
        case Op("select", (test, Const(other), kept)) if other == value:
            return [fill("not c", c=test), *of(kept)]
        case Op("cast" | "promote", (a,)) if a.dtype.is_float and expr.dtype.bytes > 1:
            return of(a)
        case Op("exp" | "exp2", (a,)) if value == 0:
            return of(a, -math.inf)
        case Op(name, (a, b)) if name == ("mul" if value == 0 else "add"):
            return [*of(a), *of(b)]
        case Op(name, (a, _)) if name == ("div" if value == 0 else "sub"):
            return of(a)
        case Op("mul" | "div", (a, Const(scale))) | Op("mul", (Const(scale), a)) if 0 < scale < math.inf:
            return of(a)
    return []
