"""Trained trees as plain data. Reading them needs only NumPy, whereas LightGBM takes most of a second to import."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nautilus.errors import TuningError
from nautilus.tuners.records import stored_json

FORMAT = 1
PRETRAINED = Path(__file__).with_name("pretrained")  # a file for each target that has one

Features = Mapping[str, float]
Numbers = NDArray[np.float64]


def matrix(rows: Sequence[Features], names: Sequence[str]) -> Numbers:
    """Stacks the features into a matrix with a column for each name. A feature that is missing is 0."""
    return np.array([[row.get(name, 0.0) for name in names] for row in rows], np.float64).reshape(len(rows), len(names))


@dataclass(frozen=True, eq=False)
class Forest:
    """Regression trees whose predictions are summed.

    The nodes of all trees are in one table. A node's children stand side by side; a leaf is its own first child.
    """

    names: Sequence[str]
    roots: NDArray[np.int64]
    feature: NDArray[np.int64]
    number: Numbers  # the threshold, above which the second child follows; of a leaf, its value
    child: NDArray[np.int64]
    guides_calls: bool = False  # in training it improved the defaults of families that it had not seen

    def __call__(self, rows: Sequence[Features]) -> Numbers:
        """Predicts a number for each row, by walking all the trees at once."""
        values, at = matrix(rows, self.names), np.tile(self.roots, (len(rows), 1))
        while (is_inner := self.child[at] != at).any():
            is_above = is_inner & (np.take_along_axis(values, self.feature[at], 1) > self.number[at])
            at = np.where(is_above, self.child[at] + 1, self.child[at])
        return np.asarray(self.number[at].sum(axis=1))

    @staticmethod
    def of_lightgbm(dump: Any, names: Sequence[str]) -> "Forest":
        """Converts the `Booster.dump_model()` of a model that has no categories and no missing values."""
        nodes = [tree["tree_structure"] for tree in dump["tree_info"]]
        roots, table, used = range(len(nodes)), [], dict[str, int]()
        for at, node in enumerate(nodes):  # which grows
            if "leaf_value" in node:
                table.append((0, node["leaf_value"], at))
            else:
                table.append((used.setdefault(names[node["split_feature"]], len(used)), node["threshold"], len(nodes)))
                nodes += [node["left_child"], node["right_child"]]
        feature, number, child = map(np.array, zip(*table, strict=True))
        return Forest(list(used), np.array(roots), feature, number.astype(np.float64), child)

    def text(self, about: Mapping[str, object]) -> str:
        """Returns the JSON text that `read_forest` reads, with the entries of `about` added."""
        columns = {name: getattr(self, name).tolist() for name in ("roots", "feature", "child")}
        columns["number"] = [float(f"{number:.6g}") for number in self.number]
        data = {"format": FORMAT, **about, "guides_calls": self.guides_calls, "names": self.names, **columns}
        lines = (f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in data.items())
        return "{\n" + ",\n".join(lines) + "\n}\n"


@dataclass(frozen=True)
class _StoredForest:
    names: list[str]
    roots: list[int]
    feature: list[int]
    number: list[float]
    child: list[int]
    guides_calls: bool


def read_forest(path: Path) -> Forest:
    try:
        return _parse(stored_json.decoded(stored_json.read_stored(path)))
    except (OSError, ValueError, OverflowError) as error:
        raise TuningError(f"cannot read the cost model {path}: {error}") from None


def _parse(data: object) -> Forest:
    file = stored_json.parsed(data, _StoredForest, FORMAT)
    names, number, count = file.names, np.array(file.number, np.float64), len(file.number)
    roots, feature, child = (np.array(column, np.int64) for column in (file.roots, file.feature, file.child))
    if not len(feature) == len(child) == count:
        raise ValueError("its columns differ in length")
    own = np.arange(count)
    is_ahead = (child == own) | ((own < child) & (child < count - 1))  # so that every walk ends, at a leaf
    is_named = (feature >= 0) & (feature < max(len(names), 1)) & ((child == own) | bool(names))
    if not ((is_ahead & is_named & np.isfinite(number)).all() and np.isin(roots, own).all()):
        raise ValueError("its nodes do not form trees")
    return Forest(names, roots, feature, number, child, file.guides_calls)


@cache
def pretrained(target: str) -> Forest | None:
    """Returns the trees that ship for a target, or None if it has none."""
    path = PRETRAINED / f"{target}.json"
    return read_forest(path) if path.exists() else None
