"""From text to syntax trees, with errors in the terms of the language."""
