"""Sites: the loops around a point of the program, what is fixed there, and where a stage may be computed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from nautilus.errors import ScheduleError
from nautilus.lang.arith.simplify import Ranges
from nautilus.lang.ir.algorithm import Range
from nautilus.lang.ir.expr import Expr, as_int
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.footprints import AccessRange, Footprint, access_range, footprint
from nautilus.schedule.plan.gathers import Gather
from nautilus.schedule.plan.loop_nest import LONGEST_TILE, Loop
from nautilus.schedule.plan.plan import Member
from nautilus.schedule.rewrite.computation import extent_of

Path = tuple[Loop, ...]  # the loops of a kernel around a point of it, outermost first


@dataclass(frozen=True)
class Access:
    """A read of a tensor, by a stage or by one of its own caches, in terms of loops."""

    by: Use | str  # a stage's read, or a cache's name
    subscripts: tuple[Expr, ...]
    clamped: bool
    path: Path
    threads: tuple[Loop, ...]  # the thread loops that the reader knows
    gather: Gather | None = None  # if given, the subscripts are those of a tile of its rows

    @property
    def reader(self) -> str:
        return self.by.reader if isinstance(self.by, Use) else "its cache"

    @property
    def is_gather(self) -> bool:
        return any(subscript.tensors for subscript in self.subscripts)

    def is_inside(self, path: Path, private: Sequence[Loop]) -> bool:
        return self.path[: len(path)] == path and all(loop in self.threads for loop in private)


@dataclass(frozen=True)
class Scope:
    """The variables that are fixed inside a given loop. Regions there are found by letting all the others vary."""

    site: Site
    fixed: Collection[str]
    ranges: Ranges
    tables: Collection[str] = ()  # the tensors from which the base of a region may come

    def _range(self, access: Access, axis: int) -> AccessRange | None:
        return access_range(access.subscripts[axis], self.fixed, self.ranges, () if access.clamped else self.tables)

    def grouped(self, accesses: Iterable[Access]) -> list[list[Access]]:
        """The accesses in groups that differ only by constant offsets, so that one tile can serve each group."""
        groups = defaultdict(list)
        for access in accesses:
            found = (self._range(access, axis) for axis in range(len(access.subscripts)))
            groups[access.gather, *(each.base if each else None for each in found)].append(access)
        return list(groups.values())

    def region(
        self, tensor: str, accesses: Sequence[Access], axes: Sequence[Range], shape: Sequence[Expr]
    ) -> tuple[Footprint, ...]:
        """The part of a tensor that the accesses touch in one iteration. `shape` is what clamped ones are held to."""
        parts, clamped = [], any(access.clamped for access in accesses)
        for at, axis in enumerate(axes):
            touched, gather = [self._range(access, at) for access in accesses], accesses[0].gather
            part = footprint(touched, axis, shape[at] if clamped else None)
            if part and gather and gather.axis == at:
                has_runs = part.is_dense and part.extent <= LONGEST_TILE
                run = gather.run(part.base, part.extent, self.ranges) if has_runs else 1
                part = None if part.is_whole else replace(part, gather=gather, run=run)
            if part is None or (part.extent > LONGEST_TILE and as_int(extent_of(axis)) is None):
                message = f"the part of {tensor} needed at {self.site} has no fixed size"
                hint = "split the loop whose extent is known only at run time, and use its outer part or a loop inside"
                raise ScheduleError(message, self.site.span, hint)
            parts.append(part)
        return tuple(parts)


def loops_of(stage: str, members: Mapping[str, Member]) -> Path:
    """The loops around a member's innermost statement."""
    site = members[stage].site
    return (*(path_to(site, members) if site else ()), *members[stage].nest.loops)


def path_to(site: Site, members: Mapping[str, Member]) -> Path:
    """The loops around a site, with its own as the last."""
    loops = loops_of(site.stage, members)
    return loops[: loops.index(members[site.stage].nest.loop(site.loop, site.span)) + 1]


def threads_on(path: Path) -> tuple[Loop, ...]:
    return tuple(loop for loop in path if loop.is_threaded)


def legal_sites(accesses: Sequence[Access]) -> Path:
    """The loops that enclose every reader: the stage's dominators in the tree of loops."""
    common = accesses[0].path if accesses else ()
    while common and not all(access.is_inside(common, threads_on(common)) for access in accesses):
        common = common[:-1]
    return common


def check_site(member: Member, site: Site, accesses: Sequence[Access], members: Mapping[str, Member]) -> Path:
    """Returns the path to a compute_at's site. Refuses a site that does not enclose every reader."""
    legal = legal_sites(accesses)
    for at, loop in enumerate(legal):
        if loop.site == site:
            return legal[: at + 1]
    options = ["compute_root()"] if member.stage.reduction else ["compute_root()", "inline()"]
    options += [f"compute_at({loop.id})" for loop in legal if not members[loop.stage].stage.made_for]
    message = f"{member.name} cannot be computed at {site}: {_why_not(site, accesses, members)}"
    raise ScheduleError(message, site.span, f"legal here: {', '.join(options)}")


def _why_not(site: Site, accesses: Sequence[Access], members: Mapping[str, Member]) -> str:
    if site.stage not in members:
        return f"{site.stage} does not read it, or has no loops since it is inlined"
    try:
        path = path_to(site, members)
    except ScheduleError as error:
        return error.message
    outside = [access for access in accesses if not access.is_inside(path, threads_on(path))]
    if not outside:
        return "nothing there reads it"
    return f"{outside[0].reader} {'also reads' if len(outside) < len(accesses) else 'reads'} it, outside that loop"
