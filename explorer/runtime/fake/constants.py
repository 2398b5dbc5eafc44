"""Constant propagation: the real values of small tensors that depend only on constants, such as Adam's step count.

Code branches on such values, so they are computed for real. They are kept per storage, so views and writes work.
"""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor

from explorer.runtime._torch import pytree
from explorer.runtime._torch.dispatch import no_torch_dispatch
from explorer.runtime._torch.tensors import has_symbolic_sizes
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.operators import Operator

_MOST_ELEMENTS = 4096
_DATA_DEPENDENT = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})


def _is_small(fake: Tensor, limit: int = _MOST_ELEMENTS) -> bool:
    if fake.layout != torch.strided or has_symbolic_sizes(fake) or fake.is_conj() or fake.is_neg():
        return False
    size = fake.untyped_storage().nbytes()
    return type(size) is int and size <= limit * fake.element_size() and fake.numel() <= limit


class ConstantPropagator:
    """Keeps a real CPU storage for each fake storage whose values are known."""

    def __init__(self, draws_for_real: bool) -> None:
        self._real_storages: weakref.WeakKeyDictionary[Any, torch.UntypedStorage] = weakref.WeakKeyDictionary()
        self._draws_for_real = draws_for_real

    def set_values(self, fake: Tensor, real: Tensor) -> None:
        """Note that a fake tensor, which has a storage to itself, holds these values."""
        if _is_small(fake) and not real.is_meta:
            with no_torch_dispatch(), torch.no_grad():
                memory = torch.zeros(fake.untyped_storage().nbytes(), dtype=torch.uint8, device="cpu")
                self._real_storages[fake.untyped_storage()] = memory.untyped_storage()
                self._real_view(fake).copy_(real)

    def read(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """The real result of an operator such as `item` or `nonzero`, which needs data, or NotImplemented."""
        reads_data = not (_DATA_DEPENDENT.isdisjoint(operator.func.tags) or operator.writes)
        if not (reads_data and self._knows(tensors_in((args, kwargs)))):
            return NotImplemented
        return self._run(operator, args, kwargs)

    def propagate(self, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """After an operator ran on fake tensors, compute its real results or forget the values that it overwrote."""
        if operator.view:
            return
        outputs, written = tensors_in(result), []
        if operator.writes:
            bound = operator.bind(args, kwargs)
            names = operator.written_arguments(bound) - {"found_inf"}  # a GradScaler's gradients count as finite
            written = [tensor for name in names for tensor in tensors_in(bound.get(name))]
        limit = _MOST_ELEMENTS
        if operator.random:
            limit = 1 if self._draws_for_real else 0
        is_pure = operator.func.namespace == "aten" and not operator.uninitialised
        is_computable = is_pure and self._knows(tensors_in((args, kwargs)))
        if is_computable and all(_is_small(tensor, limit) for tensor in outputs + written):
            with contextlib.suppress(Exception):  # such as a missing CPU kernel; the values are then just not known
                for fake, real in zip(outputs, tensors_in(self._run(operator, args, kwargs)), strict=True):
                    if fake.untyped_storage() not in self._real_storages:
                        self.set_values(fake, real)
                return
        for tensor in written:
            if tensor.layout == torch.strided:
                self._real_storages.pop(tensor.untyped_storage(), None)

    def _knows(self, fakes: list[Tensor]) -> bool:
        known = self._real_storages
        return all(t.layout == torch.strided and t.untyped_storage() in known and _is_small(t) for t in fakes)

    def _run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("cpu")}
        with no_torch_dispatch(), torch.no_grad():
            args, kwargs = pytree.tree_map_only(Tensor, self._real_view, (args, kwargs))
            return operator.func(*args, **kwargs)

    def _real_view(self, fake: Tensor) -> Tensor:
        memory = self._real_storages[fake.untyped_storage()]
        real = torch.empty(0, dtype=fake.dtype, device="cpu")
        return real.set_(memory, fake.storage_offset(), fake.shape, fake.stride())
