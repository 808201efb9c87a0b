"""The reference: computes an algorithm with NumPy alone. Generated code is checked against it."""

from nautilus.lang.reference.interpreter import reference, reference_at

__all__ = ["reference", "reference_at"]
