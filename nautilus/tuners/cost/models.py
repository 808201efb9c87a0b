"""The built-in cost models: `roofline`, and `boosted`, which learns what the roofline misses."""

from collections.abc import Mapping, Sequence

import numpy as np

from nautilus.tuners.cost.forest import Features, Forest, Numbers, matrix, pretrained

TICK = 1e-12  # added to a time before its logarithm is taken, for an empty problem may take none
_FEWEST = 4  # measurements, below which only the scale is learnt
_ROUNDS = 60  # of boosting, each time that the model learns
_LEAST_WEIGHT = 0.05  # of a slow candidate, beside the fastest
_ONLINE = {
    "learning_rate": 0.1,
    "num_leaves": 8,
    "min_data_in_leaf": 2,
    "min_data_in_bin": 1,
    "lambda_l2": 1.0,
    "feature_fraction": 0.3,
    "extra_trees": True,  # random thresholds, which smooth the steps between a few points
}


class Roofline:
    """The roofline estimate as it is. It learns nothing."""

    def __init__(self, target: str, seed: int) -> None:
        pass

    def predict(self, features: Sequence[Features]) -> list[float]:
        return [row["seconds"] for row in features]

    def learn(self, features: Sequence[Features], seconds: Sequence[float]) -> None:
        pass


class Boosted:
    """LightGBM trees for what the roofline misses, which learn during each search."""

    def __init__(self, target: str, seed: int) -> None:
        self.prior = pretrained(target)
        self._seed, self._offset = seed, 0.0
        self._online: Forest | None = None

    def predict(self, features: Sequence[Features]) -> list[float]:
        logs = self._expected(features) + self._offset + (self._online(features) if self._online else 0)
        return [float(seconds) for seconds in np.maximum(np.exp(logs) - TICK, 0)]

    def learn(self, features: Sequence[Features], seconds: Sequence[float]) -> None:
        times = np.array(seconds) + TICK
        missed, weights = np.log(times) - self._expected(features), emphasis(times)
        self._offset = float(np.average(missed, weights=weights))
        if len(features) >= _FEWEST:
            names = sorted({name for row in features for name in row})
            self._online = fit(features, names, missed - self._offset, weights, _ONLINE, _ROUNDS, self._seed)

    def _expected(self, features: Sequence[Features]) -> Numbers:
        """Returns the logarithm of each time by the roofline and the pretrained trees, before any measurement."""
        logs = np.log(matrix(features, ["seconds"])[:, 0] + TICK)
        return logs + self.prior(features) if self.prior else logs


def emphasis(times: Numbers) -> Numbers:
    """Weights measurements for learning.

    Telling the fast candidates apart matters more than knowing how slow the slow ones are.
    """
    weights = np.maximum((times.min() / times) ** 2, _LEAST_WEIGHT)
    return np.asarray(weights / weights.mean())


def fit(
    features: Sequence[Features],
    names: Sequence[str],
    labels: Numbers,
    weights: Numbers,
    settings: Mapping[str, object],
    rounds: int,
    seed: int,
) -> Forest | None:
    """Trains boosted trees by weighted least squares. Returns None if no feature tells the rows apart."""
    import lightgbm

    values = matrix(features, names)
    varying = np.ptp(values, axis=0) > 0
    if not varying.any():
        return None
    # One thread, for the other cores are compiling.
    fixed = {"verbose": -1, "num_threads": 1, "deterministic": True, "force_col_wise": True, "use_missing": False}
    parameters = {"objective": "regression", "seed": seed % 2**31, "feature_pre_filter": False, **fixed, **settings}
    booster = lightgbm.train(parameters, lightgbm.Dataset(values[:, varying], labels, weight=weights), rounds)
    return Forest.of_lightgbm(booster.dump_model(), [name for name, kept in zip(names, varying, strict=True) if kept])
