"""Results that are still alive and as the traced code left them. They need neither a copy nor a replay."""

import functools

import torch

from explorer.graph.model import Graph, Value
from explorer.runtime.core.fingerprints import Fingerprinter
from explorer.runtime.core.tensors import TensorRecord, view_of_storage
from explorer.runtime.recording.log import RecordingLog


class SurvivingResults:
    """The last versions of variables, gradients and updated weights, and all views of them."""

    def __init__(self, log: RecordingLog, graph: Graph) -> None:
        self._graph, self._fingerprints = graph, log.captures.results
        self._records: dict[int, TensorRecord] = {
            record.id: record
            for record in log.tensors
            if record.storage.id in self._fingerprints and record.writes == record.storage.writes
        }

    def get(self, index: int) -> torch.Tensor | None:
        """A view of the user's own memory, if that memory still holds the value."""
        record = self._records.get(index)
        if record is None or record.storage.id in self._untrusted_storages or (storage := record.storage.ref()) is None:
            return None
        if storage.nbytes() != record.storage.nbytes:
            return None
        if Fingerprinter().differs(storage, self._fingerprints[record.storage.id], whole=True):
            return None
        return view_of_storage(storage, record.geometry)

    @functools.cached_property
    def _untrusted_storages(self) -> set[int | None]:
        """The storages whose writes were not all counted, or whose tensors are more than shape, strides and dtype."""
        values, failure = self._graph.values, self._graph.failure
        untrusted = {value.storage for value in values if _is_written_unseen(value) or not _is_plain(value)}
        if failure is not None and failure.op is not None and failure.op < len(self._graph.ops):
            failed = self._graph.ops[failure.op]
            if failed.name.split(".")[1].endswith("_"):  # an in-place operator may have written before it raised
                untrusted.update(values[index].storage for index in failed.inputs)
        return untrusted


def _is_written_unseen(value: Value) -> bool:
    return value.producer is None and value.previous is not None


def _is_plain(value: Value) -> bool:
    return value.strides is not None and not value.type and not (value.dtype or "").startswith(("complex", "q"))
