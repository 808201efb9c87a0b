"""What must hold of the Tile and Thread forms after every pass. A failure is a bug in the compiler."""

from collections.abc import Collection
from itertools import pairwise

from nautilus.codegen.ir.layout import covers, threads_used
from nautilus.codegen.ir.thread import Address, Block, Declare, For, Function, If, Let, Name, operands
from nautilus.codegen.ir.tile import Body, SerialLoop, Step, Sync, TileKernel, Uniform, sources
from nautilus.errors import CompilerBug
from nautilus.instructions import Via
from nautilus.lang.ir.expr import Expr


def _require(holds: object, where: str, what: str) -> None:
    if not holds:
        raise CompilerBug(f"in the kernel of {where}: {what}")


def verify_kernel(kernel: TileKernel, scalars: Collection[str]) -> None:
    """Checks that variables are in scope, that accesses match their tiles, and that layouts cover their steps."""

    def scope(body: Body, known: set[str]) -> None:
        for node in body:
            if isinstance(node, SerialLoop):
                _require(node.extent.free <= known and node.name not in known, kernel.name, f"{node.name} is misplaced")
                scope(node.body, {*known, node.name})
            elif isinstance(node, Uniform):
                in_scope = known | {axis.name for axis in node.axes}
                _require(node.value.free <= in_scope, kernel.name, f"{node.name} is misplaced")
                known = {*known, node.name}
            elif not isinstance(node, Sync):
                _verify_step(node, kernel, known)

    for body in (kernel.body, kernel.loader, kernel.preload):
        scope(body, {*scalars, *kernel.sizes, *(name for name, _ in kernel.grid)})


def _verify_step(step: Step, kernel: TileKernel, known: set[str]) -> None:
    name = step.target.tensor
    unknown = (step.target.free | step.value.free | step.mask.free) - known - {axis.name for axis in step.axes}
    _require(not unknown, kernel.name, f"the step for {name} uses {sorted(unknown)} outside their loops")
    for access in (step.target, *sources(step)):
        found = kernel.tiles.get(access.tensor)
        ranks = (len(found.shape), len(found.shape) + (found.slots > 1)) if found else ()
        _require(len(access.args) in ranks, kernel.name, f"{access} matches no tile")
    if step.layout is not None and step.via != Via.TMA:
        for at, axis in enumerate(step.axes):
            digits = (digit for digit in step.layout if digit.axis == at)
            _require(covers(digits, axis.extent), kernel.name, f"the layout for {name} misses part of {axis.name}")
        lanes = sorted((digit for digit in step.layout if digit.lane), key=lambda digit: digit.lane)
        are_apart = all(
            b.lane % (a.period or a.lane * a.extent) == 0 or a.period == b.period > 0 for a, b in pairwise(lanes)
        )
        _require(are_apart, kernel.name, f"the thread digits for {name} depend on each other")
        _require(threads_used(step.layout) <= kernel.config.threads, kernel.name, f"{name} has too few threads")


def verify_function(function: Function) -> None:
    """Checks that every name is declared before it is used."""

    def scope(block: Block, known: set[str]) -> None:
        for statement in block:
            for operand in operands(statement):
                used = operand.free | operand.tensors if isinstance(operand, Expr) else frozenset()
                used |= {operand.array} if isinstance(operand, Address) else set()
                used |= {operand.text} if isinstance(operand, Name) else set()
                _require(used <= known, function.name, f"{sorted(used - known)} is used before it is declared")
            match statement:
                case Let(name):
                    known.add(name)
                case Declare(array):
                    known.add(array.name)
                case For(name, _, body):
                    scope(body, {*known, name})
                case If(_, body, otherwise):
                    scope(body, set(known))
                    scope(otherwise, set(known))

    scope(function.body, {name for name, _ in function.parameters})
