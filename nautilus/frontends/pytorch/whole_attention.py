"""Keeps `scaled_dot_product_attention` whole on its way through AOTAutograd.

PyTorch would choose among its own kernels first. It then turns a mask into numbers, which cannot bound a loop, or for a
layout that none of them takes, spells the attention out in f32. The bodies here run only where a kernel is refused.

For the gradient, each query keeps the log-sum-exp of its scores. Under a mask of floats it keeps that in two parts, a
shift and the rest: beside a mask of -1e9, the logarithm of the number of keys would be lost to rounding.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_SHARED = "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? scale"


def keep_attention_whole(module: Any) -> None:
    """Replaces attention in a graph of Dynamo's by our operator. Later views count on the strides of eager's result."""
    for node in module.graph.nodes:
        if node.target is tag_activation_checkpoint:  # its body joins this graph later
            keep_attention_whole(getattr(module, node.args[0].target))
        if node.target is F.scaled_dot_product_attention and (result := node.meta.get("example_value")) is not None:
            strides = [step.node.hint if isinstance(step, torch.SymInt) else step for step in result.stride()]
            if None not in strides and not result.is_nested:
                node.target = _attend
                node.args = (sorted(range(len(strides)), key=lambda axis: -strides[axis]), *node.args)
    module.recompile()


def _attend(
    order: Sequence[int],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    is_differentiable = not dropout_p and (attn_mask is None or not attn_mask.requires_grad)
    is_fixed = not isinstance(scale, torch.SymFloat)
    if is_differentiable and is_fixed and _is_direct(query, key, value, attn_mask) and _fits(query, key, value):
        return _forward(query, key, value, attn_mask, is_causal, scale, order)[0]
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)


def _is_direct(query: Any, *others: Any) -> bool:
    """Whether nothing stands in the way that knows only PyTorch's operators: autocast, a transform or a subclass."""
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    is_wrapped = any(map(is_traceable_wrapper_subclass, (query, *others)))
    return not (is_transformed or is_wrapped or torch.is_autocast_enabled(query.device.type))


def _fits(query: Any, key: Any, value: Any) -> bool:
    """Whether the shapes fit our operator.

    Each comparison of dynamic sizes is a guard, after which PyTorch has one symbol for both.
    """
    if not query.dim() == key.dim() == value.dim() == 4:
        return False
    is_paired = all(key.shape[axis] == value.shape[axis] for axis in range(3))
    is_matched = is_paired and query.shape[0] == key.shape[0] and query.shape[3] == key.shape[3]
    return bool(is_matched and query.shape[1] >= key.shape[1] and key.numel() > 0)


def _wide(query: Any) -> Any:
    return torch.promote_types(query.dtype, torch.float32)


def _for_each_head(shared: Any, query: Any) -> Any:
    return shared.to(_wide(query)).repeat_interleave(query.shape[1] // shared.shape[1], 1)


def _scores(query: Any, key: Any, attn_mask: Any, is_causal: bool, scale: float) -> Any:
    scores = query.to(_wide(query)) @ _for_each_head(key, query).mT * scale
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return scores.masked_fill(later, -math.inf) if is_causal else scores


def _is_added(attn_mask: Any) -> bool:
    return attn_mask is not None and attn_mask.is_floating_point()


def _results(query: Any, key: Any, value: Any, attn_mask: Any, *rest: Any) -> tuple[Any, Any, Any]:
    """The result, the log-sum-exp of the shifted scores, and the shift, which is empty unless a mask is added."""
    shape, options = (*query.shape[:3], value.shape[3]), {"dtype": query.dtype, "device": query.device}
    rows = partial(query.new_empty, dtype=_wide(query))
    shift = rows(shape[:3] if _is_added(attn_mask) else 0)
    return torch.empty_permuted(shape, rest[-1], **options), rows(shape[:3]), shift


def _run(query: Any, key: Any, value: Any, attn_mask: Any, is_causal: bool, scale: float | None, order: Any) -> Any:
    out, log_total, shift = _results(query, key, value, attn_mask, order)
    scores = _scores(query, key, attn_mask, is_causal, query.shape[3] ** -0.5 if scale is None else scale)
    if _is_added(attn_mask):
        scores = scores - shift.copy_(scores.amax(-1).nan_to_num(math.nan, math.inf, 0))[..., None]
    log_total.copy_(scores.logsumexp(-1).nan_to_num(math.nan, math.inf, 0))
    return out.copy_((scores - log_total[..., None]).exp() @ _for_each_head(value, query)), log_total, shift


def _gradients(grad: Any, out: Any, logsumexp: Any, shift: Any, query: Any, key: Any, value: Any, *rest: Any) -> Any:
    attn_mask, is_causal, scale = rest
    scale, grad = query.shape[3] ** -0.5 if scale is None else scale, grad.to(_wide(query))
    scores = _scores(query, key, attn_mask, is_causal, scale)
    if _is_added(attn_mask):
        scores = scores - shift[..., None]
    weights = (scores - logsumexp[..., None]).exp()
    slopes = weights * (grad @ _for_each_head(value, query).mT - (grad * out).sum(-1, keepdim=True)) * scale
    found = slopes @ _for_each_head(key, query), slopes.mT @ query.to(grad.dtype), weights.mT @ grad
    pairs = zip((query, key, value), found, strict=True)
    return tuple(torch.empty_like(x).copy_(total.unflatten(1, (x.shape[1], -1)).sum(2)) for x, total in pairs)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.mark_non_differentiable(*output[1:])
    ctx.options = inputs[4:6]


def _derive(ctx: Any, grad: Any, *_: Any) -> Any:
    return *_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None


_define = partial(torch.library.custom_op, mutates_args=())
_forward = _define("nautilus_backend::attention", _run, schema=f"({_SHARED}, int[] order) -> (Tensor, Tensor, Tensor)")
_backward = _define(
    "nautilus_backend::attention_backward",
    _gradients,
    schema=f"(Tensor grad, Tensor out, Tensor logsumexp, Tensor shift, {_SHARED}) -> (Tensor, Tensor, Tensor)",
)
_forward.register_fake(_results)
_backward.register_fake(lambda *arguments: tuple(map(torch.empty_like, arguments[4:7])))
_forward.register_autograd(_derive, setup_context=_save)
