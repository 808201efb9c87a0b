"""Merges the last axes of a def's tensors where their rows are not whole vectors, so that accesses can be wide.

`x * y` on [8191, 8191] becomes a def of one axis, and a softmax over the first axis of [256, 8, 25] one of [256, 200].
Two axes merge only if every tensor that has them has them contiguous, and every formula uses them only side by side.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import networkx as nx

from nautilus.frontends.compile.strides import StridedPlace
from nautilus.frontends.compile.to_nau import resolved_stages
from nautilus.frontends.graph.symbolic import SIZE_LIMIT, Shape
from nautilus.frontends.graph.tensors import Check, Computed, GraphTensor, axes, cycle_of, placeholder, tensor_of, terms
from nautilus.frontends.graph.views import count
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.ir.algorithm import RANKED
from nautilus.lang.ir.builtins import GUARDS
from nautilus.lang.ir.expr import Expr, Op, Read, Var, nodes, reads, replace_reads, substitute

#: A tensor, and one of its indices, which is to merge with the next. A formula's terms count on after its axes.
_Seam = tuple[GraphTensor, int]


@dataclass(frozen=True)
class DefArguments:
    """The tensors that a def takes and gives, where each lies, and what the def asserts."""

    inputs: tuple[GraphTensor, ...]
    outputs: tuple[GraphTensor, ...]
    places: Mapping[GraphTensor, StridedPlace]
    checks: tuple[Check, ...]


def coalesced(arguments: DefArguments) -> DefArguments:
    """The same work on the same memory, with fewer axes if that makes some rows longer."""
    places = arguments.places
    odd = [x for x, place in places.items() if _has_odd_rows(place)]
    if not odd or not set(arguments.inputs).isdisjoint(arguments.outputs):
        return arguments
    stages = resolved_stages([*(check.holds for check in arguments.checks), *arguments.outputs], arguments.inputs)
    if any(formula.kind in RANKED or cycle_of(x) or reuses_terms(x, formula) for x, formula in stages.items()):
        return arguments
    classes, merged = _mergeable(stages, places), set[_Seam]()
    for tensor in odd:
        for axis in reversed(range(tensor.rank - 1)):
            wider = merged | classes.get((tensor, axis), set())
            if (tensor, axis) not in wider or not all(_is_short_enough(x, wider) for x, _ in wider):
                break
            merged = wider
    return _rebuilt(arguments, stages, merged) if merged else arguments


def _has_odd_rows(place: StridedPlace) -> bool:
    if len(place.shape) < 2 or not isinstance(length := place.shape[-1], int):
        return False
    return place.strides[-2:] == (length, 1) and length * place.root.dtype.bytes % VECTOR_BYTES != 0


def reuses_terms(tensor: GraphTensor, formula: Computed) -> bool:
    """Whether it is a product or the like, whose tiles are chosen by its axes as they are."""
    long = {i.name for i, extent in zip(axes(tensor.rank), tensor.shape, strict=True) if extent != 1}
    operands = reads(formula.body)
    return formula.kind is not None and len(operands) > 1 and not any(long <= read.free for read in operands)


def _extents(tensor: GraphTensor) -> Shape:
    return (*tensor.shape, *(tensor.source.over if isinstance(tensor.source, Computed) else ()))


def _mergeable(
    stages: Mapping[GraphTensor, Computed], places: Mapping[GraphTensor, StridedPlace]
) -> dict[_Seam, set[_Seam]]:
    """For each seam that may close, all that must close with it."""
    graph, blocked = nx.Graph(), set[_Seam]()
    for tensor in (*places, *stages):
        for at, pair in enumerate(pairwise(_extents(tensor))):
            graph.add_node((tensor, at))
            if at == tensor.rank - 1 or not all(isinstance(extent, int) and extent > 1 for extent in pair):
                blocked.add((tensor, at))
    for tensor, place in places.items():
        gaps = (at for at in range(tensor.rank - 1) if place.strides[at] != place.strides[at + 1] * place.shape[at + 1])
        blocked.update((tensor, at) for at in gaps)
    for stage, formula in stages.items():
        own = (*axes(stage.rank), *terms(len(formula.over)))
        for index in _other_uses(formula):
            if index in own:
                blocked |= {(stage, own.index(index) - 1), (stage, own.index(index))}
        for read in reads(formula.body, formula.where):
            pairs = dict(_matching_seams(stage, own, read))
            graph.add_edges_from(((tensor_of(read), theirs), (stage, ours)) for theirs, ours in pairs.items())
            blocked.update((tensor_of(read), at) for at in range(len(read.args) - 1) if at not in pairs)
            blocked.update((stage, at) for at in _parted_seams(own, read, pairs))
    return {seam: found for found in nx.connected_components(graph) if blocked.isdisjoint(found) for seam in found}


def _matching_seams(stage: GraphTensor, own: Sequence[Expr], read: Read) -> Iterator[tuple[int, int]]:
    """Yields each place where a read has two neighbouring indices of a stage on axes of their extents, and theirs."""
    seams = {pair: at for at, pair in enumerate(pairwise(own))}
    for at, pair in enumerate(pairwise(read.args)):
        if pair in seams and tensor_of(read).shape[at : at + 2] == _extents(stage)[seams[pair] : seams[pair] + 2]:
            yield at, seams[pair]


def _parted_seams(own: Sequence[Expr], read: Read, matching: Collection[int]) -> Iterator[int]:
    """Yields the seams of a stage that must stay open, since a read has the index on only one side of each."""
    for at, subscript in enumerate(read.args):
        if subscript in own and at not in matching:
            yield own.index(subscript)
        if subscript in own and at - 1 not in matching:
            yield own.index(subscript) - 1


def _other_uses(formula: Computed) -> Iterator[Expr]:
    """Yields the variables that stand anywhere but as a whole subscript of a read with no guard."""
    yield from (root for root in (formula.body, formula.where) if isinstance(root, Var))
    for node in nodes(formula.body, formula.where):
        if isinstance(node, Op):
            parts = (*node.args, *node.args[0].args) if node.name in GUARDS else node.args
            yield from (part for part in parts if isinstance(part, Var))


def _runs(tensor: GraphTensor, merged: set[_Seam]) -> list[list[int]]:
    """The indices of a tensor, grouped into those that become one."""
    runs: list[list[int]] = []
    for at in range(len(_extents(tensor))):
        if (tensor, at - 1) not in merged:
            runs.append([])
        runs[-1].append(at)
    return runs


def _is_short_enough(tensor: GraphTensor, merged: set[_Seam]) -> bool:
    lengths = (count(_extents(tensor)[at] for at in run) for run in _runs(tensor, merged) if len(run) > 1)
    return all(isinstance(length, int) and length < SIZE_LIMIT for length in lengths)


def _rebuilt(arguments: DefArguments, stages: Mapping[GraphTensor, Computed], merged: set[_Seam]) -> DefArguments:
    """Writes each tensor again, with the last index of each run in place of the run."""
    new: dict[GraphTensor, GraphTensor] = {}

    def kept(tensor: GraphTensor) -> list[int]:
        return [run[-1] for run in _runs(tensor, merged) if run[-1] < tensor.rank]

    def shorter(read: Read) -> Read:
        return new[tensor_of(read)][[read.args[at] for at in kept(tensor_of(read))]]

    for tensor in (*arguments.inputs, *stages):
        runs, rank = _runs(tensor, merged), len(kept(tensor))
        extents = tuple(count(_extents(tensor)[at] for at in run) for run in runs)
        if (formula := stages.get(tensor)) is None:
            new[tensor] = placeholder(tensor.name, extents[:rank], tensor.dtype)
            continue
        old, fewer = (*axes(tensor.rank), *terms(len(formula.over))), (*axes(rank), *terms(len(runs) - rank))
        names = {old[run[-1]].name: index for run, index in zip(runs, fewer, strict=True)}
        body, where = (substitute(replace_reads(expr, shorter), names) for expr in (formula.body, formula.where))
        source = Computed(body, formula.kind, extents[rank:], where)
        new[tensor] = GraphTensor(extents[:rank], tensor.dtype, source, tensor.name)
    return DefArguments(
        tuple(new[x] for x in arguments.inputs),
        tuple(new[x] for x in arguments.outputs),
        {
            new[x]: replace(place, shape=new[x].shape, strides=tuple(place.strides[at] for at in kept(x)))
            for x, place in arguments.places.items()
        },
        tuple(replace(check, holds=new[check.holds]) for check in arguments.checks),
    )
