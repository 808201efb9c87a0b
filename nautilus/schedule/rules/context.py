"""What the rules share while one schedule is completed."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from nautilus.lang.arith.simplify import linear
from nautilus.lang.ir.expr import Expr, Read, Var, as_int
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.holes import Chooser
from nautilus.schedule.plan.caches import contiguous_axis
from nautilus.schedule.plan.planner import Planner
from nautilus.schedule.rewrite.computation import Computation, Scatter, extent_of
from nautilus.schedule.rules.fusion import Index, Partition


@dataclass(frozen=True)
class CacheHint:
    """A rule wants a tensor in shared memory at a site, in registers at a site, or both."""

    shared: Site | None
    registers: Site | None = None
    turns: bool = False  # it is read across its rows
    has_halo: bool = False  # it serves all the taps of a window
    is_straight: bool = False  # it is read along its rows, so cp.async can copy them 16 bytes at a time


@dataclass(frozen=True)
class ThreadSites:
    """Where the guests of a kernel are computed, if each thread has its own; and where they are kept, if they slide."""

    site: Site
    store: Site | None


@dataclass
class KernelHints:
    threads: int = 0
    instruction: str = ""  # of its products, if it has any
    rows: str = ""  # the root's index along their rows
    pairs: tuple[str, ...] = ()  # the root's indices along which two blocks could share loads
    is_paired: bool = False
    step_bytes: int = 0  # that wgmma takes in each step, if its operands have shared memory to themselves
    held: int = 0  # elements that a block keeps in registers, if it has no products
    cluster: int = 1  # blocks that share each row
    row: int = 0  # the length of a row that they share
    is_light: bool = False  # a block does so little on tensor cores that several must overlap their latencies
    lanes: int = 0  # threads that share each ragged row
    slides: bool = False  # its threads walk down sliding windows
    is_uneven: bool = False  # its blocks have loops of different lengths


@dataclass
class Context:
    planner: Planner
    chooser: Chooser
    sketch: str
    partition: Partition
    steps: dict[str, Site] = field(default_factory=dict)  # for a reduction that has guests: its loop over chunks
    thread_sites: dict[str, ThreadSites] = field(default_factory=dict)  # by root
    caches: dict[str, list[CacheHint]] = field(default_factory=lambda: defaultdict(list))
    kernels: dict[str, KernelHints] = field(default_factory=lambda: defaultdict(KernelHints))

    def root_of(self, stage: str) -> str:
        return self.partition.assigned[stage].root

    def block_site(self, root: str) -> Site:
        """Where something stands that a block does once."""
        loops = self.planner.placed[root].nest.loops
        return Site(root, next((x for x in reversed(loops) if x.level == "block"), loops[0]).name)

    def size(self, extent: Expr) -> int:
        return self.planner.problem.likely(extent)

    def extent(self, index: Index) -> int:
        return self.size(extent_of(next(x for x in self.planner.stages[index[0]].indices if x.name == index[1])))

    def terms(self, stage: str) -> int:
        """Of one result."""
        found = self.planner.stages[stage]
        return math.prod(min(self.extent((stage, x.name)), 1 << 30) for x in found.indices[len(found.axes) :])

    def fastest_first(self, stage: Computation) -> list[str]:
        """A stage's indices: those that follow a reduction, then by their stride in the memory that the root writes."""
        assignment, names = self.partition.assigned[stage.name], [axis.name for axis in stage.axes]
        root = self.planner.stages[assignment.root]
        strides = [abs(as_int(step) or 2**62) for step in self.planner.buffers[root.name].view.strides]
        steps = {(root.name, axis.name): step for axis, step in zip(root.result_axes, strides, strict=True)}
        far = 2**63 if isinstance(root.linear_form, Scatter) else 0
        return sorted(
            names, key=lambda name: (steps.get(assignment.index_map[name] or ("", ""), far), -names.index(name))
        )

    def runs_along(self, read: Read) -> set[str]:
        """The indices along which a read goes through neighbours in memory."""
        buffer = self.planner.buffers.get(read.tensor)
        axis = contiguous_axis(buffer) if buffer else None
        terms = linear(read.args[axis]).terms if axis is not None else {}
        return {atom.name for atom, step in terms.items() if isinstance(atom, Var) and abs(step) == 1}
