"""Recurrences: state-space models, time stepping, solvers and dynamic programming.

Each definition takes one step at a time for the whole batch, so that checking every element takes about a second.
"""

# ruff: noqa: RUF001

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from turns import enlist_triton

from frontier_rows.attention import ROUNDED_WEIGHTS
from frontier_rows.case import Case, Function, Row, inductor, randn

_FILE = "recurrences.nau"
_ROUNDED_STATE = 2**-8  # each step of an LSTM reads the output of the last in f16, which its definition does not round
_CUSPARSE_ALIGNMENT = 128


def _scan(step: Callable[..., tuple[Any, Any]], *sequences: Any) -> Any:
    """Steps along axis 1 from a state of 0. A step gives the next state and a result."""
    state, results = 0, []
    for values in zip(*(x.unbind(1) for x in sequences), strict=True):
        state, result = step(state, *values)
        results.append(result)
    return torch.stack(results, 1)


def _repeated(step: Callable[[Any, int], Any], count: int) -> Function:
    def run(state: Any) -> Any:
        for at in range(count):
            state = step(state, at)
        return state

    return run


def _fla(module: str, function: str, **options: Any) -> Function:
    """An operator of flash-linear-attention, from the package fla-core."""

    def call(*arguments: Any) -> Any:
        enlist_triton()
        return getattr(importlib.import_module(f"fla.ops.{module}"), function)(*arguments, **options)[0]

    return call


def _log_decays(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return (F.logsigmoid(torch.randn(shape)) / 8).to(dtype)


def gated_scan(*shape: int) -> Case:
    def step(state: Any, x: Any, g: Any) -> tuple[Any, Any]:
        state = g.exp() * state + x
        return state, state

    rivals = {"fla chunks": _fla("hgrn", "chunk_hgrn"), "fla steps": _fla("hgrn", "fused_recurrent_hgrn")}
    return Case(_FILE, "gated_scan", [randn(*shape), _log_decays(*shape)], partial(_scan, step), rivals)


def selective_scan(b: int, t: int, d: int, n: int) -> Case:
    def plain(u: Any, delta: Any, a: Any, into: Any, out: Any) -> Any:
        def step(state: Any, u: Any, delta: Any, into: Any, out: Any) -> tuple[Any, Any]:
            state = (delta[..., None] * a).exp() * state + (delta * u)[..., None] * into[:, None]
            return state, (state * out[:, None]).sum(-1)

        return _scan(step, u, delta, into, out)

    arguments = [randn(b, t, d), -_log_decays(b, t, d), -torch.rand(d, n), randn(b, t, n), randn(b, t, n)]
    return Case(_FILE, "selective_scan", arguments, plain, {})


def _attention_step(state: Any, q: Any, k: Any, v: Any, g: Any, beta: Any = None) -> tuple[Any, Any]:
    """A step of linear attention, with a decay for each head or each channel. With `beta`, it is the delta rule."""
    state = g.exp().reshape(*q.shape[:2], -1, 1) * state
    if beta is not None:
        v = beta[..., None] * (v - (k[..., None] * state).sum(2))
    state = torch.addcmul(state, k[..., None], v[:, :, None])
    return state, (q[:, :, None] @ state)[:, :, 0]


def _masked_attention(*arguments: Any) -> Any:
    """Decayed attention with its steps summed out, one sequence at a time, so that its gradient fits in memory."""

    def one_sequence(q: Any, k: Any, v: Any, g: Any) -> Any:
        total = g.double().cumsum(0).T
        decays = (total[:, :, None] - total[:, None]).to(q.dtype).exp().tril()
        return torch.einsum("hij,jhe->ihe", torch.einsum("ihd,jhd->hij", q, k) * decays, v)

    return torch.stack([checkpoint(one_sequence, *x, use_reentrant=False) for x in zip(*arguments, strict=True)])


def _linear_attention(
    kernel: str, shape: tuple[int, ...], gates: list[Any], rivals: Mapping[str, Function], gradients: int = 0
) -> Case:
    arguments = [randn(*shape), F.normalize(randn(*shape), dim=-1), randn(*shape), *gates]
    plain = _masked_attention if gradients else partial(_scan, _attention_step)
    return Case(_FILE, kernel, arguments, plain, rivals, gradients=gradients, tolerance=ROUNDED_WEIGHTS)


def decayed_attention(*shape: int) -> Case:
    rivals = {
        "fla chunks": _fla("simple_gla", "chunk_simple_gla", scale=1.0),
        "fla fused": _fla("simple_gla", "fused_chunk_simple_gla", scale=1.0),
    }
    return _linear_attention("decayed_attention", shape, [_log_decays(*shape[:3], dtype=torch.float32)], rivals)


def train_decayed_attention(*shape: int) -> Case:
    """It has no peer, because fla refuses this gradient under Triton 3.6."""
    return _linear_attention("decayed_attention", shape, [_log_decays(*shape[:3], dtype=torch.float32)], {}, 3)


def gated_linear_attention(*shape: int) -> Case:
    rivals = {"fla chunks": _fla("gla", "chunk_gla", scale=1.0)}
    return _linear_attention("gated_linear_attention", shape, [_log_decays(*shape)], rivals)


def delta_rule(*shape: int) -> Case:
    gates = [_log_decays(*shape[:3], dtype=torch.float32), torch.rand(shape[:3]).bfloat16()]
    rivals = {"fla chunks": _fla("gated_delta_rule", "chunk_gated_delta_rule", scale=1.0)}
    return _linear_attention("delta_rule", shape, gates, rivals)


def lstm(t: int, b: int, n: int) -> Case:
    def plain(x: Any, w: Any, r: Any) -> Any:
        hidden = cell = torch.zeros_like(x[0])
        outputs = []
        for gates in F.linear(x, w.flatten(0, 1)):
            enter, forget, new, leave = (gates + F.linear(hidden, r.flatten(0, 1))).chunk(4, -1)
            cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
            hidden = leave.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs)

    w, r = randn(2, 4, n, n, dtype=torch.float16) / n**0.5
    layer = torch.nn.LSTM(n, n, bias=False, dtype=torch.float16).requires_grad_(False)
    layer.load_state_dict({"weight_ih_l0": w.flatten(0, 1), "weight_hh_l0": r.flatten(0, 1)})
    layer.flatten_parameters()
    arguments = [randn(t, b, n, dtype=torch.float16), w.clone(), r.clone()]
    return Case(_FILE, "lstm", arguments, plain, {"cuDNN": lambda x, *_: layer(x)[0]}, tolerance=_ROUNDED_STATE)


def heat(n: int, steps: int) -> Case:
    def step(u: Any) -> Any:
        wide = F.pad(u[None], (1,) * 4, "replicate")[0]
        return 0.2 * (u + wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:])

    compiled = inductor(step)
    rivals = {"Inductor": _repeated(lambda u, _: compiled(u), steps)}
    return Case(_FILE, "heat", [torch.randn(n, n)], _repeated(lambda u, _: step(u), steps), rivals, {"steps": steps})


def tridiagonal(b: int, n: int) -> Case:
    def plain(*arguments: Any) -> Any:
        """Gaussian elimination, which changes only the diagonal and the right side."""
        low, mid, high, x = (each.T.clone(memory_format=torch.contiguous_format) for each in arguments)
        for i in range(1, n):
            factor = low[i] / mid[i - 1]
            mid[i] -= factor * high[i - 1]
            x[i] -= factor * x[i - 1]
        x[-1] /= mid[-1]
        for i in reversed(range(n - 1)):
            x[i] = (x[i] - high[i] * x[i + 1]) / mid[i]
        return x.T

    def library(low: Any, mid: Any, high: Any, rhs: Any) -> Any:
        import cupy
        from cupy_backends.cuda.libs import cusparse

        x = rhs.clone()
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            call = cupy.cuda.device.get_cusparse_handle(), n, *(each.data_ptr() for each in (low, mid, high, x)), b, n
            size = cusparse.sgtsv2StridedBatch_bufferSizeExt(*call) + _CUSPARSE_ALIGNMENT
            workspace = torch.empty(size, dtype=torch.int8, device=x.device)
            cusparse.sgtsv2StridedBatch(*call, workspace.data_ptr())
        return x

    low, high = F.pad(torch.rand(b, n - 1), (1, 0)), F.pad(torch.rand(b, n - 1), (0, 1))
    arguments = [low, 2 + torch.rand(b, n), high, torch.randn(b, n)]
    return Case(_FILE, "tridiagonal", arguments, plain, {"cuSPARSE": library}, uncaptured=("cuSPARSE",))


def time_warp(b: int, m: int, n: int) -> Case:
    def plain(x: Any, y: Any) -> Any:
        """Keeps the last two antidiagonals of the table. Row i is at place i + 1, after a border."""
        older, old = x.new_full((2, b, m + 1), torch.inf)
        older[:, 0] = 0
        for diagonal in range(m + n - 1):
            lo, hi = max(0, diagonal - n + 1), min(m, diagonal + 1)
            costs = (x[:, lo:hi] - y[:, diagonal - hi + 1 : diagonal - lo + 1].flip(1)).abs()
            best = older[:, lo:hi].minimum(old[:, lo:hi]).minimum(old[:, lo + 1 : hi + 1])
            older, old = old, F.pad(costs + best, (lo + 1, m - hi), value=torch.inf)
        return old[:, m]

    return Case(_FILE, "time_warp", [torch.randn(b, m), torch.randn(b, n)], plain, {})


def shortest_paths(n: int) -> Case:
    def relaxed(paths: Any, column: Any, row: Any) -> Any:
        return paths.minimum(column + row)

    def through(step: Function) -> Function:
        return _repeated(lambda paths, k: step(paths, paths[:, k, None], paths[k]), n)

    return Case(_FILE, "shortest_paths", [torch.rand(n, n)], through(relaxed), {"Inductor": through(inductor(relaxed))})


def cholesky(b: int, n: int) -> Case:
    def plain(a: Any) -> Any:
        return torch.linalg.cholesky_ex(a).L

    root = torch.randn(b, n, n)
    arguments = [root @ root.mT + 4 * torch.eye(n)]
    return Case(_FILE, "cholesky", arguments, plain, {"cuSOLVER": plain}, uncaptured=("cuSOLVER",))


_HEADS, _TINY_HEADS = (8, 4096, 32, 128), (2, 19, 2, 8)
ROWS = (
    Row("gated_scan", "8 × 8,192 steps × 2,048", gated_scan, (8, 8192, 2048), (2, 19, 5), 3.5),
    Row(
        "selective_scan",
        "8 × 4,096 steps × 2,048; 16 states",
        selective_scan,
        (8, 4096, 2048, 16),
        (2, 19, 5, 3),
        most_seconds=700e-6,
    ),
    Row("decayed_attention", "8 × 4,096 steps × 32 heads × 128", decayed_attention, _HEADS, _TINY_HEADS, 1.8),
    Row(
        "train_decayed_attention",
        "8 × 4,096 steps × 32 heads × 128",
        train_decayed_attention,
        _HEADS,
        _TINY_HEADS,
        most_seconds=2200e-6,
    ),
    Row("gated_linear_attention", "8 × 4,096 steps × 32 heads × 128", gated_linear_attention, _HEADS, _TINY_HEADS, 1.5),
    Row("delta_rule", "8 × 4,096 steps × 32 heads × 128", delta_rule, _HEADS, _TINY_HEADS, 0.45),
    Row("lstm", "512 steps × 64 × 256", lstm, (512, 64, 256), (5, 3, 8), 1.5),
    Row("heat", "4,096², 200 steps", heat, (4096, 200), (11, 5), 4.5),
    Row("tridiagonal", "65,536 systems of 512", tridiagonal, (65536, 512), (3, 19), 3),
    Row("time_warp", "8,192 pairs of 512", time_warp, (8192, 512, 512), (3, 7, 10), most_seconds=1200e-6),
    Row("shortest_paths", "1,024 nodes", shortest_paths, (1024,), (9,), 1.5),
    Row("cholesky", "65,536 matrices of 32 × 32", cholesky, (65536, 32), (3, 7), 3),
)
