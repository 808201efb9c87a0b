"""Infers the types and the extents of the stages of a cycle, by elaborating them until nothing changes.

A stage starts with no extents, and as a weak integer, which yields to any type that it meets. So it ends with the
narrowest type that agrees with its definition.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from nautilus.errors import ProgramError, Span
from nautilus.lang.ir.dtypes import BOOL, F32, I32, I64, DType
from nautilus.lang.sema.extents import TensorSymbol

Symbols = Mapping[str, TensorSymbol]
#: What the definitions give, if the stages that they read are these. While guessing, a reduction of weak terms is weak.
Trial = Callable[[Symbols, bool], Symbols]

_SPARE_ROUNDS = 8  # beyond one for each stage; a type can widen only so many times


def settled_symbols(trial: Trial, start: Symbols, declared: Collection[str], span: Span) -> Symbols:
    """Returns the symbols that agree with their definitions. Those that are `declared` keep their types."""

    def typed(symbols: Symbols, names: Collection[str], dtype: DType, weak: bool = False) -> Symbols:
        return {name: replace(x, dtype=dtype, weak=weak) if name in names else x for name, x in symbols.items()}

    free = [name for name in start if name not in declared]
    try:
        found = _fixpoint(trial, _fixpoint(trial, typed(start, free, I64, weak=True), span, True), span)
    except ProgramError as error:
        for dtype in (I32, F32):  # `bitcast` takes only operands of one width
            with suppress(ProgramError):
                return _fixpoint(trial, typed(start, free, dtype), span)
        raise error from None
    # A weak integer makes an i32 of the bool that it meets, so whether a stage can be a bool is asked separately.
    truths = [name for name in free if found[name].dtype == I32]
    with suppress(ProgramError):
        while truths:
            result = trial(typed(found, truths, BOOL), False)
            if all(result[name].dtype == BOOL for name in truths):
                return _fixpoint(trial, result, span)
            truths = [name for name in truths if result[name].dtype == BOOL]
    return found


def _fixpoint(trial: Trial, symbols: Symbols, span: Span, is_guessing: bool = False) -> Symbols:
    for _ in range(len(symbols) + _SPARE_ROUNDS):
        before, symbols = symbols, trial(symbols, is_guessing)
        if all(_meaning(before[name]) == _meaning(symbol) for name, symbol in symbols.items()):
            return symbols
    hint = "cast the right side, as in f32(...), and bound each index, as in S[t < N]"
    raise ProgramError(f"no types and extents agree with the definitions of {', '.join(symbols)}", span, hint)


def _meaning(symbol: TensorSymbol) -> object:
    return symbol.dtype, symbol.weak, [{(x.length, x.guarded, x.is_rank) for x in axis} for axis in symbol.axes]
