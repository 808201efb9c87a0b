"""Tables of constants, such as `Level = [-1.0, 0.5]`.

A table starts as a bounded stage, `Level[i < 2] = lookup(i, -1.0, 0.5)`, and so has the extents, guards, weak type and
proofs of any stage. Once its reads are proved, each becomes the `lookup` itself, which touches no tensor.
"""

from collections.abc import Collection, Sequence
from functools import partial

from nautilus.lang.ir.algorithm import Stage
from nautilus.lang.ir.expr import Expr, Op, rewrite
from nautilus.lang.sema.drafts import inlined
from nautilus.lang.sema.guards import spelt_out
from nautilus.lang.sema.types import fold


def inline_tables(stages: Sequence[Stage], tables: Collection[str]) -> list[Stage]:
    """Replaces each read of one of the tables with its lookup, and drops their stages."""
    found = [stage for stage in stages if stage.name not in tables]
    for table in (stage for stage in stages if stage.name in tables):
        found = [x.mapped(partial(_looked_up, table=table)) if table.name in x.tensors else x for x in found]
    return found


def _looked_up(expr: Expr, table: Stage) -> Expr:
    plain = spelt_out(expr, {table.name: table.shape} if table.shape else {})
    return rewrite(inlined(plain, table.name, [table.axes[0].name], table.body), _folded)


def _folded(node: Expr) -> Expr:
    return fold(node.name, node.args, node.dtype) if isinstance(node, Op) and node.name == "lookup" else node
