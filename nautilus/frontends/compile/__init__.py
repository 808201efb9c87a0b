"""From a graph to `.nau` programs, and running them in turn."""
