"""The search loop, and the built-in tuners."""
