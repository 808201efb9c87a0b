"""Turns the syntax of one statement into typed expressions: helpers are expanded, and reductions become stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from nautilus.errors import ProgramError, Span
from nautilus.lang.arith.overflow import Policy, Wrapping
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.algorithm import SEARCHES, Range, Reduction
from nautilus.lang.ir.builtins import (
    COMPARISONS,
    CONSTANTS,
    FOLDING_GUARDS,
    GUARDS,
    RANDOM_FUNCTIONS,
    REDUCTIONS,
    TYPES,
)
from nautilus.lang.ir.dtypes import BOOL, F32, I64, U64, DType
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Op, Read, Var, as_int, maximum, minimum, nodes
from nautilus.lang.ir.limits import MAX_NESTING
from nautilus.lang.sema import operators
from nautilus.lang.sema.bits import bitcast
from nautilus.lang.sema.drafts import Draft, Drafts, check_size
from nautilus.lang.sema.extents import Extent, IndexVariable, InputSubscript, TensorSymbol
from nautilus.lang.sema.folds import folded
from nautilus.lang.sema.guards import padded
from nautilus.lang.sema.operators import balanced
from nautilus.lang.sema.ranks import count_of, length_of, rank_read
from nautilus.lang.sema.types import (
    Value,
    cast,
    literal,
    numeric,
    own_type,
    promote,
    real,
    settled,
    unify,
    weak_element,
)
from nautilus.lang.sema.usage import match_arguments, random_hint
from nautilus.lang.syntax.ast import (
    Chain,
    Conditional,
    Element,
    FunctionCall,
    Helper,
    Identifier,
    Index,
    Node,
    NumberLiteral,
    ReductionCall,
    TableLiteral,
    Unary,
)

_GUARDING_OPERANDS = 8  # in a chain of `and` or `or`, so many operands before a read can guard it

Environment = Mapping[str, Value | IndexVariable | TensorSymbol | DType]


@dataclass(frozen=True)
class Reduced:
    """A reduction, ready to be a stage."""

    term: Expr
    reduction: Reduction
    dtype: DType  # of the result
    term_dtype: DType  # the same, but before a sum or a product of integers is widened
    weak_term: Value | None  # the term, if the result is weak


def in_f64(weak: Value | None) -> Expr | None:
    """Returns the body that a weak f32 stage has for readers in f64; None for any other stage."""
    return weak.expr if weak and own_type(weak) == F32 else None


class Elaborator:
    """Types the expressions of one statement. `owner` is its stage, after which lifted reductions are named."""

    def __init__(self, drafts: Drafts, owner: str = "") -> None:
        self.accesses: list[InputSubscript] = []
        self.places: dict[Expr, Span] = {}
        self._drafts, self._owner = drafts, owner
        self._loops: list[IndexVariable] = []
        self._depth = 0

    def open(self, name: Identifier) -> IndexVariable:
        """Declares an index. One of a called def or a helper is renamed if its caller already has that name."""
        text = name.text
        while text in self._drafts.variables or any(loop.var.name == text for loop in self._loops):
            text += "_"
        self._loops.append(IndexVariable(name, Var(text)))
        return self._loops[-1]

    def value(self, node: Node, scope: Environment) -> Value:
        """Returns the typed value of an expression."""
        self._drafts.step(node.span)
        self._depth += 1
        if self._depth > MAX_NESTING:
            message = f"with its helpers expanded, this is nested deeper than the limit of {MAX_NESTING} levels"
            raise ProgramError(message, node.span)
        match node:
            case NumberLiteral(number):
                result = literal(number)
            case Identifier():
                result = self._name(node, scope)
            case Element():
                table = scope[node.tensor.text]
                assert isinstance(table, TensorSymbol)
                result = self._element(table, self._read(node, scope, guarded=False))
            case Unary(symbol, operand):
                result = operators.unary(symbol.text, self.value(operand, scope), symbol.span)
            case Chain():
                result = self._chain(node, scope)
            case Conditional():
                result = self._conditional(node, scope)
            case FunctionCall():
                result = self._call(node, scope)
            case ReductionCall():
                result = self._nested_reduction(node, scope)
        self._depth -= 1
        return result

    def _element(self, table: TensorSymbol, read: Read) -> Value:
        """Returns the value of an unguarded read. That of a table at a constant subscript is its entry.

        Before sizes are known, a subscript in sizes alone may yet be a constant, so the value does not count as data.
        """
        if not table.entries:
            return table.constant or table.value(read)
        (subscript,), first, drafts = read.args, table.entries[0], self._drafts
        if (at := as_int(subscript)) is not None and 0 <= at < len(table.entries):
            entry = table.entries[at]
        elif (
            at is None and not (drafts.sizes_known or drafts.is_data(subscript)) and subscript.free <= drafts.variables
        ):
            entry = Value(Op("lookup", (subscript, *(x.expr for x in table.entries)), first.dtype), first.weak)
        else:
            return table.value(read)
        return Value(cast(entry, table.seen_as)) if table.seen_as else entry

    def entries(self, table: TableLiteral, scope: Environment) -> tuple[Value, ...]:
        """Returns the entries of a table, in the type that they have in common."""
        values = [self.value(entry, scope) for entry in table.entries]
        for entry, value in zip(table.entries, values, strict=True):
            if self._drafts.is_data(value.expr) or (self._drafts.sizes_known and not isinstance(value.expr, Const)):
                hint = "use numbers, consts and sizes that are not dynamic, or pass the table as an input"
                raise ProgramError("an entry of a table must be known at compile time", entry.span, hint)
        exprs, dtype, weak = unify(values, table.span)
        return tuple(Value(operators.labelled(expr, dtype), weak) for expr in exprs)

    def _nested_reduction(self, node: ReductionCall, scope: Environment) -> Value:
        if not self._owner:
            raise ProgramError("a shape or a default cannot hold a reduction", node.span)
        name = self._drafts.fresh(f"{self._owner}_{node.kind.text}")
        return self.lift(name, self.reduction(node, scope), node.span)

    def integer(self, node: Node, scope: Environment, what: str) -> Expr:
        """Returns the value of an expression that must be an integer, as an i64. `what` names it in errors."""
        value = self.value(node, scope)
        if not value.dtype.is_integer:
            hint = "divide with //, or cast with i64(...)" if value.dtype.is_float else "cast it with i64(...)"
            raise ProgramError(f"{what} must be an integer, but this is {own_type(value)}", node.span, hint)
        if not value.expr.args and value.dtype == I64:
            return value.expr
        check_size([value.expr], what, node.span)
        return cast(value, I64) if value.dtype == U64 else promote(value.expr, I64)

    def size(self, node: Node, scope: Environment, what: str) -> Expr:
        """Returns the value of an extent or a const, in canonical form."""
        expr = self.integer(node, scope, what)
        return simplify(Wrapping(expr.free, {}).mark(expr, Policy.TRUST)) if expr.args else expr

    def _name(self, name: Identifier, scope: Environment) -> Value:
        match scope.get(name.text):
            case IndexVariable(_, var):
                return Value(var, weak=True)
            case TensorSymbol(tensor, dtype) as table:
                return table.value(Read(tensor, (), dtype))
            case Value() as value:
                return value
        return literal(CONSTANTS[name.text])

    def _read(self, node: Element, scope: Environment, guarded: bool) -> Read:
        table = scope[node.tensor.text]
        assert isinstance(table, TensorSymbol)
        subscripts = []
        for axis, subscript in enumerate(node.subscripts):
            meaning = scope.get(subscript.text) if isinstance(subscript, Identifier) else None
            loop = meaning if isinstance(meaning, IndexVariable) else None
            if loop:
                loop.stands_on(table.axes[axis], guarded)
            if table.is_input:
                self.accesses.append(InputSubscript(table, axis, loop, guarded, node.span))
            subscripts.append(loop.var if loop else self.integer(subscript, scope, "a subscript"))
        read = Read(table.name, tuple(subscripts), table.dtype)
        if not guarded:
            self.places.setdefault(read, node.span)
        return read

    def _tested(self, accesses: Sequence[InputSubscript], condition: Expr) -> None:
        """Marks the accesses at an index that the condition tests as guarded."""
        tested = set(nodes(condition, enter=lambda node: not isinstance(node, Read))) if accesses else set()
        for access in accesses:
            access.guarded |= access.loop is not None and access.loop.var in tested

    def _chain(self, node: Chain, scope: Environment) -> Value:
        symbols, values = node.operators, []
        for operand in node.operands:
            start = len(self.accesses)
            values.append(self.value(operand, scope))
            if symbols[0].text in ("and", "or"):
                for earlier in values[-1 - _GUARDING_OPERANDS : -1]:
                    self._tested(self.accesses[start:], earlier.expr)
        if symbols[0].text in COMPARISONS:
            pairs = zip(symbols, values, values[1:], strict=False)
            values = [operators.binary(symbol.text, a, b, symbol.span) for symbol, a, b in pairs]
            symbols = tuple(Identifier("and", symbol.span) for symbol in symbols[1:])
        return balanced(values, symbols)

    def _conditional(self, node: Conditional, scope: Environment) -> Value:
        start = len(self.accesses)
        then = self.value(node.then, scope)
        middle = len(self.accesses)
        condition = operators.truth(self.value(node.condition, scope))
        end = len(self.accesses)
        otherwise = self.value(node.otherwise, scope)
        self._tested(self.accesses[start:middle] + self.accesses[end:], condition)
        return operators.choose(condition, then, otherwise, node.span)

    def _call(self, call: FunctionCall, scope: Environment) -> Value:
        name = call.function.text
        bound, helper = scope.get(name), self._drafts.functions.get(name)
        if bound is None and isinstance(helper, Helper):
            given = {key: self.value(argument, scope) for key, argument in match_arguments(call, helper).items()}
            defaults = {p.name.text: p.default for p in helper.params if p.default and p.name.text not in given}
            return self.value(helper.body, given | {key: self.value(node, {}) for key, node in defaults.items()})
        if name in GUARDS + FOLDING_GUARDS:
            return self._guard(call, scope)
        if name == "bitcast":
            return self._bitcast(call, scope)
        values = [self.value(argument, scope) for argument in call.args]
        for argument, value in zip(call.args, values, strict=True):
            if name in RANDOM_FUNCTIONS and not value.dtype.is_integer:
                message = f"{name} takes integers, but this is {own_type(value)}"
                raise ProgramError(message, argument.span, random_hint(name))
        dtype = bound if isinstance(bound, DType) else TYPES.get(name)
        return Value(cast(values[0], dtype)) if dtype else operators.function(name, values, call.function.span)

    def _bitcast(self, call: FunctionCall, scope: Environment) -> Value:
        operand, name = call.args
        assert isinstance(name, Identifier)
        dtype = scope.get(name.text) or TYPES[name.text]
        assert isinstance(dtype, DType)
        return bitcast(self.value(operand, scope), dtype, call.span, self._drafts.types_known)

    def _guard(self, call: FunctionCall, scope: Environment) -> Value:
        element = call.args[0]
        assert isinstance(element, Element)
        read, table = self._read(element, scope, guarded=True), scope[element.tensor.text]
        assert isinstance(table, TensorSymbol)
        shape = self._drafts.shapes[table.name] = self._drafts.shape_of(table, element.span)
        if call.function.text in FOLDING_GUARDS:
            read = folded(read, shape, call.function.text)
        self.places.setdefault(read, element.span)
        if call.function.text != "pad":
            return table.value(Op("edge", (read,), read.dtype))
        return padded(read, table, shape, self.value(call.args[1], scope), call.span)

    def reduction(self, node: ReductionCall, scope: Environment, meets: DType | None = None) -> Reduced:
        """Types a reduction and finds the ranges of its indices. `meets` is the type of the output that it defines."""
        loops = [self.open(index.name) for index in node.indices]
        inner = {**scope, **{loop.name.text: loop for loop in loops}}
        kind, start = REDUCTIONS[node.kind.text], len(self.accesses)
        term = self.value(node.body, inner)
        accesses = self.accesses[start:]
        written = [self._bounds(index, inner) for index in node.indices]
        where = operators.truth(self.value(node.where, inner)) if node.where else TRUE
        self._tested(accesses, where)
        del self._loops[-len(loops) :]
        if kind in ("any", "all"):
            term = Value(operators.truth(term))
        elif kind == "mean":
            term = real(term)
        elif term.dtype == BOOL and kind in ("min", "max"):
            kind = "all" if kind == "min" else "any"
        elif term.dtype == BOOL or kind in ("sum", "prod"):
            term = numeric(term)
        body = settled(term, meets)
        ranges = tuple(self._range(loop, *bounds) for loop, bounds in zip(loops, written, strict=True))
        reduction = Reduction(kind, ranges, where, rank=self._rank(node.rank, ranges, scope) if node.rank else ZERO)
        dtype = own = I64 if kind in SEARCHES else body.dtype
        if kind in ("min", "max", "sort") and dtype.is_integer and not self._drafts.is_stored(body):
            # The reduction starts from the limit of the term's type, and a carried value can lie beyond a narrow one.
            body = operators.labelled(body, dtype.carrier)
        elif kind in ("sum", "prod") and dtype.is_integer and dtype != U64:
            body, dtype = promote(body, I64), I64
        reads_data = any(expr.tensors - self._drafts.weak for expr in (body, *reduction.expressions))
        is_weak = term.weak and dtype.is_float and not meets and not reads_data
        is_weak |= self._drafts.is_guessing and term.weak and not meets and kind not in SEARCHES
        return Reduced(body, reduction, dtype, own, term if is_weak else None)

    def _rank(self, node: Node, ranges: Sequence[Range], scope: Environment) -> Expr:
        """Returns the rank of a sort. An index that stands alone there gets the number of terms as an extent."""
        meaning = scope.get(node.text) if isinstance(node, Identifier) else None
        lengths = [simplify(length_of(loop)) for loop in ranges]
        indices = {*(loop.var.name for loop in self._loops), *(loop.name for loop in ranges)}
        is_fixed = all(length.free.isdisjoint(indices) and not self._drafts.is_data(length) for length in lengths)
        if isinstance(meaning, IndexVariable) and is_fixed:
            meaning.stands_on([Extent(count_of(lengths), "the sort", is_rank=True)], guarded=False)
        rank = self.integer(node, scope, "a rank")
        self.places.setdefault(rank_read(rank), node.span)
        return rank

    def _bounds(self, index: Index, scope: Environment) -> tuple[Expr, Expr | None]:
        lo = self.integer(index.lo, scope, "a bound") if index.lo else ZERO
        return lo, self.integer(index.hi, scope, "a bound") if index.hi else None

    def _range(self, loop: IndexVariable, lo: Expr, hi: Expr | None) -> Range:
        """Returns an index's range.

        It has the extent of its axes if no end is written, and ends from data are clipped.
        """
        if hi is None:
            hint = f"give it a bound: for {loop.name.text} < n"
            hi = self._drafts.length(loop.extents, loop.name.text, loop.name.span, hint)
        elif lengths := [extent.length for extent in loop.unguarded]:
            lo = maximum(lo, 0) if self._drafts.is_data(lo) else lo
            hi = reduce(minimum, lengths, hi) if self._drafts.is_data(hi) else hi
        return Range(loop.var.name, lo, hi)

    def lift(self, name: str, found: Reduced, span: Span) -> Value:
        """Makes a reduction a stage, over the enclosing indices that it uses, and reads it."""
        used = found.term.free.union(*(expr.free for expr in found.reduction.expressions))
        axes = tuple(loop.var for loop in self._loops if loop.var.name in used)
        names = tuple(axis.name for axis in axes)
        draft = Draft(name, names, found.dtype, found.term, found.reduction, span, self.places, host=self._owner)
        self._drafts.add(replace(draft, in_f64=in_f64(found.weak_term)), is_weak=bool(found.weak_term))
        read = Read(name, axes, found.dtype)
        self.places[read] = span
        return weak_element(read) if found.weak_term else Value(read)
