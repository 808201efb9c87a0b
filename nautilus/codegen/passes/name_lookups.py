"""Reads each index that is the same for a whole block once, at the top of the innermost loop that changes it.

The load is then long done when a step needs the value, and the step's own arithmetic has a plain variable to work on.
"""

from dataclasses import dataclass, field, replace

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
from nautilus.lang.ir.expr import Expr, Var, rebuild
from nautilus.schedule.plan.plan import MemorySpace


@dataclass
class _Scope:
    """A body, as far as it has been passed."""

    fixed: set[str]  # the variables that it defines
    nodes: list[Node] = field(default_factory=list)
    named: dict[Expr, Var] = field(default_factory=dict)


def name_lookups(kernel: TileKernel) -> TileKernel:
    written = tiles_written(kernel.body)
    changing = written | {updated_by(name) for name in written}
    tables = {name for name, tile in kernel.tiles.items() if tile.space == MemorySpace.GLOBAL} - changing
    ranges, names = kernel.ranges(), (f"$lookup{number}" for number in range(1, 1 << 20))

    def named(value: Expr, scopes: list[_Scope]) -> Var:
        scope = next((x for x in reversed(scopes) if x.fixed & value.free), scopes[0])
        if value not in scope.named:
            scope.named[value] = Var(next(names))
            top = max((at + 1 for at, node in enumerate(scope.nodes) if isinstance(node, Uniform)), default=0)
            scope.nodes.insert(top, Uniform(scope.named[value].name, value, ranges.bounds(value)))
        return scope.named[value]

    def with_names(expr: Expr, scopes: list[_Scope]) -> Expr:
        fixed = set().union(*(scope.fixed for scope in scopes))

        def is_lookup(node: Expr) -> bool:
            is_small = node.dtype == I64 and node in linear(node).terms and ranges.cannot_overflow(node)
            return is_small and node.tensors <= tables and node.free <= fixed

        def rule(old: Expr, new: Expr) -> Expr:
            return new.with_args(tuple(named(x, scopes) if x.tensors and is_lookup(x) else x for x in new.args))

        return rebuild(expr, rule, lambda node: bool(node.tensors) and not is_lookup(node))

    def in_scope(body: Body, scopes: list[_Scope]) -> Body:
        for node in body:
            if isinstance(node, SerialLoop):
                node = replace(node, body=in_scope(node.body, [*scopes, _Scope({node.name})]))
            elif not isinstance(node, Uniform):
                (node,) = map_expressions([node], lambda expr: with_names(expr, scopes))
            elif not node.axes:
                scopes[-1].fixed.add(node.name)
            scopes[-1].nodes.append(node)
        return tuple(scopes[-1].nodes)

    outermost = {*kernel.sizes, *(name for name, _ in kernel.grid)}
    body, loader = (in_scope(nodes, [_Scope({*outermost})]) for nodes in (kernel.body, kernel.loader))
    return replace(kernel, body=body, loader=loader)
