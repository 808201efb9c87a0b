"""Random directives for a recurrence: a way to run it, and changes to its loops, many of which break its order."""

from fuzz.schedules import FACTORS


def draw_way(rng, recurrence):
    """A directive that says how the steps run. It is mostly one that suits the program."""
    stages = {statement.name: statement for statement in recurrence.statements}
    state = stages[rng.choice([name for name in stages if name in ("S", "U", "Back") or name[1:].isdigit()])]
    readers = [name for name in recurrence.outputs if name != state.name and rng.random() < 0.6]
    others = [index for index in state.indices if index not in "tb"] or ["b"]
    ways = [
        f"{state.name}: step({', '.join([str(rng.choice((1, 1, 2, 3, 4, 8))), *readers])})",
        f"{state.name}: step({', '.join(['1', *readers])}, barrier={rng.choice(('grid', 'cluster'))})",
        f"{state.name}: checkpoint({', '.join([str(rng.choice((2, 3, 8, 16))), *readers])})",
        f"{state.name}: latch(t{rng.choice(('', ', order=down'))})",
        f"{state.name}: carry()",
        f"{rng.choice(recurrence.outputs)}: carry({state.name})",
        f"{state.name}: parallel_scan({rng.choice((2, 3, 4, 7, 16, 32, 64))})",
    ]
    if "i" in others or "u" in others:
        across = ", ".join(rng.sample(["t", *others], 2) if rng.random() < 0.5 else ["t", others[0]])
        ways += [f"{state.name}: skew({', '.join([across, str(rng.choice((1, 2, 4, 4, 5, 8))), *readers])})"] * 2
    if "e" in others:
        ways += [f"Y: chunk({rng.choice((2, 5, 16, 16, 32, 64))})"] * 6
    if "Sum" in stages and "t" not in stages["Sum"].indices:
        ways += [f"Sum: running(t{rng.choice(('', '', ', order=up', ', order=down'))})"] * 2
    return rng.choice(ways)


def draw_loops(rng, recurrence):
    """Directives on the loops or the place of any stage."""
    stage, reader = rng.choice(recurrence.statements), rng.choice(recurrence.statements)
    if not stage.indices or not reader.indices:
        return f"{stage.name}: compute_root()"
    index, site = rng.choice(stage.indices), f"{reader.name}.{rng.choice(reader.indices)}"
    split = f"split({index}, {rng.choice(FACTORS)}) -> outer, inner"
    directives = (
        split,
        f"{split}; bind(outer, to=block)",
        f"{split}; bind(outer, to=block); bind(inner, to=thread)",
        f"{split}; reorder(inner, outer)",
        f"split({index}, 4) -> outer, inner; {rng.choice(('unroll', 'vectorize'))}(inner)",
        f"bind({index}, to={rng.choice(('block', 'thread', 'warp', 'launch'))})",
        f"reorder({', '.join(rng.sample(stage.indices, len(stage.indices)))})",
        f"fuse({index}, {rng.choice(stage.indices)}) -> both",
        f"reverse({index})",
        f"threads({rng.choice((32, 64, 256))})",
        f"compute_at({site})",
        "inline()",
        "compute_root()",
    )
    if rng.random() < 0.15:
        space = rng.choice(("shared", "shared, depth=2", "register"))
        return f"{rng.choice(list(recurrence.inputs))}: cache({space}, at={site})"
    return f"{stage.name}: {rng.choice(directives)}"


def draw_stencil(rng):
    """Time steps of a stencil under any guards, with a window that slides through them; and its sizes."""

    def neighbour():
        guard, back = rng.choice(("pad", "edge", "mirror", "wrap")), rng.choice((1, 1, 2))
        read = f"U[t - {back}, y + {rng.randint(-2, 2)}, x + {rng.randint(-2, 2)}]"
        return f"pad({read}, 0.5)" if guard == "pad" else f"{guard}({read})"

    step = f"({' + '.join(neighbour() for _ in range(rng.randint(2, 4)))} + edge(U[t - 1, y - 1, x + 1])) / 4"
    step += rng.choice(("", " + edge(X[y + 1, x])", " if 0 < y < H - 1 and x > 1 else U[t - 1, y, x]"))
    steps, together = rng.randint(7, 10), rng.randint(2, 3)
    window = f"{rng.choice('yyx')}, {rng.choice((24, 37))}, {rng.choice((32, 64, 100))}"
    text = f"""def f(X: f32[H, W]) -> Y: f32[H, W] {{
      U[t < {steps}, y < H, x < W] = X[y, x] * t if t < 2 else {step}
      Y[y, x] = U[{steps - 1}, y, x] }}
    schedule f {{ U: step({together}); slide({window}) }}"""
    return text, {"H": rng.randint(33, 50), "W": rng.randint(33, 70)}
