"""The peers of a model compute what the model does, and their attention has no needless mask and no copied keys."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from models import Row  # noqa: E402
from peer_attention import unfused_layers  # noqa: E402


@pytest.mark.parametrize("name", ["bert", "vit_b", "gpt2:train", "llama_block", "llama_token", "llama_32_tokens"])
def test_a_peer_takes_fast_attention(name):
    calls = []

    def noting(module, _):
        calls.extend(x for x in module.graph.nodes if x.target is torch.nn.functional.scaled_dot_product_attention)
        return module

    torch._dynamo.reset()
    row = Row(f"{name}:f32", True, "cpu")
    wanted, config = row.step()(), row.model.config
    for step in row.peers(lambda function: torch.compile(function, backend=noting)).values():
        torch.testing.assert_close(step(), wanted)
    assert calls and config._attn_implementation == "sdpa"
    for call in calls:
        _, key, _, *rest = call.args
        mask = rest[0] if rest else call.kwargs["attn_mask"]
        assert (mask is not None) == row.decodes
        assert key.meta["example_value"].shape[1] == getattr(config, "num_key_value_heads", config.num_attention_heads)


def test_swin_gets_a_peer_with_fused_attention():
    pytest.importorskip("timm")
    row = Row("timm/swin_tiny_patch4_window7_224:f32", True, "cpu")
    with torch.profiler.profile() as profile:
        found = row.peers(lambda function: function)["inductor with fused attention"]()
    assert any(event.name == "aten::scaled_dot_product_attention" for event in profile.events())
    torch.testing.assert_close(found, row.step()(), atol=1e-4, rtol=1e-4)
    assert unfused_layers(row.model)
