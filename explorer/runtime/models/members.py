"""The modules, tensors, attributes and methods of a live model, found without running any of its code."""

import contextlib
import inspect
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from explorer.graph.errors import ExplorerValueError
from explorer.graph.inventory import AttributeRow, MethodRow
from explorer.runtime.models import packed, script

Kind = Literal["parameter", "buffer"]

# Checkpointing and FSDP leave these wrappers out of `state_dict`, and quantized layers keep weights in a helper.
_WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_UNNAMED = (*_WRAPPED, "_packed_params")
_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_compiled_call_impl", "__overloads__"}  # compiling leaves these


def join(path: str, name: str) -> str:
    """The name of a member of the module at `path`."""
    return f"{path}.{name}" if path else name


def walk(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Every path to every module, parents first. A module that refers to one of its ancestors ends the path."""
    found: list[tuple[str, nn.Module]] = []
    around: set[int] = set()

    def visit(path: str, module: nn.Module) -> None:
        found.append((path, module))
        around.add(id(module))
        for name, child in module._modules.items():
            if child is not None and id(child) not in around:
                visit(path if name in _UNNAMED else join(path, name), child)
        around.remove(id(module))

    visit("", root)
    return found


def by_path(root: nn.Module) -> dict[str, nn.Module]:
    """The module at each path. One that `state_dict` leaves out is part of the module around it."""
    found: dict[str, nn.Module] = {}
    for path, module in walk(root):
        found.setdefault(path, module)
    return found


def tensors(root: nn.Module, kind: Kind) -> dict[str, Tensor]:
    """The registered parameters or buffers under each of their names."""
    return {
        join(path, name): tensor
        for path, module in walk(root)
        for name, tensor in (module._parameters if kind == "parameter" else module._buffers).items()
        if tensor is not None
    }


def packed_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Copies of a quantized module's own weights."""
    if "quantized" in type(module).__module__ or script.is_scripted(module):
        own = _own_attributes(module)
        for name, value in own.items():
            if packed.is_packed(value):
                yield from packed.unpack(name, value, own.get("dtype"))


def attributes(root: nn.Module) -> list[AttributeRow]:
    """The attributes that are neither parameters, buffers, modules nor torch's bookkeeping."""
    rows, seen = [], set()
    for path, module in walk(root):
        if id(module) in seen:
            continue
        seen.add(id(module))
        for name, value in _own_attributes(module).items():
            registered = name in module._parameters or name in module._buffers or name in module._modules
            if not (registered or name in _BOOKKEEPING or packed.is_packed(value)):
                rows.append(AttributeRow(join(path, name), path, type(value).__name__, describe(value)))
    return rows


def _own_attributes(module: nn.Module) -> Mapping[str, object]:
    return script.attributes(module) if script.is_scripted(module) else vars(module)


class _Brief(reprlib.Repr):
    """A short `repr` that reads no tensor. An unknown object may hold one, so it shows only its class."""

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
    brief = _Brief()
    brief.maxstring = brief.maxother = 80
    return brief.repr(value)


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside `torch.compile`, data-parallel and checkpoint wrappers."""
    names = ["_orig_mod", *_WRAPPED]
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        names.append("module")
    inner = [module._modules[name] for name in names if name in module._modules]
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
