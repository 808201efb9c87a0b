"""The one list of rewrites from an algorithm's stages to those that a schedule plans."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import FALSE
from nautilus.schedule.placement import JointError, Placement, in_order
from nautilus.schedule.recurrences.forms import carries
from nautilus.schedule.rewrite.computation import Computation, Stages, size_ranges
from nautilus.schedule.rewrite.fast_math import approximate
from nautilus.schedule.rewrite.hoist import hoist
from nautilus.schedule.rewrite.online_reduce import roll
from nautilus.schedule.rewrite.polyphase import interleaved
from nautilus.schedule.rewrite.scan_scatter import as_scan, as_scatter
from nautilus.schedule.rewrite.segments import over_tiles, slots_read
from nautilus.schedule.rewrite.substitution import expanded
from nautilus.schedule.rewrite.sum_conditions import with_masked_total
from nautilus.schedule.rewrite.tables import Table
from nautilus.schedule.rewrite.unfused_products import round_extreme_terms


def computations(algorithm: Algorithm, placement: Placement) -> dict[str, Computation]:
    """Applies all rewrites. Returns the stages that are not inlined, each before its readers."""
    return dict(_computations(algorithm, placement, algorithm.spans))


@lru_cache(maxsize=64)
def _computations(algorithm: Algorithm, placement: Placement, spans: object) -> dict[str, Computation]:
    stages = _rolled_in_order(algorithm, placement)
    on_chip = placement.on_chip | {name for name, stage in stages.items() if stage.rolled_into}
    if not algorithm.is_fallback:
        stages = {
            name: hoist(
                with_masked_total(stage, on_chip, algorithm), on_chip, stages, algorithm, name in placement.tensorized
            )
            for name, stage in stages.items()
        }
    outputs = (x.name for x in algorithm.outputs if x.name not in algorithm.saved)
    histories = {history.name: history.source for carry in carries(algorithm) for history in carry.histories}
    return round_extreme_terms(approximate(stages, outputs, histories))


@lru_cache(maxsize=64)
def are_legal(algorithm: Algorithm, placement: Placement) -> bool:
    """Whether `computations` would succeed. Completion asks for each stage, so this runs only what can fail."""
    try:
        _rolled_in_order(algorithm, placement)
    except ScheduleError:
        return False
    return True


def _rolled_in_order(algorithm: Algorithm, placement: Placement) -> dict[str, Computation]:
    stages, groups = before_rolling(algorithm, placement), defaultdict(set)
    for name, outer in sorted(placement.rolled):
        groups[outer].add(name)
    for outer, online in groups.items():
        stages = roll(stages, outer, online, placement.on_chip, Ranges(size_ranges(algorithm)))
    for name, stage in stages.items():
        if algorithm.is_fallback and stage.reduction and stage.reduction.moved_factors:
            raise ScheduleError(f"without its scale, a term of {name} could overflow", stage.span)
    return in_order(stages, placement)


@lru_cache(maxsize=16)
def _expanded(algorithm: Algorithm, inlined: frozenset[str], spans: object) -> dict[str, Computation]:
    return expanded(algorithm, inlined)


def after_inlining(algorithm: Algorithm, inlined: frozenset[str]) -> dict[str, Computation]:
    return dict(_expanded(algorithm, inlined, algorithm.spans))


def before_rolling(algorithm: Algorithm, placement: Placement) -> dict[str, Computation]:
    """The stages after inlining, and after `scan`, `scatter` and `interleave`."""
    stages, sizes = after_inlining(algorithm, placement.inlined), Ranges(size_ranges(algorithm))
    for name, kind, indices in sorted(placement.linear_forms):
        if name not in stages:
            raise JointError(f"{name} is inlined, so {kind} has nothing to apply to", "remove one of the two", [name])
        found = _recast(stages[name], kind, indices, stages, sizes)
        if any(name in pair for pair in placement.rolled):
            found = "it has a part in a roll"
        if isinstance(found, str):
            verdict = "cannot be interleaved" if kind == "interleave" else f"is no {kind}"
            raise JointError(f"{name} {verdict}: {found}", f"without {kind}(...), it is computed as written", [name])
        stages[name] = found
    return _without_unread(stages, [x.name for x in algorithm.stages if isinstance(x, Table) and x.is_broken is FALSE])


def _without_unread(stages: dict[str, Computation], tables: Sequence[str]) -> dict[str, Computation]:
    """Drops those of the tables that no stage reads."""
    for name in reversed(tables):
        if not any(name in stage.tensors for stage in stages.values()):
            stages.pop(name, None)
    return stages


def _recast(stage: Computation, kind: str, indices: Sequence[str], stages: Stages, sizes: Ranges) -> Computation | str:
    """Applies `scan`, `scatter` or `interleave` to a stage, or returns the reason why it cannot be."""
    if kind == "interleave" and (slots := slots_read(stage, stages)) and slots.free == {*indices}:
        return over_tiles(stage, slots, stages, sizes)
    if kind == "interleave":
        return interleaved(stage, indices, stages, sizes)
    return as_scan(stage, indices[0], sizes) if kind == "scan" else as_scatter(stage, indices, sizes)
