"""Finds the values of an ATen graph that a test or a rank depends on. `frontends/ops/rounding.py` says why."""

from collections.abc import Sequence
from typing import Any

import torch

from nautilus.frontends.ops.rounding import upstream
from nautilus.frontends.pytorch.rules import nodes_of_step

# Their results are floats, but jump with an operand. The gradient of an extreme compares it with each element.
_JUMPS = {
    *("floor", "ceil", "round", "trunc", "sign", "copysign", "floor_divide", "remainder", "fmod"),
    *("amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "threshold_backward"),
    *("cummax", "cummin", "histc"),
}
# Their operands are always rounded, so nothing before them matters.
_PRODUCTS = {"mm", "bmm", "mv", "addmm", "baddbmm", "convolution", "convolution_backward"}
_PRODUCTS |= {"_grouped_mm", "_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm"}


def tested_nodes(nodes: Sequence[Any]) -> set[Any]:
    """The nodes whose results must be rounded to their types. Where a scan is concerned, so is all of its step."""
    tests = [node for node in nodes if any(map(_is_test, (node, *nodes_of_step(node))))]
    found = upstream((x for node in tests for x in node.all_input_nodes), _operands)
    return found.union(*map(nodes_of_step, (*found, *tests)))


def _name(node: Any) -> str:
    return str(getattr(node.target, "_opname", ""))


def _is_test(node: Any) -> bool:
    """Whether a node's result jumps with an operand, as whatever makes integers or bools of floats does."""
    result = node.meta.get("val")
    return _name(node) in _JUMPS or (isinstance(result, torch.Tensor) and not result.is_floating_point())


def _operands(node: Any) -> Sequence[Any]:
    is_product = _name(node) in _PRODUCTS or "attention" in _name(node)
    operands: Sequence[Any] = [] if is_product else node.all_input_nodes
    return operands
