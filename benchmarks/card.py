"""Runs PyTorch code on the card in turns, as a CUDA graph, or under the profiler.

Without a card the same steps run on the host, where Nautilus uses its emulator and the times mean nothing.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from accuracy import poison
from turns import enlist_inductor, turn
from workers import time_limit

#: Runs something once, and gives the tensors that it made.
Step = Callable[[], list[Any]]

_TURN_SECONDS = 30  # a longer turn is taken for a kernel that hangs, which would hold up every process


def card_name() -> str:
    return str(torch.cuda.get_device_name()) if torch.cuda.is_available() else "the emulator"


@cache
def ready_device() -> str:
    """Readies the card, if there is one. Its libraries take seconds to load, for which no other process should wait."""
    if not torch.cuda.is_available():
        return "cpu"
    enlist_inductor()
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        x = torch.ones((8, 8, 8, 8), dtype=dtype, device="cuda")
        torch.nn.functional.conv2d(x @ x, x).softmax(-1).sum().item()
    return "cuda"


@contextmanager
def on_card(seconds: float = _TURN_SECONDS) -> Iterator[None]:
    """Takes a turn of at most so many seconds, and leaves the card idle and its memory free for the next process."""
    with time_limit(math.inf), turn(), time_limit(seconds):
        yield
        release_memory()


def release_memory() -> None:
    """Waits for the card, and gives back the memory that no tensor uses."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def side_stream() -> AbstractContextManager[object]:
    """Leaves the default stream, from which no graph can be captured. Autograd remembers where it first ran."""
    return torch.cuda.stream(torch.cuda.Stream()) if torch.cuda.is_available() else nullcontext()


def captured(step: Step) -> tuple[Callable[[], object], list[Any]]:
    """Captures a step as a CUDA graph, and replays it once. Gives the replay, and the results that it writes."""
    if not torch.cuda.is_available():
        return step, step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        results = step()
    poison(results)
    graph.replay()
    return graph.replay, results


def wall_seconds(call: Callable[[], object]) -> float:
    """The time from an idle card until a call's work is done."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def peak_bytes(call: Callable[[], object]) -> int:
    """The most memory that a call holds at once on the card: its results and temporaries, but not its inputs."""
    if not torch.cuda.is_available():
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return int(torch.cuda.max_memory_allocated() - before)


class Charge(NamedTuple):
    """What one kernel, copy or fill adds to the time of a call."""

    name: str
    seconds: float  # from its start, or from the end of those before it if that is later, to its own end
    idle_seconds: float  # before that


def charged(spans: Iterable[tuple[str, float, float]]) -> list[Charge]:
    """Shares out the time among launches, each with its name, start and end. One that starts early only waits."""
    charges, busy_until = list[Charge](), None
    for name, start, end in sorted(spans, key=lambda span: span[2]):
        before = start if busy_until is None else busy_until
        charges.append(Charge(name, end - max(start, before), max(start - before, 0)))
        busy_until = end
    return charges


def launch_seconds(call: Callable[[], object]) -> list[Charge]:
    """Profiles one call, and gives its launches in order."""
    if not torch.cuda.is_available():
        return []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return charged((event.name, event.time_range.start / 1e6, event.time_range.end / 1e6) for event in events)


def kernel_seconds(call: Callable[[], object]) -> dict[str, float]:
    """The card's time in each kernel, copy and fill of one call, in the order of their first launch."""
    times = defaultdict[str, float](float)
    for name, seconds, _ in launch_seconds(call):
        times[name] += seconds
    return dict(times)


def slowest_kernels(times: Mapping[str, float], count: int) -> list[str]:
    """A line for each of the slowest kernels of a profile."""
    ranked = sorted(times.items(), key=lambda item: -item[1])
    return [f"{seconds * 1e6:12.1f} us  {name[:100]}" for name, seconds in ranked[:count]]
