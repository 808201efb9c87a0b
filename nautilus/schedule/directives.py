"""The table of directives: the arguments that each takes, and the choices of a bare `?` in each place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from nautilus.errors import ScheduleError, suggest
from nautilus.instructions import SWIZZLES, UNITS, Via
from nautilus.lang.ir.builtins import count
from nautilus.lang.ir.expr import as_int
from nautilus.lang.ir.limits import MAX_CACHE_DEPTH, MAX_STEPS_TOGETHER
from nautilus.lang.syntax.schedule_ast import Directive, Formula, Hole, Site, Value, Word


@dataclass(frozen=True)
class Slot:
    """One argument or option of a directive: its kind, and the values that it allows."""

    kind: Literal["loop", "stage", "number", "word", "site"]
    choices: tuple[int | str, ...] = ()  # of a bare `?`; for a word, what is allowed
    least: int = 1
    most: int | None = None
    rare: tuple[str, ...] = ()  # words that are allowed too, but that a bare `?` does not try


class Effect(StrEnum):
    """What a directive changes, which says where it is applied."""

    LOOPS = "loops"  # of one stage
    PLACEMENT = "placement"  # where a stage is computed
    STORAGE = "storage"  # where its results are kept
    LINEAR_FORM = "linear form"  # which loops a stage starts with, wherever the directive stands
    RESTRUCTURING = "restructuring"  # which stages there are, wherever the directive stands
    RECURRENCE = "recurrence"  # how a cycle of stages runs; these come before all others, in their own order
    TENSOR = "tensor"  # how a stage or an input is read
    MATMUL = "matmul"  # how a reduction uses tensor cores
    KERNEL = "kernel"  # how a kernel is launched
    SCHEDULE = "schedule"  # the whole block of directives


@dataclass(frozen=True)
class Form:
    """What a directive changes, and what it takes."""

    effect: Effect
    usage: str
    args: tuple[Slot, ...] = ()
    more: Slot | None = None  # may follow any number of times
    options: Mapping[str, Slot] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    #: The default names of the loops that it makes, from its arguments.
    results: Callable[[Sequence[str]], Sequence[str]] = lambda args: ()
    repeats: bool = False  # a stage may have several; those on loops always may


class Level(StrEnum):
    """What a loop can be bound to, outermost first."""

    NONE = ""
    LAUNCH = "launch"
    BLOCK = "block"
    CLUSTER = "cluster"
    WARPGROUP = "warpgroup"
    WARP = "warp"
    THREAD = "thread"


class Merge(StrEnum):
    """How partial results of a reduction meet in global memory."""

    PARTS = "parts"  # each is stored, and a second kernel combines them in a fixed order
    ATOMIC = "atomic"  # each is added to the total at once


LEVELS = tuple(level.value for level in Level if level)
AXES = ("z", "y", "x")  # slowest first
LOOP, STAGE, SITE = Slot("loop"), Slot("stage"), Slot("site")
FACTOR = Slot("number", (1, 2, 4, 8, 16, 32, 64, 128, 256))
LEVEL = Slot("word", LEVELS[1:], rare=LEVELS[:1])


def _split_names(args: Sequence[str]) -> list[str]:
    loop, *factors = args
    return [f"{loop}{end}" for end in ("oi" if len(factors) == 1 else range(len(args)))]


def _tile_names(args: Sequence[str]) -> list[str]:
    return [loop + end for end in "oi" for loop in args[:2]]


FORMS = {
    "split": Form(Effect.LOOPS, "split(i, 8, 4) -> i0, i1, i2", (LOOP, FACTOR), FACTOR, results=_split_names),
    "tile": Form(
        Effect.LOOPS, "tile(i, j, 64, 64) -> io, jo, ii, ji", (LOOP, LOOP, FACTOR, FACTOR), results=_tile_names
    ),
    "fuse": Form(Effect.LOOPS, "fuse(i, j) -> ij", (LOOP, LOOP), results=lambda args: ["".join(args)]),
    "reorder": Form(Effect.LOOPS, "reorder(a, b, ...)", (LOOP,), LOOP),
    "bind": Form(Effect.LOOPS, "bind(a, b, to=thread)", (LOOP,), LOOP, {"to": LEVEL}, required=("to",)),
    "unroll": Form(Effect.LOOPS, "unroll(a, ...)", (LOOP,), LOOP),
    "vectorize": Form(Effect.LOOPS, "vectorize(a)", (LOOP,)),
    "reverse": Form(Effect.LOOPS, "reverse(a, ...)", (LOOP,), LOOP),
    "compute_root": Form(Effect.PLACEMENT, "compute_root()"),
    "inline": Form(Effect.PLACEMENT, "inline()"),
    "compute_at": Form(Effect.PLACEMENT, "compute_at(C.jo)", (SITE,)),
    "compute_with": Form(
        Effect.PLACEMENT,
        "compute_with(C.jo)",
        (SITE,),
        options={"merge": Slot("word", tuple(merge.value for merge in Merge))},
    ),
    "roll": Form(Effect.PLACEMENT, "roll(O.jo)", (SITE,)),
    "scan": Form(Effect.LINEAR_FORM, "scan(j)", (LOOP,)),
    "scatter": Form(Effect.LINEAR_FORM, "scatter(b, ...)", (LOOP,), LOOP),
    "interleave": Form(Effect.LINEAR_FORM, "interleave(y, ...)", (LOOP,), LOOP),
    "balance": Form(Effect.RESTRUCTURING, "balance(p, 64, ...)", (LOOP, FACTOR), FACTOR, repeats=True),
    "phases": Form(Effect.RESTRUCTURING, "phases(r, ...)", (LOOP,), LOOP, repeats=True),
    "moments": Form(Effect.RESTRUCTURING, "moments(4, y, ...)", (FACTOR, LOOP), LOOP),
    "segment": Form(Effect.RESTRUCTURING, "segment(128, t, ...)", (FACTOR, LOOP), LOOP, repeats=True),
    "skip": Form(Effect.RESTRUCTURING, "skip(128, i, j)", (FACTOR, LOOP, LOOP)),
    "clone_in": Form(Effect.RESTRUCTURING, "clone_in(C, ...)", (STAGE,), STAGE, repeats=True),
    "step": Form(
        Effect.RECURRENCE,
        "step(1, Y, ...)",
        (Slot("number", (1, 2, 4, 8), most=MAX_STEPS_TOGETHER),),
        STAGE,
        {"barrier": Slot("word", ("launch", "cluster", "grid"))},
        repeats=True,
    ),
    "slide": Form(Effect.RECURRENCE, "slide(y, 128, 128, ...)", (LOOP, FACTOR), FACTOR),
    "carry": Form(Effect.RECURRENCE, "carry(State, ...)", (), STAGE),
    "skew": Form(Effect.RECURRENCE, "skew(i, j, 16, Y, ...)", (LOOP, LOOP, FACTOR), STAGE),
    "parallel_scan": Form(Effect.RECURRENCE, "parallel_scan(256)", (Slot("number", (64, 128, 256, 512), least=2),)),
    "chunk": Form(Effect.RECURRENCE, "chunk(64)", (Slot("number", (16, 32, 64, 128), least=2),)),
    "checkpoint": Form(Effect.RECURRENCE, "checkpoint(64, Y, ...)", (Slot("number", (16, 64, 256), least=2),), STAGE),
    "latch": Form(Effect.RECURRENCE, "latch(t)", (LOOP,), options={"order": Slot("word", ("up", "down"))}),
    "running": Form(
        Effect.RECURRENCE, "running(t, j, ...)", (LOOP,), LOOP, options={"order": Slot("word", ("up", "down"))}
    ),
    "store_root": Form(Effect.STORAGE, "store_root()"),
    "store_at": Form(Effect.STORAGE, "store_at(C.yo)", (SITE,)),
    "cache": Form(
        Effect.TENSOR,
        "cache(shared, at=C.ko, depth=2, via=load)",
        (Slot("word", ("shared", "register")),),
        options={
            "at": SITE,
            "depth": Slot("number", (1, 2, 3, 4, 5, 6), most=MAX_CACHE_DEPTH),
            "via": Slot("word", tuple(via.value for via in Via)),
            "pad": Slot("number", (0, 1, 2, 4, 8), least=0),
            "swizzle": Slot("number", SWIZZLES[::-1]),
            "width": Slot("number", (32, 64, 128, 256)),
            "multicast": Slot("word", ("false", "true")),
        },
        required=("at",),
        repeats=True,
    ),
    "repack": Form(
        Effect.TENSOR,
        "repack(1, pieces=3)",
        (Slot("number", (0, 1, 2, 3, 4), least=0),),
        options={"pieces": Slot("number", (1, 3))},
    ),
    "tensorize": Form(Effect.MATMUL, "tensorize(wgmma)", (Slot("word", tuple(UNITS)),)),
    "lag": Form(Effect.MATMUL, "lag(1)", (Slot("number", (0, 1), least=0),)),
    "threads": Form(Effect.KERNEL, "threads(256)", (Slot("number", (32, 64, 128, 256, 512, 1024)),)),
    "occupancy": Form(Effect.KERNEL, "occupancy(2)", (Slot("number", (1, 2, 3, 4)),)),
    "persistent": Form(Effect.KERNEL, "persistent()"),
    "group": Form(Effect.KERNEL, "group(io, 8)", (LOOP, Slot("number", (1, 2, 4, 8, 16)))),
    "roles": Form(
        Effect.KERNEL,
        "roles(loaders=1, turns=true)",
        options={"loaders": Slot("number", (0, 1), least=0), "turns": Slot("word", ("false", "true"))},
        required=("loaders",),
    ),
    "as_written": Form(Effect.SCHEDULE, "as_written()"),
    "when": Form(Effect.SCHEDULE, "when(T=bf16, aligned=16)"),
}


def _with(effect: Effect) -> tuple[str, ...]:
    return tuple(name for name, form in FORMS.items() if form.effect == effect)


WHOLE_SCHEDULE, OF_A_KERNEL, OF_A_TENSOR = _with(Effect.SCHEDULE), _with(Effect.KERNEL), _with(Effect.TENSOR)
PLACEMENTS, LINEAR_FORMS, WAYS = _with(Effect.PLACEMENT), _with(Effect.LINEAR_FORM), _with(Effect.RECURRENCE)
#: Those that have had their effect before any stage is placed.
RESTRUCTURING = (*WAYS, *_with(Effect.RESTRUCTURING))
#: Those that name a site.
ATTACHING = tuple(name for name, form in FORMS.items() if SITE in (*form.args, *form.options.values()))
#: Those that only a reduction takes.
OF_A_REDUCTION = ("roll", "scan", "scatter", *_with(Effect.MATMUL))

_SYNTAX: dict[str, tuple[tuple[type, ...], str]] = {  # what may stand in a slot, and what to say if something else does
    "loop": ((Word,), "the name of a loop belongs here"),
    "stage": ((Word,), "the name of a stage belongs here"),
    "site": ((Site,), "a stage and one of its loops belong here"),
    "number": ((Formula, Word), "a whole number belongs here"),
}


def slots(directive: Directive) -> Iterator[tuple[str, Slot, Value]]:
    """Each value of a well-formed directive, with its position or its option's name, and its slot."""
    form = FORMS[directive.name]
    for position, value in enumerate(directive.args):
        slot = form.args[position] if position < len(form.args) else form.more
        assert slot is not None
        yield str(position), slot, value
    for key, value in directive.options:
        yield key.text, form.options[key.text], value


def default_results(directive: Directive) -> Sequence[str]:
    """Names for the loops that a directive makes, if it has the right number of arguments."""
    return FORMS[directive.name].results([arg.text if isinstance(arg, Word) else "" for arg in directive.args])


def may_repeat(directive: Directive) -> bool:
    form = FORMS[directive.name]
    return form.repeats or form.effect == Effect.LOOPS


def check_form(directive: Directive) -> None:
    """Refuses a directive that is wrong whatever it is applied to."""
    name, span = directive.name, directive.span
    form = FORMS.get(name)
    if form is None:
        raise ScheduleError(f"there is no directive {name}", span, suggest(name, FORMS))
    usage = f"write it like {form.usage}"
    _check_counts(directive, form, usage)
    _check_options(directive, form, usage)
    if name not in WHOLE_SCHEDULE and not directive.subjects:
        raise ScheduleError(f"{name} needs a stage to apply to", span, "name one before it, with a colon: `C:`")
    if name != "when":
        for _, slot, value in slots(directive):
            _check_value(slot, value, usage)


def _check_counts(directive: Directive, form: Form, usage: str) -> None:
    name, given, named = directive.name, len(directive.args), len(directive.results)
    if given < len(form.args) or (given > len(form.args) and not form.more):
        wanted = f"{'at least ' if form.more else ''}{count(len(form.args), 'argument', 'arguments')}"
        raise ScheduleError(f"{name} takes {wanted}, not {given}", directive.span, usage)
    if named and named != len(default_results(directive)):
        made = count(len(default_results(directive)), "loop", "loops")
        raise ScheduleError(f"this {name} makes {made}, but {named} are named", directive.span, usage)


def _check_options(directive: Directive, form: Form, usage: str) -> None:
    name, keys = directive.name, [key.text for key, _ in directive.options]
    for position, (key, _) in enumerate(directive.options):
        if key.text in keys[:position]:
            raise ScheduleError(f"{key.text} is given twice", key.span)
        if name != "when" and key.text not in form.options:
            raise ScheduleError(f"{name} has no option {key.text}", key.span, suggest(key.text, form.options) or usage)
    for missing in (key for key in form.required if key not in keys):
        raise ScheduleError(f"{name} needs the option {missing}", directive.span, usage)


def _check_value(slot: Slot, value: Value, usage: str) -> None:
    if isinstance(value, Hole) and slot.kind not in ("loop", "stage"):
        for choice in value.choices:
            if isinstance(choice, Hole):
                raise ScheduleError("a hole cannot be a choice of another hole", choice.span)
            _check_value(slot, choice, usage)
    elif slot.kind == "word":
        _check_word(slot, value)
    elif not isinstance(value, _SYNTAX[slot.kind][0]):
        raise ScheduleError(_SYNTAX[slot.kind][1], value.span, usage)
    elif isinstance(value, Formula) and (number := as_int(value.expr)) is not None:
        check_number(slot, number, value)


def _check_word(slot: Slot, value: Value) -> None:
    allowed = [*map(str, slot.choices), *slot.rare]
    has_axis = isinstance(value, Site) and value.stage in (Level.BLOCK, Level.THREAD) and value.loop in AXES
    if (isinstance(value, Word) and value.text in allowed) or (slot is LEVEL and has_axis):
        return
    if slot is LEVEL:
        allowed += ["block.x", "thread.y", "..."]
    what = value.text if isinstance(value, Word) else "this"
    raise ScheduleError(f"{what} is not allowed here", value.span, f"choose from: {', '.join(allowed)}")


def check_number(slot: Slot, number: int, value: Value) -> int:
    """Returns a number if its slot allows it, and else refuses it at the place of `value`."""
    if slot.most is not None and number > slot.most:
        raise ScheduleError(f"this must be at most {slot.most}, but it is {number}", value.span)
    if not slot.least <= number < 2**31:
        bound = f"at least {slot.least}" if number < slot.least else "below 2**31"
        raise ScheduleError(f"this must be {bound}, but it is {number}", value.span)
    return number
