"""The parts of `cliffs.py`, which finds ordinary programs that Nautilus runs far above their floor."""
