"""Name resolution: checks that every name is defined once and used as what it is. It needs neither sizes nor types."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from nautilus.errors import ProgramError, Span, suggest
from nautilus.lang.ir.algorithm import PRIME, updated_by
from nautilus.lang.ir.builtins import TYPES, count, is_type_variable
from nautilus.lang.ir.dtypes import DTYPES
from nautilus.lang.ir.limits import MAX_PARAMETERS, MAX_RANK, MAX_TABLE
from nautilus.lang.sema.statement_order import reads_ahead
from nautilus.lang.sema.usage import Meaning, NameChecker, check_not_negative, declare, match_arguments, misplaced_prime
from nautilus.lang.syntax.ast import (
    Definition,
    FunctionCall,
    Helper,
    Identifier,
    Index,
    Param,
    Program,
    Statement,
    TableLiteral,
    walk,
)

Functions = Mapping[str, Definition | Helper]


def check_names(program: Program) -> None:
    """Raises the first error in the names of a program."""
    items: list[Definition | Helper] = [*program.definitions, *program.helpers]
    functions: dict[str, Definition | Helper] = {}
    for item in sorted(items, key=lambda item: (item.span.line, item.span.column)):
        if item.name in functions:
            raise ProgramError(f"{item.name} is already a def, on line {functions[item.name].span.line}", item.span)
        if PRIME in item.name:
            raise misplaced_prime(Identifier(item.name, item.span))
        functions[item.name] = item
    _check_cycles(functions)
    for helper in program.helpers:
        _check_helper(helper, functions)
    signatures = [_signature(definition, functions) for definition in program.definitions]
    for definition, scope in zip(program.definitions, signatures, strict=True):
        _check_body(definition, scope, functions)
    kernels = [definition.name for definition in program.definitions]
    for block in program.schedules:
        if block.kernel.text not in kernels:
            message = f"there is no kernel {block.kernel.text} to schedule"
            raise ProgramError(message, block.kernel.span, suggest(block.kernel.text, kernels))


def _check_cycles(functions: Functions) -> None:
    """Refuses recursion."""
    calls: dict[str, dict[str, Span]] = {}
    for name, item in functions.items():
        bodies = [item.body] if isinstance(item, Helper) else [statement.value for statement in item.statements]
        called = (node.function for node in walk(*bodies) if isinstance(node, FunctionCall))
        calls[name] = {f.text: f.span for f in called if type(functions.get(f.text)) is type(item)}
        if isinstance(item, Definition):  # a def is called only as a whole statement
            whole = {
                s.value.function.text for s in item.statements if s.axes is None and isinstance(s.value, FunctionCall)
            }
            calls[name] = {callee: span for callee, span in calls[name].items() if callee in whole}
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        path = f": {' -> '.join(cycle)}" if len(cycle) > 2 else ""
        raise ProgramError(f"{cycle[0]} calls itself{path}", calls[cycle[0]][cycle[1]]) from None


def _check_helper(helper: Helper, functions: Functions) -> None:
    scope: dict[str, Meaning] = {}
    for param in helper.params:
        if param.type:
            message = "the parameters of a helper take no type"
            raise ProgramError(message, param.type.span, "a def on tensors needs `-> Y: f32[N] { ... }`")
        if param.default:
            NameChecker(functions, "a default").check(param.default, {})
        declare(scope, param.name, Meaning("a parameter", param.name.span))
    NameChecker(functions).check(helper.body, scope)


def _signature(definition: Definition, functions: Functions) -> dict[str, Meaning]:
    """Checks a def's parameters and outputs, and returns the scope in which its body starts."""
    scope: dict[str, Meaning] = {}
    params = definition.params + definition.outputs
    if len(params) > MAX_PARAMETERS:
        message = f"{definition.name} has more than the limit of {MAX_PARAMETERS:,} parameters and outputs"
        raise ProgramError(message, params[MAX_PARAMETERS].name.span)
    for at, param in enumerate(params):
        _check_param(param, is_output=at >= len(definition.params))
        if param.type and is_type_variable(param.type.text) and param.type.text not in scope:
            scope[param.type.text] = Meaning("a type", param.type.span)
    for param in definition.params:
        kind = "an input" if param.shape is not None else "a const" if param.is_const else "a scalar"
        declare(scope, param.name, Meaning(kind, param.name.span, None if param.shape is None else len(param.shape)))
    extents = [extent for param in params for extent in param.shape or ()]
    undeclared = set(definition.sizes)
    for node in walk(*extents):
        if isinstance(node, Identifier) and node.text in undeclared:
            declare(scope, node, Meaning("a size", node.span))
            undeclared.remove(node.text)
    for extent in extents:
        NameChecker(functions, "a shape").check(extent, scope)
    for param in definition.params:
        if param.default:
            NameChecker(functions, "a default").check(param.default, scope)
    _check_output_names(definition, scope)
    return scope


def _check_output_names(definition: Definition, scope: Mapping[str, Meaning]) -> None:
    outputs = dict(scope)
    for param in definition.outputs:
        if param.name.text in scope and scope[param.name.text].kind == "an input":
            message = f"the output {param.name.text} has the name of an input"
            raise ProgramError(message, param.name.span, f"to update it in place, write {param.name.text}'")
        declare(outputs, param.name, Meaning("an output", param.name.span))


def _check_param(param: Param, is_output: bool) -> None:
    name, span = param.name.text, param.name.span
    if name == "out" and not is_output and param.shape is None:
        raise ProgramError("out is reserved for passing the output arrays", span, "give it another name")
    if param.type is None:
        raise ProgramError(f"{name} needs a type", span, f"write it like {name}: f32[M, N]")
    type_ = param.type.text
    if type_ not in TYPES and not param.is_const and not is_type_variable(type_):
        usual = {"float": "f32", "double": "f64", "half": "f16", "int": "i32", "long": "i64"}
        hint = f"did you mean {usual[type_]}?" if type_ in usual else suggest(type_, DTYPES)
        raise ProgramError(f"there is no type {type_}", param.type.span, hint)
    if param.shape is None:
        if is_output:
            raise ProgramError(f"the output {name} needs a shape", span, f"a single number is {name}: {type_}[]")
    elif param.is_const:
        raise ProgramError("a const is one integer, and has no shape", param.type.span)
    elif param.default:
        raise ProgramError(f"the tensor {name} cannot have a default", param.default.span)
    elif len(param.shape) > MAX_RANK:
        raise ProgramError(f"{name} has more than the limit of {MAX_RANK} axes", span)


def _check_body(definition: Definition, scope: dict[str, Meaning], functions: Functions) -> None:
    """Checks the statements. If any reads ahead, each name of a stage holds in the whole def."""
    checker, is_declared_first = NameChecker(functions), reads_ahead(definition)
    ranks = {output.name.text: len(output.shape or ()) for output in definition.outputs}
    for statement in definition.statements:
        for target in statement.targets:
            if (updated := updated_by(target.text)) and target.text not in ranks:
                remedy = f"to update an input {updated}, list {target.text} after ->; any other stage has no '"
                raise ProgramError(f"{target.text} is not among the outputs", target.span, remedy)
            if target.text in scope:
                declare(scope, target, scope[target.text])
        if not is_declared_first:
            _check_statement(statement, scope, checker)
        for target, rank in zip(statement.targets, _ranks(statement, scope, functions), strict=True):
            if target.text in ranks and ranks[target.text] != (rank or 0):
                declared = count(ranks[target.text], "axis", "axes")
                raise ProgramError(f"{target.text} is declared with {declared}, but has {rank or 0} here", target.span)
            rank = ranks.get(target.text, rank)
            is_table = isinstance(statement.value, TableLiteral) and target.text not in ranks
            kind = "a value" if rank is None else "a table" if is_table else "a stage"
            declare(scope, target, Meaning(kind, target.span, rank))
    for statement in definition.statements if is_declared_first else ():
        _check_statement(statement, scope, checker)
    _check_outputs_defined(definition, scope)


def _check_outputs_defined(definition: Definition, scope: Mapping[str, Meaning]) -> None:
    for output in definition.outputs:
        if output.name.text not in scope:
            targets = [target.text for statement in definition.statements for target in statement.targets]
            hint = f"the stages are: {', '.join(targets[:20])}" if targets else None
            raise ProgramError(f"the output {output.name.text} is never defined", output.name.span, hint)


def _callee(statement: Statement, scope: Mapping[str, Meaning], functions: Functions) -> Definition | None:
    """Returns the def that a statement calls, if it is such a call."""
    value = statement.value
    callee = functions.get(value.function.text) if isinstance(value, FunctionCall) and statement.axes is None else None
    return callee if isinstance(callee, Definition) and callee.name not in scope else None


def _ranks(statement: Statement, scope: Mapping[str, Meaning], functions: Functions) -> list[int | None]:
    """Returns the rank of each target of a statement, or None for a named value."""
    if statement.axes is not None:
        return [len(statement.axes if statement.subscripts is None else statement.subscripts)]
    if isinstance(statement.value, TableLiteral):
        return [1]
    if callee := _callee(statement, scope, functions):
        _check_result_count(statement, callee)
        return [len(output.shape or ()) for output in callee.outputs]
    if len(statement.targets) > 1:
        raise ProgramError("only a call of a def gives several results", statement.targets[1].span)
    return [None]


def _check_statement(statement: Statement, scope: dict[str, Meaning], checker: NameChecker) -> None:
    """Checks the right side of a statement, and the subscripts on its left."""
    value = statement.value
    if statement.axes is not None:
        inner = _with_axes(statement.targets[0], statement.axes, scope, checker.functions)
        for subscript in statement.subscripts or ():
            check_not_negative(subscript)
            checker.check(subscript, inner)
        checker.check(value, inner)
    elif isinstance(value, TableLiteral):
        _check_table(statement.targets[0], value, scope, checker)
    elif isinstance(value, FunctionCall) and (callee := _callee(statement, scope, checker.functions)):
        _check_call(statement, value, callee, scope, checker)
    else:
        checker.check(value, scope)


def _check_result_count(statement: Statement, callee: Definition) -> None:
    if len(callee.outputs) != len(statement.targets):
        message = f"{callee.name} has {count(len(callee.outputs), 'output')}, not {len(statement.targets)}"
        raise ProgramError(message, statement.targets[0].span)


def _check_table(name: Identifier, table: TableLiteral, scope: Mapping[str, Meaning], checker: NameChecker) -> None:
    if not table.entries:
        raise ProgramError(f"the table {name.text} has no entries", table.span)
    if len(table.entries) > MAX_TABLE:
        message = f"{name.text} has more than the limit of {MAX_TABLE:,} entries"
        raise ProgramError(message, name.span, "pass it as an input")
    replace(checker, static="a table").check(table, scope)


def _with_axes(
    stage: Identifier, axes: Sequence[Index], scope: Mapping[str, Meaning], functions: Functions
) -> dict[str, Meaning]:
    """Checks the axes of a stage, and returns the scope with them added."""
    inner = dict(scope)
    if len(axes) > MAX_RANK:
        raise ProgramError(f"{stage.text} has more than the limit of {MAX_RANK} axes", stage.span)
    for axis in axes:
        declare(inner, axis.name, Meaning("an index", axis.name.span))
    for axis in axes:
        if axis.hi:
            NameChecker(functions, "the bound of a stage").check(axis.hi, inner)
    return inner


def _check_call(
    statement: Statement, call: FunctionCall, callee: Definition, scope: Mapping[str, Meaning], checker: NameChecker
) -> None:
    _check_result_count(statement, callee)
    given = match_arguments(call, callee)
    for param in callee.inputs:
        checker.check_tensor(given[param.name.text], scope, param, callee.name)
    for name, argument in given.items():
        if all(name != param.name.text for param in callee.inputs):
            checker.check(argument, scope)
