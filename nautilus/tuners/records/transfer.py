"""Carrying a winner's choices over to another space: a new size, a similar kernel, or another GPU."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from nautilus.tuners.space import Candidate, Hole, SearchSpace, Sketch

Values = Mapping[str, int | str]

_KIN = 0.5  # the least likeness of two sketches whose choices serve one another
_TENSOR_CORES = ("wgmma", "mma")  # sketches that shape a product alike, on different GPUs
_REPAIRS = 3  # steps


def _roles(holes: Iterable[str]) -> dict[tuple[str, int], str]:
    """A hole is called after a stage, and then after what it decides: the rows of `C.rows` are those of `Y.rows`."""
    seen, roles = Counter[str](), {}
    for name in holes:
        role = name.rpartition(".")[2]
        roles[role, seen[role]] = name
        seen[role] += 1
    return roles


def likeness(name: str, values: Values, sketch: Sketch) -> float:
    """From 0 to 1: how far a candidate of the sketch `name`, in some other space, answers this sketch's questions."""
    (instruction, _, fusion), (own_instruction, _, own_fusion) = name.partition("+"), sketch.name.partition("+")
    if fusion != own_fusion or (instruction != own_instruction and {instruction, own_instruction} != {*_TENSOR_CORES}):
        return 0.0
    theirs, ours = _roles(values).keys(), _roles(hole.name for hole in sketch.holes).keys()
    shared = 2 * len(theirs & ours) / (len(theirs) + len(ours)) if theirs or ours else 1.0
    return shared * (1 if name == sketch.name else 0.9)


def kindred_sketch(name: str, values: Values, sketches: Sequence[Sketch]) -> Sketch | None:
    """Its namesake, or else the one for the other kind of tensor core."""
    alike = [sketch for sketch in sketches if likeness(name, values, sketch) >= _KIN]
    return max(alike, key=lambda sketch: sketch.name == name, default=None)


def carried(values: Values, sketch: Sketch, space: SearchSpace) -> Candidate | None:
    """The feasible candidate of this sketch that keeps most of these choices, if one is near."""
    theirs, names = _roles(values), [hole.name for hole in sketch.holes]
    wanted = {name: values[theirs[role]] for role, name in _roles(names).items() if role in theirs}
    wanted |= {name: values[name] for name in names if name in values}
    chosen = {hole.name: _nearest(hole, wanted[hole.name]) for hole in sketch.holes if hole.name in wanted}
    candidate = space.candidate(sketch.name, chosen)

    def badness(candidate: Candidate) -> tuple[float, float]:
        return sum(1 + violation.excess for violation in space.violations(candidate)), space.estimate(candidate)

    for _ in range(_REPAIRS):  # as when another GPU has less shared memory
        if not space.violations(candidate):
            break
        better = min([candidate, *space.neighbours(candidate)], key=badness)
        if better == candidate:
            break
        candidate = better
    return None if space.violations(candidate) else candidate


def _nearest(hole: Hole, wanted: int | str) -> int | str:
    numbers = [choice for choice in hole.choices if isinstance(choice, int)]
    if not numbers or not isinstance(wanted, int):
        return wanted
    return min(numbers, key=lambda number: abs(math.log(1 + abs(number)) - math.log(1 + abs(wanted))))
