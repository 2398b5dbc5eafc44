"""An operator's arguments as the readers hold them: constants and references to values, in any nesting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Arguments = list[tuple[str, Any]]

_TEXT_LIMIT = 200


@dataclass(frozen=True)
class Ref:
    """A value of the graph, where it appears among an operator's arguments."""

    id: int

    def __repr__(self) -> str:
        return "·"


class Unquoted(str):
    """An argument that is already text, and so is shown without quotes."""

    def __repr__(self) -> str:
        return str(self)


def named(names: Sequence[str], positional: Sequence[Any]) -> Arguments:
    """Each argument with its name, or with its position where the names run out."""
    return [(names[at] if at < len(names) else f"arg{at}", argument) for at, argument in enumerate(positional)]


def refs(argument: Any) -> Iterator[Ref]:
    """The values in a nested argument, in order."""
    if isinstance(argument, Ref):
        yield argument
    elif isinstance(argument, slice):
        yield from refs((argument.start, argument.stop, argument.step))
    elif isinstance(argument, list | tuple | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from refs(item)


def attributes(arguments: Arguments) -> tuple[tuple[str, str], ...]:
    """The text of each argument that holds a constant."""
    return tuple((name, repr(argument)[:_TEXT_LIMIT]) for name, argument in arguments if _has_constant(argument))


def _has_constant(argument: Any) -> bool:
    if isinstance(argument, list | tuple) and argument:
        return any(map(_has_constant, argument))
    return not isinstance(argument, Ref)
