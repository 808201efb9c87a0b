"""The rules that make derived gradients fast: saved stages, copies of products, chunks, and sums down columns."""

import re

import pytest
from support import check, example, problem_of, scheduled

import nautilus
from nautilus.errors import ScheduleError
from nautilus.schedule.plan.planner import apply_schedule

torch = pytest.importorskip("torch")

SHARED = """def f(Q: T[S, D], K: T[L, D]) -> (A: f32[S, D], B: f32[L, D]) {
  P[i, j] = sum(Q[i, e] * K[j, e] for e)
  W[i, j] = tanh(P[i, j] / 16) if j <= i else 0
  A[i, d] = sum(W[i, j] * K[j, d] for j)
  B[j, d] = sum(W[i, j] * Q[i, d] for i)
}"""
LOSS = """def loss(X: bf16[M, D], W: bf16[V, D], Label: i64[M]) -> Loss: f32[] {
  Logit[i, v] = sum(X[i, d] * W[v, d] for d)
  Top[i] = max(Logit[i, v] for v)
  Row[i] = Top[i] + log(sum(exp(Logit[i, v] - Top[i]) for v)) - pad(Logit[i, Label[i]], 0)
  Loss[] = mean(Row[i] for i)
}"""


def _kernel(text, name=None, device="cpu", **given):
    return nautilus.parse(text, name, device=device, target="sm_90a").given(**given)


def _workspace_bytes(kernel):
    """What `explain` reports, without the time that it takes to compile and estimate the kernels."""
    return sum(space.bytes.value for space in kernel._scheduled(out=None)[1].module.workspaces)


def _assert_gradients(kernel, reference, device, *tensors):
    """Compares an operator's result and gradients with those of PyTorch in f64."""
    ours = [x.to("cuda" if device == "gpu" else "cpu").requires_grad_() for x in tensors]
    exact = [x.detach().double().requires_grad_() for x in ours]
    result, expected = kernel.torch_op()(*ours), reference(*exact)
    seed = torch.randn_like(result)
    found, wanted = torch.autograd.grad(result, ours, seed), torch.autograd.grad(expected, exact, seed.double())
    for a, b in zip((result, *found), (expected, *wanted), strict=True):
        assert (a - b).norm() < 0.01 * b.norm()


@pytest.mark.parametrize(
    "directives",
    ["P: clone_in(A)", "A: split(j, 32) -> chunk, jj; bind(chunk, to=launch)\nW, B: compute_at(A.chunk)"],
    ids=["a copy", "an output in a loop around launches"],
)
def test_readers_that_sum_over_different_axes(device, directives):
    check(scheduled(SHARED, directives, "f"), device=device, T="f32", S=70, L=77, D=24)


def test_a_copy_goes_on_where_a_mask_has_cut_the_region_short():
    text = scheduled(SHARED.replace("Q[i, d] for i)", "Q[i, d] for i if j <= i)"), "P: clone_in(B)", "f")
    assert "P_B" in apply_schedule(*problem_of(text, dynamic=("S", "L"), T="f32", S=20, L=45, D=8)).members


def test_a_copy_is_for_readers():
    with pytest.raises(ScheduleError, match="none of them reads it"):
        apply_schedule(*problem_of(scheduled(SHARED, "A: clone_in(B)", "f"), T="f32", S=8, L=8, D=8))


def test_the_gradient_of_attention_stores_no_scores():
    sizes = {"B": 2, "H": 8, "G": 2, "S": 4096, "L": 4096, "D": 128}
    backward = _kernel(example("attention"), "attention", causal=1, **sizes).gradient()
    assert backward.explain().workspace_bytes < 2 * 8 * 4096 * 5  # one f32 for each query, and a flag
    assert backward.schedule().count("tensorize(wgmma)") == 7
    assert "atomic" not in backward.schedule()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_gradient_of_attention(device, dtype):
    def reference(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    torch.manual_seed(0)
    tensors = [torch.randn(1, heads, 136, 32).to(dtype) for heads in (2, 1, 1)]
    text = example("attention").replace("bf16", "f16" if dtype == torch.float16 else "bf16")
    _assert_gradients(_kernel(text, "attention", device, causal=1), reference, device, *tensors)


def test_saved_stages_may_be_passed_or_left_out():
    backward = _kernel(LOSS, M=40, V=72, D=32).gradient("X")
    x, w, seed = torch.randn(40, 32).bfloat16(), torch.randn(72, 32).bfloat16(), torch.ones(())
    label = torch.randint(72, (40,))
    _, *saved = backward.forward(x, w, label)
    assert [tuple(array.shape) for array in saved] == [(40,), (40,)]
    assert torch.equal(backward(x, w, label, seed), backward(x, w, label, seed, *saved))


def test_nothing_is_saved_of_a_def_with_a_written_schedule():
    assert _kernel(scheduled(LOSS, "Top: compute_root()", "loss"), M=40, V=72, D=32).gradient().forward is None


def test_a_loss_never_holds_all_its_logits():
    backward = _kernel(LOSS, M=8192, V=1 << 17, D=1024).gradient()
    assert _workspace_bytes(backward.forward) < 1 << 24
    assert _workspace_bytes(backward) < 1 << 30


@pytest.mark.parametrize(("name", "weights"), [("rmsnorm", 1), ("layernorm", 2)])
def test_the_gradients_of_a_norm_take_one_pass(device, name, weights):
    def reference(x, *others):
        if name == "rmsnorm":
            return torch.nn.functional.rms_norm(x, [40], *others, 1e-6)
        return torch.nn.functional.layer_norm(x, [40], *others)

    large = _kernel(example("rows"), name, T="bf16", M=30000, N=4096).gradient()
    assert large.schedule().count("compute_with(dX.step") == weights
    torch.manual_seed(0)
    tensors = [torch.randn(1301, 40), *(torch.randn(40) for _ in range(weights))]
    _assert_gradients(_kernel(example("rows"), name, device), reference, device, *tensors)


def test_a_sum_is_carried_down_a_band_of_rows(device):
    text = """def f(X: f32[M, N]) -> (Y: f32[M, N], C: f32[N]) {
      R[i] = sum(X[i, k] for k)
      Y[i, j] = X[i, j] - R[i]
      C[j] = max(X[i, j] * R[i] for i)
    }"""
    directives = """Y: split(i, 5, 2) -> band, step, row; bind(band, to=block)
    R: compute_at(Y.step)
    C: compute_with(Y.step, merge=parts)"""
    assert "C_merge" in check(scheduled(text, directives, "f"), device=device, M=37, N=24)


@pytest.mark.parametrize("via", ["via=tma, width=32, depth=2", "via=load, width=32"])
def test_the_operand_of_an_activation_leaves_through_shared_memory(device, via):
    text = """def f(X: bf16[M, K], W: bf16[N, K], B: bf16[N]) -> (H: bf16[M, N], Y: bf16[M, N]) {
      H[i, j] = sum(X[i, k] * W[j, k] for k) + B[j]
      Y[i, j] = H[i, j] * sigmoid(H[i, j])
    }"""
    schedule = _kernel(text, M=8192, N=3072, K=768).schedule()
    staged = re.search(r"H: cache\(shared, at=Y.jo, (.*)\)", schedule)
    check(
        f"{text}\n{schedule.replace(staged[0], staged[0].replace(staged[1], via))}", device=device, M=150, N=264, K=64
    )


def test_blocks_may_share_the_sum_of_an_output_in_a_loop_around_launches(device):
    text = "def f(X: f32[M, N]) -> (A: f32[M], B: f32[N]) {\nA[i] = sum(X[i, v] for v)\nB[v] = sum(X[i, v] for i)\n}"
    directives = """A: split(v, 16) -> c, vi; bind(c, to=launch)
    B: compute_at(A.c); split(i, 8) -> ib, ii; bind(ib, to=block)"""
    check(scheduled(text, directives, "f"), device=device, M=37, N=45)


VARIANT = """def f(Q: bf16[H, S, D], K: bf16[2, S, D], V: bf16[2, S, D], Own: f32[H]) -> O: bf16[H, S, D] {{
  Score[h, i, j] = sum(Q[h, i, d] * K[h % 2, j, d] for d) * {scale} if j < i else -inf
  Top[h, i] = {top}
  Weight[h, i, j] = exp(Score[h, i, j] - Top[h, i])
  Total[h, i] = sum(Weight[h, i, j] for j){more}
  O[h, i, e] = sum(Weight[h, i, n] * V[h % 2, n, e] for n) / Total[h, i] if Top[h, i] > -inf else 0
}}"""
ROW_MAXIMUM = "max(Score[h, i, j] for j)"
VARIANTS = {
    "a learnt scale": VARIANT.format(scale="Own[h] / 8", top=ROW_MAXIMUM, more=""),
    "a sink": VARIANT.format(scale="0.125", top=f"max({ROW_MAXIMUM}, Own[h])", more=" + exp(Own[h] - Top[h, i])"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_with_empty_rows_has_the_right_gradient_and_stores_no_scores(name):
    def reference(q, k, v, own):
        own, is_sink = own[:, None, None], name == "a sink"
        scores = q @ k.repeat(2, 1, 1).mT * (0.125 if is_sink else own / 8)
        weights = scores.exp() * torch.ones(80, 80).tril(-1)
        return weights @ v.repeat(2, 1, 1) / (weights.sum(-1, keepdim=True) + (own.exp() if is_sink else 1e-99))

    large = _kernel(VARIANTS[name], H=16, S=4096, D=64).gradient()
    assert "argmax" not in large.text
    assert _workspace_bytes(large) < 4096**2 * 4
    torch.manual_seed(0)
    tensors = [*(torch.randn(heads, 80, 16).bfloat16() for heads in (4, 2, 2)), torch.randn(4)]
    exact, seed = [x.double().requires_grad_() for x in tensors], torch.randn(4, 80, 16).bfloat16()
    wanted = torch.autograd.grad(reference(*exact), exact, seed.double())
    for found, expected in zip(
        _kernel(VARIANTS[name], H=4, S=80, D=16).gradient().reference(*tensors, seed), wanted, strict=True
    ):
        assert (torch.from_numpy(found.astype("f8")) - expected).norm() < 0.02 * expected.norm()


def test_an_ignored_row_of_nan_reaches_no_gradient_and_leaves_the_products_plain():
    text = LOSS.replace("mean(Row[i] for i)", "mean(Row[i] for i if Label[i] >= 0)")
    backward = _kernel(text, M=40, V=72, D=32).gradient()
    assert not re.search(r"dW\[.* if ", backward.text)
    x, w, label = torch.randn(40, 32).bfloat16(), torch.randn(72, 32).bfloat16(), torch.randint(72, (40,))
    x[3], label[3] = torch.nan, -100
    assert all(gradient.isfinite().all() for gradient in backward(x, w, label, torch.ones(())))
