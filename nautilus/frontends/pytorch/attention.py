"""PyTorch's four fused attentions and that of whole_attention.py, forwards and backwards, as their formulas."""

from functools import partial

from nautilus.frontends.graph.symbolic import Shape, Size
from nautilus.frontends.graph.tensors import Cut, GraphTensor, Unsupported
from nautilus.frontends.graph.views import narrow, pick, reshape, unsqueeze
from nautilus.frontends.ops.arithmetic import (
    Attended,
    attention,
    cast,
    elementwise,
    mix,
    pairs,
    reduce,
    scores,
    widened,
)
from nautilus.frontends.ops.const_masks import as_condition
from nautilus.frontends.ops.indexing import pad
from nautilus.frontends.pytorch.rules import ATTENTIONS, AtenCall, rule


def _relabelled(call: AtenCall, x: GraphTensor, shape: Shape) -> GraphTensor:
    """Gives `x` the last extents of `shape` wherever those have the values of its own.

    PyTorch may name one size twice.
    """
    pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=True)
    own = [b if not isinstance(a, int) and call.hint(a) == call.hint(b) else a for a, b in pairs]
    return pick(x, own, map(Cut, range(x.rank)))


def _operands(call: AtenCall) -> tuple[GraphTensor, GraphTensor, GraphTensor]:
    q, k, v = call.query, call.key, call.value
    if not q.rank == k.rank == v.rank == 4:
        raise Unsupported("its operands do not have four axes")
    k = _relabelled(call, k, (q.shape[0], *k.shape[1:3], q.shape[3]))
    return q, k, _relabelled(call, v, (*k.shape[:3], v.shape[3]))


def _masks(call: AtenCall, aligns_ends: bool) -> tuple[GraphTensor | None, Size | None]:
    """The mask, and the shift of the causal one."""
    if call.get("dropout_p") or call.get("return_debug_mask"):
        raise Unsupported("it has dropout")
    shift = call.key.shape[-2] - call.query.shape[-2] if aligns_ends else 0
    if call.is_causal and not (isinstance(shift, int) and shift >= 0):
        raise Unsupported("its causal mask may hide all keys from a query")
    mask = call.get("attn_bias", call.get("attn_mask"))
    mask = mask and as_condition(mask)
    mask = mask and _relabelled(call, mask, (*call.query.shape[:3], call.key.shape[2]))
    return mask, shift if call.is_causal else None


def _log_total(found: Attended, is_masked: bool) -> GraphTensor:
    formula = "0 if top == -inf else top + log(total)" if is_masked else "top + log(total)"
    return elementwise("log_total", formula, top=found.top, total=found.total)


def _forward(aligns_ends: bool, call: AtenCall) -> list[GraphTensor | None]:
    operands, (mask, causal) = _operands(call), _masks(call, aligns_ends)
    found, wanted = attention(*operands, mask, causal, call.scale), call.results[1]
    if wanted is None or not call.get("compute_log_sumexp", True):
        return [found.value]
    widths = [(0, 0), (0, 0), (0, wanted.shape[2] - found.value.shape[2])]
    return [found.value, reshape(pad(_log_total(found, mask is not None), widths), wanted.shape)]


@rule("nautilus_backend::attention", among=ATTENTIONS)
def _whole_forward(call: AtenCall) -> list[GraphTensor | None]:
    if call.attn_mask is None or not call.attn_mask.dtype.is_float:
        return _forward(False, call)
    found = attention(*_operands(call), *_masks(call, False), call.scale)
    shift, log_total = _in_two_parts(found.top, found.total)
    return [found.value, log_total, shift]


def _in_two_parts(top: GraphTensor, total: GraphTensor) -> list[GraphTensor]:
    """Two tensors whose sum is the log-sum-exp of each query's scores."""
    shift = elementwise("shift", "0 if top == -inf else top", top=top)
    return [shift, elementwise("log_total", "0 if top == -inf else log(total)", top=top, total=total)]


def _statistics(
    call: AtenCall, q: GraphTensor, k: GraphTensor, mask: GraphTensor | None, causal: Size | None
) -> list[GraphTensor]:
    """What to take from each query's scores, one after the other, for the logarithms of its weights."""
    log_total = narrow(reshape(call.logsumexp, call.logsumexp.shape[:3]), 2, 0, q.shape[2])
    if (shift := call.get("shift")) is not None:
        return [shift, log_total] if shift.rank == log_total.rank else [log_total]
    if mask is None or not mask.dtype.is_float:
        return [log_total]
    # PyTorch's own operators save one number for both, in which a large mask may have swamped the second.
    x = scores(q, k, mask, causal, call.scale)
    top = reduce("max", x, [-1])
    return _in_two_parts(top, reduce("sum", elementwise("weight", "exp(x - top)", x=x, top=unsqueeze(top, -1)), [-1]))


def _backward(aligns_ends: bool, call: AtenCall) -> list[GraphTensor | None]:
    """Builds the three gradients. Each computes the weights again, so that it is one kernel and none stores them."""
    g, (q, k, v) = call.x, _operands(call)
    masks = _masks(call, aligns_ends)
    if call.get("grad_input_mask", [False])[-1]:
        raise Unsupported("its mask needs a gradient")
    *shifts, log_total = _statistics(call, q, k, *masks)
    offset = reduce("sum", elementwise("along", "g * o", g=widened(g), o=call.out), [-1])

    def weights(by_key: bool) -> GraphTensor:
        x, axis = scores(q, k, *masks, call.scale, by_key), -2 if by_key else -1
        for shift in shifts:
            x = elementwise("shifted", "x - shift", x=x, shift=unsqueeze(shift, axis))
        return elementwise("weight", "exp(x - total)", x=x, total=unsqueeze(log_total, axis))

    def slopes(by_key: bool) -> GraphTensor:
        operands = {"p": weights(by_key), "x": pairs("pull", g, v, by_key)}
        return elementwise("slope", "p * (x - c)", q.dtype, c=unsqueeze(offset, -2 if by_key else -1), **operands)

    def scaled(x: GraphTensor) -> GraphTensor:
        formula = "x / sqrt(depth)" if call.scale is None else "x * scale"
        return elementwise("scaled", formula, x=x, depth=q.shape[-1], scale=call.get("scale", 0.0))

    def shared(x: GraphTensor, like: GraphTensor) -> GraphTensor:
        if x.shape == like.shape:
            return x
        if x.shape[0] != like.shape[0]:
            raise Unsupported("its batch axis is broadcast")
        return reduce("sum", reshape(x, (*like.shape[:2], x.shape[1] // like.shape[1], *x.shape[2:])), [2])

    return [
        scaled(mix("query_gradient", slopes(False), k)),
        shared(scaled(mix("key_gradient", slopes(True), q)), k),
        shared(mix("value_gradient", cast(weights(True), g.dtype), g), v),
    ]


# With more keys than queries, the flash kernel lets the last query see the last key. The others align the first.
for _name in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"):
    rule(f"_scaled_dot_product_{_name}", among=ATTENTIONS)(partial(_forward, _name == "flash_attention"))
    rule(f"_scaled_dot_product_{_name}_backward", among=ATTENTIONS)(partial(_backward, _name == "flash_attention"))
rule("nautilus_backend::attention_backward", among=ATTENTIONS)(partial(_backward, False))
