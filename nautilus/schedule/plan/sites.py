"""Where things may be computed. Errors, completion and the fuzzer all ask here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nautilus.errors import ScheduleError
from nautilus.lang.ir.expr import Expr
from nautilus.lang.syntax.schedule_ast import Site
from nautilus.schedule.plan.dependences import Use
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.plan import Member

Path = tuple[Loop, ...]  # the loops around a point of the program, outermost first


@dataclass(frozen=True)
class Access:
    """A read of a tensor, by a stage or by one of its own caches, in terms of loops."""

    by: Use | str  # a stage's read, or a copy's name
    subscripts: tuple[Expr, ...]
    clamped: bool
    path: Path
    threads: tuple[Loop, ...]  # the thread loops that the reader knows

    @property
    def reader(self) -> str:
        return self.by.reader if isinstance(self.by, Use) else "its cache"

    def is_inside(self, path: Path, private: Sequence[Loop]) -> bool:
        return self.path[: len(path)] == path and all(loop in self.threads for loop in private)


def loops_of(stage: str, placed: Mapping[str, Member]) -> Path:
    site = placed[stage].site
    return (*(path_to(site, placed) if site else ()), *placed[stage].nest.loops)


def path_to(site: Site, placed: Mapping[str, Member]) -> Path:
    loops = loops_of(site.stage, placed)
    return loops[: loops.index(placed[site.stage].nest.loop(site.loop, site.span)) + 1]


def threads_on(path: Path) -> tuple[Loop, ...]:
    return tuple(loop for loop in path if loop.is_threaded)


def legal_sites(accesses: Sequence[Access]) -> Path:
    """The loops that enclose every reader: the stage's dominators in the tree of loops."""
    common = accesses[0].path if accesses else ()
    while common and not all(access.is_inside(common, threads_on(common)) for access in accesses):
        common = common[:-1]
    return common


def check_site(stage: Member, site: Site, accesses: Sequence[Access], placed: Mapping[str, Member]) -> Path:
    """The path to a compute_at's site, if the stage may be computed there."""
    legal = legal_sites(accesses)
    for position, loop in enumerate(legal):
        if (loop.stage, loop.name) == (site.stage, site.loop):
            return legal[: position + 1]
    options = ["compute_root()", *["inline()"] * (not stage.stage.reduction), *(f"compute_at({x.id})" for x in legal)]
    if site.stage not in placed:
        reason = f"{site.stage} does not read it, or has no loops since it is inlined"
    else:
        try:
            path = path_to(site, placed)
        except ScheduleError as error:
            reason = error.message
        else:
            outside = [access for access in accesses if not access.is_inside(path, threads_on(path))]
            also = "also " * (len(outside) < len(accesses))
            reason = f"{outside[0].reader} {also}reads it, outside that loop" if outside else "nothing there reads it"
    message = f"{stage.name} cannot be computed at {site.stage}.{site.loop}: {reason}"
    raise ScheduleError(message, site.span, f"legal here: {', '.join(options)}")
