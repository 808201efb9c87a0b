"""The commands and their options. Each imports its work only when it runs, so that `--help` is quick."""

import io
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

import typer

from nautilus import __version__
from nautilus.cli import records
from nautilus.cli.options import (
    Assignments,
    Dynamic,
    File,
    Json,
    KernelName,
    Request,
    Seed,
    TuneOptions,
    items,
    paths,
)
from nautilus.cli.output import reporting
from nautilus.errors import DeviceError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _file_command(command: Callable[..., None]) -> Callable[..., None]:
    """Registers a command that takes a file and the common options, which are the parameters of `Request.of`.

    The command's first parameter gets the Request, and its others are options of its own.
    """
    common, (_, *own) = signature(Request.of).parameters, signature(command).parameters.values()

    def invoke(**values: Any) -> None:
        with reporting(values["as_json"]):
            request = Request.of(**{name: values.pop(name) for name in common})
            command(request, **values)

    parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in (*own, *common.values())]
    invoke.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return app.command(command.__name__, help=command.__doc__)(invoke)


def _commands_for(request: Request, commands: ModuleType) -> ModuleType:
    """Returns `commands` for a .nau file, and for an ONNX model the module that has the same functions for those."""
    if not request.is_onnx:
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


@_file_command
def check(request: Request) -> None:
    """Check a file; with --set, its bounds and hardware limits too."""
    from nautilus.cli import check as commands

    _commands_for(request, commands).check(request)


@_file_command
def run(
    request: Request,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="A=a.npy", help="An input's values; by default random. May be repeated."),
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option("--output", metavar="C=c.npy", help="Where to save an output. May be repeated.")
    ] = None,
    compare: Annotated[bool, typer.Option("--compare/--no-compare", help="Compare with the NumPy reference.")] = True,
    seed: Seed = 0,
) -> None:
    """Run a kernel, and compare its results with the reference."""
    from nautilus.cli import run as commands

    _commands_for(request, commands).run(request, paths(inputs, "--input"), paths(outputs, "--output"), compare, seed)


@_file_command
def schedule(request: Request) -> None:
    """Print the completed schedule: the tuned one if there is one."""
    from nautilus.cli import show as commands

    _commands_for(request, commands).schedule(request)


@_file_command
def emit(
    request: Request,
    form: Annotated[
        Literal["algorithm", "loops", "tile", "kernel", "cuda", "ptx"], typer.Option("--as", help="The form to print.")
    ] = "cuda",
) -> None:
    """Print the generated code, or one of the forms on the way to it."""
    from nautilus.cli import show as commands

    _commands_for(request, commands).emit(request, form)


@_file_command
def explain(
    request: Request,
    profile: Annotated[
        bool, typer.Option("--profile", help="Run it under Nsight Compute, and show the counters beside the estimates.")
    ] = False,
    full: Annotated[bool, typer.Option("--full", help="Report on every kernel and loss, however many.")] = False,
    report: Annotated[
        Path | None, typer.Option("--report", metavar="out.html", help="Also write the full report as a page.")
    ] = None,
) -> None:
    """Estimate how far a call is from peak speed, and say why."""
    from nautilus.cli import show as commands

    _commands_for(request, commands).explain(request, profile, full, report)


@app.command()
def gradient(
    file: File,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--of", metavar="Q,K", help="The inputs whose gradients it gives; by default all that hold floats."
        ),
    ] = None,
    kernel: KernelName = None,
    given: Assignments = None,
    dynamic: Dynamic = None,
    forward: Annotated[
        bool, typer.Option("--forward", help="Print the forward def that saves stages for the backward one.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print a kernel's backward algorithm, as a .nau program."""
    from nautilus.cli import show as commands

    with reporting(as_json):
        request = Request.of(file, kernel, given, dynamic, as_json=as_json)
        commands.gradient(request, items(inputs), forward)


@_file_command
def export(
    request: Request,
    folder: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", readable=False, help="The folder for NAME.h and NAME.cu.")
    ],
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The name of the files and functions; by default the def's."),
    ] = None,
) -> None:
    """Write CUDA source and a C header that need no Python."""
    from nautilus.cli import export as commands

    _commands_for(request, commands).export(request, folder, name)


def _positive(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < float("inf"):
        raise typer.BadParameter(f"{seconds} is not a positive number")
    return seconds


@_file_command
def tune(
    request: Request,
    tuner: Annotated[
        str | None, typer.Option("--tuner", metavar="NAME", help="One that `nautilus tuners` lists; by default guided.")
    ] = None,
    cost_model: Annotated[
        str | None,
        typer.Option("--cost-model", metavar="NAME", help="One that `nautilus tuners` lists; by default boosted."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option("--trials", min=1, metavar="N", help="Try at most N candidates.")
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option("--seconds", metavar="S", callback=_positive, help="The time limit; on a GPU, 60 by default."),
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
) -> None:
    """Search for the fastest schedule, and record it for later calls."""
    from nautilus.cli import tune as commands
    from nautilus.tuners.budget import Budget
    from nautilus.tuners.protocol import DEFAULT_TUNER

    budget = replace(Budget.checked(trials, seconds), start=request.start)
    tuner = DEFAULT_TUNER if tuner is None else tuner
    _commands_for(request, commands).tune(request, TuneOptions(tuner, cost_model, budget, seed, write, report, workers))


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
    """Run the language server, on standard input and output."""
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
