"""Folds masks that are known before anything runs. Models build them from ranges, and many hide nothing."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nautilus.frontends.compile.to_nau import DefText, print_graph
from nautilus.frontends.graph.tensors import Computed, GraphTensor, Input, ancestry, axes, constant_of, tensor_of
from nautilus.frontends.graph.views import count, root_of, viewed_as
from nautilus.frontends.ops.arithmetic import full
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import Const, Expr, Op, Read
from nautilus.lang.reference import reference
from nautilus.lang.sema.bind import bind, scalar_values
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse

_MOST_ELEMENTS = 1 << 25


def evaluated(text: DefText, arrays: Sequence[NDArray[Any]], sizes: Mapping[str, int]) -> NDArray[Any]:
    """Computes a def's one output by NumPy, in the def's own types: an f32 overflows and rounds as in a kernel."""
    program, given = parse(text.source), {ours: sizes[theirs] for ours, theirs in text.sizes.items()}
    bindings = bind(program, definition := program.definition(), {}, given)
    algorithm = specialize(program, definition, bindings)
    inputs = {param.name: array for param, array in zip(algorithm.inputs, arrays, strict=True)}
    (result,) = reference(algorithm, inputs, scalar_values(program, definition, bindings, given), wide=False).values()
    return np.asarray(result)


def folded(x: GraphTensor) -> GraphTensor:
    """Gives a constant in place of bools that read no input and are all the same."""
    root = root_of(x)
    if x.dtype != BOOL or not isinstance(root.source, Computed) or constant_of(x) or 0 in x.shape:
        return x
    for tensor in ancestry([root], lambda tensor: not isinstance(tensor.source, Input)):
        elements = count(tensor.shape)
        if isinstance(tensor.source, Input) or not isinstance(elements, int) or not 0 < elements <= _MOST_ELEMENTS:
            return x
    text = print_graph("mask", [root])
    if text.sizes or text.extents:
        return x
    values = evaluated(text, [], {})
    return full(x.shape, bool(values.all()), BOOL) if values.all() == values.any() else x


def as_condition(mask: GraphTensor) -> GraphTensor | None:
    """Turns an added mask of 0 and -inf into the bools that choose, which can bound a loop; None if it keeps all."""
    root = root_of(mask)
    match root.source:
        case Computed(body=Op("select", (Read(_, at) as test, a, b)), kind=None) if at == axes(root.rank):
            if test.dtype == BOOL and (_number(a), _number(b)) == (0, -math.inf):
                mask = viewed_as(mask, tensor_of(test))
    value = constant_of(mask)
    keeping = 1 if mask.dtype == BOOL else 0  # the value that hides nothing
    return None if value and _number(value) == keeping else mask


def _number(expr: Expr) -> float | None:
    while isinstance(expr, Op) and expr.name == "cast":
        expr = expr.args[0]
    return expr.value if isinstance(expr, Const) else None
