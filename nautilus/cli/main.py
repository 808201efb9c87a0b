"""The commands and their options. Each imports its work only when it runs, so that `--help` is quick."""

import io
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated, Literal

import typer

from nautilus import __version__
from nautilus.cli import records
from nautilus.cli.options import (
    Assignments,
    DeviceName,
    Dynamic,
    File,
    Json,
    KernelName,
    MathMode,
    Request,
    Seed,
    TargetName,
    items,
    paths,
)
from nautilus.cli.output import reporting
from nautilus.errors import DeviceError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _commands_for(file: Path, commands: ModuleType) -> ModuleType:
    """Returns the module that serves this kind of file.

    That of ONNX models has the same functions as those of .nau files.
    """
    if file.suffix.lower() != ".onnx":
        return commands
    from nautilus.frontends.onnx.loading import require_onnx

    require_onnx()
    return import_module("nautilus.cli.onnx_commands")


def _version(wanted: bool) -> None:
    if wanted:
        print(f"nautilus {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile tensor programs in .nau files, and ONNX models, to CUDA, and tune them."""


@app.command()
def check(
    file: File,
    kernel: KernelName = None,
    given: Assignments = None,
    dynamic: Dynamic = None,
    target: TargetName = None,
    device: DeviceName = "auto",
    math: MathMode = "ieee",
    as_json: Json = False,
) -> None:
    """Check a file; with --set, its bounds and hardware limits too."""
    from nautilus.cli import check as commands

    with reporting(as_json):
        _commands_for(file, commands).check(Request.of(file, kernel, given, dynamic, target, device, math, as_json))


@app.command()
def run(
    file: File,
    kernel: KernelName = None,
    given: Assignments = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="A=a.npy", help="An input's values; by default random. May be repeated."),
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option("--output", metavar="C=c.npy", help="Where to save an output. May be repeated.")
    ] = None,
    compare: Annotated[bool, typer.Option("--compare/--no-compare", help="With the NumPy reference.")] = True,
    seed: Seed = 0,
    dynamic: Dynamic = None,
    target: TargetName = None,
    device: DeviceName = "auto",
    math: MathMode = "ieee",
    as_json: Json = False,
) -> None:
    """Run a kernel, and compare its results with the reference."""
    from nautilus.cli import run as commands

    with reporting(as_json):
        request = Request.of(file, kernel, given, dynamic, target, device, math, as_json)
        _commands_for(file, commands).run(request, paths(inputs, "--input"), paths(outputs, "--output"), compare, seed)


@app.command()
def schedule(
    file: File,
    kernel: KernelName = None,
    given: Assignments = None,
    dynamic: Dynamic = None,
    target: TargetName = None,
    device: DeviceName = "auto",
    math: MathMode = "ieee",
    as_json: Json = False,
) -> None:
    """Print the completed schedule: the tuned one if there is one."""
    from nautilus.cli import show as commands

    with reporting(as_json):
        _commands_for(file, commands).schedule(Request.of(file, kernel, given, dynamic, target, device, math, as_json))


@app.command()
def emit(
    file: File,
    form: Annotated[
        Literal["algorithm", "loops", "tile", "kernel", "cuda", "ptx"], typer.Option("--as", help="The form to print.")
    ] = "cuda",
    kernel: KernelName = None,
    given: Assignments = None,
    dynamic: Dynamic = None,
    target: TargetName = None,
    device: DeviceName = "auto",
    math: MathMode = "ieee",
    as_json: Json = False,
) -> None:
    """Print the generated code, or one of the forms on the way to it."""
    from nautilus.cli import show as commands

    with reporting(as_json):
        _commands_for(file, commands).emit(
            Request.of(file, kernel, given, dynamic, target, device, math, as_json), form
        )


@app.command()
def explain(
    file: File,
    profile: Annotated[
        bool, typer.Option("--profile", help="Run it under Nsight Compute, and show the counters beside the estimates.")
    ] = False,
    full: Annotated[bool, typer.Option("--full", help="Report on every kernel and loss, however many.")] = False,
    report: Annotated[
        Path | None, typer.Option("--report", metavar="out.html", help="Also write the full report as a page.")
    ] = None,
    kernel: KernelName = None,
    given: Assignments = None,
    dynamic: Dynamic = None,
    target: TargetName = None,
    device: DeviceName = "auto",
    math: MathMode = "ieee",
    as_json: Json = False,
) -> None:
    """Estimate what a call costs above its floor, and say why."""
    from nautilus.cli import show as commands

    with reporting(as_json):
        _commands_for(file, commands).explain(
            Request.of(file, kernel, given, dynamic, target, device, math, as_json), profile, full, report
        )


@app.command()
def gradient(
    file: File,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--of", metavar="Q,K", help="The inputs whose gradients it gives; by default all of floats."),
    ] = None,
    kernel: KernelName = None,
    given: Assignments = None,
    dynamic: Dynamic = None,
    forward: Annotated[
        bool, typer.Option("--forward", help="Print the forward def that also gives what the backward one takes.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print a kernel's backward algorithm, as a .nau program."""
    from nautilus.cli import show as commands

    with reporting(as_json):
        request = Request.of(file, kernel, given, dynamic, None, "auto", "ieee", as_json)
        commands.gradient(request, items(inputs), forward)


@app.command()
def export(
    file: File,
    folder: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", readable=False, help="The folder for NAME.h and NAME.cu.")
    ],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Of the files and functions; by default the def's.")
    ] = None,
    kernel: KernelName = None,
    given: Assignments = None,
    dynamic: Dynamic = None,
    target: TargetName = None,
    device: DeviceName = "auto",
    math: MathMode = "ieee",
    as_json: Json = False,
) -> None:
    """Write CUDA source, a C header and a launcher that need no Python."""
    from nautilus.cli import export as commands

    with reporting(as_json):
        _commands_for(file, commands).export(
            Request.of(file, kernel, given, dynamic, target, device, math, as_json), folder, name
        )


def _positive(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < float("inf"):
        raise typer.BadParameter(f"{seconds} is not a positive number")
    return seconds


@app.command()
def tune(
    file: File,
    kernel: KernelName = None,
    given: Assignments = None,
    tuner: Annotated[
        str | None, typer.Option("--tuner", metavar="NAME", help="One that `nautilus tuners` lists; by default guided.")
    ] = None,
    cost_model: Annotated[
        str | None, typer.Option("--cost-model", metavar="NAME", help="Likewise; by default boosted.")
    ] = None,
    trials: Annotated[int | None, typer.Option("--trials", min=1, metavar="N", help="The most candidates.")] = None,
    seconds: Annotated[
        float | None,
        typer.Option("--seconds", metavar="S", callback=_positive, help="The most time; on a GPU, 60 by default."),
    ] = None,
    write: Annotated[bool, typer.Option("--write", help="Put the winner into FILE, under a when(...).")] = False,
    report: Annotated[
        Path | None, typer.Option("--report", metavar="out.html", help="Write a page about the search.")
    ] = None,
    workers: Annotated[
        str | None,
        typer.Option("--workers", metavar="ray://HOST:PORT", help="A Ray cluster; or ray, for this machine's GPUs."),
    ] = None,
    seed: Seed = 0,
    dynamic: Dynamic = None,
    target: TargetName = None,
    device: DeviceName = "auto",
    math: MathMode = "ieee",
    as_json: Json = False,
) -> None:
    """Search for the fastest schedule, and record it for later calls."""
    from nautilus.tuners.budget import Budget

    budget = Budget.checked(trials, seconds)  # its time includes the imports
    from nautilus.cli import tune as commands

    with reporting(as_json):
        request = Request.of(file, kernel, given, dynamic, target, device, math, as_json)
        _commands_for(file, commands).tune(request, tuner, budget, seed, write, cost_model, report, workers)


@app.command()
def tuners(
    check: Annotated[
        str | None, typer.Option("--check", metavar="NAME", help="Run the conformance suite on a tuner or cost model.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the installed tuners and cost models."""
    from nautilus.cli import tune as commands

    with reporting(as_json):
        if check is None:
            commands.tuners(as_json)
        else:
            commands.check_plugin(check, as_json)


@app.command()
def lsp(
    stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = True,  # the only transport; some editors pass it
) -> None:
    """Serve an editor by the Language Server Protocol, on standard input and output."""
    with reporting(as_json=False):
        try:
            import_module("pygls.lsp.server")
        except ImportError as error:
            hint = "install the extra `lsp`: pip install -e '.[lsp]' in the folder of Nautilus, or pip install -U pygls"
            raise DeviceError(f"the language server needs the pygls package: {error}", hint=hint) from None
    from nautilus.lsp.server import serve

    raise typer.Exit(serve(preload=[__name__]))


app.add_typer(records.app, name="records")


def main() -> None:
    """Runs the `nautilus` command."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a user's names may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="nautilus")
