"""Decides the type of each weak float stage, from its readers.

`W[k] = cos(k)` is computed in f32, unless it meets an f64: just as `cos(k)` would be in its place. Elaboration leaves
`weak(W[k])` wherever a reader computes in f64. A stage that is read both ways is computed twice.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from nautilus.lang.ir.dtypes import F64
from nautilus.lang.ir.expr import Const, Expr, Op, Read, nodes, rewrite
from nautilus.lang.sema.drafts import Draft, Drafts


def settle_weak_stages(drafts: Drafts, outputs: Collection[str]) -> None:
    """Gives each weak stage the precision that its readers need, and removes every `weak(...)` from the drafts."""
    if not any(draft.in_f64 for draft in drafts.stages):
        return
    read_in_f32, read_in_f64 = _precisions(drafts, outputs)
    wide_names: dict[str, str] = {}
    versions: list[Draft] = []
    for draft in reversed(drafts.stages):
        found = [draft] if draft.name in read_in_f32 or draft.name not in read_in_f64 else []
        if draft.in_f64 and draft.name in read_in_f64:
            name = wide_names[draft.name] = drafts.fresh(f"{draft.name}_f64") if found else draft.name
            found.append(replace(draft, name=name, dtype=F64, body=draft.in_f64))
            if draft.name in drafts.shapes:
                drafts.shapes[name] = drafts.shapes[draft.name]
            for group in (drafts.tables, drafts.recurrent):
                if draft.name in group:
                    group.add(name)
            drafts.lengths[name] = drafts.lengths.get(draft.name, ())
        versions += found
    widen = partial(_widened, wide_names=wide_names)
    drafts.stages = [draft.mapped(lambda expr: rewrite(expr, widen)) for draft in reversed(versions)]


def _precisions(drafts: Drafts, outputs: Collection[str]) -> tuple[set[str], set[str]]:
    """Returns the stages that are needed in f32, among which count those that are not weak, and those needed in f64."""
    read_in_f32, read_in_f64 = set(outputs), set[str]()
    while True:
        before = len(read_in_f32) + len(read_in_f64)
        for draft in reversed(drafts.stages):
            versions = [draft] if draft.name in read_in_f32 else []
            if draft.in_f64 and draft.name in read_in_f64:
                versions.append(replace(draft, body=draft.in_f64))
            for expr in (expr for version in versions for expr in version.expressions):
                _note_reads(expr, read_in_f32, read_in_f64)
        if not drafts.recurrent or len(read_in_f32) + len(read_in_f64) == before:
            return read_in_f32, read_in_f64


def _widened(node: Expr, wide_names: Mapping[str, str]) -> Expr:
    """Replaces `weak(element)` with the same element of the stage's f64 version."""
    if not _is_weak(node):
        return node
    element, read = node.args[0], _read_of(node)
    wide = Read(wide_names.get(read.tensor, read.tensor), read.args, F64)
    match element:
        case Op("pad", _):
            return Op("pad", (wide, Const(0, F64)), F64)
        case Op("edge", _):
            return Op("edge", (wide,), F64)
    return wide


def _is_weak(node: Expr) -> bool:
    return isinstance(node, Op) and node.name == "weak"


def _read_of(weak: Expr) -> Read:
    """Returns the read inside `weak(...)`, which may be guarded."""
    element = weak.args[0]
    read = element if isinstance(element, Read) else element.args[0]
    assert isinstance(read, Read)
    return read


def _note_reads(expr: Expr, read_in_f32: set[str], read_in_f64: set[str]) -> None:
    read_in_f32.update(node.tensor for node in nodes(expr, enter=lambda x: not _is_weak(x)) if isinstance(node, Read))
    for read in map(_read_of, filter(_is_weak, nodes(expr))):
        read_in_f64.add(read.tensor)
        for subscript in read.args:
            _note_reads(subscript, read_in_f32, read_in_f64)
