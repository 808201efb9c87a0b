"""Attention in training: derived gradients, learnable masks, autocast and dropout."""

import math
import re
from unittest import mock

import pytest
from support import problem_of

import nautilus
from nautilus.lang.syntax.parser import parse
from nautilus.schedule.completion import complete
from nautilus.schedule.holes import Chooser
from nautilus.schedule.printer import print_schedule

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from frontends.pytorch.support import assert_agrees, compiled, fallbacks, normal, outcome, use_the_reference  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from nautilus.frontends.pytorch.rules import RULES  # noqa: E402

SEEDS = {("aten::randint", "it draws random numbers")}


@pytest.fixture
def by_numpy(monkeypatch):
    use_the_reference(monkeypatch)


def attend(*operands, **options):
    return F.scaled_dot_product_attention(*operands, enable_gqa=True, **options)


def operands(batch=2, heads=4, groups=2, queries=5, keys=7, depth=4):
    return [normal(batch, heads, queries, depth), *(normal(batch, groups, keys, depth) for _ in range(2))]


def window(q, k, v):
    i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
    return attend(q, k, v, (j < i) & (j > i - 3))  # the first query sees nothing


CASES = {
    "a bias for each head": (attend, [*operands(), normal(4, 5, 7)]),
    "a bias for each key": (attend, [*operands(batch=1, groups=1), normal(1, 1, 1, 7)]),
    "a bias with a hidden row": (attend, [*operands(), normal(2, 4, 5, 7).index_fill(2, torch.tensor(1), -math.inf)]),
    "a window": (window, operands(batch=1, queries=17, keys=18, depth=16)),
    "one query and one key": (attend, operands(heads=1, groups=1, queries=1, keys=1)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_gradient_of_f32_is_one_def_and_agrees_with_eager(name, by_numpy):
    function, inputs = CASES[name]
    ours, reports = compiled(function)
    assert_agrees(ours, function, inputs)
    assert fallbacks(reports) == []
    assert [report.source.count("def ") for report in reports] == [1, len(inputs)]


def test_the_gradients_of_a_packed_projection_are_written_in_place(by_numpy):
    def function(x):
        return attend(*(part.unflatten(2, (2, 8)).transpose(1, 2) for part in x.split(16, 2)), is_causal=True)

    ours, reports = compiled(function)
    assert_agrees(ours, function, [normal(2, 5, 48, dtype=torch.float64)])
    assert reports[1].source.count("def ") == 1


def test_new_lengths_compile_nothing(by_numpy):
    def function(q, k, v):
        return attend(q, k, v, is_causal=True)

    ours, reports = compiled(function, dynamic=None)
    for batch, queries, keys in (2, 5, 7), (3, 6, 9), (5, 11, 3):
        assert_agrees(ours, function, operands(batch=batch, queries=queries, keys=keys))
    assert (len(reports), fallbacks(reports)) == (4, [])


def test_autocast_casts_the_operands_and_keeps_it_whole(by_numpy):
    def function(q, k, v, bias):
        with torch.autocast("cpu", torch.bfloat16):
            return attend(q, k.bfloat16(), v, bias)

    ours, reports = compiled(function)
    assert_agrees(ours, function, [*operands(), normal(5, 7)], tolerance=4e-2)
    assert fallbacks(reports) == []
    assert all(report.source.count(" = exp(") == 1 for report in reports)


def dropped(q, k, v):
    return attend(q, k, v, dropout_p=0.25, is_causal=True)


def assert_has_the_gradients_of_its_mask(function, place="cpu"):
    """With the identity for values, the result shows the weights, and so which were dropped."""
    q, k = (normal(2, 2, 24, 24).to(place) for _ in range(2))
    inputs = [q, k, torch.eye(24, device=place).repeat(2, 2, 1, 1).requires_grad_()]
    torch.manual_seed(0)
    found = outcome(function, inputs)
    kept, seen = found[0] != 0, torch.ones(24, 24, dtype=torch.bool, device=place).tril()

    def written_out(q, k, v):
        return ((q @ k.mT / math.sqrt(24)).masked_fill(~seen, -math.inf).softmax(-1) * kept / 0.75) @ v

    torch.testing.assert_close(found, outcome(written_out, inputs), rtol=1e-3, atol=1e-3)
    assert abs(kept[..., seen].float().mean() - 0.75) < 0.05
    assert len(kept.flatten(0, 1).unique(dim=0)) == 4  # each head has a mask of its own
    return kept


@pytest.mark.gpu
def test_dropout_on_a_card_and_in_a_cuda_graph():
    ours, reports = compiled(dropped)
    assert_has_the_gradients_of_its_mask(ours, "cuda")
    assert set(fallbacks(reports)) == SEEDS
    inputs = [x.detach().cuda() for x in operands()]
    ours(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(*inputs)
    assert not torch.equal(*(graph.replay() or y.clone() for _ in range(2)))


def test_dropout_has_the_same_masks_in_a_checkpoint_and_where_pytorch_runs_it(by_numpy):
    ours, reports = compiled(lambda *x: checkpoint(dropped, *x, use_reentrant=False))
    kept = assert_has_the_gradients_of_its_mask(ours)
    assert set(fallbacks(reports)) == SEEDS
    others = {name: rule for name, rule in RULES.items() if not name.startswith("nautilus_backend.attention")}
    with mock.patch.dict(RULES, others, clear=True):
        assert torch.equal(assert_has_the_gradients_of_its_mask(compiled(dropped)[0]), kept)


def test_fallback_random_keeps_eagers_masks(by_numpy):
    ours, inputs = compiled(dropped, fallback_random=True)[0], operands()
    torch.testing.assert_close(*(torch.manual_seed(1) and outcome(function, inputs) for function in (ours, dropped)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["causal", "window", "bools", "bias"])
def test_several_tiles_on_a_card(name, dtype):
    mask = {"bools": [normal(2, 1, 320, 320).detach() > -1], "bias": [normal(4, 320, 320, dtype=dtype)]}.get(name, [])
    function = {"causal": lambda *x: attend(*x, is_causal=True), "window": window}.get(name, attend)
    inputs = [x.cuda() for x in (*(x.to(dtype) for x in operands(queries=320, keys=320, depth=64)), *mask)]
    ours, reports = compiled(function)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_agrees(ours, function, inputs, tolerance=1e-3 if dtype == torch.float32 else 6e-2)
    assert fallbacks(reports) == []


@pytest.mark.parametrize(("masking", "batch", "is_dynamic"), [("bools", 1, False), ("causal", 2, True)])
def test_both_passes_stay_on_tensor_cores_and_store_no_scores(masking, batch, is_dynamic, by_numpy, monkeypatch):
    def function(q, k, v, mask):
        return attend(q, k, v, mask if masking == "bools" else None, is_causal=masking == "causal", dropout_p=0.1)

    monkeypatch.setattr(nautilus.Kernel, "__call__", lambda *_, out: None)
    ours, reports = compiled(function, dynamic=None)
    inputs = [torch.empty(batch, 32, 1024, 64, dtype=torch.float16, requires_grad=True) for _ in range(3)]
    for x in inputs if is_dynamic else ():
        torch._dynamo.mark_dynamic(x, 2)
    y = ours(*inputs, torch.empty(1024, 1024, dtype=torch.bool))
    y.backward(y.detach())
    for report, products, kernels in zip(reports, (2, 7), (1, 3), strict=True):
        sizes = parse(report.source).definition().sizes
        problem, partial = problem_of(report.source, dynamic=sizes, **dict.fromkeys(sizes, 1024))
        schedule = print_schedule(complete(problem, partial, "wgmma", Chooser())[0], problem)
        tables = re.findall(r"_(?:list|before|any|all)\d*: compute_root", schedule)  # of the tiles that a mask leaves
        assert (schedule.count("tensorize(wgmma)"), schedule.count("to=block") - len(tables)) == (products, kernels)
