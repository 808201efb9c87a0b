"""Shows an update with subscripts on the left to the scheduler as ordinary outputs: its values, and its subscripts.

Lowering then sends each value to its element (see codegen/to_tiles/updates.py).
"""

from dataclasses import replace

from nautilus.lang.ir.algorithm import Tensor
from nautilus.schedule.problem import Problem, View


def with_patches_as_outputs(problem: Problem) -> Problem:
    """The problem with a dense output for the values of each patch, and for each stage that its subscripts read."""
    algorithm = problem.algorithm
    if not algorithm.patches:
        return problem
    names = {patch.name for patch in algorithm.patches}
    names.update(name for patch in algorithm.patches for subscript in patch.subscripts for name in subscript.tensors)
    dense = {
        x.name: Tensor(x.name, x.dtype, tuple(axis.hi for axis in x.axes)) for x in algorithm.stages if x.name in names
    }
    outputs = {tensor.name: tensor for tensor in algorithm.outputs} | dense
    views = {**problem.views, **{name: View.dense(tensor.shape) for name, tensor in dense.items()}}
    return replace(problem, algorithm=replace(algorithm, outputs=tuple(outputs.values())), views=views)
