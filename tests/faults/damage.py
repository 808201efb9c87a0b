"""Damage to bytes, to JSON and to programs. NAUTILUS_FUZZ_INPUT=100 tries 100 times the cases, drawn afresh."""

import json
import os
import random
import re
import traceback
from collections import Counter

TIMES = int(os.environ.get("NAUTILUS_FUZZ_INPUT", "0"))
_BYTES = (b"\0", b"\xff", b"\xff\xfe", b"\xef\xbb\xbf", b"\xed\xa0\x80", b"\n", b"\r", b"-", b"9" * 30, b"[" * 5000)
_VALUES = (
    *(None, True, False, 0, 1, -1, 2, 7, 2**31, 2**63, -(2**63) - 1, 10**400, 0.5, -0.5, 5e-324, 1e308),
    *(
        float("nan"),
        float("inf"),
        "",
        "1",
        "../x",
        "\0",
        "\ud800",
        "权重",
        "\x1b[2J",
        [],
        [[]],
        [1],
        ["a"],
        {},
        {"a": 1},
    ),
)
_TOKEN = re.compile(r"#.*|[^\W\d]\w*'?|\d+(?:\.\d+)?(?:e-?\d+)?|->|\.\.|\*\*|//|<<|>>|[<>=!]=|\S")
_KINDS = (
    "0 1 2 3 7 -1 0.0 0.5 64 1000 1e-320 1e308 2147483647 2147483648 9223372036854775807 18446744073709551615 0x10",
    "+ - * / // % ** << >> & | ^ < <= == != > and or",
    "sum max min mean prod argmax argmin any all",
    "exp log sqrt abs floor round isnan edge pad clamp atan2 uniform normal f32 f16 i8 u8 i32 i64 bool",
    "f64 f32 f16 bf16 f8e4m3 i8 u8 i32 u32 i64 bool const T",
    "block block.y cluster warpgroup warp thread thread.x",
    "split tile fuse reorder unroll vectorize reverse scan scatter group balance",
    "compute_at compute_with roll store_at",
)
_ODD = "inf nan True not ~ if else for in .. ? ?{1,2} ( ) [ ] { } , ; : = def schedule on ² ٣ ª \ufeff \ud800 \0"
_WRAPS = ("-{}", "({} - 1)", "({} // 0)", "({} % 3)", "({} * {})", "({} ** 70)", "({} << 70)", "i32({})", "f32({})")
_WRAPS += ("min({}, 2)", "({} if {} > 1 else 0)", "sum({} for q < 3)", "max({} for q in 2..{})", "({} < 2)", "{}[0]")


def fuzz(count, attempt):
    """Counts what `attempt(rng)` returns. Fails with one seed for each place that raised."""
    start = random.SystemRandom().randrange(2**40) if TIMES else 0
    endings, faults = Counter(), {}
    for seed in range(start, start + count * max(TIMES, 1)):
        try:
            endings[attempt(random.Random(seed))] += 1
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            report = "".join(traceback.format_exception(error, limit=-3))
            faults.setdefault((type(error), place.filename, place.lineno), f"seed {seed}: {ascii(report)[:2500]}")
    assert not faults, "\n\n".join(faults.values()).replace("\\n", "\n")
    return endings


def damaged_bytes(data, rng):
    for _ in range(rng.choice((1, 1, 2, 8))):
        start = rng.randrange(len(data) + 1)
        stop = start + rng.choice((0, 1, 1, 4, 40, len(data)))
        other = rng.randrange(len(data) + 1)
        new = rng.choice((b"", rng.randbytes(1), rng.randbytes(9), rng.choice(_BYTES), data[other : other + 30]))
        data = data[:start] + new + data[stop:]
    return data


def damaged_json(data, rng):
    """Most often still JSON, with one value of another kind, one missing, or one under another name."""
    if rng.random() < 0.2:
        return damaged_bytes(data, rng)

    def changed(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
            return rng.choice(_VALUES)
        key, chance = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), rng.random()
        if chance < 0.06:
            del value[key]
        elif chance < 0.12 and isinstance(value, dict):
            value[str(rng.choice(_VALUES))] = value.pop(key)
        else:
            value[key] = changed(value[key])
        return value

    return json.dumps(changed(json.loads(data))).encode()


def damaged_program(text, rng):
    """Most changes keep to the grammar, and so reach the later checks."""
    tokens = [token for token in _TOKEN.findall(text) if not token.startswith("#")]
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        at, chance = rng.randrange(len(tokens)), rng.random()
        token = tokens[at]
        kin = [kind.split() for kind in _KINDS if token in kind.split() or (token[:1].isdigit() and kind[0] == "0")]
        if chance < 0.12:
            other = rng.choice([*_ODD.split(" "), *tokens[:10]])
            tokens[at] = rng.choice(("", other, f"{token} {other}", " ".join(tokens[at : at + 6] * 2)))
        elif kin:
            tokens[at] = rng.choice(rng.choice(kin))
        elif token.isidentifier() and chance < 0.5:
            tokens[at] = rng.choice([other for other in tokens if other.isidentifier()])
        elif operands := [n for n in range(1, len(tokens) - 1) if _is_operand(*tokens[n - 1 : n + 2])]:
            at = rng.choice(operands)
            wrapped = rng.choice(_WRAPS).replace("{}", tokens[at])
            tokens[at] = rng.choice((wrapped, wrapped, rng.choice(_KINDS[0].split())))
    return " ".join(tokens)


def _is_operand(before, token, after):
    return token.isalnum() and before in "[,(+-*/<=" and after in "],)+-*/"
