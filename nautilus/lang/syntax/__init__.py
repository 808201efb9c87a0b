"""Parsing: from text to syntax trees, with errors that speak of the language and not of its grammar."""
