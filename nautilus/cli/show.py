"""`nautilus schedule`, `nautilus emit`, `nautilus gradient` and `nautilus explain`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from nautilus.api.arguments import Arguments
from nautilus.api.kernel import EmitForm, Kernel
from nautilus.cli.options import Request
from nautilus.cli.output import finish, note
from nautilus.errors import ArgumentError
from nautilus.runtime.files import write_atomically
from nautilus.tuners.explain.page import check_report_path
from nautilus.tuners.explain.reports import NOTHING_WAS_RUN
from nautilus.tuners.results import format_seconds


def schedule(request: Request) -> None:
    """Prints the schedule that a call would use, with a note if it comes from a tuning record."""
    variants = request.load()
    instance = variants.bind_call(Arguments(request.given))
    variant = variants.variant(instance.alone)
    choice = variant.choice
    facts: dict[str, object] = {
        "kernel": variants.definition.name,
        "target": instance.problem.target.name,
        "origin": choice.origin,
        "schedule": variant.text,
    }
    if record := choice.record:
        if choice.borrowed:
            sizes = ", ".join(f"{name}={size}" for name, size in record.key.sizes.items())
            origin = f"the choices are those of the nearest tuning record, for {sizes or 'other strides'}"
        else:
            facts |= {"seconds": record.seconds, "measured": record.measured}
            origin = f"tuned: {format_seconds(record.seconds)} ({record.provenance})"
        if not request.as_json:
            note(origin)
    finish(request.as_json, facts, variant.text)


def emit(request: Request, form: EmitForm) -> None:
    """Prints the generated code, or an intermediate form."""
    kernel = Kernel(request.load(), request.given)
    text = kernel.emit(form)
    finish(request.as_json, {"kernel": kernel.name, "form": form, "text": text}, text)


def gradient(request: Request, inputs: Sequence[str], forward: bool) -> None:
    """Prints the def that gives the gradients of these inputs; with `forward`, the one that saves stages for it."""
    if request.is_onnx:
        raise ArgumentError("gradient takes a .nau file, and this is an ONNX model")
    backward = Kernel(request.load(), request.given).gradient(*inputs)
    kernel = backward.forward if forward else backward
    if kernel is None:
        raise ArgumentError(
            f"{backward.name} takes no saved stage", hint="run the kernel itself, and leave out --forward"
        )
    finish(request.as_json, {"kernel": kernel.name, "text": kernel.text}, kernel.text)


def explain(request: Request, profile: bool, full: bool, report: Path | None) -> None:
    """Prints the estimates for a call and its launches; with `profile`, Nsight Compute's counters too."""
    page = check_report_path(report) if report else None
    variants = request.load()
    explanation = Kernel(variants, request.given).explain()
    facts, text = {"estimated": True, **asdict(explanation)}, explanation.text(full)
    if page:
        try:
            write_atomically(page, explanation.html().encode(errors="replace"), is_users=True)
        except OSError as error:
            raise ArgumentError(f"cannot write the report to {report}: {error.strerror or error}") from None
        facts["report"] = str(report)
    if profile:
        from nautilus.cli.profile import counters

        facts["profile"], table = counters(variants, Arguments(request.given))
        text = f"{text.replace(NOTHING_WAS_RUN, '', 1)}\n\n{table}"
    finish(request.as_json, facts, text)
