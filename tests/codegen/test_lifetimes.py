"""Workspaces, and tiles in shared memory, share memory where their lifetimes do not overlap."""

from support import check, scheduled, space_of

from nautilus.codegen.lifetimes import lifetimes
from nautilus.codegen.lower import lower
from nautilus.lang.arith.simplify import evaluate


def _sweeps(count):
    """A stencil that is applied `count` times: U0 to Un."""
    sweep = "U{1}[y, x] = (edge(U{0}[y - 1, x]) + edge(U{0}[y + 1, x]) + edge(U{0}[y, x - 1]) + U{0}[y, x]) / 4"
    lines = "\n".join(sweep.format(n, n + 1).replace("[y, x] =", "[y < H, x < W] =") for n in range(count))
    return f"def f(U0: f32[H, W]) -> U{count}: f32[H, W] {{\n{lines}\n}}"


def _module(text, **options):
    problem, space = space_of(text, local_trials=0, **options)
    return lower(problem, space.schedule(space.default))


def test_eight_sweeps_need_two_grids_of_workspace(device):
    text = scheduled(_sweeps(8), "U1, U2, U3, U4, U5, U6, U7: compute_root()", "f")
    module = _module(text, H=512, W=512)
    assert len(module.launches) == 8
    assert [evaluate(space.bytes, {}) for space in module.workspaces] == [512 * 512 * 4] * 2
    check(text, device=device, H=37, W=50)
    check(text, device=device, dynamic=("H", "W"), H=37, W=50)


def test_a_workspace_that_is_read_later_is_not_shared(device):
    text = _sweeps(5).replace("U4[y, x]) / 4", "U4[y, x]) / 4 + U1[y, x]")
    text = scheduled(text, "U1, U2, U3, U4: compute_root()", "f")
    assert len(_module(text, H=64, W=64).workspaces) == 3
    check(text, device=device, H=37, W=50)


def test_six_sweeps_in_one_kernel_need_two_tiles_of_shared_memory(device):
    directives = (
        "U6: tile(y, x, 64, 64) -> yo, xo, yi, xi; bind(yo, xo, to=block)\nU1, U2, U3, U4, U5: compute_at(U6.xo)"
    )
    text = scheduled(_sweeps(6), directives, "f")
    (launch,) = _module(text, H=512, W=512).launches
    assert 64 * 64 * 4 < launch.shared_bytes < 3.5 * 76 * 76 * 4
    check(text, device=device, H=70, W=100)


def test_what_passes_into_or_out_of_a_loop_lives_through_all_of_it():
    def uses(names):
        return frozenset(names.split())

    alive = lifetimes([uses("before"), [uses("before early"), uses("early"), uses("late after")], uses("after")])
    assert alive["before"].overlaps(alive["late"])
    assert alive["after"].overlaps(alive["early"])
    assert not alive["early"].overlaps(alive["late"])
