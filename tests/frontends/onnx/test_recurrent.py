"""The recurrent layers and Scan give the results of onnxruntime."""

import numpy as np
import pytest
from frontends.onnx.conformance import PASSED, cases, verdict
from frontends.onnx.samples import assert_same, expected, model, normal

import nautilus

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
UNITS = 4


def layer(name, attributes="", inputs="x, w, r, b, lengths, h", **changed):
    """A layer whose sequence and lengths are inputs. The first states are for a batch of three."""
    sides, rows = 2 if "bidirectional" in attributes else 1, GATES[name] * UNITS
    shapes = {"w": (rows, 2), "r": (rows, UNITS), "b": (2 * rows,), "h": (3, UNITS), "c": (3, UNITS), "p": (3 * UNITS,)}
    weights = {key: normal(sides, *shape) / 2 for key, shape in shapes.items() if key in inputs.split(", ")}
    outputs = ["y", "last", "cell"][: 3 if name == "LSTM" else 2]
    text = f"""layer (float[L, 3, 2] x, int32[3] lengths) => ({", ".join(f"float[] {x}" for x in outputs)}) {{
      {", ".join(outputs)} = {name}<hidden_size = {UNITS}{attributes}>({inputs})
    }}"""
    return model(text, **weights | changed)


def sequences(length):
    return normal(length, 3, 2), np.array([length, 1, length - 1], np.int32)


BOTH = ', direction = "bidirectional"'
LAYERS = {
    "peepholes and lengths": ("LSTM", f"{BOTH}, clip = 0.7", "x, w, r, b, lengths, h, c, p"),
    "coupled gates": ("LSTM", ', input_forget = 1, direction = "reverse"', "x, w, r"),
    "activations": (
        "LSTM",
        ', activations = ["HardSigmoid", "ScaledTanh", "Elu"], activation_alpha = [0.3, 1.5, 0.6], '
        "activation_beta = [0.4, 0.8]",
        'x, w, r, b, "", h',
    ),
    "an early reset": ("GRU", f"{BOTH}, clip = 0.7"),
    "a late reset": ("GRU", ", linear_before_reset = 1"),
    "no gates": ("RNN", f'{BOTH}, activations = ["Softsign", "LeakyRelu"], activation_alpha = [0.1, 0.1]'),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_at_dynamic_lengths(name):
    ours = nautilus.from_onnx(proto := layer(*LAYERS[name]), dynamic=["L"])
    for arrays in map(sequences, (5, 2)):
        assert_same(ours.reference(*arrays), expected(proto, *arrays))


def test_a_layer_runs(device):
    proto, arrays = layer("LSTM"), sequences(4)
    assert_same(nautilus.from_onnx(proto, device=device)(*arrays), expected(proto, *arrays))


def test_the_node_tests_pass():
    names = [name for name in cases() if name.startswith(("test_lstm", "test_gru", "test_rnn", "test_simple_rnn"))]
    names += [name for name in cases() if name.endswith("linear_attention_gated_delta_gqa")]  # a Scan in a function
    assert "test_lstm_batchwise" in names
    assert {name: found for name in names if (found := verdict(cases()[name], None))[0] != PASSED} == {}


def test_no_steps_leave_the_first_state():
    first = normal(1, 3, UNITS)
    ours = nautilus.from_onnx(layer("GRU", h=first), dynamic=["L"])
    ours.reference(*sequences(2))
    y, last = ours.reference(normal(0, 3, 2), np.zeros(3, np.int32))
    assert y.shape == (0, 1, 3, UNITS) and (last == first).all()


def scan(attributes, step="next = Add(decayed, x)"):
    return model(
        f"""outer (float[2] first, float[2, L] xs, int64[L] ids) => (float[] last, int64 n, float[] ys, int64[] ns) {{
          last, n, ys, ns = Scan<num_scan_inputs = 2, {attributes}, body = step
              (float[2] s, int64 k, float[2] x, int64 id)
              => (float[2] next, int64 more, float[2] y, int64 seen) {{
            row = Gather(table, id)
            decayed = MatMul(s, row)
            {step}
            more = Add(k, id)
            y = Softmax(next)
            seen = Identity(k)
          }}>(first, zero, xs, ids)
        }}""",
        table=normal(3, 2, 2),
        zero=0,
    )


def scanned(length):
    return normal(2), normal(2, length), np.arange(length) % 3


@pytest.mark.parametrize("directions", ["[0, 0]", "[1, 0]"])
def test_a_scan_with_axes_directions_and_outer_values(directions):
    options = "scan_input_axes = [-1, 0], scan_output_axes = [1, 0], scan_output_directions = [1, 0]"
    ours = nautilus.from_onnx(proto := scan(f"{options}, scan_input_directions = {directions}"), dynamic=["L"])
    for arrays in map(scanned, (5, 1)):
        assert_same(ours.reference(*arrays), expected(proto, *arrays))
    with pytest.raises(nautilus.ArgumentError, match=r"\(Scan\): .*\(Gather\): an index is out of range"):
        ours.reference(*scanned(5)[:2], np.array([0, 1, 3, 0, 0]))


AXES = "scan_input_axes = [1, 0]"
MISTAKES = {
    r"W must have the shape \[1, 12, 2\], not \[1, 8, 2\]": lambda: (layer("GRU", w=normal(1, 8, 2)), sequences(2)),
    "it needs 2 activations, but it has 1": lambda: (layer("GRU", ', activations = ["Relu"]'), sequences(2)),
    "the activation 'Gelu' is not supported": lambda: (layer("RNN", ', activations = ["Gelu"]'), sequences(2)),
    "a sequence's length is out of range": lambda: (layer("RNN"), (normal(2, 3, 2), sequences(3)[1])),
    "its sequences differ in length": lambda: (scan("scan_input_axes = [0, 0]"), scanned(3)),
    "an axis and a direction for 2 inputs": lambda: (scan("scan_input_axes = [1]"), scanned(3)),
    r"a state of f32\[2\], and gives one of f32\[4\]": lambda: (
        scan(AXES, "next = Concat<axis = 0>(s, x)"),
        scanned(3),
    ),
    "may differ from one step to the next": lambda: (scan(AXES, "next = CumSum(x, id)"), scanned(3)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    proto, arrays = MISTAKES[message]()
    with pytest.raises(nautilus.NautilusError, match=message):
        nautilus.from_onnx(proto).reference(*arrays)
