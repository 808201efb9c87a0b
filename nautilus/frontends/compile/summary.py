"""What a report says of each kernel of a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelSummary:
    """What a report says of a def, for one layout of its arrays."""

    name: str
    calls: int  # in a run
    functions: tuple[str, ...]  # that a call launches, as a profiler names them
    seconds: float  # of one call
    measured: bool  # by tuning on a GPU; otherwise the time is an estimate
