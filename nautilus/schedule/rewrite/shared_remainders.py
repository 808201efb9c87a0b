"""`phases` along an axis: groups the results that share an operand by a remainder, as heads do by `K[h % 8]`.

The axis becomes a remainder and a quotient, in the stage and in all that run along it too. The quotient is then a
plain row of a matmul, for the operand does not vary with it.
"""

from dataclasses import replace

import networkx as nx

from nautilus.lang.arith.simplify import Ranges, simplify
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage
from nautilus.lang.ir.expr import ZERO, Const, Expr, Op, Read, Var, as_int, reads, replace_reads, substitute
from nautilus.schedule.names import fresh
from nautilus.schedule.rewrite.computation import tensor_names


def shared_periods(stage: Stage) -> dict[str, int]:
    """The axes of a reduction that one of its operands takes only a remainder of, each with the divisor."""
    lengths = {axis.name: as_int(axis.hi) or 0 for axis in stage.axes if axis.lo is ZERO}
    terms, found = {index.name for index in stage.reduction.ranges} if stage.reduction else set(), dict[str, int]()
    for read in (read for read in reads(stage.body) if not read.free.isdisjoint(terms)):
        for subscript in read.args:
            match subscript:
                case Op("mod", (Var(name), Const(period))) if 1 < period < lengths.get(name, 0):
                    is_only_there = [name in other.free for other in read.args].count(True) == 1
                    if is_only_there and lengths[name] % period == 0:
                        found[name] = int(period)
    return found


def along_same_axis(algorithm: Algorithm, stage: str, axis: str) -> dict[str, str]:
    """The stages that read each other along an axis, at equal places in equal ranges, each with its name for that.

    Those that are read under a guard are left out, for the guard needs their shape.
    """
    stages, graph = {x.name: x for x in algorithm.stages if x.shape is None or x.name == stage}, nx.Graph()
    graph.add_node((stage, axis))
    for reader in stages.values():
        own: dict[Expr, Range] = {Var(x.name): x for x in reader.axes}
        for read in (read for read in reads(*reader.expressions) if read.tensor in stages):
            pairs = ((own.get(at), theirs) for at, theirs in zip(read.args, stages[read.tensor].axes, strict=True))
            equal = ((a, b) for a, b in pairs if a and (a.lo, a.hi) == (b.lo, b.hi))
            graph.add_edges_from(((reader.name, a.name), (read.tensor, b.name)) for a, b in equal)
    return dict(sorted(nx.node_connected_component(graph, (stage, axis)))) | {stage: axis}


def by_remainders(algorithm: Algorithm, stage: str, axis: str, period: int) -> Algorithm:
    """Splits an axis into remainder and quotient. A reduction that must keep its shape reads a new, split stage."""
    taken = tensor_names(algorithm)
    shaped = {*(x.name for x in algorithm.outputs), *(x.name for x in algorithm.stages if x.shape is not None)}
    axes, stages = along_same_axis(algorithm, stage, axis), list[Stage]()
    parted: dict[str, int] = {}  # for each stage so far that has the two axes, where the quotient stands

    def reread(read: Read) -> Expr:
        if (at := parted.get(read.tensor)) is None:
            return read
        place = read.args[at]
        return read.with_args((place % period, *read.args[:at], place // period, *read.args[at + 1 :]))

    for old in algorithm.stages:
        new = old.mapped(lambda expr: replace_reads(expr, reread))
        if old.name not in axes or (old.name in shaped and not old.reduction):
            stages.append(new)
            continue
        name = fresh(f"{old.name}_phases", taken) if old.name in shaped else old.name
        parted[name] = [x.name for x in old.axes].index(axes[old.name])
        stages.append(replace(_parted(new, parted[name], period), name=name))
        if old.name in shaped:
            stages[-1] = replace(stages[-1], host=None)
            whole = Read(name, tuple(Var(x.name) for x in old.axes), old.dtype)
            stages.append(replace(old, body=reread(whole), reduction=None))
    return replace(algorithm, stages=tuple(stages))


def _parted(stage: Stage, at: int, period: int) -> Stage:
    """A stage with a new first axis for the remainder of one of its axes, which becomes the quotient."""
    axis, indices = stage.axes[at], (*stage.axes, *(stage.reduction.ranges if stage.reduction else ()))
    phase = Range(fresh(f"{axis.name}_phase", [index.name for index in indices]), ZERO, Const(period))
    quotient = replace(axis, hi=simplify(axis.hi // period))
    known, place = Ranges({phase.name: (0, period - 1)}), {axis.name: Var(axis.name) * period + Var(phase.name)}
    changed = stage.mapped(lambda expr: known.simplify(substitute(expr, place)))
    return replace(changed, axes=(phase, *stage.axes[:at], quotient, *stage.axes[at + 1 :]), shape=None)
