"""How many bytes a tensor holds on this process, whatever its kind."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from explorer.runtime._torch.dispatch import no_torch_dispatch, no_torch_function
from explorer.runtime._torch.tensors import SPARSE_PARTS, FakeTensor, address_of, is_zero_tensor
from explorer.runtime.core.arguments import PLAIN_TENSORS

MIB = 2**20
_PACKED = (torch.quint4x2, torch.quint2x4)


def nbytes(tensor: Tensor) -> int | None:
    """The bytes of a tensor's elements, or None if they are not known. It reads no data and never raises.

    A sparse tensor counts its indices and values, a sharded one its local shard, and a meta one what it would take.

    >>> nbytes(torch.eye(100)), nbytes(torch.eye(100).to_sparse())
    (40000, 2000)
    """
    try:
        if type(tensor) in PLAIN_TENSORS and tensor.layout is torch.strided and not tensor.is_quantized:
            return tensor.nbytes
        # Asking for a tensor's parts is an operator, which neither a mode nor a subclass should notice.
        with no_torch_function():
            return _special_nbytes(tensor)
    except Exception:
        return None


def memory_key(tensor: Tensor) -> Hashable:
    """Equal for live tensors over the same memory, as after `b.weight.data = a.weight.data`."""
    if type(tensor) not in PLAIN_TENSORS and type(tensor) is not FakeTensor:
        return id(tensor)
    try:
        storage, size = tensor.untyped_storage(), tensor.nbytes
        has_data = not (tensor.is_meta or type(tensor) is FakeTensor)
        if not size or type(size) is not int or (has_data and not storage.data_ptr()):
            return id(tensor)
        start = tensor.data_ptr() if has_data else (address_of(storage), tensor.storage_offset())
        # A row and a column of one matrix start together, and share only that corner.
        return start, size, storage.device, is_dense(tensor) or (tensor.shape, tensor.stride())
    except RuntimeError:  # it has no single block of memory
        return id(tensor)


def span_of(tensor: Tensor) -> int:
    """The number of storage elements from a dense tensor's first element to its last, gaps included."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def is_dense(tensor: Tensor) -> bool:
    """Whether a strided tensor's elements fill a block of memory, each once and in any order."""
    if tensor.is_contiguous():
        return True
    filled = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != filled:
            return False
        filled *= size
    return True


def unexpanded(tensor: Tensor) -> Tensor:
    """A view of a dense tensor with one element along each dimension that only repeats; itself if there is none."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def is_released(tensor: Tensor) -> bool:
    """Whether a tensor's storage was shrunk under it, as sharding and offloading do. Reading it would crash."""
    if type(tensor) not in PLAIN_TENSORS or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    needed = (tensor.storage_offset() + span_of(tensor)) * tensor.element_size()
    return tensor.numel() > 0 and not is_zero_tensor(tensor) and tensor.untyped_storage().nbytes() < needed


def _special_nbytes(tensor: Tensor) -> int | None:
    if is_lazy(tensor):
        return None
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return _total([part for part in parts if isinstance(part, Tensor)])
    if hasattr(type(tensor), "local_shards"):
        return _total([shard.tensor for shard in tensor.local_shards()])  # type: ignore[attr-defined]
    if tensor.layout in SPARSE_PARTS:
        with no_torch_dispatch(), torch.no_grad():
            return _total([part(tensor) for part in SPARSE_PARTS[tensor.layout]])
    if tensor.dtype in _PACKED:
        return tensor.untyped_storage().nbytes()
    size = tensor.numel() * tensor.element_size()
    return size if isinstance(size, int) else None


def _total(parts: list[Tensor]) -> int | None:
    sizes = [nbytes(part) for part in parts]
    return None if None in sizes else sum(size or 0 for size in sizes)
