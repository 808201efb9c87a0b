"""Counts the instructions that an expression takes for each element."""

import math
from collections.abc import Collection, Mapping

from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.builtins import BITCASTS
from nautilus.lang.ir.dtypes import F64, I64
from nautilus.lang.ir.expr import Const, Expr, Op, Read, Var, nodes, rebuild
from nautilus.lang.ir.random import WORDS

# Operations that take one instruction.
_CHEAP = frozenset(
    {"add", "sub", "mul", "neg", "abs", "min", "max", "select", "lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not"}
    | {"bitand", "bitor", "bitxor", "shl", "shr", "rounded_mul"}
)
# The instructions of those that take a few.
_SPECIAL = {
    "exp": 5,
    "lookup": 2,
    "popcount": 2,
    "fast_exp2": 4,
    "fast_log2": 4,
    "fast_tanh": 4,
    "fast_reciprocal": 4,
    "fast_divide": 3,
}
_FREE = frozenset({"promote", "wrapped", "cast", "pair", "first", "second", *BITCASTS})
_PHILOX, _MIX = 60, 14  # instructions: for one call, and to hash an argument between the second and the last
_FROM_WORDS = {"uniform": 3, "normal": 32}  # instructions, to make one number of what Philox gives
_FUNCTION = 10  # instructions, for any other operation
_ANY_AXIS = Var("$axis")


def arithmetic_of(expr: Expr, axes: Collection[str], runs: Mapping[str, int] | None = None) -> float:
    """Counts the instructions for one element.

    What does not vary along these axes is computed once, and is left out. `runs` gives the number of neighbours that
    a thread has along each axis; by default it has as many as it can use.
    """
    varying = nodes(expr, enter=lambda node: not isinstance(node, Read) and not node.free.isdisjoint(axes))
    ops = (node for node in varying if isinstance(node, Op))
    return sum(
        _drawing(op, axes, runs) if op.name in _FROM_WORDS else _instructions(op)
        for op in ops
        if op.name not in _FREE and (op.tensors or op.dtype != I64)
    )


class CommonSubexpressions:
    """Finds what a step computes again from the same registers as an earlier one, which the CUDA compiler keeps."""

    def __init__(self, in_registers: Collection[str]) -> None:
        self._in_registers = in_registers
        self._computed: set[Expr] = set()  # with one name for the axes of all steps

    def add_step(self, value: Expr, target: str) -> Expr:
        """Notes a step that writes the tile `target`. Returns its value, with a read for each part that is known."""
        names: dict[Expr, Expr] = {}
        for node in nodes(value):
            if isinstance(node, Read):
                if node.tensor in self._in_registers and all(isinstance(arg, Var | Const) for arg in node.args):
                    names[node] = node.with_args(tuple(_ANY_AXIS if arg.free else arg for arg in node.args))
            elif isinstance(node, Const | Op) and all(arg in names for arg in node.args):
                names[node] = node.with_args(tuple(names[arg] for arg in node.args))

        def unless_known(node: Expr, rebuilt: Expr) -> Expr:
            is_known = isinstance(node, Op) and names.get(node) in self._computed
            return Read("$computed", tuple(map(Var, sorted(node.free))), node.dtype) if is_known else rebuilt

        rest = rebuild(value, unless_known)
        self._computed = {x for x in (*self._computed, *names.values()) if target not in x.tensors}
        return rest


def _instructions(op: Op) -> float:
    return (1 if op.name in _CHEAP else _SPECIAL.get(op.name, _FUNCTION)) * (2 if op.dtype == F64 else 1)


def _drawing(op: Op, axes: Collection[str], runs: Mapping[str, int] | None) -> float:
    """Counts the instructions for one random number. Neighbours along its last argument share a call of Philox."""
    *leading, last = op.args
    others = frozenset[str]().union(*(arg.free for arg in leading))
    along = (atom.name for atom, step in linear(last).terms.items() if isinstance(atom, Var) and step == 1)
    lengths = (WORDS if runs is None else runs.get(name, 1) for name in along if name in axes and name not in others)
    sharing = math.gcd(max(lengths, default=1), WORDS)
    return _FROM_WORDS[op.name] + (_PHILOX + _MIX * len(leading[2:])) / sharing
