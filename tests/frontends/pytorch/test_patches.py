"""Writes at indices and into slices give eager's results, and in an argument they touch only their own elements."""

import re

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from frontends.pytorch.support import assert_agrees, compiled, fallbacks, normal, use_the_reference  # noqa: E402


def copied(cache, new, at):
    cache.index_copy_(1, at, new)


def counted_from_the_end(cache, new, at):
    cache[:, at - cache.shape[1]] = new * 2


def two_axes_apart(cache, new, at):
    cache[at % 2, :, at % 4] = new[0, :, :1]


def flattened(cache, new, at):
    cache.view(-1, 4)[at + 7] = new[1]


def layers(cache, new, at):
    cache[0].index_copy_(0, at, new[0])
    cache[1, 1:][at] = new[1]
    return cache.sum(1)


def sliced(cache, new, at):
    cache[:, 2:5] = new
    cache[1, :, 3] += 1


def scattered(cache, new, at):
    cache.scatter_(1, at[None, :, None].expand_as(new), new)


def transposed(cache, new, at):
    cache.mT[..., at] = new.mT
    return cache @ new.mT


def then_changed_whole(cache, new, at):
    cache[:, at] = new
    cache.mul_(2)


def then_read_by_pytorch(cache, new, at):
    cache[:, at] = new
    return cache.mT.i0()


def old_needed_later(cache, new, at):
    old = cache.clone()
    cache[:, at] = new
    return (cache @ new.mT).sum(-1, keepdim=True) * old


def both_returned(cache, new, at):
    cache[:, at] = new
    first = cache.clone()
    cache[:, at] = -new
    return first, cache.clone()


def other_slice(cache, new, at):
    cache[0] = cache.index_copy(1, at, new)[0]


IN_PLACE = (copied, counted_from_the_end, two_axes_apart, flattened, layers, sliced, scattered, transposed)
IN_PLACE += (then_changed_whole, then_read_by_pytorch)


def check(function, cache, dynamic=False):
    ours, reports = compiled(function, dynamic)
    wanted, place = cache.clone(), cache.device
    for at in ([5, 0, 3], [1, 2, 4]):
        others = normal(2, 3, 4).detach().to(place), torch.tensor(at, device=place)
        found, expected = ours(cache, *others), function(wanted, *others)
        torch.testing.assert_close((found, cache), (expected, wanted))
    assert len(fallbacks(reports)) == (function is then_read_by_pytorch)
    return reports[0].source


@pytest.mark.parametrize("function", [*IN_PLACE, old_needed_later, both_returned, other_slice])
def test_an_argument_changes_as_in_eager(function, monkeypatch):
    use_the_reference(monkeypatch)
    source = check(function, normal(2, 7, 4).detach())
    written = re.findall(r"-> \(?\w+: f32\[2, 7, 4\]", source)
    assert "'[" in source and (not written or function not in IN_PLACE)


@pytest.mark.parametrize(("function", "dynamic"), [(copied, True), (old_needed_later, False)])
def test_kernels_patch_an_argument_with_gaps(function, dynamic, place):
    whole = normal(2, 9, 4).detach().to(place)
    rest = whole[:, 7:].clone()
    check(function, whole[:, :7], dynamic)
    assert torch.equal(whole[:, 7:], rest)


def test_a_step_of_decoding_copies_no_cache(place):
    def step(q, k, v, keys, values, length):
        at, seen = length + torch.arange(1, device=place), torch.arange(8, device=place) <= length
        length.add_(1)
        shared = (x.index_copy_(2, at, new).repeat_interleave(2, 1) for x, new in ((keys, k), (values, v)))
        return F.scaled_dot_product_attention(q, *shared, attn_mask=seen[None])

    ours, reports = compiled(step)
    mine = [*(normal(2, 2, 8, 8).detach().to(place) for _ in range(2)), torch.tensor(6, device=place)]
    theirs = [x.clone() for x in mine]
    for _ in range(2):
        new = [normal(2, heads, 1, 8).detach().to(place) for heads in (4, 2, 2)]
        torch.testing.assert_close((ours(*new, *mine), mine), (step(*new, *theirs), theirs))
    results = re.findall(r"-> (.*) \{", reports[0].source)
    assert [x for x in results if ":" in x] == ["Attended: f32[2, 4, 8]"] and "".join(results).count("'") == 3
    assert sum(len(kernel.functions) for kernel in reports[0].kernels) <= 4  # so no update goes through a workspace
    if place == "cpu":
        with pytest.raises(Exception, match="index_copy: an index is out of range for an axis of 8"):
            ours(*new, *mine)


def test_the_last_of_several_values_wins_under_determinism(monkeypatch):
    use_the_reference(monkeypatch)
    ours, reports = compiled(copied)
    cache, new = torch.zeros(2, 7, 4), normal(2, 3, 4).detach()
    torch.use_deterministic_algorithms(True)
    try:
        ours(cache, new, torch.tensor([4, 1, 4]))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(cache[:, 4], new[:, 2]) and "max(" in reports[0].source and not fallbacks(reports)


def test_writes_that_make_a_new_tensor_and_their_gradients(monkeypatch):
    def function(x, new, at):
        lines = torch.stack([at, at.flip(0)])[..., None].expand_as(new)
        return (
            x.index_copy(1, at, new),
            x.index_copy(1, at[:1], new[:, :1]),
            x.index_put((at[:2, None] % 2, at), new),
            x.scatter(1, lines, new),
            x.scatter(1, lines, 2.0),
        )

    use_the_reference(monkeypatch)
    ours, reports = compiled(function)
    assert_agrees(ours, function, [normal(2, 7, 4), normal(2, 3, 4), torch.tensor([5, 0, 3])])
    assert fallbacks(reports) == []
