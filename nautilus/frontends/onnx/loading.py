"""From a file or a ModelProto to a Model. It can be imported without the onnx package."""

import os
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING

from nautilus.api.options import Device, Options
from nautilus.errors import DeviceError
from nautilus.forks import delaying_forks
from nautilus.schedule.problem import Math

if TYPE_CHECKING:
    from onnx import ModelProto

    from nautilus.frontends.onnx.model import Model


@delaying_forks()
def from_onnx(
    model: "str | os.PathLike[str] | bytes | ModelProto",
    *,
    target: str | None = None,
    device: Device = "auto",
    math: Math = "ieee",
    dynamic: Iterable[str] = (),
) -> "Model":
    """Reads an ONNX model, and checks that all its operators are supported. The options are those of `load`.

    Args:
        model: The path of a file, its bytes, or an `onnx.ModelProto`, which is not changed.
        dynamic: Sizes, as the model's inputs name them, whose new values need no compilation.
    """
    options = Options.checked(target, device, math, dynamic)
    require_onnx()
    from nautilus.frontends.onnx.compiler import ModelCompiler
    from nautilus.frontends.onnx.model import Model
    from nautilus.frontends.onnx.reading import read

    return Model(ModelCompiler(read(model), options))


def require_onnx() -> None:
    try:
        import_module("onnx")
    except ImportError as error:
        raise DeviceError(f"ONNX models need the onnx package: {error}", hint="pip install onnx") from None
