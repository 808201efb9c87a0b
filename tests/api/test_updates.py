"""Calls of kernels with updates: what they return, what they refuse, and what leaves the user's arrays alone."""

import numpy as np
import pytest

import nautilus
from nautilus.errors import ArgumentError

TEXT = """def f(X: f32[N], G: f32[N], V: f32[N]) -> (X', Y: f32[N], V') {
  X'[i] = X[i] + G[N - 1 - i]
  Y[i] = 2 * X[i]
  V'[i] = -V[i]
}"""
VALUES = np.arange(5000, dtype=np.float32)


def test_a_call_returns_the_arrays_that_it_updates(place):
    x, g, v, y = (place.put(VALUES) for _ in range(4))
    kernel = place.parse(TEXT)
    results = kernel(x, g, v)
    assert results[0] is x and results[2] is v
    place.check(results[1], 2 * VALUES)
    assert [found is given for found, given in zip(kernel(x, g, v, out=y), (x, y, v), strict=True)] == [True] * 3
    for array, expected in ((x, VALUES + 2 * VALUES[::-1]), (y, np.full_like(VALUES, 9998)), (v, VALUES), (g, VALUES)):
        place.check(array, expected)


def test_a_plain_input_that_overlaps_an_update_is_read_as_it_was(place):
    x, v = place.put(VALUES), place.put(VALUES)
    place.parse(TEXT)(x, x, v)
    place.check(x, VALUES + VALUES[::-1])


def test_arrays_that_cannot_be_updated_are_refused_and_unchanged():
    kernel, (x, g, v) = nautilus.parse(TEXT, device="cpu"), np.ones((3, 8), np.float32)
    frozen, repeated = x.copy(), np.lib.stride_tricks.as_strided(x, strides=[0])
    frozen.flags.writeable = False
    for arrays, out, message in [
        ((frozen, g, v), None, "the array for X' is read-only"),
        ((repeated, g, v), None, "the array for X' overlaps itself"),
        ((x, g, x[::-1]), None, "the arrays for X' and V' overlap"),
        ((x, g, v), v, "the arrays for V' and Y overlap"),
        ((x, g, v), (x, g, v), r"out must be 1 array \(Y\), but it is 3"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kernel(*arrays, out=out)
    assert (x == 1).all() and (v == 1).all()
    np.testing.assert_array_equal(kernel.reference(frozen, g, frozen)[0], np.full(8, 2))


def test_arrays_that_are_copied_on_the_way_get_their_update(device):
    sparse, swapped = np.ones((8, 1 << 16), np.float32)[:, 0], np.ones(8, ">f4")
    nautilus.parse(TEXT, device=device)(sparse, np.ones(8, np.float32), swapped)
    assert (sparse == 2).all() and (swapped == -1).all()


def test_tuning_and_looking_change_no_array(place):
    arrays, kernel = [place.put(VALUES) for _ in range(3)], place.parse(TEXT)
    assert "X':" in kernel.tune(*arrays, trials=3).schedule
    for look in (kernel.reference, kernel.explain, kernel.source):
        look(*arrays)
    for array in arrays:
        place.check(array, VALUES)
    place.check(kernel(*arrays)[0], VALUES + VALUES[::-1])
