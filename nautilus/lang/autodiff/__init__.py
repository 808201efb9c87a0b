"""Reverse-mode differentiation of an Algorithm."""
