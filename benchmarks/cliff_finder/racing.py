"""Checks a program's result, and times it beside its peers under PyTorch's default settings.

Several processes share the card. They compile side by side, and all that runs on the card waits for its turn. Without a
card the same steps run on the host, where Nautilus uses its emulator and the times mean nothing.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from accuracy import largest_error, poison, widened
from card import kernel_seconds, on_card, ready_device
from turns import turn
from workers import Result

import nautilus
from cliff_finder.catalog import program_named
from cliff_finder.floor import ProgramFloor, floor_of
from cliff_finder.programs import Program, tensors_of
from nautilus.frontends.pytorch.backend import backend
from nautilus.frontends.pytorch.report import GraphReport
from nautilus.runtime.cache import cached_binary
from nautilus.runtime.gpu import target_at_hand
from nautilus.targets import DEFAULT_TARGET

# Our `largest_error` may be this large, or so many times eager's. A program may round after each of its layers.
_TOLERANCES = {"bf16": 2**-5, "tf32": 2**-7, "f32": 1e-4, "f64": 1e-11}
_TIMES_EAGERS_ERROR = 3

_RACE_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 0.05, 3, 25
_LONG_ROUND = 0.2  # seconds. A longer round is not repeated, for its times hardly vary
_MOST_HEAD_START = 5e-3  # seconds. A call that takes the host longer waits for the card, and no head start helps it
_FLUSH_BYTES = 256 << 20  # several times any L2, which does not evict strictly by age
_CYCLES_A_SECOND = 2e9  # about, of a card's clock

Function = Callable[..., Any]


def verify(name: str, peers: Sequence[str]) -> Result:
    """Compiles a program for Nautilus and its peers, which fills their caches, and compares our result with eager's."""
    program, device, reports = program_named(name), ready_device(), list[GraphReport]()
    floor = floor_of(program, target_at_hand() if device == "cuda" else DEFAULT_TARGET)
    with on_card():
        arguments = program.random_arguments(device)
    functions, result = _contestants(program, arguments, peers, reports)
    with on_card():
        errors = _errors(program, functions["nautilus"], arguments)
    fallbacks = [f"{x.operator}: {x.reason}" for report in reports for x in report.fallbacks]
    result |= {"floor": floor.seconds, "errors": errors, "fallbacks": fallbacks}
    if not errors["nautilus"] <= max(_tolerance(program, floor), _TIMES_EAGERS_ERROR * errors["eager"]):
        result["wrong"] = f"an element is off by {errors['nautilus']:.2g}, and eager's by {errors['eager']:.2g}"
    return result


def race(name: str, peers: Sequence[str], times_kernels: bool) -> Result:
    """Times a program that `verify` has compiled. Gives the median seconds of Nautilus and of each peer."""
    program, device = program_named(name), ready_device()
    with on_card():
        arguments = program.random_arguments(device)
    functions, _ = _contestants(program, arguments, peers, [])
    calls = {rival: partial(function, *arguments) for rival, function in functions.items()}
    with on_card():
        times = (_time_on_card if device == "cuda" else _time_on_host)(list(calls.values()))
        result: Result = {"seconds": dict(zip(calls, times, strict=True))}
        if times_kernels and device == "cuda":
            result["kernel seconds"] = kernel_seconds(calls["nautilus"])
    return result


def _first_in_turn(function: Function) -> Function:
    """Makes the first call of compiled code wait for a turn. The compiling before it needs none."""
    is_first = True

    def call(*arguments: Any) -> Any:
        nonlocal is_first
        if not is_first:
            return function(*arguments)
        is_first = False
        with on_card():
            return function(*arguments)

    return call


def _compiled(program: Program, compiler: Function) -> Function:
    def in_turn(module: Any, inputs: Any) -> Function:
        return _first_in_turn(compiler(module, inputs))

    function: Function = torch.compile(program.function(), backend=in_turn, fullgraph=True, dynamic=False)
    return function


def _kernel(text: str, arguments: list[Any]) -> Function:
    kernel = nautilus.parse(text)
    module = kernel._scheduled(*arguments, out=None)[1].module
    cached_binary(module.source, module.target)
    return _first_in_turn(kernel)


def _contestants(
    program: Program, arguments: list[Any], peers: Sequence[str], reports: list[GraphReport]
) -> tuple[dict[str, Function], Result]:
    """Compiles for Nautilus and the peers, and notes how long that took. If Inductor fails, it is left out."""
    torch._dynamo.reset()
    functions, seconds = dict[str, Function](), dict[str, float]()
    notes: Result = {"compile seconds": seconds}

    def first_call(rival: str, make: Callable[[], Function]) -> None:
        start = time.perf_counter() - turn.waited
        function = make()
        function(*arguments)
        functions[rival], seconds[rival] = function, time.perf_counter() - turn.waited - start

    if program.text:
        first_call("nautilus", partial(_kernel, program.text, arguments))
    else:
        first_call("nautilus", partial(_compiled, program, partial(backend, options={"report": reports.append})))
    if "inductor" in peers:
        try:
            first_call("inductor", partial(_compiled, program, torch._dynamo.lookup_backend("inductor")))
        except Exception as error:
            notes["inductor's failure"] = repr(error)
    if "eager" in peers:
        functions["eager"] = program.function()
    return functions, notes


def _tolerance(program: Program, floor: ProgramFloor) -> float:
    return _TOLERANCES["tf32" if floor.allows_tf32 else program.dtype]


def _errors(program: Program, ours: Function, arguments: list[Any]) -> dict[str, float]:
    """The largest error of Nautilus and of eager PyTorch, against eager PyTorch in a wider type."""
    poison(tensors_of(ours(*arguments)))  # the next call gets this memory
    eager = program.function()
    found = {"nautilus": tensors_of(ours(*arguments)), "eager": tensors_of(eager(*arguments))}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wanted = tensors_of(eager(*widened(arguments)))
    return {rival: max(map(largest_error, results, wanted)) for rival, results in found.items()}


def _time_on_host(calls: Sequence[Function]) -> list[float]:
    """The seconds that each call takes to return."""
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def _time_on_card(calls: Sequence[Function]) -> list[float]:
    """The median seconds of each call. They take turns, because a card's clock sinks as it warms."""
    flushed = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    for call in calls:  # libraries choose their kernels, and the allocator gets its memory
        call()
    torch.cuda.synchronize()
    head_starts = [min(2 * seconds + 1e-4, _MOST_HEAD_START) for seconds in _time_on_host(calls)]

    def one_round() -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in calls]
        for call, head_start, (start, end) in zip(calls, head_starts, events, strict=True):
            torch.cuda._sleep(int(head_start * _CYCLES_A_SECOND))  # so that the card never waits for the host
            flushed.zero_()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in events]

    first = one_round()
    if sum(first) > _LONG_ROUND:
        return first
    count = min(max(int(_RACE_SECONDS / sum(first)), _FEWEST_ROUNDS), _MOST_ROUNDS)
    return [statistics.median(times) for times in zip(*(one_round() for _ in range(count)), strict=True)]
