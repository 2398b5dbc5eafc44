"""Finds the record for each tensor that the code uses, and notices if it has changed without an operator."""

from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from explorer.runtime._torch.tensors import counter_of, untransformed
from explorer.runtime.core.arguments import tensors_in
from explorer.runtime.core.operators import Operator
from explorer.runtime.core.tensors import TensorRecord, TensorTracker
from explorer.runtime.recording.autograd import AutogradTracker
from explorer.runtime.recording.captures import CaptureTracker
from explorer.runtime.recording.records import FrameRecord, OpRecord
from explorer.runtime.recording.watcher import WriteWatcher


class InputTracker:
    """An unknown tensor becomes a capture. A known tensor that was written without an operator becomes a gap."""

    def __init__(
        self,
        ops: list[OpRecord],
        tensors: TensorTracker,
        captures: CaptureTracker,
        autograd: AutogradTracker,
        watcher: WriteWatcher,
        uninitialised: set[int],
    ) -> None:
        """`uninitialised` holds the ids of the storages that `empty` made and no operator has written."""
        self._ops, self._tensors, self._captures, self._autograd = ops, tensors, captures, autograd
        self._watcher, self._watched, self._uninitialised = watcher, watcher.checksums, uninitialised

    def use(self, tensor: Tensor, frame: FrameRecord) -> TensorRecord:
        """The present version of a tensor that the code in `frame` uses."""
        return self._refreshed(tensor, self._tensors.find(tensor) or self._captures.add(tensor, frame, False))

    def ids_in(self, structure: Any, frame: FrameRecord) -> tuple[int, ...]:
        """The present versions of the tensors in nested containers."""
        return tuple([self.use(untransformed(tensor), frame).id for tensor in tensors_in(structure)])

    def operands(
        self, operator: Operator, tensors: list[Tensor], frame: FrameRecord, first: Any, is_internal: bool
    ) -> tuple[int, ...]:
        """The present versions of an operator's tensors. `first` is its first argument."""
        ids = []
        for tensor in tensors:
            record = self._tensors.find(tensor)
            if record is None:
                is_overwritten = operator.writes_first and tensor is first
                record = self._refreshed(tensor, self._captures.add(tensor, frame, is_overwritten), not operator.view)
            # While autograd saves a Function's output, that output requires grad but its node is not ready to be read.
            elif not is_internal and (self._watched or (not record.requires_grad and tensor.requires_grad)):
                record = self._refreshed(tensor, record, not operator.view)
            if record.counter != counter_of(tensor) or self._uninitialised:
                record = self._after_unseen_write(operator, tensor, record)
            ids.append(record.id)
        return tuple(ids)

    def made_here(self, tensor: Tensor) -> TensorRecord | None:
        """The present version of a tensor, if a recorded operator made or wrote it."""
        record = None if is_lazy(tensor) else self._tensors.find(tensor)
        if record is None or record.producer is None:
            return None
        if record.storage.id in self._uninitialised:  # from `torch.empty`, and filled by no operator
            return self._captures.add_unseen_write(tensor, record)
        return self._refreshed(tensor, record)

    def _refreshed(self, tensor: Tensor, record: TensorRecord, reads_data: bool = True) -> TensorRecord:
        """The record after checking for a write through NumPy, and for `requires_grad` having been turned on."""
        is_watched = record.storage.id in self._watched
        if is_watched and self._watcher.was_written(record, len(self._tensors.records), reads_data=reads_data):
            record = self._captures.add_unseen_write(tensor, record)
        if not record.requires_grad and tensor.requires_grad:
            self._autograd.note_requires_grad(record, tensor)
        return record

    def _after_unseen_write(self, operator: Operator, tensor: Tensor, record: TensorRecord) -> TensorRecord:
        """A new version of an input if code outside the mode's sight, such as a custom kernel, has written it.

        There are two signs: its version counter has moved, or it came from `torch.empty` and is now being read.
        """
        then, now = record.counter, counter_of(tensor)
        record.counter = now if then is None or now is None else max(then, now)
        # `ctx.mark_dirty` moves the counter of a Function's output without a further write.
        is_marked_dirty = record.producer is not None and self._ops[record.producer].grad_mode == "function"
        was_counted = then is not None and now is not None and now > then and not is_marked_dirty
        reads_data = not (operator.view or operator.factory or operator.writes)
        if not (was_counted or (reads_data and record.storage.id in self._uninitialised)):
            return record
        self._uninitialised.discard(record.storage.id)
        return self._captures.add_unseen_write(tensor, record)
