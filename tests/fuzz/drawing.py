"""Random programs: an algorithm, its sizes, and a partial schedule that is most often legal."""

from dataclasses import dataclass, replace

from support import problem_of, scheduled

from nautilus.errors import ScheduleError
from nautilus.lang.syntax.parser import parse
from nautilus.schedule.plan.planner import apply_schedule
from nautilus.schedule.select import select

_EXTENTS = (1, 2, 3, 7, 8, 16, 24, 31, 32, 33, 40, 48, 64, 72, 100, 136)
_FACTORS = (1, 2, 2, 3, 4, 4, 5, 7, 8, 8, 16, 16, 32, 48, 64)
_INPUTS = {"X": "T[I, J]", "Z": "T[J, I]", "A": "T[I, K]", "B": "T[K, J]", "W": "T[J, J]", "V": "T[J]", "P": "i32[I]"}


@dataclass(frozen=True)
class Case:
    algorithm: str
    directives: tuple
    given: dict
    target: str
    dynamic: tuple
    math: str = "ieee"

    @property
    def text(self):
        return scheduled(self.algorithm, "\n".join(self.directives), "f")

    def __repr__(self):
        return f"{self.text}# {self.given}, {self.target}, dynamic {self.dynamic}, {self.math}"


def draw_case(rng):
    given = {name: rng.choice(_EXTENTS) for name in "IJK"} | {
        "T": rng.choice(("f32", "f32", "bf16", "f16", "i32", "f64"))
    }
    algorithm = _Algorithm(rng, given["T"]).text
    target = rng.choice(("sm_90a", "sm_90a", "sm_80"))
    dynamic = tuple(name for name in "IJK" if rng.random() < 0.06)
    return Case(algorithm, _Schedule(rng, algorithm, given, target, dynamic).draw(), given, target, dynamic)


class _Algorithm:
    """Stages over I by J. If they are `endless`, every read of an input is guarded, and stages may be read anywhere."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.endless = rng, dtype, rng.random() < 0.3
        self.lines, self.stages = [], []
        count, outputs = rng.choice((1, 1, 2, 2, 3, 4)), ["Y: T[I, J]"]
        for number in range(count):
            name = "Y" if number == count - 1 else f"S{number}"
            body = self._body(name)
            self.lines.append(f"{name}[{'i, j' if self.endless or name == 'Y' else 'i < I, j < J'}] = {body}")
            self.stages.append(name)
        if rng.random() < 0.2:
            source = rng.choice(["X", *self.stages[:-1]])
            is_exact = source == "X" or dtype == "i32"
            kind = rng.choice(("sum", "max", *["argmax", "argmin"] * is_exact))
            outputs.append(f"R: {'i64' if kind.startswith('arg') else 'T'}[I]")
            self.lines.append(f"R[i] = {kind}({source}[i, j] for j < J)")
        if rng.random() < 0.15 and self.stages[:-1] and not self.endless and dtype in ("f32", "f64", "i32"):
            outputs.append(f"{rng.choice(self.stages[:-1])}: T[I, J]")
        if rng.random() < 0.1:
            outputs.append("E: T[I, J]")
            self.lines.append(f"E[i, j] = {rng.choice(['X', *self.stages[:-1]])}[i, j] + 2")
        parameters = ", ".join(f"{name}: {shape}" for name, shape in _INPUTS.items())
        self.text = f"def f({parameters}) -> ({', '.join(outputs)}) {{\n  " + "\n  ".join(self.lines) + "\n}"

    def _read(self, name, subscripts, is_inside=True):
        read = f"{name}[{subscripts}]"
        if (self.endless and name not in _INPUTS) or (is_inside and not self.endless):
            return read
        return self.rng.choice((f"edge({read})", f"pad({read}, {self.rng.choice((0, 0, 1))})"))

    def _softmax(self, name, source, is_weighted):
        rng, score = self.rng, f"{self._read(source, 'i, k')} / 16"
        mask = rng.choice(("", "", "k <= i", "i - 9 < k and k <= i or k == 0", "k % 3 != 1", "k <= abs(pad(P[i], 0))"))
        over = f"for k < J if {mask}" if mask and rng.random() < 0.5 else "for k < J"
        self.lines += [
            f"{name}z[i, k] = {score}" + f" if {mask} else -inf" * (mask != "" and "if" not in over),
            f"{name}m[i] = max({name}z[i, k] {over})",
            f"{name}w[i, k] = exp({name}z[i, k] - {name}m[i])",
            f"{name}t[i] = sum({name}w[i, k] {over})",
        ]
        if not is_weighted:
            return f"{self._read(source, 'i, j')} - {name}m[i] - log({name}t[i])"
        value = self._read("W", "k, j")
        inside, outside = rng.choice(((f" / {name}t[i]", ""), ("", f" / {name}t[i]")))
        return f"sum({name}w[i, k]{inside} * {value} {over}){outside}"

    def _body(self, name):
        rng, read = self.rng, self._read
        last, other = (self.stages or ["X"])[-1], rng.choice(["X", *self.stages])
        kinds = ["map", "stencil", "window", "row", "masked", "product", "product", "indexed", "scan", "scatter"]
        kinds += ["ragged", "phased"] * (not self.endless)
        kinds += ["softmax", "weighted", "weighted"] * (self.dtype != "i32" and len(self.stages) < 2) + ["siblings"]
        match rng.choice(kinds + ["first product"] * 4 * (not self.stages)):
            case "softmax" | "weighted" as kind:
                return self._softmax(name, last, kind == "weighted")
            case "siblings":
                self.lines.append(f"{name}a[i, j] = sum({read(last, 'i, k')} * {read('W', 'k, j')} for k < J)")
                return f"{name}a[i, j] - sum({read(last, 'i, k')} * {read('W', 'j, k')} for k < J)"
            case "map":
                second = rng.choice((read(other, "i, j"), read("V", "j"), read("Z", "j, i")))
                return rng.choice(("{} + {}", "{} * {}", "max({}, {}) - 1", "{} if (i + j) % 3 == 0 else {}")).format(
                    read(last, "i, j"), second
                )
            case "stencil":
                shifts = [(rng.randint(-2, 2), rng.randint(-1, 1)) for _ in range(rng.randint(2, 3))]
                return " + ".join(read(last, f"i + {a}, j + {b}", False) for a, b in shifts)
            case "window":
                subscripts = rng.choice(("i + r, j", "i, j + r", "i - r, j + r"))
                return f"{rng.choice(('sum', 'min'))}({read(last, subscripts, False)} for r in -1..{rng.randint(0, 3)})"
            case "row":
                subscripts, index, size = rng.choice((("i, k", "i", "J"), ("k, j", "j", "I")))
                self.lines.append(
                    f"{name}r[{index}] = {rng.choice(('sum', 'max', 'min'))}({read(other, subscripts)} for k < {size})"
                )
                return f"{read(last, 'i, j')} - {name}r[{index}]"
            case "masked":
                over = rng.choice(("k < min(j + 1, J)", "k < J if k % 3 != i % 3", "k in max(j - 2, 0)..min(j + 9, J)"))
                return f"sum({read(last, 'i, k')} {rng.choice(('+ 1', '* ' + read('W', 'k, j')))} for {over})"
            case "scan":
                over = rng.choice(("k < j + 1", "k < j", "k in j..J", "k < J if k <= j and k % 3 != 1"))
                if self.endless:
                    return f"{read(last, 'i, j')} + 1"
                if rng.random() < 0.3:
                    return f"max({read(last, 'k, j')} for k < i + 1)"
                return f"sum({read(last, 'i, k')} for {over})"
            case "ragged":
                return f"sum({read(last, 'k, j')} for k in max(abs(P[i]) % 9, 0)..min(abs(P[i]) * 3, I))"
            case "phased":
                place, period = f"j + {rng.randint(0, 2)} {rng.choice('+-')} k", rng.choice((2, 3))
                term = read(last, f"i, ({place}) // {period}", False)
                return f"sum({term} * (k + 1) for k < {rng.randint(1, 5)} if ({place}) % {period} == 0)"
            case "scatter":
                return f"sum({read(last, 'k, j')} for k < I if P[k] % 11 == i)"
            case "indexed":
                if rng.random() < 0.3 and not self.endless:
                    return f"{read(last, 'P[i], j', False)} + 1"
                return read(last, rng.choice(("i, j // 2", "I - 1 - i, j", "i // 3, J - 1 - j", "i, 2 * j % J")))
            case "product":
                weight = read("W", rng.choice(("k, j", "j, k")))
                return f"sum({read(last, 'i, k')} * {weight} for k < J)"
        term = rng.choice(("sum({} * {}", "sum({} * {}", "sum({} * {}", "min({} + {}")).format(
            read("A", "i, k"), read("B", "k, j")
        )
        return f"{term} for k < K)" + rng.choice(("", "", f" + {read('V', 'j')}"))


class _Schedule:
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

    def draw(self):
        rng, self.refused = self.rng, None
        zeal = rng.choice((0, 1, 2, 4, 8))
        for name in reversed(list(self.plan.stages)):
            if name.endswith(("z", "w")) and rng.random() < 0.8 * bool(zeal):
                self._try(f"{name}: inline()")
        for name in ("Y", "S0") if zeal and rng.random() < 0.7 else ():
            self._try(f"{name}: balance(k, {rng.choice(('2', '4, 2', '8'))})")
            self._try(f"{name}: phases(k)")
        if zeal and rng.random() < 0.3:
            self._try(f"{rng.choice('XZABWY')}: repack({rng.randint(0, 1)})")
        if zeal and rng.random() < 0.5:
            self._company()
        for name in reversed([name for name in self.plan.stages if "." not in name]):
            if zeal and name in self.plan.stages and rng.random() < 0.7:
                self._try(f"{name}: {self._placement(name)}")
            if zeal and rng.random() < 0.8:
                for line in ("scan(i)", "scan(j)", "scatter(i)") * (name[-1] in "Y0123"):
                    self._try(f"{name}: {line}")
            for _ in range(rng.randint(0, zeal) if name in self.plan.stages else 0):
                self._try(f"{name}: {self._on_loops(name)}")
        for _ in range(rng.randint(0, zeal)):
            self._try(self._cache())
        lines = [*self.lines, *[self.refused] * (self.refused is not None and rng.random() < 0.05)]
        if rng.random() < 0.1:
            lines = [line.replace(", 4)", ", ?)").replace(", 8)", ", ?n{2, 8, 12})") for line in lines]
        return (*lines, *["as_written()"] * (rng.random() < 0.25))

    def _company(self):
        """What chance alone would hardly ever make legal."""
        rng, folds = self.rng, [name for name, placed in self.plan.stages.items() if placed.stage.reduction]
        for host in folds[::-1][:2]:
            index, size = self.plan.stages[host].stage.reducing[0], rng.choice((3, 8, 16, 32, 64))
            self._try(f"{host}: split({index}, {size}) -> {host}o, {host}i")
            for guests in (folds[: folds.index(host)][-n:] for n in (2, 1)):
                self._try(f"{', '.join(guests or [host])}: roll({host}.{host}o)")
        if "E" in self.plan.stages or rng.random() < 0.2:
            self._try(
                f"Y: tile(i, j, {rng.choice((4, 16))}, 8) -> ya, yb, yc, yd; bind(ya, yb, to=block); group(ya, 3)"
            )
            self._try(f"E: compute_with(Y.{rng.choice(('ya', 'yb', 'yc'))})")

    def _site(self, after=None):
        names = [name for name in self.plan.stages if "." not in name]
        placed = self.plan.stages[
            self.rng.choice(names[names.index(after) + 1 :] or names if after in names else names)
        ]
        return self.rng.choice(placed.nest.loops).id

    def _placement(self, name):
        site = f"compute_at({self._site(name)})"
        window = f"{site}; store_at({self._site(name)})"
        stages = list(self.plan.stages.values())
        terms = [
            loop.id for x in stages if x.name != name and "." not in x.name for loop in x.nest.loops if loop.reduces
        ]
        roll = f"roll({self.rng.choice(terms)})" if terms and self.plan.stages[name].stage.reduction else "inline()"
        stored = self.rng.choice((f"{site}; store_root()", f"{roll}; store_root()", f"compute_with({self._site()})"))
        return self.rng.choice(
            ("inline()", "compute_root()", site, site, site, window, window, roll, roll, roll, stored)
        )

    def _on_loops(self, name):
        rng, loops = self.rng, [loop.name for loop in self.plan.stages[name].nest.loops]
        at = rng.randrange(len(loops))
        one, following, factor = loops[at], loops[(at + 1) % len(loops)], rng.choice(_FACTORS)
        if rng.random() < 0.8:  # mostly no longer than the loop
            factor = rng.choice([x for x in _FACTORS if x <= max(self.plan.stages[name].nest.loops[at].size or 64, 2)])
        a, b, c, d = (next(self.names) for _ in range(4))
        level = rng.choice(("block", "block", "cluster", "thread", "thread", "thread.x", "warp", "warpgroup"))
        instruction = rng.choice(("fma", "mma", "wgmma"))
        aligned = f"tile({loops[0]}, {loops[1 % len(loops)]}, 64, {rng.choice((8, 32, 64))}) -> {a}, {b}, {c}, {d}"
        return rng.choice(
            (
                *[f"split({one}, {factor}) -> {a}, {b}"] * 3,
                f"split({one}, {factor}) -> {a}, {b}; bind({a}, to=block)",
                f"split({one}, {factor}) -> {a}, {b}; bind({b}, to={level})",
                f"split({one}, {rng.choice(_FACTORS[:9])}, {rng.choice(_FACTORS[:9])}) -> {a}, {b}, {c}",
                f"split({one}, {rng.choice((2, 4, 8))}) -> {a}, {b}; {rng.choice(('unroll', 'vectorize'))}({b})",
                f"tile({one}, {following}, {factor}, {rng.choice(_FACTORS)}) -> {a}, {b}, {c}, {d}",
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
            for placed in self.plan.stages.values()
            for x in placed.stage.inner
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
