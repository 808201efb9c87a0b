"""The header of an exported kernel, in C99."""

from nautilus.codegen.cuda.emit import comment
from nautilus.codegen.cuda.export.device import nvcc_flag
from nautilus.codegen.cuda.export.formulas import literal, string
from nautilus.codegen.cuda.export.interface import Interface, declared
from nautilus.codegen.module import Module
from nautilus.instructions import VECTOR_BYTES

# Every header has the same list, and a program may include several. So a code never changes its value or its meaning.
_STATUS = """\
#ifndef NAUTILUS_STATUS_DEFINED
#define NAUTILUS_STATUS_DEFINED
typedef enum nautilus_status {
  NAUTILUS_OK = 0,
  NAUTILUS_BAD_SIZE = 1,       // a size is negative or too large
  NAUTILUS_BAD_POINTER = 2,    // a pointer is null or misaligned
  NAUTILUS_OVERLAP = 3,        // an output or the workspace overlaps another array
  NAUTILUS_BAD_WORKSPACE = 4,  // the workspace is null, misaligned or too small
  NAUTILUS_WRONG_DEVICE = 5,   // the current GPU cannot run these kernels as they were built
  NAUTILUS_CUDA_ERROR = 6      // a call of CUDA failed
} nautilus_status;
#endif
"""


def header(interface: Interface, module: Module) -> str:
    name = interface.name
    constants = {key: string(x) if isinstance(x, str) else literal(x) for key, x in interface.constants.items()}
    lines = [
        comment(f"{interface.title}, for {module.target.name}"),
        comment(f"Build with: nvcc {nvcc_flag(module)} -c {name}.cu"),
        f"#ifndef NAUTILUS_EXPORT_{name}_H\n#define NAUTILUS_EXPORT_{name}_H\n",
        "#include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>\n",
        _STATUS,
        *(f"#define {name}_{key} {text}\n" for key, text in constants.items()),
        '#ifdef __cplusplus\nextern "C" {\n#endif\n',
        "struct CUstream_st;  // what a cudaStream_t or a CUstream points to\n",
        "// The bytes of device memory that a launch needs for itself, at these sizes. It needs no GPU.",
        f"{interface.workspace_function};\n",
        "// Queues the kernels on a stream of the current device, and does not wait. Arrays are dense, row-major",
        "// and in device memory. The workspace is aligned to 256 bytes; it may be null if none is needed.",
        *_parameters(interface),
        f"{interface.launch_function};\n",
        "// What was wrong with this thread's last call of the functions above; empty if nothing was.",
        f"{interface.error_function};\n",
        "#ifdef __cplusplus\n}\n#endif\n#endif\n",
    ]
    return "\n".join(lines)


def _parameters(interface: Interface) -> list[str]:
    described = {
        tensor.name: f"{role} {declared(tensor)}, aligned to {VECTOR_BYTES} bytes"
        for role, tensors in (("input", interface.inputs), ("output", interface.outputs))
        for tensor in tensors
    }
    described |= {name: f"{described[name]}, updated in place" for name in interface.updates.values()}
    described |= dict.fromkeys(interface.sizes, "size, from 0 to 2^31 - 1")
    described |= {name: f"scalar {dtype}" for name, dtype in interface.scalars.items()}
    lines = []
    for name, text in described.items():
        spelt, note = interface.spelt[name], interface.notes.get(name)
        original = "" if spelt.rstrip("_") == name else f" ({name})"
        lines.append(comment(f"  {spelt}{original}: {text}{f'; {note}' if note else ''}"))
    return lines + [comment(f"  It needs {limit.text}") for limit in interface.limits]
