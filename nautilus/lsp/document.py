"""An open file: its latest text, and the compiler's jobs on it, which outlive the edits that do not touch them."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass
from functools import cached_property

from nautilus.errors import NautilusError, ProgramError
from nautilus.lang.syntax.source import Source
from nautilus.lsp.outline import Item, Outline
from nautilus.lsp.reports import Report, StageFacts
from nautilus.lsp.units import Unit, units_of
from nautilus.lsp.workers import CHECK, PLACE, Job, Workers

Finding = tuple[Unit, Report]


class Version:
    """One version of a file's text. A text that is too large counts as empty, and `refusal` is the error for it."""

    def __init__(self, text: str, file: str) -> None:
        self.text = text
        self.refusal: NautilusError | None = None
        try:
            self.source = Source(text, file)
        except ProgramError as error:
            self.source, self.refusal = Source("", file), error

    @cached_property
    def outline(self) -> Outline:
        return Outline(self.source)

    @cached_property
    def units(self) -> dict[Item, Unit]:
        return units_of(self.outline)

    def unit_of(self, item: Item) -> Unit:
        """Returns the unit that an item belongs to. That of a schedule is its def's."""
        return self.units.get(item) or self.units[self.outline.defs[item.name]]

    def block_number(self, item: Item) -> int | None:
        """Returns the position of an item among its unit's schedule blocks, or None if it is not one."""
        start = self.source.span(item.tokens[0].start, item.tokens[0].end)
        return next((at for at, block in enumerate(self.unit_of(item).blocks) if block.start == start), None)


@dataclass
class _Run:
    """A job on a unit, which is waiting, running or done."""

    unit: Unit
    task: asyncio.Task[Report]

    @property
    def report(self) -> Report | None:
        return self.task.result() if self.task.done() and not self.task.cancelled() else None

    def serves(self, unit: Unit) -> bool:
        """Whether the job's result still holds for the unit after an edit elsewhere.

        Errors have line numbers, so a result with errors holds only if the unit has not moved.
        """
        return unit == self.unit or self.report is None or not self.report.errors


class Document:
    """The state of an open file."""

    def __init__(self, version: Version, workers: Workers, job_slots: dict[Job, asyncio.Semaphore]) -> None:
        self.version, self._workers, self._job_slots = version, workers, job_slots
        self._runs: dict[tuple[Hashable, Job, int | None], _Run] = {}
        self._stages: dict[str, tuple[Unit, Report]] = {}  # of each def, from its last check

    def forget_outdated(self) -> None:
        """Drops the jobs on units that the latest version no longer has, and kills those that still run."""
        current = {unit.key for unit in self.version.units.values()}
        for key in [key for key in self._runs if key[0] not in current]:
            self._runs.pop(key).task.cancel()

    def close(self) -> None:
        self.version = Version("", "")
        self.forget_outdated()

    def stages_of(self, unit: Unit) -> dict[str, StageFacts]:
        """Returns the compiler's stages of a def, or none if the def has changed since it was last checked.

        A change to its schedules does not count.
        """
        checked, report = self._stages.get(unit.name, (unit, Report()))
        texts = [[piece.text for piece in (x.own, *x.needed)] for x in (unit, checked)]
        return dict(report.stages) if texts[0] == texts[1] else {}

    async def check(self, unit: Unit) -> Report:
        """Returns the quick job's report on a unit."""
        report = await self._report(unit, CHECK, None)
        self._stages[unit.name] = unit, report
        return report

    async def place(self, unit: Unit, block: int | None) -> Report:
        """Returns the slow job's report on one of a unit's blocks, or with None, on the def's own schedule."""
        return await self._report(unit, PLACE, block)

    async def findings(self) -> AsyncIterator[list[Finding]]:
        """Yields all that is known of the latest version: after the quick jobs, and again after each slow one."""
        quick: list[Finding] = []
        broken: set[str] = set()
        for unit in self.version.units.values():
            if unit.callees.isdisjoint(broken):  # else it would only repeat the callee's error
                quick.append((unit, report := await self.check(unit)))
                if not report.is_valid:
                    broken.add(unit.name)
        slow = [(unit, block) for unit, report in quick for block in _worth_placing(unit, report)]
        for unit, block in slow:
            if self._known(unit, block) is None:
                yield [*quick, *self._placed(slow)]
                await self.place(unit, block)
        yield [*quick, *self._placed(slow)]

    def _known(self, unit: Unit, block: int | None) -> Report | None:
        run = self._runs.get((unit.key, PLACE, block))
        return run.report if run and run.serves(unit) else None

    def _placed(self, jobs: list[tuple[Unit, int | None]]) -> list[Finding]:
        return [(unit, report) for unit, block in jobs if (report := self._known(unit, block))]

    async def _report(self, unit: Unit, job: Job, block: int | None) -> Report:
        """Waits for a job's report, and starts the job unless an earlier run still serves."""
        key = unit.key, job, block
        while True:
            run = self._runs.get(key)
            if run is None or not run.serves(unit):
                argument = self.version.source.text if job is CHECK else block
                run = self._runs[key] = _Run(unit, asyncio.create_task(self._run(job, unit, argument)))
            await asyncio.wait([run.task])  # others may wait for it too, so cancelling this does not cancel it
            if run.report is None:
                return Report(obstacle="the text has changed")
            if run.serves(unit):
                return run.report

    async def _run(self, job: Job, unit: Unit, argument: object) -> Report:
        async with self._job_slots[job]:
            return await self._workers.run(job, unit, argument)


def _worth_placing(unit: Unit, report: Report) -> list[int | None]:
    """Lists the slow jobs that can find an error: one for each block, and None for a def whose sizes are given."""
    if not report.is_valid or report.errors or report.failure:
        return []
    blocks: list[int | None] = list(range(len(unit.blocks)))
    return [*blocks, None] if report.is_sized else blocks
