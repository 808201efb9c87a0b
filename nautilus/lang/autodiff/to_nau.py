"""Prints a backward algorithm as a .nau def, which keeps the names of the forward one wherever it can."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from nautilus.lang.autodiff.cycles import with_bounded_cycles
from nautilus.lang.autodiff.gradients import Backward
from nautilus.lang.autodiff.stage_table import at_axes
from nautilus.lang.ir.algorithm import RANKED, Range, Stage, Tensor, needed_stages
from nautilus.lang.ir.builtins import BITCASTS, CONSTANTS, FUNCTIONS, KEYWORDS, TYPES
from nautilus.lang.ir.dtypes import BOOL, DTYPES, F32, F64, I32, I64, U32, U64, DType
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Op, Read, Var, as_int, nodes, rewrite, substitute
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.templates import fill

T = TypeVar("T")

_KEYWORDS = ("def", "schedule", "on", "const", *KEYWORDS)
# An integer that is promoted to an unsigned type wraps, where a plain cast would saturate.
_WRAPPED = {U32: "u32(x & 4294967295)", U64: "u64(x) if x >= 0 else ~u64(~x)"}
_WEAK_TYPES = (BOOL, I64, F32, F64)  # those that the entries of a table have with no cast
_WIDTH = 120  # of a def's first line, beyond which each parameter gets a line of its own


@dataclass(frozen=True)
class PrintedDef:
    """The text of a derived def."""

    text: str
    names: Mapping[str, str]  # what it calls each scalar of the forward def, and each size that has no fixed value
    saved: tuple[str, ...] = ()  # of a forward def, the outputs that it has only for the backward one

    def renamed(self, values: Mapping[str, T]) -> dict[str, T]:
        """Picks the values of its scalars and sizes out of those of the forward def."""
        return {its: values[name] for name, its in self.names.items() if name in values}


def print_backward(backward: Backward, defaults: Mapping[str, Expr]) -> PrintedDef:
    """Prints the stages that the gradients need. `defaults` are those of scalars, as constants or in sizes."""
    return _print("backward", backward, defaults)


def print_forward(backward: Backward, defaults: Mapping[str, Expr]) -> PrintedDef:
    """Prints the forward def with more outputs: after its own, the other stages that the backward def takes."""
    forward = backward.forward
    outputs, stages = list(forward.outputs), list(forward.stages)
    read = {name for stage in stages for name in stage.tensors}
    for tensor in (tensor for tensor in backward.saved if tensor not in forward.outputs):
        outputs.append(replace(tensor, name=f"{tensor.name} saved") if tensor.name in read else tensor)
        if tensor.name in read:  # as an output it would have a wider type, and so would all that reads it
            source = next(stage for stage in stages if stage.name == tensor.name)
            value = Read(source.name, at_axes(source.axes), source.dtype)
            stages.append(Stage(outputs[-1].name, source.axes, source.dtype, value))
    return _print("forward", Backward(forward, forward.inputs, tuple(outputs), tuple(stages)), defaults)


def _print(role: str, parts: Backward, defaults: Mapping[str, Expr]) -> PrintedDef:
    forward, stages = parts.forward, with_bounded_cycles(needed_stages(parts.stages, parts.gives))
    printer = _Printer(parts, stages, defaults.values())
    params = [*map(printer.tensor, parts.takes)]
    params += [printer.scalar(scalar, defaults.get(scalar.name)) for scalar in forward.scalars]
    shown = {name for tensor in parts.takes for extent in tensor.shape for name in extent.free}
    params += [printer.scalar(Var(size), None) for size in forward.dynamic if size not in shown]
    shapes = {tensor.name: tensor.shape for tensor in parts.gives}
    lines = [
        _title(role, parts, printer.names),
        _head(f"{forward.name}_{role}", params, [*map(printer.tensor, parts.gives)]),
        *(f"  {name} = [{', '.join(map(print_expr, entries))}]" for entries, name in printer.tables.items()),
        *(f"  {printer.stage(stage, shapes.get(stage.name, stage.shape))}" for stage in stages),
        "}\n",
    ]
    variables = (*(scalar.name for scalar in forward.scalars), *forward.dynamic)
    saved = tuple(printer.names[x.name] for x in parts.gives if role == "forward" and x not in forward.outputs)
    return PrintedDef("\n".join(lines), {name: printer.names[name] for name in variables}, saved)


def _title(role: str, parts: Backward, names: Mapping[str, str]) -> str:
    """A comment that says what the def is, and for which values."""
    forward = parts.forward
    values = ", ".join(f"{name}={value}" for name, value in (*forward.types, *forward.constants))
    results = ", ".join(names[tensor.name] for tensor in parts.gives)
    title = f"# The {role} pass of {forward.name}{f', with {values}' if values else ''}. It gives {results}."
    saved = ", ".join(names[tensor.name] for tensor in parts.saved)
    return f"{title}\n# It takes {saved} from {forward.name}_forward." if saved else title


def _head(name: str, params: Sequence[str], outputs: Sequence[str]) -> str:
    results = outputs[0] if len(outputs) == 1 else f"({', '.join(outputs)})"
    line = f"def {name}({', '.join(params)}) -> {results} {{"
    return (
        line if len(line) <= _WIDTH else "\n".join([f"def {name}(", *(f"  {x}," for x in params), f") -> {results} {{"])
    )


def _at_its_origin(stage: Stage) -> Stage:
    """Moves the loop of a search that counts from 0 back to where it was written, since no text has an origin."""
    if stage.reduction is None or stage.reduction.origin is ZERO:
        return stage
    origin, (loop,) = stage.reduction.origin, stage.reduction.ranges
    moved = stage.mapped(lambda expr: substitute(expr, {loop.name: Var(loop.name) - origin}))
    assert moved.reduction is not None
    ranges = (Range(loop.name, origin, origin + loop.hi),)
    return replace(moved, reduction=replace(moved.reduction, ranges=ranges, origin=ZERO))


def _has_type(expr: Expr, dtype: DType) -> bool:
    """Whether an expression is sure to have this type once it is printed."""
    is_typed = isinstance(expr, Read) or (isinstance(expr, Op) and (expr.name == "cast" or expr.name in BITCASTS))
    return is_typed and expr.dtype == dtype


def _in_type(expr: Expr, dtype: DType) -> Expr:
    """Gives an operand of `bitcast` the width of its type. An integer keeps its low bits."""
    if dtype.is_float or dtype in (I64, U64):
        return Op("cast", (expr,), dtype)
    low = fill("i64(x) & mask", x=expr, mask=(1 << 8 * dtype.bytes) - 1)
    return Op("cast", (low,), DTYPES[f"u{8 * dtype.bytes}"])


def _spelt(name: str) -> str:
    """Makes an identifier of one of the derivation's names: `d X from Y 0` is `dX_from_Y_0`."""
    return re.sub(r"\W+", "_", re.sub("^d (?=.)", "d", name).strip())


def _distinct(names: Iterable[str], taken: set[str]) -> dict[str, str]:
    """Gives each name an identifier that is not yet taken, with a number added if need be."""
    found = {}
    for name in dict.fromkeys(names):
        stem = _spelt(name)
        numbered = (f"{stem}{'_' if stem[-1].isdigit() else ''}{number}" for number in count(2))
        found[name] = stem if stem not in taken else next(text for text in numbered if text not in taken)
        taken.add(found[name])
    return found


class _Printer:
    """Prints the parts of one def. No name in it hides another, or a built-in one that it uses."""

    def __init__(self, backward: Backward, stages: Sequence[Stage], defaults: Iterable[Expr]) -> None:
        forward, tensors = backward.forward, (*backward.takes, *backward.gives)
        reductions = [stage.reduction for stage in stages if stage.reduction]
        roots = [*defaults, *(x for stage in stages for x in (*stage.expressions, *(stage.shape or ())))]
        roots += [extent for tensor in tensors for extent in tensor.shape]
        operations = [node for node in nodes(*roots) if isinstance(node, Op)]
        tables = list(dict.fromkeys(node.args[1:] for node in operations if node.name == "lookup"))
        called = {"bitcast" if node.name in BITCASTS else node.name for node in operations} & FUNCTIONS.keys()
        called |= {"edge"} if tables else set()
        taken = {*_KEYWORDS, *CONSTANTS, *TYPES, *called, *(reduction.kind for reduction in reductions)}
        own = [*(x.name for x in forward.inputs), *(x.name for x in forward.scalars), *forward.dynamic]
        self.names = _distinct([*own, *(x.name for x in tensors), *(x.name for x in stages)], taken)
        self._variables = {name: self.names[name] for name in own[len(forward.inputs) :]}
        self._scalars, self._outputs = frozenset(forward.scalars), {tensor.name for tensor in backward.gives}
        self._taken = taken
        self.tables = {entries: _distinct(["Table"], taken)["Table"] for entries in tables}

    def tensor(self, tensor: Tensor) -> str:
        return f"{self.names[tensor.name]}: {tensor.dtype}[{', '.join(map(self.expr, tensor.shape))}]"

    def scalar(self, scalar: Var, default: Expr | None) -> str:
        if isinstance(default, Const):  # in its own type, it has the fewest digits
            default = Const(default.value, scalar.dtype)
        return f"{self.names[scalar.name]}: {scalar.dtype}{f' = {self.expr(default)}' if default else ''}"

    def stage(self, stage: Stage, shape: Sequence[Expr] | None) -> str:
        stage = _at_its_origin(stage)
        indices = (*stage.axes, *(stage.reduction.ranges if stage.reduction else ()))
        self._variables |= _distinct((index.name for index in indices), set(self._taken))
        axes = [self._variables[axis.name] for axis in stage.axes]
        if shape:
            axes = [f"{axis} < {self._bound(extent)}" for axis, extent in zip(axes, shape, strict=True)]
        value = self.expr(stage.body)
        if reduction := stage.reduction:
            where = "" if reduction.where is TRUE else f" if {self._bound(reduction.where)}"
            value = f"{reduction.kind}({value} for {', '.join(map(self._loop, reduction.ranges))}{where})"
            value += f"[{self.expr(reduction.rank)}]" if reduction.kind in RANKED else ""
        value = f"{stage.dtype}({value})" if stage.rounded and stage.name not in self._outputs else value
        return f"{self.names[stage.name]}[{', '.join(axes)}] = {value}"

    def _loop(self, loop: Range) -> str:
        name, end = self._variables[loop.name], self._bound(loop.hi)
        return f"{name} < {end}" if loop.lo is ZERO else f"{name} in {self._bound(loop.lo)}..{end}"

    def _bound(self, expr: Expr) -> str:
        return f"({self.expr(expr)})" if isinstance(expr, Op) and expr.name == "select" else self.expr(expr)

    def expr(self, root: Expr) -> str:
        return print_expr(rewrite(rewrite(root, self._explicit), self._named))

    def _named(self, node: Expr) -> Expr:
        match node:
            case Var(name):
                return Var(self._variables[name], node.dtype)
            case Read(tensor, args):  # the language refuses a negative literal as a subscript
                subscripts = tuple(ZERO - -n if (n := as_int(x) or 0) < 0 else x for x in args)
                return Read(self.names[tensor], subscripts, node.dtype)
            case Op("lookup", (at, *entries)):  # it is safe at any subscript, with no condition to keep it so
                element = Op("edge", (Read(self.tables[tuple(entries)], (at,), node.dtype),), node.dtype)
                return element if node.dtype in _WEAK_TYPES else Op("cast", (element,), node.dtype)
        return node

    def _explicit(self, node: Expr) -> Expr:
        """Writes out a promotion that the text would otherwise lose, and the type of what a bitcast takes."""
        if isinstance(node, Op) and (source := BITCASTS.get(node.name)) and not _has_type(node.args[0], source):
            return node.with_args((_in_type(node.args[0], source),))
        if not (isinstance(node, Op) and node.name == "promote"):
            return node
        inner, carrier = node.args[0], node.dtype.carrier
        if carrier in (inner.dtype.carrier, I32) or (carrier == I64 and inner in self._scalars):
            return node
        if carrier in _WRAPPED and inner.dtype == I64:
            return fill(_WRAPPED[carrier], x=inner)
        is_narrow = node.dtype != carrier
        return node if is_narrow and not inner.tensors else Op("cast", (inner,), carrier)
