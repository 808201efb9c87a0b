"""Prints a graph, or a part of one, as a def of the language."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from nautilus.frontends.graph.scalars import converted
from nautilus.frontends.graph.symbolic import Shape, Size, has_integers, index
from nautilus.frontends.graph.tensors import (
    Check,
    Computed,
    Destination,
    GraphTensor,
    Input,
    Unsupported,
    ancestry,
    axes,
    cycle_of,
    destination_of,
    index_extents,
    tensor_of,
    terms,
)
from nautilus.frontends.graph.views import base_subscripts, index_ranges, is_permutation, root_of
from nautilus.frontends.ops.rounding import is_rounded
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import PRIME, RANKED
from nautilus.lang.ir.builtins import GUARDS
from nautilus.lang.ir.dtypes import F16, I64
from nautilus.lang.ir.expr import TRUE, ZERO, Expr, Op, Read, Var, as_int, nodes, reads, rewrite, substitute
from nautilus.lang.ir.identifiers import Identifiers
from nautilus.lang.ir.printer import print_expr

_WIDTH = 120  # columns, beyond which the head of a def takes a line for each parameter

Updates = Mapping[GraphTensor, GraphTensor]  # for an output that is written over an input or into it, that input


class TensorNames(Identifiers):
    """Hands out distinct names for the tensors of a model, in .nau text."""

    def capital(self, wish: str) -> str:
        """Makes a new name in the manner of the language's tensors: `log_softmax` becomes `LogSoftmax`."""
        words = re.findall(r"[A-Za-z0-9]+", wish)
        joined = "".join(f"_{w}" if w[0].isdigit() else w[0].upper() + w[1:] for w in words).lstrip("_")
        return self.fresh(joined if joined[:1].isalpha() else f"T{joined}")


@dataclass(frozen=True)
class DefText:
    """The text of a def, and what a caller must pass to it."""

    source: str
    inputs: tuple[GraphTensor, ...]  # the def's, in order; its outputs are those that were asked for
    sizes: Mapping[str, str]  # for each dynamic size of the def, the graph's name for it
    extents: Mapping[str, Size]  # its other sizes, which the caller works out from integers of any sign
    empty_shape: Shape | None  # of a last input with no elements, which declares the sizes that no other tensor has


def print_graph(
    name: str,
    outputs: Sequence[GraphTensor],
    inputs: Sequence[GraphTensor] | None = None,
    trusted: bool = False,
    checks: Sequence[Check] = (),
    updates: Updates | None = None,
) -> DefText:
    """Prints a def that computes `outputs` from `inputs`, which may be any tensors: by default, the placeholders.

    A `trusted` def needs no proof of its bounds: each read that is not plainly inside is guarded by `edge`, and each
    size that bounds a stage is declared. Each of the `checks` becomes an `assert`.
    """
    if inputs is None:
        everything = ancestry(outputs, lambda tensor: not isinstance(tensor.source, Input))
        inputs = [tensor for tensor in everything if isinstance(tensor.source, Input)]
    return _DefPrinter(inputs, lambda tensor: tensor.name, trusted).text(name, outputs, checks, updates or {})


def meaning(
    outputs: Sequence[GraphTensor],
    inputs: Sequence[GraphTensor],
    checks: Sequence[Check] = (),
    updates: Updates | None = None,
) -> Hashable:
    """A key that is equal for parts of graphs that differ only in the names of their tensors."""
    text = _DefPrinter(inputs, lambda tensor: "T").text("f", outputs, checks, updates or {})
    return text.source, tuple(text.sizes.items()), tuple(text.extents.items())


def resolved_stages(outputs: Sequence[GraphTensor], inputs: Sequence[GraphTensor]) -> dict[GraphTensor, Computed]:
    """The formulas of a def whose outputs are formulas, with no view left in them, and each after its operands."""
    return _DefPrinter(inputs, lambda tensor: tensor.name).stages(outputs)


def _copy(tensor: GraphTensor) -> GraphTensor:
    return GraphTensor(tensor.shape, tensor.dtype, Computed(tensor[axes(tensor.rank)]), tensor.name)


def _is_state(tensor: GraphTensor) -> bool:
    """Whether a formula needs itself. As a def's output it would be rounded at each step, which no scan can do."""
    cycle = cycle_of(tensor)
    return bool(cycle) and tensor in ancestry(tensor.operands, lambda x: cycle_of(root_of(x)) is cycle)


def _without_widening(
    stages: dict[GraphTensor, Computed], results: Collection[GraphTensor]
) -> dict[GraphTensor, Computed]:
    """Gives a result that only widens a sum the formula of that sum. If blocks share it, their merge then writes it."""
    readers = Counter(tensor_of(read) for formula in stages.values() for read in reads(formula.body, formula.where))
    for result in results:
        match stages[result]:
            case Computed(Op("cast", (Read() as read,)), None) if read.args == axes(result.rank):
                total = tensor_of(read)
                is_private = (
                    total in stages and total not in results and readers[total] == 1 and not destination_of(result)
                )
                is_exact = total.shape == result.shape and total.dtype.is_float and total.dtype.carrier == result.dtype
                if is_private and is_exact and stages[total].kind == "sum":
                    stages[result] = stages.pop(total)
    return stages


class _DefPrinter:
    def __init__(
        self, inputs: Sequence[GraphTensor], wish: Callable[[GraphTensor], str], trusted: bool = False
    ) -> None:
        self._inputs, self._given = tuple(inputs), frozenset(inputs)
        self._names, self._wish, self._trusted = TensorNames(), wish, trusted
        self._copies: dict[GraphTensor, GraphTensor] = {}
        self._guarded: set[GraphTensor] = set()
        self._tensors: dict[GraphTensor, str] = {}
        self._variables: dict[str, Expr] = {}
        self._sizes: dict[str, str] = {}
        self._extents: dict[Size, str] = {}
        self._bounds: list[Size] = []  # of stages and of reductions

    def text(self, name: str, outputs: Sequence[GraphTensor], checks: Sequence[Check], updates: Updates) -> DefText:
        results: list[GraphTensor] = []
        for tensor in outputs:
            is_stage = isinstance(tensor.source, Computed) and tensor not in self._given and tensor not in results
            needs_copy = _is_state(tensor) and (tensor in updates or tensor.dtype != tensor.dtype.carrier)
            results.append(tensor if is_stage and not needs_copy else _copy(tensor))
        updates = {new: updates[old] for old, new in zip(outputs, results, strict=True) if old in updates}
        stages = _without_widening(self.stages([*(check.holds for check in checks), *results]), results)
        maps = {x.shape for x in results if not stages[x].kind}
        name = self._names.fresh(name)
        for tensor in (*self._inputs, *stages):
            old = updates.get(tensor)
            is_whole = old and not destination_of(tensor)
            self._tensors[tensor] = (
                self._tensors[old] + PRIME if old and is_whole else self._names.capital(self._wish(tensor))
            )
        params = [self._parameter(tensor) for tensor in self._inputs]
        returned = [self._tensors[updates[x]] + PRIME if x in updates else self._parameter(x) for x in results]
        messages = {check.holds: check.message for check in checks}
        lines = [
            f'assert {self._value(formula, terms(len(formula.over)))}, "{messages[x]}"'
            if x in messages
            else self._statement(x, formula, maps)
            for x, formula in stages.items()
        ]
        lines += [self._patch(x, to, updates[x]) for x in results if (to := stages[x].destination)]
        result = returned[0] if len(returned) == 1 else f"({', '.join(returned)})"
        typed = [x for x in results if x not in updates]
        declared = {size for tensor in (*self._inputs, *typed) for n in tensor.shape for size in self._sizes_in(n)}
        missing = [n for n in dict.fromkeys(self._bounds) if not self._sizes_in(n) <= declared]
        empty_shape = (0, *missing) if missing and self._trusted else None
        if empty_shape:
            params.append(f"{self._names.capital('sizes')}: u8[{', '.join(map(self._extent, empty_shape))}]")
            declared = declared.union(*map(self._sizes_in, missing))
        params += [f"{ours}: i64" for ours in (*self._sizes, *self._extents.values()) if ours not in declared]
        head = f"def {name}({', '.join(params)}) -> {result} {{"
        if len(head) > _WIDTH:
            head = "\n".join([f"def {name}(", *(f"    {param}," for param in params), f") -> {result} {{"])
        source = "\n".join([head, *(f"  {line}" for line in lines), "}\n"])
        return DefText(source, self._inputs, self._sizes, {name: n for n, name in self._extents.items()}, empty_shape)

    def stages(self, results: Sequence[GraphTensor]) -> dict[GraphTensor, Computed]:
        """The formulas, with no view left in them, and each after its operands as far as a cycle allows."""
        resolved: dict[GraphTensor, Computed] = {}
        ordered: dict[GraphTensor, Computed] = {}
        stack = list(reversed(results))
        while stack:
            tensor = stack[-1]
            if tensor in resolved or tensor in self._given:
                if stack.pop() in resolved:
                    ordered.setdefault(tensor, resolved[tensor])
                continue
            if not isinstance(tensor.source, Computed):
                raise Unsupported(f"the outputs need {tensor.name}, which is not among the inputs")
            formula = resolved[tensor] = self._resolved(tensor, tensor.source)
            parts = (formula.body, formula.where, *(formula.destination.subscripts if formula.destination else ()))
            for node in nodes(*parts):
                if isinstance(node, Op) and node.name in GUARDS and isinstance(node.args[0], Read):
                    self._guarded.add(tensor_of(node.args[0]))
            stack += reversed([tensor_of(read) for read in reads(*parts) if tensor_of(read) not in resolved])
        return ordered

    def _resolved(self, tensor: GraphTensor, formula: Computed) -> Computed:
        """The formula with each read of a view made a read of a stage or an input, and its subscripts simplified."""
        ranges, extents = index_ranges(tensor), index_extents(tensor)

        def resolve(root: Expr) -> Expr:
            done: dict[Expr, Expr] = {}
            unguarded: dict[Expr, Read] = {}
            for node in nodes(root):
                done[node] = new = node.with_args(tuple(done[arg] for arg in node.args))
                if isinstance(new, Read):
                    unguarded[node], read = new, self._through_views(new, ranges, is_guarded=False)
                    needs_guard = self._trusted and not _is_plainly_inside(read, extents, ranges)
                    done[node] = _guarded(read, tensor) if needs_guard else read
                elif isinstance(new, Op) and new.name in GUARDS:
                    read = self._through_views(unguarded[node.args[0]], ranges, is_guarded=True)
                    done[node] = new.with_args((read, *new.args[1:]))
                elif new.dtype == I64 and not new.tensors:
                    done[node] = ranges.simplify(new)
            return done[root]

        to = formula.destination
        to = to and replace(to, subscripts=tuple(map(resolve, to.subscripts)))
        body, where, rank = map(resolve, (formula.body, formula.where, formula.rank))
        return Computed(body, formula.kind, formula.over, where, destination=to, rank=rank)

    def _through_views(self, read: Read, ranges: Ranges, is_guarded: bool) -> Read:
        """Follows a read to a stage or an input. A guard stops at a view with other bounds, which becomes a stage."""
        base, at = tensor_of(read), read.args
        while base not in self._given and not isinstance(base.source, Computed | Input):
            if is_guarded and not _keeps_bounds(base, tuple(map(ranges.simplify, at))):
                base = self._copies.setdefault(base, _copy(base))
            else:
                base, at = base.operands[0], base_subscripts(base, at)
        if base not in self._given and at == axes(base.rank):  # a 0 for an axis of one element would hide an epilogue
            return base[at]
        return base[[_unsigned(ranges.simplify(subscript)) for subscript in at]]

    def _parameter(self, tensor: GraphTensor) -> str:
        return f"{self._tensors[tensor]}: {tensor.dtype}[{', '.join(map(self._extent, tensor.shape))}]"

    def _statement(self, tensor: GraphTensor, formula: Computed, maps: Collection[Shape]) -> str:
        """A sum down the columns of one of the `maps` takes the names of its indices, so that they can share loops."""
        indices = usual = (*terms(len(formula.over)), *axes(tensor.rank))
        is_fold = formula.kind and formula.kind not in RANKED
        is_down_columns = is_fold and tensor.rank == 1 and any(x.args == usual for x in reads(formula.body))
        if is_down_columns and (*formula.over, *tensor.shape) in maps:
            indices = axes(len(usual))
            names = {old.name: new for old, new in zip(usual, indices, strict=True)}
            formula = replace(formula, body=substitute(formula.body, names), where=substitute(formula.where, names))
        own = dict[Expr, Size](zip(indices[len(formula.over) :], tensor.shape, strict=True))
        needs_extents = tensor in self._guarded or cycle_of(tensor) or formula.destination or formula.kind in RANKED
        bounded = set(own) if needs_extents else set()
        for read in reads(formula.body, formula.where):  # an index that stands alone on another extent needs its own
            bounded |= {i for i, n in zip(read.args, tensor_of(read).shape, strict=True) if own.get(i, n) != n}
        heads = [self._below(i, n) if i in bounded else self._print(i) for i, n in own.items()]
        return f"{self._tensors[tensor]}[{', '.join(heads)}] = {self._value(formula, indices[: len(formula.over)])}"

    def _patch(self, values: GraphTensor, destination: Destination, target: GraphTensor) -> str:
        """The statement that sends values to their elements. Along an axis that subscripts ignore, the last wins."""
        extents, left = dict(zip(axes(values.rank), values.shape, strict=True)), destination.subscripts
        used = {name for at in left for name in at.free}
        heads = [
            self._below(at, extents[at]) if at in extents and at not in left[:axis] else self._print(at)
            for axis, at in enumerate(left)
        ]
        value = values[[i if i.free <= used else n - 1 for i, n in extents.items()]]
        return f"{self._tensors[target]}{PRIME}[{', '.join(heads)}] = {self._print(value)}"

    def _value(self, formula: Computed, over: Sequence[Expr]) -> str:
        value = self._print(self._with_operands_cast(formula))
        if formula.kind:
            ranges = ", ".join(map(self._below, over, formula.over))
            where = "" if formula.where is TRUE else f" if {self._print(formula.where)}"
            value = f"{formula.kind}({value} for {ranges}{where})"
        if formula.kind in RANKED:
            value += f"[{self._print(formula.rank)}]"
        return value

    def _with_operands_cast(self, formula: Computed) -> Expr:
        """Casts a matmul's computed f16 operands, as frameworks round them. Tensor cores take them as f16 only then."""

        def cast(x: Expr) -> Expr:
            is_computed = isinstance(x, Read) and tensor_of(x) not in self._given and not is_rounded(tensor_of(x))
            return Op("cast", (x,), F16) if is_computed and x.dtype == F16 else x

        body = formula.body
        is_product = formula.kind == "sum" and isinstance(body, Op) and body.name == "mul"
        return body.with_args(tuple(map(cast, body.args))) if is_product else body

    def _below(self, variable: Expr, extent: Size) -> str:
        self._bounds.append(extent)
        return f"{self._print(variable)} < {self._extent(extent)}"

    def _extent(self, extent: Size) -> str:
        if not has_integers(extent):
            return self._print(index(extent))
        if extent not in self._extents:
            self._extents[extent] = self._names.capital("length")
        return self._extents[extent]

    def _sizes_in(self, extent: Size) -> set[str]:
        """The def's names in an extent that has been printed."""
        if has_integers(extent):
            return {self._extents[extent]}
        return {ours for ours, theirs in self._sizes.items() if theirs in index(extent).free}

    def _print(self, expr: Expr) -> str:
        for node in nodes(expr):
            if isinstance(node, Var) and node.name not in self._variables:
                self._variables[node.name] = Var(self._variable(node.name))

        def renamed(node: Expr) -> Expr:
            return Read(self._tensors[tensor_of(node)], node.args, node.dtype) if isinstance(node, Read) else node

        return print_expr(rewrite(substitute(expr, self._variables), renamed))

    def _variable(self, name: str) -> str:
        if name.startswith("\0"):
            letters, number = "ijlmn" if name[1] == "i" else "kpqr", int(name[2:])
            return self._names.fresh(letters[number] if number < len(letters) else f"{letters[0]}{number}")
        ours = self._names.capital(name)
        self._sizes[ours] = name
        return ours


def _guarded(read: Read, reader: GraphTensor) -> Expr:
    """Guards a read that is known to be inside. In a cycle, the nearest element might be the one that is computed."""
    is_in_cycle = cycle_of(reader) and cycle_of(reader) is cycle_of(tensor_of(read))
    if is_in_cycle:
        return Op("pad", (read, converted(ZERO, read.dtype)), read.dtype)
    return Op("edge", (read,), read.dtype)


def _is_plainly_inside(read: Read, extents: Mapping[Var, Size], ranges: Ranges) -> bool:
    """Whether each subscript is an index of the same extent, or has constant bounds within that."""

    def is_inside(at: Expr, extent: Size) -> bool:
        lo, hi = ranges.bounds(at)
        is_own_index = isinstance(at, Var) and extents.get(at) == extent
        return is_own_index or (isinstance(extent, int) and lo >= 0 and hi < extent)

    return all(map(is_inside, read.args, tensor_of(read).shape))


def _keeps_bounds(view: GraphTensor, at: Sequence[Expr]) -> bool:
    """Whether the subscripts are outside the view just where they are outside its base."""
    return is_permutation(view) and all(n != 1 or i is ZERO for i, n in zip(at, view.shape, strict=True))


def _unsigned(subscript: Expr) -> Expr:
    """Writes a negative constant as `0 - n`. The language takes `X[-1]` for a slip, but here a guard leaves it out."""
    value = as_int(subscript) or 0
    return ZERO - -value if value < 0 else subscript
