"""The rows of benchmarks/frontier.py. Each group is a module with a tuple `ROWS`, and is listed in `catalog.py`."""
