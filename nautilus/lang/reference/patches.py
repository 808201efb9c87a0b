"""Writes a patch's values over the old elements of a tensor, for the reference."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from nautilus.lang.ir.evaluate import Array


def patched(old: Array, places: Array | None, targets: Array, values: Array, found: Array | None) -> Array:
    """Returns `old` with each value in the element that is its target. `old` itself may be changed.

    `old` has the elements at the flat `places`, or with None all of them. Of several values for one element the last
    wins; or, if a result was `found`, the one that is nearest to that.
    """
    result = old.reshape(-1)
    if places is not None:
        distinct, first, spread = np.unique(places, return_index=True, return_inverse=True)
        is_asked = np.isin(targets, distinct)
        targets, values = np.searchsorted(distinct, targets[is_asked]), values[is_asked]
        seen = None if found is None else found.reshape(-1)[first]
        return patched(result[first], None, targets, values, seen)[spread]
    rank = -np.arange(len(targets)) if found is None else _distance(values, found.reshape(-1)[targets])
    order = np.lexsort((rank, targets))
    winners = order[np.unique(targets[order], return_index=True)[1]]
    result[targets[winners]] = values[winners]
    return result.reshape(old.shape)


def flat_targets(subscripts: Sequence[ArrayLike], values: Array, shape: Sequence[int]) -> tuple[Array, Array]:
    """Returns the flat place of each value whose subscripts are inside the shape, and those values."""
    place, is_inside = np.zeros(values.shape, np.int64), np.ones(values.shape, bool)
    for subscript, extent in zip(map(np.asarray, subscripts), shape, strict=True):
        is_inside &= (subscript >= 0) & (subscript < extent)
        place = np.where(is_inside, place * extent + np.clip(subscript, 0, extent), 0)
    return place[is_inside], values[is_inside]


def _distance(values: Array, found: Array) -> Array:
    if values.dtype.kind != "f":
        return np.asarray(values != found)
    found = found.astype(np.float64)
    with np.errstate(all="ignore"):
        is_same = (values == found) | (np.isnan(values) & np.isnan(found))
        return np.where(is_same, 0, np.nan_to_num(np.abs(values - found), nan=np.inf))
