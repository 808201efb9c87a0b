"""Makes a graph that changes its arguments functional, so that kernels can write the new values over the old.

AOTAutograd ends such a graph with a `copy_` into each of those arguments. Here the source of each copy becomes one more
result. After a run it is copied only if it is not the argument itself.
"""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from nautilus.frontends.pytorch.running import NEW_VALUE, Runnable


def compile_with_mutations(compiler: Callable[[Any], Any], module: Any) -> Any:
    """Gives `compiler` the graph without its copies into arguments, and has those made after each run."""
    if not _copies_into_arguments(module.graph):
        return compiler(module)
    graph = copy.deepcopy(module.graph)
    changed = _return_new_values(graph)
    return _Mutating(compiler(torch.fx.GraphModule(module, graph)), changed)


def _copies_into_arguments(graph: Any) -> list[Any]:
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return [node for node in copies if node.args[0].op == "placeholder"]


def _return_new_values(graph: Any) -> list[int]:
    """Puts the new values in front of the results, and gives the positions of their arguments."""
    (end,), new_values = graph.find_nodes(op="output"), {}
    for node in _copies_into_arguments(graph):
        argument, value = node.args[:2]
        new_values[argument] = value
        end.replace_input_with(node, argument)
        node.replace_all_uses_with(value)
        graph.erase_node(node)
    for at, argument in enumerate(new_values):
        argument.meta[NEW_VALUE] = at
    end.args = ((*new_values.values(), *end.args[0]),)
    positions = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    return [positions[argument] for argument in new_values]


class _Mutating(Runnable):
    """Runs a graph whose first results are the new values of some arguments."""

    def __init__(self, graph: Callable[[list[Any]], Sequence[Any]], changed: Sequence[int]) -> None:
        super().__init__()
        self._graph, self._changed = graph, changed

    def __call__(self, arguments: list[Any]) -> Any:
        olds = [arguments[at] for at in self._changed]
        results = self._graph(arguments)
        for old, new in zip(olds, results):  # noqa: B905
            if new is not old:
                old.data.copy_(new)  # AOTAutograd has counted the change already
        return results[len(olds) :]


def drop_returned_arguments(module: Any, facts: Any) -> None:
    """Removes the results of an inference graph that are changed arguments, given AOTAutograd's facts about it.

    AOTAutograd returns the arguments themselves, so these results would only keep the new values apart from them.
    """
    (end,) = module.graph.find_nodes(op="output")
    results = list(end.args[0])
    for at, output in enumerate(facts.output_info, len(facts.mutated_inp_runtime_indices)):
        if output.output_type.name == "is_input" and facts.input_info[output.base_idx].mutates_data:
            results[at] = None
    if results != list(end.args[0]):
        end.args = (tuple(results),)
        module.recompile()


def forbid_recomputing_from_mutated_inputs(joint: Any) -> None:
    """Keeps a backward graph from computing anything again from an argument that the forward graph overwrites."""
    waiting = [node.args[0] for node in _copies_into_arguments(joint.graph)]
    while waiting:
        for user in waiting.pop().users:
            if user.target is operator.getitem or getattr(user.target, "is_view", False):
                waiting.append(user)
            elif user.op == "call_function" and user.target is not torch.ops.aten.copy_.default:
                user.meta["recompute"] = CheckpointPolicy.MUST_SAVE
