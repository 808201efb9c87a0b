"""The last passes on the Thread form: which loops are unrolled, names for repeated values, and what is unused."""

from collections import Counter
from dataclasses import replace

from nautilus.codegen.ir.addresses import REGISTER_BYTES
from nautilus.codegen.ir.thread import (
    Address,
    Block,
    Call,
    Declare,
    For,
    Function,
    If,
    Let,
    Name,
    Operand,
    Statement,
    Store,
    operands,
    statements,
    transform,
    unrolled_size,
)
from nautilus.codegen.module import Pointer, Scalar
from nautilus.codegen.to_threads.long_loops import USUAL_BATCH
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.expr import Expr, Op, Var, as_int, nodes, reads

_WORTH_UNROLLING = 1 << 13  # statements in one loop that no directive marked
_MOST_COPIES = 64  # of a loop that NVRTC may unroll as it sees fit
_MOST_ITERATIONS = 1024  # of all those copies together, beyond which it may not unroll one whole
_LONGEST_EXPRESSION = 24  # operations, beyond which a part of it is named


def unroll(function: Function) -> Function:
    """Unrolls the loops in the subscripts of private arrays, which stay in registers only if those are constants."""
    arrays = function.arrays
    small = {n for n, a in arrays.items() if a.space == "private" and a.size * a.dtype.bytes <= REGISTER_BYTES}

    def subscripts(block: Block) -> set[str]:
        found: set[str] = set()
        for operand in (operand for statement in statements(block) for operand in operands(statement)):
            if isinstance(operand, Address) and operand.array in small:
                found |= operand.offset.free
            elif isinstance(operand, Expr) and not small.isdisjoint(operand.tensors):
                found.update(*(read.args[0].free for read in reads(operand) if read.tensor in small))
        return found

    def rule(loop: Statement) -> list[Statement]:
        if not isinstance(loop, For):
            return [loop]
        count = as_int(loop.stop)
        if count is None or loop.start.free:
            return [replace(loop, unroll=False)]
        is_needed = count * unrolled_size(loop.body) <= _WORTH_UNROLLING and loop.name in subscripts(loop.body)
        return [replace(loop, unroll=loop.unroll or is_needed)] if loop.body else []

    return replace(function, body=_kept_rolled(transform(function.body, rule), 1))


def _kept_rolled(block: Block, copies: int) -> Block:
    """Forbids NVRTC to unroll loops that unrolling has already made many `copies` of, which would take it minutes."""

    def kept(statement: Statement) -> Statement:
        if isinstance(statement, If):
            inside, otherwise = (_kept_rolled(x, copies) for x in (statement.body, statement.otherwise))
            return If(statement.condition, inside, otherwise)
        if not isinstance(statement, For):
            return statement
        if statement.unroll:
            return replace(statement, body=_kept_rolled(statement.body, copies * (as_int(statement.stop) or 1)))
        is_long = copies > 1 and copies * (as_int(statement.stop) or 1) > _MOST_ITERATIONS
        batch = 1 if copies > _MOST_COPIES else statement.batch or (USUAL_BATCH if is_long else 0)
        return replace(statement, body=_kept_rolled(statement.body, copies), batch=batch)

    return tuple(map(kept, block))


def name_values(function: Function) -> Function:
    """Computes first, and names, each value that a statement uses twice or that makes its line long."""
    ranges, intervals, count = Ranges(function.intervals), dict(function.intervals), 0

    def rule(statement: Statement) -> list[Statement]:
        nonlocal count
        roots = [operand for operand in operands(statement) if isinstance(operand, Expr)]
        order = list(nodes(*roots))
        if isinstance(statement, For) or len(order) <= _LONGEST_EXPRESSION // 2:
            return [statement]
        uses = Counter([*roots, *(arg for node in order for arg in node.args)])
        lets: list[Statement] = []
        done: dict[Expr, Expr] = {}
        sizes: dict[Expr, int] = {}
        for node in order:
            done[node] = node.with_args(tuple(done[arg] for arg in node.args))
            sizes[node] = bool(node.args) + sum(sizes[arg] for arg in node.args)
            is_worth = sizes[node] > _LONGEST_EXPRESSION or (
                uses[node] > 1 and sizes[node] > (1 if node.tensors else 2)
            )
            if is_worth and (isinstance(node, Op) or uses[node] > 1) and not (node in roots and uses[node] == 1):
                count += 1
                variable = Var(f"$x{count}", node.dtype)
                intervals[variable.name] = ranges.bounds(node)
                lets.append(Let(variable.name, done[node]))
                done[node], sizes[node] = variable, 0
        return [*lets, _with_values(statement, done)]

    return replace(function, body=transform(function.body, rule), intervals=intervals)


def _with_values(statement: Statement, done: dict[Expr, Expr]) -> Statement:
    def changed(operand: Operand) -> Operand:
        match operand:
            case Address(array, offset):
                return Address(array, done[offset])
            case Call(_, args):
                return replace(operand, args=tuple(map(changed, args)))
        return done[operand] if isinstance(operand, Expr) else operand

    match statement:
        case Store(Address(array, offset), value):
            new = changed(value)
            assert isinstance(new, Expr | Call)
            return Store(Address(array, done[offset]), new)
        case Call(_, args):
            return replace(statement, args=tuple(map(changed, args)))
        case If(condition):
            return replace(statement, condition=done[condition])
        case Let(_, value):
            return replace(statement, value=done[value])
    return statement


def _mentions(statement: Statement) -> set[str]:
    found: set[str] = set()
    for operand in operands(statement):
        if isinstance(operand, Expr):
            found |= operand.free | operand.tensors
        elif isinstance(operand, Address | Name):
            found.add(operand.array if isinstance(operand, Address) else operand.text)
    return found


def _pruned(block: Block, used: set[str]) -> Block:
    """The block without what is unused. Adds to `used` what it mentions."""
    kept: list[Statement] = []
    for statement in reversed(block):
        if isinstance(statement, Let) and statement.name not in used:
            continue
        if isinstance(statement, Declare) and statement.array.name not in used:
            continue
        if isinstance(statement, If):
            inside, otherwise = set[str](), set[str]()
            statement = If(
                statement.condition, _pruned(statement.body, inside), _pruned(statement.otherwise, otherwise)
            )
            used |= inside | otherwise
        elif isinstance(statement, For):
            statement = replace(statement, body=_pruned(statement.body, used))
        used |= _mentions(statement)
        kept.append(statement)
    return tuple(reversed(kept))


def prune(function: Function) -> Function:
    """Drops the values, arrays and parameters that nothing uses."""
    used: set[str] = set()
    body = _pruned(function.body, used)
    parameters = tuple((n, p) for n, p in function.parameters if n in used or not isinstance(p, Pointer | Scalar))
    return replace(function, body=body, parameters=parameters)
