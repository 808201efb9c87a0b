"""Finds the floor of a call, which is a lower bound on its time.

Each input is read once, each output is written once, and the arithmetic runs at the best unit's rate. That is counted
from the algorithm. Where masks or data let a schedule do less, the schedule's count stands.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.algorithm import Range, Tensor
from nautilus.lang.ir.dtypes import BF16, F32, F64, I8
from nautilus.lang.ir.expr import ZERO, Expr, Op, Read, nodes, reads
from nautilus.schedule.plan.operand_formats import PIECES
from nautilus.schedule.plan.plan import Member, Plan
from nautilus.schedule.plan.tensorize import has_matmul
from nautilus.schedule.problem import Problem
from nautilus.schedule.rewrite.computation import Computation, extent_of
from nautilus.schedule.rewrite.order import after_inlining
from nautilus.targets import Target
from nautilus.tuners.cost.arithmetic import arithmetic_of
from nautilus.tuners.cost.work import Work

_SPLIT_PRODUCTS = PIECES * (PIECES + 1) // 2  # of bf16 pieces, that make one product in split precision


@dataclass(frozen=True)
class Floor:
    """The least that a call, or one of its kernels, has to do."""

    bytes: float
    memory_seconds: float
    arithmetic_seconds: float

    @staticmethod
    def on(target: Target, moved: float, arithmetic_seconds: float) -> "Floor":
        """The floor of moving so many bytes, beside so much arithmetic."""
        return Floor(moved, moved / target.memory_rate, arithmetic_seconds)

    @property
    def seconds(self) -> float:
        return max(self.memory_seconds, self.arithmetic_seconds)

    @property
    def limit(self) -> str:
        return "memory" if self.memory_seconds >= self.arithmetic_seconds else "arithmetic"


@dataclass(frozen=True)
class Product:
    """A stage that is a matmul, in any semiring."""

    stage: Computation
    operations: float  # with a multiply-add as two, and none for padding
    tensor_rate: float | None  # FLOP/s of the fastest tensor cores that its types allow, if any do
    repeats: int  # more than 1 if an f32 operand goes to them in pieces


def floors_of(plan: Plan, works: Sequence[Work], sizes: Mapping[str, int]) -> tuple[Floor, list[Floor]]:
    """Gives the floor of a call, and that of each of its kernels, which must also move what passes between them."""
    problem, target = plan.problem, plan.problem.target
    products = [products_in(work, plan, sizes) for work in works]
    done = [_other_operations(work, own, plan) for work, own in zip(works, products, strict=True)]
    written = _written_operations(problem, {product.stage.name for own in products for product in own}, sizes)
    needed = min(written / sum(done), 1) if sum(done) else 0  # the rest is computed again, or only serves the schedule
    tensor = [sum(x.operations / x.tensor_rate for x in own if x.tensor_rate) for own in products]
    ordinary = [
        (needed * others + sum(x.operations for x in own if not x.tensor_rate)) / target.fma_rate
        for own, others in zip(products, done, strict=True)
    ]
    reached = bytes_of_inputs(problem, sizes)
    touched = [{x: min(size, reached.get(x, size)) for x, size in touched_bytes(work).items()} for work in works]
    kernels = [
        Floor.on(target, sum(x.values()), max(times)) for x, *times in zip(touched, tensor, ordinary, strict=True)
    ]
    inputs = (min(size, sum(x.get(name, 0) for x in touched)) for name, size in reached.items())
    outputs = (_bytes_of(tensor, problem, sizes) for tensor in problem.algorithm.outputs)
    return Floor.on(target, sum(inputs) + sum(outputs), max(sum(tensor), sum(ordinary))), kernels


def rough_floor(problem: Problem, tensor_operations: float, sizes: Mapping[str, int]) -> Floor:
    """A floor that needs no plan: all arrays whole, and so many operations on tensor cores at their 16-bit rate."""
    arrays = (*problem.algorithm.inputs, *problem.algorithm.outputs)
    moved = sum(x.dtype.bytes * math.prod(evaluate(extent, sizes) for extent in x.shape) for x in arrays)
    return Floor.on(problem.target, moved, tensor_operations / problem.target.tensor_rate)


def touched_bytes(work: Work) -> dict[str, float]:
    """The bytes of each tensor that a kernel reads or writes at least once."""
    return {name: min(x.size, x.bytes * work.tasks * work.launches) for name, x in work.traffic.items()}


def products_in(work: Work, plan: Plan, sizes: Mapping[str, int]) -> list[Product]:
    """The matmuls of a kernel. Their operations are at most those that it does, for it may skip masked tiles."""
    kernel = plan.kernels.get(work.kernel.name)
    members = [member for member in kernel.members if member.matmul or has_matmul(member.stage)] if kernel else []
    rates = [_tensor_rate(member.stage, plan.problem) for member in members]
    counts = [
        _points(member.stage.indices, sizes) * (2 if rate or member.matmul else _operations(member.stage))
        for member, rate in zip(members, rates, strict=True)
    ]
    done = work.tensor_operations + (0 if all(member.matmul for member in members) else work.operations)
    repeats = [_repeats(member) for member in members]
    whole = sum(count * times for count, times in zip(counts, repeats, strict=True))
    share = min(done * work.tasks * work.launches / max(whole, 1), 1)
    rows = zip(members, counts, rates, repeats, strict=True)
    return [Product(member.stage, share * count, rate, times) for member, count, rate, times in rows]


def _repeats(member: Member) -> int:
    """How many products of pieces the tensor cores take for each product of a matmul."""
    if member.matmul is None or member.matmul.format.pieces == 1:
        return 1
    return member.matmul.format.pieces if member.matmul.format.is_right_whole else _SPLIT_PRODUCTS


def _tensor_rate(stage: Computation, problem: Problem) -> float | None:
    """The rate for a sum of products, by its narrowest operand, to whose type the other could be cast."""
    operands = [read for read in reads(stage.value) if not read.free.isdisjoint(stage.reducing)]
    indices = {read for operand in operands for read in reads(*operand.args)}
    types = [read.dtype for read in operands if read not in indices]
    is_sum = stage.reduction is not None and stage.reduction.combine == "add"
    if not is_sum or not types or not any(_is_product(node, stage) for node in nodes(stage.value)):
        return None
    target, dtype = problem.target, stage.value.dtype
    if all(x.bytes == 1 for x in types) and (rate := target.best_rate(types[0] if types[0].is_float else I8)):
        return rate
    if min(x.bytes for x in types) <= BF16.bytes and dtype.is_float and dtype != F64:
        return target.best_rate(BF16)
    if dtype == F32 and problem.math == "split":
        return target.tensor_rate / _SPLIT_PRODUCTS
    return target.best_rate(dtype) if dtype == F64 or (dtype == F32 and problem.math == "tf32") else None


def _is_product(node: Expr, stage: Computation) -> bool:
    """Whether a node multiplies two different values that vary along a reduction."""
    match node:
        case Op("mul" | "rounded_mul", (a, b)):
            return a is not b and all(x.tensors and not x.free.isdisjoint(stage.reducing) for x in (a, b))
    return False


def _other_operations(work: Work, products: Iterable[Product], plan: Plan) -> float:
    """The operations that a kernel does on ordinary instructions, but for those of its matmuls."""
    multiplied = sum(x.operations for x in products if not plan.members[x.stage.name].matmul)
    return max(work.operations * work.tasks * work.launches - multiplied, 0)


def _written_operations(problem: Problem, products: set[str], sizes: Mapping[str, int]) -> float:
    """The operations of all other stages, if each element were computed once."""
    stages = (x for x in after_inlining(problem.algorithm, frozenset()).values() if x.name not in products)
    return sum(_points(stage.indices, sizes) * _operations(stage) for stage in stages)


def _operations(stage: Computation) -> float:
    """The operations for one element of a map, or for one term of a reduction."""
    return arithmetic_of(stage.value, [index.name for index in stage.indices]) + (1 if stage.reduction else 0)


def bytes_of_inputs(problem: Problem, sizes: Mapping[str, int]) -> dict[str, float]:
    """The bytes of each input that the stages can reach: one row for `X[0, i]`, and N elements for N gathered."""
    reached: dict[str, float] = defaultdict(float)
    for stage in after_inlining(problem.algorithm, frozenset()).values():
        for read in reads(*stage.inner):
            reached[read.tensor] += _elements_reached(read, stage, sizes) * read.dtype.bytes
    return {x.name: min(reached[x.name], _bytes_of(x, problem, sizes)) for x in problem.algorithm.inputs}


def _elements_reached(read: Read, stage: Computation, sizes: Mapping[str, int]) -> int:
    return _points((index for index in stage.indices if index.name in read.free), sizes)


def _bytes_of(tensor: Tensor, problem: Problem, sizes: Mapping[str, int]) -> int:
    """The size of an array in memory, where an axis that is broadcast takes no room."""
    axes = zip(tensor.shape, problem.views[tensor.name].strides, strict=True)
    return tensor.dtype.bytes * math.prod(evaluate(extent, sizes) for extent, stride in axes if stride is not ZERO)


def _points(indices: Iterable[Range], sizes: Mapping[str, int]) -> int:
    return math.prod(evaluate(extent_of(index), sizes) for index in indices)
