"""The 30 kernels of PolyBench: their sizes, their inputs, and their definitions in NumPy."""
