"""Keeps `scaled_dot_product_attention` whole on its way through AOTAutograd.

PyTorch would choose among its own kernels first. It then turns a mask into numbers, which cannot bound a loop, or for a
layout that none of them takes, spells the attention out in f32. The bodies here run only where a kernel is refused.

For the gradient, each query keeps a shift and a factor, with which its weights are exp(score - shift) * factor. The
shift is the log-sum-exp of its scores, and the factor is 1 and not stored. Under a mask of floats they are the largest
score and the reciprocal of the total: beside a mask of -1e9, the logarithm of the total would be lost to rounding.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from nautilus.frontends.pytorch.dropout import draw_for_weights, new_seed

_SHARED = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? seed, float dropout_p, bool is_causal, "
    "float? scale"
)


def keep_attention_whole(module: Any, fallback_random: bool) -> None:
    """Replaces attention in a graph of Dynamo's by our operator. Later views count on the strides of eager's result.

    With `fallback_random`, attention with dropout stays PyTorch's.
    """
    for node in module.graph.nodes:
        if node.target is tag_activation_checkpoint:  # its body joins this graph later
            keep_attention_whole(getattr(module, node.args[0].target), fallback_random)
        if node.target is F.scaled_dot_product_attention and (result := node.meta.get("example_value")) is not None:
            strides = [step.node.hint if isinstance(step, torch.SymInt) else step for step in result.stride()]
            if None not in strides and not result.is_nested:
                node.target = _attend
                node.args = (sorted(range(len(strides)), key=lambda axis: -strides[axis]), fallback_random, *node.args)
    module.recompile()


def _attend(
    order: Sequence[int],
    fallback_random: bool,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    is_fixed = not isinstance(scale, torch.SymFloat) and not isinstance(dropout_p, torch.SymFloat)
    may_draw = is_fixed and (not dropout_p or (0 < dropout_p <= 1 and not fallback_random))
    if may_draw and is_direct(query, key, value, attn_mask) and _fits(query, key, value):
        seed = new_seed(query.device) if dropout_p else None
        operands = [_autocast(x) for x in (query, key, value, attn_mask)]
        is_trained = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
        return _forward(*operands, seed, dropout_p, is_causal, scale, is_trained, order)[0]
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)


def is_direct(*tensors: Any) -> bool:
    """Whether nothing stands in the way that knows only PyTorch's operators: a transform or a subclass."""
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    is_wrapped = any(map(is_traceable_wrapper_subclass, tensors))
    return not (is_transformed or is_wrapped)


def _autocast(x: Any) -> Any:
    """Casts an operand as autocast does for PyTorch's attention."""
    if x is None or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    kind = x.device.type
    return (
        x.to(torch.get_autocast_dtype(kind))
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        else x
    )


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


def _kept(weights: Any, seed: Any, dropout_p: float) -> Any:
    """The factor by which dropout scales each weight."""
    if seed is None:
        return 1.0
    kept = (draw_for_weights(seed, weights.shape) >= dropout_p).to(weights.dtype)
    return kept * (0.0 if dropout_p == 1 else 1 / (1 - dropout_p))


def _results(query: Any, key: Any, value: Any, attn_mask: Any, *rest: Any) -> tuple[Any, Any, Any]:
    """The result, the shifts, and the factors, which are empty unless a mask is added."""
    shape, options = (*query.shape[:3], value.shape[3]), {"dtype": query.dtype, "device": query.device}
    rows = partial(query.new_empty, dtype=_wide(query))
    factor = rows(shape[:3] if _is_added(attn_mask) else 0)
    return torch.empty_permuted(shape, rest[-1], **options), rows(shape[:3]), factor


def _weights(scores: Any, shift: Any, factor: Any) -> Any:
    weights = (scores - shift[..., None]).exp()
    return weights * factor[..., None] if factor.dim() == shift.dim() else weights


def _run(query: Any, key: Any, value: Any, attn_mask: Any, *rest: Any) -> Any:
    seed, dropout_p, is_causal, scale, _, order = rest
    out, shift, factor = _results(query, key, value, attn_mask, order)
    scores = _scores(query, key, attn_mask, is_causal, query.shape[3] ** -0.5 if scale is None else scale)
    shift.copy_((scores.amax(-1) if _is_added(attn_mask) else scores.logsumexp(-1)).nan_to_num(math.nan, math.inf, 0))
    if _is_added(attn_mask):
        factor.copy_((scores - shift[..., None]).exp().sum(-1).reciprocal().nan_to_num(math.nan, 0))
    weights = _weights(scores, shift, factor)
    return out.copy_((weights * _kept(weights, seed, dropout_p)) @ _for_each_head(value, query)), shift, factor


def _empty_gradients(*arguments: Any) -> tuple[Any, ...]:
    """Those of the queries, the keys, the values and the mask. The last is empty unless it is wanted."""
    query, key, value, attn_mask, *_, of_mask = arguments[4:]
    return *map(torch.empty_like, (query, key, value)), torch.empty_like(attn_mask) if of_mask else query.new_empty(0)


def _gradients(*arguments: Any) -> Any:
    grad, out, shift, factor, query, key, value, attn_mask, seed, dropout_p, is_causal, scale, of_mask = arguments
    scale, grad = query.shape[3] ** -0.5 if scale is None else scale, grad.to(_wide(query))
    weights = _weights(_scores(query, key, attn_mask, is_causal, scale), shift, factor)
    kept = _kept(weights, seed, dropout_p)
    slopes = weights * (grad @ _for_each_head(value, query).mT * kept - (grad * out).sum(-1, keepdim=True))
    found = (
        slopes @ _for_each_head(key, query) * scale,
        slopes.mT @ query.to(grad.dtype) * scale,
        (weights * kept).mT @ grad,
    )
    *results, for_mask = _empty_gradients(*arguments)
    for result, total in zip(results, found, strict=True):
        result.copy_(total.unflatten(1, (result.shape[1], -1)).sum(2))
    return *results, for_mask.copy_(slopes.sum_to_size(attn_mask.shape)) if of_mask else for_mask


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.options = inputs[5:8]


def _derive(ctx: Any, grad: Any, *_: Any) -> Any:
    of_mask = ctx.needs_input_grad[3]
    *found, for_mask = _backward(grad, *ctx.saved_tensors, *ctx.options, of_mask)
    return *found, for_mask if of_mask else None, None, None, None, None, None, None


_define = partial(torch.library.custom_op, mutates_args=())
_forward = _define(
    "nautilus_backend::attention", _run, schema=f"({_SHARED}, bool is_trained, int[] order) -> (Tensor, Tensor, Tensor)"
)
_backward = _define(
    "nautilus_backend::attention_backward",
    _gradients,
    schema=f"(Tensor grad, Tensor out, Tensor shift, Tensor factor, {_SHARED}, bool of_mask) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)
_forward.register_fake(_results)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_derive, setup_context=_save)
