"""Lets the workspaces of a module share memory wherever their lifetimes do not overlap."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from nautilus.codegen.lifetimes import Lifetime, Uses, lifetimes
from nautilus.codegen.module import Argument, Launch, LaunchLoop, Module, Scalar, Step, Workspace
from nautilus.lang.arith.simplify import evaluate, simplify
from nautilus.lang.ir.expr import Expr, maximum
from nautilus.schedule.problem import UNKNOWN_EXTENT


@dataclass
class _Allocation:
    """Memory that serves one workspace after another. It has the name of the first."""

    name: str
    bytes: Expr
    busy_until: int


def share_workspaces(module: Module, apart: Collection[str] = ()) -> Module:
    """The module with as few workspaces as its lifetimes allow, each as large as the largest tensor that it holds.

    Those that are to stay `apart` keep memory of their own.
    """
    alive = lifetimes(_uses(module.steps))
    used = [space for space in module.workspaces if space.name in alive and space.name not in apart]
    allocations: list[_Allocation] = []
    names = {}
    for space in sorted(used, key=lambda space: alive[space.name].first):
        names[space.name] = _allocate(space, alive[space.name], allocations).name
    workspaces = tuple(Workspace(allocation.name, allocation.bytes) for allocation in allocations)
    workspaces += tuple(space for space in module.workspaces if space.name in alive and space.name in apart)
    return replace(
        module, steps=tuple(with_tensors_renamed(step, names) for step in module.steps), workspaces=workspaces
    )


def _uses(steps: Iterable[Step]) -> Uses:
    return [_uses(step.body) if isinstance(step, LaunchLoop) and not step.carries else step.tensors for step in steps]


def _allocate(space: Workspace, lifetime: Lifetime, allocations: list[_Allocation]) -> _Allocation:
    """Takes the free allocation that has to grow least, and of those the smallest; or else a new one."""
    free = [allocation for allocation in allocations if allocation.busy_until < lifetime.first]
    if not free:
        allocations.append(_Allocation(space.name, space.bytes, lifetime.last))
        return allocations[-1]
    needed = _typical(space.bytes)
    best = min(free, key=lambda other: (max(needed - _typical(other.bytes), 0), _typical(other.bytes)))
    if best.bytes is not space.bytes:
        best.bytes = simplify(maximum(best.bytes, space.bytes))
    best.busy_until = lifetime.last
    return best


def _typical(size: Expr) -> int:
    """A number by which to compare sizes that may be dynamic. It only guides the choice."""
    return evaluate(size, dict.fromkeys(size.free, UNKNOWN_EXTENT))


def with_tensors_renamed(step: Step, names: Mapping[str, str]) -> Step:
    """A launch or a loop that is given other tensors."""

    def moved(argument: Argument) -> Argument:
        if isinstance(argument, Scalar):
            return argument
        return replace(argument, tensor=names.get(argument.tensor, argument.tensor))

    if isinstance(step, Launch):
        return replace(step, arguments=tuple(map(moved, step.arguments)))
    return replace(step, body=tuple(with_tensors_renamed(inner, names) for inner in step.body))
