"""Random partial schedules."""

from dataclasses import replace

from support import problem_of, scheduled

from nautilus.errors import ScheduleError
from nautilus.lang.syntax.parser import parse
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.select import select

FACTORS = (1, 2, 2, 3, 4, 4, 5, 7, 8, 8, 16, 16, 32, 48, 64)


class RandomSchedule:
    """Proposes directives for one stage after another, consumers first, and keeps those that the planner takes."""

    def __init__(self, rng, algorithm, given, target, dynamic):
        self.rng, self.problem = rng, problem_of(algorithm, None, target, dynamic, **given)[0]
        self.lines, self.names = [], (f"l{number}" for number in range(1000))
        self.block = self._block("")
        self.plan = apply_schedule(self.problem, select([self.block], self.problem))

    def _block(self, line):
        return parse(scheduled("def f(X: f32[]) -> Y: f32[] { Y[] = X[] }", line, "f")).schedules[0]

    def _try(self, line):
        try:
            block = replace(self.block, directives=(*self.block.directives, *self._block(line).directives))
            self.plan, self.block = apply_schedule(self.problem, select([block], self.problem)), block
            self.lines.append(line)
        except ScheduleError:
            self.refused = line

    def draw(self, first=()):
        rng, self.refused = self.rng, None
        for line in first:
            self._try(line)
        if zeal := rng.choice((0, 1, 2, 4, 8)):
            self._rewrites()
            for arrangement, chance in ((self._launch_loop, 0.2), (self._accumulated, 0.7), (self._company, 0.5)):
                if rng.random() < chance:
                    arrangement()
            for name in reversed(self._named_members()):
                self._one_stage(name, zeal)
        for _ in range(rng.randint(0, zeal)):
            self._try(self._cache())
        lines = [*self.lines, *[self.refused] * (self.refused is not None and rng.random() < 0.05)]
        if rng.random() < 0.1:
            lines = [line.replace(", 4)", ", ?)").replace(", 8)", ", ?n{2, 8, 12})") for line in lines]
        return (*lines, *["as_written()"] * (rng.random() < 0.25))

    def _named_members(self):
        return [name for name in self.plan.members if "." not in name]

    def _rewrites(self):
        rng = self.rng
        for name in reversed(list(self.plan.members)):
            if name.endswith(("z", "w")) and rng.random() < 0.8:
                self._try(f"{name}: inline()")
        for name in ("Y", "S0") if rng.random() < 0.7 else ():
            self._try(f"{name}: balance(k, {rng.choice(('2', '4, 2', '8'))})")
            self._try(f"{name}: phases(k)")
        if rng.random() < 0.3:
            self._try(f"{rng.choice('XZABWY')}: repack({rng.randint(0, 1)})")

    def _one_stage(self, name, zeal):
        rng = self.rng
        if name in self.plan.members and rng.random() < 0.7:
            self._try(f"{name}: {self._placement(name)}")
        if name[-1] in "Y0123" and rng.random() < 0.8:
            for line in ("scan(i)", "scan(j)", "scatter(i)"):
                self._try(f"{name}: {line}")
        for _ in range(rng.randint(0, zeal) if name in self.plan.members else 0):
            self._try(f"{name}: {self._on_loops(name)}")

    def _launch_loop(self):
        """A loop around launches, with some of the earlier stages in it."""
        rng, names = self.rng, self._named_members()
        owner = rng.choice(names[-2:])
        loop = rng.choice(self.plan.members[owner].nest.loops).name
        self._try(f"{owner}: split({loop}, {rng.choice((5, 16, 24, 64))}) -> chunk, within; bind(chunk, to=launch)")
        for name in reversed(names[: names.index(owner)]):
            if rng.random() < 0.7:
                self._try(f"{name}: compute_at({owner}.chunk)")

    def _accumulated(self):
        """G takes the terms that a tile of Y has at hand, within Y's reduction if that is split."""
        rng = self.rng
        if "G" in self.plan.members:
            self._try(f"Y: split(i, {rng.choice((3, 8, 16, 64))}) -> yio, yii; bind(yio, to=block)")
            self._try(f"Y: split(k, {rng.choice((5, 16, 64))}) -> yko, yki")
            merge = rng.choice(("", ", merge=atomic", ", merge=parts"))
            self._try(f"G: compute_with(Y.{rng.choice(('yio', 'yko'))}{merge})")
            self._try("G: compute_with(Y.yio, merge=parts)")

    def _company(self):
        """What chance alone would hardly ever make legal."""
        rng, reductions = self.rng, [name for name, member in self.plan.members.items() if member.stage.reduction]
        for outer in reductions[::-1][:2]:
            index, size = self.plan.members[outer].stage.reducing[0], rng.choice((3, 8, 16, 32, 64))
            self._try(f"{outer}: split({index}, {size}) -> {outer}o, {outer}i")
            for rolled in (reductions[: reductions.index(outer)][-n:] for n in (2, 1)):
                self._try(f"{', '.join(rolled or [outer])}: roll({outer}.{outer}o)")
        if "E" in self.plan.members or rng.random() < 0.2:
            self._try(
                f"Y: tile(i, j, {rng.choice((4, 16))}, 8) -> ya, yb, yc, yd; bind(ya, yb, to=block); group(ya, 3)"
            )
            self._try(f"E: compute_with(Y.{rng.choice(('ya', 'yb', 'yc'))})")

    def _site(self, after=None):
        names = [name for name in self.plan.members if "." not in name]
        member = self.plan.members[
            self.rng.choice(names[names.index(after) + 1 :] or names if after in names else names)
        ]
        return self.rng.choice(member.nest.loops).id

    def _placement(self, name):
        site = f"compute_at({self._site(name)})"
        window = f"{site}; store_at({self._site(name)})"
        stages = list(self.plan.members.values())
        terms = [
            loop.id for x in stages if x.name != name and "." not in x.name for loop in x.nest.loops if loop.reduces
        ]
        roll = f"roll({self.rng.choice(terms)})" if terms and self.plan.members[name].stage.reduction else "inline()"
        stored = self.rng.choice((f"{site}; store_root()", f"{roll}; store_root()", f"compute_with({self._site()})"))
        return self.rng.choice(
            ("inline()", "compute_root()", site, site, site, window, window, roll, roll, roll, stored)
        )

    def _on_loops(self, name):
        rng, loops = self.rng, [loop.name for loop in self.plan.members[name].nest.loops]
        at = rng.randrange(len(loops))
        one, following, factor = loops[at], loops[(at + 1) % len(loops)], rng.choice(FACTORS)
        if rng.random() < 0.8:  # mostly no longer than the loop
            factor = rng.choice([x for x in FACTORS if x <= max(self.plan.members[name].nest.loops[at].size or 64, 2)])
        a, b, c, d = (next(self.names) for _ in range(4))
        level = rng.choice(("block", "block", "cluster", "thread", "thread", "thread.x", "warp", "warpgroup", "launch"))
        instruction = rng.choice(("fma", "mma", "wgmma"))
        aligned = f"tile({loops[0]}, {loops[1 % len(loops)]}, 64, {rng.choice((8, 32, 64))}) -> {a}, {b}, {c}, {d}"
        return rng.choice(
            (
                *[f"split({one}, {factor}) -> {a}, {b}"] * 3,
                f"split({one}, {factor}) -> {a}, {b}; bind({a}, to=block)",
                f"split({one}, {factor}) -> {a}, {b}; bind({b}, to={level})",
                f"split({one}, {rng.choice(FACTORS[:9])}, {rng.choice(FACTORS[:9])}) -> {a}, {b}, {c}",
                f"split({one}, {rng.choice((2, 4, 8))}) -> {a}, {b}; {rng.choice(('unroll', 'vectorize'))}({b})",
                f"tile({one}, {following}, {factor}, {rng.choice(FACTORS)}) -> {a}, {b}, {c}, {d}",
                f"{aligned}; split({loops[-1]}, 16); tensorize({instruction})",
                f"fuse({one}, {following}) -> {a}",
                *[f"reorder({', '.join(rng.sample(loops, rng.randint(1, len(loops))))})"] * 2,
                *[f"bind({one}, to={level})"] * 2,
                f"reverse({one})",
                rng.choice(
                    (
                        f"threads({rng.choice((32, 48, 128, 256))})",
                        "persistent()",
                        "occupancy(2)",
                        "roles(loaders=0)",
                        f"lag({rng.randint(0, 1)})",
                        f"group({one}, 3)",
                    )
                ),
            )
        )

    def _cache(self):
        rng = self.rng
        read = {
            tensor
            for member in self.plan.members.values()
            for x in member.stage.inner
            for tensor in x.tensors
            if "." not in tensor
        }
        tensor, space = rng.choice([*sorted(read), "Y"]), rng.choice(("shared", "shared", "register"))
        options = [f"depth={rng.randint(1, 3)}"] * rng.randint(0, 1)
        if space == "shared":
            options += [f"via={rng.choice(('load', 'async', 'tma'))}"] * rng.randint(0, 1)
            options += [rng.choice(("pad=1", "pad=4", "swizzle=32", "swizzle=128", "width=8"))] * (rng.random() < 0.2)
            options += ["multicast=true"] * ("via=tma" in options and "cluster" in "".join(self.lines))
        return f"{tensor}: cache({', '.join([space, f'at={self._site()}', *options])})"
