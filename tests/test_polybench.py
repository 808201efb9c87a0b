"""The 30 kernels of PolyBench agree with NumPy, in the reference and as CUDA."""

import numpy as np
import pytest
from polybench_cases.catalog import CASES, CATEGORY_OF, FOLDER, error, prepared

from nautilus.api.gradient import as_tuple
from nautilus.lang.syntax.parser import parse_file

ROUNDING = 1e-12


def test_there_are_30_and_each_has_a_case():
    found = {d.name: path.stem for path in FOLDER.glob("*.nau") for d in parse_file(path).definitions}
    assert found == CATEGORY_OF and len(found) == 30


@pytest.mark.parametrize("name", CASES)
def test_the_reference_agrees_with_numpy(name):
    kernel, problem = prepared(name, "tiny")
    assert error(as_tuple(kernel.reference(*problem.arrays)), problem) < ROUNDING


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_agrees_with_numpy(name, device):
    kernel, problem = prepared(name, "tiny", device=device)
    assert error(as_tuple(kernel(*problem.arrays)), problem) < ROUNDING


def test_one_wrong_element_shows():
    _, problem = prepared("gemm", "tiny")
    result = problem.definition(*problem.arrays)
    for wrong in (result[2, 3] + 1e-6, np.nan):
        result[2, 3] = wrong
        assert error([result], problem) > ROUNDING
