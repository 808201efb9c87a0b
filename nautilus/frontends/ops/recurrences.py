"""Builds recurrences: one step is written as an ordinary graph, and then each of its tensors gets an axis of steps.

    steps = Steps(length)
    state = elementwise("state", "a * h + x", a=steps.element(gates), h=steps.carry(first), x=steps.element(inputs))
    run = steps.run([state], results=[state])

Only the formulas that both need a carry and lead back to it form a `Cycle`. The others are ordinary formulas over all
steps, so a product of a step's input and a weight is one large product.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import networkx as nx

from nautilus.frontends.graph.scalars import converted, scalar
from nautilus.frontends.graph.symbolic import Size
from nautilus.frontends.graph.tensors import (
    Bundle,
    Check,
    Computed,
    Cut,
    Cycle,
    GraphTensor,
    Indices,
    Input,
    Pick,
    Unsupported,
    ancestry,
    axes,
    bundle_of,
    close_formula,
    constant_of,
    cycle_of,
    next_serial,
    open_formula,
    placeholder,
    tensor_of,
    terms,
)
from nautilus.frontends.graph.views import (
    broadcast,
    is_view,
    pick,
    repeated_axes,
    replaced,
    reshape,
    root_of,
    take,
    unsqueeze,
    viewed_as,
)
from nautilus.frontends.ops.arithmetic import elementwise, full, reduce, scan
from nautilus.lang.ir.expr import Expr, Op, Read, Var, replace_reads, substitute


@dataclass(frozen=True)
class Run:
    """What comes of taking all steps."""

    lasts: list[GraphTensor]  # each carry after the last step
    results: list[GraphTensor]  # each with the steps as its first axis, in the order of the sequences
    checks: list[Check]
    made_from: Mapping[GraphTensor, GraphTensor]  # for the new formulas, those of the step


class Steps:
    """A loop over the first axis of some sequences. With `reverse`, it starts at their end.

    A dynamic length must not be 0.
    """

    def __init__(self, length: Size, reverse: bool = False) -> None:
        self.length, self.reverse = length, reverse
        self.start = next_serial()  # the tensors of the step come after it
        self.position = Var(f"\0step{self.start}")  # of the step in the sequences, for use in its formulas
        self.sequences: dict[GraphTensor, GraphTensor] = {}  # by the tensors that stand for their elements
        self.firsts: dict[GraphTensor, GraphTensor] = {}  # by the tensors that stand for the carries

    @property
    def is_first(self) -> Expr:
        """The condition that holds in the step which is taken first."""
        return scalar("t == first", t=self.position, first=self.length - 1 if self.reverse else 0)

    def element(self, sequence: GraphTensor) -> GraphTensor:
        """What a step sees of a sequence."""
        if 0 in repeated_axes(sequence):
            return take(sequence, 0, 0)
        element = placeholder(sequence.name, sequence.shape[1:], sequence.dtype)
        self.sequences[element] = sequence
        return element

    def carry(self, first: GraphTensor) -> GraphTensor:
        """A value that each step gets from the one before it, and the first step from `first`."""
        carry = placeholder("previous", first.shape, first.dtype)
        self.firsts[carry] = first
        return carry

    def run(self, carried: Sequence[GraphTensor], results: Sequence[GraphTensor], checks: Sequence[Check] = ()) -> Run:
        """Takes the steps. Each passes on `carried`, one for each `carry`, gives `results` and makes `checks`."""
        following = dict(zip(self.firsts, carried, strict=True))
        for old, new in following.items():
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                types = [f"{x.dtype}{list(x.shape)}" for x in (old, new)]
                raise Unsupported(f"a step gets a state of {types[0]}, and gives one of {types[1]}")
        if self.length == 0:
            return Run(list(self.firsts.values()), [full((0, *x.shape), 0, x.dtype) for x in results], [], {})
        stacker = _Stacker(self, following, [*results, *(check.holds for check in checks)])
        made = [replace(check, holds=reduce("all", stacker.stacked(check.holds), [0])) for check in checks]
        lasts = list(map(stacker.last, following))
        return Run(lasts, list(map(stacker.stacked, results)), made, stacker.made_from)


def is_flipped(sequence: GraphTensor) -> bool:
    """Whether it is a view whose first axis runs backwards."""
    return isinstance(sequence.source, Pick) and any(cut.axis == 0 and cut.step < 0 for cut in sequence.source.cuts)


class _Stacker:
    """Gives the axis of steps to each tensor of a step that differs from one step to the next."""

    def __init__(self, steps: Steps, following: Mapping[GraphTensor, GraphTensor], kept: Sequence[GraphTensor]) -> None:
        self._steps, self._following = steps, following
        self._stacks = dict(steps.sequences)
        self.made_from: dict[GraphTensor, GraphTensor] = {}
        wanted = [*following.values(), *kept]
        tensors = [x for x in ancestry([*following, *wanted], self._is_of_step) if self._is_of_step(x)]
        self._readers = Counter([*wanted, *(operand for x in tensors for operand in x.operands)])
        for members, is_cycle in _components(self._dependences(tensors)):
            self._stack(members, Cycle() if is_cycle else Bundle() if bundle_of(members[0]) else None)

    def _is_of_step(self, tensor: GraphTensor) -> bool:
        return tensor.serial > self._steps.start

    def _dependences(self, tensors: Sequence[GraphTensor]) -> "nx.DiGraph[GraphTensor]":
        """Leads from each tensor that varies to its readers, also in the next step. Sequences are left out."""
        graph = nx.DiGraph([(operand, x) for x in tensors for operand in x.operands])
        graph.add_edges_from((new, old) for old, new in self._following.items())
        graph.add_nodes_from(tensors)
        counting = (x for x in tensors if _uses(x, self._steps.position))
        sources = [*self._following, *counting, *(x for x in tensors if x in self._stacks)]
        varying = {x for layer in nx.bfs_layers(graph, sources) for x in layer}
        return graph.subgraph(varying - self._stacks.keys())

    def _stack(self, members: Sequence[GraphTensor], bundle: Bundle | None) -> None:
        """Stacks tensors that may read each other. So all of them are made before any gets its formula."""
        formulas = [x for x in members if not is_view(x)]
        for tensor in formulas:
            if isinstance(tensor.source, Input) and tensor not in self._following:
                raise Unsupported("a step needs an operation that is not translated")
            self._stacks[tensor] = open_formula(tensor.name, (self._steps.length, *tensor.shape), tensor.dtype)
            self.made_from[self._stacks[tensor]] = tensor
        for view in (x for x in members if x not in self._stacks):
            self._stacks[view] = self._view(view)
        for tensor in formulas:
            formula = (
                self._previous(tensor) if tensor in self._following else self._formula(tensor, axes(tensor.rank + 1))
            )
            follows = formula.follows or bundle is not None
            close_formula(self._stacks[tensor], replace(formula, bundle=bundle, follows=follows))

    def stacked(self, tensor: GraphTensor) -> GraphTensor:
        return self._stacks.get(tensor) or broadcast(unsqueeze(tensor, 0), (self._steps.length, *tensor.shape))

    def _view(self, view: GraphTensor) -> GraphTensor:
        base, shape = self._stacks[view.operands[0]], (self._steps.length, *view.shape)
        if not isinstance(view.source, Pick):
            return reshape(base, shape)
        cuts = (cut if cut.axis is None else replace(cut, axis=cut.axis + 1) for cut in view.source.cuts)
        return pick(base, shape, [Cut(0), *cuts])

    def _formula(self, tensor: GraphTensor, at: Indices, over: Indices | None = None) -> Computed:
        """A step's formula, with `at` for the step and its own indices, and `over` for those that it reduces over."""
        formula, position = tensor.source, self._steps.position
        assert isinstance(formula, Computed)
        own = terms(len(formula.over))
        pairs = zip((position, *axes(tensor.rank), *own), (*at, *(over or own)), strict=True)
        names = {old.name: new for old, new in pairs}

        def in_its_step(read: Read) -> Read:
            stack = self._stacks.get(tensor_of(read))
            return stack[(position, *read.args)] if stack else read

        parts = (formula.body, formula.where, formula.rank)
        body, where, rank = (substitute(replace_reads(part, in_its_step), names) for part in parts)
        return Computed(body, formula.kind, formula.over, where, formula.follows, rank=rank)

    def _previous(self, carry: GraphTensor) -> Computed:
        """The formula of a carry: what the step before has passed on, or else its first value."""
        steps, (t, *at) = self._steps, axes(carry.rank + 1)
        first, new = steps.firsts[carry], self.stacked(self._following[carry])
        fill, earlier = constant_of(first), new[(t + 1 if steps.reverse else t - 1, *at)]
        if steps.length == 1:
            return Computed(fill or first[at])
        if fill and not is_view(new):
            return Computed(scalar("pad(x, fill)", x=earlier, fill=fill))
        is_first = substitute(steps.is_first, {steps.position.name: t})
        return Computed(scalar("first if is_first else x", first=fill or first[at], is_first=is_first, x=earlier))

    def last(self, carry: GraphTensor) -> GraphTensor:
        """A carry after all steps. It joins the cycle, so that the other steps' values need not be stored for it."""
        steps, new = self._steps, self._following[carry]
        if term := self._summand(carry):
            return elementwise("total", "first + total", carry.dtype, first=steps.firsts[carry], total=self._sum(term))
        stack = self.stacked(new)
        body = stack[(0 if steps.reverse else steps.length - 1, *axes(new.rank))]
        cycle = cycle_of(root_of(stack))
        return GraphTensor(new.shape, new.dtype, Computed(body, follows=bool(cycle), bundle=cycle), "last")

    def _summand(self, carry: GraphTensor) -> GraphTensor | None:
        """What each step adds to a carry of floats, if nothing sees the partial sums. A weight's gradient is one."""
        new = self._following[carry]
        if not (carry.dtype.is_float and self._readers[carry] == self._readers[new] == 1):
            return None
        match new.source:
            case Computed(Op("add", (Read() as a, Read() as b)), None) if a.args == b.args == axes(new.rank):
                others = [x for x in map(tensor_of, (a, b)) if x is not carry]
                if len(others) == 1 and others[0] in self._stacks and others[0].shape == new.shape:
                    return others[0]
        return None

    def _sum(self, term: GraphTensor) -> GraphTensor:
        """Sums a tensor over the steps. If it is a sum itself, such as a product of matrices, the two become one."""
        root = root_of(term)
        inner = root.source
        if not (isinstance(inner, Computed) and inner.kind == "sum") or bundle_of(self._stacks[root]):
            return reduce("sum", self._stacks[term], [0])
        t, *over = terms(len(inner.over) + 1)
        formula = replace(
            self._formula(root, (t, *axes(root.rank)), tuple(over)), over=(self._steps.length, *inner.over)
        )
        total = GraphTensor(root.shape, root.dtype, formula, root.name)
        self.made_from[total] = root
        return viewed_as(term, total)


def _uses(tensor: GraphTensor, variable: Var) -> bool:
    formula = tensor.source
    return isinstance(formula, Computed) and variable.name in formula.body.free | formula.where.free


def _components(graph: "nx.DiGraph[GraphTensor]") -> Iterable[tuple[list[GraphTensor], bool]]:
    """Yields the tensors that must stay together, in an order of dependence, and whether they form a cycle."""
    tied, bundles = nx.DiGraph(graph), defaultdict[Bundle, list[GraphTensor]](list)
    for tensor in graph:
        if bundle := bundle_of(tensor):
            bundles[bundle].append(tensor)
    for members in bundles.values():
        tied.add_edges_from(pairwise([*members, members[0]]))
    parts = nx.condensation(tied)
    groups = {part: sorted(members, key=lambda x: x.serial) for part, members in parts.nodes(data="members")}
    for part in nx.lexicographical_topological_sort(parts, lambda part: groups[part][0].serial):
        yield groups[part], not nx.is_directed_acyclic_graph(graph.subgraph(groups[part]))


def running_log_sum_exp(x: GraphTensor, axis: int) -> GraphTensor:
    """log(cumsum(exp(x))), which cannot overflow: the sum is kept relative to the running maximum.

    It is rescaled whenever that maximum rises. Such a step is affine in the sum, so it can run as a parallel scan.
    """
    top = scan("max", x, axis)
    total = open_formula("total", x.shape, x.dtype.carrier)
    at = axes(x.rank)
    before = replaced(at, axis, at[axis] - 1)
    weight = "(1 if {0} == top else exp({0} - top))"  # equal infinities have no difference
    step = f"{weight.format('old')} * pad(total, 0) + {weight.format('x')}"
    values = {"x": x[at], "top": top[at], "old": scalar("edge(x)", x=top[before])}
    wide = {name: converted(value, total.dtype) for name, value in values.items()}
    close_formula(total, Computed(scalar(step, total=total[before], **wide), follows=True, bundle=Cycle()))
    return elementwise("log_total", "top + log(total)", x.dtype, top=top, total=total)
