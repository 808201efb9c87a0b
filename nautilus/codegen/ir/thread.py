"""The Thread form: what one thread does. It holds no choices, so the emitter only prints it.

A Read here has one subscript, an offset in elements. A guarded one has three: the offset, a condition, and the value
where the condition fails. So every expression may be evaluated anywhere under its statement's conditions.
Names that start with `$` are the compiler's own; all others come from the user's.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from nautilus.codegen.module import Argument, Workspace
from nautilus.errors import Span
from nautilus.lang.arith.simplify import Interval
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Read, all_of, as_int, conjuncts, replace_reads
from nautilus.schedule.recurrences.forms import Barrier, HostLoop

BARRIER = DType("Barrier", "uint", 8)


@dataclass(frozen=True)
class Array:
    """Named memory. A private array too large for a thread's own stack is `spilled` to a workspace."""

    name: str
    dtype: DType
    space: Literal["global", "shared", "private", "spilled"]
    size: int = 0  # in elements, unless it is global
    start: int = 0  # in bytes, in shared memory
    is_streamed: bool = False  # it is only loaded, with the hint to evict it first


@dataclass(frozen=True)
class Address:
    array: str
    offset: Expr = ZERO


@dataclass(frozen=True)
class Name:
    """A whole array, or a tensor map."""

    text: str


@dataclass(frozen=True)
class Text:
    """A string literal, of characters that need no escape."""

    text: str


@dataclass(frozen=True)
class Call:
    """A function of the prelude."""

    function: str
    args: tuple["Operand", ...] = ()
    parameters: tuple[int | bool | DType, ...] = ()  # of its template


Operand = Expr | Address | Name | Text | Call


@dataclass(frozen=True)
class Declare:
    """A private array, or a pointer to one in memory."""

    array: Array
    at: Address | None = None


@dataclass(frozen=True)
class Let:
    name: str
    value: Expr
    is_mutable: bool = False


@dataclass(frozen=True)
class Assign:
    name: str
    value: Expr


@dataclass(frozen=True)
class Store:
    place: Address
    value: Expr | Call


@dataclass(frozen=True)
class For:
    name: str
    stop: Expr
    body: tuple["Statement", ...]
    unroll: bool = False
    start: Expr = ZERO
    step: Expr = ONE
    batch: int = 0  # iterations that are unrolled together, in a loop that is not unrolled whole; 0 leaves it to NVRTC


@dataclass(frozen=True)
class If:
    condition: Expr
    body: tuple["Statement", ...]
    otherwise: tuple["Statement", ...] = ()


@dataclass(frozen=True)
class Comment:
    text: str


Statement = Declare | Let | Assign | Store | For | If | Call | Comment
Block = tuple[Statement, ...]


@dataclass(frozen=True)
class Function:
    """A kernel in the Thread form, and what its launch needs."""

    name: str
    parameters: tuple[tuple[str, Argument], ...]
    written: frozenset[str]  # the global arrays that it writes
    arrays: Mapping[str, Array]
    body: Block
    intervals: Mapping[str, Interval]  # of its variables
    blocks: Expr
    threads: int
    occupancy: int
    shared_bytes: int
    workspaces: tuple[Workspace, ...]
    span: Span | None = None
    cluster: int = 1
    host_loops: tuple[HostLoop, ...] = ()  # around its launch, outermost first
    barrier: Barrier = Barrier.LAUNCH  # any other lets its blocks read what others have written


def when(condition: Expr, *body: Statement) -> list[Statement]:
    """The body under a condition, with no `If` where that is constant."""
    if condition is FALSE or not body:
        return []
    return list(body) if condition is TRUE else [If(condition, body)]


def nest(loops: Sequence[For], mask: Expr, body: Sequence[Statement]) -> list[Statement]:
    """Loops around a body, with each part of the mask tested as far out as it can be."""
    tests, result = conjuncts(mask), list(body)
    for loop in reversed(loops):
        here = [test for test in tests if loop.name in test.free]
        tests = [test for test in tests if test not in here]
        result = [replace(loop, body=tuple(when(all_of(here), *result)))]
    return when(all_of(tests), *result)


def statements(block: Iterable[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body)
        if isinstance(statement, If):
            yield from statements(statement.otherwise)


def unrolled_size(block: Iterable[Statement]) -> int:
    """How many statements a block has once the loops that are marked so are unrolled."""
    total = 0
    for statement in block:
        if isinstance(statement, For):
            total += unrolled_size(statement.body) * ((as_int(statement.stop) or 1) if statement.unroll else 1)
        else:
            total += unrolled_size((*statement.body, *statement.otherwise)) if isinstance(statement, If) else 1
    return total


def operands(item: Statement | Operand) -> Iterator[Operand]:
    """The expressions, addresses and names in one statement, without its body."""
    match item:
        case Expr() | Name():
            yield item
        case Address(_, offset):
            yield from (item, offset)
        case Call(_, args):
            yield from (operand for arg in args for operand in operands(arg))
        case Store(place, value):
            yield from (*operands(place), *operands(value))
        case Let(_, expr) | Assign(_, expr) | If(expr):
            yield expr
        case For():
            yield from (item.start, item.stop, item.step)
        case Declare(_, at) if at:
            yield from operands(at)


def arrays_in(block: Iterable[Statement]) -> set[str]:
    """The arrays and tensor maps that some statements name, with their bodies."""
    found: set[str] = set()
    for operand in (operand for statement in statements(block) for operand in operands(statement)):
        if isinstance(operand, Expr):
            found |= operand.tensors
        elif isinstance(operand, Address | Name):
            found.add(operand.array if isinstance(operand, Address) else operand.text)
    return found


def with_expressions(statement: Statement, change: Callable[[Expr], Expr]) -> Statement:
    """Applies `change` to each expression of one statement, without its body."""

    def changed(item: Any) -> Any:
        match item:
            case Expr():
                return change(item)
            case Address(array, offset):
                return Address(array, change(offset))
            case Call(_, args):
                return replace(item, args=tuple(map(changed, args)))
        return item

    if isinstance(statement, Call):
        return replace(statement, args=tuple(map(changed, statement.args)))
    return replace(statement, **{name: changed(value) for name, value in vars(statement).items()})


def transform(block: Iterable[Statement], rule: Callable[[Statement], Iterable[Statement]]) -> Block:
    """Replaces each statement by any number of statements, inner ones first."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, If):
            statement = If(statement.condition, transform(statement.body, rule), transform(statement.otherwise, rule))
        elif isinstance(statement, For):
            statement = replace(statement, body=transform(statement.body, rule))
        result += rule(statement)
    return tuple(result)


def with_arrays_renamed(block: Block, names: Mapping[str, str]) -> Block:
    def changed(item: Any) -> Any:
        match item:
            case Expr():
                return replace_reads(
                    item, lambda read: Read(names.get(read.tensor, read.tensor), read.args, read.dtype)
                )
            case Array(name):
                return replace(item, name=names.get(name, name))
            case Address(array, offset):
                return Address(names.get(array, array), changed(offset))
            case Name(text):
                return Name(names.get(text, text))
            case tuple():
                return tuple(map(changed, item))
            case Declare() | Let() | Assign() | Store() | For() | If() | Call():
                return replace(item, **{field: changed(value) for field, value in vars(item).items()})
        return item

    return tuple(map(changed, block)) if names else block
