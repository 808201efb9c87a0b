"""The backend at the edges of types, indices and integers. Every test runs the CUDA, beside eager PyTorch."""

import math
import sys

import pytest

import nautilus

torch = pytest.importorskip("torch")
F = torch.nn.functional

from frontends.extremes import edge_values  # noqa: E402
from frontends.pytorch.support import assert_agrees, compiled, fallbacks, from_numpy, normal, numpy_type  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from nautilus.frontends.pytorch import translation  # noqa: E402

FUNCTIONS = "exp expm1 log log2 log10 log1p sqrt rsqrt asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"


def edges(dtype):
    return from_numpy(edge_values(numpy_type(dtype)))


def assert_as_eager(function, *inputs, tolerance=0):
    ours, reports = compiled(function)
    assert_agrees(ours, function, inputs, tolerance=tolerance)
    assert fallbacks(reports) == []


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-14)])
def test_functions_keep_their_whole_range(dtype, tolerance, place):
    def function(x):
        return {name: getattr(x, name)() for name in FUNCTIONS.split()}

    x = edges(dtype)
    found, wanted = compiled(function)[0](x.to(place)), {name: y.to(dtype) for name, y in function(x.double()).items()}
    for name in "sinh", "cosh":  # on the host, PyTorch's own overflow early in f64
        wanted[name] = torch.where(x.abs() == 710.3, (x.abs() - math.log(2)).exp().copysign(wanted[name]), wanted[name])
        torch.testing.assert_close(
            found.pop(name).cpu(), wanted.pop(name), rtol=max(tolerance, 1e-12), atol=0, equal_nan=True
        )
    tiny = torch.finfo(dtype).tiny
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tiny, equal_nan=True, check_device=False)


def test_logarithms_of_powers_are_as_exact_as_eager(place):
    tens, twos = (torch.tensor([base**n for n in range(16)], dtype=torch.float64, device=place) for base in (10, 2))
    found = compiled(lambda x, y: (x.log10(), y.log2()))[0](tens, twos)
    eager = tens.log10(), twos.log2()  # whole on a CPU; CUDA's own log2(8) is one unit in the last place short
    assert [x.tolist() for x in found] == [x.tolist() for x in eager]


def test_a_gradient_at_nan_is_as_in_eager(place):
    def function(x, y):
        return F.smooth_l1_loss(x, torch.ones_like(x), beta=0.5), y.logit(0.2)

    x = torch.tensor([math.nan, -3, 0.1, 0.6, 0.9, 1.2, 4], device=place, requires_grad=True)
    assert_as_eager(function, x, x.clone(), tolerance=1e-6)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_numbers_wrap_to_an_integer_tensors_type(dtype, place):
    def function(x):
        filled = x.masked_fill(x > 1, -1), torch.full_like(x, -1), torch.where(x > 1, x, -1)
        return *filled, x == -1, x < 300, x < 2**40, x.clamp(-1, 100), x // -3, x % -3, x % 300, x * -1 + 300

    assert_as_eager(function, edges(dtype).to(place))


def test_constant_masks_are_worked_out_in_their_own_types(place):
    def function(x):
        steps = torch.arange(4.0, device=x.device)
        masks = (steps + 100).exp().isfinite(), (-steps - 200).exp() > 0, steps / 8 + 2**24 == 2**24
        return [torch.where(mask, x, 0) for mask in (*masks, (steps.half() + 300).square().isinf())]

    assert_as_eager(function, torch.ones(4, device=place))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_test_sees_narrow_floats_as_they_would_be_stored(dtype, place):
    def function(x):
        y = x * x
        return y.nan_to_num(), (y - y).isnan(), y * 3 == (y * 3).amin(), y.argmax(), y.float().floor()

    assert_as_eager(function, torch.tensor([1.01, 300, 400, 50.03, 77.7], dtype=dtype, device=place))


def test_a_pool_names_the_last_nan_of_a_window(place):
    x = torch.tensor([[[math.nan, math.nan, 5, 5], [1, 2, -math.inf, 5], [math.nan, 3, 1, math.nan]]], device=place)
    assert_as_eager(lambda x: F.max_pool2d(x, 2, 1, return_indices=True), x.requires_grad_(), tolerance=1e-6)


ROUTES = {
    "plain": lambda *x: F.scaled_dot_product_attention(*x),
    "checkpoint": lambda *x: checkpoint(ROUTES["plain"], *x, use_reentrant=False),
    "PyTorch's own operator": lambda *x: torch.ops.aten.scaled_dot_product_attention(*x),
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_gradient_of_attention_under_a_mask_that_hides_a_whole_row(route, place):
    def written_out(q, k, v, mask):
        return (q @ k.mT / 4 + mask).softmax(-1) @ v

    mask = torch.zeros(5, 8, device=place)
    mask[0], mask[1], mask[2:, -1] = -1e9, torch.finfo(torch.float32).min, -math.inf
    inputs = [*(normal(1, 2, n, 16).to(place) for n in (5, 8, 8)), mask]
    ours, reports = compiled(ROUTES[route])
    assert_agrees(ours, written_out, inputs)
    assert fallbacks(reports) == []


INDEXED = {
    "index": lambda x, at: x[at],
    "embedding": lambda x, at: F.embedding(at, x),
    "index_select": lambda x, at: x.index_select(0, at),
    "gather": lambda x, at: x.gather(0, at[:, None]),
    "index_add": lambda x, at: x.index_add(0, at, x[:2]),
    "index_put": lambda x, at: x.index_put((at,), x[:2]),
    "index_copy": lambda x, at: x.index_copy(0, at, x[:2]),
    "scatter": lambda x, at: x.scatter(0, at[None], 1),
    "scatter_add": lambda x, at: x.scatter_add(0, at[None], x),
    "scatter_reduce": lambda x, at: x.scatter_reduce(0, at[None], x, "amax"),
    "loss": lambda x, at: F.cross_entropy(x.T, at),
    "take_along_dim": lambda x, at: x.take_along_dim(at[None], 0),
    "take": lambda x, at: x[:, 0].take(at),
    "only_partly_used": lambda x, at: x[at][0] * 2,
    "not_chosen": lambda x, at: torch.where(at[:, None] == 1, x[at], 0),
    "shifted": lambda x, at: F.embedding(at.flip(0) - 1, x),
    "from_floats": lambda x, at: x[(at * 1.25).long()],
    "from_a_reduction": lambda x, at: x[at.cumsum(0) - 1].sum(1),
    "from_pytorch": lambda x, at: x[at[None].mode(0).values],
    "of_a_gather": lambda x, at: x[at[at.clamp(0, 1).flip(0)]],
    "with_its_reduction": lambda x, at: x[:2] + x[at.sum()],
    "two_axes": lambda x, at: x.new_zeros(5, 5).index_put((at.flip(0), at), x[0], accumulate=True),
}


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_stops_the_program(name):
    """On the host only, for an assertion on a card ends its context."""
    function, x = INDEXED[name], normal(5, 2).detach()
    ours, _ = compiled(function)
    for last in 4, 5, -1, -6, 2**32:
        at = torch.tensor([1, last])
        try:
            wanted = function(x, at)
        except (IndexError, RuntimeError):
            with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
                ours(x, at)
        else:
            torch.testing.assert_close(ours(x, at), wanted)


@pytest.mark.parametrize("dynamic", [False, True])
def test_checks_negative_indices_and_a_start_of_zeros_take_no_kernel(dynamic):
    def gathered(x, at):
        return x[at] * 2 + F.embedding(at + 5, x.repeat(2, 1))

    def scattered(x, at):
        return x.new_zeros(x.shape).index_put((at,), x[0], accumulate=True)

    for function in gathered, scattered:
        ours, reports = compiled(function, dynamic)
        assert_agrees(ours, function, [normal(5, 3).detach(), torch.tensor([4, -5, -1, 0])])
        assert not fallbacks(reports)
        assert reports[0].source.count("assert all(") == (2 if function is gathered else 1)
        assert all("Added" not in line and "Position" not in line for line in reports[0].source.splitlines())
        assert function is gathered or reports[0].source.count("def ") == 1
        with pytest.raises(RuntimeError, match="out of range"):
            ours(normal(5, 3).detach(), torch.tensor([4, -5, 5, 0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.bool])
def test_running_extremes_and_their_positions_with_ties_and_nan(dtype, place):
    def function(x):
        return x.cummax(1), x.cummin(0), x[0, 0].detach().cummax(0)

    x = (normal(5, 40).detach() * 2).round().to(dtype)
    if dtype.is_floating_point:
        x[1, 7] = x[1, 20] = x[3, 0] = math.nan
        x[2, :3] = -math.inf
    ours, reports = compiled(function)
    assert_agrees(ours, function, [x.to(place).requires_grad_(dtype == torch.float32)])
    assert not fallbacks(reports)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("include_self", [True, False])
def test_scatters_that_reduce(dtype, include_self, place):
    def function(x, at, source):
        ways = "sum", "prod", "mean", "amax", "amin"
        return [x.scatter_reduce(0, at, source, way, include_self=include_self) for way in ways]

    x, source = ((normal(*shape).detach() * 2).round().to(dtype) for shape in ((5, 3), (7, 4)))
    at = torch.tensor([[0, 1, 4], [0, 1, 3], [2, 1, 3], [4, 0, 3], [0, 0, 0], [2, 4, 1]])
    if dtype.is_floating_point:
        source[1, 1] = x[2, 0] = math.nan
    ours, reports = compiled(function)
    tolerance = 1e-2 if dtype == torch.bfloat16 else 1e-5
    assert_agrees(ours, function, [x.to(place), at.to(place), source.to(place)], tolerance=tolerance)
    assert not fallbacks(reports)


@pytest.fixture
def determinism():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def test_no_floats_are_added_with_atomics_once_determinism_is_asked_for(determinism, place):
    def adds_atomically(report):
        return any("nau::atomic_add(" in nautilus.parse(report.source, k.name).source() for k in report.kernels)

    table, tokens = normal(512, 16).to(place), torch.arange(256, device=place) % 7
    ours, reports = compiled(F.embedding)
    assert_agrees(ours, F.embedding, [tokens, table])
    assert adds_atomically(reports[-1])
    reports.clear()
    determinism(True)
    assert_agrees(ours, F.embedding, [tokens, table])
    assert reports
    assert not any(map(adds_atomically, reports))


def test_two_defs_whose_names_collide_keep_their_own_files(tmp_path):
    functions, x = [lambda x: x * 4.208, lambda x: x * 7.158], torch.ones(4)
    names = set()
    for function in functions * 2:
        ours, reports = compiled(function, folder=tmp_path)
        torch.testing.assert_close(ours(x), function(x))
        names.add(reports[0].kernels[0].name)
    assert (len(names), len(list(tmp_path.iterdir()))) == (1, 2)


def doubled_tail(x, n):
    x = x.clone()
    x[n:] *= 2
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[n:] + 1,
        lambda x, n: x[:n].sum(0),
        lambda x, n: x.tril(n),
        lambda x, n: (x.long() + n, x * n, torch.arange(5, device=x.device) < n),
        doubled_tail,
    ],
)
def test_a_dynamic_integer_may_be_negative_or_huge(function, place):
    ours, reports = compiled(function, dynamic=None)
    for rows, n in (7, 2), (9, 3), (9, -2), (6, -3), (6, 2**31), (6, -(2**40)), (6, sys.maxsize // 2):
        assert_agrees(ours, function, [normal(rows, 5).detach().to(place), n])
    assert fallbacks(reports) == []


def test_a_graph_that_cannot_be_translated_runs_in_pytorch(monkeypatch):
    monkeypatch.setattr(translation, "partition", lambda *_, trusted: 1 // 0)
    ours, reports = compiled(torch.cos)
    with pytest.warns(RuntimeWarning, match="Please report this"):
        assert_agrees(ours, torch.cos, [normal(3).detach()])
    assert [operator for operator, _ in fallbacks(reports)] == ["aten::cos"]


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "function", [torch.func.grad(lambda q: attend(q).sum()), lambda q: torch.vmap(attend)(q[None])]
)
def test_attention_under_a_transform(function, place):
    assert_agrees(compiled(function)[0], function, [normal(1, 2, 4, 8).detach().to(place)])


def test_attention_on_a_subclass():
    a, b = (normal(1, 2, 4, 8).detach() for _ in range(2))
    found = compiled(attend)[0](TwoTensor(a, b))
    torch.testing.assert_close([found.a, found.b], [attend(a), attend(b)])


def test_attention_over_a_growing_cache_stays_in_our_kernels(place):
    def step(q, keys, values, k, v):
        return F.scaled_dot_product_attention(q, torch.cat([keys, k], 2), torch.cat([values, v], 2))

    ours, reports = compiled(step, dynamic=None)
    for length in 5, 6, 7:
        assert_agrees(ours, step, [normal(1, 2, n, 8).detach().to(place) for n in (1, length, length, 1, 1)])
    assert (len(reports), fallbacks(reports)) == (2, [])
