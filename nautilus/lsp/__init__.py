"""The language server: errors, hovers, completion and definitions for editors.

The server's process reads only tokens, so it answers at once and on half-typed text (`outline`, `declarations`,
`blocks`). The compiler runs in workers that can be killed (`checks`, `placements`), on one def at a time (`units`).
Only `server` and `positions` need pygls.
"""
