"""Lowers a plan to the Tile form. `kernels.py` is the way in."""
