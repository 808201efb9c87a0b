"""torch.compile with our backend: what falls back, what is compiled when, and the options."""

from importlib.metadata import entry_points

import pytest

import nautilus
from nautilus.api import compiling
from nautilus.frontends.compile.precompile import shares

torch = pytest.importorskip("torch")
F = torch.nn.functional

from frontends.pytorch.support import assert_agrees, compiled, fallbacks, normal, use_the_reference  # noqa: E402

from nautilus.frontends.pytorch import loading  # noqa: E402
from nautilus.frontends.pytorch.backend import backend  # noqa: E402


@pytest.fixture
def scheduled(monkeypatch):
    """The name of each def that is scheduled from now on."""
    names, choose = [], compiling.choose
    loading._kernel.cache_clear()
    monkeypatch.setattr(compiling, "choose", lambda *args: names.append(args[0].algorithm.name) or choose(*args))
    return names


def test_the_entry_point_names_the_backend():
    assert entry_points(group="torch_dynamo_backends")["nautilus"].load() is backend


def test_equal_layers_compile_once_and_a_new_length_compiles_nothing(place, scheduled):
    model = torch.nn.Sequential(*(f() for _ in range(3) for f in (lambda: torch.nn.Linear(8, 8), torch.nn.Tanh)))
    model = model.to(place).requires_grad_(False)

    def function(x):
        return (y := model(x)), y[:, -1] * 2

    ours, reports = compiled(function, dynamic=True)
    for length in (5, 3, 19):
        assert_agrees(ours, function, [normal(2, length, 8).detach().to(place)])
        assert len(scheduled) == 2
    (report,) = reports
    assert [kernel.calls for kernel in report.kernels] == [3, 1]


def test_what_has_no_translation_runs_in_pytorch_and_is_reported(monkeypatch):
    use_the_reference(monkeypatch)

    def function(x):
        ordered = (x.T * 2).i0()
        return ordered + 1, torch.fft.rfft(ordered).abs().exp()

    ours, reports = compiled(function)
    assert_agrees(ours, function, [normal(4, 3).detach()])
    assert fallbacks(reports) == [
        ("aten::i0", "it has no translation"),
        ("aten::_fft_r2c", "it has no translation"),
        ("aten::abs", "the language has no type torch.complex64"),
    ]
    assert f"1 x aten::i0 in PyTorch: it has no translation ({__file__}:" in str(reports[0])


def test_sizes_that_depend_on_data(monkeypatch):
    use_the_reference(monkeypatch)

    def function(x):
        return (x[x.sin() > 0] * 2).sum() + x

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours, reports = compiled(function)
        assert_agrees(ours, function, [normal(9).detach()])
    assert ("aten::mul.Tensor", "a size depends on data") in fallbacks(reports)


def test_an_option_makes_dropout_draw_what_eager_draws(monkeypatch):
    use_the_reference(monkeypatch)

    def function(x):
        return F.dropout(x * 2, 0.5) + torch.rand_like(x)

    ours, reports = compiled(function, fallback_random=True)

    def seeded(call):
        return lambda x: torch.manual_seed(1) and call(x)

    assert_agrees(seeded(ours), seeded(function), [normal(4, 8)])
    assert {reason for _, reason in fallbacks(reports)} == {"it draws random numbers"}


def test_results_lie_and_share_memory_as_in_eager(monkeypatch):
    use_the_reference(monkeypatch)

    def function(x, state):
        state.add_(1)
        y = x.T + state
        return y, y[1:], y.clone(), y.contiguous(), x[0], x.clone(), torch.zeros(2, 2), x.shape[0]

    def run(call):
        x, state = torch.arange(12.0).reshape(3, 4), torch.zeros(3)
        *results, rows = call(x, state)
        results[0] += 100
        x -= 100
        return results, [result.stride() for result in results], state, rows

    torch.testing.assert_close(run(compiled(function, dynamic=True)[0]), run(function))


def test_a_kernel_that_does_not_compile_is_left_to_pytorch(monkeypatch):
    def broken(*_):
        raise nautilus.CompilerBug("a verifier failed")

    monkeypatch.setattr(compiling, "choose", broken)
    ours, reports = compiled(lambda x: x.cos().tan())
    with pytest.warns(RuntimeWarning, match="(?s)Please report this: a verifier failed.*def tan_"):
        assert_agrees(ours, lambda x: x.cos().tan(), [normal(7).detach()])
    assert fallbacks(reports) == [
        (f"aten::{name}", "its kernel did not compile: a verifier failed") for name in ("cos", "tan")
    ]


def test_the_folder_holds_each_def_and_its_schedule_is_obeyed(tmp_path):
    def run():
        ours, _ = compiled(torch.sin, folder=tmp_path / "my kernels")
        assert_agrees(ours, torch.sin, [normal(40).detach()])

    run()
    (file,) = (tmp_path / "my kernels").iterdir()
    edited = file.read_text() + f"schedule {file.stem} {{ Sin: split(j, 8) -> a, b }}"
    file.write_text(edited)
    with pytest.raises(Exception, match=f"{file.name}:4:.*Sin has no loop j"):
        run()
    assert file.read_text() == edited


def test_tuning_goes_to_the_heaviest_kernels(monkeypatch):
    assert shares([1, 30, 0, 10], 16) == [0, 10, 0, 6]
    assert shares([1, 30], 2) == [0, 2]
    tuned = []

    def tune(kernel, *arrays, out, seconds):
        tuned.append((kernel.name.split("_")[0], [tuple(x.shape) for x in arrays], seconds))
        return nautilus.TuneResult(1e-6, True, "", 1)

    monkeypatch.setattr(nautilus.Kernel, "tune", tune)
    monkeypatch.setattr(nautilus.Kernel, "__call__", lambda *_, out: None)
    ours, reports = compiled(lambda a, b: (a.exp(), b.log()), tune=5)
    ours(torch.empty(1 << 24), torch.empty(8))
    assert tuned == [("exp", [(1 << 24,)], pytest.approx(5, abs=2))]
    assert "1 us (measured)" in str(reports[0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": {"tunes": 3}}, "no option 'tunes'\n  did you mean tune"),
        ({"options": {"tune": True}}, "tune must be a number of seconds, not True"),
        ({"options": {"report": True}}, "report must be a function"),
        ({"options": {"target": "sm_50"}}, "sm_50"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_a_wrong_option_is_named(given, message):
    torch._dynamo.reset()
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend=backend, **given)(torch.ones(2))


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_model():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)).cuda().requires_grad_(False)
    ours, x = compiled(model)[0], torch.zeros(8, 64, device="cuda")
    ours(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-4)


def test_the_norm_of_one_row_goes_into_the_def_of_each_product(place):
    def function(x, scale, a, b):
        row, kept = torch.nn.functional.layer_norm(x, [96], scale), torch.nn.functional.rms_norm(x, [96], scale)
        return row @ a.T, (row @ b.T).relu(), kept @ a.T, kept

    ours, reports = compiled(function)
    assert_agrees(ours, function, [normal(*x).detach().to(place) for x in ((1, 96), (96,), (40, 96), (24, 96))])
    defs = reports[0].source.split("def ")[1:]
    assert [" * Scale[" in text for text in defs if text.startswith("product")].count(True) == 2
