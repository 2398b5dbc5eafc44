"""The sizes of a live model's tensors, gradients and optimizer state."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from explorer.graph.inventory import MemoryRow, ModuleRow, StatsRow, TensorRow
from explorer.graph.model import Shape
from explorer.runtime import distributed, members, script, statistics
from explorer.runtime.sizes import nbytes

_PLAIN = (nn.Parameter, Tensor)


class Held(NamedTuple):
    """A distinct tensor, where it was first found, and every name that leads to it."""

    tensor: Tensor
    path: str
    owner: nn.Module
    attribute: str
    names: list[str]


def held(root: nn.Module, kind: members.Kind) -> list[Held]:
    """The distinct parameters, quantized ones among them, or the distinct buffers."""
    found: dict[int, Held] = {}
    owned: dict[int, list[tuple[str, Tensor | None]]] = {}
    for path, module in members.walk(root):
        if (own := owned.get(id(module))) is None:
            own = owned[id(module)] = (
                [*module._parameters.items(), *members.packed_weights(module)]
                if kind == "parameter"
                else list(module._buffers.items())
            )
        prefix = f"{path}." if path else ""
        for name, tensor in own:
            if id(tensor) in found:
                found[id(tensor)].names.append(prefix + name)
            elif tensor is not None:
                found[id(tensor)] = Held(tensor, path, module, name, [prefix + name])
    return list(found.values())


def tensor_rows(entries: Sequence[Held], optimizer: Optimizer | None) -> list[TensorRow]:
    """A row for each tensor. Nothing is read but metadata."""
    rates, states = _learning_rates(optimizer), _states(optimizer)
    places = [_place(entry.tensor) for entry in entries]
    sharing: dict[Hashable, list[str]] = {}
    for place, entry in zip(places, entries, strict=True):
        sharing[place] = sharing[place] + entry.names if place in sharing else entry.names
    rows = []
    for place, (tensor, path, owner, attribute, names) in zip(places, entries, strict=True):
        gradient, key, aliases = gradient_of(tensor), id(tensor), sharing[place]
        shape, numel = _extent(tensor)
        placement = (type(tensor) not in _PLAIN and distributed.placement(tensor)) or (None, None)
        row = TensorRow(
            names[0],
            path,
            shape,
            _text(tensor.dtype),
            _text(tensor.device),
            numel,
            nbytes(tensor),
            not tensor.requires_grad,
            tuple(name for name in aliases if name != names[0]) if len(aliases) > 1 else (),
            getattr(owner, "training", None),  # Freezing a TorchScript module removes it.
            gradient is not None,
            0 if gradient is None else nbytes(gradient),
            None if optimizer is None else key in rates,
            None if optimizer is None else _total(map(nbytes, states.get(key, ()))),
            rates.get(key),
            attribute not in owner._non_persistent_buffers_set,
            *placement,
        )
        rows.append(row)
    return rows


def stats_rows(tensors: Sequence[Tensor | None]) -> list[StatsRow]:
    """The statistics of each tensor, with one transfer per device."""
    summaries = statistics.summarise([None if tensor is None else statistics.reduce(tensor) for tensor in tensors])
    return [StatsRow(found.norm, *structs.astuple(found.stats)) if found else StatsRow() for found in summaries]


def module_rows(root: nn.Module) -> list[ModuleRow]:
    """A row for each distinct module, parents first."""
    below: dict[str, dict[Hashable, tuple[int | None, int | None, int | None]]] = defaultdict(dict)
    for kind in ("buffer", "parameter"):
        for entry in held(root, kind):
            numel = _extent(entry.tensor)[1] if kind == "parameter" else 0
            counts = numel, numel if entry.tensor.requires_grad else 0, nbytes(entry.tensor)
            place = _place(entry.tensor)
            for name in entry.names:
                while name:
                    name = name.rpartition(".")[0]
                    below[name][place] = counts
    paths: dict[int, tuple[nn.Module, list[str]]] = {}
    for path, module in members.by_path(root).items():
        paths.setdefault(id(module), (module, []))[1].append(path)
    rows = []
    for module, (path, *others) in paths.values():
        parameters, trainable, size = (_total(counts[at] for counts in below[path].values()) for at in range(3))
        depth, training = path.count(".") + bool(path), getattr(module, "training", None)
        name, type_name = path.rpartition(".")[2], script.type_name(module)
        rows.append(ModuleRow(path, name, type_name, depth, training, parameters, trainable, size, tuple(others)))
    return rows


def child_rows(root: nn.Module) -> list[ModuleRow]:
    """A row for each distinct child, under its own name even if it was first met deeper down."""
    rows = []
    for row in module_rows(root):
        paths = (row.module, *row.tied_to)
        if own := next((path for path in paths if path and "." not in path), None):
            others = tuple(path for path in paths if path != own)
            rows.append(structs.replace(row, module=own, name=own, depth=1, tied_to=others))
    return rows


def memory_rows(root: nn.Module, optimizer: Optimizer | None) -> list[MemoryRow]:
    """Bytes by device and dtype. Memory that several tensors share counts once."""
    sizes: dict[tuple[str, str], list[list[int | None]]] = defaultdict(lambda: [[], [], [], []])
    seen: dict[Hashable, Tensor] = {}  # It holds the tensors, so that no address is used twice.
    for column, tensor in _memory_holders(root, optimizer):
        if (place := _place(tensor)) not in seen and not is_lazy(tensor):  # A lazy tensor holds nothing yet.
            seen[place] = tensor
            sizes[_text(tensor.device), _text(tensor.dtype)][column].append(nbytes(tensor))
    rows = []
    for (device, dtype), columns in sorted(sizes.items()):
        parameters, buffers, gradients, state = map(_total, columns)
        total = _total([parameters, buffers, gradients, state])
        rows.append(MemoryRow(device, dtype, parameters, buffers, gradients, state if optimizer else None, total))
    return rows


def gradient_of(tensor: Tensor) -> Tensor | None:
    """A tensor's gradient, without the warning that asking a non-leaf gives."""
    return tensor.grad if tensor.is_leaf else None


def _memory_holders(root: nn.Module, optimizer: Optimizer | None) -> Iterator[tuple[int, Tensor]]:
    states = _states(optimizer)
    for column, entries in enumerate((held(root, "parameter"), held(root, "buffer"))):
        for entry in entries:
            yield column, entry.tensor
            if (gradient := gradient_of(entry.tensor)) is not None:
                yield 2, gradient
            for state in states.get(id(entry.tensor), ()):
                yield 3, state


def _extent(tensor: Tensor) -> tuple[Shape | None, int | None]:
    if type(tensor) not in _PLAIN and is_lazy(tensor):
        return None, None
    if tensor.is_nested:
        return (tensor.size(0), *[None] * (tensor.dim() - 1)), tensor.numel()
    return tuple(tensor.shape), tensor.numel()


def _place(tensor: Tensor) -> Hashable:
    """Equal for tensors over the same memory, as after `b.weight.data = a.weight.data`."""
    if type(tensor) in _PLAIN and tensor.layout is torch.strided and (address := tensor.data_ptr()):
        return address, tensor.nbytes, tensor.get_device()
    return id(tensor)


@cache
def _text(value: torch.dtype | torch.device) -> str:
    return str(value).removeprefix("torch.")


def _total(sizes: Iterable[int | None]) -> int | None:
    total = 0
    for size in sizes:
        if size is None:
            return None
        total += size
    return total


def _learning_rates(optimizer: Optimizer | None) -> dict[int, float | None]:
    rates: dict[int, float | None] = {}
    for group in optimizer.param_groups if optimizer else ():
        rate: Any = group.get("lr")
        if isinstance(rate, Tensor):  # Fetching one from a GPU would synchronise.
            rate = rate.reshape(()).tolist() if rate.is_cpu else None
        rates.update(dict.fromkeys(map(id, group["params"]), rate))
    return rates


def _states(optimizer: Optimizer | None) -> dict[int, list[Tensor]]:
    return {
        id(parameter): [
            leaf
            for value in (state.values() if isinstance(state, dict) else [state])
            for leaf in ([value] if isinstance(value, Tensor) else tree_leaves(value))
            if isinstance(leaf, Tensor)
        ]
        for parameter, state in (optimizer.state.items() if optimizer else ())
    }
