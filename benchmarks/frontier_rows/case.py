"""What a row consists of, and helpers for writing one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    """A kernel with its arguments, its definition in plain PyTorch, and its peers. All take the same arguments."""

    file: str  # in examples/
    kernel: str
    arguments: list[Any]
    definition: Function  # runs in a wider type. For updates, it gives the new values and writes nothing
    peers: Mapping[str, Function]  # their first call may compile, or fail to import a package
    given: Mapping[str, Any] = field(default_factory=dict)
    gradients: int = 0  # the time includes the gradients of this many leading arguments
    updates: tuple[int, ...] = ()  # the places of the arguments that are written
    tolerance: float | None = None  # by default, that of each result's type
    uncaptured: tuple[str, ...] = ()  # peers that wait for the card, so that no CUDA graph can hold them
    unchecked: tuple[
        str, ...
    ] = ()  # peers that do as much work for another result, so their errors excuse none of ours
    compared: Callable[[Sequence[Any]], list[Any]] = list  # makes of the results what their errors are taken of


@dataclass(frozen=True)
class Row:
    """A case, and the targets for it."""

    name: str
    about: str  # its sizes in words, for the manual
    make: Callable[..., Case]  # takes the sizes, and makes tensors on PyTorch's default device
    sizes: tuple[int, ...]
    tiny_sizes: tuple[int, ...]  # for the emulator
    target: float | None = None  # the least ratio of the best peer's time to ours, once tuned
    most_bytes: float | None = None  # of our peak of memory
    most_memory_ratio: float | None = None  # of our peak to the best peer's
    most_seconds: float | None = None  # the target of a row with no peer, once tuned
    shows_floor: bool = False  # our time is compared with the floor that `explain` gives


def randn(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, dtype=dtype)


def inductor(function: Function) -> Function:
    compiled: Function = torch.compile(function, dynamic=False)
    return compiled
