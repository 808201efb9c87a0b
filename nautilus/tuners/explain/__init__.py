"""Reports on a schedule and on a search."""
