"""Integer arithmetic on indices: the simplifier, what may overflow, and proofs of bounds."""
