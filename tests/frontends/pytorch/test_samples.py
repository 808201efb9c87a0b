"""Every operator of PyTorch's own test database, on its samples, gives eager's results and gradients.

It takes about 20 minutes, and needs the package `expecttest`. NAUTILUS_TORCH_SAMPLES is how many samples each takes.
"""

import os

import pytest

SAMPLES = int(os.environ.get("NAUTILUS_TORCH_SAMPLES", 0))
if not SAMPLES:
    pytest.skip("set NAUTILUS_TORCH_SAMPLES to run it", allow_module_level=True)

import torch  # noqa: E402
from frontends.pytorch.support import compiled, outcome, use_the_reference  # noqa: E402
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

DTYPE = getattr(torch, os.environ.get("NAUTILUS_TORCH_DTYPE", "float32"))
# Their results are not defined, or are left wholly to PyTorch.
LEFT_OUT = ("empty", "fft.", "linalg.", "special.", "sparse", "_refs", "jiterator", "resize", "signal.", "svd", "pca")
OPERATORS = [op for op in op_db if op.supports_dtype(DTYPE, "cpu") and not any(word in op.name for word in LEFT_OUT)]


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.full_name)
def test_an_operator(op, monkeypatch):
    use_the_reference(monkeypatch)
    with_gradients = op.supports_autograd and DTYPE in op.supported_backward_dtypes("cpu") and DTYPE.is_floating_point
    samples = list(op.sample_inputs("cpu", DTYPE, requires_grad=with_gradients))
    function = getattr(op.op, "__wrapped__", op.op)

    def call(first, args, kwargs):
        return function(first, *args, **kwargs)

    for sample in samples[:: -max(1, len(samples) // SAMPLES)][:SAMPLES]:
        inputs = sample.input, sample.args, sample.kwargs
        try:
            torch._dynamo.reset()
            torch.manual_seed(0)
            expected = outcome(call, inputs)
            torch.manual_seed(0)
            found = outcome(compiled(call)[0], inputs)
            tolerance = 2e-3 if DTYPE.itemsize > 2 else 6e-2
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        except Exception:
            if pytorch_compiles_it(call, inputs):
                raise


def pytorch_compiles_it(call, inputs):
    torch._dynamo.reset()
    try:
        torch.manual_seed(0)
        expected = outcome(call, inputs)
        torch.manual_seed(0)
        torch.testing.assert_close(outcome(torch.compile(call, backend="aot_eager"), inputs), expected, equal_nan=True)
    except Exception:
        return False
    return True
