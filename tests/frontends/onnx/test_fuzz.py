"""Random models on every type, with extreme values and dynamic sizes, run as CUDA beside onnxruntime."""

import random

import numpy as np
import onnx
import pytest
from frontends.extremes import assert_as_good, blur, draw_values
from frontends.onnx.samples import expected
from fuzz.seeds import seeds
from onnx import helper

import nautilus

FLOATS = [np.float16, np.float32, np.float64]
INTEGERS = [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
BOUNDS = [0, 1, 2, 3, -1, -2, -4, 100, -100, 2**31, 2**63 - 1, -(2**63)]
ARITHMETIC = ["Add", "Sub", "Mul"]
SMOOTH = ["Exp", "Tanh", "Sigmoid", "Atan", "Asinh", "Sinh", "Cosh", "Erf", "Softplus", "Softsign", "Elu", "HardSwish"]


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def model_of(nodes, inputs, outputs, constants):
    """`inputs` gives each one's type and shape."""
    ports = [helper.make_tensor_value_info(name, code_of(dtype), shape) for name, (dtype, shape) in inputs.items()]
    stored = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "fuzzed", ports, list(map(helper.make_empty_tensor_value_info, outputs)), stored)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


def run_node(node, values, is_wide=False):
    """By onnxruntime. It would keep f16 in f32 between nodes, so it gets one at a time."""
    if is_wide and node.op_type == "Cast" and node.attribute[0].i in map(code_of, FLOATS):
        return values[node.input[0]].astype(np.float64)
    given = {name: values[name] for name in node.input if name}
    ports = {name: (x.dtype, x.shape) for name, x in given.items()}
    try:
        return np.asarray(expected(model_of([node], ports, node.output, {}), *given.values())[0])
    except Exception:
        if not is_wide or all(x.dtype != np.float64 for x in given.values()):
            raise
    with np.errstate(over="ignore"):  # it lacks some operators in f64
        result = run_node(node, {n: x.astype(np.float32) if x.dtype == np.float64 else x for n, x in given.items()})
    return result.astype(np.float64) if result.dtype == np.float32 else result


def run_nodes(nodes, values):
    values = dict(values)
    for node in nodes:
        values[node.output[0]] = run_node(node, values)
    return values


def run_widely(nodes, values, tolerance):
    values = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in values.items()}
    noise = np.random.default_rng(0)
    for node in nodes:
        result = run_node(node, values, is_wide=True)
        if result.dtype.kind == "f":
            with np.errstate(over="ignore"):
                result = np.asarray(result * blur(noise, result.shape, tolerance))
        values[node.output[0]] = result
    return values


class Writer:
    """Draws a model a few nodes at a time, and runs them to see that their operands fit.

    A value is exact if every correct kernel gives the same bits for it. Only such a float is compared or truncated.
    """

    def __init__(self, rng, inputs, is_tame):
        self.rng, self.numbers, self.is_tame = rng, np.random.default_rng(rng.getrandbits(32)), is_tame
        self.values, self.constants, self.nodes, self.tensors = dict(inputs), {}, [], list(inputs)
        self.exact, self.products = set(inputs), set()

    def node(self, operator, *inputs, **attributes):
        node = helper.make_node(operator, inputs, [f"v{len(self.values)}"], **attributes)
        self.values[node.output[0]] = run_node(node, self.values)
        self.nodes.append(node)
        return node.output[0]

    def constant(self, value, dtype=np.int64):
        name = f"c{len(self.values)}"
        self.values[name] = self.constants[name] = np.asarray(value, dtype)
        return name

    def like(self, a):
        """A constant of the same type."""
        dtype = self.values[a].dtype
        return self.constant(draw_values(self.numbers, (), dtype, 0 if self.is_tame else 0.5), dtype)

    def pick(self, test):
        names = [name for name in self.tensors if test(name)]
        return self.rng.choice(names[-3:] if self.rng.random() < 0.6 else names)

    def is_float(self, name):
        return self.values[name].dtype.kind == "f"

    def extent(self, a, axis):
        return self.node("Gather", self.node("Shape", a), self.constant(axis))

    def positions(self, a, axis):
        """Indices into an axis, from a hash of their own places or from data."""
        extent = self.extent(a, axis)
        places = self.node("Range", self.constant(0), extent, self.constant(1))
        hashed = self.node("Mul", places, self.constant(self.rng.choice([3, -5, 1103515245, 2**62 + 1])))
        source = self.rng.choice([hashed, self.node("Cast", "i", to=code_of(np.int64))])
        return self.node("Mod", source, extent, fmod=0)

    def moved(self, a, b, axis):
        rng, node, constant = self.rng, self.node, self.constant
        bounds = [[rng.choice(BOUNDS)], [rng.choice(BOUNDS[:-3])], [axis], [rng.choice([1, 1, 2, -1, -3])]]
        widths, border = [rng.randrange(3), rng.randrange(3)], rng.choice(["constant", "edge"])
        return [
            lambda: node("Slice", a, *map(constant, bounds)),
            lambda: node("Transpose", a),
            lambda: node("Flatten", a, axis=axis),
            lambda: node("Concat", a, b, axis=axis),
            lambda: node("Pad", a, constant(widths), self.like(a), constant([axis]), mode=border),
            lambda: node("Trilu", a, constant(rng.choice(BOUNDS[:-2])), upper=rng.randrange(2)),
            lambda: node("Gather", a, self.positions(a, axis), axis=axis),
            lambda: node("Where", node("Cast", self.pick(self.exact.__contains__), to=code_of(bool)), a, b),
            lambda: node("Cast", a, to=code_of(rng.choice(FLOATS))),
            lambda: node("Neg", a),
        ]

    def tested(self, a, b, axis):
        rng, node = self.rng, self.node
        dtype, axes = self.values[a].dtype, self.constant([axis] if self.values[a].ndim else [])

        def ordered(x):
            """ONNX does not say how NaN ranks."""
            return node("Where", node("IsNaN", x), self.constant(1, dtype), x) if self.is_float(x) else x

        def bounded():
            return node("Clip", ordered(a), self.constant(0, dtype), self.constant(100, dtype))

        return [
            lambda: node(rng.choice(["Less", "LessOrEqual", "Equal", "Greater"]), a, b),
            lambda: node("Equal", x := ordered(a), node("ReduceMax", x, axes)),
            lambda: node(rng.choice(["ArgMax", "ArgMin"]), ordered(a), axis=axis, select_last_index=rng.randrange(2)),
            lambda: node(rng.choice(["IsNaN", "IsInf", "Floor", "Ceil", "Round", "Abs", "Relu"]), a),
            lambda: node("Sign", ordered(a)),
            lambda: node(rng.choice(["Min", "Max"]), a, b),
            lambda: node("Cast", bounded() if self.is_float(a) else a, to=code_of(rng.choice([*INTEGERS, bool]))),
        ]

    def of_integers(self, a, b, axis):
        rng, node = self.rng, self.node
        dtype = self.values[a].dtype
        divisor = self.constant(np.int64(rng.choice([3, -7, 100])).astype(dtype), dtype)
        return [
            *(lambda name=name: node(name, a, b) for name in ARITHMETIC),
            lambda: node(rng.choice(["BitwiseAnd", "BitwiseOr", "BitwiseXor", "And", "Xor"]), a, b),
            lambda: node(rng.choice(["Div", "Mod"]), a, divisor),
            lambda: node(
                "BitShift", a, self.constant(rng.randrange(8), dtype), direction=rng.choice(["LEFT", "RIGHT"])
            ),
            lambda: node("CumSum", a, self.constant(axis), reverse=rng.randrange(2), exclusive=rng.randrange(2)),
            lambda: node("MatMul", a, node("Transpose", a)),
            lambda: node("Mul", node("CastLike", self.extent(a, axis), a), b),
        ]

    def smooth(self, a, b, axis):
        rng, node = self.rng, self.node
        forms = [lambda: node(rng.choice(SMOOTH), a)] * 2 + [lambda: node("Div", a, self.like(a))]
        if self.is_tame and self.values[a].ndim:  # a sum of extreme values depends on its order
            forms += [
                lambda: node(rng.choice(["Softmax", "LogSoftmax"]), a, axis=axis),
                lambda: node(rng.choice(["ReduceSum", "ReduceMean", "ReduceL2"]), a, self.constant([axis])),
                lambda: node("MatMul", node("Tanh", a), node("Transpose", node("Tanh", b))),
            ]
        return forms

    def add(self):
        kind = self.rng.choice(["moved", "moved", "tested", "tested", "of_integers", "smooth", "arithmetic"])
        tests = {"tested": self.exact.__contains__, "of_integers": lambda name: not self.is_float(name)}
        test = self.is_float if kind in ("smooth", "arithmetic") else tests.get(kind, lambda name: True)
        a = self.pick(test)
        b = self.pick(lambda name: test(name) and self.values[name].dtype == self.values[a].dtype)
        is_exact, is_fusable = {a, b} <= self.exact and kind != "smooth", not self.products.isdisjoint((a, b))
        b = b if self.rng.random() < 0.6 else self.like(a)
        if kind == "arithmetic":
            name = self.node(operator := self.rng.choice(ARITHMETIC), a, b)
            is_exact, is_fusable = is_exact and (operator == "Mul" or not is_fusable), operator == "Mul"
        else:
            name = self.rng.choice(getattr(self, kind)(a, b, self.rng.randrange(max(self.values[a].ndim, 1))))()
        if 0 < self.values[name].size < 600 and self.values[name].ndim < 5:
            self.tensors.append(name)
            self.exact |= {name} if is_exact or not self.is_float(name) else set()
            self.products |= {name} if is_fusable else set()

    def write(self, length):
        """The nodes that the outputs need, and the outputs."""
        inputs = len(self.tensors)
        while len(self.tensors) < inputs + length:
            try:
                self.add()
            except Exception as error:
                if "ONNXRuntimeError" not in str(error):  # the operands do not fit
                    raise
        outputs = list(dict.fromkeys([*self.tensors[-2:], *self.rng.sample(self.tensors[inputs:], 3)]))
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.insert(0, node)
        return nodes, outputs, {name: array for name, array in self.constants.items() if name in needed}


def check_model(seed, device):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    is_tame, real, whole = rng.random() < 0.4, rng.choice(FLOATS), rng.choice(INTEGERS)
    ports = {"x": (real, ["M", "N"]), "y": (real, ["N"]), "i": (whole, ["M", "N"]), "j": (whole, ["M", 1])}

    def inputs(**sizes):
        return {
            name: draw_values(numbers, [sizes.get(n, n) for n in shape], dtype, 0 if is_tame else 0.3)
            for name, (dtype, shape) in ports.items()
        }

    calls = [inputs(M=5, N=6), inputs(M=7, N=4), inputs(M=rng.choice([1, 3]), N=37)]
    nodes, outputs, constants = Writer(rng, calls[0], is_tame).write(10)
    print(onnx.printer.to_text(proto := model_of(nodes, ports, outputs, constants)))
    dynamic = rng.choice([[], ["M"], ["M", "N"]])
    compiled = nautilus.from_onnx(proto, device=device, dynamic=dynamic)
    for call in calls if dynamic else calls[:1]:
        try:
            wanted = run_nodes(nodes, call | constants)
        except Exception as error:
            assert call is not calls[0] and "ONNXRuntimeError" in str(error)  # the model does not fit these sizes
            continue
        tolerance = 0.02 if any(x.dtype == np.float16 for x in wanted.values()) else 1e-3
        wide = run_widely(nodes, call | constants, tolerance)
        for name, found in zip(outputs, compiled(**call), strict=True):
            print("the output", name)
            assert_as_good(found, wanted[name], wide[name], tolerance)


@pytest.mark.filterwarnings("ignore:each new size is compiled")
@pytest.mark.parametrize("seed", seeds(10))
def test_a_random_model(seed, device):
    check_model(seed, device)
