"""Makes the kernel that computes another's gradients.

`Kernel.gradient` and `torch_op` both come here, so that they pose the same problem and share its tuning records.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nautilus.api.variants import Variants
from nautilus.errors import ArgumentError, NautilusError, suggest
from nautilus.lang.autodiff.gradients import backward
from nautilus.lang.autodiff.to_nau import PrintedDef, print_backward
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import Expr
from nautilus.lang.sema.bind import Bindings, bind, default_of, scalar_values
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.sema.templates import term
from nautilus.lang.syntax.parser import parse


def gradient(forward: Variants, given: Mapping[str, Any], inputs: Sequence[str]) -> tuple[Variants, dict[str, Any]]:
    """Derives the gradients of these inputs. Returns their def, and what of `given` it still needs."""
    program, definition = forward.program, forward.definition
    unset = [size for size in definition.sizes if size not in given]
    bindings = bind(program, definition, {}, given, [*forward.options.dynamic, *unset])
    printed = gradient_def(forward, bindings, inputs, _defaults(forward, bindings, given))
    sizes = {name: value for name, value in bindings.items() if name in definition.sizes}
    return gradient_variants(forward, printed), printed.renamed(sizes)


def gradient_def(
    forward: Variants, bindings: Bindings, inputs: Sequence[str], defaults: Mapping[str, Expr]
) -> PrintedDef:
    """Prints the backward def. Sizes that are dynamic, or that `bindings` lacks, are sizes of that def too."""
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
    return print_backward(backward(algorithm, _wanted(algorithm, inputs)), defaults)


def gradient_variants(forward: Variants, printed: PrintedDef) -> Variants:
    """Parses a backward def, and gives it the options of the forward one."""
    program = parse(printed.text, f"<the gradient of {forward.definition.name}>")
    definition = program.definition(None)
    dynamic = (printed.names[size] for size in forward.options.dynamic)
    options = replace(forward.options, dynamic=tuple(size for size in dynamic if size in definition.sizes))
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
