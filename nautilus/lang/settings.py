"""The values that users give to sizes, scalars and types in text, as in `M=4096`."""

from contextlib import suppress

Setting = bool | int | float | str


def parse_setting(text: str) -> Setting:
    """Reads a number or a truth value. Any other text, such as the name of a type, stays text."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)
