"""Products of f32 use TF32 where PyTorch's settings permit it, and nowhere else."""

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

from frontends.pytorch.support import assert_agrees, compiled, normal, use_the_reference  # noqa: E402

from nautilus.api.kernel import Kernel  # noqa: E402
from nautilus.frontends.pytorch import rules  # noqa: E402

cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul


@pytest.fixture
def products(monkeypatch):
    """Runs a function, and gives the `math` of each def that multiplies, in order. The host counts as a GPU."""
    use_the_reference(monkeypatch)
    monkeypatch.setattr(rules, "_is_on_a_gpu", lambda _: True)
    found, call = [], Kernel.__call__

    def noting(kernel, *arrays, out):
        if "sum(" in kernel._variants.program.text:
            found.append(kernel._variants.options.math)
        call(kernel, *arrays, out=out)

    def run(ours, eager, *inputs):
        found.clear()
        assert_agrees(ours, eager, inputs)
        return list(found)

    def set_the_defaults():
        cudnn.allow_tf32, matmul.allow_tf32, matmul.fp32_precision = True, False, "none"

    monkeypatch.setattr(Kernel, "__call__", noting)
    set_the_defaults()  # the benchmarks change them when other tests import those
    yield run
    set_the_defaults()


def network(x, w, v):
    return F.conv2d(x, w, padding=1).flatten(1) @ v


INPUTS = normal(2, 3, 4, 4), normal(2, 3, 3, 3), normal(32, 3).detach()


def test_the_settings_are_followed_at_each_call_through_either_interface(products):
    ours, _ = compiled(network)
    assert products(ours, network, *INPUTS) == ["tf32", "ieee", "ieee", "tf32", "tf32"]
    cudnn.conv.fp32_precision = "ieee"  # Dynamo has no guard on it, and `cudnn.allow_tf32` now raises
    assert products(ours, network, *INPUTS) == ["ieee"] * 5
    matmul.allow_tf32 = True
    assert products(ours, network, *INPUTS) == ["ieee", "tf32", "tf32", "ieee", "ieee"]


def test_the_option_overrules_them_and_the_host_is_exact(products, monkeypatch):
    inputs = [x.detach() for x in INPUTS]
    assert products(compiled(network, math="ieee")[0], network, *inputs) == ["ieee", "ieee"]
    monkeypatch.setattr(rules, "_is_on_a_gpu", lambda x: x.is_cuda)
    assert products(compiled(network)[0], network, *inputs) == ["ieee", "ieee"]


def test_an_exact_product_never_shares_a_def_with_tf32(products):
    def chained(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    def spelt_out(q, k, v):
        return ((q @ k.mT).unsqueeze(-1) * v.unsqueeze(1)).sum(2)

    inputs = [normal(2, 8, 4).detach() for _ in range(3)]
    assert products(compiled(spelt_out)[0], spelt_out, *inputs) == ["ieee"]
    matmul.fp32_precision = "tf32"
    assert products(compiled(spelt_out)[0], spelt_out, *inputs) == ["tf32", "ieee"]
    assert products(compiled(chained)[0], chained, *inputs) == ["tf32"]
