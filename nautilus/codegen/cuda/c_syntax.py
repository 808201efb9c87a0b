"""How names, types and expressions are spelt in CUDA C."""

import math
import re
from collections.abc import Mapping

import numpy as np

from nautilus.codegen.ir.thread import Array
from nautilus.codegen.to_threads.shuffled_tables import is_from_data
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import PRIME
from nautilus.lang.ir.builtins import BITCASTS
from nautilus.lang.ir.dtypes import BOOL, F32, I32, I64, DType
from nautilus.lang.ir.expr import ZERO, Const, Expr, Op, Read, Var, nodes
from nautilus.lang.ir.printer import Printed, bracketed

_TYPES = {
    **{"bool": "bool", "f32": "float", "f64": "double", "i8": "signed char", "u8": "unsigned char"},
    **{"i16": "short", "u16": "unsigned short", "i32": "int", "u32": "unsigned"},
    **{"i64": "long long", "u64": "unsigned long long"},
}
_OPERATORS = {  # with C's precedence: higher binds tighter
    **{"mul": ("*", 10), "div": ("/", 10), "floordiv": ("/", 10), "mod": ("%", 10), "add": ("+", 9), "sub": ("-", 9)},
    **{"lt": ("<", 7), "le": ("<=", 7), "gt": (">", 7), "ge": (">=", 7), "eq": ("==", 6), "ne": ("!=", 6)},
    **{"bitand": ("&", 5), "bitxor": ("^", 4), "bitor": ("|", 3), "and": ("&&", 2), "or": ("||", 1)},
}
_CHOICE, _OR, _SUM, _UNARY, _ATOM = 0, 1, 9, 11, 12
_BITWISE, _COMPARISONS = ("bitand", "bitxor", "bitor"), ("lt", "le", "gt", "ge", "eq", "ne")


def c_type(dtype: DType) -> str:
    if dtype.kind == "pair":
        return f"nau::Pair<{_TYPES[dtype.name.removeprefix('pair<').removesuffix('>')]}>"
    return _TYPES.get(dtype.name, f"nau::{dtype.name}")


def identifier(name: str) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", name.replace(PRIME, "_new")))


class CNames:
    """Gives each name a distinct identifier. One all in one case gets an underscore, for it may be a keyword."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._taken: set[str] = set()

    def __getitem__(self, name: str) -> str:
        if name not in self._given:
            text = identifier(name)
            if not text[:1].isalpha():
                text = f"u_{text}".rstrip("_")
            is_safe = name.startswith("$") or len(text) == 1 or re.match(r"[A-Z](\d+$|.*[a-z])", text)
            found, number = text if is_safe else f"{text}_", 1
            while found in self._taken:
                number += 1
                found = f"{text}_v{number}"
            self._given[name] = found
            self._taken.add(found)
        return self._given[name]


def _infix(op: Op, left: Printed, right: Printed) -> Printed:
    """An operator between its operands, with the parentheses that compilers ask for as well as those that C needs."""
    symbol, level = _OPERATORS[op.name]
    if op.name in _BITWISE:
        least = _UNARY
    elif op.name in _COMPARISONS:
        least = _SUM
    else:
        least = _OPERATORS["and"][1] + 1 if op.name == "or" else level
    text = f"{bracketed(left, least)} {symbol} {bracketed(right, max(least, level + 1))}"
    return (f"bool({text})", _ATOM) if op.dtype == BOOL and op.name in _BITWISE else (text, level)


class CSyntax:
    """Spells expressions. An i64 is an `int` where its interval allows, and wraps explicitly where it has none."""

    def __init__(self, arrays: Mapping[str, Array], ranges: Ranges) -> None:
        self.arrays, self.ranges, self.names = arrays, ranges, CNames()

    def __call__(self, expr: Expr) -> str:
        return self._spell(expr)[0]

    def _fits(self, expr: Expr, bits: int) -> bool:
        lo, hi = self.ranges.bounds(expr)
        return expr.dtype == I64 and -(2 ** (bits - 1)) <= lo <= hi < 2 ** (bits - 1)

    def type_of(self, expr: Expr) -> str:
        return "int" if self._fits(expr, 32) else c_type(expr.dtype.carrier)

    def bound(self, expr: Expr) -> str:
        """An expression as the right side of a comparison."""
        return bracketed(self._spell(expr), _SUM)

    def address(self, array: str, offset: Expr) -> str:
        name = self.names[array]
        text = name if offset is ZERO else f"{name} + {bracketed(self._spell(offset), _SUM + 1)}"
        return f"nau::once({text})" if array in self.arrays and self.arrays[array].is_streamed else text

    def element(self, array: str, offset: Expr) -> str:
        """An element of an array, in the type in which it is stored."""
        if self.arrays[array].space in ("private", "spilled"):
            return f"{self.names[array]}[{self(offset)}]"
        return f"nau::load({self.address(array, offset)})"

    def stored(self, value: Expr, dtype: DType) -> str:
        """A value in a type for storage. What is only copied is not converted."""
        match value:
            case _ if dtype == dtype.carrier:
                return self(value)
            case Read(array, (offset, *guard)) if self.arrays[array].dtype == dtype:
                text = self.element(array, offset)
                return self._guarded(text, guard[0], self.stored(guard[1], dtype)) if guard else text
            case Op() as bits if bits.name in BITCASTS and bits.dtype == dtype:
                return self._bitcast(bits)
            case Op("cast", (exact,)) if value.dtype == dtype:
                if isinstance(exact, Op) and exact.name in BITCASTS and exact.dtype == dtype:
                    return self._bitcast(exact)
                value = exact
        return f"nau::cast<{c_type(dtype)}>({self(value)})"

    def _guarded(self, load: str, condition: Expr, otherwise: str) -> str:
        return f"{bracketed(self._spell(condition), _OR)} ? {load} : {otherwise}"

    def _spell(self, expr: Expr) -> Printed:
        match expr:
            case Const(value):
                return _constant(value, I32 if self._fits(expr, 32) else expr.dtype.carrier)
            case Var(name):
                return self.names[name], _ATOM
            case Read(array, (offset, *guard)):
                text, dtype = self.element(array, offset), self.arrays[array].dtype
                text = text if dtype == dtype.carrier else f"nau::widen({text})"
                return (self._guarded(text, guard[0], self(guard[1])), _CHOICE) if guard else (text, _ATOM)
        assert isinstance(expr, Op)
        return self._operation(expr) if expr.args else (expr.name, _ATOM)

    def _operation(self, op: Op) -> Printed:
        if op.name in ("wrapped", "promote", "cast"):
            return self._conversion(op)
        if op.name == "lookup":
            return self._lookup(op)
        if op.name == "popcount":
            return f"nau::popcount<{c_type(op.args[0].dtype.carrier)}>({self(op.args[0])})", _ATOM
        if op.name in BITCASTS:
            return f"nau::widen({self._bitcast(op)})", _ATOM
        args = self._operands(op)
        if op.name == "select" and not self._is_better_eager(op):
            return f"{bracketed(args[0], _OR)} ? {bracketed(args[1], _OR)} : {args[2][0]}", _CHOICE
        if op.name in ("not", "invert", "neg") and self._is_plain(op):
            symbol = "-" if op.name == "neg" else "!" if op.name == "not" or op.dtype == BOOL else "~"
            return symbol + bracketed(args[0], _ATOM), _UNARY
        if op.name in _OPERATORS and self._is_plain(op):
            return _infix(op, *args)
        return f"nau::{op.name}({', '.join(text for text, _ in args)})", _ATOM

    def _lookup(self, op: Op) -> Printed:
        """An entry of a table. A lambda holds the entries, since C++17 takes no float as a template's argument."""
        entries = [entry.value for entry in op.args[1:] if isinstance(entry, Const)]
        dtype = I32 if op.dtype == I64 and all(self._fits(entry, 32) for entry in op.args[1:]) else op.dtype.carrier
        table = f"nau::Table<{c_type(dtype)}, {len(entries)}>{{{', '.join(_constant(x, dtype)[0] for x in entries)}}}"
        text = f"nau::lookup<{str(is_from_data(op.args[0])).lower()}>({self(op.args[0])}, [] {{ return {table}; }})"
        return (text, _ATOM) if self.type_of(op) == c_type(dtype) else (f"({self.type_of(op)}){text}", _UNARY)

    def _bitcast(self, op: Op) -> str:
        """The result of a bitcast, in its type for storage. An element in memory is not widened first."""
        source, operand = BITCASTS[op.name], op.args[0]
        is_stored = isinstance(operand, Read) and self.arrays[operand.tensor].dtype == source
        text = self.stored(operand, source) if is_stored else f"nau::narrow<{c_type(source)}>({self(operand)})"
        return f"nau::bit_cast<{c_type(op.dtype)}>({text})"

    def _conversion(self, op: Op) -> Printed:
        source, dtype, operand = op.args[0].dtype, op.dtype, self._spell(op.args[0])
        if op.name == "cast" and not source.carrier == dtype == dtype.carrier:
            text = f"nau::cast<{c_type(dtype)}>({operand[0]})"
            return text if dtype == dtype.carrier else f"nau::widen({text})", _ATOM
        if op.name == "wrapped" or source.carrier == dtype.carrier or self._fits(op, 32):
            return operand
        return f"({c_type(dtype.carrier)}){bracketed(operand, _UNARY)}", _UNARY

    def _operands(self, op: Op) -> list[Printed]:
        """The operands, with the first made 64 bits wide if C would otherwise compute a wide result in 32."""
        args, first = [self._spell(arg) for arg in op.args], 1 if op.name == "select" else 0
        is_wide = op.args[0].dtype == I64 if op.name == "pair" else op.dtype == I64 and not self._fits(op, 32)
        deciding = op.args if op.name in _OPERATORS else [op.args[first]]
        if is_wide and all(self._fits(arg, 32) for arg in deciding):
            args[first] = f"(long long){bracketed(args[first], _UNARY)}", _UNARY
        return args

    def _is_better_eager(self, choice: Op) -> bool:
        """Whether to evaluate both sides: `?:` around a function or a long update becomes a branch."""
        sides = choice.args[1:]
        in_registers = all(self.arrays[name].space == "private" for side in sides for name in side.tensors)
        calls = any(isinstance(x, Op) and x.name.startswith(("fast_", "exp", "min", "max")) for x in nodes(*sides))
        is_update = choice.dtype.is_float and isinstance(sides[1], Read) and sides[1] in nodes(sides[0])
        return in_registers and (is_update or (choice.dtype.carrier == F32 and calls))

    def _is_plain(self, op: Op) -> bool:
        """Whether C's own operator means the same."""
        if op.name in ("floordiv", "mod"):
            return op.dtype == I64 and self.ranges.bounds(op.args[0])[0] >= 0 and self.ranges.bounds(op.args[1])[0] > 0
        if op.name in ("add", "sub", "mul", "neg") and op.dtype.carrier.kind == "int":
            return self._fits(op, 63) and all(self._fits(arg, 64) for arg in op.args)
        return True


def _constant(value: float, dtype: DType) -> Printed:
    if dtype == BOOL:
        return str(value).lower(), _ATOM
    if dtype.is_float:
        with np.errstate(over="ignore"):
            size = abs(dtype.numpy.type(value))
        special = "nan" if math.isnan(size) else "infinity" if math.isinf(size) else ""
        text = f"nau::{special}<{c_type(dtype)}>()" if special else f"{size!s}{'f' if dtype == F32 else ''}"
        return (f"-{text}", _UNARY) if math.copysign(1, value) < 0 and special != "nan" else (text, _ATOM)
    suffix = ("u" if dtype.kind == "uint" else "") + ("ll" if dtype.bytes == I64.bytes else "")
    if value == -(2 ** (8 * dtype.bytes - 1)):
        return f"{value + 1}{suffix} - 1", _SUM
    return f"{value}{suffix}", _UNARY if value < 0 else _ATOM
