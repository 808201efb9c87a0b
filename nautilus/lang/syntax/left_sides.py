"""Reads what stands left of `->` and `=` with regard to updates: the outputs `X'`, and the brackets of a statement."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from nautilus.errors import ProgramError, suggest
from nautilus.lang.ir.algorithm import updated_by
from nautilus.lang.ir.builtins import CONSTANTS
from nautilus.lang.syntax.ast import Chain, Identifier, Index, Node, Param, ReductionCall, Statement, children


def typed_output(output: Param, params: Sequence[Param]) -> Param:
    """Gives an update the type and the shape of its input. Any other output is returned as it is."""
    name, old = output.name, updated_by(output.name.text)
    if old is None:
        return output
    inputs = {param.name.text: param for param in params if param.shape is not None}
    if old not in inputs:
        raise ProgramError(f"{name.text} updates {old}, which is no input tensor", name.span, suggest(old, inputs))
    if written := output.type or output.default:
        raise ProgramError(f"{name.text} has the type and the shape of {old}", written.span, f"write just {name.text}")
    return replace(inputs[old], name=name)


def stage_statement(target: Identifier, left: Sequence[Node], value: Node, declared: Collection[str]) -> Statement:
    """Builds `target[left] = value`. In an update, each name on the left that is not `declared` is an index."""
    if updated_by(target.text) is None:
        return Statement((target,), tuple(_axis(target, node) for node in left), value)
    indices: dict[str, Index] = {}
    subscripts: list[Node] = []
    for node in left:
        index = _as_index(node)
        if index and index.name.text not in declared:
            if index.hi and indices.get(index.name.text, Index(index.name)).hi:
                raise ProgramError(f"{index.name.text} is bounded twice", index.hi.span)
            if index.hi or index.name.text not in indices:
                indices[index.name.text] = index
            subscripts.append(index.name)
            continue
        subscripts.append(node)
        for name in _free_names(node):
            if name.text not in declared and name.text not in CONSTANTS:
                indices.setdefault(name.text, Index(name))
    return Statement((target,), tuple(indices.values()), value, tuple(subscripts))


def _as_index(node: Node) -> Index | None:
    match node:
        case Identifier():
            return Index(node)
        case Chain((Identifier() as name, bound), (Identifier("<"),)):
            return Index(name, hi=bound)
    return None


def _axis(target: Identifier, node: Node) -> Index:
    if index := _as_index(node):
        return index
    hint = "a scatter is Y[b] = sum(X[n] for n if Bin[n] == b); only an update, as X'[Slot[n]], takes any subscript"
    raise ProgramError(f"each axis of the stage {target.text} must be a plain name", node.span, hint)


def _free_names(node: Node) -> Iterator[Identifier]:
    """Yields the names that an expression uses as values, but for the indices of its own reductions."""
    own = {index.name.text for index in node.indices} if isinstance(node, ReductionCall) else set()
    if isinstance(node, Identifier):
        yield node
    for child in children(node):
        yield from (name for name in _free_names(child) if name.text not in own)
