"""Copies a named capture just before the traced code overwrites it, so that replay works after an optimizer's step."""

from typing import Any

from torch import Tensor

from explorer.runtime._torch.tensors import address_of
from explorer.runtime.core.copies import DEFAULT_BUDGET, Copies
from explorer.runtime.core.operators import Operator
from explorer.runtime.core.tensors import TensorRecord
from explorer.runtime.recording.records import CaptureRecord
from explorer.runtime.recording.watcher import WriteWatcher


class OverwriteTracker:
    """Saves the budget for weights first: every activation depends on them, but only the update on optimizer state."""

    def __init__(self, copies: Copies, records: list[TensorRecord], watcher: WriteWatcher, is_loop: bool) -> None:
        """A loop drops each batch when it is done with it, so with `is_loop` inputs are copied at their first use."""
        self._for_inputs = DEFAULT_BUDGET // 4 if is_loop else 0
        self._copies, self._records, self._watcher = copies, records, watcher
        self._unwritten: dict[int, CaptureRecord] = {}  # by storage id: the first capture over it
        self._reserved = 0  # the bytes of the parameters in `_unwritten`

    def note_capture(self, capture: CaptureRecord) -> None:
        """Note a capture that has a name. It is copied only if the code is about to overwrite it."""
        storage = capture.tensor.storage
        if not storage.writes and self._unwritten.setdefault(storage.id, capture) is capture:
            self._reserved += _weight_bytes(capture)
            if self._for_inputs and capture.role == "input":
                self._copy_storage(capture, self._for_inputs)

    def before_write(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], inputs: tuple[int, ...]
    ) -> None:
        """Copy the captures that an operator is about to write for the first time, through any view."""
        written = None
        for tensor, value in zip(tensors, inputs, strict=True):
            if (storage := self._records[value].storage).id in self._unwritten:
                written = written or set(map(id, operator.written_tensors(args, kwargs)))
                if id(tensor) in written:
                    self._copy(self._unwritten.pop(storage.id), tensor)

    def before_data_access(self, tensor: Tensor, value: int) -> None:
        """Copy a parameter whose `.data` is read after backward, since `p.data = p.data - ...` is no recorded write."""
        capture = self._unwritten.get(self._records[value].storage.id)
        if capture is not None and capture.role == "parameter" and tensor.is_leaf and tensor.grad is not None:
            self._copy(self._unwritten.pop(capture.tensor.storage.id), tensor)

    def copy_remaining(self) -> None:
        """Copy the captures that are still unwritten, smallest first. Later steps would overwrite or drop them."""
        for capture in sorted(self._unwritten.values(), key=lambda each: each.tensor.storage.nbytes or 0):
            self._copy_storage(capture, self._copies.budget)

    def _copy_storage(self, capture: CaptureRecord, limit: int) -> None:
        if capture.is_plain and (storage := capture.tensor.storage.ref()) is not None:
            self._copies.keep_storage(capture.tensor.storage.id, storage, limit)

    def _copy(self, capture: CaptureRecord, written: Tensor) -> None:
        record, limit = capture.tensor, self._copies.budget
        self._reserved -= _weight_bytes(capture)
        if capture.role in ("optimizer_state", "gradient"):
            limit = min(limit, DEFAULT_BUDGET) - self._reserved
        if capture.is_plain:
            self._copy_storage(capture, limit)
        elif address_of(written) == capture.address:  # a sparse, sharded or quantized tensor is more than a storage
            self._copies.keep(record.id, written, limit)
        if record.storage.id in self._copies.storages:
            self._watcher.end_exemption(record, not record.storage.ref().resizable())  # type: ignore[union-attr]


def _weight_bytes(capture: CaptureRecord) -> int:
    return (capture.tensor.storage.nbytes or 0) if capture.role == "parameter" else 0
