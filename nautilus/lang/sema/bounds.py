"""Bounds inference: finds the region of each stage, from the outputs backwards, and proves that reads are in bounds.

A region is a box, so it may hold points that no output needs. A read that is out of bounds only at such points is not
the author's mistake: it is given a `pad`, so that the whole box can be computed. So is a read whose proof needs the
definition of the stage that gives its subscript, or needs arithmetic on scalars not to overflow. A rank is
checked in the same way, and clamped where a read would be padded.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from nautilus.errors import ProgramError
from nautilus.lang.arith.magnitudes import Monomial
from nautilus.lang.arith.overflow import FARTHEST_INDEX, Wrapping, unwrapped
from nautilus.lang.arith.prover import Givens, Prover
from nautilus.lang.arith.simplify import SAFE, simplify
from nautilus.lang.ir.algorithm import RANKED, SEARCHES, Range, Reduction, SizeLimit, Stage
from nautilus.lang.ir.dtypes import BOOL
from nautilus.lang.ir.expr import (
    FALSE,
    ZERO,
    Const,
    Expr,
    Op,
    Read,
    Var,
    all_of,
    as_int,
    at_most,
    less,
    maximum,
    minimum,
    nodes,
    select,
    substitute,
)
from nautilus.lang.ir.graphs import components, is_cycle, reachable
from nautilus.lang.ir.limits import MAX_DYNAMIC_SIZE, MAX_EXTENT
from nautilus.lang.ir.printer import print_expr
from nautilus.lang.sema.canonical import canonical, canonical_draft
from nautilus.lang.sema.drafts import Draft, Drafts, check_size, inlined
from nautilus.lang.sema.folds import without_needless_folds
from nautilus.lang.sema.guards import ConditionalRead, bounds_of, clamped, conditional_reads, unless_empty, within
from nautilus.lang.sema.ranks import least_size, most_terms, rank_read, with_found_indices

_MAX_PATHS = 500  # from a stage to the outputs, that are followed to clear one read
_MAX_GATHER = 2**24  # the longest stretch of a stage that is computed for an unguarded subscript from data
_FARTHEST_END = SAFE // 4  # of a region, so that the sum of both ends is safe with room to spare

RegionBox = tuple[tuple[Expr, Expr], ...]
Shapes = Mapping[str, tuple[Expr, ...]]
#: Reads with their guards; for a read of a stage, the boxes that it must stay inside.
AddedGuards = dict[tuple[Expr, str | None], list[RegionBox]]


@dataclass(frozen=True)
class _StageRead:
    """A read of a stage, and the stage that makes it."""

    reader: Draft
    access: ConditionalRead


@dataclass(frozen=True)
class _Proof:
    """Why a read is in bounds."""

    access: ConditionalRead
    form: ConditionalRead  # in which it is in bounds
    boxes: list[RegionBox]  # that it needs of a stage
    needs_guard: bool


class Regions:
    """Infers the regions of one kernel's stages, and turns each Draft into a Stage."""

    def __init__(self, drafts: Drafts, inputs: Shapes, outputs: Shapes, givens: Givens) -> None:
        graph = {draft.name: draft.tensors for draft in drafts.stages} if drafts.recurrent else {}
        self._in_cycles = {name for group in components(graph) if is_cycle(graph, group) for name in group}
        self._results = list(outputs)
        # The named stages of a cycle are computed whole, as outputs are.
        outputs = {**outputs, **{name: drafts.shapes[name] for name in drafts.recurrent & reachable(graph, outputs)}}
        self._drafts, self._outputs, self._givens = drafts, outputs, givens
        self._fixed = {**inputs, **outputs}
        self._shapes = {**drafts.shapes, **self._fixed}
        self._bounds = {**{draft.name: draft.bounds for draft in drafts.stages}, **self._fixed}
        self._endless = drafts.endless_maps()
        self._searches = {x.name: x for x in drafts.stages if x.reduction and x.reduction.kind in SEARCHES}
        self._uses: dict[str, list[_StageRead]] = {}
        self._wanted: dict[str, list[RegionBox]] = {name: [tuple((ZERO, n) for n in outputs[name])] for name in outputs}
        self._inside: dict[str, tuple[Expr, ...]] = {}  # each finished stage's region, as conditions
        self.assumed: dict[Monomial, int] = {}  # see Wrapping
        self.limits: list[SizeLimit] = []  # that ranks need, and reads of the last step of a recurrence

    def stages(self) -> tuple[Stage, ...]:
        """Returns the stages that the outputs need, in the order of the drafts."""
        wanted = (draft for draft in reversed(self._drafts.stages) if draft.name in self._wanted)
        stages = tuple(reversed([self._finish(draft) for draft in wanted]))
        if not self._drafts.recurrent:
            return stages
        needed = reachable({stage.name: stage.tensors for stage in stages}, self._results)
        return tuple(stage for stage in stages if stage.name in needed)

    def _finish(self, draft: Draft) -> Stage:
        """Gives a stage the box that holds all that its readers need, and records what it needs of other stages."""
        boxes, givens = self._wanted[draft.name], self._givens
        axes = tuple(
            Range(name, givens.least(box[axis][0] for box in boxes), givens.greatest(box[axis][1] for box in boxes))
            if boxes
            else Range(name, ZERO, ZERO)
            for axis, name in enumerate(draft.axes)
        )
        inside = self._inside[draft.name] = tuple(test for axis in axes for test in bounds_of(axis))
        if draft.host and draft.name in self._in_cycles:
            draft = self._only_where_read(draft, inside)
        draft, proofs = self._proved(draft, axes)
        added: AddedGuards = {}
        for proof in proofs:
            tensor = proof.access.read.tensor
            if proof.needs_guard:
                added.setdefault((proof.access.read, proof.access.guard), []).extend(proof.boxes)
            if tensor not in self._fixed:
                self._uses.setdefault(tensor, []).append(_StageRead(draft, proof.form))
                self._wanted.setdefault(tensor, []).extend(proof.boxes)
        reduction = draft.reduction and replace(draft.reduction, hull=self._hull(draft.reduction.ranges, inside))
        if reduction and reduction.kind in RANKED:
            reduction = replace(reduction, rank=self._checked_rank(draft, reduction, axes))
        shape = self._shapes.get(draft.name)
        stage = Stage(
            draft.name, axes, draft.dtype, draft.body, reduction, draft.rounded, shape, draft.host, draft.span
        )
        return stage.mapped(lambda expr: self._add_guards(expr, added))

    def _only_where_read(self, draft: Draft, inside: tuple[Expr, ...]) -> Draft:
        """Gives a lifted reduction of a cycle the conditions on its indices under which it is read.

        At the other points of its box it might read elements that come later, as the sums of an LU factorization do.
        """
        assert draft.reduction is not None
        accesses, own = [use.access for use in self._uses[draft.name]], tuple(map(Var, draft.axes))
        if any(access.read.args != own for access in accesses):
            return draft
        shared = [test for test in accesses[0].conditions if all(test in x.conditions for x in accesses)]
        names, prover = {*draft.axes, *self._givens.sizes}, Prover(self._givens, inside)
        tests = [x for x in shared if not x.tensors and x.free <= names and prover.allows(Op("not", (x,), BOOL))]
        if not tests:
            return draft
        where = all_of([*map(simplify, tests), draft.reduction.where])
        narrowed = replace(draft, reduction=replace(draft.reduction, where=where))
        self._drafts.stages[self._drafts.stages.index(draft)] = narrowed
        return narrowed

    def _proved(self, written: Draft, axes: Sequence[Range]) -> tuple[Draft, list[_Proof]]:
        """Returns the stage in canonical form, with a proof for each of its reads.

        A map that is defined on all integers may be read anywhere, even at a subscript from data. It then has no
        region, so its body takes the place of the read.
        """
        inside = self._inside[written.name]
        prover = cache(lambda conditions: Prover(self._givens, inside + conditions))
        first_error: ProgramError | None = None
        while True:
            wrapping, proofs = Wrapping(self._givens.sizes, self.assumed), []
            draft = without_needless_folds(canonical_draft(written, axes, wrapping), prover)
            try:
                for access in conditional_reads(draft.body, draft.reduction):
                    proofs.append(self._prove(draft, access, self._forms(access, wrapping), prover))
            except ProgramError as error:
                first_error, source = first_error or error, self._endless.get(access.read.tensor)
                if source is None or access.guard:
                    raise first_error from None
                written = written.mapped(partial(inlined, name=source.name, axes=source.axes, body=source.value))
                check_size(written.expressions, written.name, written.span)
                if any(source.name in expr.tensors for expr in written.expressions):
                    raise first_error from None
            else:
                return draft, proofs

    def _forms(self, access: ConditionalRead, wrapping: Wrapping) -> Iterator[ConditionalRead]:
        """Yields a read as it stands, and then rewritten in ways that let more be proved."""

        def looked_through(expr: Expr) -> Expr:
            return simplify(canonical(wrapping.mark(self._drafts.looked_through(expr))))

        yield access
        access = access.mapped(looked_through)
        yield access
        if any(expr.free & self._drafts.variables for expr in (access.read, *access.conditions)):
            access = access.mapped(lambda expr: simplify(unwrapped(expr)))
            yield access
        for assumes_terms in (False, True) if access.read.tensor not in self._endless else ():
            if (known := with_found_indices(access, self._searches, self._givens, assumes_terms)) is not access:
                yield known.mapped(looked_through)

    def _checked_rank(self, draft: Draft, reduction: Reduction, axes: Sequence[Range]) -> Expr:
        """Returns the rank of a sort, once it is shown to be below the number of terms wherever it is needed.

        If that holds only from some value of the dynamic sizes on, as for a median, launches check the sizes.
        """
        inside, rank = self._inside[draft.name], reduction.rank
        count, wrapping = most_terms(reduction, self._givens, inside), Wrapping(self._givens.sizes, self.assumed)
        for axis in axes:
            wrapping.enter(axis)
        provers: list[Prover] = []
        for form in self._forms(ConditionalRead(rank_read(rank), None, ()), wrapping):
            prover, (value,) = Prover(self._givens, inside + form.conditions), form.read.args
            ways = prover.escapes(value, count)
            escapes = [(*form.conditions, way) for way in ways]
            is_too_small = partial(self._is_too_small, draft, escapes, count.free)
            least = 0 if not is_too_small(0) else least_size(is_too_small) if count.free else None
            if least is None:
                provers.append(prover)
                continue
            self.limits += [SizeLimit((size,), MAX_DYNAMIC_SIZE, least) for size in sorted(count.free) if least]
            if least:
                ways = [way for way in ways if prover.allows(way, *(at_most(least, Var(x)) for x in count.free))]
            if ways or provers:
                return maximum(minimum(rank, self._givens.ranges.simplify(count - 1)), 0)
            return maximum(rank, 0) if prover.allows(less(value, 0)) else rank
        raise self._rank_error(draft, rank, provers[0], count)

    def _is_too_small(
        self, draft: Draft, escapes: Sequence[tuple[Expr, ...]], sizes: Collection[str], least: int
    ) -> bool:
        """Whether a rank or a read may escape in one of these ways where it is needed, if no size is below `least`."""
        large = [at_most(least, Var(size)) for size in sorted(sizes) if least]
        return any(self._is_reached(draft, (*conditions, *large)) for conditions in escapes)

    def _rank_error(self, draft: Draft, rank: Expr, prover: Prover, count: Expr) -> ProgramError:
        """Returns the error for a rank that cannot be shown to be among the terms."""
        span, (lo, hi) = draft.places.get(rank_read(rank), draft.span), prover.limits(rank)
        hint = f"ranks count from 0: write clamp({print_expr(rank)}, 0, {print_expr(simplify(count - 1))})"
        hint += ", or put a condition around the sort"
        terms = f"{print_expr(count)} {'term' if as_int(count) == 1 else 'terms'}"
        if self._drafts.is_data(rank) or lo is None or hi is None:
            cause = "comes from data" if self._drafts.is_data(rank) else "has no limit that can be shown"
            return ProgramError(f"the rank {print_expr(rank)} {cause}, so it may be outside the {terms}", span, hint)
        return ProgramError(f"the rank {self._values_in_words(rank, lo, hi)}, but the sort has {terms}", span, hint)

    def _values_in_words(self, value: Expr, lo: Expr, hi: Expr) -> str:
        """Says which values a rank or a subscript takes, as in `i + 1 runs from 1 to 8`."""
        runs = f"is {print_expr(lo)}" if lo is hi else f"runs from {print_expr(lo)} to {print_expr(hi)}"
        return f"{print_expr(value)} {runs}" if value.free - self._givens.sizes else runs

    def _prove(
        self,
        draft: Draft,
        access: ConditionalRead,
        forms: Iterator[ConditionalRead],
        prover_for: Callable[[tuple[Expr, ...]], Prover],
    ) -> _Proof:
        """Shows that a read is in bounds in one of its forms."""
        tensor, errors = access.read.tensor, {}
        for form in (form for form in forms if form not in errors):
            prover = prover_for(form.conditions)
            try:
                escapes = self._needs_guard(draft, form, prover)
                boxes = [self._box(draft, form, prover)] if tensor not in self._fixed and prover.is_possible else []
            except ProgramError as error:
                errors[form] = error
                continue
            return _Proof(access, form, boxes, escapes or bool(errors))
        raise errors[access]

    def _hull(self, ranges: Sequence[Range], known: tuple[Expr, ...]) -> tuple[Range, ...]:
        """Returns, for each loop of a reduction, bounds in sizes alone that hold all its values."""
        hull = []
        for range_ in ranges:
            lo_hi = (self._drafts.looked_through(x, x.tensors - self._drafts.tables) for x in (range_.lo, range_.hi))
            known += bounds_of(Range(range_.name, *lo_hi))  # the entries of a table are known
            if self._givens.is_static(range_.lo) and self._givens.is_static(range_.hi):
                hull.append(range_)
                continue
            lo, hi = Prover(self._givens, known).limits(Var(range_.name))
            lo = Const(-SAFE) if lo is None or (as_int(lo) or 0) < -SAFE else lo
            hi = Const(FARTHEST_INDEX) if hi is None or (as_int(hi) or 0) > SAFE else hi
            hull.append(Range(range_.name, lo, self._givens.ranges.simplify(hi + 1)))
        return tuple(hull)

    def _box(self, draft: Draft, access: ConditionalRead, prover: Prover) -> RegionBox:
        """Returns the box of a stage that one read can touch."""
        box, givens = [], self._givens
        for axis, subscript in enumerate(access.read.args):
            lo, hi = prover.limits(subscript)
            if access.guard:
                lo, hi = self._clipped(lo, hi, self._shapes[access.read.tensor][axis], access.guard)
            elif givens.sizes and (hi is None or not _is_affine(subscript)):
                # Products of dynamic sizes have no useful limits, but may be shown to stay inside the stage's extent.
                lengths = self._drafts.lengths.get(access.read.tensor)
                if lengths and (n := lengths[axis]) and not prover.escapes(subscript, n):
                    lo, hi = ZERO, givens.ranges.simplify(n - 1)
            most = _MAX_GATHER if self._drafts.is_data(subscript) and not access.guard else MAX_EXTENT
            is_far = any(abs(as_int(end) or 0) > _FARTHEST_END for end in (lo, hi) if end)
            if lo is None or hi is None or is_far or (as_int(givens.ranges.simplify(hi - lo)) or 0) > most:
                raise self._error(draft, access, axis, prover, None)
            box.append((lo, givens.ranges.simplify(hi + 1)))
        return tuple(box)

    def _clipped(self, lo: Expr | None, hi: Expr | None, length: Expr, guard: str) -> tuple[Expr, Expr]:
        """Returns the first and the last element that a guarded read can touch, from the limits of its subscript."""
        givens = self._givens
        last = givens.ranges.simplify(length - 1)
        lo, hi = lo or ZERO, hi or last
        if last.free and not lo.free and not givens.ranges.simplify(hi - last).free:
            return ZERO, last  # all but a few; the exact ends would nest deeper with each stage of a chain
        lo, hi = givens.greatest([lo, ZERO]), givens.least([hi, last])
        if guard == "edge":
            return givens.greatest([givens.least([lo, last]), ZERO]), givens.least([givens.greatest([hi, ZERO]), last])
        return lo, hi

    def _needs_guard(self, draft: Draft, access: ConditionalRead, prover: Prover) -> bool:
        """Whether a read goes out of bounds at points that no output needs. At any other point that is an error."""
        tensor = access.read.tensor
        if access.guard == "edge":
            empty = [less(length, 1) for length in self._shapes[tensor] if (as_int(length) or 0) < 1]
            if ZERO in self._shapes[tensor] and self._is_reached(draft, access.conditions):
                raise ProgramError(f"{tensor} is empty, so it has no edge", draft.places.get(access.read, draft.span))
            return any(prover.allows(way) for way in empty)
        escapes = False
        for axis, length in enumerate(() if access.guard else self._bounds[tensor]):
            for way in prover.escapes(access.read.args[axis], length) if length else ():
                # The last step of a recurrence is there only if it has steps, which launches then check.
                sizes = sorted(length.free) if length and tensor in self._drafts.recurrent else []
                if self._is_reached(draft, (*access.conditions, way)):
                    if not sizes or self._is_too_small(draft, [(*access.conditions, way)], sizes, 1):
                        raise self._error(draft, access, axis, prover, length)
                    self.limits += [SizeLimit((size,), MAX_DYNAMIC_SIZE, 1) for size in sizes]
                escapes = True
        return escapes and tensor in self._fixed  # any other stage is simply computed beyond its bounds

    def _is_reached(self, draft: Draft, conditions: tuple[Expr, ...]) -> bool:
        """Whether the outputs may need a point of the stage where the conditions hold."""
        stack = [(draft, conditions)]
        for step in range(_MAX_PATHS):
            if not stack:
                return False
            draft, conditions = stack.pop()
            if not Prover(self._givens, self._inside[draft.name] + conditions).allows():
                continue
            if draft.name in self._outputs:
                return True
            local = [r.name for r in draft.reduction.ranges] if draft.reduction else []
            for use in self._uses[draft.name]:
                subscripts, around = use.access.read.args, use.access.conditions
                if use.access.guard == "pad":
                    around += (within(subscripts, self._shapes[draft.name]),)
                elif use.access.guard == "edge":
                    subscripts = clamped(subscripts, self._shapes[draft.name])
                values: dict[str, Expr] = {name: Var(f"{name}'{step}") for name in local}
                values |= zip(draft.axes, subscripts, strict=True)
                stack.append((use.reader, around + tuple(substitute(c, values) for c in conditions)))
        return True

    def _add_guards(self, expr: Expr, added: AddedGuards) -> Expr:
        """Guards the reads that may go out of bounds in the part of the region that no output needs."""
        if not added:
            return expr
        bare: dict[Expr, Expr] = {}  # each node with its operands repaired
        done: dict[Expr, Expr] = {}
        for node in nodes(expr):
            args = [done[arg] for arg in node.args]
            if isinstance(node, Op) and node.name in ("pad", "edge"):
                args[0] = bare[node.args[0]]
            bare[node] = done[node] = node.with_args(tuple(args))
            match node:
                case Read(tensor) if (node, None) in added and tensor in self._fixed:
                    done[node] = Op("pad", (bare[node], Const(0, node.dtype)), node.dtype)
                case Read() if (node, None) in added:
                    done[node] = self._kept_inside(bare[node], added[node, None])
                case Op("edge", (Read(tensor) as read,)) if (read, "edge") in added:
                    done[node] = unless_empty(bare[node], self._shapes[tensor])
        return done[expr]

    def _kept_inside(self, read: Expr, boxes: Sequence[RegionBox]) -> Expr:
        """Makes a read of a stage give 0 outside the smallest box that holds these boxes."""
        tests: list[Expr] = [] if boxes else [FALSE]
        for subscript, ends in zip(read.args, zip(*boxes, strict=True), strict=False):
            lo, hi = self._givens.least(lo for lo, _ in ends), self._givens.greatest(hi for _, hi in ends)
            tests += [at_most(lo, subscript), less(subscript, hi)]
        return select(all_of(tests), read, Const(0, read.dtype))

    def _error(
        self, draft: Draft, access: ConditionalRead, axis: int, prover: Prover, length: Expr | None
    ) -> ProgramError:
        """Returns the error for a subscript that cannot be shown to stay in bounds."""
        tensor, subscript = access.read.tensor, access.read.args[axis]
        span, shown = draft.places.get(access.read, draft.span), print_expr(subscript)
        hint = _guard_hint(tensor)
        lo, hi = prover.limits(subscript)
        if self._drafts.is_data(subscript):
            return unguarded_gather(draft, access.read, subscript)
        if lo is None or hi is None or length is None:
            return ProgramError(f"the subscript {shown} of {tensor} has no limit that can be shown", span, hint)
        cause = f"the subscript {self._values_in_words(subscript, lo, hi)}"
        elements = "element" if as_int(length) == 1 else "elements"
        message = f"{cause}, but axis {axis} of {tensor} has {print_expr(length)} {elements}"
        if sizes := sorted(lo.free | hi.free | length.free):
            hint += f"; a read must be safe for every value of the dynamic {', '.join(sizes)}"
            return ProgramError(f"{tensor} may be read out of bounds: {message}", span, hint)
        return ProgramError(f"{tensor} is read out of bounds: {message}", span, f"{hint}, or with a condition")


def unguarded_gather(draft: Draft, read: Read, subscript: Expr) -> ProgramError:
    """Returns the error for a read at a subscript from data that has no guard."""
    message = f"the subscript {print_expr(subscript)} comes from data, so it may be outside {read.tensor}"
    return ProgramError(message, draft.places.get(read, draft.span), _guard_hint(read.tensor))


def _guard_hint(tensor: str) -> str:
    return f"guard the read with pad({tensor}[...], value) or edge({tensor}[...])"


def _is_affine(subscript: Expr) -> bool:
    """Whether each product has a constant factor, and each quotient and remainder a constant divisor."""
    for node in nodes(subscript):
        match node:
            case Op("mul", (a, b)) if not isinstance(a, Const) and not isinstance(b, Const):
                return False
            case Op("floordiv" | "mod", (_, b)) if not isinstance(b, Const):
                return False
    return True
