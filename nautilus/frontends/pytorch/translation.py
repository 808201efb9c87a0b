"""Translates an ATen graph into a graph of ours, in which PyTorch runs whatever has no translation."""

import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch.fx.node import map_aggregate, map_arg

from nautilus.errors import NautilusError
from nautilus.frontends.compile.partition import PartitionedGraph, partition
from nautilus.frontends.compile.run import FrameworkStep
from nautilus.frontends.compile.strides import Layouts
from nautilus.frontends.graph.symbolic import Symbolic, value_of
from nautilus.frontends.graph.tensors import (
    Check,
    GraphTensor,
    Input,
    Unsupported,
    ancestry,
    constant_of,
    next_serial,
    patch_behind,
)
from nautilus.frontends.graph.views import chain, count, cropped, repeated_axes, root_of
from nautilus.frontends.ops.arithmetic import cast, full
from nautilus.frontends.ops.axis_order import Channels
from nautilus.frontends.ops.const_masks import folded
from nautilus.frontends.ops.indexing import with_maps_in_parts
from nautilus.frontends.ops.rounding import rounded
from nautilus.frontends.pytorch import (  # noqa: F401  (they fill the table)
    attention,
    images,
    maps,
    moves,
    products,
    ranks,
    reductions,
)
from nautilus.frontends.pytorch.channels import wanted_channels
from nautilus.frontends.pytorch.modes import Mode
from nautilus.frontends.pytorch.report import Fallback
from nautilus.frontends.pytorch.rounding import tested_nodes
from nautilus.frontends.pytorch.rules import (
    ATTENTIONS,
    RULES,
    VIEWS,
    AtenCall,
    adds_in_any_order,
    is_scan,
    mode_of,
    step_of,
)
from nautilus.frontends.pytorch.running import DONATED, NEW_VALUE, FrameworkCall, Operand, sent_to, view_of
from nautilus.frontends.pytorch.scans import translate_scan
from nautilus.frontends.pytorch.tensors import Described, Symbols, numbers
from nautilus.lang.ir.dtypes import U8
from nautilus.lang.ir.expr import TRUE

Node = Any

_DONATED_SHARE = 1 / 8  # of all arguments' bytes. Writing over smaller ones would only give equal layers other defs
_CHANGING_STORAGE = ("aten.set_.", "inductor.resize_storage_bytes_.")  # no step of a graph could be ordered with these


@dataclass(frozen=True)
class Opaque:
    """A value that only PyTorch can use, and the input that stands for it."""

    tensor: GraphTensor
    reason: str


class Translation:
    """An ATen graph, translated and partitioned.

    `refused` nodes go to PyTorch although they have a rule, each for the given reason.

    `modes` are PyTorch's settings that are on. Under determinism, nodes whose kernels would add floats in no fixed
    order go to PyTorch too.
    """

    def __init__(self, module: Any, refused: Mapping[Node, str], modes: Collection[Mode] = ()) -> None:
        nodes = list(module.graph.nodes)
        self.symbols = Symbols([node.meta.get("val") for node in nodes if node.op == "placeholder"])
        devices = [x.device for node in nodes for x in _listed(node.meta.get("val")) if isinstance(x, torch.Tensor)]
        self.device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
        self.arguments: list[GraphTensor] = []
        self.outside: dict[GraphTensor, FrameworkStep] = {}
        self.fallbacks: list[Fallback] = []
        self.translated: list[tuple[int, Node]] = []  # each node, after the serial of the last tensor that it made
        self._module, self._refused, self._layouts = module, refused, Layouts()
        self._modes, self._tested = modes, tested_nodes(nodes)
        self._channels = wanted_channels(nodes)
        self._precisions: dict[GraphTensor, str] = {}  # for what the nodes that need not be exact have made
        self._values: dict[Node, Any] = {}
        self._bases: dict[Node, Node] = {}  # for the views that have been translated
        self._in_memory: dict[Node, GraphTensor] = {}
        self._sent: dict[Node, GraphTensor] = {}
        self._effects: list[GraphTensor] = []
        self._checks: list[Check] = []
        self._changed: dict[int, GraphTensor] = {}  # arguments, by the position of the result that replaces each
        for node in nodes[:-1]:
            self._values[node] = self._value(node)
        self.template, outputs = self._template(self._results(nodes[-1].args[0]))
        needed = [*outputs, *self._effects]
        self.plan: PartitionedGraph = partition(
            needed,
            self._layouts,
            trusted=True,
            precisions=self._precisions,
            checks=self._checks,
            replaces=self._replaced(outputs),
            donated=self._donated(nodes),
        )

    def _donated(self, nodes: list[Node]) -> list[GraphTensor]:
        """The donated arguments that are large enough to decide the peak of memory."""
        sizes = {x: self.symbols.hint(count(x.shape)) * x.dtype.bytes for x in self.arguments}
        marked = (self._values[node] for node in nodes if node.meta.get(DONATED) and NEW_VALUE not in node.meta)
        least = sum(sizes.values()) * _DONATED_SHARE
        return [x for x in marked if isinstance(x, GraphTensor) and sizes[x] >= least]

    def _results(self, results: Any) -> Any:
        """The graph's results. A patched argument that is its own new value stands as itself, so it is not copied."""
        values = {at: self._values[results[at]] for at in self._changed}
        own = {at: x for at, x in values.items() if isinstance(x, GraphTensor) and _unpatched(x) is self._changed[at]}
        return tuple(own.get(at, node) for at, node in enumerate(results)) if own else results

    def _replaced(self, outputs: list[GraphTensor]) -> dict[GraphTensor, GraphTensor]:
        """For each result that will be copied into an argument, that argument."""
        return {outputs[self.template[at].at]: old for at, old in self._changed.items()}

    def _value(self, node: Node) -> Any:
        found = node.meta.get("val")
        if node.op == "placeholder":
            value = self._input(_name(node), found, None)
            self.arguments.append(value.tensor if isinstance(value, Opaque) else value)
            self._in_memory[node] = self.arguments[-1]
            if NEW_VALUE in node.meta and isinstance(value, GraphTensor):
                self._changed[node.meta[NEW_VALUE]] = value
            return self.symbols.size(found) if isinstance(found, torch.SymInt) else value
        if node.op == "get_attr":
            return self._constant(node, self._example(node))
        if str(node.target).startswith(_CHANGING_STORAGE):
            raise Unsupported("it changes the storage of an argument")
        if isinstance(found, torch.SymInt | int) and not isinstance(found, bool):
            with suppress(Unsupported):
                return self.symbols.size(found)
        if node.target is operator.getitem and isinstance(parts := self._values[node.args[0]], list):
            if node.args[0] in self._bases:
                self._bases[node] = self._bases[node.args[0]]
            return self._blank(node) if parts[node.args[1]] is None else parts[node.args[1]]
        try:
            return self._translate(node)
        except NautilusError as error:
            return self._fall_back(node, Fallback.of(node, error.message))

    def _example(self, node: Node) -> Any:
        return (
            operator.attrgetter(node.target)(node.graph.owning_module)
            if node.op == "get_attr"
            else node.meta.get("val")
        )

    def _input(self, name: str, found: Any, needs: tuple[GraphTensor, ...] | None) -> GraphTensor | Opaque:
        try:
            if not isinstance(found, torch.Tensor):
                raise Unsupported("an operand is a number that depends on data")
            x = self.symbols.describe(found)
            if found.is_neg() or found.is_conj():
                raise Unsupported("an operand is negated lazily")
        except Unsupported as error:
            return Opaque(GraphTensor((), U8, Input(None, needs), name), error.message)
        return GraphTensor(x.shape, x.dtype, Input(x.strides, needs), name)

    def _step(self, node: Node, found: Any, needs: list[GraphTensor], step: FrameworkStep) -> GraphTensor | Opaque:
        value = self._input(_name(node), found, tuple(needs))
        tensor = self._in_memory[node] = value.tensor if isinstance(value, Opaque) else value
        self.outside[tensor] = step
        return value

    def _constant(self, node: Node, value: Any) -> Any:
        found = self._step(node, value, [], lambda sizes: lambda operands: value)
        if isinstance(found, GraphTensor) and found.rank == 0 and value.device.type != "meta":
            return full((), value.item(), found.dtype)
        return found

    def _blank(self, node: Node) -> Any:
        """Makes a result without meaning, such as the state of a dropout that there is none of."""
        found = node.meta.get("val")
        if not isinstance(found, torch.Tensor):
            return found
        x = self.symbols.describe(found)
        step = _calling(torch.ops.aten.empty_strided.default, x.shape, x.strides, dtype=found.dtype, device=x.device)
        return self._step(node, found, [], step)

    def _translate(self, node: Node) -> Any:
        name, found = str(node.target), node.meta.get("val")
        if is_scan(node) and node not in self._refused:
            return self._scan(node)
        if node in self._refused or name not in RULES:
            raise Unsupported(self._refused.get(node) or _why_no_rule(node.target))
        mode = mode_of(node)
        is_deterministic = Mode.DETERMINISTIC in self._modes
        if is_deterministic and adds_in_any_order(node):
            raise Unsupported("its kernel adds in no fixed order, and deterministic algorithms are asked for")
        self._check_device(next((x for x in _listed(found) if x is not None), None))
        args, kwargs = map_arg((node.args, node.kwargs), self._operand)
        results = [self.symbols.describe(x) if isinstance(x, torch.Tensor) else None for x in _listed(found)]
        arguments = {
            param.name: args[at] if at < len(args) else kwargs.get(param.name, param.default_value)
            for at, param in enumerate(node.target._schema.arguments)
        }
        given = map(self._example, node.all_input_nodes)
        operands = [self.symbols.describe(x) for x in given if isinstance(x, torch.Tensor)]
        channels = self._channels.get(node, Channels.LAST)
        in_place = bool(args) and node.graph is self._module.graph and self._is_changing(args[0])
        used = {user.args[1] for user in node.users if user.target is operator.getitem}
        call = AtenCall(arguments, operands, results, self.symbols.hint, channels, used, in_place, not is_deterministic)
        start, made = next_serial(), _listed(RULES[name](call))
        if math := _math(name, mode, self._modes):
            found_since = ancestry(filter(None, made), lambda x: x.serial > start)
            self._precisions |= {x: math for x in found_since if x.serial > start}
        values = [x and wanted and self._as(x, wanted) for x, wanted in zip_longest(made[: len(results)], results)]
        if node in self._tested:
            values = [x and rounded(x) for x in values]
        if node.target is torch.ops.aten.cat.default or len(node.users) != 1:
            is_private = all(len(x.users) == 1 for x in (node, *node.all_input_nodes))
            values = [x and with_maps_in_parts(x, is_private) for x in values]
        open_checks = (check for check in call.checks if constant_of(folded(check.holds)) is not TRUE)
        self._checks += [Check(check.holds, f"{node.target.name()}: {check.message}") for check in open_checks]
        if name in VIEWS:
            self._bases[node] = self._bases.get(node.args[0], node.args[0])
        self.translated.append((next_serial(), node))
        return values if isinstance(found, tuple | list) else values[0]

    def _scan(self, node: Node) -> list[GraphTensor | None]:
        """Translates a scan as a recurrence. If any of its step has no translation, PyTorch runs the whole."""
        earlier_checks, earlier_nodes = len(self._checks), len(self.translated)

        def step(arguments: Sequence[Any]) -> tuple[list[Any], list[Check]]:
            *nodes, end = step_of(node).nodes
            self._values.update(zip(step_of(node).find_nodes(op="placeholder"), arguments, strict=True))
            for inner in (x for x in nodes if x.op != "placeholder"):
                self._values[inner] = self._value(inner)
            return list(map_arg(_listed(end.args[0]), self._operand)), self._checks[earlier_checks:]

        try:
            values, run = translate_scan(node.target.name(), step, *map_arg(node.args[1:], self._operand))
            examples = zip(values, node.meta["val"], strict=True)
            values = [x and self._as(x, self.symbols.describe(example)) for x, example in examples]
        except NautilusError:
            del self._checks[earlier_checks:], self.translated[earlier_nodes:]
            raise
        self._checks[earlier_checks:] = run.checks
        self._precisions |= {new: math for new, old in run.made_from.items() if (math := self._precisions.get(old))}
        self.translated.append((next_serial(), node))
        return values

    def _is_changing(self, x: Any) -> bool:
        """Whether it shows distinct elements of an argument that the graph changes, before or after some patches."""
        if not isinstance(x, GraphTensor) or any(map(repeated_axes, chain(x))):
            return False
        return _unpatched(root_of(x)) in self._changed.values()

    def _operand(self, node: Node) -> Any:
        value, found = self._values[node], self._example(node)
        if isinstance(value, Opaque):
            raise Unsupported(value.reason)
        if not isinstance(value, GraphTensor) or value.rank or found.device.type != "cpu":
            self._check_device(found)
        elif found.device != self.device and not constant_of(value):  # a number on the host joins any device
            if node not in self._sent:
                self._sent[node] = GraphTensor((), value.dtype, Input((), (self._stored(node),)), value.name)
                self.outside[self._sent[node]] = _calling(sent_to, Operand(0), self.device)
            return self._sent[node]
        return value

    def _check_device(self, found: Any) -> None:
        if isinstance(found, torch.Tensor) and found.device != self.device:
            raise Unsupported(f"a tensor is on {found.device}, and the graph's kernels run on {self.device}")

    def _as(self, x: GraphTensor, wanted: Described) -> GraphTensor:
        if x.shape != wanted.shape:  # PyTorch spells a dynamic size in another way, or has guarded on more than we know
            if list(map(self.symbols.hint, x.shape)) != list(map(self.symbols.hint, wanted.shape)):
                raise Unsupported(f"its formula has the shape {list(x.shape)}, and not {list(wanted.shape)}")
            x = cropped(x, wanted.shape)
        return folded(cast(x, wanted.dtype))

    def _fall_back(self, node: Node, why: Fallback) -> Any:
        if node.graph is not self._module.graph:
            raise Unsupported(f"its step has {why.operator}: {why.reason}")
        if node.target is not operator.getitem and any(isinstance(x, torch.Tensor) for x in _involved(node)):
            self.fallbacks.append(why)
        found = node.meta.get("val")
        template, needs = self._template((node.args, node.kwargs), lends=_only_reads(node))

        def step(sizes: Mapping[str, int]) -> FrameworkCall:
            strides = numbers(self._layouts.strides(value), sizes) if isinstance(value, GraphTensor) else None
            return FrameworkCall(node.target, at_sizes(template, sizes), strides)

        value: Any = self._step(node, found, needs, step)
        if not node.users or node.is_impure():  # an assertion, or a draw that later ones must come after
            self._effects.append(self._in_memory[node])
        return value

    def _template(self, nested: Any, lends: bool = False) -> tuple[Any, list[GraphTensor]]:
        """Replaces the nodes in nested arguments by positions in a list of tensors, and gives that list too.

        If it `lends`, a patched argument is passed in its own memory.
        """
        needs: list[GraphTensor] = []

        def place(node: Node) -> Any:
            if isinstance(node, GraphTensor):
                needs.append(node)
                return Operand(len(needs) - 1)
            if not isinstance(node, torch.fx.Node):
                return node
            value = self._values[node]
            if isinstance(value, list):
                raise Unsupported(f"all the results of {node.target} are used at once")
            if not isinstance(value, GraphTensor | Opaque):
                return value
            is_lent = lends and self._is_patched_in_place(node)
            needs.append(self._values[node] if is_lent else self._stored(node))
            return Operand(len(needs) - 1)

        return map_aggregate(nested, place), needs

    def _is_patched_in_place(self, node: Node) -> bool:
        """Whether a node's value is a view of a patched argument, with the strides that eager PyTorch gives it."""
        value = self._values[node]
        place = self._layouts.locate(value) if isinstance(value, GraphTensor) and patch_behind(root_of(value)) else None
        return place is not None and place.strides == self.symbols.describe(node.meta["val"]).strides

    def _stored(self, node: Node) -> GraphTensor:
        """The node's value with the strides that eager PyTorch gives it, and sharing memory just as there."""
        if node not in self._in_memory:
            found = node.meta["val"]
            x = self.symbols.describe(found)
            if (base := self._bases.get(node)) is None:
                self._in_memory[node] = self._layouts.demand(self._values[node], x.strides)
            else:
                whole = self._example(base)
                offset = self.symbols.size(found.storage_offset() - whole.storage_offset())
                step = _calling(view_of, Operand(0), self.symbols.describe(whole).strides, x.shape, x.strides, offset)
                self._step(node, found, [self._stored(base)], step)
        return self._in_memory[node]


def at_sizes(template: Any, sizes: Mapping[str, int]) -> Any:
    """Puts the values of dynamic sizes into a template."""
    return map_aggregate(template, lambda x: value_of(x, sizes) if isinstance(x, Symbolic) else x)


def _calling(target: Callable[..., Any], *args: Any, **kwargs: Any) -> FrameworkStep:
    """A step that calls a function. Its arguments are templates."""
    return lambda sizes: FrameworkCall(target, at_sizes((args, kwargs), sizes))


def _only_reads(node: Node) -> bool:
    """Whether a node is an operator that neither changes an operand nor returns a view of one."""
    schema = getattr(node.target, "_schema", None)
    return schema is not None and not any(x.alias_info for x in (*schema.arguments, *schema.returns))


def _unpatched(root: GraphTensor) -> GraphTensor:
    while patch := patch_behind(root):
        root = patch.old
    return root


def _math(name: str, mode: Mode | None, modes: Collection[Mode]) -> str | None:
    """How an operator may multiply f32, if not exactly."""
    if mode is None or mode is Mode.DETERMINISTIC:
        return None
    return "tf32" if mode in modes else "split" if name in ATTENTIONS else None


def _name(node: Node) -> str:
    """A node's name, without the numbers that tell layers apart."""
    return re.sub(r"[_\d]+$", "", node.meta.get("nautilus_name", node.name))


def _listed(found: Any) -> list[Any]:
    return list(found) if isinstance(found, tuple | list) else [found]


def _involved(node: Node) -> list[Any]:
    return [x for other in (node, *node.all_input_nodes) for x in _listed(other.meta.get("val"))]


def _why_no_rule(target: Any) -> str:
    tags = getattr(target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        return "it draws random numbers"
    if torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags:
        return "its result's size or value goes to the host"
    return "it has no translation"
