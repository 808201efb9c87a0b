"""Streams, graphs, threads and the allocator, on a card. The kernel has two launches and a workspace."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nautilus

pytestmark = pytest.mark.gpu

MATMUL = Path(__file__).parents[2] / "examples" / "matmul.nau"
TWO_STEPS = """
def flip(X: f32[N], by: f32 = 2) -> Y: f32[N] { W[i < N] = X[i] * by; Y[i] = W[N - 1 - i] }
schedule flip { W: compute_root() }
"""
SIZE = 1 << 16


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def flip():
    return nautilus.parse(TWO_STEPS, device="gpu")


def test_a_side_stream_orders_the_call(torch, flip):
    x = torch.zeros(SIZE, device="cuda")
    flip.source(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (1, 2, 3):
            torch.cuda._sleep(100_000_000)
            assert (flip(x.fill_(value)) == 2 * value).all()


def test_a_graph_of_torch_replays(torch, flip):
    x, graph = torch.zeros(SIZE, device="cuda"), torch.cuda.CUDAGraph()
    flip(x)
    with torch.cuda.graph(graph):
        y = flip(flip(x), by=3)  # the shortcut, and the long way
    for _ in range(2):
        x.normal_()
        others = [torch.ones(SIZE, device="cuda") for _ in range(4)]
        graph.replay()
        assert torch.equal(y, x * 2 * 3)
        assert all((other == 1).all() for other in others)


def test_a_graph_of_cupy_replays(flip):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.zeros(SIZE, "f4"), cupy.zeros(SIZE, "f4")
        flip(x, out=y)
        stream.begin_capture()
        flip(x, out=y)
        graph = stream.end_capture()
        others = [cupy.zeros(SIZE, "f4") for _ in range(4)]
        x.set(cupy.asnumpy(x) + 4)
        graph.launch()
        assert (y.get() == 8).all()
        assert not any(other.get().any() for other in others)


def test_two_host_threads_share_a_kernel(torch, flip):
    matmul = nautilus.load(MATMUL, device="gpu")

    def work(value):
        with torch.cuda.stream(torch.cuda.Stream() if value % 2 else None):
            x = torch.full((SIZE,), float(value), device="cuda")
            a = torch.full((256, 256), value, dtype=torch.bfloat16, device="cuda")
            results = [(flip(x, by=n), matmul(a, a)) for n in range(100)]
            return all((y == n * value).all() and (c == 256 * value**2).all() for n, (y, c) in enumerate(results))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 5))) == [True] * 4


def test_tensor_maps_follow_their_arrays(torch):
    matmul = nautilus.load(MATMUL, device="gpu")
    arrays = torch.randint(-1, 2, (3, 256, 256), device="cuda").bfloat16()
    for i, j in [(0, 1), (0, 1), (1, 0), (2, 2), (0, 1), (1, 2)]:
        assert torch.equal(matmul(arrays[i], arrays[j]), (arrays[i].float() @ arrays[j].float()).bfloat16())


def test_a_call_keeps_no_memory(torch, flip):
    x = torch.zeros(SIZE, device="cuda")
    flip(x)
    before = torch.cuda.memory_allocated()
    for _ in range(10):
        flip(x)
    assert torch.cuda.memory_allocated() <= before


def test_a_lazy_negation_and_inference_mode(torch, flip):
    x = torch.randn(SIZE, device="cuda")
    flip(x)
    assert torch.equal(flip(x._neg_view()), -2 * x.flip(0))
    with torch.inference_mode():
        y = flip(x)
        assert y.is_inference()
        for _ in range(2):
            assert torch.equal(flip(x, out=y), 2 * x.flip(0))


def test_arrays_on_two_devices_are_refused(torch):
    matmul, a = nautilus.load(MATMUL, device="gpu"), torch.ones(8, 8, device="cuda")
    matmul(a, a.clone())
    with pytest.raises(nautilus.ArgumentError, match="A is on GPU 0, but B is on the host"):
        matmul(a, a.cpu())


def test_a_real_search_on_a_product(torch):
    matmul = nautilus.load(MATMUL, device="gpu")
    a, b = torch.randint(-1, 2, (2, 512, 512), device="cuda").bfloat16()
    matmul(a, b)
    result = matmul.tune(a, b, trials=12)
    assert result.measured
    assert result.failures.keys().isdisjoint({"wrong", "crashed", "timeout"})
    assert matmul.schedule(a, b) == result.schedule
    assert torch.equal(matmul(a, b), (a.float() @ b.float()).bfloat16())
