"""Prints expressions and algorithms in the notation of the language."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nautilus.lang.ir.algorithm import RANKED, Algorithm, Assertion, Patch, Range, Stage, Tensor
from nautilus.lang.ir.builtins import ARITHMETIC, BITCASTS, BITS, COMPARISONS
from nautilus.lang.ir.dtypes import F32
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Op, Read, Var, nodes

# From the loosest binding to the tightest.
_LEVELS = ("if", "or", "and", "not", "< <= > >= == !=", "|", "^", "&", "<< >>", "+ -", "* / // %", "~", "**")
_LEVEL = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_ATOM = len(_LEVELS)
_INFIX = {name: symbol for symbol, name in (ARITHMETIC | BITS | COMPARISONS | {"and": "and", "or": "or"}).items()}
_PREFIX = {"neg": ("-", _LEVEL["~"]), "invert": ("~", _LEVEL["~"]), "not": ("not ", _LEVEL["not"])}
_LONG, _REPETITIVE = 500, 4  # nodes of an expression written out in full, and that as a multiple of its distinct ones
_WORTH_A_NAME = 4  # nodes

Printed = tuple[str, int]  # with the level of its loosest operator


def print_expr(expr: Expr) -> str:
    """Prints an expression with only the parentheses that it needs.

    Promotions are left implicit, as in the language.
    """
    return _operand(expr, 0)


def show_expr(expr: Expr) -> str:
    """Prints an expression for people. If it would be long and repeat itself, its shared parts are named after `where`.

    Written out in full, a sorting network has exponential length.
    """
    order, sizes = list(nodes(expr)), dict[Expr, int]()
    for node in order:
        sizes[node] = 1 + sum(sizes[arg] for arg in node.args)
    if sizes[expr] <= max(_LONG, _REPETITIVE * len(order)):
        return print_expr(expr)
    uses, done, named = Counter(arg for node in order for arg in node.args), dict[Expr, Printed](), list[str]()
    for node in order:
        done[node] = _node(node, [done[arg] for arg in node.args])
        if uses[node] > 1 and sizes[node] > _WORTH_A_NAME:
            named.append(f"${len(named) + 1} = {done[node][0]}")
            done[node] = f"${len(named)}", _ATOM
    return f"{done[expr][0]} where {', '.join(named)}" if named else done[expr][0]


def _operand(expr: Expr, level: int) -> str:
    done: dict[Expr, Printed] = {}
    for node in nodes(expr):
        done[node] = _node(node, [done[arg] for arg in node.args])
    return bracketed(done[expr], level)


def bracketed(text: Printed, level: int) -> str:
    """Returns the text, in parentheses if its loosest operator binds less tightly than `level`."""
    return text[0] if text[1] >= level else f"({text[0]})"


def _node(node: Expr, args: Sequence[Printed]) -> Printed:
    if isinstance(node, Const):
        with np.errstate(over="ignore"):
            text = str(np.float32(node.value)) if node.dtype.carrier == F32 else repr(node.value)
        return text, _LEVEL["~"] if text.startswith("-") else _ATOM
    if isinstance(node, Var):
        return node.name, _ATOM
    listed = ", ".join(text for text, _ in args)
    if isinstance(node, Read):
        return f"{node.tensor}[{listed}]", _ATOM
    assert isinstance(node, Op)
    if node.name in ("promote", "wrapped", "weak"):
        return args[0]
    if node.name == "select":
        return f"{bracketed(args[1], 1)} if {bracketed(args[0], 1)} else {args[2][0]}", 0
    if node.name == "lookup":
        return f"[{', '.join(text for text, _ in args[1:])}][{args[0][0]}]", _ATOM
    if node.name in BITCASTS:
        return f"bitcast({listed}, {node.dtype})", _ATOM
    if node.name in _PREFIX:
        symbol, level = _PREFIX[node.name]
        return symbol + bracketed(args[0], level), level
    if node.name in _INFIX:
        symbol = _INFIX[node.name]
        level = _LEVEL[symbol]
        left, right = _operand_levels(symbol)
        return f"{bracketed(args[0], left)} {symbol} {bracketed(args[1], right)}", level
    return f"{node.dtype.name if node.name == 'cast' else node.name}({listed})", _ATOM


def _operand_levels(symbol: str) -> tuple[int, int]:
    """Returns the loosest levels that need no parentheses on the left and on the right of an operator."""
    if symbol == "**":
        return _ATOM, _LEVEL["~"]
    level = _LEVEL[symbol]
    return level + 1 if symbol in COMPARISONS else level, level + 1  # without them, comparisons would chain


def print_algorithm(algorithm: Algorithm) -> str:
    """Prints a def with one line for each stage, which shows its region and its type."""
    params = [*map(_tensor, algorithm.inputs), *(f"{scalar.name}: {scalar.dtype}" for scalar in algorithm.scalars)]
    outputs = ", ".join(x.name if x.name in algorithm.updates else _tensor(x) for x in algorithm.outputs)
    head = (
        f"def {algorithm.name}({', '.join(params)}) -> {outputs if len(algorithm.outputs) == 1 else f'({outputs})'} {{"
    )
    lines = [*map(_assertion, algorithm.assertions), *(_stage(x, algorithm.patch_of(x.name)) for x in algorithm.stages)]
    return "\n".join([head, *(f"  {line}" for line in lines), "}\n"])


def _assertion(assertion: Assertion) -> str:
    ranges = ", ".join(map(_range, assertion.ranges))
    return f'assert all({print_expr(assertion.condition)} for {ranges}), "{assertion.message}"'


def _tensor(tensor: Tensor) -> str:
    return f"{tensor.name}: {tensor.dtype}[{', '.join(map(print_expr, tensor.shape))}]"


def _range(range_: Range) -> str:
    lo, hi = (_operand(end, _LEVEL["|"]) for end in (range_.lo, range_.hi))
    return f"{range_.name} < {hi}" if range_.lo is ZERO else f"{range_.name} in {lo}..{hi}"


def _stage(stage: Stage, patch: Patch | None) -> str:
    value = show_expr(stage.body)
    if reduction := stage.reduction:
        where = "" if reduction.where is TRUE else f" if {_operand(reduction.where, _LEVEL['or'])}"
        value = f"{reduction.kind}({value} for {', '.join(map(_range, reduction.ranges))}{where})"
        value += f"[{print_expr(reduction.rank)}]" if reduction.kind in RANKED else ""
    note = f"{stage.dtype}, rounded" if stage.rounded else stage.dtype
    left = ", ".join(map(_range, stage.axes))
    if patch:
        left, note = ", ".join(map(print_expr, patch.subscripts)), f"{note}; for {left}" if left else note
    return f"{stage.name}[{left}] = {value}  # {note}"
