"""What the workers tell the server, as plain data. Only errors hold places, so the rest survives edits elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nautilus.errors import NautilusError


@dataclass(frozen=True)
class StageFacts:
    """The loops that a stage starts with, and what it reads."""

    axes: tuple[str, ...]
    reducing: tuple[str, ...]
    reads: frozenset[str]
    host: str | None = None  # the statement's stage, for a reduction inside a larger expression


@dataclass(frozen=True)
class Report:
    """The result of a job."""

    errors: tuple[NautilusError, ...] = ()  # only those that do not depend on assumed values
    failure: str = ""  # why the job gave no result, such as a crash
    is_valid: bool = False  # the def parses, and passes the checks that need no sizes
    is_sized: bool = False  # no size, type or const of the def had to be assumed
    stages: Mapping[str, StageFacts] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)  # of each tensor, with its shape
    placements: Mapping[str, str] = field(default_factory=dict)  # of each stage, in words
    directives: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of the completed schedule, by subject
    target: str = ""
    assumed: str = ""  # the values that had to be assumed, spelt as for --set
    obstacle: str = ""  # why there are no types or placements, at those values
