"""Checks the names in one expression against a scope."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nautilus.errors import ProgramError, Span, suggest
from nautilus.lang.ir.algorithm import PRIME, RANKED, SEARCHES, updated_by
from nautilus.lang.ir.builtins import (
    CONSTANTS,
    FOLDING_GUARDS,
    FUNCTIONS,
    GUARDS,
    RANDOM_FUNCTIONS,
    REDUCTIONS,
    TYPES,
    VARIADIC,
    count,
)
from nautilus.lang.ir.limits import MAX_RANK
from nautilus.lang.syntax.ast import (
    Definition,
    Element,
    FunctionCall,
    Helper,
    Identifier,
    Node,
    NumberLiteral,
    Param,
    ReductionCall,
    Unary,
    children,
    walk,
)
from nautilus.lang.syntax.source import COMMENT_HINT, follows_slashes

_FOREIGN_FUNCTIONS = {
    "pow": "x ** y",
    "where": "a if condition else b",
    "relu": "max(x, 0)",
    "topk": "argsort(-X[k] for k)[r]",
    "median": "sort(X[k] for k)[(N - 1) // 2]",
    "rand": "uniform(seed, i, j)",
    "randn": "normal(seed, i, j)",
}  # functions of other languages


@dataclass(frozen=True)
class Meaning:
    """What a name stands for, and where it was declared."""

    kind: str  # as messages say it: "an input"
    span: Span
    rank: int | None = None  # of a tensor


Declarations = Mapping[str, Meaning]
_STATIC = ("a size", "a const", "a value", "a table")


def declare(scope: dict[str, Meaning], name: Identifier, meaning: Meaning) -> None:
    """Adds a name to a scope, or refuses it if it is there already."""
    if PRIME in name.text and not (updated_by(name.text) and meaning.kind in ("an output", "a stage")):
        raise misplaced_prime(name)
    if earlier := scope.get(name.text):
        hint = "each stage is defined once: give this one another name" if earlier.rank is not None else "rename one"
        raise ProgramError(f"{name.text} is already {earlier.kind}, on line {earlier.span.line}", name.span, hint)
    scope[name.text] = meaning


def random_hint(name: str) -> str:
    """Says how a random function is called, for errors."""
    return f"it is a function of a seed and of indices, as in {name}(seed, i, j); scale its result for another range"


def misplaced_prime(name: Identifier) -> ProgramError:
    hint = "X' is the new value of an input X, and is listed among the outputs"
    return ProgramError(f"only an update has a ' in its name, and {name.text} is not one", name.span, hint)


def check_not_negative(subscript: Node) -> None:
    match subscript:
        case Unary(Identifier("-"), NumberLiteral(value)) if value:
            hint = f"subscripts do not count from the end: write the size, as in N - {value}"
            raise ProgramError("a subscript cannot be a negative number", subscript.span, hint)


def match_arguments(call: FunctionCall, callee: Definition | Helper) -> dict[str, Node]:
    """Returns the argument of each parameter that is given one. A def also takes its sizes by keyword."""
    names = [param.name.text for param in callee.params]
    if len(call.args) > len(names):
        message = f"{callee.name} takes {count(len(names), 'argument')}, not {len(call.args)}"
        raise ProgramError(message, call.span, f"its parameters are: {', '.join(names)}" if names else None)
    given = dict(zip(names, call.args, strict=False))
    known = [*names, *(callee.sizes if isinstance(callee, Definition) else ())]
    for key, value in call.keywords:
        if key.text not in known:
            raise ProgramError(f"{callee.name} has no parameter {key.text}", key.span, suggest(key.text, known))
        if key.text in given:
            raise ProgramError(f"{key.text} is given twice", key.span)
        given[key.text] = value
    for param in callee.params:
        if param.name.text not in given and param.default is None:
            raise ProgramError(f"{callee.name} needs an argument for {param.name.text}", call.span)
    return given


@dataclass
class NameChecker:
    """Checks that each name in an expression is declared, and is used as what it is."""

    functions: Mapping[str, Definition | Helper]
    static: str | None = None  # what the expression is, if it may use only sizes and consts

    def check(self, node: Node, scope: Declarations) -> None:
        match node:
            case Identifier():
                self._value(node, scope)
            case Element():
                self._element(node, scope)
            case FunctionCall():
                self._call(node, scope)
                if self._is_bitcast(node, scope):
                    self._type(node.args[1], scope)
                    return self.check(node.args[0], scope)
            case ReductionCall():
                return self._reduction(node, scope)
        for child in children(node):
            self.check(child, scope)

    def _is_bitcast(self, call: FunctionCall, scope: Declarations) -> bool:
        return call.function.text == "bitcast" and "bitcast" not in scope and "bitcast" not in self.functions

    def _type(self, node: Node, scope: Declarations) -> None:
        """Checks that the second argument of `bitcast` names a type."""
        text = node.text if isinstance(node, Identifier) else ""
        if not (scope[text].kind == "a type" if text in scope else text in TYPES):
            raise ProgramError("the second argument of bitcast must be a type", node.span, "write bitcast(x, u32)")

    def check_tensor(self, node: Node, scope: Declarations, param: Param, callee: str) -> None:
        """Checks that an argument names a tensor with the parameter's rank."""
        if isinstance(node, Identifier) and node.text not in scope:
            raise self._unknown(node, [name for name, meaning in scope.items() if meaning.rank is not None])
        rank = scope[node.text].rank if isinstance(node, Identifier) else None
        if rank is None:
            message = f"{callee} needs the name of a tensor for {param.name.text}"
            raise ProgramError(message, node.span, "define a stage first, and pass its name")
        if rank != len(param.shape or ()):
            wanted = count(len(param.shape or ()), "axis", "axes")
            raise ProgramError(f"{callee} needs {wanted} for {param.name.text}, but this has {rank}", node.span)

    def _unknown(self, name: Identifier, known: Sequence[str]) -> ProgramError:
        if name.text in self.functions or name.text in FUNCTIONS:
            return ProgramError(f"{name.text} is a function", name.span, f"call it: {name.text}(...)")
        hint = suggest(name.text, known)
        if follows_slashes(name.span):
            hint = f"// is floor division; {COMMENT_HINT}" + (f". Or {hint}" if hint and "mean" in hint else "")
        return ProgramError(f"{name.text} is not defined", name.span, hint)

    def _check_static(self, name: Identifier, meaning: Meaning) -> None:
        if self.static and meaning.kind not in _STATIC:
            hint = f"declare it as {name.text}: const" if meaning.kind == "a scalar" else "use sizes and consts"
            raise ProgramError(f"{self.static} cannot depend on {name.text}, which is {meaning.kind}", name.span, hint)

    def _value(self, name: Identifier, scope: Declarations) -> None:
        text, meaning = name.text, scope.get(name.text)
        if meaning is None:
            if text in CONSTANTS:
                return
            raise self._unknown(name, [*(n for n, m in scope.items() if not m.rank), "inf", "nan", "pi"])
        self._check_static(name, meaning)
        if meaning.kind == "a type":
            raise ProgramError(f"{text} is a type, not a value", name.span, f"a cast is {text}(x)")
        if meaning.rank:
            example = ", ".join("ijklmnopqrstuvwx"[: meaning.rank])
            raise ProgramError(
                f"{text} needs {count(meaning.rank, 'subscript')}", name.span, f"write {text}[{example}]"
            )

    def _element(self, node: Element, scope: Declarations) -> None:
        name, meaning = node.tensor, scope.get(node.tensor.text)
        if meaning is None:
            raise self._unknown(name, [text for text, other in scope.items() if other.rank is not None])
        if meaning.rank is None:
            raise ProgramError(f"{name.text} is {meaning.kind}, and takes no subscripts", node.span)
        self._check_static(name, meaning)
        if meaning.rank != len(node.subscripts):
            has, given = count(meaning.rank, "axis", "axes"), count(len(node.subscripts), "subscript")
            raise ProgramError(f"{name.text} has {has}, but is read with {given}", node.span)
        for subscript in node.subscripts:
            check_not_negative(subscript)

    def _call(self, call: FunctionCall, scope: Declarations) -> None:
        name, span = call.function.text, call.function.span
        meaning, callee = scope.get(name), self.functions.get(name)
        if meaning and meaning.kind != "a type":
            hint = f"read it with brackets: {name}[...]" if meaning.rank is not None else None
            hint = f"it hides the function {name}: rename it" if callee or name in FUNCTIONS else hint
            raise ProgramError(f"{name} is {meaning.kind}, not a function", span, hint)
        if not meaning and isinstance(callee, Helper):
            match_arguments(call, callee)
            return
        if not meaning and callee:
            message = f"{name} works on whole tensors, so its call must be a statement of its own"
            raise ProgramError(message, span, f"write Result = {name}(...), and read Result[...]")
        if not meaning and name not in FUNCTIONS:
            if name in REDUCTIONS:
                hint = f"write {name}(X[k] for k){'[r]' if name in RANKED else ''}"
                raise ProgramError(f"{name} needs an index to run over", span, hint)
            hint = (
                f"write {_FOREIGN_FUNCTIONS[name]}"
                if name in _FOREIGN_FUNCTIONS
                else suggest(name, [*self.functions, *FUNCTIONS])
            )
            raise ProgramError(f"there is no function {name}", span, hint)
        if call.keywords:
            raise ProgramError(f"{name} takes no keywords", call.keywords[0][0].span)
        wanted = FUNCTIONS.get(name, 1)
        if len(call.args) < wanted or (len(call.args) > wanted and name not in VARIADIC):
            if name in RANDOM_FUNCTIONS:
                raise ProgramError(f"{name} needs at least one integer", call.span, random_hint(name))
            hint = f"over an axis, write {name}(X[k] for k)" if name in REDUCTIONS else None
            raise ProgramError(f"{name} takes {count(wanted, 'argument')}, not {len(call.args)}", call.span, hint)
        if name in GUARDS + FOLDING_GUARDS and not isinstance(call.args[0], Element):
            hint = f"write pad(X[i], 0) or {'edge' if name == 'pad' else name}(X[i]) around each read"
            raise ProgramError(f"{name} guards one read of a tensor", call.args[0].span, hint)

    def _reduction(self, node: ReductionCall, scope: Declarations) -> None:
        name, span = node.kind.text, node.kind.span
        if name not in REDUCTIONS:
            raise ProgramError(f"there is no reduction {name}", span, suggest(name, REDUCTIONS))
        if name in scope or isinstance(self.functions.get(name), Helper):
            kind = scope[name].kind if name in scope else "a helper"
            raise ProgramError(f"{name} is {kind} here, which hides the reduction", span, "rename it")
        if self.static:
            raise ProgramError(f"{self.static} cannot hold a reduction", span)
        if name in SEARCHES and len(node.indices) > 1:
            hint = "run over one flat index k, and read X[k // N, k % N]"
            raise ProgramError(f"{name} takes one index", node.indices[1].name.span, hint)
        if len(node.indices) > MAX_RANK:
            raise ProgramError(f"this has more than the limit of {MAX_RANK} indices", span)
        self._rank(node, scope)
        inner = dict(scope)
        for index in node.indices:
            for bound in (index.lo, index.hi):
                if bound:
                    self.check(bound, inner)
            declare(inner, index.name, Meaning("an index", index.name.span))
        self.check(node.body, inner)
        if node.where:
            self.check(node.where, inner)

    def _rank(self, node: ReductionCall, scope: Declarations) -> None:
        name = node.kind.text
        if node.rank is None:
            if name in RANKED:
                hint = f"write {name}(X[k] for k)[r], where r = 0 is the smallest term"
                raise ProgramError(f"{name} needs a rank", node.span, hint)
            return
        if name not in RANKED:
            raise ProgramError(f"{name} gives one value, and takes no rank", node.rank.span, "only a sort has ranks")
        match node.rank:
            case Unary(Identifier("-"), NumberLiteral(value)) if value:
                hint = f"ranks do not count from the end: write the number of terms, as in N - {value}"
                raise ProgramError("a rank cannot be a negative number", node.rank.span, hint)
        own = {index.name.text for index in node.indices} - scope.keys()
        parts = list(walk(node.rank))
        own -= {index.name.text for part in parts if isinstance(part, ReductionCall) for index in part.indices}
        for part in (part for part in parts if isinstance(part, Identifier) and part.text in own):
            raise ProgramError(f"the rank cannot use {part.text}, over which {name} runs", part.span)
        self.check(node.rank, scope)
