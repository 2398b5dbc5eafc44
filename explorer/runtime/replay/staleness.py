"""Whether a capture is still what the traced code saw."""

import sys
from typing import Any

import torch

from explorer.graph.model import Status
from explorer.runtime._torch.dispatch import no_torch_function
from explorer.runtime._torch.tensors import address_of, counter_of
from explorer.runtime.core import search
from explorer.runtime.core.fingerprints import Fingerprinter
from explorer.runtime.core.scope import Scope, resolve, user_frames, variables_of
from explorer.runtime.core.sizes import is_released
from explorer.runtime.core.tensors import storage_and_geometry, storage_of, view_of_storage
from explorer.runtime.recording.records import CaptureRecord, TensorState


class CaptureLookup:
    """Finds a recording's by-reference captures as they are now. Make a new one for each question."""

    def __init__(self, scope: Scope, *, reads_data: bool = True, whole: bool = True) -> None:
        """With `reads_data`, the data is compared too: all of it with `whole`, and otherwise a sample."""
        self._scope, self._reads_data, self._whole = scope, reads_data, whole
        self._fingerprinter = Fingerprinter()
        self._known: dict[int, Any] = {}  # a cache for `resolve`

    def current(self, captured: CaptureRecord) -> Any:
        """What a capture's name leads to. Raises LookupError."""
        assert captured.path is not None
        try:
            return resolve(captured.path, self._scope, self._known)
        except LookupError:
            if self._scope.has_lost(captured.path) and (tensor := _held_by_callers(captured)) is not None:
                return tensor
            raise

    def in_memory(self, captured: CaptureRecord) -> torch.Tensor | None:
        """A capture whose name now leads elsewhere, if its memory is still alive and holds what the traced code saw."""
        known, storage = captured.tensor.storage, captured.tensor.storage.ref()
        if storage is None or known.writes or not (captured.is_plain and captured.fingerprint):
            return None
        if storage.nbytes() != known.nbytes:
            return None
        tensor = view_of_storage(storage, captured.tensor.geometry)
        return None if self._fingerprinter.differs(tensor, captured.fingerprint, whole=True) else tensor

    def status(self, captured: CaptureRecord) -> Status:
        """How a capture compares with what the traced code first saw."""
        if not captured.by_ref:
            return "same"
        record = captured.tensor
        seen = TensorState(
            captured.address, record.storage.ref, record.geometry, captured.counter, captured.fingerprint
        )
        status = self.compare(captured, seen)
        return "mutated" if status == "same" and record.storage.writes > record.writes else status

    def compare(self, captured: CaptureRecord, seen: TensorState | None) -> Status:
        """How a capture compares with its state at an earlier moment. None stands for a name that led to no tensor."""
        try:
            tensor = self.current(captured)
        except LookupError:
            return "same" if seen is None else "gone"
        if not issubclass(type(tensor), torch.Tensor):
            return "same" if seen is None else "rebound"
        with no_torch_function():
            is_remade = captured.path is not None and captured.path.step == "storage"  # each lookup makes a new view
            if seen is None or (address_of(tensor) != seen.address and not is_remade):
                return "rebound"
            storage, geometry = storage_and_geometry(tensor)
            if storage is not seen.storage():
                # Either `.data` was assigned, as `Module.to` does, or a new tensor has the old one's address.
                return "mutated" if captured.role in ("parameter", "buffer") else "rebound"
            changed = (
                geometry != seen.geometry
                or is_released(tensor)
                or (counter_of(tensor) != seen.counter and not is_remade)
                or (self._reads_data and self._fingerprinter.differs(tensor, seen.fingerprint, whole=self._whole))
            )
        return "mutated" if changed else "same"


def _held_by_callers(captured: CaptureRecord) -> torch.Tensor | None:
    """A tensor that was a variable of a function that has returned, if the functions now running still hold it."""
    if captured.tensor.storage.ref() is None:
        return None
    frames = list(user_frames(sys._getframe()))
    values = [value for frame in frames for value in (*variables_of(frame).values(), frame.f_globals)]
    for found in search.objects_in(values, search.VISITS):
        same = issubclass(type(found), torch.Tensor) and address_of(found) == captured.address
        if same and storage_of(found) is captured.tensor.storage.ref():
            return found  # type: ignore[no-any-return]
    return None
