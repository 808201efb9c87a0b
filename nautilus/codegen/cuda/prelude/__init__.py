"""The device prelude: the definitions in `namespace nau` that a kernel's text names.

Each paragraph of a .cuh file defines one name, with its overloads, and uses only names from paragraphs before it.
"""

import re
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from nautilus.codegen.cuda.c_syntax import c_type
from nautilus.errors import CompilerBug
from nautilus.instructions import MMA_INSTRUCTIONS, WGMMA

FOLDER = Path(__file__).parent  # the emulator includes the files that are plain C++
_FILES = (
    "bits",
    "floats",
    "functions",
    "casts",
    "arithmetic",
    "pairs",
    "random",
    "threads",
    "atomics",
    "ampere",
    "hopper",
    "clusters",
    "overlap",
)

_NOT_CODE = re.compile(r'//.*|"[^"\n]*"')
_DEFINED = re.compile(r"struct (?:alignas\(\w+\) )?(\w+)|constexpr bool (\w+)|__forceinline__ [^(]*?(\w+)\(")
_UNQUALIFIED = re.compile(r"(?<![\w.:])[A-Za-z_]\w*")
_ASYNC_MATMUL = re.compile(rf"\bnau::({WGMMA.name}(?:_registers)?)<\s*(\d+),\s*([\w: ]+),\s*([01](?:,\s*[01])?)\s*>")
_BY_C_TYPE = {c_type(row.operand): row for row in MMA_INSTRUCTIONS if row.unit == WGMMA}


@dataclass(frozen=True)
class _DeviceFunction:
    name: str
    text: str
    mentions: frozenset[str]


@cache
def _definitions() -> tuple[_DeviceFunction, ...]:
    found = []
    for file in _FILES:
        _, *paragraphs = (FOLDER / f"{file}.cuh").read_text(encoding="utf-8").strip().split("\n\n")
        for text in paragraphs:
            code = _NOT_CODE.sub("", text)
            name = "".join(_DEFINED.findall(code)[0])
            found.append(_DeviceFunction(name, text, frozenset(_UNQUALIFIED.findall(code))))
    return tuple(found)


def _wgmma(name: str, columns: int, dtype: str, transposes: tuple[str, ...]) -> str:
    """Defines one shape of wgmma. Inline assembly has no loops, so each accumulator register is spelt out."""
    count, flags = columns // 2, ", ".join(transposes)
    row = _BY_C_TYPE[dtype]
    operand, terms, is_integer = row.ptx, row.terms, row.accumulator.is_integer
    accumulator, total, constraint = ("int", "s32", "r") if is_integer else ("float", "f32", "f")
    options = "p" if is_integer else f"p, 1, 1, {flags}" if row.can_transpose else "p, 1, 1"
    if "1" in transposes and not row.can_transpose:
        raise CompilerBug(f"{name} cannot transpose operands of type {dtype}")
    is_left_shared = name == WGMMA.name
    if is_left_shared:
        parameter, inputs, operands = "unsigned long long a", '"l"(a)', f"%{count}, %{count + 1}"
    else:
        parameter, inputs = "const unsigned* a", ", ".join(f'"r"(a[{i}])' for i in range(4))
        operands = "{" + ", ".join(f"%{count + i}" for i in range(4)) + f"}}, %{count + 4}"
    last = count + (2 if is_left_shared else 5)
    registers = "{" + ", ".join(f"%{i}" for i in range(count)) + "}"
    outputs = ", ".join(f'"+{constraint}"(d[{i}])' for i in range(count))
    return "\n".join(
        [
            "template <> __device__ __forceinline__",
            f"void {name}<{columns}, {dtype.removeprefix('nau::')}, {flags}>(",
            f"    {accumulator}* d, {parameter}, unsigned long long b, bool accumulate) {{",
            f'  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{last}, 0; "',
            f'    "wgmma.mma_async.sync.aligned.m64n{columns}k{terms}.{total}.{operand}.{operand} "',
            *(f'    "{line} "' for line in textwrap.wrap(f"{registers}, {operands}, {options}; }}", 112)),
            *textwrap.wrap(outputs, 120, initial_indent="    : ", subsequent_indent="      "),
            f'    : {inputs}, "l"(b), "r"(int(accumulate)));',
            "}",
        ]
    )


def prelude_for(code: str) -> str:
    """What must stand above `code` for it to compile for a GPU. The emulator skips it, and brings its own."""
    needed = set(re.findall(r"\bnau::(\w+)", code))
    chosen: list[str] = []
    for definition in reversed(_definitions()):
        if definition.name in needed:
            needed |= definition.mentions
            chosen.insert(0, definition.text)
    shapes = {(name, int(n), t, tuple(re.findall("[01]", flags))) for name, n, t, flags in _ASYNC_MATMUL.findall(code)}
    chosen += [_wgmma(*shape) for shape in sorted(shapes) if shape[2] in _BY_C_TYPE]
    if not chosen:
        return ""
    return "\n\n".join(["#ifndef NAUTILUS_EMULATOR\nnamespace nau {", *chosen, "}  // namespace nau\n#endif\n"])
