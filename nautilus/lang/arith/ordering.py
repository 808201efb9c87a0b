"""Finds an order for the elements of a cycle of stages, in which each is computed after those that it reads.

Each stage gets a time that is linear in its axes. A dependence then spans at least some number of steps, and offsets
between the stages can make all of these non-negative if their sum around every cycle is. If every such sum is
positive, one step has no cycle left. Otherwise the dependences that stay inside a step are ordered by an inner sweep.

In order of preference: one sweep along an axis, one skewed sweep, and a sweep along an axis with others inside.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from nautilus.lang.arith.circular import no_order
from nautilus.lang.arith.dependences import cycles, dependences, distance, lag, may_happen
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.arith.time_candidates import along, implied, skews
from nautilus.lang.ir.algorithm import Algorithm, Stage
from nautilus.lang.ir.expr import ZERO, Const, Expr, Var, equal
from nautilus.lang.ir.graphs import components, is_cycle
from nautilus.lang.ir.limits import MAX_RANK
from nautilus.lang.ir.recurrence import Dependence, Sweep

Times = Mapping[str, Expr]
Spans = Mapping[Dependence, int]  # the least steps that each spans, before offsets

_EFFORT = 10_000  # of one search among a list of directions, in times tried; and so much more for each dependence:
_EFFORT_PER_READ = 100
_PROOF_EFFORT = 20  # of a distance that is not uniform


def recurrences(algorithm: Algorithm) -> tuple[Sweep, ...]:
    """Returns the order of each cycle of an algorithm, producers first."""
    return tuple(map(sweep_of, cycles(algorithm.stages)))


def sweep_of(cycle: Sequence[Stage]) -> Sweep:
    """Returns the order of one cycle. Raises a ProgramError if none is found."""
    sweep = _sweep_of(tuple(cycle))
    if sweep is None:
        raise no_order(cycle)
    return sweep


def has_order(cycle: Sequence[Stage]) -> bool:
    """Whether an order is found for a cycle."""
    return _sweep_of(tuple(cycle)) is not None


def in_order(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """Sorts stages with producers first, and with those of each cycle together, in the order of one step."""
    by_name = {stage.name: stage for stage in stages}
    graph = {stage.name: stage.tensors for stage in stages}
    names: list[str] = []
    for group in components(graph):
        names += sweep_of([by_name[name] for name in group]).leaves if is_cycle(graph, group) else group
    return tuple(by_name[name] for name in names)


def shared_axes(cycle: Sequence[Stage]) -> list[dict[str, str]]:
    """Lists the axes that all stages of a cycle have, as their reads line them up. Each has a name in every stage."""
    return list(_Search(cycle, dependences(cycle)).shared_axes())


def batch_axes(cycle: Sequence[Stage]) -> list[dict[str, str]]:
    """Lists the shared axes that no dependence crosses."""
    return _Search(cycle, dependences(cycle)).batch_axes()


@lru_cache(maxsize=256)
def _sweep_of(cycle: tuple[Stage, ...]) -> Sweep | None:
    reads = dependences(cycle)
    if sweep := _Search(cycle, reads).sweep(MAX_RANK):
        return sweep
    real = [read for read in reads if may_happen(read)]  # at these sizes, some conditions may never hold
    body = _step(cycle, real, MAX_RANK) if len(real) < len(reads) else None
    if body and len(body) == 1 and isinstance(body[0], Sweep):
        return body[0]
    return Sweep(tuple((stage.name, ZERO) for stage in cycle), body) if body else None


def _step(stages: Sequence[Stage], reads: Sequence[Dependence], depth: int) -> tuple[Sweep | str, ...] | None:
    """Orders the stages of one step, given the dependences inside it. `depth` more sweeps may be nested."""
    graph: dict[str, set[str]] = {stage.name: set() for stage in stages}
    for read in reads:
        graph[read.reader].add(read.source)
    body: list[Sweep | str] = []
    for group in components(graph):
        if not is_cycle(graph, group):
            body += group
            continue
        inside = [read for read in reads if read.reader in group and read.source in group]
        sweep = _Search([stage for stage in stages if stage.name in group], inside).sweep(depth) if depth else None
        if sweep is None:
            return None
        body.append(sweep)
    return tuple(body)


class _Search:
    """Searches for the times of one strongly connected group of stages. The order of the stages does not sway it."""

    def __init__(self, stages: Sequence[Stage], reads: Sequence[Dependence]) -> None:
        self._stages = {stage.name: stage for stage in stages}
        self._reads = sorted(reads, key=lambda read: read.reader)
        self._touching: dict[str, list[Dependence]] = {name: [] for name in self._stages}
        for read in self._reads:
            for name in {read.reader, read.source}:
                self._touching[name].append(read)
        reads_itself = {read.reader for read in reads if read.reader == read.source}
        self._root = min(stages, key=lambda x: (bool(x.host), -len(x.axes), x.name not in reads_itself, x.name))
        self._visits = [self._root.name]  # each stage after one that it touches
        for name in self._visits:
            neighbours = (other for read in self._touching[name] for other in (read.source, read.reader))
            self._visits += [other for other in dict.fromkeys(neighbours) if other not in self._visits]
        self._effort = 0
        self._proved: set[tuple[Dependence, Expr]] = set()

    def shared_axes(self) -> Iterator[dict[str, str]]:
        for axis in self._root.axes:
            times: dict[str, Expr] = {self._root.name: Var(axis.name)}
            for name in self._visits[1:]:
                times[name] = next(iter(implied(self._stages[name], self._touching[name], self._stages, times)), ZERO)
            names = {name: time.name for name, time in times.items() if isinstance(time, Var)}
            if all(any(x.name == names.get(name) for x in stage.axes) for name, stage in self._stages.items()):
                yield names

    def batch_axes(self) -> list[dict[str, str]]:
        return [
            names
            for names in self.shared_axes()
            if all(lag(read, Var(names[read.reader]), Var(names[read.source])) is ZERO for read in self._reads)
        ]

    def sweep(self, depth: int) -> Sweep | None:
        """Returns the best order that is found, with at most `depth` sweeps inside each other."""
        batch = {names[self._root.name] for names in self.batch_axes()}
        axes = [axis for axis in self._root.axes if axis.name not in batch]
        # Each has the directions to try, whether they must leave no cycle inside a step, and whether the other stages
        # may take any axis for their time, beyond those that their neighbours suggest.
        attempts: list[tuple[Callable[[], list[Expr]], bool, bool]] = [
            (lambda: along(axes), True, False),
            (lambda: skews(axes), True, False),
            (lambda: along(axes), False, False),
            (lambda: along(self._root.axes), True, True),
            (lambda: along(self._root.axes), False, True),
            (lambda: skews(axes), False, False),
        ]
        for directions, is_strict, tries_all_axes in attempts:
            self._effort = _EFFORT + _EFFORT_PER_READ * len(self._reads)
            for direction in directions():
                for times, spans in self._solutions(direction, is_strict, tries_all_axes):
                    inside = self._inside_a_step(times, spans)
                    if is_strict or self._carries_some(times, inside):
                        # Whatever could be ordered before still can inside these steps, so there is no going back.
                        body = _step(list(self._stages.values()), inside, depth - 1)
                        return Sweep(tuple((name, times[name]) for name in self._stages), body) if body else None
        return None

    def _solutions(self, direction: Expr, is_strict: bool, tries_all_axes: bool) -> Iterator[tuple[Times, Spans]]:
        """Yields times, with their offsets, under which no dependence points forwards. It is a depth-first search."""
        stack: list[tuple[Times, Spans, str, Expr]] = [({}, {}, self._root.name, direction)]
        while stack and self._effort > 0:
            earlier, known, name, time = stack.pop()
            times = {**earlier, name: time}
            spans = self._spans(name, times, known, is_strict)
            if spans is None:
                continue
            if len(times) < len(self._visits):
                name, options = self._next_options(times, tries_all_axes)
                stack += [(times, spans, name, option) for option in reversed(options)]
                continue
            offsets = _offsets(spans, is_strict=False)
            assert offsets is not None
            shifted = {read: span + offsets[read.reader] - offsets[read.source] for read, span in spans.items()}
            yield {name: simplify(time + offsets[name]) for name, time in times.items()}, shifted

    def _next_options(self, times: Times, tries_all_axes: bool) -> tuple[str, list[Expr]]:
        """Picks a stage with no time yet, if possible one for which its neighbours suggest some, and those to try."""
        left = [self._stages[name] for name in self._visits if name not in times]
        suggested = ((stage, implied(stage, self._touching[stage.name], self._stages, times)) for stage in left)
        stage, options = next((pair for pair in suggested if pair[1]), (left[0], []))
        if tries_all_axes or not options:
            options = list(dict.fromkeys([*options, *along(stage.axes), ZERO]))
        return stage.name, options

    def _spans(self, name: str, times: Times, known: Spans, is_strict: bool) -> Spans | None:
        """Adds the dependences between a stage and those that have times. Returns None if offsets cannot meet them."""
        self._effort -= 1
        reads = (read for read in self._touching[name] if read.reader in times and read.source in times)
        lags = {read: lag(read, times[read.reader], times[read.source]) for read in reads}
        spans = {**known, **{read: int(steps.value) for read, steps in lags.items() if isinstance(steps, Const)}}
        if _offsets(spans, is_strict) is None:
            return None
        for read in (read for read in lags if read not in spans):
            if (read, lags[read]) not in self._proved:
                self._proved.add((read, lags[read]))
                self._effort -= _PROOF_EFFORT
            least, most = distance(read, times[read.reader], times[read.source])
            if least is None:
                return None
            if most is None or least <= most:
                spans[read] = least
                if _offsets(spans, is_strict) is None:
                    return None
        return spans

    def _inside_a_step(self, times: Times, spans: Spans) -> list[Dependence]:
        """Returns the dependences that may span no steps, each with that as a condition."""
        found = []
        for read in (read for read in self._reads if spans.get(read) == 0):
            steps = lag(read, times[read.reader], times[read.source])
            found.append(read if steps is ZERO else replace(read, conditions=(*read.conditions, equal(steps, 0))))
        return found

    def _carries_some(self, times: Times, inside: Sequence[Dependence]) -> bool:
        """Whether a sweep is of use: some dependence may span steps, so that less is left for the inner ones."""
        return len(inside) < len(self._reads) or any(
            distance(read, times[read.reader], times[read.source])[1] != 0 for read in self._reads
        )


def _offsets(spans: Spans, is_strict: bool) -> dict[str, int] | None:
    """Finds the least offsets with which no span is negative, by Bellman and Ford; None if there are none.

    With `is_strict`, it only tells whether the spans around every cycle have a positive sum.
    """
    offsets = defaultdict[str, int](int)
    names = {read.reader for read in spans}
    scale, margin = (len(names) + 1, 1) if is_strict else (1, 0)
    for _ in range(len(names) + 1):
        is_settled = True
        for read, span in spans.items():
            needed = offsets[read.source] - span * scale + margin
            if needed > offsets[read.reader]:
                offsets[read.reader], is_settled = needed, False
        if is_settled:
            return offsets
    return None
