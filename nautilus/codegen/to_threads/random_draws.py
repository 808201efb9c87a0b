"""Lets the four neighbours of a random function share one call of Philox.

`uniform(seed, i, j)` becomes `uniform_at(j % 4, seed, i, j // 4)`. Where a thread walks `j = 4 * t + v`, that
simplifies to `uniform_at(v, seed, i, t)`, whose costly part is the same for each `v`. NVRTC then computes that part
once; it does not find by itself that (4 * t + 1) // 4 is t.
"""

from dataclasses import replace

from nautilus.codegen.ir.thread import Function, transform, with_expressions
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.builtins import RANDOM_FUNCTIONS
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Expr, Op, rewrite
from nautilus.lang.ir.random import WORDS
from nautilus.lang.sema.types import promote


def share_draws(function: Function) -> Function:
    """Splits the last argument of each random function into a counter and the number of a word."""
    ranges = Ranges(function.intervals)

    def split(node: Expr) -> Expr:
        if not (isinstance(node, Op) and node.name in RANDOM_FUNCTIONS):
            return node
        last = promote(node.args[-1], I64)
        word, counter = ranges.simplify(last % WORDS), ranges.simplify(last // WORDS)
        return Op(f"{node.name}_at", (word, *node.args[:-1], counter), node.dtype)

    body = transform(function.body, lambda statement: [with_expressions(statement, lambda x: rewrite(x, split))])
    return replace(function, body=body)
