"""Compiling, checking and timing candidates, on a GPU or without one."""
