"""Features of real candidates, and a winner's choices in other spaces."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import nautilus
from nautilus.api.arguments import Arguments
from nautilus.tuners.cost.forest import Forest
from nautilus.tuners.measure.compile_pool import BuildPool, ScheduleCompiler, pooled_space
from nautilus.tuners.records import choose
from nautilus.tuners.records.format import Record, write_record
from nautilus.tuners.records.lookup import key_of
from nautilus.tuners.records.transfer import similar_candidates
from nautilus.tuners.search.feature_space import Analyzer, FeatureSpace

EXAMPLES = Path(__file__).parents[2] / "examples"
WINNER = {"C.rows": 256, "C.columns": 128, "C.chunk": 64, "C.depth": 4, "C.group": 2, "C.staged": 0}
SQUARE = dict.fromkeys("MNK", 2048)

pytestmark = pytest.mark.usefixtures("empty_records")


def analyzer_of(kernel, **given):
    problem = kernel._variants.bind_call(Arguments(given)).problem
    return Analyzer(problem, kernel._variants.written(problem), {})


def features(text, **given):
    space = FeatureSpace(analyzer_of(nautilus.parse(text, device="cpu", target="sm_90a"), **given))
    return space.features(space.default)


def load(file, kernel=None, target="sm_90a"):
    return nautilus.load(EXAMPLES / file, kernel, device="cpu", target=target)


def test_features_tell_a_good_copy_from_a_poor_one():
    text = "def f(X: f32[N, N]) -> Y: f32[N, N] { Y[i, j] = X[i, j] } schedule f { Y: %s; as_written() }"
    good = features(text % "split(j, 4) -> jo, ji; vectorize(ji); bind(i, to=block); bind(jo, to=thread)", N=1024)
    poor = features(text % "split(i, 48) -> io, ii; bind(j, io, to=block); bind(ii, to=thread)", N=960)
    names = "read_coalescing", "read_vector_bytes", "active_lanes", "threads", "blocks", "grid_axes"
    assert [good[name] for name in names] == [1, 16, 1, 256, 1024, 1]
    assert [poor[name] for name in names] == [1 / 8, 4, 48 / 64, 48, 960 * 20, 2]
    assert (good["memory_bytes"], good["l2_hit_rate"]) == (2 * 4 * 1024**2, 0.5)  # the writes are hits


def test_features_of_a_product_are_the_same_from_any_process():
    analyzer = analyzer_of(load("matmul.nau"), T="bf16", **SQUARE)
    pool, here = BuildPool(partial(ScheduleCompiler, analyzer), 1), FeatureSpace(analyzer)
    candidate = here.candidate("wgmma", WINNER)
    too_large = here.candidate("wgmma", {**WINNER, "C.chunk": 256})
    try:
        remote, refused = (pool.call_soon(ScheduleCompiler.analyze, c).result() for c in (candidate, too_large))
        pooled = pooled_space(analyzer, pool)
        assert not pooled.prepare([too_large, candidate], lambda: True)
        assert pooled.prepare([too_large, candidate])
    finally:
        pool.close()
    assert remote.features == pooled.features(candidate) == here.features(candidate)
    assert "shared memory" in refused.violation.message
    names = "tensor_operations", "tile_outputs", "tile_terms", "iterations", "pipeline_depth", "hole:C.rows"
    assert [remote.features[name] for name in names] == [2 * 2048**3, 256 * 128, 64, 2048 / 64, 4, 256]


@pytest.fixture
def winner():
    analyzer = analyzer_of(load("matmul.nau"), T="bf16", **SQUARE)
    write_record(record := Record(key_of(analyzer.problem, analyzer.partial, {}), "", "wgmma", WINNER, 3e-5, True))
    return record


def starts(kernel, **given):
    analyzer = analyzer_of(kernel, **given)
    found = similar_candidates(key_of(analyzer.problem, analyzer.partial, {}), FeatureSpace(analyzer))
    return [(c.sketch, {name.rpartition(".")[2]: value for name, value in c.values}) for c in found]


def test_a_call_at_a_new_size_takes_the_nearest_winners_choices(winner):
    schedule = load("matmul.nau").given(T="bf16", M=4096, N=4096, K=4096).schedule()
    assert "split(i, 256)" in schedule
    assert "group(io, 2)" in schedule


@pytest.mark.parametrize("guides_calls", [True, False])
def test_pretrained_trees_guide_a_call_only_if_they_have_earned_it(monkeypatch, guides_calls):
    def schedule():
        return load("rows.nau", "transpose").given(M=4096, N=4096, T="f32").schedule()

    usual = int(re.search(r"threads\((\d+)\)", schedule())[1])
    nodes = [0], [0, 0, 0], [usual - 0.5, -1.0, 0.0], [1, 1, 2]  # one tree, which likes fewer threads
    monkeypatch.setattr(choose, "pretrained", lambda target: Forest(["threads"], *map(np.array, nodes), guides_calls))
    assert f"threads({usual // 2 if guides_calls else usual})" in schedule()


def test_a_search_starts_from_a_similar_kernel_but_not_from_an_unlike_one_or_an_estimate(winner):
    ((sketch, values),) = starts(load("linear.nau", "linear_gelu"), **SQUARE)
    assert (sketch, values["rows"], values["group"]) == ("wgmma", 256, 2)
    assert starts(load("rows.nau", "transpose"), M=512, N=512, T="f32") == []
    write_record(replace(winner, measured=False))
    assert starts(load("matmul.nau"), T="f16", **SQUARE) == []


def test_on_a_gpu_with_less_shared_memory_the_choices_are_repaired(winner):
    ((sketch, values),) = starts(load("matmul.nau", target="sm_86"), T="bf16", **SQUARE)
    assert (sketch, values["group"]) == ("mma", 2)
    assert (values["rows"] + values["columns"]) * values["chunk"] * values["depth"] * 2 <= 99 << 10
