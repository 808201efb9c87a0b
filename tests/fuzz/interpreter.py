"""Runs the Tile form in NumPy, one whole step after another, with every tag ignored."""

import itertools
from functools import partial

import numpy as np

from nautilus.codegen.ir.tile import Map, Scan, SerialLoop, Sort, Sync, Uniform, map_expressions
from nautilus.lang.arith import simplify
from nautilus.lang.ir.evaluate import evaluate
from nautilus.lang.ir.expr import ZERO, substitute
from nautilus.schedule.rewrite.mask_bounds import without_shortcuts

COMBINE = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
COMBINE |= {"and": np.logical_and, "or": np.logical_or}


def interpret(kernels, inputs, values):
    """Every tensor in global memory, flat. `values` has the scalars and dynamic sizes. Not for pairs or clusters."""
    memory, flat = {}, {name: np.ravel(array) for name, array in inputs.items()}
    for kernel, counters in _launches(kernels, values):
        sizes = {name: (values | counters)[name] for name in kernel.sizes}
        for tile in kernel.tiles.values():
            shape = [simplify.evaluate(extent, sizes) for extent in tile.shape] + [tile.slots] * (tile.slots > 1)
            dtype = np.float64 if tile.dtype.is_float else tile.dtype.carrier.numpy
            memory[tile.name] = np.full(shape, np.nan if tile.dtype.is_float else 1, dtype)
            if tile.view:  # two kernels may see one array with different axes
                data = flat.setdefault(tile.name, memory[tile.name].ravel())
                strides = [simplify.evaluate(stride, sizes) * data.itemsize for stride in tile.view.strides]
                memory[tile.name] = np.ndarray(shape, data.dtype, data, 0, strides)
        extents = [range(simplify.evaluate(extent, sizes)) for _, extent in kernel.grid]
        for point in itertools.product(*extents):
            _run(
                kernel.body,
                memory,
                values | counters | dict(zip((name for name, _ in kernel.grid), point, strict=True)),
            )
    return flat


def _launches(kernels, values, depth=0):
    """The kernels as they are launched, each with the counters of the loops around it."""
    for loops, group in itertools.groupby(kernels, key=lambda kernel: kernel.host_loops[depth : depth + 1]):
        body = list(group)
        if not loops:
            yield from ((kernel, {}) for kernel in body)
        for loop in loops:
            for count in range(simplify.evaluate(loop.count, values)):
                yield from ((x, {loop.counter: count, **inner}) for x, inner in _launches(body, values, depth + 1))


def _run(body, memory, values):
    for at, node in enumerate(body):
        if (
            isinstance(node, Uniform) and node.axes
        ):  # each thread has its own value, and all walk as far as the furthest
            points = np.indices([axis.extent for axis in node.axes], sparse=True)
            rest = map_expressions(body[at + 1 :], lambda expr, node=node: substitute(expr, {node.name: node.value}))
            return _run(rest, memory, values | dict(zip((axis.name for axis in node.axes), points, strict=True)))
        if isinstance(node, SerialLoop):
            for count in range(int(np.max(evaluate(node.extent, values, partial(_read, memory))))):
                _run(node.body, memory, values | {node.name: count})
        elif isinstance(node, Uniform):
            values = values | {node.name: int(evaluate(node.value, values, partial(_read, memory)))}
        elif not isinstance(node, Sync):
            _step(node, memory, values)


def _read(memory, name, subscripts):
    array = memory[name]
    if not array.size:
        return 0
    return array[tuple(np.clip(s, 0, n - 1) for s, n in zip(subscripts, array.shape, strict=True))]


def _scan(step, terms, memory, values):
    """The running values. The target is brought up to date afterwards, as for any reduction."""
    order = [*(at for at in range(terms.ndim) if at not in step.along), *step.along]
    rows = terms.transpose(order)
    flat, direction = rows.reshape(*rows.shape[: terms.ndim - len(step.along)], -1), -1 if step.is_backward else 1
    running = COMBINE[step.combine].accumulate(flat[..., ::direction], axis=-1)[..., ::direction]
    before = evaluate(step.target, values, partial(_read, memory))
    memory[step.into.tensor][...] = COMBINE[step.combine](
        before, running.reshape(rows.shape).transpose(np.argsort(order))
    )


def _step(step, memory, values):
    shape = tuple(axis.extent for axis in step.axes)
    values = values | dict(zip((axis.name for axis in step.axes), np.indices(shape, sparse=True), strict=True))

    def everywhere(expr):
        return np.broadcast_to(evaluate(without_shortcuts(expr), values, partial(_read, memory)), shape).reshape(-1)

    mask, target = everywhere(step.mask), memory[step.target.tensor]
    target, subscripts = (target, step.target.args) if target.ndim else (target[None], (ZERO,))
    places = tuple(everywhere(subscript)[mask] for subscript in subscripts)
    for along, extent in zip(places, target.shape, strict=True):
        assert ((along >= 0) & (along < extent)).all(), f"{step.target} is out of bounds"
    if isinstance(step, Scan):
        _scan(step, np.where(mask, everywhere(step.value), everywhere(step.start)).reshape(shape), memory, values)
    if isinstance(step, Sort):
        target[places] = np.sort(everywhere(step.value).reshape(shape)).reshape(-1)
    elif isinstance(step, Map):
        target[places] = everywhere(step.value)[mask]
    else:
        with np.errstate(all="ignore"):
            COMBINE[step.combine].at(target, places, everywhere(step.value)[mask])
