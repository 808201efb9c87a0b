"""Importing this loads the compiler and builds the parser's tables, so that each worker is forked with both."""

import gc
from importlib import import_module

from nautilus.lang.syntax.parser import parse

import_module("nautilus.lsp.placements")
parse("")
gc.freeze()  # or a worker's first collection would copy every page
