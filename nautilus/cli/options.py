"""The options that several commands share, and the Request that they make up.

A malformed `NAME=VALUE` list is a usage error.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from nautilus.errors import ArgumentError
from nautilus.lang.settings import Setting, parse_setting
from nautilus.targets import TARGETS, target_named

if TYPE_CHECKING:
    from nautilus.api.options import Options
    from nautilus.api.variants import Variants
    from nautilus.tuners.budget import Budget


def _target(name: str | None) -> str | None:
    try:
        return None if name is None else target_named(name).name
    except ArgumentError as error:
        raise typer.BadParameter(f"{error.message}; {error.hint}") from None


File = Annotated[Path, typer.Argument(metavar="FILE", help="A .nau file, or an .onnx model.", readable=False)]
KernelName = Annotated[
    str | None, typer.Option("--kernel", metavar="NAME", help="The def to use; by default the one that no other calls.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="M=4096,T=bf16", help="Sizes, types, consts and scalars. May be repeated."),
]
Dynamic = Annotated[
    list[str] | None,
    typer.Option("--dynamic", metavar="M,N", help="Sizes that are passed at launch, and not compiled in."),
]
TargetName = Annotated[
    str | None,
    typer.Option(
        "--target",
        metavar="SM",
        callback=_target,
        help=f"{', '.join(TARGETS)}, or a later one. By default the GPU at hand, else sm_90a.",
    ),
]
DeviceName = Annotated[
    Literal["auto", "gpu", "cuda", "cpu"],
    typer.Option("--device", help="cuda means gpu. cpu runs in the emulator, and tunes on estimates."),
]
MathMode = Annotated[
    Literal["ieee", "split", "tf32"], typer.Option("--math", help="Whether f32 matmuls may use tensor cores.")
]
Seed = Annotated[int, typer.Option("--seed", min=0, metavar="N", help="The seed for all that is random.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def items(lists: Iterable[str] | None) -> list[str]:
    """Splits the comma-separated values of a repeated option into one list."""
    return [item.strip() for text in lists or () for item in text.split(",") if item.strip()]


def settings(lists: Iterable[str] | None) -> dict[str, Setting]:
    """Parses the values of --set. A later value of a name replaces an earlier one."""
    return {name: parse_setting(text) for name, text in (_pair(item, "--set", "M=4096") for item in items(lists))}


def paths(pairs: Iterable[str] | None, option: str) -> dict[str, Path]:
    """Parses `NAME=PATH` pairs. Commas do not separate them, since a path may hold one."""
    found: dict[str, Path] = {}
    for name, path in (_pair(pair, option, "A=a.npy") for pair in pairs or ()):
        if name in found:
            raise typer.BadParameter(f"{name} is named twice", param_hint=option)
        found[name] = Path(path).expanduser()  # a shell leaves a tilde after = as it is
    return found


def _pair(text: str, option: str, example: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise typer.BadParameter(f"{text!r} is not of the form NAME=VALUE, such as {example}", param_hint=option)
    return name, value


@dataclass(frozen=True)
class Request:
    """The file, kernel, values and compiler options that a command was given."""

    file: Path
    kernel: str | None
    given: Mapping[str, Setting]
    options: "Options"
    as_json: bool
    start: float  # by `time.monotonic`, before the compiler was imported, which counts towards a search's time

    @staticmethod
    def of(
        file: File,
        kernel: KernelName = None,
        given: Assignments = None,
        dynamic: Dynamic = None,
        target: TargetName = None,
        device: DeviceName = "auto",
        math: MathMode = "ieee",
        as_json: Json = False,
    ) -> "Request":
        """Parses and checks the raw options. This signature declares them for all the commands that take a file."""
        start = time.monotonic()
        from nautilus.api.options import Options

        values = settings(given)
        return Request(file, kernel, values, Options.checked(target, device, math, items(dynamic)), as_json, start)

    @property
    def is_onnx(self) -> bool:
        return self.file.suffix.lower() == ".onnx"

    def load(self) -> "Variants":
        """Parses the .nau file, and returns the variants of the chosen kernel."""
        from nautilus.api.loading import variants_of
        from nautilus.lang.syntax.parser import parse_file

        return variants_of(parse_file(self.file), self.kernel, self.options)


@dataclass(frozen=True)
class TuneOptions:
    """The options that only `nautilus tune` has."""

    tuner: str
    cost_model: str | None
    budget: "Budget"
    seed: int
    write: bool
    report: Path | None
    workers: str | None
