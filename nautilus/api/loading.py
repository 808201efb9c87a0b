"""Makes a Kernel from a file or a text."""

import os
from collections.abc import Iterable

from nautilus.api.kernel import Kernel
from nautilus.api.options import Device, Options
from nautilus.api.schedule_cache import CacheEntry
from nautilus.api.variants import Variants
from nautilus.errors import ArgumentError
from nautilus.forks import delaying_forks
from nautilus.lang.sema.specialize import check
from nautilus.lang.syntax.ast import Program
from nautilus.lang.syntax.source import read_text
from nautilus.schedule.problem import Math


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
    return Kernel(_pick(checked_program(read_text(path), os.fspath(path)), kernel, options), {})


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
    """Makes a kernel from the text of a program, as `load` does from a file."""
    options = Options.checked(target, device, math, dynamic)
    if not isinstance(text, str):
        hint = "use nautilus.load(path)" if isinstance(text, os.PathLike) else None
        raise ArgumentError(f"parse takes a string, not a value of type {type(text).__name__}", hint=hint)
    if text.endswith(".nau") and "{" not in text:
        raise ArgumentError("parse takes a program, and this is the path of a file", hint="use nautilus.load(path)")
    return Kernel(_pick(checked_program(text, "<string>"), kernel, options), {})


@delaying_forks()
def checked_program(text: str, file: str) -> Program:
    """Parses a text and checks all that needs no sizes, unless an earlier process has left the result in the cache."""

    def parse_and_check() -> Program:
        from nautilus.lang.syntax import parser  # Lark and its tables take longer than all the rest of a cached call

        return _checked(parser.parse(text, file))

    return program_entry(text, file).read_or_make(Program, parse_and_check)


def program_entry(text: str, file: str) -> CacheEntry:
    return CacheEntry("programs", [file, text])


@delaying_forks()
def variants_of(program: Program, name: str | None, options: Options) -> Variants:
    """Checks a parsed program, and picks one of its defs."""
    return _pick(_checked(program), name, options)


def _checked(program: Program) -> Program:
    from nautilus.schedule.select import check_blocks  # a cached call needs none of the scheduler

    check(program)
    check_blocks(program.schedules)
    return program


def _pick(program: Program, name: str | None, options: Options) -> Variants:
    if not isinstance(name, str | None):
        raise ArgumentError(f"kernel must be the name of a def, not {name!r}")
    return Variants(program, program.definition(name), options)
