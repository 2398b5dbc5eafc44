"""Decodes `Op.attributes`, which stores an operator's non-tensor arguments as text, so that analyses compare values."""

import contextlib
import functools
import re

from explorer.graph.model import Op

Argument = bool | int | float | str | None | tuple["Argument", ...]

_CONSTANTS = {"True": True, "False": False, "None": None}
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def arguments(op: Op) -> dict[str, Argument]:
    """The non-tensor arguments by name. Any but a number, bool, None or flat list stays a string, as a dtype does.

    >>> arguments(Op("aten.sum.dim_IntList", 0, attributes=(("dim", "[0, -1]"), ("keepdim", "True"))))
    {'dim': (0, -1), 'keepdim': True}
    """
    return {name: _decode(text) for name, text in op.attributes}


def argument_text(argument: Argument) -> str:
    """An argument as `Op.attributes` spells it."""
    return f"[{', '.join(map(argument_text, argument))}]" if isinstance(argument, tuple) else str(argument)


@functools.lru_cache(maxsize=4096)
def _decode(text: str) -> Argument:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
        return tuple(_decode(part) for part in text[1:-1].split(", ") if part)
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return _ADDRESS.sub("", text)  # an object's address differs from run to run
