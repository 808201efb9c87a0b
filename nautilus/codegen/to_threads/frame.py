"""What the statements of one kernel share while it is distributed over threads: arrays, variables and tensor maps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from nautilus.codegen.ir.addresses import STACK_BYTES, offset, slot_size, slot_variable
from nautilus.codegen.ir.layout import THREAD, coordinates, thread_value, thread_variable, threads_used, variables
from nautilus.codegen.ir.mma_layouts import WORD
from nautilus.codegen.ir.thread import Address, Array, Call, Declare, For, Name
from nautilus.codegen.ir.tile import Digit, Layout, Reduce, Step, Sync, SyncKind, Tile, TileKernel, sources, walk
from nautilus.codegen.module import TensorMap
from nautilus.codegen.passes.resources import Resources
from nautilus.instructions import VECTOR_BYTES, WARP, WARPGROUP
from nautilus.lang.arith.simplify import Interval, Ranges
from nautilus.lang.ir.dtypes import I64, U32, DType
from nautilus.lang.ir.expr import TRUE, ZERO, Const, Expr, Op, Read, Var, as_int, equal, less, substitute
from nautilus.schedule.names import fresh
from nautilus.schedule.plan.plan import MemorySpace

WORKERS_BARRIER = 1  # 0 is the whole block's


def packed_name(tile: str) -> str:
    return f"{tile}.packed"


class ThreadFrame:
    """The arrays, variables and tensor maps of a kernel's thread code, which grow as its steps are lowered."""

    def __init__(self, kernel: TileKernel, resources: Resources) -> None:
        self.kernel, self.resources, self.threads = kernel, resources, kernel.config.threads
        self.arrays = {name: self._array(tile) for name, tile in kernel.tiles.items()}
        for node in walk(kernel.body):
            if isinstance(node, Sync) and node.kind == SyncKind.PACK:
                (left,), name = node.places, packed_name(node.places[0].tensor)
                self.arrays[name] = Array(
                    name, U32, "private", self.arrays[left.tensor].size * left.dtype.bytes // WORD
                )
        self.maps: dict[TensorMap, str] = {}
        self.thread_digits: dict[str, Expr] = {}
        self.known = kernel.ranges().intervals | {slot_variable(r.name).name: (0, r.slots - 1) for r in kernel.rings}
        self.intervals = self.known | {THREAD.name: (0, resources.threads - 1)}

    def _array(self, tile: Tile) -> Array:
        if tile.space == MemorySpace.GLOBAL:
            return Array(tile.name, tile.dtype, "global", is_streamed=tile.is_streamed)
        size = slot_size(tile) * tile.slots
        if tile.space == MemorySpace.SHARED:
            return Array(tile.name, tile.dtype, "shared", size, tile.start)
        return Array(tile.name, tile.dtype, "private" if size * tile.dtype.bytes <= STACK_BYTES else "spilled", size)

    def temporary(self, name: str, dtype: DType, size: int) -> Declare:
        """Declares a new array in registers."""
        array = Array(fresh(name, self.arrays), dtype, "private", size)
        self.arrays[array.name] = array
        return Declare(array)

    def add_scratch(self, name: str, dtype: DType, size: int) -> None:
        """Adds an array in the shared memory that `resources_of` has set aside under this name."""
        self.arrays[name] = Array(name, dtype, "shared", size, self.resources.starts[name])

    def tensor_map(self, wanted: TensorMap) -> Name:
        return Name(self.maps.setdefault(wanted, fresh(f"{wanted.tensor}.map", self.maps.values())))

    def note(self, intervals: Mapping[str, Interval]) -> Ranges:
        """Records the intervals of new variables, and returns the ranges that hold where those are in scope.

        A name may serve several loops, and the kernel's interval for it holds them all.
        """
        for name, (lo, hi) in intervals.items():
            old = self.intervals.get(name, (lo, hi))
            self.intervals[name] = min(lo, old[0]), max(hi, old[1])
        return Ranges({**self.known, THREAD.name: (0, self.threads - 1), **intervals})

    def ranges(self) -> Ranges:
        """The ranges of the variables that all steps share."""
        return self.note({})

    def digit(self, digit: Digit) -> Var:
        """Returns the variable for a digit of the thread's number, which the top of the kernel will define."""
        variable = thread_variable(digit)
        self.note({variable.name: (0, digit.extent - 1)})
        everyone = Ranges({THREAD.name: (0, self.resources.threads - 1)})
        value = everyone.simplify(thread_value(digit))
        is_uniform = digit.lane % WARPGROUP == 0 and not digit.period and self.resources.threads % WARP == 0
        self.thread_digits[variable.name] = Op("warp_uniform", (value,), I64) if is_uniform and value.free else value
        return variable

    def is_owner(self, layout: Layout) -> Expr:
        """The condition that picks, of the threads that hold the same elements, the one that writes them."""
        bound = sorted((digit for digit in layout if digit.lane), key=lambda digit: digit.lane)
        used = threads_used(bound)
        if used == self.threads:
            return TRUE
        if bound and bound[-1].lane * bound[-1].extent == used:
            return less(THREAD, used)
        return equal(THREAD, sum((self.digit(digit) * digit.lane for digit in bound), start=ZERO))

    def barrier(self) -> Call:
        """A barrier for the threads that compute, without the loader's."""
        if self.resources.threads == self.threads:
            return Call("sync")
        return Call("sync_group", (Const(WORKERS_BARRIER), Const(self.threads)))


class ThreadLoops:
    """A step under a layout: its register digits are loops, and its axes are sums of digits."""

    def __init__(self, step: Step, layout: Layout, frame: ThreadFrame) -> None:
        self.frame = frame
        self.values, self.intervals = coordinates(layout, step.axes)
        walked = [pair for pair in zip(layout, variables(layout, step.axes), strict=True) if not pair[0].lane]
        if walked and _is_strided_term(walked[-1][0], step):
            walked.sort(key=lambda pair: step.axes[pair[0].axis].name in step.target.free)
        self.loops = [
            For(variable.name, Const(digit.extent), (), unroll=bool(step.axes[digit.axis].mark))
            for digit, variable in walked
        ]
        for digit in layout:
            if digit.lane:
                frame.digit(digit)
        self.ranges = frame.note(self.intervals)

    def loop(self, name: str, extent: int) -> For:
        """Makes one more unrolled loop, whose variable may then be used."""
        self.intervals[name] = (0, extent - 1)
        self.ranges = self.frame.note(self.intervals)
        return For(name, Const(extent), (), unroll=True)

    def join_last(self, step: Step) -> Callable[[Expr], Expr] | None:
        """Fuses the last two loops, if the last is a whole row in memory that no vector divides.

        Returns the function that rewrites an expression for the fused loop.
        """
        if len(self.loops) < 2 or any(loop.unroll for loop in self.loops[-2:]):
            return None
        (rows, length), tiles = (as_int(loop.stop) or 1 for loop in self.loops[-2:]), self.frame.kernel.tiles
        joined = Var(f"{self.loops[-2].name}.flat")
        values = {self.loops[-2].name: joined // length, self.loops[-1].name: joined % length}
        simplify = (self.ranges | {joined.name: (0, rows * length - 1)}).simplify
        in_global = (x for x in (step.target, *sources(step)) if tiles[x.tensor].view)
        uneven = (x for x in in_global if length * tiles[x.tensor].dtype.bytes % VECTOR_BYTES)
        starts = (simplify(substitute(self.address(x).offset, values) - joined) for x in uneven)
        if all(joined.name in start.free for start in starts):
            return None
        self.loops[-2:] = [replace(self.loop(joined.name, rows * length), unroll=False)]
        return lambda expr: self.ranges.simplify(substitute(expr, values))

    def at(self, expr: Expr, shifts: Mapping[str, Expr] | None = None) -> Expr:
        """An expression of the step in terms of digits, with some axes moved on."""
        values = self.values | {name: self.values[name] + shift for name, shift in (shifts or {}).items()}
        return self.ranges.simplify(substitute(expr, values))

    def address(self, access: Expr, shifts: Mapping[str, Expr] | None = None, swizzled: bool = True) -> Address:
        assert isinstance(access, Read)
        tile = self.frame.kernel.tiles[access.tensor]
        return Address(tile.name, self.ranges.simplify(offset(tile, self.at(access, shifts).args, swizzled)))


def _is_strided_term(digit: Digit, step: Step) -> bool:
    """Whether a digit walks terms that make no vector. The results then go inside, so that their loads overlap."""
    is_ordinary = isinstance(step, Reduce) and not step.mma and not step.is_atomic
    return is_ordinary and digit.scale > 1 and step.axes[digit.axis].name not in step.target.free


def without_trivial(loops: Sequence[For]) -> list[For]:
    """Drops the loops of one iteration, for whose variables the simplifier has put 0."""
    return [loop for loop in loops if loop.stop is not Const(1)]
