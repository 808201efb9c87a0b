"""Has a forward graph save the images of a convolutional network with their channels last.

AOTAutograd would give them eager's strides, though only the backward graph reads them. In a network of planar images,
every kernel of both graphs would then transpose. The two graphs get a pair of copies for each such image, to the new
strides and back. Those cost nothing once they are translated, and keep the graphs right wherever PyTorch runs them.
"""

import operator
from typing import Any

import torch

from nautilus.frontends.pytorch.rules import CONVOLUTIONS, RULES, VIEWS

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank


def save_channels_last(forward: Any, backward: Any) -> None:
    """Changes a pair of graphs in place. What one saves has the name of a placeholder of the other."""
    (output,) = forward.graph.find_nodes(op="output")
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    first_step = next(node for node in backward.graph.nodes if node.op != "placeholder")
    results, convolved = list(output.args[0]), _convolved(forward)
    for at, node in enumerate(results):
        if node in convolved and node.name in placeholders and results.count(node) == 1 and _may_move(node):
            given, layout = placeholders[node.name], _CHANNELS_LAST[node.meta["val"].ndim]
            with forward.graph.inserting_before(output):
                results[at] = _copy(node, layout, f"{node.name}_channels_last")
            given.meta["val"] = results[at].meta["val"]
            with backward.graph.inserting_before(first_step):
                restored = _copy(given, torch.contiguous_format, f"{node.name}_planar")
            given.replace_all_uses_with(restored, lambda user, restored=restored: user is not restored)
            given.name = given.target = results[at].name
    output.args = (type(output.args[0])(results),)
    forward.recompile()
    backward.recompile()


def _convolved(module: Any) -> set[Any]:
    """The convolutions of a graph, and what kernels make of their results without a change of view."""
    found: set[Any] = set()
    for node in module.graph.nodes:
        name = str(node.target)
        keeps_layout = node.target is operator.getitem or (name in RULES and name not in VIEWS)
        if name in CONVOLUTIONS or (keeps_layout and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _may_move(node: Any) -> bool:
    """Whether a node is a dense planar image of fixed sizes, which PyTorch reads in no step of its own."""
    image = node.meta.get("val")
    if not (isinstance(image, torch.Tensor) and image.ndim in _CHANNELS_LAST):
        return False
    is_fixed = all(type(number) is int for number in (*image.shape, *image.stride()))
    is_planar = is_fixed and image.is_contiguous() and not image.is_contiguous(memory_format=_CHANNELS_LAST[image.ndim])
    return is_planar and all(user.op == "output" or str(user.target) in RULES for user in node.users)


def _copy(node: Any, layout: Any, name: str) -> Any:
    copy = node.graph.create_node(
        "call_function", torch.ops.aten.clone.default, (node,), {"memory_format": layout}, name
    )
    copy.meta["val"] = node.meta["val"].clone(memory_format=layout)
    return copy
