"""Reads a model from a file, from bytes or from memory, and checks it as far as that needs no inputs."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import networkx as nx
import onnx
from onnx import (
    FunctionProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    ValueInfoProto,
    defs,
    external_data_helper,
)

from nautilus.errors import ArgumentError, ProgramError
from nautilus.frontends.graph.tensors import Unsupported
from nautilus.frontends.onnx.operators import OPERATORS
from nautilus.frontends.onnx.tensors import Array, array_of, bytes_of, type_named
from nautilus.lang.ir.dtypes import DType

OLDEST_OPSET = 7  # earlier ones broadcast in another way
NEWEST_OPSET = 29  # a later version of an operator may mean something else, so only its function body is trusted
_OLDEST_SCAN = 9  # the first had an axis for a batch
_WITH_GRAPHS = ("If", "Scan")  # operators whose attributes are translated too

ModelSource = str | os.PathLike[str] | bytes | ModelProto
Schema = Any  # an onnx.defs.OpSchema, whose stubs lack all that concerns function bodies
Opsets = Mapping[str, int]


@dataclass(frozen=True)
class Port:
    """An input. An extent is a number or the name of a size. One that the model leaves unnamed is `input_axis`."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None

    def __str__(self) -> str:
        shape = ["..."] if self.shape is None else map(str, self.shape)
        return f"{self.dtype}[{', '.join(shape)}]"


@dataclass(frozen=True)
class Network:
    """An ONNX model as it has been read."""

    file: str  # for messages
    inputs: tuple[Port, ...]
    outputs: tuple[str, ...]
    nodes: tuple[NodeProto, ...]  # those that the outputs need, in an order in which they can run
    weights: Mapping[str, Array]
    opsets: Opsets
    functions: Mapping[tuple[str, str, str], FunctionProto]

    @property
    def sizes(self) -> list[str]:
        return list(dict.fromkeys(n for port in self.inputs for n in port.shape or () if isinstance(n, str)))


def read(source: ModelSource) -> Network:
    file = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
    model = _loaded(source, file)
    graph = model.graph
    try:
        nodes = in_order(graph.node, [output.name for output in graph.output])
        # DequantizeLinear needs only the values of its operands, so their type may be any.
        dequantized = {name for node in nodes if node.op_type == "DequantizeLinear" for name in node.input}
        used = {name for node in nodes if node.op_type != "DequantizeLinear" for name in names_read(node)}
        used |= {output.name for output in graph.output}
        readers = dict.fromkeys(dequantized, bytes_of) | dict.fromkeys(used, array_of)
        stored = {x.name: x for x in graph.initializer} | {x.values.name: x for x in graph.sparse_initializer}
        network = Network(
            file,
            tuple(_port(value) for value in graph.input if value.name not in stored),
            tuple(output.name for output in graph.output),
            tuple(map(deepcopy, nodes)),  # a reference to one would keep the whole model, with a second set of weights
            {name: readers[name](tensor) for name, tensor in stored.items() if name in readers},
            opsets_of(model.opset_import),
            {(f.domain, f.name, f.overload): deepcopy(f) for f in model.functions},
        )
        _check_operators(network)
    except Unsupported as error:
        raise ProgramError(f"{file}: {error.message}", hint=error.hint) from None
    return network


def _loaded(source: ModelSource, file: str) -> ModelProto:
    if not isinstance(source, str | os.PathLike | bytes | ModelProto):
        kind = type(source).__name__
        raise ArgumentError(f"from_onnx takes a path, bytes or an onnx.ModelProto, not a value of type {kind}")
    try:
        if isinstance(source, bytes):
            source = onnx.load_model_from_string(source)
        model = source if isinstance(source, ModelProto) else onnx.load(file, "protobuf", load_external_data=False)
    except OSError as error:
        raise ProgramError(f"cannot read {file}: {error.strerror or error}") from None
    except Exception as error:  # protobuf's implementations each have their own
        hint = "a file of a few hundred bytes may be a pointer of Git LFS, and a short download is damaged"
        raise ProgramError(f"{file} is not an ONNX model: {error}", hint=hint) from None
    if not model.graph.output:
        raise ProgramError(f"{file} has no graph with outputs")
    if not isinstance(source, ModelProto):
        try:
            _load_external_data(model, Path(file))
        except (OSError, RuntimeError, ValueError, onnx.checker.ValidationError) as error:  # a loop of links too
            raise ProgramError(f"cannot read the external data of {file}: {error}") from None
    return model


def _load_external_data(model: ModelProto, file: Path) -> None:
    """Loads the tensors that a model keeps in other files.

    A data file must lie under the model's folder, or under that of the file which the model is a link to.

    The second is how Hugging Face's cache keeps a model: both of its files are links into one folder of blobs.
    """
    folder = file.absolute().parent
    allowed = folder.resolve(), file.resolve().parent
    for tensor in filter(external_data_helper.uses_external_data, _tensors_in(model)):
        base = folder
        for entry in tensor.external_data:
            if entry.key == "location":
                path = _real_path(folder, entry.value, allowed)
                base, entry.value = path.parent, path.name
        external_data_helper.load_external_data_for_tensor(tensor, str(base))
        tensor.data_location = TensorProto.DEFAULT


def _real_path(folder: Path, location: str, allowed: tuple[Path, ...]) -> Path:
    is_below = not Path(location).is_absolute() and ".." not in Path(location).parts
    if is_below and any(map((path := (folder / location).resolve(strict=True)).is_relative_to, allowed)):
        return path
    raise ValueError(f"{location!r} leads out of the model's folder")


def _tensors_in(message: Any) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors_in(inner)


def _port(value: ValueInfoProto) -> Port:
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        raise Unsupported(f"the input {value.name!r} is not a tensor, and {kind or 'no type'} is not supported")
    declared = value.type.tensor_type
    shape = tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or f"{value.name}_{at}"
        for at, axis in enumerate(declared.shape.dim)
    )
    try:
        return Port(value.name, type_named(declared.elem_type), shape if declared.HasField("shape") else None)
    except Unsupported as error:
        raise Unsupported(f"the input {value.name!r}: {error.message}") from None


def opsets_of(imports: Sequence[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


def domain_of(owner: NodeProto | OperatorSetIdProto) -> str:
    return "" if owner.domain == "ai.onnx" else owner.domain


def with_inner(node: NodeProto) -> Iterator[NodeProto]:
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from with_inner(inner)


def names_read(node: NodeProto) -> set[str]:
    """The values that a node reads, also in its branches."""
    nodes = list(with_inner(node))
    returned = {output.name for inner in nodes for attribute in inner.attribute for output in attribute.g.output}
    return (returned | {name for inner in nodes for name in inner.input}) - {""}


def in_order(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """Sorts the nodes that the outputs need.

    The standard says that files are sorted, but runtimes forgive those that are not.
    """
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    defined = Counter(name for node in nodes for name in node.output if name)
    if len(makers) < defined.total():
        (twice, _), *_ = defined.most_common()
        raise Unsupported(f"two nodes define {twice!r}")
    end = len(nodes)
    graph = nx.DiGraph([(makers[name], end) for name in outputs if name in makers])
    graph.add_node(end)
    graph.add_edges_from((makers[n], at) for at, node in enumerate(nodes) for n in names_read(node) if n in makers)
    needed = graph.subgraph(nx.ancestors(graph, end))
    if not nx.is_directed_acyclic_graph(needed):
        raise Unsupported(f"the graph has a cycle through {nodes[nx.find_cycle(needed)[0][0]].output[0]!r}")
    return [nodes[at] for at in nx.lexicographical_topological_sort(needed)]


def schema_of(node: NodeProto, opsets: Opsets) -> Schema | None:
    domain = domain_of(node)
    if domain not in opsets or not defs.has(node.op_type, opsets[domain], domain):
        return None
    return defs.get_schema(node.op_type, opsets[domain], domain)


def is_translated(schema: Schema) -> bool:
    """Whether Nautilus has its own translation of this version."""
    if schema.domain or schema.name not in (*OPERATORS, *_WITH_GRAPHS) or schema.since_version > NEWEST_OPSET:
        return False
    version: int = schema.since_version
    if schema.name == "Scan":
        return version >= _OLDEST_SCAN
    return version >= OLDEST_OPSET or defs.get_schema(schema.name, OLDEST_OPSET).since_version == version


def _check_operators(network: Network) -> None:
    """Refuses a model with unsupported operators, and names all of them at once."""
    opset, known = network.opsets.get("", 0), defs.onnx_opset_version()
    if opset > known:
        raise Unsupported(f"it has opset {opset}, and the onnx package knows {known}", hint="pip install -U onnx")
    missing, stack, seen = Counter[str](), list(network.nodes), set()
    while stack:
        for node in with_inner(stack.pop()):
            if (key := (node.domain, node.op_type, node.overload)) in network.functions:
                stack += network.functions[key].node if key not in seen else ()
                seen.add(key)
                continue
            schema = schema_of(node, network.opsets)
            if schema is None or not (is_translated(schema) or has_body(schema)):
                version = (
                    f" of opset {opset}" if node.op_type in (*OPERATORS, *_WITH_GRAPHS) and not domain_of(node) else ""
                )
                missing[f"{node.domain}.{node.op_type}".lstrip(".") + version] += 1
    if missing:
        listed = ", ".join(name if uses == 1 else f"{name} ({uses} nodes)" for name, uses in sorted(missing.items()))
        hint = f"onnx.version_converter can bring it to opset {OLDEST_OPSET}" if 0 < opset < OLDEST_OPSET else None
        raise Unsupported(f"these operators are not supported: {listed}", hint=hint)


def has_body(schema: Schema) -> bool:
    return schema.since_version >= OLDEST_OPSET and bool(schema.has_function or schema.has_context_dependent_function)
