"""Parses .nau text into a Program."""

import os
from functools import cache
from importlib.resources import files

from lark import Lark, UnexpectedInput

from nautilus.errors import ProgramError
from nautilus.lang.sema.resolve import check_names
from nautilus.lang.syntax.ast import Definition, Helper, Program
from nautilus.lang.syntax.error_hints import diagnose
from nautilus.lang.syntax.from_lark import AstBuilder, check_brackets
from nautilus.lang.syntax.schedule_ast import ScheduleBlock
from nautilus.lang.syntax.source import Source, read_text

__all__ = ["Definition", "Program", "parse", "parse_file", "parse_schedules"]


def parse(text: str, file: str = "<string>") -> Program:
    """Parses a file's text and checks its names."""
    source = Source(text, file)
    items = _items(source)
    program = Program(
        tuple(item for item in items if isinstance(item, Definition)),
        tuple(item for item in items if isinstance(item, Helper)),
        tuple(item for item in items if isinstance(item, ScheduleBlock)),
        source.text,
        file,
    )
    check_names(program)
    return program


def parse_file(path: str | os.PathLike[str]) -> Program:
    return parse(read_text(path), os.fspath(path))


def parse_schedules(text: str, file: str = "<string>") -> tuple[ScheduleBlock, ...]:
    """Parses a text that holds schedule blocks alone."""
    blocks = []
    for item in _items(Source(text, file)):
        if not isinstance(item, ScheduleBlock):
            raise ProgramError(f"only schedules belong here, but {item.name} is a def", item.span)
        blocks.append(item)
    return tuple(blocks)


def _items(source: Source) -> list[Definition | Helper | ScheduleBlock]:
    check_brackets(source)
    try:
        tree = _lark().parse(source.text)
    except UnexpectedInput as error:
        raise diagnose(error, source) from None
    return AstBuilder(source).items(tree)


@cache
def _lark() -> Lark:
    # Lark's own cache stays off: it unpickles from a shared folder.
    grammar = files("nautilus.lang").joinpath("nau.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", propagate_positions=True)
