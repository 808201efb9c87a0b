"""Variants of attention that no library has, forward and backward, against FlexAttention."""

# ruff: noqa: RUF001

import math
from typing import Any

import torch
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

from frontier_rows.attention import ROUNDED_WEIGHTS, block_mask, by_flex, by_formula, causal
from frontier_rows.case import Case, Function, Row, inductor, randn


def _case(kernel: str, arguments: list[Any], plain: Function, flex: Function, gradients: int, **given: int) -> Case:
    rivals = {"FlexAttention": inductor(flex)}
    return Case("attention_variants.nau", kernel, arguments, plain, rivals, given, gradients, tolerance=ROUNDED_WEIGHTS)


def learned_bias(b: int, h: int, s: int, d: int) -> Case:
    def through(attention: Function) -> Function:
        return lambda q, k, v, bias: attention(q, k, v, lambda score, _b, h, i, j: score + bias[h, i, j])

    arguments = [*(randn(b, h, s, d) for _ in range(3)), randn(h, s, s)]
    return _case("bias_attention", arguments, through(by_formula), through(flex_attention), 4)


def alibi_prefix(b: int, h: int, s: int, d: int, prefix: int) -> Case:
    slopes = torch.exp2(-8 * torch.arange(1, h + 1) / h)

    def sloped(score: Any, _b: Any, h: Any, i: Any, j: Any) -> Any:
        return score - slopes[h] * (i - j).abs()

    def seen(_b: Any, _h: Any, i: Any, j: Any) -> Any:
        return (j <= i) | (j < prefix)

    def plain(q: Any, k: Any, v: Any, _: Any) -> Any:
        return by_formula(q, k, v, sloped, seen)

    arguments = [*(randn(b, h, s, d) for _ in range(3)), slopes]
    return _case("alibi_attention", arguments, plain, by_flex(arguments[0], sloped, seen), 3, prefix=prefix)


def sigmoid(b: int, h: int, s: int, d: int) -> Case:
    arguments, shift = [randn(b, h, s, d) for _ in range(3)], math.log(s)
    tiles = block_mask(causal, arguments[0])

    def plain(q: Any, k: Any, v: Any) -> Any:
        return by_formula(q, k, v, mask=causal, weigh=lambda scores: (scores - shift).sigmoid())

    def logarithm(score: Any, _b: Any, _h: Any, _i: Any, _j: Any) -> Any:
        return -torch.log1p(torch.exp(shift - score))

    def flex(q: Any, k: Any, v: Any) -> Any:
        """FlexAttention always takes a softmax. So it gets the sigmoid's logarithm, and its division is undone."""
        normalized, extras = flex_attention(q, k, v, logarithm, tiles, return_aux=AuxRequest(lse=True))
        return (normalized * extras.lse.exp()[..., None]).to(q.dtype)

    return _case("sigmoid_attention", arguments, plain, flex, 3)


ROWS = (
    Row(
        "train_learned_bias",
        "8 × 16 × 2,048 × 64, with the bias's gradient",
        learned_bias,
        (8, 16, 2048, 64),
        (2, 2, 24, 16),
    ),
    Row(
        "train_alibi_prefix_d256",
        "4 × 8 × 4,096 × 256; a prefix of 1,000",
        alibi_prefix,
        (4, 8, 4096, 256, 1000),
        (1, 2, 24, 16, 7),
    ),
    Row("train_sigmoid_d32", "Causal; 8 × 32 × 2,048 × 32", sigmoid, (8, 32, 2048, 32), (1, 2, 24, 16)),
)
