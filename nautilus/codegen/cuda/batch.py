"""Prints independent launches as one kernel, in which each has a range of the blocks.

The body of each distinct kernel stands once, as a lambda, so that its names and its `__restrict__` stay as they are. If
several launches have one body, a `switch` first picks the arguments of the block's launch. A tensor map must stay
among the kernel's parameters, so a lambda takes a reference to it, and each launch that has one gets its own lambda.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from nautilus.codegen.cuda.c_syntax import c_type
from nautilus.codegen.cuda.emit import BLOCK_INDEX, TENSOR_MAP, definition
from nautilus.codegen.module import Argument, KernelCode, Launch, Scalar, TensorMap
from nautilus.lang.ir.expr import Const, as_int

_OWN_BLOCK = "own_block"  # a block's number within its launch
_THREAD_IN_GRID = re.compile(r"nau::thread_in_grid\((\d+)\)")  # by which threads share the work of assertions
_OWN_THREAD = rf"((long long){_OWN_BLOCK} * \1 + threadIdx.x)"
_MAP_REFERENCE = "const nau::TensorMap&"


def batched(launches: Sequence[Launch], symbol: str) -> tuple[Launch, str]:
    """The launch that does the work of several, and its kernel. They have code, fixed grids and one size of block."""
    names = {x: f"a{at}" for at, x in enumerate(dict.fromkeys(x for launch in launches for x in launch.arguments))}
    alike = defaultdict[tuple[KernelCode, int, tuple[Argument, ...]], list[Launch]](list)
    for launch in launches:
        blocks = as_int(launch.blocks)
        assert launch.code and blocks
        alike[launch.code, blocks, tuple(x for x in launch.arguments if isinstance(x, TensorMap))].append(launch)
    lines, start = [f"const int block = {BLOCK_INDEX};"], 0
    # Small grids go first: a block that has much to do, as in a reduction to one number, then starts at once.
    for (code, blocks, _), same in sorted(alike.items(), key=lambda item: item[0][1]):
        end = start + blocks * len(same)
        lines.append(f"{'} else ' if start else ''}if (block < {end}) {{  // {len(same)} x {same[0].function}")
        lines += (f"  {line}" for line in _range(code, same, f"(block - {start})" if start else "block", blocks, names))
        start = end
    code = KernelCode(
        tuple((_type_of(argument), name) for argument, name in names.items()),
        "\n".join(f"  {line}" for line in (*lines, "}")),
        min(code.occupancy for code, *_ in alike),
        max(code.registers for code, *_ in alike),
        any(code.uses_tensor_cores for code, *_ in alike),
    )
    written = {x for launch in launches for at, x in enumerate(launch.arguments) if at not in launch.read_only}
    launch = Launch(
        symbol,
        Const(start),
        launches[0].threads,
        max(launch.shared_bytes for launch in launches),
        tuple(names),
        read_only=tuple(at for at, argument in enumerate(names) if argument not in written),
        code=code,
        waits=all(launch.waits for launch in launches),
    )
    return launch, definition(code, symbol, launch.threads)


def _type_of(argument: Argument) -> str:
    """The type of a parameter. Kernels may take one workspace for arrays of different types."""
    if isinstance(argument, TensorMap):
        return TENSOR_MAP
    return c_type(argument.dtype) if isinstance(argument, Scalar) else "void*"


def _range(
    code: KernelCode, launches: Sequence[Launch], block: str, blocks: int, names: Mapping[Argument, str]
) -> Iterator[str]:
    """The lines for launches of one kernel, with so many `blocks` each. `block` counts from the first one's first."""
    columns = list(zip(*(launch.arguments for launch in launches), strict=True))
    varying = {f"p{at}": column for at, column in enumerate(columns) if len(set(column)) > 1}
    if varying:
        yield " ".join(f"{_type_of(column[0])} {name};" for name, column in varying.items())
        yield f"switch ({block} / {blocks}) {{"
        for at in range(len(launches)):
            choices = " ".join(f"{name} = {names[column[at]]};" for name, column in varying.items())
            yield f"  {f'case {at}' if at < len(launches) - 1 else 'default'}: {choices} break;"
        yield "}"
    values = [f"p{at}" if f"p{at}" in varying else names[column[0]] for at, column in enumerate(columns)]
    types = [_MAP_REFERENCE if dtype == TENSOR_MAP else dtype for dtype, _ in code.parameters]
    casts = (f"({dtype.removesuffix(' __restrict__')}){x}" for dtype, x in zip(types, values, strict=True))
    parameters = (f"{dtype} {name}" for dtype, (_, name) in zip(types, code.parameters, strict=True))
    yield f"[]({', '.join([f'const unsigned {_OWN_BLOCK}', *parameters])}) {{"
    yield from _THREAD_IN_GRID.sub(_OWN_THREAD, code.body.replace(BLOCK_INDEX, _OWN_BLOCK)).splitlines()
    yield f"}}({', '.join([f'{block} % {blocks}' if len(launches) > 1 else block, *casts])});"
