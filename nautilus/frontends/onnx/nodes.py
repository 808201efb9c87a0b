"""A node as its translation sees it: operands and attributes by the names in the operator's schema."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nautilus.frontends.graph.symbolic import Size
from nautilus.frontends.graph.tensors import Check, GraphTensor, Unsupported, axis_of
from nautilus.frontends.onnx.facts import TranslationFacts, number_of
from nautilus.frontends.onnx.folding import sizes_of, values_of

Number = bool | int | float
_T = TypeVar("_T")


@dataclass(frozen=True)
class Node:
    operator: str
    version: int  # of the operator: the last opset that changed it
    inputs: tuple[GraphTensor | None, ...]  # None for one that is left out
    names: tuple[str, ...]  # of the schema's inputs
    attributes: Mapping[str, Any]  # with the schema's defaults
    outputs: int  # up to the last one that is named
    facts: TranslationFacts

    def __getitem__(self, position: int) -> GraphTensor:
        if (found := self.get(position)) is None:
            raise Unsupported(f"the input {self.names[min(position, len(self.names) - 1)]} is missing")
        return found

    def get(self, position: int) -> GraphTensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def all(self) -> list[GraphTensor]:
        return [self[position] for position in range(len(self.inputs))]

    def option(self, name: str, default: Any = None) -> Any:
        """The value of an attribute. `default` serves the versions that lack it."""
        return self.attributes.get(name, default)

    def choice(self, name: str, choices: Mapping[Any, _T], default: Any = None) -> _T:
        if (value := self.option(name, default)) not in choices:
            raise Unsupported(f"{name}={value!r} is not supported")
        return choices[value]

    def _named(self, name: str) -> GraphTensor | None:
        return self.get(self.names.index(name)) if name in self.names else None

    # Many attributes have become inputs of the same name in later versions. The next three read either.

    def sizes(self, name: str) -> list[Size]:
        """An input or an attribute of integers, which may be dynamic; empty if it is left out."""
        tensor = self._named(name)
        return list(self.option(name, ())) if tensor is None else sizes_of(tensor, self.facts)

    def integers(self, name: str) -> list[int]:
        return list(map(self.facts.fixed, self.sizes(name)))

    def numbers(self, name: str) -> list[Any]:
        tensor = self._named(name)
        return list(self.option(name, ())) if tensor is None else values_of(tensor, self.facts).reshape(-1).tolist()

    def single(self, name: str, default: Size | None = None) -> Size:
        """An input or an attribute of one integer."""
        if name in self.attributes:
            return int(self.attributes[name])
        values = self.sizes(name) or ([] if default is None else [default])
        if len(values) != 1:
            raise Unsupported(f"{name} must be one integer, but it is {values}")
        return values[0]

    def axes(self, rank: int, name: str = "axes") -> list[int]:
        found = [axis_of(axis, rank) for axis in self.integers(name)]
        if len(set(found)) < len(found):
            raise Unsupported(f"{name} names an axis twice: {found}")
        return found

    def literal(self, tensor: GraphTensor) -> Number | None:
        """The value of a constant that has one element."""
        array = self.facts.constants.get(tensor)
        return number_of(array) if array is not None and array.size == 1 else None

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise Unsupported(otherwise)

    def check(self, check: Check) -> None:
        """Refuses the model at once if the check reads only constants. Otherwise each run makes it."""
        if self.facts.varies(check.holds):
            self.facts.checks.append(check)
        else:
            self.require(bool(values_of(check.holds, self.facts)), check.message)


NodeTranslator = Callable[[Node], GraphTensor | Sequence[GraphTensor]]


@dataclass(frozen=True)
class Registry:
    """A decorator, which files a translation under the names of its operators."""

    table: dict[str, NodeTranslator] = field(default_factory=dict)

    def __call__(self, *names: str) -> Callable[[NodeTranslator], NodeTranslator]:
        def register(translation: NodeTranslator) -> NodeTranslator:
            self.table.update(dict.fromkeys(names, translation))
            return translation

        return register
