"""`explain`, against figures worked out by hand."""

from pathlib import Path

import pytest

import nautilus
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.targets import TARGETS

EXAMPLES = Path(__file__).parents[2] / "examples"
COPY = """
def copy(X: f32[M, N]) -> Y: f32[M, N] {{ Y[i, j] = X[i, j] + 1 }}
schedule copy {{
  Y: tile(i, j, 32, 32) -> io, jo, ii, ji; bind(io, jo, to=block); bind({x}, to=thread.x); bind({y}, to=thread.y)
  {more}
  as_written()
}}
"""


def copy(x="ji", y="ii", more="", size=4096, **options):
    text = COPY.format(x=x, y=y, more=more)
    return nautilus.parse(text, target="sm_80", **options).given(M=size, N=size)


def test_the_figures_of_a_coalesced_map():
    target, kernel = TARGETS["sm_80"], copy()
    (report,) = kernel.explain().kernels
    (usage,) = compile_cuda(kernel.source(), target).functions.values()
    assert (report.tiles, report.threads, report.shared_bytes) == (128 * 128, 1024, 0)
    assert (report.registers, report.spill_bytes) == (usage.registers, 0)
    assert report.operations == 4096**2
    assert report.traffic["memory"] == report.traffic["L2"] == 8 * 4096**2
    assert report.intensity["memory"] == 1 / 8
    assert (report.resident_blocks, report.resident_limit, report.occupancy) == (2, "threads", 1)
    assert report.waves == pytest.approx(128 * 128 / (2 * 108))
    assert (report.roofline_limit, report.roofline_seconds) == ("memory", pytest.approx(8 * 4096**2 / 1.555e12))
    assert report.seconds >= report.roofline_seconds
    assert [(a.tensor, a.action, a.efficiency, a.stride) for a in report.accesses] == [
        ("X", "read", 1, 4),
        ("Y", "write", 1, 4),
    ]
    assert "strided" not in str(report)


def test_thread_per_element_is_told_of_its_strided_write():
    kernel = nautilus.load(EXAMPLES / "scheduled.nau", "thread_per_element").given(M=512, N=1024, K=256)
    (report,) = kernel.explain().kernels
    (write,) = (access for access in report.accesses if (access.tensor, access.space) == ("C", "global"))
    assert (write.efficiency, write.stride, write.loop, write.binding) == (4 / 32, 4096, "C.ii", "thread.x")
    (finding,) = (text for text in report.findings if text.startswith("The write of C is strided"))
    assert "C.ii is bound to thread.x, so neighbouring threads are 4,096 bytes apart" in finding
    assert "C is contiguous along C.ji" in finding


@pytest.mark.parametrize(("pad", "ways"), [(0, 32), (1, 1)])
def test_padding_ends_a_bank_conflict(pad, ways):
    (report,) = copy("ii", "ji", f"X: cache(shared, at=Y.jo, pad={pad})").explain().kernels
    assert max(access.conflicts for access in report.accesses if access.space == "shared") == ways
    assert any("32-way bank conflicts" in text for text in report.findings) == (ways > 1)


def test_a_small_grid_leaves_multiprocessors_idle():
    assert "Only 4 of the 108 multiprocessors get a tile." in copy(size=64).explain().kernels[0].findings


def test_a_product_on_tensor_cores():
    kernel = nautilus.load(EXAMPLES / "matmul.nau", target="sm_90a").given(M=4096, N=4096, K=4096, T="bf16")
    (report,) = kernel.explain().kernels
    assert report.tensor_operations == pytest.approx(2 * 4096**3, rel=0.07)  # tiles may be padded
    assert (report.limit, report.roofline_limit) == ("tensor cores", "arithmetic")
    assert {access.via for access in report.accesses if access.action == "read"} == {"tma", "wgmma"}


def test_each_kernel_has_a_report_and_all_says_that_it_is_estimated():
    text = """
    def spread(X: f32[N], At: i32[N]) -> Y: f32[N] { Twice[i] = 2 * X[i]; Y[i] = Twice[i] + pad(X[At[i]], 0) }
    schedule spread { Twice: compute_root() }
    """
    explanation = nautilus.parse(text, dynamic=["N"]).given(N=100_000).explain()
    assert [report.name for report in explanation.kernels] == ["Twice", "Y"]
    assert explanation.seconds == sum(report.seconds for report in explanation.kernels)
    assert (explanation.dynamic, explanation.measured_seconds) == ({"N": 100_000}, None)
    assert "Counts and times are estimates" in str(explanation)
    assert any(text.startswith("The read of X is scattered") for text in explanation.kernels[1].findings)


def explained(inputs, outputs, body, schedule=""):
    text = f"def f({inputs}) -> {outputs} {{\n{body} }}\n" + (f"schedule f {{ {schedule} }}" if schedule else "")
    return nautilus.parse(text, target="sm_80").explain()


@pytest.mark.parametrize(
    ("inputs", "outputs", "body", "moved", "seconds"),
    [
        ("X: f32[8, 4194304]", "Y: f32[4194304]", "Y[i] = X[0, i] + X[5, i]", 12 * 2**22, None),
        (
            "X: f32[65536, 512], At: i32[8192]",
            "Y: f32[8192, 512]",
            "Y[i, d] = pad(X[At[i], d], 0)",
            2**25 + 2**15,
            None,
        ),
        ("A: bf16[2048, 2048]", "C: bf16[2048, 2048]", "C[i, j] = sum(A[i, k] * A[k, j] for k)", 2**24, 2**34 / 312e12),
        ("X: f32[100]", "Y: f32[100]", "Y[i] = X[i] + 1", 800, 2.5e-6),
    ],
)
def test_the_floor_of_a_call(inputs, outputs, body, moved, seconds):
    found = explained(inputs, outputs, body)
    assert (found.floor_bytes, found.workspace_bytes) == (moved, 0)
    assert found.floor_seconds == pytest.approx(seconds or moved / 1.555e12)
    assert found.floor_seconds <= found.seconds


SQUARE, ROWS = "f32[4096, 4096]", "Y: bind(i, to=block); split(j, 1024) -> jo, ji; threads(256); as_written()"


@pytest.mark.parametrize(
    ("program", "kind", "words"),
    [
        (
            (f"X: {SQUARE}", f"Y: {SQUARE}", "T[i, j] = 2 * X[i, j]; Y[i, j] = T[i, j] + 1", "T: compute_root()"),
            "unfused",
            "T (line 2) is not fused into Y, so its 67.1 MB go through memory. The reason: your schedule gives it",
        ),
        (
            (f"X: {SQUARE}", f"Y: {SQUARE}", "S = sum(X[i, j] for i, j); Y[i, j] = X[i, j] / S"),
            "unfused",
            "one more pass over X. The reason: it does not vary with i and j of Y, so either each tile would compute",
        ),
        (
            (f"X: {SQUARE}", "Y: f32[4096]", "S[i, j < 4096] = sum(X[i, k] for k < j + 1); Y[i] = max(S[i, j] for j)"),
            "unfused",
            "it is a scan",
        ),
        (
            (
                f"A: {SQUARE.replace('f32', 'bf16')}, Gain: f32[4096]",
                f"C: {SQUARE}",
                "C[i, j] = sum(max(A[i, k], Gain[k]) * A[k, j] for k)",
                "C: tile(i, j, 16, 16) -> io, jo, ii, ji; bind(io, jo, to=block); split(k, 4); as_written()",
            ),
            "tensor cores",
            "is f32, as it comes from Gain. Write bf16(...) around that operand",
        ),
        (
            (
                "Q: bf16[64, 128], K: bf16[4, 65536, 128]",
                "Y: f32[64, 65536]",
                "Y[h, j] = sum(Q[h, d] * K[h % 4, j, d] for d)",
                "Y: split(j, 128) -> jo, ji; bind(h, jo, to=block); threads(128); as_written()",
            ),
            "tensor cores",
            "through `h % 4`, both operands vary with h",
        ),
        (
            ("X: f32[8, 4194304]", "Y: f32[8]", "Y[i] = sum(X[i, j] for j)", ROWS),
            "few blocks",
            "Y has only 8 blocks for 108 multiprocessors",
        ),
        (
            (
                "A: f32[4096, 1024]",
                "C: f32[4096, 4096]",
                "C[i, j] = sum(A[i, k] * A[j, k] for k)",
                "C: tile(i, j, 128, 128) -> io, jo, ii, ji; bind(io, jo, to=block); split(k, 4) -> ko, ki;"
                " reorder(ko, ki, ii, ji); threads(256); occupancy(4); as_written()",
            ),
            "spills",
            "bytes of registers to memory",
        ),
    ],
    ids=["written", "whole", "scan", "f32", "remainder", "blocks", "spills"],
)
def test_the_largest_loss_is_told_in_words(program, kind, words):
    found = explained(*program)
    assert found.losses[0].kind == kind
    assert words in " ".join(found.overview().split())


def test_misaligned_rows_take_narrow_accesses():
    found = explained("X: bf16[4096, 8191]", "Y: f32[4096]", "Y[i] = sum(X[i, j] for j)", ROWS)
    (loss,) = (loss for loss in found.losses if loss.kind == "narrow accesses")
    assert "Each access to X moves 2 bytes and not 16, since its rows are aligned to 2 bytes only" in loss.cause


def test_meta_tensors_stand_for_real_ones_with_their_strides():
    torch = pytest.importorskip("torch")
    kernel = nautilus.load(EXAMPLES / "matmul.nau", target="sm_90a")
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(2048, 2049), (2048, 2048)])
    found = kernel.explain(a[:, 1:], b)
    (loss,) = (loss for loss in found.losses if loss.kind == "copy")
    assert "A is copied to a workspace with aligned rows, since its own are aligned to 2 bytes only" in str(loss)
    assert found.workspace_bytes == 2 * 2048**2
    for method in (kernel, kernel.tune):
        with pytest.raises(nautilus.ArgumentError, match="is on meta"):
            method(b, b)


def test_a_long_program_is_summarised():
    body = "; ".join(f"U{n + 1}[i] = U{n}[i] + {n}" for n in range(10))
    schedule = "; ".join(f"U{n}: compute_root()" for n in range(1, 10)).replace("; ", "\n")
    found = explained("U0: f32[16777216]", "U10: f32[16777216]", body, schedule)
    assert (len(found.losses), len(found.losses[0].subjects), found.workspace_bytes) == (1, 9, 2 * 2**26)
    assert found.losses[0].seconds == pytest.approx(found.seconds - found.floor_seconds, rel=0.1)
    assert (str(found).count("\nkernel "), found.text(full=True).count("\nkernel ")) == (1, 10)
    assert "  2 more  " in str(found)


def test_sectors_that_a_gather_or_a_constant_subscript_leaves_unused_are_a_loss():
    gather = nautilus.parse("def f(T: f32[V], At: i32[N]) -> Y: f32[N] { Y[i] = pad(T[At[i]], 0) }", target="sm_90a")
    column = nautilus.parse("def f(T: f32[V, 4]) -> Y: f32[V] { Y[i] = T[i, 0] }", target="sm_90a")
    losses = [kernel.given(V=2**27).explain().losses[0] for kernel in (gather.given(N=2**24), column)]
    assert [(loss.kind, loss.subjects) for loss in losses] == [("scattered", ("T",)), ("strided", ("T",))]


def test_an_f64_product_is_advised_the_unit_that_takes_f64():
    text = f"{(EXAMPLES / 'matmul.nau').read_text()}\nschedule matmul {{ C: tensorize(fma) }}"
    explanation = nautilus.parse(text, target="sm_90a").given(M=1024, N=1024, K=1024, T="f64").explain()
    assert explanation.losses[0].remedy == "Try `C: tensorize(mma)`."


def test_f32_weights_in_pieces_are_a_loss_and_do_not_raise_the_floor():
    text = (EXAMPLES / "attention_variants.nau").read_text().replace("O: bf16[", "O: f32[")
    kernel = nautilus.parse(text, "alibi_attention", target="sm_90a")
    explanation = kernel.given(B=4, H=8, S=4096, D=128, prefix=0).explain()
    assert "pieces" in [loss.kind for loss in explanation.losses]
    assert explanation.floor_seconds == pytest.approx(2 * 32 * 4096**2 * 128 / TARGETS["sm_90a"].tensor_rate, rel=0.1)
