"""What lowering hands to the runtime: CUDA text, and how to launch it. Expressions here name only dynamic sizes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from nautilus.lang.arith.simplify import evaluate
from nautilus.lang.ir.dtypes import DType
from nautilus.lang.ir.expr import Expr
from nautilus.targets import Target

_ELEMENTS = {"f16": "FLOAT16", "bf16": "BFLOAT16", "f32": "FLOAT32", "f64": "FLOAT64", "i32": "INT32", "i64": "INT64"}
_FIRST_TO_OVERLAP = 90  # the compute capability that brought programmatic dependent launch


def overlaps(target: Target) -> bool:
    """Whether a GPU can start a kernel before the one ahead of it in the stream has ended."""
    return target.capability >= _FIRST_TO_OVERLAP


@dataclass(frozen=True)
class Pointer:
    """The address of element 0 of an input, an output or a workspace."""

    tensor: str


@dataclass(frozen=True)
class Scalar:
    """A scalar parameter, a dynamic size or the counter of a loop around the launch, passed as `dtype`."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class TensorMap:
    """A tiled TMA descriptor, passed by value. Axes are listed fastest first; reads outside the shape give zeros.

    An extent may be 0 at run time. The kernel then never uses the map, and any 128 bytes will do.
    """

    tensor: str
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # in bytes, of every axis but the first
    box: tuple[int, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes
    steps: tuple[int, ...] = ()  # between the box's elements along each axis; 1 where none is given
    rounds: bool = False  # whether loads round f32 to TF32, which tensor cores would only truncate

    @property
    def element(self) -> str:
        """The driver's name for the type. A plain copy only moves bits, so any type of that size will do."""
        return "TFLOAT32" if self.rounds else _ELEMENTS.get(self.dtype.name, f"UINT{8 * self.dtype.bytes}")

    @property
    def spans(self) -> list[tuple[int, int]]:
        """For each axis, as the driver takes them: how far the box reaches, and its step."""
        return [(count * step, step) for count, step in zip(self.box, self.steps or [1] * len(self.box), strict=True)]


Argument = Pointer | Scalar | TensorMap


@dataclass(frozen=True)
class Workspace:
    """Global memory that lives for one call. It is 256-byte aligned, and holds anything at the start."""

    name: str
    bytes: Expr


@dataclass(frozen=True)
class KernelCode:
    """The CUDA text of a kernel, in the parts that it takes to write it into another."""

    parameters: tuple[tuple[str, str], ...]  # the type and the name of each
    body: str
    occupancy: int  # the blocks that must fit on a multiprocessor
    registers: int  # that a thread's own arrays take
    uses_tensor_cores: bool = False


@dataclass(frozen=True)
class Launch:
    """One `extern "C"` kernel on a one-dimensional grid. With no blocks, it is skipped."""

    function: str
    blocks: Expr
    threads: int
    shared_bytes: int  # dynamic shared memory
    arguments: tuple[Argument, ...]
    cluster: int = 1  # blocks in each, as the kernel's __cluster_dims__ says; a GPU reads it from the binary
    read_only: tuple[int, ...] = ()  # the positions of arguments that it does not write through
    code: KernelCode | None = field(default=None, repr=False)  # if it may share a launch with other kernels
    waits: bool = False  # its kernel waits for the one before it, and so may be started before that one ends
    is_cooperative: bool = False  # its blocks wait for each other, so all must be resident. It never starts early

    @property
    def tensors(self) -> frozenset[str]:
        """The inputs, outputs and workspaces that it reads or writes."""
        return frozenset(argument.tensor for argument in self.arguments if not isinstance(argument, Scalar))


@dataclass(frozen=True)
class LaunchLoop:
    """A loop on the host. Its launches take its counter as a Scalar; no grid or tensor map depends on it."""

    counter: str
    count: Expr
    body: tuple["Step", ...]
    carries: bool = False  # its iterations pass values to each other, so each workspace in it lives all through it

    @property
    def tensors(self) -> frozenset[str]:
        """The inputs, outputs and workspaces that its launches read or write."""
        return frozenset(name for step in self.body for name in step.tensors)


Step = Launch | LaunchLoop


@dataclass(frozen=True)
class Module:
    """A small program for the host: launches, loops around them, and the workspaces that pass values between them."""

    source: str  # complete CUDA C++, which includes no header
    target: Target
    steps: tuple[Step, ...]  # in order, on one stream
    workspaces: tuple[Workspace, ...] = ()

    @property
    def launches(self) -> tuple[Launch, ...]:
        """Each launch as it stands in the program, however often it runs."""
        return tuple(step for step in _walk(self.steps) if isinstance(step, Launch))

    @property
    def loops(self) -> tuple[LaunchLoop, ...]:
        return tuple(step for step in _walk(self.steps) if isinstance(step, LaunchLoop))

    def unrolled(self, sizes: Mapping[str, int]) -> Iterator[tuple[Launch, Mapping[str, int]]]:
        """The launches of one call in order, each with the sizes and the counters of the loops around it."""
        return _unrolled(self.steps, sizes)


def _walk(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, LaunchLoop):
            yield from _walk(step.body)


def _unrolled(steps: Iterable[Step], values: Mapping[str, int]) -> Iterator[tuple[Launch, Mapping[str, int]]]:
    for step in steps:
        if isinstance(step, Launch):
            yield step, values
        else:
            for iteration in range(evaluate(step.count, values)):
                yield from _unrolled(step.body, {**values, step.counter: iteration})
