"""Writes `nn.LSTM`, `nn.GRU` and `nn.RNN` as scans. PyTorch would unroll them into operators for each step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch._higher_order_ops.scan import scan_op

from nautilus.frontends.pytorch.whole_attention import is_direct

USES_SCAN = torch.__version__ >= (2, 13)  # older releases refuse a scan that has a linear layer
_ARGUMENTS = 9  # of each function, whether its sequences are packed or not


def _lstm_cell(states: Sequence[Any], x: Any, weight: Any, bias: Any, projection: Any) -> list[Any]:
    taken, kept, new, shown = (x + F.linear(states[0], weight, bias)).unflatten(-1, (4, -1)).unbind(-2)
    memory = kept.sigmoid() * states[1] + taken.sigmoid() * new.tanh()
    hidden = shown.sigmoid() * memory.tanh()
    return [hidden if projection is None else F.linear(hidden, projection), memory]


def _gru_cell(states: Sequence[Any], x: Any, weight: Any, bias: Any, _: None) -> list[Any]:
    x, h = (both.unflatten(-1, (3, -1)).unbind(-2) for both in (x, F.linear(states[0], weight, bias)))
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return [new + update * (states[0] - new)]


def _simple_cell(function: Callable[[Any], Any], states: Sequence[Any], x: Any, *weights: Any) -> list[Any]:
    return [function(x + F.linear(states[0], *weights[:2]))]


_CELLS: dict[Any, Callable[..., list[Any]]] = {
    torch.lstm: _lstm_cell,
    torch.gru: _gru_cell,
    torch.rnn_tanh: partial(_simple_cell, torch.tanh),
    torch.rnn_relu: partial(_simple_cell, torch.relu),
}


def scan_recurrent_layers(module: Any) -> None:
    """Replaces those layers in a graph of Dynamo's, which has them only if its `allow_rnn` is set."""
    calls = (node for node in module.graph.nodes if node.op == "call_function" and node.target in _CELLS)
    found = [node for node in calls if len(node.args) == _ARGUMENTS and isinstance(node.args[3], bool)]  # not packed
    for node in found:
        node.target, node.args = _layers, (node.target.__name__, *node.args)
    if found:
        module.recompile()


def _layers(name: str, x: Any, first: Any, weights: Sequence[Any], *options: Any) -> Any:
    """Stands in for the function of `torch` that has this name."""
    function = getattr(torch, name)
    has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = options
    if torch.is_autocast_enabled(x.device.type) or not is_direct(x, *weights):
        return function(x, first, weights, *options)
    firsts, directions = first if function is torch.lstm else [first], 2 if is_bidirectional else 1
    each, lasts = len(weights) // (layers * directions), []
    x = x.transpose(0, 1) if is_batch_first else x
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, is_training) if layer and dropout else x, []
        for direction in range(directions):
            at = layer * directions + direction
            of_input, of_state, *rest = weights[at * each : (at + 1) * each]
            input_bias, state_bias = rest[:2] if has_biases else (None, None)
            projection = rest[-1] if len(rest) % 2 else None
            projected, states = F.linear(x, of_input, input_bias), [state[at] for state in firsts]
            *last, y = _scanned(_CELLS[function], states, projected, (of_state, state_bias, projection), direction == 1)
            lasts.append(last)
            outputs.append(y)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


def _scanned(
    cell: Callable[..., list[Any]], firsts: Sequence[Any], sequence: Any, weights: Sequence[Any], reverse: bool
) -> list[Any]:
    """The last states, and then the hidden state at each step. Some `weights` may be None."""

    def step(*arguments: Any) -> list[Any]:
        x, *given = arguments[len(firsts) :]
        states = cell(arguments[: len(firsts)], x, *(None if w is None else given.pop(0) for w in weights))
        return [*states, states[0].clone()]  # no result of a step may be another

    firsts = [x.clone(memory_format=torch.contiguous_format) for x in firsts]
    others = tuple(weight for weight in weights if weight is not None)
    *lasts, y = (scan_op if USES_SCAN else _unrolled)(step, firsts, [sequence.flip(0) if reverse else sequence], others)
    return [*lasts, y.flip(0) if reverse else y]


def _unrolled(step: Callable[..., list[Any]], states: list[Any], sequences: list[Any], others: Any) -> list[Any]:
    """Does what `scan_op` does, with operators for each step."""
    outputs = []
    for x in sequences[0].unbind():
        *states, y = step(*states, x, *others)
        outputs.append(y)
    return [*states, torch.stack(outputs)]
