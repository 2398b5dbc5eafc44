"""Copies of tensors, within a budget."""

import contextlib

import torch

from explorer.runtime._torch.dispatch import no_modes
from explorer.runtime._torch.tensors import is_zero_tensor
from explorer.runtime.core.arguments import PLAIN_TENSORS
from explorer.runtime.core.sizes import MIB, is_released, nbytes, span_of

DEFAULT_BUDGET = 64 * MIB  # for all that replay needs: constants, nameless captures and overwritten ones
CHECK_BUDGET = 2048 * MIB  # with `check=True`, whose experiments replay the step


def copy_of(tensor: torch.Tensor, device: torch.device | str | None = None) -> torch.Tensor:
    """A detached copy, with the same strides where that costs little: kernels are chosen by them."""
    source = tensor.device
    device = source if device is None or tensor.is_meta else torch.device(device)
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
    with torch.no_grad():
        is_dense = type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided and not tensor.is_nested
        if is_dense and not tensor.is_contiguous() and not tensor.is_quantized:
            span = span_of(tensor)
            if 0 < span <= 4 * tensor.numel():
                flat = tensor.as_strided((span,), (1,)).to(device, copy=True)
                return flat.as_strided(tensor.shape, tensor.stride())
        return tensor.clone() if source == device else tensor.to(device)


class Copies:
    """Copies of tensors and of whole storages, within one budget. What does not fit is counted, and left out."""

    def __init__(self, budget: int, device: str | None = None) -> None:
        self.budget = budget
        self.tensors: dict[int, torch.Tensor] = {}  # by value id
        self.storages: dict[int, torch.UntypedStorage] = {}  # by storage id
        self.left_out: dict[int, int] = {}  # bytes by value id
        self._device, self._used, self._in_storages = device, 0, 0

    def keep(self, value: int, tensor: torch.Tensor, limit: int | None = None) -> None:
        """Copy a tensor if all copies together then fit the `limit`.

        Without a limit the budget applies, and the latest copies of whole storages are dropped to make room.
        """
        if value in self.tensors or value in self.left_out or is_released(tensor) or _is_capturing(tensor.device):
            return
        size = 0 if tensor.is_meta else nbytes(tensor) or 0
        while limit is None and self._used - self._in_storages + size <= self.budget < self._used + size:
            freed = self.storages.popitem()[1].nbytes()
            self._used, self._in_storages = self._used - freed, self._in_storages - freed
        if self._used + size > (self.budget if limit is None else limit):
            self.left_out[value] = size
        else:
            self._used += size
            with no_modes():
                self.tensors[value] = copy_of(tensor, self._device)

    def keep_storage(self, index: int, storage: torch.UntypedStorage, limit: int) -> None:
        """Copy a storage on its device, if all copies together then take at most `limit` bytes."""
        size = storage.nbytes()
        if index not in self.storages and self._used + size <= limit and not _is_capturing(storage.device):
            with no_modes(), contextlib.suppress(torch.OutOfMemoryError):
                data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                self.storages[index] = data.clone().untyped_storage()
                self._used, self._in_storages = self._used + size, self._in_storages + size


def _is_capturing(device: torch.device) -> bool:
    """Whether a copy would become a part of a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
