"""Reads and writes the references that an object holds, without running any of the object's own code."""

import collections
import contextlib
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from explorer.runtime._torch import script
from explorer.runtime.core.paths import descriptors_of

_EMPTY = object()  # an unset slot or cell


class Accessor(NamedTuple):
    """Reads and writes one mutable part of an object as a list. A dict's list alternates keys and values."""

    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], None]


def same_objects(left: list[Any], right: list[Any]) -> bool:
    """Whether two lists hold the very same objects."""
    return len(left) == len(right) and all(map(operator.is_, left, right))


def accessors_of(owner: Any) -> Iterator[Accessor]:
    """An accessor for each mutable part of an object: its items, its `__dict__`, its slots and so on."""
    cls: Any = type(owner)
    if cls is types.CellType:
        yield _fields(owner, [types.CellType.cell_contents])
    elif cls is types.FunctionType:
        yield _fields(owner, [vars(cls)["__defaults__"], vars(cls)["__kwdefaults__"]])
    elif issubclass(cls, type):
        yield _class_attributes(owner)
        return
    elif issubclass(cls, dict):
        yield mapping(owner)
    elif base := next((base for base in (list, collections.deque, set) if issubclass(cls, base)), None):
        yield _collection(owner, base)
    elif scripted := script.value_accessors(owner):
        yield _scripted(*scripted)
    attributes, slots = descriptors_of(cls)
    if attributes:
        yield mapping(attributes.__get__(owner))
    if slots:
        yield _fields(owner, list(slots.values()))
    if issubclass(cls, torch.nn.Module):  # lazy and parametrized modules change their class
        yield _fields(owner, [vars(object)["__class__"]])


def mapping(owner: dict[Any, Any]) -> Accessor:
    """A dict's accessor. Writing never empties the dict, since it may be a namespace that other threads read."""
    base: Any = collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict

    def write(parts: list[Any]) -> None:
        keys, kept = parts[::2], set(map(id, parts[::2]))
        for key in [key for key in base.keys(owner) if id(key) not in kept]:
            base.__delitem__(owner, key)
        in_order = same_objects(list(base.keys(owner)), keys[: base.__len__(owner)])
        for key, value in zip(keys, parts[1::2], strict=True):
            if not in_order and base.__contains__(owner, key):
                base.__delitem__(owner, key)
            base.__setitem__(owner, key, value)

    return Accessor(lambda: [part for item in list(base.items(owner)) for part in item], write)


def _collection(owner: Any, base: Any) -> Accessor:
    def write(parts: list[Any]) -> None:
        base.clear(owner)
        (base.update if base is set else base.extend)(owner, parts)

    return Accessor(lambda: list(base.__iter__(owner)), write)


def _fields(owner: Any, descriptors: list[Any]) -> Accessor:
    def get(descriptor: Any) -> Any:
        try:
            return descriptor.__get__(owner)
        except (AttributeError, ValueError):
            return _EMPTY

    def write(parts: list[Any]) -> None:
        for descriptor, part in zip(descriptors, parts, strict=True):
            if part is get(descriptor):
                continue
            if part is _EMPTY:
                descriptor.__delete__(owner)
            else:
                descriptor.__set__(owner, part)

    return Accessor(lambda: list(map(get, descriptors)), write)


def _class_attributes(owner: type) -> Accessor:
    def write(parts: list[Any]) -> None:
        wanted = dict(zip(parts[::2], parts[1::2], strict=True))
        for name in vars(owner).keys() - wanted.keys():
            type.__delattr__(owner, name)
        for name, value in wanted.items():
            if vars(owner).get(name, _EMPTY) is not value:
                type.__setattr__(owner, name, value)

    return Accessor(lambda: [part for item in vars(owner).items() for part in item], write)


def _scripted(names: list[str], get: Callable[[str], Any], put: Callable[[str, Any], None]) -> Accessor:
    """TorchScript keeps a module's attributes in C++."""

    def write(parts: list[Any]) -> None:
        for name, part in zip(names, parts, strict=True):
            with contextlib.suppress(RuntimeError):  # if this type cannot be set, the code has not set it either
                put(name, part)

    return Accessor(lambda: list(map(get, names)), write)
