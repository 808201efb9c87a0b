"""Picks the sizes, types and target at which a def is checked. Those that the file does not give are assumed.

A comment gives values in the words of the command line, and a block's `on` and `when` give more:

    # nautilus: --set M=4096,T=bf16 --target sm_80 --math tf32
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import cast, get_args

from nautilus.api.winners import is_winner_for
from nautilus.errors import ArgumentError, NautilusError, ProgramError, Span, suggest
from nautilus.lang.arith.simplify import simplify
from nautilus.lang.ir.builtins import TYPES
from nautilus.lang.ir.dtypes import DTYPES
from nautilus.lang.ir.expr import FALSE, Const, Expr, nodes, substitute
from nautilus.lang.sema.bind import bind
from nautilus.lang.sema.specialize import specialize
from nautilus.lang.settings import Setting, parse_setting
from nautilus.lang.syntax.ast import Chain, Definition, Identifier, Program, walk
from nautilus.lang.syntax.schedule_ast import Formula, ScheduleBlock
from nautilus.lsp.units import marked
from nautilus.schedule.printer import print_value
from nautilus.schedule.problem import Math, Problem
from nautilus.targets import DEFAULT_TARGET, Target, target_named

_OPTIONS = ("--set", "--target", "--math")
_EXAMPLE = "write it like: # nautilus: --set M=4096,T=bf16 --target sm_80"
_SIZE_BY_RANK = (1024, 1024, 1024, 128, 64)  # so that tensors are large enough for tiles, and of a likely volume
_OTHER_SIZE = 48  # shares little with those
_WINDOW = 3  # a size that a shape subtracts, as R in H - R + 1
_CONSTS = (4, 2, 1)  # the value of every const in the first, second and third guess
_MOST_TYPINGS = 4  # combinations of types that are tried


@dataclass(frozen=True)
class Given:
    """The values, target and math that a def's `# nautilus:` comments give."""

    values: Mapping[str, Setting] = field(default_factory=dict)
    target: Target = DEFAULT_TARGET
    math: Math = "ieee"
    span: Span | None = None  # of the last comment


@dataclass(frozen=True)
class Scenario:
    """A value for each size, type and const of a def, and what the compiler makes of the def there."""

    values: Mapping[str, Setting]
    assumed: Mapping[str, Setting]  # those of the values that nobody gave
    problem: Problem | None
    error: NautilusError | None = None


def as_settings(values: Mapping[str, Setting]) -> str:
    return ",".join(f"{name}={value}" for name, value in values.items())


def read_options(comments: Iterable[Span], definition: Definition) -> Given:
    """Reads the options of `# nautilus:` comments. A later value replaces an earlier one."""
    given = Given()
    for comment in comments:
        for match in re.finditer(r"(\S[^\s=]*)[\s=]*(.*?)(?=\s+--|\s*$)", marked(comment)):
            span = replace(comment, column=comment.column + match.start(), length=len(match[0]))
            try:
                given = _with_option(replace(given, span=span), match[1], match[2], definition)
            except ArgumentError as error:
                raise ArgumentError(error.message, span, error.hint) from None
    return given


def _with_option(given: Given, option: str, text: str, definition: Definition) -> Given:
    """Checks one option of a comment, and adds it to what is given."""
    if option not in _OPTIONS:
        raise ArgumentError(f"this comment takes {', '.join(_OPTIONS)}, and not {option}", hint=_EXAMPLE)
    if option == "--target":
        return replace(given, target=target_named(text))
    if option == "--math":
        if text not in get_args(Math):
            raise ArgumentError(f"math cannot be {text!r}", hint=suggest(text, get_args(Math)))
        return replace(given, math=cast(Math, text))
    values, names = dict(given.values), [*_compile_time(definition), *(x.name.text for x in definition.scalars)]
    for item in text.rstrip(",").split(","):
        name, _, value = (part.strip() for part in item.partition("="))
        if not name or not value:
            raise ArgumentError(f"{item.strip()!r} is not of the form NAME=VALUE", hint=_EXAMPLE)
        if name not in names:
            message = f"{definition.name} has no scalar, const, size or type named {name}"
            raise ArgumentError(message, hint=suggest(name, names))
        values[name] = parse_setting(value)
        if name in _compile_time(definition) and not _fits(name, values[name], definition):
            if name in definition.type_variables:
                raise ArgumentError(f"{name} must be a type, but it is {value}", hint=suggest(value, DTYPES))
            kind = "a whole number that is not negative" if name in definition.sizes else "a whole number"
            raise ArgumentError(f"{name} must be {kind}, but it is {value}")
    return replace(given, values=values)


def _compile_time(definition: Definition) -> list[str]:
    """Lists the names that need values before a def can be specialized."""
    return [*definition.sizes, *definition.type_variables, *(param.name.text for param in definition.consts)]


def _fits(name: str, value: Setting, definition: Definition) -> bool:
    """Whether a name is a size, a type variable or a const, and can have this value."""
    if name in definition.type_variables:
        return value in TYPES
    return name in _compile_time(definition) and isinstance(value, int) and (value >= 0 or name not in definition.sizes)


def scenarios(
    program: Program, definition: Definition, given: Given, block: ScheduleBlock | None = None
) -> Iterator[Scenario]:
    """Yields scenarios that suit a block, the likeliest first. If nothing has to be assumed, there is one."""
    whens = [directive for directive in block.directives if directive.name == "when"] if block else []
    tests = [value.expr for when in whens for value in when.args if isinstance(value, Formula)]
    stated = {key.text: parse_setting(print_value(value)) for when in whens for key, value in when.options}
    values = {name: value for name, value in given.values.items() if _allows(tests, name, value)}
    values |= {name: value for name, value in stated.items() if _fits(name, value, definition)}
    target = target_named(block.target.text) if block and block.target else given.target
    for guess in _guesses(definition, values, tests, block):
        chosen = {**guess, **values}
        try:
            algorithm = specialize(program, definition, bind(program, definition, {}, chosen))
        except (ArgumentError, ProgramError) as error:
            yield Scenario(chosen, guess, None, error)
            continue
        problems = [Problem.dense(algorithm, target, math) for math in (given.math, *get_args(Math))]
        tuned = (x for x in problems if block and is_winner_for(block, x))
        yield Scenario(chosen, guess, next(tuned, problems[0]))


def likeliest(found: Iterator[Scenario]) -> Scenario:
    """Returns the first scenario at which the def is valid, or else the very first. It consumes no later ones."""
    first = next(found)
    return first if first.problem else next((other for other in found if other.problem), first)


def _guesses(
    definition: Definition, known: Mapping[str, Setting], tests: Sequence[Expr], block: ScheduleBlock | None
) -> Iterator[dict[str, Setting]]:
    """Yields values for the sizes, consts and types that are not `known`, the likeliest first.

    `tests` are the comparisons in the block's `when`, which the values should pass.
    """
    tensors = (*definition.inputs, *definition.outputs)
    usual = _SIZE_BY_RANK[min(max((len(x.shape or ()) for x in tensors), default=0), len(_SIZE_BY_RANK) - 1)]
    chains = (x for tensor in tensors for x in walk(*tensor.shape or ()) if isinstance(x, Chain))
    terms = (
        x for chain in chains for sign, x in zip(chain.operators, chain.operands[1:], strict=True) if sign.text == "-"
    )
    windows = {node.text for node in walk(*terms) if isinstance(node, Identifier)}
    units = (print_value(x.args[0]) for x in (block.directives if block else ()) if x.name == "tensorize")
    usual_type = "bf16" if any(unit != "fma" for unit in units) else "f32"
    variables = [name for name in definition.type_variables if name not in known]
    consts = [param.name.text for param in definition.consts if param.default is None]
    seen = []
    for types in islice(product((usual_type, "i32"), repeat=len(variables)), _MOST_TYPINGS):
        for size, const in zip((usual, _OTHER_SIZE, max(_SIZE_BY_RANK)), _CONSTS, strict=True):
            numbers = {name: _WINDOW if name in windows else size for name in definition.sizes}
            numbers |= dict.fromkeys(consts, const)
            guess: dict[str, Setting] = {x: _nearest(tests, x, n) for x, n in numbers.items() if x not in known}
            guess |= zip(variables, types, strict=True)
            if guess not in seen:
                seen.append(guess)
                yield guess


def _allows(tests: Iterable[Expr], name: str, value: Setting) -> bool:
    """Whether a value breaks none of the comparisons of a `when` that are about this name alone."""
    own = (test for test in tests if test.free == {name})
    return not isinstance(value, int) or all(simplify(substitute(x, {name: Const(value)})) is not FALSE for x in own)


def _nearest(tests: Sequence[Expr], name: str, wanted: int) -> int:
    """Returns a value near the wanted one that the comparisons allow."""
    numbers = {int(x.value) for test in tests if name in test.free for x in nodes(test) if isinstance(x, Const)}
    near = {wanted, *(value for n in numbers for value in (n - 1, n, n + 1, 2 * n) if value > 0)}
    allowed = [value for value in sorted(near) if _allows(tests, name, value)]
    return min(allowed, key=lambda value: abs(value - wanted), default=wanted)
