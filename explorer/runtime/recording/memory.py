"""The facts about peak memory that no operator shows: unused model state, `zero_grad`, and the allocator's figures."""

import bisect
import contextlib
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from explorer.graph.model import AllocatorReading, Role, ZeroGrad
from explorer.runtime.core import search
from explorer.runtime.core.paths import Path, root_of
from explorer.runtime.core.scope import user_frames, variables_of
from explorer.runtime.core.tensors import TensorTracker
from explorer.runtime.recording.log import MemoryLog, StateLog, VariableLog
from explorer.runtime.recording.names import NameIndex
from explorer.runtime.recording.records import OpRecord, ResidentRecord

_STEPS_OF_A_LOOP = 3  # from this many steps or model calls on, tensors that pile up are worth a search


class MemoryTracker:
    """Follows storages by weak references, and so keeps none alive."""

    def __init__(self, ops: list[OpRecord], tensors: TensorTracker) -> None:
        self.log = MemoryLog()
        self._ops, self._tensors = ops, tensors
        self._states: list[tuple[weakref.ref[Any], ResidentRecord]] = []
        self._latest: dict[int, tuple[weakref.ref[Any], ResidentRecord]] = {}  # the same, by the storage's id
        self._earlier_peaks: dict[str, int | None] = {}
        self._repeats: dict[int, int] = {}  # by the id of an optimizer or an outermost module

    def begin(self) -> None:
        """Read the allocators' peaks so far. Resetting them would change what the user's own code measures."""
        self._earlier_peaks = {device: _ask(device, "max_memory_allocated") for device in _started_devices()}

    def note_state(self, tensor: torch.Tensor, storage: Any, path: Path, role: Role, is_incidental: bool) -> None:
        """Note a parameter, buffer, gradient or optimizer's state. It takes memory even if no operator touches it."""
        is_sized = type(storage) is torch.UntypedStorage and type(size := storage.nbytes()) is int
        if is_sized and (ref := self._tensors.watch(storage)) is not None:
            device = "cpu" if tensor.is_cpu else str(tensor.device)
            self._latest[id(storage)] = noted = ref, ResidentRecord(path, role, size, device, is_incidental)
            self._states.append(noted)
        elif (known := self._latest.get(id(storage))) and known[0]() is storage:
            record = known[1]
            if record.role == role and root_of(record.path) is not root_of(path):  # a wrapper has renamed its model
                record.path = path

    def note_zero_grad(self, frame: FrameType | None) -> None:
        """Note an optimizer's `zero_grad`. In the first step it frees nothing, but in later steps it will."""
        while frame is not None and frame.f_code.co_name != "zero_grad":
            frame = frame.f_back
        frees = frame is None or variables_of(frame).get("set_to_none") is not False
        self.log.zero_grads.append(ZeroGrad(len(self._ops), frees))

    def note_repeat(self, owner: object, frame: FrameType) -> None:
        """Count an optimizer's step or a model's call.

        In a loop, also search the running functions' variables for tensors that pile up. They are gone at the end.
        """
        self._repeats[id(owner)] = count = self._repeats.get(id(owner), 0) + 1
        if count == _STEPS_OF_A_LOOP:
            recorded = (each for each in user_frames(frame) if each.f_trace and each.f_code.co_name != "<module>")
            variables = (variable for each in recorded for variable in variables_of(each).items())
            self._find_holders(((Path(None, "local", name), held) for name, held in variables), search.NEARBY)

    def finish(self, names: NameIndex, states: StateLog, variables: VariableLog) -> None:
        """Read the sizes and the allocators, and look for whatever holds the tensors that a loop has left behind."""
        self._note_residents()
        storages = self._tensors.storages
        alive = [(each, storage) for each in storages if type(storage := each.ref()) is torch.UntypedStorage]
        self.log.was_resized = any(each.nbytes and storage.nbytes() != each.nbytes for each, storage in alive)
        if max(self._repeats.values(), default=0) >= _STEPS_OF_A_LOOP:
            explained = [value for _, value in (*variables.tensors, *states.optimizer_state)]
            explained += [*states.gradients.values(), *(s.tensor.id for s in states.records.values() if s.tensor)]
            known = {self._tensors.records[value].storage.id for value in explained}
            if sum(each.made and each.id not in known for each, _ in alive) >= _STEPS_OF_A_LOOP:
                self._find_holders(names.variables(), search.VISITS)
        for device in _started_devices():
            if (at_end := _ask(device, "memory_allocated")) is not None:
                peak = _ask(device, "max_memory_allocated")
                is_earlier = peak == self._earlier_peaks.get(device)
                reserved = _ask(device, "memory_reserved")
                self.log.allocators.append(AllocatorReading(device, at_end, peak, is_earlier, reserved))

    def _find_holders(self, roots: Iterable[search.Found], visits: int) -> None:
        for path, found in search.walk(roots, visits, deep=True):
            record = self._tensors.last_seen(found) if issubclass(type(found), torch.Tensor) else None
            if record is not None and record.storage.made:
                self.log.holders.append((path, record.id))

    def _note_residents(self) -> None:
        """Log the state that no operator touched. The rest is among the recorded storages already."""
        touched = {id(each.ref) for each in self._tensors.storages if not each.made}
        untouched = [(ref, record) for ref, record in self._states if id(ref) not in touched]
        deaths = {id(ref): position for position, ref in enumerate(self._tensors.freed[:])} if untouched else {}
        for ref, record in untouched:
            if id(ref) in deaths:
                record.freed = bisect.bisect_right(self._ops, deaths[id(ref)], key=lambda op: op.freed)
            self.log.residents.append(record)


def _started_devices() -> list[str]:
    kinds = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_initialized()]
    return [f"{kind}:{index}" for kind in kinds for index in range(getattr(torch, kind).device_count())]


def _ask(device: str, figure: str) -> int | None:
    """One of an allocator's figures. It is kept on the host, so reading it does not synchronise."""
    with contextlib.suppress(RuntimeError, AttributeError):  # a pluggable allocator keeps none
        return int(getattr(getattr(torch, device.partition(":")[0]), figure)(torch.device(device)))
    return None
