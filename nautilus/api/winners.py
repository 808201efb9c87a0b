"""The schedule blocks that `nautilus tune --write` made, and the calls that each of them serves.

A comment on the first line marks a winner, and names its math unless that is the default:

    schedule matmul on sm_90a {  # nautilus tune: 195.3 us, estimated, with math tf32
"""

import re

from nautilus.lang.syntax.schedule_ast import ScheduleBlock
from nautilus.schedule.alignment import alignment_of
from nautilus.schedule.printer import print_value
from nautilus.schedule.problem import Problem, View

_MARK = "# nautilus tune:"
_FIRST_LINE = re.compile(rf"\s*schedule\s+\w+\s+on\s+\w+\s*\{{\s*{_MARK}(?:.*\bwith math (?P<math>\w+))?")
_UNNAMED_MATH = "ieee"


def winner_mark(remark: str, problem: Problem) -> str:
    """The comment that marks a block as a winner."""
    return f"{_MARK} {remark}" + ("" if problem.math == _UNNAMED_MATH else f", with math {problem.math}")


def is_winner(block: ScheduleBlock) -> bool:
    return _tuned_math(block) is not None


def is_winner_for(block: ScheduleBlock, problem: Problem) -> bool:
    """Whether it was tuned for just this problem. A winner is complete, so it may be slow or illegal for any other."""
    return _tuned_math(block) == problem.math and _is_dense(problem) and has_conditions_of(block, problem)


def may_serve(block: ScheduleBlock, problem: Problem) -> bool:
    """Whether a block is the user's own, or a winner that was tuned for this problem."""
    return not is_winner(block) or is_winner_for(block, problem)


def conditions_of(problem: Problem) -> dict[str, str]:
    """The value of each condition that a `when` directive can put on the problem."""
    algorithm = problem.algorithm
    facts = {name: str(value) for name, value in (*algorithm.types, *algorithm.constants)}
    if "aligned" not in (*facts, *algorithm.dynamic):
        facts["aligned"] = str(alignment_of(problem))
    return facts


def has_conditions_of(block: ScheduleBlock, problem: Problem) -> bool:
    """Whether the block names the problem's kernel, its target, and exactly its conditions."""
    if (block.kernel.text, block.target and block.target.text) != (problem.algorithm.name, problem.target.name):
        return False
    whens = (directive for directive in block.directives if directive.name == "when")
    return {key.text: print_value(value) for when in whens for key, value in when.options} == conditions_of(problem)


def _tuned_math(block: ScheduleBlock) -> str | None:
    """The math that a winner was tuned for; None for a block of the user's own."""
    match = _FIRST_LINE.match(block.kernel.span.line_text) if block.kernel.span else None
    return (match["math"] or _UNNAMED_MATH) if match else None


def _is_dense(problem: Problem) -> bool:
    tensors = (*problem.algorithm.inputs, *problem.algorithm.outputs)
    return all(problem.views[tensor.name].strides == View.dense(tensor.shape).strides for tensor in tensors)
