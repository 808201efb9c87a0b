"""The rules for balance and phases, which apply to the stages that the user has left alone."""

import math
from collections.abc import Iterable, Iterator

from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import as_int
from nautilus.lang.syntax.schedule_ast import Directive
from nautilus.schedule.directives import ATTACHING
from nautilus.schedule.holes import Chooser
from nautilus.schedule.problem import UNKNOWN_EXTENT
from nautilus.schedule.rewrite.balance import row_axis
from nautilus.schedule.rewrite.computation import extent_of
from nautilus.schedule.rewrite.polyphase import phases_of
from nautilus.schedule.schedule import make, site_of, subject

#: Forks whose worth depends on the data, so that only a measurement can favour them.
BLIND_FORKS = ("unbalanced",)
_MANY = 1 << 16  # terms in all, from which on one row could hold up the rest
_ALL_I32 = 2**32 - 1  # terms
_DEEP = 64  # terms of a result, from which on skipping most pays for another pass over the results


def restructurings(algorithm: Algorithm, written: Iterable[Directive], chooser: Chooser) -> Iterator[Directive]:
    named = {name for d in written for name in (subject(d), site_of(d).stage if d.name in ATTACHING else "")}
    for stage in algorithm.stages:
        if not stage.reduction or not {stage.name, stage.host}.isdisjoint(named):
            continue
        lengths = [as_int(extent_of(index)) for index in stage.reduction.hull]
        # Bounds that no array clips may be any integers, and balancing visits every term that a row could have.
        is_clipped = (lengths[0] or 0) < _ALL_I32
        if is_clipped and not isinstance(row_axis(stage), str):
            is_large = lengths[0] is None or lengths[0] >= _MANY
            if chooser.fork(("unbalanced", "balanced"), is_large, is_large):
                size = chooser.pick(f"{stage.name}.balance", (32, 64, 128, 256), 64)
                yield make(stage.name, "balance", stage.reduction.hull[0].name, size, 64)
        elif indices := phases_of(stage):
            is_deep = math.prod(UNKNOWN_EXTENT if length is None else length for length in lengths) >= _DEEP
            if chooser.fork(("masked", "phased"), is_deep):
                yield make(stage.name, "phases", *indices)
