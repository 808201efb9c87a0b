"""The class Kernel: a def of a .nau file, as something to call, tune and inspect."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Never, get_args

import numpy as np

from nautilus.api.arguments import Arguments, in_order, read_arguments
from nautilus.api.calling import call
from nautilus.api.options import Options, one_of
from nautilus.api.variants import BoundCall, Variant, Variants
from nautilus.errors import ArgumentError, suggest
from nautilus.forks import delaying_forks
from nautilus.lang.ir.printer import print_algorithm
from nautilus.runtime.nvrtc import ptx
from nautilus.runtime.transfer import host_values
from nautilus.tuners.budget import Budget
from nautilus.tuners.protocol import DEFAULT_COST_MODEL, DEFAULT_TUNER
from nautilus.tuners.results import TuneResult

if TYPE_CHECKING:
    from nautilus.api.gradient import GradientKernel
    from nautilus.tuners.explain.reports import Explanation

EmitForm = Literal["algorithm", "loops", "tile", "kernel", "cuda", "ptx"]


class Kernel:
    """A def that can be called on arrays. `load` and `parse` make it.

    It compiles at the first call with each set of sizes, types and strides. The methods that only look at arrays also
    take PyTorch's meta tensors, and work without any once `given` has fixed every size and type.
    """

    def __init__(self, variants: Variants, given: Mapping[str, Any]) -> None:
        self._variants, self._given = variants, dict(given)
        self._identity = repr(sorted(self._given.items()))
        self._dispatch = variants.dispatch_cache.call
        self._inputs = frozenset(param.name.text for param in variants.definition.inputs)

    @property
    def name(self) -> str:
        return self._variants.definition.name

    @property
    def text(self) -> str:
        """The .nau program that holds the def."""
        return self._variants.program.text

    def __call__(self, /, *arrays: Any, out: Any = None, **keywords: Any) -> Any:
        """Gives the output, or a tuple of several, as arrays of the first argument's kind, or writes them to `out`.

        An update is written over its input, and that array is its result; `out` has the other outputs only.
        Scalars and consts are keywords. On a GPU the work is queued on the current stream.
        """
        if keywords and not self._inputs.isdisjoint(keywords):
            arrays, keywords = in_order(self._variants.definition, arrays, keywords)
        result = self._dispatch(self._identity, arrays, out, keywords)
        if result is not None:
            return result
        with delaying_forks():
            arguments = read_arguments(self._variants.definition, arrays, out, {**self._given, **keywords})
            return call(self._variants, arguments, self._identity, keywords)

    def given(self, /, **values: Any) -> "Kernel":
        """The same kernel with these sizes, types, consts or scalars fixed."""
        definition = self._variants.definition
        params = [param.name.text for param in definition.params if param.shape is None]
        names = [*params, *definition.sizes, *definition.type_variables]
        for name, value in values.items():
            if name not in names:
                message = f"{definition.name} has no scalar, const, size or type named {name}"
                raise ArgumentError(message, hint=suggest(name, names))
            if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
                values[name] = value.item()
        return Kernel(self._variants, {**self._given, **values})

    @delaying_forks()
    def tune(
        self,
        /,
        *arrays: Any,
        out: Any = None,
        tuner: str = DEFAULT_TUNER,
        trials: int | None = None,
        seconds: float | None = None,
        seed: int = 0,
        cost_model: str = DEFAULT_COST_MODEL,
        workers: str | None = None,
        report: str | os.PathLike[str] | None = None,
        **unknown: Never,
    ) -> TuneResult:
        """Searches for the fastest schedule for such arrays, and records it for later calls. No array is written.

        It ends at the first of `trials` and `seconds`; by default after 60 s on a GPU, or 256 estimates without one.
        `workers` is a Ray cluster, as "ray://host:port" or "ray", and `report` the path of an HTML page to write.
        """
        if unknown:
            name = next(iter(unknown))
            options = "out, tuner, trials, seconds, seed, cost_model, workers and report"
            hint = f"its options are {options}; for the kernel's own, use given({name}=...)"
            raise ArgumentError(f"tune has no option {name}", hint=hint)
        budget = Budget.checked(trials, seconds)
        from nautilus.api.tuning import tune  # a call should not pay for it

        arguments = self._described(arrays, out, {}, takes_meta=False)
        return tune(
            self._variants, arguments, tuner, budget, seed, None, cost_model=cost_model, workers=workers, report=report
        )

    @delaying_forks()
    def schedule(self, /, *arrays: Any, out: Any = None, **keywords: Any) -> str:
        """The completed schedule that such a call uses, as .nau text."""
        return self._variants.variant(self._variants.bind_call(self._described(arrays, out, keywords)).alone).text

    def source(self, /, *arrays: Any, out: Any = None, **keywords: Any) -> str:
        """The CUDA C that such a call runs."""
        return self.emit("cuda", *arrays, out=out, **keywords)

    @delaying_forks()
    def emit(self, form: EmitForm, /, *arrays: Any, out: Any = None, **keywords: Any) -> str:
        """The program of such a call, in one of the forms that it passes through."""
        one_of("form", form, get_args(EmitForm))
        bound = self._variants.bind_call(self._described(arrays, out, keywords))
        if form == "algorithm":
            return print_algorithm(bound.general.algorithm)
        variant = self._variants.variant(bound.alone)
        if form == "cuda":
            return variant.module.source
        if form == "ptx":
            return ptx(variant.module.source, variant.module.target)
        from nautilus.codegen.lower import show

        return show(variant.problem, variant.choice.schedule, form)

    @delaying_forks()
    def explain(self, /, *arrays: Any, out: Any = None, **keywords: Any) -> "Explanation":
        """Estimates of what such a call costs, what it loses and why. Print it, or read its fields."""
        from nautilus.tuners.explain.explanation import explain

        bound = self._variants.bind_call(self._described(arrays, out, keywords))
        variant = self._variants.variant(replace(bound.alone, bindings={**bound.bindings, **bound.values}))
        written = self._variants.written(variant.base, bound.values)
        return explain(variant.problem, variant.choice, written, variant.module, bound.values)

    @delaying_forks()
    def reference(self, /, *arrays: Any, **keywords: Any) -> Any:
        """The result by NumPy, in float64 and without a schedule: an array on the host, or a tuple of several."""
        from nautilus.lang.reference import check_assertions, reference

        variants = self._variants
        arrays, keywords = in_order(variants.definition, arrays, keywords)
        arguments = read_arguments(variants.definition, arrays, None, {**self._given, **keywords}, writes_updates=False)
        bindings = variants.bind(arguments)
        algorithm = variants.static(bindings)
        inputs = {name: host_values(argument.array, argument.library) for name, argument in arguments.inputs.items()}
        scalars = variants.scalars(arguments, bindings)
        check_assertions(algorithm, inputs, scalars)
        values = reference(algorithm, inputs, scalars)
        results = tuple(values[tensor.name] for tensor in algorithm.outputs)
        return results[0] if len(results) == 1 else results

    @delaying_forks()
    def gradient(self, *inputs: str) -> "GradientKernel":
        """The kernel that gives the gradients of these inputs, in this order; by default, of all that hold floats.

        It takes this kernel's inputs, and then the gradient of each output of floats: `dY` for `Y`. After those it may
        take stages that its `forward` saves. Types and consts must have been given.
        The sizes that were given are fixed in it, unless they are dynamic.
        """
        from nautilus.api.gradient import gradient  # a call should not pay for it

        return gradient(self, inputs)

    @delaying_forks()
    def torch_op(self) -> Any:
        """The kernel as a custom operator of PyTorch, which has gradients and works under `torch.compile`."""
        from nautilus.api.torch_op import torch_op  # it imports PyTorch

        return torch_op(self._variants, self._given, Kernel)

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self._given.items())
        return f"<nautilus.Kernel {self.name} of {self._variants.program.file}{f', given {given}' if given else ''}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the text and the options, for loaded code belongs to one process."""
        program = self._variants.program
        return _restore, (program.text, program.file, self.name, self._variants.options, self._given)

    @delaying_forks()
    def _bound(self, /, *arrays: Any, out: Any) -> BoundCall:
        return self._variants.bind_call(self._described(arrays, out, {}))

    def _scheduled(self, /, *arrays: Any, out: Any) -> tuple[BoundCall, Variant]:
        bound = self._bound(*arrays, out=out)
        return bound, self._variants.variant(bound)

    def _described(
        self, arrays: Sequence[Any], out: Any, keywords: Mapping[str, Any], takes_meta: bool = True
    ) -> Arguments:
        """Reads the arguments of a method that only looks at arrays, and so may have none."""
        arrays, keywords = in_order(self._variants.definition, arrays, keywords)
        given = {**self._given, **keywords}
        if not arrays and out is None:
            return Arguments(given)
        return read_arguments(self._variants.definition, arrays, out, given, takes_meta)


@delaying_forks()
def _restore(text: str, file: str, name: str, options: Options, given: Mapping[str, Any]) -> Kernel:
    from nautilus.lang.syntax.parser import parse

    program = parse(text, file)
    return Kernel(Variants(program, program.definition(name), options), given)
