"""`nautilus check`: finds the errors of a file without running anything."""

from dataclasses import replace

from nautilus.api.arguments import Arguments
from nautilus.api.variants import Variants
from nautilus.cli.options import Request
from nautilus.cli.output import finish
from nautilus.codegen.lower import lower
from nautilus.errors import ArgumentError, ProgramError
from nautilus.lang.ir.builtins import count
from nautilus.lang.sema import specialize
from nautilus.lang.sema.bind import bind
from nautilus.lang.syntax.ast import Definition, Program
from nautilus.lang.syntax.parser import parse_file
from nautilus.schedule.directives import FORMS, WHOLE_SCHEDULE, Effect
from nautilus.schedule.names import resolve_names
from nautilus.schedule.select import check_blocks
from nautilus.tuners.records.cases import cases_of
from nautilus.tuners.space import SearchSpace

_ADDING_STAGES = Effect.RESTRUCTURING, Effect.RECURRENCE
_ANY_SIZE = 256  # stands for every size where only names matter


def check(request: Request) -> None:
    """Checks the whole file, as far as that needs no sizes.

    Then it lowers each chosen kernel that has its sizes from --set, or needs none.
    """
    program = parse_file(request.file)
    specialize.check(program)
    check_blocks(program.schedules)
    for definition in program.definitions:
        _check_stage_names(program, definition)
    means_one_kernel = request.kernel is not None or request.given or not program.definitions
    chosen = [program.definition(request.kernel)] if means_one_kernel else program.definitions
    sized = [definition for definition in chosen if request.given or not _has_unknowns(definition)]
    for definition in sized:
        variants = Variants(program, definition, request.options)
        instance = variants.bind_call(Arguments(request.given))
        for case in cases_of(instance.general, instance.aligned, variants.blocks):
            space = SearchSpace(case.problem, case.partial, case.lookup.key.sizes)
            lower(case.problem, space.schedule(space.default))
    kernels, in_full = [definition.name for definition in program.definitions], [d.name for d in sized]
    target = request.options.target_for(None).name
    lines = [f"{request.file}: {count(len(kernels), 'kernel')}, {count(len(program.schedules), 'schedule')}, no errors"]
    if in_full:
        lines.append(f"bounds, schedule and the limits of {target} hold for {', '.join(in_full)}")
    if len(sized) < len(chosen):
        lines.append("bounds, loops and hardware limits depend on sizes: give them with --set to check those too")
    facts = {"kernels": kernels, "schedules": len(program.schedules), "checked_in_full": in_full, "target": target}
    finish(request.as_json, facts, "\n".join(lines))


def _has_unknowns(definition: Definition) -> bool:
    """Whether a def has sizes, types or consts that need values before it can be lowered."""
    return bool(definition.sizes or definition.type_variables or any(p.default is None for p in definition.consts))


def _check_stage_names(program: Program, definition: Definition) -> None:
    """Checks the names of stages in a def's schedules.

    A def has the same stages at all sizes, so any at which it is valid will do.
    """
    blocks = [block for block in program.schedules if block.kernel.text == definition.name]
    if not blocks:
        return
    given: dict[str, object] = dict.fromkeys(definition.sizes, _ANY_SIZE)
    given |= dict.fromkeys(definition.type_variables, "f32")
    given |= {param.name.text: 1 for param in definition.consts if param.default is None}
    try:
        algorithm = specialize.specialize(program, definition, bind(program, definition, {}, given))
    except (ArgumentError, ProgramError):
        return
    if algorithm.unused:  # other values of the consts may need the stages that these do not
        return
    for block in blocks:
        directives = [directive for directive in block.directives if directive.name not in WHOLE_SCHEDULE]
        adds_stages = any(FORMS[d.name].effect in _ADDING_STAGES for d in directives if d.name in FORMS)
        if not adds_stages:  # the names of added stages depend on sizes
            resolve_names([replace(d, subjects=(name,)) for d in directives for name in d.subjects], algorithm)
