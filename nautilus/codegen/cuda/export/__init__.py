"""A module as a C header and one CUDA file, which build with nvcc and need no Python. See docs/deployment.md."""

from nautilus.codegen.cuda.export.device import device_code
from nautilus.codegen.cuda.export.header import header
from nautilus.codegen.cuda.export.interface import Interface
from nautilus.codegen.cuda.export.launcher import host_code
from nautilus.codegen.module import Module

MARK = "// Written by `nautilus export`, which replaces this file when it runs again."
WEIGHTS_MARK = "nautilus weights 1 "  # starts the file of a model's weights


def exported_files(interface: Interface, module: Module) -> dict[str, bytes]:
    """The contents of each file, by its name. Each starts with `MARK`."""
    name = interface.name
    source = [f'#include "{name}.h"\n', device_code(interface, module), host_code(interface, module)]
    files = {f"{name}.h": [header(interface, module)], f"{name}.cu": source}
    return {file: "\n".join([MARK, *parts]).encode() for file, parts in files.items()}
