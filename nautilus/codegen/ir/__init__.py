"""The Tile and Thread forms, with their layouts, addresses and invariants."""
