"""segment: the rows of a sum go in tiles that each take one operand, where data selects an operand for each row.

`A[t, r, f] = sum(X[t, d] * W[Expert[t, r], f, d] for d)` becomes `A[t_tile, t, f]`. A whole tile has the operand
`W[Group[t_tile], f, d]`, so that is an ordinary batch of matmuls. All sums with the same selector take the same
tiles, and so do the maps between them. Other stages find a row by its slot.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import Algorithm, Range, Reduction, Stage
from nautilus.lang.ir.builtins import GUARDS
from nautilus.lang.ir.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    at_most,
    conjuncts,
    less,
    nodes,
    reads,
    rebuild,
    replace_reads,
    select,
    substitute,
)
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.dependences import Dependences
from nautilus.schedule.rewrite.computation import (
    Computation,
    Interleaving,
    Stages,
    clamp,
    extent_of,
    factors,
    regions_of,
)
from nautilus.schedule.rewrite.row_tiles import laid_out
from nautilus.schedule.rewrite.selectors import GROUP, ByKey, Selection, Selector, at_rows, selections
from nautilus.schedule.rewrite.tables import StageMaker, TiledStage, at, between, over, span_of, with_stages


def segmented(algorithm: Algorithm, stage: Stage, selection: Selection, size: int) -> Algorithm:
    """The algorithm with tiles of `size` rows, for all the stages that share this one's selector."""
    return _Segmenter(algorithm, stage, selection, size).result()


def followers(algorithm: Algorithm, selector: Selector) -> dict[str, Selection]:
    """The sums whose operands this selector picks, each with how it does so."""
    regions = regions_of(algorithm)
    found = ((x.name, selection) for x in algorithm.stages for selection in selections(x, regions))
    return {name: selection for name, selection in found if selection.selector == selector}


def tile_name(algorithm: Algorithm, row: str) -> str:
    return fresh(f"{row}_tile", {index.name for stage in algorithm.stages for index in stage.indices})


class _Segmenter:
    def __init__(self, algorithm: Algorithm, leader: Stage, selection: Selection, size: int) -> None:
        self.algorithm, self.selector, self.size = algorithm, selection.selector, size
        self.sums, self.maker = followers(algorithm, self.selector), StageMaker(algorithm, leader.name, leader.span)
        row = selection.rows[0]
        others = {x.name for stage in algorithm.stages if stage.name in self.sums for x in stage.indices}
        is_free = all(row in x.rows or row not in self._indices(name) for name, x in self.sums.items())
        place = row if is_free else fresh(row, others)
        self.layout = laid_out(self.selector, tile_name(algorithm, row), place, size, self.maker)
        self.tiles = self.layout.tiles
        self.here = Var(self.tiles.tile.name), Var(self.tiles.place.name)
        #: for each stage in tiles: where its row axes were, and its value at a tile, a place and its other subscripts
        self.tiled: dict[str, tuple[list[int], Callable[..., Expr]]] = {}
        self.operands: dict[tuple[Expr, tuple[Expr, ...]], Read] = {}
        graph = Dependences.as_written(algorithm)
        self.feeding = {name for other in self.sums for name in graph.ancestors(other)}
        self.shaped = {x.name for x in algorithm.outputs} | {x.name for x in algorithm.stages if x.shape is not None}

    def _indices(self, name: str) -> set[str]:
        return {index.name for stage in self.algorithm.stages if stage.name == name for index in stage.indices}

    def result(self) -> Algorithm:
        for stage in self.algorithm.stages:
            if (selection := self.sums.get(stage.name)) and any(x.name == selection.group for x in stage.axes):
                self._sum_over_rows(stage, selection)
            elif selection:
                self._in_tiles(stage, selection.rows, selection)
            elif rows := self._rows_between(stage):
                self._in_tiles(stage, rows, None)
            else:
                self.maker.made.append(stage.mapped(lambda expr: replace_reads(expr, self._by_slot)))
        return with_stages(self.algorithm, self.maker.made)

    def _rows_between(self, stage: Stage) -> Sequence[str]:
        """The row indices of a map that stands between two of the sums; none for any other stage."""
        if stage.reduction or stage.name not in self.feeding or stage.name in self.shaped:
            return ()
        for read in (read for read in reads(stage.body) if read.tensor in self.tiled):
            rows = [getattr(read.args[position], "name", "") for position in self.tiled[read.tensor][0]]
            ranges = {Range(row, ZERO, extent) for row, extent in zip(rows, self.selector.extents, strict=True)}
            others = {axis.name for axis in stage.axes} - {*rows}
            if len({*rows}) == len(rows) and ranges <= {*stage.axes} and self.tiles.place.name not in others:
                return rows
        return ()

    # Reads.

    def _by_slot(self, read: Read) -> Expr:
        """A read of a stage that may now be in tiles, at any row."""
        if read.tensor not in self.tiled:
            return read
        slot = at(self.layout.slots, *(read.args[position] for position in self.tiled[read.tensor][0]))
        return self._at_place(read, slot // self.size, slot % self.size)

    def _at_place(self, read: Read, tile: Expr, place: Expr) -> Expr:
        positions, value = self.tiled[read.tensor]
        return value(tile, place, *(x for position, x in enumerate(read.args) if position not in positions))

    def _moved(self, expr: Expr, rows: Sequence[str], known: Mapping[Expr, Expr]) -> Expr:
        """Rewrites an expression of a row in terms of a tile and a place. `known` has replacements for some parts."""
        own: list[Expr] = [Var(row) for row in rows]
        values = dict(zip(own, self.tiles.rows, strict=True))
        # Keys lead only to real rows, but the last tile between offsets may reach beyond them.
        inside = TRUE if isinstance(self.selector, ByKey) else less(self.tiles.rows[0], self.selector.extents[0])
        bare: dict[Expr, Expr] = {}  # each read, before anything was put around it

        def rule(old: Expr, new: Expr) -> Expr:
            if isinstance(old, Op) and old.name in GUARDS:
                return known.get(old) or new.with_args((bare[old.args[0]], *new.args[1:]))
            if not isinstance(old, Read) or not isinstance(new, Read):
                return known.get(old) or values.get(old, new)
            bare[old] = new
            tiled = self.tiled.get(old.tensor)
            is_at_own_row = tiled is not None and [old.args[position] for position in tiled[0]] == own
            if is_at_own_row and old not in known:
                return self._at_place(new, *self.here)
            pairs = zip(old.args, new.args, strict=True)
            safe = self._by_slot(at(new, *(clamp(x, self.selector.groups) if was in known else x for was, x in pairs)))
            return known.get(old) or (safe if old.free.isdisjoint(rows) else select(inside, safe, Const(0, old.dtype)))

        return rebuild(expr, rule)

    def _by_group(self, stage: Stage, selection: Selection) -> tuple[Stage, dict[Expr, Expr]]:
        """The sum with an index for a row's group, and that index's value in a tile.

        A tile's group is its rows' key only within the groups: all keys below share -1, and all above one value too.
        So it stands for the key as a subscript among the groups, and in tests too if the key has no other use.
        """
        group, groups = self.layout.group, self.selector.groups
        if selection.group or not isinstance(self.selector, ByKey):
            return stage, {Var(selection.group): clamp(group, groups)}
        key = at_rows(self.selector.key, [Var(row) for row in selection.rows])

        def in_subscripts(old: Expr, new: Expr) -> Expr:
            if not isinstance(old, Read):
                return new
            axes = zip(old.args, new.args, self.maker.regions[old.tensor], strict=True)
            subscripts = (
                GROUP if was is key and (axis.lo, extent_of(axis)) == (ZERO, groups) else x for was, x, axis in axes
            )
            return new.with_args(tuple(subscripts))

        def in_tests(old: Expr, new: Expr) -> Expr:
            if isinstance(old, Op) and old.name in ("lt", "le", "gt", "ge") and key in old.args:
                is_left = old.args[0] is key
                other = old.args[1] if is_left else old.args[0]
                limit = other + int((old.name in ("le", "gt")) == is_left)  # the test is `key < limit`, or its opposite
                if self.maker.sizes.proves(all_of([at_most(0, limit), at_most(limit, groups)])):
                    return new.with_args(tuple(GROUP if x is key else x for x in old.args))
            return new

        partly = stage.mapped(lambda expr: rebuild(expr, in_subscripts))
        wholly = partly.mapped(lambda expr: rebuild(expr, in_tests))
        return partly if any(key in nodes(x) for x in wholly.expressions) else wholly, {GROUP: group}

    def _with_gathered_operands(
        self, term: Expr, stage: Stage, rows: Sequence[str], known: Mapping[Expr, Expr]
    ) -> Expr:
        """A term in tiles. Each factor of the rows that is not in tiles becomes a stage, which can be stored."""
        changed = dict(known)
        for factor in factors(term) if isinstance(self.selector, ByKey) else ():
            others = [x for x in stage.indices if x.name in factor.free and x.name not in rows]
            is_of_rows = not factor.free.isdisjoint(rows) and len(others) == 1 and bool(factor.tensors)
            is_in_tiles = isinstance(factor, Read) and factor.tensor in self.tiled
            if is_of_rows and not is_in_tiles and known.keys().isdisjoint(nodes(factor)):
                is_guarded = stage.reduction is not None and stage.reduction.where is not TRUE
                safe = self.maker.with_safe_reads(factor, stage.indices) if is_guarded else factor
                changed[factor] = self._gathered(safe, rows, others[0])
        return self._moved(term, rows, changed)

    def _gathered(self, factor: Expr, rows: Sequence[str], along: Range) -> Read:
        value = self._moved(factor, rows, {})
        key = substitute(value, {along.name: Var(".along")}), (along.lo, along.hi)
        if key not in self.operands:
            source = min(
                (read.tensor for read in reads(factor) if along.name in read.free), default=min(factor.tensors)
            )
            name, axes = self.maker.name(f"{source}_rows"), (self.tiles.tile, self.tiles.place, along)
            stage = TiledStage(name, axes, value.dtype, value, span=self.maker.span, is_used=self.tiles.is_used)
            self.operands[key] = self.maker.add(stage)
        return at(self.operands[key], *self.here, Var(along.name))

    # Stages.

    def _in_tiles(self, stage: Stage, rows: Sequence[str], selection: Selection | None) -> None:
        """Puts a stage in tiles. One that must keep its shape, or that also sums over rows, reads a new one."""
        body, reduction, names = self._moved(stage.body, rows, {}), stage.reduction, [x.name for x in stage.axes]
        summed = [x for x in (reduction.ranges if reduction else ()) if x.name in rows]
        if selection and reduction:
            grouped, known = self._by_group(stage, selection)
            assert grouped.reduction is not None
            body = self._with_gathered_operands(grouped.body, stage, rows, known)
            terms = [x for x in reduction.ranges if x.name not in (*rows, selection.group)]
            where = all_of(x for x in conjuncts(grouped.reduction.where) if x not in selection.tests)
            reduction = over("sum", *terms, where=self._moved(where, rows, known))
        keeps_name = stage.name not in self.shaped and not summed and not stage.rounded
        name = stage.name if keeps_name else self.maker.name(f"{stage.name}_tiles")
        rest, host = [x for x in stage.axes if x.name not in rows], stage.host if keeps_name else stage.name
        axes, is_used = (self.tiles.tile, self.tiles.place, *rest), self.tiles.is_used
        read = self.maker.add(
            TiledStage(name, axes, stage.dtype, body, reduction, host=host, span=stage.span, is_used=is_used)
        )

        def value(*subscripts: Expr) -> Expr:
            """The stage's value at a tile and a place. It is 0 if a condition picks the group, and none holds."""
            group = substitute(self.layout.group, {self.tiles.tile.name: subscripts[0]})
            has_terms = all_of([at_most(0, group), less(group, self.selector.groups)])
            return select(
                has_terms if selection and selection.group else TRUE, at(read, *subscripts), Const(0, read.dtype)
            )

        if keeps_name:
            self.tiled[name] = [names.index(row) for row in rows], value
            return
        slot = at(self.layout.slots, *map(Var, rows))
        whole = value(slot // self.size, slot % self.size, *(Var(x.name) for x in rest))
        self.maker.add(replace(stage, body=whole, reduction=over("sum", *summed) if summed else None))

    def _sum_over_rows(self, stage: Stage, selection: Selection) -> None:
        """Has a sum over the rows of each group walk just the tiles of that group."""
        reduction, first, tile, rows = stage.reduction, self.layout.first, self.tiles.tile, selection.rows
        assert reduction is not None
        assert first is not None
        slot, hull = Var(tile.name), span_of(tile.name, tile.hi * self.size)
        lo, hi = (between(at(first, Var(selection.group) + end), 0, tile.hi) * self.size for end in (1, 2))
        rest = [x for x in reduction.ranges if x.name not in rows]
        tests = (self._moved(x, rows, {}) for x in conjuncts(reduction.where) if x not in selection.tests)
        term, where = self._with_gathered_operands(stage.body, stage, rows, {}), all_of([self.tiles.is_row, *tests])
        by_slot = {tile.name: slot // self.size, self.tiles.place.name: slot % self.size}
        reduction = Reduction("sum", (Range(tile.name, lo, hi), *rest), substitute(where, by_slot), (hull, *rest))
        self.maker.add(replace(stage, body=substitute(term, by_slot), reduction=reduction))


# Maps that read the tiles.


def slots_read(stage: Computation, stages: Stages) -> Read | None:
    """The read by which a map finds the slots of its own rows, all of them."""
    own: dict[Expr, Expr] = {Var(axis.name): axis.hi for axis in stage.axes if axis.lo is ZERO}
    for read in () if stage.reducer else reads(stage.value):
        table = stages.get(read.tensor)
        is_whole = table and [own.get(x) for x in read.args] == [axis.hi for axis in table.axes]
        if table and table.inverse and is_whole and len({*read.args}) == len(read.args):
            return read
    return None


def over_tiles(stage: Computation, slots: Read, stages: Stages, sizes: Ranges) -> Computation:
    """A map with the tiles and their places for loops, so that it can be the epilogue of the sums that it reads."""
    tiles, rows = stages[slots.tensor].inverse, [min(x.free) for x in slots.args]
    assert tiles is not None
    tile = replace(tiles.tile, name=fresh(f"{rows[0]}_tile", [axis.name for axis in stage.axes]))
    place = replace(tiles.place, name=rows[0])
    names = {tiles.tile.name: Var(tile.name), tiles.place.name: Var(place.name)}
    values: dict[Expr, Expr] = {x: substitute(row, names) for x, row in zip(slots.args, tiles.rows, strict=True)}
    slot = Var(tile.name) * place.hi + Var(place.name)
    value = rebuild(stage.value, lambda old, new: slot if old is slots else values.get(old, new))
    subscripts = tuple(values.get(Var(axis.name), Var(axis.name)) for axis in stage.axes)
    return replace(
        stage,
        axes=(tile, place, *(axis for axis in stage.axes if axis.name not in rows)),
        value=(sizes | {place.name: (0, sizes.bounds(place.hi)[1] - 1)}).simplify(value),
        interleaving=Interleaving(stage.axes, subscripts, (), substitute(tiles.is_row, names)),
        is_used=substitute(tiles.is_used, names),
    )
