"""A Schedule as .nau text."""

from dataclasses import replace

from nautilus.lang.ir.printer import print_expr
from nautilus.lang.syntax.schedule_ast import Directive, Formula, Hole, Site, Value, Word
from nautilus.schedule.alignment import alignment_of
from nautilus.schedule.problem import Problem
from nautilus.schedule.schedule import Schedule, make, subject


def print_value(value: Value) -> str:
    match value:
        case Word(text):
            return text
        case Formula(expr):
            return print_expr(expr)
        case Site(stage, loop):
            return f"{stage}.{loop}"
        case Hole(name, choices):
            return f"?{name}{{{', '.join(map(print_value, choices))}}}" if choices else f"?{name}"


def print_directive(directive: Directive) -> str:
    values = [*map(print_value, directive.args), *(f"{k.text}={print_value(v)}" for k, v in directive.options)]
    results = f" -> {', '.join(result.text for result in directive.results)}" if directive.results else ""
    return f"{directive.name}({', '.join(values)}){results}"


def print_schedule(schedule: Schedule, problem: Problem) -> str:
    """A schedule as text, one directive a line. Those that completion added are marked with a comment."""
    lines = [print_directive(when) for when in schedule.conditions]
    first_added, previous = len(lines) + len(schedule.directives) - schedule.added, None
    for directive in schedule.directives:
        label = f"{subject(directive)}: "
        lines.append((" " * len(label) if label == previous else label) + print_directive(directive))
        previous = label
    width = max(map(len, lines[first_added:]), default=0)
    lines[first_added:] = [f"{line:{width}}  # added" for line in lines[first_added:]]
    if schedule.as_written:
        lines.append("as_written()")
    return "\n".join([f"schedule {schedule.kernel} on {problem.target.name} {{", *(f"  {x}" for x in lines), "}\n"])


def print_aligned(schedule: Schedule, problem: Problem) -> str:
    """The schedule for aligned rows as text, with the condition that tells it from the general one."""
    when = make("", "when", aligned=alignment_of(problem))
    others = (other for other in schedule.conditions if print_directive(other) != print_directive(when))
    return print_schedule(replace(schedule, conditions=(*others, when)), problem)
