"""Semantic analysis: from a syntax tree and its sizes to a typed Algorithm whose reads are in bounds."""
