"""Prints the Thread form as CUDA C."""

from collections.abc import Iterable, Iterator

from nautilus.codegen.cuda.c_syntax import CSyntax, c_type
from nautilus.codegen.ir.thread import (
    Address,
    Assign,
    Call,
    Comment,
    Declare,
    For,
    Function,
    If,
    Let,
    Name,
    Operand,
    Statement,
    Store,
    Text,
    statements,
)
from nautilus.codegen.module import Argument, KernelCode, Pointer, Scalar
from nautilus.instructions import UNITS
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import updated_by
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import ONE, Expr, Var
from nautilus.schedule.recurrences.forms import Barrier

BLOCK_INDEX = "blockIdx.x"
TENSOR_MAP = "const __grid_constant__ nau::TensorMap"
_REGISTER_BYTES = 4


def emit(function: Function, symbol: str) -> str:
    return definition(code_of(function), symbol, function.threads, function.cluster)


def code_of(function: Function) -> KernelCode:
    """Prints a kernel's parameters and its body."""
    printer = _Emitter(function)
    parameters = tuple((printer.type_of(name, x), printer.names[name]) for name, x in function.parameters)
    own = sum(array.size * array.dtype.bytes for array in function.arrays.values() if array.space == "private")
    multiplies = any(isinstance(x, Call) and x.function.startswith(tuple(UNITS)) for x in statements(function.body))
    body = "\n".join(printer.block(function.body))
    return KernelCode(parameters, body, function.occupancy, own // _REGISTER_BYTES, multiplies)


def definition(code: KernelCode, symbol: str, threads: int, cluster: int = 1) -> str:
    """The whole text of a kernel."""
    parameters = ",\n    ".join(map(" ".join, code.parameters))
    dimensions = f" __cluster_dims__({cluster}, 1, 1)" if cluster > 1 else ""
    head = f'extern "C" __global__ void __launch_bounds__({threads}, {code.occupancy}){dimensions} {symbol}('
    return "\n".join(filter(None, [f"{head}\n    {parameters}) {{", code.body, "}\n"]))


def comment(text: str) -> str:
    """A line of comment, from which no text can break out."""
    text = text.replace("??/", "?? /")  # in C99 that is a backslash
    return "// " + "".join(c if c.isprintable() and c != "\\" else " " for c in text).rstrip()


class _Emitter:
    def __init__(self, function: Function) -> None:
        self.function, self.spell = function, CSyntax(function.arrays, Ranges(function.intervals))
        self.names = self.spell.names

    def type_of(self, name: str, argument: Argument) -> str:
        if isinstance(argument, Scalar):
            return f"const {c_type(argument.dtype)}"
        if isinstance(argument, Pointer):
            qualifier = "" if name in self.function.written else "const "
            # With __restrict__, a load could be moved past the barrier between it and another thread's store.
            is_passed = updated_by(name) or self.function.barrier != Barrier.LAUNCH
            restrict = "" if name in self.function.written and is_passed else " __restrict__"
            return f"{qualifier}{c_type(self.function.arrays[name].dtype)}*{restrict}"
        return TENSOR_MAP

    def operand(self, operand: Operand) -> str:
        match operand:
            case Address(array, offset):
                return self.spell.address(array, offset)
            case Name(text):
                return self.names[text]
            case Text(text):
                return f'"{text}"'
            case Call(function, args, parameters):
                template = ", ".join(c_type(p) if isinstance(p, DType) else str(p).lower() for p in parameters)
                return f"nau::{function}{f'<{template}>' if template else ''}({', '.join(map(self.operand, args))})"
        return self.spell(operand)

    def block(self, block: Iterable[Statement]) -> Iterator[str]:
        return (f"  {line}" for statement in block for line in self._lines(statement))

    def _lines(self, statement: Statement) -> Iterator[str]:
        names, spell = self.names, self.spell
        match statement:
            case Comment(text):
                yield comment(text)
            case Declare():
                yield self._declaration(statement)
            case Let(name, value, is_mutable):
                dtype = spell.type_of(Var(name, value.dtype))
                yield f"{'' if is_mutable else 'const '}{dtype} {names[name]} = {spell(value)};"
            case Assign(name, value):
                yield f"{names[name]} = {spell(value)};"
            case Store(Address(name, offset), value):
                array = self.function.arrays[name]
                text = spell.stored(value, array.dtype) if isinstance(value, Expr) else self.operand(value)
                if array.space in ("private", "spilled"):
                    yield f"{spell.element(name, offset)} = {text};"
                else:
                    yield f"nau::store({spell.address(name, offset)}, {text});"
            case Call():
                yield f"{self.operand(statement)};"
            case For(name, stop, body, unroll, start, step, batch):
                dtype, counter = spell.type_of(Var(name) + step), names[name]
                advance = f"++{counter}" if step is ONE else f"{counter} += {spell(step)}"
                yield from ["#pragma unroll"] if unroll else [f"#pragma unroll {batch}"] if batch else []
                yield f"for ({dtype} {counter} = {spell(start)}; {counter} < {spell.bound(stop)}; {advance}) {{"
                yield from (*self.block(body), "}")
            case If(condition, body, otherwise):
                yield from (f"if ({spell(condition)}) {{", *self.block(body))
                yield from ("} else {", *self.block(otherwise), "}") if otherwise else "}"

    def _declaration(self, declare: Declare) -> str:
        array = declare.array
        dtype, name = c_type(array.dtype), self.names[array.name]
        if array.space == "private":
            return f"{dtype} {name}[{array.size}];"
        if declare.at:
            return f"{dtype}* const {name} = {self.operand(declare.at)};"
        return f"{dtype}* const {name} = ({dtype}*)(nau::shared_memory() + {array.start});  // {array.size} of them"
