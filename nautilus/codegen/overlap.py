"""Lets each kernel start while the one before it ends (programmatic dependent launch).

A kernel sets up its barriers and asks for its tensor maps and its first weights. Then all its threads wait until the
kernel before it has ended, and only after that do they touch global memory, or let the next kernel start. So:

- A kernel that has ended has waited, and all before it have ended too. No analysis of dependences is needed, and
  workspaces, updates and other libraries' kernels need no care.
- At most one kernel waits at a time. It starts once every block of the one before has started, so it keeps none out.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from nautilus.codegen.ir.thread import (
    Address,
    Call,
    Function,
    If,
    Let,
    Name,
    Statement,
    operands,
    statements,
    transform,
    when,
)
from nautilus.codegen.module import Pointer, Scalar, TensorMap
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import Algorithm, Tensor
from nautilus.lang.ir.dtypes import I64
from nautilus.lang.ir.expr import TRUE, Const, Expr, Op, Var, as_int, equal, less, reads
from nautilus.schedule.problem import Problem, View
from nautilus.targets import SYSTEM_SHARED_BYTES, Target

_GAP_SECONDS = 2e-6  # for which memory is idle between two kernels; a prefetch takes what it could move meanwhile
_LONGEST_SECONDS = 50e-6  # to read a tensor; beside more, the gap is not worth filling
_LEAST_SHARE = 1024  # bytes of a tensor for each block; less arrives as soon with the first loads
_DOMINANCE = 4  # weights are this many times larger than their kernel's other inputs and outputs
_WAIT = "await_earlier_kernels"
_BLOCK = Var("$share")


def with_wait(function: Function, problem: Problem) -> Function:
    """The kernel with a wait for the one before it, just ahead of its first statement that uses global memory."""
    maps = [name for name, argument in function.parameters if isinstance(argument, TensorMap)]
    in_memory = {*maps, *(name for name, array in function.arrays.items() if array.space in ("global", "spilled"))}
    body = transform(function.body, lambda x: [] if isinstance(x, Call) and x.function == "tma_prefetch" else [x])
    first = next((at for at, statement in enumerate(body) if not in_memory.isdisjoint(_arrays(statement))), len(body))
    resident = _resident_blocks(function, problem.target)
    fetches: list[Statement] = [Call("tma_prefetch", (Name(name),)) for name in maps]
    if weights := _weights(function, problem):
        function = replace(
            function,
            parameters=tuple((dict(function.parameters) | {weights.name: Pointer(weights.name)}).items()),
            intervals={**function.intervals, _BLOCK.name: (0, (as_int(function.blocks) or 1) - 1)},
        )
        fetches += _first_weights(weights, as_int(function.blocks) or 1, resident, problem.target)
    early = when(equal(Op("threadIdx.x", (), I64), 0), *fetches)
    wait = Call(_WAIT, parameters=(resident,))
    return replace(function, body=(*early, *body[:first], wait, *body[first:]))


def has_wait(function: Function) -> bool:
    return any(isinstance(statement, Call) and statement.function == _WAIT for statement in function.body)


def _arrays(statement: Statement) -> Iterator[str]:
    """The arrays and tensor maps that a statement names, with its body."""
    for operand in (operand for inner in statements([statement]) for operand in operands(inner)):
        if isinstance(operand, Expr):
            yield from operand.tensors
        elif isinstance(operand, Address | Name):
            yield operand.array if isinstance(operand, Address) else operand.text


def _resident_blocks(function: Function, target: Target) -> int:
    """How many of a kernel's blocks the GPU holds at once, unless they take too many registers."""
    by_threads = target.threads_per_multiprocessor // function.threads
    by_shared = target.shared_per_multiprocessor // (function.shared_bytes + SYSTEM_SHARED_BYTES)
    return target.multiprocessors * max(min(by_threads, by_shared), 1)


def _weights(function: Function, problem: Problem) -> Tensor | None:
    """The input that a short kernel spends its time on, if it reads all of it and no launch of the call writes it."""
    algorithm, blocks = problem.algorithm, as_int(function.blocks)
    used = {argument.tensor for _, argument in function.parameters if not isinstance(argument, Scalar)}
    tensors = sorted((x for x in (*algorithm.inputs, *algorithm.outputs) if x.name in used), key=_bytes)
    is_sure_to_run = not any(isinstance(x, If) and x.condition.tensors for x in function.body[:1])
    if not (blocks and tensors and is_sure_to_run) or function.launch_loop:
        return None
    largest = tensors[-1]
    others = [x for x in tensors if _bytes(x) < _bytes(largest)]
    is_short = _LEAST_SHARE * blocks <= _bytes(largest) <= _LONGEST_SECONDS * problem.target.memory_rate
    is_dominant = bool(others) and _bytes(largest) >= _DOMINANCE * sum(map(_bytes, others))
    is_input = largest in algorithm.inputs and largest.name not in algorithm.updates.values()
    is_whole = is_short and is_input and _is_one_piece(largest, problem) and _is_all_read(largest, algorithm)
    return largest if is_whole and is_dominant else None


def _bytes(tensor: Tensor) -> float:
    """The size of a tensor; infinite if it is dynamic."""
    extents = [as_int(extent) for extent in tensor.shape]
    return math.inf if None in extents else math.prod(extent or 0 for extent in extents) * tensor.dtype.bytes


def _is_one_piece(tensor: Tensor, problem: Problem) -> bool:
    """Whether a tensor's elements, in some order of its axes, fill the aligned memory from its address on."""
    view = problem.views[tensor.name]
    axes = [(stride, extent) for stride, extent in zip(view.strides, tensor.shape, strict=True) if as_int(extent) != 1]
    axes.sort(key=lambda axis: -(as_int(axis[0]) or 0))
    dense = View.dense(tuple(extent for _, extent in axes))
    return view.alignment == VECTOR_BYTES and dense.strides == tuple(stride for stride, _ in axes)


def _is_all_read(tensor: Tensor, algorithm: Algorithm) -> bool:
    """Whether some read reaches both ends of each axis, with no subscript or bound from data."""
    for stage in (stage for stage in algorithm.stages if tensor.name in stage.tensors):
        if stage.reduction and any(x.tensors for x in stage.reduction.expressions):
            continue
        ranges = Ranges({x.name: (Ranges().bounds(x.lo)[0], Ranges().bounds(x.hi)[1] - 1) for x in stage.indices})
        for read in (read for read in reads(stage.body) if read.tensor == tensor.name):
            ends = zip(map(ranges.bounds, read.args), tensor.shape, strict=True)
            reaches_all = all(lo <= 0 and hi + 1 >= (as_int(extent) or 0) for (lo, hi), extent in ends)
            if reaches_all and not any(subscript.tensors for subscript in read.args):
                return True
    return False


def _first_weights(weights: Tensor, blocks: int, resident: int, target: Target) -> list[Statement]:
    """Has each block of the first wave fetch the start of an equal share of the weights: most often, of its own."""
    share, early = int(_bytes(weights)) // blocks // VECTOR_BYTES * VECTOR_BYTES, min(blocks, resident)
    size = min(share, int(_GAP_SECONDS * target.memory_rate) // early // VECTOR_BYTES * VECTOR_BYTES)
    fetch = Call("prefetch", (Address(weights.name, _BLOCK * (share // weights.dtype.bytes)), Const(size)))
    is_early = less(_BLOCK, early) if early < blocks else TRUE
    return [Let(_BLOCK.name, Op("blockIdx.x", (), I64)), *when(is_early, fetch)]
