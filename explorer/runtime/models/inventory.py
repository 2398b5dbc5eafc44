"""The rows of a live model's tables: its tensors, its modules with their parameter counts, and its memory."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from explorer.graph.inventory import MemoryRow, ModuleRow, StatsRow, under_each_module
from explorer.graph.model import Shape
from explorer.runtime._torch import script
from explorer.runtime._torch.modules import is_persistent
from explorer.runtime._torch.pytree import tree_leaves
from explorer.runtime.core import distributed, statistics
from explorer.runtime.core.arguments import PLAIN_TENSORS
from explorer.runtime.core.sizes import memory_key, nbytes
from explorer.runtime.models import members
from explorer.runtime.models.members import STATE_KINDS, StateEntry

_USES = ("parameter", "buffer", "grad", "state")


def tensor_columns(entries: Sequence[StateEntry], optimizer: Optimizer | None) -> dict[str, Sequence[object]]:
    """The fields of a `TensorRow` for each tensor, by column because that is twice as fast. No data is read."""
    tensors = [entry.tensor for entry in entries]
    gradients = list(map(gradient_of, tensors))
    shapes = list(map(_shape, tensors))
    placements = [None if type(tensor) in PLAIN_TENSORS else distributed.placement(tensor) for tensor in tensors]
    rates, unknown = _learning_rates(optimizer), [None] * len(tensors)
    states = {key: _state_bytes(state) for key, state in _states(optimizer).items()}
    return {
        "name": [entry.names[0] for entry in entries],
        "module": [entry.path for entry in entries],
        "shape": shapes,
        "dtype": [_text(tensor.dtype) for tensor in tensors],
        "device": [_text(tensor.device) for tensor in tensors],
        "numel": [None if shape is None else tensor.numel() for shape, tensor in zip(shapes, tensors, strict=True)],
        "nbytes": list(map(nbytes, tensors)),
        "stop_gradient": [not tensor.requires_grad for tensor in tensors],
        "tied_to": _other_names(entries),
        "training": [getattr(entry.owner, "training", None) for entry in entries],  # Frozen TorchScript has none.
        "has_grad": [gradient is not None for gradient in gradients],
        "grad_bytes": [0 if gradient is None else nbytes(gradient) for gradient in gradients],
        "in_optimizer": [id(tensor) in rates for tensor in tensors] if optimizer else unknown,
        "optimizer_bytes": [states.get(id(tensor), 0) for tensor in tensors] if optimizer else unknown,
        "lr": list(map(rates.get, map(id, tensors))),
        "persistent": [is_persistent(entry.owner, entry.attribute) for entry in entries],
        "placement": [placed and placed[0] for placed in placements],
        "local_shape": [placed and placed[1] for placed in placements],
        "uses": unknown,
    }


def _other_names(entries: Sequence[StateEntry]) -> list[str | None]:
    """Each tensor's further names, and those of any other tensor over the same memory."""
    keys = [memory_key(entry.tensor) for entry in entries]
    sharing: dict[Hashable, list[str]] = defaultdict(list)
    for key, entry in zip(keys, entries, strict=True):
        sharing[key] += entry.names
    others = (
        [name for name in sharing[key] if name != entry.names[0]] for key, entry in zip(keys, entries, strict=True)
    )
    return [", ".join(names) or None for names in others]


def stats_rows(entries: Sequence[StateEntry]) -> list[tuple[StatsRow, StatsRow]]:
    """The statistics of each tensor and of its gradient, with one transfer per device."""
    tensors = [tensor for entry in entries for tensor in (entry.tensor, gradient_of(entry.tensor))]
    summaries = statistics.summarise([None if tensor is None else statistics.reduce(tensor) for tensor in tensors])
    rows = [StatsRow(found.norm, *structs.astuple(found.stats)) if found else StatsRow() for found in summaries]
    return list(zip(rows[::2], rows[1::2], strict=True))


def module_rows(root: nn.Module) -> list[ModuleRow]:
    """A row for each distinct module, parents first."""
    entries = [(kind, entry) for kind in STATE_KINDS for entry in members.state(root, kind)]
    below = under_each_module(
        (entry.names, memory_key(entry.tensor), _counts(kind, entry.tensor)) for kind, entry in entries
    )
    paths: dict[int, tuple[nn.Module, list[str]]] = {}
    for path, module in members.by_path(root).items():
        paths.setdefault(id(module), (module, []))[1].append(path)
    rows = []
    for module, (path, *others) in paths.values():
        parameters, trainable, size = (_total(counts[at] for counts in below[path].values()) for at in range(3))
        depth, training = members.depth_of(path), getattr(module, "training", None)
        name, type_name, tied_to = path.rpartition(".")[2], script.type_name(module), ", ".join(others) or None
        rows.append(ModuleRow(path, name, type_name, depth, training, parameters, trainable, size, tied_to))
    return rows


def _counts(kind: members.StateKind, tensor: Tensor) -> tuple[int | None, int | None, int | None]:
    """What a tensor adds to a module's parameters, trainable parameters and bytes."""
    if kind == "buffer":
        return 0, 0, nbytes(tensor)
    numel = None if is_lazy(tensor) else tensor.numel()
    return numel, numel if tensor.requires_grad else 0, nbytes(tensor)


def child_rows(root: nn.Module) -> list[ModuleRow]:
    """A row for each distinct child, under its own name even if the walk first found it deeper in the model."""
    rows = []
    for row in module_rows(root):
        paths = (row.module, *(row.tied_to.split(", ") if row.tied_to else ()))
        if own := next((path for path in paths if path and "." not in path), None):
            others = ", ".join(path for path in paths if path != own) or None
            rows.append(structs.replace(row, module=own, name=own, depth=1, tied_to=others))
    return rows


def memory_rows(root: nn.Module, optimizer: Optimizer | None) -> list[MemoryRow]:
    """Bytes by device and dtype. Memory that several tensors share counts once."""
    sizes: dict[tuple[str, str], dict[str, list[int | None]]] = defaultdict(lambda: defaultdict(list))
    seen: dict[Hashable, Tensor] = {}  # Keeping the tensors alive keeps their addresses distinct.
    for use, tensor in _tensors_by_use(root, optimizer):
        if (key := memory_key(tensor)) not in seen and not is_lazy(tensor):  # A lazy tensor holds nothing yet.
            seen[key] = tensor
            sizes[_text(tensor.device), _text(tensor.dtype)][use].append(nbytes(tensor))
    rows = []
    for (device, dtype), by_use in sorted(sizes.items()):
        parameters, buffers, gradients, state = (_total(by_use[use]) for use in _USES)
        total = _total([parameters, buffers, gradients, state])
        rows.append(MemoryRow(device, dtype, parameters, buffers, gradients, state if optimizer else None, total))
    return rows


def gradient_of(tensor: Tensor) -> Tensor | None:
    """A tensor's gradient, without the warning that asking a non-leaf gives."""
    return tensor.grad if tensor.is_leaf else None


def _tensors_by_use(root: nn.Module, optimizer: Optimizer | None) -> Iterator[tuple[str, Tensor]]:
    states = _states(optimizer)
    for kind in STATE_KINDS:
        for entry in members.state(root, kind):
            yield kind, entry.tensor
            if (gradient := gradient_of(entry.tensor)) is not None:
                yield "grad", gradient
            for state in _tensors_in(states.get(id(entry.tensor))):
                yield "state", state


def _shape(tensor: Tensor) -> Shape | None:
    try:
        return tuple(tensor.shape)
    except (RuntimeError, ValueError):  # It is lazy or ragged.
        return None if is_lazy(tensor) else (tensor.size(0), *[None] * (tensor.dim() - 1))


@cache
def _text(value: torch.dtype | torch.device) -> str:
    return str(value).removeprefix("torch.")


def _total(sizes: Iterable[int | None]) -> int | None:
    """The sum, which is unknown if any part is."""
    listed = list(sizes)
    return None if None in listed else sum(filter(None, listed))


def _learning_rates(optimizer: Optimizer | None) -> dict[int, float | None]:
    rates: dict[int, float | None] = {}
    for group in optimizer.param_groups if optimizer else ():
        rate: Any = group.get("lr")
        if isinstance(rate, Tensor):  # Fetching a rate from a GPU would synchronise.
            rate = rate.reshape(()).tolist() if rate.is_cpu else None
        rates.update(dict.fromkeys(map(id, group["params"]), rate))
    return rates


def _state_bytes(state: Any) -> int | None:
    """The bytes of one parameter's optimizer state. The loop is a fast path for a dict of dense tensors."""
    total = 0
    for tensor in state.values() if type(state) is dict else [state]:
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return _total(map(nbytes, _tensors_in(state)))
        total += tensor.nbytes
    return total


def _states(optimizer: Optimizer | None) -> dict[int, Any]:
    return {id(parameter): state for parameter, state in optimizer.state.items()} if optimizer else {}


def _tensors_in(state: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]
