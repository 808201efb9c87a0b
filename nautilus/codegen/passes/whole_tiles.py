"""Drops the masks of tiles that are whole at all the dynamic sizes that a version serves.

If `M` is a multiple of 4, then `4 * io + ii < M` follows from `io < M // 4`. Intervals cannot see that, for the end of
the loop is no number. So each test is tried at the last iteration of the loops in it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from nautilus.codegen.ir.tile import Body, SerialLoop, TileKernel, Uniform, map_expressions, walk
from nautilus.lang.arith.simplify import Linear, Ranges, linear
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import TRUE, Expr, Op, Var, all_of, rewrite, substitute

_Ends = Mapping[str, list[Expr]]  # for some loops, values that their variables stay below


def drop_whole_masks(kernel: TileKernel) -> TileKernel:
    """Replaces by true each test of bounds that holds even in the last iteration of its loops."""
    sizes = Ranges(kernel.sizes)
    if not any(least > 0 for least, _ in kernel.sizes.values()):
        return kernel
    ranges, uniforms = kernel.ranges(), {x.name: x.value for x in walk(kernel.body) if isinstance(x, Uniform)}

    def ends_of(name: str, extent: Expr) -> _Ends:
        # A pipeline starts its first copies even if the loop is empty, and then only their masks keep them safe.
        known = sizes if extent.free <= kernel.sizes.keys() else ranges
        is_dynamic_and_not_empty = bool(extent.free) and known.bounds(extent)[0] > 0
        return {name: list(_upper_bounds(extent, uniforms))} if is_dynamic_and_not_empty else {}

    def settled(body: Body, ends: _Ends) -> Body:
        def change(expr: Expr) -> Expr:
            return rewrite(expr, lambda node: _settled(node, ends, ranges), lambda node: bool(node.free & ends.keys()))

        return tuple(
            replace(node, body=settled(node.body, {**ends, **ends_of(node.name, node.extent)}))
            if isinstance(node, SerialLoop)
            else map_expressions([node], change)[0]
            for node in body
        )

    in_grid = {name: found for loop in kernel.grid for name, found in ends_of(*loop).items()}
    return replace(kernel, body=settled(kernel.body, in_grid))


def _upper_bounds(extent: Expr, uniforms: Mapping[str, Expr]) -> Iterator[Expr]:
    """Upper bounds of an extent: itself, and for a loop trimmed to the lesser of two counts, each of those."""
    yield extent
    form = linear(uniforms.get(extent.name, extent) if isinstance(extent, Var) else extent)
    for atom, coefficient in form.terms.items():
        if isinstance(atom, Op) and atom.name == "min" and coefficient == 1:
            yield from ((form - Linear({atom: 1}) + linear(arg)).expr for arg in atom.args if not arg.tensors)


def _settled(node: Expr, ends: _Ends, ranges: Ranges) -> Expr:
    """Folds a comparison that always holds, or an `and` or a `select` whose condition has become true."""
    match node:
        case Op("and", parts):
            return all_of(parts) if TRUE in parts else node
        case Op("select", (condition, then, _)) if condition is TRUE and then.dtype == node.dtype:
            return then
        case Op("lt" | "le", (left, right)) if left.dtype == I64 and not node.tensors:
            terms = linear(left - right).terms
            for name in sorted(node.free & ends.keys()):
                only_rises = terms.get(Var(name), 0) > 0 and sum(name in atom.free for atom in terms) == 1
                if only_rises and any(ranges.proves(substitute(node, {name: end - 1})) for end in ends[name]):
                    return TRUE
    return node
