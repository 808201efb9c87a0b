"""Turns the statements of a def into drafts of stages. Calls of other defs are expanded in place."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nautilus.errors import ProgramError
from nautilus.lang.ir.algorithm import Reduction, updated_by
from nautilus.lang.ir.dtypes import I64, DType
from nautilus.lang.ir.expr import Const, Expr, Op, Var, as_int
from nautilus.lang.ir.limits import MAX_CALL_DEPTH, MAX_EXTENT
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.drafts import Draft, Drafts
from nautilus.lang.sema.elaborate import Elaborator, Environment, in_f64
from nautilus.lang.sema.extents import Extent, IndexVariable, TensorSymbol, agreed, check_no_shrinking, declared, differ
from nautilus.lang.sema.fixpoint import Symbols, settled_symbols
from nautilus.lang.sema.patches import PatchDraft, draft_patch
from nautilus.lang.sema.signature import Mismatch, Signature
from nautilus.lang.sema.statement_order import in_reading_order, statement_groups
from nautilus.lang.sema.types import Value, cast, fits_32_bits, own_type, settled, weakened
from nautilus.lang.sema.usage import match_arguments
from nautilus.lang.syntax.ast import (
    Definition,
    FunctionCall,
    Identifier,
    Index,
    Node,
    Param,
    ReductionCall,
    Statement,
    TableLiteral,
    walk,
)

Output = tuple[DType, tuple[Expr, ...]]


def scalar_argument(value: Value, dtype: DType, param: Param, place: Node) -> Expr:
    """Converts a value to the type of the scalar parameter that it is passed to."""
    if value.dtype.is_float and not dtype.is_float:
        raise ProgramError(f"{param.name.text} is {dtype}, but is given {own_type(value)}", place.span)
    expr = settled(value, dtype)
    return expr if expr.dtype == dtype == dtype.carrier else cast(value, dtype)


class Expansion:
    """Expands one def for given arguments. `names` gives each of its stages a name in the kernel."""

    def __init__(
        self,
        drafts: Drafts,
        definition: Definition,
        scope: Environment,
        outputs: Mapping[str, Output],
        names: Mapping[str, str],
        depth: int = 0,
    ) -> None:
        self.scope = dict(scope)
        self.patches: list[PatchDraft] = []  # those that the kernel itself writes over its inputs
        self._drafts, self._definition, self._outputs = drafts, definition, outputs
        self._names, self._depth = names, depth

    def run(self) -> None:
        """Adds the def's stages to the drafts, and its names to `scope`."""
        for group in statement_groups(self._definition):
            if group.is_cycle:
                self._cycle(group.statements)
            else:
                self._statement(group.statements[0])

    def _statement(self, statement: Statement) -> None:
        value, target = statement.value, statement.targets[0].text
        if isinstance(value, FunctionCall) and (callee := self._callee(statement)):
            self._call(statement, value, callee)
        elif isinstance(value, TableLiteral):
            self._table_stage(statement.targets[0], value)
        elif self._is_value(statement):
            self.scope[target] = Elaborator(self._drafts, self._names[target]).value(value, self.scope)
        elif self._is_patch(statement):
            self._patch(statement)
        else:
            self._stage(statement)
        if statement.message is not None:
            self._drafts.assertions[self._names[target]] = statement.message

    def _callee(self, statement: Statement) -> Definition | None:
        value = statement.value
        callee = self._drafts.functions.get(value.function.text) if isinstance(value, FunctionCall) else None
        return callee if isinstance(callee, Definition) and callee.name not in self.scope else None

    def _is_value(self, statement: Statement) -> bool:
        """Whether it only names a value, which then stands wherever the name does."""
        is_output = statement.targets[0].text in self._outputs
        return statement.axes is None and not is_output and not self._reduces(statement)

    def _cycle(self, statements: Sequence[Statement]) -> None:
        """Adds stages that read each other, each bounded by its extents."""
        for statement in statements:
            self._check_may_recur(statement)
        values = in_reading_order([statement for statement in statements if self._is_value(statement)])
        stages = {x.targets[0].text: x for x in statements if not self._is_value(x)}

        def trial(symbols: Symbols, is_guessing: bool) -> Symbols:
            drafts = self._drafts.trial()
            drafts.is_guessing = is_guessing
            other = Expansion(drafts, self._definition, self.scope, self._outputs, self._names, self._depth)
            other._assume(symbols, values)
            for statement in stages.values():
                other._stage(statement)
            return _with_namesakes({text: other._table(x.targets[0]) for text, x in stages.items()}, stages)

        start = {text: self._first_guess(statement) for text, statement in stages.items()}
        symbols = settled_symbols(trial, start, self._outputs, statements[0].targets[0].span)
        shapes = {text: self._drafts.shape_of(symbols[text], x.targets[0].span) for text, x in stages.items()}
        self._assume({text: replace(x, axes=declared(x.name, shapes[text])) for text, x in symbols.items()}, values)
        for text, statement in stages.items():
            self._stage(statement, shapes[text])
            self._drafts.shapes[self._names[text]] = shapes[text]
            self._drafts.recurrent.add(self._names[text])

    def _check_may_recur(self, statement: Statement) -> None:
        target = statement.targets[0]
        if callee := self._callee(statement):
            message = f"this call of {callee.name} reads its own result, and a call cannot be part of a recurrence"
            hint = f"write the stages of {callee.name} here, or move the whole recurrence into one def"
            raise ProgramError(message, target.span, hint)
        if isinstance(statement.value, TableLiteral):
            raise ProgramError(f"the entries of the table {target.text} depend on the table", target.span)
        if self._is_patch(statement):
            message = f"{target.text} reads itself, which an update with subscripts on the left cannot"
            raise ProgramError(message, target.span, f"the old value is {updated_by(target.text)}")

    def _first_guess(self, statement: Statement) -> TensorSymbol:
        """Returns what is known of a stage of a cycle before its right side is looked at."""
        text = statement.targets[0].text
        if text in self._outputs:
            dtype, shape = self._outputs[text]
            return TensorSymbol(self._names[text], dtype, declared(self._names[text], shape))
        return TensorSymbol(self._names[text], I64, ((),) * len(statement.axes or ()))

    def _assume(self, symbols: Symbols, values: Sequence[Statement]) -> None:
        """Puts the stages of a cycle in scope ahead of their definitions, and then the named values of the cycle."""
        self.scope |= symbols
        self._drafts.weak.update(symbol.name for symbol in symbols.values() if symbol.weak)
        self._drafts.stored.update(symbol.name for text, symbol in symbols.items() if text in self._outputs)
        for statement in values:
            self._statement(statement)

    @staticmethod
    def _reduces(statement: Statement) -> bool:
        return any(isinstance(node, ReductionCall) for node in walk(statement.value))

    def _stage(self, statement: Statement, inferred: tuple[Expr, ...] | None = None) -> None:
        """Adds a stage. One of a cycle is bounded by the shape that was `inferred` for it."""
        target, node, indices = statement.targets[0], statement.value, statement.axes or ()
        name, known = self._names[target.text], self._drafts.sizes_known
        elaborator = Elaborator(self._drafts, name)
        loops = [elaborator.open(index.name) for index in indices]
        scope = {**self.scope, **{loop.name.text: loop for loop in loops}}
        dtype, shape = self._outputs.get(target.text, (None, inferred or (None,) * len(loops)))
        bounds = tuple(self._bound(index, length, elaborator) for index, length in zip(indices, shape, strict=True))
        body, reduction, own, weak = self._right_side(name, node, dtype, scope, elaborator)
        if dtype:
            free = {loop: n for loop, index, n in zip(loops, indices, bounds, strict=True) if n and not index.hi}
            check_no_shrinking(target.text, free, elaborator.accesses, known)
        axes, places = tuple(loop.var.name for loop in loops), elaborator.places
        draft = Draft(name, axes, dtype or own, body, reduction, target.span, places, bounds, bool(dtype))
        self._drafts.add(replace(draft, in_f64=in_f64(weak)), is_weak=bool(weak))
        extents = tuple(_extents(name, axis, *pair) for axis, pair in enumerate(zip(loops, bounds, strict=True)))
        is_integer_sum = reduction is not None and reduction.kind in ("sum", "prod") and not dtype and own == I64
        self.scope[target.text] = TensorSymbol(
            name,
            dtype or own,
            extents,
            weak=bool(weak),
            adapts=bool(weak) or is_integer_sum,
            constant=weak if weak and not fits_32_bits(weak) else None,
        )
        self._drafts.lengths[name] = tuple(found[0].length if found else None for found in extents)

    def _table_stage(self, target: Identifier, table: TableLiteral) -> None:
        drafts, name = self._drafts, self._names[target.text]
        elaborator = Elaborator(drafts, name)
        entries, index = elaborator.entries(table, self.scope), elaborator.open(Identifier("i", target.span)).var
        first, shape = entries[0], (Const(len(entries)),)
        value = Value(Op("lookup", (index, *(entry.expr for entry in entries)), first.dtype), first.weak)
        dtype, (length,) = self._outputs.get(target.text, (None, shape))
        if differ(length, shape[0], drafts.sizes_known):
            message = f"{target.text} is declared with {print_expr(length)} elements, but this table has {len(entries)}"
            raise ProgramError(message, table.span)
        body, weak = cast(value, dtype) if dtype else settled(value), value if value.weak and not dtype else None
        draft = Draft(name, (index.name,), body.dtype, body, None, target.span, {}, shape, bool(dtype))
        drafts.add(replace(draft, in_f64=in_f64(weak)), is_weak=bool(weak))
        drafts.lengths[name] = shape
        symbol = TensorSymbol(name, body.dtype, declared(name, shape), weak=bool(weak), adapts=bool(weak))
        self.scope[target.text] = symbol if dtype else replace(symbol, entries=entries)
        if not dtype:
            drafts.tables.add(name)

    def _right_side(
        self, name: str, node: Node, dtype: DType | None, scope: Environment, elaborator: Elaborator
    ) -> tuple[Expr, Reduction | None, DType, Value | None]:
        """Returns a stage's body, its reduction, its own type, and its value if that is weak. `dtype` is declared."""
        if isinstance(node, ReductionCall):
            found = elaborator.reduction(node, scope, dtype)
            if dtype and dtype.carrier != found.term_dtype.carrier:
                lifted = elaborator.lift(self._drafts.fresh(f"{name}_{node.kind.text}"), found, node.span)
                return cast(lifted, dtype), None, found.dtype, found.weak_term
            return found.term, found.reduction, found.dtype, found.weak_term
        value = elaborator.value(node, scope)
        body = settled(value, dtype)
        body = cast(value, dtype) if dtype and dtype.carrier != body.dtype.carrier else body
        return body, None, body.dtype, value if value.weak and not dtype else None

    def _is_patch(self, statement: Statement) -> bool:
        """Whether it is an update whose left side may name only some of the elements."""
        if statement.subscripts is None or statement.axes is None:
            return False
        alone = [node.text if isinstance(node, Identifier) else None for node in statement.subscripts]
        if alone != [index.name.text for index in statement.axes]:
            return True
        lengths = zip(statement.axes, self._outputs[statement.targets[0].text][1], strict=True)
        return any(x.hi and differ(self._bound(x, None, Elaborator(self._drafts)) or n, n, True) for x, n in lengths)

    def _patch(self, statement: Statement) -> None:
        drafts, target, left = self._drafts, statement.targets[0], statement.subscripts or ()
        name, (dtype, shape) = self._names[target.text], self._outputs[target.text]
        old = self._table(Identifier(self._definition.updates[target.text], target.span))
        is_in_place = updated_by(name) == old.name
        values, whole = (name, drafts.fresh(f"{name}_whole")) if is_in_place else (drafts.fresh(f"{name}_new"), name)
        elaborator = Elaborator(drafts, values)
        loops = {elaborator.open(index.name): index for index in statement.axes or ()}
        scope = {**self.scope, **{loop.name.text: loop for loop in loops}}
        subscripts = [elaborator.integer(node, scope, "a subscript") for node in left]
        subscripts = [drafts.looked_through(subscript, kept=drafts.tables) for subscript in subscripts]
        body, reduction, _, _ = self._right_side(values, statement.value, dtype, scope, elaborator)
        alone = {node.text: n for node, n in reversed([*zip(left, shape, strict=True)]) if isinstance(node, Identifier)}
        free = {loop: alone[loop.name.text] for loop, x in loops.items() if loop.name.text in alone and not x.hi}
        check_no_shrinking(target.text, free, elaborator.accesses, drafts.sizes_known)
        hint = "an index on the left stands alone there, or as a subscript of some read"
        bounds = tuple(
            self._bound(index, None, elaborator)
            or free.get(loop)
            or agreed(loop.extents, loop.name.text, loop.name.span, hint, drafts.sizes_known)
            for loop, index in loops.items()
        )
        axes = tuple(loop.var.name for loop in loops)
        draft = Draft(values, axes, dtype, body, reduction, target.span, elaborator.places, bounds, rounded=True)
        drafts.add(draft)
        patch = draft_patch(drafts, draft, subscripts, old, shape, whole)
        if is_in_place:
            self.patches.append(patch)
        self.scope[target.text], drafts.lengths[whole] = TensorSymbol(whole, dtype, declared(name, shape)), shape

    def _bound(self, index: Index, length: Expr | None, elaborator: Elaborator) -> Expr | None:
        """Returns the extent of a stage's axis: its written bound, which must agree with a declared `length`."""
        if index.hi is None:
            return length
        bound = elaborator.size(index.hi, self.scope, "a bound")
        if self._drafts.is_data(bound):
            raise ProgramError("the bound of a stage cannot depend on data", index.hi.span, "use sizes and consts")
        if length is not None and differ(bound, length, self._drafts.sizes_known):
            message = f"{index.name.text} is bounded by {print_expr(bound)}, but this axis of the output"
            raise ProgramError(f"{message} is declared as {print_expr(length)}", index.hi.span)
        if not 0 <= (as_int(bound) or 0) <= MAX_EXTENT:
            raise ProgramError(f"this bound is {bound}, but must be from 0 to 2**48", index.hi.span)
        return bound if length is None else length

    def _call(self, statement: Statement, call: FunctionCall, callee: Definition) -> None:
        if self._depth == MAX_CALL_DEPTH:
            raise ProgramError(f"calls are nested deeper than the limit of {MAX_CALL_DEPTH}", call.span)
        self._drafts.step(call.span)
        try:
            scope, outputs = self._arguments(call, callee, self._names[statement.targets[0].text])
        except Mismatch as error:
            span = match_arguments(call, callee).get(error.param, call).span
            raise ProgramError(f"in this call of {callee.name}, {error.message}", span, error.hint) from None
        names = {o.name.text: self._names[t.text] for o, t in zip(callee.outputs, statement.targets, strict=True)}
        prefix = self._names[statement.targets[0].text]
        inner = (target.text for other in callee.statements for target in other.targets)
        names |= {text: self._drafts.fresh(f"{prefix}_{text}") for text in inner if text not in names}
        expansion = Expansion(self._drafts, callee, scope, outputs, names, self._depth + 1)
        expansion.run()
        self.patches += expansion.patches
        for output, target in zip(outputs, statement.targets, strict=True):
            self.scope[target.text] = expansion.scope[output]
            if target.text in self._outputs:
                self._check_result(target, callee.name, outputs[output], self._outputs[target.text])

    def _arguments(self, call: FunctionCall, callee: Definition, owner: str) -> tuple[Environment, dict[str, Output]]:
        """Binds a call's arguments. Returns the callee's scope, and the type and shape of each of its outputs."""
        given, elaborator = match_arguments(call, callee), Elaborator(self._drafts, owner)
        integers = {}
        for name in (*callee.sizes, *(param.name.text for param in callee.consts)):
            if name in given:
                integers[name] = elaborator.size(given[name], self.scope, name)
                if self._drafts.is_data(integers[name]):
                    raise Mismatch(name, f"{name} must be known at compile time", "pass a number, a size or a const")
        signature = Signature(self._drafts, callee, integers)
        scope: dict[str, Value | TensorSymbol | DType] = {}
        shapes = {}
        tables = [(param, self._table(given[param.name.text])) for param in callee.inputs]
        for param, table in sorted(tables, key=lambda pair: pair[1].adapts):  # the others decide the type variables
            name, dtype = param.name.text, table.seen_as or table.dtype
            shapes[name] = self._drafts.shape_of(table, given[name].span)
            if table.adapts and (wanted := signature.known_dtype(param)) and wanted.kind != "bool":
                dtype = wanted if wanted.is_float == dtype.is_float else dtype
            try:
                signature.match_type(param, dtype)
            except Mismatch:
                if self._drafts.types_known:
                    raise
            axes = declared(table.name, shapes[name])
            scope[name] = replace(table, axes=axes, is_input=True, adapts=False, seen_as=dtype, constant=None)
        signature.match_shapes(shapes)
        for name in signature.missing():
            hint = None if name in callee.type_variables else f"pass it by keyword: {name}=..."
            raise Mismatch(name, f"{name} does not follow from the arguments", hint)
        scope |= signature.scope
        for param in callee.scalars:
            node = given.get(param.name.text) or param.default
            assert node is not None
            value = elaborator.value(node, self.scope if param.name.text in given else scope)
            scope[param.name.text] = weakened(scalar_argument(value, signature.dtype(param), param, call))
        return scope, {param.name.text: (signature.dtype(param), signature.shape(param)) for param in callee.outputs}

    def _table(self, argument: Node) -> TensorSymbol:
        table = self.scope[argument.text] if isinstance(argument, Identifier) else None
        assert isinstance(table, TensorSymbol)
        return table

    def _check_result(self, target: Identifier, callee: str, found: Output, wanted: Output) -> None:
        wrong_shape = any(differ(a, b, self._drafts.sizes_known) for a, b in zip(found[1], wanted[1], strict=True))
        if wrong_shape or (found[0] != wanted[0] and self._drafts.types_known):
            gives, declares = (f"{t}[{', '.join(map(print_expr, shape))}]" for t, shape in (found, wanted))
            hint = f"to convert or crop, name the result otherwise, and define {target.text}[...] from it"
            raise ProgramError(
                f"{callee} gives {gives}, but {target.text} is declared as {declares}", target.span, hint
            )


def _extents(name: str, axis: int, loop: IndexVariable, bound: Expr | None) -> tuple[Extent, ...]:
    return loop.extents if bound is None else (Extent(bound, f"axis {axis} of {name}"),)


def _with_namesakes(symbols: Symbols, statements: Mapping[str, Statement]) -> Symbols:
    """Gives each axis of a cycle that has no extent the extents of the others whose index has its name."""
    names = {text: [index.name.text for index in statement.axes or ()] for text, statement in statements.items()}
    known: dict[str, IndexVariable] = {}
    for text, statement in statements.items():
        for index, extents in zip(statement.axes or (), symbols[text].axes, strict=True):
            namesake = known.setdefault(index.name.text, IndexVariable(index.name, Var(index.name.text)))
            namesake.stands_on(extents, guarded=True)
    return {
        text: replace(x, axes=tuple(own or known[name].extents for own, name in zip(x.axes, names[text], strict=True)))
        for text, x in symbols.items()
    }
