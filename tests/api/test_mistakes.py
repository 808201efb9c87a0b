"""A wrong call names the parameter, what it expected and what it got."""

import re
from pathlib import Path

import numpy as np
import pytest

import nautilus

EXAMPLES = Path(__file__).parents[2] / "examples"
MATMUL = EXAMPLES / "matmul.nau"
A = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda k: k(A), "matmul takes 2 arrays (A, B), but got 1"),
        (lambda k: k(A, A[:3]), "axis 0 of B must be K = 4 (from axis 1 of A), but its shape is [3, 4]"),
        (lambda k: k(A, A[0]), "B must have 2 axes, [K, N], but its shape is [4]"),
        (lambda k: k(A, A.astype(np.float64)), "B must be f32 (T, from A), but it is f64"),
        (lambda k: k(A, A.astype(np.complex64)), "B has elements of type complex64"),
        (lambda k: k(A, [[1.0]]), "B must be an array, but it is of type list"),
        (lambda k: k(A, np.ma.masked_equal(A, 1)), "B is a masked array"),
        (lambda k: k(A, A=A), "matmul got A twice"),
        (lambda k: k(B=A), "matmul got no array for A"),
        (lambda k: k(A, A, m=4), "named m\n  did you mean M?"),
        (lambda k: k(A, A, out=A[:2].copy()), "axis 0 of C must be M = 4"),
        (lambda k: k(A, A, out=(A, A)), "out must be 1 array (C), but it is 2"),
        (lambda k: k(A, A, out=np.broadcast_to(A, A.shape)), "the array for C is read-only"),
        (lambda k: k(A, A, out=np.ndarray((4, 4), "f4", A.copy(), 0, (0, 4))), "C overlaps itself"),
        (lambda k: k.given(M=5)(A, A), "must be M = 5 (as given)"),
        (lambda k: k.given(Q=5), "no scalar, const, size or type named Q"),
        (lambda k: k.given(M=4).source(), "matmul needs a value for K, N, T"),
        (lambda k: k.emit("cuba", A, A), "did you mean cuda?"),
        (lambda k: k.tune(A, A, trials=0), "trials must be a positive integer, not 0"),
        (lambda k: k.tune(A, A, seconds="1"), "seconds must be a positive number, not '1'"),
        (lambda k: k.tune(A, A, seed=-1), "seed must be an integer, 0 or more"),
        (lambda k: k.tune(A, A, causal=1), "use given(causal=...)"),
        (lambda k: nautilus.load(MATMUL, "matmal"), "did you mean matmul?"),
        (lambda k: nautilus.load(EXAMPLES / "rows.nau"), "kernels: name one"),
        (lambda k: nautilus.load(MATMUL, device="metal"), "choose from: auto, gpu, cuda, cpu"),
        (lambda k: nautilus.load(MATMUL, target="sm_91"), "there is no target 'sm_91'"),
        (lambda k: nautilus.load(MATMUL, dynamic=["Z"]), "Z is not a size of matmul"),
        (lambda k: nautilus.load(MATMUL.read_text()), "use nautilus.parse(text)"),
        (lambda k: nautilus.parse(MATMUL), "use nautilus.load(path)"),
        (lambda k: nautilus.parse(str(MATMUL)), "use nautilus.load(path)"),
    ],
)
def test_the_message(mistake, words):
    with pytest.raises(nautilus.ArgumentError, match=re.escape(words)):
        mistake(nautilus.load(MATMUL))


def test_cuda_is_another_name_for_the_gpu():
    assert nautilus.load(MATMUL, device="cuda")._variants.options.device == "gpu"


def test_an_error_with_no_place_is_only_its_message_and_hint():
    assert str(nautilus.ArgumentError("it is wrong", hint="mend it")) == "it is wrong\n  mend it"


def test_a_wrong_call_is_refused_after_right_ones(place):
    kernel = place.parse("def add(A: T[M, N], B: T[M, N]) -> C: T[M, N] { C[i, j] = A[i, j] + 2 * B[i, j] }")
    values = np.ones((8, 8), np.float32)
    a, b = place.put(values), place.put(values)
    kernel(a, b)
    kernel(a, b, out=place.put(values))
    for arrays, words in [
        ((a, b, place.put(values)), "takes 2 arrays"),
        ((a,), "takes 2 arrays"),
        ((a, b[:4]), "axis 0 of B"),
        ((a, place.put(values.astype(np.int32))), "B must be f32"),
        ((a, 1.0), "B must be an array"),
    ]:
        with pytest.raises(nautilus.ArgumentError, match=words):
            kernel(*arrays)
    with pytest.raises(nautilus.ArgumentError, match="takes 2 arrays"):
        kernel(a, out=b)


def test_every_public_name_exists():
    assert [name for name in nautilus.__all__ if not getattr(nautilus, name).__module__.startswith("nautilus")] == []
