"""The families of programs. Each is a function that fills in an empty draft."""

import math
from collections.abc import Callable
from functools import partial

from cliff_finder import layers
from cliff_finder.draft import Draft
from cliff_finder.layers import ConvKind
from cliff_finder.programs import Layout

Step = Callable[[Draft], None]  # that adds to a draft

_MOST_TERMS = 2**37  # multiply-adds of one product, which take some milliseconds in f32
_MOST_SCORES = 2**29  # of attention, for eager PyTorch may store them in f64


def _rank(d: Draft) -> int:
    return d.weighted({1: 1, 2: 4, 3: 1})


def _either_way(d: Draft) -> Layout:
    return "transposed" if d.chance(0.3) else ""


def _product_sizes(d: Draft, elements: float) -> list[int]:
    """The rows, columns and terms of a product: all alike, or with one or two of them small."""
    side, small = math.sqrt(elements), d.between(8, 256)
    long = elements / small
    few = d.pick(1, 1, 4, 16, 32)
    alike = [side * d.random.uniform(0.3, 1) for _ in range(3)]
    sizes = d.pick(
        alike, alike, alike, [long, small, small], [small, small, long], [side, side, small], [few, side, side]
    )
    shrink = min(_MOST_TERMS / math.prod(sizes), 1) ** (1 / 3)
    return [d.extent(size * shrink) for size in sizes]


def product(d: Draft) -> None:
    """A matrix product in one of its spellings, with an epilogue and at times a reduction."""
    m, n, k = _product_sizes(d, d.elements)
    d.operand("a", [m, k], _either_way(d))
    d.operand("w", [k, n], d.pick("", "transposed"), scale=k**-0.5)
    form = d.pick("a @ w", "torch.mm(a, w)", "torch.einsum('ik,kj->ij', a, w)", "torch.addmm(b, a, w)", "a @ w + b")
    if "b" in form:
        d.operand("b", [n])
    d.then(form)
    layers.epilogue(d)
    if d.chance(0.2):
        layers.reduction(d, (d.pick(0, 1, 1),))


def batched_product(d: Draft) -> None:
    """A product with batch or head axes, of which an operand may lack some."""
    batch = d.extent(d.between(2, min(2048, d.elements / 1024)), 2)
    m, n, k = _product_sizes(d, d.elements / batch)
    heads = d.divisor(batch, (2, 3, 4, 8))
    outer = batch // heads
    form, left, right = d.pick(
        ("torch.bmm(a, w)", [batch, m, k], [batch, k, n]),
        ("a @ w.mT", [outer, heads, m, k], [outer, heads, n, k]),
        ("a @ w", [batch, m, k], [k, n]),
        ("w @ a", [batch, k, n], [m, k]),
        ("torch.einsum('bihd,bjhd->bhij', a, w)", [outer, m, heads, k], [outer, n, heads, k]),
        ("torch.einsum('bhik,hkj->bihj', a, w)", [outer, heads, m, k], [heads, k, n]),
    )
    d.operand("a", left, _either_way(d))
    d.operand("w", right, scale=k**-0.5)
    d.then(form)
    layers.epilogue(d)


def convolution(d: Draft, kind: ConvKind = "dense", is_transposed: bool = False) -> None:
    """A convolution with an epilogue. A stem is a first layer, with at most four channels."""
    is_stem = kind == "dense" and not is_transposed and d.chance(0.15)
    grouped = d.pick(2, 3, 4, 8) * d.channels(80) if kind == "grouped" else 0
    layers.image(d, _rank(d), d.pick(1, 3, 3, 4) if is_stem else grouped)
    layers.conv(d, "grouped" if is_transposed and d.chance(0.15) else kind, is_transposed)
    layers.epilogue(d, 1)


def conv_gradient(d: Draft) -> None:
    """Some of a convolution's gradients: for its input, its filter and its bias."""
    rank = _rank(d)
    layers.image(d, rank)
    conv = layers.conv_settings(d, d.pick("dense", "dense", "dense", "grouped", "depthwise"))
    d.operand("dy", d.shape_of(f"F.conv{rank}d(x, w{conv.keywords})"), d.layout)
    settings = ", ".join(str([value] * rank) for value in (conv.stride, conv.padding, conv.dilation))
    wanted = d.pick([True, False, False], [False, True, False], [False, True, True], [True, True, True])
    d.then(
        f"aten.convolution_backward(dy, x, w, [{conv.channels}], {settings}, False, {[0] * rank}, {conv.groups}, "
        f"{wanted})"
    )
    d.then(", ".join(f"$[{at}]" for at, is_wanted in enumerate(wanted) if is_wanted))


def norm_gradient(d: Draft) -> None:
    """The gradient of a batch norm, a layer norm or a softmax."""
    kind = d.pick("batch", "batch", "layer", "softmax")
    if kind == "batch":
        layers.image(d, _rank(d))
    else:
        _rows(d)
    d.operand("dy", d.shape, d.layout)
    if kind == "softmax":
        d.then("x * (dy - (dy * x).sum(-1, keepdim=True))")
    elif kind == "batch":
        for name in "grm":
            d.operand(name, [d.shape[1]], dtype="f32", is_positive=name == "r")
        d.then("aten.native_batch_norm_backward(dy, x, g, None, None, m, r, True, 1e-5, [True] * 3)")
    else:  # the statistics are computed again, for PyTorch keeps them in different types on the host and on a card
        size = [d.shape[-1]]
        affine = f"{d.operand('g', size)}, {d.operand('b', size)}"
        d.let("_, m, r", f"aten.native_layer_norm(x, {size}, {affine}, 1e-5)")
        d.then(f"aten.native_layer_norm_backward(dy, x, {size}, m, r, {affine}, [True] * 3)")


def pool(d: Draft) -> None:
    layers.image(d, _rank(d))
    if d.chance(0.2):
        layers.activation(d)
    layers.pool(d)


def _rows(d: Draft, longest: int = 16384) -> None:
    """Adds the first operand: rows, in a matrix or in a batch of sequences."""
    length = d.extent(d.between(32, min(longest, d.elements / 4)), 4)
    batch = [d.extent(d.between(2, 64))] if d.chance(0.4) and d.elements > 64 * length else []
    d.operand("x", [*batch, d.extent(d.elements / length / math.prod(batch)), length])


def norm(d: Draft) -> None:
    if d.chance(0.5):
        layers.image(d, _rank(d))
        layers.image_norm(d)
        layers.epilogue(d, 1)
        return
    _rows(d)
    if d.chance(0.3):
        d.then(f"$ + {d.operand('r', d.shape)}")
    layers.row_norm(d)


def softmax(d: Draft) -> None:
    """A softmax along any axis, or along long rows with a mask or as a loss."""
    if d.chance(0.3):
        d.operand("x", d.any_shape(d.pick(2, 3, 4)))
        d.then(f"$.{d.pick('softmax', 'log_softmax')}({d.random.randrange(len(d.shape) - 1)})")
        return
    _rows(d, 262144)
    *rows, length = d.shape
    kind = d.pick("softmax", "log_softmax", "masked", "loss")
    if kind == "masked":
        d.then(f"($ * 0.125).masked_fill(~{d.operand('keep', [length], dtype='bool')}, -1e4).softmax(-1)")
    elif kind == "loss":
        d.then(f"F.cross_entropy($.flatten(0, -2), {d.indices([math.prod(rows)], length)})")
    else:
        d.then(f"$.{kind}(-1)")


def reduction(d: Draft) -> None:
    rank = d.pick(2, 2, 3, 3, 4)
    d.operand("x", d.any_shape(rank), "transposed" if d.chance(0.15) else "")
    axes = tuple(sorted(d.random.sample(range(rank), d.weighted({1: 7, 2: 2} | {rank: 1}))))
    if len(axes) == 1 and d.chance(0.1):
        d.then(f"$.{d.pick('argmax', 'argmin')}({axes[0]})")
        return
    if d.chance(0.3):
        other = d.operand("z", d.shape)
        d.then(d.pick(f"$ * {other}", f"($ - {other}).abs()", f"F.smooth_l1_loss($, {other}, reduction='none')"))
    layers.reduction(d, axes)


def statistics(d: Draft) -> None:
    """Several reductions of one tensor along the same axes."""
    layers.image(d, _rank(d))
    pixels = tuple(range(2, len(d.shape)))
    form = d.pick(
        "x.sum(@), x.square().sum(@)",
        "x.sum(@), (x * z).sum(@)",
        "torch.var_mean(x, @)",
        "x.amin(@), x.amax(@)",
        "x.mean(@) + x.amax(@)",
        "(x * z).sum(@) * (x.square().sum(@) * z.square().sum(@)).rsqrt()",
    )
    if "z" in form:
        d.operand("z", d.shape, d.layout)
    d.then(form.replace("@", str(d.pick((0, *pixels), (0, *pixels), pixels, (1,), (1, *pixels)))))


def scan(d: Draft) -> None:
    rank = d.pick(1, 2, 2, 2, 3)
    d.operand("x", d.any_shape(rank))
    axis = d.pick(rank - 1, d.random.randrange(rank))
    forms = ("$.cumsum(@)", "$.cumsum(@)", "$.flip(@).cumsum(@).flip(@)", "$.cumsum(@) - $", "$.logcumsumexp(@)")
    others = ("(1 + $ / 4096).cumprod(@)", "$.cummax(@).values", "($ * ($ > 0)).cumsum(@)")
    d.then(d.pick(*forms, *others).replace("@", str(axis)))


def scatter(d: Draft) -> None:
    """Sums or maxima into bins that data chooses, by rows or by elements."""
    width = d.extent(d.between(4, 512))
    rows = d.extent(d.elements / width, 2)
    bins = d.extent(d.between(8, rows), 2)
    kind = d.pick("rows", "rows", "put", "elements", "histogram", "maximum")
    d.operand("x", [rows * width // 4 + 1] if kind == "histogram" else [rows, width])
    d.indices(d.shape if kind == "elements" else d.shape[:1], bins)
    zeros = f"x.new_zeros({bins}, {width})"
    forms = {
        "rows": f"{zeros}.index_add(0, at, x)",
        "put": f"{zeros}.index_put((at,), x, accumulate=True)",
        "elements": f"{zeros}.scatter_add(0, at, x)",
        "histogram": f"x.new_zeros({bins}).scatter_add(0, at, x)",
        "maximum": f"{zeros}.scatter_reduce(0, at[:, None].expand_as(x), x, 'amax')",
    }
    d.then(forms[kind])


def gather(d: Draft) -> None:
    """Rows, columns or elements that data chooses."""
    width = d.extent(d.between(16, 4096))
    rows = d.extent(d.elements / width, 2)
    d.operand("x", [rows, width])
    form, shape, below = d.pick(
        ("F.embedding(at, x)", [rows], rows),
        ("x[at] * 2", [rows], rows),
        ("x[at].mean(1)", [rows // 4 + 1, d.extent(12)], rows),
        ("x.index_select(1, at)", [width], width),
        ("x.gather(1, at)", [rows, width], width),
    )
    d.indices(shape, below)
    d.then(form)


def _shifted(rank: int, axis: int, step: int) -> str:
    """The interior of the last value, moved a step along an axis."""
    return "$[" + ", ".join({-1: ":-2", 0: "1:-1", 1: "2:"}[step if at == axis else 0] for at in range(rank)) + "]"


def stencil(d: Draft) -> None:
    """One to three sweeps over a grid, spelt with slices or with rolls."""
    rank, sweeps = d.pick(1, 2, 2, 2, 3), d.weighted({1: 4, 2: 2, 3: 1})
    d.operand("x", [d.extent(d.elements ** (1 / rank), 2 * sweeps + 2) for _ in range(rank)])
    moves = [(axis, step) for axis in range(rank) for step in (-1, 1)]
    slices = " + ".join(_shifted(rank, *move) for move in moves)
    rolls = " + ".join(f"$.roll({step}, {axis})" for axis, step in moves)
    slopes = " + ".join(f"({_shifted(rank, axis, 1)} - {_shifted(rank, axis, -1)}) ** 2" for axis in range(rank))
    form = d.pick(
        f"0.4 * {_shifted(rank, 0, 0)} + 0.1 * ({slices})", f"0.4 * $ + 0.1 * ({rolls})", f"({slopes}).sqrt()"
    )
    border = d.pick("", "", "constant", "replicate", "reflect") if "roll" not in form else ""
    for _ in range(sweeps):
        if border:
            d.then(f"F.pad($[None], {[1, 1] * rank}, '{border}')[0]")
        d.then(form)


def movement(d: Draft) -> None:
    """Elementwise work and copies that change the layout."""
    layers.image(d, 2, 4 * d.channels(64))
    if d.chance(0.3):
        other = d.operand("z", d.shape, d.pick("", "channels last"))
        d.then(d.pick(f"torch.cat([$, {other}], {d.pick(1, 1, 3)})", f"F.silu($) * {other}"))
        return
    orders = ("$.permute(0, 2, 3, 1).contiguous()", "$.mT.contiguous()", "$.flip(3)", "F.pixel_shuffle($, 2)")
    sizes = ("F.interpolate($, scale_factor=2)", "F.interpolate($, scale_factor=2, mode='bilinear')", "F.glu($, 1)")
    d.then(d.pick(*orders, *sizes, "F.pad($, [1, 2, 1, 2], 'reflect')", "$[:, :, ::2, ::2]"))
    layers.activation(d)


def attention(d: Draft) -> None:
    """Attention for prefill or decoding, through PyTorch's operator or spelt out."""
    width = d.pick(4, 8) if d.is_tiny else d.weighted({64: 5, 128: 5, 32: 1, 40: 1, 80: 1, 96: 1, 256: 1})
    heads = d.pick(2, 4) if d.is_tiny else d.pick(4, 8, 12, 16, 32)
    keys = d.extent(d.between(48, min(8192, d.elements / heads / width)), 2)
    queries = d.weighted({"same": 6, "one": 2, "other": 2})
    length = {"same": keys, "one": 1, "other": d.extent(d.between(16, 4096))}[queries]
    most = min(d.elements / max(keys, length) / width, _MOST_SCORES / keys / length) / heads
    batch = 1 if d.is_tiny else d.extent(most)
    kind = d.weighted({"plain": 3, "causal": 3 if queries == "same" else 0, "grouped": 2, "bias": 1, "spelt out": 2})
    shared = heads // d.divisor(heads, (2, 4, 8)) if kind == "grouped" else heads
    are_heads_inner = d.chance(0.4)
    for name, count, size in (("q", heads, length), ("k", shared, keys), ("v", shared, keys)):
        d.operand(name, [batch, size, count, width] if are_heads_inner else [batch, count, size, width])
    if are_heads_inner:
        d.let("q, k, v", "q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)")
    if kind == "bias":
        d.operand("bias", [1, heads, length, keys])
    if kind == "spelt out":
        d.then(f"(q @ k.mT / {width} ** 0.5).softmax(-1) @ v")
        return
    d.density = 0.5 if kind == "causal" else 1
    more = {"plain": "", "causal": ", is_causal=True", "grouped": ", enable_gqa=True", "bias": ", bias"}[kind]
    d.then(f"F.scaled_dot_product_attention(q, k, v{more})")


def _chain(d: Draft, first: Step, others: dict[Step, int]) -> None:
    """Two to five layers, of which no two in a row are of one kind."""
    first(d)
    layer = first
    for _ in range(d.pick(1, 2, 3, 4)):
        previous, layer = layer, d.weighted({x: weight for x, weight in others.items() if x is not layer})
        if previous is not layers.activation:
            d.end_layer()
        layer(d)


def image_chain(d: Draft) -> None:
    layers.image(d, _rank(d))
    depthwise: Step = partial(layers.conv, kind="depthwise")
    transposed: Step = partial(layers.conv, is_transposed=True)
    others: dict[Step, int] = {layers.activation: 5, layers.image_norm: 4, layers.pool: 3, layers.conv: 3, depthwise: 1}
    _chain(d, d.weighted({layers.conv: 3, depthwise: 1, transposed: 1}), others)
    if d.chance(0.3):
        layers.reduction(d, d.pick((1,), tuple(range(2, len(d.shape)))))


def row_chain(d: Draft) -> None:
    _rows(d, 4096)
    others: dict[Step, int] = {layers.activation: 4, layers.linear: 4, layers.row_norm: 2}
    _chain(d, d.pick(layers.linear, layers.linear, layers.row_norm), others)
    if d.chance(0.3):
        layers.reduction(d, (-1,))


def block(d: Draft) -> None:
    """Layers that branch and meet again."""
    kind = d.pick("residual", "squeeze", "branches", "gated")
    if kind == "gated":
        _rows(d, 4096)
        width, hidden = d.shape[-1], d.extent(d.shape[-1] * d.pick(1, 2.7))
        gate, up = (d.operand("w", [hidden, width], scale=width**-0.5) for _ in range(2))
        d.then(f"F.silu(x @ {gate}.T) * (x @ {up}.T)")
        d.end_layer()
        d.then(f"x + $ @ {d.operand('w', [width, hidden], scale=hidden**-0.5)}.T")
        return
    layers.image(d, 2)
    channels, inner = d.shape[1], d.channels(d.shape[1])

    def conv(source: str, results: int, terms: int, size: int) -> str:
        weight = d.operand("w", [results, terms, size, size], d.layout, scale=terms**-0.5 / size)
        return f"F.conv2d({source}, {weight}, {d.operand('b', [results])}, padding={size // 2})"

    if kind == "branches":
        d.then(f"torch.cat([{conv('x', inner, channels, 1)}, {conv('x', inner, channels, 3)}], 1).relu()")
        return
    is_squeezed = kind == "squeeze"
    d.then(conv("x.mean((2, 3), keepdim=True)" if is_squeezed else "x", inner, channels, 1 if is_squeezed else 3))
    layers.activation(d)
    d.end_layer()
    last = conv("$", channels, inner, 1 if is_squeezed else d.pick(1, 3))
    d.then(f"x * {last}.sigmoid()" if is_squeezed else f"(x + {last}).relu()")


FAMILIES: dict[str, Step] = {
    "product": product,
    "batched_product": batched_product,
    "conv": convolution,
    "grouped_conv": partial(convolution, kind="grouped"),
    "depthwise_conv": partial(convolution, kind="depthwise"),
    "transposed_conv": partial(convolution, is_transposed=True),
    "conv_gradient": conv_gradient,
    "norm_gradient": norm_gradient,
    "pool": pool,
    "norm": norm,
    "softmax": softmax,
    "reduction": reduction,
    "scan": scan,
    "scatter": scatter,
    "gather": gather,
    "stencil": stencil,
    "movement": movement,
    "attention": attention,
    "image_chain": image_chain,
    "row_chain": row_chain,
    "statistics": statistics,
    "block": block,
}
