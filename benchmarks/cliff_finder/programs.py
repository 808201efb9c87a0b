"""A program under test: a line of PyTorch, and the tensors that it takes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F

TYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64, "i64": torch.int64, "bool": torch.bool}
MODULES = {"torch": torch, "F": F, "aten": torch.ops.aten}  # that a program's code may name

Layout = Literal["", "channels last", "transposed"]


@dataclass(frozen=True)
class Operand:
    """An argument of a program, and how to draw its values."""

    shape: tuple[int, ...]
    dtype: str
    layout: Layout = ""
    scale: float = 1  # of floats; integers are below it
    is_positive: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} {self.layout}".strip()

    def empty(self, device: str) -> Any:
        """A tensor with nothing in it. On the host its pages take no memory until they are touched."""
        order = list(range(len(self.shape)))
        if self.layout == "channels last":
            order.append(order.pop(1))
        if self.layout == "transposed":
            order.append(order.pop(-2))
        return torch.empty_permuted(self.shape, order, dtype=TYPES[self.dtype], device=device)

    def random(self, device: str) -> Any:
        tensor = self.empty(device)
        if self.dtype == "bool":
            return tensor.bernoulli_(0.8)
        if self.dtype == "i64":
            return tensor.random_(math.ceil(self.scale))
        return tensor.uniform_(self.scale / 2, self.scale) if self.is_positive else tensor.normal_(0, self.scale)


@dataclass(frozen=True)
class Program:
    """Statements that leave their result in `y`.

    With a `text`, that .nau kernel stands for Nautilus. Otherwise the statements go through `torch.compile`.
    """

    name: str
    code: str
    operands: Mapping[str, Operand]
    text: str = ""
    helpers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # functions that the code calls
    bytes_between_layers: int = 0  # that may fairly go through memory
    density: float = 1  # the share of its products' terms that no mask leaves out

    def __str__(self) -> str:
        return f"{self.code}  # " + ", ".join(f"{name}: {operand}" for name, operand in self.operands.items())

    @property
    def dtype(self) -> str:
        """The type that it computes in, which is that of its first operand."""
        return next(iter(self.operands.values())).dtype

    def function(self) -> Callable[..., Any]:
        """Makes the Python function. Each is new to `torch.compile`."""
        scope: dict[str, Any] = {**MODULES, **self.helpers}
        exec(f"def program({', '.join(self.operands)}): {self.code}; return y", scope)
        function: Callable[..., Any] = scope["program"]
        return function

    def empty_arguments(self, device: str) -> list[Any]:
        return [operand.empty(device) for operand in self.operands.values()]

    def random_arguments(self, device: str) -> list[Any]:
        torch.manual_seed(0)
        return [operand.random(device) for operand in self.operands.values()]


def tensors_of(result: Any) -> list[Any]:
    """The tensors among a program's results, which may be one or several."""
    return [x for x in (result if isinstance(result, tuple | list) else [result]) if x is not None]
