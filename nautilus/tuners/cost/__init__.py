"""Cost models, and the counts and features that they judge by."""
