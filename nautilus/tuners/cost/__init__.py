"""Cost models, and the counts and features from which they predict."""
