"""Finds the values of an ONNX graph that a test or a rank depends on. `frontends/ops/rounding.py` says why."""

from collections.abc import Iterable, Sequence

from onnx import NodeProto

from nautilus.frontends.onnx.reading import Network, names_read, with_inner
from nautilus.frontends.onnx.tensors import FLOAT_CODES
from nautilus.frontends.ops.rounding import upstream

_TESTS = {
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "ThresholdedRelu"),
    *("Floor", "Ceil", "Round", "Sign", "Mod", "CastLike", "OneHot", "QuantizeLinear"),
    *("ArgMax", "ArgMin", "Hardmax", "TopK"),
}
# Their operands are always rounded, so nothing before them matters.
_PRODUCTS = {"MatMul", "Conv", "ConvTranspose", "Attention"}


def tested_names(network: Network, nodes: Sequence[NodeProto], outputs: Iterable[str]) -> set[str]:
    """The values to round. `outputs` are those of a function or a branch that are tested outside it."""
    makers = {name: node for node in nodes for name in node.output if node.op_type not in _PRODUCTS}
    read = (name for node in nodes if _has_test(network, node) for name in names_read(node))
    return upstream([*outputs, *read], lambda name: names_read(makers[name]) if name in makers else ())


def _has_test(network: Network, node: NodeProto) -> bool:
    """Whether a node tests a value, also in its branches or in the functions that it calls."""

    def called(key: tuple[str, str, str]) -> Iterable[tuple[str, str, str]]:
        return map(_key, body(key))

    def body(key: tuple[str, str, str]) -> list[NodeProto]:
        nodes = network.functions[key].node if key in network.functions else ()
        return [inner for outer in nodes for inner in with_inner(outer)]

    own = list(with_inner(node))
    return any(map(_is_test, [*own, *(x for key in upstream(map(_key, own), called) for x in body(key))]))


def _key(node: NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _is_test(node: NodeProto) -> bool:
    if node.op_type == "Cast":
        return any(attribute.name == "to" and attribute.i not in FLOAT_CODES for attribute in node.attribute)
    return node.op_type in _TESTS or (node.op_type == "MaxPool" and len(node.output) > 1)
