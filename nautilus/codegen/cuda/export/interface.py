"""The C functions of an exported kernel: their names, and the order and types of their parameters."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

from nautilus.codegen.cuda.c_syntax import CNames, c_type
from nautilus.errors import ArgumentError
from nautilus.lang.ir.algorithm import Tensor
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Expr, all_of, as_expr, at_most, maximum
from nautilus.lang.ir.printer import print_expr

_MACROS = re.compile(r"I|B\d+")  # of <complex.h> and <termios.h>, which a user may include before the header


@dataclass(frozen=True)
class Part:
    """A tensor of the module that lies inside an input, an output or a workspace."""

    base: str
    offset: Expr  # in bytes


@dataclass(frozen=True)
class Limit:
    """A condition on the dynamic sizes, outside which the module computes something else."""

    holds: Expr
    text: str

    @staticmethod
    def on_product(sizes: Sequence[Expr], most: int, least: int = 0) -> "Limit":
        """The limit `least <= product(sizes) <= most`. It is tested by division, since the product could overflow.

        Only a single size has a `least`.
        """
        room = reduce(lambda left, size: left // maximum(size, 1), sizes[1:], as_expr(most))
        text = f"{' * '.join(map(print_expr, sizes))} <= {most}"
        if least:
            return Limit(all_of([at_most(least, sizes[0]), at_most(sizes[0], room)]), f"{least} <= {text}")
        return Limit(at_most(sizes[0], room), text)


@dataclass(frozen=True)
class Interface:
    """The names and parameters of an export's C functions."""

    name: str  # of the files, and the start of every symbol
    title: str
    inputs: tuple[Tensor, ...]  # all are dense, and aligned for the widest access
    outputs: tuple[Tensor, ...]
    sizes: tuple[str, ...]
    scalars: Mapping[str, DType] = field(default_factory=dict)  # those that the caller passes, as they are declared
    fixed: Mapping[str, bool | int | float] = field(default_factory=dict)  # the other scalars, rounded already
    notes: Mapping[str, str] = field(default_factory=dict)  # on parameters, for the header's reader
    parts: Mapping[str, Part] = field(default_factory=dict)
    limits: tuple[Limit, ...] = ()
    constants: Mapping[str, int | str] = field(default_factory=dict)  # macros of the header, each after the name
    updates: Mapping[str, str] = field(default_factory=dict)  # outputs that are not listed, each with its input

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,199}", self.name):
            hint = "give --name a letter, then letters, digits and underscores, all ASCII"
            raise ArgumentError(f"{self.name!r} cannot name C functions", hint=hint)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.outputs)

    def is_written(self, tensor: Tensor) -> bool:
        return tensor in self.outputs or tensor.name in self.updates.values()

    @cached_property
    def spelt(self) -> dict[str, str]:
        """The C name for each of the user's. None is a word in lower case, which the launcher's own names are."""
        names = CNames()
        wanted = [*(tensor.name for tensor in self.tensors), *self.sizes, *self.scalars, *self.fixed]
        return {name: f"{names[name]}_" if _MACROS.fullmatch(names[name]) else names[name] for name in wanted}

    @property
    def workspace_function(self) -> str:
        parameters = [*(f"int64_t {self.spelt[size]}" for size in self.sizes), "size_t* bytes"]
        return f"nautilus_status {self.name}_workspace_bytes({', '.join(parameters)})"

    @property
    def launch_function(self) -> str:
        spelt = self.spelt
        groups = [
            [f"{'' if self.is_written(x) else 'const '}{_element(x.dtype)}* {spelt[x.name]}" for x in self.inputs],
            [f"{_element(tensor.dtype)}* {spelt[tensor.name]}" for tensor in self.outputs],
            [f"int64_t {spelt[size]}" for size in self.sizes],
            [f"{_value(dtype)} {spelt[name]}" for name, dtype in self.scalars.items()],
            ["void* workspace", "size_t workspace_bytes", "struct CUstream_st* stream"],
        ]
        lines = ",\n    ".join(", ".join(group) for group in groups if group)
        return f"nautilus_status {self.name}_launch(\n    {lines})"

    @property
    def error_function(self) -> str:
        return f"const char* {self.name}_last_error(void)"


def declared(tensor: Tensor) -> str:
    return f"{tensor.dtype}[{', '.join(map(print_expr, tensor.shape))}]"


def _value(dtype: DType) -> str:
    """The C type of a scalar. C has no narrow floats, so those are passed as floats."""
    return f"{dtype.kind}{8 * dtype.bytes}_t" if dtype.is_integer else c_type(dtype.carrier)


def _element(dtype: DType) -> str:
    """The C type that a pointer to a tensor points to. For narrow floats it is void, which needs no cast."""
    return "void" if dtype.is_float and dtype != dtype.carrier else _value(dtype)
