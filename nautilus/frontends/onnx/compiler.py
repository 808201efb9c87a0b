"""Translates and compiles one model for each set of shapes, when that is first needed."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nautilus.api.kernel import Kernel
from nautilus.api.loading import variants_of
from nautilus.api.options import Options
from nautilus.api.variants import Variants
from nautilus.errors import ArgumentError, ProgramError, suggest
from nautilus.forks import delaying_forks
from nautilus.frontends.compile.partition import Piece
from nautilus.frontends.compile.precompile import Refused, prepare
from nautilus.frontends.compile.run import Runner
from nautilus.frontends.compile.summary import KernelSummary
from nautilus.frontends.onnx.devices import ArrayDevice, WeightStore
from nautilus.frontends.onnx.instances import GivenInput, TranslatedModel, instantiate
from nautilus.frontends.onnx.reading import Network
from nautilus.frontends.onnx.stopping import stop_unless
from nautilus.frontends.onnx.tensors import FROM_NUMPY
from nautilus.lang.ir.evaluate import cast_array
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.syntax.parser import parse
from nautilus.runtime.libraries import NUMPY, cupy_library

_KEPT = 64  # plans; their kernels are kept for good

Run = Callable[[Kernel, Sequence[Any], Sequence[Any]], None]  # stands in for a call: the kernel, inputs and outputs


@dataclass(frozen=True)
class _LoadedModel:
    """A translated model on one device."""

    runner: Runner
    weights: list[Any]


class ModelCompiler:
    """Keeps the translations of a model, their kernels and their weights, and runs them."""

    def __init__(self, network: Network, options: Options) -> None:
        for name in options.dynamic:
            if name not in network.sizes:
                message = f"no input of {network.file} has a size named {name}, so it cannot be dynamic"
                raise ArgumentError(message, hint=suggest(name, network.sizes))
        self.network, self.options = network, options
        self._instances: deque[tuple[TranslatedModel, dict[ArrayDevice, _LoadedModel]]] = deque(maxlen=_KEPT)
        self._variants: dict[str, Variants] = {}
        self._weights, self._lock = WeightStore(), threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the network, for loaded code and placed weights belong to one process."""
        return ModelCompiler, (self.network, self.options)

    def device_for(self, origin: ArrayDevice, given: Sequence[GivenInput]) -> ArrayDevice:
        """Chooses where a call runs.

        Arrays on the host go to the GPU once, and not for each kernel; but CuPy cannot hold fp8.
        """
        if origin.gpu_number is not None:
            return origin
        gpu_number = self.options.gpu_to_run(None)
        return (
            ArrayDevice(NUMPY)
            if gpu_number is None or self.instance(given).has_fp8
            else ArrayDevice(cupy_library(), gpu_number)
        )

    def instance(self, given: Sequence[GivenInput]) -> TranslatedModel:
        return self._find(given)[0]

    def run(self, given: Sequence[GivenInput], arrays: Sequence[Any], device: ArrayDevice) -> list[Any]:
        with delaying_forks(), self._lock:
            instance, devices = self._find(given)
            if device not in devices:
                runner = self.runner(instance, device)
                if device.gpu_number is not None and self.options.gpu_to_run(device.gpu_number) is not None:
                    prepared(runner, instance.sizes(given), binaries=True)
                devices[device] = _LoadedModel(
                    runner, [self._weights.put(x, device) for x in instance.weights.values()]
                )
        results = devices[device].runner([*arrays, *devices[device].weights], instance.sizes(given))
        return self._checked(results, instance, device)

    def step_through(self, given: Sequence[GivenInput], run: Run) -> list[Any]:
        """Runs the plan on the host, with `run` for each call of a kernel."""
        instance = self.instance(given)
        arrays = [*(x.values() for x in given), *instance.weights.values()]
        return self._checked(
            self.runner(instance, ArrayDevice(), run)(arrays, instance.sizes(given)), instance, ArrayDevice()
        )

    def _checked(self, results: list[Any], instance: TranslatedModel, device: ArrayDevice) -> list[Any]:
        number = len(self.network.outputs)
        stop_unless(results[number:], instance.checks, device)
        return results[:number]

    def runner(self, instance: TranslatedModel, device: ArrayDevice, run: Run | None = None) -> Runner:
        def load(piece: Piece) -> Kernel:
            return _Diverted(self.variants(piece), {}, run) if run else Kernel(self.variants(piece), {})

        return Runner(instance.plan, [*instance.inputs, *instance.weights], load, device.memory)

    def variants(self, piece: Piece) -> Variants:
        with delaying_forks(), self._lock:
            if piece.source not in self._variants:
                program = parse(piece.source, f"{piece.name}.nau")
                dynamic = tuple(size for size in program.definition().sizes if size in piece.sizes)
                if dynamic:
                    specialize(program, program.definition(), {}, dynamic)  # its bounds must hold at every size
                self._variants[piece.source] = variants_of(program, None, replace(self.options, dynamic=dynamic))
            return self._variants[piece.source]

    def _find(self, given: Sequence[GivenInput]) -> tuple[TranslatedModel, dict[ArrayDevice, _LoadedModel]]:
        with delaying_forks(), self._lock:
            found = next((entry for entry in self._instances if entry[0].serves(given)), None)
            if found is None:
                self._instances.appendleft(found := (self._instantiate(given), {}))
            return found

    def _instantiate(self, given: Sequence[GivenInput]) -> TranslatedModel:
        try:
            instance = instantiate(self.network, given, self.options.dynamic)
            for piece in instance.plan.pieces:
                self.variants(piece)
        except ProgramError as error:
            if not self.options.dynamic:
                raise
            instance = instantiate(self.network, given, ())  # which raises again, unless dynamic sizes were the cause
            message = f"each new size is compiled, for sizes cannot be dynamic here: {error.message}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return replace(
            instance, weights={x: self._weights.put(values, ArrayDevice()) for x, values in instance.weights.items()}
        )


def prepared(runner: Runner, sizes: dict[str, int], binaries: bool) -> list[KernelSummary]:
    """Compiles the kernels of a run, and raises the first error."""
    try:
        return prepare(runner, sizes, binaries)
    except Refused as refused:
        raise next(iter(refused.errors.values())) from None


def by_reference(kernel: Kernel, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Stands in for a call of a kernel, with NumPy's result."""
    results = kernel.reference(*inputs)
    for array, result in zip(outputs, results if isinstance(results, tuple) else [results], strict=True):
        array[...] = cast_array(result, FROM_NUMPY[array.dtype])


class _Diverted(Kernel):
    """A kernel whose calls go to another function."""

    def __init__(self, variants: Variants, given: dict[str, Any], run: Run) -> None:
        super().__init__(variants, given)
        self._run = run

    def __call__(self, /, *arrays: Any, out: Any = None, **keywords: Any) -> None:
        self._run(Kernel(self._variants, self._given), arrays, out)

    def given(self, /, **values: Any) -> Kernel:
        return _Diverted(self._variants, values, self._run)
