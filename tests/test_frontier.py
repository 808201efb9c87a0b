"""The frontier's rows define what their kernels compute, and the race notices a wrong result and a missing peer."""

from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

import frontier  # noqa: E402
from accuracy import largest_error, widened  # noqa: E402
from card import charged  # noqa: E402
from frontier_rows.catalog import GROUPS, ROWS  # noqa: E402
from frontier_rows.racing import race  # noqa: E402
from measure import several  # noqa: E402
from support import EXAMPLES  # noqa: E402

import nautilus  # noqa: E402
from nautilus.lang.syntax.parser import parse_file  # noqa: E402


@pytest.fixture(autouse=True)
def _no_compilers(monkeypatch):
    """Inductor takes seconds to import, and no test here calls it."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.mark.parametrize("name", ROWS)
def test_a_rows_definition_agrees_with_its_kernels_reference(name):
    torch.manual_seed(0)
    case = ROWS[name].make(*ROWS[name].tiny_sizes)
    found = nautilus.load(EXAMPLES / case.file, case.kernel).reference(*case.arguments, **case.given)
    found = [torch.tensor(x if x.dtype.kind == "i" else x.astype("float64")) for x in several(found)]
    wanted = several(case.definition(*widened(case.arguments)))
    for ours, theirs in zip(case.compared(found), case.compared(wanted), strict=True):
        assert largest_error(ours, theirs.double()) < 2**-7


@pytest.mark.parametrize("row", GROUPS["recurrences"] + GROUPS["applied"], ids=lambda row: row.name)
def test_a_recurrence_runs_and_gives_its_definition(row):
    assert race(row.name, True, [], 0, False).get("wrong") is None


@pytest.mark.parametrize(("group", "file"), [("recurrences", "recurrences"), ("applied", "applied_recurrences")])
def test_every_recurrence_among_the_examples_has_a_row(group, file):
    kernels = {row.make(*row.tiny_sizes).kernel for row in GROUPS[group]}
    assert kernels == {definition.name for definition in parse_file(EXAMPLES / f"{file}.nau").definitions}


def test_a_row_with_no_peer_is_judged_by_its_time():
    result = {"seconds": {"Nautilus": 8e-4}, "errors": {"Nautilus": []}, "skipped": {}, "floor seconds": 2e-4}
    result |= {"peak bytes": {"Nautilus": 0}, "compile seconds": {"Nautilus": 1}}
    for is_tuned, verdict in ((True, "MISSES 700 us"), (False, "meets 824 us")):
        line, _ = frontier.describe("row", result | frontier.compared(ROWS["selective_scan"], result, is_tuned))
        assert line == f"row: {verdict}, 4.0 times its floor of 200.0 us"


def test_a_launch_that_starts_early_is_charged_from_the_end_of_the_one_before():
    assert charged([("b", 1, 7), ("a", 0, 5), ("c", 9, 10)]) == [("a", 5, 0), ("b", 2, 0), ("c", 1, 2)]


def test_a_wrong_update_is_caught_and_a_missing_peer_is_skipped(monkeypatch):
    row = ROWS["adamw"]
    case = row.make(*row.tiny_sizes)
    rivals = {"fused": case.peers["fused"], "absent": lambda *_: __import__("no_such_package")}
    monkeypatch.setitem(ROWS, "adamw", replace(row, make=lambda _: replace(case, peers=rivals)))
    result = race("adamw", True, None, 0, False)
    text = "\n".join(frontier.describe("adamw", result | frontier.compared(row, result, is_tuned=True)))
    assert "to fused" in text and "absent is skipped: it is not installed" in text and "WRONG" not in text
    case = replace(case, given={"rate": 2e-3})
    assert "an element of result 0 is off by" in race("adamw", True, None, 0, False)["wrong"]
