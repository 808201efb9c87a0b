"""PyTorch's four fused attentions and that of whole_attention.py, forwards and backwards."""

from functools import partial

from nautilus.frontends.graph.symbolic import Shape
from nautilus.frontends.graph.tensors import GraphTensor, Unsupported
from nautilus.frontends.graph.views import cropped, narrow, reshape
from nautilus.frontends.ops.arithmetic import elementwise, full
from nautilus.frontends.ops.attention import Attended, Attention, Dropout
from nautilus.frontends.ops.const_masks import as_condition
from nautilus.frontends.ops.indexing import pad
from nautilus.frontends.pytorch.dropout import WEIGHT_DRAW
from nautilus.frontends.pytorch.rules import ATTENTIONS, AtenCall, rule


def _relabelled(call: AtenCall, x: GraphTensor, shape: Shape) -> GraphTensor:
    """Gives `x` the last extents of `shape` wherever those have the values of its own.

    PyTorch may name one size twice.
    """
    pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=True)
    own = [b if not isinstance(a, int) and call.hint(a) == call.hint(b) else a for a, b in pairs]
    return cropped(x, own)


def _attention(call: AtenCall, aligns_ends: bool) -> Attention:
    """Reads the arguments of any of the operators."""
    q, k, v = call.query, call.key, call.value
    if not q.rank == k.rank == v.rank == 4:
        raise Unsupported("its operands do not have four axes")
    k = _relabelled(call, k, (q.shape[0], *k.shape[1:3], q.shape[3]))
    v = _relabelled(call, v, (*k.shape[:3], v.shape[3]))
    shift = k.shape[2] - q.shape[2] if aligns_ends else 0
    if call.is_causal and not (isinstance(shift, int) and shift >= 0):
        raise Unsupported("its causal mask may hide all keys from a query")
    mask = call.get("attn_bias", call.get("attn_mask"))
    if mask and not _wants_mask_gradient(call):
        mask = as_condition(mask)
    mask = mask and _relabelled(call, mask, (*q.shape[:3], k.shape[2]))
    return Attention(q, k, v, mask, shift if call.is_causal else None, call.scale, _dropout(call))


def _dropout(call: AtenCall) -> Dropout | None:
    if not call.get("dropout_p") and not call.get("return_debug_mask"):
        return None
    if call.get("seed") is None:
        raise Unsupported("it has dropout")
    return Dropout(call.dropout_p, call.seed, WEIGHT_DRAW)


def _wants_mask_gradient(call: AtenCall) -> bool:
    return bool(call.get("grad_input_mask", [False])[-1] or call.get("of_mask"))


def _log_total(found: Attended, is_masked: bool) -> GraphTensor:
    formula = "0 if top == -inf else top + log(total)" if is_masked else "top + log(total)"
    return elementwise("log_total", formula, top=found.top, total=found.total)


def _shift_and_factor(found: Attended) -> list[GraphTensor]:
    """Each query's largest score and the reciprocal of its total; or zeros, if it sees no key."""
    shift = elementwise("shift", "0 if top == -inf else top", top=found.top)
    return [shift, elementwise("factor", "0 if top == -inf else 1 / total", top=found.top, total=found.total)]


def _is_added(mask: GraphTensor | None) -> bool:
    return mask is not None and mask.dtype.is_float


def _forward(aligns_ends: bool, call: AtenCall) -> list[GraphTensor]:
    attention, wanted = _attention(call, aligns_ends), call.results[1]
    found = attention.forward()
    if wanted is None or not call.get("compute_log_sumexp", True):
        return [found.value]
    widths = [(0, 0), (0, 0), (0, wanted.shape[2] - found.value.shape[2])]
    return [found.value, reshape(pad(_log_total(found, attention.mask is not None), widths), wanted.shape)]


@rule("nautilus_backend::attention", among=ATTENTIONS)
def _whole_forward(call: AtenCall) -> list[GraphTensor]:
    """Plain inference is left to the partitioner, which may fuse what follows it.

    That would not take the scores of a single query for a product, and would store them.
    """
    attention = _attention(call, False)

    def results(found: Attended) -> list[GraphTensor]:
        if _is_added(call.attn_mask):
            return [found.value, *_shift_and_factor(found)]
        return [found.value, _log_total(found, attention.mask is not None)]

    is_one_def = call.is_trained or attention.dropout or attention.q.shape[2] == 1
    return attention.in_one_def(results) if is_one_def else results(attention.forward())


def _backward(aligns_ends: bool, call: AtenCall) -> list[GraphTensor]:
    attention = _attention(call, aligns_ends)
    if _is_added(attention.mask):  # a large mask may have swamped the total in the one number that was saved
        shift, factor = _shift_and_factor(attention.forward())
    else:
        shift = narrow(reshape(call.logsumexp, call.logsumexp.shape[:3]), 2, 0, call.query.shape[2])
        factor = full(shift.shape, 1, shift.dtype)
    return attention.backward(call.x, call.out, shift, factor, _wants_mask_gradient(call))


@rule("nautilus_backend::attention_backward", among=ATTENTIONS)
def _whole_backward(call: AtenCall) -> list[GraphTensor]:
    factor = call.factor if _is_added(call.attn_mask) else full(call.shift.shape, 1, call.shift.dtype)
    return _attention(call, False).backward(call.x, call.out, call.shift, factor, call.of_mask)


# With more keys than queries, the flash kernel lets the last query see the last key. The others align the first.
for _name in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"):
    rule(f"_scaled_dot_product_{_name}", among=ATTENTIONS)(partial(_forward, _name == "flash_attention"))
    rule(f"_scaled_dot_product_{_name}_backward", among=ATTENTIONS)(partial(_backward, _name == "flash_attention"))
