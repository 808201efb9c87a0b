"""Small configurations of the benchmark's models give eager's results, with nothing left to PyTorch."""

import os

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import generate  # noqa: E402
from frontends.pytorch.support import assert_agrees, compiled, fallbacks, use_the_reference  # noqa: E402

from benchmarks.networks import NETWORKS, objective  # noqa: E402

MODES = ("inference", "training", "dynamic")
EVERY = [(name, mode) for name in NETWORKS for mode in MODES]
CASES = EVERY if os.environ.get("NAUTILUS_TORCH_MODELS") else [("gpt2", "inference"), ("resnet50", "inference")]


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_a_model(name, mode, monkeypatch):
    use_the_reference(monkeypatch)
    torch.manual_seed(0)
    model, x = NETWORKS[name](True)
    trains = mode == "training"
    eager = objective(model.train(trains).requires_grad_(trains), trains)
    ours, reports = compiled(eager, dynamic=mode == "dynamic")
    axis = 0 if x.is_floating_point() else 1  # the batch of images, or the length of a text
    for given in [torch.cat([x] * n, axis) for n in (3, 2)] if mode == "dynamic" else [x]:
        assert_agrees(ours, eager, [given], list(model.parameters()), tolerance=1e-3)
    assert len(reports) == 1 + trains
    assert fallbacks(reports) == []


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_generating_with_the_default_cache_runs_in_our_kernels(family, monkeypatch):
    from transformers import AutoConfig, AutoModelForCausalLM

    use_the_reference(monkeypatch)
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes)).eval()
    prompt = torch.tensor([[1, 2, 3, 4], [0, 0, 5, 6]])
    options = {"max_new_tokens": 5, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(prompt, attention_mask=(prompt > 0).long(), **options)
    model.forward, reports = compiled(model.forward, dynamic=None)
    found = model.generate(prompt, attention_mask=(prompt > 0).long(), **options)
    torch.testing.assert_close(found.logits, wanted.logits, rtol=1e-4, atol=1e-4)
    assert fallbacks(reports) == []
    assert len(reports) <= 3  # the prompt, the first token, and all others


@pytest.mark.parametrize("case", generate.CASES if os.environ.get("NAUTILUS_TORCH_MODELS") else ["qwen3_moe/static"])
def test_generating_gives_eagers_tokens_with_no_fallback(case, monkeypatch):
    use_the_reference(monkeypatch)
    result = generate.check(case, "cpu", layers=1, tokens=4)
    assert "failure" not in result and result["graphs"] <= 3, result
