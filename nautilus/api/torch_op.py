"""A kernel as a custom operator of PyTorch, with a second one for its gradients."""

import hashlib
import keyword
import operator
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from nautilus.api.gradient import Derivation, as_tuple, derive, gradient_variants, may_save
from nautilus.api.variants import Variants
from nautilus.errors import ArgumentError
from nautilus.lang.autodiff.to_nau import PrintedDef
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Const, Expr, Op, Var
from nautilus.lang.ir.identifiers import Identifiers
from nautilus.lang.sema.bind import Bindings, bind, scalar_values
from nautilus.lang.sema.drafts import Drafts
from nautilus.lang.sema.signature import Signature
from nautilus.lang.syntax.ast import Identifier
from nautilus.runtime.libraries import unsupported_type
from nautilus.runtime.torch_types import OUR_TYPES, TORCH_TYPES

MakeKernel = Callable[[Variants, Mapping[str, Any]], Callable[..., Any]]

_ARITHMETIC = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod")}
_ARITHMETIC |= {"min": torch.sym_min, "max": torch.sym_max}
_CALLS_KEPT = 1024

_operators: dict[str, Any] = {}  # PyTorch keeps them for good anyway
_lock = threading.Lock()
_library = torch.library.Library("nautilus", "FRAGMENT")


def torch_op(variants: Variants, given: Mapping[str, Any], make: MakeKernel) -> Any:
    """Registers a kernel as an operator, once in a process.

    The operator's name follows from all that decides its results, as PyTorch's caches of compiled graphs assume.
    """
    identity = repr((variants.program.text, variants.definition.name, variants.options, sorted(given.items())))
    name = f"{Identifiers().fresh(variants.definition.name)}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    with _lock:
        if name not in _operators:
            _operators[name] = _Operator(variants, given, make).register(f"nautilus::{name}")
        return _operators[name]


@dataclass(frozen=True)
class _GradientKernels:
    """The kernels of a derivation, for inputs of some shapes."""

    derivation: Derivation
    backward: Callable[..., Any]
    forward: Callable[..., Any] | None


class _Operator:
    """The implementations of an operator: its forward pass, its gradients, and the shapes of its outputs."""

    def __init__(self, variants: Variants, given: Mapping[str, Any], make: MakeKernel) -> None:
        self._variants, self._given, self._make, self._definition = variants, given, make, variants.definition
        if not self._definition.inputs:
            raise ArgumentError(f"{self._definition.name} takes no tensor, so PyTorch cannot tell where to run it")
        self._kernel = make(variants, given)
        #: An operator may not return its own arguments, so it leaves the updates out.
        self._returned = [x for x in self._definition.outputs if x.name.text not in self._definition.updates]
        names = [param.name.text for param in self._definition.params]
        self._spelt = {name: _in_schema(name, names) for name in names}
        self._unspelt = {theirs: ours for ours, theirs in self._spelt.items()}
        self._programs: dict[str, Variants] = {}
        self._kernels: dict[Hashable, _GradientKernels] = {}
        self._derivations: dict[Hashable, Derivation] = {}
        self._saving: Any = None  # the operator that also gives what the backward pass takes
        self._may_save = may_save(variants) and not self._definition.updates

    def register(self, name: str) -> Any:
        definition = self._definition
        mutated = [self._spelt[old] for old in definition.updates.values()]
        spelt = [self._spelt[param.name.text] for param in definition.inputs]
        tensors = ", ".join(f"Tensor(a{at}!) {x}" if x in mutated else f"Tensor {x}" for at, x in enumerate(spelt))
        numbers = [
            f"{'int' if p.is_const else 'Scalar'}? {self._spelt[p.name.text]}=None"
            for p in definition.params
            if p.shape is None
        ]
        keywords = ", ".join(["", "*", *numbers]) if numbers else ""
        results = "Tensor" if len(self._returned) == 1 else f"({', '.join(['Tensor'] * len(self._returned))})"
        forward = torch.library.custom_op(
            name, self._forward, mutates_args=mutated, schema=f"({tensors}{keywords}) -> {results}"
        )
        forward.register_fake(self._empty_outputs)
        if not mutated:  # PyTorch differentiates no operator that changes its arguments
            self._saving = torch.library.custom_op(
                f"{name}_forward", self._forward_and_save, mutates_args=(), schema=f"({tensors}{keywords}) -> Tensor[]"
            )
            self._saving.register_fake(self._empty_results)
            self._register_gradients(forward, name, keywords)
        for key in ("AutogradCPU", "AutogradCUDA"):
            checked = partial(self._with_autograd, torch.library.get_kernel(name, key))
            _library.impl(name, checked, key, with_keyset=True)
        return forward

    def _register_gradients(self, forward: Any, name: str, keywords: str) -> None:
        count = len(self._returned)
        schema = f"(Tensor[] _tensors, Tensor[] _saved, bool[] _wanted{keywords}) -> Tensor[]"
        gradients = torch.library.custom_op(f"{name}_backward", self._backward, mutates_args=(), schema=schema)
        gradients.register_fake(
            lambda tensors, saved, wanted, **_: [
                x.new_empty(x.shape) for x, want in zip(tensors, wanted, strict=False) if want
            ]
        )

        def save(saves: bool, ctx: Any, inputs: Sequence[Any], output: Any, keywords: Any) -> None:
            results, ctx.keywords = list(output) if saves else as_tuple(output), keywords or {}
            places = self._kernels_for(inputs, ctx.keywords, saves=True).derivation.saved if saves else ()
            ctx.save_for_backward(*inputs, *(results[at] for at in places))
            ctx.floats = {at: (x.shape, x.dtype) for at, x in enumerate(results[:count]) if x.is_floating_point()}
            ctx.set_materialize_grads(False)

        def differentiate(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
            wanted, kept = list(ctx.needs_input_grad[: len(self._definition.inputs)]), ctx.saved_tensors
            floats = [
                kept[0].new_zeros(shape, dtype=dtype) if seeds[at] is None else seeds[at]
                for at, (shape, dtype) in ctx.floats.items()
            ]
            found = iter(gradients([*kept[: len(wanted)], *floats], list(kept[len(wanted) :]), wanted, **ctx.keywords))
            return tuple(next(found) if want else None for want in wanted)

        def context(saves: bool) -> Callable[..., None]:
            return lambda ctx, inputs, output, keyword_only_inputs=None: save(
                saves, ctx, inputs, output, keyword_only_inputs
            )

        forward.register_autograd(differentiate, setup_context=context(saves=False))
        self._saving.register_autograd(lambda ctx, seeds: differentiate(ctx, *seeds), setup_context=context(saves=True))

    def _with_autograd(self, autograd: Any, keys: Any, /, *tensors: Any, **passed: Any) -> Any:
        """Runs the forward pass, which saves stages if a gradient may follow that gains by them.

        It refuses forward-mode derivatives, and any through an update, where PyTorch would silently give wrong ones.
        """
        needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if self._definition.updates and needs_gradient:
            message = f"{self._definition.name} updates in place, so it has no gradient as an operator"
            hint = "call it under torch.no_grad(), or from another def, where an update is an ordinary value"
            raise ArgumentError(message, hint=hint)
        if any(unpack_dual(x).tangent is not None for x in tensors):
            message = f"{self._definition.name} has no forward-mode derivative"
            raise ArgumentError(message, hint="use backward() or torch.autograd.grad")
        if needs_gradient and self._saves(tensors, passed):
            return _as_returned(self._saving(*tensors, **passed)[: len(self._returned)])
        return autograd.call_boxed(keys, *tensors, **passed)

    def _saves(self, tensors: Sequence[Any], passed: Mapping[str, Any]) -> bool:
        """Whether any stage is saved. None is when sizes are symbolic, for the choice depends on them."""
        numbers = (*passed.values(), *(extent for x in tensors for extent in x.shape))
        if not self._may_save or any(isinstance(x, torch.SymInt | torch.SymFloat) for x in numbers):
            return False
        return self._kernels_for(tensors, passed, saves=True).forward is not None

    def _keywords(self, passed: Mapping[str, Any]) -> dict[str, Any]:
        return {self._unspelt[name]: value for name, value in passed.items() if value is not None}

    def _forward(self, /, *tensors: Any, **passed: Any) -> Any:
        results = self._kernel(*tensors, **self._keywords(passed))
        if not self._definition.updates:
            return results
        pairs = zip(self._definition.outputs, as_tuple(results), strict=True)
        return _as_returned([result for output, result in pairs if output in self._returned])

    def _forward_and_save(self, /, *tensors: Any, **passed: Any) -> list[Any]:
        kernel = self._kernels_for(tensors, passed, saves=True).forward
        assert kernel is not None
        return list(as_tuple(kernel(*tensors)))

    def _empty_results(self, /, *tensors: Any, **passed: Any) -> list[Any]:
        """Makes fakes of the outputs and the saved stages, for tracing."""
        sizes = self._bind([x.shape for x in tensors], tensors, {**self._given, **self._keywords(passed)})
        results = self._kernels_for(tensors, passed, saves=True).derivation.results
        return [
            tensors[0].new_empty([_evaluate(n, sizes) for n in x.shape], dtype=TORCH_TYPES[x.dtype]) for x in results
        ]

    def _backward(self, tensors: Sequence[Any], saved: Sequence[Any], wanted: Sequence[bool], /, **passed: Any) -> Any:
        kernel = self._kernels_for(tensors[: len(wanted)], passed, bool(saved), wanted).backward
        return list(as_tuple(kernel(*tensors, *saved)))

    def _kernels_for(
        self, inputs: Sequence[Any], passed: Mapping[str, Any], saves: bool, wanted: Sequence[bool] = ()
    ) -> _GradientKernels:
        """The kernels for the wanted gradients of such inputs; by default, for those of all that hold floats."""
        wanted, keywords = wanted or [x.is_floating_point() for x in inputs], self._keywords(passed)
        key = (saves, *wanted, *keywords.items(), *((x.shape, x.dtype) for x in inputs))
        if (kernels := self._kernels.get(key)) is None:
            if len(self._kernels) >= _CALLS_KEPT:
                self._kernels.clear()
                self._derivations.clear()
            kernels = self._kernels[key] = self._derived(inputs, wanted, {**self._given, **keywords}, saves)
        return kernels

    def _derived(
        self, inputs: Sequence[Any], wanted: Sequence[bool], given: Mapping[str, Any], saves: bool
    ) -> _GradientKernels:
        program, definition = self._variants.program, self._definition
        bindings = self._bind([x.shape for x in inputs], inputs, given)
        names = [param.name.text for param, want in zip(definition.inputs, wanted, strict=True) if want]
        key = (saves, tuple(names), *bindings.items())  # without the scalars, which may change at every step
        if (found := self._derivations.get(key)) is None:
            found = self._derivations[key] = derive(self._variants, bindings, names, {}, saves)
        values = {**bindings, **scalar_values(program, definition, bindings, given)}

        def kernel(printed: PrintedDef) -> Callable[..., Any]:
            if printed.text not in self._programs:
                self._programs[printed.text] = gradient_variants(self._variants, printed)
            return self._make(self._programs[printed.text], printed.renamed(values))

        return _GradientKernels(found, kernel(found.backward), kernel(found.forward) if found.forward else None)

    def _bind(self, shapes: Sequence[Sequence[int]], tensors: Sequence[Any], given: Mapping[str, Any]) -> Bindings:
        arrays = {}
        for param, shape, tensor in zip(self._definition.inputs, shapes, tensors, strict=True):
            if tensor.dtype not in OUR_TYPES:
                raise unsupported_type(param.name.text, tensor.dtype)
            arrays[param.name.text] = tuple(shape), OUR_TYPES[tensor.dtype]
        scalars = {param.name.text for param in self._definition.scalars}
        fixed = {name: value for name, value in given.items() if name not in scalars}
        return bind(self._variants.program, self._definition, arrays, fixed)

    def _empty_outputs(self, /, *tensors: Any, **passed: Any) -> Any:
        """Makes fake outputs for tracing.

        A size that is an axis of an input stays symbolic. PyTorch specializes on the others.
        """
        definition, given = self._definition, {**self._given, **self._keywords(passed)}
        symbolic = {
            node.text: extent
            for param, tensor in zip(definition.inputs, tensors, strict=True)
            for node, extent in zip(param.shape or (), tensor.shape, strict=False)
            if isinstance(node, Identifier) and node.text in definition.sizes and isinstance(extent, torch.SymInt)
        }
        bindings = self._bind([[_hint(extent) for extent in x.shape] for x in tensors], tensors, given)
        defaulted = {param.name.text for param in definition.consts if param.default} - given.keys()
        scope: dict[str, Expr | DType] = {
            name: value if isinstance(value, DType) else Var(name) if name in symbolic else Const(value)
            for name, value in bindings.items()
            if name not in defaulted
        }
        signature = Signature(Drafts(self._variants.program), definition, scope)
        signature.match_shapes({})
        for param, tensor in zip(definition.inputs, tensors, strict=True):
            for extent, found in zip(signature.shape(param), tensor.shape, strict=True):
                torch._check(found == _evaluate(extent, symbolic))
        outputs = [
            tensors[0].new_empty(
                [_evaluate(n, symbolic) for n in signature.shape(p)], dtype=TORCH_TYPES[signature.dtype(p)]
            )
            for p in self._returned
        ]
        return _as_returned(outputs)


def _as_returned(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _hint(extent: Any) -> int:
    return int(extent.node.hint if isinstance(extent, torch.SymInt) and extent.node.hint is not None else extent)


def _evaluate(extent: Expr, sizes: Mapping[str, Any]) -> Any:
    if isinstance(extent, Op):
        return _ARITHMETIC[extent.name](*(_evaluate(arg, sizes) for arg in extent.args))
    assert isinstance(extent, Var | Const)
    return sizes[extent.name] if isinstance(extent, Var) else extent.value


def _in_schema(name: str, names: Sequence[str]) -> str:
    """Spells a parameter's name for PyTorch's schemas, which have only ASCII names."""
    if name.isascii() and name[0].isalpha() and not keyword.iskeyword(name):
        return name
    return f"_arg{names.index(name)}"
