"""Writes each `assert` in terms of the inputs alone, so that any kernel of the def can make it."""

from collections.abc import Collection, Mapping
from functools import partial

from nautilus.errors import ProgramError
from nautilus.lang.ir.builtins import RANDOM_FUNCTIONS
from nautilus.lang.ir.expr import Op, Read, nodes
from nautilus.lang.sema.drafts import Draft, Drafts, check_size, inlined
from nautilus.lang.sema.guards import spelt_out


def inline_into_assertions(drafts: Drafts, inputs: Collection[str], updates: Mapping[str, str]) -> None:
    """Puts the formula of each stage that an assertion reads in place of the read.

    `updates` has the input that each update is written over. Another block may be changing that, so it is refused.
    """
    for at, draft in enumerate(drafts.stages):
        if draft.name in drafts.assertions:
            drafts.stages[at] = _of_inputs(draft, drafts, inputs, {*updates, *updates.values()})


def _of_inputs(assertion: Draft, drafts: Drafts, inputs: Collection[str], changing: Collection[str]) -> Draft:
    assert assertion.reduction is not None
    indices = {index.name for index in assertion.reduction.ranges}
    for end in (end for index in assertion.reduction.ranges for end in (index.lo, index.hi)):
        if drafts.is_data(end) or not indices.isdisjoint(end.free):
            message = "the bounds of an assert may use only sizes and consts"
            raise ProgramError(message, assertion.span, "leave terms out with `if`")
    shapes = {name: shape for name, shape in drafts.shapes.items() if name not in inputs}
    for source in reversed(drafts.stages):
        is_read = any(source.name in expr.tensors for expr in assertion.expressions)
        if source.name in changing or source.name in drafts.tables or not is_read:  # a table goes once it is proved
            continue
        if source.reduction or source.name in drafts.recurrent:
            kind = "a reduction" if source.reduction else "a recurrence"
            message = f"an assert cannot read {source.name}, which is {kind}"
            raise ProgramError(message, assertion.span, "assert in a later kernel, which has it as an input")
        assertion = assertion.mapped(partial(spelt_out, shapes=shapes))
        assertion = assertion.mapped(partial(inlined, name=source.name, axes=source.axes, body=source.value))
        check_size(assertion.expressions, "this assert", assertion.span)
    for node in nodes(*assertion.expressions):
        if isinstance(node, Read) and node.tensor in changing:
            raise ProgramError(f"an assert cannot read {node.tensor}, which an update changes", assertion.span)
        if isinstance(node, Op) and node.name in RANDOM_FUNCTIONS:
            raise ProgramError("an assert cannot use random numbers", assertion.span)
    return assertion
