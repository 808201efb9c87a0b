"""Model: an ONNX model, as something to call, tune and inspect."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from nautilus.errors import ArgumentError, suggest
from nautilus.frontends.onnx.compiler import ModelCompiler, by_reference
from nautilus.frontends.onnx.devices import ArrayDevice
from nautilus.frontends.onnx.instances import GivenInput, check_input
from nautilus.frontends.onnx.tuning import tune
from nautilus.lang.ir.builtins import count
from nautilus.runtime.libraries import known_library
from nautilus.runtime.transfer import host_values
from nautilus.tuners.budget import Budget
from nautilus.tuners.protocol import DEFAULT_TUNER
from nautilus.tuners.results import TuneResult


class Model:
    """An ONNX model, made by `from_onnx`. It is translated and compiled at the first call with each set of shapes.

    Each method takes the inputs of a call, in order or by name.
    """

    def __init__(self, compiler: ModelCompiler) -> None:
        self._compiler, self._network = compiler, compiler.network

    @property
    def inputs(self) -> list[str]:
        return [port.name for port in self._network.inputs]

    @property
    def outputs(self) -> list[str]:
        return list(self._network.outputs)

    def __call__(self, /, *arrays: Any, **named: Any) -> list[Any]:
        """Gives the outputs in order, as arrays of the first input's kind."""
        values, origin, given = self._read(arrays, named)
        device = self._compiler.device_for(origin, given)
        with device.entered():
            values = [device.put(x.values()) for x in given] if origin.gpu_number is None else values
            results = self._compiler.run(given, values, device)
            return results if device == origin else [origin.put(device.get(result)) for result in results]

    def tune(
        self,
        /,
        *arrays: Any,
        tuner: str = DEFAULT_TUNER,
        trials: int | None = None,
        seconds: float | None = None,
        seed: int = 0,
        **named: Any,
    ) -> list[tuple[str, TuneResult]]:
        """Tunes the kernels that take longest, and gives each one's name and result. Later calls use the winners.

        `trials` is for each kernel, and `seconds` for all together. With neither, it takes 60 s.
        """
        if unknown := [name for name in named if name not in self.inputs]:
            hint = f"its options are tuner, trials, seconds and seed, and the inputs are {', '.join(self.inputs)}"
            raise ArgumentError(f"a model's tune has no option or input {unknown[0]!r}", hint=hint)
        return tune(self._compiler, self._read(arrays, named)[2], tuner, Budget.checked(trials, seconds), seed)

    def program(self, /, *arrays: Any, **named: Any) -> str:
        """The text of a .nau file with each distinct def that such a call runs."""
        return self._compiler.instance(self._read(arrays, named)[2]).plan.source

    def reference(self, /, *arrays: Any, **named: Any) -> list[Any]:
        """The outputs by NumPy, on the host. Each kernel's work is done in float64, and rounded where it is stored."""
        return self._compiler.step_through(self._read(arrays, named)[2], by_reference)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{port.name}: {port}" for port in self._network.inputs)
        return f"<nautilus model ({inputs}) -> {', '.join(self.outputs)}>"

    def _read(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[Any], ArrayDevice, list[GivenInput]]:
        """The inputs in order, where they are, and what they are."""
        names, file = self.inputs, self._network.file
        for name in named:
            if name in names[: len(arrays)]:
                raise ArgumentError(f"{file} got the input {name!r} twice, by position and by name")
            if name not in names:
                raise ArgumentError(f"{file} has no input {name!r}", hint=suggest(name, names))
        if (number := len(arrays) + len(named)) != len(names):
            hint = "pass a dict as model(**inputs)" if any(isinstance(x, Mapping) for x in arrays) else None
            message = f"{file} takes {count(len(names), 'input')} ({', '.join(names)}), but got {number}"
            raise ArgumentError(message, hint=hint)
        values, devices, given = [*arrays, *(named[name] for name in names[len(arrays) :])], [], []
        for port, value in zip(self._network.inputs, values, strict=True):
            if (library := known_library(value)) is None:
                message = f"the input {port.name!r} must be an array, but it is of type {type(value).__name__}"
                raise ArgumentError(message, hint="pass an array of NumPy, CuPy or PyTorch")
            array = library.describe(f"the input {port.name!r}", value)
            check_input(port, array.shape, array.dtype)
            devices.append(ArrayDevice(library, array.device))
            if devices[-1] != devices[0] and (devices[-1].gpu_number, devices[0].gpu_number) != (None, None):
                message = f"the inputs {names[0]!r} and {port.name!r} differ in their device or their library"
                raise ArgumentError(message, hint="move them to one device")
            given.append(GivenInput(array.shape, partial(host_values, array, library)))
        return values, devices[0] if devices else ArrayDevice(), given
