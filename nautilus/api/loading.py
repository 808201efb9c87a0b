"""From a file or a text to a Kernel."""

import os
from collections.abc import Iterable

from nautilus.api.kernel import Kernel
from nautilus.api.options import Device, Options
from nautilus.api.variants import Variants
from nautilus.errors import ArgumentError
from nautilus.forks import delaying_forks
from nautilus.lang.sema.specialize import check
from nautilus.lang.syntax import parser
from nautilus.lang.syntax.ast import Program
from nautilus.schedule.problem import Math
from nautilus.schedule.select import check_blocks


@delaying_forks()
def load(
    path: str | os.PathLike[str],
    kernel: str | None = None,
    *,
    target: str | None = None,
    device: Device = "auto",
    math: Math = "ieee",
    dynamic: Iterable[str] = (),
) -> Kernel:
    """Reads a .nau file, and checks all that needs no sizes.

    Args:
        kernel: The def to call; by default, the one that no other calls.
        target: Such as "sm_80"; by default the GPU at hand, else "sm_90a".
        device: "gpu", "cpu" for the emulator, or "auto" for a GPU if there is one.
        math: "ieee", or "split" or "tf32" to let products of f32 use tensor cores.
        dynamic: Sizes that are passed at launch, so that one binary serves all their values.
    """
    options = Options.checked(target, device, math, dynamic)
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"load takes the path of a file, not a value of type {type(path).__name__}")
    if isinstance(path, str) and "def " in path and "{" in path and not os.path.exists(path):
        raise ArgumentError("load takes the path of a file, and this is a program", hint="use nautilus.parse(text)")
    if os.fsdecode(path).lower().endswith(".onnx"):
        raise ArgumentError("load takes a .nau file, and this is an ONNX model", hint="use nautilus.from_onnx(path)")
    return Kernel(variants_of(parser.parse_file(path), kernel, options), {})


@delaying_forks()
def parse(
    text: str,
    kernel: str | None = None,
    *,
    target: str | None = None,
    device: Device = "auto",
    math: Math = "ieee",
    dynamic: Iterable[str] = (),
) -> Kernel:
    """Like `load`, from the text of a program."""
    options = Options.checked(target, device, math, dynamic)
    if not isinstance(text, str):
        hint = "use nautilus.load(path)" if isinstance(text, os.PathLike) else None
        raise ArgumentError(f"parse takes a string, not a value of type {type(text).__name__}", hint=hint)
    return Kernel(variants_of(parser.parse(text), kernel, options), {})


@delaying_forks()
def variants_of(program: Program, name: str | None, options: Options) -> Variants:
    if not isinstance(name, str | None):
        raise ArgumentError(f"kernel must be the name of a def, not {name!r}")
    check(program)
    check_blocks(program.schedules)
    return Variants(program, program.definition(name), options)
