"""All that is particular to CUDA: its text, its instructions, the device prelude, and export to C++."""
