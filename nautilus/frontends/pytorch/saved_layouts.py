"""Has a forward graph save tensors in the layouts that suit the kernels: images with their channels last, rows padded.

AOTAutograd would give them eager's strides, though only the backward graph reads them. In a network of planar images,
every kernel of both graphs would then transpose. The two graphs get a pair of copies for each such tensor, to the new
strides and back. Those cost nothing once they are translated, and keep the graphs right wherever PyTorch runs them.
"""

import operator
from collections import Counter
from typing import Any

import torch

from nautilus.frontends.compile.row_padding import padded_length
from nautilus.frontends.graph.symbolic import Shape
from nautilus.frontends.graph.views import dense_strides
from nautilus.frontends.pytorch.rules import CONVOLUTIONS, MATMULS, RULES, VIEWS

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank


def choose_saved_layouts(forward: Any, backward: Any) -> None:
    """Changes a pair of graphs in place. What one saves has the name of a placeholder of the other."""
    (output,) = forward.graph.find_nodes(op="output")
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    first_step = next(node for node in backward.graph.nodes if node.op != "placeholder")
    results, convolved = list(output.args[0]), _convolved(forward)
    shown = Counter(base_of(node) for node in results if isinstance(node, torch.fx.Node))
    for at, node in enumerate(output.args[0]):
        if getattr(node, "name", None) not in placeholders or results.count(node) != 1 or not _may_move(node):
            continue
        if node in convolved and _is_planar(value := node.meta["val"]):
            layout, strides = _CHANNELS_LAST[value.ndim], None
        elif str(base_of(node).target) in MATMULS and shown[base_of(node)] == 1 and (strides := _padded_strides(node)):
            layout = torch.contiguous_format  # PyTorch would not pad it; the backward graph takes it either way
        else:
            continue
        given = placeholders[node.name]
        with forward.graph.inserting_before(output):
            results[at] = saved = _copy(node, layout, f"{node.name}_saved")
        if strides:
            saved.meta["val"] = saved.meta["val"].new_empty_strided(saved.meta["val"].shape, strides)
        given.meta["val"] = saved.meta["val"]
        with backward.graph.inserting_before(first_step):
            restored = _copy(given, torch.contiguous_format, f"{node.name}_restored")
        given.replace_all_uses_with(restored, lambda user, restored=restored: user is not restored)
        given.name = given.target = saved.name
    output.args = (type(output.args[0])(results),)
    forward.recompile()
    backward.recompile()


def base_of(node: Any) -> Any:
    """The node whose memory a view shows."""
    return base_of(node.args[0]) if str(node.target) in VIEWS else node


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
    """Whether a node is a dense tensor of fixed sizes, which PyTorch reads in no step of its own."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    is_dense = all(type(number) is int for number in (*value.shape, *value.stride())) and value.is_contiguous()
    return is_dense and all(user.op == "output" or str(user.target) in RULES for user in node.users)


def _is_planar(image: Any) -> bool:
    return image.ndim in _CHANNELS_LAST and not image.is_contiguous(memory_format=_CHANNELS_LAST[image.ndim])


def _padded_strides(node: Any) -> Shape | None:
    """The strides of a product's result, or of a view with its rows, with those padded; None if they need not be."""
    value, base = node.meta["val"], base_of(node).meta["val"]
    has_its_rows = value.ndim > 1 and value.numel() == base.numel() and value.shape[-1] == base.shape[-1]
    length = padded_length(value.shape[-1], value.element_size()) if has_its_rows else None
    return dense_strides((*value.shape[:-1], length)) if length else None


def _copy(node: Any, layout: Any, name: str) -> Any:
    copy = node.graph.create_node(
        "call_function", torch.ops.aten.clone.default, (node,), {"memory_format": layout}, name
    )
    copy.meta["val"] = node.meta["val"].clone(memory_format=layout)
    return copy
