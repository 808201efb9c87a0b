"""A model's inputs on the command line: shapes from --set and from files, and values from files or at random."""

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np

from nautilus.cli.npy import read_array
from nautilus.cli.options import Setting
from nautilus.errors import ArgumentError, suggest
from nautilus.frontends.onnx.instances import Given, check_input
from nautilus.frontends.onnx.reading import Network, Port
from nautilus.frontends.onnx.tensors import FROM_NUMPY, Array
from nautilus.lang.ir.limits import MAX_EXTENT


def inputs_of(
    network: Network,
    settings: Mapping[str, Setting],
    files: Mapping[str, Path] | None = None,
    rng: np.random.Generator | None = None,
) -> list[Given]:
    """Without `rng`, the inputs that have no file have no values."""
    ports, sizes = {port.name: port for port in network.inputs}, _sizes(network, settings)
    loaded = {}
    for name, path in (files or {}).items():
        if name not in ports:
            raise ArgumentError(f"{network.file} has no input {name}", hint=suggest(name, ports))
        array = loaded[name] = read_array(path, ports[name].dtype)
        check_input(ports[name], array.shape, FROM_NUMPY[array.dtype])
        for size, extent in zip(ports[name].shape or (), array.shape, strict=False):
            if isinstance(size, str) and sizes.setdefault(size, extent) != extent and size in settings:
                raise ArgumentError(f"{size} is set to {sizes[size]}, but in {path} it is {extent}")
    others = [port for port in network.inputs if port.name not in loaded]
    if shapeless := [port.name for port in others if port.shape is None]:
        raise ArgumentError(f"the input {shapeless[0]} declares no shape", hint="`nautilus run` takes it by --input")
    named = dict.fromkeys(size for port in others for size in port.shape or () if isinstance(size, str))
    if missing := [size for size in named if size not in sizes]:
        hint = f"as in --set {','.join(f'{size}=8' for size in missing)}"
        raise ArgumentError(f"{network.file} needs a value for {', '.join(missing)}", hint=hint)

    def given(port: Port) -> Given:
        if port.name in loaded:
            return Given(loaded[port.name].shape, lambda: loaded[port.name])
        shape = tuple(sizes[size] if isinstance(size, str) else size for size in port.shape or ())
        return Given(shape, cache(partial(_drawn, port, shape, rng)))

    return list(map(given, network.inputs))


def _sizes(network: Network, settings: Mapping[str, Setting]) -> dict[str, int]:
    for name, value in settings.items():
        if name not in network.sizes:
            raise ArgumentError(
                f"no input of {network.file} has a size named {name}", hint=suggest(name, network.sizes)
            )
        if type(value) is not int or not 0 <= value <= MAX_EXTENT:
            raise ArgumentError(f"the size {name} must be a whole number from 0 to 2**48, but it is {value}")
    return {name: int(value) for name, value in settings.items()}


def _drawn(port: Port, shape: tuple[int, ...], rng: np.random.Generator | None) -> Array:
    """Integers are 0 or 1, which serves for masks and for indices into any table."""
    if rng is None:
        raise ArgumentError(f"a shape depends on the values in {port.name}, which only `nautilus run` can be given")
    values = rng.standard_normal(shape, np.float32) if port.dtype.is_float else rng.integers(0, 2, shape)
    return np.asarray(values).astype(port.dtype.numpy)
