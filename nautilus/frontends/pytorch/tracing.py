"""Traces a graph of Dynamo's through AOTAutograd, into graphs of ATen operators."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.checkpoint import CheckpointPolicy

from nautilus.frontends.pytorch.dropout import draw_seeds_together, native_dropout
from nautilus.frontends.pytorch.report import GraphKind
from nautilus.frontends.pytorch.rules import RULES
from nautilus.frontends.pytorch.running import NEW_VALUE
from nautilus.frontends.pytorch.saved_layouts import save_channels_last
from nautilus.frontends.pytorch.whole_attention import keep_attention_whole

# Beyond PyTorch's core set.
_ALSO_DECOMPOSED = (
    *("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "native_batch_norm", "batch_norm_backward"),
    *("_batch_norm_no_update", "_batch_norm_with_update", "_batch_norm_with_update_functional"),
    *("_addmm_activation", "addmv", "dist", "linalg_vector_norm", "grid_sampler_2d"),
    *("narrow_copy", "permute_copy", "unbind_copy", "view_copy"),
)


def through_autograd(
    compiler: Callable[[GraphKind, Any], Any], module: Any, example_inputs: Sequence[Any], fallback_random: bool = False
) -> Any:
    """Gives `compiler` functional graphs of the ATen operators that the rules expect.

    With `fallback_random`, dropout stays one of PyTorch's operators.
    """
    names = [
        re.split("^l_|_parameters_|_buffers_", node.name)[-1] for node in module.graph.find_nodes(op="placeholder")
    ]

    def named(kind: GraphKind, graph: Any, _: object) -> Any:
        arguments = graph.graph.find_nodes(op="placeholder")
        if kind != "backward" and len(arguments) == len(names):
            for node, name in zip(arguments, names, strict=True):
                node.meta["nautilus_name"] = name
        if kind == "inference":
            draw_seeds_together(graph)
        if kind == "inference" and not any(map(is_traceable_wrapper_subclass, example_inputs)):
            _mark_new_values(graph, torch._guards.TracingContext.get().fw_metadata)
        return compiler(kind, graph)

    keep_attention_whole(module)
    return aot_autograd(
        inference_compiler=partial(named, "inference"),
        fw_compiler=partial(named, "forward"),
        bw_compiler=partial(named, "backward"),
        decompositions=_decompositions(fallback_random),
        partition_fn=_forward_and_backward,
    )(module, example_inputs)


def _mark_new_values(graph: Any, facts: Any) -> None:
    """Notes which result is the new value of each argument whose elements the graph changes."""
    arguments, (end,) = (graph.graph.find_nodes(op=kind) for kind in ("placeholder", "output"))
    if facts.tokens or len(facts.input_info) != len(arguments):  # the graph has other arguments and results too
        return
    for result, at in enumerate(facts.mutated_inp_runtime_indices):
        change = facts.input_info[at]
        if change.mutates_data and not (change.mutates_metadata or change.mutates_storage_metadata):
            arguments[at].meta[NEW_VALUE] = result
    # Where the function returns such an argument, AOTAutograd ignores that result, which would only keep it apart.
    results = list(end.args[0])
    for at, output in enumerate(facts.output_info, len(facts.mutated_inp_runtime_indices)):
        if output.output_type.name == "is_input" and NEW_VALUE in arguments[output.base_idx].meta:
            results[at] = None
    if results != list(end.args[0]):
        end.args = (tuple(results),)
        graph.recompile()


def _forward_and_backward(joint: Any, *args: Any, **kwargs: Any) -> Any:
    """Splits a joint graph in two, and has the backward half recompute what is made of indices and seeds alone.

    A causal mask can bound a loop only while it is a formula, and the mask of a dropout then takes no memory.
    """
    made = set(draw_seeds_together(joint))
    for node in joint.graph.nodes:
        sources = (x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), torch.SymInt))
        is_translated = str(node.target) in RULES and isinstance(node.meta.get("val"), torch.Tensor)
        if is_translated and made.issuperset(sources):
            made.add(node)
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
            node.meta.setdefault("ac_graph_id", 0)
    forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    save_channels_last(forward, backward)
    return forward, backward


@cache
def _decompositions(fallback_random: bool) -> dict[Any, Any]:
    """The decompositions to trace with. Random operators other than dropout stay whole, for PyTorch to run."""
    table = {**core_aten_decompositions(), **get_decompositions([getattr(torch.ops.aten, x) for x in _ALSO_DECOMPOSED])}
    kept = {
        target: function
        for target, function in table.items()
        if str(target) not in RULES and torch.Tag.nondeterministic_seeded not in target.tags
    }
    return kept if fallback_random else {**kept, torch.ops.aten.native_dropout.default: native_dropout}
