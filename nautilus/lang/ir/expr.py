"""Typed scalar expressions, shared by all four forms.

Nodes are immutable and interned: equal expressions are one object, so comparing and hashing cost nothing and an
expression is a DAG. Walk it with `nodes` or `rewrite`, which visit each node once and do not recurse.

A node's `dtype` is its type in the language; its value is held in `dtype.carrier`. Indices, sizes and subscripts are
i64. The operands of an Op share a carrier, except the condition of `select`, the subscript of `lookup` and the
operand of a conversion.

    arithmetic   add sub mul div floordiv mod pow neg abs min max        (binary, but for neg and abs)
    bits         bitand bitor bitxor invert shl shr                      (integers)
                 popcount: the set bits of the operand's carrier, as an i32
                 bitcast_T: the bits of the operand, rounded or wrapped to the type T, as a dtype
    tables       lookup(subscript, constants...): any of them if the i64 subscript is outside, so it is always safe
    logic        and or not                                              (bool)
    comparison   lt le gt ge eq ne, isnan isinf                          (give bool)
    functions    atan2, and those of REAL_FUNCTIONS and ROUNDINGS in builtins.py
    random       uniform normal: an f32 from any number of integers, each of its own type
    conversion   cast: rounds or saturates to dtype; promote: converts to dtype's carrier, with no further rounding
    choice       select(condition, then, otherwise)
    overflow     wrapped(x): the i64 x itself, which may have overflowed (see overflow.py)
    masks        shortcut(test, c): the test itself, which holds wherever c does (see mask_bounds.py)
    weakness     weak(element): of a stage whose type its readers decide  (until weak_stages.py has)
    rounding     rounded_mul: a product that is never fused into a sum
    guards       pad(read, value), edge(read)                            (in the Algorithm form only)

`select`, `and` and `or` are lazy, as in Python: a read in an operand that is not reached may be out of bounds.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, reduce
from typing import Any, Self, cast

from nautilus.lang.ir.dtypes import BOOL, I64, DType

_interned: "weakref.WeakValueDictionary[tuple[Any, ...], Expr]" = weakref.WeakValueDictionary()
_lock = threading.Lock()
_NONE: frozenset[str] = frozenset()


def _renew_lock() -> None:
    """Gives a forked child a new lock, since the thread that held the old one is not in the child."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


class Expr:
    """A node of an expression.

    Python's operators on it build integer arithmetic, as for subscripts, and do not simplify.
    """

    __slots__ = ("__weakref__", "args", "dtype", "free", "tensors")
    args: tuple["Expr", ...]
    dtype: DType
    free: frozenset[str]  # names of the variables in it
    tensors: frozenset[str]  # names of the tensors that it reads

    @classmethod
    def _intern(cls, key: Any, field: str, value: Any, args: tuple["Expr", ...], dtype: DType) -> Self:
        identity = (cls, key, args, dtype.name)
        node = _interned.get(identity)
        if node is None:
            node = object.__new__(cls)
            setattr(node, field, value)
            node.args, node.dtype = args, dtype
            node.free = frozenset((value,)) if cls is Var else _NONE.union(*(a.free for a in args))
            node.tensors = (frozenset((value,)) if cls is Read else _NONE).union(*(a.tensors for a in args))
            with _lock:
                node = _interned.setdefault(identity, node)
        return cast(Self, node)

    def with_args(self, args: tuple["Expr", ...]) -> "Expr":
        """Returns the same kind of node with other operands."""
        return self

    def __add__(self, other: "Expr | int") -> "Expr":
        return Op("add", (self, as_expr(other)), self.dtype)

    def __sub__(self, other: "Expr | int") -> "Expr":
        return Op("sub", (self, as_expr(other)), self.dtype)

    def __mul__(self, other: "Expr | int") -> "Expr":
        return Op("mul", (self, as_expr(other)), self.dtype)

    def __floordiv__(self, other: "Expr | int") -> "Expr":
        return Op("floordiv", (self, as_expr(other)), self.dtype)

    def __mod__(self, other: "Expr | int") -> "Expr":
        return Op("mod", (self, as_expr(other)), self.dtype)


class Const(Expr):
    __slots__ = __match_args__ = ("value",)
    value: bool | int | float

    def __new__(cls, value: bool | int | float, dtype: DType = I64) -> Self:
        value = float(value) if dtype.is_float else bool(value) if dtype.kind == "bool" else int(value)
        return cls._intern(repr(value), "value", value, (), dtype)  # by its text: nan is itself, and -0.0 is not 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Const, (self.value, self.dtype)

    def __repr__(self) -> str:
        return repr(self.value)


class Var(Expr):
    """An index, a loop, a dynamic size or a scalar parameter."""

    __slots__ = __match_args__ = ("name",)
    name: str

    def __new__(cls, name: str, dtype: DType = I64) -> Self:
        return cls._intern(name, "name", name, (), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.name, self.dtype)

    def __repr__(self) -> str:
        return self.name


class Read(Expr):
    """An element of an input, a stage or a tile. Its `args` are the subscripts."""

    __slots__ = ("tensor",)
    __match_args__ = ("tensor", "args")
    tensor: str

    def __new__(cls, tensor: str, subscripts: tuple[Expr, ...], dtype: DType) -> Self:
        return cls._intern(tensor, "tensor", tensor, subscripts, dtype)

    def with_args(self, args: tuple[Expr, ...]) -> "Read":
        return Read(self.tensor, args, self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Read, (self.tensor, self.args, self.dtype)

    def __repr__(self) -> str:
        return f"{self.tensor}[{', '.join(map(repr, self.args))}]"


class Op(Expr):
    """An operation on `args`. The module's docstring lists the names."""

    __slots__ = ("name",)
    __match_args__ = ("name", "args")
    name: str

    def __new__(cls, name: str, args: tuple[Expr, ...], dtype: DType) -> Self:
        return cls._intern(name, "name", name, args, dtype)

    def with_args(self, args: tuple[Expr, ...]) -> "Op":
        return Op(self.name, args, self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Op, (self.name, self.args, self.dtype)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.args))})"


ZERO, ONE = Const(0), Const(1)
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)


def as_expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else Const(value)


def as_int(expr: Expr) -> int | None:
    """Returns the value of an integer constant, or None for anything else."""
    return int(expr.value) if isinstance(expr, Const) and expr.dtype.is_integer else None


def less(a: Expr | int, b: Expr | int) -> Expr:
    return Op("lt", (as_expr(a), as_expr(b)), BOOL)


def at_most(a: Expr | int, b: Expr | int) -> Expr:
    return Op("le", (as_expr(a), as_expr(b)), BOOL)


def equal(a: Expr | int, b: Expr | int) -> Expr:
    return Op("eq", (as_expr(a), as_expr(b)), BOOL)


def minimum(a: Expr, b: Expr | int) -> Expr:
    return Op("min", (a, as_expr(b)), a.dtype)


def maximum(a: Expr, b: Expr | int) -> Expr:
    return Op("max", (a, as_expr(b)), a.dtype)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """Builds `then if condition else otherwise`, or returns the branch that a constant condition takes."""
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return Op("select", (condition, then, otherwise), then.dtype)


def product(factors: Iterable[Expr | int]) -> Expr:
    return reduce(Expr.__mul__, factors, as_expr(1))


def conjuncts(condition: Expr) -> list[Expr]:
    """Splits `a and b and ...` into its parts, in order. TRUE has none."""
    parts, stack = [], [condition]
    while stack:
        node = stack.pop()
        if isinstance(node, Op) and node.name == "and":
            stack.extend(reversed(node.args))
        elif node is not TRUE:
            parts.append(node)
    return parts


def all_of(conditions: Iterable[Expr]) -> Expr:
    """Joins conditions with `and`, in order and without repeats."""
    parts = list(dict.fromkeys(part for condition in conditions for part in conjuncts(condition)))
    if FALSE in parts:
        return FALSE
    return reduce(lambda a, b: Op("and", (a, b), BOOL), parts) if parts else TRUE


def nodes(*roots: Expr, enter: Callable[[Expr], bool] = lambda node: True) -> Iterator[Expr]:
    """Yields each distinct node once, operands first.

    A node that `enter` refuses is left out, with all that is under it.
    """
    seen: set[Expr] = set()
    entered: list[Expr] = []
    stack: list[Expr | None] = list(reversed(roots))  # None: the operands of the last node entered are done
    while stack:
        node = stack.pop()
        if node is None:
            yield entered.pop()
        elif node not in seen and enter(node):
            seen.add(node)
            entered.append(node)
            stack += (None, *node.args[::-1])


def reads(*roots: Expr) -> list[Read]:
    """Lists the distinct reads in the expressions, with a read inside a subscript before the read that it is in."""
    return list(_reads(roots))


@lru_cache(maxsize=1 << 12)
def _reads(roots: tuple[Expr, ...]) -> tuple[Read, ...]:
    return tuple(node for node in nodes(*roots, enter=lambda node: bool(node.tensors)) if isinstance(node, Read))


def rewrite(root: Expr, rule: Callable[[Expr], Expr], enter: Callable[[Expr], bool] = lambda node: True) -> Expr:
    """Applies `rule` once to each node, after its operands."""
    done: dict[Expr, Expr] = {}
    for node in nodes(root, enter=enter):
        args = tuple([done.get(arg, arg) for arg in node.args])
        done[node] = rule(node if args == node.args else node.with_args(args))
    return done.get(root, root)


def rebuild(root: Expr, rule: Callable[[Expr, Expr], Expr], enter: Callable[[Expr], bool] = lambda node: True) -> Expr:
    """Applies `rule` as `rewrite` does, but passes it each node twice: as it was, and with its new operands."""
    done: dict[Expr, Expr] = {}
    for node in nodes(root, enter=enter):
        done[node] = rule(node, node.with_args(tuple(done.get(arg, arg) for arg in node.args)))
    return done.get(root, root)


def substitute(root: Expr, values: Mapping[str, Expr]) -> Expr:
    """Replaces variables, all at once."""
    return _substitute(root, tuple(map(values.get, root.free)))


@lru_cache(maxsize=1 << 14)
def _substitute(root: Expr, replacements: tuple[Expr | None, ...]) -> Expr:
    values = {name: value for name, value in zip(root.free, replacements, strict=True) if value is not None}
    return rewrite(
        root,
        lambda node: values[node.name] if isinstance(node, Var) else node,
        enter=lambda node: not values.keys().isdisjoint(node.free),
    )


def replace_reads(root: Expr, rule: Callable[[Read], Expr]) -> Expr:
    """Replaces each read with what `rule` returns for it."""
    return rewrite(root, lambda node: rule(node) if isinstance(node, Read) else node, lambda node: bool(node.tensors))
