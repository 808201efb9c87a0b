"""Decomposes the `_foreach` operators of optimizers into an ordinary operator for each tensor.

Those fuse like any others, and the linker gives the kernels of many tensors one launch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

aten = torch.ops.aten

_UNARY = (
    "abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac log log10 log1p log2 neg reciprocal round rsqrt "
    "sigmoid sign sin sinh sqrt tan tanh trunc"
)
_OTHERS = "add sub mul div pow lerp clamp_min clamp_max clone max mm"

#: What each operator does to one tensor. The arguments are in the order of its schema.
_FOR_ONE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in f"{_UNARY} {_OTHERS}".split()},
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "maximum": torch.clamp_min,  # which also takes a number
    "minimum": torch.clamp_max,
    "copy": aten.copy.default,
    "zero": torch.zeros_like,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
}
_LEFT_WHOLE = ("addcmul.Tensor", "addcdiv.Tensor")  # their factors are in a tensor on the host


def _for_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    """Calls a function for each position in the lists among some arguments. The other arguments go to every call."""

    def item(argument: Any, at: int) -> Any:
        return argument[at] if isinstance(argument, list | tuple) else argument

    length = next(len(x) for x in args if isinstance(x, list | tuple))
    return [
        function(*(item(x, at) for x in args), **{name: item(x, at) for name, x in kwargs.items()})
        for at in range(length)
    ]


def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    """The decomposition of each functional overload that this version of PyTorch has."""
    table: dict[Any, Callable[..., Any]] = {}
    for name, function in _FOR_ONE.items():
        packet = getattr(aten, f"_foreach_{name}", None)
        for overload in packet.overloads() if packet else ():
            target = getattr(packet, overload)
            if not target._schema.is_mutable and f"{name}.{overload}" not in _LEFT_WHOLE:
                table[target] = partial(_for_each, function)
    return table
