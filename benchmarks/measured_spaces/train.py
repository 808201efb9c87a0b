"""Training the `boosted` model's first trees on measured spaces, and judging how well a model ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from measured_spaces.files import Recording
from measured_spaces.replay import RecordedSpace, distance
from nautilus.errors import TuningError
from nautilus.tuners.cost.features import HOLE
from nautilus.tuners.cost.forest import Features, Forest, Numbers
from nautilus.tuners.cost.models import Boosted, fit
from nautilus.tuners.records.choose import preferred
from nautilus.tuners.space import LOCAL_SEARCH_TRIALS

_ROUNDS = 200
_MISSED = -0.15, 0.7  # where the roofline is further off than these logarithms, trees would learn only that workload
_SETTINGS = {
    "learning_rate": 0.04,
    "num_leaves": 12,
    "min_data_in_leaf": 15,
    "lambda_l2": 5.0,
    "feature_fraction": 0.3,
    "extra_trees": True,
}
# These grow with the sizes, so trees would use them to tell the training's workloads apart.
_TOTALS = ("seconds", "operations", "tensor_operations", "instructions", "l2_bytes", "memory_bytes", "local_bytes")


@dataclass(frozen=True)
class Quality:
    """Of one workload's ranking. A distance is how much slower than the best: 0.03 for 3%."""

    correlation: float  # Spearman's
    first: float  # the distance of the candidate that is ranked first
    best_of_eight: float  # and of the fastest among the first eight
    untuned: float  # and of what a call with no record would use


def _timed(recording: Recording) -> tuple[list[Features], Numbers]:
    entries = [entry for entry in recording.entries if entry.candidate in recording.times]
    return [entry.features for entry in entries], np.array([recording.times[entry.candidate] for entry in entries])


def train(recordings: Sequence[Recording]) -> Forest | None:
    """Each workload counts the same. Its fast candidates' ratio to the roofline is taken out: it changes no rank."""
    if len(cards := {(recording.target, recording.card.name) for recording in recordings}) > 1:
        raise TuningError(f"the spaces are of different cards: {', '.join(sorted(card for _, card in cards))}")
    features, labels, weights = list[Features](), list[float](), list[float]()
    for recording in recordings:
        rows, times = _timed(recording)
        missed, own = np.log(times / [row["seconds"] for row in rows]), np.maximum((times.min() / times) ** 4, 0.01)
        features += rows
        labels += list(np.clip(missed - np.average(missed, weights=own), *_MISSED))
        weights += list(own / len(own))
    if not features:
        return None
    names = {name for row in features for name in row if name not in _TOTALS}
    general = sorted(name for name in names if not name.startswith((HOLE, "seconds_")))
    return fit(features, general, np.array(labels), np.array(weights) / np.mean(weights), _SETTINGS, _ROUNDS, 0)


def left_out(recordings: Sequence[Recording]) -> dict[str, Forest | None]:
    """For each family, trees that have seen none of it."""
    families = dict.fromkeys(recording.family for recording in recordings)
    return {family: train([other for other in recordings if other.family != family]) for family in families}


def boosted_from(prior: Forest | None, seed: int = 0) -> Boosted:
    model = Boosted("", seed)
    model.prior = prior
    return model


def quality(recording: Recording, prior: Forest | None) -> Quality:
    """Before any measurement. With no trees, it is the roofline's."""
    rows, times = _timed(recording)
    predicted = np.array(boosted_from(prior).predict(rows))
    # Tied candidates are shuffled, for the order of recording favours the default and the fast.
    distances = times / times.min() - 1
    orders = [np.lexsort((np.random.default_rng(seed).random(len(rows)), predicted)) for seed in range(20)]
    first, eight = (float(np.mean([distances[order[:count]].min() for order in orders])) for count in (1, 8))
    untuned = distance(recording, preferred(RecordedSpace(recording), prior, LOCAL_SEARCH_TRIALS))
    return Quality(float(np.corrcoef(_ranks(predicted), _ranks(times))[0, 1]), first, eight, untuned)


def improves_calls(pairs: Sequence[tuple[Quality, Quality]]) -> bool:
    """From each workload's quality without and with trees. They must gain on the whole, and lose little anywhere."""
    changes = np.array([(1 + after.untuned) / (1 + before.untuned) for before, after in pairs])
    return bool(changes.mean() < 1 and changes.max() < 1.08)


def _ranks(values: Numbers) -> Numbers:
    """Ties share the mean of their places."""
    ordered = np.sort(values)
    return np.asarray((np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2)
