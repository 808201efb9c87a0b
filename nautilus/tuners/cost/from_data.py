"""What estimates assume about values that are read from data: the lengths of loops, and the subscripts of gathers."""

import math
from collections.abc import Mapping

from nautilus.codegen.ir.tile import Map, TileKernel, Uniform, sources, steps, walk
from nautilus.lang.arith.simplify import Ranges, evaluate
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import Const, Expr, Op, Read, Var, nodes, reads, rebuild, replace_reads, rewrite, substitute
from nautilus.schedule.plan.plan import MemorySpace

_LONGEST = 2**31  # iterations of any loop
_LENGTHS = (0, *(2**power for power in range(32)))  # values to try for a length that is read


def traced(access: Read, kernel: TileKernel) -> Read:
    """Replaces each index that the kernel keeps on the chip by what it was loaded from.

    After `s[n, d] = At[n]`, the access `Y[s[n, d], d]` becomes `Y[At[n], d]`, which shows that a row stays together.
    """

    def origin(read: Read) -> Expr:
        if kernel.tiles[read.tensor].space == MemorySpace.GLOBAL:
            return read
        writers = [step for step in steps((*kernel.loader, *kernel.body)) if step.target.tensor == read.tensor]
        if not writers or not all(isinstance(step, Map) for step in writers):
            return read
        places = zip(writers[-1].target.args, read.args, strict=False)
        return substitute(writers[-1].value, {axis.name: at for axis, at in places if isinstance(axis, Var)})

    if not any(arg.tensors for arg in access.args):
        return access
    return access.with_args(tuple(replace_reads(arg, origin) for arg in access.args))


def direct_variables(subscript: Expr) -> frozenset[str]:
    """The variables that move a subscript other than through data: `j` in `Start[i] + j`."""
    if not subscript.tensors:
        return subscript.free
    outside = nodes(subscript, enter=lambda node: not isinstance(node, Read))
    return frozenset(node.name for node in outside if isinstance(node, Var))


def assumed_bound(bound: Uniform, kernel: TileKernel, typical: Mapping[str, int]) -> int:
    """Guesses a loop's start or count that depends on data. `typical` has values for sizes and for outer loops.

    Rows that divide one array among them, as those of a sparse matrix do, get equal shares. Any other loop is as long
    as the data could make it: a cache of keys is full, and a window is whole.
    """
    uniforms = {node.name: node for node in walk((*kernel.loader, *kernel.body)) if isinstance(node, Uniform)}
    starts = {name: uniforms[name].value for name in bound.value.free if name in uniforms}
    if bound.typical and not starts:  # the length of a list
        return bound.typical
    value, most = substitute(bound.value, starts), min(kernel.ranges().intervals[bound.name][1], _LONGEST)
    ends = reads(bound.value)
    if ends and len(reads(value)) > 1 and any(_is_divided(uniforms[name], kernel) for name in starts):
        rows = max(math.prod(evaluate(extent, typical) for extent in kernel.tiles[x].shape) for x in value.tensors)
        return bound.typical or math.ceil(most / max(rows, 2))
    names: dict[Expr, str] = {read: f"$read{at}" for at, read in enumerate(reads(value))}
    value, known = _with_variables(value, names), {name: (at, at) for name, at in typical.items()}
    # What only the start reads is 0. A window's two ends read the same length, so they move together.
    moving = set(ends or names)
    cases = ({name: (n, n) if read in moving else (0, 0) for read, name in names.items()} for n in _LENGTHS)
    return int(min(max(Ranges(known | case).bounds(value)[1] for case in cases), most))


def _is_divided(start: Uniform, kernel: TileKernel) -> bool:
    """Whether data says where each row's terms start, in arrays that have no axis for the row."""
    rows = {name for read in reads(start.value) for name in read.free}
    accesses = (read for step in steps((*kernel.loader, *kernel.body)) for read in sources(step))
    terms = (x for x in accesses if start.name in x.free and kernel.tiles[x.tensor].space == MemorySpace.GLOBAL)
    return bool(start.value.tensors) and all(rows.isdisjoint(direct_variables(x)) for term in terms for x in term.args)


def _with_variables(value: Expr, names: Mapping[Expr, str]) -> Expr:
    """Puts a variable in the place of each read, and makes all integers i64, for which Ranges has bounds."""

    def widened(node: Expr) -> Expr:
        match node:
            case Op("promote" | "cast", (inner,)) if inner.dtype == I64:
                return inner
            case Op(name, args) if node.dtype.is_integer:
                return Op(name, args, I64)
            case Const(number) if node.dtype.is_integer:
                return Const(number)
        return node

    return rewrite(rebuild(value, lambda old, new: Var(names[old]) if old in names else new), widened)
