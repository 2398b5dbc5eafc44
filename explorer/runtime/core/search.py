"""A bounded walk over the objects that variables lead to. It runs no property, iterator or other code of the user's."""

import collections
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from explorer.runtime._torch.modules import BOOKKEEPING, registered
from explorer.runtime.core.paths import NOWHERE, Path, PathStep, attributes_of, sequence_type
from explorer.runtime.core.source import origin_of, source_of

Found = tuple[Path, Any]

VISITS = 50_000  # objects looked at by one wide search
NEARBY = 2_000  # and by one that may be repeated
ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None), set, frozenset, torch.dtype, torch.device})
_KEYS = (str, int, bool, float, type(None))
_WIDEST = 20_000
_DEEPEST = 12
# Packages whose objects lead everywhere and hold none of the user's tensors.
INFRASTRUCTURE = frozenset({
    "IPython", "ipykernel", "ipywidgets", "traitlets", "zmq", "tornado", "asyncio", "logging", "threading", "pandas",
    "numpy", "matplotlib", "explorer", "_pytest", "typing", "importlib", "_frozen_importlib",
    "_frozen_importlib_external", "google.colab",
})  # fmt: skip


def walk(roots: Iterable[Found], visits: int, *, deep: bool) -> Iterator[Found]:
    """The tensors, modules and optimizers within `visits` steps of the roots, nearest first.

    A module's registered members and an optimizer's contents are the caller's to read. Only a deep walk looks at a
    module's other attributes, and into classes.
    """
    queue = collections.deque((path, owner, 0) for path, owner in roots if type(owner) not in ATOMS)
    seen: dict[int, Any] = {}  # holds what it names, so that no id is reused meanwhile
    while queue:
        path, owner, depth = queue.popleft()
        if id(owner) in seen:
            continue
        seen[id(owner)] = owner
        cls = type(owner)
        if issubclass(cls, (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)):
            yield path, owner
            if not deep or issubclass(cls, torch.optim.Optimizer):
                continue
        if depth < _DEEPEST and visits > 0:
            # One huge container may use up only a part of what is left.
            for step, key, part in itertools.islice(_parts(owner, deep), min(_WIDEST, visits // 4 + 1)):
                visits -= 1
                if type(part) not in ATOMS:
                    queue.append((Path(path, step, key), part, depth + 1))


def objects_in(values: Iterable[Any], visits: int) -> Iterator[Any]:
    """Like a shallow `walk`, for where the paths are of no interest."""
    return (found for _, found in walk(((NOWHERE, value) for value in values), visits, deep=False))


def is_users(module_name: object) -> bool:
    """Whether a module is the user's own, and no installed one."""
    module = sys.modules.get(module_name) if type(module_name) is str else None
    if module is None or module_name == "__main__":
        return True
    file = attributes_of(module).get("__file__")
    return type(file) is str and origin_of(file) == "user"


def _parts(owner: Any, deep: bool) -> Iterator[tuple[PathStep, Any, Any]]:
    cls = type(owner)
    if cls is types.FunctionType:
        yield from _function_parts(owner)
    elif cls is types.MethodType:
        yield from (("builtin", name, getattr(owner, name)) for name in ("__self__", "__func__"))
    elif cls is functools.partial:
        yield from (("builtin", name, getattr(owner, name)) for name in ("func", "args", "keywords"))
    elif issubclass(cls, (type, types.ModuleType)):
        attributes = attributes_of(owner)
        if deep and is_users(attributes.get("__module__" if issubclass(cls, type) else "__name__")):
            yield from (("attribute", name, part) for name, part in list(attributes.items()) if name[:2] != "__")
    elif not _is_infrastructure(str(vars(cls).get("__module__"))):
        yield from _instance_parts(owner, deep)


@functools.cache
def _is_infrastructure(module: str) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in INFRASTRUCTURE) and module != "explorer.api.model"


def _instance_parts(owner: Any, deep: bool) -> Iterator[tuple[PathStep, Any, Any]]:
    cls = type(owner)
    attributes = attributes_of(owner)
    if issubclass(cls, collections.UserDict):
        owner, cls = attributes.get("data", {}), dict
    elif issubclass(cls, torch.nn.Module):
        yield from (("module", name, child) for name, child in registered(owner, "module").items())
        attributes = {name: part for name, part in attributes.items() if name not in BOOKKEEPING}
    yield from (("attribute", name, part) for name, part in list(attributes.items()))
    if issubclass(cls, dict):
        for key, part in list(itertools.islice(dict.items(owner), _WIDEST)):
            plain = type(key) in _KEYS or (type(key) is tuple and all(type(piece) in _KEYS for piece in key))
            yield "item", key, part if plain else None
    elif base := sequence_type(cls):
        fields = vars(cls).get("_fields", ())
        for index, part in enumerate(list(itertools.islice(base.__iter__(owner), _WIDEST))):
            yield ("field", (fields[index], index), part) if index < len(fields) else ("item", index, part)
    if deep:
        for index, base in enumerate(type(owner).__mro__):
            if is_users(vars(base).get("__module__", "builtins")):
                yield from (("class", (name, index), part) for name, part in list(vars(base).items()))


def _function_parts(function: types.FunctionType) -> Iterator[tuple[PathStep, Any, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield "cell", name, cell.cell_contents
        except ValueError:  # not yet bound
            continue
    if origin_of(function.__code__.co_filename) == "user":
        yield "builtin", "__defaults__", function.__defaults__
        yield "builtin", "__kwdefaults__", function.__kwdefaults__


def globals_read(frame: types.FrameType, home: dict[str, Any]) -> list[Found]:
    """The globals that a frame's function loads. Those in `home` are plain variables."""
    namespace = frame.f_globals
    names = [name for name in source_of(frame.f_code).globals_read if name in namespace]
    if namespace is home:
        return [(Path(None, "variable", name), namespace[name]) for name in names]
    module = namespace.get("__name__")
    if module not in sys.modules or attributes_of(sys.modules[module]) is not namespace:
        return []
    return [(Path(None, "global", (module, name)), namespace[name]) for name in names]
