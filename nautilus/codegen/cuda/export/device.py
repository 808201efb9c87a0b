"""A module's kernels, as they stand in an exported file.

nvcc compiles a file once for each architecture that it is asked for, and `-arch=sm_90a` asks for plain sm_90 too. So
the kernels have empty stand-ins where their instructions do not exist, and the launcher refuses to run those.
"""

import re

from nautilus.codegen.cuda.export.interface import Interface
from nautilus.codegen.module import Launch, Module
from nautilus.errors import CompilerBug

KERNEL = 'extern "C" __global__ void'
_SPECIFIC = re.compile(r'"(wgmma|setmaxnreg)\.')  # the instructions of sm_90a that plain sm_90 and later GPUs lack


def symbol(interface: Interface, launch: Launch) -> str:
    """A kernel's name in the export. It starts with the export's, for one def may be exported several times."""
    return f"{interface.name}_{launch.function}"


def nvcc_flag(module: Module) -> str:
    return f"-arch=sm_{module.target.capability}{'a' if _SPECIFIC.search(module.source) else ''}"


def device_code(interface: Interface, module: Module) -> str:
    prelude, first, rest = module.source.partition(KERNEL)
    kernels, stand_ins = first + rest, []
    for launch in {launch.function: launch for launch in module.launches}.values():
        head = re.search(rf"^{KERNEL} .*\b({re.escape(launch.function)})(\([^()]*\)) {{", kernels, re.MULTILINE)
        if head is None:
            raise CompilerBug(f"the source of the module has no kernel {launch.function}")
        stand_ins.append(f"{KERNEL} {symbol(interface, launch)}{head[2]} {{ __trap(); }}")
        kernels = kernels[: head.start(1)] + symbol(interface, launch) + kernels[head.end(1) :]
    least = 10 * module.target.capability
    is_specific = _SPECIFIC.search(module.source)
    suitable = "defined(__CUDA_ARCH_FEAT_SM90_ALL)" if is_specific else f"__CUDA_ARCH__ >= {least}"
    probe = f"{interface.name}_probe"
    lines = [
        "#pragma nv_diag_suppress 177, 550  // some of the prelude, and some values, may go unused\n",
        prelude,
        f"#if !defined(__CUDA_ARCH__) || {suitable}\n",
        kernels,
        f"{KERNEL} {probe}() {{}}\n",
        "#else  // an architecture that cannot run them, which the launcher tells by the probe's limit on threads\n",
        *stand_ins,
        f"{KERNEL} __launch_bounds__(32) {probe}() {{}}\n",
        "#endif\n",
        "static constexpr bool any_from(int least) {",
        "  constexpr int architectures[] = {__CUDA_ARCH_LIST__};",
        "  for (int architecture : architectures) if (architecture >= least) return true;",
        "  return false;",
        "}",
        f'static_assert(any_from({least}), "build {interface.name}.cu with {nvcc_flag(module)}");\n',
    ]
    return "\n".join(lines)
