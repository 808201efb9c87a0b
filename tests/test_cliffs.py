"""The cliff finder draws the same programs again, flags what it should, and survives jobs that fail."""

import json
import math
import signal
import time

import pytest

torch = pytest.importorskip("torch")

import cliffs  # noqa: E402
from accuracy import largest_error  # noqa: E402
from cliff_finder import checking, racing, tables  # noqa: E402
from cliff_finder.catalog import DRAWN_TYPES, drawn_names, program_named  # noqa: E402
from cliff_finder.families import FAMILIES  # noqa: E402
from cliff_finder.floor import floor_of  # noqa: E402
from cliff_finder.named import NAMED  # noqa: E402
from cliff_finder.programs import Operand, Program, tensors_of  # noqa: E402
from workers import Workers  # noqa: E402

from nautilus.targets import DEFAULT_TARGET  # noqa: E402

ROWS = Operand((4096, 1024), "f32")


def named(monkeypatch, code, text="", **operands):
    """Makes a program known by the name "case"."""
    monkeypatch.setitem(NAMED, "case", Program("case", code, operands, text))
    return "case"


def flags_of(name, folder=None):
    return dict(checking.check(name, "sm_90a", folder)["flags"])


def test_a_draw_has_every_family_in_both_types_and_shares_no_name_with_another_seed():
    names = drawn_names(60, 3, DRAWN_TYPES)
    assert {(name.split("-")[0], name.split("-")[2]) for name in names} == {
        (f, t) for f in FAMILIES for t in DRAWN_TYPES
    }
    assert names[:7] == drawn_names(7, 3, DRAWN_TYPES)
    assert set(names).isdisjoint(drawn_names(1000, 2, DRAWN_TYPES))


def test_a_name_gives_the_same_program_in_every_type():
    first, again, wide, other = (str(program_named(f"conv-{x}")) for x in ("2-bf16", "2-bf16", "2-f32", "3-bf16"))
    assert first == again == wide.replace("f32", "bf16") != other


@pytest.mark.parametrize("family", FAMILIES)
def test_drawn_programs_run_in_pytorch_and_give_finite_results(family):
    for name in drawn_names(4, 0, DRAWN_TYPES, [family]):
        program = program_named(f"{name}-tiny")
        results = tensors_of(program.function()(*program.random_arguments("cpu")))
        assert results and all(x.numel() and x.isfinite().all() for x in results), program


def test_operands_have_their_layouts():
    assert Operand((2, 3, 4, 5), "bf16", "channels last").empty("meta").stride() == (60, 1, 15, 3)
    assert Operand((2, 3, 4), "bf16", "transposed").empty("meta").stride() == (12, 1, 3)


def test_the_floor_is_the_longer_of_moving_and_multiplying():
    sums, conv = (floor_of(NAMED[name], DEFAULT_TARGET) for name in ("odd_column_sums", "tf32_conv"))
    assert sums.seconds == 2 * 96 * 2049 * 2001 / DEFAULT_TARGET.memory_rate
    assert conv.tensor_operations == 2 * 64 * 56 * 56 * 128 * 128 * 9
    assert conv.seconds == pytest.approx(conv.tensor_operations / (DEFAULT_TARGET.tensor_rate / 2))


def test_a_plain_map_has_no_flags_and_its_code_is_written(monkeypatch, tmp_path):
    assert flags_of(named(monkeypatch, "y = x.relu()", x=ROWS), tmp_path) == {}
    texts = {path.suffix: path.read_text() for path in (tmp_path / "case").iterdir()}
    assert "def " in texts[".nau"] and "schedule " in texts[".schedule"] and "__global__" in texts[".cu"]


def test_an_operator_that_pytorch_runs_is_flagged(monkeypatch):
    assert "aten::i0" in flags_of(named(monkeypatch, "y = x.i0()", x=Operand((8, 8), "f32")))["fallback"]


def test_a_poor_schedule_is_flagged_for_its_accesses_and_its_workspace(monkeypatch):
    text = """
    def f(X: f32[M, N]) -> Y: f32[M, N] { T[i, j] = 2 * X[i, j]; Y[i, j] = T[i, j] + 1 }
    schedule f {
      T: compute_root()
      Y: split(i, 128) -> io, ii; reorder(io, j, ii); bind(io, to=block); bind(j, to=block); bind(ii, to=thread)
    }"""
    flags = flags_of(named(monkeypatch, "y = 2 * x + 1", text, x=ROWS))
    assert flags.keys() == {"narrow", "strided", "workspace", "slow"}
    assert flags["workspace"] == "17 MB, for 34 MB of inputs and outputs"


def test_a_product_is_flagged_if_it_has_no_tensor_cores(monkeypatch):
    text = """
    def f(A: bf16[M, K], B: bf16[K, N]) -> C: bf16[M, N] { C[i, j] = sum(A[i, k] * B[k, j] for k) }
    schedule f { C: bind(i, to=block); bind(j, to=thread); as_written() }"""
    square = Operand((1024, 1024), "bf16")
    assert "100%" in flags_of(named(monkeypatch, "y = a @ b", text, a=square, b=square))["no tensor cores"]


def test_a_kernel_that_does_not_compile_is_a_refusal(monkeypatch):
    text = "def f(X: f32[M, N]) -> Y: f32[M, N] { Y[i, j] = X[i, j + 1] }"
    assert list(flags_of(named(monkeypatch, "y = x", text, x=ROWS))) == ["refusal"]


def test_a_right_result_is_timed_and_a_wrong_one_is_caught(monkeypatch):
    x = Operand((3, 8), "f32")
    assert "wrong" not in racing.verify(named(monkeypatch, "y = x + 1", x=x), ["eager"])
    assert racing.race("case", ["eager"], times_kernels=False)["seconds"].keys() == {"nautilus", "eager"}
    text = "def f(X: f32[M, N]) -> Y: f32[M, N] { Y[i, j] = X[i, j] + 1.01 }"
    assert "an element is off by" in racing.verify(named(monkeypatch, "y = x + 1", text, x=x), ["eager"])["wrong"]


def test_one_bad_element_is_an_error_and_equal_infinities_are_not():
    wanted = torch.tensor([0, 0, 2, math.inf])
    assert largest_error(wanted.clone(), wanted) == 0
    assert largest_error(torch.tensor([0, 0.5, 2, math.inf]), wanted) == 0.5
    assert largest_error(torch.tensor([math.nan, 0, 2, math.inf]), wanted) == math.inf


def test_jobs_that_raise_hang_or_die_lose_only_their_own_results():
    jobs = ["1 / 0", "__import__('time').sleep(60)", "__import__('signal').raise_signal(9)", "{'value': 7}"]
    with Workers(2) as workers:
        results = dict(workers.run(eval, jobs, seconds=0.5))
    assert "FAILED: ZeroDivisionError" in tables.line("", results[jobs[0]])
    assert results[jobs[1]] == {"failure": "it ran out of time"}
    assert results[jobs[2]] == {"failure": f"its process ended with status {-signal.SIGKILL}"}
    assert results[jobs[3]] == {"value": 7}


def test_the_deadline_ends_a_run():
    start = time.monotonic()
    with Workers(1) as workers:
        assert list(workers.run(eval, ["__import__('time').sleep(60)"], seconds=60, deadline=start + 0.2)) == []
    assert time.monotonic() - start < 30


def test_the_report_ranks_programs_and_leaves_wrong_ones_out_of_the_distribution(tmp_path, capsys):
    def timed(ours, **more):
        seconds = {"nautilus": ours, "eager": 8, "inductor": 4}
        return {"program": "y = x", "type": "f32", "floor": 1, "seconds": seconds, **more}

    programs = {"scan-1-f32": timed(1), "scan-2-f32": timed(8), "pool-3-f32": timed(1, wrong="off by 1")}
    (tmp_path / "results.json").write_text(json.dumps({"programs": programs}))
    assert cliffs.main(["show", "--json", str(tmp_path / "results.json")]) == 1
    text = capsys.readouterr().out
    assert text.index("pool-3") < text.index("scan-2") < text.index("scan-1")
    assert "| all | 2 | 1.41 | 0.50 | 50% | 1 |" in text


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit):
        cliffs.main(["check", "odd_scans"])
    assert "there is no program 'odd_scans'; did you mean" in capsys.readouterr().err
