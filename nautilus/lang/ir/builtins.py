"""The built-in names: types, constants, functions and reductions. A user's name hides any of them."""

import math
from typing import get_args

from nautilus.lang.ir.algorithm import Kind
from nautilus.lang.ir.dtypes import DTYPES, DType

KEYWORDS = ("assert", "if", "else", "for", "in", "and", "or", "not")  # unlike the names below, nothing hides these
TYPES: dict[str, DType] = DTYPES | {dtype.long_name: dtype for dtype in DTYPES.values()}
CONSTANTS: dict[str, float] = {"inf": math.inf, "nan": math.nan, "pi": math.pi, "True": True, "False": False}
REDUCTIONS: dict[str, Kind] = {kind: kind for kind in get_args(Kind)}
GUARDS = ("pad", "edge")
FOLDING_GUARDS = ("mirror", "wrap")  # each is elaborated to an `edge` at a folded subscript
REAL_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "sigmoid"),
)
ROUNDINGS = ("floor", "ceil", "round")
FLOAT_TESTS = ("isnan", "isinf")
RANDOM_FUNCTIONS = ("uniform", "normal")
VARIADIC = ("min", "max", *RANDOM_FUNCTIONS)

# The number of arguments. Those in VARIADIC also take more.
FUNCTIONS: dict[str, int] = {
    **dict.fromkeys((*REAL_FUNCTIONS, *ROUNDINGS, *FLOAT_TESTS, *RANDOM_FUNCTIONS, "abs", "edge", *TYPES), 1),
    **dict.fromkeys(("popcount", *FOLDING_GUARDS), 1),
    **dict.fromkeys(("atan2", "min", "max", "pad", "bitcast"), 2),
    "clamp": 3,
}

COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "mod", "**": "pow"}
BITS = {"&": "bitand", "|": "bitor", "^": "bitxor", "<<": "shl", ">>": "shr"}


def bitcast_from(source: DType) -> str:
    """Names the operation that gives the bits of a `source` another type. An operand shows only its carrier."""
    return f"bitcast_{source}"


BITCASTS = {bitcast_from(dtype): dtype for dtype in DTYPES.values()}  # each with the type of its operand


def is_type_variable(name: str) -> bool:
    """Whether a type's name is a variable, as any single capital letter is."""
    return len(name) == 1 and name.isupper()


def count(number: int, noun: str, plural: str | None = None) -> str:
    """Puts a number before a noun, for messages: `1 axis`, `2 axes`."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
