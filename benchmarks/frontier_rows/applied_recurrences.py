"""Recurrences from other fields. They have no peer, and are reported against their floors."""

# ruff: noqa: RUF001

from typing import Any

import torch
import torch.nn.functional as F

from frontier_rows.case import Case, Row

_FILE = "applied_recurrences.nau"
_LARGEST_POLE = 0.9
_RINGING = 512  # samples, after which such a pole has died away even in f64
_NEAR_TIE = 1e-5  # paths whose scores are closer than this may be ranked either way in f32


def biquad(channels: int, length: int) -> Case:
    def plain(x: Any, forward: Any, back: Any) -> Any:
        """Applies the transfer function to the spectrum."""
        size = length + _RINGING
        spectrum, zeros, poles = (torch.fft.rfft(each, size) for each in (x, forward, F.pad(back, (1, 0), value=1)))
        return torch.fft.irfft(spectrum * zeros / poles, size)[:, :length]

    radius, angle = _LARGEST_POLE * torch.rand(channels), torch.pi * torch.rand(channels)
    back = torch.stack([-2 * radius * angle.cos(), radius**2], 1)
    return Case(_FILE, "biquad", [torch.randn(channels, length), torch.randn(channels, 3), back], plain, {})


def viterbi(b: int, t: int, s: int) -> Case:
    def plain(first: Any, move: Any, emit: Any) -> Any:
        score, pointers = first + emit[:, 0], []
        for emitted in emit[:, 1:].unbind(1):
            best, pointer = (score[:, :, None] + move).max(1)
            score = best + emitted
            pointers.append(pointer)
        path = [score.argmax(1, keepdim=True)]
        for pointer in reversed(pointers):
            path.append(pointer.gather(1, path[-1]))
        return torch.cat(path[::-1], 1)

    def scores(found: Any) -> list[Any]:
        """A path is judged by its score, since several may be best."""
        path = found[0].clamp(0, s - 1)
        moved, emitted = move.double()[path[:, :-1], path[:, 1:]], emit.gather(2, path[..., None]).double()
        return [first[path[:, 0]] + moved.sum(1) + emitted.sum((1, 2))]

    first, move, emit = (torch.randn(shape).log_softmax(-1) for shape in ((s,), (s, s), (b, t, s)))
    return Case(_FILE, "viterbi", [first, move, emit], plain, {}, tolerance=_NEAR_TIE, compared=scores)


def smith_waterman(b: int, m: int, n: int) -> Case:
    match, mismatch, opening, extension = 2, -3, 5, 2

    def plain(x: Any, y: Any) -> Any:
        """Fills the table a row at a time. The best gap along a row is a running maximum."""
        best = down = top = torch.zeros(b, n, dtype=torch.int32, device=x.device)
        slope = extension * torch.arange(n, dtype=torch.int32, device=x.device)
        for letter in x.T:
            down = torch.maximum(down - extension, best - opening)
            paired = F.pad(best[:, :-1], (1, 0)) + torch.where(letter[:, None] == y, match, mismatch).int()
            best = paired.maximum(down).clamp(min=0)
            right = (best + slope).cummax(1).values - slope - opening
            best = best.maximum(F.pad(right[:, :-1], (1, 0)))
            top = top.maximum(best)
        return top.amax(1)

    x = torch.randint(4, (b, m), dtype=torch.uint8)
    places = (torch.rand(b, n) < 0.1).cumsum(1) - (torch.rand(b, n) < 0.1).cumsum(1) + torch.arange(n)
    y = x.gather(1, places % m)  # with letters left out and repeated, so that the best alignments have gaps
    given = {"match": match, "mismatch": mismatch, "open": opening, "extend": extension}
    return Case(_FILE, "smith_waterman", [x, y], plain, {}, given, tolerance=0)


def advantages(b: int, t: int, episode: int) -> Case:
    gamma, trace = 0.99, 0.95

    def plain(reward: Any, value: Any, done: Any) -> Any:
        """Doubles the number of steps that each element has summed, until it has all."""
        discount = gamma * (~done).to(reward.dtype)
        total, factor, reach = reward + discount * value[:, 1:] - value[:, :-1], trace * discount, 1
        while reach < t:
            total = total + factor * F.pad(total[:, reach:], (0, reach))
            factor, reach = factor * F.pad(factor[:, reach:], (0, reach)), 2 * reach
        return total

    arguments = [torch.randn(b, t), torch.randn(b, t + 1), torch.rand(b, t) < 1 / episode]
    return Case(_FILE, "advantages", arguments, plain, {}, {"gamma": gamma, "trace": trace})


def wave(h: int, w: int, steps: int) -> Case:
    def plain(start: Any, courant: Any) -> Any:
        before = now = start
        for _ in range(steps):
            around = now.roll(1, 0) + now.roll(-1, 0) + now.roll(1, 1) + now.roll(-1, 1)
            before, now = now, 2 * now - before + courant * (around - 4 * now)
        return now

    return Case(_FILE, "wave", [torch.randn(h, w), 0.1 + 0.3 * torch.rand(h, w)], plain, {}, {"steps": steps})


def iir_blur(h: int, w: int) -> Case:
    alpha = 0.1

    def plain(image: Any) -> Any:
        """Smooths down the columns four times, and turns the image over in between."""
        for is_last_of_axis in (False, True, False, True):
            rows = [image[0]]
            for row in image[1:]:
                rows.append(rows[-1].lerp(row, alpha))
            image = torch.stack(rows[::-1], int(is_last_of_axis))
        return image

    return Case(_FILE, "iir_blur", [torch.rand(h, w)], plain, {}, {"alpha": alpha})


ROWS = (
    Row("biquad", "512 channels of 2¹⁷ samples", biquad, (512, 2**17), (3, 37), shows_floor=True),
    Row("viterbi", "1,024 × 512 steps × 64 states", viterbi, (1024, 512, 64), (3, 9, 5), shows_floor=True),
    Row("smith_waterman", "16,384 pairs of 256", smith_waterman, (16384, 256, 256), (6, 20, 23), shows_floor=True),
    Row("advantages", "32 × 2²⁰ steps", advantages, (32, 2**20, 1000), (2, 37, 10), shows_floor=True),
    Row("wave", "4,096², 100 steps", wave, (4096, 4096, 100), (7, 10, 5), shows_floor=True),
    Row("iir_blur", "4,096²", iir_blur, (4096, 4096), (7, 10), shows_floor=True),
)
