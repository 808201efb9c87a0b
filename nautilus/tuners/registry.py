"""Finds tuners and cost models, in the entry-point groups `nautilus.tuners` and `nautilus.cost_models`."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any, cast

from nautilus.errors import TuningError, suggest
from nautilus.tuners.protocol import CostModel, Tuner

GROUP, MODEL_GROUP = "nautilus.tuners", "nautilus.cost_models"
_DISTRIBUTION = "nautilus-compiler"

# As in pyproject.toml. A checkout that is only on the path has no entry points, and must tune all the same.
BUILT_IN = {
    "cmaes": "nautilus.tuners.search.optuna_tuners:CmaEs",
    "guided": "nautilus.tuners.search.guided:Guided",
    "random": "nautilus.tuners.search.random_search:RandomSearch",
    "tpe": "nautilus.tuners.search.optuna_tuners:Tpe",
}
BUILT_IN_MODELS = {
    "boosted": "nautilus.tuners.cost.models:Boosted",
    "roofline": "nautilus.tuners.cost.models:Roofline",
}


@dataclass(frozen=True)
class Installed:
    """A tuner or a cost model, as `nautilus tuners` lists it."""

    name: str
    distribution: str
    summary: str  # the first line of the class's docstring
    error: str | None  # why it cannot be used


@dataclass(frozen=True)
class _PluginKind:
    """Loads and lists the plugins of one entry-point group. Each must have the `methods`."""

    noun: str
    group: str
    built_in: Mapping[str, str]
    methods: tuple[str, ...]

    def load(self, name: str) -> Any:
        points = self._entry_points()
        for point in points:
            if point.name == name:
                return self._load(point)
        raise TuningError(f"there is no {self.noun} {name!r}", hint=suggest(name, (point.name for point in points)))

    def installed(self) -> list[Installed]:
        found: list[Installed] = []
        for point in self._entry_points():
            summary, error = "", None
            if owner := next((other for other in found if other.name == point.name), None):
                error = f"the name is taken by {owner.distribution}"
            else:
                try:
                    summary = (self._load(point).__doc__ or "").strip().partition("\n")[0]
                except TuningError as failure:
                    error = failure.message
            found.append(Installed(point.name, _distribution(point), summary, error))
        return found

    def _entry_points(self) -> list[EntryPoint]:
        """Lists the entry points by name.

        Of two with one name, the built-in one comes first: installing a plugin never changes what `tpe` means.
        """
        points, own = list(entry_points(group=self.group)), self.built_in
        known = {(point.name, point.value) for point in points}
        points += [EntryPoint(name, value, self.group) for name, value in own.items() if (name, value) not in known]
        return sorted(points, key=lambda point: (point.name, own.get(point.name) != point.value, _distribution(point)))

    def _load(self, point: EntryPoint) -> Any:
        who = f"the {self.noun} {point.name!r} of {_distribution(point)}"
        try:
            loaded = point.load()
        except (Exception, SystemExit) as error:
            raise TuningError(f"{who} failed to load: {type(error).__name__}: {error}") from error
        if not all(callable(getattr(loaded, method, None)) for method in self.methods):
            raise TuningError(f"{who} is not a class with the methods {' and '.join(self.methods)}")
        return loaded


_TUNERS = _PluginKind("tuner", GROUP, BUILT_IN, ("ask", "tell"))
_MODELS = _PluginKind("cost model", MODEL_GROUP, BUILT_IN_MODELS, ("predict", "learn"))


def load_tuner(name: str) -> type[Tuner]:
    """Imports that tuner, and no other."""
    return cast(type[Tuner], _TUNERS.load(name))


def load_cost_model(name: str) -> type[CostModel]:
    return cast(type[CostModel], _MODELS.load(name))


def installed_tuners() -> list[Installed]:
    """Lists every tuner, by name. A broken one is listed with its error."""
    return _TUNERS.installed()


def installed_cost_models() -> list[Installed]:
    return _MODELS.installed()


def _distribution(point: EntryPoint) -> str:
    return point.dist.name if point.dist else _DISTRIBUTION
