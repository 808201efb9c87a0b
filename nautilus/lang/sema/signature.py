"""Binds the sizes and types in a def's signature to the tensors that it is given."""

from collections.abc import Mapping, Sequence

from nautilus.lang.arith.simplify import Linear, linear, simplify
from nautilus.lang.ir.builtins import TYPES, count
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Expr, Var, as_int
from nautilus.lang.ir.limits import MAX_EXTENT
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.drafts import Drafts
from nautilus.lang.sema.elaborate import Elaborator
from nautilus.lang.sema.extents import differ
from nautilus.lang.sema.types import Value
from nautilus.lang.syntax.ast import Definition, Identifier, Node, Param, walk

_UNKNOWN = Var("?")


class Mismatch(Exception):
    """An argument does not fit its parameter. The caller catches it and adds the place, which only it knows."""

    def __init__(self, param: str, message: str, hint: str | None = None) -> None:
        super().__init__(param, message, hint)
        self.param, self.message, self.hint = param, message, hint


def written(node: Node) -> str:
    """Returns the source text of a node."""
    span = node.span
    return span.line_text[span.column - 1 : span.column - 1 + span.length]


class Signature:
    """Solves for a def's sizes, consts and type variables. `scope` holds those that are known so far."""

    def __init__(self, drafts: Drafts, definition: Definition, given: Mapping[str, Expr | DType]) -> None:
        self.scope: dict[str, Value | DType] = {}
        self._drafts, self._definition, self._elaborator = drafts, definition, Elaborator(drafts)
        self._origins: dict[str, str] = {}
        self._integers = {*definition.sizes, *(param.name.text for param in definition.consts)}
        self.assume(given)

    def assume(self, given: Mapping[str, Expr | DType]) -> None:
        """Takes these values as given."""
        for name, value in given.items():
            self.scope[name] = value if isinstance(value, DType) else Value(value, weak=True)
            self._origins[name] = "as given"

    def dtype(self, param: Param) -> DType:
        assert param.type is not None
        found = TYPES.get(param.type.text) or self.scope[param.type.text]
        assert isinstance(found, DType)
        return found

    def known_dtype(self, param: Param) -> DType | None:
        """Returns a parameter's type, or None while its type variable has no value."""
        assert param.type is not None
        return self.dtype(param) if param.type.text in TYPES or param.type.text in self.scope else None

    def shape(self, param: Param) -> tuple[Expr, ...]:
        shape = tuple(self._elaborator.size(node, self.scope, "an extent") for node in param.shape or ())
        for axis, (node, length) in enumerate(zip(param.shape or (), shape, strict=True)):
            if not 0 <= (as_int(length) or 0) <= MAX_EXTENT:
                problem = "negative" if (as_int(length) or 0) < 0 else "above the limit of 2**48"
                message = f"axis {axis} of {param.name.text} would be {problem}: {self._explain(node, length)}"
                raise Mismatch(param.name.text, message)
        return shape

    def missing(self) -> list[str]:
        """Lists the sizes, consts and type variables that have no value yet."""
        consts = (param.name.text for param in self._definition.consts)
        names = (*self._definition.sizes, *consts, *self._definition.type_variables)
        return [name for name in names if name not in self.scope]

    def require_all(self) -> None:
        if missing := self.missing():
            example = ", ".join(f"{n}={'f32' if n in self._definition.type_variables else 64}" for n in missing)
            message = f"{self._definition.name} needs a value for {', '.join(missing)}"
            raise Mismatch(
                missing[0], message, f"give {'it' if len(missing) == 1 else 'them'} by name, as in {example}"
            )

    def match_type(self, param: Param, dtype: DType) -> None:
        """Checks an argument's type, and binds the parameter's type variable if it has no value yet."""
        assert param.type is not None
        name, declared = param.name.text, param.type.text
        if declared in self._definition.type_variables and declared not in self.scope:
            self.scope[declared], self._origins[declared] = dtype, f"from {name}"
        if self.dtype(param) != dtype:
            why = f" ({declared}, {self._origins[declared]})" if declared in self._origins else ""
            raise Mismatch(name, f"{name} must be {self.dtype(param)}{why}, but it is {dtype}")

    def match_shapes(self, shapes: Mapping[str, tuple[Expr, ...]]) -> None:
        """Solves for every size that can be, fills in the defaults of consts, and checks the shapes."""
        axes: list[tuple[str, int, Node, Expr]] = []
        for param in self._definition.inputs + self._definition.outputs:
            name, nodes = param.name.text, param.shape or ()
            if name in shapes and len(shapes[name]) != len(nodes):
                wanted = f"{count(len(nodes), 'axis', 'axes')}, [{', '.join(map(written, nodes))}]"
                raise Mismatch(name, f"{name} must have {wanted}, but its shape is {_show(shapes[name])}")
            axes += [(name, axis, node, shapes[name][axis]) for axis, node in enumerate(nodes) if name in shapes]
        self._solve_all(axes)
        for name, axis, node, length in axes:
            if not self._unknown(node):
                wanted_length = self._elaborator.size(node, self.scope, "an extent")
                if differ(wanted_length, length, self._drafts.sizes_known):
                    message = f"axis {axis} of {name} must be {self._explain(node, wanted_length)}"
                    raise Mismatch(name, f"{message}, but its shape is {_show(shapes[name])}")

    def _solve_all(self, axes: Sequence[tuple[str, int, Node, Expr]]) -> None:
        """Solves each extent that has one unknown, and applies defaults, until nothing more follows."""
        defaults = {param.name.text: param.default for param in self._definition.consts if param.default}
        known = -1
        while known != len(self.scope):
            known = len(self.scope)
            for name, axis, node, length in sorted(axes, key=lambda entry: not isinstance(entry[2], Identifier)):
                unknown = self._unknown(node)
                if len(unknown) == 1 and unknown[0] not in defaults:
                    self._solve(unknown[0], name, axis, node, length)
            for name, default in defaults.items():
                if name not in self.scope and not self._unknown(default):
                    value = self._elaborator.size(default, self.scope, f"the default of {name}")
                    self.scope[name], self._origins[name] = Value(value, weak=True), "by default"

    def _names(self, node: Node) -> list[str]:
        names = (part.text for part in walk(node) if isinstance(part, Identifier) and part.text in self._integers)
        return list(dict.fromkeys(names))

    def _unknown(self, node: Node) -> list[str]:
        return [name for name in self._names(node) if name not in self.scope]

    def _solve(self, size: str, name: str, axis: int, node: Node, length: Expr) -> None:
        """Binds `size` so that the extent `node` equals `length`, if the extent is linear in it."""
        solution = length
        if not isinstance(node, Identifier):
            form = linear(self._elaborator.size(node, {**self.scope, size: Value(_UNKNOWN, True)}, "an extent"))
            factor = form.terms.get(_UNKNOWN, 0)
            rest = (form - Linear({_UNKNOWN: factor})).expr
            if not factor or _UNKNOWN.name in rest.free:
                return
            solution = simplify((length - rest) // factor if factor > 0 else (rest - length) // -factor)
            is_negative = (as_int(solution) or 0) < 0 and size in self._definition.sizes
            if is_negative or differ(solution * factor + rest, length, self._drafts.sizes_known):
                message = (
                    f"axis {axis} of {name} must be {written(node)}, but no {size} makes that {print_expr(length)}"
                )
                raise Mismatch(name, message)
        self.scope[size], self._origins[size] = Value(solution, weak=True), f"from axis {axis} of {name}"

    def _explain(self, node: Node, length: Expr) -> str:
        """Says how an extent got its value, for errors: `K // 2 = 8 (K = 16, from axis 1 of X)`."""
        if isinstance(node, Identifier):
            return f"{node.text} = {print_expr(length)} ({self._origins[node.text]})"
        values = ((name, self.scope[name]) for name in self._names(node))
        parts = [f"{name} = {print_expr(v.expr)}, {self._origins[name]}" for name, v in values if isinstance(v, Value)]
        return f"{written(node)} = {print_expr(length)} ({'; '.join(parts)})" if parts else print_expr(length)


def _show(shape: tuple[Expr, ...]) -> str:
    return f"[{', '.join(map(print_expr, shape))}]"
