"""Computes sums of products at the speed of matrix multiplication."""

import math
import sys
from functools import reduce
from typing import Any

import numpy as np

from nautilus.lang.ir.evaluate import Array
from nautilus.lang.ir.expr import Const, Expr, Op, conjuncts
from nautilus.lang.reference.grids import EvaluateAt, Grid, coordinates, shape_of, volume


def factors_of(term: Expr) -> list[Expr]:
    """Splits a product into its factors. A divisor counts as its reciprocal."""
    found, stack = [], [term]
    while stack:
        match node := stack.pop():
            case Op("mul", (a, b)):
                stack += [b, a]
            case Op("div", (a, b)) if not isinstance(a, Const):
                stack += [Op("div", (Const(1, b.dtype), b), node.dtype), a]
            case _:
                found.append(node)
    return found


def sum_products(
    at: EvaluateAt, factors: list[Expr], mask: Expr, grid: Grid, kept: int, total: np.dtype[Any]
) -> Array | None:
    """Sums the product of the factors over all but the first `kept` indices, where the mask holds.

    Returns None if regrouping the factors or the mask could change the result.
    """
    values = coordinates(grid)
    operands = [np.array(at(factor, values), copy=None, ndmin=len(grid)) for factor in factors]
    dtype = operands[0].dtype
    for test in conjuncts(mask):
        keep = np.array(at(test, values), copy=None, ndmin=len(grid))
        operands = [np.where(keep, operand, 0) if _covers(operand, keep) else operand for operand in operands]
        operands.append(keep.astype(dtype))
    if dtype.kind == "f":
        found = _contract(operands, shape_of(grid), kept)
        is_plain = len(operands) == len(factors) <= 2 and len({operand.shape[kept:] for operand in operands}) == 1
        return (
            found if is_plain or (np.isfinite(found).all() and not _may_underflow(operands[: len(factors)])) else None
        )
    largest = math.prod(max(1, int(operand.max()), -int(operand.min())) for operand in operands)
    if dtype != total and len(factors) > 1 and largest > np.iinfo(dtype).max:  # a term may wrap before it is widened
        return None
    if largest * volume(grid, list(grid)[kept:]) < 2**53:  # then float64 is exact, and has a fast product
        floats = [operand.astype(np.float64) for operand in operands]
        return _contract(floats, shape_of(grid), kept).astype(np.int64).astype(total)
    return _contract([operand.astype(total) for operand in operands], shape_of(grid), kept)


def _may_underflow(operands: list[Array]) -> bool:
    """Whether some of the factors can have a product that is subnormal, though that of all is not."""
    least = (float(np.abs(operand).min(initial=1, where=operand != 0)) for operand in operands)
    return len(operands) > 2 and math.prod(least) < sys.float_info.min


def _covers(a: Array, b: Array) -> bool:
    """Whether `b` broadcasts to the shape of `a`."""
    return all(n >= m for n, m in zip(a.shape, b.shape, strict=True))


def _contract(operands: list[Array], shape: tuple[int, ...], kept: int) -> Array:
    """Sums the product of the operands over all but the first `kept` axes.

    Each operand has the grid's rank, with length 1 along the axes where it does not vary.
    """
    merged: list[Array] = []
    for operand in sorted(operands, key=lambda operand: -operand.size):
        covering = [place for place, other in enumerate(merged) if _covers(other, operand)]
        if covering:
            merged[covering[-1]] = merged[covering[-1]] * operand
        else:
            merged.append(operand)
    summed = range(kept, len(shape))
    repeats = math.prod(shape[axis] for axis in summed if all(operand.shape[axis] == 1 for operand in merged))
    if len(merged) == 1:
        total = merged[0].sum(tuple(summed), dtype=merged[0].dtype)
    elif len(merged) == 2:
        total = _matmul(merged[0], merged[1], kept)
    else:
        axes = [[axis for axis, n in enumerate(operand.shape) if n > 1] for operand in merged]
        result = sorted({axis for own in axes for axis in own if axis < kept})
        pairs = [item for operand, own in zip(merged, axes, strict=True) for item in (operand.squeeze(), own)]
        total = np.einsum(*pairs, result, optimize="greedy")
        total = np.reshape(total, [shape[axis] if axis in result else 1 for axis in range(kept)])
    return np.asarray(total * np.array(repeats).astype(total.dtype) if repeats > 1 else total)


def _matmul(a: Array, b: Array, kept: int) -> Array:
    """Contracts two operands as one batched matmul."""

    def axes(start: int, stop: int, in_a: bool, in_b: bool) -> list[int]:
        return [axis for axis in range(start, stop) if (a.shape[axis] > 1, b.shape[axis] > 1) == (in_a, in_b)]

    def matrices(operand: Array, own: list[int], *groups: list[int]) -> Array:
        operand = operand.sum(tuple(own), dtype=operand.dtype, keepdims=True) if own else operand
        order = reduce(list.__add__, groups)
        rest = [axis for axis in range(operand.ndim) if axis not in order]
        return operand.transpose(order + rest).reshape([math.prod(operand.shape[axis] for axis in g) for g in groups])

    batch, rows, columns = axes(0, kept, True, True), axes(0, kept, True, False), axes(0, kept, False, True)
    inner = axes(kept, a.ndim, True, True)
    left = matrices(a, axes(kept, a.ndim, True, False), batch, rows, inner)
    right = matrices(b, axes(kept, a.ndim, False, True), batch, inner, columns)
    order = batch + rows + columns + axes(0, kept, False, False)
    product = np.matmul(left, right).reshape([max(a.shape[axis], b.shape[axis]) for axis in order])
    return np.asarray(product.transpose([order.index(axis) for axis in range(kept)]))
