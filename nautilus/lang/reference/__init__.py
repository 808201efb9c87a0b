"""The reference: computes an algorithm with NumPy alone. Generated code is checked against it."""

from nautilus.lang.reference.interpreter import check_assertions, reference, reference_at

__all__ = ["check_assertions", "reference", "reference_at"]
