"""Reductions, scans, softmax, norms and matrix products."""

from functools import partial

import numpy as np

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.tensors import GraphTensor, axis_of, compute
from nautilus.frontends.graph.views import count, flattened, replaced, reshape, with_an_axis, with_ones
from nautilus.frontends.ops import arithmetic
from nautilus.frontends.ops.arithmetic import elementwise, matmul, moments, normalize, reduce, widened
from nautilus.frontends.ops.one_hot import sum_of_one_hot
from nautilus.frontends.ops.recurrences import running_log_sum_exp
from nautilus.frontends.pytorch.maps import apply, converted
from nautilus.frontends.pytorch.rules import MATMULS, AtenCall, rule
from nautilus.lang.ir.algorithm import Kind
from nautilus.lang.ir.dtypes import BOOL, I64


def _axes(call: AtenCall) -> list[int]:
    """The axes to reduce. To PyTorch no axes mean all, and a tensor without any has an axis 0."""
    given = call.get("dim", [])
    given = [given] if isinstance(given, int) else given
    return list(given if given and call.x.rank else range(call.x.rank))


def _reduce(kind: Kind, call: AtenCall) -> GraphTensor:
    if kind in ("any", "all") and call.get("dim") == []:
        return converted(call.x, BOOL)
    x = converted(call.x, BOOL if kind in ("any", "all") else call.dtype)
    if kind == "sum" and x.rank and len(over := _axes(call)) == 1 and (total := sum_of_one_hot(x, over[0] % x.rank)):
        return reshape(total, call.shape)
    has_one_term = all(x.shape[axis] == 1 for axis in _axes(call))
    return reshape(x if has_one_term else reduce(kind, x, _axes(call)), call.shape)


_KINDS: dict[Kind, str] = {
    "sum": "sum sum.dim_IntList",
    "mean": "mean mean.dim",
    "prod": "prod prod.dim_int",
    "max": "max amax",
    "min": "min amin",
    "any": "any any.dim any.dims",
    "all": "all all.dim all.dims",
}
for _kind, _names in _KINDS.items():
    rule(_names)(partial(_reduce, _kind))


def _position(kind: Kind, call: AtenCall) -> GraphTensor:
    x, over = call.x, _axes(call)
    if len(over) != 1:
        x, over = flattened(x), [0]
    return reshape(reduce(kind, x, over), call.shape)


rule("argmax")(partial(_position, "argmax"))
rule("argmin")(partial(_position, "argmin"))
rule("max.dim")(lambda call: (_reduce("max", call), _position("argmax", call)))
rule("min.dim")(lambda call: (_reduce("min", call), _position("argmin", call)))


def _scan(kind: Kind, call: AtenCall) -> GraphTensor:
    x = converted(call.x, call.dtype)
    return arithmetic.scan(kind, x, call.dim) if x.rank else x


rule("cumsum")(partial(_scan, "sum"))
rule("cumprod")(partial(_scan, "prod"))


@rule("logcumsumexp _logcumsumexp")
def _running_log_sum_exp(call: AtenCall) -> GraphTensor:
    x: GraphTensor = call.x
    if not x.rank or 0 in x.shape or x.shape[call.dim] == 1:
        return x
    return running_log_sum_exp(x, axis_of(call.dim, x.rank))


def _running_extreme(kind: Kind, call: AtenCall) -> tuple[GraphTensor, GraphTensor]:
    """Gives the extremes so far, and the position of each: that of the last element that was as good, or was NaN."""
    x = with_an_axis(call.x)
    axis = axis_of(call.dim, x.rank)
    best = arithmetic.scan(kind, x, axis)
    formula = f"i if isnan(x) or x {'>=' if kind == 'max' else '<='} edge(before) else 0"
    records = compute(
        "record",
        x.shape,
        lambda i: scalar(formula, i=i[axis], x=x[i], before=best[replaced(i, axis, i[axis] - 1)]),
        I64,
    )
    return reshape(best, call.shape), reshape(arithmetic.scan("max", records, axis), call.shape)


rule("cummax")(partial(_running_extreme, "max"))
rule("cummin")(partial(_running_extreme, "min"))


@rule("var_mean.correction")
def _variance_and_mean(call: AtenCall) -> tuple[GraphTensor, GraphTensor]:
    over = _axes(call)
    mean, variance = moments(call.x, over)
    if (correction := call.get("correction", 1)) != 0:
        number = count(call.x.shape[axis] for axis in over)
        variance = elementwise("variance", "x * n / max(n - c, 0)", x=variance, n=number, c=correction)
    return reshape(variance, call.shape), reshape(mean, call.shape)


rule("var.correction")(lambda call: _variance_and_mean(call)[0])


def _softmax(log: bool, call: AtenCall) -> GraphTensor:
    x = converted(call.x, call.dtype)
    return reshape(arithmetic.softmax(with_an_axis(x), call.dim, log), call.shape)


rule("_softmax")(partial(_softmax, False))
rule("_log_softmax")(partial(_softmax, True))


@rule("nautilus_backend::softmax_statistics")
def _softmax_statistics(call: AtenCall) -> tuple[GraphTensor, GraphTensor]:
    top = reduce("max", call.x, [call.dim], keep=True)
    total = reduce("sum", elementwise("weight", "exp(x - top)", x=call.x, top=top), [call.dim], keep=True)
    return top, elementwise("log_total", "log(total)", total=total)


@rule("_safe_softmax")
def _safe_softmax(call: AtenCall) -> GraphTensor:
    """Computes a softmax in which a row that is all -inf gives zeros."""
    x = widened(converted(call.x, call.dtype))
    top = reduce("max", x, _axes(call), keep=True)
    weight = elementwise("weight", "exp(x - top)", x=x, top=top)
    total = reduce("sum", weight, _axes(call), keep=True)
    return elementwise("softmax", "0 if top == -inf else weight / total", x.dtype, top=top, weight=weight, total=total)


def _last_axes(call: AtenCall) -> list[int]:
    return list(range(-len(call.normalized_shape), 0))


@rule("native_layer_norm")
def _layer_norm(call: AtenCall) -> tuple[GraphTensor | None, ...]:
    found = normalize(call.x, _last_axes(call), call.eps, call.weight, call.bias)
    return found.value, found.mean, found.inverse_deviation


@rule("_fused_rms_norm")
def _rms_norm(call: AtenCall) -> tuple[GraphTensor, GraphTensor]:
    eps = call.get("eps", float(np.finfo(call.dtype.carrier.numpy).eps))
    found = normalize(call.x, _last_axes(call), eps, call.weight, centre=False)
    return found.value, found.inverse_deviation


@rule("native_group_norm")
def _group_norm(call: AtenCall) -> tuple[GraphTensor, ...]:
    x = call.x
    split = (call.group, x.shape[1] // call.group)
    weight, bias = (t and reshape(t, split + (1,) * (x.rank - 2)) for t in (call.weight, call.bias))
    found = normalize(reshape(x, (x.shape[0], *split, *x.shape[2:])), range(2, x.rank + 1), call.eps, weight, bias)
    assert found.mean is not None
    statistics = (reshape(t, (x.shape[0], call.group)) for t in (found.mean, found.inverse_deviation))
    return reshape(found.value, x.shape), *statistics


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(call: AtenCall) -> tuple[GraphTensor | None, ...]:
    given = {"mean": call.running_mean, "variance": call.running_var, "weight": call.weight, "bias": call.bias}
    each = {name: reshape(t, t.shape + (1,) * (call.x.rank - 2)) for name, t in given.items() if t is not None}
    scale = "rsqrt(variance + eps)" + (" * weight" if "weight" in each else "")
    formula = f"(x - mean) * ({scale})" + (" + bias" if "bias" in each else "")
    value = elementwise("normalized", formula, call.dtype, x=call.x, eps=call.eps, **each)
    if call.results[1] and call.results[1].shape == call.running_mean.shape:
        return (
            value,
            call.running_mean,
            elementwise("scale", "rsqrt(x + eps)", x=widened(call.running_var), eps=call.eps),
        )
    return value, None, None


@rule("native_batch_norm_backward")
def _batch_norm_backward(call: AtenCall) -> tuple[GraphTensor, ...]:
    """Computes the input's gradient as g * scale + x * slope + offset, with the three numbers of each channel.

    The last needs both sums over the batch, so those share a kernel and a pass over the gradient.
    """
    g, x, wide = call.grad_out, call.input, call.input.dtype.carrier
    others = [0, *range(2, x.rank)]

    def each(t: GraphTensor) -> GraphTensor:
        return reshape(converted(t, wide), with_ones(x.shape, others))

    if call.train:
        mean, inverse = each(call.save_mean), each(call.save_invstd)
    else:
        mean = each(call.running_mean)
        inverse = elementwise("inverse_deviation", "rsqrt(x + eps)", x=each(call.running_var), eps=call.eps)
    scale = inverse if call.weight is None else elementwise("scale", "a * b", a=inverse, b=each(call.weight))
    term = widened(g)
    total = reduce("sum", term, others, keep=True)
    moment = reduce("sum", elementwise("along", "g * (x - mean)", g=term, x=x, mean=mean), others, keep=True)
    of_weight = elementwise("weight_gradient", "a * b", a=moment, b=inverse)
    if call.train:
        known = {"n": count(x.shape[axis] for axis in others), "scale": scale}
        slope = elementwise("slope", "-scale * inverse * (w / n)", inverse=inverse, w=of_weight, **known)
        offset = elementwise(
            "offset", "-scale * (total / n) - slope * mean", total=total, slope=slope, mean=mean, **known
        )
        of_input = elementwise(
            "gradient", "g * scale + (x * slope + offset)", g=g, x=x, scale=scale, slope=slope, offset=offset
        )
    else:
        of_input = elementwise("gradient", "g * scale", g=g, scale=scale)
    return of_input, reshape(of_weight, x.shape[1:2]), reshape(total, x.shape[1:2])


rule("mm bmm", among=MATMULS)(lambda call: matmul(call.x, call.mat2))
rule("mv")(lambda call: matmul(call.x, call.vec))


@rule("addmm baddbmm", among=MATMULS)
def _add_product(call: AtenCall) -> GraphTensor:
    product = matmul(*list(call.arguments.values())[1:3])
    formula = "p" if call.alpha == 1 else "alpha * p"
    formula += "" if call.beta == 0 else " + x" if call.beta == 1 else " + beta * x"
    return apply("linear", formula, call.dtype, p=product, x=call.x, alpha=call.alpha, beta=call.beta)
