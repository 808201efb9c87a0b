"""What the options that all commands share ask for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nautilus.cli.options import Setting, items, settings

if TYPE_CHECKING:
    from nautilus.api.options import Options
    from nautilus.api.variants import Variants


@dataclass(frozen=True)
class Request:
    file: Path
    kernel: str | None
    given: Mapping[str, Setting]
    options: Options
    as_json: bool

    @staticmethod
    def of(
        file: Path,
        kernel: str | None,
        given: list[str] | None,
        dynamic: list[str] | None,
        target: str | None,
        device: str,
        math: str,
        as_json: bool,
    ) -> Request:
        from nautilus.api.options import Options

        return Request(file, kernel, settings(given), Options.checked(target, device, math, items(dynamic)), as_json)

    def load(self) -> Variants:
        from nautilus.api.loading import variants_of
        from nautilus.lang.syntax.parser import parse_file

        return variants_of(parse_file(self.file), self.kernel, self.options)
