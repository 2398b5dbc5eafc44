"""Tensors that no recorded operator made: captures, and the results of work that the recorder could not see."""

import threading
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from explorer.graph.model import Gap, GapCause, Role
from explorer.runtime._torch.tensors import address_of, counter_of
from explorer.runtime.core.copies import CHECK_BUDGET, DEFAULT_BUDGET, Copies
from explorer.runtime.core.fingerprints import Fingerprinter, memory_of
from explorer.runtime.core.paths import Path, root_of
from explorer.runtime.core.scope import resolve
from explorer.runtime.core.source import source_of
from explorer.runtime.core.tensors import TensorRecord, TensorTracker, is_plain, storage_and_geometry, storage_of
from explorer.runtime.recording.autograd import AutogradTracker
from explorer.runtime.recording.bypasses import is_built_from_tensors
from explorer.runtime.recording.log import CaptureLog
from explorer.runtime.recording.names import NameIndex
from explorer.runtime.recording.options import Options
from explorer.runtime.recording.overwrites import OverwriteTracker
from explorer.runtime.recording.records import CaptureRecord, FrameRecord, OpRecord, TensorState
from explorer.runtime.recording.watcher import WriteWatcher


def _threads() -> set[int]:
    """The threads that run, or have run and are still referred to."""
    return {id(thread) for thread in list(getattr(threading, "_dangling", None) or threading.enumerate())}


def _is_untouched(capture: CaptureRecord, tensor: Tensor) -> bool:
    """Whether `tensor` is the captured one, no operator has written it, and `.numpy()` was not called on it."""
    record, storage = capture.tensor, storage_of(tensor)
    is_same = address_of(tensor) == capture.address and record.storage.ref() is storage
    went_to_numpy = type(storage) is torch.UntypedStorage and not (storage.resizable() or capture.is_borrowed)
    return is_same and record.storage.writes == record.writes and not went_to_numpy


class CaptureTracker:
    """Notes each capture at its first use: its name and a fingerprint or, if it has no name, a copy for replay."""

    def __init__(
        self,
        ops: list[OpRecord],
        tensors: TensorTracker,
        names: NameIndex,
        autograd: AutogradTracker,
        watcher: WriteWatcher,
        options: Options,
    ) -> None:
        self.log = CaptureLog(Copies(CHECK_BUDGET if options.check else DEFAULT_BUDGET))
        self.overwrites = OverwriteTracker(
            self.log.copies, tensors.records, watcher, bool(options.step or options.until)
        )
        self._ops, self._tensors, self._names, self._autograd, self._watcher = ops, tensors, names, autograd, watcher
        self._fingerprinter = Fingerprinter()
        self._sent_to_numpy: list[int] = []  # ids, since the last tensor that came from NumPy
        # For the storage of each output of a module call on another thread: the ids of that call's inputs.
        self._from_threads: weakref.WeakKeyDictionary[Any, tuple[int, ...]] = weakref.WeakKeyDictionary()
        self._threads_at_start = _threads()

    def add(self, tensor: Tensor, frame: FrameRecord, is_overwritten: bool) -> TensorRecord:
        """Add a tensor that is new to the recording. If its first operator overwrites it, it gets no fingerprint."""
        named = self._names.tensor(tensor, frame) or self._names.view_of_named_memory(tensor)
        path, role = named or (None, "parameter" if isinstance(tensor, torch.nn.Parameter) else "input")
        # A variable that the code itself assigns, such as a loop's, will lead to another tensor later.
        is_rebound = role == "input" and path is not None and self._names.is_rebound(path)
        if role == "input" and (sources := self._thread_evidence(tensor, path is None or is_rebound)) is not None:
            return self._add_gap("thread", tensor, sources)
        by_ref = path is not None and root_of(path).step != "unnamed" and not is_rebound
        return self._add(tensor, path, role, by_ref=by_ref, is_overwritten=is_overwritten)

    def add_constant(self, tensor: Tensor, frame: FrameType | None, record: FrameRecord, instruction: int) -> None:
        """Add a tensor that the code in `frame` has just built from Python or NumPy data."""
        code = record.code
        called = () if code.origin == "torch" else source_of(code.code).expression(instruction).attributes
        if self._sent_to_numpy and ("numpy" in called or not storage_of(tensor).resizable()):
            sources, self._sent_to_numpy = tuple(self._sent_to_numpy), []
            self._add_gap("numpy", tensor, sources)
        elif "tolist" in called:
            self._add_gap("python", tensor, ())
        else:
            self._add(tensor, None, "constant")
            if frame is not None and frame.f_code is code.code and code.origin in ("user", "library"):
                follows_a_tensor = self._ops and self._ops[-1].details.read is None  # and not a number from `.item()`
                last = self._ops[-1].instruction_in(record) if follows_a_tensor else None
                self.log.records[-1].from_tensors |= is_built_from_tensors(frame, instruction, last)

    def add_unseen_write(self, tensor: Tensor, before: TensorRecord) -> TensorRecord:
        """Add the new version of a tensor that was written without a recorded operator."""
        cause: GapCause = "thread" if _threads() - self._threads_at_start else "kernel"
        return self._add_gap(cause, tensor, (before.id,), before)

    def note_shared_with_numpy(self, tensor_id: int) -> None:
        """Note a possible source of the next tensor that comes from NumPy."""
        self._sent_to_numpy.append(tensor_id)

    def note_call_in_thread(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Note a module call on a thread that the recording does not cover."""
        sources: list[int] = []
        for tensor in inputs:
            record = self._tensors.last_seen(tensor)
            sources += [record.id] if record else self._from_threads.get(storage_of(tensor), ())
        for tensor in outputs:
            self._from_threads[storage_of(tensor)] = tuple(sources)

    def finish(self) -> None:
        """Note the final state of the captures that may have changed, to tell the code's changes from later ones."""
        known: dict[int, Any] = {}
        for capture in self.log.records:
            record = capture.tensor
            if capture.path is None or not capture.by_ref:
                continue
            try:
                tensor = resolve(capture.path, self._names.scope, known)
            except LookupError:
                tensor = None
            if not issubclass(type(tensor), Tensor):
                self.log.at_end[record.id] = None
            elif capture.role != "parameter" or not _is_untouched(capture, tensor):
                self.log.at_end[record.id] = self._state_of(tensor, capture.role)

    def note_results(self, values: Iterable[int]) -> None:
        """Take fingerprints of these tensors and of the overwritten captures, to tell later that they are unchanged."""
        if self._watcher.watches_all:
            return
        records = [self._tensors.records[value] for value in values]
        records += [each.tensor for each in self.log.records if each.role != "optimizer_state"]
        for known in dict.fromkeys(
            record.storage for record in records if record.storage.made or record.storage.writes
        ):
            storage = known.ref()
            # Memory that NumPy can reach may have been written since the last operator.
            is_private = type(storage) is torch.UntypedStorage and storage.resizable()
            if storage is None or not is_private or known.id in self._watcher.checksums:
                continue
            if fingerprint := self._fingerprinter.take(storage):
                self.log.results[known.id] = fingerprint

    def _state_of(self, tensor: Tensor, role: Role) -> TensorState:
        storage, geometry = storage_and_geometry(tensor)
        # An optimizer's state changes together with its parameter, whose fingerprint is enough.
        fingerprint = None if role == "optimizer_state" else self._fingerprinter.take(tensor, whole=False)
        return TensorState(address_of(tensor), weakref.ref(storage), geometry, counter_of(tensor), fingerprint)

    def _thread_evidence(self, tensor: Tensor, may_be_new: bool) -> tuple[int, ...] | None:
        """The ids of the tensors from which another thread computed `tensor`. None if nothing points to a thread."""
        if (sources := self._from_threads.get(storage_of(tensor))) is not None:
            return sources
        if (op := self._autograd.recorded_ancestor(tensor)) is not None:
            return tuple(record.id for record in self._tensors.records if record.producer == op)
        return () if may_be_new and _threads() - self._threads_at_start else None

    def _add_gap(
        self, cause: GapCause, tensor: Tensor, sources: tuple[int, ...], before: TensorRecord | None = None
    ) -> TensorRecord:
        record = self._add(tensor, None, "input", before=before)
        self.log.gaps.append(Gap(cause, record.id, len(self._ops), sources))
        return record

    def _add(
        self,
        tensor: Tensor,
        path: Path | None,
        role: Role,
        *,
        by_ref: bool = False,
        is_overwritten: bool = False,
        before: TensorRecord | None = None,
    ) -> TensorRecord:
        record = self._tensors.add_capture(tensor, before)
        record.requires_grad, record.counter = tensor.requires_grad, counter_of(tensor)
        has_history = record.requires_grad and not tensor.is_leaf
        capture = CaptureRecord(
            record, path, role, by_ref, address_of(tensor), record.counter, has_history, len(self._ops)
        )
        self.log.records.append(capture)
        capture.memory = memory = memory_of(tensor)
        capture.is_borrowed = memory is not None and not tensor.untyped_storage().resizable()
        if by_ref:
            capture.is_plain = memory is not None and is_plain(tensor)
            self.overwrites.note_capture(capture)
            if capture.is_borrowed and role == "input":  # a fingerprint would miss an array that is filled, then reset
                self._watcher.note_capture(record, True)
            else:
                self._watcher.exempt(record.storage)
            if not is_overwritten:
                capture.fingerprint = self._fingerprinter.take(tensor, memory=memory)
        else:
            self.log.copies.keep(record.id, tensor)
            if before is None:  # else it is being watched already, if it can be
                self._watcher.note_capture(record, capture.is_borrowed)
            if capture.is_borrowed and memory:
                capture.from_tensors = self._tensors.made_memory_at(memory.start)
        if record.writes != record.storage.writes:  # written through another view before its first use
            return self._tensors.after_alias_write(tensor, record)
        return record
