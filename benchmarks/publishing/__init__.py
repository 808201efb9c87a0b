"""The parts of `publish.py`, which keeps the measured results and writes them into the README and the manual."""
