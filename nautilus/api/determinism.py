"""Follows PyTorch's request for determinism, wherever the process has made it."""

import sys


def is_requested() -> bool:
    """Whether `torch.use_deterministic_algorithms` is on."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.are_deterministic_algorithms_enabled())
