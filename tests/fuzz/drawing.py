"""Random programs: an algorithm, its sizes, and a partial schedule that is most often legal."""

from dataclasses import dataclass, field

from fuzz.algorithms import RandomAlgorithm
from fuzz.schedules import RandomSchedule
from support import scheduled

_EXTENTS = (1, 2, 3, 7, 8, 16, 24, 31, 32, 33, 40, 48, 64, 72, 100, 136)


@dataclass(frozen=True)
class Case:
    algorithm: str
    directives: tuple
    given: dict
    target: str
    dynamic: tuple
    math: str = "ieee"
    tables: dict = field(default_factory=dict)  # inputs that are given, and not drawn
    poisoned: str = ""  # an input with a NaN in it

    @property
    def text(self):
        return scheduled(self.algorithm, "\n".join(self.directives), "f")

    def __repr__(self):
        data = f"{self.tables}, NaN in {self.poisoned or 'none'}"
        return f"{self.text}# {self.given}, {self.target}, dynamic {self.dynamic}, {self.math}, {data}"


def draw_case(rng):
    given = {name: rng.choice(_EXTENTS) for name in "IJK"} | {
        "T": rng.choice(("f32", "f32", "bf16", "f16", "i32", "f64"))
    }
    algorithm = RandomAlgorithm(rng, given["T"]).text
    target = rng.choice(("sm_90a", "sm_120", "sm_80"))
    dynamic = tuple(name for name in "IJK" if rng.random() < 0.1)
    directives = RandomSchedule(rng, algorithm, given, target, dynamic).draw()
    needs_elements = any(guard in algorithm for guard in ("edge", "mirror", "wrap"))
    if dynamic and rng.random() < 0.3 and not needs_elements:
        given[rng.choice(dynamic)] = 0
    return Case(algorithm, directives, given, target, dynamic)
