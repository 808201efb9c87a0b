"""The higher-order operators `scan` and `associative_scan`, as recurrences."""

from collections.abc import Callable, Sequence
from typing import Any

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.tensors import Check, GraphTensor, Unsupported, compute
from nautilus.frontends.graph.views import flip, repeated_axes
from nautilus.frontends.ops.arithmetic import full
from nautilus.frontends.ops.recurrences import Run, Steps, is_flipped

#: Translates the function of a scan for some arguments, and gives its results and the checks that it makes.
Step = Callable[[Sequence[Any]], tuple[list[Any], list[Check]]]


def translate_scan(name: str, step: Step, *operands: Any) -> tuple[list[GraphTensor | None], Run]:
    """Gives the results of either operator, from the operands after its function.

    PyTorch scans backwards by flipping the sequences and the results. Steps that run backwards undo both.
    """
    *firsts, sequences, others = operands
    leading = next((x for x in sequences if 0 not in repeated_axes(x)), sequences[0])
    steps = Steps(leading.shape[0], reverse=is_flipped(leading))

    def turned(x: GraphTensor) -> GraphTensor:
        return flip(x, 0) if steps.reverse else x

    if name == "associative_scan":
        run = _associative(steps, step, list(map(turned, sequences)), others)
        return list(map(turned, run.results)), run
    carries = list(map(steps.carry, firsts[0]))
    made, checks = step([*carries, *(steps.element(turned(x)) for x in sequences), *others])
    carried, results = made[: len(carries)], made[len(carries) :]
    if not all(isinstance(x, GraphTensor) for x in (*carried, *(x for x in results if x is not None))):
        raise Unsupported("its step gives a number")
    run = steps.run(carried, list(filter(None, results)), checks)
    stacks = map(turned, run.results)
    return [*run.lasts, *(x and next(stacks) for x in results)], run


def _associative(steps: Steps, step: Step, sequences: Sequence[GraphTensor], others: Sequence[Any]) -> Run:
    """The first result is the first element, and each later one combines the result before it with its element."""
    elements = list(map(steps.element, sequences))
    carries = [steps.carry(full(x.shape, 0, x.dtype)) for x in elements]
    combined, checks = step([*carries, *elements, *others])
    if checks:  # the first step combines what is not there
        raise Unsupported("its step checks indices")

    def state(x: GraphTensor, y: GraphTensor) -> GraphTensor:
        return compute("state", x.shape, lambda i: scalar("x if first else y", x=x[i], y=y[i], first=steps.is_first))

    states = list(map(state, elements, combined))
    return steps.run(states, states)
