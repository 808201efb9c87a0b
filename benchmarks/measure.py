"""Checking and timing one call beside its peer, on PyTorch tensors."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import peers
import torch
from accuracy import TOLERANCES, largest_error, poison
from card import on_card, ready_device
from inputs import random_inputs as random_inputs
from rows import Row
from turns import enlist_inductor, turn

_FLUSH_BYTES = 256 << 20  # several times any L2, which does not evict strictly by age
_HEAD_START = 20  # flushes queued first: the card takes longer over them than the host over queueing the first calls
_RACE_SECONDS = 0.4
_LONG_ROUND = 0.05  # seconds. The times of a longer round hardly vary
_HOST_CALLS = 100  # few enough that the driver's queue does not fill

torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


def fault(kernels: Mapping[str, Callable[..., Any]], row: Row, inputs: Sequence[Any]) -> str | None:
    """Compares with the peer in float64. Outputs start as NaN, or as -1, so an element that is not written shows."""
    ready_device()
    with on_card():
        errors = dict(_errors(kernels, row, inputs))
    return next((f"wrong result, {name}: an element is off by {error:.2g}" for name, error in errors.items()), None)


def _errors(kernels: Mapping[str, Callable[..., Any]], row: Row, inputs: Sequence[Any]) -> Iterator[tuple[str, float]]:
    wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        wanted = [x.double() for x in several(peers.formula(row.formula or row.kernel, dict(row.given))(*wide))]
    for name, ours in kernels.items():
        poison(out := several(ours(*inputs)))
        for got, want in zip(several(ours(*inputs, out=out)), wanted, strict=True):
            if (worst := largest_error(got, want)) > (row.tolerance or TOLERANCES.get(got.dtype, 0)):
                yield name, worst


def several(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)


def rivals(row: Row, inputs: Sequence[Any], autotune: bool) -> dict[str, Callable[..., Any]]:
    """Those that compile have done so."""
    torch._dynamo.reset()
    enlist_inductor()
    names = [name for name in row.peers if autotune or not name.endswith("max-autotune")]
    found = {name: peers.rival(name, row.formula or row.kernel, dict(row.given)) for name in names}
    for name, call in found.items():
        if name.startswith(("Inductor", "FlexAttention")) or row.kernel == "attention":
            call(*inputs)
    return found


@turn()
def race(calls: Sequence[Callable[[], object]]) -> list[list[float]]:
    """The seconds of each run of each call. They take turns, because a card's clock sinks as it warms."""
    for call in calls:  # cuDNN tunes at its first call
        call()
    warm_up = _rounds(calls, 3)
    one_round = sum(min(times) for times in warm_up)
    fewest = 5 if one_round > _LONG_ROUND else 20
    times = _rounds(calls, min(max(int(_RACE_SECONDS / one_round), fewest), 300))
    torch.cuda.empty_cache()
    return times


def _rounds(calls: Sequence[Callable[[], object]], count: int) -> list[list[float]]:
    flushed = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    events = [[[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)] for _ in calls]
    for _ in range(_HEAD_START):
        flushed.zero_()
    for index in range(count):
        for call, pairs in zip(calls, events, strict=True):
            start, end = pairs[index]
            flushed.zero_()  # the call is queued while this runs, so the host's time is hidden
            start.record()
            call()
            end.record()
    torch.cuda.synchronize()
    return [[start.elapsed_time(end) / 1e3 for start, end in pairs] for pairs in events]


def limit_seconds(row: Row, arrays: Sequence[Any]) -> float:
    """The roofline: the row's arrays at the rate of a copy, or its arithmetic at the peak."""
    return max((row.bytes or sum(x.nbytes for x in arrays)) / _copy_rate(), (row.flops or 0) / row.peak)


@cache
def _copy_rate() -> float:
    source, target = torch.ones((2, 1 << 30), dtype=torch.uint8, device="cuda")
    return float(2 * source.nbytes / min(_rounds([lambda: target.copy_(source)], 10)[0]))


def spread(times: Sequence[float]) -> float:
    """The interquartile range over the median."""
    low, middle, high = statistics.quantiles(times, n=4)
    return (high - low) / middle


def host_seconds(call: Callable[[], object]) -> float:
    """The median time until a call returns, with its result allocated and dropped."""
    times = []
    for _ in range(_HOST_CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(times)
