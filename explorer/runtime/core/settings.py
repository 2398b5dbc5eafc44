"""The Python values that steer traced code, in a form that can be kept and compared with what they are later."""

import argparse
import enum
import itertools
import numbers
import sys
from collections.abc import Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from explorer.runtime._torch.modules import MODULE_TABLES, all_registered, hook_count, module_vars
from explorer.runtime.core import search
from explorer.runtime.core.paths import Path, attributes_of
from explorer.runtime.core.scope import Scope, resolve
from explorer.runtime.core.sizes import MIB

SCALARS = (numbers.Number, str)
STRUCTURE = "<structure>"  # among a module's settings: its class, its members' names and the number of its hooks
_PLAIN = frozenset({bool, int, float, str, type(None)})
_BY_VALUE = (*SCALARS, type(None), enum.Enum, torch.dtype, torch.device)
_MOST_PARTS = 500


def settings_of(owner: object) -> dict[str, Any]:
    """A module's plain attributes and its structure, or the plain entries of an optimizer's groups, by name."""
    if not issubclass(type(owner), torch.nn.Module):
        groups = enumerate(attributes_of(owner).get("param_groups", ()))
        named = {f'param_groups[{at}]["{name}"]': value for at, group in groups for name, value in group.items()}
        return _plain_entries(named)
    parameters, _, children = all_registered(owner)
    names = [name for name, tensor in parameters.items() if tensor is not None]
    settings = _plain_entries(module_vars(owner))
    settings[STRUCTURE] = type(owner).__name__, tuple(children.keys()), tuple(names), hook_count(owner)
    return settings


def _plain_entries(entries: dict[str, Any]) -> dict[str, Any]:
    """The entries that are a number, a string, None or a tuple of those."""
    plain = {}
    for name in itertools.filterfalse(MODULE_TABLES.__contains__, entries):
        value = entries[name]
        if type(value) in _PLAIN or (type(value) is tuple and _PLAIN.issuperset(map(type, value))):
            plain[name] = value
    return plain


def summary_of(value: Any) -> list[Any]:
    """The first few hundred plain parts of a container, a function or a configuration object. It holds none of them."""
    return list(itertools.islice(_parts(value, 4), _MOST_PARTS))


def summary_at(path: Path, scope: Scope) -> list[Any] | None:
    """The summary of what a path leads to now; None if it leads nowhere."""
    try:
        return summary_of(resolve(path, scope))
    except LookupError:
        return None


def _parts(value: Any, depth: int) -> Iterator[Any]:
    cls, numpy = type(value), sys.modules.get("numpy")
    members: Any = ()
    if issubclass(cls, _BY_VALUE):
        yield repr(value)
    elif issubclass(cls, (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)):  # these are compared in other ways
        yield "torch"
    elif cls in (list, tuple, dict):
        yield len(value)
        members = itertools.chain.from_iterable(value.items()) if cls is dict else value
    elif cls is FunctionType:
        yield value.__code__
        shared = (value.__globals__.get(name) for name in value.__code__.co_names)
        scalars = [each for each in shared if issubclass(type(each), SCALARS)]
        members = (value.__defaults__, *scalars, *map(_contents, value.__closure__ or ()))
    elif numpy and cls is numpy.ndarray:
        yield value.shape, value.nbytes <= MIB and xxh3_64_intdigest(value.tobytes())
    elif cls in (SimpleNamespace, argparse.Namespace) or search.is_users(cls.__module__):
        members = [attributes_of(value)]
    else:
        yield value.__name__ if cls is type(len) else cls.__name__
    for member in members if depth else ():
        yield from _parts(member, depth - 1)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet bound
        return None
