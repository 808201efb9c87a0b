"""Hoists each load of an index that is the same for a whole block to the top of the innermost loop that changes it.

The load is then long done when a step needs the value, and the step's own arithmetic has a plain variable to work on.
"""

from dataclasses import dataclass, field, replace
from itertools import count

from nautilus.codegen.ir.tile import (
    Body,
    Node,
    SerialLoop,
    TileKernel,
    Uniform,
    map_expressions,
    tiles_written,
)
from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.algorithm import updated_by
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Expr, Var, rewrite
from nautilus.schedule.plan.plan import MemorySpace


@dataclass
class _Scope:
    """The body of a loop, as far as it has been rewritten."""

    fixed: set[str]  # the variables that it defines
    nodes: list[Node] = field(default_factory=list)
    named: dict[Expr, Var] = field(default_factory=dict)


def name_lookups(kernel: TileKernel) -> TileKernel:
    naming, outermost = _Naming(kernel), {*kernel.sizes, *(name for name, _ in kernel.grid)}
    body, loader = (naming.in_scope(nodes, [_Scope({*outermost})]) for nodes in (kernel.body, kernel.loader))
    return replace(kernel, body=body, loader=loader)


class _Naming:
    def __init__(self, kernel: TileKernel) -> None:
        written = tiles_written(kernel.body)
        in_memory = {name for name, tile in kernel.tiles.items() if tile.space == MemorySpace.GLOBAL}
        self.tables = in_memory - written - {updated_by(name) for name in written}
        self.ranges, self.numbers = kernel.ranges(), count(1)

    def in_scope(self, body: Body, scopes: list[_Scope]) -> Body:
        for node in body:
            if isinstance(node, SerialLoop):
                node = replace(node, body=self.in_scope(node.body, [*scopes, _Scope({node.name})]))
            elif not isinstance(node, Uniform):
                (node,) = map_expressions([node], lambda expr: self._with_names(expr, scopes))
            elif not node.axes:
                scopes[-1].fixed.add(node.name)
            scopes[-1].nodes.append(node)
        return tuple(scopes[-1].nodes)

    def _with_names(self, expr: Expr, scopes: list[_Scope]) -> Expr:
        fixed = set().union(*(scope.fixed for scope in scopes))

        def is_lookup(node: Expr) -> bool:
            is_known = node.dtype == I64 and bool(node.tensors) and node.tensors <= self.tables and node.free <= fixed
            return is_known and node in linear(node).terms and self.ranges.cannot_overflow(node)

        def rule(node: Expr) -> Expr:
            return node.with_args(tuple(self._named(x, scopes) if is_lookup(x) else x for x in node.args))

        return rewrite(expr, rule, lambda node: bool(node.tensors) and not is_lookup(node))

    def _named(self, value: Expr, scopes: list[_Scope]) -> Var:
        scope = next((x for x in reversed(scopes) if x.fixed & value.free), scopes[0])
        if value not in scope.named:
            scope.named[value] = Var(f"$lookup{next(self.numbers)}")
            top = max((at + 1 for at, node in enumerate(scope.nodes) if isinstance(node, Uniform)), default=0)
            scope.nodes.insert(top, Uniform(scope.named[value].name, value, self.ranges.bounds(value)))
        return scope.named[value]
