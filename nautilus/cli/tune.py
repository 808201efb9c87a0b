"""`nautilus tune` and `nautilus tuners`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from nautilus.api import tuning
from nautilus.api.arguments import Arguments
from nautilus.cli.options import Request, TuneOptions
from nautilus.cli.output import INTERRUPTED, describe, finish, note, print_error, table
from nautilus.cli.write_winner import check_writable, without_winners, write_winner
from nautilus.errors import NautilusError, TuningError, suggest
from nautilus.tuners.protocol import DEFAULT_COST_MODEL, DEFAULT_TUNER
from nautilus.tuners.registry import installed_cost_models, installed_tuners, load_cost_model, load_tuner
from nautilus.tuners.results import Progress, format_seconds


def tune(request: Request, search: TuneOptions) -> None:
    """Runs a search and prints the winner. With --write it also puts the winner into the file."""
    variants, arguments, report = request.load(), Arguments(request.given), search.report
    cost_model = DEFAULT_COST_MODEL if search.cost_model is None else search.cost_model
    if search.write:
        variants = without_winners(variants)
        check_writable(request.file, variants, arguments)
    with _progress_bar() as progress:
        result = tuning.tune(
            variants,
            arguments,
            search.tuner,
            search.budget,
            search.seed,
            progress,
            cost_model=cost_model,
            workers=search.workers,
            report=report,
        )
    notes, status = list(result.notes), INTERRUPTED if result.interrupted else 0
    if result.report:
        notes.append(f"the report is in {report}")
    elif report:  # it could not be written, and a note says why
        status = status or 1
    bound = variants.bind_call(arguments)
    if variants.written(bound.problem, bound.sizes) != without_winners(variants).written(bound.problem, bound.sizes):
        notes.append("the file's winner leaves nothing to choose: --write searches anew, and replaces it")
    written: dict[str, object] = {"written": None}
    if search.write and result.interrupted:
        notes.append(f"{request.file} is left as it was")
    elif search.write:
        try:
            write_winner(request.file, variants, arguments)
            written["written"] = str(request.file)
            notes.append(f"the schedule is now in {request.file}")
        except NautilusError as error:  # the winner is still worth printing
            print_error(error)
            written["error"], status = describe(error), 1
    name, target = variants.definition.name, request.options.target_for(None)
    facts = {
        "kernel": name,
        "target": target.name,
        "card": result.card,
        "tuner": search.tuner,
        "cost_model": cost_model,
        "seconds": result.seconds,
        "measured": result.measured,
        "spread": result.spread,
        "trials": result.trials,
        "failures": result.failures,
        "notes": notes,
        "interrupted": result.interrupted,
        "schedule": result.schedule,
        "report": str(report) if result.report else None,
        **written,
    }
    if not request.as_json:
        for text in notes:
            note(text)
    summary = f"# {name} {'on' if result.measured else 'for'} {result.card}: {result}"
    finish(request.as_json, facts, f"{result.schedule.rstrip()}\n{summary}", status)


def tuners(as_json: bool) -> None:
    """Lists the installed tuners and cost models."""
    found, models = installed_tuners(), installed_cost_models()
    rows = [(t.name, t.distribution, f"unusable: {t.error}" if t.error else t.summary) for t in (*found, *models)]
    lines = table(rows).splitlines()
    facts = {
        "default": DEFAULT_TUNER,
        "tuners": [asdict(tuner) for tuner in found],
        "default_cost_model": DEFAULT_COST_MODEL,
        "cost_models": [asdict(model) for model in models],
    }
    finish(as_json, facts, "\n".join([*lines[: len(found)], "# cost models", *lines[len(found) :]]))


def check_plugin(name: str, as_json: bool) -> None:
    """Runs the conformance suite on a tuner or a cost model."""
    from nautilus.tuners.conformance import cost_model_faults, tuner_faults

    tuners, models = ([plugin.name for plugin in found] for found in (installed_tuners(), installed_cost_models()))
    if name not in (*tuners, *models):
        raise TuningError(f"there is no tuner or cost model {name!r}", hint=suggest(name, [*tuners, *models]))
    faults = tuner_faults(load_tuner(name)) if name in tuners else cost_model_faults(load_cost_model(name))
    text = table([("FAILED" if fault else "ok", check, fault or "") for check, fault in faults.items()])
    finish(as_json, {"name": name, "checks": faults}, text, 1 if any(faults.values()) else 0)


@contextmanager
def _progress_bar() -> Iterator[Callable[[Progress], None] | None]:
    """Shows a progress bar on standard error, if that is a terminal, and yields the function that updates it."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = "{task.description}", bars.BarColumn(), bars.TimeElapsedColumn(), "{task.fields[state]}"
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=1, state="")

        def show(progress: Progress) -> None:
            kind = "" if progress.measured else " (estimated)"
            best = "" if progress.best is None else f", best {format_seconds(progress.best)}{kind}"
            done = min(progress.fraction, 0.99)  # at its end the bar would stop its clock
            bar.update(task, description=progress.phase, completed=done, state=f"{progress.trials} trials{best}")

        yield show
