"""Any contraction reaches all three instructions, and users' own layouts go through the same passes."""

import pytest
from support import MATMUL, check, completed, scheduled

from nautilus.errors import ScheduleError
from nautilus.runtime.nvrtc import compile_cuda
from nautilus.targets import TARGETS

SIZES = {"M": 150, "N": 136, "K": 72}
CONTRACTIONS = {
    "nn": ("A: T[M, K], B: T[K, N]) -> C: T[M, N]", "C[i, j] = sum(A[i, k] * B[k, j] for k)", {}),
    "nt": ("A: T[M, K], B: T[N, K]) -> C: T[M, N]", "C[i, j] = sum(A[i, k] * B[j, k] for k)", {}),
    "tn": ("A: T[K, M], B: T[K, N]) -> C: T[M, N]", "C[i, j] = sum(A[k, i] * B[k, j] for k)", {"M": 152}),
    "out_t": ("A: T[M, K], B: T[K, N]) -> C: T[N, M]", "C[j, i] = sum(B[k, j] * A[i, k] for k)", {}),
    "gram": ("A: T[M, K], Unused: T[N]) -> C: f32[M, M]", "C[i, j] = sum(A[i, k] * A[j, k] for k)", {}),
    "batched": (
        "A: T[L, M, K], B: T[L, K, N]) -> C: T[L, M, N]",
        "C[b, i, j] = sum(A[b, i, k] * B[b, k, j] for k)",
        {"L": 2},
    ),
    "two_axes": (
        "A: T[M, L, K], B: T[K, L, N]) -> C: T[M, N]",
        "C[i, j] = sum(A[i, r, k] * B[k, r, j] for r, k)",
        {"L": 3},
    ),
    "odd": ("A: T[M, K], B: T[K, N]) -> C: T[M, N]", "C[i, j] = sum(A[i, k] * B[k, j] for k)", {"N": 77, "K": 35}),
}
PATHS = {
    "fma": ("f32", "sm_90a", "nau::fma("),
    "mma": ("f16", "sm_80", "nau::mma<"),
    "wgmma": ("bf16", "sm_90a", "nau::wgmma"),
}


@pytest.mark.parametrize("instruction", PATHS)
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_contraction_on_each_instruction(name, instruction, device):
    (signature, statement, sizes), (dtype, target, call) = CONTRACTIONS[name], PATHS[instruction]
    text = scheduled(f"def f({signature} {{ {statement} }}", f"C: tensorize({instruction})", "f")
    source = check(text, None, device, target, T=dtype, **SIZES | sizes)
    assert call in source
    assert not compile_cuda(source, TARGETS[target]).wgmma_serialized


@pytest.mark.parametrize(
    ("dtype", "target", "expected"),
    [
        ("f32", "sm_90a", ["cache(register", "depth=2", "to=thread"]),
        ("bf16", "sm_90a", ["tensorize(wgmma)", "via=tma, width=", "roles(loaders=1)", "persistent()", "group("]),
        ("f16", "sm_86", ["tensorize(mma)", "via=async"]),
    ],
)
def test_a_large_product_gets_the_whole_fast_path(dtype, target, expected):
    text = completed(MATMUL, target=target, T=dtype, M=4096, N=4096, K=4096)
    assert [part for part in expected if part not in text] == []


@pytest.mark.parametrize(
    ("sketch", "dtype", "values"),
    [
        ("fma", "f32", {"C.rows": 128, "C.columns": 256, "C.thread_rows": 8, "C.thread_columns": 16}),
        ("fma", "f64", {"C.A.via": "async", "C.B.via": "async", "C.depth": 3, "C.chunk": 8}),
        ("fma", "i32", {"C.prefetch": 1, "C.depth": 1}),
        ("wgmma", "bf16", {"C.rows": 128, "C.columns": 256, "C.depth": 2}),
        ("wgmma", "f16", {"C.rows": 256, "C.columns": 96, "C.group_rows": 128, "C.chunk": 32, "C.loaders": 0}),
        ("wgmma", "bf16", {"C.chunk": 16, "C.columns": 16, "C.staged": 0, "C.persistent": 0}),
        ("mma", "bf16", {"C.rows": 128, "C.columns": 128, "C.staged": 1, "C.depth": 4, "C.chunk": 16}),
    ],
)
def test_tuned_shapes(sketch, dtype, values, device):
    sizes = {"M": 270, "N": 264, "K": 104, "T": dtype}
    check(MATMUL + completed(MATMUL, None, sketch, values, **sizes), None, device, **sizes)


@pytest.mark.parametrize("ending", ["", "as_written()"])
@pytest.mark.parametrize(
    "directives",
    [
        "C: reorder(k, i, j)",
        "C: split(k, 7) -> ko, ki; bind(ki, to=thread)",
        "C: fuse(i, j) -> ij; split(ij, 48) -> a, b; bind(a, to=block); bind(b, to=thread)",
        "C: split(k, 3, 5) -> kb, kw, kt; bind(kb, to=block); bind(kw, to=warp); bind(kt, to=thread); reverse(i)",
    ],
)
def test_unusual_schedules(directives, ending, device):
    check(scheduled(MATMUL, f"{directives}\n{ending}"), None, device, T="f32", M=70, N=66, K=37)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("dynamic", [["M"], ["M", "N", "K"]])
def test_one_program_serves_every_value_in_a_class_of_a_dynamic_size(dtype, dynamic, device):
    sources = {check(MATMUL, None, device, dynamic=dynamic, T=dtype, M=m, N=40, K=48) for m in (65, 130, 256)}
    assert len(sources) == 1


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (16, 24, 0), (1, 1, 1), (1, 64, 200), (64, 64, 5000)])
def test_degenerate_sizes(m, n, k, dtype, device):
    check(MATMUL, None, device, T=dtype, M=m, N=n, K=k)


CHAIN = """
def chain(X: bf16[M, D], U: bf16[N, D], V: bf16[N, E]) -> Y: bf16[M, E] {
  Hidden[i, j] = sum(X[i, d] * U[j, d] for d)
  Y[i, e] = sum(bf16(max(Hidden[i, j], 0)) * V[j, e] for j)
}
"""


@pytest.mark.parametrize(("instruction", "call"), [("wgmma", "nau::wgmma_registers<"), ("mma", "nau::pack<")])
def test_one_product_feeds_another_from_registers(instruction, call, device):
    directives = f"""
      Y: split(i, 128) -> io, ii; split(j, 64) -> jo, ji; bind(io, to=block); reorder(jo, ii, e, ji)
      Y, Hidden: tensorize({instruction})
      Hidden: compute_at(Y.jo)
      Y: threads(256)
      X: cache(shared, at=Y.io)
      U, V: cache(shared, at=Y.jo, depth=2)
    """
    source = check(scheduled(CHAIN, directives, "chain"), None, device, M=150, N=200, D=64, E=32)
    assert call in source
    assert source.count("__global__") == 1
    assert not compile_cuda(source, TARGETS["sm_90a"]).wgmma_serialized


@pytest.mark.parametrize("mark", ["unroll", "vectorize"])
def test_a_marked_loop_among_the_rows_of_an_instruction(mark, device):
    directives = f"C: split(i, 8, 2) -> io, ia, ib; {mark}(ib); split(k, 16); bind(io, to=block); tensorize(mma)"
    check(scheduled(MATMUL, directives), None, device, T="f16", M=20, N=32, K=40)


@pytest.mark.parametrize(("terms", "is_delayed"), [(72, False), (296, True)])
def test_a_long_loop_multiplies_its_last_fragments_after_the_barrier(terms, is_delayed, device):
    tiles = "C: tile(i, j, 64, 64) -> io, jo, ii, ji; bind(io, jo, to=block); split(k, 32) -> ko, ki"
    warps = "tile(ii, ji, 32, 32) -> iw, jw, iv, jv; bind(iw, jw, to=warp); reorder(iw, jw, ko, ki, iv, jv)"
    caches = "A, B: cache(shared, at=C.ko, depth=3, via=async)"
    text = scheduled(MATMUL, f"{tiles}; {warps}; tensorize(mma)\n{caches}\nas_written()")
    source = check(text, None, device, "sm_80", T="bf16", M=70, N=72, K=terms)
    assert ("fragments_before" in source) == is_delayed


def test_blackwell_feeds_mma_by_tma(device):
    caches = "A, B: cache(shared, at=C.ko, depth=2, via=tma)"
    text = scheduled(MATMUL, f"C: split(k, 64) -> ko, ki; tensorize(mma)\n{caches}")
    source = check(text, None, device, "sm_120", T="bf16", M=150, N=136, K=200)
    assert "nau::tma_load" in source and "nau::mma<" in source
    assert all(compile_cuda(source, TARGETS[name]).cubin for name in ("sm_100", "sm_120"))
    with pytest.raises(ScheduleError, match="cannot yield registers"):
        check(text.replace(caches, f"{caches}\nC: roles(loaders=1)"), None, device, "sm_120", T="bf16", **SIZES)
