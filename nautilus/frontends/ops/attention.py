"""Scaled dot-product attention as a formula, and its gradients as derived from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nautilus.frontends.graph.scalars import scalar
from nautilus.frontends.graph.symbolic import Shape, Size, index, quotient
from nautilus.frontends.graph.tensors import (
    GraphTensor,
    Indices,
    Unsupported,
    compute,
    next_serial,
    placeholder,
    reduce_over,
)
from nautilus.frontends.graph.views import broadcast, common_shape, flat_position, root_of, unsqueeze
from nautilus.frontends.ops.arithmetic import elementwise, reduce, widened
from nautilus.frontends.ops.bundles import in_one_def, mask_element
from nautilus.frontends.ops.gradients import KnownTensors, gradients
from nautilus.lang.ir.dtypes import BOOL, F32
from nautilus.lang.ir.expr import Expr


def heads(x: GraphTensor, number: Size, at: Indices) -> Expr:
    """An element of keys or values, [..., G, L, D], for one of `number` heads of queries that share them."""
    if x.rank < 3 or x.shape[-3] == number:
        return x[at]
    if (sharing := quotient(number, x.shape[-3])) is None:
        raise Unsupported(f"{number} heads cannot share {x.shape[-3]} heads of keys")
    return x[(*at[:-3], at[-3] // index(sharing), *at[-2:])]


def scores(
    q: GraphTensor, k: GraphTensor, mask: GraphTensor | None, causal: Size | None, scale: float | None
) -> GraphTensor:
    """What attention takes the softmax of, widened: [..., queries, keys]."""
    shape, number = (*q.shape[:-1], k.shape[-2]), q.shape[-3] if q.rank > 2 else 1

    def term(i: Indices, d: Indices) -> Expr:
        return scalar("q * k", q=q[(*i[:-1], d[0])], k=heads(k, number, (*i[:-2], i[-1], d[0])))

    x = widened(reduce_over("score", "sum", shape, q.shape[-1:], term))
    x = elementwise(
        "scaled", "x / sqrt(depth)" if scale is None else "x * scale", x=x, depth=q.shape[-1], scale=scale or 0.0
    )
    if mask is not None:
        formula = "x if mask else -inf" if mask.dtype == BOOL else "x + mask"
        x = elementwise("masked", formula, x.dtype, x=x, mask=broadcast(mask, shape))
    if causal is None:
        return x
    formula = "x if key <= query else -inf" if causal == 0 else "x if key <= query + shift else -inf"
    return compute("causal", shape, lambda i: scalar(formula, x=x[i], query=i[-2], key=i[-1], shift=causal))


@dataclass(frozen=True)
class Dropout:
    """Drops each weight of attention with some probability, and scales the others up."""

    probability: float
    seed: GraphTensor
    draw: str  # the formula of a uniform number, in the `seed`, the `head` counted across the batch, `i` and `j`

    def factor(self, at: Indices, shape: Shape) -> Expr:
        """What scales one of the weights, which have this shape."""
        drawn = scalar(self.draw, seed=self.seed[()], head=flat_position(at[:-2], shape[:-2]), i=at[-2], j=at[-1])
        gain = 0.0 if self.probability == 1 else 1 / (1 - self.probability)
        return scalar("gain if x >= p else 0.0", gain=gain, x=drawn, p=self.probability)


@dataclass(frozen=True)
class Attended:
    value: GraphTensor
    top: GraphTensor  # each query's largest score
    total: GraphTensor  # each query's sum of exp(score - top)


@dataclass(frozen=True)
class Attention:
    """Scaled dot-product attention. Operands are [..., heads, length, depth]; keys may have fewer heads.

    A mask of bools keeps, and one of floats is added. With `causal`, query i sees the keys up to i + causal. A query
    whose keys a mask hides all gives zeros.
    """

    q: GraphTensor
    k: GraphTensor
    v: GraphTensor
    mask: GraphTensor | None = None
    causal: Size | None = None
    scale: float | None = None
    dropout: Dropout | None = None

    def forward(self) -> Attended:
        found = self._formula()
        if self.mask is None:
            return found
        value = elementwise("attended", "0 if top == -inf else x", x=found.value, top=unsqueeze(found.top, -1))
        return replace(found, value=value)

    def in_one_def(self, results: Callable[[Attended], Sequence[GraphTensor]]) -> list[GraphTensor]:
        """Gives some maps of the forward pass's results, with all of that pass in one def and no scores stored."""
        start = next_serial()
        mask = self.mask and compute("mask", self.mask.shape, partial(mask_element, self.mask), self.mask.dtype)
        return in_one_def(results(replace(self, mask=mask).forward()), start)

    def backward(
        self, seed: GraphTensor, value: GraphTensor, shift: GraphTensor, factor: GraphTensor, of_mask: bool = False
    ) -> list[GraphTensor]:
        """The gradients of the queries, the keys, the values and, if asked, the mask. `seed` is that of the result.

        It takes from the forward pass the result, and for each query two finite numbers, with which its weights are
        exp(score - shift) * factor.
        """
        values: dict[GraphTensor, GraphTensor] = {}

        def stand_in(name: str, x: GraphTensor) -> GraphTensor:
            values[own := placeholder(name, x.shape, x.dtype)] = x
            return own

        q, k, v = stand_in("query", self.q), stand_in("key", self.k), stand_in("value", self.v)
        masks = [stand_in("mask", self.mask)] if self.mask else []
        dropout = self.dropout and replace(self.dropout, seed=stand_in("seed", self.dropout.seed))
        found = replace(self, q=q, k=k, v=v, mask=next(iter(masks), None), dropout=dropout)._formula()
        saved = {found.value: value, root_of(found.top): shift}
        known = KnownTensors(values | saved, {root_of(found.total): factor}, masks)
        wanted = [q, k, v, *masks] if of_mask else [q, k, v]
        # In split precision two gradients do not fit one kernel, and a def repacks only what one product reads.
        defs = [[x] for x in wanted] if q.dtype == F32 else [wanted]
        return [gradient for own in defs for gradient in gradients(found.value, seed, own, known)]

    def _formula(self) -> Attended:
        """Attention, with NaN for a query that sees no key."""
        q, k, v = self.q, self.k, self.v
        if not q.rank == k.rank == v.rank >= 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
            raise Unsupported(f"the shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)} do not fit attention")
        if q.rank > 3:
            batch = common_shape(q.shape[:-3], k.shape[:-3], v.shape[:-3])
            q, k, v = (broadcast(x, (*batch, *x.shape[-3:])) for x in (q, k, v))
        x, number = scores(q, k, self.mask, self.causal, self.scale), q.shape[-3] if q.rank > 2 else 1
        top = reduce("max", x, [-1])
        weight = elementwise("weight", "exp(x - top)", x=x, top=unsqueeze(top, -1))
        total = reduce("sum", weight, [-1])

        def share(i: Indices) -> Expr:
            kept = (
                scalar("w * factor", w=weight[i], factor=self.dropout.factor(i, x.shape)) if self.dropout else weight[i]
            )
            return scalar("w / total", w=kept, total=total[i[:-1]])

        shares = compute("share", x.shape, share, v.dtype)

        def term(i: Indices, j: Indices) -> Expr:
            return scalar("p * v", p=shares[(*i[:-1], j[0])], v=heads(v, number, (*i[:-2], j[0], i[-1])))

        return Attended(reduce_over("attention", "sum", (*q.shape[:-1], v.shape[-1]), v.shape[-2:-1], term), top, total)
