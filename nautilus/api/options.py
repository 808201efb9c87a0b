"""The options of `load`, and what they mean on this machine: which GPU code is made for, and where it runs."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, cast, get_args

from nautilus.errors import ArgumentError, DeviceError, suggest
from nautilus.runtime import gpu
from nautilus.schedule.problem import Math
from nautilus.targets import DEFAULT_TARGET, Target, target_named

Device = Literal["auto", "gpu", "cuda", "cpu"]  # "cuda", which is PyTorch's word, means "gpu"


@dataclass(frozen=True)
class Options:
    """The options of `load` and `parse`."""

    target: Target | None
    device: Device
    math: Math
    dynamic: tuple[str, ...]
    saved: tuple[str, ...] = ()  # of a derived forward def: see `Algorithm.saved`

    @staticmethod
    def checked(target: object, device: object, math: object, dynamic: object) -> "Options":
        """Makes the options from what a user passed, or raises an ArgumentError."""
        names = [dynamic] if isinstance(dynamic, str) else list(dynamic) if isinstance(dynamic, Iterable) else [dynamic]
        if not all(isinstance(name, str) for name in names):
            raise ArgumentError(f"dynamic must be a list of names of sizes, not {dynamic!r}")
        device = one_of("device", device, get_args(Device))
        return Options(
            None if target is None else target_named(str(target)),
            cast(Device, "gpu" if device == "cuda" else device),
            cast(Math, one_of("math", math, get_args(Math))),
            tuple(dict.fromkeys(map(str, names))),
        )

    def target_for(self, place: int | None) -> Target:
        """The target for arrays on that GPU, or on the host. The GPU at hand knows its own limits best."""
        try:
            at_hand = gpu.target_at_hand(place)
        except DeviceError:  # a GPU or a driver that is too old, which matters only when something runs on it
            at_hand = DEFAULT_TARGET
        return at_hand if self.target is None or self.target.name == at_hand.name else self.target

    def gpu_to_run(self, place: int | None) -> int | None:
        """Picks the GPU for a call on arrays at `place`, or None for the emulator.

        A GPU runs the code of any target whose instructions it has.
        """
        device = self._gpu(place)
        if device is None or self.target is None:
            return device
        at_hand = gpu.target_at_hand(device)
        if missing := sorted(self.target.instructions - at_hand.instructions):
            if self.device == "auto" and place is None:
                return None
            raise DeviceError(
                f"{at_hand.card} cannot run code for {self.target.name}: it has no {' or '.join(missing)}",
                hint="leave the target out, or use the device 'cpu', which runs the same code in the emulator",
            )
        return device

    def gpu_to_tune(self, place: int | None) -> int | None:
        """Picks the GPU that times a search, or None for estimates. Its times say nothing of another target."""
        device = self._gpu(place)
        if device is None:
            return None
        at_hand = gpu.target_at_hand(device)
        if self.target is None or self.target.name == at_hand.name:
            return device
        if self.device == "gpu":
            raise DeviceError(
                f"{at_hand.card} is {at_hand.name}, so it cannot measure code for {self.target.name}",
                hint="leave the target out, or use the device 'cpu', which tunes on estimates",
            )
        return None

    def _gpu(self, place: int | None) -> int | None:
        if self.device == "cpu" or (self.device == "auto" and not gpu.gpu_available()):
            return None
        return gpu.current_device() if place is None else place


def one_of(option: str, value: object, choices: tuple[str, ...]) -> str:
    """Checks that an option's value is among its choices, and gives it back."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{option} cannot be {value!r}", hint=suggest(str(value), choices))
    return value


def determinism_only_warns() -> bool:
    """Whether determinism was requested with `warn_only`, so that what cannot have it may still run."""
    return determinism_is_requested() and bool(sys.modules["torch"].is_deterministic_algorithms_warn_only_enabled())


def determinism_is_requested() -> bool:
    """Whether `torch.use_deterministic_algorithms` is on."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.are_deterministic_algorithms_enabled())
