"""Follows PyTorch's request for determinism, wherever the process has made it."""

import sys


def only_warns() -> bool:
    """Whether it was requested with `warn_only`, so that what has no deterministic form may still run."""
    return is_requested() and bool(sys.modules["torch"].is_deterministic_algorithms_warn_only_enabled())


def is_requested() -> bool:
    """Whether `torch.use_deterministic_algorithms` is on."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.are_deterministic_algorithms_enabled())
