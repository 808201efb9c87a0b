"""Gives some consumers a copy of a stage to themselves, so that each kernel can compute it again, and none stores it.

The maps between the stage and those consumers are copied too. A copy has the consumer's own indices for its axes: the
read `S[4 * g + r, i, j]` in a sum over `r` and `i` for each `g` and `j` becomes `S_copy[g, j, r, i]`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from nautilus.lang.arith.simplify import Ranges, linear
from nautilus.lang.ir.algorithm import Algorithm, Range, Stage, needed_stages
from nautilus.lang.ir.expr import (
    Expr,
    Op,
    Read,
    Var,
    as_int,
    at_most,
    maximum,
    minimum,
    reads,
    replace_reads,
    rewrite,
    select,
    substitute,
)
from nautilus.lang.sema.guards import within
from nautilus.schedule.names import fresh
from nautilus.schedule.problem import UNKNOWN_EXTENT
from nautilus.schedule.rewrite.computation import clamp, extent_of, intervals_of, regions_of, size_ranges


class _ObstacleError(Exception):
    """Says why a stage cannot be copied."""


def cloned(algorithm: Algorithm, source: str, consumers: Sequence[str]) -> Algorithm | str:
    """The algorithm in which the consumers share one copy of a stage; or what stands in the way."""
    found = _cloned(algorithm, source, consumers)
    return _cloned(_widened(algorithm, source), source, consumers) if isinstance(found, str) else found


def _cloned(algorithm: Algorithm, source: str, consumers: Sequence[str]) -> Algorithm | str:
    cloning = _Cloning(algorithm, source, consumers)
    if cloning.chain.isdisjoint(name for x in consumers for name in cloning.stages[x].tensors):
        return "none of them reads it, or only through another reduction"
    try:
        changed = {name: cloning.with_copies(cloning.stages[name]) for name in consumers}
    except _ObstacleError as obstacle:
        return str(obstacle)
    stages: list[Stage] = []
    for stage in algorithm.stages:
        stages += cloning.copies.get(stage.name, [])
        if stage.name not in cloning.kept:
            stages.append(changed.get(stage.name, stage))
    return replace(algorithm, stages=needed_stages(stages, algorithm.outputs))


def _widened(algorithm: Algorithm, source: str) -> Algorithm:
    """Gives a stage, the maps after it and their producers the whole ranges of their operands, as far as they can.

    A mask cuts regions short: under `j <= i`, no score is needed beyond the last query. A consumer's loops go on there.
    """
    regions, sizes = regions_of(algorithm), Ranges(size_ranges(algorithm))
    names, stages = maps_after(source, algorithm), list(algorithm.stages)
    for stage in reversed(stages):
        if stage.name in names:
            names |= stage.tensors
    for at, stage in enumerate(stages):
        has_fixed_terms = not stage.reduction or stage.reduction.ranges == stage.reduction.hull
        if stage.name in names and stage.shape is None and has_fixed_terms:
            operands = reads(*stage.expressions)
            ends = {x: end for read in operands for x, end in zip(read.args, regions[read.tensor], strict=True)}
            wider = replace(stage, axes=tuple(_wider(x, ends.get(Var(x.name), x), sizes) for x in stage.axes))
            known = sizes | intervals_of(_in_tile_order(wider), sizes)
            if all(_is_inside(read, _in_tile_order(wider), regions, known) for read in operands):
                stages[at], regions[stage.name] = wider, wider.axes
    return replace(algorithm, stages=tuple(stages))


def _wider(axis: Range, other: Range, sizes: Ranges) -> Range:
    """An axis with the ends of another range, if that contains it."""
    contains = _is_at_most(other.lo, axis.lo, sizes) and _is_at_most(axis.hi, other.hi, sizes)
    return replace(other, name=axis.name) if contains else axis


def _is_at_most(a: Expr, b: Expr, sizes: Ranges) -> bool:
    """Proves a <= b, also where `a` is a minimum or a maximum, plus a constant."""
    form = linear(a)
    match list(form.terms.items()):
        case [(Op("min" | "max" as name, parts), 1)]:
            return (any if name == "min" else all)(_is_at_most(x + form.constant, b, sizes) for x in parts)
    return sizes.proves(at_most(a, b))


def maps_after(source: str, algorithm: Algorithm) -> set[str]:
    """A stage, and the maps that it reaches through maps alone. An output ends such a path."""
    found, outputs = {source}, {tensor.name for tensor in algorithm.outputs}
    for stage in algorithm.stages:
        if not stage.reduction and stage.name not in outputs and not stage.body.tensors.isdisjoint(found):
            found.add(stage.name)
    return found


def _in_tile_order(stage: Stage) -> list[Range]:
    """A stage's axes, and then the indices of its terms with the longest last, as a matmul's tile wants them."""
    terms = stage.reduction.hull if stage.reduction else ()
    return [*stage.axes, *sorted(terms, key=lambda index: as_int(extent_of(index)) or UNKNOWN_EXTENT)]


class _Cloning:
    def __init__(self, algorithm: Algorithm, source: str, consumers: Sequence[str]) -> None:
        self.stages = {stage.name: stage for stage in algorithm.stages}
        self.chain = maps_after(source, algorithm).difference(consumers)
        self.copies: dict[str, list[Stage]] = {}  # by the name of the original
        self.kept: set[str] = set()  # the stages whose copy has their own name, and takes their place
        self._suffix, self._regions = consumers[0], regions_of(algorithm)
        self._sizes, self._taken = Ranges(size_ranges(algorithm)), set(self._regions)
        self._private = _private_to(consumers, algorithm)
        self._names: dict[object, str] = {}

    def with_copies(self, reader: Stage) -> Stage:
        """A stage that reads copies in place of the chain's stages."""

        def unguarded(node: Expr) -> Expr:
            if not (isinstance(node, Op) and node.name in ("pad", "edge")):
                return node
            read = node.args[0]
            if not isinstance(read, Read) or read.tensor not in self.chain:
                return node
            shape = self.stages[read.tensor].shape or ()
            clamped = read.with_args(tuple(map(clamp, read.args, shape)))
            return select(within(read.args, shape), clamped, node.args[1]) if node.name == "pad" else clamped

        def copied(read: Read) -> Read:
            return self._copy(read, _in_tile_order(reader)) if read.tensor in self.chain else read

        return reader.mapped(lambda expr: replace_reads(rewrite(expr, unguarded), copied))

    def _copy(self, read: Read, indices: Sequence[Range]) -> Read:
        """A read of the copy that has just the elements of this read. Reads that differ only in names share one."""
        axes = tuple(self._within(index, read) for index in indices if index.name in read.free)
        numbered = {axis.name: Var(f".{at}") for at, axis in enumerate(axes)}
        key = substitute(read, numbered), tuple((axis.lo, axis.hi) for axis in axes)
        if key not in self._names:
            copy = self.with_copies(self._stage_at(read, axes))
            is_as_it_is = read.args == tuple(Var(axis.name) for axis in axes) and read.tensor in self._private
            if is_as_it_is and read.tensor not in self.kept and key[1] == self._ends_of(read.tensor):
                self.kept.add(read.tensor)
                copy = replace(copy, shape=self.stages[read.tensor].shape)
            else:
                copy = replace(copy, name=fresh(f"{read.tensor}_{self._suffix}", self._taken))
            self._taken.add(copy.name)
            self._names[key] = copy.name
            self.copies.setdefault(read.tensor, []).append(copy)
        return Read(self._names[key], tuple(Var(axis.name) for axis in axes), read.dtype)

    def _within(self, index: Range, read: Read) -> Range:
        """The part of an index's range that lies in the region of the stage, if the index is a whole subscript."""
        for at, axis in zip(read.args, self.stages[read.tensor].axes, strict=True):
            if at is Var(index.name) and (index.lo, index.hi) != (axis.lo, axis.hi):
                lo, hi = map(self._sizes.simplify, (maximum(index.lo, axis.lo), minimum(index.hi, axis.hi)))
                index = replace(index, lo=lo, hi=hi)
        return index

    def _ends_of(self, name: str) -> tuple[tuple[Expr, Expr], ...]:
        return tuple((axis.lo, axis.hi) for axis in self.stages[name].axes)

    def _stage_at(self, read: Read, axes: tuple[Range, ...]) -> Stage:
        """The stage that a read is of, with the read's subscripts in place of its axes."""
        stage, known = self.stages[read.tensor], self._sizes | intervals_of(axes, self._sizes)
        if any(at.tensors & self.chain for at in read.args) or not _is_inside(read, axes, self._regions, known):
            raise _ObstacleError(f"a read of {stage.name} is in bounds only by a condition")
        values = {axis.name: subscript for axis, subscript in zip(stage.axes, read.args, strict=True)}
        reduction = stage.reduction
        if reduction:  # its own indices must not hide the new axes
            used = {index.name for index in (*axes, *reduction.ranges)}
            names = {x.name: fresh(x.name, used) if x.name in read.free else x.name for x in reduction.ranges}
            ranges, hull = (
                tuple(replace(x, name=names[x.name]) for x in own) for own in (reduction.ranges, reduction.hull)
            )
            reduction, values = replace(reduction, ranges=ranges, hull=hull), values | {x: Var(names[x]) for x in names}
        copy = replace(stage, axes=axes, reduction=reduction, shape=None, host=None)
        return copy.mapped(lambda expr: known.simplify(substitute(expr, values)))


def _is_inside(read: Read, axes: Sequence[Range], regions: Mapping[str, Sequence[Range]], known: Ranges) -> bool:
    """Whether a read is in its stage's region at each point of the axes."""
    ends: dict[Expr, tuple[Expr, Expr]] = {Var(axis.name): (axis.lo, axis.hi) for axis in axes}
    return all(
        ends.get(at) == (x.lo, x.hi) or (known.bounds(at - x.lo)[0] >= 0 and known.bounds(x.hi - at)[0] > 0)
        for at, x in zip(read.args, regions[read.tensor], strict=True)
    )


def _private_to(consumers: Collection[str], algorithm: Algorithm) -> set[str]:
    """The stages that reach the outputs only through these consumers."""
    public = {tensor.name for tensor in algorithm.outputs}
    for stage in reversed(algorithm.stages):
        if stage.name in public and stage.name not in consumers:
            public |= stage.tensors
    return {stage.name for stage in algorithm.stages} - public
