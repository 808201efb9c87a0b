"""Builds the syntax trees of algorithms and of schedule blocks from Lark's parse tree."""

import math
import re
from collections.abc import Collection
from itertools import pairwise
from typing import Any

from lark import Token, Tree

from nautilus.errors import ProgramError, Span
from nautilus.lang.ir.builtins import ARITHMETIC, COMPARISONS, is_type_variable
from nautilus.lang.ir.dtypes import BOOL, I64
from nautilus.lang.ir.expr import Const, Expr, Op, Var
from nautilus.lang.ir.limits import MAX_CHOICES, MAX_NESTING
from nautilus.lang.syntax.ast import (
    Chain,
    Conditional,
    Definition,
    Element,
    FunctionCall,
    Helper,
    Identifier,
    Index,
    Node,
    NumberLiteral,
    Param,
    ReductionCall,
    Statement,
    TableLiteral,
    Unary,
    walk,
)
from nautilus.lang.syntax.left_sides import stage_statement, typed_output
from nautilus.lang.syntax.schedule_ast import Directive, Formula, Hole, ScheduleBlock, Site, Value, Word
from nautilus.lang.syntax.source import Source

Parsed = Tree[Any]


def check_brackets(source: Source) -> None:
    """Refuses brackets that nest too deeply.

    This finds the usual kind of deep nesting in a small part of the time that parsing takes.
    """
    depth = 0
    for match in re.finditer(r"#[^\n]*|([(\[{])|([)\]}])", source.text):
        if match[1]:
            depth += 1
        elif match[2]:
            depth -= 1
        if depth > MAX_NESTING:
            raise _too_deep(source.span(*match.span()))


def _too_deep(span: Span) -> ProgramError:
    message = f"this is nested deeper than the limit of {MAX_NESTING} levels"
    return ProgramError(message, span, "give some of its parts stages of their own")


class AstBuilder:
    """Converts the parse tree of one file, giving each node its span."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def items(self, root: Parsed) -> list[Definition | Helper | ScheduleBlock]:
        """Returns the file's defs, helpers and schedule blocks, in order."""
        self._check_nesting(root)
        build = {"definition": self._definition, "helper": self._helper, "schedule": self._schedule}
        return [build[tree.data](*tree.children) for tree in root.children]  # type: ignore[operator]

    def _check_nesting(self, root: Parsed) -> None:
        """Refuses a tree that is too deep, so that every later step may recurse."""
        stack = [(root, 0)]
        while stack:
            tree, depth = stack.pop()
            if depth > MAX_NESTING and not tree.meta.empty:
                raise _too_deep(self._span(tree))
            stack.extend((child, depth + 1) for child in tree.children if isinstance(child, Tree))

    def _span(self, item: Parsed | Token) -> Span:
        place = item.meta if isinstance(item, Tree) else item
        return self._source.span(place.start_pos or 0, place.end_pos or 0)

    def _name(self, token: Token) -> Identifier:
        return Identifier(str(token), self._span(token))

    def _definition(self, name: Token, params: Parsed, outputs: Parsed, *body: Parsed) -> Definition:
        given = tuple(map(self._param, params.children))
        results = tuple(typed_output(self._param(output), given) for output in outputs.children)
        declared = {param.name.text for param in given + results}
        extents = [extent for param in given + results for extent in param.shape or ()]
        sizes = [node.text for node in walk(*extents) if isinstance(node, Identifier) and node.text not in declared]
        types = [param.type.text for param in given + results if param.type and is_type_variable(param.type.text)]
        targets = (str(part) for tree in body for part in tree.children if isinstance(part, Token))
        names = {*declared, *sizes, *types, *targets}
        statements, span = tuple(self._statement(tree, names) for tree in body), self._span(name)
        return Definition(
            str(name), given, results, statements, span, (*dict.fromkeys(sizes),), (*dict.fromkeys(types),)
        )

    def _helper(self, name: Token, params: Parsed, body: Parsed) -> Helper:
        return Helper(str(name), tuple(map(self._param, params.children)), self._node(body), self._span(name))

    def _param(self, tree: Parsed) -> Param:
        parts: list[Any] = tree.children
        name, type_, shape, default = parts
        extents = tuple(map(self._node, shape.children)) if shape else None
        return Param(self._name(name), type_ and self._name(type_), extents, default and self._node(default))

    def _statement(self, tree: Parsed, declared: Collection[str]) -> Statement:
        parts: list[Any] = tree.children
        if tree.data == "assertion":
            return self._assertion(tree)
        if tree.data == "table":
            table = TableLiteral(tuple(map(self._node, parts[1:])), self._span(tree))
            return Statement((self._name(parts[0]),), None, table)
        if tree.data == "binding":
            return Statement(tuple(map(self._name, parts[:-1])), None, self._node(parts[-1]))
        *left, value = map(self._node, parts[1:])
        return stage_statement(self._name(parts[0]), left, value, declared)

    def _assertion(self, tree: Parsed) -> Statement:
        parts: list[Any] = tree.children
        condition, span = self._node(parts[0]), self._span(tree)
        if not (isinstance(condition, ReductionCall) and condition.kind.text == "all"):
            hint = "write it like: assert all(X[i] > 0 for i)"
            raise ProgramError("an assert takes a reduction by `all`", condition.span, hint)
        message = parts[1][1:-1] if parts[1] else f"the assert on line {span.line} is false"
        return Statement((Identifier(f"assert {span.line}:{span.column}", span),), None, condition, message=message)

    def _index(self, tree: Parsed) -> Index:
        parts: list[Any] = tree.children
        lo, hi = [None, None, *(self._node(bound) for bound in parts[1:] if bound)][-2:]
        return Index(self._name(parts[0]), lo, hi)

    def _node(self, tree: Parsed) -> Node:
        parts: list[Any] = tree.children
        span = self._span(tree)
        match tree.data:
            case "group":
                return self._node(parts[0])
            case "number":
                return NumberLiteral(_number(parts[0], span), span)
            case "name":
                return self._name(parts[0])
            case "read":
                return Element(self._name(parts[0]), tuple(map(self._node, parts[1:])), span)
            case "call":
                args, keywords = self._arguments(parts[1:])
                named = tuple((self._name(key), self._node(value)) for key, value in keywords)
                return FunctionCall(self._name(parts[0]), tuple(map(self._node, args)), named, span)
            case "reduction":
                kind, body, ranges, *rest = parts
                indices = tuple(map(self._index, ranges.children))
                where, rank = (part and self._node(part) for part in rest)
                return ReductionCall(self._name(kind), self._node(body), indices, where, rank, span)
            case "unary":
                return Unary(self._name(parts[0]), self._node(parts[1]), span)
            case "select":
                return Conditional(self._node(parts[0]), self._node(parts[1]), self._node(parts[2]), span)
            case "comparison" if len(parts[::2]) > 2:
                self._refuse_bit_operators(parts[::2])
        return Chain(tuple(map(self._node, parts[::2])), tuple(map(self._name, parts[1::2])), span)

    def _refuse_bit_operators(self, operands: list[Any]) -> None:
        """Refuses `a < b & c < d`, which means `a < (b & c) < d` and is almost never meant so."""
        for operand in operands:
            if operand.data in ("bit_or", "bit_xor", "bit_and"):
                symbol = operand.children[1]
                message = f"{symbol} binds tighter than the comparisons around it"
                hint = "join comparisons with `and` or `or`, or add parentheses"
                raise ProgramError(message, self._span(symbol), hint)

    def _arguments(self, trees: list[Any]) -> tuple[list[Parsed], list[list[Any]]]:
        args, keywords = [], []
        for tree in trees:
            if tree.data == "keyword":
                keywords.append(tree.children)
            elif keywords:
                message = "an argument without a name cannot follow one with a name"
                raise ProgramError(message, self._span(tree), f"move it before {keywords[0][0]}=")
            else:
                args.append(tree)
        return args, keywords

    def _word(self, token: Token) -> Word:
        return Word(str(token), self._span(token))

    def _schedule(self, kernel: Token, target: Token | None, *body: Parsed) -> ScheduleBlock:
        subjects: tuple[Word, ...] = ()
        directives = []
        for tree in body:
            parts: list[Any] = tree.children
            words = tuple(self._word(part) for part in parts if isinstance(part, Token))
            if tree.data == "subjects":
                subjects = words
                continue
            trees, is_when = [part for part in parts if isinstance(part, Tree)], words[0].text == "when"
            args, keywords = self._arguments(sorted(trees, key=lambda x: x.data == "keyword") if is_when else trees)
            options = tuple((self._word(key), self._value(value)) for key, value in keywords)
            values = tuple(x for arg in args for x in (self._comparisons(arg) if is_when else [self._value(arg)]))
            directives.append(Directive(subjects, words[0].text, values, options, words[1:], words[0].span))
        return ScheduleBlock(self._word(kernel), self._word(target) if target else None, tuple(directives))

    def _comparisons(self, tree: Parsed) -> list[Value]:
        """Converts a range of a size in `when`. A chain, such as `16 < M <= 64`, gives each of its links."""
        if tree.data != "comparison":
            return [self._value(tree)]
        parts: list[Any] = tree.children
        sides = [_formula(self._short_node(part)) for part in parts[::2]]
        links = zip(parts[1::2], pairwise(sides), strict=True)
        return [Formula(Op(COMPARISONS[symbol], pair, BOOL), self._span(tree)) for symbol, pair in links]

    def _value(self, tree: Parsed) -> Value:
        parts: list[Any] = tree.children
        span = self._span(tree)
        match tree.data:
            case "name":
                return self._word(parts[0])
            case "site":
                return Site(str(parts[0]), str(parts[1]), span)
            case "hole" if len(parts[1:]) > MAX_CHOICES:
                raise ProgramError(f"this hole has more than the limit of {MAX_CHOICES:,} choices", span)
            case "hole":
                return Hole(parts[0][1:], tuple(self._value(choice) for choice in parts[1:] if choice), span)
        return Formula(_formula(self._short_node(tree)), span)

    def _short_node(self, tree: Parsed) -> Node:
        node = self._node(tree)
        if sum(1 for _ in walk(node)) > MAX_NESTING:
            raise ProgramError(f"this formula is longer than the limit of {MAX_NESTING} terms", self._span(tree))
        return node


def _number(text: str, span: Span) -> int | float:
    digits = text.replace("_", "").lower()
    try:
        value = int(digits, 16) if digits.startswith("0x") else int(digits) if digits.isdecimal() else float(digits)
    except ValueError:
        raise ProgramError("this is not a number that can be read", span) from None
    if isinstance(value, int) and value >= 2**64:
        raise ProgramError("this integer does not fit in 64 bits", span, "write a float with a point or an exponent")
    if value == math.inf:
        raise ProgramError("this number is too large for f64", span, "write inf for infinity")
    return value


def _formula(node: Node) -> Expr:
    """Converts a directive's argument, which must be integer arithmetic on names."""
    match node:
        case NumberLiteral(int(value)):
            return Const(value)
        case Identifier(text):
            return Var(text)
        case Unary(Identifier("-"), NumberLiteral(int(value))):
            return Const(-value)
        case Unary(Identifier("-"), operand):
            return Op("neg", (_formula(operand),), I64)
        case FunctionCall(Identifier("min" | "max" as name), (a, b), ()):
            return Op(name, (_formula(a), _formula(b)), I64)
        case Chain((NumberLiteral(int(base)), NumberLiteral(int(power))), (Identifier("**"),)) if (
            power < 64 and base**power < 2**63
        ):
            return Const(base**power)
        case Chain(operands, operators) if all(o.text in ("+", "-", "*", "//", "%") for o in operators):
            total = _formula(operands[0])
            for operator, operand in zip(operators, operands[1:], strict=True):
                total = Op(ARITHMETIC[operator.text], (total, _formula(operand)), I64)
            return total
    raise ProgramError(
        "a schedule takes whole numbers here", node.span, "sizes may be combined with + - * // % min max"
    )
