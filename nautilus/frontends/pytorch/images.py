"""Convolutions and pooling, and their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.symbolic import index
from nautilus.frontends.graph.tensors import GraphTensor, Indices, Unsupported, compute, reduce_over
from nautilus.frontends.graph.views import count, cropped, dense_strides, reshape, unsqueeze
from nautilus.frontends.ops import conv_pool
from nautilus.frontends.ops.arithmetic import reduce
from nautilus.frontends.ops.conv_pool import Slide, channels_first, positions, sources
from nautilus.frontends.ops.indexing import padded
from nautilus.frontends.pytorch.moves import fixed
from nautilus.frontends.pytorch.rules import CONVOLUTIONS, AtenCall, rule
from nautilus.lang.ir.expr import Expr, all_of, maximum


def _slides(call: AtenCall, sizes: Sequence[Any], rank: int) -> list[Slide]:
    def each(values: Sequence[Any]) -> list[Any]:
        return list(values) * (rank // len(values))

    lists = (sizes, call.stride or sizes, call.padding, call.get("dilation", [1]))
    return [
        Slide(fixed(size, "the window"), fixed(stride, "the stride"), padding, padding, fixed(dilation, "the dilation"))
        for size, stride, padding, dilation in zip(*map(each, lists), strict=True)
    ]


@rule("convolution", among=CONVOLUTIONS)
def _convolution(call: AtenCall) -> GraphTensor:
    slides, groups = _slides(call, call.weight.shape[2:], call.x.rank - 2), fixed(call.groups, "the number of groups")
    if call.transposed:
        return conv_pool.convolve_transposed(call.x, call.weight, call.bias, slides, call.shape[2:], groups)
    return conv_pool.convolve(call.x, call.weight, call.bias, slides, groups, call.channels)


@rule("convolution_backward", among=CONVOLUTIONS)
def _convolution_backward(call: AtenCall) -> tuple[GraphTensor, ...]:
    g, x, weight = call.grad_output, call.input, call.weight
    slides, groups = _slides(call, weight.shape[2:], x.rank - 2), fixed(call.groups, "the number of groups")
    if call.transposed:
        whole = conv_pool.convolve(g, weight, None, slides, groups)
        of_input = cropped(whole, x.shape)
    else:
        of_input = conv_pool.convolve_transposed(g, weight, None, slides, x.shape[2:], groups)
    coarse, fine = (x, g) if call.transposed else (g, x)
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]

    def element(i: Indices, k: Indices) -> Expr:
        channel = i[-1] if groups == 1 else i[0] // index(outputs) * index(inputs) + i[-1]
        pixel = conv_pool.tap(fine, slides, [k[0], channel, *positions(slides, k[1:], i[1:-1])], 0)
        return scalar("g * x", g=coarse[(k[0], i[0], *k[1:])], x=pixel)

    shape, over = (weight.shape[0], *weight.shape[2:], inputs), (x.shape[0], *coarse.shape[2:])
    of_weight = channels_first(reduce_over("weight_gradient", "sum", shape, over, element))
    return of_input, of_weight, reduce("sum", g, [0, *range(2, g.rank)])


def _pooling(names: str) -> Callable[[Callable[..., Any]], None]:
    """Registers a pooling rule. It is given the call, the slides, and the first argument with a batch axis."""

    def translate(function: Callable[..., Any], rank: int, call: AtenCall) -> Any:
        slides = _slides(call, call.kernel_size, rank) if "kernel_size" in call.arguments else rank
        found = function(call, slides, _batched(call.x, rank))
        return [reshape(t, call.shape) for t in found] if isinstance(found, tuple) else reshape(found, call.shape)

    def register(function: Callable[..., Any]) -> None:
        for rank in (2, 3):
            rule(names.format(rank))(partial(translate, function, rank))

    return register


def _batched(x: GraphTensor, rank: int) -> GraphTensor:
    return unsqueeze(x, 0) if x.rank == rank + 1 else x


@_pooling("max_pool{}d_with_indices")
def _max_pool(call: AtenCall, slides: list[Slide], x: GraphTensor) -> tuple[GraphTensor, GraphTensor]:
    value, sizes = conv_pool.max_pool(x, slides, call.ceil_mode, call.channels), tuple(s.size for s in slides)
    shape = conv_pool.channels_last(value).shape

    def at(i: Indices, tap: Expr) -> list[Expr]:
        taps = tuple(tap // index(stride) % n for stride, n in zip(dense_strides(sizes), sizes, strict=True))
        return positions(slides, i[1:-1], taps)

    def is_inside(i: Indices, k: Indices) -> Expr:
        return all_of(scalar("0 <= p < n", p=p, n=n) for p, n in zip(at(i, k[0]), x.shape[2:], strict=True))

    def pixel(i: Indices, k: Indices) -> Expr:
        return x[(i[0], i[-1], *at(i, k[0]))]

    def nan_tap(i: Indices, k: Indices) -> Expr:
        return scalar("k if isnan(x) else -1", k=k[0], x=pixel(i, k))

    def chosen(i: Indices) -> Expr:
        """The tap that PyTorch names: the first of the largest, but the last NaN."""
        return maximum(best[i], last_nan[i])

    best = reduce_over("best", "argmax", shape, [count(sizes)], pixel, is_inside)
    last_nan = reduce_over("last_nan", "max", shape, [count(sizes)], nan_tap, is_inside)
    tap = compute("tap", shape, chosen)
    return value, channels_first(compute("position", shape, lambda i: _flat(at(i, tap[i]), x)))


def _flat(at: Sequence[Expr], x: GraphTensor) -> Expr:
    parts = [p * index(stride) for p, stride in zip(at, dense_strides(x.shape[2:]), strict=True)]
    return sum(parts[1:], parts[0])


def _spread(x: GraphTensor, slides: list[Slide], share: Callable[[list[Expr], Indices], Expr]) -> GraphTensor:
    """The sum at each element of `x` of the `share` of each window that covers it."""

    def element(i: Indices, k: Indices) -> Expr:
        places, hits = sources(slides, i[1:-1], k)
        return scalar("x if hits else 0", x=share([i[0], i[-1], *places], i), hits=hits)

    return channels_first(
        reduce_over("spread", "sum", conv_pool.channels_last(x).shape, [s.size for s in slides], element)
    )


@_pooling("max_pool{}d_with_indices_backward")
def _max_pool_backward(call: AtenCall, slides: list[Slide], g: GraphTensor) -> GraphTensor:
    x, chosen = (_batched(t, len(slides)) for t in (call.self, call.indices))

    def share(at: list[Expr], i: Indices) -> Expr:
        return scalar("g if p == own else 0", g=padded(g, at, 0), p=padded(chosen, at, -1), own=_flat(i[1:-1], x))

    def of_nearby_window(i: Indices, k: Indices) -> Expr:
        last = ((p + index(s.before)) // index(s.stride) for p, s in zip(i[1:-1], slides, strict=True))
        return share([i[0], i[-1], *(window - back for window, back in zip(last, k, strict=True))], i)

    if any(slide.dilation != 1 for slide in slides):
        return _spread(x, slides, share)
    # Only the last few windows that start before an element can have chosen it, and their positions tell which did.
    nearby = [-(-slide.size // slide.stride) for slide in slides]
    return channels_first(reduce_over("spread", "sum", conv_pool.channels_last(x).shape, nearby, of_nearby_window))


@_pooling("avg_pool{}d")
def _average_pool(call: AtenCall, slides: list[Slide], x: GraphTensor) -> GraphTensor:
    return conv_pool.average_pool(
        x, slides, call.ceil_mode, call.count_include_pad, call.divisor_override, call.channels
    )


@_pooling("avg_pool{}d_backward")
def _average_pool_backward(call: AtenCall, slides: list[Slide], g: GraphTensor) -> GraphTensor:
    x = _batched(call.self, len(slides))

    def share(at: list[Expr], _: Indices) -> Expr:
        number = conv_pool.window_counts(x.shape[2:], slides, tuple(at[2:]), call.count_include_pad)
        return scalar("g / n", g=padded(g, at, 0), n=call.divisor_override or maximum(number, 1))

    return _spread(x, slides, share)


def _even_slides(fine: GraphTensor, coarse: Sequence[Any]) -> list[Slide]:
    pairs = [(fixed(a, "the size"), fixed(b, "the size")) for a, b in zip(fine.shape[2:], coarse, strict=True)]
    if any(not b or a % b for a, b in pairs):
        raise Unsupported("its windows are uneven")
    return [Slide(a // b, a // b) for a, b in pairs]


@_pooling("_adaptive_avg_pool{}d")
def _adaptive_pool(call: AtenCall, rank: int, x: GraphTensor) -> GraphTensor:
    return conv_pool.average_pool(x, _even_slides(x, call.shape[-rank:]), wanted=call.channels)


@_pooling("_adaptive_avg_pool{}d_backward")
def _adaptive_pool_backward(call: AtenCall, rank: int, g: GraphTensor) -> GraphTensor:
    x = _batched(call.self, rank)
    sizes = [slide.size for slide in _even_slides(x, g.shape[2:])]

    def element(i: Indices) -> Expr:
        return scalar("g / n", g=g[(*i[:2], *(j // n for j, n in zip(i[2:], sizes, strict=True)))], n=count(sizes))

    return compute("spread", x.shape, element)
