"""Finds where the readers of each image in an ATen graph want its channels.

A result that goes back to PyTorch must have eager's strides, and a convolution on tensor cores reads channels last.
Both wishes pass backwards through the operators that keep a layout.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nautilus.frontends.ops.axis_order import Channels, fills_tiles, is_whole_vectors
from nautilus.frontends.pytorch.rules import CONVOLUTIONS, RULES
from nautilus.runtime.torch_types import OUR_TYPES


def wanted_channels(nodes: Sequence[Any]) -> dict[Any, Channels]:
    """Gives the wish for the result of each node that is an image. That of PyTorch comes before any other."""
    wanted: dict[Any, Channels] = {}
    for node in reversed(nodes):
        if (image := _image(node)) is not None:
            wishes = {_wish(user, image, wanted) for user in node.users}
            wanted[node] = next((wish for wish in Channels if wish in wishes), Channels.ANYWHERE)
    return wanted


def _image(node: Any) -> Any:
    """The result of a node, or its first, if that may be [batch, channels, *space]."""
    found = node.meta.get("val")
    found = found[0] if isinstance(found, tuple | list) and found else found
    is_image = isinstance(found, torch.Tensor) and found.layout == torch.strided and not found.is_nested
    return found if is_image and found.ndim > 2 and found.dtype in OUR_TYPES else None


def _wish(user: Any, image: Any, wanted: dict[Any, Channels]) -> Channels:
    name, result = str(user.target), _image(user)
    if name not in RULES and user.target is not operator.getitem:
        return Channels.LAST if statically_known_true(image.stride(1) == 1) else Channels.FIRST
    if name in CONVOLUTIONS:
        return _wish_of_convolution(user, image, wanted)
    if result is None:
        return Channels.ANYWHERE
    keeps_pixels = _has_same_pixels(image, result)
    if wanted[user] is Channels.FIRST and not keeps_pixels:  # the user transposes fewer elements, or as many
        return Channels.ANYWHERE
    return wanted[user]


def _has_same_pixels(a: Any, b: Any) -> bool:
    pixels = [x.shape[0] * math.prod(x.shape[2:]) for x in (a, b)]
    return bool(statically_known_true(pixels[0] == pixels[1]))


def _wish_of_convolution(user: Any, image: Any, wanted: dict[Any, Channels]) -> Channels:
    if user.target is not torch.ops.aten.convolution.default:
        return Channels.LAST
    weight, (*_, is_transposed, _, groups) = user.args[1].meta.get("val"), user.args
    numbers = [*image.shape[2:], *weight.shape, groups] if weight is not None else [None]
    if is_transposed or not all(isinstance(number, int) for number in numbers):
        return Channels.LAST
    if weight.shape[1] == 1 and groups > 1:  # it treats each plane by itself
        return Channels.LAST if wanted.get(user) is Channels.LAST else Channels.ANYWHERE
    space = tuple(image.shape[2:])
    is_matmul = groups == 1 and math.prod(weight.shape[2:]) == 1 and set(user.args[3]) == {1}
    reads_planes = is_matmul and fills_tiles(space) and is_whole_vectors(space, OUR_TYPES[image.dtype])
    return Channels.ANYWHERE if reads_planes else Channels.LAST
