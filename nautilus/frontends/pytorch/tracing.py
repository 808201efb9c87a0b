"""Traces a graph of Dynamo's through AOTAutograd, into graphs of ATen operators."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from nautilus.frontends.pytorch.dropout import draw_seeds_together, native_dropout
from nautilus.frontends.pytorch.foreach import foreach_decompositions
from nautilus.frontends.pytorch.losses import nll_loss_backward
from nautilus.frontends.pytorch.mutations import (
    compile_with_mutations,
    drop_returned_arguments,
)
from nautilus.frontends.pytorch.recurrent_layers import scan_recurrent_layers
from nautilus.frontends.pytorch.report import GraphKind
from nautilus.frontends.pytorch.rules import RULES
from nautilus.frontends.pytorch.saving import forward_and_backward, keep_donations
from nautilus.frontends.pytorch.whole_attention import keep_attention_whole

aten = torch.ops.aten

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
        if kind == "backward":
            keep_donations(graph)
        if kind == "inference":
            draw_seeds_together(graph)
            facts = torch._guards.TracingContext.get().fw_metadata
            if not (facts.tokens or any(map(is_traceable_wrapper_subclass, example_inputs))):  # they add results
                drop_returned_arguments(graph, facts)
        return compile_with_mutations(partial(compiler, kind), graph)

    keep_attention_whole(module, fallback_random)
    scan_recurrent_layers(module)
    return aot_autograd(
        inference_compiler=partial(named, "inference"),
        fw_compiler=partial(named, "forward"),
        bw_compiler=partial(named, "backward"),
        decompositions=_decompositions(fallback_random),
        partition_fn=forward_and_backward,
        keep_inference_input_mutations=True,  # of training graphs too
    )(module, example_inputs)


@cache
def _decompositions(fallback_random: bool) -> dict[Any, Any]:
    """The decompositions to trace with. Random operators other than dropout stay whole, for PyTorch to run."""
    table = {**core_aten_decompositions(), **get_decompositions([getattr(aten, x) for x in _ALSO_DECOMPOSED])}
    table |= foreach_decompositions()
    table |= dict.fromkeys([aten.nll_loss_backward.default, aten.nll_loss2d_backward.default], nll_loss_backward)
    kept = {
        target: function
        for target, function in table.items()
        if str(target) not in RULES and torch.Tag.nondeterministic_seeded not in target.tags
    }
    return kept if fallback_random else {**kept, aten.native_dropout.default: native_dropout}
