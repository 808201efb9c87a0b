"""A graph of tensors that knows no framework."""
