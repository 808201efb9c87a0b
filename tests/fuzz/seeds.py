"""Which cases the fuzzers draw: a seeded few, or with NAUTILUS_FUZZ=5000 that many, from NAUTILUS_FUZZ_FROM on."""

import os


def seeds(few):
    first, count = (int(os.environ.get(name, "0")) for name in ("NAUTILUS_FUZZ_FROM", "NAUTILUS_FUZZ"))
    return range(first, first + (count or few))
