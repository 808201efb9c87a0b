"""The translation of each operator. One that is not here is translated from its function body, if ONNX gives it one."""

from nautilus.frontends.onnx.nodes import NodeTranslator
from nautilus.frontends.onnx.operators import (
    attention,
    indexing,
    layers,
    maps,
    quantizing,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)

OPERATORS: dict[str, NodeTranslator] = {
    name: translation
    for module in (attention, indexing, layers, maps, quantizing, recurrent, reductions, resizing, shapes, windows)
    for name, translation in module.operator.table.items()
}
