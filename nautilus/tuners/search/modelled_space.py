"""A space with a cost model, which is what a tuner gets. The model learns from every measurement of the search."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from nautilus.tuners.protocol import BareSpace, Candidate, CostModel, Outcome

_GROWTH = 1.1  # the model learns again when the measurements have grown by this ratio


class TimeIsUp(BaseException):
    """Ends a tuner's thinking when the search's time does. Like KeyboardInterrupt, it passes `except Exception`."""


class ModelledSpace:
    """Adds a cost model to a bare space, and so implements `Space`. If the model fails, the roofline takes over.

    `prepare` analyzes many candidates at once, and returns whether the time sufficed.
    """

    def __init__(
        self,
        space: BareSpace,
        name: str = "",
        make_model: Callable[[], CostModel] | None = None,
        prepare: Callable[[Sequence[Candidate]], bool] = lambda candidates: True,
    ) -> None:
        self._space, self._name, self._prepare = space, name, prepare
        self.notes: list[str] = []
        self._times: dict[Candidate, float] = {}
        self._learnt = 0  # of the times
        self._learns = True
        self._predictions: dict[Candidate, float] = {}
        self._model: CostModel | None = None
        with self._guard():
            self._model = make_model() if make_model else None

    def record_outcome(self, candidate: Candidate, outcome: Outcome) -> None:
        """Notes a measurement for the model to learn from, or forgets the time of a candidate that has since failed."""
        if outcome.seconds is not None:
            self._times[candidate] = outcome.seconds
        elif self._times.pop(candidate, None) is not None:
            self._learnt = 0  # it has learnt the time of wrong code

    def predict(self, candidates: Sequence[Candidate]) -> list[float]:
        candidates = list(candidates)
        if not self._prepare(candidates):
            raise TimeIsUp
        return self.predict_here(candidates)

    def predict_here(self, candidates: Sequence[Candidate]) -> list[float]:
        """Predicts as `predict` does, but in this process, and however late it is."""
        self._retrain()
        new = [c for c in dict.fromkeys(candidates) if c not in self._predictions and not self.violations(c)]
        if new and self._model:
            features = [self.features(candidate) for candidate in new]
            with self._guard():
                times = [float(time) for time in islice(self._model.predict(features), len(new) + 1)]
                if len(times) != len(new) or not all(0 <= time < math.inf for time in times):
                    raise ValueError("predict must give a finite time, 0 or more, for each candidate")
                self._predictions.update(zip(new, times, strict=True))
        return [self._predictions[c] if c in self._predictions else self.estimate(c) for c in candidates]

    def _retrain(self) -> None:
        if self._model and self._learns and len(self._times) > self._learnt * _GROWTH:
            self._learnt, features = len(self._times), [self.features(candidate) for candidate in self._times]
            self._predictions.clear()
            try:
                self._model.learn(features, list(self._times.values()))
            except (Exception, SystemExit) as error:  # what it knew before may still beat the roofline
                self._learns = False
                self.notes.append(f"the cost model {self._name!r} stopped learning: {_raised(error)}")

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._model = None
            self._predictions.clear()
            self.notes.append(f"the cost model {self._name!r} gave way to the roofline: {_raised(error)}")

    def __getattr__(self, name: str) -> Any:
        """Passes every other attribute on to the bare space."""
        return getattr(object.__getattribute__(self, "_space"), name)


def _raised(error: BaseException) -> str:
    return f"it raised {type(error).__name__}: {error}"
