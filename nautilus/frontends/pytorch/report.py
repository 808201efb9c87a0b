"""What became of a graph that `torch.compile` handed over."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from nautilus.frontends.compile.summary import KernelSummary
from nautilus.lang.ir.builtins import count

GraphKind = Literal["inference", "forward", "backward"]


@dataclass(frozen=True)
class Fallback:
    """An operation that PyTorch runs."""

    operator: str
    reason: str
    where: str = ""  # the file and line in the model

    @staticmethod
    def of(node: Any, reason: str) -> "Fallback":
        frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        name = node.target.name() if hasattr(node.target, "name") else str(node.target)
        return Fallback(name, reason, ":".join(frames[-1]) if frames else "")


@dataclass(frozen=True)
class GraphReport:
    kind: GraphKind
    translated: int  # operations
    fallbacks: tuple[Fallback, ...]
    kernels: tuple[KernelSummary, ...]
    source: str  # a .nau file with the def of each kernel
    seconds: float  # spent on translating, compiling and tuning

    def __str__(self) -> str:
        from nautilus.tuners.results import format_seconds  # a cached model needs nothing of the tuners

        calls = sum(kernel.calls for kernel in self.kernels)
        lines = [
            f"{self.kind} graph: {count(self.translated, 'operation')} in {count(calls, 'call')} of "
            f"{count(len(self.kernels), 'kernel')}, and {len(self.fallbacks)} in PyTorch; {self.seconds:.1f} s"
        ]
        for kernel in sorted(self.kernels, key=lambda kernel: -kernel.seconds * kernel.calls):
            kind = "measured" if kernel.measured else "estimated"
            lines.append(f"  {kernel.calls:4} x {kernel.name}: {format_seconds(kernel.seconds)} ({kind})")
        for fallback, times in Counter(self.fallbacks).most_common():
            where = f" ({fallback.where})" if fallback.where else ""
            lines.append(f"  {times:4} x {fallback.operator} in PyTorch: {fallback.reason}{where}")
        return "\n".join(lines)
