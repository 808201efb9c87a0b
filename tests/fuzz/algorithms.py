"""Random algorithms of a few stages."""

_INPUTS = {"X": "T[I, J]", "Z": "T[J, I]", "A": "T[I, K]", "B": "T[K, J]", "W": "T[J, J]", "V": "T[J]", "P": "i32[I]"}


class RandomAlgorithm:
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
        if rng.random() < 0.25:
            outputs.append(self._transposed_sum(rng.choice(["X", *self.stages[:-1]])))
        parameters = ", ".join(f"{name}: {shape}" for name, shape in _INPUTS.items())
        self.text = f"def f({parameters}) -> ({', '.join(outputs)}) {{\n  " + "\n  ".join(self.lines) + "\n}"

    def _read(self, name, subscripts, is_inside=True):
        read = f"{name}[{subscripts}]"
        if (self.endless and name not in _INPUTS) or (is_inside and not self.endless):
            return read
        filler, guard = self.rng.choice(((0, "edge"), (0, "edge"), (1, ("mirror", "wrap")[len(self.lines) % 2])))
        return self.rng.choice((f"{guard}({read})", f"pad({read}, {filler})"))

    def _transposed_sum(self, source):
        """An output that sums over the rows of a stage, as the gradient of a weight does."""
        term = self._read(source, "i, k")
        if self.rng.random() < 0.5:
            self.lines.append(f"G[k] = {self.rng.choice(('sum', 'sum', 'max'))}({term} for i < I) + 1")
            return "G: T[J]"
        self.lines.append(f"G[k, j] = sum({term} * {self._read('X', 'i, j')} for i < I)")
        return "G: T[J, J]"

    def _body(self, name):
        """The right side of a stage. Each kind is a method that takes the stage's name and the stage before it."""
        kinds = [self._map, self._stencil, self._window, self._row, self._masked, self._product, self._product]
        kinds += [
            self._indexed,
            self._scan,
            self._scatter,
            self._siblings,
            self._random,
            self._table,
            self._bits,
            self._median,
        ]
        kinds += [] if self.endless else [self._ragged, self._phased, self._ranked]
        if self.dtype != "i32" and len(self.stages) < 2:
            kinds += [self._log_softmax, self._attention, self._attention]
        kinds += [] if self.stages else [self._first_product] * 4
        return self.rng.choice(kinds)(name, (self.stages or ["X"])[-1])

    def _any_stage(self):
        return self.rng.choice(["X", *self.stages])

    def _log_softmax(self, name, last):
        return self._softmax(name, last, is_weighted=False)

    def _attention(self, name, last):
        return self._softmax(name, last, is_weighted=True)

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

    def _siblings(self, name, last):
        read = self._read
        self.lines.append(f"{name}a[i, j] = sum({read(last, 'i, k')} * {read('W', 'k, j')} for k < J)")
        return f"{name}a[i, j] - sum({read(last, 'i, k')} * {read('W', 'j, k')} for k < J)"

    def _map(self, name, last):
        second = self._read(*self.rng.choice(((self._any_stage(), "i, j"), ("V", "j"), ("Z", "j, i"))))
        form = self.rng.choice(("{} + {}", "{} * {}", "max({}, {}) - 1", "{} if (i + j) % 3 == 0 else {}"))
        return form.format(self._read(last, "i, j"), second)

    def _random(self, name, last):
        rng, read = self.rng, self._read
        seed = rng.choice(("7", "-1", "0xFEDCBA9876543210", "pad(P[0], 0)", "J"))
        place = rng.choice(("i, {}", "{}, i", "i * J + {}", "i, {} - 5", "i // 3, 2, {}", "pad(P[i], 0), 2 * {}"))
        at_j, at_k = (f"{seed}, {place.format(index)}" for index in "jk")
        forms = (
            f"2 * {read(last, 'i, j')} if uniform({at_j}) >= 0.25 else 0",
            f"{read(last, 'i, j')} + T(round(2 * normal({at_j})))",
            f"sum({read(last, 'i, k')} * {read('W', 'k, j')} for k < J if uniform({at_k}) < 0.5)",
            f"sum(({read(last, 'i, k')} if uniform({at_k}) < 0.5 else 0) * {read('W', 'k, j')} for k < J)",
            read(last, f"i, i64(uniform({at_j}) * 64) % J"),
        )
        return rng.choice(forms)

    def _table(self, name, last):
        rng, read, count = self.rng, self._read, self.rng.choice((2, 3, 4, 7, 16, 40))
        entries = [rng.randint(-8, 8) * (1 if self.dtype == "i32" else 0.25) for _ in range(count)]
        self.lines += [f"{name}l = {entries}", f"{name}o = {[rng.randint(-2, 2) for _ in range(count)]}"]
        at = rng.choice(("(i + {})", "{}", "pad(P[i], 0)", "(pad(P[i], 0) >> {} % 3)")) + f" % {count}"
        forms = (
            f"{read(last, 'i, j')} * {name}l[{at.format('j')}]",
            f"{read(last, 'i, j')} + {rng.choice(('edge({})', 'pad({}, 1)')).format(f'{name}l[pad(P[i], 0) - j]')}",
            f"sum({read(last, 'i, k')} * {name}l[{at.format('k').replace('i', 'j')}] for k < J)",
            f"sum({name}l[r] * {read(last, 'i, j + r', False)} for r < {min(count, 7)})",
            read(last, f"i, j + {name}o[{at.format('j')}]", False),
        )
        return rng.choice(forms)

    def _bits(self, name, last):
        x = self._read("X", "i, j")  # an input has the same bits in the reference
        forms = (
            "popcount(pad(P[i], 0) ^ i32(j))",
            "popcount(i - j)",
            f"popcount(bitcast(f32({x}), u32))",
            f"bitcast(bitcast(bf16({x}), u16) ^ 0x8000, bf16)",
            "bitcast(u8(j % 256) << 5, i8) // 32",
        )
        return f"{self._read(last, 'i, j')} + T({self.rng.choice(forms)})"

    def _stencil(self, name, last):
        shifts = [(self.rng.randint(-2, 2), self.rng.randint(-1, 1)) for _ in range(self.rng.randint(2, 3))]
        return " + ".join(self._read(last, f"i + {a}, j + {b}", False) for a, b in shifts)

    def _window(self, name, last):
        rng = self.rng
        term = self._read(last, rng.choice(("i + r, j", "i, j + r", "i - r, j + r")), False)
        return f"{rng.choice(('sum', 'min'))}({term} for r in -1..{rng.randint(0, 3)})"

    def _median(self, name, last):
        rng, width = self.rng, self.rng.randint(1, 3)
        term, rank = self._read(last, "i + r, j + s", False), rng.choice((rng.randrange(3 * width), "j % 3"))
        return f"sort({term} for r in -1..2, s < {width})[{rank}]"

    def _ranked(self, name, last):
        """Rows of a fixed length, since a dynamic one takes many kernels, which are slow to schedule.

        Only an input's terms are ordered by `argsort`: computed ones that nearly tie may fall either way.
        """
        rng, length = self.rng, self.rng.choice((3, 16, 37, 130))
        rank = rng.choice((f"j % {length}", f"{length - 1} - j % {length}", "min(j, 2)", f"P[i] % {length}"))
        bounds = (f"{length} if k % 3 != i % 3", f"{length} if k <= j", f"min(abs(P[i]), {length})")
        some, term, given = f"k < {rng.choice(bounds)}", self._read(last, "i, k", False), self._read("X", "i, k", False)
        forms = (
            f"sort({term} for k < {length})[{rank}]",
            f"sort({self._read(last, 'k, j', False)} for k < {length})[i % {length}]",
            f"min(sort({term} for {some})[{rank}], 3)",
            self._read(last, f"i, argsort(-{given} for k < {length})[{rank}]", False),
            f"{last}[i, j] + argsort({given} for {some})[{rank}] % 5",
        )
        return rng.choice(forms)

    def _row(self, name, last):
        subscripts, index, size = self.rng.choice((("i, k", "i", "J"), ("k, j", "j", "I")))
        term = self._read(self._any_stage(), subscripts)
        self.lines.append(f"{name}r[{index}] = {self.rng.choice(('sum', 'max', 'min'))}({term} for k < {size})")
        return f"{self._read(last, 'i, j')} - {name}r[{index}]"

    def _masked(self, name, last):
        rng, read = self.rng, self._read
        over = rng.choice(("k < min(j + 1, J)", "k < J if k % 3 != i % 3", "k in max(j - 2, 0)..min(j + 9, J)"))
        return f"sum({read(last, 'i, k')} {rng.choice(('+ 1', '* ' + read('W', 'k, j')))} for {over})"

    def _scan(self, name, last):
        if self.endless:
            return f"{self._read(last, 'i, j')} + 1"
        if self.rng.random() < 0.3:
            return f"max({self._read(last, 'k, j')} for k < i + 1)"
        over = self.rng.choice(("k < j + 1", "k < j", "k in j..J", "k < J if k <= j and k % 3 != 1"))
        return f"sum({self._read(last, 'i, k')} for {over})"

    def _ragged(self, name, last):
        return f"sum({self._read(last, 'k, j')} for k in max(abs(P[i]) % 9, 0)..min(abs(P[i]) * 3, I))"

    def _phased(self, name, last):
        rng = self.rng
        place, period = f"j + {rng.randint(0, 2)} {rng.choice('+-')} k", rng.choice((2, 3))
        term = self._read(last, f"i, ({place}) // {period}", False)
        return f"sum({term} * (k + 1) for k < {rng.randint(1, 5)} if ({place}) % {period} == 0)"

    def _scatter(self, name, last):
        return f"sum({self._read(last, 'k, j')} for k < I if P[k] % 11 == i)"

    def _indexed(self, name, last):
        if self.rng.random() < 0.3 and not self.endless:
            return f"{self._read(last, 'P[i], j', False)} + 1"
        return self._read(last, self.rng.choice(("i, j // 2", "I - 1 - i, j", "i // 3, J - 1 - j", "i, 2 * j % J")))

    def _product(self, name, last):
        weight = self._read("W", self.rng.choice(("k, j", "j, k")))
        return f"sum({self._read(last, 'i, k')} * {weight} for k < J)"

    def _first_product(self, name, last):
        form = self.rng.choice(("sum({} * {}", "sum({} * {}", "sum({} * {}", "min({} + {}"))
        bias = self.rng.choice(("", "", f" + {self._read('V', 'j')}"))
        return f"{form.format(self._read('A', 'i, k'), self._read('B', 'k, j'))} for k < K){bias}"
