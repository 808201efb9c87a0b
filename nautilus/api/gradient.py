"""Makes the kernel that computes another's gradients.

`Kernel.gradient` and `torch_op` both come here, so that they pose the same problem and share its tuning records.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nautilus.api.arguments import Arguments
from nautilus.api.kernel import Kernel
from nautilus.api.variants import Variants
from nautilus.errors import ArgumentError, NautilusError, suggest
from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.autodiff.gradients import backward
from nautilus.lang.autodiff.to_nau import PrintedDef, print_backward, print_forward
from nautilus.lang.ir.algorithm import Algorithm, Tensor
from nautilus.lang.ir.expr import Expr
from nautilus.lang.sema.bind import Bindings, bind, default_of, scalar_values
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.sema.templates import term
from nautilus.lang.syntax.parser import parse


@dataclass(frozen=True)
class Derivation:
    """A backward def; and if it takes stages that were saved, the forward def that gives them."""

    backward: PrintedDef
    forward: PrintedDef | None
    results: tuple[Tensor, ...]  # of that forward def: the kernel's own outputs, and then the other saved stages
    saved: tuple[int, ...]  # the positions among them of what the backward def takes


class GradientKernel(Kernel):
    """A backward kernel. Its last inputs may be stages that the forward pass saves.

    `forward` is then the kernel that gives those, and a call that leaves them out runs it first.
    """

    def __init__(
        self, kernel: Kernel, forward: Kernel | None, saved: Sequence[int], whole: Callable[[], Kernel]
    ) -> None:
        super().__init__(kernel._variants, kernel._given)
        self.forward, self._saved = forward, tuple(saved)
        self._whole = whole  # derives the backward kernel that takes no saved stage

    def __call__(self, /, *arrays: Any, out: Any = None, **keywords: Any) -> Any:
        return super().__call__(*arrays, out=out, **keywords, **self._missing(arrays, keywords))

    def given(self, /, **values: Any) -> "GradientKernel":
        forward = self.forward and self.forward.given(**values)
        return GradientKernel(super().given(**values), forward, self._saved, self._whole)

    def reference(self, /, *arrays: Any, **keywords: Any) -> Any:
        if self._lacks_saved(arrays, keywords):
            return self._alone().reference(*arrays, **keywords)
        return super().reference(*arrays, **keywords)

    def gradient(self, *inputs: str) -> "GradientKernel":
        return self._alone().gradient(*inputs)

    def torch_op(self) -> Any:
        return self._alone().torch_op()

    def __reduce__(self) -> tuple[Any, ...]:
        return GradientKernel, (Kernel(self._variants, self._given), self.forward, self._saved, self._whole)

    def _alone(self) -> Kernel:
        """The same gradients from the inputs alone. A saved stage would hide how they depend on those."""
        return Kernel((self._whole() if self.forward else self)._variants, self._given)

    def _lacks_saved(self, arrays: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
        """Whether a call has all its arrays but the saved stages."""
        names = [param.name.text for param in self._variants.definition.inputs]
        return (
            bool(self._saved) and [x for x in names[len(arrays) :] if x not in keywords] == names[-len(self._saved) :]
        )

    def _described(
        self, arrays: Sequence[Any], out: Any, keywords: Mapping[str, Any], takes_meta: bool = True
    ) -> Arguments:
        missing = self._missing(arrays, keywords, needs_values=not takes_meta) if arrays or out is not None else {}
        return super()._described(arrays, out, {**keywords, **missing}, takes_meta)

    def _missing(self, arrays: Sequence[Any], keywords: Mapping[str, Any], needs_values: bool = True) -> dict[str, Any]:
        """The saved stages by name, if a call has all its arrays but those."""
        if self.forward is None or not self._lacks_saved(arrays, keywords):
            return {}
        names = [param.name.text for param in self._variants.definition.inputs]
        passed = {**dict(zip(names, arrays, strict=False)), **keywords}
        inputs = [passed[name] for name in names[: len(self.forward._variants.definition.inputs)]]
        numbers = {name: value for name, value in keywords.items() if name not in names}
        results = as_tuple(self.forward(*inputs, **numbers)) if needs_values else _blanks(self.forward, inputs, numbers)
        return {name: results[at] for name, at in zip(names[-len(self._saved) :], self._saved, strict=True)}


def as_tuple(results: Any) -> tuple[Any, ...]:
    """What a kernel gave, as a tuple even if it has one output."""
    return results if isinstance(results, tuple) else (results,)


def _blanks(kernel: Kernel, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
    """Arrays like those that a call would give, with no values."""
    arguments = kernel._described(inputs, None, keywords)
    bound = kernel._variants.bind_call(arguments)
    shapes = ((tuple(evaluate(n, bound.sizes) for n in x.shape), x.dtype) for x in bound.general.algorithm.outputs)
    return tuple(arguments.library.allocator(shape, dtype, arguments.place)() for shape, dtype in shapes)


def gradient(kernel: Kernel, inputs: Sequence[str], saves: bool = True) -> GradientKernel:
    """Derives the gradients of these inputs."""
    forward, given = kernel._variants, kernel._given
    program, definition = forward.program, forward.definition
    unset = [size for size in definition.sizes if size not in given]
    bindings = bind(program, definition, {}, given, [*forward.options.dynamic, *unset])
    found = derive(forward, bindings, inputs, _defaults(forward, bindings, given), saves and may_save(forward))
    sizes = {name: value for name, value in bindings.items() if name in definition.sizes}

    def parsed(printed: PrintedDef) -> Kernel:
        return Kernel(gradient_variants(forward, printed), printed.renamed(sizes))

    saving, whole = parsed(found.forward) if found.forward else None, partial(gradient, kernel, inputs, saves=False)
    return GradientKernel(parsed(found.backward), saving, found.saved, whole)


def may_save(forward: Variants) -> bool:
    """Whether a def may give way to one with more outputs. That would lose its written schedule."""
    from nautilus.api.winners import is_winner

    name = forward.definition.name
    return all(is_winner(block) for block in forward.program.schedules if block.kernel.text == name)


def derive(
    forward: Variants, bindings: Bindings, inputs: Sequence[str], defaults: Mapping[str, Expr], saves: bool
) -> Derivation:
    """Prints the defs of a gradient. Sizes that are dynamic, or that `bindings` lacks, are sizes of those too."""
    definition, dynamic = forward.definition, forward.options.dynamic
    unset = [size for size in definition.sizes if size not in bindings and size not in dynamic]
    try:
        algorithm = specialize(forward.program, definition, bindings, [*dynamic, *unset])
    except NautilusError as error:
        if not unset:
            raise
        message = f"the gradient of {definition.name} cannot be derived for every {', '.join(unset)}: {error.message}"
        example = ", ".join(f"{size}=64" for size in unset)
        raise type(error)(message, error.span, f"give the sizes by name, as in {example}") from None
    is_plain = not algorithm.assertions and not algorithm.updates  # a printed def has neither
    found = backward(algorithm, _wanted(algorithm, inputs), saves and is_plain)
    results = tuple(dict.fromkeys([*algorithm.outputs, *found.saved]))
    saving = print_forward(found, defaults) if found.saved else None
    return Derivation(print_backward(found, defaults), saving, results, tuple(map(results.index, found.saved)))


def gradient_variants(forward: Variants, printed: PrintedDef) -> Variants:
    """Parses a def of a derivation, and gives it the options of the user's."""
    program = parse(printed.text, f"<the gradient of {forward.definition.name}>")
    definition = program.definition(None)
    dynamic = (printed.names[size] for size in forward.options.dynamic)
    options = replace(
        forward.options, dynamic=tuple(size for size in dynamic if size in definition.sizes), saved=printed.saved
    )
    return Variants(program, definition, options)


def _defaults(forward: Variants, bindings: Bindings, given: Mapping[str, Any]) -> dict[str, Expr]:
    """The default of each scalar of the backward def: the value that was given, or else the forward def's default."""
    program, definition = forward.program, forward.definition
    sizes = {name: value for name, value in bindings.items() if name not in forward.options.dynamic}
    defaults = {param.name.text: default_of(program, definition, param, sizes) for param in definition.scalars}
    fixed = [name for name, default in defaults.items() if name in given or (default and not default.free)]
    known = replace(definition, params=tuple(param for param in definition.params if param.name.text in fixed))
    values = {name: term(value) for name, value in scalar_values(program, known, bindings, given).items()}
    return {name: default for name, default in defaults.items() if default} | values


def _wanted(algorithm: Algorithm, inputs: Sequence[str]) -> Sequence[str]:
    """Checks that each of these inputs has a gradient. With none named, returns all that have one."""
    kernel, types = algorithm.name, {tensor.name: tensor.dtype for tensor in algorithm.inputs}
    floats = [name for name, dtype in types.items() if dtype.is_float]
    for at, name in enumerate(inputs):
        if not isinstance(name, str):
            message = f"gradient takes the names of inputs, not a value of type {type(name).__name__}"
            raise ArgumentError(message, hint=f'write gradient("{floats[0]}")' if floats else None)
        if scalar := next((scalar for scalar in algorithm.scalars if scalar.name == name), None):
            hint = f"make it a tensor with no axes: {name}: {scalar.dtype}[]" if scalar.dtype.is_float else None
            raise ArgumentError(f"{name} is a scalar, so it has no gradient", hint=hint)
        if name not in types:
            raise ArgumentError(f"{kernel} has no input {name}", hint=suggest(name, floats))
        if name not in floats:
            hint = f"the inputs of floats are: {', '.join(floats)}" if floats else None
            raise ArgumentError(f"{name} is {types[name]}, so it has no gradient", hint=hint)
        if name in inputs[:at]:
            raise ArgumentError(f"{name} is named twice")
    if not floats:
        raise ArgumentError(f"{kernel} has no input of floats, so it has no gradient")
    if not any(tensor.dtype.is_float for tensor in algorithm.outputs):
        raise ArgumentError(f"{kernel} has no output of floats, so it has no gradient")
    return inputs or floats
