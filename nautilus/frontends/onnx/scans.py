"""`Scan`, as a recurrence whose step is the node's body."""

from collections.abc import Callable, Sequence

from nautilus.frontends.graph.symbolic import Shape
from nautilus.frontends.graph.tensors import GraphTensor, axis_of
from nautilus.frontends.graph.views import cropped, flip, permute
from nautilus.frontends.onnx.facts import TranslationFacts
from nautilus.frontends.onnx.nodes import Node
from nautilus.frontends.ops.recurrences import Steps


def translate_scan(node: Node, step: Callable[[Sequence[GraphTensor]], list[GraphTensor]]) -> list[GraphTensor]:
    """Gives the last states, and then the stacked results. `step` translates the body for its inputs."""
    body, facts, scanned = node.option("body"), node.facts, node.option("num_scan_inputs")
    node.require(1 <= scanned <= len(node.inputs), f"it cannot scan {scanned} of {len(node.inputs)} inputs")
    states = len(node.inputs) - scanned
    node.require(len(body.input) == len(node.inputs), f"its body has {len(body.input)} inputs")
    node.require(len(body.output) >= states, f"its body has {len(body.output)} outputs for {states} states")
    inputs, outputs = _options(node, "input", scanned), _options(node, "output", len(body.output) - states)
    sequences = [_moved(x, axis, 0) for x, (axis, _) in zip(node.all[states:], inputs, strict=True)]
    length, reverse = sequences[0].shape[0], inputs[0][1]
    node.require(all(facts.is_equal(x.shape[0], length) for x in sequences), "its sequences differ in length")
    sequences = [_with_shape(x, (length, *x.shape[1:]), facts) for x in sequences]
    steps, earlier = Steps(0 if facts.is_equal(length, 0) else length, reverse), len(facts.checks)
    turned = (x if backwards == reverse else flip(x, 0) for x, (_, backwards) in zip(sequences, inputs, strict=True))
    made = step([*map(steps.carry, node.all[:states]), *map(steps.element, turned)])
    carried = [_with_shape(new, old.shape, facts) for new, old in zip(made, node.all[:states], strict=False)]
    run = steps.run(carried, made[states:], facts.checks[earlier:])
    facts.checks[earlier:] = run.checks
    stacks = zip(run.results, outputs, strict=True)
    return [*run.lasts, *(_moved(x if back == reverse else flip(x, 0), 0, axis) for x, (axis, back) in stacks)]


def _options(node: Node, side: str, number: int) -> list[tuple[int, bool]]:
    """For each scanned input or output, its axis and whether it runs backwards."""
    axes, directions = (node.option(f"scan_{side}_{name}") or [0] * number for name in ("axes", "directions"))
    node.require(len(axes) == len(directions) == number, f"it needs an axis and a direction for {number} {side}s")
    node.require(set(directions) <= {0, 1}, f"scan_{side}_directions must be 0 or 1, but they are {directions}")
    return list(zip(axes, map(bool, directions), strict=True))


def _moved(x: GraphTensor, source: int, destination: int) -> GraphTensor:
    order = list(range(x.rank))
    order.insert(axis_of(destination, x.rank), order.pop(axis_of(source, x.rank)))
    return permute(x, order)


def _with_shape(x: GraphTensor, shape: Shape, facts: TranslationFacts) -> GraphTensor:
    """Spells a tensor's dynamic sizes as those of a shape that is equal in this call. Any other stays as it is."""
    is_equal = x.rank == len(shape) and all(map(facts.is_equal, x.shape, shape))
    return cropped(x, shape) if is_equal else x
