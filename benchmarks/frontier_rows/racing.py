"""Checks one row against its definition, and times it beside its peers."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import measure
import torch
from accuracy import TOLERANCES, largest_error, widened
from card import (
    Step,
    captured,
    kernel_seconds,
    on_card,
    peak_bytes,
    ready_device,
    release_memory,
    side_stream,
    wall_seconds,
)
from rows import EXAMPLES
from turns import turn
from workers import Result

import nautilus
from frontier_rows.case import Case, Function
from frontier_rows.catalog import ROWS

OURS = "Nautilus"
_TIMES_PEERS_ERROR = 2  # our error may exceed its tolerance if it is within so many times the most accurate peer's


def race(
    name: str,
    tiny: bool,
    peers: Sequence[str] | None,
    tuning_seconds: float,
    times_kernels: bool,
    target: str | None = None,
) -> Result:
    """Compiles, checks and times a row. `peers` names those to take, and None is all."""
    row, device = ROWS[name], ready_device()
    torch._dynamo.reset()
    torch.manual_seed(0)
    with side_stream():
        with torch.device(device):
            case = row.make(*row.tiny_sizes if tiny else row.sizes)
        kernel = nautilus.load(EXAMPLES / case.file, case.kernel, target=target).given(**case.given)
        rivals = {rival: call for rival, call in case.peers.items() if peers is None or rival in peers}
        steps, result = _compiled(case, {OURS: kernel.torch_op(), **rivals})
        if row.shows_floor:
            result["floor seconds"] = kernel.explain(*case.arguments).floor_seconds
        with on_card():
            result |= _measured(case, steps)
        if tuning_seconds and "wrong" not in result:
            with on_card(math.inf):
                _tune(steps[OURS], tuning_seconds)
                result |= {"untuned seconds": result["seconds"][OURS], **_measured(case, steps)}
        if times_kernels:
            with on_card():
                calls = {rival: x if rival in case.uncaptured else captured(x)[0] for rival, x in steps.items()}
                result["kernels"] = {rival: kernel_seconds(call) for rival, call in calls.items()}
    return result


def _step(case: Case, function: Function) -> Step:
    """Makes a step that gives a function's results, and then its gradients if the case has any.

    The gradient of the result is random, and the same in every type. That of a scalar loss is 1.
    """
    leaves = [x.detach().requires_grad_() for x in case.arguments[: case.gradients]]
    arguments, seeds = [*leaves, *case.arguments[case.gradients :]], list[Any]()

    def run() -> list[Any]:
        found = function(*arguments)
        results = [] if found is None else list(measure.several(found))
        if not leaves:
            return results
        if not seeds:
            generator = torch.Generator(results[0].device).manual_seed(1)
            for y in results:
                drawn = torch.randn(y.shape, generator=generator, device=y.device, dtype=torch.bfloat16)
                seeds.append(drawn.to(y.dtype) if y.ndim else torch.ones_like(y))
        return [*(y.detach() for y in results), *torch.autograd.grad(results, leaves, seeds)]

    return run


def _compiled(case: Case, functions: Mapping[str, Function]) -> tuple[dict[str, Step], Result]:
    """Runs each step once, which needs no turn. A peer that fails is left out, with the reason."""
    steps, seconds, skipped = dict[str, Step](), dict[str, float](), dict[str, str]()
    for rival, function in functions.items():
        step, start = _step(case, function), time.perf_counter() - turn.waited
        try:
            step()
        except Exception as error:
            if rival == OURS:
                raise
            skipped[rival] = "it is not installed" if isinstance(error, ModuleNotFoundError) else repr(error)
        else:
            steps[rival], seconds[rival] = step, time.perf_counter() - turn.waited - start
        release_memory()
    return steps, {"compile seconds": seconds, "skipped": skipped}


def _measured(case: Case, steps: Mapping[str, Step]) -> Result:
    """The peak of memory of each step, the error of its CUDA graph, and the graph's median time."""
    peaks = {rival: peak_bytes(step) for rival, step in steps.items()}
    wanted = case.compared(_step(replace(case, arguments=widened(case.arguments)), case.definition)())
    updated = [case.arguments[place] for place in case.updates]
    originals = [x.clone() for x in updated]
    calls, errors, limits = dict[str, Callable[[], object]](), dict[str, list[float]](), list[float]()
    for rival, step in steps.items():
        for x, original in zip(updated, originals, strict=True):
            x.copy_(original)
        calls[rival], results = (step, step()) if rival in case.uncaptured else captured(step)
        found = case.compared([*updated, *results])
        errors[rival] = [largest_error(x, want) for x, want in zip(found, wanted, strict=True)]
        if rival == OURS:
            limits = [TOLERANCES.get(x.dtype, 0) if case.tolerance is None else case.tolerance for x in found]
    if ready_device() == "cuda":
        times = [statistics.median(each) for each in measure.race(list(calls.values()))]
    else:
        times = [wall_seconds(call) for call in calls.values()]
    result: Result = {"seconds": dict(zip(calls, times, strict=True)), "peak bytes": peaks, "errors": errors}
    for place, limit in enumerate(limits):
        comparable = (each[place] for rival, each in errors.items() if rival not in (OURS, *case.unchecked))
        theirs = list(filter(math.isfinite, comparable))
        if errors[OURS][place] > max(limit, _TIMES_PEERS_ERROR * min(theirs, default=0)):
            result["wrong"] = f"an element of result {place} is off by {errors[OURS][place]:.2g}"
    return result


def _tune(step: Step, seconds: float) -> None:
    """Tunes each kernel that a step calls, on the very tensors of that call. They share the time equally."""
    calls: dict[nautilus.Kernel, tuple[list[Any], dict[str, Any]]] = {}
    call = nautilus.Kernel.__call__

    def noted(kernel: nautilus.Kernel, /, *arrays: Any, out: Any = None, **keywords: Any) -> Any:
        calls.setdefault(kernel, ([x.detach() for x in arrays], keywords))
        return call(kernel, *arrays, out=out, **keywords)

    with mock.patch.object(nautilus.Kernel, "__call__", noted):
        step()
    for kernel, (arrays, keywords) in calls.items():
        kernel.given(**keywords).tune(*arrays, seconds=seconds / len(calls))
    step()  # loads the winners, which a capture cannot
