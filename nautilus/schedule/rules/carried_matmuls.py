"""The rules for matmuls in the steps of a recurrence: each takes a block's whole tile on tensor cores."""

from dataclasses import dataclass
from itertools import permutations

from nautilus.instructions import MMA, WARPGROUP, MmaInstruction
from nautilus.schedule.plan.loop_nest import Loop
from nautilus.schedule.plan.operand_formats import formats
from nautilus.schedule.plan.tensorize import is_contraction, operands, varies_with
from nautilus.schedule.recurrences.forms import Carry
from nautilus.schedule.rules.context import Context
from nautilus.schedule.rules.draft import StageDraft
from nautilus.schedule.rules.sizes import round_up, up_to

_ROWS, _COLUMNS = (16, 32, 64, 128), (16, 32, 64, 128)
_USUAL_SIDE = 64  # of a tile; two blocks then fit, and cover each other's waits
_LEAST_SIDE = 8  # of a product that is worth tensor cores


@dataclass(frozen=True)
class StepMatmul:
    """A stage of a recurrence's step, seen as a matmul."""

    row: str
    column: str
    instruction: MmaInstruction


def step_matmuls(carry: Carry, context: Context) -> dict[str, StepMatmul]:
    """The stages of a carrying kernel that the sketch's tensor cores can take."""
    found = {name: _as_matmul(name, carry, context) for name in context.kernel(carry.root)}
    return {name: matmul for name, matmul in found.items() if matmul}


def _as_matmul(name: str, carry: Carry, context: Context) -> StepMatmul | None:
    planner, index_map = context.planner, context.assignment(name).index_map
    stage, time = planner.stages[name], (carry.root, carry.index)
    axes = [x.name for x in stage.axes if index_map[x.name] != time and context.extent((name, x.name)) >= _LEAST_SIDE]
    if stage.reduction is None or context.terms(name) < _LEAST_SIDE:
        return None
    for column, row in permutations(reversed(axes), 2):
        sides = operands(stage, varies_with(row), varies_with(column))
        if isinstance(sides, str) or not is_contraction(stage, varies_with(row), varies_with(column)):
            continue
        units = [unit for unit in context.target.units if unit.is_tensor_core]
        possible = {x: formats(x, *sides, stage.value.dtype, planner.problem, planner.stages) for x in units}
        context.chooser.has_matmul |= any(possible.values())
        forms = possible.get(context.unit, []) if context.unit else []
        return StepMatmul(row, column, forms[-1].instruction) if forms else None
    return None


def matmul_tiles(carry: Carry, context: Context) -> dict[str, int]:
    """A block's tile along each parted axis: several values where that is a side of a matmul, and else one."""
    root, hints = carry.root, context.kernels[carry.root]
    order = reversed(context.fastest_first(context.planner.stages[root]))
    tiles = {axis: 1 for axis in order if axis not in dict(carry.dependences)}
    for name, matmul in step_matmuls(carry, context).items():
        hints.unit, index_map = matmul.instruction.unit, context.assignment(name).index_map
        for own, choices, unit in (
            (matmul.row, _ROWS, MMA.rows),
            (matmul.column, _COLUMNS, matmul.instruction.columns),
        ):
            if (followed := index_map[own]) and followed[1] in tiles:
                sizes = up_to(choices, context.extent(followed), unit)
                tiles[followed[1]] = context.chooser.pick(f"{root}.{followed[1]}", sizes, _USUAL_SIDE)
    hints.threads = WARPGROUP
    return tiles


def multiply_in_step(draft: StageDraft, carry: Carry, context: Context) -> None:
    """Puts a stage on tensor cores if it can go there, with its columns and its terms padded for the instruction."""
    matmul = _as_matmul(draft.name, carry, context)
    if matmul is None or draft.is_threaded or context.planner.find(draft.name, "tensorize"):
        return
    terms = max(draft.reducing, key=draft.extent)
    row = draft.inner(matmul.row)[-1]
    column = _padded(draft, matmul.column, matmul.instruction.columns)
    inner = _padded(draft, terms, matmul.instruction.terms)
    owned = [row, column, inner]
    draft.arrange([*(loop for loop in draft.nest.loops if loop not in owned), *owned])
    draft.do("tensorize", matmul.instruction.unit.name)


def _padded(draft: StageDraft, index: str, unit: int) -> Loop:
    """Returns the innermost loop of an index, padded to a multiple of `unit`."""
    loop = draft.inner(index)[-1]
    return loop if (loop.size or 1) % unit == 0 else draft.split(loop, round_up(loop.size or unit, unit))[1]
