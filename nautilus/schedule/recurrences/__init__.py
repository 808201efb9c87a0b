"""The ways to run a recurrence. Some rewrite a cycle into a better one; `step` and `carry` then cut it open."""
