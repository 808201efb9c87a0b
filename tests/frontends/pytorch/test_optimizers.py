"""The step of an optimizer runs in kernels alone, in place, and on a GPU in a few launches."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

from frontends.pytorch.support import compiled, fallbacks, normal, use_the_reference  # noqa: E402

from nautilus.frontends.compile.execution import LinkedRun  # noqa: E402
from nautilus.frontends.pytorch.compiling import CompiledGraph  # noqa: E402

STEPS = {
    "sgd": lambda ps, **how: torch.optim.SGD(ps, 0.1, momentum=0.9, weight_decay=0.1, nesterov=True, **how).step,
    "adam": lambda ps, **how: torch.optim.Adam(ps, 0.1, amsgrad=True, weight_decay=0.1, **how).step,
    "adamw": lambda ps, **how: torch.optim.AdamW(ps, 0.1, **how).step,
    "tensor_rate": lambda ps, foreach: (
        torch.optim.AdamW(ps, torch.tensor(0.1, device=ps[0].device), foreach=foreach, capturable=ps[0].is_cuda).step
    ),
    "clipping": lambda ps, **how: lambda: torch.nn.utils.clip_grad_norm_(ps, 1.0, **how),
}


def follow_eager(make_step, shapes, place, monkeypatch, turns=2):
    """Takes some steps beside eager PyTorch. Gives the reports, and the last graph that ran."""
    graphs, call = [], CompiledGraph.__call__

    def noting(graph, arguments):
        passed = {id(x) for x in arguments}
        results = call(graph, arguments)
        graphs.append((graph, [x for x in results if x is not None and x.ndim and id(x) not in passed]))
        return results

    monkeypatch.setattr(CompiledGraph, "__call__", noting)
    mine = [torch.nn.Parameter(normal(*shape).to(place)) for shape in shapes]
    theirs = [torch.nn.Parameter(x.detach().clone()) for x in mine]
    (ours, reports), eager = compiled(make_step(mine)), make_step(theirs)
    for _ in range(turns):
        for x, y in zip(mine, theirs, strict=True):
            x.grad = normal(*x.shape).detach().to(place)
            y.grad = x.grad.clone()
        found, expected = ((step(), xs, [x.grad for x in xs]) for step, xs in ((ours, mine), (eager, theirs)))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    graph, new_tensors = graphs[-1]
    assert not fallbacks(reports) and not new_tensors
    return reports, graph


@pytest.mark.parametrize(
    ("name", "foreach"), [*((x, True) for x in STEPS if x != "tensor_rate"), ("tensor_rate", False)]
)
def test_a_step_is_eagers_and_in_place(name, foreach, place, monkeypatch):
    if place == "cpu":
        use_the_reference(monkeypatch)
    follow_eager(partial(STEPS[name], foreach=foreach), [(6, 4), (5,)], place, monkeypatch)


def test_tensors_that_share_only_a_number_have_defs_of_their_own(monkeypatch):
    use_the_reference(monkeypatch)
    step, reports = compiled(lambda xs, scale: torch._foreach_mul_(xs, scale.sqrt()))
    tensors = [torch.ones(n) for n in (8, 8, 12, 8, 12)]
    step(tensors, torch.tensor(9.0))
    assert all((x == 3).all() for x in tensors) and reports[0].source.count("def ") == 3


def test_operators_on_lists_are_eagers(monkeypatch):
    def function(a, b):
        sums = torch._foreach_addcdiv(torch._foreach_add(a, b, alpha=2), a, torch._foreach_exp(b), [0.5, 3])
        bounded = torch._foreach_minimum(torch._foreach_maximum(sums, -0.5), b)
        return torch._foreach_pow(2.0, bounded), torch._foreach_norm(a, float("inf")), torch._foreach_lerp(a, b, 0.7)

    use_the_reference(monkeypatch)
    ours, reports = compiled(function)
    lists = [[normal(3, 4).detach(), normal(5, dtype=torch.float64).detach()] for _ in range(2)]
    torch.testing.assert_close(ours(*lists), function(*lists))
    assert not fallbacks(reports)


@pytest.mark.gpu
@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_over_many_tensors_is_a_few_launches(name, foreach, monkeypatch):
    shapes = [(768, 1024), (768,), (33, 7), (64, 16, 3, 3)] * 8
    _, graph = follow_eager(partial(STEPS[name], foreach=foreach), shapes, "cuda", monkeypatch, turns=3)
    runs = graph._runner.execution().steps
    assert all(isinstance(run, LinkedRun) for run in runs)
    assert sum(len(run.launches.module.launches) for run in runs) <= 16
