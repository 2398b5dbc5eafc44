"""Replaces the tensors and MetaInfos in nested data, and leaves the original as it is."""

import collections
import copy
from collections.abc import Callable
from typing import Any

import torch

from explorer.graph.meta import MetaInfo
from explorer.runtime.core.paths import attributes_of
from explorer.runtime.fake.accessors import accessors_of, same_objects
from explorer.runtime.fake.references import CODE, STATEFUL

_LEAVES = (torch.Tensor, MetaInfo, torch.SymInt, torch.SymFloat, torch.SymBool)
_NOT_ENTERED = (*CODE, *STATEFUL)
_DEEPEST = 32


def tuple_like(original: tuple[Any, ...], members: list[Any]) -> tuple[Any, ...]:
    """A tuple of `members` that has the class of `original`, such as a named tuple."""
    cls = type(original)
    if cls is torch.Size:
        return torch.Size(members) if all(isinstance(size, int | torch.SymInt) for size in members) else tuple(members)
    if hasattr(cls, "n_sequence_fields"):  # such as `torch.return_types.max`
        return cls(members)
    rebuilt = tuple.__new__(cls, members)
    attributes_of(rebuilt).update(attributes_of(original))
    return rebuilt


def map_leaves(function: Callable[[Any], Any], structure: Any) -> Any:
    """`structure` with `function` applied to each leaf. Only the containers of a changed leaf are copied."""
    done: dict[int, tuple[Any, Any]] = {}

    def visit(part: Any, depth: int) -> Any:
        cls = type(part)
        if issubclass(cls, _LEAVES):
            return function(part)
        if id(part) not in done:
            done[id(part)] = part, part  # a cycle that leads back here gets the original
            if depth < _DEEPEST and not issubclass(cls, _NOT_ENTERED):
                done[id(part)] = part, rebuild(part, depth + 1)
        return done[id(part)][1]

    def rebuild(part: Any, depth: int) -> Any:
        if isinstance(part, tuple):
            members = [visit(member, depth) for member in part]
            return part if same_objects(members, list(part)) else tuple_like(part, members)
        before = [accessor.read() for accessor in accessors_of(part)]
        after = [[visit(member, depth) for member in members] for members in before]
        if all(map(same_objects, before, after)):
            return part
        copied = _empty_like(part)
        for accessor, members in zip(accessors_of(copied), after, strict=True):
            accessor.write(members)
        return copied

    return visit(structure, 0)


def _empty_like(original: Any) -> Any:
    """An empty object of the same class. Its constructor is avoided where possible, since it may validate fields."""
    cls: Any = type(original)
    if issubclass(cls, (collections.defaultdict, collections.deque)):
        return copy.copy(original)
    try:
        return next(base for base in cls.__mro__ if base.__module__ == "builtins").__new__(cls)
    except TypeError:
        return copy.copy(original)
