"""The parameters and buffers of the modules that ran, used or not, and what optimizers did with them."""

from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from explorer.graph.model import Role
from explorer.runtime._torch.modules import all_registered
from explorer.runtime._torch.tensors import address_of
from explorer.runtime.core.paths import Path, attributes_of, text_of
from explorer.runtime.core.settings import settings_of
from explorer.runtime.core.sizes import memory_key
from explorer.runtime.core.tensors import TensorTracker, storage_and_geometry
from explorer.runtime.models.members import STATE_KINDS, walk_from
from explorer.runtime.recording.log import StateLog
from explorer.runtime.recording.names import NameIndex
from explorer.runtime.recording.records import CaptureRecord, FrameRecord, OwnerRecord, StateRecord, module_around

_LAZY = (UninitializedParameter, UninitializedBuffer)


def parameters_of(optimizer: object) -> list[torch.Tensor]:
    """The tensors in an optimizer's parameter groups."""
    return [tensor for group in attributes_of(optimizer).get("param_groups", ()) for tensor in group["params"]]


class StateTracker:
    """Reads parameters and buffers when the recording ends.

    A model that the traced code builds or converts is also read when it is called, since it may be freed or converted
    again before the end.
    """

    def __init__(self, tensors: TensorTracker, names: NameIndex) -> None:
        self.log = StateLog()
        self._tensors, self._names = tensors, names
        self._early: dict[OwnerRecord, dict[int, StateRecord]] = {}  # what was read at a call, by tensor address
        self._fresh: set[OwnerRecord] = set()  # the modules read since the last `Module.to` or similar conversion
        self._converted = False
        self._readings = 0  # memory is reused, so only the addresses of one reading can be compared
        self._optimizers_read: set[OwnerRecord] = set()

    def note_call(self, module: OwnerRecord, caller: FrameRecord | None) -> None:
        """Read a module that was built, found or converted during the recording, unless that has been done."""
        if not (module.is_late or self._converted) or module in self._fresh:
            return
        if module.path.step != "module" or module_around(caller) not in self._fresh:  # else it was read as a part
            self._retire(module)
            self._readings += 1
            self._read_tree(module.ref(), module.path, self._early.setdefault(module, {}))
        self._fresh.add(module)

    def note_conversion(self) -> None:
        """Note that some module is being converted, so that what has been read may no longer hold."""
        self._converted = True
        self._fresh.clear()

    def note_step(self, owner: OwnerRecord, optimizer: object) -> None:
        """Note the parameters that an optimizer has just stepped, and their gradients."""
        self.log.stepped = self.log.stepped or set()
        for tensor in parameters_of(optimizer):
            self.log.stepped.add(address_of(tensor))
            self._note_gradient(tensor)
        if owner.is_late and owner not in self._optimizers_read:
            self._optimizers_read.add(owner)
            self._read_optimizer_state(owner)

    def finish(self, captures: list[CaptureRecord]) -> None:
        """Read the modules and optimizers that ran and are still alive."""
        for owner in [owner for owner in self._early if owner.ref() is not None]:
            self._retire(owner)
        ran = [owner for owner in self._names.owners.values() if owner.ran and owner.ref() is not None]
        inner = {child for owner in ran if owner.children for child in _descendants(owner)}
        read: dict[int, StateRecord] = {}
        self._readings += 1
        for owner in ran:
            if owner.children is not None and owner not in inner:
                self._read_tree(owner.ref(), owner.path, read)
        for owner in (owner for owner in ran if owner.children is None):
            self._read_optimizer_state(owner)
            for tensor in parameters_of(owner.ref()):
                named = None if address_of(tensor) in read else self._names.tensor(tensor, None)
                # An unused tensor that only the optimizer holds is left over from an earlier model.
                if named and (named[0].step != "item" or self._tensors.find(tensor)):
                    self._read(tensor, named[0], "parameter", read)
        self.log.settings = [(owner, settings_of(owner.ref())) for owner in ran]
        self._read_captured(captures)
        self._note_other_optimizers()

    def _read_captured(self, captures: list[CaptureRecord]) -> None:
        """Add the parameters and buffers that were used, and that no module or optimizer holds any more."""
        # A conversion may swap a weight for a new tensor, and then the old one has only its name in common with it.
        unheld = [each for each in captures if each.role in STATE_KINDS and each.address not in self.log.records]
        names = {text_of(path) for state in self.log.records.values() for path in state.paths} if unheld else ()
        for captured in unheld:
            if captured.path is None or _is_part_of_another(captured.path):
                continue
            if text_of(captured.path) not in names:
                record = captured.tensor
                self.log.records[captured.address] = StateRecord(
                    paths=[captured.path],
                    role=captured.role,
                    geometry=record.geometry,
                    dtype=record.geometry.dtype,
                    device=record.storage.device,
                    requires_grad=record.requires_grad,
                    tensor=record,
                )

    def _note_other_optimizers(self) -> None:
        """Note the parameters of optimizers that did not step. Skipped if those that did had no gradient to apply."""
        if (stepped := self.log.stepped) and not stepped.isdisjoint(self.log.gradients):
            held = (tensor for optimizer in self._names.optimizers() for tensor in parameters_of(optimizer))
            self.log.in_other_optimizers = set(map(address_of, held)) - stepped

    def _retire(self, module: OwnerRecord) -> None:
        """Set a module's early reading aside before it is read again, since `.to` may have replaced its tensors."""
        for address, state in self._early.pop(module, {}).items():
            if self.log.records.get(address) is state:
                self.log.replaced.append(self.log.records.pop(address))

    def _read_tree(self, root: Any, start: Path, read: dict[int, StateRecord]) -> None:
        for path, module in walk_from(root, start, lambda parent, name: Path(parent, "module", name)):
            for kind, tensors in zip(STATE_KINDS, all_registered(module)[:2], strict=True):
                for name, tensor in tensors.items():
                    if tensor is not None:
                        self._read(tensor, Path(path, kind, name), kind, read)

    def _read(self, tensor: torch.Tensor, path: Path, role: Role, read: dict[int, StateRecord]) -> None:
        address = address_of(tensor)
        if address in read:
            read[address].paths.append(path)
            return
        record = geometry = None
        if not issubclass(type(tensor), _LAZY):
            self._note_gradient(tensor)
            record = self._tensors.find(tensor)
            geometry = record.geometry if record else storage_and_geometry(tensor)[1]
        device = record.storage.device if record else str(tensor.device)
        if address in self.log.records:
            self.log.replaced.append(self.log.records.pop(address))
        memory = self._readings, memory_key(tensor)
        state = StateRecord([path], role, geometry, tensor.dtype, device, tensor.requires_grad, record, memory)
        read[address] = self.log.records[address] = state

    def _note_gradient(self, tensor: torch.Tensor) -> None:
        """Note a tensor's `.grad`. Watching backward is not enough: FSDP, for one, assigns `.grad` by hand."""
        if tensor.is_leaf and tensor.grad is not None:
            record = self._tensors.find(tensor.grad)
            if record is not None and record.producer is not None:
                self.log.gradients[address_of(tensor)] = record.id

    def _read_optimizer_state(self, optimizer: OwnerRecord) -> None:
        for path, tensor in self._names.index_state(optimizer):
            if record := self._tensors.find(tensor):
                self.log.optimizer_state.append((path, record.id))


def _is_part_of_another(path: Path) -> bool:
    """Whether a path leads to a shard, a view or an inner tensor of a parameter or buffer."""
    while path.step == "attribute" and path.parent is not None:
        path = path.parent
        if path.step in STATE_KINDS:
            return True
    return path.step in ("fsdp", "storage")


def _descendants(owner: OwnerRecord) -> list[OwnerRecord]:
    """A module's children, and what lies below those that did not run themselves."""
    found = [child for _, child in owner.children or ()]
    seen = set(found)
    for child in found:
        if child.ran:
            continue
        for _, below in child.children or ():
            if below not in seen:
                seen.add(below)
                found.append(below)
    return found
