"""Finds the time that a kernel loses above its own floor, by cause.

Most causes are priced by estimating the kernel again as it would be without them.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from nautilus.instructions import VECTOR_BYTES, MatmulUnit
from nautilus.lang.ir.builtins import count
from nautilus.runtime.nvrtc import Usage
from nautilus.schedule.plan.copies import contiguous_axis, row_alignment
from nautilus.schedule.plan.plan import MemorySpace, Plan
from nautilus.targets import LAUNCH
from nautilus.tuners.cost.floor import Floor, Product, bytes_of_inputs, products_in, touched_bytes
from nautilus.tuners.cost.roofline import Estimate, estimate
from nautilus.tuners.cost.work import GLOBAL_ACCESS, Work
from nautilus.tuners.explain.reports import NARROW, NEAR, AccessReport, Loss, scaled
from nautilus.tuners.explain.tensor_cores import could_use_tf32, fastest_unit, hidden_sharing, why_not_tensorized

LIMITS = {
    "tensor cores": "the rate of the tensor cores",
    "instructions": "the rate at which warps issue instructions",
    "shared memory and L1": "the bandwidth of shared memory and L1",
    "L2": "the bandwidth of L2",
    "latency": "waiting for loads and barriers",
    "memory": "the bandwidth of global memory",
}
REMEDIES = {
    "instructions": "Wider accesses and more elements a thread leave more of them for arithmetic.",
    "shared memory and L1": "A thread that computes a tile of several elements reuses its operands from registers.",
    "L2": "Larger tiles, cached in shared memory, read their inputs fewer times.",
    "latency": "Deeper caches (depth=) or more resident blocks would fill the waits.",
    "memory": "Only moving fewer bytes would help: fused stages, narrower types, or tiles in groups.",
}
# Bytes for each thread. In the measured spaces, kernels that spilled so many took two to four times their estimates.
_HEAVY_SPILLS = 512
_NARROW_BYTES = 4  # an access of a thread that is no wider takes four times the instructions, or more


@dataclass(frozen=True)
class KernelLosses:
    """Looks for each cause in one kernel."""

    work: Work
    plan: Plan
    sizes: Mapping[str, int]
    floor: Floor
    usage: Usage
    accesses: Mapping[AccessReport, str | None]  # a poor one maps to what is wrong with it

    def __iter__(self) -> Iterator[Loss]:
        """Yields the losses. What no cause accounts for is put down to the resource that limits the kernel."""
        excess = max(self._guess.seconds - self.floor.seconds, 0)
        causes = self._tensor_cores(), self._poor_accesses(), self._narrow_accesses(), self._rereads(), self._idling()
        found = [replace(loss, seconds=min(loss.seconds, excess)) for cause in causes for loss in cause]
        found += self._spills()
        yield from found
        if (rest := excess - sum(loss.seconds for loss in found)) > 0:
            yield from self._limit(rest)

    @property
    def _name(self) -> str:
        return self.work.kernel.name

    @cached_property
    def _guess(self) -> Estimate:
        return estimate(self.work, self.plan.problem.target)

    @cached_property
    def _products(self) -> list[Product]:
        return products_in(self.work, self.plan, self.sizes)

    def _saved(self, **changes: Any) -> float:
        """Estimates the seconds that the kernel would save if these fields of its Work were changed."""
        return self._guess.seconds - estimate(replace(self.work, **changes), self.plan.problem.target).seconds

    def _tensor_cores(self) -> Iterator[Loss]:
        """Finds a matmul that does not use tensor cores, or else work that is wasted on them.

        Such a matmul needs another schedule altogether, so it is charged with all the time above the floor.
        """
        members = (member for member in self.plan.kernels[self._name].members if not member.matmul)
        allowed = {product.stage.name for product in self._products if product.tensor_rate}
        for stage in (member.stage for member in members):
            found = why_not_tensorized(stage, self.plan) if stage.name in allowed else hidden_sharing(stage)
            if found:
                cause = f"{stage.name} does not run on tensor cores: {found[0]}."
                yield Loss("tensor cores", (stage.name,), math.inf, cause, found[1], found[0])
                return
        yield from self._wasted_products()

    def _wasted_products(self) -> Iterator[Loss]:
        """Finds work of the tensor cores beyond the formula's: on f32 weights in bf16 pieces, or on padding."""
        useful, done = sum(x.operations for x in self._products), self.work.tensor_operations * self._blocks
        if not useful or done <= NEAR * useful or self.plan.problem.math == "split":
            return
        loads = {name: getattr(self.work, name) * useful / done for name in ("tensor_load", "operand_cycles")}
        if pieced := next((x for x in self._products if x.repeats > 1), None):
            name = pieced.stage.name
            cause = f"The weights of {name} are f32, so they go to the tensor cores as {pieced.repeats} pieces of bf16."
            remedy = "Write bf16(...) around the weights in that sum, if they can bear the rounding."
            yield Loss("pieces", (name,), self._saved(**loads), cause, remedy)
            return
        cause = f"In {self._name}, {1 - useful / done:.0%} of the tensor cores' work is on padding, or is repeated."
        remedy = "Sizes that are multiples of the tile, which `nautilus schedule` shows, would fill them."
        yield Loss("padding", (self._name,), self._saved(**loads), cause, remedy)

    @property
    def _blocks(self) -> int:
        return self.work.tasks * self.work.launches

    def _spills(self) -> Iterator[Loss]:
        """Finds spills, and arrays in local memory. The estimate misses most of what large ones cost."""
        spilled = self.usage.spill_bytes or self.usage.stack_bytes
        cause = f"Each thread of {self._name} spills {spilled:,} bytes of registers to memory"
        remedy = "Smaller tiles, fewer fused stages or lower occupancy would fit. Tuning finds those."
        if spilled >= _HEAVY_SPILLS:
            cause += ", so expect twice the estimated time, or more."
            yield Loss("spills", (self._name,), self._guess.seconds, cause, remedy)
        elif spilled and self._guess.spilled:
            seconds = self._saved(registers=self.work.resources.worker_registers)
            yield Loss("spills", (self._name,), seconds, f"{cause}.", remedy)

    def _poor_accesses(self) -> Iterator[Loss]:
        """Finds strided and scattered accesses to global memory, and bank conflicts in shared memory."""
        work, tiles = self.work, self.work.kernel.tiles
        for access, complaint in self.accesses.items():
            is_global = access.space == MemorySpace.GLOBAL
            used = access.efficiency or 1 / (access.conflicts or 1)
            own = [
                x for x in work.cycles_in if access.tensor in (x, tiles[x].tensor) and tiles[x].space == access.space
            ]
            if not complaint or not own:
                continue
            traffic = dict(work.traffic)
            if is_global and (moved := traffic.get(access.tensor)):
                needed = bytes_of_inputs(self.plan.problem, self.sizes).get(access.tensor, moved.size)
                least = max(moved.bytes * used, min(moved.bytes, needed / self._blocks))
                traffic[access.tensor] = replace(moved, bytes=moved.bytes * used if access.stride is None else least)
            wasted = sum(work.cycles_in[name] for name in own) * (1 - used)
            seconds = self._saved(traffic=traffic, local_cycles=work.local_cycles - wasted)
            pattern = "scattered" if access.stride is None else "strided"
            kind = pattern if is_global else "bank conflicts"
            remedy = "Sorted indices, or whole rows for each index, would use the rest." if kind == "scattered" else ""
            yield Loss(kind, (access.tensor,), seconds, complaint, remedy)

    def _narrow_accesses(self) -> Iterator[Loss]:
        """Finds accesses that would be vectorized if an array's rows were aligned, and prices them together."""
        work, buffers = self.work, {**self.plan.buffers, **self.plan.exports}
        narrow = {
            name: cost
            for name, cost in work.worst.items()
            if name in buffers and row_alignment(buffers[name]) <= cost.width <= _NARROW_BYTES
            if contiguous_axis(buffers[name]) is not None
        }
        if not narrow:
            return
        shares = {name: 1 - cost.width / VECTOR_BYTES for name, cost in narrow.items()}
        needless = sum(work.cycles_in[name] / narrow[name].cycles * share for name, share in shares.items())
        seconds = self._saved(
            issued=max(work.issued - GLOBAL_ACCESS * needless, 0),
            local_cycles=max(work.local_cycles - needless, 0),
            stalls=work.stalls * (1 - max(shares.values())),
        )
        name = max(narrow, key=lambda name: work.cycles_in[name])
        cause = (
            f"Each access to {name} moves {count(narrow[name].width, 'byte')} and not {VECTOR_BYTES}, "
            f"since its rows are aligned to {count(row_alignment(buffers[name]), 'byte')} only. "
            "That often costs more than is estimated."
        )
        remedy = f"Pad its rows, so that each starts at a multiple of {VECTOR_BYTES} bytes."
        yield Loss(NARROW, (name, *(other for other in narrow if other != name)), seconds, cause, remedy)

    def _rereads(self) -> Iterator[Loss]:
        """Finds the tensor that is read from global memory most often over, because L2 does not keep it."""
        touched = touched_bytes(self.work)
        if self._guess.memory_bytes <= NEAR * sum(touched.values()):
            return
        traffic = self.work.traffic
        once = {name: {**traffic, name: replace(x, bytes=touched[name] / self._blocks)} for name, x in traffic.items()}
        guesses = {x: estimate(replace(self.work, traffic=once[x]), self.plan.problem.target) for x in traffic}
        name = min(guesses, key=lambda name: guesses[name].memory_bytes)
        if any(access.tensor == name and complaint for access, complaint in self.accesses.items()):
            return
        times = 1 + (self._guess.memory_bytes - guesses[name].memory_bytes) / touched[name]
        cause = (
            f"{self._name} moves the {scaled(touched[name], 'B')} of {name} {times:.1f} times, as L2 cannot keep it."
        )
        remedy = "Larger tiles, or tiles in groups, would pass over it fewer times."
        yield Loss("rereads", (name,), self._guess.seconds - guesses[name].seconds, cause, remedy)

    def _idling(self) -> Iterator[Loss]:
        """Finds multiprocessors that have no tile, from the start or in the last wave."""
        tasks, available = self.work.tasks, self.plan.problem.target.multiprocessors
        idle = 1 - tasks / (math.ceil(tasks / available) * available)
        seconds = idle * (self._guess.seconds - LAUNCH * self.work.launches)
        if tasks < available:
            cause = f"{self._name} has only {count(tasks, 'block')} for {available} multiprocessors."
            remedy = "Smaller tiles, a larger batch, or a reduction that is bound to blocks would occupy the rest."
            yield Loss("few blocks", (self._name,), seconds, cause, remedy)
        elif self._guess.bounds["memory"] < max(self._guess.bounds.values()):  # fewer blocks can keep memory busy
            cause = f"The {tasks:,} tiles of {self._name} leave multiprocessors idle for {idle:.0%} of the time."
            remedy = f"Just under a multiple of {available} tiles would fill the last wave."
            yield Loss("last wave", (self._name,), seconds, cause, remedy)

    def _faster_unit(self, unit: MatmulUnit) -> MatmulUnit | None:
        """Returns the target's fastest tensor cores, if `unit` is not those and they could do a matmul here."""
        units = (fastest_unit(product.stage, self.plan) for product in self._products)
        return next((best for best in units if best != unit and best == self.plan.problem.target.units[-1]), None)

    def _limit(self, seconds: float) -> Iterator[Loss]:
        """Puts the seconds that no cause explains down to the launch, and then to the busiest resource."""
        starts = LAUNCH * self.work.launches
        launching = min(starts, seconds) if self._guess.seconds > NEAR * (self._guess.seconds - starts) else 0
        cause = f"Launching {self._name} takes about {LAUNCH * 1e6:g} us, however little it does."
        yield Loss("launches", (self._name,), launching, cause, "Larger or batched calls would need fewer launches.")
        if seconds - launching <= (NEAR - 1) * self.floor.seconds:
            return
        bounds, unit, target = dict(self._guess.bounds), self.work.unit, self.plan.problem.target
        # A resource that is only as busy as the floor demands is not the cause.
        bounds["memory"] -= self.floor.memory_seconds
        bounds["tensor cores" if unit else "instructions"] -= self.floor.arithmetic_seconds
        limit = max(bounds, key=bounds.__getitem__)
        verb = "is limited by" if self._guess.bounds[limit] == max(self._guess.bounds.values()) else "is slowed by"
        remedy = REMEDIES.get(limit, "")
        if limit == "tensor cores" and unit and (better := self._faster_unit(unit)):
            remedy = f"It uses {unit.name}, at {target.older_unit_share:.0%} of the rate of {better.name}."
        elif limit == "tensor cores":  # by padding or a last wave, which have losses of their own
            return
        elif limit == "shared memory and L1" and unit:
            remedy = "Wider tiles would fetch fewer operands for each product."
        elif limit == "instructions" and unit:
            remedy = "Those instructions do the work around its products, such as an epilogue: less of it would help."
        yield Loss(limit, (self._name,), seconds - launching, f"{self._name} {verb} {LIMITS[limit]}.", remedy)

    @property
    def could_use_tf32(self) -> bool:
        """Whether the floor is set by exact f32 matmuls, so that another `math` would lower it."""
        exact = (product.stage for product in self._products if not product.tensor_rate)
        return self.floor.limit == "arithmetic" and any(map(could_use_tf32, exact))
