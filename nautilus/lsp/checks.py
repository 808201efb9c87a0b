"""The quick job: finds the errors of a unit that need no completed schedule, and the types of its tensors."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nautilus.errors import ArgumentError, NautilusError, ProgramError, ScheduleError, suggest
from nautilus.lang.ir.algorithm import Algorithm, Range
from nautilus.lang.ir.expr import ZERO
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.bind import bind
from nautilus.lang.sema.specialize import check, specialize
from nautilus.lang.syntax.ast import Definition, Program
from nautilus.lang.syntax.parser import parse, parse_schedules
from nautilus.lang.syntax.schedule_ast import ScheduleBlock, Site
from nautilus.lsp.loops import all_loops, applied, first_nest
from nautilus.lsp.reports import Report, StageFacts
from nautilus.lsp.scenarios import Scenario, as_settings, likeliest, read_options, scenarios
from nautilus.lsp.units import Piece, Unit, laid_out
from nautilus.schedule.directives import RESTRUCTURING, slots
from nautilus.schedule.placement import placements
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.add_stages import restructured
from nautilus.schedule.schedule import subject
from nautilus.schedule.select import check_blocks, has_options_for, schedule_in, sizes_of


@dataclass(frozen=True)
class Kernel:
    """The def of a unit, parsed."""

    unit: Unit
    program: Program
    definition: Definition

    def scenarios(self, piece: Piece | None = None) -> Iterator[Scenario]:
        """Yields the scenarios of the def, or those that suit one of its schedule blocks."""
        given = read_options((*self.unit.own.options, *(piece.options if piece else ())), self.definition)
        for scenario in scenarios(self.program, self.definition, given, block_of(piece) if piece else None):
            if isinstance(scenario.error, ArgumentError) and scenario.error.span is None:
                scenario.error.span = given.span
            yield scenario


def kernel_of(unit: Unit) -> Kernel | None:
    """Parses a unit without its schedules. Returns None if its def is only a helper."""
    program = parse(laid_out([unit.own, *unit.needed]), unit.file)
    return next((Kernel(unit, program, x) for x in program.definitions if x.name == unit.name), None)


def block_of(piece: Piece) -> ScheduleBlock:
    """Parses one schedule block, and checks the form of its directives."""
    (block,) = parse_schedules(laid_out([piece]), piece.start.file)
    check_blocks([block])
    return block


def check_unit(unit: Unit, whole: str) -> Report:
    """Checks a def and each of its schedules. `whole` is the text of the file, which only improves hints."""
    kernel, errors, report = None, list[NautilusError](), Report()
    try:
        found = kernel_of(unit)
        if found:
            check(found.program)
        kernel, report = found, Report(is_valid=True)
        if kernel:
            report = described(kernel, likeliest(kernel.scenarios()))
    except NautilusError as error:
        errors.append(error if report.is_valid else _as_in_whole(error, whole))
    for piece in unit.blocks:
        try:
            block = block_of(piece)
            if kernel:
                _check_block(block, kernel.scenarios(piece))
            elif report.is_valid:
                parse(laid_out([unit.own, *unit.needed, piece]), unit.file)  # which says that a helper is no kernel
        except NautilusError as error:
            errors.append(error)
    return replace(report, errors=(*report.errors, *errors))


def _as_in_whole(error: NautilusError, whole: str) -> NautilusError:
    """Improves an error's hint by parsing the whole file, where the names of all defs are known.

    The error stays as it is unless it is the first of the whole file too.
    """
    try:
        parse(whole, error.span.file if error.span else "")
    except ProgramError as other:
        is_same = other.message == error.message and str(other.span) == str(error.span)
        return other if is_same else error
    return error


def described(kernel: Kernel, scenario: Scenario) -> Report:
    """Reports the stages and types of a def. Shapes show the sizes that nobody gave as names, where they can."""
    report = Report(is_valid=True, is_sized=not scenario.assumed, assumed=as_settings(scenario.assumed))
    if scenario.problem is None:
        assert scenario.error is not None
        return replace(report, errors=() if scenario.assumed else (scenario.error,), obstacle=scenario.error.message)
    algorithm = scenario.problem.algorithm
    report = replace(report, stages=facts_of(algorithm), types=types_of(algorithm))
    if unknown := [size for size in kernel.definition.sizes if size in scenario.assumed]:
        with suppress(ArgumentError, ProgramError):  # else the def is not valid for all sizes, and numbers must do
            bindings = bind(kernel.program, kernel.definition, {}, scenario.values)
            return replace(report, types=types_of(specialize(kernel.program, kernel.definition, bindings, unknown)))
    return report


def facts_of(algorithm: Algorithm) -> dict[str, StageFacts]:
    """Summarizes each stage of an algorithm for the server."""

    def names(ranges: Sequence[Range]) -> tuple[str, ...]:
        return tuple(index.name for index in ranges)

    return {
        x.name: StageFacts(names(x.axes), names(x.reduction.ranges if x.reduction else ()), x.tensors, x.host)
        for x in algorithm.stages
    }


def types_of(algorithm: Algorithm) -> dict[str, str]:
    """Prints the type and shape of each tensor. The shape of a stage is the region that the outputs need."""

    def extent(axis: Range) -> str:
        return print_expr(axis.hi) if axis.lo is ZERO else f"{print_expr(axis.lo)}..{print_expr(axis.hi)}"

    types = {stage.name: f"{stage.dtype}[{', '.join(map(extent, stage.axes))}]" for stage in algorithm.stages}
    tensors = (*algorithm.inputs, *algorithm.outputs)
    return types | {x.name: f"{x.dtype}[{', '.join(map(print_expr, x.shape))}]" for x in tensors}


def _check_block(block: ScheduleBlock, found: Iterator[Scenario]) -> None:
    """Checks the names and loops of a block. It raises only an error that is the same in every scenario."""
    errors = []
    for scenario in found:
        if scenario.problem is None:
            continue
        try:
            _check_structure(block, scenario.problem)
            return
        except ScheduleError as error:
            errors.append(error)
    if errors and all((x.message, x.span) == (errors[0].message, errors[0].span) for x in errors):
        raise errors[0]


def _check_structure(block: ScheduleBlock, problem: Problem) -> None:
    """Checks what does not depend on sizes: the names of stages and loops, and the order of loop directives."""
    algorithm = problem.algorithm
    has_options_for(block, problem)  # this call and the next raise if a `when` is malformed
    sizes_of(block, problem)
    is_rewritten = any(directive.name in (*RESTRUCTURING, "interleave") for directive in block.directives)
    stages = facts_of(algorithm)
    stages_may_vary = is_rewritten or algorithm.unused or algorithm.shared
    if stages_may_vary or facts_of(restructured(problem, ()).algorithm) != stages:
        _check_subjects(block, algorithm)  # which stages and loops there are may then depend on sizes and consts
        return
    directives = schedule_in(block, problem).directives
    placements(directives, algorithm)
    nests = {name: first_nest(name, stage) for name, stage in stages.items()}
    for directive in (directive for directive in directives if subject(directive) in nests):
        nests[subject(directive)] = applied(nests[subject(directive)], directive)
    for site in (value for x in directives for _, slot, value in slots(x) if slot.kind == "site"):
        if isinstance(site, Site) and all(loop.name != site.loop for loop in all_loops(nests[site.stage])):
            nests[site.stage].loop(site.loop, site.span)  # which raises, with a hint


def _check_subjects(block: ScheduleBlock, algorithm: Algorithm) -> None:
    """Refuses a subject that is neither a stage, nor an input, nor a stage that a rewrite could add.

    Rewrites name their stages after others, as `Y_tiles` is named after `Y`.
    """
    known = [*(stage.name for stage in algorithm.written), *(tensor.name for tensor in algorithm.inputs)]
    for name in (name for directive in block.directives for name in directive.subjects):
        if name.text not in known and not any(name.text.startswith(f"{other}_") for other in known):
            message = f"{algorithm.name} has no stage or input {name.text}"
            raise ScheduleError(message, name.span, suggest(name.text, known))
