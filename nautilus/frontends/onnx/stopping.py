"""Stops a model's run whose check has failed, such as that of an index that is read from data."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from nautilus.codegen.cuda.export.device import KERNEL
from nautilus.codegen.cuda.prelude import prelude_for
from nautilus.codegen.module import Launch, Module, Pointer
from nautilus.errors import ArgumentError
from nautilus.frontends.onnx.devices import ArrayDevice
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
def _trap_on(gpu_number: int) -> Executable:
    module = trapping_module(gpu.target_at_hand(gpu_number))
    return Executable(module, cached_binary(module.source, module.target), gpu_number)


def stop_unless(outcomes: Sequence[Any], messages: Sequence[str], device: ArrayDevice) -> None:
    """Raises the message of the first outcome that is false. While a CUDA graph is captured, it adds traps to that."""
    if outcomes and device.gpu_number is not None:
        trap = _trap_on(device.gpu_number)  # loaded ahead of any capture
        stream = device.library.stream_getter(device.gpu_number)()
        if gpu.is_capturing(stream):
            for outcome in outcomes:
                trap.launch({"holds": device.library.address_of(outcome)}, {}, stream)
            return
    for outcome, message in zip(outcomes, messages, strict=True):
        if not device.get(outcome):
            raise ArgumentError(message)
