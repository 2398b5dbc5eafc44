"""The abstract values of the interpreter, which say whose memory a variable may share.

An *origin* names one piece of memory: an input of `forward`, a member of `ctx`, or the syntax node that allocates it.
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any


class UnsupportedSource(Exception):
    """The source does something that cannot be followed safely. The message says what."""


@dataclass(frozen=True)
class Aliases:
    """A value that may share memory with the tensors in `origins`. A `container` may be a list or dict of them."""

    origins: frozenset[Hashable] = frozenset()
    container: bool = False


class Constant:
    """A global, a literal, or an attribute of a module or a class. Compared by identity, to run no user code."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class FunctionContext:
    """The Function's `ctx`."""


AbstractValue = Aliases | Constant | FunctionContext | tuple["AbstractValue", ...]
NOTHING = Aliases()
CONTEXT = FunctionContext()
GLOBALS = "globals"  # the origin of globals, which backward can reach without `ctx`


def alias_of(origin: Hashable) -> Aliases:
    """A value that is the tensor `origin` and no other."""
    return Aliases(frozenset([origin]))


def origins(*values: AbstractValue) -> frozenset[Hashable]:
    """All the tensors that these values may share memory with."""
    found: set[Hashable] = set()
    for value in values:
        if isinstance(value, FunctionContext):
            raise UnsupportedSource("`ctx` goes to code that cannot be followed")
        if isinstance(value, tuple):
            found |= origins(*value)
        elif isinstance(value, Aliases):
            found |= value.origins
        elif type(value.value) not in (bool, int, float, str, type(None)):
            found.add(GLOBALS)
    return frozenset(found)


def is_container(value: AbstractValue) -> bool:
    """Whether `value` may be a tuple, list or dict of tensors."""
    return isinstance(value, tuple) or (isinstance(value, Aliases) and value.container)


def join(a: AbstractValue | None, b: AbstractValue) -> AbstractValue:
    """A value that covers both `a` and `b`, as after an `if`. `a` may be missing."""
    if a is None or a == b:
        return b
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple(map(join, a, b))
    return Aliases(origins(a, b), is_container(a) or is_container(b))


def part_of(whole: AbstractValue) -> Aliases:
    """Some attribute, item or slice of `whole`."""
    return Aliases(origins(whole), is_container(whole))


def member_of(items: AbstractValue) -> AbstractValue:
    """A value that covers every element of `items`."""
    return functools.reduce(join, items) if isinstance(items, tuple) and items else part_of(items)


def unpacked(value: AbstractValue, count: int, star: int | None) -> list[AbstractValue]:
    """What each of `count` targets gets from `value`. `star` is the position of a starred one."""
    if isinstance(value, tuple) and star is None and len(value) == count:
        return list(value)
    if isinstance(value, tuple) and star is not None and len(value) >= count - 1:
        end = len(value) - (count - star - 1)
        return [*value[:star], value[star:end], *value[end:]]
    return [member_of(value)] * count
