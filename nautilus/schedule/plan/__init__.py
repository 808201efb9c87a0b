"""Applies directives: loop nests, placements and caches, and whether they are legal."""
