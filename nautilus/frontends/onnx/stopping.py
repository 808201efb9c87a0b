"""Stops a model's run whose check has failed, such as that of an index that is read from data."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from nautilus.codegen.cuda.export.device import KERNEL
from nautilus.codegen.cuda.prelude import prelude_for
from nautilus.codegen.module import Launch, Module, Pointer
from nautilus.errors import ArgumentError
from nautilus.frontends.onnx.placing import Home
from nautilus.lang.ir.expr import Const
from nautilus.runtime import gpu
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.launch import Executable
from nautilus.targets import Target

_TRAP = f"""{KERNEL} __launch_bounds__(1) trap_unless(
    const bool* holds) {{
  if (nau::load(holds)) return;
#ifdef NAUTILUS_EMULATOR
  __builtin_trap();
#else
  __trap();
#endif
}}
"""


def trapping_module(target: Target) -> Module:
    """A kernel that makes its stream fail unless a bool is true. It serves where the host cannot wait for the bool."""
    launch = Launch("trap_unless", Const(1), 1, 0, (Pointer("holds"),))
    return Module(f"{prelude_for(_TRAP)}\n{_TRAP}", target, (launch,))


@cache
def _trap_on(card: int) -> Executable:
    module = trapping_module(gpu.target_at_hand(card))
    return Executable(module, cached_binary(module.source, module.target), card)


def stop_unless(outcomes: Sequence[Any], messages: Sequence[str], home: Home) -> None:
    """Raises the message of the first outcome that is false. While a CUDA graph is captured, it adds traps to that."""
    if outcomes and home.card is not None:
        trap, stream = _trap_on(home.card), home.library.stream_getter(home.card)()  # loaded ahead of any capture
        if gpu.is_capturing(stream):
            for outcome in outcomes:
                trap.launch({"holds": home.library.address_of(outcome)}, {}, stream)
            return
    for outcome, message in zip(outcomes, messages, strict=True):
        if not home.get(outcome):
            raise ArgumentError(message)
