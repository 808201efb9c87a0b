"""Finds where a term is not 0, however its mask is spelt: as `x if c else 0`, or as -inf in an exponent."""

import math
from collections.abc import Callable, Mapping

from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.expr import Const, Expr, Op, Read, conjuncts, substitute
from nautilus.lang.sema.templates import fill


def support(term: Expr, maps: Mapping[str, Stage]) -> list[Expr]:
    """Conditions of a mask: where one fails, the term is 0."""
    match term:
        case Op("exp" | "exp2", (a,)):
            return _finite_only_if(a, maps)
        case Op("mul", (a, b)):
            return [*support(a, maps), *support(b, maps)]
        case Op("add" | "sub", (a, b)):
            of_second = support(b, maps)
            return [test for test in support(a, maps) if test in of_second]
        case Op("div" | "neg", (a, *_)):
            return support(a, maps)
    return _chosen_by(term, 0, maps, support)


def _finite_only_if(score: Expr, maps: Mapping[str, Stage]) -> list[Expr]:
    """Conditions of a mask: where one fails, the score is -inf."""
    match score:
        case Op("add", (a, b)):
            return [*_finite_only_if(a, maps), *_finite_only_if(b, maps)]
        case Op("sub", (a, _)):
            return _finite_only_if(a, maps)
        case Op("mul" | "div", (a, Const(scale))) | Op("mul", (Const(scale), a)) if 0 < scale < math.inf:
            return _finite_only_if(a, maps)
    return _chosen_by(score, -math.inf, maps, _finite_only_if)


def _chosen_by(
    expr: Expr, fill_value: float, maps: Mapping[str, Stage], of: Callable[[Expr, Mapping[str, Stage]], list[Expr]]
) -> list[Expr]:
    """Follows reads, casts and the choices that give a constant. `of` finds the conditions of what is behind them."""
    match expr:
        case Read(name, subscripts) if name in maps:
            places = {axis.name: at for axis, at in zip(maps[name].axes, subscripts, strict=True)}
            return [simplify(substitute(test, places)) for test in of(maps[name].body, maps)]
        case Op("select", (test, kept, Const(other))) if other == fill_value:
            return [*conjuncts(test), *of(kept, maps)]
        case Op("select", (test, Const(other), kept)) if other == fill_value:
            return [fill("not c", c=test), *of(kept, maps)]
        case Op("cast" | "promote", (a,)) if a.dtype.is_float and expr.dtype.bytes > 1:
            return of(a, maps)
    return []
