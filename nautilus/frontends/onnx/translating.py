"""Walks a model's nodes, with the bodies of its functions and the branches that are taken, and builds their tensors."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, defs, helper

from nautilus.errors import ArgumentError, NautilusError, ProgramError, suggest
from nautilus.frontends.graph.tensors import GraphTensor, Unsupported
from nautilus.frontends.onnx.facts import TranslationFacts
from nautilus.frontends.onnx.folding import settled, sizes_of
from nautilus.frontends.onnx.nodes import Node
from nautilus.frontends.onnx.operators import OPERATORS
from nautilus.frontends.onnx.reading import (
    Network,
    Opsets,
    Schema,
    has_body,
    in_order,
    is_translated,
    opsets_of,
    schema_of,
)
from nautilus.frontends.onnx.rounding import tested_names
from nautilus.frontends.onnx.scans import translate_scan
from nautilus.frontends.onnx.tensors import CODES, array_of, name_in_schemas
from nautilus.frontends.ops.rounding import rounded
from nautilus.lang.ir.limits import MAX_CALL_DEPTH

_Inputs = Sequence[GraphTensor | None]
_VARIADIC, _SINGLE = defs.OpSchema.FormalParameterOption.Variadic, defs.OpSchema.FormalParameterOption.Single
_FLAGS = {  # runtimes differ on what other values of these mean
    *("keepdims", "noop_with_empty_axes", "select_last_index", "exclusive", "reverse", "largest", "upper", "allowzero"),
    *("ceil_mode", "count_include_pad", "storage_order", "antialias", "exclude_outside", "training_mode", "is_causal"),
    *("input_forget", "linear_before_reset"),
}


@dataclass(frozen=True)
class _GraphScope:
    network: Network
    facts: TranslationFacts
    opsets: Opsets
    values: ChainMap[str, GraphTensor | None]  # None for an input that a function's caller left out
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # the caller's, in a function
    depth: int = 0
    tested: Collection[str] = ()  # the values that are rounded, because a test depends on them

    def __getitem__(self, name: str) -> GraphTensor | None:
        if name and name not in self.values:
            raise Unsupported(f"nothing defines {name!r}")
        return self.values.get(name)


def translate(network: Network, inputs: Sequence[GraphTensor], facts: TranslationFacts) -> list[GraphTensor]:
    values: dict[str, GraphTensor | None] = {
        name: facts.constant(name, array) for name, array in network.weights.items()
    }
    values |= {port.name: tensor for port, tensor in zip(network.inputs, inputs, strict=True)}
    try:
        return _run(network.nodes, network.outputs, _GraphScope(network, facts, network.opsets, ChainMap(values)))
    except Unsupported as error:
        raise ProgramError(f"{network.file}: {error.message}", hint=error.hint) from None


def _run(nodes: Sequence[NodeProto], outputs: Sequence[str], scope: _GraphScope) -> list[GraphTensor]:
    """Translates nodes in order, and gives the outputs.

    `scope.tested` holds those of the outputs that are tested elsewhere.
    """
    scope = replace(scope, tested=tested_names(scope.network, nodes, scope.tested))
    checks = scope.facts.checks
    for proto in nodes:
        earlier = len(checks)
        try:
            results = _results(proto, scope)
            if any(proto.output[len(results) :]):
                raise Unsupported(f"it has {len(proto.output)} outputs, and only {len(results)} can be computed")
        except ArgumentError:  # from fetching an input's values
            raise
        except NautilusError as error:
            raise Unsupported(f"{_label(proto)}: {error.message}", hint=error.hint) from None
        checks[earlier:] = [replace(check, message=f"{_label(proto)}: {check.message}") for check in checks[earlier:]]
        for name, result in zip(proto.output, results, strict=False):
            if name:
                is_rounded = name in scope.tested and result not in scope.facts.constants
                scope.values[name] = rounded(result) if is_rounded else result
    found = [tensor for name in outputs if (tensor := scope[name])]
    if len(found) < len(outputs):
        raise Unsupported(f"one of the outputs {list(outputs)} has no value")
    return found


def _label(proto: NodeProto) -> str:
    place = f"node {proto.name!r}" if proto.name else f"the node for {next(filter(None, proto.output))!r}"
    return f"{place} ({proto.op_type})"


def _tested_inside(proto: NodeProto, outputs: Sequence[str], scope: _GraphScope) -> list[str]:
    """The `outputs` of a function or a branch that the node's graph tests."""
    return [inner for inner, outer in zip(outputs, proto.output, strict=False) if outer in scope.tested]


def _results(proto: NodeProto, scope: _GraphScope) -> Sequence[GraphTensor]:
    facts, inputs = scope.facts, [scope[name] for name in proto.input]
    given = {a.name: scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in proto.attribute}
    attributes = {name: attribute for name, attribute in given.items() if attribute is not None}
    if function := scope.network.functions.get((proto.domain, proto.op_type, proto.overload)):
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        return _called(function, proto, inputs, defaults | attributes, scope)
    schema = schema_of(proto, scope.opsets)
    if schema is None or not (is_translated(schema) or has_body(schema)):
        raise Unsupported("this operator is not supported")
    _check_attributes(schema, attributes)
    _check_inputs(schema, inputs)
    attributes = {n: a.default_value for n, a in schema.attributes.items() if a.default_value.name} | attributes
    if not is_translated(schema):
        return _called(_body(schema, proto, inputs, attributes, scope), proto, inputs, attributes, scope)
    if any(x and facts.varies(x) for x in inputs):  # where constant arithmetic ends, it is worked out
        inputs = [x and settled(x, facts) for x in inputs]
    node = Node(
        schema.name,
        schema.since_version,
        tuple(inputs),
        tuple(parameter.name for parameter in schema.inputs),
        {name: _value(attribute) for name, attribute in attributes.items()},
        max(at + 1 for at, name in enumerate(proto.output) if name),
        facts,
    )
    if schema.name == "If":
        graph = node.option("then_branch" if any(sizes_of(node[0], facts)) else "else_branch")
        return _subgraph(graph, scope, _tested_inside(proto, [x.name for x in graph.output], scope), ())
    if schema.name == "Scan":
        return translate_scan(node, partial(_step, node.option("body"), proto, scope))
    results = OPERATORS[schema.name](node)
    return [results] if isinstance(results, GraphTensor) else results


def _value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _check_attributes(schema: Schema, attributes: Mapping[str, AttributeProto]) -> None:
    declared = schema.attributes
    for name, attribute in attributes.items():
        if name not in declared:
            raise Unsupported(
                f"its version {schema.since_version} has no attribute {name!r}", hint=suggest(name, declared)
            )
        if attribute.type != int(declared[name].type):
            raise Unsupported(f"the attribute {name} must be of type {declared[name].type.name}")
        if name in _FLAGS and attribute.i not in (0, 1):
            raise Unsupported(f"the attribute {name} must be 0 or 1, but it is {attribute.i}")
    for name in declared:
        if declared[name].required and name not in attributes:
            raise Unsupported(f"the attribute {name} is missing")


def _check_inputs(schema: Schema, inputs: _Inputs) -> None:
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Unsupported(f"it cannot take {len(inputs)} inputs")
    parameters, bound = schema.inputs, dict[str, GraphTensor]()
    for at, tensor in enumerate(inputs):
        parameter = parameters[min(at, len(parameters) - 1)]
        if tensor is None:
            if parameter.option in (_SINGLE, _VARIADIC):
                raise Unsupported(f"the input {parameter.name} is missing")
            continue
        if name_in_schemas(tensor.dtype) not in parameter.types:
            raise Unsupported(f"the input {parameter.name} cannot be {tensor.dtype}")
        if parameter.is_homogeneous and (other := bound.setdefault(parameter.type_str, tensor)).dtype != tensor.dtype:
            raise Unsupported(f"the input {parameter.name} is {tensor.dtype}, and an earlier one is {other.dtype}")


def _step(body: GraphProto, proto: NodeProto, scope: _GraphScope, inputs: _Inputs) -> list[GraphTensor]:
    """Translates the body of a Scan. A test in it may depend on any output of an earlier step."""
    is_tested = any(name in scope.tested for name in proto.output) or tested_names(scope.network, body.node, ())
    return _subgraph(body, scope, [x.name for x in body.output] if is_tested else (), inputs)


def _subgraph(graph: GraphProto, scope: _GraphScope, tested: Collection[str], inputs: _Inputs) -> list[GraphTensor]:
    values: dict[str, GraphTensor | None] = {
        x.name: scope.facts.constant(x.name, array_of(x)) for x in graph.initializer
    }
    values |= {port.name: tensor for port, tensor in zip(graph.input, inputs, strict=False)}
    outputs = [output.name for output in graph.output]
    inner = replace(scope, values=scope.values.new_child(values), tested=tested)
    return _run(in_order(graph.node, outputs), outputs, inner)


def _called(
    function: FunctionProto,
    proto: NodeProto,
    inputs: _Inputs,
    attributes: Mapping[str, AttributeProto],
    scope: _GraphScope,
) -> list[GraphTensor]:
    if scope.depth == MAX_CALL_DEPTH:
        raise Unsupported(f"functions call each other more than {MAX_CALL_DEPTH} deep")
    values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
    opsets = {**scope.opsets, **opsets_of(function.opset_import)}
    tested = _tested_inside(proto, function.output, scope)
    inner = _GraphScope(scope.network, scope.facts, opsets, ChainMap(values), attributes, scope.depth + 1, tested)
    wanted = [name for name, theirs in zip(function.output, proto.output, strict=False) if theirs]
    results = dict(zip(wanted, _run(in_order(function.node, wanted), wanted, inner), strict=True))
    # An output that is left out is never read, so any tensor keeps its place.
    return [results.get(name) or results[wanted[0]] for name in function.output[: len(proto.output)] if wanted]


def _body(
    schema: Schema, proto: NodeProto, inputs: _Inputs, attributes: Mapping[str, AttributeProto], scope: _GraphScope
) -> FunctionProto:
    """ONNX's own definition of an operator, which may depend on the node's attributes and types."""
    is_fixed, body = schema.has_function, FunctionProto()
    versions = schema.function_opset_versions if is_fixed else schema.context_dependent_function_opset_versions
    version = max((v for v in versions if v <= scope.opsets[schema.domain]), default=min(versions))
    if is_fixed:
        body.ParseFromString(schema.get_function_with_opset_version(version))
        return body
    node = helper.make_node(
        proto.op_type, [n if x else "" for n, x in zip(proto.input, inputs, strict=True)], proto.output
    )
    for name, attribute in attributes.items():
        node.attribute.append(attribute)
        node.attribute[-1].name = name
    types = [
        helper.make_tensor_type_proto(CODES[x.dtype], [n if isinstance(n, int) else None for n in x.shape])
        if x
        else TypeProto()
        for x in inputs
    ]
    try:
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    except Exception as error:  # whatever the builder throws in C++
        raise Unsupported(f"ONNX cannot expand it: {error}") from None
    if not data:
        raise Unsupported("ONNX has no function body for it with these attributes and types")
    body.ParseFromString(data)
    return body
