"""Layers that act on a draft's last value, each drawn with its settings and in one of its spellings.

In a formula, `$` stands for the last value, and `@` in a list of forms for the axes that are then filled in.
"""

import math
from dataclasses import dataclass
from typing import Literal

from cliff_finder.draft import Draft

ConvKind = Literal["dense", "grouped", "depthwise"]

_ACTIVATIONS = (
    *("$.relu()", "F.relu($)", "$.clamp(min=0)", "F.gelu($)", "F.gelu($, approximate='tanh')", "F.silu($)"),
    *("$ * torch.sigmoid($)", "$.tanh()", "$.sigmoid()", "F.leaky_relu($, 0.1)", "F.hardswish($)", "F.relu6($)"),
    *("F.elu($)", "F.mish($)", "F.softplus($)", "F.selu($)", "F.hardtanh($)", "torch.where($ > 0, $, 0.2 * $)"),
    *("$.relu().square()", "$ * 0.5 + 1"),
)
_GROWTH = 2  # a layer's result has at most about so many times the program's elements


def activation(d: Draft) -> None:
    d.then(d.pick(*_ACTIVATIONS))


def epilogue(d: Draft, channel_axis: int = -1) -> None:
    """Up to three elementwise steps: activations, a scale for each channel, or a residual."""
    for _ in range(d.weighted({0: 3, 1: 4, 2: 2, 3: 1})):
        kind = d.weighted({"activation": 4, "scale": 1, "residual": 1})
        if kind == "activation" or not d.shape:
            activation(d)
        elif kind == "scale":
            channels, *others = d.shape[channel_axis:]
            d.then(f"$ * {d.operand('s', [channels, *(1 for _ in others)])}")
        else:
            d.then(f"$ + {d.operand('r', d.shape, d.layout)}")


def linear(d: Draft) -> None:
    *rows, terms = d.shape
    columns = d.extent(min(d.between(64, 8192), max(_GROWTH * d.elements / math.prod(rows), 8)))
    if d.chance(0.25):
        d.then(f"$ @ {d.operand('w', [terms, columns], scale=terms**-0.5)}")
        return
    w = d.operand("w", [columns, terms], scale=terms**-0.5)
    d.then(f"F.linear($, {w}, {d.operand('b', [columns])})" if d.chance(0.7) else f"$ @ {w}.T")


def row_norm(d: Draft) -> None:
    """A norm along the last axis."""
    size = d.shape[-1]
    kind = d.weighted({"layer": 3, "rms": 1, "spelt out": 1, "unit": 1})
    if kind == "layer":
        d.then(f"F.layer_norm($, [{size}], {d.operand('g', [size])}, {d.operand('b', [size])})")
    elif kind == "rms":
        d.then(f"F.rms_norm($, [{size}], {d.operand('g', [size])}, 1e-6)")
    elif kind == "spelt out":
        scaled = "($.float() * torch.rsqrt($.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to($.dtype)"
        d.then(f"{scaled} * {d.operand('g', [size])}")
    else:
        d.then("F.normalize($, dim=-1)")


def image(d: Draft, rank: int, channels: int = 0) -> None:
    """Adds the first operand: a batch of signals, images or volumes, with channels first or last."""
    channels = channels or d.channels(d.elements / 64)
    low, high = {1: (256, 65536), 2: (7, 320), 3: (8, 96)}[rank]
    side = d.between(low, min(high, (d.elements / channels / 2) ** (1 / rank)))
    sides = [d.extent(side, 7)] * rank if d.chance(0.7) else [d.extent(side, 7) for _ in range(rank)]
    batch = d.pick(1, 2) if d.is_tiny else d.extent(min(d.elements / channels / math.prod(sides), 512))
    d.operand("x", [batch, channels, *sides], "channels last" if rank > 1 and d.chance(0.4) else "")


@dataclass(frozen=True)
class Conv:
    """The settings of a convolution, which are the same along each axis."""

    weight: str
    channels: int  # of its result
    stride: int
    padding: int
    dilation: int
    groups: int

    @property
    def keywords(self) -> str:
        """The settings that are not the defaults, each after a comma."""
        settings = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        return "".join(f", {name}={value}" for name, value in settings.items() if value != int(name != "padding"))


def conv_settings(d: Draft, kind: ConvKind, is_transposed: bool = False) -> Conv:
    """Draws the settings of a convolution of the last value, and adds its filter."""
    batch, channels, *sides = d.shape
    rank, is_cheap = len(sides), kind == "depthwise" or channels <= 8 or len(sides) == 1
    size = d.weighted({3: 5, 5: 2, 7: 2} if is_cheap and rank < 3 else {1: 6, 3: 12, 5: 1})
    size = max(size, 3) if kind == "depthwise" else size
    stride = d.weighted({1: 7, 2: 3})
    dilation = d.weighted({1: 8, 2: 1, 3: 1}) if size > 1 else 1
    if is_transposed:
        size, stride, dilation = d.pick((2, 2, 1), (3, 2, 1), (3, 2, 1), (4, 2, 1), (3, 1, 1), (3, 1, 2), (5, 2, 1))
    elif kind == "dense" and channels <= 4 and d.chance(0.3):  # patches
        size = stride = min(d.pick(2, 4, 16), *sides)
        dilation = 1
    reach = dilation * (size - 1)
    padding = 0 if size == stride or (d.chance(0.3) and reach < min(sides)) else reach // 2
    groups = {"dense": 1, "grouped": d.divisor(channels, (2, 3, 4, 8, 32)), "depthwise": channels}[kind]
    pixels = batch * math.prod(sides) * stride ** (rank if is_transposed else -rank)
    wanted = channels * d.weighted({1: 7, 2: 1}) if kind == "depthwise" else d.channels(_GROWTH * d.elements / pixels)
    results = max(wanted // groups, 1) * groups
    first, second = (channels, results) if is_transposed else (results, channels)
    scale = (channels // groups * size**rank) ** -0.5
    weight = d.operand("w", [first, second // groups, *[size] * rank], d.layout, scale=scale)
    return Conv(weight, results, stride, padding, dilation, groups)


def conv(d: Draft, kind: ConvKind = "dense", is_transposed: bool = False) -> None:
    settings = conv_settings(d, kind, is_transposed)
    bias = f", {d.operand('b', [settings.channels])}" if d.chance(0.6) else ""
    more = ", output_padding=1" if is_transposed and settings.stride > 1 and d.chance(0.4) else ""
    function = f"F.conv{'_transpose' if is_transposed else ''}{len(d.shape) - 2}d"
    d.then(f"{function}($, {settings.weight}{bias}{settings.keywords}{more})")


def pool(d: Draft) -> None:
    sides = d.shape[2:]
    rank, kind = len(sides), d.weighted({"max": 4, "avg": 3, "adaptive": 1})
    size, stride = d.pick((2, 2), (2, 2), (3, 2), (3, 2), (3, 1), (3, 3), (4, 4), (5, 1 if rank < 3 else 2))
    dilation = d.weighted({1: 6, 2: 1, 3: 1}) if kind == "max" else 1
    if kind == "adaptive" or dilation * (size - 1) >= min(sides):
        d.then(f"F.adaptive_avg_pool{rank}d($, {min(d.pick(1, 1, 2, 7), *sides)})")
        return
    padding = d.pick(0, (size - 1) // 2)
    more = f", dilation={dilation}" if dilation > 1 else d.weighted({"": 7, ", ceil_mode=True": 1})
    d.then(f"F.{kind}_pool{rank}d($, {size}, {stride}, {padding}{more})")


def image_norm(d: Draft) -> None:
    channels, kind = d.shape[1], d.weighted({"running": 3, "batch": 2, "group": 3, "instance": 1, "channels": 1})
    affine = f"{d.operand('g', [channels])}, {d.operand('b', [channels])}"
    if kind == "running" or math.prod(d.shape[2:]) == 1:
        d.then(
            f"F.batch_norm($, {d.operand('m', [channels])}, {d.operand('v', [channels], is_positive=True)}, {affine})"
        )
    elif kind == "batch":
        d.then(f"F.batch_norm($, None, None, {affine}, training=True)")
    elif kind == "group":
        d.then(f"F.group_norm($, {d.divisor(channels, (2, 4, 8, 16, 32))}, {affine})")
    elif kind == "instance":
        d.then(f"F.instance_norm($, None, None, {affine})")
    else:
        d.then(f"F.layer_norm($.movedim(1, -1), [{channels}], {affine}).movedim(-1, 1)")


def reduction(d: Draft, axes: tuple[int, ...]) -> None:
    """A reduction along some axes, or a softmax along one."""
    forms = ["$.sum(@)", "$.sum(@)", "$.mean(@)", "$.amax(@)", "$.amin(@)", "$.logsumexp(@)", "$.square().sum(@)"]
    forms.append("torch.linalg.vector_norm($, dim=@)")
    if math.prod(d.shape[axis] for axis in axes) > 1:
        forms += ["$.var(@)", "$ - $.mean(@, keepdim=True)"]
    if len(axes) == 1:
        forms += ["$.softmax(@)", "$.max(@).values"]
    d.then(d.pick(*forms).replace("@", str(axes if len(axes) > 1 else axes[0])))
