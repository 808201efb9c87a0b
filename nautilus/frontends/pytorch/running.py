"""What PyTorch calls in place of a graph, and the steps of a graph that PyTorch takes itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx.node import map_aggregate

from nautilus.frontends.compile.memory import Ints
from nautilus.frontends.pytorch.memory import TorchMemory
from nautilus.frontends.pytorch.modes import Mode, is_on

Modes = tuple[Mode, ...]

#: A key in the `meta` of an argument that a graph changes: the position of its new value among the results.
NEW_VALUE = "nautilus_new_value"
#: A key in the `meta` of an argument of a backward graph: whether nothing else can read its memory, now or later.
DONATED = "nautilus_donated"


class Runnable(ABC):
    """What AOTAutograd calls in place of a graph."""

    def __init__(self) -> None:
        self._boxed_call = True  # it is given a list to empty, so that saved activations are freed as they are used

    @abstractmethod
    def __call__(self, arguments: list[Any]) -> Any: ...


def by_mode(modes: Modes, compile_for: Callable[[Modes], Runnable]) -> Runnable:
    """Gives the code of a graph that depends on some settings. `compile_for` is given those of them that are on."""
    return _ByMode(modes, compile_for) if modes else compile_for(())


class _ByMode(Runnable):
    """Runs the code for those of some `modes` that are on at each call, and compiles that when it is first needed."""

    def __init__(self, modes: Modes, compile_for: Callable[[Modes], Runnable]) -> None:
        super().__init__()
        self._modes, self._compiled = modes, cache(compile_for)
        self._compiled(tuple(filter(is_on, modes)))

    def __call__(self, arguments: list[Any]) -> Any:
        return self._compiled(tuple(filter(is_on, self._modes)))(arguments)


@dataclass(frozen=True)
class Operand:
    """Stands for an array in a template: nested arguments or results, of which the rest is known."""

    at: int


def filled(template: Any, operands: list[Any]) -> Any:
    return map_aggregate(template, lambda x: operands[x.at] if type(x) is Operand else x)


@dataclass(frozen=True)
class FrameworkCall:
    """A step that PyTorch takes, at known sizes."""

    target: Callable[..., Any]
    template: Any  # its arguments, and its keywords
    strides: Ints | None = None  # that kernels assume of its result

    def __call__(self, operands: list[Any]) -> Any:
        args, kwargs = filled(self.template, operands)
        result = self.target(*args, **kwargs)
        return result if self.strides is None else TorchMemory.conform(result, self.strides)


def view_of(base: Any, base_strides: Ints, shape: Ints, strides: Ints, offset: int) -> Any:
    """Takes a view of a tensor, which is copied first if it has other strides than the view assumes."""
    return TorchMemory.view(TorchMemory.conform(base, base_strides), shape, strides, offset)


def sent_to(number: Any, device: Any) -> Any:
    """Sends a number to a GPU as a kernel's argument, for a CUDA graph cannot capture a copy from the host."""
    return torch.full((), number.item(), dtype=number.dtype, device=device)
