"""Stores only those steps of a carried stage that later kernels read: the last, say, or every 64th."""

from dataclasses import replace

from nautilus.lang.arith.simplify import Linear, ceil_div, linear, simplify
from nautilus.lang.ir.algorithm import Range, Stage
from nautilus.lang.ir.expr import ZERO, Expr, Read, Var, reads
from nautilus.schedule.recurrences.editing import Namer, own_read, with_axis, with_item, with_plain_reads
from nautilus.schedule.recurrences.forms import Sample
from nautilus.schedule.recurrences.timeline import Timeline


class Samples:
    """The samples of one stage. There are none if all of its steps are needed, or if no step is."""

    def __init__(self, stage: Stage, source: str, line: Timeline, namer: Namer) -> None:
        """`source` is the member that has the stage's values on the chip."""
        self._time, axis = line.position(stage), line.axes[stage.name]
        self.found: dict[int, tuple[Sample, Stage]] = {}  # by phase
        needed = line.needed_outside(stage)
        self.is_needed = needed is not None
        readers = (with_plain_reads(other, [stage.name], line.algorithm) for other in line.others)
        subscripts = [x.args[self._time] for y in readers for x in reads(*y.expressions) if x.tensor == stage.name]
        periods = {abs(step) for at in subscripts for step in linear(at).terms.values()}
        is_output = any(output.name == stage.name for output in line.algorithm.outputs)
        self._period = periods.pop() if len(periods) == 1 and not any(x.tensors for x in subscripts) else 1
        if needed is None or is_output or (self._period == 1 and needed == (ZERO, line.count)):
            return
        for phase in sorted({linear(at).constant % self._period for at in subscripts}):
            ends = needed if self._period == 1 else (ZERO, ceil_div(line.count - phase, self._period))
            sample = Sample(namer(f"{stage.name}_kept"), source, self._time, self._period, phase)
            now = with_item(own_read(stage).args, self._time, simplify(Var(axis) * self._period + phase))
            values = replace(stage, name=sample.name, body=Read(source, now, stage.dtype), reduction=None)
            values = with_axis(values, Range(axis, *ends))
            shape = tuple(x.hi for x in values.axes) if all(x.lo is ZERO for x in values.axes) else None
            self.found[phase] = sample, replace(values, host=None, shape=shape)

    def read(self, read: Read) -> Expr:
        """The same element of a sample."""
        form = linear(read.args[self._time])
        sample, _ = self.found[form.constant % self._period]
        number = (form - Linear({}, sample.phase)).divided(self._period).expr
        return Read(sample.name, with_item(read.args, self._time, number), read.dtype)
