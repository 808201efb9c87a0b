"""The recurrent layers. The product with the inputs is taken for all steps at once, and the rest is a recurrence."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.symbolic import Shape, Size, index
from nautilus.frontends.graph.tensors import Check, GraphTensor, Indices, compute, reduce_over
from nautilus.frontends.graph.views import narrow, permute, reshape, take, transpose, unsqueeze
from nautilus.frontends.onnx.nodes import Node, Registry
from nautilus.frontends.onnx.operators.maps import FORMULAS
from nautilus.frontends.ops.arithmetic import elementwise, full, matmul
from nautilus.frontends.ops.indexing import concatenate, in_range
from nautilus.frontends.ops.recurrences import Steps
from nautilus.lang.ir.expr import Expr

operator = Registry()

_INPUT, _WEIGHTS, _RECURRENCE, _BIAS, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES = range(8)  # the positions of the inputs
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_OWN_FORMULAS = {"Affine": "alpha * x + beta", "ScaledTanh": "alpha * tanh(beta * x)"}
_DEFAULTS: dict[str, tuple[float, ...]] = {  # of alpha and beta, as far as an activation has them
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **{"Affine": (1.0, 0.0), "ScaledTanh": (1.0, 1.0), "HardSigmoid": (0.2, 0.5)},
    **{"LeakyRelu": (0.01,), "ThresholdedRelu": (1.0,), "Elu": (1.0,)},
}

_Activation = Callable[[Expr], Expr]


@dataclass(frozen=True)
class _Cell:
    """One step of one direction. Tensors with an axis of gates have it just before that of the hidden units."""

    node: Node
    direction: int
    projected: GraphTensor  # the step's input times its weights, with the biases that are simply added
    activations: Sequence[_Activation]

    def own(self, position: int) -> GraphTensor | None:
        """This direction's part of an input, with an axis of gates."""
        x = self.node.get(position)
        if x is None:
            return None
        units = self.projected.shape[-1]
        return reshape(take(x, 0, self.direction), (x.shape[1] // units, units, *x.shape[2:]))

    def recurrent(self, hidden: GraphTensor, first: int, gates: int) -> GraphTensor:
        """A state times the recurrent weights of some gates."""
        weights, (batch, units) = self.own(_RECURRENCE), hidden.shape
        assert weights is not None
        weights = narrow(weights, 0, first, gates)

        def term(i: Indices, k: Indices) -> Expr:
            return scalar("h * r", h=hidden[i[0], k[0]], r=weights[i[1], i[2], k[0]])

        return reduce_over("recurrent", "sum", (batch, gates, units), (units,), term)

    def activated(self, name: str, function: int, formula: str, **operands: GraphTensor) -> GraphTensor:
        """A gate: one of the activations, of a formula that is clipped first."""
        x, limit = elementwise(f"{name}_input", formula, self.projected.dtype, **operands), self.node.option("clip")

        def element(i: Indices) -> Expr:
            clipped = x[i] if limit is None else scalar("clamp(x, -limit, limit)", x=x[i], limit=limit)
            return self.activations[function](clipped)

        return compute(name, x.shape, element, x.dtype)

    def input_of(self, gate: int) -> GraphTensor:
        return take(self.projected, 1, gate)


def _simple_step(cell: _Cell, hidden: GraphTensor) -> list[GraphTensor]:
    return [cell.activated("hidden", 0, "x + h", x=cell.input_of(0), h=take(cell.recurrent(hidden, 0, 1), 1, 0))]


def _gru_step(cell: _Cell, hidden: GraphTensor) -> list[GraphTensor]:
    is_late, bias = cell.node.option("linear_before_reset"), cell.own(_BIAS)
    products = cell.recurrent(hidden, 0, 3 if is_late else 2)
    update, reset = (
        cell.activated(name, 0, "x + h", x=cell.input_of(gate), h=take(products, 1, gate))
        for gate, name in enumerate(("update", "reset"))
    )
    if is_late:
        biases = {"b": take(bias, 0, 5)} if bias else {}
        formula = "x + r * (h + b)" if bias else "x + r * h"
        new = cell.activated("candidate", 1, formula, x=cell.input_of(2), r=reset, h=take(products, 1, 2), **biases)
    else:
        product = cell.recurrent(elementwise("kept", "r * h", r=reset, h=hidden), 2, 1)
        new = cell.activated("candidate", 1, "x + h", x=cell.input_of(2), h=take(product, 1, 0))
    return [elementwise("hidden", "(1 - z) * new + z * h", z=update, new=new, h=hidden)]


def _lstm_step(cell: _Cell, hidden: GraphTensor, memory: GraphTensor) -> list[GraphTensor]:
    sums = elementwise("gates", "x + h", x=cell.projected, h=cell.recurrent(hidden, 0, 4))
    peepholes = cell.own(_PEEPHOLES)

    def gate(name: str, at: int, seen: GraphTensor) -> GraphTensor:
        if peepholes is None:
            return cell.activated(name, 0, "z", z=take(sums, 1, at))
        return cell.activated(name, 0, "z + p * c", z=take(sums, 1, at), p=take(peepholes, 0, at), c=seen)

    taken, new = gate("input", 0, memory), cell.activated("candidate", 1, "z", z=take(sums, 1, 3))
    kept = elementwise("forget", "1 - i", i=taken) if cell.node.option("input_forget") else gate("forget", 2, memory)
    memory = elementwise("cell", "f * c + i * new", f=kept, c=memory, i=taken, new=new)
    shown = gate("output", 1, memory)

    def element(i: Indices) -> Expr:
        return scalar("o * c", o=shown[i], c=cell.activations[2](memory[i]))

    return [compute("hidden", hidden.shape, element, hidden.dtype), memory]


@dataclass(frozen=True)
class _Layer:
    gates: int
    activations: tuple[str, ...]  # by default
    states: tuple[int, ...]  # the inputs that give their first values
    step: Callable[..., list[GraphTensor]]


_LAYERS = {
    "RNN": _Layer(1, ("Tanh",), (_HIDDEN,), _simple_step),
    "GRU": _Layer(3, ("Sigmoid", "Tanh"), (_HIDDEN,), _gru_step),
    "LSTM": _Layer(4, ("Sigmoid", "Tanh", "Tanh"), (_HIDDEN, _CELL), _lstm_step),
}


@operator(*_LAYERS)
def _recurrent(node: Node) -> list[GraphTensor]:
    layer, directions = _LAYERS[node.operator], node.choice("direction", _DIRECTIONS)
    is_batch_first = node.choice("layout", {0: False, 1: True}, 0)
    _check_shapes(node, layer, len(directions), is_batch_first)
    activations = list(_activations(node, layer, len(directions)))
    each, found = len(layer.activations), []
    for at, reverse in enumerate(directions):
        found.append(_direction(node, at, reverse, activations[at * each : (at + 1) * each], is_batch_first))
    y, *lasts = (concatenate([unsqueeze(x, -3) for x in parts], -3) for parts in zip(*found, strict=True))
    return [permute(y, (2, 0, 1, 3)), *(transpose(x, 0, 1) for x in lasts)] if is_batch_first else [y, *lasts]


def _check_shapes(node: Node, layer: _Layer, directions: int, is_batch_first: bool) -> None:
    x, recurrence, facts = node[_INPUT], node[_RECURRENCE], node.facts
    node.require(x.rank == recurrence.rank == 3, "X and R must have three axes")
    batch, units = x.shape[0 if is_batch_first else 1], node.option("hidden_size", recurrence.shape[2])
    node.require(facts.is_less(0, units), "it has no hidden units")
    node.require(node.option("clip", 1) > 0, "clip must be positive")
    state, rows = (batch, directions, units) if is_batch_first else (directions, batch, units), layer.gates * units
    shapes: dict[int, Shape] = {
        **{_WEIGHTS: (directions, rows, x.shape[2]), _RECURRENCE: (directions, rows, units), _LENGTHS: (batch,)},
        **{_BIAS: (directions, 2 * rows), _HIDDEN: state, _CELL: state, _PEEPHOLES: (directions, 3 * units)},
    }
    for position, shape in shapes.items():
        if given := node.get(position):
            fits = given.rank == len(shape) and all(map(facts.is_equal, given.shape, shape))
            node.require(fits, f"{node.names[position]} must have the shape {list(shape)}, not {list(given.shape)}")


def _activations(node: Node, layer: _Layer, directions: int) -> Iterator[_Activation]:
    """Those of all directions. Each takes the next alpha and the next beta, if it has any."""
    number, spellings = len(layer.activations) * directions, {name.lower(): name for name in _DEFAULTS}
    names = [x.decode(errors="replace") for x in node.option("activations", ())] or layer.activations * directions
    is_default = node.operator == "RNN" and len(names) == 2  # which is the same for one direction
    node.require(len(names) == number or is_default, f"it needs {number} activations, but it has {len(names)}")
    given = {name: iter(node.option(f"activation_{name}", ())) for name in ("alpha", "beta")}
    for spelt in names[:number]:
        node.require(spelt.lower() in spellings, f"the activation {spelt!r} is not supported")
        name = spellings[spelt.lower()]
        values = {key: next(given[key], default) for key, default in zip(given, _DEFAULTS[name], strict=False)}
        yield partial(_applied, _OWN_FORMULAS.get(name) or FORMULAS[name], values)


def _applied(formula: str, values: dict[str, float], x: Expr) -> Expr:
    return scalar(formula, x=x, **values)


def _direction(
    node: Node, direction: int, reverse: bool, activations: Sequence[_Activation], is_batch_first: bool
) -> list[GraphTensor]:
    """The hidden state at each step, and then the last value of each state."""
    layer, lengths = _LAYERS[node.operator], node.get(_LENGTHS)
    projected = _projected(node, direction, layer.gates)
    projected = transpose(projected, 0, 1) if is_batch_first else projected
    length, batch, _, units = projected.shape
    given = [x and take(x, 1 if is_batch_first else 0, direction) for x in map(node.get, layer.states)]
    firsts = [x or full((batch, units), 0, projected.dtype) for x in given]
    steps = Steps(0 if node.facts.is_equal(length, 0) else length, reverse)
    olds = list(map(steps.carry, firsts))
    news = layer.step(_Cell(node, direction, steps.element(projected), activations), *olds)
    if lengths is None:
        run = steps.run(news, news[:1])
        return [*run.results, *run.lasts]
    if direction == 0:
        node.check(Check(in_range(lengths, length + 1, negative=False).holds, "a sequence's length is out of range"))
    held = [_while_running(steps, lengths, new, old) for new, old in zip(news, olds, strict=True)]
    run = steps.run(held, [_while_running(steps, lengths, held[0], None)])
    return [*run.results, *run.lasts]


def _projected(node: Node, direction: int, gates: int) -> GraphTensor:
    """All inputs times their weights, plus the biases, with an axis of gates."""
    x, bias = node[_INPUT], node.get(_BIAS)
    units: Size = node[_RECURRENCE].shape[2]
    product, rows = matmul(x, transpose(take(node[_WEIGHTS], 0, direction))), gates * units
    if bias is not None:
        shared = 2 * units if node.option("linear_before_reset") else rows  # the reset gate scales the rest

        def both(i: Indices) -> Expr:
            formula = "w + r" if shared == rows else "w + r if i < shared else w"
            return scalar(
                formula, w=bias[direction, i[0]], r=bias[direction, i[0] + index(rows)], i=i[0], shared=shared
            )

        product = elementwise("projected", "p + b", p=product, b=compute("bias", (rows,), both))
    return reshape(product, (*x.shape[:2], gates, units))


def _while_running(steps: Steps, lengths: GraphTensor, x: GraphTensor, after: GraphTensor | None) -> GraphTensor:
    """Gives `x` inside each sequence of the batch, and `after` or zero beyond its length."""

    def element(i: Indices) -> Expr:
        return scalar("x if t < n else y", x=x[i], t=steps.position, n=lengths[i[0]], y=after[i] if after else 0)

    return compute("held" if after else "output", x.shape, element, x.dtype)
