"""What the speed of each benchmark row rests on stays as it was when the row was last timed."""

import json

import pytest
from facts import CASES, FACTS, facts_of, variant_of
from rows import RECORDS, ROWS


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_a_row_keeps_its_kernels_instructions_tiles_and_accesses(name, mode):
    variant = variant_of(ROWS[name], mode)
    assert variant.choice.origin == ("tuned" if mode == "tuned" else "default")
    assert facts_of(variant) == json.loads(FACTS.read_text(encoding="utf-8"))[f"{name} {mode}"]


def test_every_shipped_record_is_one_of_those():
    assert sorted(path.parent.name for path in RECORDS.rglob("*.json")) == sorted(
        x for x, mode in CASES if mode == "tuned"
    )
