"""The syntax tree of algorithms: what was written, before names are resolved."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nautilus.errors import ArgumentError, ProgramError, Span, suggest
from nautilus.lang.ir.algorithm import updates_among
from nautilus.lang.syntax.schedule_ast import ScheduleBlock


@dataclass(frozen=True)
class NumberLiteral:
    value: int | float
    span: Span


@dataclass(frozen=True)
class Identifier:
    text: str
    span: Span


@dataclass(frozen=True)
class Element:
    """A read of a tensor: `X[i, j]`."""

    tensor: Identifier
    subscripts: tuple["Node", ...]
    span: Span


@dataclass(frozen=True)
class FunctionCall:
    function: Identifier
    args: tuple["Node", ...]
    keywords: tuple[tuple[Identifier, "Node"], ...]
    span: Span


@dataclass(frozen=True)
class Index:
    """The declaration of an index: `k`, `k < hi` or `k in lo..hi`."""

    name: Identifier
    lo: "Node | None" = None
    hi: "Node | None" = None


@dataclass(frozen=True)
class ReductionCall:
    """A reduction: `kind(body for indices if where)`, and for a sort, `[rank]`."""

    kind: Identifier
    body: "Node"
    indices: tuple[Index, ...]
    where: "Node | None"
    rank: "Node | None"
    span: Span


@dataclass(frozen=True)
class Unary:
    operator: Identifier
    operand: "Node"
    span: Span


@dataclass(frozen=True)
class Chain:
    """Operands with operators of one precedence between them: `a - b + c`, `a < b <= c`, `a ** b`."""

    operands: tuple["Node", ...]
    operators: tuple[Identifier, ...]
    span: Span


@dataclass(frozen=True)
class Conditional:
    """A conditional expression: `then if condition else otherwise`."""

    then: "Node"
    condition: "Node"
    otherwise: "Node"
    span: Span


@dataclass(frozen=True)
class TableLiteral:
    """A list of constants, which is the whole right side of a statement: `[-1.0, 0.5]`."""

    entries: tuple["Node", ...]
    span: Span


Node = NumberLiteral | Identifier | Element | FunctionCall | ReductionCall | Unary | Chain | Conditional | TableLiteral


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Element(_, parts) | Chain(parts) | TableLiteral(parts):
            return parts
        case FunctionCall(_, args, keywords):
            return (*args, *(value for _, value in keywords))
        case ReductionCall(_, body, indices, where, rank):
            bounds = [bound for index in indices for bound in (index.lo, index.hi)]
            return tuple(part for part in (body, *bounds, where, rank) if part is not None)
        case Unary(_, operand):
            return (operand,)
        case Conditional(then, condition, otherwise):
            return then, condition, otherwise
    return ()


def walk(*roots: Node) -> Iterator[Node]:
    """Yields every node, in source order."""
    stack = list(reversed(roots))
    while stack:
        node = stack.pop()
        yield node
        stack.extend(reversed(children(node)))


@dataclass(frozen=True)
class Param:
    """A parameter or an output.

    It is a tensor if it has a shape, and else a `const` or a scalar. A helper's parameters have no type.
    """

    name: Identifier
    type: Identifier | None
    shape: tuple[Node, ...] | None
    default: Node | None

    @property
    def is_const(self) -> bool:
        return self.type is not None and self.type.text == "const"


@dataclass(frozen=True)
class Statement:
    """One line of a def: `Y[i, j] = value`, or without axes, `A, B = call(...)`, a table or `name = value`."""

    targets: tuple[Identifier, ...]
    axes: tuple[Index, ...] | None
    value: Node
    subscripts: tuple[Node, ...] | None = None  # on the left of an update, whose axes are the indices that they use
    message: str | None = None  # of an `assert`, whose one target is a name that no text can spell


@dataclass(frozen=True, eq=False)
class Helper:
    """A function of scalars, which is expanded wherever it is called."""

    name: str
    params: tuple[Param, ...]
    body: Node
    span: Span


@dataclass(frozen=True, eq=False)
class Definition:
    """A def on tensors: a kernel, or a part that other defs call."""

    name: str
    params: tuple[Param, ...]
    outputs: tuple[Param, ...]
    statements: tuple[Statement, ...]
    span: Span
    sizes: tuple[str, ...]  # the new names in its shapes, in order
    type_variables: tuple[str, ...]

    @property
    def inputs(self) -> tuple[Param, ...]:
        return tuple(param for param in self.params if param.shape is not None)

    @property
    def updates(self) -> dict[str, str]:
        """For each output that is an update, the input that it is written over."""
        return updates_among(param.name.text for param in self.outputs)

    @property
    def consts(self) -> tuple[Param, ...]:
        return tuple(param for param in self.params if param.shape is None and param.is_const)

    @property
    def scalars(self) -> tuple[Param, ...]:
        return tuple(param for param in self.params if param.shape is None and not param.is_const)


@dataclass(frozen=True, eq=False)
class Program:
    """A parsed file whose names have been checked."""

    definitions: tuple[Definition, ...]
    helpers: tuple[Helper, ...]
    schedules: tuple[ScheduleBlock, ...]
    text: str = field(repr=False)
    file: str

    def definition(self, name: str | None = None) -> Definition:
        """Returns the def of that name; by default, the one that no other calls."""
        known = {definition.name: definition for definition in self.definitions}
        if not known:
            hint = "a kernel looks like: def double(X: f32[N]) -> Y: f32[N] { Y[i] = 2 * X[i] }"
            raise ProgramError(f"{self.file} defines no kernel", hint=hint)
        if name is None:
            values = (statement.value for definition in self.definitions for statement in definition.statements)
            called = {value.function.text for value in values if isinstance(value, FunctionCall)}
            roots = [candidate for candidate in known if candidate not in called]
            if len(roots) > 1:
                raise ArgumentError(f"{self.file} has {len(roots)} kernels: name one", hint=suggest("", roots))
            name = roots[0]
        if name not in known:
            raise ArgumentError(f"{self.file} has no kernel {name}", hint=suggest(name, known))
        return known[name]
