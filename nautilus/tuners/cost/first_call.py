"""For a call with no record: the default, or a neighbour of it that the pretrained trees clearly prefer."""

import numpy as np

from nautilus.tuners.cost.forest import Forest
from nautilus.tuners.protocol import BareSpace
from nautilus.tuners.space import Candidate

_CLEARLY = 0.95  # of the default's predicted time


def preferred(space: BareSpace, forest: Forest, most: int) -> Candidate:
    """It judges at most that many neighbours, for a first call is waiting. Trees compare sketches too poorly."""
    others = [other for other in space.neighbours(space.default) if other.sketch == space.default.sketch][:most]
    near = [space.default, *(other for other in others if not space.violations(other))]
    times = np.array([space.estimate(c) for c in near]) * np.exp(forest([space.features(c) for c in near]))
    return near[int(times.argmin())] if times.min() < _CLEARLY * times[0] else space.default
