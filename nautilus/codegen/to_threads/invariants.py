"""Loop-invariant code motion for costly functions. NVRTC leaves under a mask what it would hoist from a plain loop."""

from dataclasses import replace
from itertools import count

from nautilus.codegen.ir.thread import (
    Address,
    Assign,
    Declare,
    For,
    Function,
    If,
    Let,
    Statement,
    Store,
    operands,
    statements,
    transform,
)
from nautilus.lang.ir.builtins import RANDOM_FUNCTIONS, REAL_FUNCTIONS
from nautilus.lang.ir.expr import Expr, Op, Var, as_int, nodes, reads, rebuild

_COSTLY = frozenset({*REAL_FUNCTIONS, *RANDOM_FUNCTIONS, "div", "divide_by_shared", "pow", "atan2"})


def hoist_invariants(function: Function) -> Function:
    """Computes before a masked loop each costly value that is the same in all its iterations, such as log(total).

    A function of scalars leaves any loop, for NVRTC would repeat the branches of an exact division in each iteration.
    """
    numbers, made = count(1), set[str]()
    in_registers = {name for name, array in function.arrays.items() if array.space == "private"}

    def rule(loop: Statement) -> list[Statement]:
        if not isinstance(loop, For):
            return [loop]
        is_masked = as_int(loop.stop) and any(isinstance(x, If) for x in statements([loop]))
        found = [value for value in _invariants(loop, in_registers) if is_masked or not value.tensors]
        earlier = [x for x in statements([loop]) if isinstance(x, Let) and x.name in made and x.value in found]
        names: dict[Expr, Expr] = {let.value: Var(let.name, let.value.dtype) for let in earlier}
        names |= {value: Var(f"$same{next(numbers)}", value.dtype) for value in found if value not in names}
        lets = [Let(min(name.free), value) for value, name in names.items()]
        made.update(let.name for let in lets)
        return [*lets, *transform([loop], lambda x: [] if x in lets else [_with_names(x, names)])] if names else [loop]

    return replace(function, body=transform(function.body, rule))


def _value_of(statement: Statement) -> Expr | None:
    return statement.value if isinstance(statement, Store | Let) and isinstance(statement.value, Expr) else None


def _invariants(loop: For, in_registers: set[str]) -> list[Expr]:
    """The costly operations in a loop that read only registers which it does not change."""
    inside = list(statements([loop]))
    changing = {x.name for x in inside if isinstance(x, For | Let | Assign)}
    written = {x.array for statement in inside for x in operands(statement) if isinstance(x, Address)}
    steady = in_registers - written - {x.array.name for x in inside if isinstance(x, Declare)}

    def is_invariant(node: Expr) -> bool:
        parts = [node] if node.tensors or not node.free.isdisjoint(changing) else nodes(node)  # all of a scalar goes
        is_costly = node.dtype.is_float and any(isinstance(x, Op) and x.name in _COSTLY for x in parts)
        is_direct = all(len(read.args) == 1 and not read.args[0].tensors for read in reads(node))
        return is_costly and node.free.isdisjoint(changing) and node.tensors <= steady and is_direct

    values = [value for value in map(_value_of, inside) if value is not None]
    varying = nodes(*values, enter=lambda node: not is_invariant(node))
    return list(dict.fromkeys(x for x in (*values, *(arg for node in varying for arg in node.args)) if is_invariant(x)))


def _with_names(statement: Statement, names: dict[Expr, Expr]) -> Statement:
    if not isinstance(statement, Store | Let) or (value := _value_of(statement)) is None:
        return statement
    return replace(statement, value=rebuild(value, lambda old, new: names.get(old, new)))
