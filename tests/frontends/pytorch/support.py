"""Runs functions through the backend, and beside it in eager PyTorch."""

import os

import ml_dtypes
import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from nautilus.api.kernel import Kernel
from nautilus.frontends.pytorch import compiling
from nautilus.frontends.pytorch.backend import backend as nautilus_backend

_generator = torch.Generator().manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator).to(dtype).requires_grad_()


def numpy_type(dtype):
    return np.dtype(ml_dtypes.bfloat16 if dtype == torch.bfloat16 else str(dtype).removeprefix("torch."))


def from_numpy(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())


def to_numpy(tensor):
    wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return wide.detach().cpu().numpy().astype(numpy_type(tensor.dtype))


def use_the_reference(monkeypatch):
    """NumPy evaluates each def, in place of its CUDA. That checks translations, and takes no time to compile.

    With NAUTILUS_TORCH_KERNELS=1, the CUDA runs after all.
    """

    def call(kernel, *arrays, out):
        results = kernel.reference(*arrays)
        definition, fresh = kernel._variants.definition, iter(out or ())
        named = dict(zip((param.name.text for param in definition.inputs), arrays, strict=True))
        olds = (definition.updates.get(param.name.text) for param in definition.outputs)
        out = [named[old].detach() if old else next(fresh) for old in olds]
        for array, result in zip(out, results if isinstance(results, tuple) else [results], strict=True):
            array.copy_(torch.from_numpy(np.array(result)))

    if not os.environ.get("NAUTILUS_TORCH_KERNELS"):
        monkeypatch.setattr(Kernel, "__call__", call)
        monkeypatch.setattr(compiling, "prepare", lambda *_: [])


def compiled(function, dynamic=False, **options):
    """The compiled function, and the list that its reports go to."""
    torch._dynamo.reset()
    reports = []
    options = {"report": reports.append, **options}
    return torch.compile(function, backend=nautilus_backend, dynamic=dynamic, options=options), reports


def fallbacks(reports):
    return [(fallback.operator, fallback.reason) for report in reports for fallback in report.fallbacks]


def stepwise(step, carry, xs, reverse=False):
    """What `scan` means, for one sequence and one result."""
    ys = []
    for x in xs.flip(0) if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


def outcome(function, inputs, parameters=()):
    """The results, and the gradients of a weighted sum of them for all that need one."""
    inputs = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), inputs)
    results = [x for x in tree_leaves(function(*inputs)) if isinstance(x, torch.Tensor)]
    sources = [x for x in (*tree_leaves(inputs), *parameters) if isinstance(x, torch.Tensor) and x.requires_grad]
    ends = [x for x in results if x.requires_grad]
    weights = [torch.arange(x.numel(), device=x.device).sin().reshape(x.shape).to(x.dtype) + 0.5 for x in ends]
    gradients = torch.autograd.grad(ends, sources, weights, materialize_grads=True) if ends and sources else ()
    return [x.detach() for x in (*results, *gradients)]


def assert_agrees(ours, eager, inputs, parameters=(), tolerance=1e-4):
    found, expected = outcome(ours, inputs, parameters), outcome(eager, inputs, parameters)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
