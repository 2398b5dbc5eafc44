"""The parameters and buffers of a program that is in memory."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from explorer.graph.model import Value
from explorer.readers.arguments import Ref
from explorer.readers.builder import ProgramBuilder
from explorer.runtime.core.sizes import memory_key, nbytes
from explorer.runtime.models import members


class NamedTensor(NamedTuple):
    """A parameter or a buffer under one of its names."""

    name: str
    role: members.StateKind
    tensor: Tensor


def describe(tensor: Tensor) -> Value:
    """A real tensor's metadata."""
    return Value(
        None if is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape),
        str(tensor.dtype).removeprefix("torch."),
        not tensor.requires_grad,
        str(tensor.device),
        nbytes=nbytes(tensor),
        layout=str(tensor.layout).removeprefix("torch."),
    )


def add(builder: ProgramBuilder, tensors: Iterable[NamedTensor]) -> dict[str, Ref]:
    """Add each distinct tensor once, and give its value under each of its names."""
    tied: dict[int, list[NamedTensor]] = {}
    for each in tensors:
        tied.setdefault(id(each.tensor), []).append(each)
    refs = {}
    first_names: dict[object, str] = {}  # of the distinct tensors that lie over the same memory
    for group in tied.values():
        name, role, tensor = group[0]
        names = [each.name for each in group]
        original = first_names.setdefault((role, memory_key(tensor)), name)
        ref = builder.state(describe(tensor), names, role, alias_of=None if original == name else original)
        refs.update(dict.fromkeys(names, ref))
    return refs


def add_all(builder: ProgramBuilder, module: nn.Module) -> dict[str, Ref]:
    """Add all of a module's parameters and buffers."""
    entries = ((kind, entry) for kind in members.STATE_KINDS for entry in members.state(module, kind))
    return add(builder, [NamedTensor(name, kind, entry.tensor) for kind, entry in entries for name in entry.names])
