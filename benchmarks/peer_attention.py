"""Gives the peers of a model the forms of attention that PyTorch runs fastest.

When it is traced or captured, `transformers` builds a mask even if nothing is padded. With that mask PyTorch computes
every tile, or leaves its fused kernels altogether, and the library copies grouped keys and values out for each head.
"""

import copy
from typing import Any

import torch.nn.functional as F
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

#: For whole sequences with no padding. The library builds no mask for a form that has registered none.
UNMASKED = "unmasked"
#: For one query a sequence, over a static cache. The mask hides the free slots.
GROUPED, FOLDED = "grouped", "folded"
#: For a model of timm that leaves its fused attention off by default, as Swin does.
FUSED = "fused"


def _grouped(_: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **__: Any) -> tuple[Any, None]:
    """Leaves it to PyTorch's kernel to share the keys and values among the heads of a group."""
    found = F.scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=True)
    return found.transpose(1, 2), None


def _folded(_: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **__: Any) -> tuple[Any, None]:
    """Passes the heads of a group as the queries of one head, which every fused kernel accepts."""
    batch, heads, _, width = query.shape
    queries = query.reshape(batch, key.shape[1], -1, width)
    found = F.scaled_dot_product_attention(queries, key, value, mask, scale=scaling)
    return found.reshape(batch, 1, heads, width), None


transformers.AttentionInterface.register(UNMASKED, sdpa_attention_forward)
for _name, _function in ((GROUPED, _grouped), (FOLDED, _folded)):
    transformers.AttentionInterface.register(_name, _function)
    transformers.AttentionMaskInterface.register(_name, sdpa_mask)


def unfused_layers(model: Any) -> list[Any]:
    """The layers in which timm spells attention out, although they could call PyTorch's fused kernels."""
    return [layer for layer in model.modules() if not getattr(layer, "fused_attn", True)]


def with_attention(model: Any, form: str) -> Any:
    """A copy of a model that shares its weights, and whose attention takes this form if it can."""
    copied = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
    if form == FUSED:
        for layer in unfused_layers(copied):
            layer.fused_attn = True
    elif getattr(getattr(model, "config", None), "_attn_implementation", None) == "sdpa":
        copied.set_attn_implementation(form)
    return copied
