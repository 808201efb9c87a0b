"""Keeps a small table in the lanes of each warp, and reads it by shuffles.

Lane i holds entry i in one register, so a lookup is one instruction, with no address and no mask. A shuffle needs the
whole warp. Where that is not sure to be there, the lookup stays a load.
"""

from dataclasses import replace
from itertools import count

from nautilus.codegen.ir.thread import Block, Call, For, Function, If, Let, Statement, with_expressions
from nautilus.instructions import FMA, UNITS, WARP, WGMMA
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Const, Expr, Op, Read, Var, as_int, nodes, rewrite

_IN_REGISTERS = 4  # entries, up to which `nau::lookup` chooses with no load
_COLLECTIVE = {"ldmatrix", "sync", "sync_group", *UNITS.keys() - {FMA.name}, f"{WGMMA.name}_registers"}
_LANE = Op("threadIdx.x", (), I64)


def is_from_data(subscript: Expr) -> bool:
    """Whether a subscript holds a value, and not only indices, which unrolling may make constant."""
    return any(isinstance(x, Read) or (isinstance(x, Var) and x.dtype != I64) for x in nodes(subscript))


def shuffle_tables(function: Function) -> Function:
    """Turns each lookup that whole warps make into a shuffle."""
    held: dict[Op, Var] = {}  # for each table, the lookup of a lane's own entry, and its register
    numbers = count(1)

    def shuffled(statement: Statement) -> list[Statement]:
        lets: list[Statement] = []

        def rule(node: Expr) -> Expr:
            if not (isinstance(node, Op) and _suits_lanes(node)):
                return node
            subscript, *entries = node.args
            width = 1 << (len(entries) - 1).bit_length()
            own = node.with_args((Op("bitand", (_LANE, Const(width - 1)), I64), *entries))
            table = held.setdefault(own, Var(f"$table{len(held) + 1}", node.dtype))
            # A statement of its own, since C would skip it in a branch of `?:` that some lanes do not take.
            entry = Op("shuffle", (table, _unmasked(subscript, width), Const(width)), node.dtype)
            lets.append(Let(name := f"$entry{next(numbers)}", entry))
            return Var(name, node.dtype)

        changed = with_expressions(statement, lambda expr: rewrite(expr, rule))
        return [*lets, changed]

    def visit(block: Block, is_whole: bool) -> Block:
        is_whole, found = is_whole or _needs_whole_warps(block), list[Statement]()
        for statement in block:
            if isinstance(statement, For):
                found.append(replace(statement, body=visit(statement.body, is_whole and _is_counted(statement))))
            elif isinstance(statement, If):
                found.append(If(statement.condition, visit(statement.body, False), visit(statement.otherwise, False)))
            else:
                found += shuffled(statement) if is_whole else [statement]
        return tuple(found)

    if function.threads % WARP:
        return function
    body = visit(function.body, True)
    return replace(function, body=(*(Let(table.name, own) for own, table in held.items()), *body))


def _suits_lanes(op: Op) -> bool:
    is_small = op.name == "lookup" and _IN_REGISTERS < len(op.args) - 1 <= WARP
    return is_small and op.dtype.carrier.bytes == 4 and is_from_data(op.args[0])


def _unmasked(subscript: Expr, width: int) -> Expr:
    """Drops a mask that keeps the low bits, which are all that a shuffle looks at."""
    match subscript:
        case Op("promote" | "wrapped", (inner,)) if inner.dtype.is_integer:
            return _unmasked(inner, width)
        case Op("bitand", (inner, Const(mask))) if mask == width - 1:
            return inner
    return subscript


def _is_counted(loop: For) -> bool:
    """Whether every thread takes the same steps."""
    return all(as_int(end) is not None for end in (loop.start, loop.stop, loop.step))


def _needs_whole_warps(block: Block) -> bool:
    """Whether a block always runs an instruction that all the lanes of a warp must reach together."""
    is_collective = any(isinstance(x, Call) and x.function in _COLLECTIVE for x in block)
    return is_collective or any(isinstance(x, For) and _is_counted(x) and _needs_whole_warps(x.body) for x in block)
