"""The models of the end-to-end benchmark: classes of the `transformers` and `timm` libraries, with random weights."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

Network = tuple[Any, Any]  # in float32 on PyTorch's default device, and its input

# Without dropout, gradients can be compared with eager's.
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_TINY_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_FREE_SLOTS = 4  # of a cache, before a step of decoding


def gpt2(tiny: bool, dropout: float = 0.0) -> Network:
    small = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(
        use_cache=False, attn_pdrop=dropout, resid_pdrop=dropout, embd_pdrop=dropout, **small if tiny else {}
    )
    return transformers.GPT2LMHeadModel(config), torch.randint(config.vocab_size, (2, 12) if tiny else (8, 1024))


def bert(tiny: bool) -> Network:
    config = transformers.BertConfig(**_NO_DROPOUT, **{**_TINY_ENCODER, "vocab_size": 99} if tiny else {})
    model = transformers.BertModel(config, add_pooling_layer=False)
    return model, torch.randint(config.vocab_size, (2, 12) if tiny else (16, 512))


def resnet50(tiny: bool) -> Network:
    small = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=1000, **small if tiny else {})
    )
    images = torch.randn((4, 3, 18, 18) if tiny else (64, 3, 224, 224))
    return model.to(memory_format=torch.channels_last), images.to(memory_format=torch.channels_last)


def vit_b(tiny: bool) -> Network:
    small = {**_TINY_ENCODER, "image_size": 16, "patch_size": 4}
    config = transformers.ViTConfig(num_labels=1000, **_NO_DROPOUT, **small if tiny else {})
    images = torch.randn(2 if tiny else 32, 3, config.image_size, config.image_size)
    return transformers.ViTForImageClassification(config), images


def gpt2_dropout(tiny: bool) -> Network:
    """GPT-2 with its default dropout. Masks differ between runs, so its errors only show results that are far off."""
    return gpt2(tiny, 0.1)


def _llama_config(tiny: bool, width: int, hidden: int, **more: Any) -> Any:
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, (64, 96, 4, 2) if tiny else (width, hidden, 32, 8), strict=True))
    return transformers.LlamaConfig(use_cache=False, **sizes, **more)


def llama_block(tiny: bool) -> Network:
    """One layer of the size of Llama 3 8B's, between a small embedding and the last norm."""
    config = _llama_config(tiny, 4096, 14336, num_hidden_layers=1, vocab_size=1024)
    return transformers.LlamaModel(config), torch.randint(config.vocab_size, (2, 12) if tiny else (2, 2048))


def llama_layers(tiny: bool) -> Network:
    """Four layers of the size of Llama 3.2 1B's, with its whole vocabulary."""
    layers, words = (1, 99) if tiny else (4, 128256)
    config = _llama_config(tiny, 2048, 8192, num_hidden_layers=layers, vocab_size=words, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config), torch.randint(words, (2, 12) if tiny else (2, 4096))


def llama_token(tiny: bool, batch: int = 1) -> Network:
    """A model of the size of Llama 3.2 1B, and the next token of each sequence."""
    layers, words = (2, 99) if tiny else (16, 128256)
    config = _llama_config(tiny, 2048, 8192, num_hidden_layers=layers, vocab_size=words, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config), torch.randint(words, (batch, 1))


def llama_32_tokens(tiny: bool) -> Network:
    return llama_token(tiny, 32)


class Decoder:
    """A language model with a static cache of random keys and values, which is full but for a few slots."""

    def __init__(self, model: Any, batch: int, tiny: bool) -> None:
        config, slots = model.config, 16 if tiny else 1024
        self._model, self._cache = model, transformers.StaticCache(config, max_cache_len=slots)
        shape = (2, batch, config.num_key_value_heads, slots - _FREE_SLOTS + 1, config.head_dim)
        generator = torch.Generator(model.device).manual_seed(0)
        for layer in range(config.num_hidden_layers):
            drawn = torch.randn(shape, generator=generator, device=model.device, dtype=torch.bfloat16)
            self._cache.update(*drawn.to(model.dtype), layer)

    def rewind(self) -> None:
        """Forgets the last token, in one small kernel. So every step does the same, also as a CUDA graph."""
        torch._foreach_sub_([layer.cumulative_length for layer in self._cache.layers], 1)

    def logits(self, tokens: Any) -> Any:
        return self._model(tokens, past_key_values=self._cache, use_cache=True).logits


NETWORKS: dict[str, Callable[[bool], Network]] = {f.__name__: f for f in (gpt2, bert, resnet50, vit_b, llama_block)}
TRAINING_NETWORKS: dict[str, Callable[[bool], Network]] = {f.__name__: f for f in (gpt2_dropout, llama_layers)}
DECODING_NETWORKS: dict[str, Callable[[bool], Network]] = {f.__name__: f for f in (llama_token, llama_32_tokens)}

_TIMM_BATCH = 64


def timm_network(name: str, tiny: bool) -> Network:
    """Any model of timm, on planar images of its own size.

    timm starts many residual branches at a scale of zero or near it, where a wrong kernel in one would not show. So
    those scales are drawn again, and so is a classifier of zeros.
    """
    import timm

    model = timm.create_model(name)
    for key, scales in model.named_parameters():
        if scales.ndim == 1 and not key.endswith("bias") and scales.abs().max() < 1e-3:
            torch.nn.init.uniform_(scales, 0.1, 0.3)
        elif scales.ndim == 2 and not scales.any():
            torch.nn.init.normal_(scales, std=0.02)
    return model, torch.randn(1 if tiny else _TIMM_BATCH, *model.pretrained_cfg["input_size"])


def objective(model: Any, trains: bool) -> Callable[[Any], Any]:
    """The model's first output; or for training, the cross-entropy of that against fixed labels."""

    def infer(x: Any) -> Any:
        found = model(x)
        return found if isinstance(found, torch.Tensor) else found[0]

    def loss(x: Any) -> Any:
        rows = infer(x).flatten(0, -2)
        return torch.nn.functional.cross_entropy(rows.float(), torch.arange(len(rows), device=x.device) % rows.shape[1])

    return loss if trains else infer
