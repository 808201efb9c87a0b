"""The host code of an exported kernel: the counterpart in C++ of runtime/launch.py.

It checks and encodes all that it can before the first launch, so a call that it refuses queues nothing.
"""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import assert_never

from nautilus.codegen.cuda.c_syntax import c_type
from nautilus.codegen.cuda.export import tensor_maps
from nautilus.codegen.cuda.export.device import nvcc_flag, symbol
from nautilus.codegen.cuda.export.formulas import formula, literal, string
from nautilus.codegen.cuda.export.interface import Interface
from nautilus.codegen.module import Argument, LaunchLoop, Module, Pointer, Scalar, Step, TensorMap
from nautilus.instructions import VECTOR_BYTES
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.expr import ZERO

_INCLUDES = ("cmath", "cstdarg", "cstdio", "initializer_list", "cuda.h", "cuda_runtime.h")
_NARROW = {  # CUDA's own types round a scalar as a call from Python does
    "f16": ("cuda_fp16.h", "__half"),
    "bf16": ("cuda_bf16.h", "__nv_bfloat16"),
    "f8e4m3": ("cuda_fp8.h", "__nv_fp8_e4m3"),
    "f8e5m2": ("cuda_fp8.h", "__nv_fp8_e5m2"),
}


def host_code(interface: Interface, module: Module) -> str:
    narrow = {_NARROW[dtype.name][0] for dtype in interface.scalars.values() if dtype.name in _NARROW}
    has_maps = any(isinstance(a, TensorMap) for launch in module.launches for a in launch.arguments)
    sizes = "".join(f"{interface.spelt[size]}, " for size in interface.sizes)
    planning = ["host::Plan plan;", _attempt(f"host::make_plan({sizes}plan)")]
    asking = [
        *planning,
        'if (!bytes) return host::fail(NAUTILUS_BAD_POINTER, "the pointer for the result is null");',
        "*bytes = size_t(plan.workspace);",
    ]
    parts = [
        "".join(f"#include <{name}>\n" for name in (*_INCLUDES, *sorted(narrow))),
        "namespace {\nnamespace host {\n",
        (Path(__file__).parent / "host.h").read_text(encoding="utf-8"),
        *([tensor_maps.SUPPORT] if has_maps else []),
        _plan(interface, module),
        "}  // namespace host\n}  // namespace\n",
        _function(interface.workspace_function, asking),
        _function(interface.launch_function, [*planning, *_checks(interface, module), *_launches(interface, module)]),
        f"{interface.error_function} {{ return host::message; }}\n",
    ]
    return "\n".join(parts)


def _attempt(call: str) -> str:
    return f"NAUTILUS_TRY({call});"


def _function(head: str, body: Iterable[str]) -> str:
    return "\n".join([f"{head} {{", *(f"  {line}" for line in (*body, "return NAUTILUS_OK;")), "}\n"])


def _plan(interface: Interface, module: Module) -> str:
    """The C++ that computes all that follows from the sizes alone."""
    spelt = interface.spelt
    calls = [f"check_size({string(size)}, {spelt[size]})" for size in interface.sizes]
    calls += [f"check_limit({formula(limit.holds, spelt)}, {string(limit.text)})" for limit in interface.limits]
    for at, tensor in enumerate(interface.tensors):
        shape = ", ".join(formula(extent, spelt) for extent in tensor.shape)
        calls.append(f"count_bytes({string(tensor.name)}, {{{shape}}}, {tensor.dtype.bytes}, &plan.bytes[{at}])")
    for at, workspace in enumerate(module.workspaces):
        calls.append(f"reserve({formula(workspace.bytes, spelt)}, &plan.offsets[{at}], &plan.workspace)")
    for at, launch in enumerate(module.launches):
        limit = module.target.blocks_per_grid
        calls.append(f"count_blocks({formula(launch.blocks, spelt)}, {limit}, &plan.blocks[{at}])")
    lengths = {"bytes": interface.tensors, "offsets": module.workspaces, "blocks": module.launches}
    fields = "".join(f"{name}[{len(items)}], " for name, items in lengths.items() if items)
    sizes = "".join(f"int64_t {spelt[size]}, " for size in interface.sizes)
    head = f"nautilus_status make_plan({sizes}host::Plan& plan)"
    body = ["message[0] = 0;", *map(_attempt, calls)]
    return f"struct Plan {{ long long {fields}workspace = 0; }};\n\n{_function(head, body)}"


def _checks(interface: Interface, module: Module) -> Iterator[str]:
    yield "if (workspace_bytes < size_t(plan.workspace))"
    message = '"the workspace must hold %lld bytes, but it has %zu"'
    yield f"  return host::fail(NAUTILUS_BAD_WORKSPACE, {message}, plan.workspace, workspace_bytes);"
    yield "NAUTILUS_TRY(host::check_arrays({"
    for at, tensor in enumerate(interface.tensors):
        place = f"{interface.spelt[tensor.name]}, plan.bytes[{at}], {VECTOR_BYTES}"
        is_written = "true" if interface.is_written(tensor) else "false"
        yield f"    {{{string(tensor.name)}, {place}, {is_written}, NAUTILUS_BAD_POINTER}},"
    yield '    {"the workspace", workspace, plan.workspace, 256, true, NAUTILUS_BAD_WORKSPACE}}));'
    shared = max((launch.shared_bytes for launch in module.launches), default=0)
    yield _attempt(f"host::check_device((const void*){interface.name}_probe, {string(nvcc_flag(module))}, {shared})")


def _launches(interface: Interface, module: Module) -> Iterator[str]:
    addresses = {space.name: f"(char*)workspace + plan.offsets[{at}]" for at, space in enumerate(module.workspaces)}
    addresses |= {tensor.name: interface.spelt[tensor.name] for tensor in interface.tensors}
    addresses |= {new: addresses[old] for new, old in interface.updates.items()}
    for name, part in interface.parts.items():
        moved = f"(const char*)({addresses[part.base]}) + host::Size({formula(part.offset, interface.spelt)}).value"
        addresses[name] = addresses[part.base] if simplify(part.offset) is ZERO else moved
    counters = {loop.counter: f"counter{at}" for at, loop in enumerate(module.loops)}
    variables: dict[Argument, str] = {}
    for at, argument in enumerate(dict.fromkeys(x for launch in module.launches for x in launch.arguments)):
        if isinstance(argument, Scalar) and argument.name in counters:
            variables[argument] = counters[argument.name]
        else:
            variables[argument] = f"argument{at}"
            yield from _argument(argument, variables[argument], addresses, interface)
    numbers = count()

    def lines(steps: Iterable[Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, LaunchLoop):
                name, end = counters[step.counter], formula(step.count, interface.spelt)
                yield f"for (int {name} = 0; {name} < host::Size({end}).value; ++{name}) {{"
                yield from (f"  {line}" for line in lines(step.body))
                yield "}"
                continue
            kernel, table = symbol(interface, step), ", ".join(f"&{variables[x]}" for x in step.arguments)
            yield f'NAUTILUS_TRY(host::launch("launching {kernel}", (const void*)::{kernel},'
            shape = f"plan.blocks[{next(numbers)}], {step.threads}, {step.shared_bytes}"
            start = "cooperative" if step.is_cooperative else "early" if step.waits else "plain"
            yield f"    {shape}, host::Start::{start}, {{{table}}}, stream));"

    yield from lines(module.steps)


def _argument(argument: Argument, variable: str, addresses: dict[str, str], interface: Interface) -> Iterator[str]:
    """Declares a variable that holds the bytes of a kernel's argument."""
    match argument:
        case Pointer(tensor):
            yield f"const void* const {variable} = {addresses[tensor]};"
        case Scalar(name, dtype):
            value = literal(interface.fixed[name]) if name in interface.fixed else interface.spelt[name]
            if name in interface.scalars and (narrow := _NARROW.get(interface.scalars[name].name)):
                value = f"{narrow[1]}({value})"
            yield f"const auto {variable} = static_cast<{c_type(dtype)}>({value});"
        case TensorMap(tensor):
            yield f"struct CUtensorMap_st {variable} = {{}};"
            yield _attempt(tensor_maps.encoding(argument, variable, addresses[tensor], interface.spelt))
        case _:
            assert_never(argument)
