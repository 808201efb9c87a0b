"""Passes on the Tile form, in the order that `codegen/lower.py` gives."""
