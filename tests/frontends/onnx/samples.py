"""Small models in ONNX's text format, and onnxruntime as the judge of their results."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def model(text, opset=18, **weights):
    parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')
    parsed.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return parsed


def expected(proto, *arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays, strict=True)})


def assert_same(results, wanted, tolerance=1e-5):
    assert isinstance(results, list)
    for result, array in zip(results, wanted, strict=True):
        np.testing.assert_allclose(result, array, tolerance, tolerance, strict=True)


def encoder():
    """A layer of BERT as PyTorch exports it, with its shape arithmetic, and the first token as a second output."""
    return model(
        """encoder (int64[batch, length] ids, int64[batch, length] mask) => (float[?, ?, 8] hidden, float[?, 8] first) {
          shape = Shape(ids)
          b = Gather(shape, zero)
          s = Gather(shape, one)
          b1 = Unsqueeze(b, zeros)
          s1 = Unsqueeze(s, zeros)
          places = Slice(positions, zeros, s1)
          words = Gather(table, ids)
          x = Add(words, places)
          all = MatMul(x, w)
          by_head = Concat<axis = 0>(b1, s1, heads)
          split = Reshape(all, by_head)
          turned = Transpose<perm = [0, 2, 1, 3]>(split)
          q, k, v = Split<axis = 3, num_outputs = 3>(turned)
          kt = Transpose<perm = [0, 1, 3, 2]>(k)
          scores = MatMul(q, kt)
          seen = Cast<to = 9>(mask)
          seen4 = Unsqueeze(seen, middle)
          masked = Where(seen4, scores, lowest)
          p = Softmax(masked)
          mixed = MatMul(p, v)
          back = Transpose<perm = [0, 2, 1, 3]>(mixed)
          rows = Shape(x)
          joined = Reshape(back, rows)
          total = Add(joined, x)
          hidden = LayerNormalization(total, gain)
          first = Gather<axis = 1>(hidden, zero)
        }""",
        **{"zero": 0, "one": 1, "zeros": [0], "heads": [2, -1], "middle": [1, 2], "lowest": np.float32(-3e38)},
        **{"table": normal(11, 8), "positions": normal(16, 8), "w": normal(8, 24) / 3, "gain": normal(8)},
    )


def tokens(batch, length):
    mask = np.ones((batch, length), np.int64)
    mask[-1, length // 2 + 1 :] = 0
    return RNG.integers(0, 11, (batch, length)), mask


def classifier():
    return model(
        """classifier (float[N, 3, 9, 9] image) => (float[N, 5] scores) {
          c = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(image, filters, bias)
          n = BatchNormalization(c, bias, bias, bias, variance)
          r = Relu(n)
          p = MaxPool<kernel_shape = [2, 2], ceil_mode = 1, strides = [2, 2]>(r)
          g = GlobalAveragePool(p)
          f = Flatten(g)
          scores = Gemm<transB = 1>(f, w)
        }""",
        **{"filters": normal(4, 3, 3, 3), "bias": normal(4), "variance": abs(normal(4)) + 1, "w": normal(5, 4)},
    )
