"""The table of translations from ATen's operators, and the setting of PyTorch that each depends on."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import HigherOrderOperator

from nautilus.frontends.graph.symbolic import Shape, Size
from nautilus.frontends.graph.tensors import Check
from nautilus.frontends.ops.axis_order import Channels
from nautilus.frontends.pytorch.modes import Mode
from nautilus.frontends.pytorch.tensors import Described
from nautilus.lang.ir.dtypes import DType


@dataclass(frozen=True)
class AtenCall:
    """One use of an operator. Its arguments are attributes, under the names of its schema."""

    arguments: Mapping[str, Any]
    operands: Sequence[Described]  # the tensors among them
    results: Sequence[Described | None]
    hint: Callable[[Size], int]  # a size's value in the call that is being compiled
    channels: Channels  # where the readers of its result want those, if it is an image
    used: Collection[int]  # the positions of the results that the graph uses, if there are several
    in_place: bool  # its first argument is a view of an argument that the graph changes, or of a patched one
    may_race: bool  # where several values name one element, any may win
    checks: list[Check] = field(default_factory=list)  # a rule adds what eager PyTorch would raise for

    def __getattr__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        """Gives an argument that is optional, or that only some overloads have."""
        value = self.arguments.get(name)
        return default if value is None else value

    @property
    def x(self) -> Any:
        """The first argument."""
        return next(iter(self.arguments.values()))

    @property
    def shape(self) -> Shape:
        """The shape of the first result."""
        return next(result for result in self.results if result).shape

    @property
    def dtype(self) -> DType:
        return next(result for result in self.results if result).dtype


#: Gives a tensor, or one for each result; None stands for a result without meaning. The caller converts the types.
Rule = Callable[[AtenCall], Any]

RULES: dict[str, Rule] = {}
VIEWS: set[str] = set()  # operators whose results share the memory of their first argument
UNORDERED: set[str] = set()  # operators whose kernels add with atomics, in no fixed order
PATCHES: set[str] = set()  # operators that may write several values to one element
CONVOLUTIONS: set[str] = set()  # operators that follow PyTorch's precision for convolutions of f32
MATMULS: set[str] = set()  # and those that follow its precision for matmuls
ATTENTIONS: set[str] = set()  # these too, but short of TF32, PyTorch multiplies their f32 in pieces on tensor cores


def rule(names: str, *, among: set[str] | None = None) -> Callable[[Rule], Rule]:
    """Registers a translation for overloads such as `add.Tensor`.

    The namespace is `aten` and the overload `default`, unless they are named. They also join the set that they
    are `among`.
    """

    def register(function: Rule) -> Rule:
        for name in names.split():
            name = name.replace("::", ".") if "::" in name else f"aten.{name}"
            name = f"{name}.default" if name.count(".") == 1 else name
            RULES[name] = function
            if among is not None:
                among.add(name)
        return function

    return register


def mode_of(node: Any) -> Mode | None:
    """The setting on which the kernel of an ATen node depends, if there is one."""
    name = str(node.target)
    if name in UNORDERED | PATCHES:
        return Mode.DETERMINISTIC if name in PATCHES or adds_in_any_order(node) else None
    if name not in CONVOLUTIONS | MATMULS | ATTENTIONS:
        return None
    operand = node.args[0].meta.get("val")
    if not (isinstance(operand, torch.Tensor) and operand.dtype == torch.float32 and _is_on_a_gpu(operand)):
        return None
    return Mode.TF32_CONVOLUTIONS if name in CONVOLUTIONS else Mode.TF32_MATMULS


def is_scan(node: Any) -> bool:
    """Whether a node is one of the higher-order operators `scan` and `associative_scan`."""
    return isinstance(node.target, HigherOrderOperator) and node.target.name() in ("scan", "associative_scan")


def step_of(scan: Any) -> Any:
    """The graph of the function that a scan calls at each step."""
    return operator.attrgetter(scan.args[0].target)(scan.graph.owning_module).graph


def nodes_of_step(node: Any) -> list[Any]:
    """The nodes in the step of a scan, and in those of the scans among them. Any other node has none."""
    return [x for inner in step_of(node).nodes for x in (inner, *nodes_of_step(inner))] if is_scan(node) else []


def modes_of(nodes: Iterable[Any]) -> tuple[Mode, ...]:
    """The settings on which a graph depends."""
    found = {mode_of(inner) for node in nodes for inner in (node, *nodes_of_step(node))}
    return tuple(mode for mode in Mode if mode in found)


def _is_on_a_gpu(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def adds_in_any_order(node: Any) -> bool:
    """Whether a node is a scatter of floats, which may give other bits in another run."""
    if str(node.target) not in UNORDERED or not node.meta["val"].is_floating_point():
        return False
    return "index_put" not in str(node.target) or any(node.args[3:4]) or bool(node.kwargs.get("accumulate"))
