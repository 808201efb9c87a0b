"""Splits a joint graph into its forward and backward halves, and steers what the first saves for the second."""

import operator
from collections import Counter
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from nautilus.frontends.pytorch.dropout import draw_seeds_together
from nautilus.frontends.pytorch.losses import softmax_statistics
from nautilus.frontends.pytorch.mutations import forbid_recomputing_from_mutated_inputs
from nautilus.frontends.pytorch.rules import RULES, is_scan, step_of
from nautilus.frontends.pytorch.running import DONATED
from nautilus.frontends.pytorch.saved_layouts import base_of, choose_saved_layouts

aten = torch.ops.aten


def forward_and_backward(joint: Any, *args: Any, **kwargs: Any) -> Any:
    """Prepares a joint graph, and has PyTorch's partitioner split it where the fewest bytes are saved."""
    for node in joint.graph.find_nodes(op="call_function", target=aten.detach.default):
        node.target = aten.alias.default  # which the partitioner knows for a view, and so can compute again
    _split_log_softmaxes(joint)
    _narrow_pooled_positions(joint)
    _drop_running_statistics(joint)
    _recompute_masks(joint)
    for scan in list(filter(is_scan, joint.graph.nodes)):
        _hoist_repeated_results(scan)
        _recompute_flips(scan)
    forbid_recomputing_from_mutated_inputs(joint)
    forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    choose_saved_layouts(forward, backward)
    _mark_private(forward, backward)
    return forward, backward


def _mark_private(forward: Any, backward: Any) -> None:
    """Marks the arguments of a backward graph that a kernel has made, and that share memory with no other result."""
    (end,) = forward.graph.find_nodes(op="output")
    bases = {node.name: base_of(node) for node in end.all_input_nodes}
    shown = Counter(base_of(node) for node in end.args[0] if isinstance(node, torch.fx.Node))
    for node in backward.graph.find_nodes(op="placeholder"):
        base = bases.get(node.name)
        node.meta[DONATED] = base is not None and shown[base] == 1 and str(base.target) in RULES


def keep_donations(backward: Any) -> None:
    """Leaves those marks only where AOTAutograd, which is compiling the graph now, donates the argument.

    It donates none if the graph is to be retained, and otherwise refuses to retain it later.
    """
    context = torch._guards.TracingContext.try_get()
    allowed = context and context.fw_metadata and torch._functorch.config.donated_buffer
    positions = set(context.fw_metadata.bw_donated_idxs or ()) if allowed else set()
    for at, node in enumerate(backward.graph.find_nodes(op="placeholder")):
        if at not in positions:
            node.meta[DONATED] = False


def _recompute_masks(joint: Any) -> None:
    """Has the backward half compute again what is made of indices and seeds alone.

    A causal mask can bound a loop only while it is a formula, and the mask of a dropout then takes no memory.
    """
    made = set(draw_seeds_together(joint))
    for node in joint.graph.nodes:
        sources = (x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), torch.SymInt))
        is_translated = str(node.target) in RULES and isinstance(node.meta.get("val"), torch.Tensor)
        if is_translated and made.issuperset(sources):
            made.add(_never_saved(node))


def _split_log_softmaxes(joint: Any) -> None:
    """Writes each log-softmax as two statistics of each line, and a map that the backward half computes again.

    A loss then saves its logits, which are there anyway, and not their log-softmax, which is often in f32.
    """
    graph = joint.graph

    def again(node: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        return _never_saved(_node_like(node, target, *args, **kwargs))

    for node in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        (x, dim, _), result = node.args, node.meta["val"]
        if not result.ndim or not all(isinstance(n, torch.SymInt) or n for n in result.shape):
            continue
        with graph.inserting_before(node):
            wide = again(node, aten._to_copy.default, x, dtype=torch.promote_types(result.dtype, torch.float32))
            both = _node_like(node, softmax_statistics, wide, dim)
            top, log_total = (_node_like(node, operator.getitem, both, at) for at in range(2))
            value = again(node, aten.sub.Tensor, again(node, aten.sub.Tensor, wide, top), log_total)
            value = again(node, aten._to_copy.default, value, dtype=result.dtype, memory_format=torch.contiguous_format)
        node.replace_all_uses_with(value)
        graph.erase_node(node)


def _narrow_pooled_positions(joint: Any) -> None:
    """Has the positions of pooled maxima saved in the fewest bytes that hold them, where PyTorch would take eight."""
    graph = joint.graph
    for node in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default):
        image, positions = node.args[1].meta["val"], node.args[-1]
        pixels = image.shape[-2] * image.shape[-1]
        types = (x for x in (torch.int16, torch.int32) if statically_known_true(pixels <= torch.iinfo(x).max))
        if positions.target is operator.getitem and (dtype := next(types, None)):
            with graph.inserting_after(positions):
                narrow = _node_like(positions, aten._to_copy.default, positions, dtype=dtype)
            with graph.inserting_before(node):
                node.replace_input_with(positions, _node_like(node, aten._to_copy.default, narrow, dtype=torch.int64))


def _drop_running_statistics(joint: Any) -> None:
    """Takes the running statistics from batch norms' gradients in training, which would save them but not read them."""
    for node in joint.graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        gradient, image, weight, _, _, mean, inverse_deviation, is_training, *rest = node.args
        if is_training:
            node.args = (gradient, image, weight, None, None, mean, inverse_deviation, is_training, *rest)


def _hoist_repeated_results(scan: Any) -> None:
    """Computes outside a scan the results that are the same at each step.

    The gradient of a product needs its weight, of which PyTorch would otherwise save a copy for every step.
    """
    step, others, graph = step_of(scan), scan.args[-1], scan.graph
    arguments = step.find_nodes(op="placeholder")
    outside = dict(zip(arguments[len(arguments) - len(others) :], others, strict=True))
    (end,) = step.find_nodes(op="output")
    with graph.inserting_before(scan):
        for node in step.nodes:
            is_plain = str(node.target) in RULES and isinstance(node.meta.get("val"), torch.Tensor)
            if is_plain and all(isinstance(outside.get(x), torch.fx.Node) for x in node.all_input_nodes):
                args, kwargs = map_arg((node.args, node.kwargs), outside.__getitem__)
                outside[node] = _never_saved(_node_like(scan, node.target, *args, **kwargs))
        stacks = (x for x in list(scan.users) if scan.target.name() == "scan" and x.args[1] >= len(scan.args[1]))
        for stack in (x for x in stacks if isinstance(outside.get(end.args[0][x.args[1]]), torch.fx.Node)):
            one, length = outside[end.args[0][stack.args[1]]], _node_like(scan, aten.sym_size.int, scan.args[2][0], 0)
            length = length if isinstance(length.meta["val"], torch.SymInt) else length.meta["val"]
            spread = _node_like(scan, aten.expand.default, one, [length, *[-1] * one.meta["val"].ndim])
            dense = _node_like(scan, aten.clone.default, _never_saved(spread), memory_format=torch.contiguous_format)
            stack.replace_all_uses_with(_never_saved(dense))


def _recompute_flips(scan: Any) -> None:
    """Keeps a backward scan's flipped sequences and its zeros from being saved. As formulas they cost nothing."""
    for node in scan.all_input_nodes:
        if node.target in (aten.flip.default, aten.full_like.default):
            _never_saved(node)


def _node_like(node: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds a node that has another's place in the model, and its part in any checkpoint."""
    new = node.graph.call_function(target, args, kwargs)
    new.meta.update(node.meta, val=target(*map_arg(args, lambda x: x.meta["val"]), **kwargs))
    new.meta.pop("tensor_meta", None)
    return new


def _never_saved(node: Any) -> Any:
    """Has the backward half compute a node again if it needs it, unless a checkpoint has decided otherwise."""
    node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    node.meta.setdefault("ac_graph_id", 0)
    return node
