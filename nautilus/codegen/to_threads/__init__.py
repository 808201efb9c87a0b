"""Lowers the Tile form to the Thread form. `distribute.py` is the way in."""
