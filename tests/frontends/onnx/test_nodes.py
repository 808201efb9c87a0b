"""The onnx package's node tests: a sample of them, or with NAUTILUS_ONNX_NODES=reference, cpu or gpu, all."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from frontends.onnx.conformance import FORMS, PASSED, REFUSED, WRONG, cases, model_of, verdict

from nautilus.frontends.onnx.operators import OPERATORS

SWEEP = os.environ.get("NAUTILUS_ONNX_NODES")
PAGE = (Path(__file__).parents[3] / "docs" / "onnx.md").read_text(encoding="utf-8")
COMMON = """
Abs Add And ArgMax Attention AveragePool BatchNormalization Cast Clip Concat Constant ConstantOfShape Conv
ConvTranspose Cos CumSum DepthToSpace Div Dropout Einsum Elu Equal Erf Exp Expand Flatten Gather GatherElements
GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GroupNormalization HardSigmoid HardSwish
Identity InstanceNormalization IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LRN MatMul Max
MaxPool Min Mul Neg Not Or Pad Pow PRelu Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
Relu Reshape Resize RMSNormalization RotaryEmbedding ScatterND Shape Sigmoid Sin Slice Softmax Softplus Split Sqrt
Squeeze Sub Sum Swish Tanh Tile TopK Transpose Trilu Unsqueeze Where
"""


def by_operator():
    """The cases of one node. The others are expansions of functions, and a few larger graphs."""
    found = defaultdict(list)
    for name, case in sorted(cases().items()):
        if len(nodes := model_of(case).graph.node) == 1 and "_expanded" not in name:
            found[nodes[0].op_type].append(case)
    return found


def operators_in(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators_in(attribute.g)


def is_named(case, reason):
    """A refusal names an operator of the model, or the input whose type is the cause."""
    graph = model_of(case).graph
    names = [*(rf"\b{name}\b" for name in operators_in(graph)), *(re.escape(repr(port.name)) for port in graph.input)]
    return bool(re.search("|".join(names), reason))


def test_cases_of_every_operator_pass_by_the_reference():
    """The smallest of each, and one more, with its operands as constants or with dynamic sizes."""
    failed, forms = {}, list(FORMS)[1:]
    for at, (name, found) in enumerate(by_operator().items()):
        if name in (*OPERATORS, "If", "Scan", "RotaryEmbedding", "DynamicQuantizeLinear", "NegativeLogLikelihoodLoss"):
            if not any(verdict(case, None)[0] == PASSED for case in sorted(found, key=lambda case: len(case.name))):
                failed[name] = "no case passes"
            outcome, reason = verdict(case := found[len(found) // 2], None, forms[at % 2])
            if outcome == WRONG or (outcome == REFUSED and "not supported" not in reason):
                failed[case.name] = reason
    assert failed == {}


@pytest.mark.parametrize(
    "name",
    [
        *(
            "attention_4d_causal",
            "convtranspose_dilations",
            "dynamicquantizelinear",
            "maxpool_with_argmax_2d_precomputed_pads",
        ),
        *(
            "resize_upsample_scales_cubic",
            "scatter_elements_with_axis",
            "scatternd_add",
            "top_k_smallest",
            "mod_mixed_sign_int8",
        ),
    ],
)
def test_kernels_pass(name, device):
    assert verdict(cases()[f"test_{name}"], device) == (PASSED, "")


@pytest.mark.parametrize("name", ["loop11", "scan_sum", "cast_FLOAT_to_INT4", "training_dropout", "identity_sequence"])
def test_the_rest_is_refused_by_name(name):
    outcome, reason = verdict(case := cases()[f"test_{name}"], None)
    assert outcome == REFUSED
    assert is_named(case, reason), reason


def test_the_manual_lists_every_operator():
    listed = set(re.findall(r"\w+", PAGE.partition("## Operators")[2].partition("\n## ")[0]))
    assert set(OPERATORS) - listed == set()


@pytest.mark.skipif(not SWEEP, reason="takes minutes: set NAUTILUS_ONNX_NODES to reference, cpu or gpu")
def test_all_cases(capsys):
    verdicts = {name: verdict(case, None if SWEEP == "reference" else SWEEP) for name, case in cases().items()}
    operators = by_operator()
    groups = {
        "all": list(cases().values()),
        "common operators": [case for name in COMMON.split() for case in operators[name]],
    }
    tallies = {name: Counter(verdicts[case.name][0] for case in group) for name, group in groups.items()}
    with capsys.disabled():
        print("", *(f"{name}: {tally.total()} cases, {dict(tally)}" for name, tally in tallies.items()), sep="\n")
    assert {name: reason for name, (outcome, reason) in verdicts.items() if outcome == WRONG} == {}
    refusals = {name: reason for name, (outcome, reason) in verdicts.items() if outcome == REFUSED}
    assert {name: reason for name, reason in refusals.items() if not is_named(cases()[name], reason)} == {}
    assert tallies["common operators"][PASSED] >= 0.9 * tallies["common operators"].total()
