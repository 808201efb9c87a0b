"""The dependence graph: inputs and stages are nodes, and each read is an edge from producer to consumer."""

from collections.abc import Mapping
from dataclasses import dataclass

import networkx as nx

from nautilus.lang.ir.algorithm import Algorithm
from nautilus.lang.ir.expr import Expr, Op, Read, nodes
from nautilus.schedule.rewrite.computation import Computation


@dataclass(frozen=True)
class Use:
    """One read, in the reader's own indices."""

    reader: str
    read: Read
    clamped: bool  # it stands in edge(...)


def uses_in(reader: str, *exprs: Expr) -> list[Use]:
    found = [Use(reader, expr, False) for expr in exprs if isinstance(expr, Read)]
    for node in nodes(*exprs, enter=lambda node: bool(node.tensors)):
        clamped = isinstance(node, Op) and node.name == "edge"
        found += [Use(reader, arg, clamped) for arg in node.args if isinstance(arg, Read)]
    return list(dict.fromkeys(found))


class Dependences:
    def __init__(self, reads: Mapping[str, list[Use]]) -> None:
        self._graph = nx.MultiDiGraph()
        self._graph.add_nodes_from(reads)
        for reader, uses in reads.items():
            self._graph.add_edges_from((use.read.tensor, reader, {"use": use}) for use in uses)

    @staticmethod
    def as_written(algorithm: Algorithm) -> "Dependences":
        """The dependences before any stage is inlined."""
        reads = {}
        for stage in algorithm.stages:
            reduction = stage.reduction
            bounds = [reduction.where, *(end for r in reduction.ranges for end in (r.lo, r.hi))] if reduction else []
            reads[stage.name] = uses_in(stage.name, stage.body, *bounds)
        return Dependences(reads)

    @staticmethod
    def of(stages: Mapping[str, Computation]) -> "Dependences":
        """The reads in each stage's innermost loop. Its finish reads only rolled stages and global memory."""
        rolled = {name for name, stage in stages.items() if stage.rolled_into}
        late = {
            name: [x for x in uses_in(name, *stage.late) if x.read.tensor in rolled] for name, stage in stages.items()
        }
        return Dependences({name: uses_in(name, *stage.inner) + late[name] for name, stage in stages.items()})

    def uses_of(self, tensor: str) -> list[Use]:
        return [use for _, _, use in self._graph.out_edges(tensor, data="use")] if tensor in self._graph else []

    def uses_by(self, stage: str) -> list[Use]:
        return [use for _, _, use in self._graph.in_edges(stage, data="use")]

    def consumers(self, tensor: str) -> list[str]:
        return list(self._graph.successors(tensor)) if tensor in self._graph else []

    def ancestors(self, stage: str) -> set[str]:
        return set(nx.ancestors(self._graph, stage))

    def between(self, producer: str, consumer: str) -> set[str]:
        """The stages on a path from one to the other."""
        if producer not in self._graph:
            return set()
        return set(nx.descendants(self._graph, producer)) & set(nx.ancestors(self._graph, consumer))
