"""The modules, tensors, attributes and methods of a live model, found without running any of its code."""

import contextlib
import inspect
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from explorer.graph.errors import ExplorerValueError
from explorer.graph.inventory import AttributeRow, MethodRow
from explorer.runtime._torch import modules, quantization, script
from explorer.runtime._torch.modules import registered

StateKind = Literal["parameter", "buffer"]
_ModulePath = TypeVar("_ModulePath")

STATE_KINDS: tuple[StateKind, ...] = ("parameter", "buffer")
_NOT_IN_STATE_DICT = (*modules.WRAPPED_CHILDREN, quantization.HELPER)
_BOOKKEEPING = modules.BOOKKEEPING | modules.COMPILE_ATTRIBUTES


class StateEntry(Struct, gc=False):
    """A distinct parameter or buffer, the module in which it was first found, and all its names."""

    tensor: Tensor
    path: str
    owner: nn.Module
    attribute: str
    names: list[str]


def join(path: str, name: str) -> str:
    """The name of a member of the module at `path`."""
    return f"{path}.{name}" if path else name


def depth_of(path: str) -> int:
    """How many levels below the root the module at `path` is."""
    return path.count(".") + 1 if path else 0


def walk_from(
    root: nn.Module, start: _ModulePath, extend: Callable[[_ModulePath, str], _ModulePath]
) -> list[tuple[_ModulePath, nn.Module]]:
    """Every path to every module, parents first. `extend` gives a child's path from its parent's and its name.

    A child that is also an ancestor is skipped.
    """
    found: list[tuple[_ModulePath, nn.Module]] = []
    pending: list[tuple[_ModulePath, nn.Module, tuple[int, ...]]] = [(start, root, (id(root),))]
    while pending:
        path, module, ancestors = pending.pop()
        found.append((path, module))
        for name, child in reversed(registered(module, "module").items()):
            if child is not None and id(child) not in ancestors:
                pending.append((extend(path, name), child, (*ancestors, id(child))))
    return found


def walk(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Every module at each of its paths, parents first. The paths are spelled as in `state_dict`."""
    return walk_from(root, "", lambda path, name: path if name in _NOT_IN_STATE_DICT else join(path, name))


def by_path(root: nn.Module) -> dict[str, nn.Module]:
    """The module at each path. Where a wrapper and its child share a path, this is the wrapper."""
    found: dict[str, nn.Module] = {}
    for path, module in walk(root):
        found.setdefault(path, module)
    return found


def state(root: nn.Module, kind: StateKind, *, packed: bool = True) -> list[StateEntry]:
    """The distinct parameters or buffers. With `packed`, the parameters include copies of quantized weights."""
    found: dict[int, StateEntry] = {}
    owned: dict[int, list[tuple[str, Tensor | None]]] = {}  # by module, so that a shared one is unpacked only once
    for path, module in walk(root):
        if (own := owned.get(id(module))) is None:
            own = owned[id(module)] = list(registered(module, kind).items())
            if packed and kind == "parameter":
                own += packed_weights(module)
        prefix = f"{path}." if path else ""
        for name, tensor in own:
            if id(tensor) in found:
                found[id(tensor)].names.append(prefix + name)
            elif tensor is not None:
                found[id(tensor)] = StateEntry(tensor, path, module, name, [prefix + name])
    return list(found.values())


def packed_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Copies of a quantized module's own weights."""
    if "quantized" in type(module).__module__ or script.is_scripted(module):
        own = _own_attributes(module)
        for name, value in own.items():
            if quantization.is_packed(value):
                yield from quantization.unpack(name, value, own.get("dtype"))


def attributes(root: nn.Module) -> list[AttributeRow]:
    """The attributes that are neither parameters, buffers, modules nor torch's bookkeeping."""
    rows, seen = [], set()
    for path, module in walk(root):
        if id(module) in seen:
            continue
        seen.add(id(module))
        for name, value in _own_attributes(module).items():
            is_registered = any(name in registered(module, kind) for kind in modules.REGISTRIES)
            if not (is_registered or name in _BOOKKEEPING or quantization.is_packed(value)):
                rows.append(AttributeRow(join(path, name), path, type(value).__name__, describe(value)))
    return rows


def _own_attributes(module: nn.Module) -> Mapping[str, object]:
    return script.attributes(module) if script.is_scripted(module) else vars(module)


class _BriefRepr(reprlib.Repr):
    """A short `repr` that reads no tensor. An unknown object shows only its class, since it may hold a tensor."""

    def repr_instance(self, value: object, level: int) -> str:
        if isinstance(value, Tensor):
            shape = "?" if is_lazy(value) or value.is_nested else ", ".join(map(str, value.shape))
            return f"{str(value.dtype).removeprefix('torch.')}[{shape}]"
        if isinstance(value, bool | float | complex | bytes | None | torch.dtype | torch.device | torch.Size):
            return super().repr_instance(value, level)
        if isinstance(value, dict | list | tuple):
            return self.repr1(dict(value) if isinstance(value, dict) else list(value), level)
        return f"<{value.__qualname__ if inspect.isroutine(value) else type(value).__name__}>"


def describe(value: object) -> str:
    """A value in brief, with only the dtype and shape of any tensor in it."""
    brief = _BriefRepr()
    brief.maxstring = brief.maxother = 80
    return brief.repr(value)


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside `torch.compile`, data-parallel and checkpoint wrappers."""
    names = [modules.COMPILED_CHILD, *modules.WRAPPED_CHILDREN]
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        names.append("module")
    children = registered(module, "module")
    inner = [children[name] for name in names if name in children]
    return unwrapped(inner[0]) if inner and inner[0] is not None else module


def methods(root: nn.Module) -> list[MethodRow]:
    """The compiled methods of a TorchScript module, or the public ones that an eager module adds to `nn.Module`."""
    module = unwrapped(root)
    if script.is_scripted(module):
        compiled = script.methods(module)
        return [MethodRow(name, str(method.schema).removeprefix(name), True) for name, method in compiled.items()]
    rows = []
    for name in sorted(dir(type(module)), key=lambda name: (name != "forward", name)):
        function = inspect.getattr_static(type(module), name)
        inherited = hasattr(nn.Module, name) and (name != "forward" or function is nn.Module.forward)
        if inspect.isfunction(function) and not name.startswith("_") and not inherited:
            signature = None
            with contextlib.suppress(ValueError, TypeError):
                signature = str(inspect.signature(getattr(module, name)))
            rows.append(MethodRow(name, signature, False))
    return rows


def method(root: nn.Module, name: str) -> Callable[..., Any]:
    """A method by name. `forward` is the call of the module itself, so that its hooks and wrappers run."""
    if name == "forward":
        return root
    found = getattr(unwrapped(root), name, None) if isinstance(name, str) else None
    if not callable(found):
        known = ", ".join(row.name for row in methods(root)) or "none"
        raise ExplorerValueError(f"{script.type_name(unwrapped(root))} has no method {name!r}. It has: {known}.")
    return found  # type: ignore[no-any-return]
