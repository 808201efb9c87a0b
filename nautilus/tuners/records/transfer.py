"""Carries a winner's choices over to another space: a new size, a similar kernel, or another GPU."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from nautilus.instructions import UNITS
from nautilus.tuners.protocol import Candidate, Hole, Sketch
from nautilus.tuners.records.format import Key, Record, read_others
from nautilus.tuners.space import SearchSpace

Values = Mapping[str, int | str]

_LEAST_LIKENESS = 0.5  # the least likeness of two sketches whose choices serve one another
# Sketches that tile a matmul alike, on different GPUs.
_TENSOR_CORES = {name for name, unit in UNITS.items() if unit.is_tensor_core}
_OTHER_INSTRUCTION = 0.9  # scales the likeness, so that the sketch of the same name goes first
_FEASIBILITY_STEPS = 3  # further away, a candidate keeps too little of the record
_NEAREST = 3  # records that are tried
_INSTANT = 1e-6  # seconds, added to times so that a record of 0 has a logarithm

# In the distance between two workloads, other stages, other types and another target count 1 each.
_LAYOUT_WEIGHT = 0.5  # another order of axes changes copies, but seldom tiles
_TIME_WEIGHT = 0.5  # for each factor of e between their times
_HOLES_WEIGHT = 4  # if they share no hole: more than all the rest, for then no choice carries over


def candidates_of(records: list[Record], space: SearchSpace) -> dict[Candidate, Record]:
    """Carries the choices of the first few records over to this space, and gives those that are feasible."""
    sketches = {sketch.name: sketch for sketch in space.sketches} if records else {}
    usable = [record for record in records if record.sketch in sketches][:_NEAREST]
    return _carried([(record, sketches[record.sketch]) for record in usable], space)


def similar_candidates(key: Key, space: SearchSpace) -> dict[Candidate, Record]:
    """Carries over the nearest measured records of other kernels, types and targets, for a search to try."""
    sketches, seconds = space.sketches, space.estimate(space.default)
    measured = (record for record in read_others(key) if record.measured)
    pairs = [(x, sketch) for x in measured if (sketch := similar_sketch(x.sketch, x.values, sketches))]
    pairs.sort(key=lambda pair: _distance(key, seconds, *pair))
    return _carried(pairs[:_NEAREST], space)


def _distance(key: Key, seconds: float, record: Record, sketch: Sketch) -> float:
    """How unlike the workload of a record is to that of a key, whose default is estimated to take `seconds`."""
    other = record.key
    differences = (
        (other.outline != key.outline, 1.0),
        ({*other.types.values()} != {*key.types.values()}, 1.0),
        (other.target != key.target, 1.0),
        ([*other.layout.values()] != [*key.layout.values()], _LAYOUT_WEIGHT),
    )
    apart = sum(weight for differs, weight in differences if differs)
    # Sizes of different kernels do not compare, but their times do.
    scale = _TIME_WEIGHT * abs(math.log((record.seconds + _INSTANT) / (seconds + _INSTANT)))
    return apart + scale + _HOLES_WEIGHT * (1 - likeness(record.sketch, record.values, sketch))


def _carried(pairs: list[tuple[Record, Sketch]], space: SearchSpace) -> dict[Candidate, Record]:
    """Carries each record's choices over to its sketch, and maps the feasible results to their records."""
    found: dict[Candidate, Record] = {}
    for record, sketch in pairs:
        if candidate := carried(record.values, sketch, space):
            found.setdefault(candidate, record)
    return found


def _roles(holes: Iterable[str]) -> dict[tuple[str, int], str]:
    """Keys the holes by what they decide, without the stage's name: `C.rows` plays the role of `Y.rows`."""
    seen, roles = Counter[str](), {}
    for name in holes:
        role = name.rpartition(".")[2]
        roles[role, seen[role]] = name
        seen[role] += 1
    return roles


def likeness(name: str, values: Values, sketch: Sketch) -> float:
    """Scores from 0 to 1 how well a candidate of another space fits a sketch, by the holes that they share.

    `name` and `values` are that candidate's sketch and choices.
    """
    (instruction, _, fusion), (own_instruction, _, own_fusion) = name.partition("+"), sketch.name.partition("+")
    if fusion != own_fusion or not (instruction == own_instruction or {instruction, own_instruction} <= _TENSOR_CORES):
        return 0.0
    theirs, ours = _roles(values).keys(), _roles(hole.name for hole in sketch.holes).keys()
    shared = 2 * len(theirs & ours) / (len(theirs) + len(ours)) if theirs or ours else 1.0
    return shared * (1 if name == sketch.name else _OTHER_INSTRUCTION)


def similar_sketch(name: str, values: Values, sketches: Sequence[Sketch]) -> Sketch | None:
    """Finds the sketch that a candidate of another space fits: that of its name, or one for other tensor cores."""
    alike = [sketch for sketch in sketches if likeness(name, values, sketch) >= _LEAST_LIKENESS]
    return max(alike, key=lambda sketch: sketch.name == name, default=None)


def carried(values: Values, sketch: Sketch, space: SearchSpace) -> Candidate | None:
    """Finds the feasible candidate of this sketch that keeps most of these choices, if one is near."""
    theirs, names = _roles(values), [hole.name for hole in sketch.holes]
    wanted = {name: values[theirs[role]] for role, name in _roles(names).items() if role in theirs}
    wanted |= {name: values[name] for name in names if name in values}
    chosen = {hole.name: _nearest(hole, wanted[hole.name]) for hole in sketch.holes if hole.name in wanted}
    candidate = space.candidate(sketch.name, chosen)

    def badness(candidate: Candidate) -> tuple[float, float]:
        return sum(1 + violation.excess for violation in space.violations(candidate)), space.estimate(candidate)

    for _ in range(_FEASIBILITY_STEPS):  # as when another GPU has less shared memory
        if not space.violations(candidate):
            break
        better = min([candidate, *space.neighbours(candidate)], key=badness)
        if better == candidate:
            break
        candidate = better
    return None if space.violations(candidate) else candidate


def _nearest(hole: Hole, wanted: int | str) -> int | str:
    """Returns the hole's choice that is nearest to a number by ratio. A word is returned as it is."""
    numbers = [choice for choice in hole.choices if isinstance(choice, int)]
    if not numbers or not isinstance(wanted, int):
        return wanted
    return min(numbers, key=lambda number: abs(math.log(1 + abs(number)) - math.log(1 + abs(wanted))))
