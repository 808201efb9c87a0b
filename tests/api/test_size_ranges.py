"""One dynamic kernel for one row and for thousands: ranges in `when`, classes of size, and tuning at several sizes."""

import itertools
import random
import re

import numpy as np
import pytest
from support import MATMUL, assert_close, inputs_of, scheduled

import nautilus
from nautilus.api import compiling
from nautilus.api.variants import forget_schedules
from nautilus.lang.arith.simplify import evaluate
from nautilus.schedule.size_sets import SizeRange, SizeSet
from nautilus.tuners.records.format import Record, write_record
from nautilus.tuners.records.lookup import key_of

SUM = "def f(X: f32[M, N]) -> Y: f32[M] { Y[i] = sum(X[i, j] for j) }"


def block(rows, when=""):
    conditions = f"when({when})" if when else ""
    return f"\nschedule f {{ {conditions} Y: split(i, {rows}) -> io, ii; bind(io, to=block) }}"


def variant_of(kernel, **sizes):
    return kernel._variants.variant(kernel.given(**sizes)._bound(out=None).alone)


def rows_of(kernel, **sizes):
    """The rows of a block, as the launch picks them."""
    module = variant_of(kernel, **sizes).module
    (blocks,) = (count for launch in module.launches if (count := evaluate(launch.blocks, sizes)))
    return -(-sizes["M"] // blocks)


def record(kernel, rows, seconds=1e-6, **sizes):
    """Records a winner with so many rows a block, as a search at these sizes would."""
    bound = kernel.given(**sizes)._bound(out=None)
    text = nautilus.parse(SUM + block(rows), dynamic=bound.general.algorithm.dynamic).given(**sizes).schedule()
    key = key_of(bound.problem, kernel._variants.written(bound.problem), bound.sizes)
    write_record(Record(key, re.sub(r"when\(.*", "", text.split("\n\n")[0]), "plain", {}, seconds, True))
    forget_schedules()


def test_sets_of_sizes_agree_with_sets_of_points():
    rng, points = random.Random(0), [{"M": m, "N": n} for m, n in itertools.product(range(14), repeat=2)]

    def drawn():
        ranges = {name: SizeRange.of(rng.randrange(7), rng.randrange(4, 14), rng.choice([1, 1, 2, 3])) for name in "MN"}
        return SizeSet.of(ranges)

    def members(*sets):
        return {at for at, point in enumerate(points) if any(sizes.holds(point) for sizes in sets)}

    for a, b in ((drawn(), drawn()) for _ in range(60)):
        assert members(a & b) == members(a) & members(b) and a.meets(b) == bool(members(a & b))
        assert members(a) - members(b) <= members(*a.without([b])) <= members(a)
        if members(a) and members(b):
            assert a.is_within(b) == (members(a) <= members(b)) and members(a, b) <= members(SizeSet.around([a, b]))
            assert all(evaluate(a.condition, point) == a.holds(point) for point in points[::5])
        if all(own.unit == 1 for _, own in b.ranges):
            assert members(*a.without([b])) == members(a) - members(b)


RANGED = SUM + block(8, "M <= 64") + block(2, "M <= 16") + block(16, "64 < M < 500, M % 32 == 0") + block(32)
PICKS = {16: 2, 24: 8, 64: 8, 96: 16, 126: 32, 512: 32}


def test_one_module_has_each_range_and_the_launch_picks(device):
    kernel, sources = nautilus.parse(RANGED, device=device, dynamic=["M"]), set()
    assert {size: rows_of(kernel, M=size, N=8) for size in PICKS} == PICKS
    for size in (0, 1, 17, 96, 97):
        x = np.arange(size * 8, dtype=np.float32).reshape(size, 8)
        assert (kernel(x) == x.sum(1)).all()
        sources.add(kernel.source(x))
    assert len(sources) == 1
    pasted = nautilus.parse(SUM + kernel.given(N=8).schedule(), device=device, dynamic=["M"])
    assert {pasted.given(N=8).source()} == sources


def test_ranges_also_pick_for_fixed_sizes():
    assert {size: rows_of(nautilus.parse(RANGED), M=size, N=8) for size in PICKS} == PICKS
    assert rows_of(nautilus.parse(SUM + block(2, "N=8, M * N <= 512") + block(32)), M=64, N=8) == 2


@pytest.mark.parametrize(
    ("text", "message", "at"),
    [
        (block(2, "M <= 16") + block(4, "8 < M <= 64"), "two schedules for this call", "f {"),
        (block(2, "M * N <= 16"), "a launch cannot choose by this condition", "M * N"),
        (block(2, "M != 3"), "a launch cannot choose by this condition", "M != 3"),
        (block(2, "m <= 16"), "cannot compare m", "m <= 16"),
        (block(2, "16"), "a condition belongs here", "16"),
        (block(2, "M <= 1.5"), "takes whole numbers", "1.5"),
    ],
)
def test_a_wrong_range_is_located(text, message, at):
    with pytest.raises(nautilus.NautilusError, match=message) as found:
        nautilus.parse(SUM + text, dynamic=["M", "N"]).schedule()
    assert found.value.span.line_text[found.value.span.column - 1 :].startswith(at)


def test_each_class_compiles_when_it_is_first_met_and_has_its_own_tiles(monkeypatch):
    made, choose = [], compiling.choose
    monkeypatch.setattr(compiling, "choose", lambda *arguments: made.append(1) or choose(*arguments))
    kernel = nautilus.parse(MATMUL, target="sm_90a", dynamic=["M"]).given(T="bf16", N=4096, K=4096)
    counts = [kernel.given(M=size).source() and len(made) for size in (1, 1, 2, 16, 5000, 10000)]
    assert counts == [1, 1, 2, 2, 3, 3]
    few, many = variant_of(kernel, M=4), variant_of(kernel, M=10000)
    assert "when(2 <= M, M <= 16)" in few.text and "when(1025 <= M)" in many.text
    assert 2 * few.estimated_seconds({"M": 4}) < many.estimated_seconds({"M": 1025})


def test_without_a_value_all_classes_are_in_one_module():
    kernel = nautilus.parse(SUM, dynamic=["M"]).given(N=8)
    whole = kernel.schedule()
    assert kernel.given(M=40).schedule() in whole and "when(M == 1)" in whole
    assert nautilus.parse(SUM + whole, dynamic=["M"]).given(N=8).source() == kernel.source()
    launches = variant_of(kernel).module.launches
    for size in (1, 2, 16, 17, 64, 65, 256, 257, 1024, 1025, 2**31 - 1):
        assert sum(evaluate(launch.blocks, {"M": size}) > 0 for launch in launches) == 1


def test_ranges_of_another_size_are_in_the_module_of_each_class():
    kernel = nautilus.parse(SUM + block(2, "N <= 64") + block(8), dynamic=["M", "N"])
    narrow, wide = (variant_of(kernel, M=40, N=size) for size in (64, 68))
    assert narrow.module is wide.module and narrow.text.count("when(17 <= M, M <= 64") == narrow.text.count("schedule")
    for size, blocks in ((64, 20), (68, 5)):
        grids = (evaluate(launch.blocks, {"M": 40, "N": size}) for launch in wide.module.launches)
        assert next(filter(None, grids)) == blocks


def test_each_tuned_size_serves_those_nearest_to_it(empty_cache, device):
    kernel = nautilus.parse(SUM, device=device, dynamic=["M"])
    for size, rows in ((8, 2), (2048, 16), (32768, 64)):
        record(kernel, rows, M=size, N=8)
    picks = {4: 2, 16: 2, 1280: 16, 8192: 16, 8256: 64, 2**20: 64}
    assert {size: rows_of(kernel, M=size, N=8) for size in picks} == picks
    assert len({kernel.given(M=size, N=8).source() for size in picks}) == 1
    for size in (7, 8, 2048, 2049):
        x = np.arange(size * 8, dtype=np.float32).reshape(size, 8)
        assert (kernel(x) == x.sum(1)).all()
    whole, ragged = (kernel.given(M=size, N=8).emit("kernel") for size in (2048, 2049))
    assert not re.search(r"\bM\b", whole.partition("{")[2]) and "< M" in ragged


def test_a_record_for_one_row_does_not_shape_the_tiles_for_many(empty_cache):
    kernel = nautilus.parse(MATMUL, target="sm_90a", dynamic=["M"]).given(T="bf16", N=256, K=256)
    untuned, bound = kernel.given(M=10000).schedule(), kernel.given(M=1)._bound(out=None)
    key = key_of(bound.problem, kernel._variants.written(bound.problem), {"M": 1})
    write_record(Record(key, "", "none of today's sketches", {}, 1e-6, True))
    forget_schedules()
    assert kernel.given(M=10000).schedule() == untuned


def test_a_winner_for_fixed_sizes_keeps_those_that_it_needs(empty_cache):
    text = "def f(X: f32[M, N]) -> Y: f32[M, N] { Y[i, j] = X[i, j] / sum(X[i, k] for k) }"
    fixed = nautilus.parse(text).given(M=4096, N=512)
    winner, problem = fixed.schedule(), fixed._bound(out=None).problem
    write_record(Record(key_of(problem, fixed._variants.written(problem), {}), winner, "plain", {}, 1e-6, True))
    kernel = nautilus.parse(text, dynamic=["M", "N"])
    near = variant_of(kernel, M=2048, N=512)
    assert near.choice.text == winner and near.sizes["N"] == SizeRange(512, 512) and 8192 in near.sizes["M"]


PIPELINED = (
    "C: tile(i, j, 16, 16) -> io, jo, ii, ji; split(k, 8) -> ko, ki; bind(io, jo, to=block)\n"
    "reorder(io, jo, ko, ki, ii, ji)\nA, B: cache(shared, at=C.ko, depth=3, via=async)"
)


@pytest.mark.parametrize("least", [0, 8])
def test_whole_tiles_are_safe_at_the_least_sizes(least, device):
    text = scheduled(MATMUL, f"when(16 <= M, M % 16 == 0, {least} <= K, K % 8 == 0)\n{PIPELINED}")
    kernel = nautilus.parse(text + scheduled("", PIPELINED), device=device, dynamic=["M", "K"])
    for rows, terms in ((16, 0), (16, 8), (32, 16), (32, 40), (17, 8)):
        arrays = inputs_of(MATMUL, T="f32", M=rows, N=16, K=terms)
        assert_close(kernel(*arrays), kernel.reference(*arrays))
