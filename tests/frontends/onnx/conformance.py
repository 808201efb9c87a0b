"""The onnx package's own node tests, and the verdict on each."""

import warnings
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import nautilus

PASSED, REFUSED, UNSOUND, WRONG = "passed", "refused", "unsound", "wrong"


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def model_of(case):
    return case.model or onnx.load(Path(case.model_dir, "model.onnx"))


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _data_sets(case):
    """Releases before 1.24 keep them in files."""
    return case.data_sets or [
        [[onnx.load_tensor(path) for path in sorted(folder.glob(f"{side}_*.pb"))] for side in ("input", "output")]
        for folder in sorted(Path(case.model_dir).glob("test_data_set_*"))
    ]


def _with_constants(model, inputs):
    """All inputs but the first as initializers, which is how real models hold weights and options."""
    for port, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(array, port.name))
    return inputs[:1], []


def _with_dynamic_sizes(model, inputs):
    """Every extent above 1 as a dynamic size."""
    axes = [axis for port in model.graph.input for axis in port.type.tensor_type.shape.dim if axis.dim_value > 1]
    for axis in axes:
        axis.dim_param = f"size {axis.dim_value}"
    return inputs, [axis.dim_param for axis in axes]


FORMS = {"plain": lambda model, inputs: (inputs, []), "constants": _with_constants, "dynamic": _with_dynamic_sizes}


def verdict(case, device, form="plain"):
    """With a reason, unless it passed. For `device`, None stands for the NumPy reference."""
    try:
        nautilus.from_onnx(model_of(case))
        for inputs, outputs in _data_sets(case):
            proto = deepcopy(model_of(case))
            arrays, dynamic = FORMS[form](proto, list(map(_array, inputs)))
            model = nautilus.from_onnx(proto, device=device or "cpu", dynamic=dynamic)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "each new size is compiled")
                results = (model if device else model.reference)(*arrays)
            for result, expected in zip(results, map(_array, outputs), strict=True):
                _compare(result, expected, case)
    except nautilus.ProgramError as error:
        return REFUSED, error.message
    except AssertionError as error:
        if device is None:  # float64 may break a tie the other way
            return verdict(case, "cpu", form)
        return UNSOUND if _agrees_with_onnx(case, results) else WRONG, str(error)
    return PASSED, ""


def _agrees_with_onnx(case, results):
    """Whether ONNX's own evaluator gets exactly our results, and so fails the case too."""
    model = model_of(case)
    inputs = {port.name: _array(x) for port, x in zip(model.graph.input, _data_sets(case)[0][0], strict=True)}
    return all(map(np.array_equal, results, ReferenceEvaluator(model).run(None, inputs)))


def _compare(result, expected, case):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), f"{result.dtype}{result.shape}"
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
    else:
        # Two units in the last place. The package's runner allows them for bf16; for f16 its 1e-3 is only one, and
        # its expected values are rounded after every step, where a fused kernel's are not.
        rtol = max(case.rtol, {"bfloat16": 2**-6, "float16": 2**-9}.get(expected.dtype.name, 0))
        np.testing.assert_allclose(result.astype(np.float64), expected.astype(np.float64), rtol, case.atol)
